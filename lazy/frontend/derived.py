"""Everyday functions that are short compositions of the other ops, which also give them their gradients."""

from __future__ import annotations

from collections.abc import Sequence
from operator import index

import numpy as np

from lazygrad.frontend.arguments import (
    DeviceLike,
    Dims,
    dtype_of,
    need_float,
    need_tensor,
    numpy_keywords,
    same_device,
    shape_of,
    whole_number,
)
from lazygrad.frontend.creation import arange, tensor
from lazygrad.frontend.limits import need_countable
from lazygrad.frontend.logic import where
from lazygrad.frontend.promotion import cast, floating, result_type, wide, wide_float
from lazygrad.frontend.tensor import Tensor
from lazygrad.ops import dtypes
from lazygrad.ops.dtypes import DType

__all__ = [
    "argwhere", "atanh", "cdist", "logaddexp", "logit", "nanmean", "nansum", "ravel", "tensor_split", "tril_indices",
    "triu_indices",
]  # fmt: skip


def atanh(input: Tensor) -> Tensor:
    """The inverse of `tanh`."""
    need_tensor("atanh", input)
    x = wide_float(input)
    return cast((x.log1p() - (-x).log1p()) * 0.5, floating(input._dtype))


def logit(input: Tensor, eps: float | None = None) -> Tensor:
    """The inverse of `sigmoid`. With `eps`, the input is first kept that far from 0 and 1."""
    need_tensor("logit", input)
    x = wide_float(input) if eps is None else wide_float(input).clamp(eps, 1 - eps)
    return cast((x / (1 - x)).log(), floating(input._dtype))


def logaddexp(input: Tensor, other: Tensor) -> Tensor:
    """`log(exp(input) + exp(other))`, without overflow."""
    need_float("logaddexp", input)
    need_tensor("logaddexp", other)
    a, b = wide(input), wide(other)
    first = a > b
    larger, smaller = where(first, a, b), where(first, b, a)
    gap = where(smaller.isinf() & (a == b), 0, smaller - larger)  # equal infinities have no difference
    return cast(larger + gap.exp().log1p(), result_type(input, other))


@numpy_keywords
def nansum(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
    """`sum`, with each NaN left out."""
    return input.masked_fill(input.isnan(), 0).sum(dim, keepdim, dtype=dtype)


@numpy_keywords
def nanmean(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
    """`mean`, with each NaN left out."""
    need_float("nanmean", input)
    x = wide(input)
    return cast(nansum(x, dim, keepdim) / (~x.isnan()).sum(dim, keepdim), dtype_of("nanmean", dtype, input._dtype))


def cdist(x1: Tensor, x2: Tensor, p: float = 2.0) -> Tensor:
    """The `p`-norm distance from each row of `x1` to each row of `x2`, in batches that broadcast."""
    same_device("cdist", x1, x2)
    if x1.ndim < 2 or x2.ndim < 2 or x1._shape[-1] != x2._shape[-1]:
        raise RuntimeError(f"cdist: needs matrices with as many columns, not {x1._shape} and {x2._shape}")
    if p < 0:
        raise RuntimeError(f"cdist: p must not be negative, not {p}")
    if p != 2 or max(x1._shape[-2], x2._shape[-2]) <= 25:
        return (x1.unsqueeze(-2) - x2.unsqueeze(-3)).norm(p, -1)
    # For many rows PyTorch too takes a product, which is much quicker but less exact for rows that are close.
    squares = x1.square().sum(-1, True) + x2.square().sum(-1, True).mT - 2 * x1 @ x2.mT
    return squares.clamp_min(1e-30).sqrt()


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


def ravel(input: Tensor) -> Tensor:
    """The elements in one contiguous dimension."""
    need_tensor("ravel", input)
    return input.contiguous().view(input.numel())


def argwhere(input: Tensor) -> Tensor:
    """The same as `nonzero(input)`."""
    need_tensor("argwhere", input)
    return input.nonzero()


@numpy_keywords
def tensor_split(input: Tensor, indices_or_sections: int | Sequence[int] | Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    """Views of that many parts, as equal as can be, or of the parts between those indices."""
    if not input.ndim:
        raise RuntimeError("tensor_split: a 0-d tensor cannot be split")
    size = input.size(dim)
    given = indices_or_sections.tolist() if isinstance(indices_or_sections, Tensor) else indices_or_sections
    if not isinstance(given, Sequence):
        if index(given) < 1:
            raise RuntimeError(f"tensor_split: needs 1 part or more, not {given}")
        need_countable("tensor_split", given)
        each, extra = divmod(size, given)
        given = [part * each + min(part, extra) for part in range(1, given)]
    spans = [range(size)[start:stop] for start, stop in zip([0, *given], [*given, size], strict=True)]
    return tuple(input.narrow(dim, span.start, len(span)) for span in spans)
