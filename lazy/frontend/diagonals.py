"""Matrices that keep one diagonal, or the triangle on one side of it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from lazygrad.frontend.arguments import need_tensor
from lazygrad.frontend.logic import eq, ge, le, where
from lazygrad.frontend.padding import pad
from lazygrad.frontend.tensor import Tensor, wrap
from lazygrad.frontend.views import positions
from lazygrad.graph import build
from lazygrad.ops.primitives import Op

__all__ = ["diag", "diag_embed", "tril", "triu"]


def _masked_by_diagonal(name: str, input: Tensor, compare: Callable[[Tensor, Any], Tensor], diagonal: int) -> Tensor:
    """`input` where its column less its row compares so with `diagonal`, and zeros elsewhere."""
    need_tensor(name, input)
    if len(input._shape) < 2:
        raise RuntimeError(f"{name}: needs at least 2 dimensions, not shape {input._shape}")
    rows, columns = matrix = input._shape[-2:]
    if isinstance(diagonal, int):  # which may not fit 32 bits
        diagonal = min(max(diagonal, -rows), columns)
    numbers = wrap(build.binary(Op.SUB, positions(matrix, 1), positions(matrix, 0)), input._cell.device)
    return where(compare(numbers, diagonal), input, input.new_zeros(()))


def tril(input: Tensor, diagonal: int = 0) -> Tensor:
    """The matrices with zeros above a diagonal."""
    return _masked_by_diagonal("tril", input, le, diagonal)


def triu(input: Tensor, diagonal: int = 0) -> Tensor:
    """The matrices with zeros below a diagonal."""
    return _masked_by_diagonal("triu", input, ge, diagonal)


def diag_embed(input: Tensor, offset: int = 0) -> Tensor:
    """Matrices with the last dimension of `input` on a diagonal, and zeros elsewhere."""
    need_tensor("diag_embed", input)
    columns = pad(input, (max(offset, 0), max(-offset, 0))).unsqueeze(-2)
    square = columns.expand(*input._shape[:-1], columns._shape[-1], -1)
    return _masked_by_diagonal("diag_embed", square, eq, offset)


def diag(input: Tensor, diagonal: int = 0) -> Tensor:
    """The matrix with a vector on a diagonal, or a copy of a diagonal of a matrix."""
    need_tensor("diag", input)
    if len(input._shape) not in (1, 2):
        raise RuntimeError(f"diag: needs a vector or a matrix, not shape {input._shape}")
    return diag_embed(input, diagonal) if len(input._shape) == 1 else input.diagonal(diagonal).clone()
