"""Convolutions and their transposes."""

from __future__ import annotations

import math
from collections.abc import Sequence

import lazygrad as lg
from lazygrad import Tensor
from lazygrad.nn import functional as F
from lazygrad.nn import init
from lazygrad.nn.functional._sliding import Ints, per_axis
from lazygrad.nn.module import Module
from lazygrad.nn.parameter import Parameter


class _Filters(Module):
    _rank: int
    transposed: bool
    bias: Parameter | None
    padding: tuple[int, ...] | str

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Ints | str = 0,
        dilation: Ints = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: str | lg.device | None = None,
        dtype: lg.dtype | None = None,
    ) -> None:
        super().__init__()
        name, rank = type(self).__name__, self._rank
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ValueError(f"{name}: {in_channels} and {out_channels} channels do not both make {groups} groups")
        modes = ("zeros",) if self.transposed else ("zeros", "reflect", "replicate", "circular")
        if padding_mode not in modes:
            raise ValueError(f"{name}: padding_mode must be one of {modes}, not {padding_mode!r}")
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size = per_axis(name, "kernel_size", kernel_size, rank, 1)
        self.stride = per_axis(name, "stride", stride, rank, 1)
        self.dilation = per_axis(name, "dilation", dilation, rank, 1)
        if isinstance(padding, str) and padding != "valid" and (padding != "same" or max(self.stride) > 1):
            raise ValueError(f"{name}: padding is numbers, 'valid', or 'same' with a stride of 1, not {padding!r}")
        self.padding = padding if isinstance(padding, str) else per_axis(name, "padding", padding, rank, 0)
        self.padding_mode, self.output_padding = padding_mode, (0,) * rank
        first, second = (in_channels, out_channels) if self.transposed else (out_channels, in_channels)
        self.weight = Parameter(lg.empty(first, second // groups, *self.kernel_size, device=device, dtype=dtype))
        self.register_parameter("bias", Parameter(lg.empty(out_channels, device=device, dtype=dtype)) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the weight and the bias uniformly from ±1/sqrt(n), where `weight[0]` has n elements."""
        bound = 1 / math.sqrt(max(self.weight.shape[1] * math.prod(self.kernel_size), 1))
        init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            init.uniform_(self.bias, -bound, bound)

    def extra_repr(self) -> str:
        zeros, ones = (0,) * self._rank, (1,) * self._rank
        usual = {"kernel_size": None, "stride": None, "padding": zeros, "dilation": ones, "output_padding": zeros}
        shown = [
            f"{key}={vars(self)[key]}" for key, value in (usual | {"groups": 1}).items() if vars(self)[key] != value
        ]
        shown += ["bias=False"] * (self.bias is None)
        shown += [f"padding_mode={self.padding_mode}"] * (self.padding_mode != "zeros")
        return ", ".join([str(self.in_channels), str(self.out_channels), *shown])


class _Convolution(_Filters):
    transposed = False

    def forward(self, input: Tensor) -> Tensor:
        padding: Ints | str = self.padding
        if self.padding_mode != "zeros" and self.padding != "valid":
            if isinstance(self.padding, str):
                totals = [(taps - 1) * gap for taps, gap in zip(self.kernel_size, self.dilation, strict=True)]
            else:
                totals = [2 * side for side in self.padding]
            amounts = [side for total in reversed(totals) for side in (total // 2, total - total // 2)]
            input, padding = F.pad(input, amounts, self.padding_mode), 0
        convolve = (F.conv1d, F.conv2d, F.conv3d)[self._rank - 1]
        return convolve(input, self.weight, self.bias, self.stride, padding, self.dilation, self.groups)


class Conv1d(_Convolution):
    """`functional.conv1d` with its own weight. `padding_mode` is "zeros", "reflect", "replicate" or "circular"."""

    _rank = 1


class Conv2d(_Convolution):
    """`functional.conv2d` with its own weight. `padding_mode` is "zeros", "reflect", "replicate" or "circular"."""

    _rank = 2


class Conv3d(_Convolution):
    """`functional.conv3d` with its own weight. `padding_mode` is "zeros", "reflect", "replicate" or "circular"."""

    _rank = 3


class _Transposed(_Filters):
    transposed = True
    padding: tuple[int, ...]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Ints = 0,
        output_padding: Ints = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Ints = 1,
        padding_mode: str = "zeros",
        device: str | lg.device | None = None,
        dtype: lg.dtype | None = None,
    ) -> None:
        padding = per_axis(type(self).__name__, "padding", padding, self._rank, 0)
        super().__init__(
            in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias, padding_mode, device, dtype
        )
        self.output_padding = per_axis(type(self).__name__, "output_padding", output_padding, self._rank, 0)

    def _padding_for(self, input: Tensor, output_size: Sequence[int]) -> tuple[int, ...]:
        name, rank = type(self).__name__, self._rank
        if len(output_size) not in (rank, input.ndim):
            raise ValueError(f"{name}: output_size needs {rank} or {input.ndim} entries, not {len(output_size)}")
        extras = []
        for axis in range(-rank, 0):
            span = (self.kernel_size[axis] - 1) * self.dilation[axis] + 1
            least = (input.shape[axis] - 1) * self.stride[axis] + span - 2 * self.padding[axis]
            if not least <= output_size[axis] < least + self.stride[axis]:
                most = least + self.stride[axis] - 1
                raise ValueError(f"{name}: this input can give a size from {least} to {most}, not {output_size[axis]}")
            extras.append(output_size[axis] - least)
        return tuple(extras)

    def forward(self, input: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        extra = self.output_padding if output_size is None else self._padding_for(input, output_size)
        convolve = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)[self._rank - 1]
        return convolve(input, self.weight, self.bias, self.stride, self.padding, extra, self.groups, self.dilation)


class ConvTranspose1d(_Transposed):
    """`functional.conv_transpose1d` with its own weight. A call's `output_size` replaces `output_padding`."""

    _rank = 1


class ConvTranspose2d(_Transposed):
    """`functional.conv_transpose2d` with its own weight. A call's `output_size` replaces `output_padding`."""

    _rank = 2


class ConvTranspose3d(_Transposed):
    """`functional.conv_transpose3d` with its own weight. A call's `output_size` replaces `output_padding`."""

    _rank = 3
