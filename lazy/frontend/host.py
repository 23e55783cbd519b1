"""Moving values to the host, between devices and between dtypes."""

from __future__ import annotations

import copy
import reprlib
from collections.abc import Callable, Iterator
from math import prod
from typing import Any, TypeVar, overload

import numpy as np
from numpy.typing import NDArray

from lazygrad.frontend.arguments import axis_of, dtype_of, need_tensor
from lazygrad.frontend.legacy import TensorType
from lazygrad.frontend.promotion import cast
from lazygrad.frontend.size import Size
from lazygrad.frontend.tensor import Tensor, record, wrap
from lazygrad.ops import dtypes
from lazygrad.ops.dtypes import DType
from lazygrad.runtime.cell import read_to_host, realize_cells
from lazygrad.runtime.compute import upload
from lazygrad.runtime.devices import Device, resolve

_HOST_DTYPES = {dtypes.int64: np.int64, dtypes.float64: np.float64}
_PICKLE_VERSION = 1

Subclass = TypeVar("Subclass", bound=Tensor)


def realize(*tensors: Tensor) -> None:
    """Compute these now, in one plan. It starts the work and does not wait for it."""
    for tensor in tensors:
        need_tensor("realize", tensor)
    realize_cells([tensor._cell for tensor in tensors])


def realize_one(self: Tensor) -> Tensor:
    """Compute it now. It starts the work and does not wait for it."""
    realize_cells([self._cell])
    return self


def numpy(self: Tensor, *, force: bool = False) -> NDArray[Any]:
    """A copy of the values. It works on any tensor, so `force` changes nothing."""
    array = read_to_host(self._node(), self._cell.device)
    return array.astype(_HOST_DTYPES[self._dtype]) if self._dtype in _HOST_DTYPES else array


def tolist(self: Tensor) -> Any:
    """The values as nested lists of Python numbers."""
    array = read_to_host(self._node(), self._cell.device)
    return (array.astype(np.float32) if self._dtype is dtypes.bfloat16 else array).tolist()


def item(self: Tensor) -> Any:
    """The only element, as a Python number."""
    if prod(self._shape) != 1:
        raise RuntimeError(f"item: a tensor of shape {self._shape} has {prod(self._shape)} elements, not one")
    value = read_to_host(self._node(), self._cell.device).item()
    return float(value) if self._dtype.is_floating_point else value


def as_array(self: Tensor, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
    if copy is False:
        raise ValueError("a tensor cannot be read as an array without a copy")
    return np.asarray(numpy(self), dtype)


def as_bool(self: Tensor) -> bool:
    if prod(self._shape) != 1:
        raise RuntimeError(f"the truth of a tensor of shape {self._shape} is ambiguous: use any() or all()")
    return bool(item(self))


def _only_element(self: Tensor) -> Any:
    if prod(self._shape) != 1:
        raise ValueError(f"only a tensor with one element converts to a Python number, not shape {self._shape}")
    return item(self)


def as_float(self: Tensor) -> float:
    return float(_only_element(self))


def as_int(self: Tensor) -> int:
    return int(_only_element(self))


def as_index(self: Tensor) -> int:
    if self._dtype.is_floating_point or prod(self._shape) != 1:
        raise TypeError(f"only an integer tensor with one element is an index, not {self._dtype.name} {self._shape}")
    return int(item(self))


def length(self: Tensor) -> int:
    if not self._shape:
        raise TypeError("a 0-d tensor has no len()")
    return self._shape[0]


def iterate(self: Tensor) -> Iterator[Tensor]:
    if not self._shape:
        raise TypeError("cannot iterate over a 0-d tensor")
    return iter(self.unbind())


def reverse(self: Tensor) -> Tensor:
    return self.flip(0)


def contains(self: Tensor, element: Any) -> bool:
    return bool(self.eq(element).any())


def dlpack(self: Tensor, **options: Any) -> Any:
    return numpy(self).__dlpack__(**options)


def dlpack_device(self: Tensor) -> tuple[int, int]:
    return 1, 0  # the host, where the exported copy lives


@overload
def size(self: Tensor, dim: None = None) -> Size: ...
@overload
def size(self: Tensor, dim: int) -> int: ...
def size(self: Tensor, dim: int | None = None) -> Size | int:
    """The shape, or the size of one dimension."""
    if dim is not None and not self._shape:
        raise IndexError(f"size: a 0-d tensor has no dimension {dim}")
    return Size(self._shape) if dim is None else self._shape[axis_of("size", dim, len(self._shape))]


def dim(self: Tensor) -> int:
    """The number of dimensions."""
    return len(self._shape)


def numel(input: Tensor) -> int:
    """The number of elements."""
    need_tensor("numel", input)
    return prod(input._shape)


def element_size(self: Tensor) -> int:
    """The bytes in which one element is stored."""
    return self._dtype.itemsize


def is_floating_point(input: Tensor) -> bool:
    """Whether the dtype is a floating point one."""
    need_tensor("is_floating_point", input)
    return input._dtype.is_floating_point


def is_complex(input: Tensor) -> bool:
    """Always False: there are no complex dtypes."""
    return False


def is_tensor(obj: object) -> bool:
    """Whether `obj` is a tensor."""
    return isinstance(obj, Tensor)


def _moved(tensor: Tensor, device: Device) -> Tensor:
    source = tensor._cell.device
    node = upload(read_to_host(tensor._node(), source), tensor._dtype, device)
    return record(wrap(node, device), (tensor, _moved, source))


def to(
    self: Tensor,
    *args: Any,
    device: str | Device | None = None,
    dtype: DType | None = None,
    non_blocking: bool = False,
    copy: bool = False,
    memory_format: object = None,
) -> Tensor:
    """The tensor on another device, in another dtype, or with both of another tensor's. Gradients flow back.

    It returns the tensor itself if nothing changes. `non_blocking` and `memory_format` are ignored speed hints.
    """
    flags = []
    for arg in args:
        if isinstance(arg, Tensor):
            device, dtype = arg._cell.device, arg._dtype
        elif isinstance(arg, (str, Device)):
            device = arg
        elif isinstance(arg, bool):
            flags.append(arg)
        elif arg is not None:
            dtype = arg
    result = cast(self, dtype_of("to", dtype, self._dtype))
    if device is not None and device is not self._cell.device and (target := resolve(device)) is not self._cell.device:
        result = _moved(result, target)
    return self.clone() if result is self and (copy or flags[1:] == [True]) else result


def cpu(self: Tensor) -> Tensor:
    """The tensor on the "numpy" device."""
    return to(self, "numpy")


def cuda(self: Tensor, device: str | Device | int | None = None, non_blocking: bool = False) -> Tensor:
    """The tensor on a "cuda" device."""
    return to(self, device if isinstance(device, (str, Device)) else Device("cuda", device))


def pin_memory(self: Tensor) -> Tensor:
    """The tensor itself: pinning is a speed hint, and is ignored."""
    return self


def type_(self: Tensor, dtype: DType | TensorType | None = None, non_blocking: bool = False) -> Tensor:
    """The tensor in `dtype`, which may also be a type such as `LongTensor`."""
    if dtype is None:
        raise TypeError("type: needs a dtype to cast to; to learn a tensor's own, read its dtype attribute")
    return to(self, dtype=dtype._dtype if isinstance(dtype, TensorType) else dtype)


def type_as(self: Tensor, other: Tensor) -> Tensor:
    """The tensor with the dtype and device of `other`."""
    need_tensor("type_as", other)
    return to(self, other)


def caster(dtype: DType) -> Callable[[Tensor], Tensor]:
    def convert(self: Tensor) -> Tensor:
        return cast(self, dtype)

    convert.__doc__ = f"The tensor as {dtype.name}."
    return convert


def _rebuild(cls: type[Subclass], data: Tensor, requires_grad: bool) -> Subclass:
    """An instance of any subclass, made without its constructor."""
    result = object.__new__(cls)
    result._share(data)
    result._grad = result._step = result._base = result._seen = None
    return result.requires_grad_(requires_grad)


def as_subclass(self: Tensor, cls: type[Subclass]) -> Subclass:
    """An instance of `cls` that shares these elements and this history. Ops on it give plain tensors."""
    if not (isinstance(cls, type) and issubclass(cls, Tensor)):
        raise TypeError(f"as_subclass: expected a subclass of Tensor, not {reprlib.repr(cls)}")
    result = _rebuild(cls, self, False)
    if self.requires_grad:
        alias = self.view(self._shape)
        result._share(alias)
        result._step, result._base, result._seen = alias._step, alias._base, alias._seen
    return result


def shallow_copy(self: Tensor) -> Tensor:
    result = _rebuild(type(self), self, self.requires_grad)
    result.__dict__.update(self.__dict__)
    return result


def deep_copy(self: Tensor, memo: dict[int, Any]) -> Tensor:
    if not self.is_leaf:
        raise RuntimeError("only leaf tensors can be deep-copied: use clone() or detach()")
    cell = self._cell
    if id(cell) not in memo:  # tensors that alias still do in the copy
        memo[id(cell)] = wrap(cell.read(), cell.device)._cell
        memo.setdefault(id(memo), []).append(cell)
    data = self.detach()
    data._cell = memo[id(cell)]
    result = _rebuild(type(self), data, self.requires_grad)
    memo[id(self)] = result
    result.grad = copy.deepcopy(self.grad, memo)
    result.__dict__.update(copy.deepcopy(self.__dict__, memo))
    return result


def reduce_for_pickle(self: Tensor) -> tuple[Any, ...]:
    array = read_to_host(self._node(), self._cell.device)
    fields = (type(self), array, self._dtype.name, str(self.device), self.requires_grad)
    return _unpickle, (_PICKLE_VERSION, *fields), self.__dict__ or None


def _unpickle(version: int, *fields: Any) -> Tensor:
    if version != _PICKLE_VERSION:
        raise RuntimeError("this tensor was pickled by a newer lazygrad: upgrade to read it")
    cls, array, dtype, name, requires_grad = fields
    device = resolve(name)
    result: Tensor = _rebuild(cls, wrap(upload(array, dtypes.by_name(dtype), device), device), requires_grad)
    return result
