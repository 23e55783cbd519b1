"""Making tensors from data, from a fill value and from ranges."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lazygrad.functions.data import host_array
from lazygrad.graph import build
from lazygrad.graph.node import Node
from lazygrad.ops import dtypes
from lazygrad.ops.dtypes import DType, Number
from lazygrad.ops.primitives import Op
from lazygrad.runtime.compute import upload
from lazygrad.runtime.devices import resolve
from lazygrad.tensor.arguments import DeviceLike, Sizes, count_of, dtype_of, need_tensor, shape_of
from lazygrad.tensor.core import Tensor, wrap
from lazygrad.tensor.hints import kind_of
from lazygrad.tensor.promotion import ONE, ZERO, Operand, as_number, node_as, number_dtype
from lazygrad.tensor.ranges import need_countable
from lazygrad.tensor.views import positions

__all__ = [
    "arange", "as_tensor", "empty", "empty_like", "eye", "from_dlpack", "from_numpy", "full", "full_like", "linspace",
    "logspace", "ones", "ones_like", "tensor", "zeros", "zeros_like",
]  # fmt: skip


def made(node: Node, device: DeviceLike, requires_grad: bool) -> Tensor:
    result = wrap(node, resolve(device))
    return result.requires_grad_() if requires_grad else result


def like(name: str, input: Tensor, dtype: DType | None, device: DeviceLike, requires_grad: bool) -> dict[str, Any]:
    """The keywords that make a tensor like `input`."""
    need_tensor(name, input)
    device = input._cell.device if device is None else device or None  # 0, PyTorch's first GPU, is the default device
    return {"dtype": input._dtype if dtype is None else dtype, "device": device, "requires_grad": requires_grad}


def tensor(
    data: Any,
    *,
    dtype: DType | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    """A copy of a number, nested sequences, an array or a tensor, with no history."""
    if isinstance(data, Tensor):
        return data.detach().to(device=device, dtype=dtype, copy=True).requires_grad_(requires_grad)
    target = resolve(device)
    return made(upload(*host_array(data, dtype), target), target, requires_grad)


def as_tensor(data: Any, dtype: DType | None = None, device: DeviceLike = None) -> Tensor:
    """`data.to(...)` for a tensor, and `tensor(data)` for anything else."""
    if isinstance(data, Tensor):
        return data.to(device=device, dtype=dtype)
    return tensor(data, dtype=dtype, device=device)


def from_numpy(ndarray: NDArray[Any]) -> Tensor:
    """A copy of an array, on the default device."""
    if not isinstance(ndarray, np.ndarray):
        raise TypeError(f"from_numpy: expected an array, not {kind_of(ndarray)}")
    return tensor(ndarray)


def from_dlpack(ext_tensor: Any) -> Tensor:
    """A copy of anything on the host that has `__dlpack__`, on the default device."""
    if not hasattr(ext_tensor, "__dlpack__"):
        raise TypeError(f"from_dlpack: {type(ext_tensor).__name__} has no __dlpack__")
    return tensor(np.from_dlpack(ext_tensor))


def full(
    size: Sizes,
    fill_value: Operand,
    *,
    dtype: DType | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    """A tensor with every element `fill_value`."""
    value = as_number("full", fill_value)
    node = node_as(value, dtype_of("full", dtype, number_dtype(value)))
    return made(build.expand(node, shape_of("full", [size])), device, requires_grad)


def zeros(
    *sizes: Sizes,
    size: Sizes | None = None,
    dtype: DType | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    """A tensor of zeros."""
    return full(shape_of("zeros", sizes, size), ZERO, dtype=dtype, device=device, requires_grad=requires_grad)


def ones(
    *sizes: Sizes,
    size: Sizes | None = None,
    dtype: DType | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    """A tensor of ones."""
    return full(shape_of("ones", sizes, size), ONE, dtype=dtype, device=device, requires_grad=requires_grad)


def empty(
    *sizes: Sizes,
    size: Sizes | None = None,
    dtype: DType | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
    memory_format: object = None,
) -> Tensor:
    """A tensor whose elements are to be written before they are read."""
    return full(shape_of("empty", sizes, size), ZERO, dtype=dtype, device=device, requires_grad=requires_grad)


def full_like(
    input: Tensor,
    fill_value: Operand,
    *,
    dtype: DType | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
    memory_format: object = None,
) -> Tensor:
    """`full` with the shape, dtype and device of `input`."""
    options = like("full_like", input, dtype, device, requires_grad)
    return full(input._shape, fill_value, **options)


def zeros_like(input: Tensor, **options: Any) -> Tensor:
    """`zeros` with the shape, dtype and device of `input`. It takes the keywords of `full_like`."""
    return full_like(input, ZERO, **options)


def ones_like(input: Tensor, **options: Any) -> Tensor:
    """`ones` with the shape, dtype and device of `input`. It takes the keywords of `full_like`."""
    return full_like(input, ONE, **options)


def empty_like(input: Tensor, **options: Any) -> Tensor:
    """`empty` with the shape, dtype and device of `input`. It takes the keywords of `full_like`."""
    return full_like(input, ZERO, **options)


def new_full(
    self: Tensor,
    size: Sizes,
    fill_value: Operand,
    *,
    dtype: DType | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """`full` with this tensor's dtype and device."""
    return full(size, fill_value, **like("new_full", self, dtype, device, requires_grad))


def new_zeros(self: Tensor, *sizes: Sizes, size: Sizes | None = None, **options: Any) -> Tensor:
    """`zeros` with this tensor's dtype and device. It takes the keywords of `new_full`."""
    return new_full(self, shape_of("new_zeros", sizes, size), ZERO, **options)


def new_ones(self: Tensor, *sizes: Sizes, size: Sizes | None = None, **options: Any) -> Tensor:
    """`ones` with this tensor's dtype and device. It takes the keywords of `new_full`."""
    return new_full(self, shape_of("new_ones", sizes, size), ONE, **options)


def new_tensor(
    self: Tensor, data: Any, *, dtype: DType | None = None, device: DeviceLike = None, requires_grad: bool = False
) -> Tensor:
    """`tensor` with this tensor's dtype and device."""
    return tensor(data, **like("new_tensor", self, dtype, device, requires_grad))


def arange(
    start: Operand = 0,
    end: Operand | None = None,
    step: Operand = 1,
    *,
    dtype: DType | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """`start`, `start + step`, ... up to but without `end`. `arange(n)` starts at 0."""
    if end is None:
        start, end = 0, start
    first, last, stride = (as_number("arange", value) for value in (start, end, step))
    if not stride or not math.isfinite(last - first + stride) or (last - first) * stride < 0:
        raise RuntimeError(f"arange: cannot go from {first} to {last} in steps of {stride}")
    exact = not any(isinstance(value, float) for value in (first, last, stride))
    dtype = dtype_of("arange", dtype, dtypes.int64 if exact else dtypes.float32)
    count = int(-((first - last) // stride)) if exact else math.ceil((last - first) / stride)
    if not exact and dtype.kind == "int" and abs(stride) >= 1:  # PyTorch drops the fractions first
        first, stride, exact = int(first), int(stride), True
        count = len(range(first, int(last), stride)) if dtype is dtypes.int64 else count
    need_countable("arange", count)
    working = dtypes.widened(dtype) if dtype.kind == "float" or exact else dtypes.float32
    if count:
        build.scalar(first + (count - 1) * stride, working)  # raises if it does not fit
    node = build.cast(build.iota(count), working)
    if stride != 1:
        node = build.binary(Op.MUL, node, build.scalar(stride, working))
    if first != 0:
        node = build.binary(Op.ADD, node, build.scalar(first, working))
    return made(build.cast(node, dtype), device, requires_grad)


def linspace(
    start: Operand,
    end: Operand,
    steps: int,
    *,
    dtype: DType | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """`steps` evenly spaced values from `start` to `end`, both included."""
    steps, dtype = count_of("linspace", steps), dtype_of("linspace", dtype, dtypes.float32)
    first, last = as_number("linspace", start), as_number("linspace", end)
    if dtype.kind == "int":
        return tensor(_exact_linspace(first, last, steps), dtype=dtype, device=device, requires_grad=requires_grad)
    stride = (last - first) / (steps - 1) if steps > 1 else 0
    places = arange(steps, dtype=dtypes.promote(dtype, dtypes.float32), device=device)
    # Each half is measured from its own end, so both ends are exact.
    values = (places * stride + first).where(places < max(steps // 2, 1), (places - (steps - 1)) * stride + last)
    return values.to(dtype).requires_grad_(requires_grad)


def _exact_linspace(start: Number, end: Number, steps: int) -> NDArray[np.float64]:
    """For an integer result, which float32 would round. As in PyTorch, the ends lose their fractions first."""
    first, last, places = float(int(start)), float(int(end)), np.arange(steps)
    stride = (last - first) / max(steps - 1, 1)
    return np.where(places < max(steps // 2, 1), first + places * stride, last - (steps - 1 - places) * stride)


def logspace(
    start: float,
    end: float,
    steps: int,
    base: float = 10.0,
    *,
    dtype: DType | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """`base` to the powers `linspace(start, end, steps)`."""
    steps, dtype = count_of("logspace", steps), dtype_of("logspace", dtype, dtypes.float32)
    if dtype.kind != "int":
        exponents = linspace(start, end, steps, dtype=dtypes.promote(dtype, dtypes.float32), device=device)
        return (base**exponents).to(dtype).requires_grad_(requires_grad)
    first, last, base = (as_number("logspace", value) for value in (start, end, base))
    with np.errstate(all="ignore"):
        powers = float(base) ** _exact_linspace(first, last, steps)
    return tensor(powers, dtype=dtype, device=device, requires_grad=requires_grad)


def eye(
    n: int,
    m: int | None = None,
    *,
    dtype: DType | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """An `n` by `m` matrix with ones on its diagonal."""
    shape = shape_of("eye", [n, n if m is None else m])
    diagonal = build.binary(Op.EQ, positions(shape, 0), positions(shape, 1))
    return made(build.cast(diagonal, dtype_of("eye", dtype, dtypes.float32)), device, requires_grad)
