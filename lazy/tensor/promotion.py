"""Bringing the operands of an elementwise op to one dtype and one device, by PyTorch's rules."""

from __future__ import annotations

from typing import Any, TypeVar

import numpy as np

from lazygrad.graph import build
from lazygrad.graph.node import Node
from lazygrad.ops import dtypes
from lazygrad.ops.dtypes import DType, Number, float32
from lazygrad.runtime.devices import Device, get_default_device
from lazygrad.tensor.arguments import same_device
from lazygrad.tensor.core import Tensor, record, unchanged, wrap
from lazygrad.tensor.hints import is_pytorchs, kind_of
from lazygrad.tensor.tape import AUTOCAST_AS, mode

Operand = Tensor | Number
Given = TypeVar("Given")
NO_COMPLEX = "complex numbers are not supported: keep the real and imaginary parts in two tensors"

_OPERAND_TYPES = (Tensor, float, int, np.number, np.bool_, np.ndarray, complex)
_KIND_RANK = {"bool": 0, "int": 1, "float": 2}


class Fixed(float):
    """One of the library's own constants. It is written into kernels, where a user's number is a parameter."""

    __slots__ = ()


ZERO, HALF, ONE, TWO = Fixed(0), Fixed(0.5), Fixed(1), Fixed(2)


def is_operand(value: object) -> bool:
    """Whether an operator should try it, or leave the turn to its class."""
    if isinstance(value, _OPERAND_TYPES):
        return True
    # PyTorch's tensors fail in the op, with a better message than Python's "'Tensor' and 'Tensor'".
    return (isinstance(value, np.generic) and value.dtype.name == "bfloat16") or is_pytorchs(value)


def number_dtype(value: Number) -> DType:
    if isinstance(value, float):
        return dtypes.float32
    return dtypes.bool_ if isinstance(value, bool) else dtypes.int64


def _need_dtypes(name: str, a: object, b: object) -> None:
    if not (isinstance(a, DType) and isinstance(b, DType)):
        raise TypeError(f"{name}: expected two of lazygrad's dtypes, not {type(a).__name__} and {type(b).__name__}")


def promote_types(a: DType, b: DType) -> DType:
    """The dtype that holds both, as `torch.promote_types`."""
    _need_dtypes("promote_types", a, b)
    return dtypes.promote(a, b)


def can_cast(from_: DType, to: DType) -> bool:
    """Whether an in-place op may store a result of dtype `from_` in a tensor of dtype `to`."""
    _need_dtypes("can_cast", from_, to)
    return _KIND_RANK[from_.kind] <= _KIND_RANK[to.kind]


def result_type(*operands: Operand) -> DType:
    """The dtype of arithmetic on these. A 0-d tensor, and then a number, counts only if it is of a higher kind."""
    if not operands:
        raise TypeError("result_type: needs a tensor or a number")
    classes: list[DType | None] = [None, None, None]
    for operand in operands:
        if isinstance(operand, Tensor):
            position, dtype = 0 if operand._shape else 1, operand._dtype
        else:
            position, dtype = 2, number_dtype(as_number("result_type", operand))
        known = classes[position]
        classes[position] = dtype if known is None else dtypes.promote(known, dtype)
    result, *weaker = [dtype for dtype in classes if dtype is not None]
    for dtype in weaker:
        if not can_cast(dtype, result):
            result = dtype
    return result


def as_number(name: str, value: Any) -> Number:
    if type(value) in (float, int, bool, Fixed):
        number: Number = value
        return number
    if isinstance(value, (float, np.floating)):
        return float(value)
    if isinstance(value, np.complexfloating):
        value = complex(value)
    if isinstance(value, (np.generic, Tensor)) or (isinstance(value, np.ndarray) and value.size == 1):
        return as_number(name, value.item())
    if isinstance(value, int):
        return int(value)
    reason = NO_COMPLEX if isinstance(value, complex) else f"expected a tensor or a number, not {kind_of(value)}"
    raise TypeError(f"{name}: {reason}")


def together(name: str, *operands: Any) -> tuple[list[Operand], Device]:
    """Tensors on one device, and Python numbers. As in PyTorch, a 0-d tensor on the host may join any device."""
    tensors = [x for x in operands if isinstance(x, Tensor)]
    placed = [x for x in tensors if x._shape or not x.is_cpu] or tensors[:1]
    device = same_device(name, *placed) if placed else get_default_device()
    result: list[Operand] = []
    for x in operands:
        if isinstance(x, Tensor):
            result.append(x if x._cell.device is device else x.to(device))
        else:
            result.append(Tensor(x, device=device) if isinstance(x, np.ndarray) else as_number(name, x))
    return result, device


def pair(name: str, a: Operand, b: Operand) -> tuple[Operand, Operand, DType, Device]:
    """`together` and `result_type` for two operands, with short cuts for the usual cases."""
    if isinstance(a, Tensor):
        if isinstance(b, Tensor):
            if a._dtype is b._dtype and a._cell.device is b._cell.device:
                return a, b, a._dtype, a._cell.device
        elif a._dtype.is_floating_point and type(b) in (float, Fixed, int):
            return a, b, a._dtype, a._cell.device
    elif isinstance(b, Tensor) and b._dtype.is_floating_point and type(a) in (float, Fixed, int):
        return a, b, b._dtype, b._cell.device
    (a, b), device = together(name, a, b)
    return a, b, result_type(a, b), device


def node_as(operand: Operand, dtype: DType) -> Node:
    if isinstance(operand, Tensor):
        node = operand._node()
        return node if node.dtype is dtype else build.cast(node, dtype)
    return build.const(operand, dtype) if type(operand) is Fixed else build.scalar(operand, dtype)


def floating(dtype: DType) -> DType:
    return dtype if dtype.is_floating_point else dtypes.float32


def cast(tensor: Tensor, dtype: DType) -> Tensor:
    if tensor._dtype is dtype:
        return tensor
    return record(wrap(build.cast(tensor._node(), dtype), tensor._cell.device), (tensor, unchanged))


def wide(tensor: Tensor) -> Tensor:
    """The tensor in 32 bits or more, so that an op of several steps rounds only once."""
    return tensor if tensor._dtype.itemsize >= 4 else cast(tensor, dtypes.widened(tensor._dtype))


def wide_float(tensor: Tensor) -> Tensor:
    return wide(cast(tensor, floating(tensor._dtype)))


def as_factor(name: str, value: Operand, dtype: DType) -> Operand:
    """A scale such as `alpha`, for arithmetic in `dtype`. As in PyTorch, integer arithmetic drops its fraction."""
    if dtype.is_floating_point:
        return value
    return int(as_number(name, value)) if not isinstance(value, Tensor) else cast(value, dtypes.widened(dtype))


def _autocast_dtype(value: Tensor) -> DType | None:
    """The dtype of the `autocast` that covers a tensor. As in PyTorch, float64 is left alone."""
    if value._dtype.is_floating_point and value._dtype is not dtypes.float64:
        kind = value._cell.device.type
        return dict(mode.autocast).get(AUTOCAST_AS.get(kind, kind))
    return None


def autocasted(value: Given) -> Given:
    """An operand of a product, in the dtype that `autocast` asks for."""
    if mode.autocast and isinstance(value, Tensor) and (dtype := _autocast_dtype(value)):
        return cast(value, dtype)  # type: ignore[return-value]
    return value


def precise(value: Given) -> Given:
    """An operand of an op that `autocast` keeps in float32."""
    if mode.autocast and isinstance(value, Tensor) and _autocast_dtype(value):
        return wide(value)  # type: ignore[return-value]
    return value


def get_default_dtype() -> DType:
    """The dtype of Python floats, which is always float32."""
    return float32
