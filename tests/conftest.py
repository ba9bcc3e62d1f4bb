import os

# Several test processes share one GPU, and the mesh tests need several CPU devices.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Tuning XLA's own kernels would take most of the time on a GPU.
os.environ.setdefault("XLA_FLAGS", "--xla_gpu_autotune_level=0")

import hypothesis
import jax
import pytest

from jax_topk._core import capability, triton
from jax_topk._core.native import LIBRARIES
from tests.support.triton_backends import as_if_large, backend, expert_backend  # noqa: F401

jax.config.update("jax_num_cpu_devices", 8)
# Some users run with this, so the package must.
jax.config.update("jax_numpy_rank_promotion", "raise")

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=30,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

LARGE_BYTES = 20 << 30


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail GPU tests rather than skip")
    parser.addoption("--compute-capability", type=int, help="take this older GPU's paths")


def pytest_configure(config):
    if capability := config.getoption("--compute-capability"):
        build = LIBRARIES["cuda"].description
        if not str(build).endswith(f" for {capability}-virtual"):
            raise pytest.UsageError(f"build with CUDAARCHS={capability}-virtual; this is {build}")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    begun = set()
    for item in items:
        marks = {mark.name for mark in item.iter_markers()}
        # A process keeps the GPU memory that it has used, so one takes all the large tests.
        if "large" in marks:
            item.add_marker(pytest.mark.xdist_group("large"))
        if "sweep" in marks and not marks & {"gpu", "slow"}:
            if item.function in begun:
                item.add_marker(pytest.mark.slow)
            begun.add(item.function)


@pytest.fixture(scope="session", autouse=True)
def older_gpu(request):
    older = request.config.getoption("--compute-capability")
    with pytest.MonkeyPatch.context() as patch:
        if older:
            patch.setattr(triton, "has_float8_instructions", lambda: older >= 89)
            patch.setattr(capability, "is_hopper", lambda: False)
        yield


@pytest.fixture
def known_sample():
    """Makes a GPU sample the places that the emulator does."""
    if jax.default_backend() != "gpu":
        yield
        return
    from jax_topk._core import _cuda

    _cuda.fix_sample_seed(True)
    jax.clear_caches()  # A captured launch keeps its seed.
    yield
    _cuda.fix_sample_seed(False)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        if item.config.getoption("--require-gpu"):
            pytest.fail("--require-gpu was given, but JAX sees no GPU")
        pytest.skip("JAX sees no GPU")
    if item.get_closest_marker("large"):
        memory = jax.devices()[0].memory_stats() or {}
        if memory.get("bytes_limit", LARGE_BYTES) < LARGE_BYTES:
            pytest.skip("the GPU has too little memory")


@pytest.fixture
def lower_for(monkeypatch):
    def lower(architecture, function, *operands):
        monkeypatch.setattr(capability, "visible", lambda: {architecture})
        jax.clear_caches()
        return jax.jit(function).trace(*operands).lower(lowering_platforms=("cuda",))

    yield lower
    jax.clear_caches()
