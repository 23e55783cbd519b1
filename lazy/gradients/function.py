"""Ops whose gradient the user writes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lazygrad.graph.lock import lock
from lazygrad.ops import shapes
from lazygrad.tensor.core import Tensor, wrap
from lazygrad.tensor.hints import kind_of
from lazygrad.tensor.mutation import record_write
from lazygrad.tensor.tape import GradFn, Gradients, Part, freed_error, mode
from lazygrad.tensor.views import zeros


class FunctionCtx:
    """What `forward` hands to `backward`. Any attribute may be set on it."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self._saved: Sequence[Tensor | None] | None = ()
        self._dirty: Sequence[Tensor] = ()
        self._constant: Sequence[Tensor] = ()
        self._materialize = True

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        """Keep tensors for `saved_tensors`."""
        if not all(tensor is None or isinstance(tensor, Tensor) for tensor in tensors):
            raise TypeError("save_for_backward takes only tensors and None: set other values as attributes of ctx")
        self._saved = tensors

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        """What `save_for_backward` was given, as it was when `forward` returned."""
        if self._saved is None:
            raise freed_error()
        return tuple(self._saved)

    def mark_dirty(self, *tensors: Tensor) -> None:
        """Say that `forward` wrote to these inputs, which it must return."""
        self._dirty = tensors

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        """Say that these outputs have no gradient."""
        self._constant = tensors

    def set_materialize_grads(self, value: bool) -> None:
        """Choose whether `backward` gets zeros (the default) or None for an output that was not used."""
        self._materialize = value


class _Call(GradFn):
    """One call of a `Function`."""

    __slots__ = ("context", "function", "outputs", "saved_outputs")

    context: FunctionCtx
    function: type[Function]
    outputs: list[Any]  # (shape, dtype, device) of each tensor, and None for anything else
    saved_outputs: dict[int, int]  # for each saved tensor that is an output, its position among the outputs

    def gradients(self, gradient: dict[int, Tensor], wanted: Sequence[bool]) -> Gradients:
        context, name = self.context, f"{self.function.__name__}.backward"
        given: list[Tensor | None] = []
        for position, output in enumerate(self.outputs):
            if position in gradient:
                given.append(gradient[position]._frozen())
            else:
                given.append(wrap(zeros(*output[:2]), output[2]) if output and context._materialize else None)
        saved = context._saved
        if saved is not None:
            context._saved = [self._restored(place, tensor) for place, tensor in enumerate(saved)]
        try:
            returned = self.function.backward(context, *given)
        finally:
            context._saved = saved
        results = list(returned) if isinstance(returned, (tuple, list)) else [returned]
        if len(results) < len(wanted) or any(extra is not None for extra in results[len(wanted) :]):
            raise RuntimeError(f"{name} returned {len(results)} gradients for {len(wanted)} inputs")
        for source, result in zip(self.inputs, results, strict=False):
            if result is not None and not isinstance(result, Tensor):
                raise TypeError(f"{name} must return tensors or None, not {kind_of(result)}")
            if source and result is not None and shapes.broadcast(name, source.shape, result._shape) != result._shape:
                raise RuntimeError(f"{name} returned shape {result._shape} for an input of shape {source.shape}")
        return [None if result is None else result._frozen() for result in results[: len(wanted)]]

    def _restored(self, place: int, tensor: Tensor | None) -> Tensor | None:
        if tensor is None:
            return None
        tensor = tensor._frozen()
        if place in self.saved_outputs:
            tensor._grad_fn = Part(tensor, self, self.saved_outputs[place])
        return tensor

    def release(self) -> None:
        if self.context._saved:
            self.context._saved = None

    @property
    def is_freed(self) -> bool:
        return self.context._saved is None


class Function:
    """Subclass it with static `forward(ctx, *inputs)` and `backward(ctx, *gradients)`, then call `apply`.

    With a static `setup_context(ctx, inputs, output)`, `forward` takes no `ctx`.
    """

    _followed_by_jit = ("forward", "setup_context", "backward")

    @staticmethod
    def forward(*args: Any, **kwargs: Any) -> Any:
        """Compute the outputs. Nothing is recorded inside."""
        raise NotImplementedError("a Function must define forward")

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        """Save what `backward` needs, for a `forward` that takes no `ctx`."""

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Any) -> Any:
        """Return a gradient, or None, for each input of `forward`."""
        raise NotImplementedError("a Function must define backward to be differentiated")

    @classmethod
    def apply(cls, *args: Any) -> Any:
        """Call `forward`, and record `backward` as its gradient."""
        sources = [arg._history() if isinstance(arg, Tensor) else None for arg in args]
        context = FunctionCtx(tuple([source is not None for source in sources]))
        enabled, mode.enabled = mode.enabled, False
        try:
            if cls.setup_context is Function.setup_context:
                returned = cls.forward(context, *args)
            else:
                returned = cls.forward(*args)
                cls.setup_context(context, args, returned)
        finally:
            mode.enabled = enabled
        outputs = list(returned) if isinstance(returned, tuple) else [returned]
        if not enabled or not any(context.needs_input_grad) or not any(isinstance(x, Tensor) for x in outputs):
            return returned
        results = _record_call(cls, context, sources, outputs)
        return tuple(results) if isinstance(returned, tuple) else results[0]


def _record_call(
    function: type[Function], context: FunctionCtx, sources: list[GradFn | None], outputs: list[Any]
) -> list[Any]:
    # One that is not returned would keep the history of its old value.
    if any(tensor.requires_grad and all(output is not tensor for output in outputs) for tensor in context._dirty):
        raise RuntimeError(f"{function.__name__}.forward must return each tensor that it gives to mark_dirty")
    call = _Call(next(output for output in outputs if isinstance(output, Tensor)), sources)
    call.context, call.function, call.saved_outputs, call.loss = context, function, {}, None
    call.outputs = [(x._shape, x._dtype, x.device) if isinstance(x, Tensor) else None for x in outputs]
    saved = context.saved_tensors
    copies = [None if tensor is None else tensor._frozen() for tensor in saved]
    results = list(outputs)
    for position, output in enumerate(outputs):
        if not isinstance(output, Tensor):
            continue
        # A copy, so that an input which is returned as it is keeps its own history.
        result = results[position] = wrap(output._node(), output.device)
        if not output._dtype.is_floating_point or any(output is tensor for tensor in context._constant):
            continue
        result._grad_fn = Part(result, call, position)
        dirty = any(output is tensor for tensor in context._dirty)
        if dirty:
            with lock:
                record_write(output, result)
            results[position] = output
        if dirty or output._history() is None:
            call.saved_outputs.update({place: position for place, tensor in enumerate(saved) if tensor is output})
    context._saved, context._dirty, context._constant = copies, (), ()
    return results
