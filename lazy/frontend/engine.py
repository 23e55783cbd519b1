"""Running the tape backwards. It is a loop over the steps in reverse order of creation, so depth is no limit."""

from __future__ import annotations

import threading
from collections.abc import Collection, Iterable, Sequence
from math import prod
from operator import attrgetter
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, ref

from lazygrad.frontend.promotion import cast
from lazygrad.frontend.tape import Part, Step, mode, recording
from lazygrad.frontend.tensor import Tensor, record, wrap
from lazygrad.frontend.views import Expand, summed_to
from lazygrad.graph.node import Node, unshaped
from lazygrad.ops.primitives import Op
from lazygrad.ops.shapes import Shape
from lazygrad.runtime.cell import Cell, realize_cells, watching
from lazygrad.runtime.compute import no_collection
from lazygrad.runtime.devices import lock
from lazygrad.runtime.rollback import take_back

LARGE_FORWARD = 1 << 28  # elements in all of a forward pass's results


class _Losses(threading.local):
    """What `backward` has started from, and the other 0-d values on its way.

    Gradients do not depend on a loss's value, so a loss that is left pending would keep its whole forward pass alive.
    """

    def __init__(self) -> None:
        self.cells: WeakSet[Cell] = WeakSet()
        self.statistics: WeakKeyDictionary[Cell, ref[Node]] = WeakKeyDictionary()  # each with its value before


_losses = _Losses()


def realize_with_step(tensor: Tensor) -> Tensor:
    """Call this before a write to running statistics, which nothing else reads.

    The next `realize_step` computes them. If it fails it takes the write back, or every later step would repeat it.
    """
    if watching.watcher is None:
        cell = tensor._cell
        old = unshaped(cell.node)
        if old.op is Op.BUFFER or cell not in _losses.statistics:
            _losses.statistics[cell] = ref(old)
    return tensor


def realize_step(tensors: Iterable[Tensor]) -> None:
    """Compute `tensors` in one plan with the losses that `backward` has been called on since the last time."""
    cells, statistics = [tensor._cell for tensor in tensors], {}
    if watching.watcher is None:
        statistics = dict(_losses.statistics.items())
        # Sorted, since the order of a plan's roots is part of its key.
        cells += sorted([*_losses.cells, *statistics], key=attrgetter("node.serial"))
        _losses.cells.clear()
        _losses.statistics.clear()
    try:
        realize_cells(cells)
    except BaseException:
        for cell, old in statistics.items():
            take_back(cell, old())
        raise


def reachable(roots: Iterable[Step]) -> list[Step]:
    """Every step that `roots` depend on, oldest first."""
    seen = set(roots)
    stack = list(seen)
    while stack:
        for source in stack.pop().inputs:
            if source is not None and source not in seen:
                seen.add(source)
                stack.append(source)
    return sorted(seen, key=attrgetter("serial"))


def propagate(
    steps: Sequence[Step], seeds: Sequence[tuple[Step, Tensor]], targets: Collection[Step], retain: bool, create: bool
) -> dict[Step, Tensor]:
    """The gradient of each target that `seeds` reach. Nothing else is built."""
    needed: set[Step | None] = set(targets)
    for step in steps:
        if not needed.isdisjoint(step.inputs):
            needed.add(step)
    found: dict[Step, Tensor] = {}
    waiting: dict[Step, Any] = {}
    enabled, mode.enabled = mode.enabled, create
    autocast, mode.autocast = mode.autocast, ()  # the forward pass has settled every dtype
    try:
        for step, seed in seeds:
            _add(waiting, step, seed._frozen())
        for step in reversed(steps):
            gradient = waiting.pop(step, None)
            if gradient is None:
                continue
            if step.hooks:
                gradient = _through_hooks(step, gradient)
            if step in targets:
                found[step] = gradient
            wanted = [source in needed for source in step.inputs]
            if True not in wanted:
                continue
            if type(step) is Part:
                waiting.setdefault(step.inputs[0], {})[step.position] = gradient  # type: ignore[arg-type]
                continue
            for source, want, part in zip(step.inputs, wanted, step.gradients(gradient, wanted), strict=True):
                if want and source is not None and part is not None:
                    _add(waiting, source, part)
            if not retain:
                step.release()
        # Copies, since one gradient may have reached several targets.
        return {step: gradient.clone() for step, gradient in found.items()}
    finally:
        mode.enabled, mode.autocast = enabled, autocast


def _add(waiting: dict[Step, Any], step: Step, gradient: Tensor) -> None:
    if gradient._shape != step.shape:
        gradient = sum_to(gradient, step.shape)
    if gradient._dtype is not step.dtype:
        gradient = cast(gradient, step.dtype)
    earlier = waiting.get(step)
    waiting[step] = gradient if earlier is None else earlier + gradient


def sum_to(tensor: Tensor, shape: Shape) -> Tensor:
    result = wrap(summed_to(tensor._node(), shape), tensor._cell.device)
    return record(result, (tensor, Tensor._viewed, Expand(tensor._shape)))


def _through_hooks(step: Step, gradient: Tensor) -> Tensor:
    gradient = gradient._frozen()
    for hook in list((step.hooks or {}).values()):
        changed = hook(gradient)
        if changed is not None:
            if not isinstance(changed, Tensor):
                raise TypeError(f"a gradient hook must return a Tensor or None, not {type(changed).__name__}")
            if changed._shape != step.shape or changed._dtype is not step.dtype:
                raise RuntimeError(f"a hook changed a {step.dtype.name} gradient of shape {step.shape} to another kind")
            gradient = changed._frozen()
    return gradient


def _is_large(steps: Sequence[Step]) -> bool:
    return sum([prod(step.shape) for step in steps]) > LARGE_FORWARD


def accumulate(
    outputs: Sequence[Tensor],
    seeds: Sequence[tuple[Step, Tensor]],
    inputs: Sequence[Tensor] | None,
    retain: bool,
    create: bool,
) -> None:
    """Add gradients to the `.grad` of `inputs`, or of every leaf."""
    steps = reachable([step for step, _ in seeds])
    if inputs is None:
        kept = [(step, step.keeper()) for step in steps if step.keeper is not None]
        owners = {step: owner for step, owner in kept if owner is not None and owner._step is not None}
    else:
        owners = {tensor._recorded("backward"): tensor for tensor in inputs}
    earlier = [grad for owner in owners.values() if (grad := owner.grad) is not None]
    if earlier:
        realize_step(earlier)  # so that accumulation holds one micro-batch at a time
    if watching.watcher is None and not outputs[0].device._backend.is_host and _is_large(steps):
        realize_step(outputs)  # the device runs the forward pass while the host builds the rest
    with no_collection():
        gradients = propagate(steps, seeds, owners, retain, create)
    if watching.watcher is None:
        _losses.cells.update(output._cell for output in outputs)
        _losses.cells.update(cell for step in steps if step.loss is not None and (cell := step.loss()) is not None)
    with lock, recording(create):  # threads may share leaves
        for step, gradient in gradients.items():
            owner = owners[step]
            if gradient._dtype is not owner._dtype or gradient._cell.device is not owner._cell.device:
                gradient = gradient.to(owner)  # it was given other data after the forward pass
            grad = owner.grad
            if grad is None:
                owner.grad = gradient
            elif create:
                owner.grad = grad + gradient
            else:
                grad.add_(gradient)
