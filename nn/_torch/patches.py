"""Changes to PyTorch where it has no hook for a device in Python. On other devices each acts as before."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

import lazygrad as lg
from lazygrad import _internal
from lazygrad.nn._torch import autograd, generators
from lazygrad.nn._torch.dispatch import Function
from lazygrad.nn._torch.fallback import warn
from lazygrad.nn._torch.memory import NAME, Storage, is_ours


def synchronize() -> None:
    """PyTorch's programs time their work with this, so it computes what is pending before it waits."""
    _internal.realize_unread()
    lg.synchronize()


def _print_on_cpu(original: Function, tensor: torch.Tensor, indent: int) -> str:
    """To choose a format takes a dozen ops, each with a kernel to compile."""
    return original(tensor.cpu() if is_ours(tensor) else tensor, indent)


def _compile_nothing(original: Function, self: Any, graph: Any, inputs: Sequence[Any], **options: Any) -> Any:
    values = [*inputs, *[node.meta.get("example_value") for node in graph.graph.nodes]]
    if not any(isinstance(value, torch.Tensor) and is_ours(value) for value in values):
        return original(self, graph, inputs, **options)
    warn(f"torch.compile gains nothing on {NAME}, whose ops are fused anyway: use lazygrad.jit")
    return graph.forward


def _wrap_our_storage(original: Function, self: Any, storage: torch.UntypedStorage) -> Any:
    """`deepcopy` refuses a subclass."""
    if isinstance(storage, Storage):
        return torch.TypedStorage(wrap_storage=storage, dtype=self.dtype, _internal=True)
    return original(self, storage)


def _replace(owner: Any, name: str, replacement: Function) -> None:
    """`replacement` gets the original as its first argument."""
    original = getattr(owner, name)
    setattr(owner, name, functools.wraps(original)(lambda *args, **kwargs: replacement(original, *args, **kwargs)))


def apply() -> None:
    _replace(torch.autograd, "_engine_run_backward", autograd.run_backward)
    _replace(torch._tensor_str, "_tensor_str", _print_on_cpu)
    _replace(torch._TorchCompileInductorWrapper, "__call__", _compile_nothing)
    _replace(torch.TypedStorage, "_new_wrapped_storage", _wrap_our_storage)
    # `torch.accelerator` now means this device, which has no allocator and no streams in C++.
    _replace(torch._C, "_accelerator_isAllocatorInitialized", lambda original: False)
    _replace(torch._C, "_accelerator_synchronizeDevice", lambda original, index: synchronize())
    torch.Generator = generators.Generator
    torch.backends.mha.set_fastpath_enabled(False)  # it needs kernels in C++, and nested tensors
