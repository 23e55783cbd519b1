"""Finds the matrix products, which the graph writes as a multiply and a sum, and tells how their operands lie.

    the graph                                    the contraction, of `a` and `b`
    a: (8, 1, 64)   b: (1, 32, 64)               m = axis 0, along which only a varies
    terms = MUL(a, b)          (8, 32, 64)       n = axis 1, along which only b varies
    y = sum(terms, axis 2)     (8, 32, 1)        k = axis 2, which is summed

Its sizes (batch, m, n, k) are (1, 8, 32, 64). Lowering puts that one node in place of the two, so no pass can store
the terms.
"""

from __future__ import annotations

from collections.abc import Hashable
from functools import partial

from lazygrad.codegen.contraction import Axes, Contraction
from lazygrad.codegen.index import ZERO
from lazygrad.codegen.target import Limits
from lazygrad.graph.cache import BoundedCache
from lazygrad.graph.node import Node
from lazygrad.graph.operands import written_value
from lazygrad.graph.sizes import usual
from lazygrad.ops.dtypes import DType, float32, float64
from lazygrad.ops.primitives import MOVEMENT, Op
from lazygrad.schedule.inlining import widens
from lazygrad.schedule.probe import InMemory, loads_vectors, runs_along_second
from lazygrad.schedule.tiles import Problem

_directions: BoundedCache[Hashable, bool] = BoundedCache(4096)  # the layers of a model all ask the same


def _varying_axes(node: Node, rank: int) -> set[int]:
    """The axes along which `node` is not a broadcast, once it has been broadcast to `rank` axes."""
    shape = node.srcs[0].shape if node.op is Op.EXPAND else node.shape
    return {axis for axis, size in enumerate(shape, rank - len(shape)) if size != 1}


def recognize(node: Node) -> Node:
    """A contraction in place of a reduction, if that is a sum of a MUL in which an operand is used more than once."""
    if node.arg.kind != "sum" or node.srcs[0].op is not Op.MUL:
        return node
    (terms,) = node.srcs
    (a, b), shape, k = terms.srcs, terms.shape, node.arg.axes
    in_a, in_b = _varying_axes(a, len(shape)), _varying_axes(b, len(shape))
    kept = [axis for axis, size in enumerate(shape) if size != 1 and axis not in k]
    m = tuple(axis for axis in kept if axis in in_a - in_b)
    n = tuple(axis for axis in kept if axis in in_b - in_a)
    reuses_an_operand, both_vary_along_k = m or n, (in_a & in_b).intersection(k)
    if not (reuses_an_operand and both_vary_along_k):
        return node
    # `b` is the operand with the later axis, so that neighbours along n are neighbours in the result.
    if max(m, default=-1) > max(n, default=-1):
        a, b, m, n = b, a, n, m
    batch = tuple(axis for axis in kept if axis not in m + n)
    return type(node)(Op.REDUCE, (a, b), Contraction(shape, batch, m, n, k), node.shape, node.dtype)


def source_of(operand: Node) -> Node:
    """The node that an operand is a view of, perhaps widened."""
    while operand.op in MOVEMENT or widens(operand):
        operand = operand.srcs[0]
    return operand


def have_same_rows(first: Node, second: Node) -> bool:
    """Whether two contractions have the same axes, and the same view of one node as their `a`."""
    ours, theirs = first.srcs[0], second.srcs[0]
    while ours is not theirs and (ours.op in MOVEMENT or widens(ours)):
        if (ours.op, ours.srcs[1:], ours.arg, ours.shape) != (theirs.op, theirs.srcs[1:], theirs.arg, theirs.shape):
            return False
        ours, theirs = ours.srcs[0], theirs.srcs[0]
    return ours is theirs and first.arg == second.arg


def is_half_float(dtype: DType) -> bool:
    return dtype.kind == "float" and dtype.itemsize == 2


def narrow_source(node: Node) -> Node | None:
    """The 16-bit floats that `node` is a widened view of, if it is one."""
    while node.op in MOVEMENT or (node.op is Op.CAST and node.dtype is float32):
        node = node.srcs[0]
    return node if is_half_float(node.dtype) else None


def _pads_with_zeros(node: Node) -> bool:
    if node.op is not Op.UPDATE:
        return False
    base = source_of(node.srcs[0])
    return base.op is Op.CONST and base.arg == 0


def _narrow_dtype(node: Node) -> DType | None:
    if source := narrow_source(node):
        return source.dtype
    padded = source_of(node)  # as the gradient of a convolution is, after it has been widened
    if node.dtype is float32 and _pads_with_zeros(padded):
        return _narrow_dtype(written_value(padded))
    return None


def narrow_dtype(*operands: Node) -> DType | None:
    """The 16-bit dtype that holds every operand exactly. Tensor cores then give the products that float32 would."""
    found = set(map(_narrow_dtype, operands))
    return found.pop() if len(found) == 1 else None


def _views_of_a_load(operand: Node, in_memory: InMemory) -> Hashable | None:
    """All that says where an operand's elements lie, if it is one load behind views that take no start."""
    views = []
    while operand not in in_memory:
        if len(operand.srcs) != 1:
            return None
        views.append((operand.op, operand.arg, operand.shape))
        (operand,) = operand.srcs
    return *views, operand.shape


def runs_along_k(product: Contraction, operand: Node, axes: Axes, in_memory: InMemory) -> bool:
    """Whether an operand's memory is closer to contiguous along the sum than along its own `axes`."""
    views = _views_of_a_load(operand, in_memory)
    result = _directions.get((product, axes, views))
    if result is None:
        sizes = (product.size(axes), product.size(product.k))
        result = runs_along_second(operand, partial(product.operand_index, axes, ZERO), sizes, in_memory)
        if views is not None:
            _directions.put((product, axes, views), result)
    return result


def is_in_vectors(product: Contraction, operand: Node, axes: Axes, along_k: bool, in_memory: InMemory) -> bool:
    """Whether an operand can be loaded four at a time, in the direction in which it is contiguous."""
    size, terms = product.size(axes), product.size(product.k)
    if along_k:
        return loads_vectors(operand, lambda i, k: product.operand_index(axes, ZERO, i, k), (size, terms), in_memory)
    return loads_vectors(operand, lambda k, i: product.operand_index(axes, ZERO, i, k), (terms, size), in_memory)


def problem_of(node: Node, in_memory: InMemory, limits: Limits) -> Problem:
    product, (a, b) = node.arg, node.srcs
    along_k = runs_along_k(product, a, product.m, in_memory), runs_along_k(product, b, product.n, in_memory)
    return Problem(
        tuple(map(usual, product.sizes)), along_k, narrow_dtype(a, b), node.dtype is float64 and limits.float64
    )
