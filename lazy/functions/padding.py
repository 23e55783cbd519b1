"""Adding elements at the edges, or cutting them off."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from lazygrad.functions.joining import cat, flip
from lazygrad.functions.shaping import sliced
from lazygrad.graph import build
from lazygrad.ops import shapes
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
    return _cut(_filled(input, grown, value) if mode == "constant" else _extended(input, grown, mode), widths)


def _staying(input: Tensor, axes: Iterable[int]) -> tuple[int, ...]:
    """The host has no plans that several sizes share."""
    return () if input._cell.device._backend.is_host else tuple(axes)


def enlarged(input: Tensor, widths: Sequence[tuple[int, int]], value: float) -> Tensor:
    """`pad` of the last axes, by amounts that are 0 at some sizes. The graph has one form for them all."""
    first = len(input._shape) - len(widths)
    widths = [(0, 0)] * first + list(widths)
    need_possible("pad", tuple([sum(amounts, size) for size, amounts in zip(input._shape, widths, strict=True)]))
    return _filled(input, widths, value, _staying(input, range(first, len(widths))))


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
