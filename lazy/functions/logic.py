"""Comparisons, logical and bitwise ops, and choosing elements by a condition."""

from __future__ import annotations

import math
from typing import overload

from lazygrad.graph import build
from lazygrad.ops import dtypes
from lazygrad.ops.primitives import Op
from lazygrad.tensor.arguments import need_mask, need_tensor, same_device, same_dtype
from lazygrad.tensor.core import Tensor, record, wrap
from lazygrad.tensor.hints import hinting
from lazygrad.tensor.mutation import matching
from lazygrad.tensor.promotion import ZERO, Fixed, Operand, cast, node_as, pair, result_type, together, wide_float
from lazygrad.tensor.ranges import finfo

__all__ = [
    "allclose", "bitwise_and", "bitwise_left_shift", "bitwise_not", "bitwise_or", "bitwise_right_shift", "bitwise_xor",
    "eq", "equal", "ge", "gt", "isclose", "isfinite", "isin", "isinf", "isnan", "isneginf", "isposinf", "le",
    "logical_and", "logical_not", "logical_or", "logical_xor", "lt", "masked_fill", "nan_to_num", "ne", "where",
]  # fmt: skip

_INFINITY = Fixed(math.inf)


def _compare(name: str, op: Op, input: Operand, other: Operand) -> Tensor:
    a, b, dtype, device = pair(name, input, other)
    if dtype.itemsize < 4 and not dtype.is_floating_point:
        dtype = dtypes.int32
    return wrap(build.binary(op, node_as(a, dtype), node_as(b, dtype)), device)


def eq(input: Tensor, other: Operand) -> Tensor:
    """`input == other`."""
    return _compare("eq", Op.EQ, input, other)


def ne(input: Tensor, other: Operand) -> Tensor:
    """`input != other`."""
    return _compare("ne", Op.NE, input, other)


def lt(input: Tensor, other: Operand) -> Tensor:
    """`input < other`."""
    return _compare("lt", Op.LT, input, other)


def le(input: Tensor, other: Operand) -> Tensor:
    """`input <= other`."""
    return _compare("le", Op.LE, input, other)


def gt(input: Tensor, other: Operand) -> Tensor:
    """`input > other`."""
    return _compare("gt", Op.LT, other, input)


def ge(input: Tensor, other: Operand) -> Tensor:
    """`input >= other`."""
    return _compare("ge", Op.LE, other, input)


def _bitwise(name: str, op: Op, input: Operand, other: Operand) -> Tensor:
    a, b, dtype, device = pair(name, input, other)
    if dtype.is_floating_point:
        raise NotImplementedError(f"{name}: needs integers or bools, not {dtype.name}")
    working = dtype if dtype is dtypes.bool_ else dtypes.widened(dtype)
    return wrap(build.cast(build.binary(op, node_as(a, working), node_as(b, working)), dtype), device)


def bitwise_and(input: Operand, other: Operand) -> Tensor:
    """`input & other`."""
    return _bitwise("bitwise_and", Op.AND, input, other)


def bitwise_or(input: Operand, other: Operand) -> Tensor:
    """`input | other`."""
    return _bitwise("bitwise_or", Op.OR, input, other)


def bitwise_xor(input: Operand, other: Operand) -> Tensor:
    """`input ^ other`."""
    return _bitwise("bitwise_xor", Op.XOR, input, other)


def bitwise_not(input: Tensor) -> Tensor:
    """`~input`."""
    need_tensor("bitwise_not", input)
    dtype = input._dtype
    if dtype.is_floating_point:
        raise TypeError(f"bitwise_not: needs integers or bools, not {dtype.name}")
    ones = build.const(-1 if dtype.is_signed else dtypes.highest(dtype), dtype)
    return wrap(build.binary(Op.XOR, input._node(), ones), input._cell.device)


def _shift(name: str, op: Op, input: Operand, other: Operand) -> Tensor:
    a, b, dtype, device = pair(name, input, other)
    if dtype.kind != "int":
        raise NotImplementedError(f"{name}: needs integers, not {dtype.name}")
    working = dtypes.widened(dtype)
    x, count = (wrap(node_as(operand, working), device) for operand in (a, b))
    shifted, bits = _bitwise(name, op, x, count), 8 * working.itemsize
    if not isinstance(b, Tensor) and 0 <= b < bits:
        return cast(shifted, dtype)
    # The primitive takes the count modulo the width, where PyTorch shifts every bit out.
    emptied = _bitwise(name, op, _bitwise(name, op, x, bits - 1), 1)
    return cast(where((count >= 0) & (count < bits), shifted, emptied), dtype)


def bitwise_left_shift(input: Operand, other: Operand) -> Tensor:
    """`input << other`."""
    return _shift("bitwise_left_shift", Op.SHL, input, other)


def bitwise_right_shift(input: Operand, other: Operand) -> Tensor:
    """`input >> other`."""
    return _shift("bitwise_right_shift", Op.SHR, input, other)


def _truth(name: str, tensor: Tensor) -> Tensor:
    need_tensor(name, tensor)
    return cast(tensor, dtypes.bool_)


def logical_and(input: Tensor, other: Tensor) -> Tensor:
    """Where both are nonzero."""
    return bitwise_and(_truth("logical_and", input), _truth("logical_and", other))


def logical_or(input: Tensor, other: Tensor) -> Tensor:
    """Where either is nonzero."""
    return bitwise_or(_truth("logical_or", input), _truth("logical_or", other))


def logical_xor(input: Tensor, other: Tensor) -> Tensor:
    """Where exactly one is nonzero."""
    return bitwise_xor(_truth("logical_xor", input), _truth("logical_xor", other))


def logical_not(input: Tensor) -> Tensor:
    """Where it is zero."""
    return bitwise_not(_truth("logical_not", input))


@overload
def where(condition: Tensor) -> tuple[Tensor, ...]: ...
@overload
def where(condition: Tensor, input: Operand, other: Operand) -> Tensor: ...
def where(condition: Tensor, input: Operand | None = None, other: Operand | None = None) -> Tensor | tuple[Tensor, ...]:
    """`input` where `condition` holds and `other` elsewhere. With the condition alone, the indices where it holds."""
    need_tensor("where", condition)
    if input is None and other is None:
        return condition.nonzero(as_tuple=True)
    if condition._dtype is not dtypes.bool_ and condition._dtype is not dtypes.uint8:
        raise RuntimeError(f"where: the condition must be a bool tensor, not {condition._dtype.name}")
    (test, a, b), device = together("where", condition, input, other)
    dtype = result_type(a, b)
    result = wrap(build.where(node_as(test, dtypes.bool_), node_as(a, dtype), node_as(b, dtype)), device)
    return record(
        result, (a, lambda g, test: where(test, g, ZERO), test), (b, lambda g, test: where(test, ZERO, g), test)
    )


def where_method(self: Tensor, condition: Tensor, other: Operand) -> Tensor:
    """This tensor where `condition` holds, and `other` elsewhere."""
    return where(condition, self, other)


@hinting
def masked_fill(input: Tensor, mask: Tensor, value: Operand) -> Tensor:
    """`input` with `value` where `mask` holds."""
    need_mask("masked_fill", input, mask)
    if isinstance(value, Tensor) and value._shape:
        raise RuntimeError(f"masked_fill: needs a number or a 0-d tensor as value, not shape {value._shape}")
    return where(mask, matching("masked_fill", value, input), input)


def isnan(input: Tensor) -> Tensor:
    """Where it is NaN."""
    return ne(input, input)


def isinf(input: Tensor) -> Tensor:
    """Where it is infinite."""
    need_tensor("isinf", input)
    return eq(input.detach().abs(), _INFINITY)


def isposinf(input: Tensor) -> Tensor:
    """Where it is positive infinity."""
    return eq(input, _INFINITY)


def isneginf(input: Tensor) -> Tensor:
    """Where it is negative infinity."""
    return eq(input, Fixed(-math.inf))


def isfinite(input: Tensor) -> Tensor:
    """Where it is neither infinite nor NaN."""
    need_tensor("isfinite", input)
    return lt(input.detach().abs(), _INFINITY)


def nan_to_num(
    input: Tensor, nan: float | None = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    """`input` with numbers for NaN and the infinities, which default to the dtype's extremes."""
    need_tensor("nan_to_num", input)
    if not input._dtype.is_floating_point:
        return input.clone()
    largest = finfo(input._dtype).max
    result = masked_fill(input, isnan(input), nan or 0.0)
    result = masked_fill(result, isposinf(input), largest if posinf is None else posinf)
    return masked_fill(result, isneginf(input), -largest if neginf is None else neginf)


def isclose(input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Tensor:
    """Where `|input - other| <= atol + rtol * |other|`."""
    same_device("isclose", input, other)
    same_dtype("isclose", input, other)
    if any(isinstance(tolerance, (int, float)) and tolerance < 0 for tolerance in (rtol, atol)):
        raise RuntimeError(f"isclose: rtol and atol must not be negative, not {rtol} and {atol}")
    if input._dtype.kind == "int" and rtol == 0 and atol == 0:  # as floats, large integers would round together
        return eq(input, other)
    a, b = wide_float(input.detach()), wide_float(other.detach())
    gap = (a - b).abs()
    close = eq(input, other) | (isfinite(gap) & (gap <= b.abs() * rtol + atol))
    return close | (isnan(a) & isnan(b)) if equal_nan else close


def allclose(input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> bool:
    """Whether `isclose` holds everywhere."""
    return bool(isclose(input, other, rtol, atol, equal_nan).all())


def equal(input: Tensor, other: Tensor) -> bool:
    """Whether the shapes and all the elements are equal."""
    same_device("equal", input, other)
    return input._shape == other._shape and bool(eq(input, other).all())


def isin(elements: Tensor, test_elements: Operand, *, invert: bool = False) -> Tensor:
    """Where an element is one of `test_elements`."""
    need_tensor("isin", elements)
    if isinstance(test_elements, Tensor):
        found = eq(elements.unsqueeze(-1), test_elements.flatten()).any(-1)
    else:
        found = eq(elements, test_elements)
    return ~found if invert else found
