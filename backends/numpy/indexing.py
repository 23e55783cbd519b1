"""Gather, scatter and the slice update.

The last two write into their first operand. When that is an input's memory they first log what they replace, so
that a run which fails later can put it back.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from lazygrad.backends.numpy.action import Action, Array, Memory, Operand, spread
from lazygrad.backends.numpy.movement import slicer
from lazygrad.ops.dtypes import DType
from lazygrad.ops.primitives import Op
from lazygrad.ops.shapes import Shape

UndoLog = list[tuple[Array, Any, Array]]  # (array, index, what was there)


def _write(array: Array, index: Any, value: Array, log: UndoLog | None) -> None:
    if log is not None:
        log.append((array, index, array[index].copy()))
    array[index] = value


def undo(log: UndoLog) -> None:
    for array, index, old in reversed(log):
        array[index] = old


def _picks_rows(index: Operand, axis: int) -> bool:
    """Whether the index varies along `axis` alone, as an embedding's does, so that it moves whole rows."""
    return prod(index.extent) == index.extent[axis]


def update(op: Op, operands: Sequence[Operand], arg: Any, shape: Shape, dtype: DType) -> Action:
    index = slicer(arg, operands[1].shape)

    def write_slice(base: Array, value: Array, *starts_and_log: Any) -> Array:
        if np.may_share_memory(base, value):
            value = value.copy()
        _write(base, index(starts_and_log[:-1]), value, starts_and_log[-1])
        return base

    return Action(write_slice, shape, Memory.IN_PLACE)


def gather(op: Op, operands: Sequence[Operand], axis: int, shape: Shape, dtype: DType) -> Action:
    x, index = operands
    source = (*x.extent[:axis], x.shape[axis], *x.extent[axis + 1 :])
    sizes = [max(a, b) for a, b in zip(x.extent, index.extent, strict=True)]
    sizes[axis] = index.extent[axis]
    if _picks_rows(index, axis):
        before = (slice(None),) * axis
        return Action(lambda array, rows: spread(array, source)[(*before, rows.reshape(-1))], tuple(sizes))
    return Action(lambda array, picks: np.take_along_axis(spread(array, source), picks, axis), tuple(sizes))


def _scatter_rows(base: Array, rows: Array, value: Array, add: bool, log: UndoLog | None) -> None:
    """`base[rows] = value`, or `+=`, with repeated rows settled first: numpy does not promise an order for them."""
    order = np.argsort(rows, kind="stable")
    rows = rows[order]
    firsts = np.flatnonzero(np.concatenate(([True], rows[1:] != rows[:-1])))
    lasts = np.append(firsts[1:], len(rows)) - 1
    targets = rows[firsts]
    if not add:
        _write(base, targets, value[order[lasts]], log)
        return
    wide = np.int64 if base.dtype.kind in "biu" else np.float64
    totals = value[order].astype(wide)
    if len(targets) < len(rows):
        totals = np.add.reduceat(totals, firsts)
    totals += base[targets].astype(wide)
    _write(base, targets, totals.astype(base.dtype), log)


def scatter(op: Op, operands: Sequence[Operand], arg: Any, shape: Shape, dtype: DType) -> Action:
    axis, add, value_shape = arg.axis, arg.mode == "add", operands[2].shape

    def whole_rows(base: Array, index: Array, value: Array, log: UndoLog | None) -> Array:
        rows = spread(index.reshape(-1), (value_shape[axis],))
        _scatter_rows(base.swapaxes(0, axis), rows, spread(value, value_shape).swapaxes(0, axis), add, log)
        return base

    def elements(base: Array, index: Array, value: Array, log: UndoLog | None) -> Array:
        base = np.ascontiguousarray(base)  # so that its flat form is a view
        coordinates = list(np.indices(value_shape, sparse=True))
        coordinates[axis] = spread(index, value_shape)
        positions = np.ravel_multi_index(coordinates, shape).reshape(-1)
        _scatter_rows(base.reshape(-1), positions, spread(value, value_shape).reshape(-1), add, log)
        return base

    return Action(whole_rows if _picks_rows(operands[1], axis) else elements, shape, Memory.IN_PLACE)
