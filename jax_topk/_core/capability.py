"""Which GPUs the kernels that are compiled while lowering must run on."""

from collections.abc import Mapping
from typing import TypeVar

import jax

# On every GPU: a thread's widest load, the least that memory moves, and a cache line.
VECTOR_BYTES, SECTOR_BYTES, LINE_BYTES = 16, 32, 128

Tuning = TypeVar("Tuning")

OLDEST = 75
# From sm_90 on, Triton writes PTX for that one architecture alone.
_NEWEST_WITH_PORTABLE_PTX = 89
# The shared memory that a block may have, from the CUDA programming guide. Every other GPU has 99.
_SHARED_KIB = {75: 64, 80: 163, 87: 163, 90: 227, 100: 227, 103: 227, 110: 227}
MIN_SHARED_BYTES_FROM_SM_80 = 99 << 10


def visible() -> set[int]:
    """The compute capabilities here. With none, a program is being made for any GPU at all."""
    try:
        devices = jax.local_devices(backend="cuda")
    except RuntimeError:
        return set()
    return {int(device.compute_capability.replace(".", "")) for device in devices}


def compute_capability(least: int = OLDEST) -> int:
    """The newest one whose PTX runs on every GPU here, or with none, on all from `least` on."""
    found = visible() or {least}
    return min(found) if len(found) == 1 else min(*found, _NEWEST_WITH_PORTABLE_PTX)


def tuning_for(table: Mapping[int, Tuning]) -> Tuning:
    """A row applies from its compute capability on. A GPU before them all takes the first."""
    here = min(visible(), default=OLDEST)
    return table[max((row for row in table if row <= here), default=min(table))]


def shared_bytes() -> int:
    """What a block may have on every GPU here, or with none, on all from sm_80 on."""
    limits = [_SHARED_KIB.get(gpu, 0) << 10 or MIN_SHARED_BYTES_FROM_SM_80 for gpu in visible()]
    return min(limits, default=MIN_SHARED_BYTES_FROM_SM_80)


def is_hopper() -> bool:
    """Its own instructions run on no other GPU, earlier or later."""
    return visible() == {90}
