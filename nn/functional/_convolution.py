"""Convolution and its transpose.

An image, a filter and an output are tied by one sum, and any of the three can be made from the other two. So there
are three products here, and the gradients of each are the other two. Their operands are views: no window is stored.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import lazygrad as lg
from lazygrad import Tensor, _internal
from lazygrad.nn.functional._sliding import (
    Ints,
    Slide,
    Slides,
    are_rounded,
    fitted,
    framed,
    interleaved,
    need_images,
    padded,
    per_axis,
    windowed,
)

__all__ = ["conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "fold", "unfold"]

Shape = tuple[int, ...]
_IMAGE, _FILTER, _OUTPUT = range(3)


class _Geometry(NamedTuple):
    batch: int
    groups: int
    outputs: int  # channels in one group
    inputs: int
    slides: Slides
    dtype: lg.dtype  # in which the sum is taken

    def roles(self) -> tuple[Shape, Shape, Shape]:
        """The windowed image, the filter and the output, on axes (batch, group, output, input, *windows, *taps)."""
        batch, groups, outputs, inputs, slides, _ = self
        windows, taps, ones = [s.windows for s in slides], [s.taps for s in slides], [1] * len(slides)
        return (
            (batch, groups, 1, inputs, *windows, *taps),
            (1, groups, outputs, inputs, *ones, *taps),
            (batch, groups, outputs, 1, *windows, *ones),
        )


def _output(image: Tensor, filter: Tensor, geometry: _Geometry) -> Tensor:
    batch, groups, outputs, _, slides, dtype = geometry
    shape = (batch, groups * outputs, *[slide.windows for slide in slides])
    return _internal.contract(windowed(image, slides), filter, *geometry.roles(), shape, dtype)


def _filter(image: Tensor, output: Tensor, geometry: _Geometry) -> Tensor:
    _, groups, outputs, inputs, slides, dtype = geometry
    as_image, as_filter, as_output = geometry.roles()
    shape = (groups * outputs, inputs, *[slide.taps for slide in slides])
    return _internal.contract(windowed(image, slides), output, as_image, as_output, as_filter, shape, dtype)


class _Phases(NamedTuple):
    """Neighbouring phases of one axis that have equally many taps.

    With a stride, only every `period`-th tap reaches a given place in the image: those of its phase. Each phase is
    a convolution with stride 1 that yields one place in every stride, so nothing is multiplied by inserted zeros.
    """

    first: int
    number: int
    period: int
    slide: Slide  # over the output, with one window for each stride of the image
    start: int  # where in the image the first result belongs


def _phases(slide: Slide) -> Iterator[_Phases]:
    common = math.gcd(slide.stride, slide.dilation)
    period, gap = slide.stride // common, slide.dilation // common
    # Phases lie side by side in the image unless a dilation shuffles them.
    edges = sorted({0, slide.taps % period, period}) if gap == 1 else range(period + 1)
    for first, stop in itertools.pairwise(edges):
        taps = len(range(first, slide.taps, period))
        low = -(((stop - 1) * slide.dilation - slide.padding) // slide.stride)
        high = (slide.padding + slide.length - 1 - first * slide.dilation) // slide.stride
        if taps and low <= high:
            overhangs = slide.overhangs and (-1, 1)  # of either sign
            over_output = Slide(slide.windows, high - low + 1, taps, 1, (taps - 1) * gap - low, gap, overhangs)
            start = low * slide.stride + first * slide.dilation - slide.padding
            yield _Phases(first, stop - first, period, over_output, start)


def _image_part(filter: Tensor, output: Tensor, geometry: _Geometry, phases: tuple[_Phases, ...]) -> Tensor:
    """The image at the places of some phases, and zeros elsewhere."""
    batch, groups, outputs, inputs, slides, dtype = geometry
    for axis, each in enumerate(phases, 2):
        filter = _internal.sliced(filter, axis, each.first, each.number + (each.slide.taps - 1) * each.period)
        filter = _internal.windows(filter, axis, each.slide.taps, 1, each.period)
    rank = len(slides)
    strides, numbers, ones = [p.slide.windows for p in phases], [p.number for p in phases], [1] * rank
    taps = [p.slide.taps for p in phases]
    part = _internal.contract(
        windowed(output, tuple(p.slide for p in phases)),
        filter.flip(list(range(-rank, 0))),
        (batch, groups, outputs, 1, *interleaved(strides, ones), *taps),
        (1, groups, outputs, inputs, *interleaved(ones, numbers), *taps),
        (batch, groups, 1, inputs, *interleaved(strides, numbers), *ones),
        (batch, groups * inputs, *interleaved(strides, numbers, ones)),
        dtype,
    )
    gaps, lengths, margins = [], [], []
    for each, slide in zip(phases, slides, strict=True):
        gaps += [(0, 0), (0, each.period - each.number), (0, slide.stride // each.period - 1)]
        lengths.append(each.slide.windows * slide.stride)
        margins.append((each.start, slide.length - each.start - lengths[-1]))
    part = padded(part, gaps).view(batch, groups * inputs, *lengths)
    return framed(part, margins) if are_rounded(slides) else padded(part, margins)


def _image(filter: Tensor, output: Tensor, geometry: _Geometry) -> Tensor:
    batch, groups, _, inputs, slides, dtype = geometry
    parts = [_image_part(filter, output, geometry, each) for each in itertools.product(*map(_phases, slides))]
    if not parts:  # every tap falls on padding
        return output.new_zeros((batch, groups * inputs, *[slide.length for slide in slides]), dtype=dtype)
    return functools.reduce(operator.add, parts)


class _Product(lg.autograd.Function):
    """Takes (image, filter, output) with one of them None, and makes that one."""

    @staticmethod
    def forward(ctx: Any, geometry: _Geometry, *three: Tensor | None) -> Tensor:
        ctx.geometry, ctx.made = geometry, next(role for role, tensor in enumerate(three) if tensor is None)
        first, second = (tensor for tensor in three if tensor is not None)
        # Each is needed only for the gradient of the other.
        needed = ctx.needs_input_grad[1:]
        ctx.save_for_backward(*[tensor if sum(needed) > needed[role] else None for role, tensor in enumerate(three)])
        return (_image, _filter, _output)[ctx.made](first, second, geometry)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> list[Tensor | None]:
        three = list(ctx.saved_tensors)
        three[ctx.made] = gradients[0]
        results: list[Tensor | None] = [None]
        for role, needed in enumerate(ctx.needs_input_grad[1:]):
            results.append(_Product.apply(ctx.geometry, *three[:role], None, *three[role + 1 :]) if needed else None)
        return results


@_internal.hinting
def _check(name: str, rank: int, input: Tensor, weight: Tensor, bias: Tensor | None, groups: int) -> None:
    need_images(name, input, rank)
    for role, tensor in (("weight", weight), ("bias", weight if bias is None else bias)):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name}: the {role} must be a tensor, not {_internal.kind_of(tensor)}")
        if tensor.device != input.device:
            raise RuntimeError(f"{name}: the input is on {input.device} and the {role} on {tensor.device}: use to()")
        if tensor.dtype is not input.dtype:
            raise RuntimeError(f"{name}: the input is {input.dtype.name} and the {role} {tensor.dtype.name}: use to()")
    if input.dtype is lg.bool:
        raise NotImplementedError(f"{name}: not defined on bool tensors")
    shape = tuple(weight.shape)
    if len(shape) != rank + 2 or 0 in shape:
        raise RuntimeError(f"{name}: the weight needs {rank + 2} dimensions, none of them empty, not shape {shape}")
    if operator.index(groups) < 1 or shape[0] % groups:
        raise RuntimeError(f"{name}: the first dimension of a weight of shape {shape} does not make {groups} groups")
    takes, gives = (shape[0], shape[1] * groups) if "transpose" in name else (shape[1] * groups, shape[0])
    if input.shape[-rank - 1] != takes:
        raise RuntimeError(
            f"{name}: with groups={groups}, a weight of shape {shape} takes {takes} channels, "
            f"but an input of shape {tuple(input.shape)} has {input.shape[-rank - 1]}"
        )
    if bias is not None and bias.shape != (gives,):
        raise RuntimeError(f"{name}: a bias of shape {tuple(bias.shape)} does not match {gives} output channels")


def _convolved(input: Tensor, weight: Tensor, bias: Tensor | None, groups: int, slides: Slides, made: int) -> Tensor:
    batched = input if input.ndim == weight.ndim else input.unsqueeze(0)
    dtype = _internal.wide(input.detach()).dtype
    groups = operator.index(groups)
    geometry = _Geometry(len(batched), groups, weight.shape[0] // groups, weight.shape[1], slides, dtype)
    three = (batched, weight, None) if made == _OUTPUT else (None, weight, batched)
    result: Tensor = _Product.apply(geometry, *three)
    if bias is not None:
        result = result + bias.view(-1, *[1] * len(slides))
    return (result if batched is input else result.squeeze(0)).to(input.dtype)


def _convolution(
    rank: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints | str,
    dilation: Ints,
    groups: int,
) -> Tensor:
    name = f"conv{rank}d"
    input, weight, bias = _internal.autocasted(input), _internal.autocasted(weight), _internal.autocasted(bias)
    _check(name, rank, input, weight, bias, groups)
    strides, dilations = per_axis(name, "stride", stride, rank, 1), per_axis(name, "dilation", dilation, rank, 1)
    if not isinstance(padding, str):
        before = after = per_axis(name, "padding", padding, rank, 0)
    elif padding == "valid":
        before = after = (0,) * rank
    elif padding == "same" and max(strides) == 1:
        totals = [(taps - 1) * gap for taps, gap in zip(weight.shape[2:], dilations, strict=True)]
        before, after = tuple(total // 2 for total in totals), tuple(total - total // 2 for total in totals)
    else:
        raise RuntimeError(f"{name}: padding is numbers, 'valid', or 'same' with a stride of 1, not {padding!r}")
    slides = list(map(Slide, input.shape[-rank:], [0] * rank, weight.shape[2:], strides, before, dilations))
    return _convolved(input, weight, bias, groups, fitted(name, input.shape, slides, after), _OUTPUT)


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Tensor:
    """Slide (out_channels, C / groups, K) filters over an (N, C, L) input. `padding` may be "valid" or "same"."""
    return _convolution(1, input, weight, bias, stride, padding, dilation, groups)


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Tensor:
    """Slide (out_channels, C / groups, KH, KW) filters over an (N, C, H, W) input, as `conv1d` does."""
    return _convolution(2, input, weight, bias, stride, padding, dilation, groups)


def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Tensor:
    """Slide (out_channels, C / groups, KD, KH, KW) filters over an (N, C, D, H, W) input, as `conv1d` does."""
    return _convolution(3, input, weight, bias, stride, padding, dilation, groups)


def _transposed(rank: int, input: Tensor, weight: Tensor, bias: Tensor | None, groups: int, *settings: Ints) -> Tensor:
    name = f"conv_transpose{rank}d"
    input, weight, bias = _internal.autocasted(input), _internal.autocasted(weight), _internal.autocasted(bias)
    _check(name, rank, input, weight, bias, groups)
    roles = zip(("stride", "padding", "output_padding", "dilation"), settings, (1, 0, 0, 1), strict=True)
    columns = [per_axis(name, role, value, rank, least) for role, value, least in roles]
    slides = []
    for windows, taps, stride, padding, extra, dilation in zip(
        input.shape[-rank:], weight.shape[2:], *columns, strict=True
    ):
        if extra >= max(stride, dilation):
            raise RuntimeError(f"{name}: output_padding must be below the stride or the dilation, not {extra}")
        length = (windows - 1) * stride + (taps - 1) * dilation + 1 - 2 * padding + extra
        if length < 1:
            raise RuntimeError(f"{name}: a padding of {padding} leaves nothing of an input of {tuple(input.shape)}")
        slides.append(Slide(length, windows, taps, stride, padding, dilation))
    _internal.need_possible(name, (*input.shape[:-rank], *[slide.length for slide in slides]))
    return _convolved(input, weight, bias, groups, tuple(slides), _IMAGE)


def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
) -> Tensor:
    """The gradient of `conv1d` for its input, as a layer. The weight has shape (C, out_channels / groups, K)."""
    return _transposed(1, input, weight, bias, groups, stride, padding, output_padding, dilation)


def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
) -> Tensor:
    """The gradient of `conv2d` for its input, as a layer. The weight has shape (C, out_channels / groups, KH, KW)."""
    return _transposed(2, input, weight, bias, groups, stride, padding, output_padding, dilation)


def conv_transpose3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
) -> Tensor:
    """The gradient of `conv3d` for its input, as a layer. The weight is (C, out_channels / groups, KD, KH, KW)."""
    return _transposed(3, input, weight, bias, groups, stride, padding, output_padding, dilation)


def _patches(name: str, shape: Shape, kernel_size: Ints, dilation: Ints, padding: Ints, stride: Ints) -> Slides:
    roles = (("kernel_size", kernel_size, 1), ("stride", stride, 1), ("padding", padding, 0), ("dilation", dilation, 1))
    taps, strides, paddings, dilations = (per_axis(name, role, value, 2, least) for role, value, least in roles)
    return fitted(name, shape, list(map(Slide, shape[-2:], (0, 0), taps, strides, paddings, dilations)), paddings)


def unfold(input: Tensor, kernel_size: Ints, dilation: Ints = 1, padding: Ints = 0, stride: Ints = 1) -> Tensor:
    """The windows of an (N, C, H, W) input as columns: the result has shape (N, C * KH * KW, windows)."""
    need_images("unfold", input, 2)
    windows = windowed(input, _patches("unfold", input.shape, kernel_size, dilation, padding, stride))
    return windows.movedim((-2, -1), (-4, -3)).flatten(-2).flatten(-4, -2).clone()


def fold(
    input: Tensor, output_size: Ints, kernel_size: Ints, dilation: Ints = 1, padding: Ints = 0, stride: Ints = 1
) -> Tensor:
    """Columns such as `unfold` gives, added up where their windows lie in an image of `output_size`."""
    _internal.need_tensors("fold", input)
    slides = _patches(
        "fold", per_axis("fold", "output_size", output_size, 2, 1), kernel_size, dilation, padding, stride
    )
    taps, windows = [slide.taps for slide in slides], [slide.windows for slide in slides]
    if input.ndim not in (2, 3) or input.shape[-2] % math.prod(taps) or input.shape[-1] != math.prod(windows):
        needed = f"(N, C * {math.prod(taps)}, {math.prod(windows)})"
        raise RuntimeError(f"fold: these settings need an input of shape {needed}, not {tuple(input.shape)}")
    x = _internal.wide(input).unflatten(-1, windows).unflatten(-3, (input.shape[-2] // math.prod(taps), *taps))
    x = x.movedim((-4, -3), (-2, -1))
    for axis, slide in reversed(list(enumerate(slides, input.ndim - 1))):
        covered = slide.padding + slide.length + slide.overhang
        x = _internal.overlap_added(x, axis, covered, slide.stride, slide.dilation)
    return padded(x, [(-slide.padding, -slide.overhang) for slide in slides]).to(input.dtype).contiguous()
