"""Which int64 ops can be computed in 32 bits, found by following the least and greatest value of each integer.

    arange(100)  ->  * 7       ->  * 10**9
    [0, 99]          [0, 693]      [0, 693 * 10**9]
                     32 bits       64 bits

Only the verdicts go into a program, so other numbers need another plan only when they change a verdict.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from itertools import compress

from lazygrad.graph.node import Node
from lazygrad.graph.program import Program
from lazygrad.ops import dtypes
from lazygrad.ops.dtypes import int32, int64
from lazygrad.ops.primitives import ELEMENTWISE, MOVEMENT, Op

Interval = tuple[int, int]  # both ends belong to it

_WHOLE_RANGE = {
    dtype: (int(dtypes.lowest(dtype)), int(dtypes.highest(dtype))) for dtype in dtypes.ALL if dtype.kind != "float"
}
# The bounds of data from the host are rounded out to one of these. The first holds any token, class or position, so
# every batch of those gets the same plan.
_DATA_CLASSES = ((-(1 << 24), 1 << 24), _WHOLE_RANGE[int32])
_TRACKED = frozenset((int32, int64))
_COMPUTING = (ELEMENTWISE - {Op.STORE, Op.COMMIT, Op.BITCAST}) | {Op.REDUCE, Op.SCAN, Op.SORT}

Rule = Callable[..., Interval | None]  # from a node and its operands' intervals. None stands for any value


def _within(inner: Interval, outer: Interval) -> bool:
    return outer[0] <= inner[0] and inner[1] <= outer[1]


def _union(a: Interval, b: Interval) -> Interval:
    return min(a[0], b[0]), max(a[1], b[1])


def _magnitude(a: Interval) -> int:
    return max(-a[0], a[1])


def _corners(function: Callable[[int, int], int], a: Interval, b: Interval) -> Interval:
    """For a function that only rises or only falls along each operand."""
    values = [function(x, y) for x in a for y in b]
    return min(values), max(values)


def _quotient(node: Node, a: Interval, b: Interval) -> Interval:
    if b[0] > 0:
        return _corners(lambda x, y: x // y if x >= 0 else -(-x // y), a, b)
    return -_magnitude(a), _magnitude(a)


def _remainder(node: Node, a: Interval, b: Interval) -> Interval:
    most = max(_magnitude(b) - 1, 0)
    return max(min(a[0], 0), -most), min(max(a[1], 0), most)


def _bitwise(node: Node, a: Interval, b: Interval) -> Interval:
    masks = [high for low, high in (a, b) if low >= 0]
    if masks and node.op is Op.AND:
        return 0, min(masks)
    low, high = _union(a, b)
    limit = 1 << max(~low, high).bit_length()
    return (0 if low >= 0 else -limit), limit - 1


def _shifted(node: Node, a: Interval, count: Interval) -> Interval | None:
    if not _within(count, (0, 31)):
        return None
    return _corners(operator.lshift if node.op is Op.SHL else operator.rshift, a, count)


def _sum_of(count: int, a: Interval) -> Interval:
    """Of up to `count` terms."""
    return min(a[0], 0) * count, max(a[1], 0) * count


def _reduced(node: Node, a: Interval | None) -> Interval | None:
    kind, count = node.arg.kind, node.srcs[0].size // max(node.size, 1)
    if kind in ("argmax", "argmin"):
        return 0, count
    assert a is not None
    if kind == "sum":
        return _sum_of(count, a)
    return None if kind == "prod" else a


_RULES: dict[Op, Rule] = {
    **dict.fromkeys((*MOVEMENT, Op.GATHER, Op.STORE, Op.CAST), lambda node, a, *others: a),
    **dict.fromkeys((Op.UPDATE, Op.COMMIT), lambda node, a, b, *starts: _union(a, b)),
    **dict.fromkeys((Op.AND, Op.OR, Op.XOR), _bitwise),
    **dict.fromkeys((Op.SHL, Op.SHR), _shifted),
    Op.CONST: lambda node: (node.arg, node.arg),
    Op.SCALAR: lambda node: (node.payload, node.payload),
    Op.IOTA: lambda node: (0, node.size),
    Op.NEG: lambda node, a: (-a[1], -a[0]),
    Op.ABS: lambda node, a: (0, _magnitude(a)),
    Op.ADD: lambda node, a, b: (a[0] + b[0], a[1] + b[1]),
    Op.SUB: lambda node, a, b: (a[0] - b[1], a[1] - b[0]),
    Op.MUL: lambda node, a, b: _corners(operator.mul, a, b),
    Op.DIV: _quotient,
    Op.REM: _remainder,
    Op.MAX: lambda node, a, b: (max(a[0], b[0]), max(a[1], b[1])),
    Op.MIN: lambda node, a, b: (min(a[0], b[0]), min(a[1], b[1])),
    Op.WHERE: lambda node, condition, a, b: _union(a, b),
    Op.CHECK: lambda node, a: (node.arg[0], node.arg[1] - 1),
    Op.SCATTER: lambda node, base, index, value: _union(base, value) if node.arg.mode == "set" else None,
    Op.REDUCE: _reduced,
    Op.SCAN: lambda node, a: _sum_of(node.shape[-1], a) if node.arg is Op.ADD else None,
    Op.SORT: lambda node, a: (0, node.srcs[0].shape[-1]),
}


def _data_class(bounds: Interval | None) -> Interval | None:
    for each in _DATA_CLASSES:
        if bounds and _within(bounds, each):
            return each
    return None


def fitting_32_bits(nodes: Sequence[Node], *, trust_data: bool) -> set[Node]:
    """The int64 values among `nodes`, which are in order, that are sure to fit int32."""
    intervals: dict[Node, Interval] = {}  # of those int32 and int64 values of which anything is known
    fitting = set()
    for node in [node for node in nodes if node.dtype in _TRACKED]:
        rule, interval = _RULES.get(node.op), None
        if rule is not None:
            interval = rule(node, *[intervals.get(src) or _WHOLE_RANGE.get(src.dtype) for src in node.srcs])
        elif node.op is Op.BUFFER and trust_data:
            interval = _data_class(node.payload.bounds)
        if interval and _within(interval, _WHOLE_RANGE[node.dtype]):  # what wraps may be anything
            intervals[node] = interval
            if node.dtype is int64 and _within(interval, _WHOLE_RANGE[int32]):
                fitting.add(node)
    return fitting


def _gains_from_32_bits(node: Node) -> bool:
    return node.op in _COMPUTING and not (node.op is Op.CAST and node.dtype is int32)


def mark_32_bit_steps(program: Program, nodes: Sequence[Node], *, trust_data: bool) -> Program:
    """`program`, whose steps are `nodes`, with `in_32_bits` filled in. It holds for these integer scalars alone.

    With `trust_data` it holds for these buffers alone too, so a program that is to run again must leave that off.
    """
    if int64 not in program.dtypes:
        return program
    # Nearly all of a model's nodes are floats, so they are passed over with no loop in Python.
    integers = list(compress(nodes, map(_TRACKED.__contains__, program.dtypes)))
    wide = {node for node in integers if node.dtype is int64}
    reads_wide = map(operator.not_, map(wide.isdisjoint, [node.srcs for node in nodes]))
    readers = [step for step in compress(range(len(nodes)), reads_wide) if _gains_from_32_bits(nodes[step])]
    if not readers:
        return program
    behind = set(wide)  # most int32 values are the starts of slices, on which no int64 depends
    for node in reversed(integers):
        if node in behind:
            behind.update(node.srcs)
    large = wide - fitting_32_bits([node for node in integers if node in behind], trust_data=trust_data)
    steps = [step for step in readers if nodes[step] not in large and large.isdisjoint(nodes[step].srcs)]
    return Program(program.columns, program.arities, program.edges, program.roots, program.held, frozenset(steps))
