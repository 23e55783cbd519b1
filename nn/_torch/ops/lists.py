"""Ops on lists of tensors, which optimizers, clipping and `GradScaler` use."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

import lazygrad as lg
from lazygrad import Tensor
from lazygrad._internal import wide
from lazygrad.nn._torch import memory
from lazygrad.nn._torch.dispatch import FUNCTIONS, KERNELS, Function, kernel, named, ours, store, theirs
from lazygrad.nn._torch.fallback import Op

Tensors = Sequence[torch.Tensor]


def _for_each(op: Op, function: Function) -> Function:
    """PyTorch's own loop would do, but it goes through the dispatcher for each tensor."""
    name = op._schema.name
    loop = torch.library.get_kernel(op, "CPU")

    def apply(*args: Any, **kwargs: Any) -> Any:
        count = len(args[0])
        columns = [each if isinstance(each, list) else [each] * count for each in args]
        if not count or any(len(column) != count for column in columns) or not all(map(_is_plain, args[0])):
            return loop.call_boxed(memory.CPU_KEYS, *args, **kwargs)
        if name.endswith("_") and (whole := _as_one_vector(args)) is not None:
            columns = [[whole], *[[each] for each in args[1:]]]
        results = []
        for row in zip(*columns, strict=True):
            result = function(*map(ours, row), **kwargs)
            if name.endswith("_"):
                store(name, row[0], result)
            else:
                results.append(theirs(result))
        if not results:
            torch.autograd.graph.increment_version(args[0])  # PyTorch leaves that to the kernel, for a list
        return results or None

    return apply


def _as_one_vector(args: Sequence[Any]) -> torch.Tensor | None:
    """If the op does the same to each of a vector's elements, as to the packed counts of an optimizer: that vector."""
    tensors, storage = args[0], args[0][0].untyped_storage()
    if any(isinstance(x, list) or (isinstance(x, torch.Tensor) and x.untyped_storage() is storage) for x in args[1:]):
        return None
    for place, tensor in enumerate(tensors):
        is_element = not tensor.ndim and tensor.untyped_storage() is storage and tensor.storage_offset() == place
        if not is_element or tensor.dtype is not tensors[0].dtype:
            return None
    return memory.tensor_on(storage, tensors[0].dtype, (len(tensors),), (1,))


def _is_plain(tensor: torch.Tensor) -> bool:
    return memory.is_ours(tensor) and tensor.dtype in memory.OUR_DTYPES and tensor.is_contiguous()


_FOR_EACH: dict[str, Function] = {
    **{
        f"{name}.{kind}": FUNCTIONS[name]
        for name in ("add", "sub", "mul", "div")
        for kind in ("Scalar", "List", "ScalarList")
    },
    **{f"{name}.Tensor": FUNCTIONS[name] for name in ("add", "mul", "div")},
    **{f"{name}.default": FUNCTIONS[name] for name in ("sqrt", "neg", "reciprocal")},
    "lerp.Scalar": lg.lerp,
    "maximum.List": lg.maximum,
    **{f"addcmul.{kind}": lambda x, a, b, value=1: x.addcmul(a, b, value=value) for kind in ("Scalar", "ScalarList")},
    **{f"addcdiv.{kind}": lambda x, a, b, value=1: x.addcdiv(a, b, value=value) for kind in ("Scalar", "ScalarList")},
}
for _name, _function in _FOR_EACH.items():
    for _op in map(named, (f"_foreach_{_name}", f"_foreach_{_name.replace('.', '_.')}")):
        KERNELS[_op] = _for_each(_op, _function)


@kernel("_amp_foreach_non_finite_check_and_unscale_")
def unscale(gradients: Tensors, found: torch.Tensor, inverse_scale: torch.Tensor) -> None:
    factor, are_finite = ours(inverse_scale).view(()), []
    for gradient in gradients:
        value = ours(gradient)
        are_finite.append(value.isfinite().all())
        memory.write(gradient, wide(value) * factor)
    if gradients:
        memory.write(found, lg.where(lg.stack(are_finite).all(), ours(found), 1))


@kernel("_amp_update_scale_")
def update_scale(
    scale: torch.Tensor, tracker: torch.Tensor, found: torch.Tensor, growth: float, backoff: float, interval: int
) -> torch.Tensor:
    old, overflowed, good_steps = ours(scale), ours(found).view(()) != 0, ours(tracker) + 1
    is_due = good_steps == interval
    grown = lg.where(is_due & (old * growth).isfinite(), old * growth, old)
    memory.write(scale, lg.where(overflowed, old * backoff, grown))
    memory.write(tracker, lg.where(overflowed | is_due, 0, good_steps))
    return scale


def _fused_adam(decoupled: bool) -> Function:
    def step(*lists: Tensors, grad_scale: Any = None, found_inf: Any = None, **settings: Any) -> None:
        params, gradients, means, squares, peaks, steps = lists
        torch.autograd.graph.increment_version(params)
        skips = None if found_inf is None else ours(found_inf).view(()) != 0
        for i, param in enumerate(params):
            state = [means[i], squares[i], *(peaks[i : i + 1] if settings["amsgrad"] else ())]
            gradient = wide(ours(gradients[i]))
            if grad_scale is not None:
                gradient = gradient / ours(grad_scale).view(())
            old = [wide(ours(each)) for each in (param, *state)]
            new = _adam(old, gradient, ours(steps[i]), decoupled, **{key: ours(x) for key, x in settings.items()})
            updates = list(zip((param, *state), new, strict=True))
            for tensor, value in updates if grad_scale is None else [*updates, (gradients[i], gradient)]:
                memory.write(tensor, value if skips is None else lg.where(skips, ours(tensor), value))

    return step


def _adam(old: list[Tensor], gradient: Tensor, step: Tensor, decoupled: bool, **settings: Any) -> list[Tensor]:
    """The new parameter and state."""
    value, mean, square, *peak = old
    lr, beta1, beta2, decay = (settings[key] for key in ("lr", "beta1", "beta2", "weight_decay"))
    gradient = -gradient if settings["maximize"] else gradient
    if decay and decoupled:
        value = value * (1 - lr * decay)
    elif decay:
        gradient = gradient + value * decay
    mean, square = mean.lerp(gradient, 1 - beta1), square.lerp(gradient * gradient, 1 - beta2)
    peak = [lg.maximum(each, square) for each in peak]
    spread = ((peak[0] if peak else square) / (1 - beta2**step)).sqrt() + settings["eps"]
    return [value - mean * (lr / (1 - beta1**step)) / spread, mean, square, *peak]


kernel("_fused_adam_ _fused_adam_.tensor_lr")(_fused_adam(decoupled=False))
kernel("_fused_adamw_ _fused_adamw_.tensor_lr")(_fused_adam(decoupled=True))
