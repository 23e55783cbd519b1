"""Ops that reduce dimensions, and softmax. Narrow dtypes are reduced in 32 bits."""

from __future__ import annotations

import builtins
import math
from typing import NamedTuple, overload

from lazygrad.frontend.arguments import Dims, axes_of, axis_of, dtype_of, need_float, numpy_keywords
from lazygrad.frontend.arithmetic import maximum, minimum
from lazygrad.frontend.logic import where
from lazygrad.frontend.promotion import ONE, ZERO, Fixed, cast, floating, node_as, precise, wide, wide_float
from lazygrad.frontend.tensor import Tensor, record, tracked, unchanged, wrap
from lazygrad.frontend.views import Expand, Reshape, positions
from lazygrad.graph import build
from lazygrad.ops import dtypes, shapes
from lazygrad.ops.dtypes import DType
from lazygrad.ops.primitives import Op, ReduceKind
from lazygrad.ops.shapes import Shape

__all__ = [
    "all", "amax", "amin", "any", "argmax", "argmin", "count_nonzero", "log_softmax", "logsumexp", "max", "mean", "min",
    "norm", "prod", "softmax", "std", "std_mean", "sum", "var", "var_mean",
]  # fmt: skip

Axes = tuple[int, ...]


class ValuesAndIndices(NamedTuple):
    """Chosen elements, and where they were."""

    values: Tensor
    indices: Tensor


def _without(shape: Shape, axes: Axes) -> Shape:
    return tuple([size for axis, size in enumerate(shape) if axis not in axes])


def reduced(kind: ReduceKind, input: Tensor, axes: Axes, keepdim: bool = True, dtype: DType | None = None) -> Tensor:
    """The primitive, with no history. The result stays in 32 bits unless `dtype` is given."""
    node = build.reduce(kind, node_as(input, dtypes.widened(input._dtype)), axes)
    node = build.cast(node, dtype or node.dtype)
    return wrap(node if keepdim else build.reshape(node, _without(input._shape, axes)), input._cell.device)


def _kept(result: Tensor, shape: Shape, axes: Axes) -> Tensor:
    """The result of a reduction, or its gradient, ready to broadcast against the operand."""
    return result._viewed(Reshape(shapes.reduced(shape, axes)))


def _spread(gradient: Tensor, shape: Shape, axes: Axes) -> Tensor:
    return _kept(gradient, shape, axes)._viewed(Expand(shape))


def _count(shape: Shape, axes: Axes) -> int:
    return math.prod([shape[axis] for axis in axes])


def accumulating(name: str, input: Tensor, dtype: DType | None) -> Tensor:
    """`input` in the dtype of its sum."""
    default = precise(input)._dtype if input._dtype.is_floating_point else dtypes.int64
    return cast(input, dtype_of(name, dtype, default))


def total(input: Tensor, axes: Axes, keepdim: bool = True) -> Tensor:
    return record(reduced("sum", input, axes, keepdim, input._dtype), (input, _spread, input._shape, axes))


def average(input: Tensor, axes: Axes, keepdim: bool = True) -> Tensor:
    return total(input, axes, keepdim) / Fixed(_count(input._shape, axes))


@numpy_keywords
def sum(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
    """The sum over `dim`, or over everything. Integers and bools give int64."""
    return total(accumulating("sum", input, dtype), axes_of("sum", dim, len(input._shape)), keepdim)


@numpy_keywords
def mean(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
    """The mean over `dim`, or over everything."""
    x = cast(input, dtype_of("mean", dtype, input._dtype))
    need_float("mean", x)
    return cast(average(wide(x), axes_of("mean", dim, len(x._shape)), keepdim), x._dtype)


@numpy_keywords
def prod(input: Tensor, dim: int | None = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
    """The product over `dim`, or over everything. Integers and bools give int64."""
    x, axes = accumulating("prod", input, dtype), axes_of("prod", dim, len(input._shape))
    return record(reduced("prod", x, axes, keepdim, x._dtype), (x, _prod_gradient, x, axes))


def _prod_gradient(gradient: Tensor, x: Tensor, axes: Axes) -> Tensor:
    """The product of all the others, with no division, which zeros would break."""
    line, axis = (wide(x), axes[0]) if len(axes) == 1 else (wide(x).flatten(), 0)
    if line._shape[axis] < 2:
        return _spread(gradient, x._shape, axes)

    def before(values: Tensor) -> Tensor:
        first = wrap(build.binary(Op.EQ, positions(line._shape, axis), build.const(0, dtypes.int32)), x.device)
        return where(first, ONE, values.roll(1, axis)).cumprod(axis)

    others = before(line) * before(line.flip(axis)).flip(axis)
    return _kept(gradient, x._shape, axes) * others.reshape(x._shape)


def _need_elements(name: str, input: Tensor, dim: Dims, axes: Axes) -> None:
    if not _count(input._shape, axes):
        error = IndexError if dim is not None or name.startswith("arg") else RuntimeError
        raise error(f"{name}: cannot choose among no elements, in shape {input._shape}")


def _extreme(kind: ReduceKind, input: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    axes = axes_of(kind, dim, len(input._shape))
    _need_elements(kind, input, dim, axes)
    if tracked(input):
        # The gradient looks for the result among the elements, and a recomputed element might round differently.
        input = record(wrap(build.store(input._node()), input._cell.device), (input, unchanged))
    result = reduced(kind, input, axes, keepdim, input._dtype)
    return record(result, (input, _extreme_gradient, input, result, axes))


def _extreme_gradient(gradient: Tensor, x: Tensor, result: Tensor, axes: Axes) -> Tensor:
    chosen = (x == _kept(result, x._shape, axes)) | x.isnan()
    return where(chosen, _kept(wide(gradient), x._shape, axes) / reduced("sum", chosen, axes), ZERO)


@numpy_keywords
def amax(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """The largest element over `dim`, or of all. Ties share the gradient."""
    return _extreme("max", input, dim, keepdim)


@numpy_keywords
def amin(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """The smallest element over `dim`, or of all. Ties share the gradient."""
    return _extreme("min", input, dim, keepdim)


def _position(kind: ReduceKind, input: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    if input._dtype is dtypes.bool_:
        raise RuntimeError(f"{kind}: not defined on bool tensors: cast them with int()")
    axes = axes_of(kind, None if dim is None else axis_of(kind, dim, len(input._shape)), len(input._shape))
    _need_elements(kind, input, dim, axes)
    return reduced(kind, input, axes, keepdim, dtypes.int64)


@numpy_keywords
def argmax(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The index of the first largest element along `dim`, or in the flattened tensor. NaN wins."""
    return _position("argmax", input, dim, keepdim)


@numpy_keywords
def argmin(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The index of the first smallest element along `dim`, or in the flattened tensor. NaN wins."""
    return _position("argmin", input, dim, keepdim)


def _chosen(kind: ReduceKind, input: Tensor, dim: int, keepdim: bool) -> ValuesAndIndices:
    indices = _position("argmax" if kind == "max" else "argmin", wide(input.detach()), dim, keepdim)
    axes = axes_of(kind, dim, len(input._shape))
    values = reduced(kind, input, axes, keepdim, input._dtype)
    return ValuesAndIndices(record(values, (input, _chosen_gradient, indices, input._shape, axes)), indices)


def _chosen_gradient(gradient: Tensor, indices: Tensor, shape: Shape, axes: Axes) -> Tensor:
    if not axes:
        return gradient
    places = wrap(positions(shape, axes[0]), gradient._cell.device)
    return where(places == _kept(indices, shape, axes), _kept(gradient, shape, axes), ZERO)


@overload
def max(input: Tensor, dim: Tensor | None = None, *, other: Tensor | None = None) -> Tensor: ...
@overload
def max(input: Tensor, dim: int, keepdim: bool = False) -> ValuesAndIndices: ...
@numpy_keywords
def max(
    input: Tensor, dim: int | Tensor | None = None, keepdim: bool = False, *, other: Tensor | None = None
) -> Tensor | ValuesAndIndices:
    """The largest element. With `dim`, the values and indices along it. With a second tensor, `maximum`."""
    other = dim if isinstance(dim, Tensor) else other
    if other is not None:
        return maximum(input, other)
    return amax(input) if dim is None else _chosen("max", input, dim, keepdim)  # type: ignore[arg-type]


@overload
def min(input: Tensor, dim: Tensor | None = None, *, other: Tensor | None = None) -> Tensor: ...
@overload
def min(input: Tensor, dim: int, keepdim: bool = False) -> ValuesAndIndices: ...
@numpy_keywords
def min(
    input: Tensor, dim: int | Tensor | None = None, keepdim: bool = False, *, other: Tensor | None = None
) -> Tensor | ValuesAndIndices:
    """The smallest element. With `dim`, the values and indices along it. With a second tensor, `minimum`."""
    other = dim if isinstance(dim, Tensor) else other
    if other is not None:
        return minimum(input, other)
    return amin(input) if dim is None else _chosen("min", input, dim, keepdim)  # type: ignore[arg-type]


def _truth_axes(name: str, input: Tensor, dim: Dims) -> Axes:
    """Unlike the other reductions, `any` and `all` read an empty `dim` as no dimension."""
    return () if isinstance(dim, (tuple, list)) and not dim else axes_of(name, dim, len(input._shape))


def _truth_dtype(input: Tensor) -> DType:
    return dtypes.uint8 if input._dtype is dtypes.uint8 else dtypes.bool_


@numpy_keywords
def any(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Whether any element over `dim`, or of all, is nonzero."""
    largest = reduced("max", cast(input, dtypes.bool_), _truth_axes("any", input, dim), keepdim)
    return cast(largest > largest.new_zeros(()), _truth_dtype(input))


@numpy_keywords
def all(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Whether every element over `dim`, or of all, is nonzero."""
    smallest = reduced("min", cast(input, dtypes.bool_), _truth_axes("all", input, dim), keepdim)
    return cast(cast(smallest, dtypes.bool_), _truth_dtype(input))


@numpy_keywords
def count_nonzero(input: Tensor, dim: Dims = None) -> Tensor:
    """The number of nonzero elements over `dim`, or in all."""
    return sum(cast(input, dtypes.bool_), dim)


def _moments(
    name: str, input: Tensor, dim: Dims, unbiased: bool | None, keepdim: bool, correction: float | None
) -> tuple[Tensor, Tensor]:
    """The variance and the mean, in 32 bits."""
    need_float(name, input)
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    if correction is None:
        correction = 1 if unbiased is None else int(unbiased)
    x, axes = wide(input), axes_of(name, dim, len(input._shape))
    centre = average(x, axes, keepdim)
    squares = total((x - _kept(centre, x._shape, axes)) ** 2, axes, keepdim)
    return squares / Fixed(builtins.max(_count(x._shape, axes) - correction, 0)), centre


def _root(x: Tensor, power: float = 2) -> Tensor:
    """A root whose gradient at 0 is 0, as that of a norm is."""
    result = x.detach() ** (1 / power)

    def rule(gradient: Tensor, y: Tensor) -> Tensor:
        return where(y == ZERO, ZERO, gradient / (where(y == ZERO, ONE, y) ** (power - 1) * Fixed(power)))

    return record(result, (x, rule, result))


@numpy_keywords
def var(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    """The variance over `dim`, or over everything. It divides by the count less `correction`, which defaults to 1."""
    return cast(_moments("var", input, dim, unbiased, keepdim, correction)[0], input._dtype)


@numpy_keywords
def std(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    """The square root of `var`."""
    return cast(_root(_moments("std", input, dim, unbiased, keepdim, correction)[0]), input._dtype)


@numpy_keywords
def var_mean(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> tuple[Tensor, Tensor]:
    """`var` and `mean`."""
    variance, centre = _moments("var_mean", input, dim, unbiased, keepdim, correction)
    return cast(variance, input._dtype), cast(centre, input._dtype)


@numpy_keywords
def std_mean(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> tuple[Tensor, Tensor]:
    """`std` and `mean`."""
    variance, centre = _moments("std_mean", input, dim, unbiased, keepdim, correction)
    return cast(_root(variance), input._dtype), cast(centre, input._dtype)


@numpy_keywords
def norm(
    input: Tensor, p: float | str | None = "fro", dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    """The vector `p`-norm over `dim`, or over everything. "fro" is the 2-norm."""
    input = cast(input, dtype_of("norm", dtype, precise(input)._dtype))
    need_float("norm", input)
    if p is None or p == "fro":
        p = 2
    if isinstance(p, str):
        raise RuntimeError(f"norm: p must be a number or 'fro', not {p!r}")
    x, axes = wide(input), axes_of("norm", dim, len(input._shape))
    if math.isinf(p):
        result = _extreme("max" if p > 0 else "min", x.abs(), dim, keepdim)
    elif p in (0, 1):
        result = total(x.abs() if p else x.sign().abs(), axes, keepdim)
    elif p == 2:
        result = _root(total(x**2, axes, keepdim))
    else:
        powers = where(x == ZERO, ZERO, where(x == ZERO, ONE, x.abs()) ** p) if 0 < p < 1 else x.abs() ** p
        result = _root(total(powers, axes, keepdim), p)
    return cast(result, input._dtype)


@numpy_keywords
def logsumexp(input: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
    """`log(sum(exp(input)))` over `dim`, without overflow."""
    x, axes = wide_float(input.detach()), axes_of("logsumexp", dim, len(input._shape))
    peak = reduced("max", x, axes)
    peak = where(peak.isinf(), ZERO, peak)
    kept = reduced("sum", (x - peak).exp(), axes).log() + peak
    result = cast(kept if keepdim else kept.reshape(_without(x._shape, axes)).clone(), floating(input._dtype))
    return record(result, (input, _logsumexp_gradient, input, result, axes))


def _logsumexp_gradient(gradient: Tensor, x: Tensor, result: Tensor, axes: Axes) -> Tensor:
    return _kept(gradient, x._shape, axes) * (wide(x) - _kept(result, x._shape, axes)).exp()


def _shifted(name: str, input: Tensor, dim: int, dtype: DType | None) -> tuple[Tensor, Tensor, Axes]:
    """The input in `dtype`, its values less their largest along `dim`, and that axis."""
    input = cast(input, dtype_of(name, dtype, precise(input)._dtype))
    if not input._dtype.is_floating_point:
        raise NotImplementedError(f"{name}: needs a floating point tensor, not {input._dtype.name}")
    x, axes = wide(input.detach()), axes_of(name, axis_of(name, dim, len(input._shape)), len(input._shape))
    return input, x - reduced("max", x, axes), axes


@numpy_keywords
def softmax(input: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
    """`exp(input)`, scaled to sum to 1 along `dim`."""
    input, shifted, axes = _shifted("softmax", input, dim, dtype)
    powers = shifted.exp()
    result = cast(powers / reduced("sum", powers, axes), input._dtype)
    return record(result, (input, softmax_gradient, result, axes))


def softmax_gradient(gradient: Tensor, result: Tensor, axes: Axes) -> Tensor:
    g, y = wide(gradient), wide(result)
    return y * (g - total(g * y, axes))


@numpy_keywords
def log_softmax(input: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
    """The logarithm of `softmax`, without underflow."""
    input, shifted, axes = _shifted("log_softmax", input, dim, dtype)
    result = cast(shifted - reduced("sum", shifted.exp(), axes).log(), input._dtype)
    return record(result, (input, lambda g, y: wide(g) - wide(y).exp() * total(wide(g), axes), result))
