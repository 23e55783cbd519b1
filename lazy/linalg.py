"""The norms of `torch.linalg`. There are no matrix factorizations."""

from __future__ import annotations

from lazygrad._absent import lookup
from lazygrad.ops.dtypes import DType
from lazygrad.tensor.arguments import Dims, axes_of, need_tensor
from lazygrad.tensor.core import Tensor

__all__ = ["norm", "vector_norm"]


def vector_norm(
    x: Tensor, ord: float = 2, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    """The `ord`-norm of the elements along `dim`, or of all."""
    need_tensor("vector_norm", x)
    return x.norm(ord, dim, keepdim, dtype=dtype)


def norm(
    input: Tensor,
    ord: float | str | None = None,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: DType | None = None,
) -> Tensor:
    """A vector norm along one dimension, or the Frobenius norm over two. With no `ord` or `dim`, that of everything."""
    need_tensor("norm", input)
    if ord not in (None, "fro") and len(axes_of("norm", dim, input.ndim)) != 1:
        raise RuntimeError(f"norm: the only matrix norm is 'fro', not {ord!r}: use vector_norm, or numpy.linalg.norm")
    return input.norm(ord, dim, keepdim, dtype=dtype)


__getattr__ = lookup(__name__)


def __dir__() -> list[str]:
    return __all__
