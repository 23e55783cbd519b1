"""Ops that copy elements to new places: joining, repeating, flipping, rolling, padding and triangles."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from operator import index

import numpy as np

from lazygrad.frontend.arguments import Sizes, axes_of, axis_of, integers, need_tensor, numpy_keywords, same_device
from lazygrad.frontend.logic import where
from lazygrad.frontend.mutation import matching
from lazygrad.frontend.promotion import ZERO, node_as
from lazygrad.frontend.shaping import broadcast_tensors, sliced
from lazygrad.frontend.tape import Gradients
from lazygrad.frontend.tensor import Tensor, record, record_joint, wrap
from lazygrad.frontend.views import Slice, positions
from lazygrad.graph import build
from lazygrad.ops import dtypes, shapes
from lazygrad.ops.primitives import Op

__all__ = [
    "cat", "diag", "diag_embed", "flip", "hstack", "meshgrid", "repeat_interleave", "roll", "stack", "tile", "tril",
    "triu", "vstack",
]  # fmt: skip


def _listed(name: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    if not isinstance(tensors, (list, tuple)):
        raise TypeError(f"{name}: expected a list or tuple of tensors, not {type(tensors).__name__}")
    if not tensors:
        raise (ValueError if name == "cat" else RuntimeError)(f"{name}: the list of tensors is empty")
    same_device(name, *tensors)
    return list(tensors)


@numpy_keywords
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """The tensors end to end along `dim`."""
    parts = _listed("cat", tensors)
    dtype = reduce(dtypes.promote, [part._dtype for part in parts])
    parts = [part for part in parts if part._shape != (0,)] or parts[:1]  # PyTorch lets these join any shape
    first = parts[0]._shape
    if not all([part._shape for part in parts]):
        raise RuntimeError("cat: 0-d tensors cannot be joined: use stack")
    axis = 0 if first == (0,) else axis_of("cat", dim, len(first))
    for part in parts:
        if len(part._shape) != len(first) or shapes.resized(part._shape, axis, first[axis]) != first:
            raise RuntimeError(f"cat: cannot join {first} and {part._shape}: they differ outside dimension {dim}")
    result = wrap(build.concatenate([node_as(part, dtype) for part in parts], axis), parts[0]._cell.device)
    return record_joint(result, parts, _cat_gradients, [part._shape[axis] for part in parts], axis)


def _cat_gradients(gradient: Tensor, wanted: Sequence[bool], lengths: list[int], axis: int) -> Gradients:
    return gradient.split(lengths, axis)


@numpy_keywords
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Tensors of one shape, side by side along a new dimension."""
    parts = _listed("stack", tensors)
    for part in parts:
        if part._shape != parts[0]._shape:
            raise RuntimeError(f"stack: the shapes {parts[0]._shape} and {part._shape} differ")
    axis = axis_of("stack", dim, len(parts[0]._shape) + 1)
    return cat([part.unsqueeze(axis) for part in parts], axis)


def hstack(tensors: Sequence[Tensor]) -> Tensor:
    """`cat` along the columns, or end to end for vectors."""
    parts = [part if part._shape else part.view(1) for part in _listed("hstack", tensors)]
    return cat(parts, min(len(parts[0]._shape) - 1, 1))


def vstack(tensors: Sequence[Tensor]) -> Tensor:
    """`cat` along the rows. A vector is one row."""
    return cat([part if part.ndim > 1 else part.view(1, part.numel()) for part in _listed("vstack", tensors)])


def repeat(self: Tensor, *sizes: Sizes, repeats: Sizes | None = None) -> Tensor:
    """The whole tensor, repeated the given number of times along each dimension."""
    counts = integers("repeat", sizes, repeats)
    if len(counts) < len(self._shape) or min(counts, default=0) < 0:
        raise RuntimeError(f"repeat: {counts} is not a count for each dimension of {self._shape}")
    pairs = list(zip(counts, (1,) * (len(counts) - len(self._shape)) + self._shape, strict=True))
    spread = self.view([n for _, size in pairs for n in (1, size)]).expand([n for pair in pairs for n in pair])
    return spread.view([count * size for count, size in pairs]).clone()


def tile(input: Tensor, *sizes: Sizes, dims: Sizes | None = None) -> Tensor:
    """`repeat`, with a count of 1 for leading dimensions that have none."""
    counts = integers("tile", sizes, dims)
    return repeat(input, (1,) * (len(input._shape) - len(counts)) + counts)


@numpy_keywords
def repeat_interleave(
    input: Tensor, repeats: int | Tensor, dim: int | None = None, *, output_size: int | None = None
) -> Tensor:
    """Each element, repeated in its place along `dim` or in the flattened tensor. Tensor counts are read."""
    if dim is None or not input._shape:
        input, dim = input.flatten(), dim or 0
    shape, axis = input._shape, axis_of("repeat_interleave", dim, len(input._shape))
    if isinstance(repeats, Tensor):
        counts = repeats.numpy()
        if counts.shape not in ((), (1,), (shape[axis],)) or repeats._dtype.kind != "int" or (counts < 0).any():
            raise RuntimeError(f"repeat_interleave: needs one count, or {shape[axis]}, all integers from 0 up")
        result = input.index_select(axis, Tensor(np.repeat(np.arange(shape[axis]), counts), device=input.device))
    else:
        if index(repeats) < 0:
            raise RuntimeError(f"repeat_interleave: the count must not be negative, not {repeats}")
        spread = input.unsqueeze(axis + 1).expand(*shape[: axis + 1], repeats, *shape[axis + 1 :])
        result = spread.view(shapes.resized(shape, axis, shape[axis] * repeats)).clone()
    if output_size not in (None, result._shape[axis]):
        raise RuntimeError(f"repeat_interleave: the result has size {result._shape[axis]}, not {output_size}")
    return result


def flip(input: Tensor, *axes: Sizes, dims: Sizes | None = None) -> Tensor:
    """A copy with the order along these dimensions reversed."""
    need_tensor("flip", input)
    named = integers("flip", axes, dims)
    flipped = axes_of("flip", named, len(input._shape)) if named else ()
    return record(wrap(build.flip(input._node(), flipped), input._cell.device), (input, flip, flipped))


def roll(input: Tensor, shifts: Sizes, dims: Sizes | None = None) -> Tensor:
    """A copy moved forward along `dims`, or along the flattened tensor, with what falls off put at the start."""
    need_tensor("roll", input)
    if dims is None or dims in ((), []):
        return roll(input.flatten(), shifts, 0).view(input._shape)
    moves, axes = integers("roll", [shifts]), integers("roll", [dims])
    if len(moves) != len(axes):
        raise RuntimeError(f"roll: {len(moves)} shifts do not match {len(axes)} dimensions")
    result = input.clone()
    for shift, dim in zip(moves, axes, strict=True):
        size = input.size(dim)
        if size:
            result = cat(result.split([size - shift % size, shift % size], dim)[::-1], dim)
    return result


def pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    """`input` with (before, after) elements added to each dimension, from the last one backwards.

    `mode` is "constant", "reflect", "replicate" or "circular". A negative amount cuts elements off.
    """
    need_tensor("pad", input)
    amounts, rank = integers("pad", [pad]), len(input._shape)
    if len(amounts) % 2 or len(amounts) > 2 * rank:
        raise RuntimeError(f"pad: {amounts} is not a pair for each of some last dimensions of {input._shape}")
    if mode not in ("constant", "reflect", "replicate", "circular"):
        raise NotImplementedError(f"pad: unknown mode {mode!r}")
    if mode != "constant" and value:
        raise RuntimeError(f"pad: mode {mode!r} takes no value")
    widths = [(0, 0)] * (rank - len(amounts) // 2) + list(zip(amounts[::2], amounts[1::2], strict=True))[::-1]
    grown = [(max(before, 0), max(after, 0)) for before, after in widths]
    result = _filled(input, grown, value) if mode == "constant" else _extended(input, grown, mode)
    for axis, (before, after) in enumerate(widths):
        if before < 0 or after < 0:
            length = input._shape[axis] + before + after
            if length < 0:
                raise RuntimeError(f"pad: {amounts} cuts more than there is of {input._shape}")
            result = sliced(result, axis, max(-before, 0), length)
    return result


def _filled(input: Tensor, widths: list[tuple[int, int]], value: float | None) -> Tensor:
    fill = matching("pad", value or ZERO, input)
    result = wrap(build.pad(input._node(), widths, fill._node()), input._cell.device)
    inside = Slice(input._shape, tuple([(axis, before, 1) for axis, (before, _) in enumerate(widths)]), fixed=True)
    return record(result, (input, Tensor._viewed, inside))


def _extended(input: Tensor, widths: list[tuple[int, int]], mode: str) -> Tensor:
    result = input.clone()
    for axis, (before, after) in enumerate(widths):
        if not before and not after:
            continue
        size = input._shape[axis]
        if not size or (mode != "replicate" and max(before, after) > size - (mode == "reflect")):
            raise RuntimeError(f"pad: a dimension of size {size} is too short to {mode} by {max(before, after)}")
        if mode == "reflect":
            head = flip(sliced(result, axis, 1, before), axis)
            tail = flip(sliced(result, axis, size - 1 - after, after), axis)
        elif mode == "circular":
            head, tail = sliced(result, axis, size - before, before), sliced(result, axis, 0, after)
        else:
            head = sliced(result, axis, 0, 1).expand(shapes.resized(result._shape, axis, before))
            tail = sliced(result, axis, size - 1, 1).expand(shapes.resized(result._shape, axis, after))
        result = cat([head, result, tail], axis)
    return result


def _diagonal_numbers(name: str, input: Tensor) -> Tensor:
    """Each element's column less its row."""
    need_tensor(name, input)
    if len(input._shape) < 2:
        raise RuntimeError(f"{name}: needs at least 2 dimensions, not shape {input._shape}")
    matrix = input._shape[-2:]
    return wrap(build.binary(Op.SUB, positions(matrix, 1), positions(matrix, 0)), input._cell.device)


def tril(input: Tensor, diagonal: int = 0) -> Tensor:
    """The matrices with zeros above a diagonal."""
    return where(_diagonal_numbers("tril", input) <= diagonal, input, input.new_zeros(()))


def triu(input: Tensor, diagonal: int = 0) -> Tensor:
    """The matrices with zeros below a diagonal."""
    return where(_diagonal_numbers("triu", input) >= diagonal, input, input.new_zeros(()))


def diag_embed(input: Tensor, offset: int = 0) -> Tensor:
    """Matrices with the last dimension of `input` on a diagonal, and zeros elsewhere."""
    columns = pad(input, (max(offset, 0), max(-offset, 0))).unsqueeze(-2)
    square = columns.expand(*input._shape[:-1], columns._shape[-1], -1)
    return where(_diagonal_numbers("diag_embed", square) == offset, square, input.new_zeros(()))


def diag(input: Tensor, diagonal: int = 0) -> Tensor:
    """The matrix with a vector on a diagonal, or a copy of a diagonal of a matrix."""
    if len(input._shape) not in (1, 2):
        raise RuntimeError(f"diag: needs a vector or a matrix, not shape {input._shape}")
    return diag_embed(input, diagonal) if len(input._shape) == 1 else input.diagonal(diagonal).clone()


def meshgrid(*tensors: Tensor | Sequence[Tensor], indexing: str = "ij") -> tuple[Tensor, ...]:
    """Each vector, expanded over the grid of all of them. With "xy" the first two dimensions swap."""
    vectors = _listed("meshgrid", tensors[0] if len(tensors) == 1 and isinstance(tensors[0], Sequence) else tensors)  # type: ignore[arg-type]
    if indexing not in ("ij", "xy") or any(len(vector._shape) > 1 for vector in vectors):
        raise RuntimeError("meshgrid: needs vectors, and indexing 'ij' or 'xy'")
    ones = (1,) * len(vectors)
    grids = broadcast_tensors(*[v.view(shapes.resized(ones, axis, v.numel())) for axis, v in enumerate(vectors)])
    return tuple([grid.transpose(0, 1) for grid in grids]) if indexing == "xy" and len(grids) > 1 else grids
