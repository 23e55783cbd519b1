"""Matrix products, and the triangular systems that a few of them solve."""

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
LARGEST_SYSTEM = 256  # rows. Solving one by products takes log2(rows) times the work of an inverse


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


def _lower_inverse(matrix: Tensor, diagonal: Tensor) -> Tensor:
    """Each round joins the inverses of neighbouring blocks on the diagonal, which begin as single elements:

    [A 0]^-1   [ A^-1          0  ]
    [C B]    = [-B^-1 C A^-1  B^-1]
    """
    places = lg.arange(matrix.shape[-1], dtype=lg.int32, device=matrix.device)
    inverse, width = lg.diag_embed(1 / diagonal), 1
    while width < len(places):
        block = places // width
        is_corner = (block[:, None] == block + 1) & (block % 2 == 0)
        inverse = inverse - inverse @ lg.where(is_corner, matrix, 0) @ inverse
        width *= 2
    return inverse


@implements("linalg_solve_triangular")
def solve_triangular(a: Tensor, b: Tensor, upper: bool, left: bool = True, unitriangular: bool = False) -> Tensor:
    """Linear attention solves a small one for each chunk of tokens."""
    is_square = min(a.ndim, b.ndim) >= 2 and a.shape[-1] == a.shape[-2] == b.shape[-2 if left else -1]
    if not is_square or a.shape[-1] > LARGEST_SYSTEM or a.dtype is not b.dtype or a.dtype is not lg.float32:
        raise NotImplementedError
    diagonal = a.diagonal(0, -2, -1)
    diagonal = lg.ones_like(diagonal) if unitriangular else diagonal
    inverse = _lower_inverse(a.mT, diagonal).mT if upper else _lower_inverse(a, diagonal)
    return inverse @ b if left else b @ inverse


for _name in ("mm", "bmm", "mv", "dot", "baddbmm", "trace"):
    implement(f"{_name}.default", getattr(lg, _name))
implement("vdot", lg.dot)
