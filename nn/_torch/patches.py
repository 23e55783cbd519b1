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
from lazygrad.nn._torch.transfer import restored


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


def _update_in_place(original: Function, scaler: Any, *args: Any, **kwargs: Any) -> None:
    """It ends by replacing a dict with an empty one, which `jit` would take for a change."""
    states = getattr(scaler, "_per_optimizer_states", None)
    original(scaler, *args, **kwargs)
    if states is not None:
        states.clear()
        scaler._per_optimizer_states = states


def _new_storage(original: Function, cls: type, *args: Any, **kwargs: Any) -> Any:
    """C++ would use an allocator that is not there."""
    if torch.device(kwargs.get("device") or "cpu").type != NAME:
        return original(cls, *args, **kwargs)
    return restored(original(torch.UntypedStorage, *args))


def _replace(owner: Any, name: str, replacement: Function) -> None:
    """`replacement` gets the original as its first argument."""
    original = getattr(owner, name)
    setattr(owner, name, functools.wraps(original)(lambda *args, **kwargs: replacement(original, *args, **kwargs)))


def apply() -> None:
    _replace(torch.autograd, "_engine_run_backward", autograd.run_backward)
    _replace(torch._tensor_str, "_tensor_str", _print_on_cpu)
    _replace(torch._TorchCompileInductorWrapper, "__call__", _compile_nothing)
    _replace(torch.TypedStorage, "_new_wrapped_storage", _wrap_our_storage)
    _replace(torch.UntypedStorage, "__new__", _new_storage)
    _replace(torch.amp.GradScaler, "update", _update_in_place)
    # `torch.accelerator` now means this device, which has no allocator and no streams in C++.
    _replace(torch._C, "_accelerator_isAllocatorInitialized", lambda original: False)
    _replace(torch._C, "_accelerator_synchronizeDevice", lambda original, index: synchronize())
    torch.Generator = generators.Generator
    torch.backends.mha.set_fastpath_enabled(False)  # it needs kernels in C++, and nested tensors
