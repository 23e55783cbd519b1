"""How `jit`, `export_web`, `explain`, `profile` and `realize` take PyTorch's tensors and modules."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import compress, repeat
from operator import attrgetter, call, is_, not_
from typing import Any

import numpy as np
import torch

import lazygrad as lg
from lazygrad import Tensor, _internal
from lazygrad.nn._torch.dispatch import Function
from lazygrad.nn._torch.jit import Jitted, tracing
from lazygrad.nn._torch.memory import NAME, holding, is_ours, value_of

# No two storages ever get the same address, so that tells when a tensor is given other data.
_FACTS = (*map(attrgetter, ("grad_fn", "requires_grad", "shape")), torch.Tensor.stride, torch.Tensor.data_ptr)
_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


class PyTorch:
    module: type = torch.nn.Module
    stateful: tuple[type, ...] = (torch.Tensor, torch._C.Generator)

    def unwrapped(self, value: Any) -> Any:
        if isinstance(value, torch.device) and value.type == NAME:
            return lg.get_default_device()
        if not isinstance(value, torch.Tensor):
            return value
        if not is_ours(value):
            raise RuntimeError(f"a PyTorch tensor is on {value.device}: move it with .to(lazygrad.torch_device())")
        return value_of(value)

    def jitted(self, function: Function, jit: Callable[[Function], _internal.frontend.Jitted]) -> Jitted:
        return Jitted(function, jit)

    def exportable(self, function: Function) -> Function:
        @functools.wraps(function, updated=())
        def of_ours(*args: Tensor) -> Any:
            with torch.no_grad(), tracing():
                return self._as_data(function(*map(holding, args)))

        return of_ours

    def _as_data(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: self._as_data(item) for key, item in value.items()}
        return list(map(self._as_data, value)) if isinstance(value, (tuple, list)) else self.unwrapped(value)

    def guards(self, found: Sequence[tuple[str, Any]]) -> Iterator[tuple[str, Callable[[], object]]]:
        tensors = []
        for path, value in found:
            if not isinstance(value, torch.Tensor):
                yield f"the random state of {path}", functools.partial(_random_state, value)
            elif is_ours(value):
                tensors.append(weakref.ref(value))
            elif not value.is_meta:
                yield f"{path}, which is on {value.device}", functools.partial(_contents, weakref.ref(value))
        if tensors:
            facts = _facts(tensors)
            yield "a PyTorch tensor's data, gradient or hooks", lambda: _facts(tensors) == facts

    def hooks(self, value: Any) -> Iterable[Function]:
        if not isinstance(value, torch.Tensor):
            return ()
        return [hook for name in _HOOKS for hook in (getattr(value, name) or {}).values()]


def _facts(references: list[weakref.ref[torch.Tensor]]) -> list[Any] | None:
    """This runs before each replay, for a whole model, so it leaves the loops to C."""
    tensors = list(map(call, references))
    if any(map(is_, tensors, repeat(None))):
        return None
    facts = [list(map(fact, tensors)) for fact in _FACTS]
    leaves = list(compress(tensors, map(not_, facts[0])))
    grads = [grad if grad is None else grad.data_ptr() for grad in map(attrgetter("grad"), leaves)]
    hooks = [tuple(hooks) if hooks else None for name in _HOOKS for hooks in map(attrgetter(name), leaves)]
    return [grads, hooks, *facts]


def _random_state(generator: torch.Generator) -> bytes:
    return generator.get_state().numpy().tobytes()


def _contents(reference: weakref.ref[torch.Tensor]) -> object:
    """PyTorch's count of writes would miss those through numpy or `data`."""
    tensor = reference()
    if tensor is None:
        return None
    if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
        return object()  # it cannot be compared, so it counts as changed
    values = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    octets = values.as_strided((values.numel(),), (1,)).view(torch.uint8)
    # `numpy()` would forbid any later `resize_`.
    return tuple(tensor.shape), tensor.stride(), tensor.dtype, _internal.array_state(np.from_dlpack(octets))
