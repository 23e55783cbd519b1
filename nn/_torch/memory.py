"""The tensor of ours behind each of PyTorch's storages, and reading and writing it through PyTorch's tensors.

A dtype that we lack is held as raw words, and so can be moved and viewed. To read it, or to read a storage as another
dtype than it was made with, raises NotImplementedError, which sends the op to the CPU.
"""

from __future__ import annotations

import threading
import weakref
from math import prod
from typing import Any, NoReturn

import torch

import lazygrad as lg
from lazygrad import Tensor
from lazygrad.nn._torch import layouts
from lazygrad.nn._torch.layouts import Sizes, row_major, steps_to

NAME = "wgpu"
torch.utils.rename_privateuse1_backend(NAME)
DEVICE = torch.device(NAME, 0)

_NAMES = ("bool", "uint8", "int8", "int32", "uint32", "int64", "float16", "bfloat16", "float32", "float64")
OUR_DTYPES: dict[torch.dtype, lg.dtype] = {getattr(torch, name): getattr(lg, name) for name in _NAMES}
THEIR_DTYPES = {ours: theirs for theirs, ours in OUR_DTYPES.items()}

# Libraries tell tied weights by `data_ptr`, so each storage gets addresses of its own. None of them can be mapped.
_next_address = 1 << 62

CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_cpu_set = torch.library.get_kernel(torch.ops.aten.set_.source_Storage_storage_offset, "CPU").call_boxed
_new_tensor = torch._C._acc.create_empty_tensor
_new_storage = torch._C._construct_storage_from_data_pointer


class _Changes(threading.local):
    memories: list[weakref.ref[Memory]] | None = None  # while a backward pass runs: those made or written


changes = _Changes()


class Memory:
    """A storage's elements: `value`, as if it lay in memory with `strides`, which leave no gaps."""

    __slots__ = ("__weakref__", "dtype", "is_raw", "shape", "strides", "tape", "value")

    def __init__(self, value: Tensor, strides: Sizes | None = None) -> None:
        self.hold(value, strides)
        self.tape: Any = None  # what an op that is kept whole needs for its gradient
        if changes.memories is not None:
            changes.memories.append(weakref.ref(self))

    def hold(self, value: Tensor, strides: Sizes | None = None) -> None:
        self.value, self.dtype = value, THEIR_DTYPES[value.dtype]
        self.shape = shape = tuple(value.shape)
        self.strides = strides or row_major(shape)
        self.is_raw = False  # whether it is bytes on the host, which the first tensor on it will give a dtype

    def flat(self) -> Tensor:
        """A view of the elements in the order of their addresses."""
        return self.value.permute(layouts.outermost_first(self.strides)).view(self.value.numel())


class Storage(torch.UntypedStorage):
    """Its methods replace those that would allocate in C++, which a device in Python cannot."""

    memory: Memory

    def _as_tensor(self) -> torch.Tensor:
        return tensor_on(self, self.memory.dtype, (self.nbytes() // self.memory.dtype.itemsize,), (1,))

    def clone(self) -> Storage:
        return storage_of(Memory(self.memory.value.clone(), self.memory.strides))

    def cpu(self) -> torch.UntypedStorage:
        return self._as_tensor().cpu().untyped_storage()

    def copy_(self, source: torch.UntypedStorage, non_blocking: bool = False) -> Storage:
        self._as_tensor().copy_(torch.empty(0, dtype=self.memory.dtype, device="cpu").set_(source.cpu()))
        return self

    def _write_file(self, *args: Any) -> None:
        self.cpu()._write_file(*args)

    def _set_from_file(self, *args: Any) -> Storage:
        return self.copy_(torch.UntypedStorage(self.nbytes())._set_from_file(*args))

    def tolist(self) -> list[int]:
        return self.cpu().tolist()

    def __getitem__(self, index: Any) -> Any:
        return self.cpu()[index]

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"a storage on {NAME} can be changed only through a tensor")

    __setitem__ = fill_ = resize_ = new = byteswap = _byteswap = _refuse


def storage_of(memory: Memory) -> Storage:
    global _next_address
    nbytes = prod(memory.shape) * memory.dtype.itemsize
    address, _next_address = _next_address, _next_address + (nbytes | 511) + 1
    storage = _new_storage(address, DEVICE, nbytes)
    storage.__class__ = Storage
    storage.memory = memory
    return storage


def place(tensor: torch.Tensor, storage: Storage, offset: int, shape: Sizes, strides: Sizes) -> torch.Tensor:
    """Make `tensor` a view of `storage`. The CPU's kernel does so without a look at the elements."""
    return _cpu_set(CPU_KEYS, tensor, storage, offset, shape, strides)


def tensor_on(storage: Storage, dtype: torch.dtype, shape: Sizes, strides: Sizes) -> torch.Tensor:
    return _cpu_set(CPU_KEYS, _new_tensor((0,), dtype), storage, 0, shape, strides)


def holding(value: Tensor, strides: Sizes | None = None) -> torch.Tensor:
    """A new tensor of PyTorch's, whose storage is `value` itself."""
    memory = Memory(value, strides)
    return tensor_on(storage_of(memory), memory.dtype, memory.shape, memory.strides)


def blank_words(count: int, dtype: torch.dtype) -> Tensor:
    """Room for `count` elements of any dtype. The parts of complex numbers are floats, so `view_as_real` is free."""
    word = OUR_DTYPES.get(dtype.to_real() if dtype.is_complex else dtype, lg.uint8)
    return lg.zeros(count * dtype.itemsize // word.itemsize, dtype=word)


def empty(shape: Sizes, strides: Sizes, dtype: torch.dtype) -> torch.Tensor:
    if dtype in OUR_DTYPES and layouts.is_dense(shape, strides):
        return holding(lg.zeros(shape, dtype=OUR_DTYPES[dtype]), strides)
    words = blank_words(layouts.extent(shape, strides), dtype)
    return tensor_on(storage_of(Memory(words)), dtype, shape, strides)


def is_ours(tensor: torch.Tensor) -> bool:
    return tensor.device == DEVICE  # several times quicker than a look at its type


def our_dtype(dtype: torch.dtype) -> lg.dtype:
    if dtype not in OUR_DTYPES:
        raise NotImplementedError(f"lazygrad has no {dtype}")
    return OUR_DTYPES[dtype]


def _view(memory: Memory, tensor: torch.Tensor) -> Tensor | None:
    """Our view of the elements of `tensor`, if there is one."""
    if tensor.dtype is not memory.dtype:
        raise NotImplementedError(f"lazygrad cannot see {memory.dtype} as {tensor.dtype}")
    value, shape, strides = memory.value, tensor.shape, tensor.stride()
    if shape == memory.shape and strides == memory.strides:
        return value
    if 0 in shape:
        return value.new_zeros(tuple(shape))
    steps = steps_to(memory.shape, memory.strides, tuple(shape), strides, tensor.storage_offset())
    if steps is None:
        return None
    for step in steps:
        value = step(value)
    return value


def _addresses(memory: Memory, tensor: torch.Tensor) -> Tensor:
    return layouts.addresses(tensor.shape, tensor.stride(), tensor.storage_offset(), memory.value.device)


def read(memory: Memory, tensor: torch.Tensor) -> Tensor:
    """The elements of `tensor`, which lies in `memory`. It may be a view or a copy."""
    if tensor.dtype is not memory.dtype and tensor.dtype.itemsize == memory.dtype.itemsize >= 4:
        memory = Memory(memory.value.view(our_dtype(tensor.dtype)), memory.strides)
    view = _view(memory, tensor)
    return memory.flat()[_addresses(memory, tensor)] if view is None else view


def value_of(tensor: torch.Tensor) -> Tensor:
    return read(tensor.untyped_storage().memory, tensor)


def write(tensor: torch.Tensor, value: Tensor) -> None:
    """`value` is broadcast and cast to fit."""
    memory = tensor.untyped_storage().memory
    view = _view(memory, tensor)
    if changes.memories is not None:
        changes.memories.append(weakref.ref(memory))
    if view is not None:
        view.copy_(value)
    elif any(size > 1 and not stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)):
        raise RuntimeError("cannot write to a view whose elements overlap, as those from expand do: clone() it first")
    else:
        memory.flat()[_addresses(memory, tensor)] = value.to(memory.value.dtype).expand(tuple(tensor.shape))


def shared(tensor: torch.Tensor) -> Tensor:
    """Our view of the elements of `tensor`, for `from_torch`."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"from_torch: expected a PyTorch tensor, not {type(tensor).__name__}")
    if not is_ours(tensor):
        raise RuntimeError(f"from_torch: the tensor is on {tensor.device}: move it with .to(lazygrad.torch_device())")
    our_dtype(tensor.dtype)
    view = None if tensor.is_neg() else _view(tensor.untyped_storage().memory, tensor)
    if view is None:
        raise RuntimeError(f"from_torch: cannot share elements with the strides {tensor.stride()}: clone() it first")
    return view.detach()
