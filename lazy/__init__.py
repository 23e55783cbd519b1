"""PyTorch-style tensors, fused into WGSL kernels that run on any GPU.

This file lists the public names. Those that need the compiler or `nn` load on first use.
"""

# ruff: noqa: F403, F405
import importlib as _importlib
import math as _math
import sys as _sys
import typing as _typing

from lazygrad import _absent, _importing, _moved, _scripting
from lazygrad import accelerator as accelerator
from lazygrad import amp as amp
from lazygrad import autograd as autograd
from lazygrad import cuda as cuda
from lazygrad import linalg as linalg
from lazygrad.functions.arithmetic import *
from lazygrad.functions.creation import *
from lazygrad.functions.diagonals import *
from lazygrad.functions.einsum import *
from lazygrad.functions.gathering import *
from lazygrad.functions.generator import *
from lazygrad.functions.hints import *
from lazygrad.functions.joining import *
from lazygrad.functions.legacy import *
from lazygrad.functions.logic import *
from lazygrad.functions.moments import *
from lazygrad.functions.ordering import *
from lazygrad.functions.products import *
from lazygrad.functions.random import *
from lazygrad.functions.reductions import *
from lazygrad.functions.running import *
from lazygrad.functions.scattering import *
from lazygrad.functions.shaping import *
from lazygrad.functions.softmaxes import *
from lazygrad.functions.splitting import *
from lazygrad.functions.statistics import *
from lazygrad.functions.unary import *
from lazygrad.gradients import methods as _methods  # noqa: F401  (it gives Tensor its methods)
from lazygrad.ops import dtypes as _dtypes
from lazygrad.runtime.devices import Device as _Device
from lazygrad.runtime.devices import devices as devices
from lazygrad.runtime.devices import get_default_device as get_default_device
from lazygrad.runtime.devices import reset_peak_memory_stats as reset_peak_memory_stats
from lazygrad.runtime.devices import set_default_device as set_default_device
from lazygrad.runtime.devices import stats as stats
from lazygrad.runtime.devices import synchronize as synchronize
from lazygrad.tensor.autocast import *
from lazygrad.tensor.copying import detach as detach
from lazygrad.tensor.core import Tensor as Tensor
from lazygrad.tensor.grad_mode import *
from lazygrad.tensor.host import is_complex as is_complex
from lazygrad.tensor.host import is_floating_point as is_floating_point
from lazygrad.tensor.host import is_tensor as is_tensor
from lazygrad.tensor.host import numel as numel
from lazygrad.tensor.host import realize as realize
from lazygrad.tensor.mutation import clone as clone
from lazygrad.tensor.printing import set_printoptions as set_printoptions
from lazygrad.tensor.promotion import can_cast as can_cast
from lazygrad.tensor.promotion import get_default_dtype as get_default_dtype
from lazygrad.tensor.promotion import promote_types as promote_types
from lazygrad.tensor.promotion import result_type as result_type
from lazygrad.tensor.ranges import finfo as finfo
from lazygrad.tensor.ranges import iinfo as iinfo
from lazygrad.tensor.size import Size as Size

if _typing.TYPE_CHECKING:
    from lazygrad import backends as backends
    from lazygrad import distributed as distributed
    from lazygrad import distributions as distributions
    from lazygrad import nn as nn
    from lazygrad import optim as optim
    from lazygrad import utils as utils
    from lazygrad._jit import jit as jit
    from lazygrad.capture.jit import replay as replay
    from lazygrad.nn._mount import mount as mount
    from lazygrad.nn._torch import from_torch as from_torch
    from lazygrad.nn._torch import to_torch as to_torch
    from lazygrad.nn._torch import torch_device as torch_device
    from lazygrad.nn._web.export import export_web as export_web
    from lazygrad.nn.functional import celu as celu
    from lazygrad.nn.functional import selu as selu
    from lazygrad.nn.optim.grad_scaler import GradScaler as GradScaler
    from lazygrad.nn.serialization import load as load
    from lazygrad.nn.serialization import save as save
    from lazygrad.tools.autotune import autotune as autotune
    from lazygrad.tools.explain import explain as explain
    from lazygrad.tools.profile import profile as profile

device = _Device
dtype = _dtypes.DType
bool, uint8, int8, uint32 = _dtypes.bool_, _dtypes.uint8, _dtypes.int8, _dtypes.uint32
int = int32 = _dtypes.int32
long = int64 = _dtypes.int64
bfloat16 = _dtypes.bfloat16
half = float16 = _dtypes.float16
float = float32 = _dtypes.float32
double = float64 = _dtypes.float64

e, inf, nan, pi = _math.e, _math.inf, _math.nan, _math.pi
clip = clamp
concat = concatenate = cat
divide, moveaxis, multiply, subtract = div, movedim, mul, sub
swapaxes = swapdims = transpose
absolute, fix, ger, negative, row_stack = abs, trunc, outer, neg, vstack
arccos, arccosh, arcsin, arcsinh, arctan, arctan2, arctanh = acos, acosh, asin, asinh, atan, atan2, atanh
greater, greater_equal, less, less_equal, not_equal = gt, ge, lt, le, ne

_absent.explain_absent_members(Tensor)
_sys.meta_path += [_moved.Finder(), _absent.Finder()]
_sys.modules["lazygrad.jit"] = _scripting  # for `from lazygrad.jit import script`. The attribute is the function
_importing.import_after("einops._backends", "lazygrad._einops")

_SUBMODULES = ("backends", "distributed", "distributions", "nn", "optim", "utils")
# Importing a layer names it here. The function `tensor` then takes the place of the layer of that name.
_LAYERS = {"backends", "capture", "codegen", "functions", "gradients", "graph", "ops", "runtime", "schedule", "tools"}
_LATE = {
    "GradScaler": "nn.optim.grad_scaler",
    "autotune": "tools.autotune",
    "celu": "nn.functional",
    "explain": "tools.explain",
    "export_web": "nn._web.export",
    "from_torch": "nn._torch",
    "jit": "_jit",
    "replay": "capture.jit",
    "load": "nn.serialization",
    "mount": "nn._mount",
    "profile": "tools.profile",
    "save": "nn.serialization",
    "selu": "nn.functional",
    "to_torch": "nn._torch",
    "torch_device": "nn._torch",
}

if not _typing.TYPE_CHECKING:
    __all__ = sorted({*globals(), *_SUBMODULES, *_LATE} - _LAYERS)
    __all__ = [_name for _name in __all__ if not _name.startswith("_")]

    def __getattr__(name):
        if name in _SUBMODULES:
            return _importlib.import_module(f"lazygrad.{name}")
        if name == "__version__":
            return _importlib.import_module("importlib.metadata").version("lazygrad")
        if name in _LATE:
            value = globals()[name] = getattr(_importlib.import_module(f"lazygrad.{_LATE[name]}"), name)
            return value
        raise AttributeError(_absent.missing(name))

    def __dir__():
        return __all__
