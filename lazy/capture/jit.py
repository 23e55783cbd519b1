"""`jit`: record a function once for each kind of arguments, then replay it without running its Python."""

from __future__ import annotations

import functools
import inspect
import warnings
import weakref
from collections.abc import Callable, Hashable
from contextlib import suppress
from numbers import Integral
from types import FunctionType, MethodType
from typing import Any, ParamSpec, TypeVar

from lazygrad.capture.call import Call, filled
from lazygrad.capture.kept import MAX_SIZES, Kept, Variant
from lazygrad.capture.reach import Reach
from lazygrad.capture.signature import is_trainable, signature
from lazygrad.graph.lock import lock
from lazygrad.runtime.cell import watching
from lazygrad.runtime.compute import no_collection
from lazygrad.runtime.devices import chosen_default
from lazygrad.tensor import frontend
from lazygrad.tensor.core import Tensor
from lazygrad.tensor.tape import mode

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

MOST_AT_ONCE = 16  # calls that `replay` makes one plan of


def _key(args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[Tensor]) -> Any:
    return signature((args, kwargs) if kwargs else args, tensors), bool(kwargs), mode.enabled, mode.autocast


def _replay(variants: list[Variant], tensors: list[Tensor], times: int = 1) -> tuple[Any, list[Tensor]] | None:
    for guards, recording, layout in variants:
        outputs = recording.replay(tensors, times) if guards.hold() else None
        if outputs is not None:
            return layout, outputs
    return None


class _Jitted:
    def __init__(self, function: Callable[..., Any], stacklevel: int = 3) -> None:
        self.function = function
        self.stacklevel = stacklevel  # of the user's line, for a warning
        self.kept = Kept()
        # Modules that the function has called, and that a search from it does not find.
        self.hidden: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
        # Since the last replay.
        self.misses = 0
        self.missed_sizes: set[Hashable] = set()
        self.last_arguments: dict[str, Hashable] = {}

    def replay_at_once(self, args: tuple[Any, ...], kwargs: dict[str, Any], times: int) -> tuple[Any] | None:
        tensors: list[Tensor] = []
        key = _key(args, kwargs, tensors)
        if tensors or watching.watcher is not None:
            return None
        with lock:
            replayed = _replay(self.kept.get(key), [], times)
        return None if replayed is None else (filled(*replayed),)

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if watching.watcher is not None:
            return self.function(*args, **kwargs)
        tensors: list[Tensor] = []
        key = _key(args, kwargs, tensors)
        with lock:
            variants = self.kept.signatures.get(key) or self.kept.get(key)  # the first is a shortcut for fixed shapes
            replayed = _replay(variants, tensors)
            if replayed is not None:
                if self.misses or self.missed_sizes:
                    self.misses = 0
                    self.missed_sizes.clear()
                return filled(*replayed)
            cause = self.cause_of_miss(variants, args, kwargs)
            self.kept.drop_stale()  # before the function runs, which may need their memory
            with no_collection():
                result, variant, obstacle = self.record(args, kwargs, tensors)
            if variant is not None:
                self.kept.add(key, variant)
            if self.is_new_size(variant, tensors):
                return result
        self.misses += 1
        if self.misses == frontend.PATIENCE:
            name = getattr(self.function, "__name__", type(self.function).__name__)
            warnings.warn(
                f"jit has recorded {name} {frontend.PATIENCE} times in a row, since {obstacle or cause}",
                stacklevel=self.stacklevel,
            )
        return result

    def is_new_size(self, variant: Variant | None, tensors: list[Tensor]) -> bool:
        """Whether a recording was only the first at its sizes, which is no cause for a warning until there are many."""
        if variant is None or not variant.recording.shares_its_plan or len(self.missed_sizes) == MAX_SIZES:
            return False
        sizes = mode.enabled, *[tensor._shape for tensor in tensors]
        is_new = sizes not in self.missed_sizes
        self.missed_sizes.add(sizes)
        return is_new

    def record(self, args: Any, kwargs: Any, tensors: list[Tensor]) -> tuple[Any, Variant | None, str | None]:
        """The function's result, and its recording or else why the call cannot be replayed."""
        reach = Reach()
        reach.search(self.function, args, kwargs, list(self.hidden.values()))
        call = Call(self.function, args, kwargs, tensors)
        guards, obstacle = reach.guards, call.obstacle(reach)
        hidden = {id(module): module for module in call.recorder.modules.values() if not reach.has_seen(module)}
        self.hidden.update(hidden)
        if obstacle is not None or hidden:
            return filled(call.layout, call.run_once()), None, obstacle or "each call uses a module that is new"
        for read, (path, value) in call.recorder.guards.items():
            guards.add_computed(path, read, value)
        guards.add_unchanged("a tensor that it closes over", call.recorder.closed_over)
        guards.add("the default device", chosen_default)
        recording, outputs = call.into_recording()
        return filled(call.layout, outputs), Variant(guards, recording, call.layout), None

    def cause_of_miss(self, variants: list[Variant], args: Any, kwargs: Any) -> str:
        named = {f"argument {i + 1}": value for i, value in enumerate(args)} | kwargs
        with suppress(TypeError, ValueError):  # some callables have no signature
            own = {name: value for name, value in kwargs.items() if name.isidentifier()}  # a frontend adds another
            named = inspect.signature(self.function).bind(*args, **own).arguments
        before, self.last_arguments = self.last_arguments, {name: signature(value, []) for name, value in named.items()}
        if variants and (broken := variants[0].guards.broken()) is not None:
            return f"something else keeps changing {broken.explanation()}"
        changed = [name for name, each in self.last_arguments.items() if before.get(name) != each]
        if not changed:
            return "its tensors or their gradients keep being replaced"
        for name in changed:
            if isinstance(named[name], Tensor) and is_trainable(named[name]):
                return (
                    f"`{name}` is always another leaf that requires a gradient. "
                    "Call requires_grad_() on it inside the function, and get its gradient with autograd.grad"
                )
        return (
            f"`{'` and `'.join(changed)}` keeps changing in shape, or as a Python value or object. "
            "Pass changing numbers as tensors, such as lazygrad.tensor(0.5), and several tensors in a tuple or a dict"
        )


# Values are weak too, since one may lead back to its key, as after `self.step = jit(self._step)`.
_jitted_of: weakref.WeakKeyDictionary[Callable[..., Any], weakref.ref[Callable[[], frontend.Jitted]]]
_jitted_of = weakref.WeakKeyDictionary()


def jit(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Record `function` once for each signature of its arguments, and from then on replay it as one plan.

    A call gives what it would without `jit`, gradients included. A replay reads and writes the same tensors, draws
    fresh random numbers and reads optimizer settings anew. If a Python value that the function can reach has changed,
    it is recorded again. Reading a tensor's value inside raises, and `print` and the clock act only while recording.
    """
    if not callable(function):
        raise TypeError(f"jit: needs a function or a module, not {type(function).__name__}")
    own, adapted = _Jitted(function), None

    def jitted() -> frontend.Jitted:
        nonlocal adapted
        if adapted is None and frontend.current is not None:  # which may come after the function is defined
            adapted = frontend.current.jitted(function, lambda ours: _Jitted(ours, stacklevel=5))
        return own if adapted is None else adapted

    @functools.wraps(function, updated=())
    def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        result: Result = jitted().call(args, kwargs)
        return result

    _jitted_of[call] = weakref.ref(jitted)
    return call


def replay(function: Callable[[], Result], times: int) -> Result:
    """Call a jitted function or method with no arguments `times` times, and give the last result.

    On a GPU the calls go to the device together, and cost the host little more than one. They are made one by one if
    the function draws random numbers, computes gradients or steps an optimizer.
    """
    if isinstance(times, bool) or not isinstance(times, Integral):
        raise TypeError(f"replay: times must be an integer, not {type(times).__name__}")
    if times < 1:
        raise ValueError(f"replay: times must be at least 1, not {times}")
    times = int(times)
    plain, args = (function.__func__, (function.__self__,)) if isinstance(function, MethodType) else (function, ())
    jitted = _jitted_of[plain]() if isinstance(plain, FunctionType) and plain in _jitted_of else None
    if jitted is None:
        raise TypeError(f"replay: needs a function that `jit` returned, not {function!r}")
    while True:
        count = min(1 << times.bit_length() - 1, MOST_AT_ONCE)  # a power of two, so that few plans are made
        replayed = jitted().replay_at_once(args, {}, count) if count > 1 else None
        result: Result = function() if replayed is None else replayed[0]
        times -= 1 if replayed is None else count
        if not times:
            return result
