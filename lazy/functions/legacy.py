"""`LongTensor` and its kin, with which older scripts make, cast and test tensors."""

from __future__ import annotations

from typing import Any

from lazygrad.functions.creation import empty, tensor
from lazygrad.ops import dtypes
from lazygrad.ops.dtypes import DType
from lazygrad.tensor.arguments import DeviceLike, need_tensor
from lazygrad.tensor.conversion import to
from lazygrad.tensor.core import Tensor
from lazygrad.tensor.size import Size

__all__ = ["BoolTensor", "ByteTensor", "DoubleTensor", "FloatTensor", "HalfTensor", "IntTensor", "LongTensor"]


class TensorType:
    def __init__(self, dtype: DType) -> None:
        self._dtype = dtype
        self.__doc__ = f"A tensor of {dtype.name}, from data or from sizes. It also serves `isinstance` and `type`."

    def __call__(self, *args: Any, device: DeviceLike = None) -> Tensor:
        if len(args) == 1 and not isinstance(args[0], Size) and hasattr(args[0], "__len__"):
            return tensor(args[0], dtype=self._dtype, device=device)
        return empty(*args or (0,), dtype=self._dtype, device=device)

    def __instancecheck__(self, value: object) -> bool:
        return isinstance(value, Tensor) and value._dtype is self._dtype


BoolTensor = TensorType(dtypes.bool_)
ByteTensor = TensorType(dtypes.uint8)
DoubleTensor = TensorType(dtypes.float64)
FloatTensor = TensorType(dtypes.float32)
HalfTensor = TensorType(dtypes.float16)
IntTensor = TensorType(dtypes.int32)
LongTensor = TensorType(dtypes.int64)


def type_(self: Tensor, dtype: DType | TensorType | None = None, non_blocking: bool = False) -> Tensor:
    """The tensor in `dtype`, which may also be a type such as `LongTensor`."""
    if dtype is None:
        raise TypeError("type: needs a dtype to cast to; to learn a tensor's own, read its dtype attribute")
    return to(self, dtype=dtype._dtype if isinstance(dtype, TensorType) else dtype)


def new(self: Tensor, *args: Any, device: DeviceLike = None) -> Tensor:
    """A tensor with this one's dtype and device, from data or from sizes."""
    return TensorType(self._dtype)(*args, device=self.device if device is None else device)


def Variable(data: Tensor, requires_grad: bool = False) -> Tensor:
    """`data.detach().requires_grad_(requires_grad)`, as older scripts write it."""
    need_tensor("Variable", data)
    return data.detach().requires_grad_(requires_grad)
