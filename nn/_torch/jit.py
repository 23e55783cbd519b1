"""`jit` for a function of PyTorch's tensors.

Our `jit` records a function of our tensors, so this is an adapter around it. Going in, each argument becomes its
structure and our tensors. Coming out, the result does. The parameters' gradients live in PyTorch, where a replay
cannot reach them, so they go in and come out in the same way. A call that cannot be replayed runs as it is.
"""

from __future__ import annotations

import functools
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import torch

from lazygrad import Tensor, _internal
from lazygrad.nn._torch.autograd import Activity, graph_of, this_thread
from lazygrad.nn._torch.dispatch import Function
from lazygrad.nn._torch.layouts import Sizes, is_dense
from lazygrad.nn._torch.memory import NAME, holding, is_ours, shared, value_of
from lazygrad.nn._torch.nesting import Structure, Walk, is_holder, together, write_back
from lazygrad.nn._torch.optimizers import Rates, parameters_of

_STATE = "PyTorch's modes and gradients"  # a keyword that no function has
_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
_KEPT = "kept"  # for a gradient that is still the tensor that it was


@contextmanager
def tracing() -> Iterator[None]:
    """Libraries read no values on the host while they believe that PyTorch's compiler is tracing them."""
    outer, torch.compiler._is_compiling_flag = torch.compiler._is_compiling_flag, True
    try:
        yield
    finally:
        torch.compiler._is_compiling_flag = outer


@contextmanager
def _watching() -> Iterator[Activity]:
    hook = torch.nn.modules.module.register_module_forward_pre_hook(lambda module, _: _internal.note_call(module))
    this_thread.activity = Activity()
    try:
        with tracing():
            yield this_thread.activity
    finally:
        this_thread.activity = None
        hook.remove()


def _modes() -> Hashable:
    autocast = torch.is_autocast_enabled(NAME) and torch.get_autocast_dtype(NAME)
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.get_default_dtype(), autocast


def _strides(tensor: torch.Tensor) -> Sizes | None:
    return tensor.stride() if not tensor.is_contiguous() and is_dense(tuple(tensor.shape), tensor.stride()) else None


def _is_theirs(value: Any) -> bool:
    return isinstance(value, torch.Tensor) or is_holder(value)


@dataclass(frozen=True, slots=True)
class _Key:
    """An argument that our `jit` compares as a whole, where it would walk a tuple."""

    value: Hashable


class _Arguments:
    """The arguments of one call that hold something of PyTorch's, taken apart. The others are left to our `jit`."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.walk = Walk()
        self.structures: dict[int | str, Structure] = {}  # by position or keyword
        self.refusal: str | None = None  # why the call cannot be recorded
        self.args = tuple([self._passed(place, value) for place, value in enumerate(args)])
        self.kwargs = {place: self._passed(place, value) for place, value in kwargs.items()}

    def _passed(self, place: int | str, value: Any) -> Any:
        if not _is_theirs(value) and not any(map(_is_theirs, _internal.leaves(value))):
            return value
        met, leaves = len(self.walk.met), len(self.walk.leaves)
        self.structures[place] = structure = self.walk.apart(value)
        found = self.walk.leaves[leaves:]
        strides = tuple([_strides(leaf) for leaf in found if isinstance(leaf, torch.Tensor)])
        classes = tuple(dict.fromkeys(map(type, (value, *self.walk.met[met:]))))  # for their methods
        return _Key((structure, strides)), classes, tuple(map(self._leaf, found))

    def _leaf(self, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        if not is_ours(leaf):
            self.refusal = f"a tensor argument is on {leaf.device}. Move it to the device before the call"
        elif type(leaf) not in _PLAIN_TENSORS:
            self.refusal = f"an argument is a {type(leaf).__name__}. Pass a plain tensor"
        elif leaf.requires_grad and (leaf.is_leaf or torch.is_grad_enabled()):
            self.refusal = "an argument requires a gradient. Close over a parameter, and detach() anything else"
        else:
            try:
                return shared(leaf)
            except RuntimeError as error:
                self.refusal = f"of an argument: {str(error).removeprefix('from_torch: ')}"
        return None

    def with_stand_ins(self, given: dict[int | str, Any]) -> list[Any]:
        """Put the arguments together again in `given`, which our `jit` passed. Gives a counterpart of `walk.met`."""
        passed = [leaf for place in self.structures for leaf in given[place][2]]
        pairs = zip(self.walk.leaves, passed, strict=True)
        leaves = iter([holding(new, _strides(old)) if isinstance(old, torch.Tensor) else new for old, new in pairs])
        copies: list[Any] = []
        for place, structure in self.structures.items():
            given[place] = together(structure, leaves, copies)
        return copies

    def are_changed(self, given: dict[int | str, Any], copies: list[Any]) -> bool:
        """Whether the function has done more to the copies of the containers than write to their tensors."""
        again = Walk()
        is_same = all(again.apart(given[place]) == structure for place, structure in self.structures.items())
        return not is_same or list(map(id, again.met)) != list(map(id, copies))

    def holders(self) -> Hashable:
        """The classes of its caches and batches, and whether these have anything in them yet."""
        holders = [each for each in self.walk.met if is_holder(each)]
        is_filled = any(isinstance(x, torch.Tensor) for each in holders for x in vars(each).values())
        return frozenset(map(type, holders)), is_filled


@dataclass(frozen=True, eq=False)
class _Layout:
    """How to make a result, and the gradients, from the tensors that a replay gives."""

    structure: Structure
    strides: list[Sizes | Literal[False] | None]  # for each leaf: False if it is not one of PyTorch's tensors
    written: list[int]  # places among what the arguments' walk met, and then among the parameters

    def result(self, leaves: list[Any], arguments: _Arguments) -> Any:
        pairs = zip(leaves, self.strides, strict=True)
        tensors = [leaf if strides is False else holding(leaf, strides) for leaf, strides in pairs]
        return together(self.structure, iter(tensors), list(arguments.walk.met))


class Jitted:
    def __init__(self, function: Function, jit: Callable[[Function], _internal.frontend.Jitted]) -> None:
        self._function = function
        self._recorded = jit(functools.wraps(function, updated=())(lambda *args, **kwargs: self._run(args, kwargs)))
        self._parameters: list[weakref.ref[torch.Tensor]] = []  # those whose gradients the function sets or uses
        self._new_parameters: list[weakref.ref[torch.Tensor]] = []
        self._refusals: dict[Hashable, str] = {}  # what recordings have shown, by the modes and the holders
        self._plain_calls = 0
        self._rates = Rates()
        # Of the call that is underway. The lock is held throughout.
        self._arguments: _Arguments | None = None
        self._own_result: list[Any] = []  # if no replay could give it

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if _internal.is_recording():
            return self._function(*args, **kwargs)
        arguments = _Arguments(args, kwargs)
        refusal = arguments.refusal or (self._refusals and self._refusals.get((_modes(), arguments.holders())))
        if not refusal:
            self._plain_calls = 0
            with _internal.lock, self._rates.as_tensors():
                return self._through_jit(arguments)
        self._plain_calls += 1
        if self._plain_calls == _internal.frontend.PATIENCE:
            name = getattr(self._function, "__name__", type(self._function).__name__)
            times = f"{self._plain_calls} times in a row"
            warnings.warn(f"jit has not replayed {name} {times}, since {refusal}", stacklevel=3)
        return self._function(*args, **kwargs)

    def replay_at_once(self, args: tuple[Any, ...], kwargs: dict[str, Any], times: int) -> tuple[Any] | None:
        arguments = _Arguments(args, kwargs)
        if arguments.refusal or self._parameters or self._new_parameters:  # gradients come out after each call
            return None
        state: Any = _Key(_modes()), []
        replayed = self._recorded.replay_at_once(arguments.args, arguments.kwargs | {_STATE: state}, times)
        if replayed is None:
            return None
        layout, leaves, _ = replayed[0]
        return (layout.result(leaves, arguments),)

    def _through_jit(self, arguments: _Arguments) -> Any:
        self._parameters += [reference for reference in self._new_parameters if reference() is not None]
        self._new_parameters = []
        parameters = [reference() for reference in self._parameters]
        before = [None if parameter is None else parameter.grad for parameter in parameters]
        state = _Key(_modes()), [None if grad is None else shared(grad) for grad in before]
        after = before
        _set_grads(parameters, [None] * len(parameters))  # or guards would take each new gradient for a change
        self._arguments = arguments
        try:
            layout, leaves, grads = self._recorded.call(arguments.args, arguments.kwargs | {_STATE: state})
            after = [old if new is _KEPT else _holding(new) for old, new in zip(before, grads, strict=True)]
        finally:
            self._arguments, own_result, self._own_result = None, self._own_result, []
            _set_grads(parameters, after)
        if own_result:
            return own_result[0]
        if layout.written:  # so that PyTorch refuses a backward pass that needs their old values
            tensors = [*arguments.walk.met, *parameters]
            torch.autograd.graph.increment_version([tensors[i] for i in layout.written if tensors[i] is not None])
        return layout.result(leaves, arguments)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """What our `jit` records."""
        arguments = self._arguments
        assert arguments is not None
        parameters, grads = [reference() for reference in self._parameters], list(map(_holding, kwargs.pop(_STATE)[1]))
        given: dict[int | str, Any] = dict(enumerate(args)) | kwargs
        copies = arguments.with_stand_ins(given)
        key, random_state = (_modes(), arguments.holders()), torch.get_rng_state()
        versions = list(map(_version, [*copies, *parameters]))
        _set_grads(parameters, grads)
        try:
            with _watching() as activity:
                result = self._function(*[given[i] for i in range(len(args))], **{k: given[k] for k in kwargs})
            pairs = zip(parameters, grads, strict=True)
            new_grads = [_KEPT if p is None or p.grad is old else _value(p.grad) for p, old in pairs]
        finally:
            _set_grads(parameters, [None] * len(parameters))
            is_changed = arguments.are_changed(given, copies)
            if is_changed:
                write_back(copies, arguments.walk.met)
        self._learn_from(activity)
        written = [i for i, each in enumerate([*copies, *parameters]) if _version(each) != versions[i]]
        for i in written:
            if i < len(copies):
                _check_write(arguments.walk.met[i], copies[i], activity)
        walk = Walk(copies)
        structure = walk.apart(result)
        refusal = _refusal(is_changed, random_state, walk.leaves, activity)
        if refusal is not None:
            self._refusals[key] = refusal
            _internal.guard(refusal, object)
            self._own_result.append(together(structure, iter(walk.leaves), list(arguments.walk.met)))
            return None, [], new_grads
        strides: list[Any] = [_strides(leaf) if isinstance(leaf, torch.Tensor) else False for leaf in walk.leaves]
        leaves = [_value(leaf) if isinstance(leaf, torch.Tensor) else leaf for leaf in walk.leaves]
        return _Layout(structure, strides, written), leaves, new_grads

    def _learn_from(self, activity: Activity) -> None:
        """Note the parameters that the call trained."""
        trained = list(activity.leaves)
        for optimizer in activity.optimizers:
            trained += parameters_of(optimizer)
            self._rates.watch(optimizer)
        known = {id(reference()) for reference in self._parameters}
        new = {id(tensor): tensor for tensor in trained if id(tensor) not in known and is_ours(tensor)}
        self._new_parameters = [weakref.ref(tensor) for tensor in sorted(new.values(), key=torch.Tensor.data_ptr)]


def _check_write(argument: torch.Tensor, stand_in: torch.Tensor, activity: Activity) -> None:
    if _has_history(stand_in, activity.freed):
        raise RuntimeError("jit: the function writes a value with a history to an argument: return it instead")
    if not is_dense(tuple(argument.shape), argument.stride()):
        # The stand-in has no gaps, so `contiguous` and `reshape` may have aliased it where they would have copied.
        raise RuntimeError("jit: the function writes to an argument whose elements have gaps: pass the whole tensor")


def _refusal(has_changed_containers: bool, random_state: torch.Tensor, results: list[Any], activity: Activity) -> Any:
    """Why a call that has just run could not be replayed, or None."""
    tensors = [result for result in results if isinstance(result, torch.Tensor)]
    if has_changed_containers:
        return (
            "each call changes a container that it was given, as a cache that grows or has a sliding window does. "
            "Use a static one, with no such window"
        )
    if not torch.equal(random_state, torch.get_rng_state()):
        return "it draws random numbers on the CPU. Draw them on the device"
    if any(_has_history(tensor, activity.freed) for tensor in tensors):
        return "its result has a history. Call it under torch.no_grad(), or put backward() inside it"
    if not all(map(_can_be_returned, tensors)):
        return "it returns a parameter, a subclass, or a tensor that is on the CPU or of an unusual dtype"
    return None


def _has_history(tensor: torch.Tensor, freed: set[Any]) -> bool:
    return tensor.grad_fn is not None and freed.isdisjoint(graph_of([tensor]))


def _can_be_returned(tensor: torch.Tensor) -> bool:
    is_trainable = tensor.requires_grad and tensor.is_leaf
    is_plain = type(tensor) in _PLAIN_TENSORS and not is_trainable
    return is_plain and is_ours(tensor) and tensor.dtype is tensor.untyped_storage().memory.dtype


def _version(value: Any) -> int:
    """How often a tensor has been written."""
    return value._version if isinstance(value, torch.Tensor) and not value.is_inference() else 0


def _holding(value: Tensor | None) -> torch.Tensor | None:
    return None if value is None else holding(value)


def _value(tensor: torch.Tensor | None) -> Tensor | None:
    return None if tensor is None else value_of(tensor)


def _set_grads(parameters: list[Any], grads: list[Any]) -> None:
    for parameter, grad in zip(parameters, grads, strict=True):
        if parameter is not None:
            parameter.grad = grad
