"""Enlarging an axis by repeating its elements, to a size that need not be a multiple of its length.

    3 elements as 7:   0 0 0 1 1 2 2

A U-Net's sizes are multiples at some images and not at others. If those took another op, images of changing size would
need plans for every mix of the two. So all sizes get the same views. At a fixed multiple, their index expressions come
to those of `repeat_interleave`.
"""

from __future__ import annotations

from typing import Any

import lazygrad as lg
from lazygrad import Tensor, _internal

# The views repeat an axis of one size by the other. These keep that within 32-bit positions, and a tensor's limit.
MOST_POSITIONS, MOST_ELEMENTS = 2**28, 2**38


def can_repeat(x: Tensor, axis: int, size: int) -> bool:
    """The host would store the views, and has no plans that sizes share."""
    return not x.is_cpu and x.shape[axis] * size <= MOST_POSITIONS and x.numel() * size <= MOST_ELEMENTS


def _sampled(x: Tensor, axis: int, size: int, step: int, offset: int) -> Tensor:
    """A view whose element `o` is the one at `(o * step + offset) // size`. `x` is long enough for just `size`."""
    windows = _internal.windows(x.repeat_interleave(size, axis), axis, offset + 1, step)
    return _internal.sliced(windows, x.ndim, offset, 1).view(*x.shape[:axis], size, *x.shape[axis + 1 :])


def _numbers(count: int, like: Tensor) -> Tensor:
    return lg.arange(count, dtype=lg.int32, device=like.device)


class Repeat(lg.autograd.Function):
    """An axis enlarged to `size`. Element `o` is the one at `(o * length + offset) // size`, with `offset < length`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, axis: int, size: int, offset: int) -> Tensor:
        ctx.arguments = axis, x.shape[axis], offset
        return _sampled(x, axis, size, x.shape[axis], offset).clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None, None]:
        return _SumCopies.apply(gradients[0], *ctx.arguments), None, None, None


class _SumCopies(lg.autograd.Function):
    """For each of `length` elements, the sum of the copies that `Repeat` made of it."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, axis: int, length: int, offset: int) -> Tensor:
        size = y.shape[axis]
        ctx.arguments = axis, size, offset
        # The copies of element `i` start at `(i * size + shift) // length`, and there are at most `most`.
        shift, most = length - 1 - offset, -(-size // length)
        # As a cut of the axis, `most` is expected to change with it, even before it has.
        copies = _internal.trimmed(_numbers(size, y), 0, [(0, size - most)]).clone()
        overhang = ((length - 1) * size + shift) // length + most - size
        y = _internal.enlarged(y, [(0, overhang)], _internal.Fixed(0), axis)
        windows = _sampled(_internal.windows(y, axis, most), axis, length, size, shift)
        column = length, *[1] * (y.ndim - axis)
        starts = _sampled(_numbers(size, y), 0, length, size, shift).view(column)
        stops = _sampled(_numbers(size + 1, y), 0, length, size, shift + size).view(column)
        return windows.where(starts + copies < stops, _internal.Fixed(0)).sum(-1)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None, None]:
        return Repeat.apply(gradients[0], *ctx.arguments), None, None, None
