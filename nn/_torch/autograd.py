"""PyTorch's backward pass on the device, and the ops whose gradient comes from our own tape."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch

import lazygrad as lg
from lazygrad import Tensor, _internal
from lazygrad.nn import functional as F
from lazygrad.nn._torch import layouts
from lazygrad.nn._torch.dispatch import Function, Layout, call, named, ours, theirs
from lazygrad.nn._torch.fallback import Op
from lazygrad.nn._torch.layouts import Sizes
from lazygrad.nn._torch.memory import Memory, changes, holding
from lazygrad.nn._torch.ops.layers import REDUCTIONS

_DEVICE_TYPE = torch._C._autograd.DeviceType.PrivateUse1


@dataclass
class Activity:
    """What a function does to gradients while `jit` records it."""

    leaves: list[torch.Tensor] = field(default_factory=list)  # those that its backward passes reached
    freed: set[Any] = field(default_factory=set)  # the nodes of the passes that did not retain their graph
    optimizers: list[Any] = field(default_factory=list)  # those that stepped
    gradients: Sequence[weakref.ref[Memory]] = ()  # what its last backward pass left


class _ThisThread(threading.local):
    error: BaseException | None = None  # one that `DeviceGuard` has taken out of the interpreter's way
    activity: Activity | None = None
    gradients: Sequence[weakref.ref[Memory]] = ()  # what the last backward pass outside `jit` left


this_thread = _ThisThread()


class DeviceGuard(torch._C._acc.DeviceGuard):
    def type_(self) -> Any:
        # A destructor asks this while an exception from Python is on its way out, and a second one would abort the
        # process. A call to a class in C is the first thing that notices, so make one where it can be caught.
        try:
            object()
        except BaseException as error:
            this_thread.error = error.__cause__ or error
        return _DEVICE_TYPE


def graph_of(tensors: Sequence[torch.Tensor]) -> set[Any]:
    """The nodes of PyTorch's graph behind these. Only the tensors keep it alive, so it cannot be walked later."""
    nodes, todo = set(), [torch.autograd.graph.get_gradient_edge(each).node for each in tensors if each.requires_grad]
    while todo:
        node = todo.pop()
        if node is not None and node not in nodes:
            nodes.add(node)
            todo += [source for source, _ in node.next_functions]
    return nodes


def run_backward(
    engine: Function,
    outputs: Sequence[Any],
    seeds: Any,
    keep_graph: bool,
    create_graph: bool,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """PyTorch would run a device's backward pass on another thread, where `jit` could not see it."""
    tensors = [each for each in outputs if isinstance(each, torch.Tensor)]
    if (activity := this_thread.activity) is not None:
        nodes = graph_of(tensors)
        accumulators = {node for node in nodes if isinstance(node, torch._C._functions.AccumulateGrad)}
        activity.leaves += [node.variable for node in accumulators]
        activity.freed |= set() if keep_graph else nodes - accumulators
    losses = [each.untyped_storage().memory.value for each in tensors if _is_plain(each)]
    is_outermost = changes.memories is None  # checkpointing starts passes inside a pass
    try:
        with (
            torch.autograd.set_multithreading_enabled(False),
            _one_batch_at_a_time(losses) if losses and is_outermost and not create_graph else nullcontext(),
        ):
            return engine(outputs, seeds, keep_graph, create_graph, *args, **kwargs)
    except SystemError:
        if this_thread.error is None:
            raise
        raise this_thread.error from None
    finally:
        this_thread.error = None


@contextmanager
def _one_batch_at_a_time(losses: list[Tensor]) -> Iterator[None]:
    """First compute the gradients that the last pass left, or accumulating them would hold all batches at once."""
    owner = this_thread.activity or this_thread
    made: list[weakref.ref[Memory]] = []
    changes.memories = made
    try:
        with _internal.foreign_backward(losses, _values(owner.gradients)):
            yield
    finally:
        changes.memories = None
        owner.gradients = [reference for reference in made if reference() is not None]
        _internal.note_gradients(_values(owner.gradients))


def _values(references: Sequence[weakref.ref[Memory]]) -> list[Tensor]:
    return [memory.value for reference in references if (memory := reference()) is not None]


class _Whole(torch.autograd.Function):
    """One op of ours in PyTorch's graph.

    Our tape hangs on an empty saved tensor, so it is freed, kept or made again just as PyTorch's saved tensors are.
    """

    @staticmethod
    def forward(ctx: Any, whole: WholeOp, kwargs: dict[str, Any], *args: Any) -> torch.Tensor:
        result, tape = whole.taped(args, kwargs, ctx.needs_input_grad[2:])
        token = holding(lg.zeros(0))
        token.untyped_storage().memory.tape = tape
        ctx.save_for_backward(token, *[each if isinstance(each, torch.Tensor) else None for each in args])
        ctx.whole, ctx.kwargs, ctx.args = whole, kwargs, [None if isinstance(x, torch.Tensor) else x for x in args]
        return theirs(result.detach(), whole.layout, args)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        (token, *saved), wanted = ctx.saved_tensors, ctx.needs_input_grad[2:]
        tape = token.untyped_storage().memory.tape
        if tape is not None and not torch.is_grad_enabled():
            found = theirs(
                lg.autograd.grad(tape[0], tape[1], ours(gradient), retain_graph=True, materialize_grads=True)
            )
        else:
            args = [plain if tensor is None else tensor for plain, tensor in zip(ctx.args, saved, strict=True)]
            found = ctx.whole.in_parts_backward(args, ctx.kwargs, wanted, gradient)
        remaining = iter(found)
        return None, None, *[next(remaining) if want else None for want in wanted]


class WholeOp:
    """An op that PyTorch would turn into parts, which could not be fused as well."""

    def __init__(self, op: Op, function: Function, layout: Layout | None = None, dropout: int | None = None) -> None:
        """`dropout` is the place of that argument."""
        self.op, self.function, self.layout, self.dropout = op, function, layout, dropout

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tensors = [each for each in args if isinstance(each, torch.Tensor)]
        try:
            if not has_plain_tensors(tensors):
                raise NotImplementedError
            if torch.is_grad_enabled() and any([tensor.requires_grad for tensor in tensors]):
                return _Whole.apply(self, kwargs, *args)
            return theirs(call(self.function, args, kwargs), self.layout, args)
        except NotImplementedError:
            return self.op.decompose(*args, **kwargs)

    def taped(self, args: Sequence[Any], kwargs: dict[str, Any], wanted: Sequence[bool]) -> tuple[Tensor, Any]:
        with lg.enable_grad():
            inputs = [
                ours(x).clone().requires_grad_() if want else ours(x) for x, want in zip(args, wanted, strict=True)
            ]
            result = self.function(*inputs, **kwargs)
        return result, (result, [x for x, want in zip(inputs, wanted, strict=True) if want])

    def in_parts_backward(self, args: list[Any], kwargs: Any, wanted: Sequence[bool], gradient: torch.Tensor) -> Any:
        """For second derivatives, and after a hook has replaced the saved tensors."""
        if self.dropout is not None and any(args[self.dropout : self.dropout + 1]):
            raise RuntimeError(f"{self.op}: with dropout, create_graph and hooks on saved tensors are not supported")
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            # Views, since one tensor may be several of the operands.
            args = [x.view_as(x).requires_grad_() if want else x for x, want in zip(args, wanted, strict=True)]
            result = self.op.decompose(*args, **kwargs)
        inputs = [x for x, want in zip(args, wanted, strict=True) if want]
        return torch.autograd.grad(result, inputs, gradient, create_graph=create_graph, materialize_grads=True)


class WholeWithoutGradients(WholeOp):
    """An op whose parts give results that only its gradient needs."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.op.decompose(*args, **kwargs) if torch.is_grad_enabled() else super().__call__(*args, **kwargs)


def has_plain_tensors(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether an op on these may be one of ours, which knows nothing of forward derivatives or of wrappers."""
    return torch.autograd.forward_ad._current_level < 0 and all(map(_is_plain, tensors))


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether it has a storage of ours, unlike those of `torch.func` and of tracing."""
    try:
        return hasattr(tensor.untyped_storage(), "memory")
    except NotImplementedError:
        return False


def _cross_entropy(
    x: Tensor, target: Tensor, weight: Any = None, reduction: int = 1, ignored: int = -100, smoothing: float = 0.0
) -> Tensor:
    if target.dtype is lg.uint8 or (weight is not None and weight.requires_grad) or x.ndim == 1:
        raise NotImplementedError
    mode = REDUCTIONS[reduction]
    return F.cross_entropy(x, target, weight, ignore_index=ignored, reduction=mode, label_smoothing=smoothing)


def _like_query(shape: Sizes, args: Sequence[Any]) -> Sizes | None:
    query = args[0]
    return layouts.following(shape, ((shape, query.stride()),)) if query.shape[:-1] == shape[:-1] else None


WHOLE_OPS = [
    WholeOp(named("scaled_dot_product_attention"), F.scaled_dot_product_attention, _like_query, dropout=4),
    WholeOp(named("cross_entropy_loss"), _cross_entropy),
    WholeWithoutGradients(named("layer_norm"), lambda *args: F.layer_norm(*args[:5])),
]
