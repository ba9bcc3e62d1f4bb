import jax
import pytest

from jax_topk._search import chunks, tuning
from jax_topk._search.primitive import search_p
from tests.support.triton_backends import (
    BACKENDS,
    DEFAULT_ON_A_GPU,
    running_on,
    skip_unless_it_multiplies,
)

AS_IF_LARGE = tuning.Tuning(
    min_scores_for_best=0,
    max_queries_to_store=0,
    group_bytes=0,
    group_bytes_per_query=0,
    group_bytes_per_winner=0,
    min_scores_for_xla_groups=0,
    min_xla_group=4,
    max_xla_group=16,
    min_busy_products=0,
    peaks_bytes=0,
    programs=2,
    min_hopper_bytes=0,
    min_hopper_use=0,
    min_hopper_use_past_a_tile=0,
    min_hopper_work=0,
    multiprocessors=0,
    max_windowed_keys_for_xla=0,
)


AS_ON_A_GPU = pytest.param(("xla", "cpu", "cuda"), id="xla as on a GPU")


def lowered_as_for(platform, rules=search_p._rules):
    def reference(search, options, target):
        return rules.reference(search, options, target._replace(platform=platform))

    return rules._replace(reference=reference)


@pytest.fixture(params=[*BACKENDS, AS_ON_A_GPU, DEFAULT_ON_A_GPU])
def search_backend(request, monkeypatch):
    """Small searches take the ways of large ones."""
    name, platform, *pretended = request.param
    if platform == "gpu":
        skip_unless_it_multiplies(name)
    monkeypatch.setitem(tuning._TABLE, 90, AS_IF_LARGE)
    if pretended:
        monkeypatch.setattr(search_p, "_rules", lowered_as_for(*pretended))
        jax.clear_caches()
    with running_on(name, platform) as chosen:
        yield chosen
    if pretended:
        jax.clear_caches()


@pytest.fixture(params=[0, 2**30], ids=["through the winners", "through all the keys"])
def either_backward_pass(request, monkeypatch):
    monkeypatch.setattr(tuning, "GATHERED_ENTRY", request.param)
    monkeypatch.setattr(tuning, "GATHERED_ENTRY_FOR_HEADS", request.param)
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.fixture
def fixed_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "choose_chunk", lambda *_, **__: chunks.Chunk(2, 200))
    monkeypatch.setattr(chunks, "chunk_of_all_keys", lambda *_: None)
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.fixture
def set_room(monkeypatch):
    def set_to(size):
        monkeypatch.setattr(tuning, "ROOM_BYTES", size)
        monkeypatch.setattr(tuning, "CPU_ROOM_BYTES", size)
        monkeypatch.setattr(tuning, "QUERIES_TO_SHARE_KEYS", 3)
        monkeypatch.setattr(tuning, "QUERIES_TO_SHARE_A_COPY", 3)
        jax.clear_caches()

    yield set_to
    jax.clear_caches()
