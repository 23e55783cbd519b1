"""Pooling: a reduction over each window.

For the gradient, each place in the input looks at the few windows that may hold it, so nothing is scattered.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import lazygrad as lg
from lazygrad import Tensor, _internal
from lazygrad._internal import Fixed, wide
from lazygrad.nn.functional._resampling import area_terms, areas, averaged, picked
from lazygrad.nn.functional._sliding import (
    Ints,
    Slide,
    Slides,
    are_rounded,
    fitted,
    framed,
    need_images,
    padded,
    per_axis,
    windowed,
)

__all__ = [
    "adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d", "adaptive_max_pool1d", "adaptive_max_pool2d",
    "adaptive_max_pool3d", "avg_pool1d", "avg_pool2d", "avg_pool3d", "max_pool1d", "max_pool2d", "max_pool3d",
    "max_unpool1d", "max_unpool2d", "max_unpool3d",
]  # fmt: skip

OutputSize = int | Sequence[int | None]


def _slides(
    name: str, rank: int, input: Tensor, kernel: Ints, stride: Ints | None, padding: Ints, dilation: Ints, ceil: bool
) -> Slides:
    need_images(name, input, rank)
    taps = per_axis(name, "kernel_size", kernel, rank, 1)
    strides = taps if stride is None or stride in ((), []) else per_axis(name, "stride", stride, rank, 1)
    paddings, dilations = per_axis(name, "padding", padding, rank, 0), per_axis(name, "dilation", dilation, rank, 1)
    slides = list(map(Slide, input.shape[-rank:], [0] * rank, taps, strides, paddings, dilations))
    if any(slide.padding > slide.taps // 2 for slide in slides):
        raise RuntimeError(f"{name}: a padding of {padding} is more than half of the kernel_size {kernel}")
    # With `ceil`, a last window may reach past the padding, but it must not start in it.
    room = [min(slide.padding + slide.stride, slide.span) - 1 if ceil else slide.padding for slide in slides]
    return fitted(name, input.shape, slides, room)


def _counting(like: Tensor, count: int, trailing: int) -> Tensor:
    """0, 1, 2, ... on an axis that has `trailing` others after it."""
    return lg.arange(count, dtype=lg.int32, device=like.device).view(count, *[1] * trailing)


def _reaching(y: Tensor, slides: Slides, fill: float) -> Tensor:
    """A view of (..., *windows) as (..., *lengths, *nearby): for each place, the last windows to start by then."""
    first = y.ndim - len(slides)
    counts = [(-(-s.span // s.stride), -(-(s.padding + s.length) // s.stride)) for s in slides]
    widths = [(nearby - 1, strides - s.windows) for (nearby, strides), s in zip(counts, slides, strict=True)]
    y = framed(y, widths, fill) if are_rounded(slides) else padded(y, widths, fill)
    for axis, (slide, (nearby, _)) in enumerate(zip(slides, counts, strict=True), first):
        y = _internal.windows(y, axis, nearby).repeat_interleave(slide.stride, axis)
        if slide.overhangs:
            y = _internal.trimmed(y, axis, [(slide.padding, y.shape[axis] - slide.padding - slide.length)])
        else:
            y = _internal.sliced(y, axis, slide.padding, slide.length)
    return y


def _last(count: int) -> list[int]:
    return list(range(-count, 0))


def _winners(windows: Tensor, slides: Slides) -> Tensor:
    """The flat position in the input of the first largest element of each window, as int32."""
    rank = len(slides)
    tap_numbers, position = windows.flatten(-rank).argmax(-1).int(), None
    for axis, slide in enumerate(slides):
        tap = tap_numbers // math.prod(each.taps for each in slides[axis + 1 :]) if axis < rank - 1 else tap_numbers
        tap = tap % slide.taps if axis else tap
        start = _counting(windows, slide.windows, rank - 1 - axis) * slide.stride - slide.padding
        place = start + tap * slide.dilation
        if slide.padding:  # where all is -inf the padding comes first, but the first real element must win
            place = place.where(place >= 0, start % slide.dilation if slide.dilation > 1 else 0)
        position = place if position is None else position * slide.length + place
    assert position is not None
    return position


class _MaxPool(lg.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, slides: Slides, with_indices: bool) -> tuple[Tensor, Tensor | None]:
        windows = windowed(x, slides, -math.inf if x.is_floating_point() else lg.iinfo(x.dtype).min)
        indices = _winners(windows, slides) if with_indices else None
        ctx.slides = slides
        ctx.save_for_backward(indices)
        return windows.flatten(-len(slides)).amax(-1), indices

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        slides, (indices,) = ctx.slides, ctx.saved_tensors
        lengths = [slide.length for slide in slides]
        places = _counting(indices, math.prod(lengths), 0).view(*lengths, *[1] * len(slides))
        shares = _reaching(gradients[0], slides, 0).where(_reaching(indices, slides, -1) == places, Fixed(0))
        return shares.sum(_last(len(slides))), None, None


def _max_pool(input: Tensor, slides: Slides, return_indices: bool) -> Any:
    if input.dtype is lg.bool:
        raise NotImplementedError("max pooling is not defined on bool tensors")
    values, indices = _MaxPool.apply(input, slides, return_indices or (input.requires_grad and lg.is_grad_enabled()))
    return (values, indices.long()) if return_indices else values


def max_pool1d(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The largest element of each window of an (N, C, L) input, and with `return_indices` also its position.

    `stride` defaults to `kernel_size`. `ceil_mode` keeps a last window that is not whole.
    """
    slides = _slides("max_pool1d", 1, input, kernel_size, stride, padding, dilation, ceil_mode)
    return _max_pool(input, slides, return_indices)


def max_pool2d(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """`max_pool1d` for an (N, C, H, W) input. An index is `row * W + column`."""
    slides = _slides("max_pool2d", 2, input, kernel_size, stride, padding, dilation, ceil_mode)
    return _max_pool(input, slides, return_indices)


def max_pool3d(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """`max_pool1d` for an (N, C, D, H, W) input. An index is `(layer * H + row) * W + column`."""
    slides = _slides("max_pool3d", 3, input, kernel_size, stride, padding, dilation, ceil_mode)
    return _max_pool(input, slides, return_indices)


class _SumPool(lg.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, slides: Slides) -> Tensor:
        ctx.slides = slides
        return wide(windowed(x, slides)).sum(_last(len(slides)))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        shares, rank = _reaching(gradients[0], ctx.slides, 0), len(ctx.slides)
        for axis, slide in enumerate(ctx.slides):
            if slide.taps % slide.stride:  # then the earliest window stops short of some places
                nearby = shares.shape[axis - rank]
                phase = (_counting(shares, slide.length, 2 * rank - 1 - axis) + slide.padding) % slide.stride
                tap = phase + (nearby - 1 - _counting(shares, nearby, rank - 1 - axis)) * slide.stride
                shares = shares.where(tap < slide.taps, Fixed(0))
        return shares.sum(_last(rank)), None


@_internal.hinting
def _avg_pool(input: Tensor, slides: Slides, count_include_pad: bool, divisor_override: int | None) -> Tensor:
    if not input.is_floating_point():
        raise NotImplementedError(f"average pooling needs a floating point tensor, not {input.dtype}")
    if divisor_override == 0:
        raise RuntimeError(f"avg_pool{len(slides)}d: divisor_override must not be 0")
    divisor: Any = 1
    for axis, slide in enumerate(slides):
        margin = slide.padding if count_include_pad else 0
        if max(slide.padding, slide.overhang) <= margin:
            divisor = divisor * slide.taps
        else:
            start = _counting(input, slide.windows, len(slides) - 1 - axis) * slide.stride - slide.padding
            divisor = divisor * ((start + slide.taps).clamp_max(slide.length + margin) - start.clamp_min(-margin))
    sums: Tensor = _SumPool.apply(input, slides)
    return (sums / (divisor_override or divisor)).to(input.dtype)


def avg_pool1d(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """The mean of each window of an (N, C, L) input. The padding is zeros, which count if `count_include_pad`."""
    slides = _slides("avg_pool1d", 1, input, kernel_size, stride, padding, 1, ceil_mode)
    return _avg_pool(input, slides, count_include_pad, None)


def avg_pool2d(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """`avg_pool1d` for an (N, C, H, W) input. `divisor_override` replaces the number of elements in a window."""
    slides = _slides("avg_pool2d", 2, input, kernel_size, stride, padding, 1, ceil_mode)
    return _avg_pool(input, slides, count_include_pad, divisor_override)


def avg_pool3d(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """`avg_pool1d` for an (N, C, D, H, W) input. `divisor_override` replaces a window's number of elements."""
    slides = _slides("avg_pool3d", 3, input, kernel_size, stride, padding, 1, ceil_mode)
    return _avg_pool(input, slides, count_include_pad, divisor_override)


@_internal.hinting
def _output_sizes(name: str, rank: int, input: Tensor, output_size: OutputSize) -> tuple[int, ...]:
    need_images(name, input, rank)
    if not input.is_floating_point():
        raise NotImplementedError(f"{name}: needs a floating point tensor, not {input.dtype}")
    given = output_size if isinstance(output_size, Sequence) else [output_size] * rank
    if len(given) != rank:
        raise RuntimeError(f"{name}: output_size must be one integer or {rank}, not {output_size}")
    sizes = [length if size is None else size for size, length in zip(given, input.shape[-rank:], strict=True)]
    return per_axis(name, "output_size", sizes, rank, 0 if "avg" in name else 1)


def adaptive_avg_pool1d(input: Tensor, output_size: OutputSize) -> Tensor:
    """The means of `output_size` windows that cover an (N, C, L) input."""
    return averaged(input, _output_sizes("adaptive_avg_pool1d", 1, input, output_size))


def adaptive_avg_pool2d(input: Tensor, output_size: OutputSize) -> Tensor:
    """`adaptive_avg_pool1d` for an (N, C, H, W) input. A size of None keeps the input's."""
    return averaged(input, _output_sizes("adaptive_avg_pool2d", 2, input, output_size))


def adaptive_avg_pool3d(input: Tensor, output_size: OutputSize) -> Tensor:
    """`adaptive_avg_pool1d` for an (N, C, D, H, W) input. A size of None keeps the input's."""
    return averaged(input, _output_sizes("adaptive_avg_pool3d", 3, input, output_size))


def _adaptive_max_pool(input: Tensor, sizes: tuple[int, ...], return_indices: bool) -> Any:
    rank = len(sizes)
    lengths, first = input.shape[-rank:], input.ndim - rank
    if (terms := area_terms(input, sizes)) is None:
        slides = [Slide(n, size, n // size, n // size, 0, 1) for n, size in zip(lengths, sizes, strict=True)]
        return _max_pool(input, tuple(slides), return_indices)
    windows = input.detach()
    places = lg.arange(math.prod(lengths), device=input.device).view(*[1] * first, *lengths)
    for axis, (length, size) in enumerate(zip(lengths, sizes, strict=True), first):
        sources = areas(length, size, terms).sources
        windows, places = (picked(x, axis, sources).movedim(axis + 1, -1) for x in (windows, places))
    winners = windows.flatten(-rank).argmax(-1, keepdim=True)
    indices = places.expand_as(windows).flatten(-rank).gather(-1, winners).squeeze(-1)
    values = input.flatten(first).gather(-1, indices.flatten(first)).view_as(indices)
    return (values, indices) if return_indices else values


def adaptive_max_pool1d(input: Tensor, output_size: OutputSize, return_indices: bool = False) -> Any:
    """The largest element of each of `output_size` windows that cover an (N, C, L) input."""
    return _adaptive_max_pool(input, _output_sizes("adaptive_max_pool1d", 1, input, output_size), return_indices)


def adaptive_max_pool2d(input: Tensor, output_size: OutputSize, return_indices: bool = False) -> Any:
    """`adaptive_max_pool1d` for an (N, C, H, W) input. A size of None keeps the input's."""
    return _adaptive_max_pool(input, _output_sizes("adaptive_max_pool2d", 2, input, output_size), return_indices)


def adaptive_max_pool3d(input: Tensor, output_size: OutputSize, return_indices: bool = False) -> Any:
    """`adaptive_max_pool1d` for an (N, C, D, H, W) input. A size of None keeps the input's."""
    return _adaptive_max_pool(input, _output_sizes("adaptive_max_pool3d", 3, input, output_size), return_indices)


def _max_unpool(
    rank: int,
    input: Tensor,
    indices: Tensor,
    kernel: Ints,
    stride: Ints | None,
    padding: Ints,
    size: Sequence[int] | None,
) -> Tensor:
    name = f"max_unpool{rank}d"
    need_images(name, input, rank)
    _internal.need_tensors(name, indices)
    if indices.shape != input.shape:
        raise RuntimeError(f"{name}: the indices have shape {tuple(indices.shape)}, the input {tuple(input.shape)}")
    taps, paddings = per_axis(name, "kernel_size", kernel, rank, 1), per_axis(name, "padding", padding, rank, 0)
    strides = taps if stride is None else per_axis(name, "stride", stride, rank, 1)
    axes = zip(input.shape[-rank:], taps, strides, paddings, strict=True)
    usual = [(windows - 1) * step + width - 2 * margin for windows, width, step, margin in axes]
    lengths = usual if size is None else list(size[2:] if len(size) == rank + 2 else size)
    if len(lengths) != rank or any(abs(a - b) >= step for a, b, step in zip(lengths, usual, strides, strict=True)):
        raise ValueError(f"{name}: output_size must be less than a stride away from {tuple(usual)}, not {size}")
    if min(lengths) < 0:
        raise ValueError(f"{name}: a padding of {padding} leaves nothing of an input of {tuple(input.shape)}")
    zeros = input.new_zeros(*input.shape[:-rank], math.prod(lengths))
    return zeros.scatter(-1, indices.flatten(-rank), input.flatten(-rank)).unflatten(-1, lengths)


def max_unpool1d(
    input: Tensor,
    indices: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    output_size: Sequence[int] | None = None,
) -> Tensor:
    """Zeros, with each element of `input` back at the index that `max_pool1d` gave for it."""
    return _max_unpool(1, input, indices, kernel_size, stride, padding, output_size)


def max_unpool2d(
    input: Tensor,
    indices: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    output_size: Sequence[int] | None = None,
) -> Tensor:
    """Zeros, with each element of `input` back at the index that `max_pool2d` gave for it."""
    return _max_unpool(2, input, indices, kernel_size, stride, padding, output_size)


def max_unpool3d(
    input: Tensor,
    indices: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    output_size: Sequence[int] | None = None,
) -> Tensor:
    """Zeros, with each element of `input` back at the index that `max_pool3d` gave for it."""
    return _max_unpool(3, input, indices, kernel_size, stride, padding, output_size)
