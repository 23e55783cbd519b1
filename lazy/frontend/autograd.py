"""Gradients: `backward`, `grad`, custom `Function`s, and turning recording on and off."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Generator, Iterable, Sequence
from math import prod
from typing import Any, TypeVar, cast

from lazygrad.frontend import engine
from lazygrad.frontend.arguments import need_tensor, same_device
from lazygrad.frontend.function import Function
from lazygrad.frontend.tape import Step, mode
from lazygrad.frontend.tensor import Tensor

__all__ = [
    "Function", "backward", "enable_grad", "grad", "inference_mode", "is_grad_enabled", "no_grad", "set_grad_enabled",
]  # fmt: skip

Decorated = TypeVar("Decorated", bound=Callable[..., Any])
Tensors = Tensor | Sequence[Tensor]
Seeds = Tensor | Sequence[Tensor | None] | None


def is_grad_enabled() -> bool:
    """Whether this thread records ops for `backward`."""
    return mode.enabled


class _GradMode:
    """A context manager that is also a decorator, with or without parentheses."""

    _enabled: bool

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and callable(args[0]):
            return cls()(args[0])
        return super().__new__(cls)

    def __init__(self) -> None:
        self._outer: list[bool] = []

    def __enter__(self) -> None:
        self._outer.append(mode.enabled)
        mode.enabled = self._enabled

    def __exit__(self, *exception: object) -> None:
        mode.enabled = self._outer.pop()

    def __call__(self, function: Decorated) -> Decorated:
        enabled = self._enabled

        def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            outer, mode.enabled = mode.enabled, enabled
            try:
                return function(*args, **kwargs)
            finally:
                mode.enabled = outer

        def plain(*args: Any, **kwargs: Any) -> Any:
            return call(function, *args, **kwargs)

        def generating(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            # The mode holds while the generator runs, and not while its caller does.
            generator = function(*args, **kwargs)
            resume, message = generator.send, None
            while True:
                try:
                    item = call(resume, message)
                except StopIteration as stop:
                    return stop.value
                try:
                    resume, message = generator.send, (yield item)
                except BaseException as error:
                    resume, message = generator.throw, error

        wrapper: Callable[..., Any] = generating if inspect.isgeneratorfunction(function) else plain
        return cast(Decorated, functools.wraps(function)(wrapper))


class no_grad(_GradMode):
    """Record nothing, in a `with` block or a decorated function."""

    _enabled = False


class enable_grad(_GradMode):
    """Record again, inside `no_grad`."""

    _enabled = True


class inference_mode(_GradMode):
    """The same as `no_grad`. `inference_mode(False)` is `enable_grad`."""

    def __init__(self, mode: bool = True) -> None:
        super().__init__()
        self._enabled = not mode


class set_grad_enabled(_GradMode):
    """Turn recording on or off: from now on, or for a `with` block or a decorated function."""

    def __init__(self, mode: bool) -> None:
        super().__init__()
        self._enabled = bool(mode)
        super().__enter__()

    def __enter__(self) -> None:
        if not self._outer:
            super().__enter__()

    def __call__(self, function: Decorated) -> Decorated:
        if self._outer:
            self.__exit__()
        return super().__call__(function)


def _as_list(name: str, value: object) -> list[Any]:
    if isinstance(value, Tensor):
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


def _seeds(name: str, outputs: list[Tensor], given: Seeds) -> list[tuple[Step, Tensor]]:
    gradients = [None] * len(outputs) if given is None else _as_list(name, given)
    if len(gradients) != len(outputs):
        raise RuntimeError(f"{name}: got {len(gradients)} gradients for {len(outputs)} tensors")
    seeds = []
    for output, gradient in zip(outputs, gradients, strict=True):
        step = output._recorded(name)
        if gradient is None:
            if prod(output._shape) != 1:
                raise RuntimeError(f"{name}: a tensor of shape {output._shape} is no scalar, so pass its gradient")
            gradient = output.new_ones(output._shape)
        same_device(name, output, gradient)
        if gradient._shape != output._shape:
            raise RuntimeError(f"{name}: a gradient of shape {gradient._shape} does not match {output._shape}")
        seeds.append((step, gradient))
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
    engine.accumulate(outputs, seeds, None if inputs is None else _listed("backward", inputs), retain, create_graph)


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
    found = engine.propagate(engine.reachable([step for step, _ in seeds]), seeds, set(targets), retain, create_graph)
    for position, (tensor, target) in enumerate(zip(tensors, targets, strict=True)):
        if target not in found and materialize_grads:
            found[target] = tensor.new_zeros(tensor._shape, requires_grad=create_graph)
        elif target not in found and not allow_unused:
            raise RuntimeError(f"grad: input {position} was not used to make the outputs: pass allow_unused=True")
    return tuple(map(found.get, targets))
