"""`tensor[...]`, to read and to assign.

Integers, slices, None and Ellipsis make a view. Index tensors then become one gather or scatter on that view, with
the axes that they index joined into one.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from operator import index as as_integer
from types import EllipsisType, NoneType
from typing import Any, Literal

import numpy as np

from lazygrad.functions.bounds import checked_index, checked_start
from lazygrad.functions.data import as_array
from lazygrad.functions.gathering import along, gathered, nonzero, row_at, scattered
from lazygrad.functions.logic import where
from lazygrad.functions.padding import shares_plans
from lazygrad.functions.shaping import broadcast_shapes, permuted
from lazygrad.graph.lock import lock
from lazygrad.graph.node import unshaped
from lazygrad.ops import dtypes, shapes
from lazygrad.ops.shapes import Shape
from lazygrad.runtime.cell import Cell
from lazygrad.tensor.core import Tensor
from lazygrad.tensor.evaluation import survey_if_due
from lazygrad.tensor.hints import hinted, kind_of
from lazygrad.tensor.mutation import assign, matching
from lazygrad.tensor.ranges import need_countable
from lazygrad.tensor.views import Reshape, Slice

Picks = list[tuple[int, Tensor]]  # each index tensor or mask, after the first axis of the view that it applies to
_KEY_PARTS = (NoneType, EllipsisType, slice, list, tuple, Tensor)


def _item(item: Any, data: Tensor) -> Any:
    """One part of a key as an int, a slice, None, Ellipsis, an integer tensor or a bool tensor."""
    if type(item) in (int, slice) or item is None or item is Ellipsis:
        return item
    if isinstance(item, (list, tuple, range, np.ndarray, bool, np.bool_)):
        array = as_array("index", item)
        item = Tensor(array if array.size or array.dtype == bool else array.astype(np.int64), device=data.device)
    if isinstance(item, Tensor):
        if item._dtype.is_floating_point:
            raise IndexError(f"an index tensor must hold integers or bools, not {item._dtype.name}")
        return item.bool() if item._dtype is dtypes.uint8 else item
    try:
        return as_integer(item)
    except TypeError:
        kinds = "integers, slices, None, Ellipsis, lists and integer or bool tensors"
        raise IndexError(f"cannot index with {kind_of(item)}: only {kinds} are indices") from None


def _axes_used(item: Any) -> int:
    if isinstance(item, Tensor) and item._dtype is dtypes.bool_:
        return len(item._shape)
    return 0 if item is None or item is Ellipsis else 1


def _stands_for_tuple(key: list[Any], rank: int) -> bool:
    """PyTorch reads a short list that holds more than numbers as a tuple. Arrays too many for that are rows."""
    kinds = (*_KEY_PARTS, range, np.ndarray) if len(key) <= rank else _KEY_PARTS
    return len(key) < 32 and any(isinstance(part, kinds) for part in key)


def _is_half(shape: Shape, cut: list[int], cuts: list[tuple[int, int | Cell, int]]) -> bool:
    """Whether a slice takes one half of the last axis, or every other element of it, as rotary positions do.

    There are only two of each, so the start may be written into kernels, and fusion can see what is read together.
    """
    if len(cuts) != 1:
        return False
    ((axis, start, step),) = cuts
    if axis != len(shape) - 1 or 2 * cut[axis] != shape[axis] or isinstance(start, Cell):
        return False
    return step == 2 or (step == 1 and start in (0, cut[axis]))


def _is_crop(item: slice, data: Tensor) -> bool:
    """Whether it is `:n` of a pending result, as after padding. That may take the whole axis at only some sizes."""
    is_prefix = item.start is None and item.step is None and type(item.stop) is int and item.stop > 1
    return is_prefix and bool(unshaped(data._cell.node).srcs) and shares_plans(data)


def _basic(data: Tensor, key: Any) -> tuple[Tensor, Picks]:
    """The view that the basic parts of `key` make, and the rest of the key."""
    if type(key) is list and _stands_for_tuple(key, len(data._shape)):
        key = tuple(key)
    items = [_item(item, data) for item in (key if isinstance(key, tuple) else (key,))]
    shape = data._shape
    spare = len(shape) - sum(map(_axes_used, items))
    if spare < 0:
        raise hinted(IndexError(f"too many indices for a tensor of shape {shape}"), data)
    cuts: list[tuple[int, int | Cell, int]] = []
    staying: list[int] = []
    picks: Picks = []
    cut, result, axis = list(shape), list[int](), 0
    for item in items:
        if item is None:
            result.append(1)
        elif item is Ellipsis:
            result += shape[axis : axis + spare]
            axis, spare = axis + spare, 0
        elif type(item) is slice:
            start, stop, step = item.indices(shape[axis])
            if step < 0:
                raise ValueError("a slice's step must be positive: use flip")
            cut[axis] = len(range(start, stop, step))
            if _is_crop(item, data):
                staying.append(axis)
            if cut[axis] != shape[axis] or axis in staying:
                cuts.append((axis, start if cut[axis] else 0, step))
            result.append(cut[axis])
        elif not isinstance(item, Tensor):
            if not -shape[axis] <= item < shape[axis]:
                raise IndexError(f"index {item} is out of range for dimension {axis} of {shape}")
            cuts.append((axis, item % shape[axis], 1))
            cut[axis] = 1
        elif item._dtype is dtypes.bool_:
            covered = shape[axis : axis + len(item._shape)]
            if item._shape != covered:
                raise IndexError(f"a mask of shape {item._shape} does not match {shape} from dimension {axis}")
            picks.append((len(result), item if covered else item.view(1)))
            result += covered or (1,)
        elif item._shape:
            picks.append((len(result), item))
            result.append(shape[axis])
        else:
            cuts.append((axis, checked_start("index", item, data, shape[axis], 1), 1))
            cut[axis] = 1
        axis += _axes_used(item)
    result += shape[axis:]
    is_fixed = _is_half(shape, cut, [each for each in cuts if cut[each[0]] != shape[each[0]]])
    view = data._viewed(Slice(tuple(cut), tuple(cuts), is_fixed, tuple(staying))) if cuts else data
    return view if cuts and result == cut else view._viewed(Reshape(tuple(result))), picks


def _joined(view: Tensor, picks: Picks) -> tuple[Tensor, int, list[tuple[int, Tensor]], Shape]:
    """A view with the picked axes joined into one, that axis, each (size, index), and the shape that they pick."""
    indices: dict[int, Tensor] = {}
    for axis, pick in picks:
        parts = nonzero(pick, as_tuple=True) if pick._dtype is dtypes.bool_ else (pick,)
        indices.update(enumerate(parts, axis))
    try:
        picked = broadcast_shapes(*[index._shape for index in indices.values()])
    except RuntimeError:
        raise IndexError(f"cannot broadcast indices of shapes {[x._shape for x in indices.values()]}") from None
    sized = [(view._shape[axis], index) for axis, index in indices.items()]
    first = min(indices)
    if max(indices) - first >= len(indices):  # picked axes that are apart go to the front
        view, first = permuted(view, [*indices, *(axis for axis in range(view.ndim) if axis not in indices)]), 0
    before, after = view._shape[:first], view._shape[first + len(indices) :]
    view = view._viewed(Reshape((*before, prod([size for size, _ in sized]), *after)))
    return view, first, sized, (*before, *picked, *after)


def _flat_index(view: Tensor, axis: int, sized: list[tuple[int, Tensor]]) -> Tensor:
    need_countable("index", view._shape[axis])
    first, *rest = [checked_index("index", index, view, size, negatives=True) for size, index in sized]
    for (size, _), index in zip(sized[1:], rest, strict=True):
        first = first * size + index
    return along(first, axis, view.ndim)


def _only_index(sized: list[tuple[int, Tensor]]) -> Tensor | None:
    return sized[0][1] if len(sized) == 1 and sized[0][1].numel() == 1 else None


def getitem(self: Tensor, key: Any) -> Tensor:
    view, picks = _basic(self, key)
    if not picks:
        return view
    view, axis, sized, shape = _joined(view, picks)
    if (index := _only_index(sized)) is not None:
        return row_at("index", view, axis, index, negatives=True).clone().view(shape)
    return gathered(view, _flat_index(view, axis, sized), axis).view(shape)


def _fitted(value: Any, target: Tensor, shape: Shape) -> Tensor:
    """What is assigned, as a tensor that broadcasts to `shape`."""
    if isinstance(value, (list, tuple, np.ndarray)):
        value = Tensor(value, dtype=target._dtype, device=target.device)
    fitted = matching("assignment", value, target)
    extra = len(fitted._shape) - len(shape)
    if extra > 0 and prod(fitted._shape[:extra]) == 1:
        fitted, extra = fitted.view(fitted._shape[extra:]), 0
    if extra > 0 or any(m not in (1, n) for m, n in zip(fitted._shape, shape[-extra:], strict=False)):
        raise RuntimeError(f"cannot assign a value of shape {fitted._shape} to elements of shape {shape}")
    return fitted


def _same_view(a: Tensor, b: Tensor) -> bool:
    return a._root() is b._root() and a._views == b._views and a.requires_grad == b.requires_grad


def _write(self: Tensor, key: Any, value: Any, mode: Literal["set", "add"], is_new: bool) -> None:
    view, picks = _basic(self, key)
    if not picks:
        if mode == "add":
            assign(view, view + _fitted(value, view, view._shape), is_new=is_new)
        # `x[i] += 1` has written through the view already, and then assigns that view to itself.
        elif not (isinstance(value, Tensor) and _same_view(value, view)):
            assign(view, _fitted(value, view, view._shape), replaces=True, is_new=is_new)
        return
    axis, mask = picks[0]
    if len(picks) == 1 and mask._dtype is dtypes.bool_ and mode == "set":
        after = view._shape[axis + mask.ndim :]
        sizes = value._shape if isinstance(value, Tensor) else as_array("assignment", value).shape
        if prod(sizes[: max(len(sizes) - len(after), 0)]) == 1:  # the same value wherever the mask holds
            fill = _fitted(value, view, after)
            mask = mask.to(view.device).view(mask._shape + (1,) * len(after))
            assign(view, where(mask, fill, view), is_new=is_new)
            return
    view, axis, sized, shape = _joined(view, picks)
    values = _fitted(value, view, shape)
    count = prod(broadcast_shapes(*[index._shape for _, index in sized]))
    values = values.expand(shape).view(shapes.resized(view._shape, axis, count))
    if mode == "set" and (index := _only_index(sized)) is not None:
        assign(row_at("index", view, axis, index, negatives=True), values, replaces=True, is_new=is_new)
    else:
        assign(view, scattered(view, _flat_index(view, axis, sized), values, axis, mode), is_new=is_new)


def setitem(self: Tensor, key: Any, value: Any) -> None:
    with lock:
        _write(self, key, value, "set", is_new=False)
    survey_if_due()  # none could start under the lock


def index_put(input: Tensor, indices: Sequence[Tensor], values: Tensor, accumulate: bool = False) -> Tensor:
    """`input` with `values` assigned at `indices`, or added there."""
    result = input.clone()
    _write(result, tuple(indices), values, "add" if accumulate else "set", is_new=True)
    return result
