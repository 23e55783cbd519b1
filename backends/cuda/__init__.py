"""The CUDA backend: the same kernels as CUDA C, compiled by NVRTC, with tensor cores for 16-bit floats."""

from __future__ import annotations

from lazygrad.backends.cuda import driver, nvrtc
from lazygrad.backends.cuda.device import CudaBackend
from lazygrad.backends.cuda.switches import (
    cudnn_sdp_enabled,
    enable_cudnn_sdp,
    enable_flash_sdp,
    enable_math_sdp,
    enable_mem_efficient_sdp,
    flash_sdp_enabled,
    math_sdp_enabled,
    matmul,
    mem_efficient_sdp_enabled,
    sdp_kernel,
)
from lazygrad.runtime.backend import Backend, DeviceInfo

# PyTorch has its switches under this module's name. The rest is for the runtime.
__all__ = [
    "cudnn_sdp_enabled",
    "enable_cudnn_sdp",
    "enable_flash_sdp",
    "enable_math_sdp",
    "enable_mem_efficient_sdp",
    "flash_sdp_enabled",
    "math_sdp_enabled",
    "matmul",
    "mem_efficient_sdp_enabled",
    "sdp_kernel",
]


def _describe(card: driver.Card, index: int) -> DeviceInfo:
    features = (f"sm_{card.capability}", *(["tensor-cores"] if card.limits.matrix_bytes else []))
    limits = {"memory-bytes": card.memory, "multiprocessors": card.limits.units}
    version = f"CUDA driver {driver.version()}, NVRTC {nvrtc.version()}"
    kind = "integrated gpu" if card.is_integrated else "discrete gpu"
    return DeviceInfo(f"cuda:{index}", card.name, "CUDA", kind, features, limits, version)


def list_devices() -> list[DeviceInfo]:
    """Empty where anything is missing. `open_device` says what."""
    try:
        cards = enumerate(map(driver.Card, range(driver.count())))
        return [_describe(card, index) for index, card in cards if card.capability >= driver.OLDEST_CAPABILITY]
    except (RuntimeError, MemoryError):
        return []


def open_device(index: int) -> Backend:
    if index >= driver.count():
        raise RuntimeError(f"there is no cuda:{index}: the last is cuda:{driver.count() - 1} (see python -m lazygrad)")
    card = driver.Card(index)
    if card.capability < driver.OLDEST_CAPABILITY:
        raise RuntimeError(f"{card.name} is too old for CUDA 13, which needs compute capability 7.5: use BACKEND=wgpu")
    return CudaBackend(card, _describe(card, index))


def __getattr__(name: str) -> object:
    advice = "to use what only PyTorch has, run PyTorch itself on lazygrad.torch_device()"
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}: {advice}")


def __dir__() -> list[str]:
    return __all__
