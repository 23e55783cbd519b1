"""`jit`: record a function once for each kind of arguments, then replay it without running its Python."""

from __future__ import annotations

import functools
import inspect
import warnings
import weakref
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any, NamedTuple, ParamSpec, TypeVar

from lazygrad.capture.call import Call, filled
from lazygrad.capture.guards import Guards
from lazygrad.capture.reach import Reach
from lazygrad.capture.replay import Recording
from lazygrad.capture.signature import is_trainable, signature
from lazygrad.graph.cache import BoundedCache
from lazygrad.graph.lock import lock
from lazygrad.runtime.cell import watching
from lazygrad.runtime.compute import no_collection
from lazygrad.runtime.devices import chosen_default
from lazygrad.tensor.core import Tensor
from lazygrad.tensor.tape import mode

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

MAX_SIGNATURES, MAX_VARIANTS = 64, 8
PATIENCE = 10  # recordings in a row before a warning


class _Variant(NamedTuple):
    guards: Guards
    recording: Recording
    layout: Any


def _replay(variants: list[_Variant], tensors: list[Tensor]) -> tuple[Any, list[Tensor]] | None:
    for guards, recording, layout in variants:
        outputs = recording.replay(tensors) if guards.hold() else None
        if outputs is not None:
            return layout, outputs
    return None


class _Jitted:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.variants: BoundedCache[Hashable, list[_Variant]] = BoundedCache(MAX_SIGNATURES)
        # Modules that the function has called, and that a search from it does not find.
        self.hidden: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
        self.misses = 0
        self.last_arguments: dict[str, Hashable] = {}

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if watching.watcher is not None:
            return self.function(*args, **kwargs)
        tensors: list[Tensor] = []
        shapes = signature((args, kwargs) if kwargs else args, tensors)
        key = shapes, bool(kwargs), mode.enabled, mode.autocast
        with lock:
            variants = self.variants.get(key) or []
            replayed = _replay(variants, tensors)
            if replayed is not None:
                self.misses = 0
                return filled(*replayed)
            cause = self.cause_of_miss(variants, args, kwargs)
            self.drop_stale()
            with no_collection():
                result, obstacle = self.record(key, args, kwargs, tensors)
        self.misses += 1
        if self.misses == PATIENCE:
            name = getattr(self.function, "__name__", type(self.function).__name__)
            warnings.warn(f"jit has recorded {name} {PATIENCE} times in a row, since {obstacle or cause}", stacklevel=3)
        return result

    def drop_stale(self) -> None:
        """Before the function runs, since a stale recording may hold a whole optimizer."""
        for variants in self.variants.values():
            variants[:] = [variant for variant in variants if variant.guards.may_hold_again()]

    def record(self, key: Hashable, args: Any, kwargs: Any, tensors: list[Tensor]) -> tuple[Any, str | None]:
        """The function's result, and why the call cannot be replayed if it cannot."""
        reach = Reach()
        reach.search(self.function, args, kwargs, list(self.hidden.values()))
        call = Call(self.function, args, kwargs, tensors)
        guards, obstacle = reach.guards, call.obstacle(reach)
        hidden = {id(module): module for module in call.recorder.modules.values() if not reach.has_seen(module)}
        self.hidden.update(hidden)
        if obstacle is not None or hidden:
            return filled(call.layout, call.run_once()), obstacle or "each call uses a module that is new"
        for read, (path, value) in call.recorder.guards.items():
            guards.add_computed(path, read, value)
        guards.add_unchanged("a tensor that it closes over", call.recorder.closed_over)
        guards.add("the default device", chosen_default)
        recording, outputs = call.into_recording()
        variants = self.variants.get(key) or []
        self.variants.put(key, [_Variant(guards, recording, call.layout), *variants][:MAX_VARIANTS])
        return filled(call.layout, outputs), None

    def cause_of_miss(self, variants: list[_Variant], args: Any, kwargs: Any) -> str:
        named = {f"argument {i + 1}": value for i, value in enumerate(args)} | kwargs
        with suppress(TypeError, ValueError):  # some callables have no signature
            named = inspect.signature(self.function).bind(*args, **kwargs).arguments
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


def jit(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Record `function` once for each signature of its arguments, and from then on replay it as one plan.

    A call gives what it would without `jit`, gradients included. A replay reads and writes the same tensors, draws
    fresh random numbers and reads optimizer settings anew. If a Python value that the function can reach has changed,
    it is recorded again. Reading a tensor's value inside raises, and `print` and the clock act only while recording.
    """
    if not callable(function):
        raise TypeError(f"jit: needs a function or a module, not {type(function).__name__}")
    jitted = _Jitted(function)

    @functools.wraps(function, updated=())
    def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        result: Result = jitted.call(args, kwargs)
        return result

    return call
