"""Linear layers, embeddings, attention, padding and dropout."""

from __future__ import annotations

from lazygrad import Tensor, _internal
from lazygrad._internal import linear, need_tensors, one_hot, pad, scaled_dot_product_attention

__all__ = [
    "dropout", "dropout1d", "dropout2d", "dropout3d", "embedding", "linear", "one_hot", "pad",
    "scaled_dot_product_attention",
]  # fmt: skip


def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """The row of `weight` for each index. The row `padding_idx` gets no gradient."""
    if max_norm is not None or scale_grad_by_freq or sparse:
        raise NotImplementedError("embedding: max_norm, scale_grad_by_freq and sparse are not supported")
    return _internal.embedding(input, weight, padding_idx)


def _dropout(input: Tensor, p: float, training: bool, inplace: bool, shared_axes: int) -> Tensor:
    if not 0 <= p <= 1:
        raise ValueError(f"dropout: p must lie between 0 and 1, not {p}")
    if not training or not p:
        return input
    need_tensors("dropout", input)
    shape = (*input.shape[: input.ndim - shared_axes], *(1,) * shared_axes)
    return _internal.overwrite(input, _internal.dropout, p, shape) if inplace else _internal.dropout(input, p, shape)


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """While training, zero each element with probability `p` and scale the others by `1 / (1 - p)`."""
    return _dropout(input, p, training, inplace, 0)


def dropout1d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """`dropout` of whole channels of an (N, C, L) or (C, L) tensor."""
    need_tensors("dropout1d", input)
    if input.ndim not in (2, 3):
        raise RuntimeError(f"dropout1d: needs 2 or 3 dimensions, not shape {tuple(input.shape)}")
    return _dropout(input, p, training, inplace, 1)


def dropout2d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """`dropout` of whole channels of an (N, C, H, W) tensor."""
    need_tensors("dropout2d", input)
    if input.ndim < 2:
        raise RuntimeError(f"dropout2d: needs at least 2 dimensions, not shape {tuple(input.shape)}")
    return _dropout(input, p, training, inplace, input.ndim - 2)


def dropout3d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """`dropout` of whole channels of an (N, C, D, H, W) or (C, D, H, W) tensor."""
    need_tensors("dropout3d", input)
    if input.ndim not in (4, 5):
        raise RuntimeError(f"dropout3d: needs 4 or 5 dimensions, not shape {tuple(input.shape)}")
    return _dropout(input, p, training, inplace, 3)
