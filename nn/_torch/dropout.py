"""Dropout whose gradient draws the mask again from its key, where PyTorch's would keep the mask in memory."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

import lazygrad as lg
from lazygrad import Tensor, _internal
from lazygrad.nn._torch.autograd import has_plain_tensors
from lazygrad.nn._torch.dispatch import like_first, ours, theirs
from lazygrad.nn._torch.memory import OUR_DTYPES

Drop = Callable[[Tensor], Tensor]


class _Dropped(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, drop: Drop) -> torch.Tensor:
        ctx.drop = drop
        return theirs(drop(ours(x)), like_first, [x])

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        if has_plain_tensors([gradient]):
            return _Dropped.apply(gradient, ctx.drop), None
        ones = lg.ones(tuple(gradient.shape), dtype=OUR_DTYPES[gradient.dtype])  # as for a batch of gradients
        return gradient * theirs(ctx.drop(ones)), None


def native_dropout(x: torch.Tensor, p: float, training: bool | None) -> tuple[torch.Tensor, torch.Tensor]:
    """The result and the mask, which is computed only if something reads it."""
    if training is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    if not has_plain_tensors([x]) or not x.is_floating_point() or x.dtype not in OUR_DTYPES:
        kept = torch.rand_like(x, dtype=torch.float32) >= p
        return x * kept * (1 / (1 - p) if p < 1 else 0.0), kept
    shape = tuple(x.shape)
    drop = _internal.drawn_dropout(p, shape)
    return _Dropped.apply(x, drop), theirs(drop(lg.ones(shape)) != 0, like_first, [x])
