"""How scripts ask for a GPU of any make, as with `torch.accelerator`. The accelerator is the default device."""

from __future__ import annotations

from lazygrad._absent import lookup
from lazygrad.runtime.devices import Device, get_default_device, synchronize

__all__ = ["current_accelerator", "is_available", "synchronize"]


def current_accelerator(check_available: bool = False) -> Device | None:
    """The default device, or None if that is numpy. `check_available` changes nothing: it is always checked."""
    device = get_default_device()
    return None if device.type == "numpy" else device


def is_available() -> bool:
    """Whether the default device is other than numpy."""
    return current_accelerator() is not None


__getattr__ = lookup(__name__)


def __dir__() -> list[str]:
    return __all__
