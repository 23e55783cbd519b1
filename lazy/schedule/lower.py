"""Lowering: the scheduler's own copy of a program, with the ops that no one kernel can do rewritten into several.

A workgroup scans at most 1,024 elements, so a longer row is scanned in blocks:

    before                 after
    x        (3000,)       blocks = x, padded with zeros                 (3, 1024)
    SCAN(x)  (3000,)       local  = SCAN(blocks)                         (3, 1024)
                           totals = SCAN(the ends of the first two)      (2,)
                           STORE(local + totals, moved down a block)     (3000,)

A long sort becomes sorted blocks and merges, and a scatter's indices are sorted first. A multiply and a sum become a
contraction, and a step that repeats another gets that one's node.
"""

from __future__ import annotations

from dataclasses import dataclass
from math import prod

from lazygrad.codegen.contraction import is_contraction
from lazygrad.codegen.index import ceil_div, round_up
from lazygrad.codegen.precision import Node32, working_dtype
from lazygrad.codegen.skeletons import scatter
from lazygrad.codegen.skeletons.scan import SCAN_BLOCK, scan_identity
from lazygrad.codegen.skeletons.sort import MergeRuns, sort_block
from lazygrad.codegen.target import CHUNK, Limits
from lazygrad.graph import build
from lazygrad.graph.build import Span
from lazygrad.graph.node import Node
from lazygrad.graph.operands import attention_operands, slice_starts
from lazygrad.graph.program import Program, Step, in_order
from lazygrad.graph.sizes import bounds_of, surely_less, usual
from lazygrad.ops import dtypes
from lazygrad.ops.dtypes import Number
from lazygrad.ops.primitives import Op
from lazygrad.ops.shapes import resized
from lazygrad.schedule.contraction import narrow_dtype, narrow_source, recognize
from lazygrad.schedule.duplicates import find_duplicates

# A 16-bit operand is copied to aligned rows if it is this large, its rows this long, and each element read this often.
LARGE_OPERAND, LONG_ROW, MANY_READS = 1 << 16, 8 * CHUNK, 256
GRADIENT_BUFFERS = 7  # of attention: q, k, v, d_out, lse, delta and the result

_CUTTING = (Op.SLICE, Op.UPDATE)


@dataclass
class Lowered:
    nodes: list[Node]  # each after those that it reads; a BUFFER's or SCALAR's payload is its place among its kind
    steps: list[Node]  # the node for each step of the program
    scalars: list[Node]
    guarded: set[Node]  # slice updates and scatters that stand for a COMMIT of themselves


def lower(program: Program, limits: Limits) -> Lowered:
    steps: list[Node] = []
    leaves: dict[Op, list[Node]] = {Op.BUFFER: [], Op.SCALAR: []}
    padded: dict[Node, Node] = {}
    guarded: set[Node] = set()
    duplicates, roots = find_duplicates(program), set(program.roots)
    for number, step in enumerate(program.steps):
        if number in duplicates:
            steps.append(steps[duplicates[number]])
            continue
        write = _committed_write(step, program) if step[0] is Op.COMMIT else None
        op, numbers, arg, shape, dtype = write or step
        srcs = tuple(map(steps.__getitem__, numbers))
        node = (Node32 if number in program.in_32_bits else Node)(op, srcs, arg, shape, dtype)
        if op in leaves:
            node.payload = len(leaves[op])
            leaves[op].append(node)
        elif op in _CUTTING and not write and any([cut.stays for cut in arg]):
            node = _without_whole_cuts(node)
            if node in srcs and number in roots:  # a result needs a buffer of its own
                node = build.store(node)
        elif op is Op.RESHAPE and srcs[0].op is Op.RESHAPE:  # a whole cut stood between them
            node = build.reshape(srcs[0], shape)
        elif op is Op.REDUCE:
            node = _reduction(node, limits, padded)
        elif op in _REWRITES and node.size:
            node = _REWRITES[op](node, limits)
            if node.op is not op:  # it has become a view or elementwise work, and still stands for a stored value
                node = build.store(node)
        steps.append(node)
        if write:
            guarded.update(_writes_down_to(srcs[0], node))
    return Lowered(in_order([steps[root] for root in program.roots]), steps, leaves[Op.SCALAR], guarded)


def _committed_write(step: Step, program: Program) -> Step | None:
    """For COMMIT(new, old), where `new` is `old` with a part written: that write. Only its stores need holding back."""
    _, (new, old), _, _, _ = step
    write_op, write_operands, _, _, _ = write = program.steps[new]
    return write if write_op in (Op.UPDATE, Op.SCATTER) and write_operands[0] == old else None


def _writes_down_to(base: Node, node: Node) -> list[Node]:
    """`node` and the writes below it, since a long scatter has become several."""
    writes = []
    while node is not base:
        writes.append(node)
        node = node.srcs[0]
    return writes


def _without_whole_cuts(node: Node) -> Node:
    """A SLICE or an UPDATE less the cuts that only keep the form of a graph. With none left it is its operand."""
    operands, starts = node.srcs[: -len(node.arg)], slice_starts(node)
    whole, part = (operands[0], node) if node.op is Op.SLICE else operands
    kept = [
        (cut._replace(stays=False), start)
        for cut, start in zip(node.arg, starts, strict=True)
        if not cut.stays or part.shape[cut.axis] != whole.shape[cut.axis]
    ]
    if not kept:
        return operands[-1]
    node.srcs, node.arg = (*operands, *[start for _, start in kept]), tuple([cut for cut, _ in kept])
    return node


def _int(value: int) -> Node:
    return build.const(value, dtypes.int32)


def _first(x: Node, length: int) -> Node:
    return build.slice_(x, [Span(len(x.shape) - 1, _int(0), length)])


def _pad_rows(x: Node, before: int, after: int, fill: Number) -> Node:
    widths = [(0, 0)] * (len(x.shape) - 1) + [(before, after)]
    return build.pad(x, widths, build.const(fill, x.dtype))


def _reduction(node: Node, limits: Limits, padded: dict[Node, Node]) -> Node:
    node = recognize(node)
    if not (is_contraction(node) and limits.has_tensor_cores_for(narrow_dtype(*node.srcs))):
        return node
    operands = tuple([_aligned(operand, prod(node.arg.shape), padded) for operand in node.srcs])
    return type(node)(Op.REDUCE, operands, node.arg, node.shape, node.dtype)


def _repays_aligning(source: Node, terms: int) -> bool:
    if usual(source.size) < LARGE_OPERAND or usual(terms) < MANY_READS * usual(source.size):
        return False
    length = source.shape[-1]
    return usual(length) >= LONG_ROW and length % CHUNK != 0


def _aligned(operand: Node, terms: int, padded: dict[Node, Node]) -> Node:
    """A 16-bit operand, read from a copy with padded rows if they are not whole chunks, as tensor cores need."""
    source = narrow_source(operand)
    if source is None or not _repays_aligning(source, terms):
        return operand
    if source not in padded:
        length = source.shape[-1]
        padded[source] = _first(build.store(_pad_rows(source, 0, round_up(length, CHUNK) - length, 0)), length)
    views, result = [], padded[source]
    while operand is not source:
        views.append(operand)
        operand = operand.srcs[0]
    for view in reversed(views):
        _viewed, *starts = view.srcs
        result = Node(view.op, (result, *starts), view.arg, view.shape, view.dtype)
    return result


def _in_blocks(x: Node, block: int, fill: Number) -> Node:
    """The last axis, padded and split into blocks."""
    *outer, length = x.shape
    count = ceil_div(length, block)
    return build.reshape(_pad_rows(x, 0, count * block - length, fill), (*outer, count, block))


def _joined(x: Node) -> Node:
    *outer, count, block = x.shape
    return build.reshape(x, (*outer, count * block))


def _sorts_last(x: Node, descending: bool) -> Number:
    """A value for padding. It also comes after its equals, since sorts are stable."""
    if descending:
        return dtypes.lowest(x.dtype)
    return float("nan") if x.dtype.kind == "float" else dtypes.highest(x.dtype)


def _sort(x: Node, descending: bool, keep: int, limits: Limits) -> Node:
    block, length, last = sort_block(x.dtype, limits), x.shape[-1], len(x.shape) - 1
    if usual(length) <= block and length <= block:  # what follows is right for any length, and needs no guard
        return build.argsort(x, descending, keep)
    blocks, count = _in_blocks(x, block, _sorts_last(x, descending)), ceil_div(length, block)
    # If the best of each block are at most half of it, sort those again. Otherwise merge the blocks in pairs.
    keeps_few = surely_less(2 * keep, block + 1)
    local = build.argsort(blocks, descending, keep if keeps_few else block)
    offsets = build.reshape(build.binary(Op.MUL, build.iota(count), _int(block)), (count, 1))
    keys, order = _joined(build.gather(blocks, local, last + 1)), _joined(build.binary(Op.ADD, local, offsets))
    if keeps_few:
        return build.gather(order, _sort(keys, descending, keep, limits), last)
    # Merging runs that are too long changes nothing, so a length that varies gets room to grow.
    run, room = block, min(bounds_of(length).high, 4 * usual(length))
    while run < room or run < length:
        keys, order = build.store(keys), build.store(order)
        merged = Node(Op.SORT, (keys,), MergeRuns(descending, run), keys.shape, dtypes.int32)
        keys, order = build.gather(keys, merged, last), build.gather(order, merged, last)
        run *= 2
    return _first(order, keep)


def _scan(op: Op, x: Node) -> Node:
    length = x.shape[-1]
    if length <= SCAN_BLOCK:
        return build.scan(op, x)
    local = build.scan(op, _in_blocks(x, SCAN_BLOCK, scan_identity(op)))
    ends = build.slice_(local, [Span(len(x.shape), _int(SCAN_BLOCK - 1), 1)])
    totals = _scan(op, _first(_joined(ends), ceil_div(length, SCAN_BLOCK) - 1))
    before = _pad_rows(totals, 1, 0, scan_identity(op))
    return _first(_joined(build.binary(op, local, build.reshape(before, ends.shape))), length)


def _working_operand(node: Node, limits: Limits) -> Node:
    (x,) = node.srcs
    return build.cast(x, working_dtype(node, x.dtype, limits))


def _any_scan(node: Node, limits: Limits) -> Node:
    if node.shape[-1] <= SCAN_BLOCK:
        return node
    return build.cast(_scan(node.arg, _working_operand(node, limits)), node.dtype)


def _swapping_with_last(axis: int, rank: int) -> tuple[int, ...]:
    order = list(range(rank))
    order[axis], order[-1] = order[-1], order[axis]
    return tuple(order)


def _scatter(node: Node, limits: Limits) -> Node:
    """The scatter skeleton wants equal indices side by side."""
    (base, index, value), (axis, mode) = node.srcs, node.arg
    count, rank = value.shape[axis], len(value.shape)
    if index.op is Op.EXPAND:  # sort it once, and not once for each copy
        inner = index.srcs[0]
        inner = build.reshape(inner, (1,) * (rank - len(inner.shape)) + inner.shape)
        index = build.expand(inner, resized(inner.shape, axis, count))
    if count > 1:
        swap = _swapping_with_last(axis, rank)
        index = build.store(build.cast(index, dtypes.int32))
        order = build.permute(_sort(build.permute(index, swap), descending=False, keep=count, limits=limits), swap)
        index, value = build.store(build.gather(index, order, axis)), build.gather(value, order, axis)
    # One thread adds up a whole run of equal indices, which must stay well within the driver's limit on loops.
    longest = limits.loop_steps // 2 * scatter.BATCH
    start = 0
    while start < count:
        span = [Span(axis, _int(start), min(longest, count - start))]
        base = build.scatter(base, build.slice_(index, span), build.slice_(value, span), axis, mode)
        start += longest
    return base


def _in_one_buffer(*nodes: Node) -> list[Node]:
    """The same values, read from one float32 buffer that holds them end to end."""
    parts = [build.reshape(build.cast(node, dtypes.float32), (node.size,)) for node in nodes]
    packed, start, result = build.store(build.concatenate(parts, 0)), 0, []
    for node in nodes:
        piece = build.slice_(packed, [Span(0, _int(start), node.size)])
        result.append(build.cast(build.reshape(piece, node.shape), node.dtype))
        start += node.size
    return result


def _attention(node: Node, limits: Limits) -> Node:
    """A gradient that would need too many buffers reads its lse, its delta and its length from one."""
    operands = attention_operands(node)
    lse, delta, length = operands.lse, operands.delta, operands.length
    optional = [each for each in (operands.bias, operands.keep, length) if each.op is not Op.CONST]
    if not node.arg.is_gradient or GRADIENT_BUFFERS + len(optional) <= limits.bindings:
        return node
    assert lse is not None and delta is not None
    if length.op is Op.CONST:
        lse, delta = _in_one_buffer(lse, delta)
    else:
        lse, delta, length = _in_one_buffer(lse, delta, length)
    return build.attention(operands._replace(lse=lse, delta=delta, length=length), node.arg, node.dtype)


_REWRITES = {
    Op.ATTENTION: _attention,
    Op.SORT: lambda node, limits: _sort(_working_operand(node, limits), node.arg.descending, node.arg.keep, limits),
    Op.SCAN: _any_scan,
    Op.SCATTER: _scatter,
}
