"""Strides, and the views of ours that show the same elements.

A storage holds a tensor in its natural shape, and the strides under which PyTorch believes it to lie. PyTorch's views
of it are only a shape, strides and an offset, so `steps_to` works back from those to slices, permutes and reshapes:

    (2, 6) with strides (6, 1), seen as (3, 2) with strides (1, 6) at offset 3   ->   x[:, 3:6].permute(1, 0)

Strides are never more than that belief. The compiler chooses how values really lie.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import pairwise
from math import prod
from operator import itemgetter, methodcaller
from typing import NamedTuple

import lazygrad as lg
from lazygrad import Tensor, _internal

Sizes = tuple[int, ...]
Step = Callable[[Tensor], Tensor]

CACHED = 8192
FEW_PARTS = 4  # a slice that is one of so few equal parts has its start written into kernels, as with `chunk`


class Run(NamedTuple):
    """Evenly spaced elements."""

    size: int
    stride: int


class Cut(NamedTuple):
    axis: int
    start: int
    size: int
    step: int


def in_order(shape: Sizes, order: Sequence[int]) -> Sizes:
    """The strides of a tensor with no gaps, whose axes lie in `order` from the outermost."""
    strides, stride = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = stride
        stride *= max(shape[axis], 1)
    return tuple(strides)


@lru_cache(CACHED)
def row_major(shape: Sizes) -> Sizes:
    return in_order(shape, range(len(shape)))


def channels_last(shape: Sizes) -> Sizes:
    return in_order(shape, (0, *range(2, len(shape)), 1))


def outermost_first(strides: Sizes) -> list[int]:
    return sorted(range(len(strides)), key=lambda axis: -strides[axis])


@lru_cache(CACHED)
def is_dense(shape: Sizes, strides: Sizes) -> bool:
    """Whether the elements have no gaps between them, and do not overlap."""
    packed = in_order(shape, outermost_first(strides))
    return 0 in shape or all(size == 1 or a == b for size, a, b in zip(shape, strides, packed, strict=True))


def extent(shape: Sizes, strides: Sizes) -> int:
    """How many elements a storage needs for this view."""
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


@lru_cache(CACHED)
def following(shape: Sizes, operands: tuple[tuple[Sizes, Sizes], ...]) -> Sizes:
    """The strides of an elementwise result. Its axes lie as in the first operand, a (shape, strides), that tells."""
    rank = len(shape)
    spread = []
    for sizes, strides in operands:
        kept = zip(sizes, strides, shape[rank - len(sizes) :], strict=True)
        spread.append([0] * (rank - len(sizes)) + [stride if size == full else 0 for size, stride, full in kept])

    def lies_outside(a: int, b: int) -> bool | None:
        for strides in spread:
            if strides[a] and strides[b] and strides[a] != strides[b]:
                return strides[a] > strides[b]
            if strides[a] and strides[b] and shape[a] > shape[b]:
                return True
        return None

    order = list(reversed(range(rank)))  # innermost first
    for moving in range(1, rank):
        for other in reversed(range(moving)):
            is_outside = lies_outside(order[other], order[moving])
            if is_outside:
                order[other], order[moving], moving = order[moving], order[other], other
            elif is_outside is not None:
                break
    return in_order(shape, order[::-1])


@lru_cache(CACHED)
def steps_to(base: Sizes, base_strides: Sizes, shape: Sizes, strides: Sizes, offset: int) -> tuple[Step, ...] | None:
    """The views that lead from a storage's tensor to a view with elements. None if there are none, as for windows."""
    axes = [axis for axis in outermost_first(strides) if shape[axis] > 1 and strides[axis]]
    runs = [Run(shape[axis], strides[axis]) for axis in axes]
    chain = _Chain(base)
    cuts = _cuts(base, base_strides, runs, offset)
    if cuts is not None:
        chain.cut(cuts)
        chain.permute(outermost_first(base_strides))
    else:
        runs = _merged(runs)
        grid = _grid(prod(base), runs)
        cuts = None if grid is None else _cuts(grid, row_major(grid), runs, offset)
        if grid is None or cuts is None:
            return None
        chain.permute(outermost_first(base_strides))
        chain.view(grid)
        chain.cut(cuts)
    # The elements now lie in the order of their addresses.
    order = [axis for axis in outermost_first(strides) if axis in axes]
    order = [axis for axis in range(len(shape)) if axis not in axes] + order
    unspread = tuple([size if axis in axes else 1 for axis, size in enumerate(shape)])
    if axes == sorted(axes):
        chain.view(unspread)
    else:
        chain.view(tuple([unspread[axis] for axis in order]))
        chain.permute([order.index(axis) for axis in range(len(shape))])
    if unspread != shape:
        chain.steps.append(methodcaller("expand", shape))
    return tuple(chain.steps)


def _cuts(grid: Sizes, grid_strides: Sizes, runs: Sequence[Run], offset: int) -> list[Cut] | None:
    """A cut of each axis of a dense grid, if each run lies along an axis of its own."""
    left = list(runs)
    cuts = []
    for axis in outermost_first(grid_strides):
        if grid[axis] > 1:
            start, offset = divmod(offset, grid_strides[axis])
            size, stride = left.pop(0) if left and left[0].stride >= grid_strides[axis] else (1, grid_strides[axis])
            step, is_between = divmod(stride, grid_strides[axis])
            if is_between or start + (size - 1) * step >= grid[axis]:
                return None
            cuts.append(Cut(axis, start, size, step))
    return None if left or offset else cuts


def _merged(runs: Sequence[Run]) -> list[Run]:
    merged: list[Run] = []
    for run in runs:
        continues = merged and merged[-1].stride == run.size * run.stride
        merged.append(Run(merged.pop().size * run.size, run.stride) if continues else run)
    return merged


def _grid(count: int, runs: Sequence[Run]) -> Sizes | None:
    """A shape for `count` elements with an axis for each run."""
    strides = [count, *(run.stride for run in runs[:-1]), 1]
    if any(outer % inner for outer, inner in pairwise(strides)):
        return None
    return tuple([outer // inner for outer, inner in pairwise(strides)])


class _Chain:
    """Collects steps, and leaves out those that would do nothing."""

    def __init__(self, shape: Sizes) -> None:
        self.shape = shape
        self.steps: list[Step] = []
        self._ends_in_view = False

    def view(self, shape: Sizes) -> None:
        if shape != self.shape:
            if self._ends_in_view:
                self.steps.pop()
            self._add(partial(_internal.reshaped, shape=shape), shape)
            self._ends_in_view = True

    def permute(self, order: Sequence[int]) -> None:
        moved = [axis for axis in order if self.shape[axis] > 1]
        shape = tuple([self.shape[axis] for axis in order])
        if moved == sorted(moved):
            self.view(shape)
        else:
            self._add(partial(_internal.permuted, order=tuple(order)), shape)

    def cut(self, cuts: Sequence[Cut]) -> None:
        for axis, start, size, step in cuts:
            whole = self.shape[axis]
            shape = (*self.shape[:axis], size, *self.shape[axis + 1 :])
            if size == whole:
                continue
            if whole <= FEW_PARTS * size and not whole % size and (start < step or not start % size):
                self._add(partial(_internal.sliced, axis=axis, start=start, length=size, step=step), shape)
            else:
                key = (*[slice(None)] * axis, slice(start, start + (size - 1) * step + 1, step))
                self._add(itemgetter(key), shape)

    def _add(self, step: Step, shape: Sizes) -> None:
        self.steps.append(step)
        self.shape, self._ends_in_view = shape, False


def addresses(shape: Sizes, strides: Sizes, offset: int, device: lg.device) -> Tensor:
    """Where each element of a view lies. It serves any strides, at the price of a gather or a scatter."""
    places = lg.full((), offset, device=device)
    for size, stride in zip(shape, strides, strict=True):
        places = places.unsqueeze(-1) + lg.arange(size, device=device) * stride
    return places
