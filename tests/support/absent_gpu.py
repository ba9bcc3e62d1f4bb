"""Compiles a program that uses every operation for a GPU that is not there, and reports on it.

It runs JAX's real CUDA plugin: the partitioner, XLA's passes and ptxas. A process of its own keeps
that plugin from the other tests.
"""

import json
import re
import sys
import warnings

import jax
import jax.numpy as jnp
from jax.experimental import topologies

import jax_topk
from jax_topk import mx
from jax_topk._core import capability
from tests.support.lowered import SHARED_KIB, triton_kernels
from tests.support.programs import N, selections, uses

# XLA's GpuTargetConfigProto. But for the architecture and its shared memory, any card's will do.
TARGET = """
platform_name: "CUDA" device_description_str: "absent"
gpu_device_info {{
  cuda_compute_capability {{ major: {major} minor: {minor} }}
  shared_memory_per_block: 49152 shared_memory_per_block_optin: {shared}
  shared_memory_per_core: {shared} registers_per_core_limit: 65536 registers_per_block_limit: 65536
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 1024
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  core_count: 64 fpus_per_core: 64 clock_rate_ghz: 1.5
  device_memory_size: 16000000000 memory_bandwidth: 1000000000000 l2_cache_size: 4194304
}}
"""
TOKENS, EXPERTS, WIDTH = 4096, 8, 512


def layer(x, logits, up, down):
    weights, experts = jax_topk.route(logits, 2)
    swiglu = jax_topk.swiglu_interleaved()
    return jax_topk.expert_mlp(x, experts, weights, up, down, activation=swiglu, transposed=True)


def everything(scores, counts, key, x, logits, up, down):
    y, pull_back = jax.vjp(layer, x, logits, up, down)
    slots, sizes = jax_topk.top_k(logits, 2)[1], counts[:EXPERTS]
    fours = mx.Format("e2m1")
    flexpoint = jax_topk.Flexpoint(jnp.float8_e4m3fn, 2.0)
    gates = jax.nn.softmax(logits[:, :2])
    z, reduce_back = jax.vjp(lambda x, gates: jax_topk.reduce_grouped(x, slots, gates), x, gates)
    return (
        selections(scores, counts),
        uses(scores, counts, key),
        jax_topk.filter_logits(scores, temperature=0.5),
        jax_topk.log_probs(scores, counts, top_p=0.9),
        jax_topk.top_k_dot(x, up.reshape(-1, WIDTH), 4),
        jax_topk.top_k_dot(x[:, :64], x[:, 64:128], 4),
        jax_topk.top_k_dot(x.reshape(-1, 8, WIDTH), x, 4, head_weights=logits[:512]),
        jax_topk.merge_top_k(*(jax_topk.top_k(part, 9) for part in jnp.split(scores, 2, 1))),
        jax_topk.max_over_ranks(scores, axis=0),
        pull_back(y),
        reduce_back(z),
        jax.grad(lambda x: jax_topk.reduce_grouped(x, slots).sum(dtype="f4"))(x[:, :9]),
        jax_topk.grouped_matmul(x.astype(jnp.float32), up.astype(jnp.float32).mT, sizes),
        jax_topk.grouped_matmul(
            x, mx.quantize(up, fours), sizes, transposed=True, out_type=jnp.float32
        ),
        mx.dequantize(mx.quantize(x)),
        jax_topk.reduce_grouped(mx.quantize(x, fours), slots, out_type=mx.Format("e5m2")),
        jax_topk.reduce_grouped(x, slots, out_type=flexpoint),
    )


def quantisation(scores, *_):
    return mx.dequantize(mx.quantize(scores))


def main(program, device, *visible):
    """`visible` lists the GPUs that the package is to see, of which `device` runs the program."""
    major, minor = divmod(int(device), 10)
    target = TARGET.format(major=major, minor=minor, shared=SHARED_KIB[int(device)] << 10)
    topology = topologies.get_topology_desc(
        "absent", "cuda", target_config=target, topology="1x1x1"
    )
    sharding = jax.sharding.SingleDeviceSharding(topology.devices[0])
    capability.visible = lambda: set(map(int, visible))
    types = [
        jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)
        for shape, dtype in (
            ((EXPERTS, N), "float32"),
            ((EXPERTS,), "int32"),
            ((2,), "uint32"),
            ((TOKENS, WIDTH), "bfloat16"),
            ((TOKENS, EXPERTS), "float32"),
            ((EXPERTS, 2 * WIDTH, WIDTH), "bfloat16"),
            ((EXPERTS, WIDTH, WIDTH), "bfloat16"),
        )
    ]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        lowered = jax.jit(globals()[program]).trace(*types).lower(lowering_platforms=("cuda",))
    kernels = triton_kernels(lowered)
    report = {
        "warnings": [str(warning.message) for warning in caught],
        "triton": [kernel._asdict() for kernel in kernels],
        "cuda": sorted(set(re.findall(r'call_target="(jax_topk\w+)', lowered.compile().as_text()))),
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
