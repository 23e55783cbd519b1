"""Mixed precision, with the names and arguments of `torch.amp`."""

import importlib
from typing import TYPE_CHECKING

from lazygrad._absent import lookup
from lazygrad.tensor.autocast import autocast, get_autocast_dtype, is_autocast_enabled

if TYPE_CHECKING:
    from lazygrad.nn.optim.grad_scaler import GradScaler

__all__ = ["GradScaler", "autocast", "get_autocast_dtype", "is_autocast_enabled"]

_refuse = lookup(__name__)


def __getattr__(name: str) -> object:
    if name == "GradScaler":  # it needs `nn`, which loads on first use
        return importlib.import_module("lazygrad.nn.optim.grad_scaler").GradScaler
    return _refuse(name)


def __dir__() -> list[str]:
    return __all__
