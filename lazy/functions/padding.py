"""Adding elements at the edges, or cutting them off."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from lazygrad.functions.joining import cat, flip
from lazygrad.functions.shaping import sliced
from lazygrad.graph import build
from lazygrad.ops import shapes
from lazygrad.runtime.cell import watching
from lazygrad.tensor.arguments import integers, need_tensor
from lazygrad.tensor.core import Tensor, record, wrap
from lazygrad.tensor.hints import hinting
from lazygrad.tensor.mutation import matching
from lazygrad.tensor.promotion import ZERO
from lazygrad.tensor.ranges import need_possible
from lazygrad.tensor.views import Slice


@hinting
def pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    """`input` with (before, after) elements added to each dimension, from the last one backwards.

    `mode` is "constant", "reflect", "replicate" or "circular". A negative amount cuts elements off.
    """
    return _padded(input, pad, mode, value, may_change=not isinstance(value, Tensor))


def pad_fixed(input: Tensor, pad: Sequence[int], value: float) -> Tensor:
    """`pad` by amounts that are the same at all sizes, so that an axis with none can be left out of the graph."""
    return _padded(input, pad, "constant", value, may_change=False)


def _padded(input: Tensor, pad: Sequence[int], mode: str, value: float | None, may_change: bool) -> Tensor:
    need_tensor("pad", input)
    amounts, rank = integers("pad", [pad]), len(input._shape)
    if len(amounts) % 2 or len(amounts) > 2 * rank:
        raise RuntimeError(f"pad: {amounts} is not a pair for each of some last dimensions of {input._shape}")
    if mode not in ("constant", "reflect", "replicate", "circular"):
        raise NotImplementedError(f"pad: unknown mode {mode!r}")
    if mode != "constant" and value:
        raise RuntimeError(f"pad: mode {mode!r} takes no value")
    widths = [(0, 0)] * (rank - len(amounts) // 2) + list(zip(amounts[::2], amounts[1::2], strict=True))[::-1]
    shape = tuple([before + size + after for size, (before, after) in zip(input._shape, widths, strict=True)])
    if min(shape, default=0) < 0:
        raise RuntimeError(f"pad: {amounts} cuts more than there is of {input._shape}")
    need_possible("pad", shape)
    grown = [(max(before, 0), max(after, 0)) for before, after in widths]
    if mode == "circular":  # it wraps round what is left, where the others go by the whole input
        return _extended(_cut(input, widths), grown, mode)
    if mode != "constant":
        return _cut(_extended(input, grown, mode), widths)
    # A user who pads to a multiple, or to another tensor's size, adds nothing at some sizes.
    staying = _staying(input, range(rank - len(amounts) // 2, rank)) if may_change else ()
    return _cut(_filled(input, grown, value, staying), widths)


def shares_plans(input: Tensor) -> bool:
    """Whether several sizes may share a plan for it. The host has no such plans, and nor has an export."""
    return not input._cell.device._backend.is_host and watching.attention_width is None


def _staying(input: Tensor, axes: Iterable[int]) -> tuple[int, ...]:
    return tuple(axes) if shares_plans(input) else ()


def enlarged(input: Tensor, widths: Sequence[tuple[int, int]], value: float, first: int | None = None) -> Tensor:
    """`pad` of the last axes, or of those from `first` on. The graph has the same form where the amounts are 0."""
    first = len(input._shape) - len(widths) if first is None else first
    axes = range(first, first + len(widths))
    widths = [(0, 0)] * first + list(widths) + [(0, 0)] * (len(input._shape) - axes.stop)
    need_possible("pad", tuple([sum(amounts, size) for size, amounts in zip(input._shape, widths, strict=True)]))
    return _filled(input, widths, value, _staying(input, axes))


def trimmed(input: Tensor, first: int, widths: Sequence[tuple[int, int]]) -> Tensor:
    """Less (before, after) elements on each axis from `first` on. The graph has the same form where they are 0."""
    shape, axes = list(input._shape), range(first, first + len(widths))
    for axis, amounts in zip(axes, widths, strict=True):
        shape[axis] -= sum(amounts)
    cuts = tuple([(axis, before, 1) for axis, (before, _) in zip(axes, widths, strict=True)])
    return input._viewed(Slice(tuple(shape), cuts, True, _staying(input, axes)))


def _cut(input: Tensor, widths: list[tuple[int, int]]) -> Tensor:
    """Without the elements that negative widths take off."""
    for axis, (before, after) in enumerate(widths):
        if before < 0 or after < 0:
            length = input._shape[axis] + min(before, 0) + min(after, 0)
            if length < 0:
                raise RuntimeError(f"pad: cannot cut {-min(before, after)} elements off {input._shape}")
            input = sliced(input, axis, max(-before, 0), length)
    return input


def _filled(input: Tensor, widths: list[tuple[int, int]], value: float | None, staying: tuple[int, ...] = ()) -> Tensor:
    fill = matching("pad", ZERO if value is None else value, input)
    result = wrap(build.pad(input._node(), widths, fill._node(), staying), input._cell.device)
    inside = Slice(input._shape, tuple([(axis, before, 1) for axis, (before, _) in enumerate(widths)]), True, staying)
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
