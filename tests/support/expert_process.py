"""One of two processes that share a layer's experts. test_expert_meshes.py starts both."""

import sys

import jax
import numpy as np
from jax.sharding import PartitionSpec as P

port, rank = map(int, sys.argv[1:])
address = f"127.0.0.1:{port}"
jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)

from tests.support.expert_cases import Layer  # noqa: E402


def own_half(array):
    sharding = jax.NamedSharding(jax.sharding.get_mesh(), P("experts"))
    return jax.make_array_from_process_local_data(sharding, np.split(array, 2)[rank])


def check(case):
    @jax.shard_map(in_specs=P("experts"), out_specs=P("experts"))
    def layer(operands):
        return case.run(None, axis_name="experts", **operands)

    def gathered(**operands):
        return jax.sharding.reshard(layer(operands), P())

    found = case.with_gradients(gathered, jax.tree.map(own_half, case.operands))
    case.check_all(*jax.jit(lambda tree: jax.sharding.reshard(tree, P()))(found))


capacities = None, 5, 20
with jax.set_mesh(jax.make_mesh((2,), ("experts",))):
    for capacity in capacities:
        check(Layer(is_pair=True, bias="f32", residual="f32", capacity=capacity, devices=2))
print(f"{len(capacities)} layers are right on {jax.process_count()} processes")
