"""`jit`: record a function once for each kind of arguments, then replay it without running its Python."""

from __future__ import annotations

import functools
import gc
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, ParamSpec, TypeVar

from lazygrad.frontend.autograd import is_grad_enabled, no_grad
from lazygrad.frontend.tape import mode
from lazygrad.frontend.tensor import Tensor
from lazygrad.graph.node import Node
from lazygrad.runtime.cache import BoundedCache
from lazygrad.runtime.cell import Cell, realize_cells, watching
from lazygrad.runtime.compute import compute, no_collection
from lazygrad.runtime.devices import Device, lock
from lazygrad.runtime.recorder import Recorder
from lazygrad.runtime.recording import Recording

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

MAX_SIGNATURES, MAX_VARIANTS = 64, 8
PATIENCE = 10  # recordings in a row before a warning

_TENSOR = object()  # where a tensor stood among a function's results


def _map(value: Any, leaf: Callable[[Any], Any]) -> Any:
    """`value` with each leaf of its nested tuples, lists and dicts replaced."""
    if type(value) in (tuple, list):
        return type(value)([_map(item, leaf) for item in value])
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*[_map(item, leaf) for item in value])
    if isinstance(value, dict):
        return type(value)({key: _map(item, leaf) for key, item in value.items()})
    return leaf(value)


class _Same:
    """Stands for one very tensor in a signature."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._id = weakref.ref(tensor), id(tensor)

    def __hash__(self) -> int:
        return self._id

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self._tensor() is other._tensor() is not None


def _is_trainable(tensor: Tensor) -> bool:
    """Such an argument is treated as if the function had closed over it, since gradients must find it."""
    return tensor._step is not None and tensor.is_leaf


def _signature(value: Any, tensors: list[Tensor]) -> Hashable:
    """What a replay needs to be the same. The tensors that may differ are added to `tensors`."""
    if isinstance(value, Tensor):
        if _is_trainable(value):
            return _Same(value)
        for i, earlier in enumerate(tensors):
            if earlier is value:
                return i
        tensors.append(value)
        return value._shape, value._dtype, id(value._cell.device), value.requires_grad
    if type(value) in (tuple, list) or (isinstance(value, tuple) and hasattr(value, "_fields")):
        return type(value), *[_signature(item, tensors) for item in value]
    if isinstance(value, dict):
        return dict, *[(key, _signature(item, tensors)) for key, item in value.items()]
    if not isinstance(value, Hashable):
        raise TypeError(
            f"jit: cannot tell whether an argument of type {type(value).__name__} has changed since the recording: "
            "pass a tensor, or a hashable value"
        )
    return type(value), value.hex() if isinstance(value, float) else value


class _Jitted:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.recordings: BoundedCache[Hashable, list[tuple[Recording, Any]]] = BoundedCache(MAX_SIGNATURES)
        self.misses = 0

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if watching.watcher is not None:
            return self.function(*args, **kwargs)
        tensors: list[Tensor] = []
        key = _signature((args, kwargs) if kwargs else args, tensors), bool(kwargs), is_grad_enabled(), mode.autocast
        with lock:
            variants = self.recordings.get(key) or []
            for recording, layout in variants:
                cells = recording.bind(tensors)
                if cells is not None:
                    self.misses = 0
                    return _filled(layout, recording.run(cells, tensors, recording.next_scalars()))
            with no_collection():
                recording_made, layout, outputs = self.record(args, kwargs, tensors)
            if recording_made is not None:
                fresh = [variant for variant in variants if not variant[0].is_stale]
                self.recordings.put(key, [(recording_made, layout), *fresh][:MAX_VARIANTS])
        self.misses += 1
        if self.misses == PATIENCE:
            why = (
                "its arguments keep changing in shape or in Python values"
                if recording_made
                else "each call leaves a new tensor behind"
            )
            name = getattr(self.function, "__name__", type(self.function).__name__)
            warnings.warn(
                f"jit has recorded {name} {PATIENCE} times in a row, since {why}. Pass changing numbers as tensors, "
                "and update state in place",
                stacklevel=3,
            )
        return _filled(layout, outputs)

    def record(self, args: Any, kwargs: Any, tensors: list[Tensor]) -> tuple[Recording | None, Any, list[Tensor]]:
        recorder = Recorder()
        args, kwargs = _with_stand_ins((args, kwargs), tensors, recorder)
        outputs: list[tuple[Node, Device]] = []

        def take(value: Any) -> Any:
            if isinstance(value, Tensor):
                outputs.append((value._node(), value.device))
            return _TENSOR if isinstance(value, Tensor) else value

        watching.watcher = recorder
        try:
            layout = _map(self.function(*args, **kwargs), take)
            recorder.finish()
            grads = [
                (tensor, None if tensor._grad is None else tensor._grad._node())
                for key, tensor in recorder.grads_written.items()
                if tensor._grad is None or tensor._grad._cell is not recorder.grads_read.get(key, (None, None))[1]
            ]
        except BaseException:
            watching.watcher = None
            _write_back(recorder)
            raise
        finally:
            watching.watcher = None
        del args, kwargs
        _drop_grads(grads)
        devices = {cell.device for cell in recorder.inputs} | {device for _, device in outputs}
        if len(devices) != 1 or _left_state(recorder):
            return None, layout, _run_once(recorder, outputs, grads)
        recording = Recording(recorder, [node for node, _ in outputs], grads, devices.pop())
        cells = [tensor._cell for tensor in tensors] + recorder.state_cells()
        # Nothing may refer to the graph or its inputs any more, or they could not be overwritten.
        del recorder, grads
        outputs.clear()
        return recording, layout, recording.run(cells, tensors, recording.scalars)


def _with_stand_ins(arguments: Any, tensors: list[Tensor], recorder: Recorder) -> Any:
    realize_cells(tensor._cell for tensor in tensors)
    stand_ins = {id(tensor): recorder.add_argument(tensor) for tensor in tensors}
    return _map(arguments, lambda value: stand_ins.get(id(value), value))


def _drop_grads(grads: list[tuple[Tensor, Node | None]]) -> None:
    for tensor, _ in grads:
        tensor._grad = None


def _left_state(recorder: Recorder) -> bool:
    """Whether the call made a tensor that outlives it, as an optimizer's first step does. A replay could not."""
    stand_ins = []
    for argument in recorder.arguments:
        stand_ins += [weakref.ref(argument.stand_in)] if argument.stand_in is not None else []
        argument.stand_in = None

    def any_alive() -> bool:
        return len(recorder.made) > 0 or any(reference() is not None for reference in stand_ins)

    if any_alive():
        gc.collect(0)  # the collector was paused, so all that the call made is in the youngest generation
    return any_alive()


def _write_back(recorder: Recorder) -> None:
    for argument in recorder.arguments:
        if argument.cell.node is not argument.agreed:
            with no_grad():
                argument.real.detach().copy_(Tensor._wrap(argument.cell.node, argument.cell.device))


def _run_once(
    recorder: Recorder, outputs: list[tuple[Node, Device]], grads: list[tuple[Tensor, Node | None]]
) -> list[Tensor]:
    """Finish a call that cannot be a recording, as if there were no `jit`."""
    _write_back(recorder)
    results = [Tensor._wrap(*output) for output in outputs]
    for tensor, node in grads:
        tensor._grad = None if node is None else Tensor._wrap(node, tensor.device)
    cells: list[Cell] = [*recorder.inputs, *recorder.made, *(each.real._cell for each in recorder.arguments)]
    cells += [tensor._cell for tensor in (*results, *(tensor._grad for tensor, _ in grads)) if tensor is not None]
    recorder.protect_new_state()
    recorder.forget_graph()
    try:
        for device in {cell.device for cell in cells}:
            compute([cell.node for cell in cells if cell.device is device], device)
    except IndexError:
        _drop_grads(grads)
        raise
    return results


def _filled(layout: Any, outputs: list[Tensor]) -> Any:
    if layout is _TENSOR:
        return outputs[0]
    remaining: Iterator[Tensor] = iter(outputs)
    return _map(layout, lambda value: next(remaining) if value is _TENSOR else value)


def jit(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Record `function` once for each signature of its arguments, and from then on replay it as one plan.

    A replay reads and writes the same tensors as the function did, closed-over ones and gradients too, draws fresh
    random numbers and reads optimizer settings anew. It returns new tensors with no history. Every other Python value
    that the function uses is frozen at the recording, and reading a tensor's value inside raises.
    """
    if not callable(function):
        raise TypeError(f"jit: needs a function or a module, not {type(function).__name__}")
    jitted = _Jitted(function)

    @functools.wraps(function, updated=())
    def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        result: Result = jitted.call(args, kwargs)
        return result

    return call
