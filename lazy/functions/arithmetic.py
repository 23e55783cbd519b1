"""Elementwise ops on two or three operands, with their gradients."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from lazygrad.functions.logic import where
from lazygrad.graph import build
from lazygrad.graph.node import Node
from lazygrad.ops import dtypes
from lazygrad.ops.dtypes import DType, Number
from lazygrad.ops.primitives import Op
from lazygrad.runtime.devices import Device
from lazygrad.tensor.arguments import need_float, need_tensor, need_tensors, same_dtype
from lazygrad.tensor.core import Tensor, record, unchanged, wrap
from lazygrad.tensor.hints import hinted, hinting
from lazygrad.tensor.promotion import (
    HALF,
    ONE,
    ZERO,
    Fixed,
    Operand,
    as_factor,
    as_number,
    cast,
    floating,
    node_as,
    pair,
    precise,
    result_type,
    together,
    wide,
)

__all__ = [
    "add", "addcdiv", "addcmul", "atan2", "clamp", "clamp_max", "clamp_min", "div", "floor_divide", "fmod", "lerp",
    "logaddexp", "maximum", "minimum", "mul", "pow", "remainder", "sub", "true_divide",
]  # fmt: skip

_ON_BOOLS = {Op.ADD: Op.OR, Op.MUL: Op.AND, Op.MAX: Op.OR, Op.MIN: Op.AND}


def _apply(op: Op, a: Operand, b: Operand, dtype: DType, device: Device) -> Tensor:
    if dtype.itemsize >= 4:
        return wrap(build.binary(op, node_as(a, dtype), node_as(b, dtype)), device)
    if dtype is dtypes.bool_:
        if op not in _ON_BOOLS:
            raise NotImplementedError(f"{op.name.lower()}: not defined on bool tensors: cast them")
        op = _ON_BOOLS[op]
    elif not (isinstance(a, Tensor) and isinstance(b, Tensor) and a._dtype is b._dtype):
        # A number or a 0-d tensor keeps its range and precision: only the result is narrowed.
        working = dtypes.widened(dtype)
        return wrap(build.cast(build.binary(op, node_as(a, working), node_as(b, working)), dtype), device)
    return wrap(build.binary(op, node_as(a, dtype), node_as(b, dtype)), device)


def _for_product(operand: Tensor, dtype: DType) -> Tensor:
    """In the precision of a result of `dtype`, since a product in the operand's own could wrap or round."""
    return cast(operand, dtypes.widened(dtype))


def _scaled(name: str, other: Operand, alpha: Operand, dtype: DType) -> Operand:
    if isinstance(alpha, np.float32) and alpha.is_integer():
        alpha = int(alpha)
    alpha = alpha if isinstance(alpha, Tensor) else as_number(name, alpha)
    if not dtype.is_floating_point and result_type(alpha).is_floating_point:
        raise RuntimeError(f"{name}: alpha must be an integer for {dtype.name} tensors, not a float")
    return (_for_product(other, dtype) if isinstance(other, Tensor) else other) * alpha


def add(input: Operand, other: Operand, *, alpha: Operand = 1) -> Tensor:
    """`input + alpha * other`."""
    a, b, dtype, device = pair("add", input, other)
    if type(alpha) is not int or alpha != 1:
        b = _scaled("add", b, alpha, dtype)
    return record(_apply(Op.ADD, a, b, dtype, device), (a, unchanged), (b, unchanged))


def sub(input: Operand, other: Operand, *, alpha: Operand = 1) -> Tensor:
    """`input - alpha * other`."""
    a, b, dtype, device = pair("sub", input, other)
    if (isinstance(a, Tensor) and a._dtype is dtypes.bool_) or (isinstance(b, Tensor) and b._dtype is dtypes.bool_):
        raise hinted(RuntimeError("sub: not defined on bool tensors: use ~ to invert a mask, or cast it"), a, b)
    if type(alpha) is not int or alpha != 1:
        b = _scaled("sub", b, alpha, dtype)
    return record(_apply(Op.SUB, a, b, dtype, device), (a, unchanged), (b, Tensor.neg))


def mul(input: Operand, other: Operand) -> Tensor:
    """`input * other`."""
    a, b, dtype, device = pair("mul", input, other)
    return record(_apply(Op.MUL, a, b, dtype, device), (a, mul, b), (b, mul, a))


def true_divide(input: Operand, other: Operand) -> Tensor:
    """`input / other`, in floating point."""
    a, b, dtype, device = pair("div", input, other)
    result = _apply(Op.DIV, a, b, floating(dtype), device)
    return record(result, (a, true_divide, b), (b, _divisor_gradient, a, b))


def _divisor_gradient(gradient: Tensor, a: Operand, b: Tensor) -> Tensor:
    return -gradient * (a / b / b)


def no_gradient(gradient: Tensor) -> Tensor:
    """The rule of an op that is constant between its jumps."""
    return gradient.new_zeros(gradient._shape)


def _divisible(name: str, input: Operand, other: Operand) -> tuple[Operand, Operand, DType, Device]:
    a, b, dtype, device = pair(name, input, other)
    if dtype is dtypes.bool_:
        raise NotImplementedError(f"{name}: not defined on bool tensors")
    if dtype.kind == "int" and not isinstance(b, Tensor) and b == 0:
        raise RuntimeError(f"{name}: integer division by zero")
    return a, b, dtype, device


def _truncated(a: Operand, b: Operand, dtype: DType, device: Device) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Widened: both operands, what truncating division leaves, and where flooring division differs from it."""
    x, y = (wrap(node_as(operand, dtypes.widened(dtype)), device) for operand in (a, b))
    rest = _apply(Op.REM, x, y, x._dtype, device)
    zero = rest.new_zeros(())
    return x, y, rest, (rest != zero) & ((rest < zero) ^ (y < zero))


def floor_divide(input: Operand, other: Operand) -> Tensor:
    """`input // other`, rounded down as in Python."""
    a, b, dtype, device = _divisible("floor_divide", input, other)
    x, y, rest, differs = _truncated(a, b, dtype, device)
    if dtype.kind == "int":
        return cast(_apply(Op.DIV, x, y, x._dtype, device) - cast(differs, x._dtype), dtype)
    # Not floor(x / y), whose quotient may round up to a whole number.
    whole = ((x - rest) / y).round() - cast(differs, x._dtype)
    quotient = where(y == ZERO, x / y, where(whole == ZERO, x / y * ZERO, whole))  # a zero has the sign of x / y
    return record(cast(quotient, dtype), (a, no_gradient), (b, no_gradient))


def div(input: Operand, other: Operand, *, rounding_mode: str | None = None) -> Tensor:
    """`input / other`. With `rounding_mode` "floor" or "trunc" the result is whole, and integers stay integers."""
    if rounding_mode is None:
        return true_divide(input, other)
    if rounding_mode == "floor":
        return floor_divide(input, other)
    if rounding_mode != "trunc":
        raise RuntimeError(f"div: rounding_mode must be None, 'floor' or 'trunc', not {rounding_mode!r}")
    a, b, dtype, device = _divisible("div", input, other)
    quotient = _apply(Op.DIV, a, b, dtype, device)
    return record(quotient.trunc() if dtype.is_floating_point else quotient, (a, no_gradient), (b, no_gradient))


def remainder(input: Operand, other: Operand) -> Tensor:
    """`input % other`, with the sign of `other` as in Python."""
    a, b, dtype, device = _divisible("remainder", input, other)
    _, y, rest, differs = _truncated(a, b, dtype, device)
    result = cast(where(differs, rest + y, rest), dtype)
    return record(result, (a, unchanged), (b, lambda g, a, b: -g * floor_divide(a, b), a, b))


def fmod(input: Operand, other: Operand) -> Tensor:
    """The remainder with the sign of `input`, as in C."""
    a, b, dtype, device = _divisible("fmod", input, other)
    result = _apply(Op.REM, a, b, dtype, device)
    return record(result, (a, unchanged), (b, lambda g, a, b: -g * true_divide(a, b).trunc(), a, b))


def _whole_power(x: Node, exponent: int) -> Node:
    """By squaring and multiplying."""
    if exponent < 2:
        return x if exponent else build.expand(build.const(1, x.dtype), x.shape)
    half = _whole_power(x, exponent // 2)
    square = build.binary(Op.MUL, half, half)
    return build.binary(Op.MUL, square, x) if exponent % 2 else square


def _fixed_power(x: Node, exponent: Number) -> Node:
    if x.dtype.kind == "int" or exponent in (0, 1, 2, 3, 4):
        if exponent < 0:
            raise RuntimeError("pow: integers cannot be raised to a negative integer power")
        if exponent >= 2**63:
            raise OverflowError("pow: the exponent does not fit 64 bits")
        return _whole_power(x, int(exponent))
    if exponent in (-1, -2):
        return build.binary(Op.DIV, build.const(1, x.dtype), _whole_power(x, int(-exponent)))
    if exponent in (0.5, -0.5):
        return build.unary(Op.SQRT if exponent > 0 else Op.RSQRT, x)
    return build.binary(Op.POW, x, build.const(exponent, x.dtype))


def _integer_power(base: Tensor, exponent: Tensor) -> Tensor:
    one = base.new_ones(())
    result, square, bits = one, base, exponent.abs()
    for _ in range(31):
        result = where((bits & one) == one, result * square, result)
        square, bits = square * square, bits >> one
    if base._dtype is dtypes.int64:
        # `square` is now 0, or 1 + t with t * t a multiple of 2**64. So its power of `bits` is 0 or 1 + bits * t.
        result = result * where((square == 0) & (bits != 0), 0, one + bits * (square - one))
    return where((exponent < 0) & (base.abs() != one), 0, result)


def pow(input: Operand, exponent: Operand) -> Tensor:
    """`input ** exponent`."""
    a, b, dtype, device = pair("pow", precise(input), precise(exponent))
    working = dtypes.widened(dtype)
    if not isinstance(b, Tensor):
        result = wrap(build.cast(_fixed_power(node_as(a, working), b), dtype), device)
        return record(result, (a, _fixed_power_gradient, a, b))
    if not dtype.is_floating_point:
        return cast(_integer_power(wrap(node_as(a, working), device), cast(b, working)), dtype)
    result = _apply(Op.POW, a, b, dtype, device)
    return record(result, (a, _base_gradient, a, b), (b, _exponent_gradient, a, b, result))


def _fixed_power_gradient(gradient: Tensor, base: Tensor, exponent: Number) -> Tensor:
    return gradient * (pow(base, exponent - 1) * Fixed(exponent)) if exponent else no_gradient(gradient)


def _base_gradient(gradient: Tensor, base: Tensor, exponent: Tensor) -> Tensor:
    return where(exponent == ZERO, ZERO, gradient * (exponent * pow(base, exponent - ONE)))


def _exponent_gradient(gradient: Tensor, base: Operand, exponent: Tensor, result: Tensor) -> Tensor:
    if not isinstance(base, Tensor):
        base = gradient.new_full((), base)
    return gradient * where((base == ZERO) & (exponent >= ZERO), ZERO, result * base.log())


def atan2(input: Tensor, other: Tensor) -> Tensor:
    """The angle of the point (`other`, `input`)."""
    a, b, dtype, device = pair("atan2", input, other)
    return record(
        _apply(Op.ATAN2, a, b, floating(dtype), device),
        (a, lambda g, a, b: g * _over_squared_length(b, a), a, b),
        (b, lambda g, a, b: -g * _over_squared_length(a, b), a, b),
    )


def _over_squared_length(a: Operand, b: Operand) -> Tensor:
    squared = add(mul(a, ONE) ** 2, mul(b, ONE) ** 2)  # as floats, since one may be an integer
    return a / where(squared == ZERO, ONE, squared)


def _winner_gradient(gradient: Tensor, larger: Operand, smaller: Operand) -> Tensor:
    return where(larger < smaller, ZERO, where(larger == smaller, gradient * HALF, gradient))  # type: ignore[arg-type]


def maximum(input: Tensor, other: Tensor) -> Tensor:
    """The larger of each pair. NaN wins."""
    a, b, dtype, device = pair("maximum", input, other)
    return record(_apply(Op.MAX, a, b, dtype, device), (a, _winner_gradient, a, b), (b, _winner_gradient, b, a))


def minimum(input: Tensor, other: Tensor) -> Tensor:
    """The smaller of each pair. NaN wins."""
    a, b, dtype, device = pair("minimum", input, other)
    return record(_apply(Op.MIN, a, b, dtype, device), (a, _winner_gradient, b, a), (b, _winner_gradient, a, b))


def _clamped(op: Op, input: Tensor, limit: Operand) -> tuple[Tensor, Operand, Operand]:
    a, b, dtype, device = pair("clamp", input, limit)
    if dtype.kind == "int" and not isinstance(b, Tensor):
        # Every element would become this limit, and wrap.
        if b > dtypes.highest(dtype) if op is Op.MAX else b < dtypes.lowest(dtype):
            raise OverflowError(f"clamp: {b} does not fit {dtype.name}")
        b = max(min(b, dtypes.highest(dtype)), dtypes.lowest(dtype))
    return _apply(op, a, b, dtype, device), a, b


def clamp_min(input: Tensor, min: Operand) -> Tensor:
    """`input`, raised to at least `min`."""
    result, a, b = _clamped(Op.MAX, input, min)
    return record(
        result,
        (a, lambda g, a, b: where(a >= b, g, ZERO), a, b),
        (b, lambda g, a, b: where(a < b, g, ZERO), a, b),
    )


def clamp_max(input: Tensor, max: Operand) -> Tensor:
    """`input`, lowered to at most `max`."""
    result, a, b = _clamped(Op.MIN, input, max)
    return record(
        result,
        (a, lambda g, a, b: where(a <= b, g, ZERO), a, b),
        (b, lambda g, a, b: where(a > b, g, ZERO), a, b),
    )


def clamp(input: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """`input`, kept between `min` and `max`. Either may be None."""
    if min is None and max is None:
        raise RuntimeError("clamp: at least one of min and max is needed")
    result = input if min is None else clamp_min(input, min)
    return result if max is None else clamp_max(result, max)


def lerp(input: Tensor, end: Tensor, weight: Operand) -> Tensor:
    """`input + weight * (end - input)`."""
    same_dtype("lerp", input, end)
    start, stop = wide(input), wide(end)
    gap = stop - start
    # Measuring from the nearer end makes a weight of 1 exact. A 0-d weight, as optimizers use, skips that choice.
    if not isinstance(weight, Tensor):
        result = start + gap * weight if abs(weight) < 0.5 else stop - gap * (1 - weight)
    elif weight._shape:
        result = where(weight.abs() < HALF, start + gap * weight, stop - gap * (ONE - weight))
    else:
        result = start + gap * weight
    return cast(result, input._dtype)


def _plus_scaled(
    name: str, op: Callable[[Tensor, Tensor], Tensor], input: Tensor, a: Tensor, b: Tensor, value: Operand
) -> Tensor:
    need_tensors(name, input, a, b)
    dtype = input._dtype if input._dtype is a._dtype is b._dtype else result_type(*together(name, input, a, b)[0])
    if op is true_divide and not (a._dtype.is_floating_point or b._dtype.is_floating_point):
        raise RuntimeError(f"{name}: cannot divide two integer tensors: cast one to a floating point dtype")
    scaled = _for_product(a, dtype)
    if type(value) is not int or value != 1:
        scaled = mul(scaled, as_factor(name, value, dtype))
    return cast(add(wide(input), op(scaled, _for_product(b, dtype))), dtype)


def addcmul(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Operand = 1) -> Tensor:
    """`input + value * tensor1 * tensor2`."""
    return _plus_scaled("addcmul", mul, input, tensor1, tensor2, value)


@hinting
def addcdiv(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Operand = 1) -> Tensor:
    """`input + value * tensor1 / tensor2`."""
    return _plus_scaled("addcdiv", true_divide, input, tensor1, tensor2, value)


def logaddexp(input: Tensor, other: Tensor) -> Tensor:
    """`log(exp(input) + exp(other))`, without overflow."""
    need_float("logaddexp", input)
    need_tensor("logaddexp", other)
    a, b = wide(input), wide(other)
    first = a > b
    larger, smaller = where(first, a, b), where(first, b, a)
    gap = where(smaller.isinf() & (a == b), 0, smaller - larger)  # equal infinities have no difference
    return cast(larger + gap.exp().log1p(), result_type(input, other))
