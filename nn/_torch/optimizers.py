"""What happens around the step of one of PyTorch's optimizers."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from lazygrad import _internal
from lazygrad.nn._torch.autograd import this_thread
from lazygrad.nn._torch.memory import DEVICE, is_ours


def parameters_of(optimizer: torch.optim.Optimizer) -> Iterator[torch.Tensor]:
    return (param for group in optimizer.param_groups for param in group["params"] if is_ours(param))


def _is_pytorchs(optimizer: torch.optim.Optimizer) -> bool:
    return type(optimizer).__module__.startswith("torch.optim.")


def before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    """A replay could not count steps on the host, so under `jit` an optimizer counts them on the device."""
    if this_thread.activity is None:
        return
    this_thread.activity.optimizers.append(optimizer)
    for group in optimizer.param_groups:
        if group.get("capturable") is False and not group.get("fused") and all(map(is_ours, group["params"])):
            group["capturable"] = True
            for param in group["params"]:
                state = optimizer.state.get(param, {})
                state.update({key: x.to(param.device) for key, x in state.items() if isinstance(x, torch.Tensor)})


def _pack_counts(states: list[dict[str, Any]]) -> None:
    """Make the counts of steps the elements of one vector, which one kernel advances instead of one for each."""
    states = [state for state in states if _is_lone_count(state.get("step"))]
    if len(states) > 1 and len({state["step"].dtype for state in states}) == 1:
        counts = torch.stack([state["step"] for state in states])
        for place, state in enumerate(states):
            state["step"] = counts[place]


def _is_lone_count(step: Any) -> bool:
    is_count = isinstance(step, torch.Tensor) and is_ours(step) and not step.ndim
    return is_count and step.untyped_storage().nbytes() == step.itemsize


def after_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    """Compute the step, as our own optimizers do. Or it would stay pending, and the next would pile on top."""
    if this_thread.activity is not None and _is_pytorchs(optimizer):
        for group in optimizer.param_groups:
            _pack_counts([optimizer.state[param] for param in group["params"] if param in optimizer.state])
    tensors = []
    for param in parameters_of(optimizer):
        tensors.append(param)
        tensors += [x for x in optimizer.state.get(param, {}).values() if isinstance(x, torch.Tensor) and is_ours(x)]
    if tensors:
        _internal.realize_step([tensor.untyped_storage().memory.value for tensor in tensors])


class Rates:
    """The learning rates of the optimizers that a function under `jit` steps.

    A recording holds a number for good. So once a rate has changed, a tensor stands in for it during each call.
    """

    def __init__(self) -> None:
        # For each group: its first rate, or the tensor that stands in.
        self._known: weakref.WeakKeyDictionary[torch.optim.Optimizer, dict[int, Any]] = weakref.WeakKeyDictionary()

    def watch(self, optimizer: torch.optim.Optimizer) -> None:
        if _is_pytorchs(optimizer):  # another may need a number
            self._known.setdefault(optimizer, {})

    def _stand_ins(self) -> Iterator[tuple[dict[str, Any], torch.Tensor]]:
        for optimizer, known in list(self._known.items()):
            for i, group in enumerate(optimizer.param_groups):
                rate = group.get("lr")
                takes_tensor = group.get("capturable") or group.get("fused") or type(optimizer) is torch.optim.SGD
                if not isinstance(rate, (int, float)) or not takes_tensor or not all(map(is_ours, group["params"][:1])):
                    continue
                if not isinstance(known.setdefault(i, rate), torch.Tensor) and known[i] != rate:
                    with torch.inference_mode(False):
                        known[i] = torch.empty((), dtype=torch.float32, device=DEVICE)
                if isinstance(known[i], torch.Tensor):
                    yield group, known[i].fill_(rate)

    @contextmanager
    def as_tensors(self) -> Iterator[None]:
        swaps = [(group, group["lr"], tensor, tensor._version) for group, tensor in self._stand_ins()]
        for group, _, tensor, _ in swaps:
            group["lr"] = tensor
        try:
            yield
        finally:
            for group, rate, tensor, version in swaps:
                if group["lr"] is tensor and tensor._version == version:
                    group["lr"] = rate
                elif isinstance(group["lr"], torch.Tensor):  # a schedule stepped inside the function
                    group["lr"] = group["lr"].item()
