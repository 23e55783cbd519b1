"""Running the tape backwards. It is a loop in reverse order of creation, so depth is no limit."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from operator import attrgetter
from typing import Any

from lazygrad.ops.shapes import Shape
from lazygrad.tensor.core import Tensor, record, wrap
from lazygrad.tensor.evaluation import note_gradients
from lazygrad.tensor.hints import kind_of
from lazygrad.tensor.promotion import cast
from lazygrad.tensor.tape import GradFn, Part, mode
from lazygrad.tensor.views import Expand, summed_to


def reachable(roots: Iterable[GradFn]) -> list[GradFn]:
    """Every op on the tape that `roots` depend on, oldest first."""
    seen = set(roots)
    stack = list(seen)
    while stack:
        for source in stack.pop().inputs:
            if source is not None and source not in seen:
                seen.add(source)
                stack.append(source)
    return sorted(seen, key=attrgetter("serial"))


def propagate(
    grad_fns: Sequence[GradFn],
    seeds: Sequence[tuple[GradFn, Tensor]],
    targets: Collection[GradFn],
    retain: bool,
    create: bool,
) -> dict[GradFn, Tensor]:
    """The gradient of each target that `seeds` reach. Nothing else is built."""
    needed: set[GradFn | None] = set(targets)
    for grad_fn in grad_fns:
        if not needed.isdisjoint(grad_fn.inputs):
            needed.add(grad_fn)
    found: dict[GradFn, Tensor] = {}
    waiting: dict[GradFn, Any] = {}
    enabled, mode.enabled = mode.enabled, create
    autocast, mode.autocast = mode.autocast, ()  # the forward pass has settled every dtype
    in_backward, mode.in_backward = mode.in_backward, True
    try:
        for grad_fn, seed in seeds:
            _add(waiting, grad_fn, seed._frozen())
        for grad_fn in reversed(grad_fns):
            gradient = waiting.pop(grad_fn, None)
            if gradient is None:
                continue
            if grad_fn.hooks:
                gradient = _through_hooks(grad_fn, gradient)
            if grad_fn in targets:
                found[grad_fn] = gradient
            wanted = [source in needed for source in grad_fn.inputs]
            if True not in wanted:
                continue
            if type(grad_fn) is Part:
                waiting.setdefault(grad_fn.inputs[0], {})[grad_fn.position] = gradient  # type: ignore[arg-type]
                continue
            for source, want, part in zip(grad_fn.inputs, wanted, grad_fn.gradients(gradient, wanted), strict=True):
                if want and source is not None and part is not None:
                    _add(waiting, source, part)
            if not retain:
                grad_fn.release()
        # Copies, since one gradient may have reached several targets.
        found = {grad_fn: gradient.clone() for grad_fn, gradient in found.items()}
        note_gradients(found.values())
        return found
    finally:
        mode.enabled, mode.autocast, mode.in_backward = enabled, autocast, in_backward


def _add(waiting: dict[GradFn, Any], grad_fn: GradFn, gradient: Tensor) -> None:
    if gradient._shape != grad_fn.shape:
        gradient = sum_to(gradient, grad_fn.shape)
    if gradient._dtype is not grad_fn.dtype:
        gradient = cast(gradient, grad_fn.dtype)
    earlier = waiting.get(grad_fn)
    waiting[grad_fn] = gradient if earlier is None else earlier + gradient


def sum_to(tensor: Tensor, shape: Shape) -> Tensor:
    result = wrap(summed_to(tensor._node(), shape), tensor._cell.device)
    return record(result, (tensor, Tensor._viewed, Expand(tensor._shape)))


def _through_hooks(grad_fn: GradFn, gradient: Tensor) -> Tensor:
    gradient = gradient._frozen()
    for hook in list((grad_fn.hooks or {}).values()):
        mode.in_backward = False  # a hook may collect results of its own
        changed = hook(gradient)
        mode.in_backward = True
        if changed is not None:
            if not isinstance(changed, Tensor):
                raise TypeError(f"a gradient hook must return a Tensor or None, not {kind_of(changed)}")
            if changed._shape != grad_fn.shape or changed._dtype is not grad_fn.dtype:
                raise RuntimeError(
                    f"a hook changed a {grad_fn.dtype.name} gradient of shape {grad_fn.shape} to another kind"
                )
            gradient = changed._frozen()
    return gradient
