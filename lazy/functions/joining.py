"""Ops that copy elements to new places: joining, repeating, flipping and rolling."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from operator import index

import numpy as np

from lazygrad.functions.shaping import broadcast_tensors
from lazygrad.graph import build
from lazygrad.ops import dtypes, shapes
from lazygrad.tensor.arguments import Sizes, axes_of, axis_of, integers, need_tensor, numpy_keywords, same_device
from lazygrad.tensor.core import Tensor, record, record_joint, wrap
from lazygrad.tensor.hints import kind_of
from lazygrad.tensor.promotion import node_as
from lazygrad.tensor.ranges import need_possible
from lazygrad.tensor.tape import Gradients

__all__ = ["cat", "flip", "hstack", "meshgrid", "repeat_interleave", "roll", "stack", "tile", "vstack"]


def _listed(name: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    if not isinstance(tensors, (list, tuple)):
        raise TypeError(f"{name}: expected a list or tuple of tensors, not {kind_of(tensors)}")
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
    shape = tuple([count * size for count, size in pairs])
    need_possible("repeat", shape)
    spread = self.view([n for _, size in pairs for n in (1, size)]).expand([n for pair in pairs for n in pair])
    return spread.view(shape).clone()


def tile(input: Tensor, *sizes: Sizes, dims: Sizes | None = None) -> Tensor:
    """`repeat`, with a count of 1 for leading dimensions that have none."""
    need_tensor("tile", input)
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
        longer = shapes.resized(shape, axis, shape[axis] * index(repeats))
        need_possible("repeat_interleave", longer)
        spread = input.unsqueeze(axis + 1).expand(*shape[: axis + 1], repeats, *shape[axis + 1 :])
        result = spread.view(longer).clone()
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


def meshgrid(*tensors: Tensor | Sequence[Tensor], indexing: str = "ij") -> tuple[Tensor, ...]:
    """Each vector, expanded over the grid of all of them. With "xy" the first two dimensions swap."""
    vectors = _listed("meshgrid", tensors[0] if len(tensors) == 1 and isinstance(tensors[0], Sequence) else tensors)  # type: ignore[arg-type]
    if indexing not in ("ij", "xy") or any(len(vector._shape) > 1 for vector in vectors):
        raise RuntimeError("meshgrid: needs vectors, and indexing 'ij' or 'xy'")
    ones = (1,) * len(vectors)
    grids = broadcast_tensors(*[v.view(shapes.resized(ones, axis, v.numel())) for axis, v in enumerate(vectors)])
    return tuple([grid.transpose(0, 1) for grid in grids]) if indexing == "xy" and len(grids) > 1 else grids
