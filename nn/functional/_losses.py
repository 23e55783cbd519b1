"""Losses. Each is computed in 32 bits or more, and `reduction` is "mean", "sum" or "none"."""

from __future__ import annotations

import warnings
from typing import Any

import lazygrad as lg
from lazygrad import Tensor, _internal
from lazygrad._internal import need_tensors, wide
from lazygrad.nn.functional._activations import logsigmoid

__all__ = [
    "binary_cross_entropy", "binary_cross_entropy_with_logits", "cross_entropy", "huber_loss", "kl_div", "l1_loss",
    "mse_loss", "nll_loss", "smooth_l1_loss",
]  # fmt: skip


def _finished(losses: Tensor, dtype: lg.dtype) -> Tensor:
    """The result in the input's dtype, but under `autocast` never in fewer than 32 bits."""
    if losses.is_floating_point() and not dtype.is_floating_point:
        raise RuntimeError(f"this loss needs a floating point input, not {dtype}")
    return losses.to(lg.float32 if dtype.itemsize < 4 and lg.is_autocast_enabled(losses.device.type) else dtype)


def _reduced(losses: Tensor, reduction: str, dtype: lg.dtype, weights: Tensor | None = None) -> Tensor:
    """The mean is over the sum of `weights`, if there are any."""
    if reduction == "sum":
        losses = losses.sum()
    elif reduction == "mean":
        losses = losses.mean() if weights is None else losses.sum() / weights.sum()
    elif reduction != "none":
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    return _finished(losses, dtype)


@_internal.hinting
def _batched(name: str, input: Tensor, weight: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """The scores as (N, C, ...), and the class weights ready to broadcast against them."""
    if not input.is_floating_point():
        raise NotImplementedError(f"{name}: the input must be floating point, not {input.dtype}")
    if not input.ndim:
        raise ValueError(f"{name}: the input needs a dimension of classes")
    scores = input if input.ndim > 1 else input.unsqueeze(0)
    if weight is not None and weight.shape != scores.shape[1:2]:
        raise RuntimeError(f"{name}: a weight of shape {tuple(weight.shape)} does not match {scores.shape[1]} classes")
    return scores, None if weight is None else wide(weight).view(1, -1, *(1,) * (scores.ndim - 2))


@_internal.hinting
def _targets(
    name: str, input: Tensor, scores: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Each entry's class, whether it counts, and its weight, all shaped as `scores` with one class."""
    if target.dtype not in (lg.int64, lg.int32, lg.uint8):
        raise RuntimeError(f"{name}: class indices must be integers, not {target.dtype}")
    if input.ndim == 1 and not target.ndim:
        target = target.view(1)
    expected = scores.shape[:1] + scores.shape[2:]
    if target.shape != expected:
        error = ValueError if target.shape[:1] != expected[:1] else RuntimeError
        raise error(f"{name}: an input of {tuple(input.shape)} needs a target of {expected}, not {tuple(target.shape)}")
    classes = _internal.class_indices(name, target, scores, ignore_index)
    counts = (target != ignore_index).unsqueeze(1)
    if weight is None:
        return classes, counts, counts.to(lg.promote_types(input.dtype, lg.float32))
    return classes, counts, _internal.pick_class(weight.expand(scores.shape), classes).where(counts, 0)


def nll_loss(
    input: Tensor, target: Tensor, weight: Tensor | None = None, *, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    """Minus the log-probability that an (N, C, ...) input gives to each target class."""
    need_tensors("nll_loss", input, target, optional=[weight])
    scores, weight = _batched("nll_loss", input, weight)
    classes, counts, weights = _targets("nll_loss", input, scores, target, weight, ignore_index)
    losses = (-wide(_internal.pick_class(scores, classes)) * weights).where(counts, 0)
    return _reduced(losses.view(target.shape), reduction, input.dtype, weights)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """`nll_loss` of the `log_softmax` of (N, C, ...) logits. The target holds class indices or probabilities."""
    need_tensors("cross_entropy", input, target, optional=[weight])
    if not 0 <= label_smoothing <= 1:
        raise RuntimeError(f"cross_entropy: label_smoothing must lie between 0 and 1, not {label_smoothing}")
    scores, weight = _batched("cross_entropy", input, weight)
    share = label_smoothing / max(scores.shape[1], 1)
    if target.shape == input.shape and target.is_floating_point():
        if ignore_index >= 0:
            raise RuntimeError("cross_entropy: ignore_index needs class indices as the target, not probabilities")
        wanted = wide(target) * (1 - label_smoothing) + share if label_smoothing else wide(target)
        losses = (_surprisals(scores, weight) * wanted).sum(1)
        return _reduced(losses if input.ndim > 1 else losses.view(()), reduction, input.dtype)
    classes, counts, weights = _targets("cross_entropy", input, scores, target, weight, ignore_index)
    losses = _internal.class_loss(scores, classes)
    if weight is not None:
        losses = losses * weights
    if label_smoothing:
        losses = losses * (1 - label_smoothing) + _surprisals(scores, weight).sum(1, keepdim=True) * share
    return _reduced(losses.where(counts, _internal.Fixed(0)).view(target.shape), reduction, input.dtype, weights)


def _surprisals(scores: Tensor, weight: Tensor | None) -> Tensor:
    surprisals = -wide(scores).log_softmax(1)
    return surprisals if weight is None else surprisals * weight


def _errors(name: str, input: Tensor, target: Tensor) -> tuple[Tensor, lg.dtype]:
    need_tensors(name, input, target)
    if input.shape != target.shape:
        shapes = f"the target's shape {tuple(target.shape)} is not the input's {tuple(input.shape)}"
        warnings.warn(f"{name}: {shapes}, so they are broadcast, which is likely a mistake", stacklevel=3)
    return wide(input) - wide(target), lg.promote_types(input.dtype, target.dtype)


def mse_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """The squared error."""
    errors, dtype = _errors("mse_loss", input, target)
    return _reduced(errors**2, reduction, dtype)


def l1_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """The absolute error."""
    errors, dtype = _errors("l1_loss", input, target)
    return _reduced(errors.abs(), reduction, dtype)


def _huber(errors: Tensor, delta: float) -> Tensor:
    return lg.where(errors.abs() < delta, errors**2 * 0.5, (errors.abs() - delta / 2) * delta)


def huber_loss(input: Tensor, target: Tensor, reduction: str = "mean", delta: float = 1.0) -> Tensor:
    """Half the squared error up to `delta`, and a straight line from there."""
    if delta <= 0:
        raise RuntimeError(f"huber_loss: delta must be positive, not {delta}")
    errors, dtype = _errors("huber_loss", input, target)
    return _reduced(_huber(errors, delta), reduction, dtype)


def smooth_l1_loss(input: Tensor, target: Tensor, *, reduction: str = "mean", beta: float = 1.0) -> Tensor:
    """The absolute error, rounded off within `beta` of 0."""
    if beta < 0:
        raise RuntimeError(f"smooth_l1_loss: beta must not be negative, not {beta}")
    errors, dtype = _errors("smooth_l1_loss", input, target)
    return _reduced(_huber(errors, beta) / beta if beta else errors.abs(), reduction, dtype)


def _need_same_shape(name: str, input: Tensor, target: Tensor, *weights: Tensor | None) -> None:
    if input.shape != target.shape:
        raise ValueError(f"{name}: the target's shape {tuple(target.shape)} is not the input's {tuple(input.shape)}")
    for shape in (tuple(getattr(weight, "shape", ())) for weight in weights):
        if lg.broadcast_shapes(shape, input.shape).numel() > input.numel():
            larger = f"a weight of {shape} is larger than the {tuple(input.shape)} input"
            warnings.warn(f"{name}: {larger}, so they are broadcast, which is likely a mistake", stacklevel=3)


def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """`binary_cross_entropy` of `sigmoid(input)`, without overflow. `pos_weight` scales the positive term."""
    need_tensors("binary_cross_entropy_with_logits", input, target, optional=[pos_weight])
    _need_same_shape("binary_cross_entropy_with_logits", input, target, weight, pos_weight)
    x, y = wide(input), wide(target)
    log_positive = logsigmoid(x)
    if pos_weight is not None:
        log_positive = log_positive * ((wide(pos_weight) - 1) * y + 1)
    losses = (1 - y) * x - log_positive
    return _reduced(losses if weight is None else losses * weight, reduction, input.dtype)


class _BinaryCrossEntropy(lg.autograd.Function):
    """PyTorch bounds the logarithms and the gradient separately, so that both are finite at 0 and 1."""

    @staticmethod
    def forward(ctx: Any, p: Tensor, y: Tensor) -> Tensor:
        ctx.save_for_backward(p, y)
        return (y - 1) * (-p).log1p().clamp_min(-100) - y * p.log().clamp_min(-100)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor]:
        p, y = ctx.saved_tensors
        return gradients[0] * (p - y) / (p * (1 - p)).clamp_min(1e-12), gradients[0] * ((-p).log1p() - p.log())


def binary_cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None = None, *, reduction: str = "mean"
) -> Tensor:
    """`-(target * log(input) + (1 - target) * log(1 - input))`, with each logarithm at least -100."""
    need_tensors("binary_cross_entropy", input, target)
    _need_same_shape("binary_cross_entropy", input, target, weight)
    _internal.need_float("binary_cross_entropy", input)
    losses = _BinaryCrossEntropy.apply(wide(input), wide(target))
    return _reduced(losses if weight is None else losses * weight, reduction, input.dtype)


@_internal.hinting
def kl_div(input: Tensor, target: Tensor, *, reduction: str = "mean", log_target: bool = False) -> Tensor:
    """`target * (log(target) - input)`, for log-probabilities as input. "batchmean" divides the sum by the batch."""
    need_tensors("kl_div", input, target)
    x, y = wide(input), wide(target)
    losses = y.exp() * (y - x) if log_target else y * y.masked_fill(y == 0, 1).log() - y * x
    if reduction == "batchmean":
        return _finished(losses.sum() / (len(input) if input.ndim else 1), input.dtype)
    return _reduced(losses, reduction, input.dtype)
