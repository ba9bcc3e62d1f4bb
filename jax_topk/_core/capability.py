"""Which GPU the kernels that are compiled while lowering are for."""

import jax

# For lowering on a machine that has none.
_CAPABILITY_WITHOUT_A_GPU = 80


def _capabilities() -> set[int]:
    try:
        devices = jax.local_devices(backend="cuda")
    except RuntimeError:
        return {_CAPABILITY_WITHOUT_A_GPU}
    return {int(device.compute_capability.replace(".", "")) for device in devices}


def compute_capability() -> int:
    return min(_capabilities())


def is_hopper() -> bool:
    """Its own instructions run on no other GPU, earlier or later."""
    return _capabilities() == {90}
