"""Layers that pool, resize, pad or rearrange images and sequences."""

from __future__ import annotations

from collections.abc import Sequence

import lazygrad as lg
from lazygrad import Tensor
from lazygrad.nn import functional as F
from lazygrad.nn.functional._pooling import OutputSize
from lazygrad.nn.functional._sliding import Ints
from lazygrad.nn.layers.stateless import Unary
from lazygrad.nn.module import Module


class _MaxPool(Unary):
    _rank: int

    def __init__(
        self,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        dilation: Ints = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__(
            (F.max_pool1d, F.max_pool2d, F.max_pool3d)[self._rank - 1],
            kernel_size=kernel_size,
            stride=kernel_size if stride is None else stride,
            padding=padding,
            dilation=dilation,
            return_indices=return_indices,
            ceil_mode=ceil_mode,
        )


class MaxPool1d(_MaxPool):
    """`functional.max_pool1d` as a layer."""

    _rank = 1


class MaxPool2d(_MaxPool):
    """`functional.max_pool2d` as a layer."""

    _rank = 2


class MaxPool3d(_MaxPool):
    """`functional.max_pool3d` as a layer."""

    _rank = 3


class _MaxUnpool(Module):
    _rank: int

    def __init__(self, kernel_size: Ints, stride: Ints | None = None, padding: Ints = 0) -> None:
        super().__init__()
        self.kernel_size, self.stride, self.padding = kernel_size, kernel_size if stride is None else stride, padding

    def forward(self, input: Tensor, indices: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        unpool = (F.max_unpool1d, F.max_unpool2d, F.max_unpool3d)[self._rank - 1]
        return unpool(input, indices, self.kernel_size, self.stride, self.padding, output_size)

    def extra_repr(self) -> str:
        return f"kernel_size={self.kernel_size}, stride={self.stride}, padding={self.padding}"


class MaxUnpool1d(_MaxUnpool):
    """`functional.max_unpool1d` as a layer."""

    _rank = 1


class MaxUnpool2d(_MaxUnpool):
    """`functional.max_unpool2d` as a layer."""

    _rank = 2


class MaxUnpool3d(_MaxUnpool):
    """`functional.max_unpool3d` as a layer."""

    _rank = 3


class AvgPool1d(Unary):
    """`functional.avg_pool1d` as a layer."""

    def __init__(
        self,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        window = {"kernel_size": kernel_size, "stride": kernel_size if stride is None else stride, "padding": padding}
        super().__init__(F.avg_pool1d, **window, ceil_mode=ceil_mode, count_include_pad=count_include_pad)


class _AvgPool(Unary):
    _rank: int

    def __init__(
        self,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        window = {"kernel_size": kernel_size, "stride": kernel_size if stride is None else stride, "padding": padding}
        divisor = {"count_include_pad": count_include_pad, "divisor_override": divisor_override}
        super().__init__(F.avg_pool2d if self._rank == 2 else F.avg_pool3d, **window, ceil_mode=ceil_mode, **divisor)


class AvgPool2d(_AvgPool):
    """`functional.avg_pool2d` as a layer."""

    _rank = 2


class AvgPool3d(_AvgPool):
    """`functional.avg_pool3d` as a layer."""

    _rank = 3


class AdaptiveAvgPool1d(Unary):
    """`functional.adaptive_avg_pool1d` as a layer."""

    def __init__(self, output_size: OutputSize) -> None:
        super().__init__(F.adaptive_avg_pool1d, output_size=output_size)


class AdaptiveAvgPool2d(Unary):
    """`functional.adaptive_avg_pool2d` as a layer."""

    def __init__(self, output_size: OutputSize) -> None:
        super().__init__(F.adaptive_avg_pool2d, output_size=output_size)


class AdaptiveAvgPool3d(Unary):
    """`functional.adaptive_avg_pool3d` as a layer."""

    def __init__(self, output_size: OutputSize) -> None:
        super().__init__(F.adaptive_avg_pool3d, output_size=output_size)


class AdaptiveMaxPool1d(Unary):
    """`functional.adaptive_max_pool1d` as a layer."""

    def __init__(self, output_size: OutputSize, return_indices: bool = False) -> None:
        super().__init__(F.adaptive_max_pool1d, output_size=output_size, return_indices=return_indices)


class AdaptiveMaxPool2d(Unary):
    """`functional.adaptive_max_pool2d` as a layer."""

    def __init__(self, output_size: OutputSize, return_indices: bool = False) -> None:
        super().__init__(F.adaptive_max_pool2d, output_size=output_size, return_indices=return_indices)


class AdaptiveMaxPool3d(Unary):
    """`functional.adaptive_max_pool3d` as a layer."""

    def __init__(self, output_size: OutputSize, return_indices: bool = False) -> None:
        super().__init__(F.adaptive_max_pool3d, output_size=output_size, return_indices=return_indices)


class Upsample(Unary):
    """`functional.interpolate` as a layer."""

    def __init__(
        self,
        size: Ints | None = None,
        scale_factor: float | Sequence[float] | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
    ) -> None:
        scale = {"size": size, "scale_factor": scale_factor, "recompute_scale_factor": recompute_scale_factor}
        super().__init__(F.interpolate, **scale, mode=mode, align_corners=align_corners)


class Unfold(Unary):
    """`functional.unfold` as a layer."""

    def __init__(self, kernel_size: Ints, dilation: Ints = 1, padding: Ints = 0, stride: Ints = 1) -> None:
        super().__init__(F.unfold, kernel_size=kernel_size, dilation=dilation, padding=padding, stride=stride)


class Fold(Unary):
    """`functional.fold` as a layer."""

    def __init__(
        self, output_size: Ints, kernel_size: Ints, dilation: Ints = 1, padding: Ints = 0, stride: Ints = 1
    ) -> None:
        window = {"kernel_size": kernel_size, "dilation": dilation, "padding": padding, "stride": stride}
        super().__init__(F.fold, output_size=output_size, **window)


class PixelShuffle(Unary):
    """`functional.pixel_shuffle` as a layer."""

    def __init__(self, upscale_factor: int) -> None:
        super().__init__(F.pixel_shuffle, upscale_factor=upscale_factor)


class PixelUnshuffle(Unary):
    """`functional.pixel_unshuffle` as a layer."""

    def __init__(self, downscale_factor: int) -> None:
        super().__init__(F.pixel_unshuffle, downscale_factor=downscale_factor)


class _Pad2d(Module):
    _mode: str

    def __init__(self, padding: Ints) -> None:
        super().__init__()
        self.padding = tuple(padding) if isinstance(padding, Sequence) else (padding,) * 4

    def forward(self, input: Tensor) -> Tensor:
        return F.pad(input, self.padding, self._mode)

    def extra_repr(self) -> str:
        return str(self.padding)


class ZeroPad2d(_Pad2d):
    """Adds zeros around an image. `padding` is one number, or (left, right, top, bottom)."""

    _mode = "constant"


class ReflectionPad2d(_Pad2d):
    """As `ZeroPad2d`, with a mirror image of what lies inside the edge."""

    _mode = "reflect"


class ReplicationPad2d(_Pad2d):
    """As `ZeroPad2d`, with copies of the edge."""

    _mode = "replicate"


class Flatten(Unary):
    """Joins the dimensions from `start_dim` to `end_dim`. By default that is all but the batch."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        super().__init__(lg.flatten, start_dim=start_dim, end_dim=end_dim)


class Unflatten(Module):
    """Splits dimension `dim` into several, of `unflattened_size`."""

    def __init__(self, dim: int, unflattened_size: Sequence[int]) -> None:
        super().__init__()
        self.dim, self.unflattened_size = dim, unflattened_size

    def forward(self, input: Tensor) -> Tensor:
        return input.unflatten(self.dim, self.unflattened_size)

    def extra_repr(self) -> str:
        return f"dim={self.dim}, unflattened_size={self.unflattened_size}"
