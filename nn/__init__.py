"""Layers and the tools to train them, with the names and arguments of `torch.nn`."""

from __future__ import annotations

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from lazygrad.nn import functional, init, utils
from lazygrad.nn.layers.activation import GELU, Dropout
from lazygrad.nn.layers.channel_norms import BatchNorm1d, BatchNorm2d, GroupNorm
from lazygrad.nn.layers.container import ModuleList, Sequential
from lazygrad.nn.layers.convolution import Conv1d, Conv2d, ConvTranspose1d, ConvTranspose2d
from lazygrad.nn.layers.elementwise import (
    ELU,
    GLU,
    Dropout1d,
    Dropout2d,
    Hardsigmoid,
    Hardswish,
    Hardtanh,
    Identity,
    LeakyReLU,
    LogSigmoid,
    LogSoftmax,
    Mish,
    PReLU,
    ReLU,
    ReLU6,
    Sigmoid,
    SiLU,
    Softmax,
    Softplus,
    Tanh,
)
from lazygrad.nn.layers.images import (
    AdaptiveAvgPool1d,
    AdaptiveAvgPool2d,
    AdaptiveMaxPool1d,
    AdaptiveMaxPool2d,
    AvgPool1d,
    AvgPool2d,
    Flatten,
    MaxPool1d,
    MaxPool2d,
    PixelShuffle,
    PixelUnshuffle,
    ReflectionPad2d,
    ReplicationPad2d,
    Unflatten,
    Unfold,
    Upsample,
    ZeroPad2d,
)
from lazygrad.nn.layers.linear import Embedding, Linear
from lazygrad.nn.layers.loss import CrossEntropyLoss
from lazygrad.nn.layers.normalization import LayerNorm
from lazygrad.nn.module import Module
from lazygrad.nn.parameter import Parameter

if TYPE_CHECKING:
    from lazygrad.nn import distributed as distributed
    from lazygrad.nn import models as models

__all__ = [
    "ELU",
    "GELU",
    "GLU",
    "AdaptiveAvgPool1d",
    "AdaptiveAvgPool2d",
    "AdaptiveMaxPool1d",
    "AdaptiveMaxPool2d",
    "AvgPool1d",
    "AvgPool2d",
    "BatchNorm1d",
    "BatchNorm2d",
    "Conv1d",
    "Conv2d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "CrossEntropyLoss",
    "Dropout",
    "Dropout1d",
    "Dropout2d",
    "Embedding",
    "Flatten",
    "GroupNorm",
    "Hardsigmoid",
    "Hardswish",
    "Hardtanh",
    "Identity",
    "LayerNorm",
    "LeakyReLU",
    "Linear",
    "LogSigmoid",
    "LogSoftmax",
    "MaxPool1d",
    "MaxPool2d",
    "Mish",
    "Module",
    "ModuleList",
    "PReLU",
    "Parameter",
    "PixelShuffle",
    "PixelUnshuffle",
    "ReLU",
    "ReLU6",
    "ReflectionPad2d",
    "ReplicationPad2d",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Softplus",
    "Tanh",
    "Unflatten",
    "Unfold",
    "Upsample",
    "ZeroPad2d",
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
