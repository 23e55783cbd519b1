"""What happens around the step of one of PyTorch's optimizers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from lazygrad import _internal
from lazygrad.nn._torch.autograd import this_thread
from lazygrad.nn._torch.memory import is_ours


def parameters(optimizer: torch.optim.Optimizer) -> Iterator[torch.Tensor]:
    return (param for group in optimizer.param_groups for param in group["params"] if is_ours(param))


def before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    """A replay could not count steps on the host, so under `jit` an optimizer counts them on the device."""
    if this_thread.activity is None:
        return
    this_thread.activity.stepped += parameters(optimizer)
    for group in optimizer.param_groups:
        if group.get("capturable") is False and not group.get("fused") and all(map(is_ours, group["params"])):
            group["capturable"] = True
            for param in group["params"]:
                state = optimizer.state.get(param, {})
                state.update({key: x.to(param.device) for key, x in state.items() if isinstance(x, torch.Tensor)})


def after_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    """Compute the step, as our own optimizers do. Or it would stay pending, and the next would pile on top."""
    tensors = []
    for param in parameters(optimizer):
        tensors.append(param)
        tensors += [x for x in optimizer.state.get(param, {}).values() if isinstance(x, torch.Tensor) and is_ours(x)]
    if tensors:
        _internal.realize_step([tensor.untyped_storage().memory.value for tensor in tensors])
