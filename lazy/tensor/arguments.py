"""Checking and normalizing what users pass to ops: dimensions, shapes and PyTorch's alternative keywords."""

from __future__ import annotations

import functools
import reprlib
from collections.abc import Callable, Sequence
from operator import index
from typing import Any, ParamSpec, TypeVar

import numpy as np

from lazygrad.ops import dtypes
from lazygrad.ops.dtypes import DType
from lazygrad.ops.shapes import Shape
from lazygrad.runtime.devices import Device
from lazygrad.tensor.core import Tensor
from lazygrad.tensor.hints import hinted, kind_of
from lazygrad.tensor.ranges import need_countable, need_possible

Dims = int | Sequence[int] | None
Sizes = int | Sequence[int]
DeviceLike = str | Device | None

P = ParamSpec("P")
R = TypeVar("R")


def axis_of(name: str, dim: int, rank: int) -> int:
    """`dim` counted from the front. A 0-d tensor accepts 0 and -1."""
    if type(dim) is not int:
        dim = integer(name, "a dimension", dim)
    limit = rank or 1
    if not -limit <= dim < limit:
        raise IndexError(f"{name}: dimension {dim} is out of range: expected {-limit} to {limit - 1}")
    return dim % limit


def axes_of(name: str, dim: Dims, rank: int) -> tuple[int, ...]:
    """The axes that `dim` names. None and an empty sequence name them all."""
    if dim is None:
        return tuple(range(rank))
    axes = tuple([axis_of(name, each, rank) for each in (dim if isinstance(dim, (tuple, list)) else (dim,))])
    if len(set(axes)) < len(axes):
        raise RuntimeError(f"{name}: {dim} names a dimension more than once")
    return axes if axes and rank else tuple(range(rank))


def listed_axes(name: str, dims: Dims, rank: int) -> tuple[int, ...]:
    """`axes_of`, where an empty sequence means no axis."""
    return () if isinstance(dims, (tuple, list)) and not dims else axes_of(name, dims, rank)


def integer(name: str, role: str, value: Any) -> int:
    try:
        return index(value)
    except TypeError:
        raise TypeError(f"{name}: {role} must be an integer, not {kind_of(value)}") from None


def whole_number(name: str, role: str, value: Any) -> int:
    """`integer`, for the arguments that may also be given as a float such as 2.0."""
    is_whole_float = isinstance(value, (float, np.floating)) and value.is_integer()
    return int(value) if is_whole_float else integer(name, role, value)


def integers(name: str, values: Sequence[Any], keyword: Sizes | None = None) -> tuple[int, ...]:
    """Integers given one by one, as one sequence, or by keyword."""
    if keyword is not None:
        values = (*values, keyword)
    if len(values) == 1 and isinstance(values[0], (tuple, list)):
        values = values[0]
    try:
        return tuple(map(index, values))
    except TypeError:
        raise TypeError(f"{name}: expected integers, not {reprlib.repr(tuple(values))}") from None


def shape_of(name: str, sizes: Sequence[Any], keyword: Sizes | None = None) -> Shape:
    if not sizes and keyword is None:
        raise TypeError(f"{name}: a size is needed")
    shape = integers(name, sizes, keyword)
    if shape and min(shape) < 0:
        raise RuntimeError(f"{name}: the shape {shape} has a negative size")
    need_possible(name, shape)
    return shape


def count_of(name: str, value: Any) -> int:
    """A number of elements that are each to know their place."""
    shape = shape_of(name, [value])  # which may be that of a vector
    if len(shape) != 1:
        raise TypeError(f"{name}: the number of elements must be one integer, not {shape}")
    (count,) = shape
    need_countable(name, count)
    return count


def dtype_of(name: str, dtype: object, default: DType) -> DType:
    if dtype is None:
        return default
    if isinstance(dtype, DType):
        return dtype
    if dtype is float or dtype is int or dtype is bool:
        return {float: dtypes.float64, int: dtypes.int64, bool: dtypes.bool_}[dtype]
    raise TypeError(f"{name}: dtype must be one of lazygrad's, such as lazygrad.float32, not {reprlib.repr(dtype)}")


def need_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name}: expected a Tensor, not {kind_of(value)}")


def need_tensors(name: str, *values: object, optional: Sequence[object] = ()) -> None:
    for value in values:
        need_tensor(name, value)
    for value in optional:
        if value is not None:
            need_tensor(name, value)


def need_float(name: str, tensor: Tensor) -> None:
    need_tensor(name, tensor)
    if not tensor._dtype.is_floating_point:
        raise hinted(RuntimeError(f"{name}: needs a floating point tensor, not {tensor._dtype.name}"), tensor)


def need_mask(name: str, input: Tensor, mask: Tensor) -> None:
    need_tensors(name, input, mask)
    if mask._dtype is not dtypes.bool_:
        raise RuntimeError(f"{name}: the mask must be a bool tensor, not {mask._dtype.name}")


def same_device(name: str, first: Tensor, *others: Tensor) -> Device:
    need_tensor(name, first)
    device = first._cell.device
    for other in others:
        need_tensor(name, other)
        if other._cell.device is not device:
            raise RuntimeError(f"{name}: tensors are on different devices, {device} and {other.device}: use to()")
    return device


def same_dtype(name: str, first: Tensor, *others: Tensor) -> None:
    need_tensor(name, first)
    for other in others:
        need_tensor(name, other)
        if other._dtype is not first._dtype:
            error = RuntimeError(f"{name}: the dtypes {first._dtype.name} and {other._dtype.name} differ: use to()")
            raise hinted(error, first, other)


def present(*tensors: Tensor | None) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor is not None]


def numpy_keywords(function: Callable[P, R]) -> Callable[P, R]:
    """Accept `axis` for `dim` and `keepdims` for `keepdim`, as PyTorch does, and check that `input` is a tensor."""
    takes_input = function.__code__.co_varnames[0] == "input"

    @functools.wraps(function)
    def renamed(*args: P.args, **kwargs: P.kwargs) -> R:
        for theirs, ours in (("axis", "dim"), ("keepdims", "keepdim")):
            if theirs in kwargs and ours not in kwargs:
                kwargs[ours] = kwargs.pop(theirs)
        if takes_input:
            need_tensor(function.__name__, args[0] if args else kwargs.get("input"))
        try:
            return function(*args, **kwargs)
        except Exception as error:
            hinted(error, args, kwargs)
            raise

    return renamed
