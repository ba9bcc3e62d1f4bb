"""accelerate() lasts for a process, so its tests run in one of their own."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest

from tests import ROOT


@pytest.mark.parametrize(
    "marks",
    [
        "not gpu and not slow",
        pytest.param("slow and not gpu", marks=pytest.mark.slow),
        pytest.param("gpu", marks=pytest.mark.gpu),
    ],
)
def test_in_an_accelerated_process(marks, pytestconfig):
    command = [sys.executable, "-m", "pytest", "-q", "-m", marks, "tests/accelerate/accelerated.py"]
    if older := pytestconfig.getoption("--compute-capability"):
        command.append(f"--compute-capability={older}")
    # If the caller's options named this test, it would start itself without end.
    environment = os.environ | {"PYTEST_ADDOPTS": ""}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr[-2000:]


def test_importing_does_not_accelerate():
    assert "jax_topk" in sys.modules
    assert "jax_topk" not in jax.jit(lambda x: jax.lax.top_k(x, 2)).lower(np.ones(9)).as_text()
