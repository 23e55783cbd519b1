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
    # If `windows` comes from a division: the least and the most overhang that other lengths would have.
    overhangs: tuple[int, int] | None = None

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
        windows, overhangs = (extent - slide.span) // stride + 1, (after - stride + 1, after) if stride > 1 else None
        result.append(slide._replace(windows=windows, stride=stride, overhangs=overhangs))
    if any(slide.windows < 1 for slide in result):
        spans = tuple(slide.span for slide in slides)
        raise RuntimeError(
            f"{name}: a window that spans {spans} does not fit an image of {tuple(shape)} with its padding"
        )
    return tuple(result)


def padded(x: Tensor, widths: Sequence[tuple[int, int]], fill: float = 0) -> Tensor:
    """`x` with (before, after) elements added to each of its last axes, or cut off where that is negative."""
    amounts = [amount for pair in reversed(widths) for amount in pair]
    return _internal.pad_fixed(x, amounts, _internal.Fixed(fill)) if any(amounts) else x


def framed(
    x: Tensor, widths: Sequence[tuple[int, int]], fill: float = 0, grows: bool = True, cuts: bool = True
) -> Tensor:
    """`padded`, by widths that differ between odd and even lengths. All get graphs of one form, and so share a plan.

    `grows` and `cuts` say whether other lengths may need that.
    """
    amounts = [amount for pair in widths for amount in pair]
    if grows or max(amounts) > 0:
        x = _internal.enlarged(x, [(max(before, 0), max(after, 0)) for before, after in widths], _internal.Fixed(fill))
    if cuts or min(amounts) < 0:
        x = _internal.trimmed(x, x.ndim - len(widths), [(max(-before, 0), max(-after, 0)) for before, after in widths])
    return x


def are_rounded(slides: Slides) -> bool:
    return any(slide.overhangs for slide in slides)


def windowed(x: Tensor, slides: Slides, fill: float = 0) -> Tensor:
    """A view of (..., *lengths) as (..., *windows, *taps)."""
    widths = [(slide.padding, slide.overhang) for slide in slides]
    if are_rounded(slides):
        amounts = [amount for slide in slides for amount in (slide.padding, *(slide.overhangs or [slide.overhang]))]
        x = framed(x, widths, fill, grows=max(amounts) > 0, cuts=min(amounts) < 0)
    else:
        x = padded(x, widths, fill)
    for axis, slide in enumerate(slides, x.ndim - len(slides)):
        x = _internal.windows(x, axis, slide.taps, slide.stride, slide.dilation)
    return x


def interleaved(*sequences: Sequence[int]) -> tuple[int, ...]:
    return tuple(item for items in zip(*sequences, strict=True) for item in items)
