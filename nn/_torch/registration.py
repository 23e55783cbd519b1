"""Tells PyTorch of the device. This cannot be undone."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

import lazygrad as lg
from lazygrad import _internal
from lazygrad.nn._torch import autocast, autograd, fallback, ops, optimizers, patches, transfer  # noqa: F401
from lazygrad.nn._torch.dispatch import KERNELS, named
from lazygrad.nn._torch.dropout import native_dropout
from lazygrad.nn._torch.frontend import PyTorch
from lazygrad.nn._torch.memory import DEVICE, NAME

_libraries: list[torch.library.Library] = []  # a library takes its kernels with it when it is collected


class DeviceModule:
    """`torch.wgpu`, which answers as `torch.cuda` does."""

    _initialized = True  # or checkpointing would not rewind its random numbers

    def is_available(self) -> bool:
        return True

    is_initialized = is_bf16_supported = is_available

    def _is_in_bad_fork(self) -> bool:
        return False

    def device_count(self) -> int:
        return 1

    def current_device(self) -> int:
        return 0

    def set_device(self, device: Any) -> None:
        """There is only one."""

    def device(self, device: Any) -> Any:
        return nullcontext()

    def get_device_name(self, device: Any = None) -> str:
        return _internal.device_info(lg.get_default_device()).name

    def synchronize(self, device: Any = None) -> None:
        patches.synchronize()

    def empty_cache(self) -> None:
        _internal.release_memory(lg.get_default_device())

    def memory_allocated(self, device: Any = None) -> int:
        return lg.stats().bytes_live

    def max_memory_allocated(self, device: Any = None) -> int:
        return lg.stats().bytes_peak

    def reset_peak_memory_stats(self, device: Any = None) -> None:
        lg.reset_peak_memory_stats()

    def manual_seed(self, seed: int) -> None:
        lg.manual_seed(seed)

    manual_seed_all = manual_seed

    def initial_seed(self) -> int:
        return lg.initial_seed()

    def get_rng_state(self, device: Any = None) -> torch.Tensor:
        if not _internal.is_recording():
            return transfer.downloaded(lg.get_rng_state())
        state = torch.empty(0, dtype=torch.uint8, device="cpu")  # each replay will have another
        state.rewind = _internal.random_bookmark()
        return state

    def set_rng_state(self, new_state: torch.Tensor, device: Any = None) -> None:
        if hasattr(new_state, "rewind"):
            new_state.rewind()
        else:
            lg.set_rng_state(transfer.uploaded(new_state.cpu(), "numpy"))

    def get_amp_supported_dtype(self) -> list[torch.dtype]:
        return [torch.float16, torch.bfloat16]


def _register_kernels() -> None:
    aten, rest = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    _libraries.extend((aten, rest))
    for op, kernel in KERNELS.items():
        aten.impl(op, kernel, "PrivateUse1")
    rest.fallback(fallback.decomposed, "PrivateUse1")
    for op, kernel in autocast.kernels():
        aten.impl(op, kernel, "AutocastPrivateUse1")
    rest.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for whole in autograd.WHOLE_OPS:
        aten.impl(whole.op, whole, "PrivateUse1")
        aten.impl(whole.op, whole, "AutogradPrivateUse1")
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        aten.impl("native_dropout", native_dropout, key)
    # Pinning is a hint, and a `DataLoader` would ask this device for memory that only C++ can give.
    aten.impl("_pin_memory", lambda tensor, device=None: tensor.clone(), "CPU")
    shallow_copy = named("_has_compatible_shallow_copy_type")
    aten.impl(shallow_copy, KERNELS[shallow_copy], "AutogradPrivateUse1")


def _restore(storage: torch.UntypedStorage, location: str) -> Any:
    return transfer.restored(storage) if location.partition(":")[0] == NAME else None


def register() -> torch.device:
    _setup_privateuseone_for_python_backend(NAME, DeviceModule(), device_guard=autograd.DeviceGuard())
    _register_kernels()
    torch.serialization.register_package(0, lambda storage: None, _restore)
    register_optimizer_step_pre_hook(optimizers.before_step)
    register_optimizer_step_post_hook(optimizers.after_step)
    _internal.frontend.current = PyTorch()
    patches.apply()
    return DEVICE
