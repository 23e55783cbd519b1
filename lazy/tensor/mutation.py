"""Writing to a tensor. A write replaces the node in the cell, so every alias sees it and earlier results do not.

The new node is the whole tensor, even if one element changes. So a write holds the lock from its first look at the old
value, or it would undo what another thread wrote in between.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Concatenate

from lazygrad.graph import build
from lazygrad.graph.lock import lock, locked
from lazygrad.runtime.cell import watching
from lazygrad.runtime.changes import note_change
from lazygrad.tensor.arguments import P, need_tensor
from lazygrad.tensor.core import Tensor, record, unchanged, wrap
from lazygrad.tensor.evaluation import note_write
from lazygrad.tensor.hints import hinted
from lazygrad.tensor.promotion import ZERO, Operand, as_number, can_cast, cast, node_as
from lazygrad.tensor.tape import Leaf, mode, with_grad_mode
from lazygrad.tensor.views import View, put_through, zeros


def assign(target: Tensor, value: Tensor, *, replaces: bool = False, is_new: bool = False) -> Tensor:
    """Write `value`, which has the dtype and device of `target` and broadcasts to it.

    `replaces` says that `value` was not computed from `target`, whose old value then gets a gradient of zero.
    `is_new` says that `target` is an op's own result, so a bad index elsewhere must not make it skip the write.
    """
    with lock:
        _assign_locked(target, value, replaces, is_new)
    note_write(target._cell)
    return target


def _assign_locked(target: Tensor, value: Tensor, replaces: bool = False, is_new: bool = False) -> None:
    node, cell = build.expand(value._node(), target._shape), target._cell
    if target._views:
        node = put_through(target._views, cell.read(), node)
    if mode.enabled:
        record_write(target, value, replaces)
    cell.write(node, is_new)


def record_write(target: Tensor, value: Tensor, replaces: bool = False) -> None:
    """Give the base of `target` the history that it has after the write."""
    base = target._root()
    if base._grad_fn is None and value._history() is None:
        return
    if type(base._grad_fn) is Leaf:
        what = "a leaf tensor" if base is target else "a view of a leaf tensor"
        raise RuntimeError(f"{what} that requires grad cannot be changed in place, except under no_grad()")
    if base._grad_fn is not None and target._history() is None:
        raise RuntimeError("a view made under no_grad() cannot be changed in place while its base requires grad")
    views = target._views[len(base._views) :] if base is not target else ()
    rules: list[tuple[Any, ...]] = [(value, _shown, views)]
    if views or replaces or value._history() is None:
        rules.append((base, _hidden, views))
    if watching.watcher is not None:
        watching.watcher.history_written(base)
    note_change(base._cell)
    base._continue_from(record(base.detach(), *rules)._grad_fn)


def _shown(gradient: Tensor, views: Sequence[View]) -> Tensor:
    for view in views:
        gradient = gradient._viewed(view)
    return gradient


def _hidden(gradient: Tensor, views: Sequence[View]) -> Tensor:
    blank = zeros(views[-1].shape if views else gradient._shape, gradient._dtype)
    result = wrap(put_through(views, gradient._node(), blank), gradient._cell.device)
    return record(result, (gradient, _hidden, views))


def _fitted(name: str, result: Tensor, target: Tensor) -> Tensor:
    if result._shape != target._shape:
        raise RuntimeError(f"{name}: a result of shape {result._shape} does not fit a tensor of {target._shape}")
    if result._cell.device is not target._cell.device:
        raise RuntimeError(f"{name}: tensors are on different devices, {target.device} and {result.device}: use to()")
    if result._dtype is target._dtype:
        return result
    if not can_cast(result._dtype, target._dtype):
        raise RuntimeError(f"{name}: a {result._dtype.name} result cannot be stored in {target._dtype.name}")
    return cast(result, target._dtype)


def in_place(op: Callable[Concatenate[Tensor, P], Tensor]) -> Callable[Concatenate[Tensor, P], Tensor]:
    """The form of `op` that writes its result to its first operand."""
    name = f"{op.__name__}_"

    @functools.wraps(op)
    def write(self: Tensor, /, *args: P.args, **kwargs: P.kwargs) -> Tensor:
        with lock:
            autocast, mode.autocast = mode.autocast, ()  # the result's dtype is given
            try:
                result = _fitted(name, op(self, *args, **kwargs), self)
            except Exception as error:
                hinted(error, self, args, kwargs)
                raise
            finally:
                mode.autocast = autocast
            _assign_locked(self, result)
        note_write(self._cell)
        return self

    write.__name__ = write.__qualname__ = name
    write.__doc__ = f"`{op.__name__}`, in place."
    return write


def reshaping_in_place(op: Callable[Concatenate[Tensor, P], Tensor]) -> Callable[Concatenate[Tensor, P], Tensor]:
    """The form of a view op that changes the shape of its operand."""

    @functools.wraps(op)
    @locked
    def change(self: Tensor, /, *args: P.args, **kwargs: P.kwargs) -> Tensor:
        if type(self._history()) is Leaf:
            if mode.enabled:
                raise RuntimeError("a leaf tensor that requires grad cannot change shape, except under no_grad()")
            self.data = op(self, *args, **kwargs)
            return self
        old = self.detach()
        old._grad_fn, old._base, old._base_grad_fn = self._grad_fn, self._base, self._base_grad_fn
        with with_grad_mode(True):
            result = op(old, *args, **kwargs)
        note_change(self._cell)
        self._share(result)
        self._continue_from(result._grad_fn)
        self._base, self._base_grad_fn = result._base, result._base_grad_fn
        return self

    change.__name__ = change.__qualname__ = f"{op.__name__}_"
    change.__doc__ = f"`{op.__name__}`, in place."
    return change


def matching(name: str, value: Operand, target: Tensor) -> Tensor:
    """A tensor or a number as a tensor with the dtype and device of `target`."""
    if isinstance(value, Tensor):
        return cast(value, target._dtype) if value._cell.device is target._cell.device else value.to(target)
    return wrap(node_as(as_number(name, value), target._dtype), target._cell.device)


def copy_(self: Tensor, src: Operand, non_blocking: bool = False) -> Tensor:
    """Write `src`, which is broadcast, cast and moved to fit. `non_blocking` is a speed hint, and is ignored."""
    value = matching("copy_", src, self)
    extra = len(value._shape) - len(self._shape)
    if extra > 0 or any(m not in (1, n) for m, n in zip(value._shape, self._shape[-extra:], strict=False)):
        error = RuntimeError(f"copy_: cannot broadcast a value of shape {value._shape} to {self._shape}")
        raise hinted(error, self, src)
    return assign(self, value, replaces=True)


def fill_(self: Tensor, value: Operand) -> Tensor:
    """Set every element to a number or a 0-d tensor."""
    if isinstance(value, Tensor) and value._shape:
        raise RuntimeError(f"fill_: needs a number or a 0-d tensor, not shape {value._shape}")
    return copy_(self, value)


def zero_(self: Tensor) -> Tensor:
    """Set every element to 0."""
    return copy_(self, ZERO)


def clone(input: Tensor, *, memory_format: object = None) -> Tensor:
    """A copy that shares no elements, and through which gradients flow. `memory_format` is ignored."""
    need_tensor("clone", input)
    return record(wrap(input._node(), input._cell.device), (input, unchanged))
