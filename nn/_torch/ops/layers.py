"""Norms, losses and recurrent cells, with their gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import lazygrad as lg
from lazygrad import Tensor, _internal
from lazygrad._internal import wide
from lazygrad.nn import functional as F
from lazygrad.nn._torch.dispatch import gradients, implement, implements, like_images

Axes = tuple[int, ...]
Three = tuple[Tensor, Tensor, Tensor]
REDUCTIONS = ("none", "mean", "sum")


def _normalized(x: Tensor, axes: Axes, weight: Tensor | None, bias: Tensor | None, eps: float) -> Three:
    """The result, the mean, and the factor that normalizes."""
    result, mean, variance = _internal.normalize(x, axes, weight, bias, eps)
    assert mean is not None
    return result, mean, (variance + eps).rsqrt()


def _norm_gradients(
    gradient: Tensor, x: Tensor, axes: Axes, weight: Tensor | None, mean: Tensor, factor: Tensor, wanted: Sequence[bool]
) -> list[Tensor | None]:
    with lg.no_grad():
        return list(_internal.normalize_gradients(gradient, wanted, x, weight, mean, factor, axes, 0))


def _fitted(
    parts: Sequence[Any], wanted: Sequence[bool], x: Tensor, weight: Tensor | None, spread: Any, own: Any
) -> Any:
    """A norm's gradients in their own shapes and dtypes. The weight has the shape `own`, and was used as `spread`."""
    dtype = x.dtype if weight is None else weight.dtype
    for_input = parts[0].to(x.dtype) if wanted[0] else None
    return for_input, *[parts[i].sum_to_size(spread).view(own).to(dtype) if wanted[i] else None for i in (1, 2)]


def _need_shape(name: str, shape: Sequence[int], *tensors: Tensor | None) -> None:
    for tensor in tensors:
        if tensor is not None and tuple(tensor.shape) != tuple(shape):
            raise RuntimeError(
                f"{name}: got a weight or a statistic of shape {tuple(tensor.shape)}, not {tuple(shape)}"
            )


@implements("native_layer_norm")
def layer_norm(x: Tensor, shape: Axes, weight: Tensor | None, bias: Tensor | None, eps: float) -> Three:
    if not shape or x.shape[-len(shape) :] != shape:
        raise RuntimeError(f"layer_norm: an input of shape {tuple(x.shape)} does not end in normalized_shape {shape}")
    _need_shape("layer_norm", shape, weight, bias)
    return _normalized(x, tuple(range(x.ndim - len(shape), x.ndim)), weight, bias, eps)


@implements("native_layer_norm_backward")
def layer_norm_backward(
    gradient: Tensor, x: Tensor, shape: Axes, mean: Tensor, factor: Tensor, weight: Any, bias: Any, wanted: Any
) -> Any:
    parts = _norm_gradients(gradient, x, tuple(range(x.ndim - len(shape), x.ndim)), weight, mean, factor, wanted)
    return _fitted(parts, wanted, x, bias if weight is None else weight, shape, shape)


@implements("native_group_norm")
def group_norm(
    x: Tensor, weight: Any, bias: Any, batch: int, channels: int, area: int, groups: int, eps: float
) -> Three:
    spread = (groups, channels // groups, 1)
    weight, bias = (None if each is None else each.view(spread) for each in (weight, bias))
    result, mean, factor = _normalized(x.view(batch, *spread[:2], area), (2, 3), weight, bias, eps)
    return result.view(x.shape), mean.view(batch, groups), factor.view(batch, groups)


@implements("native_group_norm_backward")
def group_norm_backward(gradient: Tensor, x: Tensor, mean: Tensor, factor: Tensor, weight: Any, *sizes: Any) -> Any:
    batch, channels, area, groups, wanted = sizes
    spread = (groups, channels // groups, 1)
    gradient, grouped = (each.view(batch, *spread[:2], area) for each in (gradient, x))
    mean, factor = (each.view(batch, groups, 1, 1) for each in (mean, factor))
    weight = None if weight is None else weight.view(spread)
    parts = _norm_gradients(gradient, grouped, (2, 3), weight, mean, factor, wanted)
    for_input, *others = _fitted(parts, wanted, x, weight, spread, channels)
    return None if for_input is None else for_input.view(x.shape), *others


def _per_channel(x: Tensor) -> tuple[Axes, Axes]:
    """The axes that a batch norm sums over, and the shape of its statistics."""
    return (0, *range(2, x.ndim)), (x.shape[1],) + (1,) * (x.ndim - 2)


@implements("native_batch_norm.default _native_batch_norm_legit.default", like_images)
def batch_norm(
    x: Tensor, weight: Any, bias: Any, means: Any, variances: Any, training: bool, momentum: float, eps: float
) -> Three:
    if not training:
        nothing = wide(x.new_zeros(0))
        return F.batch_norm(x, means, variances, weight, bias, False, momentum, eps), nothing, nothing
    axes, spread = _per_channel(x)
    _need_shape("batch_norm", spread[:1], weight, bias, means, variances)
    weight, bias = (None if each is None else each.view(spread) for each in (weight, bias))
    result, mean, variance = _internal.normalize(x, axes, weight, bias, eps)
    assert mean is not None
    count = x.numel() // max(spread[0], 1)
    for running, batch in ((means, mean), (variances, variance * count / (count - 1))):
        if running is not None:
            _internal.realize_with_step(running).copy_(wide(running) * (1 - momentum) + batch.flatten() * momentum)
    return result, mean.flatten(), (variance + eps).rsqrt().flatten()


implement("_native_batch_norm_legit.no_stats", lambda x, w, b, *rest: batch_norm(x, w, b, None, None, *rest))


@implements("native_batch_norm_backward", like_images)
def batch_norm_backward(gradient: Tensor, x: Tensor, weight: Any, means: Any, variances: Any, *rest: Any) -> Any:
    mean, factor, training, eps, wanted = rest
    axes, spread = _per_channel(x)
    weight = None if weight is None else weight.view(spread)
    if training:
        parts = _norm_gradients(gradient, x, axes, weight, mean.view(spread), factor.view(spread), wanted)
    else:
        gradient, factor = wide(gradient), (wide(variances) + eps).rsqrt().view(spread)
        normal = (x - wide(means).view(spread)) * factor
        parts = [gradient * (factor if weight is None else factor * weight), gradient * normal, gradient]
    return _fitted(parts, wanted, x, weight, spread, spread[0])


@implements("_weight_norm_interface_backward")
def weight_norm_backward(gradient: Tensor, direction: Tensor, length: Tensor, norms: Tensor, dim: int) -> Any:
    unit = wide(direction) / norms
    for_length = (gradient * unit).sum_to_size(length.shape)
    return ((gradient - unit * for_length) * (length / norms)).to(direction.dtype), for_length.to(length.dtype)


@implements("nll_loss_forward nll_loss2d_forward")
def nll_loss(x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int) -> tuple[Tensor, Tensor]:
    target = target.long() if x.ndim > 1 else target.long().view(())
    loss = F.nll_loss(x, target, weight, ignore_index=ignored, reduction=REDUCTIONS[reduction])
    if not reduction and x.ndim > 1:
        return loss, x.new_zeros(())
    counted = target != ignored
    return loss, (counted if weight is None else weight[target * counted] * counted).sum().to(x.dtype)


@implements("nll_loss_backward nll_loss2d_backward")
def nll_loss_backward(gradient: Tensor, x: Tensor, target: Tensor, weight: Any, reduction: int, *rest: Any) -> Any:
    return gradients(lambda x: nll_loss(x, target, weight, reduction, rest[0])[0], gradient, [x], [True])[0]


@implements("mse_loss")
def mse_loss(x: Tensor, target: Tensor, reduction: int = 1) -> Tensor:
    return F.mse_loss(*lg.broadcast_tensors(x, target), reduction=REDUCTIONS[reduction])


# PyTorch's recurrent layers do their own products, and leave the gates of each step to these. The last result of a
# cell is for its gradient alone.


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return wide(gates) if bias is None else wide(gates) + bias


@implements("_thnn_fused_lstm_cell")
def lstm_cell(from_input: Tensor, from_hidden: Tensor, cell: Tensor, bias: Any = None, hidden_bias: Any = None) -> Any:
    gates = _biased(from_input, bias) + _biased(from_hidden, hidden_bias)
    admit, keep, candidate, show = gates.chunk(4, 1)
    cell = keep.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return [each.to(from_input.dtype) for each in (show.sigmoid() * cell.tanh(), cell, gates)]


@implements("_thnn_fused_lstm_cell_backward_impl")
def lstm_cell_backward(for_hidden: Any, for_cell: Any, old: Tensor, new: Tensor, gates: Tensor, has_bias: bool) -> Any:
    def step(gates: Tensor, cell: Tensor) -> Tensor:
        return lg.stack(lstm_cell(gates, lg.zeros_like(gates), cell)[:2])

    given = lg.stack([lg.zeros_like(new) if each is None else each for each in (for_hidden, for_cell)])
    for_gates, for_old = gradients(step, given, [gates, old], [True, True])
    return for_gates, for_old, for_gates.sum(0) if has_bias else None


def _gru_step(from_input: Tensor, from_hidden: Tensor, hidden: Tensor) -> Tensor:
    (reset, keep, candidate), others = from_input.chunk(3, 1), from_hidden.chunk(3, 1)
    candidate = (candidate + (reset + others[0]).sigmoid() * others[2]).tanh()
    return candidate + (keep + others[1]).sigmoid() * (hidden - candidate)


@implements("_thnn_fused_gru_cell")
def gru_cell(from_input: Tensor, from_hidden: Tensor, hidden: Tensor, bias: Any = None, hidden_bias: Any = None) -> Any:
    operands = _biased(from_input, bias), _biased(from_hidden, hidden_bias), wide(hidden)
    return _gru_step(*operands).to(from_input.dtype), lg.cat(operands, 1).to(from_input.dtype)


@implements("_thnn_fused_gru_cell_backward")
def gru_cell_backward(gradient: Tensor, operands: Tensor, has_bias: bool) -> Any:
    width = gradient.shape[1]
    found = gradients(_gru_step, gradient, operands.split([3 * width, 3 * width, width], 1), [True] * 3)
    return *found, *[each.sum(0) if has_bias else None for each in found[:2]]
