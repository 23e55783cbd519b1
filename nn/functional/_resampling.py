"""Resizing images.

Along one axis, each result is a weighted sum of a few inputs, which a small table on the host lists. The gradient is
the same kind of sum with the table turned round, so it is a gather too.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import lazygrad as lg
from lazygrad import Tensor, _internal
from lazygrad._internal import need_tensors
from lazygrad.nn.functional._repeating import Repeat, can_repeat
from lazygrad.nn.functional._sliding import Ints, per_axis

__all__ = ["interpolate", "pixel_shuffle", "pixel_unshuffle"]

Array = NDArray[Any]

MOST_POOLINGS = 1024
# For each adaptive pooling, as (device, channels, output size): the lengths that it first met. See `area_terms`.
_first_lengths: dict[Hashable, Sequence[int] | None] = {}


class Table(NamedTuple):
    """Result `o` is the sum over `t` of `weights[o, t] * input[sources[o, t]]`, for an input of `length`."""

    sources: Array
    weights: Array
    length: int
    least_terms: int = 1  # with 2, a table that happens only to copy gives the graph that it gives at other sizes

    def turned(self) -> Table:
        results, terms = np.nonzero(self.weights)
        order = np.argsort(self.sources[results, terms], kind="stable")
        results, terms = results[order], terms[order]
        rows = self.sources[results, terms]
        columns = np.arange(len(rows)) - np.searchsorted(rows, rows)
        width = max(columns.max() + 1, self.least_terms)
        sources = np.zeros((self.length, width), np.int64)
        weights = np.zeros(sources.shape, self.weights.dtype)
        sources[rows, columns], weights[rows, columns] = results, self.weights[results, terms]
        return Table(sources, weights, len(self.sources), self.least_terms)


def picked(x: Tensor, axis: int, sources: Array) -> Tensor:
    """`x` with `axis` replaced by the two axes of `sources`."""
    return x.index_select(axis, lg.tensor(sources.ravel(), device=x.device)).unflatten(axis, sources.shape)


class Resample(lg.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, axis: int, table: Table) -> Tensor:
        ctx.axis, ctx.table = axis, table
        terms = picked(x, axis, table.sources)
        if table.least_terms > 1 or not (table.weights == 1).all():
            weights = lg.tensor(table.weights, dtype=x.dtype, device=x.device)
            weights = weights.view(*weights.shape, *[1] * (x.ndim - axis - 1))
            terms = (terms * weights).where(weights != 0, 0)  # an unused entry may point at an infinity
        return terms.sum(axis + 1, dtype=x.dtype)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return Resample.apply(gradients[0], ctx.axis, ctx.table.turned()), None, None


def areas(length: int, size: int, least_terms: int = 1) -> Table:
    """Averages over `size` stretches that cover the input. A short stretch repeats its last source with weight 0."""
    results = np.arange(size)[:, None]
    starts, stops = results * length // size, -(-(results + 1) * length // size)
    sources = starts + np.arange(max((stops - starts).max(), least_terms))
    return Table(np.minimum(sources, stops - 1), (sources < stops) / (stops - starts), length, least_terms)


def _divide(sizes: Sequence[int], lengths: Sequence[int]) -> bool:
    return all(size and length % size == 0 for size, length in zip(sizes, lengths, strict=True))


def area_terms(x: Tensor, sizes: Sequence[int]) -> int | None:
    """The least terms in the tables for adaptive pooling of the last axes, or None to pool in equal blocks.

    Blocks are the fastest, and then the narrowest tables. But each is another form of graph, with plans of its own.
    So once a pooling has met changing lengths that its sizes do not all divide, it keeps to the form that suits any.
    """
    lengths, pooling = x.shape[-len(sizes) :], (x.device, x.shape[1 : -len(sizes)], tuple(sizes))
    if not x.is_cpu:  # the host has no plans that sizes share
        if len(_first_lengths) >= MOST_POOLINGS:
            _first_lengths.clear()
        first = _first_lengths.setdefault(pooling, lengths)
        if first is None or (first != lengths and not (_divide(sizes, first) and _divide(sizes, lengths))):
            _first_lengths[pooling] = None
            return 2
    return None if _divide(sizes, lengths) else 1


def averaged(x: Tensor, sizes: Sequence[int]) -> Tensor:
    """Adaptive average pooling of the last axes."""
    lengths, first, terms = x.shape[-len(sizes) :], x.ndim - len(sizes), area_terms(x, sizes)
    if terms is None:
        blocks = [n for length, size in zip(lengths, sizes, strict=True) for n in (size, length // size)]
        return x.reshape(*x.shape[:first], *blocks).mean(list(range(first + 1, first + len(blocks), 2)))
    result = _internal.wide(x)
    for axis, (length, size) in enumerate(zip(lengths, sizes, strict=True), first):
        result = Resample.apply(result, axis, areas(length, size, terms)) if size else result.narrow(axis, 0, 0)
    return result.to(x.dtype)


def _triangle(distance: Array) -> Array:
    return np.asarray(np.maximum(1 - np.abs(distance), 0))


def _cubic(distance: Array, slope: float) -> Array:
    """Keys' cubic convolution kernel."""
    d = np.abs(distance)
    near, far = ((slope + 2) * d - (slope + 3)) * d * d + 1, slope * (((d - 5) * d + 8) * d - 4)
    return np.where(d <= 1, near, np.where(d < 2, far, 0))


def _table(
    mode: str, length: int, size: int, factor: float | None, align_corners: bool, antialias: bool, dtype: lg.dtype
) -> Table:
    # Positions are rounded as PyTorch rounds them, or "nearest" would pick the other neighbour at some sizes.
    real: Any = np.float64 if dtype is lg.float64 and not mode.startswith("nearest") else np.float32
    step = real(1 / factor if factor else length / size)
    results = np.arange(size, dtype=real)[:, None]
    if mode.startswith("nearest"):
        sources = ((results + np.float32(0.5 * (mode == "nearest-exact"))) * step).astype(np.int64)
        return Table(np.minimum(sources, length - 1), np.ones_like(results), length)
    if align_corners:
        step = real((length - 1) / (size - 1) if size > 1 else 0)
    centres = results * step if align_corners and not antialias else (results + 0.5) * step - 0.5
    kernel: Callable[[Array], Array] = _triangle
    if mode == "bicubic":
        kernel = lambda distance: _cubic(distance, -0.5 if antialias else -0.75)  # noqa: E731
    width = max(float(step), 1) if antialias else 1
    reach = math.ceil((2 if mode == "bicubic" else 1) * width)
    sources = np.floor(centres).astype(np.int64) + np.arange(1 - reach, reach + 1)
    weights = kernel((sources - centres) / width)
    if antialias:  # what lies outside is left out, where otherwise the edge is repeated
        weights = weights * ((sources >= 0) & (sources < length))
        weights /= weights.sum(1, keepdims=True)
    return Table(sources.clip(0, length - 1), weights, length, 2 if size >= length else 1)


def _undoes_a_stride(table: Table, offset: int) -> bool:
    """Whether it is a `Repeat` to a size that a stride may have made this length of, as in a U-Net.

    Other sizes are seldom multiples of the length, and more often have positions that round down.
    """
    size, length = len(table.sources), table.length
    stride = round(size / length)
    if stride < 2 or abs(size - stride * length) >= stride:
        return False
    return np.array_equal(table.sources, (np.arange(size)[:, None] * length + offset) // size)


_RANKS = {"nearest": 0, "nearest-exact": 0, "area": 0, "linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}


def _sizes(
    lengths: Sequence[int], size: Ints | None, scale_factor: float | Sequence[float] | None
) -> tuple[Sequence[int], Sequence[float | None]]:
    given, rank = size if scale_factor is None else scale_factor, len(lengths)
    if given is None or (size is not None and scale_factor is not None):
        raise ValueError("interpolate: pass either size or scale_factor")
    if isinstance(given, Sequence) and len(given) != rank:
        raise ValueError(f"interpolate: {given} does not have one entry for each of the dimensions {tuple(lengths)}")
    if size is not None:
        return per_axis("interpolate", "size", size, rank, 1), [None] * rank
    factors = [float(factor) for factor in (given if isinstance(given, Sequence) else [given] * rank)]
    sizes = [math.floor(length * factor) for length, factor in zip(lengths, factors, strict=True)]
    return per_axis("interpolate", "the scaled size", sizes, rank, 1), factors


@_internal.hinting
def interpolate(
    input: Tensor,
    size: Ints | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """An (N, C, ...) input resized to `size`, or by `scale_factor`.

    `mode` is "nearest", "nearest-exact", "linear", "bilinear", "bicubic", "trilinear" or "area".
    """
    need_tensors("interpolate", input)
    rank = input.ndim - 2
    if mode not in _RANKS or rank not in ((_RANKS[mode],) if _RANKS[mode] else (1, 2, 3)):
        raise NotImplementedError(f"interpolate: there is no mode {mode!r} for an input of shape {tuple(input.shape)}")
    if align_corners is not None and not _RANKS[mode]:
        raise ValueError(f"interpolate: mode {mode!r} takes no align_corners")
    if antialias and _RANKS[mode] != 2:
        raise ValueError(f"interpolate: antialias needs mode 'bilinear' or 'bicubic', not {mode!r}")
    if recompute_scale_factor and size is not None:
        raise ValueError("interpolate: recompute_scale_factor needs a scale_factor, not a size")
    if not input.is_floating_point() and not mode.startswith("nearest"):
        raise NotImplementedError(f"interpolate: mode {mode!r} needs floating point numbers, not {input.dtype}")
    if 0 in input.shape[2:]:
        raise RuntimeError(f"interpolate: an input of shape {tuple(input.shape)} has no positions")
    sizes, factors = _sizes(input.shape[2:], size, scale_factor)
    if mode == "area":
        return averaged(input, sizes)
    result = _internal.wide(input)
    for axis, (length, new, factor) in enumerate(zip(input.shape[2:], sizes, factors, strict=True), 2):
        is_sized = factor is None
        if recompute_scale_factor or (new == length and mode not in ("nearest-exact", "bicubic") and not antialias):
            factor = None  # in those modes PyTorch copies an axis whose size does not change
        table = _table(mode, length, new, factor, bool(align_corners), antialias, input.dtype)
        offset = length // 2 if mode == "nearest-exact" else 0
        if is_sized and _undoes_a_stride(table, offset) and can_repeat(result, axis, new):
            result = Repeat.apply(result, axis, new, offset)
        elif new % length == 0 and np.array_equal(table.sources, np.arange(length).repeat(new // length)[:, None]):
            result = result.repeat_interleave(new // length, axis)
        else:
            result = Resample.apply(result, axis, table)
    return result.to(input.dtype)


def pixel_shuffle(input: Tensor, upscale_factor: int) -> Tensor:
    """(..., C * r * r, H, W) as (..., C, H * r, W * r): each run of channels becomes a square of pixels."""
    need_tensors("pixel_shuffle", input)
    r = upscale_factor
    if input.ndim < 3 or r < 1 or input.shape[-3] % (r * r):
        raise RuntimeError(f"pixel_shuffle: the channels of {tuple(input.shape)} do not make squares of side {r}")
    squares = input.unflatten(-3, (input.shape[-3] // (r * r), r, r)).movedim((-4, -3), (-3, -1))
    return squares.flatten(-2).flatten(-3, -2).clone()


def pixel_unshuffle(input: Tensor, downscale_factor: int) -> Tensor:
    """The reverse of `pixel_shuffle`."""
    need_tensors("pixel_unshuffle", input)
    r = downscale_factor
    if input.ndim < 3 or r < 1 or input.shape[-2] % r or input.shape[-1] % r:
        raise RuntimeError(f"pixel_unshuffle: the pixels of {tuple(input.shape)} do not make squares of side {r}")
    *outer, height, width = input.shape
    squares = input.reshape(*outer, height // r, r, width // r, r).movedim((-3, -1), (-4, -3))
    return squares.flatten(-5, -3).clone()
