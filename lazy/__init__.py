"""PyTorch-style tensors, fused into WGSL kernels that run on any GPU.

This file lists the public names. Those that live above `Tensor` load on first use.
"""

# ruff: noqa: F403, F405
import importlib as _importlib
import math as _math
import typing as _typing

from lazygrad import accelerator as accelerator
from lazygrad import amp as amp
from lazygrad import autograd as autograd
from lazygrad import cuda as cuda
from lazygrad import linalg as linalg
from lazygrad.frontend import methods as _methods  # noqa: F401  (it gives Tensor its methods)
from lazygrad.frontend.amp import *
from lazygrad.frontend.arithmetic import *
from lazygrad.frontend.autograd import enable_grad as enable_grad
from lazygrad.frontend.autograd import inference_mode as inference_mode
from lazygrad.frontend.autograd import is_grad_enabled as is_grad_enabled
from lazygrad.frontend.autograd import no_grad as no_grad
from lazygrad.frontend.autograd import set_grad_enabled as set_grad_enabled
from lazygrad.frontend.basics import *
from lazygrad.frontend.creation import *
from lazygrad.frontend.derived import *
from lazygrad.frontend.diagonals import *
from lazygrad.frontend.einsum import *
from lazygrad.frontend.gathering import *
from lazygrad.frontend.generator import *
from lazygrad.frontend.joining import *
from lazygrad.frontend.legacy import *
from lazygrad.frontend.logic import *
from lazygrad.frontend.moments import *
from lazygrad.frontend.ordering import *
from lazygrad.frontend.products import *
from lazygrad.frontend.random import *
from lazygrad.frontend.reductions import *
from lazygrad.frontend.shaping import *
from lazygrad.frontend.softmaxes import *
from lazygrad.frontend.statistics import *
from lazygrad.frontend.unary import *

if _typing.TYPE_CHECKING:
    from lazygrad import nn as nn
    from lazygrad import optim as optim
    from lazygrad import utils as utils
    from lazygrad.nn._mount import mount as mount
    from lazygrad.nn._web.export import export_web as export_web
    from lazygrad.nn.serialization import load as load
    from lazygrad.nn.serialization import save as save
    from lazygrad.runtime.explain import explain as explain
    from lazygrad.runtime.jit import jit as jit
    from lazygrad.runtime.profile import profile as profile
    from lazygrad.runtime.tuning import autotune as autotune

e, inf, nan, pi = _math.e, _math.inf, _math.nan, _math.pi
clip = clamp
concat = concatenate = cat
divide, moveaxis, multiply, subtract = div, movedim, mul, sub
swapaxes = swapdims = transpose

_SUBMODULES = ("nn", "optim", "utils")
_LATE = {
    "explain": "runtime.explain",
    "export_web": "nn._web.export",
    "jit": "runtime.jit",
    "load": "nn.serialization",
    "mount": "nn._mount",
    "profile": "runtime.profile",
    "autotune": "runtime.tuning",
    "save": "nn.serialization",
}

if not _typing.TYPE_CHECKING:
    __all__ = sorted({*globals(), *_SUBMODULES, *_LATE} - {"backends", "frontend", "graph", "ops", "runtime"})
    __all__ = [_name for _name in __all__ if not _name.startswith("_")]

    def __getattr__(name):
        if name in _SUBMODULES:
            return _importlib.import_module(f"lazygrad.{name}")
        if name == "__version__":
            return _importlib.import_module("importlib.metadata").version("lazygrad")
        if name in _LATE:
            value = globals()[name] = getattr(_importlib.import_module(f"lazygrad.{_LATE[name]}"), name)
            return value
        raise AttributeError(_importlib.import_module("lazygrad.frontend.basics").missing(name))

    def __dir__():
        return __all__
