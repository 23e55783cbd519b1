"""Matrix products, and small triangular systems."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any

import torch

import lazygrad as lg
from lazygrad import Tensor, _internal
from lazygrad.nn import functional as F
from lazygrad.nn._torch.dispatch import gradients, implement, implements, serve_whole

LARGE_PRODUCT = 1 << 33  # multiplications. The fastest GPU takes longer over these than the host over a small plan
LARGEST_SYSTEM = 128  # rows. Each takes a kernel, so the CPU is quicker for many


def _started(x: Tensor, columns: int) -> Tensor:
    """Compute the input of a large product now, so that the device works while Python builds the rest of a model.

    A product reads its input from memory anyway. Under `jit` and in training, a plan is better left whole.
    """
    if x.numel() * columns >= LARGE_PRODUCT and not torch.is_grad_enabled():
        _internal.start_early(x)
    return x


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.linear(_started(x, len(weight) if weight.ndim == 2 else 1), weight, bias)


serve_whole("linear", linear)  # or it would take three views and a product


@implements("linear_backward")
def linear_backward(x: Tensor, gradient: Tensor, weight: Tensor, wanted: Sequence[bool]) -> Any:
    for_input, for_weight = gradients(F.linear, gradient, [x, weight], wanted[:2])
    rows = gradient.view(prod(x.shape[:-1]), *weight.shape[:-1])
    return for_input, for_weight, rows.sum(0) if wanted[2] else None


@implements("addmm.default")
def addmm(bias: Tensor, x: Tensor, weight: Tensor, **factors: float) -> Tensor:
    return lg.addmm(bias, _started(x, prod(weight.shape[1:])), weight, **factors)


@implements("addbmm")
def addbmm(bias: Tensor, a: Tensor, b: Tensor, **factors: float) -> Tensor:
    if a.ndim != 3 or b.ndim != 3 or len(a) != len(b):
        raise RuntimeError(f"addbmm: cannot multiply {tuple(a.shape)} by {tuple(b.shape)}: needs two equal batches")
    return lg.addmm(bias, a.transpose(0, 1).flatten(1), b.flatten(0, 1), **factors)


def _substituted(a: Tensor, b: Tensor, upper: bool, unitriangular: bool) -> Tensor:
    """Solve `a @ x = b` a row at a time. A product with the inverse would be quicker, but can lose every digit."""
    size = a.shape[-1]
    rows = lg.arange(size, dtype=lg.int32, device=a.device)[:, None]
    x = b.expand(*lg.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *b.shape[-2:])
    for row in reversed(range(size)) if upper else range(size):
        column, solved = a[..., row : row + 1], x[..., row : row + 1, :]
        if not unitriangular:
            solved = solved / column[..., row : row + 1, :]
        x = lg.where(rows < row if upper else rows > row, x - column * solved, lg.where(rows == row, solved, x))
    return x


@implements("linalg_solve_triangular")
def solve_triangular(a: Tensor, b: Tensor, upper: bool, left: bool = True, unitriangular: bool = False) -> Tensor:
    """Linear attention solves a small one for each chunk of tokens."""
    is_square = min(a.ndim, b.ndim) >= 2 and a.shape[-1] == a.shape[-2] == b.shape[-2 if left else -1]
    if not is_square or a.shape[-1] > LARGEST_SYSTEM or a.dtype is not b.dtype or a.dtype is not lg.float32:
        raise NotImplementedError
    if left:
        return _substituted(a, b, upper, unitriangular)
    return _substituted(a.mT, b.mT, not upper, unitriangular).mT


for _name in ("mm", "bmm", "mv", "dot", "baddbmm", "trace"):
    implement(f"{_name}.default", getattr(lg, _name))
implement("vdot", lg.dot)
