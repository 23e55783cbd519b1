"""Moving a tensor to another device or dtype."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from lazygrad.ops.dtypes import DType
from lazygrad.runtime.compute import upload
from lazygrad.runtime.devices import Device, current_card, resolve
from lazygrad.tensor.arguments import dtype_of, need_tensor
from lazygrad.tensor.core import Tensor, record, wrap
from lazygrad.tensor.hints import note_moved
from lazygrad.tensor.host import stored_values
from lazygrad.tensor.promotion import cast


def _moved(tensor: Tensor, device: Device) -> Tensor:
    source = tensor._cell.device
    node = upload(stored_values(tensor), tensor._dtype, device)
    result = wrap(node, device)
    note_moved(tensor, result)
    return record(result, (tensor, _moved, source))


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
    if device is None:
        device = current_card()
    return to(self, device if isinstance(device, (str, Device)) else Device("cuda", device))


def pin_memory(self: Tensor) -> Tensor:
    """The tensor itself: pinning is a speed hint, and is ignored."""
    return self


def type_as(self: Tensor, other: Tensor) -> Tensor:
    """The tensor with the dtype and device of `other`."""
    need_tensor("type_as", other)
    return to(self, other)


def caster(dtype: DType) -> Callable[[Tensor], Tensor]:
    def convert(self: Tensor) -> Tensor:
        return cast(self, dtype)

    convert.__doc__ = f"The tensor as {dtype.name}."
    return convert
