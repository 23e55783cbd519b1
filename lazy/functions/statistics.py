"""Ranks and counts: medians, quantiles, searches in sorted values, and distinct values."""

from __future__ import annotations

import builtins
import math
from typing import Any

import numpy as np

from lazygrad.functions.creation import tensor
from lazygrad.functions.gathering import scattered
from lazygrad.functions.logic import where
from lazygrad.functions.reductions import ValuesAndIndices
from lazygrad.ops import dtypes
from lazygrad.runtime.cell import watching
from lazygrad.tensor.arguments import axis_of, integer, need_float, need_tensor, numpy_keywords, present, same_device
from lazygrad.tensor.core import Tensor, record, wrap
from lazygrad.tensor.promotion import ZERO, wide, wide_float
from lazygrad.tensor.views import positions

__all__ = ["bincount", "bucketize", "histc", "median", "quantile", "searchsorted", "unique"]

_ELEMENTS_IN_SET = 4096


@numpy_keywords
def median(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """The middle value, or the lower of the two. With `dim`, the values and their indices. Any NaN gives NaN."""
    if dim is None:
        if keepdim:
            return median(input).view([1] * input.ndim)
        if not input.numel():
            return input.new_full((), math.nan if input.is_floating_point() else 0)
        value = median(input.detach().flatten(), 0).values.clone()
        return record(value, (input, _shared_gradient, (input == value) | (input.isnan() & value.isnan())))
    axis, x = axis_of("median", dim, input.ndim), input if input.ndim else input.view(1)
    if not x.size(axis):
        raise IndexError(f"median: dimension {dim} of {input._shape} is empty")
    nans = x.isnan()
    middle = x.argsort(axis).narrow(axis, (x.size(axis) - 1) // 2, 1)
    indices = where(nans.any(axis, True), nans.int().argmax(axis, True), middle)
    results = x.gather(axis, indices), indices
    return ValuesAndIndices(*[each if keepdim and input.ndim else each.squeeze(axis) for each in results])


def _shared_gradient(gradient: Tensor, equal: Tensor) -> Tensor:
    """As for `max`, the elements that equal the result share its gradient."""
    return where(equal, gradient / equal.sum(), 0)


@numpy_keywords
def quantile(input: Tensor, q: float | Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The value below which lies the share `q` of the elements, interpolated linearly. `q` may be a vector."""
    need_float("quantile", input)
    if not input.numel():
        raise RuntimeError(f"quantile: the tensor of shape {input._shape} is empty")
    if not (q.ndim < 2 if isinstance(q, Tensor) else 0 <= q <= 1):
        raise RuntimeError("quantile: q must be a number from 0 to 1, or a vector of them")
    working = dtypes.widened(input._dtype)
    shares = q if isinstance(q, Tensor) else input.new_full((), q, dtype=working)
    ordered = (input.flatten() if dim is None or not input.ndim else input.movedim(dim, 0)).sort(0).values
    ranks = shares.flatten().to(working) * (len(ordered) - 1)
    weights = ranks.frac().view(-1, *[1] * (ordered.ndim - 1)).to(input._dtype)
    below, above = (ordered.index_select(0, whole.long()) for whole in (ranks.floor(), ranks.ceil()))
    result = below.lerp(above, weights)
    result = result.masked_fill(ordered[-1].isnan(), math.nan)
    if keepdim:
        axes = range(input.ndim) if dim is None else [axis_of("quantile", dim, input.ndim)]
        result = result.view(-1, *[1 if axis in axes else size for axis, size in enumerate(input._shape)])
    return result if shares.ndim else result[0]


def searchsorted(
    sorted_sequence: Tensor,
    input: Tensor | float,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
) -> Tensor:
    """Where each element would go in the sorted last dimension: before its equals, or with `right` after them."""
    need_tensor("searchsorted", sorted_sequence)
    dtype = dtypes.float64 if sorted_sequence._dtype is dtypes.float64 else None
    values = input if isinstance(input, Tensor) else tensor(input, dtype=dtype, device=sorted_sequence.device)
    same_device("searchsorted", sorted_sequence, values)
    shape = sorted_sequence._shape
    if not shape or (len(shape) > 1 and shape[:-1] != values._shape[:-1]):
        raise RuntimeError(f"searchsorted: cannot search {shape} for {values._shape}: the leading dimensions differ")
    if side not in (None, "right") and (side != "left" or right):
        raise RuntimeError(f"searchsorted: side must be 'right', or 'left' if right is False, not {side!r}")
    wanted = values.detach() if len(shape) > 1 else values.detach().flatten()
    passed = wanted.new_zeros(wanted._shape, dtype=dtypes.int64)
    for bit in reversed(range(shape[-1].bit_length())):  # a binary search, one bit of the answer at a time
        trial = (passed + 2**bit).clamp_max(shape[-1])
        last = sorted_sequence.detach().gather(-1, trial - 1)
        passed = where(last > wanted if right or side == "right" else last >= wanted, passed, trial)
    return passed.view(values._shape).to(dtypes.int32 if out_int32 else dtypes.int64)


def bucketize(input: Tensor | float, boundaries: Tensor, *, out_int32: bool = False, right: bool = False) -> Tensor:
    """The number of the bucket that holds each element, among sorted `boundaries`."""
    need_tensor("bucketize", boundaries)
    if boundaries.ndim != 1:
        raise RuntimeError(f"bucketize: the boundaries must be a vector, not shape {boundaries._shape}")
    return searchsorted(boundaries, input, out_int32=out_int32, right=right)


def bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    """How often each integer from 0 up occurs, or the sum of its weights. It reads the values for the result's size."""
    same_device("bincount", input, *present(weights))
    if input.ndim != 1 or input._dtype.kind != "int" or minlength < 0 or (len(input) and input.min().item() < 0):
        raise RuntimeError("bincount: needs a vector of integers from 0 up, and a minlength from 0 up")
    if weights is None:
        weights = input.new_ones(len(input), dtype=dtypes.int64)
    elif weights._dtype is not dtypes.float32:
        weights = weights.double()
    size = max(minlength, input.max().item() + 1 if len(input) else 0)
    return weights.new_zeros(size).index_add(0, input.long(), weights.detach())


def histc(input: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """How many elements fall in each of `bins` equal parts of the range from `min` to `max`.

    If those are equal, the range is that of the elements, and checking it waits for the device.
    """
    need_tensor("histc", input)
    if integer("histc", "bins", bins) < 1:
        raise RuntimeError(f"histc: bins must be 1 or more, not {bins}")
    if not (math.isfinite(min) and math.isfinite(max) and min <= max):
        raise RuntimeError(f"histc: {min} to {max} is not a finite range")
    x = wide_float(input.detach()).flatten()
    low, high = (x.min(), x.max()) if min == max and len(x) else (x.new_full((), min), x.new_full((), max))
    is_finite = low.isfinite() & high.isfinite()
    if min == max and watching.watcher is None and not is_finite:
        raise RuntimeError("histc: the elements are not all finite, so pass min and max")
    low, high = where(low == high, low - 1, low), where(low == high, high + 1, high)
    is_inside = (x >= low) & (x <= high)
    places = where(low < high, (x - low) * bins / (high - low), bins // 2)  # a huge number swallows that 1
    places = where(is_inside, places, ZERO).int().clamp(0, bins - 1)
    # The elements are dealt out among several sets of counts, so that no thread adds up a whole bin.
    sets = -(-len(x) // builtins.max(bins, _ELEMENTS_IN_SET)) or 1
    places = places + wrap(positions(x._shape, 0), x.device) % sets * bins
    counts = scattered(places.new_zeros(sets * bins), places, is_inside.int(), 0, "add")
    return where(is_finite, counts.view(sets, bins).sum(0).to(x._dtype), math.nan).to(input._dtype)


def unique(
    input: Tensor,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Any:
    """The distinct elements, or slices along `dim`, in order. It works on the host, and has no gradient.

    It can also give the place of each element among them, and how often each occurs.
    """
    need_tensor("unique", input)
    axis = None if dim is None else axis_of("unique", dim, input.ndim)
    array = (wide(input) if input.is_floating_point() else input).numpy()
    values, inverse, counts = np.unique(array, return_inverse=True, return_counts=True, axis=axis, equal_nan=False)
    results = [tensor(values, dtype=input._dtype, device=input.device)]
    if return_inverse:
        results.append(tensor(inverse.reshape(array.shape if dim is None else -1), device=input.device))
    if return_counts:
        results.append(tensor(counts, device=input.device))
    return tuple(results) if len(results) > 1 else results[0]
