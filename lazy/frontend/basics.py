"""The public names that are not ops: classes, dtypes, devices, and what to use in place of those that we lack."""

from __future__ import annotations

import typing
from collections.abc import Callable
from typing import Any, TypeVar

from lazygrad.frontend.arguments import need_tensor
from lazygrad.frontend.host import is_complex, is_floating_point, is_tensor, numel, realize
from lazygrad.frontend.limits import finfo, iinfo
from lazygrad.frontend.mutation import clone
from lazygrad.frontend.printing import set_printoptions
from lazygrad.frontend.promotion import NO_COMPLEX, can_cast, promote_types, result_type
from lazygrad.frontend.size import Size
from lazygrad.frontend.tensor import Tensor
from lazygrad.ops.dtypes import DType, bfloat16, bool_, float16, float32, float64, int8, int32, int64, uint8, uint32
from lazygrad.runtime.devices import (
    Device,
    devices,
    get_default_device,
    reset_peak_memory_stats,
    set_default_device,
    stats,
    synchronize,
)

__all__ = [
    "Size", "Tensor", "bfloat16", "bool", "can_cast", "channels_last", "clone", "compile", "contiguous_format",
    "detach", "device", "devices", "double", "dtype", "finfo", "float", "float16", "float32", "float64",
    "get_default_device", "get_default_dtype", "half", "iinfo", "int", "int8", "int32", "int64", "is_complex",
    "is_floating_point", "is_tensor", "long", "numel", "preserve_format", "promote_types", "realize",
    "reset_peak_memory_stats", "result_type", "set_default_device", "set_float32_matmul_precision", "set_printoptions",
    "stats", "synchronize", "uint8", "uint32",
]  # fmt: skip

Model = TypeVar("Model", bound=Callable[..., Any])

# Values for `memory_format`, a speed hint that is ignored.
channels_last, contiguous_format, preserve_format = "channels_last", "contiguous_format", "preserve_format"
device = Device
dtype = DType
bool, int, long, half, float, double = bool_, int32, int64, float16, float32, float64

_INSTEAD = {
    **dict.fromkeys(("cdouble", "cfloat", "complex", "complex32", "complex64", "complex128"), NO_COMPLEX),
    **dict.fromkeys(("fft", "polar", "view_as_complex", "view_as_real"), NO_COMPLEX),
    **dict.fromkeys(("int16", "short", "uint16"), "there are no 16-bit integers: use int32"),
    "GradScaler": "there is no loss scaling: use autocast with bfloat16, which needs none",
    **dict.fromkeys(("backends", "mps"), "get_default_device() is the best device, and has no switches"),
    "distributions": "draw with rand, randn, bernoulli or multinomial, and write the log-probability out",
    "distributed": "for data parallelism use lazygrad.nn.distributed, which runs on MPI",
    **dict.fromkeys(("cholesky", "det", "inverse", "qr", "svd"), "use numpy.linalg on the host"),
    **dict.fromkeys(("max_memory_allocated", "memory_allocated"), "use bytes_peak or bytes_live of lazygrad.stats()"),
    "amp": "use lazygrad.autocast",  # asked of `cuda`
    "Variable": "a tensor records gradients itself: use requires_grad_()",
    "set_default_dtype": "the default is always float32: pass dtype=, or use Module.to",
}


def missing(name: str, module: str = "lazygrad") -> str:
    return f"module {module!r} has no attribute {name!r}" + (f": {_INSTEAD[name]}" if name in _INSTEAD else "")


def detach(input: Tensor) -> Tensor:
    """A tensor that shares the elements of `input` and has no history."""
    need_tensor("detach", input)
    return input.detach()


def get_default_dtype() -> DType:
    """The dtype of Python floats, which is always float32."""
    return float32


@typing.overload
def compile(model: Model, **options: Any) -> Model: ...
@typing.overload
def compile(model: None = None, **options: Any) -> Callable[[Model], Model]: ...
def compile(model: Any = None, **options: Any) -> Any:
    """The model itself. It is a speed hint, and is ignored: every graph is fused. `jit` also skips the Python."""
    return compile if model is None else model


def set_float32_matmul_precision(precision: str) -> None:
    """A speed hint, which is ignored: float32 products are always computed in float32."""
