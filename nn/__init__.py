"""Layers and the tools to train them, with the names and arguments of `torch.nn`."""

from __future__ import annotations

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from lazygrad.nn import functional, init, utils
from lazygrad.nn.layers.activation import GELU, Dropout
from lazygrad.nn.layers.container import ModuleList, Sequential
from lazygrad.nn.layers.linear import Embedding, Linear
from lazygrad.nn.layers.loss import CrossEntropyLoss
from lazygrad.nn.layers.normalization import LayerNorm
from lazygrad.nn.module import Module
from lazygrad.nn.parameter import Parameter

if TYPE_CHECKING:
    from lazygrad.nn import distributed as distributed
    from lazygrad.nn import models as models

__all__ = [
    "GELU",
    "CrossEntropyLoss",
    "Dropout",
    "Embedding",
    "LayerNorm",
    "Linear",
    "Module",
    "ModuleList",
    "Parameter",
    "Sequential",
    "distributed",
    "functional",
    "init",
    "models",
    "utils",
]


def __getattr__(name: str) -> ModuleType:
    # These are built on the names above, so they load on first use.
    if name in ("distributed", "models"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
