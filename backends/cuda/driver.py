"""NVIDIA's driver, through cuda-bindings: finding it, checking every call, and describing its devices."""

from __future__ import annotations

import importlib
from functools import cache
from typing import Any

from lazygrad.kernels.limits import Limits

INSTALL = 'pip install ".[cuda]" in a clone of lazygrad'
OLDEST_DRIVER, OLDEST_CAPABILITY, TENSOR_CORES, HOPPER = 13_000, 75, 80, 90
_OUT_OF_MEMORY, _NO_DEVICE = 2, 100
_NO_CARD = "the NVIDIA driver finds no GPU: check nvidia-smi and CUDA_VISIBLE_DEVICES, or use BACKEND=wgpu"


def bindings(name: str) -> Any:
    try:
        return importlib.import_module(f"cuda.bindings.{name}")
    except ImportError:
        raise RuntimeError(f"the cuda extra is not installed: {INSTALL}") from None


def call(function: Any, *args: Any) -> Any:
    """The result of a driver function. A failure is a MemoryError if the device is full, or else a RuntimeError."""
    answer = function(*args)
    if answer[0]:
        description = (bindings("driver").cuGetErrorString(answer[0])[1] or b"").decode()
        kind = MemoryError if answer[0] == _OUT_OF_MEMORY else RuntimeError
        raise kind(f"{function.__name__} failed with {answer[0].name}: {description}")
    return answer[-1]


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
    return cuda


def _dotted(number: int) -> str:
    return f"{number // 1000}.{number % 1000 // 10}"


def version() -> str:
    """The newest CUDA that the driver supports."""
    return _dotted(call(load().cuDriverGetVersion))


def count() -> int:
    return int(call(load().cuDeviceGetCount))


def compiler_limits(capability: int, units: int, shared_bytes: int) -> Limits:
    return Limits(
        bindings=64,
        binding_bytes=1 << 40,
        buffer_bytes=1 << 40,
        shared_bytes=48 << 10,
        threads=1024,
        subgroup=32,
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
