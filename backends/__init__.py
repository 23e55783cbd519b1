"""Memory, source printing and launching for each kind of device.

PyTorch has its switches under this name, so those are here too. All the rest may change in any release.
"""

import importlib
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    if name in ("cuda", "cudnn", "mps"):
        return importlib.import_module(f"{__name__}.{name}")
    advice = "to use what only PyTorch has, run PyTorch itself on lazygrad.torch_device()"
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}: {advice}")
