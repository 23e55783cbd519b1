"""Convolution, pooling, padding and resampling, with their gradients."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import lazygrad as lg
from lazygrad import Tensor
from lazygrad.nn import functional as F
from lazygrad.nn._torch.dispatch import Function, gradients, implement, implements, like_images

Sizes = tuple[int, ...]


def _each(sizes: Any, rank: int) -> Any:
    """ATen lets one number stand for all axes."""
    return sizes * rank if isinstance(sizes, tuple) and len(sizes) == 1 else sizes


@implements("convolution.default convolution_overrideable.default", like_images)
def convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    rank = weight.ndim - 2
    stride, padding, dilation, transposed, extra, groups = (_each(option, rank) for option in options)
    if transposed:
        return getattr(F, f"conv_transpose{rank}d")(x, weight, bias, stride, padding, extra, groups, dilation)
    return getattr(F, f"conv{rank}d")(x, weight, bias, stride, padding, dilation, groups)


@implements("convolution_backward.default")
def convolution_backward(gradient: Tensor, x: Tensor, weight: Tensor, bias_shape: Any, *rest: Any) -> Any:
    *options, wanted = rest
    found = gradients(lambda x, weight: convolution(x, weight, None, *options), gradient, [x, weight], wanted[:2])
    return *found, gradient.sum((0, *range(2, gradient.ndim))) if wanted[2] else None


def _input_gradient(function: Function, gradient: Tensor, x: Tensor, *options: Any) -> Any:
    return gradients(lambda x: function(x, *options), gradient, [x], [True])[0]


def _max_pool(rank: int, x: Tensor, size: Sizes, stride: Sizes = (), *options: Any, indices: bool = True) -> Any:
    options = tuple([_each(option, rank) for option in (size, stride or size, *options)])
    return getattr(F, f"max_pool{rank}d")(x, *options, return_indices=indices)


def _max_pool_backward(rank: int, gradient: Tensor, x: Tensor, *options: Any) -> Any:
    return _input_gradient(partial(_max_pool, rank, indices=False), gradient, x, *options[:-1])


def _avg_pool(rank: int, x: Tensor, size: Sizes, stride: Sizes = (), *options: Any) -> Any:
    if not x.is_floating_point():
        raise NotImplementedError("lazygrad averages only floats")
    return getattr(F, f"avg_pool{rank}d")(x, *[_each(option, rank) for option in (size, stride or size, *options)])


def _adaptive_avg_pool(rank: int, x: Tensor, size: Sizes) -> Any:
    return getattr(F, f"adaptive_avg_pool{rank}d")(x, size)


def _adaptive_avg_pool_backward(rank: int, gradient: Tensor, x: Tensor) -> Any:
    return _input_gradient(partial(_adaptive_avg_pool, rank), gradient, x, tuple(gradient.shape[-rank:]))


def _adaptive_max_pool(rank: int, x: Tensor, size: Sizes) -> Any:
    return getattr(F, f"adaptive_max_pool{rank}d")(x, size, return_indices=True)


def _adaptive_max_pool_backward(rank: int, gradient: Tensor, x: Tensor, indices: Tensor) -> Tensor:
    planes = lg.zeros_like(x).flatten(-rank)
    return planes.scatter_add(-1, indices.flatten(-rank), gradient.flatten(-rank)).view(x.shape)


_POOLS: dict[str, Function] = {
    "max_pool{}d_with_indices": _max_pool,
    "max_pool{}d_with_indices_backward": _max_pool_backward,
    "avg_pool{}d": _avg_pool,
    "_adaptive_avg_pool{}d": _adaptive_avg_pool,
    "_adaptive_avg_pool{}d_backward": _adaptive_avg_pool_backward,
    "adaptive_max_pool{}d": _adaptive_max_pool,
    "adaptive_max_pool{}d_backward": _adaptive_max_pool_backward,
}
for _rank in (2, 3):
    for _name, _function in _POOLS.items():
        implement(_name.format(_rank), partial(_function, _rank), like_images)
    implement(f"avg_pool{_rank}d_backward", partial(_input_gradient, partial(_avg_pool, _rank)), like_images)


def _pad(mode: str, x: Tensor, padding: Sizes) -> Tensor:
    return F.pad(x, padding, mode)


for _rank in (1, 2, 3):
    for _name, _mode in (("reflection", "reflect"), ("replication", "replicate")):
        implement(f"{_name}_pad{_rank}d", partial(_pad, _mode))
        implement(f"{_name}_pad{_rank}d_backward", partial(_input_gradient, partial(_pad, _mode)))


def _resample(mode: str, antialias: bool, x: Tensor, size: Sizes, *options: Any) -> Tensor:
    if not x.is_floating_point() and not mode.startswith("nearest"):
        raise NotImplementedError("lazygrad interpolates only floats")
    corners, scales = (None, options) if mode.startswith("nearest") else (options[0], options[1:])
    if any(scales) and not corners:
        # Samples lie by the scales, which need not be the ratios of the sizes.
        if len(scales) < len(size) or not all(scales) or not _agree(x.shape[2:], scales, size):
            raise NotImplementedError("lazygrad takes either sizes or scales")
        return F.interpolate(x, None, scales, mode, corners, antialias=antialias)
    return F.interpolate(x, size, None, mode, corners, antialias=antialias)


def _agree(shape: Sequence[int], scales: Sequence[float], size: Sizes) -> bool:
    return tuple([int(old * scale) for old, scale in zip(shape, scales, strict=True)]) == size


def _resample_backward(resample: Function, gradient: Tensor, size: Sizes, shape: Sizes, *options: Any) -> Any:
    return _input_gradient(resample, gradient, gradient.new_zeros(shape), size, *options)


for _name, _mode in {
    **{f"upsample_nearest{rank}d": "nearest" for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": "nearest-exact" for rank in (1, 2, 3)},
    "upsample_linear1d": "linear",
    "upsample_bilinear2d": "bilinear",
    "upsample_bicubic2d": "bicubic",
    "upsample_trilinear3d": "trilinear",
    "_upsample_bilinear2d_aa": "bilinear",
    "_upsample_bicubic2d_aa": "bicubic",
}.items():
    _forward = partial(_resample, _mode, _name.endswith("_aa"))
    implement(f"{_name}.default", _forward, like_images)
    implement(f"{_name}_backward", partial(_resample_backward, _forward), like_images)


@implements("grid_sampler_2d grid_sampler_3d")
def grid_sample(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    modes, paddings = ("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection")
    return F.grid_sample(x, grid, modes[mode], paddings[padding], align_corners)


@implements("grid_sampler_2d_backward grid_sampler_3d_backward")
def grid_sample_backward(gradient: Tensor, x: Tensor, grid: Tensor, *options: Any) -> Any:
    return gradients(lambda x, grid: grid_sample(x, grid, *options[:3]), gradient, [x, grid], [True, True])


implement("col2im", F.fold)
implement("im2col", F.unfold)
implement("pixel_shuffle", F.pixel_shuffle)
implement("pixel_unshuffle", F.pixel_unshuffle)
