"""Embeddings and bags of them, with their gradients."""

from __future__ import annotations

from typing import Any

import lazygrad as lg
from lazygrad import Tensor
from lazygrad.nn import functional as F
from lazygrad.nn._torch.dispatch import gradients, implements

_SUM, _MEAN, _MAX = range(3)


@implements("embedding")
def embedding(weight: Tensor, indices: Tensor, *options_of_the_gradient: Any) -> Tensor:
    return F.embedding(indices, weight)


@implements("embedding_dense_backward")
def embedding_backward(gradient: Tensor, indices: Tensor, count: int, padding: int, by_frequency: bool) -> Tensor:
    def look_up(weight: Tensor) -> Tensor:
        return F.embedding(indices, weight, None if padding < 0 else padding)

    result: Tensor = gradients(look_up, gradient, [gradient.new_zeros(count, gradient.shape[-1])], [True])[0]
    if by_frequency:
        uses = result.new_zeros(count).index_add(0, indices.flatten(), result.new_ones(indices.numel()))
        result = result / uses.clamp(min=1).unsqueeze(1)
    return result


def _bags(indices: Tensor, offsets: Tensor) -> Tensor:
    """The bag of each index."""
    return lg.searchsorted(offsets.long(), lg.arange(len(indices), device=indices.device), right=True) - 1


@implements("_embedding_bag _embedding_bag_forward_only")
def embedding_bag(weight: Tensor, indices: Tensor, offsets: Tensor, *options: Any) -> list[Tensor]:
    """The result, and for its gradient: each index's bag, each bag's size, and the row that gave each maximum."""
    defaults: tuple[Any, ...] = (False, _SUM, False, None, False, -1)
    _, mode, _, factors, has_last_offset, padding = options + defaults[len(options) :]
    count, rows = len(offsets) - has_last_offset, F.embedding(indices, weight)
    bags = _bags(indices, offsets)
    # What belongs to no bag goes to a spare one.
    places = lg.where((indices == padding) | (bags < 0), count, bags.clamp(max=count))
    sizes = places.new_zeros(count + 1).index_add(0, places, lg.ones_like(places))[:count]
    results, chosen = rows.new_zeros(count + 1, rows.shape[1]), sizes
    if mode == _MAX:
        spread = places.unsqueeze(1).expand(rows.shape)
        results = results.scatter_reduce(0, spread, rows, "amax", include_self=False)
        winners = lg.where(rows == results[places], lg.arange(len(rows), device=rows.device).unsqueeze(1), len(rows))
        first = lg.full_like(results, len(rows), dtype=lg.int64).scatter_reduce(0, spread, winners, "amin")
        chosen = F.pad(indices, (0, 1))[first[:count]]
    else:
        results = results.index_add(0, places, rows if factors is None else rows * factors.unsqueeze(1))
    result = results[:count] / sizes.clamp(min=1).unsqueeze(1) if mode == _MEAN else results[:count]
    return [result, *[each.to(indices.dtype) for each in (bags, sizes, chosen)]]


def _row_gradients(gradient: Tensor, bags: Tensor) -> Tensor:
    """For each index, its bag's. One that comes after the last bag gets zeros."""
    return F.pad(gradient, (0, 0, 0, 1))[bags.clamp(max=len(gradient))]


@implements("_embedding_bag_backward")
def embedding_bag_backward(
    gradient: Tensor, indices: Tensor, offsets: Tensor, bags: Tensor, sizes: Tensor, chosen: Tensor, *options: Any
) -> Tensor:
    count, by_frequency, mode, is_sparse, factors = options[:5]
    padding = options[5] if options[5:] else -1
    if is_sparse or by_frequency:
        raise RuntimeError("embedding_bag: sparse and scale_grad_by_freq are not supported on this device")
    if mode == _MAX:
        kept = gradient.masked_fill(sizes.unsqueeze(1) == 0, 0)
        return gradient.new_zeros(count, gradient.shape[1]).scatter_add(0, chosen.long(), kept)
    rows = _row_gradients(gradient / sizes.clamp(min=1).unsqueeze(1) if mode == _MEAN else gradient, bags)
    return embedding_backward(rows if factors is None else rows * factors.unsqueeze(1), indices, count, padding, False)


@implements("_embedding_bag_per_sample_weights_backward")
def factors_backward(
    gradient: Tensor, weight: Tensor, indices: Tensor, offsets: Tensor, bags: Tensor, mode: int, padding: int = -1
) -> Tensor:
    return (_row_gradients(gradient, bags) * F.embedding(indices, weight)).sum(1).masked_fill(indices == padding, 0)
