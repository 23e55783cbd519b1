"""Elementwise ops and their gradients. Most are our function of the same name."""

from __future__ import annotations

from typing import Any

import torch

import lazygrad as lg
from lazygrad import Tensor
from lazygrad._internal import wide
from lazygrad.nn import functional as F
from lazygrad.nn._torch.dispatch import Function, elementwise, gradients, implement, implements
from lazygrad.nn._torch.memory import our_dtype

_SAME = """
    abs addcdiv addcmul bitwise_and bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift bitwise_xor ceil
    clamp clamp_max clamp_min eq floor floor_divide fmod frac ge gt isinf isnan isneginf isposinf le lerp logaddexp
    logical_and logical_not logical_or logical_xor lt maximum minimum nan_to_num ne neg relu remainder round sign trunc
    signbit
"""
_GIVE_FLOATS = """
    acos asin atan atan2 atanh cos cosh erf erfinv exp exp2 expm1 log log10 log1p log2 logit reciprocal rsqrt sigmoid
    sin sinh sqrt tan tanh div mul pow acosh asinh copysign
"""
_ACTIVATIONS = "gelu hardsigmoid hardswish hardtanh leaky_relu mish silu softplus"


def _in_default_dtype(function: Function) -> Function:
    """Where integers give floats we make float32, and PyTorch its default dtype."""

    def apply(*args: Any, **kwargs: Any) -> Tensor:
        result: Tensor = function(*args, **kwargs)
        if torch.get_default_dtype() is torch.float32 or result.dtype is not lg.float32:
            return result
        if any(isinstance(x, Tensor) and x.is_floating_point() for x in args):
            return result
        dtype = our_dtype(torch.get_default_dtype())
        result = function(*[x.to(dtype) if isinstance(x, Tensor) else x for x in args], **kwargs)
        return result

    return apply


for _name in _SAME.split():
    implement(_name, getattr(lg, _name), elementwise)
for _name in _GIVE_FLOATS.split():
    implement(_name, _in_default_dtype(getattr(lg, _name)), elementwise)
for _name in _ACTIVATIONS.split():
    implement(_name, getattr(F, _name), elementwise)

implement("add", _in_default_dtype(lambda a, b, alpha=1: lg.add(a, b, alpha=alpha)), elementwise)
implement("sub", _in_default_dtype(lambda a, b, alpha=1: lg.sub(a, b, alpha=alpha)), elementwise)
implement("rsub", _in_default_dtype(lambda a, b, alpha=1: lg.sub(b, a, alpha=alpha)), elementwise)
implement("sgn", lg.sign, elementwise)
implement("where", lambda condition, a, b: lg.where(condition.bool(), a, b), elementwise)
implement("masked_fill", lg.masked_fill)
implement("__lshift__", lg.bitwise_left_shift, elementwise)
implement("__rshift__", lg.bitwise_right_shift, elementwise)


@implements("fmax", elementwise)
def fmax(a: Tensor, b: Tensor) -> Tensor:
    return lg.where((a >= b) | b.isnan(), a, b)


@implements("fmin", elementwise)
def fmin(a: Tensor, b: Tensor) -> Tensor:
    return lg.where((a <= b) | b.isnan(), a, b)


@implements("hardshrink_backward softshrink_backward", elementwise)
def shrink_backward(gradient: Tensor, x: Tensor, limit: float) -> Tensor:
    return gradient.masked_fill(x.abs() <= limit, 0)


@implements("threshold_backward", elementwise)
def threshold_backward(gradient: Tensor, x: Tensor, threshold: float) -> Tensor:
    return lg.where(x <= threshold, lg.zeros((), dtype=gradient.dtype, device=gradient.device), gradient)


@implements("tanh_backward", elementwise)
def tanh_backward(gradient: Tensor, output: Tensor) -> Tensor:
    return (gradient * (1 - wide(output).square())).to(gradient.dtype)


@implements("sigmoid_backward", elementwise)
def sigmoid_backward(gradient: Tensor, output: Tensor) -> Tensor:
    return (gradient * ((1 - wide(output)) * output)).to(gradient.dtype)


def _backward_of(function: Function) -> Function:
    def backward(gradient: Tensor, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        return gradients(lambda x: function(x, *args, **kwargs), gradient, [x], [True])[0]

    return backward


for _name in ("gelu", "silu", "softplus", "mish"):
    implement(f"{_name}_backward", _backward_of(getattr(F, _name)), elementwise)
