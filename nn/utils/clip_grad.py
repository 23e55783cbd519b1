"""Gradient clipping. It stays on the device, so it fuses with the optimizer's update and works under `jit`."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable

import lazygrad as lg
from lazygrad import Tensor, _internal

__all__ = ["clip_grad_norm_", "clip_grad_value_"]


def _gradients(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    distinct = {id(p): p.grad for p in ([parameters] if isinstance(parameters, Tensor) else parameters)}
    return [grad for grad in distinct.values() if grad is not None and grad.numel()]


def _total_norm(grads: list[Tensor], order: float) -> Tensor:
    device = grads[0].device
    wide = [_internal.wide(grad) for grad in grads]
    if order == math.inf:
        return functools.reduce(lg.maximum, [grad.abs().amax().to(device) for grad in wide])
    sums = [(grad * grad if order == 2 else grad.abs() ** order).sum().to(device) for grad in wide]
    total: Tensor = functools.reduce(operator.add, sums)
    return total.sqrt() if order == 2 else total ** (1 / order)


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scale the gradients, taken as one vector, down to a norm of at most `max_norm`. Returns the norm they had.

    `error_if_nonfinite` reads the norm, and so waits for the device. `foreach` is a speed hint and is ignored.
    """
    order = float(norm_type)
    if not order > 0:
        raise ValueError(f"clip_grad_norm_: norm_type must be positive, not {norm_type}")
    grads = _gradients(parameters)
    if not grads:
        return lg.zeros(())
    with lg.no_grad():
        norm = _total_norm(grads, order)
        if error_if_nonfinite and not math.isfinite(norm.item()):
            raise RuntimeError(f"clip_grad_norm_: the norm of the gradients is {norm.item()}, so it cannot be clipped")
        scale = (max_norm / (norm + 1e-6)).clamp(max=1.0)
        for grad in grads:
            grad.mul_(scale.to(grad.device))
    return norm


def clip_grad_value_(parameters: Tensor | Iterable[Tensor], clip_value: float, foreach: bool | None = None) -> None:
    """Clamp each element of the gradients to [-clip_value, clip_value]. `foreach` is a speed hint and is ignored."""
    with lg.no_grad():
        for grad in _gradients(parameters):
            grad.clamp_(-clip_value, clip_value)
