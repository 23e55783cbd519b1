"""Elementwise functions of one tensor, with their gradients."""

from __future__ import annotations

import math

from lazygrad.functions.arithmetic import atan2, no_gradient, true_divide
from lazygrad.functions.logic import where
from lazygrad.graph import build
from lazygrad.ops import dtypes
from lazygrad.ops.primitives import Op
from lazygrad.tensor.arguments import need_tensor, whole_number
from lazygrad.tensor.core import Tensor, record, wrap
from lazygrad.tensor.hints import hinted, hinting
from lazygrad.tensor.promotion import (
    HALF,
    ONE,
    TWO,
    ZERO,
    Fixed,
    Operand,
    cast,
    floating,
    node_as,
    pair,
    precise,
    wide,
    wide_float,
)

__all__ = [
    "abs", "acos", "acosh", "asin", "asinh", "atan", "atanh", "ceil", "copysign", "cos", "cosh", "erf", "erfinv", "exp",
    "exp2", "expm1", "floor", "frac", "log", "log1p", "log2", "log10", "logit", "neg", "reciprocal", "relu", "round",
    "rsqrt", "sigmoid", "sign", "signbit", "sin", "sinh", "sqrt", "square", "tan", "tanh", "trunc",
]  # fmt: skip


def _real(op: Op, input: Tensor) -> Tensor:
    """A function whose result is floating point."""
    if not isinstance(input, Tensor):
        need_tensor(op.name.lower(), input)
    return wrap(build.unary(op, node_as(input, floating(input._dtype))), input._cell.device)


def _working(name: str, input: Tensor) -> Tensor:
    need_tensor(name, input)
    return wide_float(input)


def _narrowed(result: Tensor, input: Tensor) -> Tensor:
    return cast(result, floating(input._dtype))


def neg(input: Tensor) -> Tensor:
    """`-input`."""
    need_tensor("neg", input)
    if input._dtype is dtypes.bool_:
        raise hinted(RuntimeError("neg: not defined on bool tensors: use ~"), input)
    return record(wrap(build.unary(Op.NEG, input._node()), input._cell.device), (input, neg))


def positive(input: Tensor) -> Tensor:
    """`input` itself."""
    return input


def abs(input: Tensor) -> Tensor:
    """The absolute value."""
    need_tensor("abs", input)
    node = build.unary(Op.ABS, input._node()) if input._dtype.is_signed else input._node()
    return record(wrap(node, input._cell.device), (input, lambda g, x: g * sign(x), input))


def sign(input: Tensor) -> Tensor:
    """-1, 0 or 1."""
    need_tensor("sign", input)
    x = wide(input.detach())
    zero = x.new_zeros(())
    return record(cast(cast(x > zero, x._dtype) - cast(x < zero, x._dtype), input._dtype), (input, no_gradient))


def signbit(input: Tensor) -> Tensor:
    """Where the sign bit is set. Unlike `input < 0`, that includes -0.0."""
    need_tensor("signbit", input)
    return wrap(build.bitcast(node_as(input, dtypes.float32), dtypes.int32), input._cell.device) < 0


def copysign(input: Tensor, other: Operand) -> Tensor:
    """The size of `input` with the sign of `other`."""
    need_tensor("copysign", input)
    _, b, dtype, device = pair("copysign", input, other)
    size = abs(cast(input.to(device), floating(dtype)))
    is_negative = signbit(wrap(node_as(b, dtypes.float32), device))
    result = where(is_negative, -size.detach(), size.detach())
    return record(result, (size, lambda g, flip: where(flip, -g, g), is_negative), (b, no_gradient))


def square(input: Tensor) -> Tensor:
    """`input ** 2`."""
    need_tensor("square", input)
    return input.pow(2)


def reciprocal(input: Tensor) -> Tensor:
    """`1 / input`."""
    need_tensor("reciprocal", input)
    input = precise(input)
    result = true_divide(ONE, input.detach())
    return record(result, (input, lambda g, y: -g * (y * y), result))


def exp(input: Tensor) -> Tensor:
    """`e ** input`."""
    input = precise(input)
    result = _real(Op.EXP, input)
    return record(result, (input, Tensor.mul, result))


def exp2(input: Tensor) -> Tensor:
    """`2 ** input`."""
    return _narrowed(TWO ** _working("exp2", input), input)


def expm1(input: Tensor) -> Tensor:
    """`exp(input) - 1`, accurate near 0."""
    input = precise(input)
    result = _real(Op.EXPM1, input)
    return record(result, (input, lambda g, y: g * (y + ONE), result))


def log(input: Tensor) -> Tensor:
    """The natural logarithm."""
    input = precise(input)
    return record(_real(Op.LOG, input), (input, true_divide, input))


def log1p(input: Tensor) -> Tensor:
    """`log(1 + input)`, accurate near 0."""
    input = precise(input)
    return record(_real(Op.LOG1P, input), (input, lambda g, x: g / (x + ONE), input))


def _logarithm(name: str, input: Tensor, base: int) -> Tensor:
    x = _working(name, input).detach()
    rough = log(x) * Fixed(1 / math.log(base))
    # Measured from the nearest whole power, so that whole powers are exact and can be floored.
    whole = round(rough).clamp(Fixed(-37 / math.log10(base) // 1), Fixed(37 / math.log10(base) // 1))
    if base == 2:
        exponent_bits = (cast(whole, dtypes.int32) + 127) * 2**23
        power = wrap(build.bitcast(exponent_bits._node(), dtypes.float32), x.device)
    else:
        power = Fixed(base) ** whole
    ratio = x / power
    if x._dtype is dtypes.float64:  # whose whole powers go far beyond those that `whole` was kept to
        result = where(Fixed(base) ** round(rough) == x, round(rough), whole + log(ratio) * Fixed(1 / math.log(base)))
    else:
        rest = where((ratio - ONE).abs() < Fixed(1e-7 if base == 2 else 2e-7), ratio - ONE, log(ratio))
        result = whole + rest * Fixed(1 / math.log(base))
    return record(_narrowed(result, input), (input, lambda g, x: g / (x * Fixed(math.log(base))), input))


def log2(input: Tensor) -> Tensor:
    """The logarithm to base 2."""
    input = precise(input)
    return _logarithm("log2", input, 2)


def log10(input: Tensor) -> Tensor:
    """The logarithm to base 10."""
    input = precise(input)
    return _logarithm("log10", input, 10)


def sqrt(input: Tensor) -> Tensor:
    """The square root."""
    result = _real(Op.SQRT, input)
    return record(result, (input, lambda g, y: g / (y * TWO), result))


def rsqrt(input: Tensor) -> Tensor:
    """`1 / sqrt(input)`."""
    input = precise(input)
    result = _real(Op.RSQRT, input)
    return record(result, (input, lambda g, y: g * Fixed(-0.5) * y**3, result))


def sin(input: Tensor) -> Tensor:
    """The sine."""
    return record(_real(Op.SIN, input), (input, lambda g, x: g * cos(x), input))


def cos(input: Tensor) -> Tensor:
    """The cosine."""
    return record(_real(Op.COS, input), (input, lambda g, x: -g * sin(x), input))


def tan(input: Tensor) -> Tensor:
    """The tangent."""
    x = _working("tan", input).detach()
    result = _narrowed(sin(x) / cos(x), input)
    return record(result, (input, lambda g, y: g * (ONE + y * y), result))


def _other_leg(x: Tensor) -> Tensor:
    return sqrt((ONE - x) * (ONE + x))


def asin(input: Tensor) -> Tensor:
    """The inverse sine."""
    x = _working("asin", input).detach()
    return record(_narrowed(atan2(x, _other_leg(x)), input), (input, lambda g, x: g / _other_leg(x), input))


def acos(input: Tensor) -> Tensor:
    """The inverse cosine."""
    x = _working("acos", input).detach()
    return record(_narrowed(atan2(_other_leg(x), x), input), (input, lambda g, x: -g / _other_leg(x), input))


def atan(input: Tensor) -> Tensor:
    """The inverse tangent."""
    x = _working("atan", input)
    return _narrowed(atan2(x, x.new_ones(())), input)


def _huge_half_exp(x: Tensor, otherwise: Tensor) -> Tensor:
    """`exp(|x|) / 2` where that fits and `exp(|x|)` may not."""
    root = exp(abs(x) * HALF)
    return where(abs(x) > Fixed(80), root * HALF * root, otherwise)


def sinh(input: Tensor) -> Tensor:
    """The hyperbolic sine."""
    x = _working("sinh", input).detach()
    size = _huge_half_exp(x, (expm1(abs(x)) - expm1(-abs(x))) * HALF)
    result = where(x == ZERO, x, where(x < ZERO, -size, size))
    return record(_narrowed(result, input), (input, lambda g, x: g * cosh(x), input))


def cosh(input: Tensor) -> Tensor:
    """The hyperbolic cosine."""
    x = _working("cosh", input).detach()
    result = _huge_half_exp(x, (exp(x) + exp(-x)) * HALF)
    return record(_narrowed(result, input), (input, lambda g, x: g * sinh(x), input))


def tanh(input: Tensor) -> Tensor:
    """The hyperbolic tangent."""
    result = _real(Op.TANH, input)
    return record(result, (input, lambda g, y: wide(g) * (ONE - wide(y) ** 2), result))


def erf(input: Tensor) -> Tensor:
    """The error function."""
    return record(_real(Op.ERF, input), (input, lambda g, x: g * _erf_slope(wide(x)), input))


def _erf_slope(x: Tensor) -> Tensor:
    return exp(-(x * x)) * Fixed(2 / math.sqrt(math.pi))


def _erfc_root(value: Tensor, y: Tensor) -> Tensor:
    """One Newton step towards `log(erfc(y)) == log(value)`, for y from 2 up."""
    fraction = y  # erfc(y) is exp(-y * y) / sqrt(pi) over this continued fraction
    for term in range(40 if y._dtype is dtypes.float64 else 12, 0, -1):
        fraction = y + Fixed(term / 2) / fraction
    return y - (y * y + log(value * fraction * Fixed(math.sqrt(math.pi)))) / (fraction * TWO)


def erfinv(input: Tensor) -> Tensor:
    """The inverse of the error function."""
    x = _working("erfinv", input).detach()
    # Winitzki's approximation, good to 2e-3, then Newton's method: on erf, or near -1 and 1 on its complement.
    shape = 0.147
    tail = -(log1p(-x) + log1p(x)) / Fixed(shape)
    middle = Fixed(2 / (math.pi * shape)) - tail * Fixed(shape / 2)
    rough = where(
        abs(x) < Fixed(0.05), x * Fixed(math.sqrt(math.pi) / 2), sign(x) * sqrt(sqrt(middle**2 + tail) - middle)
    )
    y, far = rough, abs(rough)
    more_steps = 2 if x._dtype is dtypes.float64 else 0
    for _ in range(2 + more_steps):
        y = y - (erf(y) - x) / _erf_slope(y)
    for _ in range(1 + more_steps):
        far = _erfc_root(ONE - abs(x), far)
    y = where(abs(x) < Fixed(0.995), y, sign(x) * far)
    result = _narrowed(where(abs(x) == ONE, rough, y), input)
    return record(result, (input, lambda g, y: g / _erf_slope(wide(y)), result))


def sigmoid(input: Tensor) -> Tensor:
    """`1 / (1 + exp(-input))`."""
    x = _working("sigmoid", input).detach()
    result = _narrowed(ONE / (ONE + exp(-x)), input)
    return record(result, (input, lambda g, y: wide(g) * ((ONE - wide(y)) * y), result))


def relu(input: Tensor) -> Tensor:
    """`max(input, 0)`."""
    need_tensor("relu", input)
    if input._dtype is dtypes.bool_:
        raise RuntimeError("relu: not defined on bool tensors")
    result = wrap(build.binary(Op.MAX, input._node(), build.const(0, input._dtype)), input._cell.device)
    return record(result, (input, lambda g, y: where(y <= ZERO, ZERO, g), result))


def _rounded(name: str, op: Op, input: Tensor) -> Tensor:
    need_tensor(name, input)
    if not input._dtype.is_floating_point:
        return input.clone()
    return record(_real(op, input), (input, no_gradient))


def floor(input: Tensor) -> Tensor:
    """The nearest whole number below."""
    return _rounded("floor", Op.FLOOR, input)


def ceil(input: Tensor) -> Tensor:
    """The nearest whole number above."""
    need_tensor("ceil", input)
    return -floor(-input) if input._dtype.is_floating_point else input.clone()


def trunc(input: Tensor) -> Tensor:
    """The nearest whole number towards zero."""
    need_tensor("trunc", input)
    return where(input < ZERO, ceil(input), floor(input))


def frac(input: Tensor) -> Tensor:
    """What `trunc` leaves."""
    need_tensor("frac", input)
    return input - trunc(input.detach())


@hinting
def round(input: Tensor, *, decimals: int = 0) -> Tensor:
    """The nearest number with that many decimals. Halves go to the even neighbour."""
    need_tensor("round", input)
    if decimals is None or not whole_number("round", "decimals", decimals):
        return _rounded("round", Op.ROUND, input)
    if not input._dtype.is_floating_point:
        raise NotImplementedError(f"round: decimals needs a floating point tensor, not {input._dtype.name}")
    x, scale = wide(input), 10.0 ** min(math.fabs(decimals), 300)
    return cast(round(x * scale) / scale if decimals > 0 else round(x / scale) * scale, input._dtype)


def _log_of_double(x: Tensor, otherwise: Tensor) -> Tensor:
    """`log(2 * x)` where `x` is so large that `asinh` and `acosh` equal that, and its square might not fit."""
    return where(x > Fixed(1e9), log(x) + Fixed(math.log(2)), otherwise)


def asinh(input: Tensor) -> Tensor:
    """The inverse of `sinh`."""
    x = _working("asinh", input).detach()
    size = _log_of_double(abs(x), log1p(abs(x) + x * x / (ONE + sqrt(ONE + x * x))))
    result = where(x == ZERO, x, where(x < ZERO, -size, size))
    return record(_narrowed(result, input), (input, lambda g, x: g * rsqrt(wide(x) ** 2 + ONE), input))


def acosh(input: Tensor) -> Tensor:
    """The inverse of `cosh`."""
    x = _working("acosh", input).detach()
    result = _log_of_double(x, log1p(x - ONE + sqrt(x - ONE) * sqrt(x + ONE)))
    return record(_narrowed(result, input), (input, lambda g, x: g * rsqrt((wide(x) - ONE) * (wide(x) + ONE)), input))


def atanh(input: Tensor) -> Tensor:
    """The inverse of `tanh`."""
    need_tensor("atanh", input)
    x = wide_float(input)
    return cast((x.log1p() - (-x).log1p()) * 0.5, floating(input._dtype))


def logit(input: Tensor, eps: float | None = None) -> Tensor:
    """The inverse of `sigmoid`. With `eps`, the input is first kept that far from 0 and 1."""
    need_tensor("logit", input)
    x = wide_float(input) if eps is None else wide_float(input).clamp(eps, 1 - eps)
    return cast((x / (1 - x)).log(), floating(input._dtype))
