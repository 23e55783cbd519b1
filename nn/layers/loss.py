"""Losses as modules."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from lazygrad import Tensor
from lazygrad.nn import functional as F
from lazygrad.nn.layers.stateless import Stateless


class _Loss(Stateless):
    def __init__(self, function: Callable[..., Tensor], **settings: Any) -> None:
        for_buffers = {name: settings.pop(name) for name in ("weight", "pos_weight") if name in settings}
        super().__init__(function, **settings)
        self._settings += tuple(for_buffers)
        for name, tensor in for_buffers.items():
            self.register_buffer(name, tensor)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        loss: Tensor = self._call(input, target)
        return loss

    def extra_repr(self) -> str:
        return ""


class CrossEntropyLoss(_Loss):
    """`functional.cross_entropy` with these settings."""

    def __init__(
        self,
        weight: Tensor | None = None,
        *,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(
            F.cross_entropy,
            weight=weight,
            ignore_index=ignore_index,
            reduction=reduction,
            label_smoothing=label_smoothing,
        )


class NLLLoss(_Loss):
    """`functional.nll_loss` with these settings."""

    def __init__(self, weight: Tensor | None = None, *, ignore_index: int = -100, reduction: str = "mean") -> None:
        super().__init__(F.nll_loss, weight=weight, ignore_index=ignore_index, reduction=reduction)


class MSELoss(_Loss):
    """`functional.mse_loss` with these settings."""

    def __init__(self, *, reduction: str = "mean") -> None:
        super().__init__(F.mse_loss, reduction=reduction)


class L1Loss(_Loss):
    """`functional.l1_loss` with these settings."""

    def __init__(self, *, reduction: str = "mean") -> None:
        super().__init__(F.l1_loss, reduction=reduction)


class SmoothL1Loss(_Loss):
    """`functional.smooth_l1_loss` with these settings."""

    def __init__(self, *, reduction: str = "mean", beta: float = 1.0) -> None:
        super().__init__(F.smooth_l1_loss, reduction=reduction, beta=beta)


class HuberLoss(_Loss):
    """`functional.huber_loss` with these settings."""

    def __init__(self, reduction: str = "mean", delta: float = 1.0) -> None:
        super().__init__(F.huber_loss, reduction=reduction, delta=delta)


class BCELoss(_Loss):
    """`functional.binary_cross_entropy` with these settings."""

    def __init__(self, weight: Tensor | None = None, *, reduction: str = "mean") -> None:
        super().__init__(F.binary_cross_entropy, weight=weight, reduction=reduction)


class BCEWithLogitsLoss(_Loss):
    """`functional.binary_cross_entropy_with_logits` with these settings."""

    def __init__(
        self, weight: Tensor | None = None, *, reduction: str = "mean", pos_weight: Tensor | None = None
    ) -> None:
        super().__init__(F.binary_cross_entropy_with_logits, weight=weight, reduction=reduction, pos_weight=pos_weight)


class KLDivLoss(_Loss):
    """`functional.kl_div` with these settings."""

    def __init__(self, *, reduction: str = "mean", log_target: bool = False) -> None:
        super().__init__(F.kl_div, reduction=reduction, log_target=log_target)
