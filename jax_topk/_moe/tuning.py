"""The numbers that choose between kernels and XLA, to route tokens and to group slots."""

from typing import NamedTuple

from jax_topk._core.capability import tuning_for


class Tuning(NamedTuple):
    # Each block of the kernel reads every slot, for a few hundred rows. Past this product a sort is
    # quicker.
    max_slots_times_rows: int = 2**35
    # Fewer rows count as this many: their blocks all run at once, and they are sorted sooner too.
    rows_that_fill_a_gpu: int = 2**17
    # With two experts, the router's fixed work for each token then outweighs XLA's launches.
    max_tokens_for_two_experts: int = 2**18


_TABLE = {90: Tuning()}  # Measured on an H100 and an H200.


def tuning() -> Tuning:
    return tuning_for(_TABLE)
