"""Reads the Triton kernels out of a lowered program."""

import re
import subprocess
import zlib
from typing import NamedTuple

import pytest
from jax.extend.mlir import ir

from jax_topk._core import assembler

# What a block may have, from the CUDA programming guide's table of compute capabilities.
SHARED_KIB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}


class TritonKernel(NamedTuple):
    name: str
    shared_bytes: int
    target: str
    ptx_version: str
    ptx: str
    pointer_types: list[str]
    buffer_types: list[str]  # The operands' and then the results', which is how they are passed.


def protobuf_fields(message):
    """By number, for a message of integers and byte strings."""
    stream, fields = iter(message), {}

    def integer(byte):
        return byte if byte < 128 else byte - 128 + (integer(next(stream)) << 7)

    for first in stream:
        number, kind = divmod(integer(first), 8)
        value = integer(next(stream))
        fields[number] = bytes(next(stream) for _ in range(value)) if kind == 2 else value
    return fields


def kernel_of(call):
    """The numbers are those of jaxlib's triton.proto."""
    if "mhlo.backend_config" in call.attributes:
        description = ir.DictAttr(call.attributes["mhlo.backend_config"])["opaque"]
    else:
        description = call.attributes["backend_config"]
    message = zlib.decompress(ir.StringAttr(description).value_bytes)
    kernel = protobuf_fields(protobuf_fields(protobuf_fields(message)[1])[1])
    ptx = kernel[4].decode()
    target, version = (re.search(rf"\.{word} (\S+)", ptx)[1] for word in ("target", "version"))
    signature = re.search(r"tt\.func public .*", kernel[5].decode())[0]
    pointers = re.findall(r"!tt\.ptr<(\w+)>", signature)
    buffers = [str(value.type.element_type) for value in (*call.operands, *call.results)]
    name, shared_bytes = kernel[1].decode(), kernel.get(3, 0)
    return TritonKernel(name, shared_bytes, target, version, ptx, pointers, buffers)


def triton_kernels(lowered):
    kernels = []

    def visit(operation):
        attributes = operation.attributes
        if "call_target_name" in attributes and "triton" in str(attributes["call_target_name"]):
            kernels.append(kernel_of(operation))
        return ir.WalkResult.ADVANCE

    lowered.compiler_ir().operation.walk(visit)
    return kernels


def machine_code(kernel, folder):
    """As jaxlib would assemble it. Triton's wheel has a disassembler."""
    from triton.knobs import nvidia

    source, binary = folder / "kernel.ptx", folder / "kernel.cubin"
    source.write_text(kernel.ptx)
    ptxas = assembler._assembler(assembler._RECENT)[0] or pytest.skip("there is no ptxas")
    subprocess.check_call([ptxas, "-arch", kernel.target, source, "-o", binary])
    return subprocess.check_output([nvidia.nvdisasm.path, binary], text=True)
