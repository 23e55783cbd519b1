"""Reading a tensor on the host: its values, its sizes, and Python's protocols for both."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from lazygrad.ops import dtypes
from lazygrad.runtime.cell import read_to_host, realize_cells
from lazygrad.tensor.arguments import axis_of, need_tensor
from lazygrad.tensor.core import Tensor
from lazygrad.tensor.evaluation import before_read, note_memory
from lazygrad.tensor.frontend import unwrapped
from lazygrad.tensor.hints import hinted
from lazygrad.tensor.size import Size


def realize(*tensors: Tensor) -> None:
    """Compute these now, in one plan. It starts the work and does not wait for it."""
    tensors = tuple(map(unwrapped, tensors))
    for tensor in tensors:
        need_tensor("realize", tensor)
    realize_cells([tensor._cell for tensor in tensors])
    for tensor in tensors:
        note_memory(tensor._cell.device)


def realize_one(self: Tensor) -> Tensor:
    """Compute it now. It starts the work and does not wait for it."""
    realize(self)
    return self


def stored_values(tensor: Tensor) -> NDArray[Any]:
    before_read(tensor._cell)
    return read_to_host(tensor._node(), tensor._cell.device)


def numpy(self: Tensor, *, force: bool = False) -> NDArray[Any]:
    """A copy of the values. It works on any tensor, so `force` changes nothing."""
    return stored_values(self)


def tolist(self: Tensor) -> Any:
    """The values as nested lists of Python numbers."""
    array = stored_values(self)
    return (array.astype(np.float32) if self._dtype is dtypes.bfloat16 else array).tolist()


def item(self: Tensor) -> Any:
    """The only element, as a Python number."""
    if prod(self._shape) != 1:
        raise RuntimeError(f"item: a tensor of shape {self._shape} has {prod(self._shape)} elements, not one")
    value = stored_values(self).item()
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
        raise hinted(TypeError("a 0-d tensor has no len()"), self)
    return self._shape[0]


def iterate(self: Tensor) -> Iterator[Tensor]:
    if not self._shape:
        raise hinted(TypeError("cannot iterate over a 0-d tensor"), self)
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
        raise hinted(IndexError(f"size: a 0-d tensor has no dimension {dim}"), self)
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
