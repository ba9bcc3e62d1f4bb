"""Compiles and launches the kernel with CuTe DSL."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import cutlass
import jax
import jax.numpy as jnp
from cutlass import cute
from cutlass._mlir import ir
from cutlass._mlir.dialects import arith
from cutlass.jax import cutlass_call

from jax_topk._select.top_k.cute.kernel import top_k
from jax_topk._select.top_k.cute.plan import BLOCK_THREADS, Plan
from jax_topk._select.top_k.cute.rows import Buffers
from jax_topk._select.top_k.cute.warp import Span, Tiling


def _integer(itemsize: int) -> Any:
    return ir.IntegerType.get_signless(8 * itemsize)


def _operator(build: Callable[[Any, Any], Any]) -> Callable[[Any, Any], "Register"]:
    def apply(a: "Register", b: "Register | int") -> "Register":
        other = DslWarp.constant(b, a.itemsize) if isinstance(b, int) else b
        return Register(build(a.value, other.value))

    return apply


class Register:
    """An unsigned value. The DSL's own integers take a Python integer as signed, and promote."""

    def __init__(self, value: Any) -> None:
        self.value = value

    @property
    def itemsize(self) -> int:
        return self.value.type.width // 8

    def to_dsl(self) -> Any:
        return (cutlass.Uint64 if self.itemsize == 8 else cutlass.Uint32)(self.value)

    __add__ = _operator(arith.addi)
    __sub__ = _operator(arith.subi)
    __mul__ = _operator(arith.muli)
    __and__ = _operator(arith.andi)
    __or__ = _operator(arith.ori)
    __xor__ = _operator(arith.xori)
    __lshift__ = _operator(arith.shli)
    __rshift__ = _operator(arith.shrui)
    __lt__ = _operator(functools.partial(arith.cmpi, arith.CmpIPredicate.ult))
    __gt__ = _operator(functools.partial(arith.cmpi, arith.CmpIPredicate.ugt))


def _from_dsl(number: Any) -> Register:
    return Register(number.ir_value())


def _to_dsl(registers: Sequence[Register]) -> list[Any]:
    return [register.to_dsl() for register in registers]


class _Copy:
    """One lane's part of a tiled copy between memory and registers."""

    def __init__(self, operation: Any, span: Span, tiling: Tiling, **options: bool) -> None:
        # Pairs of 16-bit entries move as words: apart, each would cost an instruction.
        self.packs = span.itemsize == 2 and tiling.vector > 1
        entry = cutlass.Uint16 if span.itemsize == 2 else cutlass.Uint32
        self.element = cutlass.Uint32 if self.packs else entry
        access_bytes = tiling.vector * span.itemsize
        self.atom = cute.make_copy_atom(
            operation, entry, num_bits_per_copy=8 * access_bytes, **options
        )
        first = span.row * span.width + DslWarp.resize(span.begin, 8)
        address = cutlass.Int64((span.address + first * span.itemsize).value)
        pointer = cute.make_ptr(entry, address, cute.AddressSpace.gmem, assumed_align=access_bytes)
        self.memory = _partition(self.atom, tiling, cute.make_tensor(pointer, tiling.size))
        self.entries = cute.make_fragment_like(self.memory)
        self.registers = cute.recast_tensor(self.entries, self.element)
        self._accesses = (tiling.run // tiling.vector, tiling.repeats)

    def run(self, source: Any, destination: Any, wanted: Sequence[Register | None]) -> None:
        conditions = cute.make_rmem_tensor(self._accesses, cutlass.Boolean)
        for access, condition in enumerate(wanted):
            conditions[access] = cutlass.Boolean(True if condition is None else condition.value)
        cute.copy(self.atom, source, destination, pred=conditions)


def _partition(atom: Any, tiling: Tiling, tile: Any) -> Any:
    layouts = map(cute.make_layout, (tiling.lanes, tiling.run))
    member = cute.arch.thread_idx()[0] & (tiling.lanes - 1)
    return cute.make_tiled_copy_tv(atom, *layouts).get_slice(member).partition_S(tile)


class DslWarp:
    """A `Warp` that emits code."""

    def __init__(self) -> None:
        self.thread = _from_dsl(cute.arch.thread_idx()[0])
        self.block = _from_dsl(cute.arch.block_idx()[0])

    @staticmethod
    def constant(number: int, itemsize: int = 4) -> Register:
        sign = 1 << (8 * itemsize - 1)
        return Register(arith.constant(_integer(itemsize), (number ^ sign) - sign))

    @staticmethod
    def resize(value: Register, itemsize: int) -> Register:
        if value.itemsize == itemsize:
            return value
        convert = arith.extui if value.itemsize < itemsize else arith.trunci
        return Register(convert(_integer(itemsize), value.value))

    def min(self, a: Register, b: Register) -> Register:
        return Register(arith.minui(a.value, b.value))

    def max(self, a: Register, b: Register) -> Register:
        return Register(arith.maxui(a.value, b.value))

    def select(self, condition: Register, a: Register, b: Register) -> Register:
        return Register(arith.select(condition.value, a.value, b.value))

    def shuffle_xor(self, value: Register, lane_mask: int) -> Register:
        return _from_dsl(cute.arch.shuffle_sync_bfly(value.to_dsl(), lane_mask))

    def from_next_lane(self, value: Register) -> Register:
        return _from_dsl(cute.arch.shuffle_sync_down(value.to_dsl(), 1))

    def columns(self, tiling: Tiling) -> list[Register]:
        atom = cute.make_copy_atom(cute.nvgpu.CopyUniversalOp(), cutlass.Uint32)
        own = _partition(atom, tiling, cute.make_identity_tensor(tiling.size))
        return [_from_dsl(cutlass.Int32(own[i])) for i in range(cute.size(own))]

    def load(self, span: Span, tiling: Tiling, wanted: Sequence[Register | None]) -> list[Register]:
        copy = _Copy(cute.nvgpu.CopyG2ROp(), span, tiling, invariant=True)
        copy.registers.fill(0)
        copy.run(copy.memory, copy.entries, wanted)
        words = [
            self.resize(_from_dsl(copy.registers[i]), 4) for i in range(cute.size(copy.registers))
        ]
        if copy.packs:
            return [half for word in words for half in (word << 16, word)]
        return words if span.itemsize == 4 else [word << 16 for word in words]

    def store(
        self, span: Span, tiling: Tiling, entries: list[Register], wanted: list[Register]
    ) -> None:
        copy = _Copy(cute.nvgpu.CopyR2GOp(), span, tiling)
        if copy.packs:
            pairs = zip(entries[::2], entries[1::2], strict=True)
            entries = [(low >> 16) | (high & 0xFFFF0000) for low, high in pairs]
        elif span.itemsize == 2:
            entries = [self.resize(entry >> 16, 2) for entry in entries]
        for i, word in enumerate(entries):
            copy.registers[i] = copy.element(word.value)
        copy.run(copy.entries, copy.memory, wanted)

    def repeat(
        self,
        count: Register,
        body: Callable[[Register, list[Register]], list[Register]],
        state: list[Register],
    ) -> list[Register]:
        loop = cutlass.for_generate(
            0, count.value, iter_args=_to_dsl(state), unroll=cutlass.LoopUnroll(count=1)
        )
        for step, carried, results in loop:
            cutlass.yield_out(_to_dsl(body(Register(step), [*map(_from_dsl, carried)])))
            state = [*map(_from_dsl, results)]
        return state

    def if_any(
        self, condition: Register, body: Callable[[], list[Register]], otherwise: list[Register]
    ) -> list[Register]:
        unchanged = _to_dsl(otherwise)
        results = cutlass.if_generate(
            cute.arch.vote_any_sync(cutlass.Boolean(condition.value)),
            lambda: _to_dsl(body()),
            lambda: unchanged,
            return_types=[type(number) for number in unchanged],
        )
        return [*map(_from_dsl, results if len(unchanged) > 1 else [results])]


@cute.kernel
def jax_topk_cute(addresses: Any, rows: cutlass.Int64, plan: cutlass.Constexpr) -> None:
    top_k(DslWarp(), plan, Buffers(*map(_from_dsl, addresses)), _from_dsl(rows))


def _count_rows(operand: Any) -> Any:
    """When the call runs, so that a batch may be symbolic. Only the product needs 64 bits."""
    return functools.reduce(lambda a, b: a * b, map(cutlass.Int64, operand.shape[:-1]))


def _addresses(*tensors: Any) -> list[Any]:
    return [cutlass.Int64(tensor.iterator.toint()) for tensor in tensors]


@cute.jit
def _launch(
    stream: Any, operand: Any, window: Any, values: Any, indices: Any, *, plan: cutlass.Constexpr
) -> None:
    rows = _count_rows(operand)
    blocks = cutlass.Int32((rows + (plan.block_rows - 1)) // plan.block_rows)
    jax_topk_cute(_addresses(operand, values, indices, *window), rows, plan).launch(
        grid=(blocks, 1, 1), block=(BLOCK_THREADS, 1, 1), stream=stream
    )


def launch(plan: Plan, rows: jax.Array, window: Sequence[jax.Array]) -> list[jax.Array]:
    """`rows` has at least one batch axis. `window` holds each row's two ends, or nothing."""
    shape = (*rows.shape[:-1], plan.k)
    results = [jax.ShapeDtypeStruct(shape, dtype) for dtype in (rows.dtype, jnp.int32)]
    # Without a key, the DSL traces the kernel a second time to make one.
    call = cutlass_call(_launch, output_shape_dtype=results, compile_key=__name__, plan=plan)
    return list(call(rows, tuple(window)))
