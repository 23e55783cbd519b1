"""The movement ops. Each is a numpy view, except a reshape that strides cannot express."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import Any

import numpy as np

from lazygrad.backends.numpy.action import Action, Array, Memory, Operand, spread, spread_along
from lazygrad.ops.dtypes import DType
from lazygrad.ops.primitives import Cut, Op, Window
from lazygrad.ops.shapes import Shape


def _matching_runs(old: Shape, new: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of axes of two shapes that hold the same elements. Axes of size 1 are in none."""
    olds = (axis for axis, size in enumerate(old) if size != 1)
    news = (axis for axis, size in enumerate(new) if size != 1)
    for first in olds:
        old_run, new_run = [first], [next(news)]
        while excess := prod(old[axis] for axis in old_run) - prod(new[axis] for axis in new_run):
            if excess > 0:
                new_run.append(next(news))
            else:
                old_run.append(next(olds))
        yield old_run, new_run


def _reshape(x: Operand, shape: Shape) -> Action:
    if x.extent == x.shape:
        return Action(lambda array: array.reshape(shape), shape, Memory.WHOLE_VIEW)
    needed: list[int] = []
    sizes = [1] * len(shape)
    for old_run, new_run in _matching_runs(x.shape, shape):
        if any(x.extent[axis] != 1 for axis in old_run):
            needed += old_run
            for axis in new_run:
                sizes[axis] = shape[axis]
    before, extent = spread_along(x, tuple(needed)), tuple(sizes)
    if before == x.extent:
        return Action(lambda array: array.reshape(extent), extent, Memory.WHOLE_VIEW)
    return Action(lambda array: spread(array, before).copy().reshape(extent), extent)


def slicer(cuts: Sequence[Cut], lengths: Shape) -> Callable[[Sequence[Array]], tuple[slice, ...]]:
    """A function from the starts of a slice to its numpy index."""
    spans = [(cut.axis, (lengths[cut.axis] - 1) * cut.step + 1, cut.step) for cut in cuts]
    everything = [slice(None)] * len(lengths)

    def index(starts: Sequence[Array]) -> tuple[slice, ...]:
        key = everything.copy()
        for (axis, span, step), start in zip(spans, map(int, starts), strict=True):
            key[axis] = slice(start, start + span, step)
        return tuple(key)

    return index


def _slice(x: Operand, cuts: Sequence[Cut], shape: Shape) -> Action:
    extent = tuple(1 if own == 1 else size for own, size in zip(x.extent, shape, strict=True))
    varying = [i for i, cut in enumerate(cuts) if x.extent[cut.axis] != 1]
    index = slicer([cuts[i] for i in varying], shape)
    return Action(lambda array, *starts: array[index([starts[i] for i in varying])], extent, Memory.VIEW)


def _window(x: Operand, window: Window, shape: Shape) -> Action:
    axis = window.axis
    if x.extent[axis] == 1:
        return Action(lambda array: array[..., None], (*x.extent, 1), Memory.WHOLE_VIEW)
    extent = (*x.extent[:axis], shape[axis], *x.extent[axis + 1 :], window.size)

    def windows(array: Array) -> Array:
        strides = [*array.strides, array.strides[axis] * window.dilation]
        strides[axis] *= window.step
        return np.lib.stride_tricks.as_strided(array, extent, strides, writeable=False)

    return Action(windows, extent, Memory.VIEW)


def movement(op: Op, operands: Sequence[Operand], arg: Any, shape: Shape, dtype: DType) -> Action:
    x = operands[0]
    if op is Op.RESHAPE:
        return _reshape(x, shape)
    if op is Op.SLICE:
        return _slice(x, arg, shape)
    if op is Op.WINDOW:
        return _window(x, arg, shape)
    if op is Op.PERMUTE:
        return Action(lambda array: array.transpose(arg), tuple(x.extent[axis] for axis in arg), Memory.WHOLE_VIEW)
    if op is Op.FLIP:
        backwards = tuple(slice(None, None, -1 if axis in arg else 1) for axis in range(len(shape)))
        return Action(lambda array: array[backwards], x.extent, Memory.WHOLE_VIEW)
    extent = (1,) * (len(shape) - len(x.extent)) + x.extent
    return Action(lambda array: array.reshape(extent), extent, Memory.WHOLE_VIEW)
