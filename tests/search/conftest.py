import jax
import pytest

from jax_topk._search import tuning
from tests.support.triton_backends import skip_unless_it_multiplies

AS_IF_LARGE = tuning.Tuning(min_scores_for_groups=0, min_busy_products=0, peaks_bytes=0, programs=2)


@pytest.fixture
def search_backend(backend, monkeypatch):
    """Small searches take the ways of large ones."""
    if backend.platform == "gpu":
        skip_unless_it_multiplies(backend.name)
    monkeypatch.setitem(tuning._TABLE, 90, AS_IF_LARGE)
    return backend


@pytest.fixture(params=[0, 2**30], ids=["through the winners", "through all the keys"])
def either_backward_pass(request, monkeypatch):
    monkeypatch.setattr(tuning, "GATHERED_ENTRY", request.param)
    monkeypatch.setattr(tuning, "GATHERED_ENTRY_FOR_HEADS", request.param)
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.fixture
def set_room(monkeypatch):
    def set_to(size):
        monkeypatch.setattr(tuning, "ROOM_BYTES", size)
        monkeypatch.setattr(tuning, "CPU_ROOM_BYTES", size)
        monkeypatch.setattr(tuning, "QUERIES_TO_SHARE_KEYS", 3)
        jax.clear_caches()

    yield set_to
    jax.clear_caches()
