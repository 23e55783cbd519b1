"""From the loop variables of a reduction to an index into its operand.

A reduction is seen as a matrix: a row for each result, and a column for each term of that result.
"""

from __future__ import annotations

from functools import cache
from math import prod

from lazygrad.codegen import index as ix
from lazygrad.codegen.contraction import Axes, Contraction
from lazygrad.codegen.index import Expr, Index
from lazygrad.graph.node import Node

PART_ALIGNMENT = 32  # columns; parts that start at a multiple of this keep their vector loads


def reduced_length(reduction: Node) -> int:
    if isinstance(reduction.arg, Contraction):
        return reduction.arg.size(reduction.arg.k)
    shape = reduction.srcs[0].shape
    return prod(shape[axis] for axis in reduction.arg.axes)


def part_length(reduction: Node) -> int:
    """How many columns one part of a reduction covers. The last part may have fewer, or none."""
    length, parts = reduced_length(reduction), reduction.arg.parts
    if parts == 1:
        return length
    return ix.round_up(ix.ceil_div(length, parts), PART_ALIGNMENT)


@cache
def _other_axes(rank: int, axes: Axes) -> Axes:
    return tuple([axis for axis in range(rank) if axis not in axes])


def reduced_index(reduction: Node, row: Expr, column: Expr) -> Index:
    """The index into the operand of a reduction."""
    shape, axes = reduction.srcs[0].shape, reduction.arg.axes
    return ix.assemble(shape, (_other_axes(len(shape), axes), row), (axes, column))


def reduced_position(reduction: Node, row: Expr, column: Expr) -> Expr:
    """The row-major position in the operand of a reduction."""
    return ix.flatten(reduced_index(reduction, row, column), reduction.srcs[0].shape)
