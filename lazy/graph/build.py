"""One function for each primitive op, which applies its shape rule and makes the node.

Callers promote dtypes and make axes non-negative first. Ops that would do nothing return their operand, and no
node with elements ever reads a node without.
"""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

import numpy as np

from lazygrad.graph.lock import lock
from lazygrad.graph.node import UNCHECKED, Node, unshaped
from lazygrad.graph.sizes import varies
from lazygrad.ops import dtypes, shapes
from lazygrad.ops.dtypes import DType, Number
from lazygrad.ops.primitives import (
    COMPARISONS,
    Attention,
    AttentionOperands,
    Cut,
    Op,
    ReduceKind,
    Reduction,
    Scatter,
    Sort,
    Window,
    identity,
)
from lazygrad.ops.shapes import Shape

VECTOR = 4  # elements in a vector load

# A model asks the same few questions about shapes in every layer, and a shape rule costs more than making the node.
_REMEMBERED = 1024
_broadcast = lru_cache(_REMEMBERED)(shapes.broadcast)
_INTEGER_RANGES = {dtype: (dtypes.lowest(dtype), dtypes.highest(dtype)) for dtype in dtypes.ALL if dtype.kind == "int"}


class Span(NamedTuple):
    """`length` elements of one axis, `step` apart. The caller keeps them in range.

    An int start is a plan parameter. Pass `const(...)` for one that follows from the shapes alone, or any other
    0-d integer node for one that is on the device.

    A span of a whole axis is left out, unless it `stays`. That gives a graph one form for all sizes, where only some
    need the span, so that they can share a plan.
    """

    axis: int
    start: int | Node
    length: int
    step: int = 1
    stays: bool = False


def _exact(value: Number, dtype: DType) -> Number:
    """`value` as the Python number that `dtype` holds for it."""
    if dtype.kind == "float":
        if dtype.itemsize >= 4:
            return float(value)
        with np.errstate(over="ignore"):
            return float(dtype.storage.type(float(value)))
    if dtype.kind == "bool":
        return bool(value)
    lowest, highest = _INTEGER_RANGES[dtype]
    if not lowest <= value <= highest:
        raise OverflowError(f"{value} does not fit {dtype.name}")
    return value if varies(value) else int(value)


def scalar(value: Number, dtype: DType) -> Node:
    """A number that may differ the next time this graph is built. Every number from a user is one."""
    return Node(Op.SCALAR, (), None, (), dtype, _exact(value, dtype))


def const(value: Number, dtype: DType) -> Node:
    """A number that is written into the kernel's source."""
    value = _exact(value, dtype)
    if value != value:
        value = math.nan  # plan keys compare NaN by identity
    elif value == 0 and math.copysign(1, value) < 0:
        return scalar(value, dtype)  # and cannot tell -0.0 from 0.0
    return Node(Op.CONST, (), value, (), dtype)


def iota(length: int) -> Node:
    return Node(Op.IOTA, (), None, (length,), dtypes.int32)


def unary(op: Op, x: Node) -> Node:
    return Node(op, (x,), None, x.shape, x.dtype)


def binary(op: Op, a: Node, b: Node) -> Node:
    assert a.dtype is b.dtype, f"{op.name} of {a} and {b}"
    shape = a.shape
    if b.shape and b.shape != shape:
        shape = _broadcast(op.name.lower(), shape, b.shape)
    return Node(op, (a, b), None, shape, dtypes.bool_ if op in COMPARISONS else a.dtype)


def where(condition: Node, then: Node, otherwise: Node) -> Node:
    assert condition.dtype is dtypes.bool_ and then.dtype is otherwise.dtype
    shape = _broadcast("where", condition.shape, _broadcast("where", then.shape, otherwise.shape))
    return Node(Op.WHERE, (condition, then, otherwise), None, shape, then.dtype)


def cast(x: Node, dtype: DType) -> Node:
    return x if x.dtype is dtype else Node(Op.CAST, (x,), None, x.shape, dtype)


def bitcast(x: Node, dtype: DType) -> Node:
    assert x.dtype.itemsize == dtype.itemsize >= 4
    return x if x.dtype is dtype else Node(Op.BITCAST, (x,), None, x.shape, dtype)


def random_bits(shape: Shape, key0: Node, key1: Node) -> Node:
    counter = reshape(bitcast(iota(math.prod(shape)), dtypes.uint32), shape)
    return Node(Op.RANDOM, (counter, key0, key1), None, shape, dtypes.uint32)


def check(index: Node, low: int, high: int) -> Node:
    """`index` as int32, which must lie in [low, high). Gather, scatter and slices expect a user's index from here."""
    if high <= low and index.size:
        raise IndexError("cannot index a dimension of size 0")
    node = Node(Op.CHECK, (index,), (low, min(high, 1 << 31)), index.shape, dtypes.int32)
    node.taint = UNCHECKED
    return node


def commit(new: Node, old: Node) -> Node:
    """A tensor's new value, which a bad index must not let replace its old one."""
    write = unshaped(new)
    if write.op in (Op.UPDATE, Op.SCATTER) and unshaped(write.srcs[0]) is unshaped(old):
        # In this form the scheduler can see that only the slice's stores need to be held back.
        return reshape(Node(Op.COMMIT, (write, write.srcs[0]), None, write.shape, write.dtype), new.shape)
    return Node(Op.COMMIT, (new, old), None, new.shape, new.dtype)


def store(x: Node) -> Node:
    return Node(Op.STORE, (x,), None, x.shape, x.dtype)


def reshape(x: Node, shape: Shape) -> Node:
    if x.shape == shape:
        return x
    shapes.reshaped(x.shape, shape)
    x = unshaped(x)
    return x if x.shape == shape else Node(Op.RESHAPE, (x,), None, shape, x.dtype)


@lru_cache(_REMEMBERED)
def _permuted(shape: Shape, order: tuple[int, ...]) -> tuple[Shape, bool]:
    """The new shape, and whether any element moves."""
    result = shapes.permuted(shape, order)
    moved = [axis for axis in order if shape[axis] != 1]
    return result, moved != sorted(moved)


def permute(x: Node, order: tuple[int, ...]) -> Node:
    shape, moves = _permuted(x.shape, order)
    if x.op is Op.PERMUTE:
        with lock:  # or another thread's plan could compute `x`, and write over its source
            if x.op is Op.PERMUTE:
                x, order = x.srcs[0], tuple([x.arg[axis] for axis in order])
        shape, moves = _permuted(x.shape, order)
    return Node(Op.PERMUTE, (x,), order, shape, x.dtype) if moves else reshape(x, shape)


def expand(x: Node, shape: Shape) -> Node:
    if x.shape == shape:
        return x
    shapes.expanded(x.shape, shape)
    if x.size == math.prod(shape):
        return reshape(x, shape)
    if x.op is Op.EXPAND:
        with lock:  # as in `permute`
            x = x.srcs[0] if x.op is Op.EXPAND else x
    return Node(Op.EXPAND, (x,), None, shape, x.dtype)


def flip(x: Node, axes: tuple[int, ...]) -> Node:
    axes = tuple(sorted(axis for axis in axes if x.shape[axis] > 1))
    return Node(Op.FLIP, (x,), axes, x.shape, x.dtype) if axes else x


def _cuts(shape: Shape, spans: Sequence[Span]) -> tuple[tuple[Cut, ...], list[Node], Shape]:
    """The arg, the start operands and the shape of a slice."""
    cuts, starts, sliced = [], [], list(shape)
    for axis, start, length, step, stays in spans:
        if length == shape[axis] and not stays and (isinstance(start, int) or start.op is Op.CONST):
            continue
        align = 1
        if isinstance(start, int):
            # Alignment is in the plan's key, so note it only where it can allow vector loads.
            if start % VECTOR == 0 and length % VECTOR == 0 and math.prod(shape[axis + 1 :]) % VECTOR:
                align = VECTOR
            start = scalar(start, dtypes.int32)
        cuts.append(Cut(axis, step if length > 1 else 1, align, stays))
        starts.append(reshape(start, ()))
        sliced[axis] = length
    return tuple(cuts), starts, tuple(sliced)


def slice_(x: Node, spans: Sequence[Span]) -> Node:
    cuts, starts, shape = _cuts(x.shape, spans)
    return Node(Op.SLICE, (x, *starts), cuts, shape, x.dtype) if cuts else x


def update(base: Node, value: Node, spans: Sequence[Span]) -> Node:
    """`base` with a slice replaced by `value`, which broadcasts to it."""
    assert base.dtype is value.dtype
    cuts, starts, shape = _cuts(base.shape, spans)
    value = expand(value, shape)
    if not cuts:
        return value
    return Node(Op.UPDATE, (base, value, *starts), cuts, base.shape, base.dtype) if value.size else base


def pad(x: Node, widths: Sequence[tuple[int, int]], fill: Node, staying: Container[int] = ()) -> Node:
    """`x` with (before, after) elements of `fill` around each axis. The spans on the axes in `staying` stay."""
    shape = tuple(before + size + after for size, (before, after) in zip(x.shape, widths, strict=True))
    spans = [
        Span(axis, const(before, dtypes.int32), x.shape[axis], 1, axis in staying)
        for axis, (before, after) in enumerate(widths)
        if before != 0 or after != 0 or axis in staying
    ]
    return update(expand(fill, shape), x, spans)


def concatenate(parts: Sequence[Node], axis: int) -> Node:
    """Parts of one dtype, and of one shape outside `axis`, end to end."""
    shape = shapes.resized(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
    result, start = expand(const(0, parts[0].dtype), shape), 0
    for part in parts:
        # A few parts fuse best at fixed places. Many should share one kernel.
        span = Span(axis, const(start, dtypes.int32) if len(parts) <= 4 else start, part.shape[axis])
        result = update(result, part, [span])
        start += part.shape[axis]
    return result


def window(x: Node, spec: Window) -> Node:
    return Node(Op.WINDOW, (x,), spec, shapes.windowed(x.shape, spec), x.dtype)


def gather(x: Node, index: Node, axis: int) -> Node:
    """Leave `index` at size 1 on the axes where it does not vary, as an embedding's does along the row."""
    return Node(Op.GATHER, (x, index), axis, shapes.gathered("gather", x.shape, index.shape, axis), x.dtype)


def scatter(base: Node, index: Node, value: Node, axis: int, mode: Literal["set", "add"]) -> Node:
    """`index` is as for `gather`, and `value` broadcasts to what that gather would give."""
    assert base.dtype is value.dtype
    value = expand(value, shapes.gathered("scatter", base.shape, index.shape, axis))
    if not value.size:
        return base
    return Node(Op.SCATTER, (base, index, value), Scatter(axis, mode), base.shape, base.dtype)


@lru_cache(_REMEMBERED)
def _reduced(kind: ReduceKind, shape: Shape, axes: tuple[int, ...]) -> tuple[Shape, Reduction]:
    """The new shape, and the arg, which leaves out the axes of size 1."""
    return shapes.reduced(shape, axes), Reduction(kind, tuple(sorted([axis for axis in axes if shape[axis] != 1])))


def reduce(kind: ReduceKind, x: Node, axes: tuple[int, ...]) -> Node:
    """A sum of a MUL whose operands broadcast against each other is a matrix product, and is never stored whole."""
    assert x.dtype.itemsize >= 4, f"{kind} of {x}"
    shape, reduction = _reduced(kind, x.shape, axes)
    gives_positions = kind in ("argmax", "argmin")
    dtype = dtypes.int32 if gives_positions else x.dtype
    if gives_positions and not (reduction.axes and x.size):
        return expand(const(0, dtype), shape)
    if not x.size:
        return expand(const(identity(kind, dtype), dtype), shape)
    return Node(Op.REDUCE, (x,), reduction, shape, dtype) if reduction.axes else x


def scan(op: Op, x: Node) -> Node:
    assert x.dtype.itemsize >= 4
    return Node(Op.SCAN, (x,), op, x.shape, x.dtype) if x.shape[-1] > 1 else x


def argsort(x: Node, descending: bool, keep: int) -> Node:
    assert x.dtype.itemsize >= 4 and keep <= x.shape[-1]
    shape = (*x.shape[:-1], keep)
    if x.shape[-1] <= 1:
        return expand(const(0, dtypes.int32), shape)
    return Node(Op.SORT, (x,), Sort(descending, keep), shape, dtypes.int32)


def attention(operands: AttentionOperands[Node], spec: Attention, dtype: DType = dtypes.float32) -> Node:
    """Parts that share their operands share a kernel."""
    shape = shapes.attended(operands.q.shape, operands.k.shape, operands.v.shape, spec)
    # A tuple of its own: plans count a node's readers by the references to it.
    srcs = tuple([operand for operand in operands if operand is not None])
    return Node(Op.ATTENTION, srcs, spec, shape, dtype)
