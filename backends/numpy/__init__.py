"""The numpy backend: it runs a program one op at a time, on the host.

It is the reference that the fused backends are tested against, so it shares no code with the scheduler.
"""

from __future__ import annotations

import numpy as np

from lazygrad.backends.numpy.backend import NumpyBackend
from lazygrad.runtime.backend import DeviceInfo

__all__ = ["list_devices", "open_device"]


def list_devices() -> list[DeviceInfo]:
    """The one numpy device."""
    version = f"numpy {np.__version__}"
    return [DeviceInfo(device="numpy", name=version, api="host", type="cpu", version=version)]


def open_device(index: int) -> NumpyBackend:
    """Open the numpy device."""
    if index != 0:
        raise RuntimeError(f"there is no device numpy:{index}: the only numpy device is 'numpy'")
    return NumpyBackend(list_devices()[0])
