"""The `Tensor` class: a cell, the views through which it is seen, and its place on the tape.

Its ops are plain functions in `functions/`, whose `methods.py` lists those that are also methods.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from math import prod
from typing import TYPE_CHECKING, Any, Self

from lazygrad.graph.lock import lock, locked
from lazygrad.graph.node import Node
from lazygrad.ops.dtypes import DType
from lazygrad.ops.shapes import Shape
from lazygrad.runtime.cell import Cell, ReadOnlyCell, watching
from lazygrad.runtime.changes import note_change
from lazygrad.runtime.devices import Device
from lazygrad.tensor.evaluation import note_tensor
from lazygrad.tensor.hints import hinted, kind_of
from lazygrad.tensor.ranges import MAX_RANK, need_possible
from lazygrad.tensor.size import Size
from lazygrad.tensor.tape import GradFn, Gradients, Hook, Joint, Leaf, RemovableHandle, Rules, mode, with_grad_mode
from lazygrad.tensor.views import LONG_CHAIN, View

if TYPE_CHECKING:
    from lazygrad.gradients.methods import Methods
else:

    class Methods:
        """The layers above import this file, so they add their methods afterwards."""

        __slots__ = ()


_new = object.__new__


class Tensor(Methods):
    """An array on a device, computed when its value is needed. `Tensor(data)` is `tensor(data)`."""

    __slots__ = (
        "__dict__",
        "__weakref__",
        "_base",
        "_base_grad_fn",
        "_cell",
        "_dtype",
        "_grad",
        "_grad_fn",
        "_leaf",
        "_shape",
        "_views",
    )  # fmt: skip
    __array_priority__ = 1000  # so that numpy leaves `array * tensor` to us

    _cell: Cell
    _views: tuple[View, ...]
    _shape: Shape
    _dtype: DType
    _grad: Tensor | None
    _grad_fn: GradFn | None  # read it through `_history`
    _base: Tensor | None  # for a view, the tensor whose history a write through it changes
    _base_grad_fn: GradFn | None  # the base's history when `_grad_fn` was made
    _leaf: Leaf  # unset until it first requires a gradient

    def _node(self) -> Node:
        """The current value."""
        # Every operand comes through here, so it spares a call, and an empty loop, where they would do nothing.
        node = self._cell.node
        if node.claimed or watching.watcher is not None:
            node = self._cell.read()
        if self._views:
            for view in self._views:
                node = view.apply(node)
        return node

    def _share(self, other: Tensor) -> None:
        self._cell, self._views, self._shape, self._dtype = other._cell, other._views, other._shape, other._dtype

    def _frozen(self) -> Tensor:
        """The current value and history, out of the reach of later writes."""
        copy = wrap(self._node(), self._cell.device)
        copy._grad_fn = self._history()
        return copy

    def _aliased(self, view: View) -> Tensor:
        """A view, for the caller to give a history."""
        if len(view.shape) > MAX_RANK:
            need_possible("view", view.shape)
        base, views = self._root(), self._views
        if len(views) > LONG_CHAIN and len(views) > len(base._views) and (both := views[-1].then(view)):
            views, view = views[:-1], both
        result = _new(Tensor)
        result._cell = self._cell
        result._views = (*views, view)
        result._shape = view.shape
        result._dtype = self._dtype
        result._grad = result._grad_fn = None
        result._base, result._base_grad_fn = base, base._grad_fn
        return result

    def _viewed(self, view: View) -> Tensor:
        result = self._aliased(view)  # first, so that it notices a history that another thread gives the base now
        if mode.enabled and self._history() is not None:
            return record(result, (self, _unviewed, view, self._shape))
        return result

    def _root(self) -> Tensor:
        """The tensor that this is a view of, or itself."""
        base = self._base
        if base is None:
            return self
        if base._base is not None:  # it changed shape in place, and is now a view of its old self
            base = self._base = base._base
        if base._cell is not self._cell or (base._views and base._views != self._views[: len(base._views)]):
            self._base = self._base_grad_fn = None  # it was given other data
            return self
        return base

    def _history(self) -> GradFn | None:
        """How the current value was made. A view's history is made again after a recorded write to its base."""
        if self._base is not None:
            base = self._root()
            if base is not self and base._grad_fn is not self._base_grad_fn:
                self._follow(base)
        return self._grad_fn

    @locked
    def _follow(self, base: Tensor) -> None:
        if base._grad_fn is not None:  # a base that was only detached leaves its views their history
            with with_grad_mode(True):
                again = base
                for view in self._views[len(base._views) :]:
                    again = again._viewed(view)
            self._continue_from(again._grad_fn)
        self._base_grad_fn = base._grad_fn

    def _continue_from(self, grad_fn: GradFn | None) -> None:
        if grad_fn is not None and self._grad_fn is not None:
            grad_fn.owner, self._grad_fn.owner = self._grad_fn.owner, None
        self._grad_fn = grad_fn

    def _become_leaf(self) -> None:
        """Reuse the earlier `Leaf`, so that its hooks and earlier graphs outlast `requires_grad_(False)`."""
        earlier = getattr(self, "_leaf", None)
        if earlier is None or (earlier.shape, earlier.dtype) != (self._shape, self._dtype):
            self._leaf = Leaf(self)
            self._leaf.hooks = None if earlier is None else earlier.hooks
        self._grad_fn = self._leaf

    @property
    def shape(self) -> Size:
        """The size of each dimension."""
        return Size(self._shape)

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return len(self._shape)

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        return self._dtype

    @property
    def device(self) -> Device:
        """Where the elements live."""
        return self._cell.device

    @property
    def is_cuda(self) -> bool:
        """Whether it is on a "cuda" device."""
        return self._cell.device.type == "cuda"

    @property
    def is_cpu(self) -> bool:
        """Whether it is on the "numpy" device."""
        return self._cell.device.type == "numpy"

    @property
    def itemsize(self) -> int:
        """The bytes in which one element is stored."""
        return self._dtype.itemsize

    @property
    def nbytes(self) -> int:
        """The bytes in which all elements are stored."""
        return prod(self._shape) * self._dtype.itemsize

    @property
    def T(self) -> Tensor:
        """A view with the dimensions in reverse order."""
        return self.permute(*reversed(range(len(self._shape))))

    @property
    def mT(self) -> Tensor:
        """A view with the last two dimensions swapped."""
        if len(self._shape) == 1:
            raise RuntimeError(f"mT: needs a matrix or a batch of them, not shape {self._shape}")
        return self.transpose(-1, -2 if self._shape else 0)

    def detach(self) -> Tensor:
        """A tensor that shares these elements and has no history."""
        result = _new(Tensor)
        result._share(self)
        result._grad = result._grad_fn = result._base = result._base_grad_fn = None
        return result

    def detach_(self) -> Self:
        """Drop the history."""
        if self.is_leaf:
            self.requires_grad = False
        else:
            note_change(self._cell)
        self._grad_fn = self._base = self._base_grad_fn = None
        return self

    @property
    def data(self) -> Tensor:
        """The same as `detach()`. Assign to it to make this tensor share another's elements."""
        return self.detach()

    @data.setter
    @locked
    def data(self, other: Tensor) -> None:
        if not isinstance(other, Tensor):
            raise TypeError(f"data must be a Tensor, not {kind_of(other)}")
        grad_fn = self._history()
        if grad_fn is not None and not other._dtype.is_floating_point:
            raise hinted(RuntimeError(f"data: a tensor that requires a gradient cannot hold {other.dtype.name}"), other)
        if other._cell is self._cell and other._views == self._views:
            return
        if grad_fn is not None and type(grad_fn) is not Leaf and other._shape != self._shape:
            raise RuntimeError(f"data: a tensor with history cannot change shape from {self._shape} to {other._shape}")
        note_change(self._cell)
        self._share(writable(other))
        self._base = self._base_grad_fn = None
        if type(grad_fn) is Leaf:
            self._become_leaf()

    @property
    def requires_grad(self) -> bool:
        """Whether ops on it are recorded for `backward`."""
        return self._history() is not None

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        if bool(value) == (self._history() is not None):
            return
        if not self.is_leaf:
            raise RuntimeError("requires_grad can be changed only on leaf tensors: use detach()")
        if not self._dtype.is_floating_point:
            error = RuntimeError(f"only floating point tensors can require gradients, not {self._dtype.name}")
            raise hinted(error, self)
        note_change(self._cell)
        self._grad_fn = self._base = self._base_grad_fn = None
        if value:
            self._become_leaf()

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Set `requires_grad`."""
        self.requires_grad = requires_grad
        return self

    @property
    def is_leaf(self) -> bool:
        """Whether no recorded op made it."""
        return self.grad_fn is None

    @property
    def grad_fn(self) -> object | None:
        """An opaque record of the op that made it, or None for a leaf."""
        grad_fn = self._history()
        return None if type(grad_fn) is Leaf else grad_fn

    @property
    def grad(self) -> Tensor | None:
        """The gradient that `backward` has accumulated."""
        if watching.watcher is not None:
            watching.watcher.grad_read(self)
        grad = self._grad
        if grad is None:
            with lock:  # a call under `jit` in another thread drops the gradients that it is about to replace
                return self._grad
        return grad

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        if value is not None:
            if not isinstance(value, Tensor):
                raise TypeError(f"grad must be a Tensor or None, not {kind_of(value)}")
            if value is self:
                raise RuntimeError("a tensor cannot be its own grad")
            if value._shape != self._shape or value._dtype is not self._dtype or value.device is not self.device:
                raise RuntimeError(f"grad: {_describe(value)} does not match the tensor's {_describe(self)}")
        if watching.watcher is not None:
            watching.watcher.grad_written(self)
        with lock:
            self._grad = value

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    def retain_grad(self) -> None:
        """Have `backward` fill `.grad` although this is not a leaf."""
        self._recorded("retain_grad").owner = weakref.ref(self)

    def register_hook(self, hook: Hook) -> RemovableHandle:
        """Call `hook` with each gradient of this tensor. A tensor that it returns replaces the gradient."""
        grad_fn = self._recorded("register_hook")
        if not callable(hook):
            raise TypeError(f"register_hook: expected a function, not {type(hook).__name__}")
        if grad_fn.hooks is None:
            grad_fn.hooks = {}
        handle = RemovableHandle(grad_fn.hooks, self._cell)
        grad_fn.hooks[handle._key] = hook
        note_change(self._cell)
        return handle

    def _recorded(self, name: str) -> GradFn:
        grad_fn = self._history()
        if grad_fn is None:
            raise RuntimeError(f"{name}: the tensor does not require grad and has no grad_fn")
        return grad_fn


def wrap(node: Node, device: Device) -> Tensor:
    """A fresh tensor with no history."""
    tensor = _new(Tensor)
    tensor._cell = cell = Cell(node, device)
    note_tensor(cell)
    tensor._views = ()
    tensor._shape = node.shape
    tensor._dtype = node.dtype
    tensor._grad = tensor._grad_fn = tensor._base = tensor._base_grad_fn = None
    return tensor


def writable(tensor: Tensor) -> Tensor:
    """`tensor`, or a copy with no history if it is read-only."""
    return wrap(tensor._node(), tensor._cell.device) if type(tensor._cell) is ReadOnlyCell else tensor


def _describe(tensor: Tensor) -> str:
    return f"{tensor._dtype.name} {tensor._shape} on {tensor.device}"


def _unviewed(gradient: Tensor, view: View, shape: Shape) -> Tensor:
    result = wrap(view.adjoint(gradient._node(), shape), gradient._cell.device)
    return record(result, (gradient, Tensor._viewed, view))


def tracked(*operands: object) -> bool:
    """Whether an op on these would be recorded."""
    return mode.enabled and any([isinstance(x, Tensor) and x._history() is not None for x in operands])


def record(result: Tensor, *rules: tuple[Any, ...]) -> Tensor:
    """Give `result` its history. Each rule is (operand, function, *arguments).

    The operand's gradient is `function(gradient, *arguments)`. Arguments are saved only if that operand needs a
    gradient. Functions must take tensors this way and not by closure, or they would see later writes.
    """
    if not mode.enabled or not result._dtype.is_floating_point:
        return result
    inputs, kept = [], []
    for rule in rules:
        operand = rule[0]
        if isinstance(operand, Tensor) and (source := operand._history()) is not None:
            inputs.append(source)
            kept.append(list(rule[1:]))
    if inputs:
        result._grad_fn = _saving(Rules(result, inputs), result, kept)
    return result


def record_joint(
    result: Tensor, operands: Sequence[Tensor | None], function: Callable[..., Gradients], *arguments: Any
) -> Tensor:
    """As `record`, with one `function(gradient, wanted, *arguments)` that gives each operand's gradient."""
    if result._dtype.is_floating_point and tracked(*operands):
        grad_fn = Joint(result, [None if operand is None else operand._history() for operand in operands])
        result._grad_fn = _saving(grad_fn, result, [[function, *arguments]])
    return result


def _saving(grad_fn: Rules, result: Tensor, rules: list[list[Any]]) -> GradFn:
    grad_fn.rules, grad_fn.result, grad_fn.saves = rules, None, False
    for rule in rules:
        for position, item in enumerate(rule):
            if item is result:
                if grad_fn.result is None:
                    grad_fn.result = result._frozen()
                rule[position], grad_fn.saves = grad_fn.result, True
            elif isinstance(item, Tensor):
                rule[position], grad_fn.saves = item._frozen(), True
    return grad_fn


def unchanged(gradient: Tensor) -> Tensor:
    """The rule of an op that passes its gradient on."""
    return gradient
