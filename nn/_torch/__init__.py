"""A device for PyTorch, whose ops build lazygrad's graphs. Nothing here imports PyTorch until it is asked for.

Its tensors are plain `torch.Tensor`s, and each storage holds one of our tensors. PyTorch keeps shapes, strides and
gradients itself, so a view never reaches us: an op finds the elements of its operands from their strides.

    layouts, memory, transfer                   what a storage holds, and how it is read, written and copied
    dispatch, ops/, fallback                    the kernels: ours, then PyTorch's decompositions, and last the CPU
    autograd, autocast, dropout                 what training needs besides kernels
    generators, optimizers                      what surrounds PyTorch's own
    frontend, jit, nesting                      our tools on its tensors
    registration, patches                       how PyTorch is told of all this
"""

from __future__ import annotations

import functools
import importlib.util
import warnings
from typing import TYPE_CHECKING

from lazygrad import Tensor, _internal

if TYPE_CHECKING:
    import torch

_TESTED = ("2.11", "2.13")


def torch_device() -> torch.device:
    """The PyTorch device "wgpu", whose ops run on lazygrad's default device.

    The first call registers it, for the rest of the process. From then on PyTorch cannot train on CUDA there.
    """
    with _internal.lock:
        return _registered()


@functools.cache
def _registered() -> torch.device:
    if importlib.util.find_spec("torch") is None:
        raise ModuleNotFoundError("torch_device: this needs PyTorch: pip install torch", name="torch")
    import torch

    tested = f"it is tested with PyTorch {' and '.join(_TESTED)}"
    if not hasattr(torch._C, "_acc"):
        raise RuntimeError(f"torch_device: PyTorch {torch.__version__} has no devices in Python, and {tested}")
    if ".".join(torch.__version__.split(".")[:2]) not in _TESTED:
        warnings.warn(f"torch_device: {tested}, not {torch.__version__}", stacklevel=3)
    from lazygrad.nn._torch.registration import register

    return register()


def from_torch(tensor: torch.Tensor) -> Tensor:
    """A tensor that shares its elements with one on `torch_device()`. It has no history."""
    torch_device()
    from lazygrad.nn._torch.memory import shared

    return shared(tensor)


def to_torch(tensor: Tensor) -> torch.Tensor:
    """A PyTorch tensor on `torch_device()` that shares its elements with `tensor`. It has no history."""
    _internal.need_tensors("to_torch", tensor)
    torch_device()
    from lazygrad.nn._torch.memory import holding

    return holding(tensor.detach())
