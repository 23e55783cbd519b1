"""Reading an image at positions that another tensor gives.

Along each axis a position becomes a few taps, each an index and a weight. One gather then reads every combination of
them, so the image's gradient is one scatter.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import lazygrad as lg
from lazygrad import Tensor, _internal
from lazygrad._internal import Fixed, need_tensors, precise, wide

__all__ = ["affine_grid", "grid_sample"]

_SLOPE = -0.75  # of Keys' cubic convolution kernel


class _Axis(NamedTuple):
    length: int
    padding_mode: str
    align_corners: bool

    def in_pixels(self, coordinate: Tensor) -> Tensor:
        """-1 and 1 are the centres of the outer pixels with `align_corners`, and else their outer edges."""
        if self.align_corners:
            return (coordinate + 1) * ((self.length - 1) / 2)
        return (coordinate + 1) * (self.length / 2) - 0.5

    def padded(self, position: Tensor) -> Tensor:
        """Where the value for a position lies. Outside the image it is zero."""
        last = self.length - 1
        if self.padding_mode == "zeros":
            return position
        if self.padding_mode == "reflection" and last:
            low, span = (0, last) if self.align_corners else (-0.5, self.length)
            within = (position - low).abs().fmod(2 * span)
            position = within.where(within < span, 2 * span - within) + low
        return position.where(position > 0, Fixed(0)).where(~(position >= last), last)

    def taps(self, coordinate: Tensor, mode: str) -> tuple[Tensor, Tensor]:
        """The whole positions to read and their weights, along a new first dimension."""
        position = self.in_pixels(coordinate)
        if mode == "nearest":
            return self.padded(position).round()[None], lg.ones_like(position)[None]
        if mode == "bilinear":
            position = self.padded(position)
        start = position.detach().floor()
        past = position - start
        if mode == "bilinear":
            return lg.stack([start, start + 1]), lg.stack([1 - past, past])
        weights = [_far(past + 1), _near(past), _near(1 - past), _far(2 - past)]
        return self.padded(lg.stack([start - 1, start, start + 1, start + 2])), lg.stack(weights)


def _near(distance: Tensor) -> Tensor:
    return ((_SLOPE + 2) * distance - (_SLOPE + 3)) * distance * distance + 1


def _far(distance: Tensor) -> Tensor:
    return _SLOPE * (((distance - 5) * distance + 8) * distance - 4)


@_internal.hinting
def _check(input: Tensor, grid: Tensor, mode: str, padding_mode: str) -> None:
    if mode not in ("bilinear", "nearest", "bicubic"):
        raise ValueError(f"grid_sample: mode must be 'bilinear', 'nearest' or 'bicubic', not {mode!r}")
    if padding_mode not in ("zeros", "border", "reflection"):
        raise ValueError(f"grid_sample: padding_mode must be 'zeros', 'border' or 'reflection', not {padding_mode!r}")
    given = f"an input of shape {tuple(input.shape)} and a grid of shape {tuple(grid.shape)}"
    if input.ndim not in (4, 5) or grid.ndim != input.ndim or grid.shape[-1] != input.ndim - 2:
        raise RuntimeError(f"grid_sample: needs (N, C, H, W) and (N, h, w, 2), or their 3-D forms, not {given}")
    if len(grid) != len(input) or 0 in input.shape[2:]:
        raise RuntimeError(f"grid_sample: needs equal batches and an image with pixels, not {given}")
    if mode == "bicubic" and input.ndim == 5:
        raise RuntimeError("grid_sample: mode 'bicubic' needs an input of shape (N, C, H, W)")
    if not input.is_floating_point() or grid.dtype is not input.dtype or grid.device != input.device:
        kinds = " and ".join(f"{each.dtype.name} on {each.device}" for each in (input, grid))
        raise RuntimeError(f"grid_sample: needs one floating point dtype and one device, not {kinds}")
    _internal.need_countable("grid_sample", lg.Size(input.shape[2:]).numel())


def grid_sample(
    input: Tensor, grid: Tensor, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: bool | None = None
) -> Tensor:
    """An (N, C, H, W) input read at the (x, y) pairs of an (N, h, w, 2) grid, which run from -1 to 1.

    A volume takes (x, y, z). `mode` is "bilinear", "nearest" or "bicubic", and `padding_mode` is "zeros", "border" or
    "reflection".
    """
    need_tensors("grid_sample", input, grid)
    input, grid = precise(input), precise(grid)
    _check(input, grid, mode, padding_mode)
    coordinates = wide(grid).flatten(1, -2).unbind(-1)[::-1]
    # Each of these has shape (taps, N, points).
    index = grid.new_zeros((1, *coordinates[0].shape), dtype=lg.int32)
    weight, is_inside = lg.ones_like(index, dtype=coordinates[0].dtype), lg.ones_like(index, dtype=lg.bool)
    for length, coordinate in zip(input.shape[2:], coordinates, strict=True):
        places, weights = _Axis(length, padding_mode, bool(align_corners)).taps(coordinate, mode)
        fits = (places >= 0) & (places < length)
        index = (index[:, None] * length + places.where(fits, Fixed(0)).int()).flatten(0, 1)
        weight, is_inside = (weight[:, None] * weights).flatten(0, 1), (is_inside[:, None] & fits).flatten(0, 1)
    index, weight, is_inside = (each.transpose(0, 1)[:, None] for each in (index, weight, is_inside))
    values = _internal.gathered(input.flatten(2), index.flatten(2), 2).unflatten(2, index.shape[2:])
    result = (wide(values).where(is_inside, Fixed(0)) * weight).sum(2)
    return result.view(*input.shape[:2], *grid.shape[1:-1]).to(input.dtype)


@_internal.hinting
def affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool | None = None) -> Tensor:
    """The grid with which `grid_sample` applies (N, 2, 3) affine maps, and gives a result of `size` (N, C, H, W).

    A volume takes (N, 3, 4) maps.
    """
    need_tensors("affine_grid", theta)
    if not theta.is_floating_point():
        raise ValueError(f"affine_grid: theta must be floating point, not {theta.dtype.name}")
    rank = len(size) - 2
    if rank not in (2, 3):
        raise NotImplementedError(f"affine_grid: size must be (N, C, H, W) or (N, C, D, H, W), not {tuple(size)}")
    if theta.shape[1:] != (rank, rank + 1) or min(size) < 1:
        raise ValueError(f"affine_grid: maps of shape {tuple(theta.shape)} cannot give a size of {tuple(size)}")
    if len(theta) != size[0]:
        raise RuntimeError(f"affine_grid: {len(theta)} maps do not match a batch of {size[0]}")
    *columns, grid = wide(theta).view(len(theta), *[1] * rank, rank, rank + 1).unbind(-1)
    for trailing, (length, column) in enumerate(zip(reversed(size[2:]), columns, strict=True), 1):
        steps = lg.arange(1 - length, length, 2, dtype=grid.dtype, device=grid.device)
        coordinate = steps / (max(length - 1, 1) if align_corners else length)
        grid = grid + coordinate.view(length, *[1] * trailing) * column
    return grid.to(theta.dtype)
