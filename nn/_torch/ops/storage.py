"""Making, viewing, resizing and copying tensors."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

import lazygrad as lg
from lazygrad import Tensor
from lazygrad.nn._torch import layouts, memory, transfer
from lazygrad.nn._torch.dispatch import KERNELS, Function, implement, implements, kernel, named, ours, store
from lazygrad.nn._torch.fallback import on_cpu
from lazygrad.nn._torch.layouts import Sizes
from lazygrad.nn._torch.memory import CPU_KEYS, NAME, OUR_DTYPES, Storage, holding, is_ours, our_dtype

# These only compute strides, so the CPU's kernels serve. PyTorch makes every other view from them.
for _op in map(named, ("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex")):
    KERNELS[_op] = partial(torch.library.get_kernel(_op, "CPU").call_boxed, CPU_KEYS)
KERNELS[named("is_set_to")] = partial(torch.library.get_kernel(named("is_set_to"), "CPU").call_boxed, CPU_KEYS)

kernel("copy_")(transfer.copy)
kernel("_copy_from")(lambda source, target, non_blocking=False: transfer.copy(target, source))
kernel("copy")(lambda target, source, non_blocking=False: target.clone().copy_(source))
implement("equal", lambda a, b: a.shape == b.shape and bool((a == b).all()))


@kernel("_local_scalar_dense")
def item(tensor: torch.Tensor) -> Any:
    return transfer.to_cpu(tensor).item()


def _strides(shape: Sizes, memory_format: torch.memory_format | None) -> Sizes:
    if memory_format in (None, torch.contiguous_format):
        return layouts.row_major(shape)
    return torch.empty(shape, device="meta", memory_format=memory_format).stride()


def _need_first(device: torch.device | None) -> None:
    if device is not None and device.index:
        raise RuntimeError(f"there is no {device}: {NAME}:0 is lazygrad's default device, whichever that is")


@kernel("empty_strided")
def empty_strided(
    size: Sequence[int], stride: Sequence[int], dtype: Any = None, layout: Any = None, device: Any = None, **hints: Any
) -> torch.Tensor:
    _need_first(device)
    if len(size) != len(stride) or min((*size, *stride), default=0) < 0:
        raise RuntimeError(f"cannot make a tensor of shape {tuple(size)} with strides {tuple(stride)}")
    return memory.empty(tuple(size), tuple(stride), dtype or torch.get_default_dtype())


@kernel("empty.memory_format")
def empty(size: Sequence[int], memory_format: Any = None, **options: Any) -> torch.Tensor:
    return empty_strided(size, _strides(tuple(size), memory_format), **options)


@kernel("full")
def full(size: Sequence[int], value: Any, dtype: Any = None, device: Any = None, **hints: Any) -> torch.Tensor:
    """PyTorch would fill an empty tensor, which takes twice as long."""
    number = torch.full((), value, dtype=dtype, device="cpu")  # by PyTorch's rules for dtypes and overflow
    if number.dtype not in OUR_DTYPES or min(size, default=0) < 0:
        return empty(size, dtype=number.dtype, device=device).fill_(value)
    _need_first(device)
    return holding(transfer.uploaded(number).expand(tuple(size)).clone())


@kernel("ones")
def ones(size: Sequence[int], dtype: Any = None, **options: Any) -> torch.Tensor:
    return full(size, 1, dtype or torch.get_default_dtype(), **options)


@kernel("zeros _efficientzerotensor")
def zeros(size: Sequence[int], **options: Any) -> torch.Tensor:
    return empty(size, **options)  # which holds zeros here


def _new(make: Function) -> Function:
    def new(like: torch.Tensor, *args: Any, dtype: Any = None, device: Any = None, **options: Any) -> torch.Tensor:
        return make(*args, dtype=dtype or like.dtype, device=device or like.device, **options)

    return new


for _name in ("full", "ones", "zeros"):
    kernel(f"new_{_name}")(_new(named(_name)))


def _strides_like(tensor: torch.Tensor, memory_format: torch.memory_format | None) -> Sizes:
    shape, strides = tuple(tensor.shape), tensor.stride()
    if memory_format not in (None, torch.preserve_format):
        return _strides(shape, memory_format)
    return strides if layouts.is_dense(shape, strides) else layouts.following(shape, ((shape, strides),))


@kernel("_to_copy clone")
def converted(
    tensor: torch.Tensor,
    dtype: Any = None,
    layout: Any = None,
    device: Any = None,
    memory_format: Any = None,
    **hints: Any,
) -> torch.Tensor:
    if isinstance(tensor, torch.nn.parameter.UninitializedTensorMixin):  # a lazy layer's, which hides its shape
        tensor = tensor.data
    if layout not in (None, torch.strided) or tensor.layout is not torch.strided:
        raise NotImplementedError(f"the {NAME} device has only dense tensors")
    dtype, strides = dtype or tensor.dtype, _strides_like(tensor, memory_format)
    held = getattr(tensor.untyped_storage(), "memory", None)
    stays = held is not None and (device is None or (device.type == NAME and not device.index))
    if held and stays and held.dtype is tensor.dtype and dtype in OUR_DTYPES and not tensor.is_neg():
        return holding(memory.read(held, tensor).to(OUR_DTYPES[dtype], copy=True), strides)
    result = torch.empty_strided(tensor.shape, strides, dtype=dtype, device=device or tensor.device)
    return result if result.is_meta else result.copy_(tensor)


@kernel("_has_compatible_shallow_copy_type")
def may_take_data(tensor: torch.Tensor, source: torch.Tensor) -> bool:
    """With this `Module.to` keeps each parameter, and so tied weights stay tied."""
    with torch._C.DisableTorchFunctionSubclass():  # the parameter of a lazy layer answers almost nothing
        return _is_dense(tensor) and _is_dense(source)


def _is_dense(tensor: torch.Tensor) -> bool:
    is_wrapper = torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)
    is_special = tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested or is_wrapper
    return (is_ours(tensor) or tensor.is_cpu or tensor.is_cuda) and not is_special


def _with_room(storage: Storage, nbytes: int) -> Storage:
    """A storage of at least that size. It shares its memory with the old one, which tensors may still use."""
    if nbytes <= storage.nbytes():
        return storage
    held = storage.memory
    missing = -(-nbytes // held.dtype.itemsize) - held.value.numel()
    if missing > 0:
        held.hold(lg.cat([held.flat(), held.value.new_zeros(missing)]))
    return memory.storage_of(held)


@kernel("set_.source_Storage_storage_offset")
def set_(tensor: torch.Tensor, storage: Any, offset: int, size: Sequence[int], stride: Sequence[int] = ()) -> Any:
    if not is_ours(tensor) or not isinstance(storage, Storage):
        raise RuntimeError(f"set_: the tensor is on {tensor.device}, and the storage on {storage.device}")
    shape = tuple(size)
    strides = tuple(stride) or layouts.row_major(shape)
    if storage.memory.is_raw:
        transfer.settle(storage.memory, tensor.dtype, shape)
    count = layouts.extent(shape, strides)
    return memory.place(
        tensor, _with_room(storage, count and (offset + count) * tensor.itemsize), offset, shape, strides
    )


@kernel("set_.source_Storage")
def set_storage(tensor: torch.Tensor, storage: Any) -> torch.Tensor:
    return set_(tensor, storage, 0, (storage.nbytes() // tensor.itemsize,))


@kernel("set_.source_Tensor set_")
def set_tensor(tensor: torch.Tensor, source: torch.Tensor | None = None) -> torch.Tensor:
    source = tensor.new_empty(0) if source is None else source
    return set_(tensor, source.untyped_storage(), source.storage_offset(), source.shape, source.stride())


@kernel("resize_")
def resize_(tensor: torch.Tensor, size: Sequence[int], memory_format: Any = None) -> torch.Tensor:
    shape, storage = tuple(size), tensor.untyped_storage()
    if min(shape, default=0) < 0:
        raise RuntimeError(f"resize_: {shape} has a negative size")
    if shape == tensor.shape and memory_format is None:
        return tensor
    strides, held = _strides(shape, memory_format), storage.memory
    if not held.value.numel() and not tensor.storage_offset() and held.dtype is tensor.dtype:
        held.hold(held.value.new_zeros(shape), strides)  # as for `out=`, which gets its natural shape this way
    return set_(tensor, storage, tensor.storage_offset(), shape, strides)


@kernel("fill_.Scalar fill_.Tensor zero_")
def fill_(tensor: torch.Tensor, value: Any = 0) -> torch.Tensor:
    target = tensor
    if 0 in tensor.stride():  # one value may be written to elements that overlap
        shape = [size if stride else min(size, 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
        target = tensor.as_strided(shape, tensor.stride())
    if isinstance(value, torch.Tensor):
        if value.ndim:
            raise RuntimeError(f"fill_: needs a number or a 0-d tensor, not shape {tuple(value.shape)}")
        transfer.copy(target, value)
    elif type(value) is int and value == 0 and tensor.dtype is tensor.untyped_storage().memory.dtype:
        memory.write(target, lg.zeros((), dtype=OUR_DTYPES[tensor.dtype]))
    else:
        transfer.copy(target, torch.full((), value, dtype=tensor.dtype, device="cpu"))
    return tensor


@implements("arange.default arange.start arange.start_step")
def arange(*bounds: float, dtype: lg.dtype | None = None, device: Any = None, **hints: Any) -> Tensor:
    """PyTorch would resize and fill an empty tensor, and masks and positions need several ranges at each step."""
    _need_first(device)
    is_whole = not any(isinstance(bound, float) for bound in bounds)
    return lg.arange(*bounds, dtype=dtype or (lg.int64 if is_whole else our_dtype(torch.get_default_dtype())))


def _range(name: str, make: Any) -> None:
    op = named(name)

    def fill(*args: Any, out: torch.Tensor) -> torch.Tensor:
        try:
            values = make(*map(ours, args), dtype=our_dtype(out.dtype))
        except NotImplementedError:
            return on_cpu(op, args, {"out": out})
        shape = tuple(out.shape if out.numel() == values.numel() and values.ndim == 1 else values.shape)
        store(name, out.resize_(shape), values.view(shape))
        return out

    KERNELS[op] = fill


_range("arange.start_out", lg.arange)
_range("linspace.out", lg.linspace)
_range("logspace.out", lg.logspace)
_range("eye.out", lg.eye)
_range("eye.m_out", lg.eye)
implement("tril_indices.default", lambda *sizes, dtype=None, **place: lg.tril_indices(*sizes, dtype=dtype or lg.int64))
implement("triu_indices.default", lambda *sizes, dtype=None, **place: lg.triu_indices(*sizes, dtype=dtype or lg.int64))
