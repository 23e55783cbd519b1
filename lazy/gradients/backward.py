"""`backward`, which adds to `.grad`, and `grad`, which returns gradients."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Sequence
from math import prod
from typing import Any

from lazygrad.graph.lock import lock
from lazygrad.runtime.compute import no_collection
from lazygrad.tensor import evaluation
from lazygrad.tensor.arguments import need_tensor, same_device
from lazygrad.tensor.backprop import propagate, reachable
from lazygrad.tensor.core import Tensor
from lazygrad.tensor.hints import hinted, is_pytorchs
from lazygrad.tensor.tape import GradFn, Leaf, with_grad_mode

Tensors = Tensor | Sequence[Tensor]
Seeds = Tensor | Sequence[Tensor | None] | None


def _as_list(name: str, value: object) -> list[Any]:
    if isinstance(value, Tensor) or is_pytorchs(value):  # which is refused by name later
        return [value]
    if not isinstance(value, Iterable):
        raise TypeError(f"{name}: expected a Tensor or a sequence of them, not {type(value).__name__}")
    return list(value)


def _listed(name: str, tensors: Tensors) -> list[Tensor]:
    listed = _as_list(name, tensors)
    for tensor in listed:
        need_tensor(name, tensor)
    if not listed:
        raise RuntimeError(f"{name}: the list of tensors is empty")
    return listed


def _seeds(name: str, outputs: list[Tensor], given: Seeds) -> list[tuple[GradFn, Tensor]]:
    gradients = [None] * len(outputs) if given is None else _as_list(name, given)
    if len(gradients) != len(outputs):
        raise RuntimeError(f"{name}: got {len(gradients)} gradients for {len(outputs)} tensors")
    seeds = []
    for output, gradient in zip(outputs, gradients, strict=True):
        grad_fn = output._recorded(name)
        if gradient is None:
            if prod(output._shape) != 1:
                raise RuntimeError(f"{name}: a tensor of shape {output._shape} is no scalar, so pass its gradient")
            gradient = output.new_ones(output._shape)
        same_device(name, output, gradient)
        if gradient._shape != output._shape:
            error = RuntimeError(f"{name}: a gradient of shape {gradient._shape} does not match {output._shape}")
            raise hinted(error, gradient, output)
        seeds.append((grad_fn, gradient))
    return seeds


def backward(
    tensors: Tensors,
    grad_tensors: Seeds = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    *,
    inputs: Tensors | None = None,
) -> None:
    """Add the gradient of `tensors` to the `.grad` of each leaf that they depend on, or of `inputs` alone."""
    outputs = _listed("backward", tensors)
    seeds = _seeds("backward", outputs, grad_tensors)
    retain = create_graph if retain_graph is None else retain_graph
    accumulate(outputs, seeds, None if inputs is None else _listed("backward", inputs), retain, create_graph)


def tensor_backward(
    self: Tensor,
    gradient: Tensor | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    inputs: Tensors | None = None,
) -> None:
    """Add the gradient of this tensor to the `.grad` of each leaf that it depends on, or of `inputs` alone."""
    backward(self, gradient, retain_graph, create_graph, inputs=inputs)


def grad(
    outputs: Tensors,
    inputs: Tensors,
    grad_outputs: Seeds = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool | None = None,
    *,
    materialize_grads: bool = False,
) -> tuple[Any, ...]:
    """The gradient of `outputs` for each of `inputs`. With `create_graph` they can be differentiated again."""
    if not only_inputs:
        raise ValueError("grad: only_inputs=False is not supported: use backward()")
    seeds = _seeds("grad", _listed("grad", outputs), grad_outputs)
    tensors = _listed("grad", inputs)
    targets = [tensor._recorded("grad") for tensor in tensors]
    retain = create_graph if retain_graph is None else retain_graph
    found = propagate(reachable([grad_fn for grad_fn, _ in seeds]), seeds, set(targets), retain, create_graph)
    for position, (tensor, target) in enumerate(zip(tensors, targets, strict=True)):
        if target not in found and materialize_grads:
            found[target] = tensor.new_zeros(tensor._shape, requires_grad=create_graph)
        elif target not in found and not allow_unused:
            raise RuntimeError(f"grad: input {position} was not used to make the outputs: pass allow_unused=True")
    return tuple(map(found.get, targets))


def _present_grads(tensors: Iterable[Tensor]) -> list[Tensor]:
    grads = [tensor.grad for tensor in tensors]  # read once, since another thread may clear them
    return [grad for grad in grads if grad is not None]


class _Running(threading.local):
    """What to call at the end of the `backward` that is running, as an ordered set."""

    callbacks: dict[Callable[[], None], None] | None = None


_running = _Running()


def after_backward_through(tensor: Tensor, callback: Callable[[], None]) -> None:
    """Each `backward` that passes through `tensor` calls `callback` once, when every `.grad` is in place."""

    def note(gradient: Tensor) -> None:
        if _running.callbacks is not None:
            _running.callbacks[callback] = None

    for each in (tensor, tensor._root()):  # after a write in place, a view's history goes through its base alone
        if each.requires_grad and type(each._history()) is not Leaf:
            each.register_hook(note)


def accumulate(
    outputs: Sequence[Tensor],
    seeds: Sequence[tuple[GradFn, Tensor]],
    inputs: Sequence[Tensor] | None,
    retain: bool,
    create: bool,
) -> None:
    """Add gradients to the `.grad` of `inputs`, or of every leaf."""
    grad_fns = reachable([grad_fn for grad_fn, _ in seeds])
    if inputs is None:
        kept = [(grad_fn, grad_fn.owner()) for grad_fn in grad_fns if grad_fn.owner is not None]
        owners = {grad_fn: owner for grad_fn, owner in kept if owner is not None and owner._grad_fn is not None}
    else:
        owners = {tensor._recorded("backward"): tensor for tensor in inputs}
    evaluation.before_backward(outputs, grad_fns, _present_grads(owners.values()))
    callbacks: dict[Callable[[], None], None] = {}
    outer, _running.callbacks = _running.callbacks, callbacks
    try:
        with no_collection():
            gradients = propagate(grad_fns, seeds, owners, retain, create)
    finally:
        _running.callbacks = outer
    evaluation.after_backward(outputs, grad_fns)
    with lock, with_grad_mode(create):  # threads may share leaves
        for grad_fn, gradient in gradients.items():
            owner = owners[grad_fn]
            if gradient._dtype is not owner._dtype or gradient._cell.device is not owner._cell.device:
                gradient = gradient.to(owner)  # it was given other data after the forward pass
            grad = owner.grad
            if grad is None:
                owner.grad = gradient
            elif create:
                owner.grad = grad + gradient
            else:
                grad.add_(gradient)
    for callback in callbacks:
        callback()
