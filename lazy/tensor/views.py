"""The view ops, on nodes. A tensor is a cell seen through a chain of them.

Each op can read (`apply`), write (`put`) and carry a gradient back (`adjoint`). Strides exist only to answer
as PyTorch would whether `reshape` and `contiguous` alias or copy.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import prod

from lazygrad.graph import build
from lazygrad.graph.build import Span
from lazygrad.graph.node import Node
from lazygrad.ops import dtypes, shapes
from lazygrad.ops.dtypes import DType
from lazygrad.ops.primitives import Op, Window
from lazygrad.ops.shapes import Shape
from lazygrad.runtime.cell import Cell
from lazygrad.tensor.ranges import need_countable

Strides = tuple[int, ...]

LONG_CHAIN = 8  # beyond this many views, neighbours are merged, so that `x = x[n:]` in a loop stays cheap


def zeros(shape: Shape, dtype: DType) -> Node:
    return build.expand(build.const(0, dtype), shape)


def positions(shape: Shape, axis: int) -> Node:
    """0, 1, 2, ... along `axis`, ready to broadcast against `shape`."""
    need_countable("positions", shape[axis])
    return build.reshape(build.iota(shape[axis]), (shape[axis],) + (1,) * (len(shape) - axis - 1))


def summed_to(x: Node, shape: Shape) -> Node:
    """Undo a broadcast from `shape` by summing."""
    added = len(x.shape) - len(shape)
    axes = tuple([axis for axis in range(len(x.shape)) if axis < added or shape[axis - added] == 1])
    total = build.reduce("sum", build.cast(x, dtypes.widened(x.dtype)), axes)
    return build.reshape(build.cast(total, x.dtype), shape)


class View(ABC):
    __slots__ = ()
    shape: Shape  # of the result

    @abstractmethod
    def apply(self, x: Node) -> Node: ...

    @abstractmethod
    def put(self, x: Node, value: Node) -> Node:
        """`x` with the elements that this view shows replaced by `value`."""

    @abstractmethod
    def strides(self, shape: Shape, strides: Strides) -> Strides | None:
        """The result's strides, given the operand's. None if strides cannot describe it."""

    def adjoint(self, gradient: Node, shape: Shape) -> Node:
        return self.put(zeros(shape, gradient.dtype), gradient)

    def then(self, after: View) -> View | None:
        """One view that does the work of this one and of `after`, if there is one."""
        return None


@dataclass(slots=True, unsafe_hash=True)
class Reshape(View):
    shape: Shape

    def apply(self, x: Node) -> Node:
        return build.reshape(x, self.shape)

    def put(self, x: Node, value: Node) -> Node:
        return build.reshape(value, x.shape)

    def adjoint(self, gradient: Node, shape: Shape) -> Node:
        return build.reshape(gradient, shape)

    def then(self, after: View) -> View | None:
        return after if isinstance(after, Reshape) else None

    def strides(self, shape: Shape, strides: Strides) -> Strides | None:
        if 0 in shape:
            return row_major(self.shape)
        runs: list[tuple[int, int]] = []  # (elements, stride) of each evenly spaced run of axes, innermost last
        for size, stride in zip(shape, strides, strict=True):
            if size != 1:
                joins = runs and runs[-1][1] == size * stride
                runs.append((runs.pop()[0] * size if joins else size, stride))
        result, left, stride = [], 1, 1
        for size in reversed(self.shape):
            if left == 1 and size != 1:
                left, stride = runs.pop()
            if left % size:
                return None
            result.append(stride)
            left, stride = left // size, stride * size
        return tuple(reversed(result))


@dataclass(slots=True, unsafe_hash=True)
class Permute(View):
    shape: Shape
    order: tuple[int, ...]

    def apply(self, x: Node) -> Node:
        return build.permute(x, self.order)

    def put(self, x: Node, value: Node) -> Node:
        return self.adjoint(value, x.shape)

    def adjoint(self, gradient: Node, shape: Shape) -> Node:
        return build.permute(gradient, tuple(map(self.order.index, range(len(shape)))))

    def then(self, after: View) -> View | None:
        if not isinstance(after, Permute):
            return None
        return Permute(after.shape, tuple([self.order[axis] for axis in after.order]))

    def strides(self, shape: Shape, strides: Strides) -> Strides:
        return tuple([strides[axis] for axis in self.order])


@dataclass(slots=True, unsafe_hash=True)
class Expand(View):
    shape: Shape

    def apply(self, x: Node) -> Node:
        return build.expand(x, self.shape)

    def put(self, x: Node, value: Node) -> Node:
        if value.size > x.size:
            raise _overlap_error("expand")
        return build.reshape(value, x.shape) if value.size else x

    def adjoint(self, gradient: Node, shape: Shape) -> Node:
        return summed_to(gradient, shape)

    def strides(self, shape: Shape, strides: Strides) -> Strides:
        added = len(self.shape) - len(shape)
        kept = zip(strides, shape, self.shape[added:], strict=True)
        return (0,) * added + tuple([stride if old == new else 0 for stride, old, new in kept])


@dataclass(slots=True, unsafe_hash=True)
class Slice(View):
    shape: Shape
    cuts: tuple[tuple[int, int | Cell, int], ...]  # (axis, start, step). A cell holds a start that is on the device
    fixed: bool = False  # whether the starts follow from shapes alone, and so may be written into kernels
    staying: tuple[int, ...] = ()  # the axes whose spans stay in the graph even if they are whole

    def _spans(self, staying: tuple[int, ...]) -> list[Span]:
        return [
            Span(axis, self._start(start), self.shape[axis], step, axis in staying) for axis, start, step in self.cuts
        ]

    def _start(self, start: int | Cell) -> int | Node:
        if isinstance(start, Cell):
            return start.read()
        return build.const(start, dtypes.int32) if self.fixed else start

    def apply(self, x: Node) -> Node:
        return build.slice_(x, self._spans(self.staying))

    def put(self, x: Node, value: Node) -> Node:
        # A plan drops a whole span that stays, and then would not see that a pending write still refers to `x`.
        return build.update(x, value, self._spans(staying=()))

    def adjoint(self, gradient: Node, shape: Shape) -> Node:
        return build.update(zeros(shape, gradient.dtype), gradient, self._spans(self.staying))

    def then(self, after: View) -> View | None:
        if not isinstance(after, Slice) or 0 in after.shape:
            return None
        cuts: dict[int, tuple[int, int]] = {}
        for axis, start, step in self.cuts + after.cuts:
            if isinstance(start, Cell):
                return None
            offset, stride = cuts.get(axis, (0, 1))
            cuts[axis] = offset + start * stride, step * stride
        return Slice(after.shape, tuple([(axis, *cuts[axis]) for axis in sorted(cuts)]))

    def strides(self, shape: Shape, strides: Strides) -> Strides:
        steps = {axis: step for axis, _, step in self.cuts}
        return tuple([stride * steps.get(axis, 1) for axis, stride in enumerate(strides)])


@dataclass(slots=True, unsafe_hash=True)
class Unfold(View):
    shape: Shape
    window: Window

    def apply(self, x: Node) -> Node:
        return build.window(x, self.window)

    def put(self, x: Node, value: Node) -> Node:
        axis, size, step, dilation = self.window
        if self.shape[axis] > 1 and step <= (size - 1) * dilation:
            raise _overlap_error("unfold")
        places = build.window(build.iota(x.shape[axis]), self.window._replace(axis=0))
        index = build.reshape(places, shapes.resized((1,) * len(x.shape), axis, places.size))
        return build.scatter(x, index, self._end_to_end(value), axis, "set")

    def _end_to_end(self, windows: Node) -> Node:
        axis, last = self.window.axis, len(self.shape) - 1
        windows = build.permute(windows, (*range(axis + 1), last, *range(axis + 1, last)))
        return build.reshape(windows, shapes.resized(self.shape[:-1], axis, self.shape[axis] * self.window.size))

    def adjoint(self, gradient: Node, shape: Shape) -> Node:
        axis, size, step, dilation = self.window
        count, length, dtype = self.shape[axis], shape[axis], gradient.dtype
        start = build.const(0, dtypes.int32)
        if step == size and dilation == 1:
            return build.update(zeros(shape, dtype), self._end_to_end(gradient), [Span(axis, start, count * size)])
        # Add up what each place in a window gives, moved to where that place lies.
        wide = build.cast(gradient, dtypes.widened(dtype))
        total = zeros(shape, wide.dtype)
        if size <= 4:
            for place in range(size):
                part = build.slice_(wide, [Span(len(shape), build.const(place, dtypes.int32), 1)])
                span = Span(axis, build.const(place * dilation, dtypes.int32), count, step)
                part = build.update(zeros(shape, wide.dtype), build.reshape(part, self.shape[:-1]), [span])
                total = build.binary(Op.ADD, total, part) if place else part
            return build.cast(total, dtype)
        # The same in one sum: rows of `length + dilation` read back as rows of `length` each move `dilation` further.
        before, after, last = shape[:axis], shape[axis + 1 :], len(shape)
        rows = build.permute(wide, (*range(axis), last, *range(axis, last)))
        canvas = zeros((*before, size, length + dilation, *after), wide.dtype)
        rows = build.update(canvas, rows, [Span(axis + 1, start, count, step)])
        rows = build.reshape(rows, (*before, size * (length + dilation), *after))
        rows = build.reshape(build.slice_(rows, [Span(axis, start, size * length)]), (*before, size, length, *after))
        return build.cast(build.reshape(build.reduce("sum", rows, (axis,)), shape), dtype)

    def strides(self, shape: Shape, strides: Strides) -> Strides:
        axis, _, step, dilation = self.window
        return (*shapes.resized(strides, axis, strides[axis] * step), strides[axis] * dilation)


def _overlap_error(op: str) -> RuntimeError:
    return RuntimeError(f"cannot write to a view whose elements overlap, as those from {op} do: clone() it first")


def put_through(views: Sequence[View], x: Node, value: Node) -> Node:
    """`x` with the elements that a whole chain shows replaced by `value`."""
    operands = [x]
    for view in views[:-1]:
        operands.append(view.apply(operands[-1]))
    for view in reversed(views):
        value = view.put(operands.pop(), value)
    return value


@lru_cache(1024)
def row_major(shape: Shape) -> Strides:
    return tuple([prod(shape[axis + 1 :]) for axis in range(len(shape))])


def strides_through(views: Sequence[View], shape: Shape) -> Strides | None:
    strides: Strides | None = row_major(shape)
    for view in views:
        if strides is None:
            break
        shape, strides = view.shape, view.strides(shape, strides)
    return strides
