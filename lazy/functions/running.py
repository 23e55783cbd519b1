"""Scans that the SCAN primitive lacks, made of log2(n) elementwise steps.

After the step that reaches back `r` places, each element stands for the `2 * r` inputs that end at it:

    input       3  1  4  1  5  2
    reach 1     3  3  4  4  5  5
    reach 2     3  3  4  4  5  5     ...
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

from lazygrad.functions.arithmetic import logaddexp
from lazygrad.functions.gathering import gathered
from lazygrad.functions.logic import where
from lazygrad.functions.padding import pad
from lazygrad.functions.reductions import ValuesAndIndices
from lazygrad.graph import build
from lazygrad.ops import dtypes
from lazygrad.tensor.arguments import axis_of, need_float, numpy_keywords
from lazygrad.tensor.core import Tensor, record, unchanged, wrap
from lazygrad.tensor.promotion import Fixed, cast, wide
from lazygrad.tensor.ranges import need_countable
from lazygrad.tensor.views import positions

__all__ = ["cummax", "cummin", "logcumsumexp"]


def reaches(size: int) -> Iterator[int]:
    """1, 2, 4 and so on, below `size`."""
    return (2**step for step in range(max(size - 1, 0).bit_length()))


def shifted(x: Tensor, axis: int, by: int, fill: float) -> Tensor:
    """`x` moved forward along `axis`, or back if `by` is negative, with `fill` in the places that it leaves."""
    return pad(x, [0, 0] * (x.ndim - 1 - axis) + [by, -by], value=Fixed(fill))


def stored(x: Tensor) -> Tensor:
    """Each step reads the last at two places, so steps that fused would double the work each time."""
    return record(wrap(build.store(x._node()), x.device), (x, unchanged))


def _running_best(
    name: str, input: Tensor, dim: int, is_as_good: Callable[[Tensor, Tensor], Tensor]
) -> ValuesAndIndices:
    axis = axis_of(name, dim, input.ndim)
    if not input.ndim or not input.numel():
        return ValuesAndIndices(input.clone(), input.new_zeros(input._shape, dtype=dtypes.int64))
    need_countable(name, input._shape[axis])
    places = wrap(positions(input._shape, axis), input.device)
    best, found = wide(input.detach()), places.expand(input._shape)
    for reach in reaches(input._shape[axis]):
        earlier = shifted(best, axis, reach, 0)
        stays = is_as_good(best, earlier) | best.isnan() | (places < reach)
        best, found = stored(where(stays, best, earlier)), stored(where(stays, found, shifted(found, axis, reach, 0)))
    return ValuesAndIndices(gathered(input, found, axis), cast(found, dtypes.int64))


@numpy_keywords
def cummax(input: Tensor, dim: int) -> ValuesAndIndices:
    """The largest element so far along `dim`, and its index. NaN wins, and of equal elements the last does."""
    return _running_best("cummax", input, dim, Tensor.ge)


@numpy_keywords
def cummin(input: Tensor, dim: int) -> ValuesAndIndices:
    """The smallest element so far along `dim`, and its index. NaN wins, and of equal elements the last does."""
    return _running_best("cummin", input, dim, Tensor.le)


@numpy_keywords
def logcumsumexp(input: Tensor, dim: int) -> Tensor:
    """`log(cumsum(exp(input)))` along `dim`, without overflow."""
    need_float("logcumsumexp", input)
    axis = axis_of("logcumsumexp", dim, input.ndim)
    if not input.ndim or not input.numel():
        return input.clone()
    x = wide(input)
    totals = x.detach().clone()
    for reach in reaches(x._shape[axis]):
        totals = stored(logaddexp(totals, shifted(totals, axis, reach, -math.inf)))
    return cast(record(totals, (x, _logcumsumexp_gradient, x, totals, axis)), input._dtype)


def _logcumsumexp_gradient(gradient: Tensor, x: Tensor, totals: Tensor, axis: int) -> Tensor:
    """Element i gets `gradient[j] * exp(x[i] - totals[j])` from each j >= i. No exponent here is above 0."""
    for reach in reaches(x._shape[axis]):
        decay = (totals - shifted(totals, axis, -reach, math.inf)).exp()
        gradient = stored(gradient + decay * shifted(gradient, axis, -reach, 0))
    return where(x.isneginf(), 0, gradient * (x - totals).exp())
