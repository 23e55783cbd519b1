"""Scatters that reduce the values which meet at a place.

The primitive can only add them, or keep the last. So for the other reductions the values are first put in an order
in which the last one is the answer.
"""

from __future__ import annotations

from lazygrad.functions.gathering import gathered, scattered, with_scatter
from lazygrad.functions.logic import where
from lazygrad.functions.running import reaches, shifted, stored
from lazygrad.ops import dtypes
from lazygrad.tensor.arguments import need_tensor, numpy_keywords
from lazygrad.tensor.core import Tensor, record_joint
from lazygrad.tensor.promotion import ONE, ZERO, cast, wide
from lazygrad.tensor.tape import Gradients

__all__ = ["scatter_reduce"]


def _counts(base: Tensor, places: Tensor, axis: int) -> Tensor:
    zeros = base.new_zeros(base._shape, dtype=dtypes.int32)
    return scattered(zeros, places, zeros.new_ones(()), axis, "add")


def _sum(base: Tensor, places: Tensor, values: Tensor, axis: int, include_self: bool) -> Tensor:
    start = base if include_self else scattered(base, places, base.new_zeros(()), axis, "set")
    return scattered(start, places, values, axis, "add")


def _mean(base: Tensor, places: Tensor, values: Tensor, axis: int, include_self: bool) -> Tensor:
    sums, counts = _sum(base, places, values, axis, include_self), _counts(base, places, axis)
    counts = counts + 1 if include_self else counts.clamp_min(1)
    return sums / counts if base.is_floating_point() else sums // counts


def _product(base: Tensor, places: Tensor, values: Tensor, axis: int, include_self: bool) -> Tensor:
    order = places.argsort(axis).int()
    places, products = gathered(places, order, axis), gathered(values, order, axis)
    one = base.new_ones(())
    for reach in reaches(places._shape[axis]):  # a running product within each run of equal places
        in_run = shifted(places, axis, reach, -1) == places
        products = stored(products * where(in_run, shifted(products, axis, reach, 1), one))
    # The gradient of "set" also reaches the values that lose.
    products = where(shifted(places, axis, -1, -1) == places, one, products)
    if include_self:
        return base * scattered(base.new_ones(base._shape), places, products, axis, "set")
    return scattered(base, places, products, axis, "set")


def _extreme(base: Tensor, places: Tensor, values: Tensor, axis: int, include_self: bool, largest: bool) -> Tensor:
    own, others = base.detach(), values.detach()
    if largest or not base.is_floating_point():
        order = others.argsort(axis, descending=not largest).int()
    else:  # NaN must still come last
        order = (-others).argsort(axis).int()
    result = scattered(own, gathered(places, order, axis), gathered(others, order, axis), axis, "set")
    if include_self:
        result = own.maximum(result) if largest else own.minimum(result)
    return record_joint(result, (base, values), _extreme_gradients, base, places, values, result, axis, include_self)


def _extreme_gradients(
    gradient: Tensor,
    wanted: object,
    base: Tensor,
    places: Tensor,
    values: Tensor,
    result: Tensor,
    axis: int,
    include_self: bool,
) -> Gradients:
    """Ties share the gradient. As in PyTorch, an element of `base` counts as a tie even if it was left out."""
    base_wins = where(base == result, ONE, ZERO).to(gradient)
    value_wins = where(values == gathered(result, places, axis), ONE, ZERO).to(gradient)
    share = gradient / scattered(base_wins, places, value_wins, axis, "add")
    for_base = base_wins * share
    if not include_self:
        for_base = scattered(for_base, places, for_base.new_zeros(()), axis, "set")
    return for_base, value_wins * gathered(share, places, axis)


@numpy_keywords
def scatter_reduce(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    """`scatter`, where the values that meet are reduced by "sum", "prod", "mean", "amax" or "amin".

    Without `include_self`, an element of `input` counts only where no value arrives.
    """
    need_tensor("scatter_reduce", src)
    if reduce not in ("sum", "prod", "mean", "amax", "amin", "max", "min"):
        raise RuntimeError(f"scatter_reduce: reduce must be 'sum', 'prod', 'mean', 'amax' or 'amin', not {reduce!r}")

    def reduced(base: Tensor, places: Tensor, values: Tensor, axis: int) -> Tensor:
        operands = wide(base), places, wide(values), axis, include_self
        if reduce.endswith(("max", "min")):
            return cast(_extreme(*operands, largest=reduce.endswith("max")), base._dtype)
        return cast({"sum": _sum, "prod": _product, "mean": _mean}[reduce](*operands), base._dtype)

    return with_scatter("scatter_reduce", input, dim, index, src, reduced)
