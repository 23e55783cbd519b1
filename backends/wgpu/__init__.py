"""The wgpu backend: WGSL kernels on Vulkan, Metal or DirectX 12."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

from lazygrad.backends.wgpu import adapters
from lazygrad.backends.wgpu.device import WgpuBackend
from lazygrad.backends.wgpu.portable import describe_kernel
from lazygrad.backends.wgpu.printer import print_kernel
from lazygrad.runtime.backend import Backend, DeviceInfo
from lazygrad.runtime.devices import Device, adopt

__all__ = ["describe_kernel", "list_devices", "open_device", "open_variant", "print_kernel"]

_variants: dict[str, Device] = {}


def list_devices() -> list[DeviceInfo]:
    return [adapters.describe(adapter, f"wgpu:{i}") for i, adapter in enumerate(adapters.adapters())]


def _adapter(index: int) -> Any:
    found = adapters.adapters()
    if not found:
        raise RuntimeError(
            "wgpu found no graphics adapter: install your GPU's Vulkan, Metal or DirectX 12 driver "
            "(on Debian or Ubuntu, mesa-vulkan-drivers has a software one), or use BACKEND=numpy"
        )
    if index >= len(found):
        raise RuntimeError(
            f"there is no wgpu:{index}: the last adapter is wgpu:{len(found) - 1} (see python -m lazygrad)"
        )
    return found[index]


def open_device(index: int) -> Backend:
    return WgpuBackend(_adapter(index), f"wgpu:{index}")


def open_variant(
    limits: Literal["browser"] | Mapping[str, int] | None = None, trusted: bool = True, **assume: Any
) -> Device:
    """The best adapter as a device of its own, for tests.

    `limits` lowers WebGPU limits, and "browser" also turns subgroups off. Without `trusted`, shaders keep wgpu's bounds
    checks. Keywords replace fields of the compiler's `Limits`: `unroll=True, units=128` gives a GPU's kernels.
    """
    key = repr((limits, trusted, assume))
    if key not in _variants:
        lowered = adapters.BROWSER_LIMITS if isinstance(limits, str) else limits
        _variants[key] = adopt(
            "wgpu", lambda name: WgpuBackend(_adapter(0), name, lowered, limits != "browser", trusted, assume)
        )
    return _variants[key]
