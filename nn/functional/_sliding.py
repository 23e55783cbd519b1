"""What convolution and pooling share: how a window moves along an axis, and the view that shows every window."""

from __future__ import annotations

import operator
import reprlib
from collections.abc import Sequence
from typing import NamedTuple

from lazygrad import Tensor, _internal

Ints = int | Sequence[int]


class Slide(NamedTuple):
    """Along one axis of `length`, tap `k` of window `o` is at `o * stride + k * dilation - padding`."""

    length: int
    windows: int
    taps: int
    stride: int
    padding: int
    dilation: int
    is_rounded: bool = False  # whether `windows` comes from a division, so that the overhang changes with the length

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def overhang(self) -> int:
        """How far the last window reaches past the end. It is negative if the window stops short."""
        return (self.windows - 1) * self.stride + self.span - self.padding - self.length


Slides = tuple[Slide, ...]


def per_axis(name: str, role: str, value: Ints, rank: int, least: int) -> tuple[int, ...]:
    """An argument that is one integer for all axes, or one for each."""
    try:
        values = tuple(map(operator.index, value if isinstance(value, Sequence) else [value]))
    except TypeError:
        raise TypeError(f"{name}: {role} must be an integer or a tuple of them, not {reprlib.repr(value)}") from None
    if len(values) not in (1, rank):
        raise RuntimeError(f"{name}: {role} must be one integer or {rank}, not {value}")
    if min(values) < least:
        raise RuntimeError(f"{name}: {role} must be at least {least}, not {value}")
    if max(values) >= 2**31:
        raise RuntimeError(f"{name}: {role} must be below 2**31, not {value}")
    return values * (rank // len(values))


def need_images(name: str, input: Tensor, rank: int) -> None:
    _internal.need_tensors(name, input)
    if input.ndim not in (rank + 1, rank + 2):
        axes = ("L", "H, W", "D, H, W")[rank - 1]
        raise RuntimeError(f"{name}: needs an input of shape (N, C, {axes}) or (C, {axes}), not {tuple(input.shape)}")
    if 0 in input.shape[-rank:]:
        raise RuntimeError(f"{name}: an input of shape {tuple(input.shape)} has no positions")


def fitted(name: str, shape: Sequence[int], slides: Sequence[Slide], room: Sequence[int]) -> Slides:
    """`slides`, each with as many windows as fit when there are `room` more positions after the end."""
    result = []
    for slide, after in zip(slides, room, strict=True):
        extent = slide.padding + slide.length + after
        # Any longer stride also gives one window, and the gradient's work grows with the stride.
        stride = min(slide.stride, extent)
        result.append(slide._replace(windows=(extent - slide.span) // stride + 1, stride=stride, is_rounded=stride > 1))
    if any(slide.windows < 1 for slide in result):
        spans = tuple(slide.span for slide in slides)
        raise RuntimeError(
            f"{name}: a window that spans {spans} does not fit an image of {tuple(shape)} with its padding"
        )
    return tuple(result)


def padded(x: Tensor, widths: Sequence[tuple[int, int]], fill: float = 0) -> Tensor:
    """`x` with (before, after) elements added to each of its last axes, or cut off where that is negative."""
    amounts = [amount for pair in reversed(widths) for amount in pair]
    return _internal.pad(x, amounts, value=_internal.Fixed(fill)) if any(amounts) else x


def framed(x: Tensor, slides: Sequence[Slide], widths: Sequence[tuple[int, int]], fill: float = 0) -> Tensor:
    """`padded`, by widths that follow from the slides. Odd and even lengths get graphs of one form."""
    if any(slide.is_rounded for slide in slides):
        return _internal.framed(x, widths, _internal.Fixed(fill))
    return padded(x, widths, fill)


def windowed(x: Tensor, slides: Slides, fill: float = 0) -> Tensor:
    """A view of (..., *lengths) as (..., *windows, *taps)."""
    x = framed(x, slides, [(slide.padding, slide.overhang) for slide in slides], fill)
    for axis, slide in enumerate(slides, x.ndim - len(slides)):
        x = _internal.windows(x, axis, slide.taps, slide.stride, slide.dilation)
    return x


def interleaved(*sequences: Sequence[int]) -> tuple[int, ...]:
    return tuple(item for items in zip(*sequences, strict=True) for item in items)
