"""Every way to run an operation behind one interface, so that one test body covers them all."""

import dataclasses
import importlib.util

import jax
import numpy as np
import pytest

import jax_topk
from jax_topk._core.capability import compute_capability
from jax_topk._core.native import LIBRARIES
from jax_topk._select.top_k.kernels import BITONIC_KERNELS, BITONIC_MAX_K, BITONIC_MAX_N
from tests.support import emulated_operations, emulator, oracle


@dataclasses.dataclass(frozen=True)
class Implementation:
    name: str | None
    platform: str

    max_entries = 1 << 24  # In a test whose size is free.

    @property
    def is_bitonic(self):
        return self.name in BITONIC_KERNELS

    def takes(self, n, k):
        return not self.is_bitonic or (n <= BITONIC_MAX_N and min(n, k) <= BITONIC_MAX_K)

    def put(self, x):
        return jax.device_put(x, jax.devices(self.platform)[0])

    def run(self, operation, *arguments, **options):
        """Any operation but top_k, with the results as NumPy arrays."""
        placed = [self.put(x) if hasattr(x, "shape") else x for x in arguments]
        result = getattr(jax_topk, operation)(*placed, implementation=self.name, **options)
        return jax.tree.map(np.asarray, result)

    def top_k(self, x, k, **options):
        return jax_topk.top_k(self.put(x), k, implementation=self.name, **options)

    def check(self, x, k, orders=(True, False), **options):
        if not self.takes(x.shape[options.get("axis", -1)], k):
            pytest.skip("outside the bitonic kernel's range")
        for is_sorted in orders:
            values, indices = self.top_k(x, k, sorted=is_sorted, **options)
            want_values, want_indices = oracle.top_k(x, k, sorted=is_sorted, **options)
            oracle.assert_same_bits(indices, want_indices)
            oracle.assert_same_bits(values, want_values)


@dataclasses.dataclass(frozen=True)
class Emulated(Implementation):
    """Takes what the FFI handler does: [rows, n] of a native type, and k from 1 to n."""

    device: emulator.Device

    max_entries = 1 << 18

    def run(self, operation, *arguments, **options):
        return getattr(emulated_operations, operation)(*arguments, device=self.device, **options)

    def top_k(self, x, k, **options):
        return emulator.top_k(np.asarray(x), k, device=self.device, family=self.name, **options)[:2]


def on_gpu(value, id):
    return pytest.param(value, id=id, marks=pytest.mark.gpu)


def emulated(name, device, id):
    return pytest.param(Emulated(name, "cpu", device), id=f"emulated-{id}", marks=pytest.mark.slow)


needs_cuda_kernels = pytest.mark.skipif(
    bool(LIBRARIES["cuda"].problem), reason=str(LIBRARIES["cuda"].problem)
)
needs_cute = pytest.mark.skipif(
    importlib.util.find_spec("cutlass") is None or compute_capability(80) < 80,
    reason="needs nvidia-cutlass-dsl, and no GPU older than sm_80",
)

GPU_KERNELS = [
    on_gpu(Implementation(name, "gpu"), f"gpu-{name}") for name in (None, "bitonic", "sampled")
]
THROUGH_JAX = [
    pytest.param(Implementation("xla", "cpu"), id="xla"),
    pytest.param(Implementation("cpu", "cpu"), id="cpu"),
    on_gpu(Implementation("xla", "gpu"), "gpu-xla"),
    *GPU_KERNELS,
    pytest.param(Implementation("cute", "gpu"), id="gpu-cute", marks=[pytest.mark.gpu, needs_cute]),
]
EMULATED = [
    emulated("bitonic", emulator.ONE_MULTIPROCESSOR, "bitonic"),
    emulated("sampled", emulator.ONE_MULTIPROCESSOR, "sampled"),
    emulated(None, emulator.H100, "h100"),
    emulated(None, emulator.T4, "t4"),
]

through_jax = pytest.mark.parametrize("implementation", THROUGH_JAX)
everywhere = pytest.mark.parametrize("implementation", THROUGH_JAX + EMULATED)


# For the operations whose implementations are "xla" and "cuda". On a CPU, the default is a C++
# kernel, or XLA on the C++ top_k.
CUDA_THROUGH_JAX = [
    pytest.param(Implementation("xla", "cpu"), id="xla"),
    pytest.param(Implementation(None, "cpu"), id="cpu"),
    on_gpu(Implementation("cuda", "gpu"), "gpu-cuda"),
]
CUDA_KERNELS = [CUDA_THROUGH_JAX[-1], *EMULATED[2:]]
cuda_through_jax = pytest.mark.parametrize("implementation", CUDA_THROUGH_JAX)
cuda_kernels = pytest.mark.parametrize("implementation", CUDA_KERNELS)
cuda_everywhere = pytest.mark.parametrize("implementation", CUDA_THROUGH_JAX + EMULATED[2:])
# For kernels that run alike on every GPU.
cuda_anywhere = pytest.mark.parametrize("implementation", CUDA_THROUGH_JAX + EMULATED[3:])
