"""The sort skeleton: one kernel for rows that fit a workgroup, one that picks only their first few, and one that
merges the sorted runs of longer rows.
"""

from __future__ import annotations

from math import prod
from typing import NamedTuple

from lazygrad.codegen import index as ix
from lazygrad.codegen.builder import Builder
from lazygrad.codegen.index import Expr
from lazygrad.codegen.ir import Do, Type, Value, literal, type_of
from lazygrad.codegen.skeletons import combine
from lazygrad.codegen.skeletons.combine import Partial
from lazygrad.codegen.spec import SortSpec
from lazygrad.codegen.stores import Writer
from lazygrad.codegen.target import WORD, Limits
from lazygrad.graph.node import Node
from lazygrad.graph.sizes import bounds_of, surely_less, usual, varies
from lazygrad.ops.dtypes import DType
from lazygrad.ops.primitives import Op

MAX_BLOCK = 2048  # the most elements that a workgroup sorts
MIN_BLOCK = 256  # shorter rows share a workgroup
HELD_BITS = 3  # a thread of the network holds 2**3 elements at a time
BANKS = 32  # of shared memory
MERGE_THREADS = 256
MERGED_EACH = 8  # elements for a thread, where there are enough to fill the device even so
FEW_KEPT = 16  # up to this many are picked one by one, if that takes fewer rounds than the network has
PICK_THREADS, PICKED_FROM = 128, 16  # the elements that a thread holds while it does


class MergeRuns(NamedTuple):
    """The arg of a SORT whose rows are sorted runs of `length`: it gives the order that merges them in pairs."""

    descending: bool
    length: int


class _Heads(NamedTuple):
    """The next position in each of two runs."""

    left: Value
    right: Value
    left_goes_first: Value


def sort_block(dtype: DType, limits: Limits) -> int:
    """The longest row that one kernel sorts. Shared memory holds each element's key, and a word for its position."""
    block = MAX_BLOCK
    while block * (dtype.itemsize + WORD) > limits.shared_bytes or block >> HELD_BITS > limits.threads:
        block //= 2
    return block


def _keeps_few(keep: int, length: int) -> bool:
    return not varies(length) and surely_less(keep - 1, min(FEW_KEPT, length // PICKED_FROM))


def write_sort(writer: Writer, spec: SortSpec) -> None:
    if isinstance(spec.node.arg, MergeRuns):
        _write_merge(writer, spec.node)
    elif _keeps_few(spec.node.arg.keep, spec.node.srcs[0].shape[-1]):
        _write_picks(writer, spec.node)
    else:
        _write_bitonic_sort(writer, spec.node)


def _write_picks(writer: Writer, node: Node) -> None:
    """A row stays in registers. In each round its threads find the first of what is left, and strike that out."""
    code, source, (descending, keep) = writer.code, node.srcs[0], node.arg
    outer_shape, length = source.shape[:-1], source.shape[-1]
    rows, threads = prod(outer_shape), min(PICK_THREADS, code.limits.threads)
    lanes = min(ix.power_of_two(length) // PICKED_FROM, threads)
    group, thread = code.launch(ix.ceil_div(rows * lanes, threads), threads)
    row, lane = group * (threads // lanes) + thread // lanes, thread % lanes
    outer = ix.unflatten(code.clamp(row, rows), outer_shape)
    struck_out = combine.last_key(type_of(source.dtype)), combine.LAST_KEY  # it loses even a tie
    held = []
    for run in range(ix.ceil_div(length, 4 * lanes)):
        for column in [(lane + run * lanes) * 4 + i for i in range(4)]:
            value = writer.value(source, (*outer, code.clamp(column, length)))
            key = combine.sort_key(code, value, descending, nan_first=descending)
            key = code.select(code.below(column, length), key, struck_out[0])
            held.append((code.declare("key", key), code.declare("position", code.index(column))))
    merge = combine.merge_by_key(code)
    with code.loop(keep) as place:
        ((_, winner),) = combine.all_reduce(code, [(merge, combine.tree_reduce(merge, held))], lanes)
        with code.when(code.all(code.below(row, rows), code.below(lane, 1))):
            code.store(writer.outputs[node], row * keep + place, code.op(Op.BITCAST, winner, type="i32"))
        for key, position in held:
            has_won = code.op(Op.EQ, position, winner)
            for register, value in zip((key, position), struck_out, strict=True):
                code.assign(register, code.select(has_won, value, register))
        if lanes > code.limits.subgroup:
            code.barrier()


class _Network:
    """A bitonic network on (sort key, position) pairs in shared memory.

    Each of its steps compares the slots that differ in one bit, and a stage goes through those bits from high to low.
    So a thread takes eight slots that differ in three neighbouring bits, and does three steps in its registers. On
    a full device it takes four bits.
    """

    def __init__(self, code: Builder, key_type: Type, block: int, row: int, bits: int) -> None:
        self.code, self.block, self.row, self.bits = code, block, row, bits
        self.arrays = code.share("keys", key_type, block), code.share("order", "u32", block)

    def _place(self, slot: Value) -> Expr:
        """Mixing in the higher bits keeps neighbouring threads in different banks, whichever bits they hold."""
        code = self.code
        higher = code.op(Op.AND, code.op(Op.SHR, slot, literal(self.bits)), literal(BANKS - 1))
        return code.variable(code.op(Op.XOR, slot, higher), self.block)

    def load(self, slot: Value) -> Partial:
        return tuple([self.code.load(array, self._place(slot)) for array in self.arrays])

    def store(self, slot: Value, pair: Partial) -> None:
        for array, value in zip(self.arrays, pair, strict=True):
            self.code.store(array, self._place(slot), value)

    def _step(self, held: list[Partial], slots: list[Value], gap: int, size: Value) -> None:
        code = self.code
        for i in [i for i in range(len(held)) if not i & gap]:
            falling_bit = code.op(Op.AND, slots[i], code.op(Op.AND, size, literal(self.row - 1)))
            should_rise = code.op(Op.EQ, falling_bit, literal(0))
            swaps = code.op(Op.NE, combine.precedes(code, held[i], held[i + gap]), should_rise)
            for a, b in zip(held[i], held[i + gap], strict=True):
                first, second = code.select(swaps, b, a), code.select(swaps, a, b)
                code.assign(a, first)
                code.assign(b, second)

    def _steps(self, number: Value, bits_left: Value, size: Value) -> None:
        """Those for the highest of the bits that the stage has left. `number` picks the thread's slots."""
        code = self.code
        bits = code.op(Op.MIN, bits_left, literal(self.bits))
        lowest = code.op(Op.SUB, bits_left, bits)
        above = code.op(Op.SHL, code.op(Op.SHR, number, lowest), lowest)
        first = code.op(Op.ADD, code.op(Op.SHL, above, literal(self.bits)), code.op(Op.SUB, number, above))
        slots = [code.op(Op.ADD, first, code.op(Op.SHL, literal(i), lowest)) for i in range(1 << self.bits)]
        held = [tuple([code.declare("held", value) for value in self.load(slot)]) for slot in slots]
        for bit in reversed(range(self.bits)):
            with code.when(code.op(Op.LT, literal(bit), bits)):
                self._step(held, slots, 1 << bit, size)
        for slot, pair in zip(slots, held, strict=True):
            self.store(slot, pair)

    def sort_rows(self) -> None:
        code, stages = self.code, ix.log2(self.row)
        with code.loop(stages) as stage:
            size = code.op(Op.SHL, literal(2), code.index(stage), name="size")
            with code.loop(ix.ceil_div(stages, self.bits), stop=code.index(stage // self.bits + 1)) as turn:
                self._steps(code.index(code.thread), code.index(stage + 1 - turn * self.bits), size)
                code.barrier()


def _write_bitonic_sort(writer: Writer, node: Node) -> None:
    code, source, (descending, keep) = writer.code, node.srcs[0], node.arg
    outer_shape, length = source.shape[:-1], source.shape[-1]
    rows, padded = prod(outer_shape), ix.power_of_two(length)
    block = max(min(bounds_of(padded).high, sort_block(source.dtype, code.limits)), MIN_BLOCK)
    fills_device = code.limits.unroll and block == MAX_BLOCK and usual(source.size) >= 4 * block * code.limits.units
    bits = HELD_BITS + 1 if fills_device else HELD_BITS
    threads = block >> bits
    group, thread = code.launch(ix.ceil_div(rows * padded, block), threads)
    last_key = combine.last_key(type_of(source.dtype))
    network = _Network(code, last_key.type, block, padded, bits)

    def row_and_column(slot: Expr) -> tuple[Expr, Expr]:
        return group * (block // padded) + slot // padded, slot % padded

    def load(step: Expr) -> None:
        slot = step * threads + thread
        row, column = row_and_column(slot)
        index = (*ix.unflatten(code.clamp(row, rows), outer_shape), code.clamp(column, length))
        key = combine.sort_key(code, writer.value(source, index), descending, nan_first=descending)
        network.store(code.index(slot), (code.select(code.below(column, length), key, last_key), code.index(column)))

    def store(step: Expr) -> None:
        slot = step * threads + thread
        row, column = row_and_column(slot)
        with code.when(code.all(code.below(row, rows), code.below(column, keep))):
            _, position = network.load(code.index(slot))
            code.store(writer.outputs[node], row * keep + column, code.op(Op.BITCAST, position, type="i32"))

    code.repeat(block // threads, load, unroll=4 if code.limits.unroll else 1)
    code.barrier()
    network.sort_rows()
    code.repeat(block // threads, store, unroll=1)


def _write_merge(writer: Writer, node: Node) -> None:
    """Each thread finds, by bisection, how many of the elements before its own come from the left run."""
    code, source, (descending, run) = writer.code, node.srcs[0], node.arg
    length, threads = source.shape[-1], min(MERGE_THREADS, code.limits.threads)
    fills_device = usual(node.size) >= MERGED_EACH * MERGE_THREADS * code.limits.units
    each = MERGED_EACH if fills_device and length % MERGED_EACH == 0 else 1
    group, thread = code.launch(ix.ceil_div(node.size, threads * each), threads)
    flat = (group * threads + thread) * each
    *row, column = ix.unflatten(code.clamp(flat // each, node.size // each) * each, node.shape)
    left_start, before = code.index(column // (2 * run) * (2 * run)), code.index(column % (2 * run))
    right_start = code.op(Op.MIN, code.op(Op.ADD, left_start, literal(run)), literal(length))
    right_end = code.op(Op.MIN, code.op(Op.ADD, left_start, literal(2 * run)), literal(length))
    left_count, right_count = code.op(Op.SUB, right_start, left_start), code.op(Op.SUB, right_end, right_start)

    def heads(from_left: Value, taken: Value) -> _Heads:
        """Where the runs stand once they have given `taken` elements, of which `from_left` came from the left."""
        left = code.op(Op.ADD, left_start, from_left)
        right = code.op(Op.SUB, code.op(Op.ADD, right_start, taken), from_left)
        values = [writer.value(source, (*row, writer.position(place, length))) for place in (left, right)]
        keys = [combine.sort_key(code, value, descending, nan_first=descending) for value in values]
        return _Heads(left, right, code.op(Op.LE, *keys))

    low = code.declare("low", code.op(Op.SUB, before, code.op(Op.MIN, before, right_count)))
    high = code.declare("high", code.op(Op.MIN, before, left_count))
    with code.loop(run.bit_length() + 1):
        with code.when(code.op(Op.LE, high, low)):
            code.do(Do.BREAK)
        middle = code.op(Op.SHR, code.op(Op.ADD, low, high), literal(1))
        needs_more = heads(middle, code.op(Op.SUB, before, literal(1))).left_goes_first
        code.assign(low, code.select(needs_more, code.op(Op.ADD, middle, literal(1)), low))
        code.assign(high, code.select(needs_more, high, middle))
    order, from_left = [], code.op(Do.COPY, low)
    for i in range(each):
        left, right, left_goes_first = heads(from_left, code.index(column % (2 * run) + i))
        left_remains, right_is_spent = code.op(Op.LT, left, right_start), code.op(Op.LE, right_end, right)
        takes_left = code.all(left_remains, code.op(Op.OR, right_is_spent, left_goes_first))
        order.append(code.op(Op.BITCAST, code.select(takes_left, left, right), type="i32"))
        from_left = code.op(Op.ADD, from_left, code.select(takes_left, literal(1), literal(0)))
    with code.when(code.below(flat, node.size)):
        for start in range(0, each, 4):
            together = order[start : start + 4]
            code.write(writer.outputs[node], [flat + start + i for i in range(len(together))], together)
