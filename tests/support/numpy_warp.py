"""Runs the CuTe kernel's own code on NumPy arrays, with one element for each thread of the grid."""

import numpy as np

from jax_topk._select.top_k.cute.kernel import top_k
from jax_topk._select.top_k.cute.plan import BLOCK_THREADS
from jax_topk._select.top_k.cute.rows import Buffers

BASE = 2**40 - 256  # Sums of addresses carry past 32 bits.


class Memory:
    """Refuses an access that is not aligned, a read that is not allowed, and a second write."""

    def __init__(self, inputs, outputs, readable):
        arrays = [inputs[0], *outputs, *inputs[1:]]
        # Buffers lie apart, aligned to no more than XLA promises.
        self.offsets = np.cumsum([16, *(array.nbytes // 32 * 32 + 64 for array in arrays)])
        self.bytes = np.zeros(self.offsets[-1], np.uint8)
        self.readable, self.unwritten = np.zeros((2, self.bytes.size), bool)
        self.outputs = []
        for number, (array, offset) in enumerate(zip(arrays, self.offsets, strict=False)):
            span = slice(offset, offset + array.nbytes)
            if number in (1, 2):
                self.unwritten[span] = True
                self.outputs.append(self.bytes[span].view(array.dtype).reshape(array.shape))
            else:
                self.bytes[span] = np.frombuffer(array.tobytes(), np.uint8)
                self.readable[span] = True if number else readable.repeat(array.itemsize)
        self.addresses = [BASE + int(offset) for offset in self.offsets[:-1]]

    def places(self, address, size, allowed):
        assert not (address % size).any(), "an access is not aligned"
        places = (address - BASE).astype(np.int64)[:, None] + np.arange(size)
        assert (places >= 0).all()
        assert allowed[places].all(), "an access is out of bounds"
        return places

    def load(self, address, size, wanted):
        data = np.zeros((address.size, size), np.uint8)
        data[wanted] = self.bytes[self.places(address[wanted], size, self.readable)]
        return data

    def store(self, address, data, wanted):
        places = self.places(address[wanted], data.shape[1], self.unwritten)
        self.unwritten[places] = False
        self.bytes[places] = data[wanted]


class NumpyWarp:
    min, max, select = map(staticmethod, (np.minimum, np.maximum, np.where))

    def __init__(self, blocks, memory=None):
        self.threads = np.arange(blocks * BLOCK_THREADS, dtype=np.uint32)
        self.block, self.thread = divmod(self.threads, BLOCK_THREADS)
        self.memory, self.active = memory, np.ones(self.threads.size, bool)
        self.branches = []  # For each, the share of warps that took it.

    def constant(self, number, itemsize=4):
        return np.full(self.threads.size, number, f"u{itemsize}")

    def resize(self, value, itemsize):
        return value.astype(f"u{itemsize}")

    def shuffle_xor(self, value, lane_mask):
        assert 0 < lane_mask < 32
        return value[self.threads ^ lane_mask]

    def from_next_lane(self, value):
        return value[self.threads + (self.threads % 32 < 31)]

    def columns(self, tiling):
        member = self.thread % tiling.lanes
        return [
            (repeat * tiling.lanes + member) * tiling.run + i
            for repeat in range(tiling.repeats)
            for i in range(tiling.run)
        ]

    def _accesses(self, span, tiling, wanted):
        for column, condition in zip(self.columns(tiling)[:: tiling.vector], wanted, strict=True):
            address = span.address + (span.row * span.width + span.begin + column) * span.itemsize
            yield address, self.active & (True if condition is None else condition)

    def load(self, span, tiling, wanted):
        size = tiling.vector * span.itemsize
        parts = [self.memory.load(a, size, w) for a, w in self._accesses(span, tiling, wanted)]
        entries = np.hstack(parts).view(f"u{span.itemsize}").astype(np.uint32).T
        # The kernel may not count on the bits below an entry.
        return list(entries if span.itemsize == 4 else entries << 16 | self.threads * 40503 % 2**16)

    def store(self, span, tiling, entries, wanted):
        entries = (np.stack(entries, 1) >> 32 - 8 * span.itemsize).astype(f"u{span.itemsize}")
        parts = np.hsplit(entries.view(np.uint8), len(wanted))
        for (address, own), data in zip(self._accesses(span, tiling, wanted), parts, strict=True):
            self.memory.store(address, data, own)

    def _only_in(self, chosen, otherwise, body, *arguments):
        outer, self.active = self.active, self.active & chosen
        results = body(*arguments)
        self.active = outer
        assert [word.dtype for word in results] == [word.dtype for word in otherwise]
        return [np.where(chosen, *pair) for pair in zip(results, otherwise, strict=True)]

    def repeat(self, count, body, state):
        assert (count == count[::32].repeat(32)).all(), "a warp diverges"
        for step in range(count.max()):
            state = self._only_in(step < count, state, body, self.constant(step), state)
        return state

    def if_any(self, condition, body, otherwise):
        chosen = condition.reshape(-1, 32).any(1).repeat(32)
        self.branches.append(chosen.mean())
        return self._only_in(chosen, otherwise, body) if chosen.any() else otherwise


def memory_for(plan, x, window):
    begin, end = (np.asarray(ends)[..., None] for ends in window or (0, plan.n))
    readable = np.broadcast_to((begin <= np.arange(plan.n)) & (np.arange(plan.n) < end), x.shape)
    outputs = [np.empty((*x.shape[:-1], plan.k), dtype) for dtype in (x.dtype, np.int32)]
    return Memory([np.asarray(array) for array in (x, *window)], outputs, readable)


def run(plan, x, window=()):
    """Returns the values and indices, and the warp that made them."""
    rows, memory = x.size // plan.n, memory_for(plan, x, window)
    warp = NumpyWarp(-(-rows // plan.block_rows), memory)
    buffers = Buffers(*(warp.constant(address, 8) for address in memory.addresses))
    top_k(warp, plan, buffers, warp.constant(rows, 8))
    assert not memory.unwritten.any()
    return memory.outputs, warp
