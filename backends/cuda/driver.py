"""NVIDIA's driver, through cuda-bindings: finding it, checking every call, and describing its devices."""

from __future__ import annotations

import importlib
import os
from functools import cache
from typing import Any

from lazygrad.codegen.target import Limits
from lazygrad.runtime.devices import AFTER_FORK

INSTALL = 'pip install ".[cuda]" in a clone of lazygrad'
OLDEST_DRIVER, OLDEST_CAPABILITY, TENSOR_CORES, HOPPER = 13_000, 75, 80, 90
_OUT_OF_MEMORY, _NO_DEVICE, _NOT_READY = 2, 100, 600
# The errors that every later call gives too: of the memory, a kernel that faults or meets the watchdog, and a process
# that the MPS server has cut off.
_STICKY = {214, 226, 700, 702, 709, 710, 714, 715, 716, 717, 718, 719, 721, 810}
_PTX_REFUSED = {218, 221, 222, 223}  # only a card that NVRTC does not know is given PTX
_NEWER_NVRTC = "This GPU is newer than NVRTC: run pip install --upgrade nvidia-cuda-nvrtc, or use BACKEND=wgpu"
LOST = "the device was lost: {}. Its tensors are gone, and only a new process can use it again"
_NO_CARD = "the NVIDIA driver finds no GPU: check nvidia-smi and CUDA_VISIBLE_DEVICES, or use BACKEND=wgpu"


_forked = False


def bindings(name: str) -> Any:
    try:
        return importlib.import_module(f"cuda.bindings.{name}")
    except ImportError:
        raise RuntimeError(f"the cuda extra is not installed: {INSTALL}") from None


def call(function: Any, *args: Any) -> Any:
    """The result of a driver function. A failure is a MemoryError if the device is full, or else a RuntimeError."""
    answer = function(*args)
    if answer[0]:
        raise _failure(function, answer[0])
    return answer[-1]


def is_ready(query: Any, handle: Any) -> bool:
    """Ask `cuStreamQuery` or `cuEventQuery`."""
    status = query(handle)[0]
    if status and status != _NOT_READY:
        raise _failure(query, status)
    return not status


def _failure(function: Any, status: Any) -> Exception:
    description = (bindings("driver").cuGetErrorString(status)[1] or b"").decode()
    message = f"{function.__name__} failed with {status.name}: {description}"
    if status == _OUT_OF_MEMORY:
        return MemoryError(message)
    if status in _PTX_REFUSED:
        return RuntimeError(f"{message}. {_NEWER_NVRTC}")
    return RuntimeError(LOST.format(message) if status in _STICKY else message)


def _note_fork() -> None:
    global _forked
    _forked = True


def check_process() -> None:
    if _forked:
        raise RuntimeError(AFTER_FORK)


@cache
def load() -> Any:
    """The driver's module, ready for use. It raises a RuntimeError that says what is missing."""
    cuda = bindings("driver")
    try:
        number = call(cuda.cuDriverGetVersion)
    except (RuntimeError, OSError):
        raise RuntimeError(
            "no NVIDIA driver is installed: install release 580 or newer from NVIDIA, or use BACKEND=wgpu"
        ) from None
    if number < OLDEST_DRIVER:
        raise RuntimeError(
            f"the NVIDIA driver supports CUDA {_dotted(number)}, and 13.0 is needed: "
            "install release 580 or newer, or use BACKEND=wgpu"
        )
    if cuda.cuInit(0)[0] == _NO_DEVICE:
        raise RuntimeError(_NO_CARD)
    call(cuda.cuInit, 0)
    if not call(cuda.cuDeviceGetCount):
        raise RuntimeError(_NO_CARD)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_note_fork)
    return cuda


def _dotted(number: int) -> str:
    return f"{number // 1000}.{number % 1000 // 10}"


def version() -> str:
    """The newest CUDA that the driver supports."""
    return _dotted(call(load().cuDriverGetVersion))


def count() -> int:
    check_process()
    return int(call(load().cuDeviceGetCount))


def compiler_limits(capability: int, units: int, shared_bytes: int) -> Limits:
    return Limits(
        bindings=64,
        binding_bytes=1 << 40,
        buffer_bytes=1 << 40,
        shared_bytes=48 << 10,
        threads=1024,
        subgroup=32,
        is_shader=False,
        float64=True,
        units=units,
        matrix_bytes=shared_bytes if capability >= TENSOR_CORES else 0,
        matrix_threads=128 if capability == HOPPER else 32,
    )


class Card:
    """One GPU. Asking about it creates no context, and so takes none of its memory."""

    def __init__(self, index: int) -> None:
        cuda = load()
        self.handle = call(cuda.cuDeviceGet, index)
        self.name: str = call(cuda.cuDeviceGetName, 256, self.handle).split(b"\0")[0].decode()
        self.memory = int(call(cuda.cuDeviceTotalMem, self.handle))
        self.capability = 10 * self._ask("COMPUTE_CAPABILITY_MAJOR") + self._ask("COMPUTE_CAPABILITY_MINOR")
        self.is_integrated = bool(self._ask("INTEGRATED"))
        shared_bytes = self._ask("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self.limits = compiler_limits(self.capability, self._ask("MULTIPROCESSOR_COUNT"), shared_bytes)

    def _ask(self, name: str) -> int:
        cuda = load()
        attribute = getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(call(cuda.cuDeviceGetAttribute, attribute, self.handle))
