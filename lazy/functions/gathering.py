"""Reading and writing the elements that an index tensor or a mask names."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Literal, overload

import numpy as np

from lazygrad.functions.bounds import checked_index, checked_start
from lazygrad.functions.logic import masked_fill, where
from lazygrad.functions.shaping import broadcast_tensors, sliced
from lazygrad.graph import build
from lazygrad.ops import dtypes, shapes
from lazygrad.ops.shapes import Shape
from lazygrad.tensor.arguments import (
    axis_of,
    integer,
    need_mask,
    need_tensor,
    need_tensors,
    numpy_keywords,
    same_device,
    same_dtype,
    whole_number,
)
from lazygrad.tensor.core import Tensor, record, tracked, unchanged, wrap
from lazygrad.tensor.mutation import assign, matching
from lazygrad.tensor.promotion import ZERO, Operand, as_factor, cast, node_as, wide
from lazygrad.tensor.ranges import need_countable
from lazygrad.tensor.views import Slice, positions

__all__ = [
    "argwhere", "gather", "index_add", "index_copy", "index_fill", "index_select", "masked_scatter", "masked_select",
    "nonzero", "scatter", "scatter_add", "take", "take_along_dim",
]  # fmt: skip

Write = Callable[[Tensor, Tensor, Tensor, int], Tensor]


def gathered(input: Tensor, index: Tensor, axis: int) -> Tensor:
    """The primitive, with its gradient. `index` is int32 and in range, and has size 1 where it does not vary."""
    result = wrap(build.gather(input._node(), index._node(), axis), input._cell.device)
    return record(result, (input, _gather_gradient, index, axis, input._shape))


def _gather_gradient(gradient: Tensor, index: Tensor, axis: int, shape: Shape) -> Tensor:
    gradient = wide(gradient)
    return scattered(gradient.new_zeros(shape), index, gradient, axis, "add")


def scattered(base: Tensor, index: Tensor, value: Tensor, axis: int, mode: Literal["set", "add"]) -> Tensor:
    """The primitive, with its gradients. `index` is as for `gathered`."""
    working = dtypes.widened(base._dtype) if mode == "add" else base._dtype
    node = build.scatter(node_as(base, working), index._node(), node_as(value, working), axis, mode)
    result = wrap(build.cast(node, base._dtype), base._cell.device)
    base_rule = (base, unchanged) if mode == "add" else (base, _overwritten_gradient, index, axis)
    return record(result, base_rule, (value, gathered, index, axis))


def _overwritten_gradient(gradient: Tensor, index: Tensor, axis: int) -> Tensor:
    return scattered(gradient, index, gradient.new_zeros(()), axis, "set")


def _at_least_1d(tensor: Tensor) -> Tensor:
    return tensor if tensor._shape else tensor.view(1)


def _cropped(name: str, tensor: Tensor, index: Tensor, except_axis: int | None) -> Tensor:
    """The leading slice of `tensor` that an index of this shape covers."""
    sizes = list(zip(tensor._shape, index._shape, strict=False))
    if tensor.ndim != index.ndim or any(m < n for axis, (m, n) in enumerate(sizes) if axis != except_axis):
        raise RuntimeError(f"{name}: an index of shape {index._shape} does not fit within {tensor._shape}")
    for axis, (have, need) in enumerate(sizes):
        if axis != except_axis and have != need:
            tensor = sliced(tensor, axis, 0, need)
    return tensor


@numpy_keywords
def gather(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """For each element of `index`, the element of `input` at the same place but with that index along `dim`."""
    data, axis = _at_least_1d(input), axis_of("gather", dim, len(input._shape))
    places = _at_least_1d(checked_index("gather", index, input, data._shape[axis]))
    if not index.numel() and index.ndim != input.ndim:
        return data.flatten()[:0].view(index._shape).clone()
    result = gathered(_cropped("gather", data, places, axis), places, axis)
    return result if index._shape else result.view(())


def take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    """`gather` with broadcasting outside `dim`. With no `dim`, both are flattened."""
    need_tensors("take_along_dim", input, indices)
    if dim is None:
        return take(input, indices.flatten())
    axis = axis_of("take_along_dim", dim, len(input._shape))
    if input.ndim != indices.ndim:
        raise RuntimeError(f"take_along_dim: the shapes {input._shape} and {indices._shape} differ in length")
    outer = shapes.broadcast("take_along_dim", *(shapes.resized(x._shape, axis, 1) for x in (input, indices)))
    places = checked_index("take_along_dim", indices, input, input._shape[axis], negatives=True)
    return gathered(input.expand(shapes.resized(outer, axis, -1)), places, axis)


def take(input: Tensor, index: Tensor) -> Tensor:
    """The elements of the flattened tensor at `index`."""
    need_tensor("take", input)
    need_countable("take", input.numel())
    places = checked_index("take", index, input, input.numel(), negatives=True)
    return gathered(input.flatten(), places.flatten(), 0).view(index._shape)


def with_scatter(name: str, input: Tensor, dim: int, index: Tensor, src: Operand, write: Write) -> Tensor:
    """`input`, with `write(base, places, values, axis)` in place of the part of it that `index` covers."""
    base, axis = _at_least_1d(input), axis_of(name, dim, len(input._shape))
    places = _at_least_1d(checked_index(name, index, input, base._shape[axis]))
    if isinstance(src, Tensor):
        same_device(name, input, src)
        same_dtype(name, input, src)
        value = _cropped(name, _at_least_1d(src), places, None)
    else:
        value = matching(name, src, input)
    covered = _cropped(name, base, places, axis)
    result = write(covered, places, value, axis)
    if covered is not base:
        whole = base.clone()
        assign(_cropped(name, whole, places, axis), result, is_new=True)
        result = whole
    return result if input._shape else result.view(())


@numpy_keywords
def scatter(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Operand | None = None,
    *,
    value: Operand | None = None,
    reduce: str | None = None,
) -> Tensor:
    """`input` with `src` written to the places that `gather` would read. Of repeated indices the last wins."""
    source = value if src is None else src
    if source is None:
        raise TypeError("scatter: needs src or value")
    if reduce not in (None, "add"):
        raise RuntimeError(f"scatter: reduce must be None or 'add', not {reduce!r}")
    return with_scatter("scatter", input, dim, index, source, partial(scattered, mode="add" if reduce else "set"))


@numpy_keywords
def scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    """`input` with `src` added to the places that `gather` would read."""
    need_tensor("scatter_add", src)
    return with_scatter("scatter_add", input, dim, index, src, partial(scattered, mode="add"))


def along(index: Tensor, axis: int, rank: int) -> Tensor:
    """`index` as a vector that lies along `axis`."""
    return index.view(shapes.resized((1,) * rank, axis, prod(index._shape)))


def _rows(name: str, input: Tensor, dim: int, index: Tensor, source: Tensor | None = None) -> tuple[Tensor, int]:
    """Checks for the ops that take a vector of indices. Gives `input` with at least one dimension, and the axis."""
    need_tensor(name, index)
    data, axis = _at_least_1d(input), axis_of(name, dim, len(input._shape))
    if len(index._shape) > 1:
        raise IndexError(f"{name}: the index must be a vector, not shape {index._shape}")
    if source is not None:
        same_device(name, input, source)
        same_dtype(name, input, source)
        if _at_least_1d(source)._shape != (shape := shapes.resized(data._shape, axis, index.numel())):
            raise RuntimeError(f"{name}: the source has shape {source._shape}, where the index needs {shape}")
    return data, axis


def row_at(name: str, data: Tensor, axis: int, index: Tensor, negatives: bool) -> Tensor:
    """The view of length 1 at a one-element index. A slice fuses and updates in place, where a scatter does not."""
    start = checked_start(name, index, data, data._shape[axis], 1, negatives)
    return data._viewed(Slice(shapes.resized(data._shape, axis, 1), ((axis, start, 1),)))


@numpy_keywords
def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """The slices along `dim` at a vector of indices."""
    data, axis = _rows("index_select", input, dim, index)
    if index.numel() == 1:
        result = row_at("index_select", data, axis, index, negatives=False).clone()
    else:
        places = checked_index("index_select", index, data, data._shape[axis])
        result = gathered(data, along(places, axis, data.ndim), axis)
    return result if input._shape else result.view(())


def _write_rows(
    name: str, data: Tensor, axis: int, index: Tensor, value: Tensor, mode: Literal["set", "add"], negatives: bool
) -> Tensor:
    if index.numel() == 1 and mode == "set":
        result = data.clone()
        assign(row_at(name, result, axis, index, negatives), value, is_new=True)
        return result
    places = checked_index(name, index, data, data._shape[axis], negatives=negatives)
    return scattered(data, along(places, axis, data.ndim), value, axis, mode)


@numpy_keywords
def index_add(input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1) -> Tensor:
    """`input` with the slices of `alpha * source` added along `dim` at a vector of indices."""
    data, axis = _rows("index_add", input, dim, index, source)
    value = source if alpha == 1 else cast(source * as_factor("index_add", alpha, source._dtype), source._dtype)
    return _write_rows("index_add", data, axis, index, value, "add", negatives=False).view(input._shape)


@numpy_keywords
def index_copy(input: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """`input` with the slices of `source` written along `dim` at a vector of indices."""
    data, axis = _rows("index_copy", input, dim, index, source)
    return _write_rows("index_copy", data, axis, index, source, "set", negatives=False).view(input._shape)


@numpy_keywords
def index_fill(input: Tensor, dim: int, index: Tensor, value: Operand) -> Tensor:
    """`input` with `value` in the slices along `dim` at a vector of indices."""
    data, axis = _rows("index_fill", input, dim, index)
    fill = matching("index_fill", value, input)
    if tracked(fill):  # a slice that is named twice must count once in the gradient
        chosen = index_fill(data.new_zeros(data._shape[axis], dtype=dtypes.bool_), 0, index, True)
        return masked_fill(data, along(chosen, axis, data.ndim), fill).view(input._shape)
    return _write_rows("index_fill", data, axis, index, fill, "set", negatives=True).view(input._shape)


@overload
def nonzero(input: Tensor, *, as_tuple: Literal[False] = False) -> Tensor: ...
@overload
def nonzero(input: Tensor, *, as_tuple: Literal[True]) -> tuple[Tensor, ...]: ...
def nonzero(input: Tensor, *, as_tuple: bool = False) -> Tensor | tuple[Tensor, ...]:
    """The indices of the nonzero elements, one row each, or one vector a dimension. It reads the tensor."""
    need_tensor("nonzero", input)
    mask = cast(input, dtypes.bool_).numpy()
    if as_tuple:
        return tuple([Tensor(places, device=input.device) for places in np.atleast_1d(mask).nonzero()])
    return Tensor(np.argwhere(mask), device=input.device)


def masked_select(input: Tensor, mask: Tensor) -> Tensor:
    """A vector of the elements where `mask` holds. It reads the mask."""
    need_mask("masked_select", input, mask)
    data, mask = broadcast_tensors(input, mask)
    return data.flatten()[mask.flatten()]


def masked_scatter(input: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """`input` with the first elements of `source` where `mask` holds. It reads the mask."""
    need_mask("masked_scatter", input, mask)
    same_dtype("masked_scatter", input, source)
    data, mask = broadcast_tensors(input, mask)
    (places,) = nonzero(mask.flatten(), as_tuple=True)
    if source.numel() < len(places):
        raise RuntimeError(f"masked_scatter: the mask takes {len(places)} elements, and the source has fewer")
    return index_copy(data.flatten(), 0, places, source.flatten()[: len(places)]).view(data._shape)


def embedding(input: Tensor, weight: Tensor, padding_idx: int | None = None) -> Tensor:
    """The row of `weight` for each index. The row `padding_idx` gets no gradient."""
    need_tensor("embedding", weight)
    if len(weight._shape) != 2:
        raise RuntimeError(f"embedding: the weight must be a matrix, not shape {weight._shape}")
    count, width = weight._shape
    places = along(checked_index("embedding", input, weight, count), 0, 2)
    rows = gathered(weight, places, 0)
    if padding_idx is not None:
        padding_idx = whole_number("embedding", "padding_idx", padding_idx)
        if not -count <= padding_idx < count:
            raise AssertionError(f"embedding: padding_idx {padding_idx} is out of range for {count} rows")
        padding = places == padding_idx % count
        rows = record(rows.detach(), (rows, lambda g, padding: where(padding, ZERO, g), padding))
    return rows.view(*input._shape, width)


def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """A new last dimension with 1 at each index and 0 elsewhere. Without `num_classes` it reads the largest index."""
    need_tensor("one_hot", tensor)
    num_classes = integer("one_hot", "num_classes", num_classes)
    if num_classes == -1:
        num_classes = int(tensor.max()) + 1
    if num_classes < 0:
        raise RuntimeError(f"one_hot: num_classes must be -1, or from 0 up, not {num_classes}")
    need_countable("one_hot", num_classes)
    places = checked_index("one_hot", tensor, tensor, num_classes).unsqueeze(-1)
    return cast(places == wrap(positions((num_classes,), 0), tensor.device), dtypes.int64)


def argwhere(input: Tensor) -> Tensor:
    """The same as `nonzero(input)`."""
    need_tensor("argwhere", input)
    return input.nonzero()
