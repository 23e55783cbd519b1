"""Reductions, scans, sorts and distances."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import lazygrad as lg
from lazygrad import Tensor
from lazygrad._internal import wide
from lazygrad.nn._torch.dispatch import Function, gradients, implement, implements, like_first

Dims = int | Sequence[int] | None


def _over_all_if_empty(function: Function) -> Function:
    def reduce(x: Tensor, dim: Dims = None, keepdim: bool = False, **options: Any) -> Any:
        return function(x, None if dim == () else dim, keepdim=keepdim, **options)

    return reduce


for _name in ("sum", "mean", "prod", "nansum", "amax", "amin", "argmax", "argmin", "logsumexp"):
    implement(_name, _over_all_if_empty(getattr(lg, _name)))
for _name in ("var", "std", "var_mean", "std_mean"):
    implement(f"{_name}.correction", _over_all_if_empty(getattr(lg, _name)))
for _name in ("cumsum", "cumprod", "cummax", "cummin", "logcumsumexp", "topk", "histc"):
    implement(_name, getattr(lg, _name))
implement("max.default max.dim", lg.max)
implement("min.default min.dim", lg.min)
implement("median.default median.dim", lg.median)
implement("count_nonzero", lambda x, dim=None: lg.count_nonzero(x, None if dim == () else dim))
implement("sort.stable", lambda x, stable, dim=-1, descending=False: lg.sort(x, dim, descending), like_first)
implement("sort.default", lg.sort, like_first)
implement("_softmax", lambda x, dim, to_float: x.softmax(dim, lg.float32 if to_float else None))
implement("_log_softmax", lambda x, dim, to_float: x.log_softmax(dim, lg.float32 if to_float else None))


def _logical(function: Function) -> Function:
    def reduce(x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
        result: Tensor = x.bool() if dim == () else function(x, dim, keepdim)
        return result.to(lg.uint8 if x.dtype is lg.uint8 else lg.bool)

    return reduce


implement("any", _logical(lg.any))
implement("all", _logical(lg.all))


@implements("kthvalue")
def kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> list[Tensor]:
    if not x.ndim:
        raise NotImplementedError("lazygrad cuts no 0-d tensor")
    if not 1 <= k <= x.size(dim):
        raise RuntimeError(f"kthvalue: k is {k}, and dimension {dim} has {x.size(dim)} elements")
    return [part.narrow(dim, k - 1, 1) if keepdim else part.select(dim, k - 1) for part in x.sort(dim)]


implement("_cdist_forward", lambda a, b, p, compute_mode: lg.cdist(a, b, p))


@implements("_cdist_backward")
def cdist_backward(gradient: Tensor, a: Tensor, b: Tensor, p: float, distances: Tensor) -> Tensor:
    a = a.expand(*gradient.shape[:-2], *a.shape[-2:])
    return gradients(lambda a: lg.cdist(a, b, p), gradient, [a], [True])[0]


@implements("_pdist_forward")
def pdist(x: Tensor, p: float = 2) -> Tensor:
    first, second = lg.triu_indices(len(x), len(x), 1, device=x.device)
    return lg.linalg.vector_norm(x[first] - x[second], p, 1)


implement("_pdist_backward", lambda gradient, x, p, _: gradients(lambda x: pdist(x, p), gradient, [x], [True])[0])


@implements("aminmax")
def aminmax(x: Tensor, dim: int | None = None, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return x.amin(dim, keepdim), x.amax(dim, keepdim)


@implements("linalg_vector_norm")
def vector_norm(x: Tensor, order: float = 2, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    return lg.linalg.vector_norm(x, order, None if dim == () else dim, keepdim, dtype=dtype)


@implements("_softmax_backward_data")
def softmax_backward(gradient: Tensor, output: Tensor, dim: int, dtype: lg.dtype) -> Tensor:
    gradient, output = wide(gradient), wide(output)
    return (output * (gradient - (gradient * output).sum(dim, True))).to(dtype)


@implements("_log_softmax_backward_data")
def log_softmax_backward(gradient: Tensor, output: Tensor, dim: int, dtype: lg.dtype) -> Tensor:
    gradient = wide(gradient)
    return (gradient - wide(output).exp() * gradient.sum(dim, True)).to(dtype)
