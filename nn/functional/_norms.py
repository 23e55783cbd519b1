"""Normalization."""

from __future__ import annotations

from collections.abc import Sequence

import lazygrad as lg
from lazygrad import Tensor, _internal
from lazygrad._internal import need_tensors, wide

__all__ = ["batch_norm", "cosine_similarity", "group_norm", "layer_norm", "normalize", "rms_norm"]


@_internal.hinting
def _need_shape(name: str, shape: tuple[int, ...], **tensors: Tensor | None) -> None:
    for role, tensor in tensors.items():
        if tensor is None:
            continue
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name}: {role} must be a tensor, not {_internal.kind_of(tensor)}")
        if tensor.shape != shape:
            raise RuntimeError(f"{name}: {role} has shape {tuple(tensor.shape)}, where {shape} is needed")


def _last_axes(
    name: str, input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None, bias: Tensor | None
) -> tuple[int, ...]:
    need_tensors(name, input)
    shape, have = tuple(normalized_shape), tuple(input.shape)
    if not shape or have[-len(shape) :] != shape:
        raise RuntimeError(f"{name}: an input of shape {have} does not end in normalized_shape {shape}")
    _need_shape(name, shape, weight=weight, bias=bias)
    return tuple(range(len(have) - len(shape), len(have)))


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """`input` with mean 0 and variance 1 over its last dimensions, times `weight` plus `bias`."""
    axes = _last_axes("layer_norm", input, normalized_shape, weight, bias)
    return _internal.normalize(_internal.precise(input), axes, weight, bias, eps)[0]


def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """`input` over the root of its mean square in its last dimensions, times `weight`."""
    axes = _last_axes("rms_norm", input, normalized_shape, weight, None)
    if eps is None:
        eps = lg.finfo(lg.promote_types(input.dtype, lg.float32)).eps
    return _internal.normalize(input, axes, weight, None, eps, centred=False)[0]


def group_norm(
    input: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """An (N, C, ...) input normalized over each group of channels, with a weight and a bias for each channel."""
    need_tensors("group_norm", input)
    if input.ndim < 2 or num_groups < 1 or input.shape[1] % num_groups:
        raise RuntimeError(f"group_norm: the channels of {tuple(input.shape)} do not make {num_groups} equal groups")
    batch, channels = input.shape[:2]
    _need_shape("group_norm", (channels,), weight=weight, bias=bias)
    groups = (num_groups, channels // num_groups)
    weight, bias = (None if tensor is None else tensor.view(*groups, 1) for tensor in (weight, bias))
    grouped = _internal.precise(input).reshape(batch, *groups, lg.Size(input.shape[2:]).numel())
    return _internal.normalize(grouped, (2, 3), weight, bias, eps)[0].view(input.shape)


@_internal.hinting
def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float | Tensor = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """An (N, C, ...) input normalized for each channel, with a weight and a bias for each.

    Training uses the batch's statistics and moves the running ones towards them. Otherwise the running ones are used.
    """
    need_tensors("batch_norm", input)
    if input.ndim < 2:
        raise RuntimeError(f"batch_norm: needs at least 2 dimensions, not shape {tuple(input.shape)}")
    if not input.is_floating_point():
        raise NotImplementedError(f"batch_norm: needs a floating point tensor, not {input.dtype}")
    channels = input.shape[1]
    _need_shape("batch_norm", (channels,), running_mean=running_mean, running_var=running_var, weight=weight, bias=bias)
    column = (channels,) + (1,) * (input.ndim - 2)
    weight, bias = (None if tensor is None else tensor.view(column) for tensor in (weight, bias))
    if not training:
        if running_mean is None or running_var is None:
            raise RuntimeError("batch_norm: running_mean and running_var are needed when not training")
        factor = (wide(running_var).view(column) + eps).rsqrt()
        result = (wide(input) - running_mean.view(column)) * (factor if weight is None else factor * weight)
        return (result if bias is None else result + bias).to(input.dtype)
    count = input.numel() // max(channels, 1)
    if count == 1:
        raise ValueError(f"batch_norm: training needs more than one value a channel, not shape {tuple(input.shape)}")
    result, mean, variance = _internal.normalize(input, (0, *range(2, input.ndim)), weight, bias, eps)
    for running, batch in ((running_mean, mean), (running_var, variance * (count / (count - 1)))):
        if running is not None and batch is not None and count:
            with _internal.lock:  # threads may share a model
                running = _internal.realize_with_step(running.detach())
                running.copy_(wide(running) * (1 - momentum) + batch.view(channels) * momentum)
    return result


def normalize(input: Tensor, p: float = 2.0, dim: int | Sequence[int] = 1, eps: float = 1e-12) -> Tensor:
    """`input` over its `p`-norm along `dim`, or over `eps` where that is larger."""
    need_tensors("normalize", input)
    x = wide(input)
    return (x / x.norm(p, dim, keepdim=True).clamp_min(eps)).to(input.dtype)


def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """The cosine of the angle between the vectors along `dim`."""
    need_tensors("cosine_similarity", x1, x2)
    a, b = (normalize(wide(x), 2, dim, eps) for x in lg.broadcast_tensors(x1, x2))
    return (a * b).sum(dim).to(lg.result_type(x1, x2))
