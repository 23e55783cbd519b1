"""What scripts call to ask for a CUDA device, as with `torch.cuda`. Most want `get_default_device()` instead."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from lazygrad._absent import missing
from lazygrad.functions.generator import default_generator
from lazygrad.runtime.devices import Device, backend_module, current_card, set_default_device, synchronize

if TYPE_CHECKING:
    from lazygrad.cuda import amp

__all__ = [
    "amp", "current_device", "device_count", "empty_cache", "is_available", "is_bf16_supported", "manual_seed",
    "manual_seed_all", "set_device", "synchronize",
]  # fmt: skip


def device_count() -> int:
    """The number of "cuda" devices. A GPU that is reached through wgpu is not one."""
    try:
        return len(backend_module(Device("cuda").type).list_devices())
    except RuntimeError:
        return 0


def is_available() -> bool:
    """Whether `device="cuda"` works."""
    return device_count() > 0


def is_bf16_supported(including_emulation: bool = True) -> bool:
    """Whether bfloat16 works, which it does on every device. Without `including_emulation`, on CUDA's tensor cores."""
    if including_emulation or not is_available():
        return including_emulation
    return "tensor-cores" in backend_module("cuda").list_devices()[current_device()].features


def set_device(device: int | str | Device) -> None:
    """Make that card the default device, and the one that `Tensor.cuda()` means. "cuda" still names the first."""
    set_default_device(Device("cuda", device) if isinstance(device, int) else device)


def current_device() -> int:
    """The number of the default device if that is a "cuda" one, and else 0."""
    return current_card().index


def manual_seed(seed: int) -> None:
    """The same as `lazygrad.manual_seed`: one generator serves every device."""
    default_generator.manual_seed(seed)


manual_seed_all = manual_seed


def empty_cache() -> None:
    """A hint, which is ignored: the pool of free buffers is bounded."""


def __getattr__(name: str) -> object:
    if name == "amp":  # it needs `nn`, which loads on first use
        return importlib.import_module(f"{__name__}.amp")
    raise AttributeError(missing(name, __name__))


def __dir__() -> list[str]:
    return __all__
