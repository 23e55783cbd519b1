"""Activation functions."""

from __future__ import annotations

import lazygrad as lg
from lazygrad import Tensor, _internal, sigmoid, tanh
from lazygrad._internal import gelu, need_tensors, overwrite, wide

__all__ = [
    "celu", "elu", "gelu", "glu", "gumbel_softmax", "hardsigmoid", "hardswish", "hardtanh", "leaky_relu", "log_softmax",
    "logsigmoid", "mish", "relu", "relu6", "selu", "sigmoid", "silu", "softmax", "softplus", "softsign", "tanh",
]  # fmt: skip


@_internal.hinting
def finished(input: Tensor, result: Tensor) -> Tensor:
    """`result` in the dtype of `input`."""
    if result.is_floating_point() and not input.is_floating_point():
        raise RuntimeError(f"this activation needs a floating point tensor, not {input.dtype}")
    return result.to(input.dtype)


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    """`max(input, 0)`."""
    return Tensor.relu_(input) if inplace else lg.relu(input)


def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """`input` where it is positive, and `negative_slope * input` elsewhere."""
    need_tensors("leaky_relu", input)
    if inplace:
        return overwrite(input, leaky_relu, negative_slope)
    return finished(input, lg.where(input > 0, input, input * negative_slope))


def hardtanh(input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Tensor:
    """`input`, kept between two values. The gradient is 0 at both."""
    need_tensors("hardtanh", input)
    if inplace:
        return overwrite(input, hardtanh, min_val, max_val)
    if min_val > max_val:
        raise ValueError(f"hardtanh: min_val {min_val} is above max_val {max_val}")
    return finished(input, input.masked_fill(input <= min_val, min_val).masked_fill(input >= max_val, max_val))


def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    """`input`, kept between 0 and 6."""
    return hardtanh(input, 0, 6, inplace)


def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    """`relu6(input + 3) / 6`."""
    need_tensors("hardsigmoid", input)
    if inplace:
        return overwrite(input, hardsigmoid)
    return finished(input, relu6(wide(input) + 3) / 6)


def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    """`input * hardsigmoid(input)`."""
    need_tensors("hardswish", input)
    if inplace:
        return overwrite(input, hardswish)
    x = wide(input)
    return finished(input, x * hardsigmoid(x))


def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """`input` where it is positive, and `alpha * (exp(input) - 1)` elsewhere."""
    need_tensors("elu", input)
    if inplace:
        return overwrite(input, elu, alpha)
    x = wide(input)
    return finished(input, lg.where(x > 0, x, x.clamp_max(0).expm1() * alpha))


def celu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """`input` where it is positive, and `alpha * (exp(input / alpha) - 1)` elsewhere."""
    need_tensors("celu", input)
    if not alpha:
        raise RuntimeError("celu: alpha must not be 0")
    if inplace:
        return overwrite(input, celu, alpha)
    x = wide(input)
    return finished(input, lg.where(x > 0, x, (x.clamp_max(0) / alpha).expm1() * alpha))


def selu(input: Tensor, inplace: bool = False) -> Tensor:
    """`elu` with the scale and the alpha that keep a mean of 0 and a variance of 1."""
    need_tensors("selu", input)
    if inplace:
        return overwrite(input, selu)
    return finished(input, elu(wide(input), 1.6732632423543772) * 1.0507009873554805)


def softsign(input: Tensor) -> Tensor:
    """`input / (1 + abs(input))`."""
    need_tensors("softsign", input)
    return input / (input.abs() + 1)


def silu(input: Tensor, inplace: bool = False) -> Tensor:
    """`input * sigmoid(input)`."""
    need_tensors("silu", input)
    if inplace:
        return overwrite(input, silu)
    return finished(input, _internal.silu(input))


def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """`log(1 + exp(beta * input)) / beta`, and `input` itself where `beta * input` passes `threshold`."""
    need_tensors("softplus", input)
    x = wide(input)
    scaled = x * beta
    return finished(input, lg.where(scaled > threshold, x, -logsigmoid(-scaled) / beta))


def logsigmoid(input: Tensor) -> Tensor:
    """`log(sigmoid(input))`, without overflow."""
    need_tensors("logsigmoid", input)
    x = wide(input)
    negative = x < 0  # one test for both terms keeps every derivative right at 0
    return finished(input, lg.where(negative, x, 0) - lg.where(negative, x, -x).exp().log1p())


def mish(input: Tensor, inplace: bool = False) -> Tensor:
    """`input * tanh(softplus(input))`."""
    need_tensors("mish", input)
    if inplace:
        return overwrite(input, mish)
    x = wide(input)
    return finished(input, x * softplus(x).tanh())


def glu(input: Tensor, dim: int = -1) -> Tensor:
    """The first half along `dim` times the sigmoid of the second."""
    need_tensors("glu", input)
    if input.size(dim) % 2:
        raise RuntimeError(f"glu: dimension {dim} of {tuple(input.shape)} cannot be halved")
    values, gates = input.chunk(2, dim)
    return values * gates.sigmoid()


def _softmax_dim(input: Tensor, dim: int | None) -> int:
    """With no `dim`, PyTorch guesses which dimension holds the classes."""
    if dim is not None:
        return dim
    need_tensors("softmax", input)
    return int(input.ndim not in (0, 1, 3))


def softmax(input: Tensor, dim: int | None = None, *, dtype: lg.dtype | None = None) -> Tensor:
    """`exp(input)`, scaled to sum to 1 along `dim`."""
    return lg.softmax(input, _softmax_dim(input, dim), dtype)


def log_softmax(input: Tensor, dim: int | None = None, *, dtype: lg.dtype | None = None) -> Tensor:
    """The logarithm of `softmax`, without underflow."""
    return lg.log_softmax(input, _softmax_dim(input, dim), dtype)


def gumbel_softmax(logits: Tensor, tau: float = 1, hard: bool = False, eps: float = 1e-10, dim: int = -1) -> Tensor:
    """A differentiable draw from `softmax(logits)`, which nears a one-hot vector as `tau` nears 0.

    With `hard` it is that one-hot vector, with the soft draw's gradient. As in PyTorch, `eps` is not used.
    """
    need_tensors("gumbel_softmax", logits)
    x = wide(logits)
    soft = ((x - lg.empty_like(x).exponential_().log()) / tau).softmax(dim)
    if hard:
        soft = lg.zeros_like(soft).scatter(dim, soft.argmax(dim, True), 1) + (soft - soft.detach())
    return soft.to(_internal.precise(logits).dtype)
