"""Matrices that keep one diagonal, or the triangle on one side of it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from lazygrad.functions.creation import arange, tensor
from lazygrad.functions.logic import eq, ge, le, where
from lazygrad.functions.padding import pad
from lazygrad.graph import build
from lazygrad.ops import dtypes
from lazygrad.ops.dtypes import DType
from lazygrad.ops.primitives import Op
from lazygrad.tensor.arguments import DeviceLike, need_tensor, shape_of, whole_number
from lazygrad.tensor.core import Tensor, wrap
from lazygrad.tensor.hints import hinting
from lazygrad.tensor.views import positions

__all__ = ["diag", "diag_embed", "tril", "tril_indices", "triu", "triu_indices"]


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


@hinting
def diag(input: Tensor, diagonal: int = 0) -> Tensor:
    """The matrix with a vector on a diagonal, or a copy of a diagonal of a matrix."""
    need_tensor("diag", input)
    if len(input._shape) not in (1, 2):
        raise RuntimeError(f"diag: needs a vector or a matrix, not shape {input._shape}")
    return diag_embed(input, diagonal) if len(input._shape) == 1 else input.diagonal(diagonal).clone()


def _triangle(name: str, row: int, col: int | None, offset: int) -> tuple[int, int, int]:
    """The checked arguments, in numpy's order. As there, no `col` means a square."""
    row, col = shape_of(name, [whole_number(name, "a size", size) for size in (row, row if col is None else col)])
    return row, whole_number(name, "offset", offset), col


def tril_indices(
    row: int, col: int, offset: int = 0, *, dtype: DType = dtypes.int64, device: DeviceLike = None
) -> Tensor:
    """The rows and the columns of the elements that `tril` keeps, with shape (2, count)."""
    return tensor(np.tril_indices(*_triangle("tril_indices", row, col, offset)), dtype=dtype, device=device)


def triu_indices(
    row: int, col: int, offset: int = 0, *, dtype: DType = dtypes.int64, device: DeviceLike = None
) -> Tensor:
    """The rows and the columns of the elements that `triu` keeps, with shape (2, count)."""
    return tensor(np.triu_indices(*_triangle("triu_indices", row, col, offset)), dtype=dtype, device=device)


def fill_diagonal_(self: Tensor, fill_value: float) -> Tensor:
    """Write `fill_value` to the main diagonal."""
    if self.ndim < 2 or (self.ndim > 2 and len(set(self._shape)) > 1):
        raise RuntimeError(f"fill_diagonal_: needs a matrix, or more dimensions of one size, not shape {self._shape}")
    places = arange(min(self._shape), device=self.device)
    self[(places,) * self.ndim] = fill_value
    return self
