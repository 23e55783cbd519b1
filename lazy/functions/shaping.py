"""Ops that give a view: the same elements under another shape, so that writes show through."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from operator import index
from typing import Any

from lazygrad.functions.bounds import checked_start
from lazygrad.graph import build
from lazygrad.ops import shapes
from lazygrad.ops.dtypes import DType
from lazygrad.ops.primitives import Window
from lazygrad.ops.shapes import Shape
from lazygrad.tensor.arguments import (
    Dims,
    Sizes,
    axes_of,
    axis_of,
    integers,
    listed_axes,
    need_tensor,
    need_tensors,
    numpy_keywords,
    whole_number,
)
from lazygrad.tensor.backprop import sum_to
from lazygrad.tensor.core import Tensor, record, wrap
from lazygrad.tensor.hints import hinted
from lazygrad.tensor.ranges import need_possible
from lazygrad.tensor.size import Size
from lazygrad.tensor.views import Expand, Permute, Reshape, Slice, Strides, Unfold, row_major, strides_through

__all__ = [
    "broadcast_shapes", "broadcast_tensors", "broadcast_to", "diagonal", "flatten", "movedim", "narrow", "permute",
    "ravel", "reshape", "select", "squeeze", "t", "transpose", "unflatten", "unsqueeze",
]  # fmt: skip


def _strides(tensor: Tensor) -> Strides | None:
    return strides_through(tensor._views, tensor._cell.node.shape)


def stride(self: Tensor, dim: int | None = None) -> Any:
    """The steps between elements that this view would have in PyTorch, over row-major storage."""
    if dim is not None and not self._shape:
        raise IndexError(f"stride: a 0-d tensor has no dimension {dim}")
    strides = _strides(self) or row_major(self._shape)
    return strides if dim is None else strides[axis_of("stride", dim, len(strides))]


def is_contiguous(self: Tensor, *, memory_format: object = None) -> bool:
    """Whether it shows one unbroken run of its base's elements, in order."""
    if all([type(view) is Reshape for view in self._views]) or 0 in self._shape:
        return True
    strides = _strides(self)
    return strides is not None and all(
        size == 1 or have == want for size, have, want in zip(self._shape, strides, row_major(self._shape), strict=True)
    )


def contiguous(self: Tensor, *, memory_format: object = None) -> Tensor:
    """The tensor itself if it `is_contiguous`, and otherwise a copy. It costs nothing either way."""
    return self if is_contiguous(self) else self.clone()


def _inferred(name: str, shape: Shape, target: Shape, of: Tensor | None = None) -> Shape:
    """`target` with its -1 filled in."""
    count, known = prod(shape), abs(prod(target))
    if not count:  # then any other size would do
        need_possible(name, tuple(map(abs, target)))
    if target and min(target) < 0:
        if min(target) < -1 or target.count(-1) > 1:
            raise RuntimeError(f"{name}: {target} is no shape: only one size may be negative, and it must be -1")
        if known and not count % known:
            return shapes.resized(target, target.index(-1), count // known)
    elif known == count:
        return target
    raise hinted(RuntimeError(f"{name}: cannot turn {shape}, which has {count} elements, into {target}"), of)


def view(self: Tensor, *sizes: Sizes | DType, size: Sizes | None = None) -> Tensor:
    """The same elements in another shape, in which one size may be -1. With a dtype, a copy of the bits."""
    if len(sizes) == 1 and isinstance(dtype := sizes[0], DType):
        if dtype is not self._dtype and not dtype.itemsize == self._dtype.itemsize >= 4:
            rule = "only two 32-bit dtypes, or two 64-bit ones, share bits"
            raise RuntimeError(f"view: cannot see {self._dtype.name} as {dtype.name}: {rule}")
        return self.detach() if dtype is self._dtype else wrap(build.bitcast(self._node(), dtype), self.device)
    return self._viewed(Reshape(_inferred("view", self._shape, integers("view", sizes, size), self)))


def reshape(input: Tensor, *sizes: Sizes, shape: Sizes | None = None) -> Tensor:
    """The elements in another shape, in which one size may be -1. It is a view wherever PyTorch's is."""
    need_tensor("reshape", input)
    op = Reshape(_inferred("reshape", input._shape, integers("reshape", sizes, shape), input))
    if input._views and not all([type(each) is Reshape for each in input._views]):
        strides = _strides(input)
        if strides is None or op.strides(input._shape, strides) is None:
            input = input.clone()
    return input._viewed(op)


def view_as(self: Tensor, other: Tensor) -> Tensor:
    """`view` with the shape of `other`."""
    need_tensor("view_as", other)
    return view(self, other._shape)


def reshape_as(self: Tensor, other: Tensor) -> Tensor:
    """`reshape` with the shape of `other`."""
    need_tensor("reshape_as", other)
    return reshape(self, other._shape)


def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    """`reshape`, with the dimensions from `start_dim` to `end_dim` joined into one."""
    need_tensor("flatten", input)
    shape = input._shape
    first, last = axis_of("flatten", start_dim, len(shape)), axis_of("flatten", end_dim, len(shape))
    if first > last:
        raise RuntimeError(f"flatten: start_dim {start_dim} comes after end_dim {end_dim}")
    return reshape(input, (*shape[:first], prod(shape[first : last + 1]), *shape[last + 1 :]))


def unflatten(input: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    """A view with dimension `dim` split into `sizes`."""
    need_tensor("unflatten", input)
    shape, axis = input._shape, axis_of("unflatten", dim, len(input._shape))
    parts = _inferred("unflatten", shape[axis : axis + 1], integers("unflatten", [sizes]))
    return input._viewed(Reshape((*shape[:axis], *parts, *shape[axis + 1 :])))


@numpy_keywords
def squeeze(input: Tensor, dim: Dims = None, *dims: int) -> Tensor:
    """A view without the dimensions of size 1, or without those among `dim`."""
    named = None if dim is None else integers("squeeze", [dim, *dims])
    axes = () if named == () else axes_of("squeeze", named, len(input._shape))
    return input._viewed(Reshape(tuple([n for axis, n in enumerate(input._shape) if n != 1 or axis not in axes])))


@numpy_keywords
def unsqueeze(input: Tensor, dim: int) -> Tensor:
    """A view with a new dimension of size 1 at `dim`."""
    shape, axis = input._shape, axis_of("unsqueeze", dim, len(input._shape) + 1)
    return input._viewed(Reshape((*shape[:axis], 1, *shape[axis:])))


def permuted(input: Tensor, order: Sequence[int]) -> Tensor:
    return input._viewed(Permute(tuple([input._shape[axis] for axis in order]), tuple(order)))


def permute(input: Tensor, *order: Sizes, dims: Sizes | None = None) -> Tensor:
    """A view with the dimensions in the given order."""
    need_tensor("permute", input)
    given = integers("permute", order, dims)
    if len(given) != len(input._shape):
        raise RuntimeError(f"permute: {given} does not name each dimension of {input._shape} once")
    return permuted(input, axes_of("permute", given, len(given)))


def transpose(input: Tensor, dim0: int, dim1: int) -> Tensor:
    """A view with two dimensions swapped."""
    need_tensor("transpose", input)
    rank = len(input._shape)
    a, b = axis_of("transpose", dim0, rank), axis_of("transpose", dim1, rank)
    return permuted(input, [b if axis == a else a if axis == b else axis for axis in range(rank)])


def t(input: Tensor) -> Tensor:
    """The transpose of a tensor with at most two dimensions."""
    need_tensor("t", input)
    if len(input._shape) > 2:
        raise RuntimeError(f"t: needs at most 2 dimensions, not shape {input._shape}: use transpose")
    return transpose(input, 0, -1)


def movedim(input: Tensor, source: Sizes, destination: Sizes) -> Tensor:
    """A view with the dimensions `source` moved to `destination`, and the others in their order."""
    need_tensor("movedim", input)
    rank = len(input._shape)
    sources, places = listed_axes("movedim", source, rank), listed_axes("movedim", destination, rank)
    if len(sources) != len(places):
        raise RuntimeError(f"movedim: {source} and {destination} differ in length")
    order = [axis for axis in range(rank) if axis not in sources]
    for place, axis in sorted(zip(places, sources, strict=True)):
        order.insert(place, axis)
    return permuted(input, order)


def expand(self: Tensor, *sizes: Sizes, size: Sizes | None = None) -> Tensor:
    """A view that repeats dimensions of size 1, and may add dimensions in front. -1 keeps a size."""
    target = integers("expand", sizes, size)
    added = len(target) - len(self._shape)
    shape = tuple([self._shape[i - added] if n == -1 and i >= added >= 0 else n for i, n in enumerate(target)])
    if shape and min(shape) < 0:
        raise RuntimeError(f"expand: cannot expand {self._shape} to {target}: a new size is negative")
    if prod(shape) >= 2**63:  # as in PyTorch, a view may be larger than any memory
        need_possible("expand", shape)
    return self._viewed(Expand(shapes.expanded(self._shape, shape)))


def expand_as(self: Tensor, other: Tensor) -> Tensor:
    """`expand` with the shape of `other`."""
    need_tensor("expand_as", other)
    return expand(self, other._shape)


def broadcast_to(input: Tensor, size: Sizes) -> Tensor:
    """The same as `expand`."""
    need_tensor("broadcast_to", input)
    return expand(input, size)


def broadcast_shapes(*sizes: Sizes) -> Size:
    """The shape to which all of these broadcast."""
    result: Shape = ()
    for each in sizes:
        result = shapes.broadcast("broadcast", result, integers("broadcast_shapes", [each]))
    if min(result, default=0) < 0:
        raise RuntimeError(f"broadcast_shapes: {result} has a negative size")
    return Size(result)


def broadcast_tensors(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Views of these, all of one shape."""
    need_tensors("broadcast_tensors", *tensors)
    shape = broadcast_shapes(*[tensor._shape for tensor in tensors])
    return tuple([expand(tensor, shape) for tensor in tensors])


def sum_to_size(self: Tensor, *sizes: Sizes) -> Tensor:
    """The sum that undoes a broadcast from `sizes`."""
    shape = integers("sum_to_size", sizes)
    shapes.expanded(shape, self._shape)
    return sum_to(self if self._dtype.is_floating_point or shape == self._shape else self.long(), shape)


def cut_axis(name: str, input: Tensor, dim: int, error: type[Exception] = RuntimeError) -> int:
    need_tensor(name, input)
    if not input._shape:
        raise error(f"{name}: cannot be applied to a 0-d tensor")
    return axis_of(name, dim, len(input._shape))


def sliced(input: Tensor, axis: int, start: int, length: int, step: int = 1) -> Tensor:
    """A slice at a place that follows from shapes alone."""
    return input._viewed(Slice(shapes.resized(input._shape, axis, length), ((axis, start, step),), fixed=True))


def narrow(input: Tensor, dim: int, start: int | Tensor, length: int) -> Tensor:
    """A view of `length` elements along `dim`. A `start` that is a one-element tensor stays on the device."""
    axis, length = cut_axis("narrow", input, dim), index(length)
    size = input._shape[axis]
    if not 0 <= length <= size:
        raise RuntimeError(f"narrow: cannot take {length} elements from a dimension of size {size}")
    shape = shapes.resized(input._shape, axis, length)
    if isinstance(start, Tensor):
        return input._viewed(Slice(shape, ((axis, checked_start("narrow", start, input, size, length), 1),)))
    start = index(start)
    if not -size <= start <= size:
        raise IndexError(f"narrow: start {start} is out of range for a dimension of size {size}")
    start += size if start < 0 else 0
    if start + length > size:
        raise RuntimeError(f"narrow: {length} elements from {start} run past a dimension of size {size}")
    return input._viewed(Slice(shape, ((axis, start, 1),)))


def select(input: Tensor, dim: int, index: int) -> Tensor:
    """The view at `index` along `dim`, without that dimension."""
    return input[(slice(None),) * cut_axis("select", input, dim, IndexError) + (index,)]


def windows(input: Tensor, axis: int, size: int, step: int = 1, dilation: int = 1) -> Tensor:
    """`unfold` with a gap of `dilation` between the elements of a window."""
    window = Window(axis, size, step if step < 2**31 else input._shape[axis], dilation)
    return input._viewed(Unfold(shapes.windowed(input._shape, window), window))


def overlap_added(input: Tensor, axis: int, length: int, step: int, dilation: int) -> Tensor:
    """The adjoint of `windows`: each is added where it would lie along an axis of `length`."""
    view = Unfold(input._shape, Window(axis, input._shape[-1], step, dilation))
    node = view.adjoint(input._node(), shapes.resized(input._shape[:-1], axis, length))
    return record(wrap(node, input._cell.device), (input, Tensor._viewed, view))


def unfold(self: Tensor, dimension: int, size: int, step: int) -> Tensor:
    """A view of each window of `size` along `dimension`, `step` apart. A new last dimension runs through a window."""
    axis, size, step = axis_of("unfold", dimension, len(self._shape)), index(size), index(step)
    if size < 1 or step < 1:
        raise RuntimeError(f"unfold: size and step must be positive, not {size} and {step}")
    return windows(self, axis, size, step) if self._shape else windows(view(self, 1), 0, size).view(1)


def diagonal(input: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """A view of a diagonal of two dimensions, as a new last one. A positive `offset` lies above the main diagonal."""
    need_tensor("diagonal", input)
    rank, offset = len(input._shape), whole_number("diagonal", "offset", offset)
    if axis_of("diagonal", dim1, rank) == axis_of("diagonal", dim2, rank):
        raise RuntimeError(f"diagonal: the dimensions {dim1} and {dim2} are the same")
    matrices = movedim(input, (dim1, dim2), (-2, -1))
    *batch, rows, columns = matrices._shape
    length = max(min(rows + min(offset, 0), columns - max(offset, 0)), 0)
    start = (offset if offset >= 0 else -offset * columns) if length else 0
    return sliced(view(matrices, (*batch, rows * columns)), len(batch), start, length, columns + 1)


def ravel(input: Tensor) -> Tensor:
    """The elements in one contiguous dimension."""
    need_tensor("ravel", input)
    return input.contiguous().view(input.numel())
