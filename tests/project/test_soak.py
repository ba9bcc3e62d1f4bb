import sys

import pytest

import jax_topk
from tests import soak
from tests.project.test_package import python


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads its memory from /proc")
def test_a_short_soak():
    arguments = "--cases", "24", "--threads", "2", "--repeats", "2"
    report = python("-m", "tests.soak", *arguments, JAX_PLATFORMS="cpu").stdout
    assert "24 cases from 2 threads are right" in report


def test_the_soak_notices_a_wrong_answer(monkeypatch):
    exact = jax_topk.top_k
    monkeypatch.setattr(
        jax_topk, "top_k", lambda operand, **options: exact(operand[::-1, ::-1], **options)
    )
    with pytest.raises(AssertionError, match="seed 1 gives a wrong answer"):
        soak.main(["--cases", "1", "--first-seed", "1"])
