"""Layers and losses as functions, with the names and arguments of `torch.nn.functional`."""

# ruff: noqa: F403
import typing as _typing

from lazygrad import _internal
from lazygrad.nn.functional._activations import *
from lazygrad.nn.functional._convolution import *
from lazygrad.nn.functional._layers import *
from lazygrad.nn.functional._losses import *
from lazygrad.nn.functional._norms import *
from lazygrad.nn.functional._pooling import *
from lazygrad.nn.functional._resampling import *
from lazygrad.nn.functional._warping import *

if not _typing.TYPE_CHECKING:
    __all__ = sorted(_name for _name in globals() if not _name.startswith("_"))

__getattr__ = _internal.lookup(__name__)
