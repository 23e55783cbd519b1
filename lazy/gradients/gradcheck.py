"""Checking gradients against finite differences."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lazygrad.functions.creation import tensor
from lazygrad.gradients.backward import grad
from lazygrad.ops import dtypes
from lazygrad.tensor.core import Tensor
from lazygrad.tensor.grad_mode import enable_grad, no_grad
from lazygrad.tensor.hints import kind_of

Array = NDArray[np.float64]
Function = Callable[..., Any]


class GradcheckError(RuntimeError):
    """A gradient differs from its finite differences."""


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, (tuple, list)) else (value,)


def _float_outputs(func: Function, inputs: Sequence[Any]) -> list[Tensor]:
    outputs = [y for y in _as_tuple(func(*inputs)) if y is not None]
    for y in outputs:
        if not isinstance(y, Tensor):  # to skip it would pass gradients that were never checked
            raise TypeError(f"gradcheck: the function must return a tensor or a tuple of them, not {kind_of(y)}")
    return [y for y in outputs if y.is_floating_point()]


def _flat(x: Tensor) -> Array:
    return x.numpy().astype(np.float64).reshape(-1)


def _like(x: Tensor, values: NDArray[Any]) -> Tensor:
    return tensor(values.reshape(x.shape), dtype=x.dtype, device=x.device)


def _numerical(func: Function, inputs: Sequence[Any], x: Tensor, sizes: Sequence[int], eps: float) -> list[Array]:
    """For each output, its Jacobian for `x` by central differences, with a row for each element of `x`.

    `x` is changed in place and put back, since `func` may also reach it in other ways, as a module does its weights.
    """
    original = x.detach().clone()
    values = _flat(original)

    def outputs_at(element: int, step: float) -> list[Array]:
        moved = values.copy()
        moved[element] += step
        with no_grad():
            x.detach().copy_(_like(x, moved))
        return [_flat(y) for y in _float_outputs(func, inputs)]

    jacobians = [np.zeros((values.size, size)) for size in sizes]
    try:
        for element in range(values.size):
            pairs = zip(outputs_at(element, eps), outputs_at(element, -eps), strict=True)
            for jacobian, (above, below) in zip(jacobians, pairs, strict=True):
                jacobian[element] = (above - below) / (2 * eps)
    finally:
        with no_grad():
            x.detach().copy_(original)
    return jacobians


def _analytical(y: Tensor, leaves: Sequence[Tensor], seed: float = 1.0) -> list[Array]:
    """For each leaf, the Jacobian of `y` times `seed`, from one backward pass for each element of `y`."""
    jacobians = [np.zeros((x.numel(), y.numel())) for x in leaves]
    for element in range(y.numel() if y.requires_grad else 0):
        one_hot = np.zeros(y.numel())
        one_hot[element] = seed
        gradients = grad(y, leaves, _like(y, one_hot), retain_graph=True, allow_unused=True)
        for jacobian, gradient in zip(jacobians, gradients, strict=True):
            if gradient is not None:
                jacobian[:, element] = _flat(gradient)
    return jacobians


def _differentiable(name: str, inputs: Sequence[Any]) -> dict[int, Tensor]:
    """The inputs to check, by position."""
    leaves = {i: x for i, x in enumerate(inputs) if isinstance(x, Tensor) and x.requires_grad}
    if not leaves:
        raise ValueError(f"{name}: at least one input must be a tensor that requires a gradient")
    for position, x in leaves.items():
        if not x.device._backend.has_float64:
            raise RuntimeError(
                f"{name}: {x.device} computes float64 in float32, which is too coarse for finite differences: "
                'put the inputs on "numpy" or "cuda"'
            )
        if x.dtype is not dtypes.float64:
            advice = "so the check will probably fail: make it float64"
            warnings.warn(f"{name}: input {position} is {x.dtype.name}, {advice}", stacklevel=3)
    return leaves


def _compare(
    func: Function, inputs: Sequence[Any], leaves: dict[int, Tensor], eps: float, atol: float, rtol: float, noise: float
) -> None:
    outputs, tensors = _float_outputs(func, inputs), list(leaves.values())
    sizes = [y.numel() for y in outputs]
    numerical = [_numerical(func, inputs, x, sizes, eps) for x in tensors]
    for number, y in enumerate(outputs):
        runs = zip(leaves, _analytical(y, tensors), _analytical(y, tensors, seed=-2.0), numerical, strict=True)
        for position, analytical, scaled, by_output in runs:
            which = f"for output {number} with respect to input {position}"
            if not np.allclose(analytical, by_output[number], rtol, atol):
                raise GradcheckError(
                    f"Jacobian mismatch {which},\nnumerical:\n{by_output[number]}\nanalytical:\n{analytical}"
                )
            # Scaling by a power of two rounds nothing, so a right backward pass gives the same digits.
            if not np.allclose(analytical, scaled / -2.0, 0, noise):
                raise GradcheckError(
                    f"the backward pass {which} is not linear in its gradient, or differs from run to run by more "
                    f"than nondet_tol={noise}"
                )


def _refuse_unsupported(name: str, **asked: bool | None) -> None:
    for option, is_asked in asked.items():
        if is_asked:
            raise NotImplementedError(f"{name}: {option} is not supported: there is no forward mode or vmap")


def gradcheck(
    func: Function,
    inputs: Any,
    *,
    eps: float = 1e-6,
    atol: float = 1e-5,
    rtol: float = 1e-3,
    raise_exception: bool = True,
    nondet_tol: float = 0.0,
    check_undefined_grad: bool = True,
    check_grad_dtypes: bool = False,
    check_batched_grad: bool = False,
    check_batched_forward_grad: bool = False,
    check_forward_ad: bool = False,
    check_backward_ad: bool = True,
    fast_mode: bool = False,
    masked: bool | None = None,
) -> bool:
    """Whether the gradients of `func(*inputs)` match finite differences. The inputs should be float64.

    A mismatch raises `GradcheckError`, or without `raise_exception` gives False. Every element is checked, even with
    `fast_mode`. `check_undefined_grad`, `check_grad_dtypes` and `masked` change nothing.
    """
    _refuse_unsupported(
        "gradcheck",
        check_batched_grad=check_batched_grad,
        check_batched_forward_grad=check_batched_forward_grad,
        check_forward_ad=check_forward_ad,
    )
    if not check_backward_ad:
        raise ValueError("gradcheck: without check_backward_ad there is nothing to check")
    inputs = _as_tuple(inputs)
    leaves = _differentiable("gradcheck", inputs)
    try:
        with enable_grad():
            _compare(func, inputs, leaves, eps, atol, rtol, nondet_tol)
    except GradcheckError:
        if raise_exception:
            raise
        return False
    return True


def gradgradcheck(
    func: Function,
    inputs: Any,
    grad_outputs: Any = None,
    *,
    eps: float = 1e-6,
    atol: float = 1e-5,
    rtol: float = 1e-3,
    gen_non_contig_grad_outputs: bool = False,
    raise_exception: bool = True,
    nondet_tol: float = 0.0,
    check_undefined_grad: bool = True,
    check_grad_dtypes: bool = False,
    check_batched_grad: bool = False,
    check_fwd_over_rev: bool = False,
    check_rev_over_rev: bool = True,
    fast_mode: bool = False,
    masked: bool = False,
) -> bool:
    """`gradcheck` of the gradients of `func`, as a function of `inputs` and `grad_outputs`, which default to random."""
    _refuse_unsupported("gradgradcheck", check_batched_grad=check_batched_grad, check_fwd_over_rev=check_fwd_over_rev)
    if not check_rev_over_rev:
        raise ValueError("gradgradcheck: without check_rev_over_rev there is nothing to check")
    inputs = _as_tuple(inputs)
    leaves = list(_differentiable("gradgradcheck", inputs).values())

    @enable_grad()
    def tracked_outputs() -> list[Tensor]:
        return [y for y in _float_outputs(func, inputs) if y.requires_grad]

    if grad_outputs is None:
        random = np.random.default_rng(0)
        grad_outputs = [_like(y, random.uniform(-1, 1, y.numel())).requires_grad_() for y in tracked_outputs()]
    seeds = _as_tuple(grad_outputs)

    def gradients(*_: Any) -> tuple[Any, ...]:
        return grad(tracked_outputs(), leaves, seeds, create_graph=True, allow_unused=True)

    tolerances = {"eps": eps, "atol": atol, "rtol": rtol, "nondet_tol": nondet_tol}
    return gradcheck(gradients, (*inputs, *seeds), raise_exception=raise_exception, **tolerances)  # type: ignore[arg-type]
