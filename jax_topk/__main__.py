"""`python -m jax_topk`: what was built, the devices, and a short check of each."""

import sys

import jax
import numpy as np

import jax_topk
from jax_topk._core import capability, driver, triton
from jax_topk._core.native import LIBRARIES

# Rows, n and k: one shape for each main kernel.
_SHAPES = ((64, 32, 4), (64, 256, 8), (4, 50257, 50), (1, 2**20, 5000))


def _is_exact(device: jax.Device) -> bool:
    rng = np.random.default_rng(0)
    for rows, n, k in _SHAPES:
        scores = rng.integers(0, 1000, (rows, n)).astype(np.float32)
        values, indices = jax_topk.top_k(jax.device_put(scores, device), k)
        expected = np.argsort(-scores, kind="stable")[:, :k]
        expected_values = np.take_along_axis(scores, expected, -1)
        if not (np.array_equal(indices, expected) and np.array_equal(values, expected_values)):
            return False
    return True


def _report_on_the_gpu() -> None:
    if capability.visible():
        print(f"triton kernels: {triton.why_missing() or 'ready'}")
        return
    extra, problem = driver.find()
    if extra:
        fix = f"install jax-topk's {extra} extra, and check that JAX_PLATFORMS does not hide it"
        problem = driver.unused(f"JAX does not see it; {fix}")
    if problem:
        print(f"Warning: {problem}")


def main() -> int:
    print(f"jax_topk {jax_topk.__version__} on jax {jax.__version__}")
    for platform, library in LIBRARIES.items():
        print(f"{platform} kernels: {library.description or library.problem}")
    _report_on_the_gpu()
    passed = True
    for device in dict.fromkeys([*jax.local_devices(), jax.local_devices(backend="cpu")[0]]):
        is_exact = _is_exact(device)
        print(f"{device} ({device.device_kind}): self-check {'passed' if is_exact else 'FAILED'}")
        passed &= is_exact
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
