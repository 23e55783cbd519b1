"""Gathering, scattering, joining and searching."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

import lazygrad as lg
from lazygrad import Tensor
from lazygrad.nn import functional as F
from lazygrad.nn._torch.dispatch import KERNELS, Function, implement, implements, like_first, overloads
from lazygrad.nn._torch.memory import DEVICE

Indices = Sequence[Tensor | None]

for _name in """
    index_select index_add index_copy index_fill masked_select masked_scatter nonzero scatter_add take tril triu
    cat bucketize bincount scatter_reduce
""".split():  # noqa: SIM905
    implement(_name, getattr(lg, _name))
implement("gather", lambda x, dim, index, sparse_grad=False: lg.gather(x, dim, index))
implement("flip", lambda x, dims: x.flip(dims) if dims else x, like_first)
implement("roll", lambda x, shifts, dims=(): x.roll(shifts, dims or None))
implement("repeat", Tensor.repeat)
implement("constant_pad_nd", lambda x, pad, value=0: F.pad(x, pad, value=value))
implement("isin.Tensor_Tensor", lambda x, tests, assume_unique=False, invert=False: lg.isin(x, tests, invert=invert))


@implements("scatter")
def scatter(x: Tensor, dim: int, index: Tensor, source: Any, reduce: str | None = None) -> Tensor:
    if reduce != "multiply":
        return lg.scatter(x, dim, index, source, reduce=reduce)
    return x.scatter_reduce(
        dim, index, source if isinstance(source, Tensor) else x.new_full(index.shape, source), "prod"
    )


@implements("put")
def put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    return x.flatten().index_put((index.flatten(),), source.flatten(), accumulate).view(x.shape)


@implements("index_reduce")
def index_reduce(x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool = True) -> Tensor:
    spread = index.view([-1 if axis == dim % x.ndim else 1 for axis in range(x.ndim)]).expand(source.shape)
    return x.scatter_reduce(dim, spread.long(), source, reduce, include_self=include_self)


@implements("repeat_interleave.Tensor")
def repeat_interleave(repeats: Tensor, output_size: int | None = None) -> Tensor:
    places = lg.arange(len(repeats), dtype=repeats.dtype, device=repeats.device)
    return places.repeat_interleave(repeats, output_size=output_size)


@implements("searchsorted")
def searchsorted(sequence: Tensor, values: Any, sorter: Tensor | None = None, **options: Any) -> Tensor:
    return lg.searchsorted(sequence if sorter is None else sequence.gather(-1, sorter), values, **options)


@implements("_unique2")
def unique(x: Tensor, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False) -> Any:
    values, inverse, counts = lg.unique(x, return_inverse=True, return_counts=True)
    nothing = counts.new_zeros(0)
    return values, inverse if return_inverse or return_counts else nothing, counts if return_counts else nothing


implement("_unique", lambda x, *options: unique(x, *options)[:2])


def _key(indices: Indices) -> tuple[Any, ...]:
    return tuple([slice(None) if x is None else x.bool() if x.dtype is lg.uint8 else x for x in indices])


@implements("index.Tensor _unsafe_index")
def index(x: Tensor, indices: Indices) -> Tensor:
    return x[_key(indices)]


@implements("index_put _index_put_impl _unsafe_index_put")
def index_put(x: Tensor, indices: Indices, values: Tensor, accumulate: bool = False, unsafe: bool = False) -> Tensor:
    if values.dtype is not x.dtype:
        raise RuntimeError(f"index_put: the values are {values.dtype.name}, and the tensor is {x.dtype.name}")
    return x.index_put(_key(indices), values, accumulate)


def _taking_cpu_indices(kernel: Function) -> Function:
    def move(x: torch.Tensor, indices: list[Any], *args: Any, **kwargs: Any) -> Any:
        if x.is_cpu:
            raise RuntimeError(f"a tensor on the CPU cannot be indexed with tensors on {DEVICE}: use to()")
        return kernel(x, [i.to(DEVICE) if i is not None and i.is_cpu else i for i in indices], *args, **kwargs)

    return move


for _name in ("index", "index_put", "index_put_", "_index_put_impl_"):
    for _op in overloads(_name):
        if _op in KERNELS:
            KERNELS[_op] = _taking_cpu_indices(KERNELS[_op])
