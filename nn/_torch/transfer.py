"""Copies between the device and the CPU, for any dtype and any strides."""

from __future__ import annotations

from contextlib import suppress

import numpy as np
import torch

import lazygrad as lg
from lazygrad import Tensor
from lazygrad.nn._torch import memory
from lazygrad.nn._torch.memory import THEIR_DTYPES, Memory, Storage, is_ours, our_dtype


def uploaded(tensor: torch.Tensor, device: lg.device | str | None = None) -> Tensor:
    """A CPU tensor as one of ours."""
    dtype, tensor = our_dtype(tensor.dtype), tensor.detach()
    if not tensor.ndim and dtype is not lg.float64:
        return lg.full((), tensor.item(), dtype=dtype, device=device)  # a kernel's parameter, which needs no upload
    bits = tensor.resolve_neg().view(torch.int16 if dtype is lg.bfloat16 else tensor.dtype)
    array = np.from_dlpack(bits).view(dtype.storage)  # `numpy()` would forbid any later `resize_`
    return lg.tensor(array, dtype=dtype, device=device)


def downloaded(value: Tensor) -> torch.Tensor:
    """One of our tensors on the CPU."""
    array = value.numpy()
    if value.dtype is lg.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _seen_as(words: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """The view of a storage's copy on the CPU that `tensor` is of the storage itself."""
    view = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return view.set_(words.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())


def _with_signs(values: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """PyTorch conjugates and negates a view by setting a flag on it."""
    values = values.conj() if tensor.is_conj() else values
    return values._neg_view() if tensor.is_neg() else values


def to_cpu(tensor: torch.Tensor) -> torch.Tensor:
    try:
        values = downloaded(memory.value_of(tensor))
    except NotImplementedError:
        values = _seen_as(downloaded(tensor.untyped_storage().memory.flat()), tensor)
    return _with_signs(values, tensor)


def _pairs(tensor: torch.Tensor) -> Tensor:
    """The real and imaginary part of each element, along a new last dimension."""
    if not tensor.is_complex():
        real = memory.value_of(tensor)
        return lg.stack([real, lg.zeros_like(real)], -1)
    if not tensor.is_conj():
        return memory.value_of(torch.view_as_real(tensor))
    real, imaginary = memory.value_of(torch.view_as_real(tensor.conj())).unbind(-1)
    return lg.stack([real, -imaginary], -1)


def copy(target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    """`target.copy_(source)`, where one of them or both are on the device."""
    if not isinstance(source, torch.Tensor):  # PyTorch hands over a number that it has wrapped as a number
        source = torch.tensor(source, dtype=target.dtype, device="cpu")
    if not is_ours(target):
        return target.copy_(to_cpu(source))
    held = target.untyped_storage().memory
    if source.is_meta:
        raise NotImplementedError("cannot copy from a meta tensor, which has no values: use to_empty()")
    if not (target.is_neg() or source.is_neg()):
        with suppress(NotImplementedError):
            if is_ours(source) and target.is_complex() and not target.is_conj():
                memory.write(torch.view_as_real(target), _pairs(source))
            elif is_ours(source):
                memory.write(target, memory.value_of(source))
            else:
                our_dtype(target.dtype)
                memory.write(target, uploaded(source.cpu().to(target.dtype), held.value.device))
            return target
    words = downloaded(held.flat())
    _with_signs(_seen_as(words, target), target).copy_(to_cpu(source) if is_ours(source) else source)
    held.flat().copy_(uploaded(words, held.value.device))
    return target


def restored(storage: torch.UntypedStorage) -> Storage:
    """A storage from a file. Its dtype is not known yet, so its bytes stay on the host."""
    raw = Memory(uploaded(torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage), "numpy"))
    raw.is_raw = True
    return memory.storage_of(raw)


def settle(raw: Memory, dtype: torch.dtype, shape: tuple[int, ...]) -> None:
    """Move a restored storage to the device, as its first tensor sees it."""
    word = THEIR_DTYPES[memory.blank_words(0, dtype).dtype]
    words = downloaded(raw.value).view(word) if raw.shape[0] else torch.empty(0, dtype=word, device="cpu")
    raw.hold(uploaded(words.view(shape) if words.numel() == torch.Size(shape).numel() else words))
