"""Normalization with a scale and a shift for each channel."""

from __future__ import annotations

import lazygrad as lg
from lazygrad import Tensor, _internal
from lazygrad.nn import functional as F
from lazygrad.nn import init
from lazygrad.nn.module import Module
from lazygrad.nn.parameter import Parameter


class _Affine(Module):
    weight: Parameter | None
    bias: Parameter | None

    def __init__(
        self,
        channels: int,
        eps: float,
        affine: bool,
        bias: bool,
        device: str | lg.device | None,
        dtype: lg.dtype | None,
    ) -> None:
        super().__init__()
        self.eps, self.affine = eps, affine
        for name, wanted in (("weight", affine), ("bias", affine and bias)):
            self.register_parameter(name, Parameter(lg.empty(channels, device=device, dtype=dtype)) if wanted else None)

    def reset_parameters(self) -> None:
        """Set the scale to 1 and the shift to 0."""
        if self.weight is not None:
            init.ones_(self.weight)
        if self.bias is not None:
            init.zeros_(self.bias)


class _BatchNorm(_Affine):
    _ranks: tuple[int, ...]
    running_mean: Tensor | None
    running_var: Tensor | None
    num_batches_tracked: Tensor | None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: str | lg.device | None = None,
        dtype: lg.dtype | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, eps, affine, bias, device, dtype)
        self.num_features, self.momentum, self.track_running_stats = num_features, momentum, track_running_stats
        for name in ("running_mean", "running_var"):
            self.register_buffer(
                name, lg.empty(num_features, device=device, dtype=dtype) if track_running_stats else None
            )
        self.register_buffer(
            "num_batches_tracked", lg.empty((), device=device, dtype=lg.int64) if track_running_stats else None
        )
        self.reset_parameters()

    def reset_running_stats(self) -> None:
        """Forget the batches seen so far."""
        for buffer, value in ((self.running_mean, 0), (self.running_var, 1), (self.num_batches_tracked, 0)):
            if buffer is not None:
                init.constant_(buffer, value)

    def reset_parameters(self) -> None:
        """Set the scale to 1 and the shift to 0, and forget the batches seen so far."""
        super().reset_parameters()
        self.reset_running_stats()

    def forward(self, input: Tensor) -> Tensor:
        if input.ndim not in self._ranks:
            ranks = " or ".join(map(str, self._ranks))
            raise ValueError(f"{type(self).__name__}: needs {ranks} dimensions, not shape {tuple(input.shape)}")
        training = self.training
        mean, variance = (
            (None, None) if training and not self.track_running_stats else (self.running_mean, self.running_var)
        )
        count = self.num_batches_tracked if training and self.track_running_stats else None
        operands = input, mean, variance, self.weight, self.bias, training or mean is None
        if count is None:
            return F.batch_norm(*operands, self.momentum or 0.0, self.eps)
        with _internal.lock:  # the statistics and their count change together
            momentum: float | Tensor | None = self.momentum
            if momentum is None:  # every batch counts alike
                momentum = 1 / (count + 1).to(lg.promote_types(input.dtype, lg.float32))
            result = F.batch_norm(*operands, momentum, self.eps)
            _internal.realize_with_step(count).add_(1)
        return result

    def extra_repr(self) -> str:
        settings = ("eps", "momentum", "affine", "track_running_stats")
        return ", ".join([str(self.num_features), *(f"{name}={getattr(self, name)}" for name in settings)])


class BatchNorm1d(_BatchNorm):
    """`functional.batch_norm` of an (N, C) or (N, C, L) input, which keeps running statistics for `eval()`.

    With `momentum=None` they are the plain average over all batches.
    """

    _ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    """`BatchNorm1d` for an (N, C, H, W) input."""

    _ranks = (4,)


class BatchNorm3d(_BatchNorm):
    """`BatchNorm1d` for an (N, C, D, H, W) input."""

    _ranks = (5,)


class GroupNorm(_Affine):
    """Normalizes each sample of an (N, C, ...) input over each of `num_groups` runs of channels."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: str | lg.device | None = None,
        dtype: lg.dtype | None = None,
        *,
        bias: bool = True,
    ) -> None:
        if num_groups < 1 or num_channels % num_groups:
            raise ValueError(f"GroupNorm: {num_channels} channels do not make {num_groups} equal groups")
        super().__init__(num_channels, eps, affine, bias, device, dtype)
        self.num_groups, self.num_channels = num_groups, num_channels
        self.reset_parameters()

    def forward(self, input: Tensor) -> Tensor:
        return F.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        return f"{self.num_groups}, {self.num_channels}, eps={self.eps}, affine={self.affine}"


class _InstanceNorm(_Affine):
    _rank: int

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: str | lg.device | None = None,
        dtype: lg.dtype | None = None,
        *,
        bias: bool = True,
    ) -> None:
        if track_running_stats:
            raise NotImplementedError(f"{type(self).__name__}: track_running_stats is not supported: use a batch norm")
        super().__init__(num_features, eps, affine, bias, device, dtype)
        self.num_features, self.momentum, self.track_running_stats = num_features, momentum, False
        self.reset_parameters()

    def forward(self, input: Tensor) -> Tensor:
        if input.ndim not in (self._rank + 1, self._rank + 2):
            ranks = f"{self._rank + 1} or {self._rank + 2}"
            raise ValueError(f"{type(self).__name__}: needs {ranks} dimensions, not shape {tuple(input.shape)}")
        batched = input if input.ndim == self._rank + 2 else input.unsqueeze(0)
        return F.group_norm(batched, batched.shape[1], self.weight, self.bias, self.eps).view(input.shape)

    def extra_repr(self) -> str:
        return f"{self.num_features}, eps={self.eps}, affine={self.affine}"


class InstanceNorm1d(_InstanceNorm):
    """Normalizes each channel of each sample of an (N, C, L) input. It keeps no running statistics."""

    _rank = 1


class InstanceNorm2d(_InstanceNorm):
    """Normalizes each channel of each sample of an (N, C, H, W) input. It keeps no running statistics."""

    _rank = 2


class InstanceNorm3d(_InstanceNorm):
    """Normalizes each channel of each sample of an (N, C, D, H, W) input. It keeps no running statistics."""

    _rank = 3
