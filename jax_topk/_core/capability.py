"""Which GPU the kernels that are compiled while lowering are for."""

import jax

# For lowering on a machine that has none.
_CAPABILITY_WITHOUT_A_GPU = 80


def compute_capability() -> int:
    try:
        devices = jax.local_devices(backend="cuda")
    except RuntimeError:
        return _CAPABILITY_WITHOUT_A_GPU
    return min(int(device.compute_capability.replace(".", "")) for device in devices)
