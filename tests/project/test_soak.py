import re
import subprocess
import sys

import jax.numpy as jnp
import pytest

import jax_topk
from tests.project.test_package import python
from tests.soak import run
from tests.soak.shapes import MAKERS

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads its memory from /proc")

SOAK_THAT_LEAKS = """
import runpy, jax
kept, wait = [], jax.block_until_ready
jax.block_until_ready = lambda result: kept.append(b"x" * 2**16) or wait(result)
runpy.run_module("tests.soak")
"""


@pytest.mark.slow
def test_a_short_soak():
    arguments = "--shapes", str(len(MAKERS)), "--draws", "3", "--threads", "2", "--repeats", "2"
    report = python("-m", "tests.soak", *arguments, JAX_PLATFORMS="cpu").stdout
    assert f"{3 * len(MAKERS)} cases from 2 threads are right" in report


@pytest.mark.slow
def test_a_leak_fails_the_soak():
    arguments = "--shapes", "1", "--draws", "1", "--repeats", "512"
    with pytest.raises(subprocess.CalledProcessError) as failure:
        python("-c", SOAK_THAT_LEAKS, *arguments, JAX_PLATFORMS="cpu")
    growth = int(re.search(r"memory grew by (\d+) bytes on the host", failure.value.stdout)[1])
    assert growth > run.MAX_GROWTH_BYTES


@pytest.fixture
def always_wrong(monkeypatch):
    exact = jax_topk.top_k
    monkeypatch.setattr(jax_topk, "top_k", lambda x, **options: exact(x[::-1, ::-1], **options))


def test_the_oracle_notices_what_xla_gets_wrong_too(always_wrong):
    with pytest.raises(AssertionError, match=r"top_k is wrong on draw 0; .* --first-seed 1"):
        run.main(["--shapes", "1", "--first-seed", "1"])


def test_the_device_notices_a_wrong_answer_on_rare_data(monkeypatch):
    exact = jax_topk.top_k

    def wrong_on_constant_rows(x, implementation, **options):
        values, indices = exact(x, implementation=implementation, **options)
        return values, indices + ((x == x[0, 0]).all() & jnp.bool(implementation is None))

    monkeypatch.setattr(jax_topk, "top_k", wrong_on_constant_rows)
    with pytest.raises(AssertionError, match=r"top_k is wrong on draw [1-9]"):
        run.main(["--shapes", "1", "--first-seed", "1"])


def test_one_wrong_shape_hides_no_other(always_wrong, capsys):
    with pytest.raises(AssertionError, match=r"--first-seed 1\n.* --first-seed 2"):
        run.main(["--shapes", "2", "--first-seed", "1", "--repeats", "1"])
    assert ": 0 cases from 8 threads are right" in capsys.readouterr().out
