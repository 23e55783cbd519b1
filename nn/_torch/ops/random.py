"""Random numbers. They come from our generator, which `torch.manual_seed` seeds."""

from __future__ import annotations

from typing import Any

import torch

import lazygrad as lg
from lazygrad import Tensor
from lazygrad._internal import wide
from lazygrad.nn._torch.dispatch import implement, implements, kernel, like_first, ours, store
from lazygrad.nn._torch.memory import our_dtype


def _drawing(method: str) -> Any:
    return lambda x, *args, **options: getattr(lg.empty_like(x), method)(*args, **options)


implement("uniform", _drawing("uniform_"))
implement("exponential", _drawing("exponential_"))
implement("normal_.default normal_functional", _drawing("normal_"))
implement("bernoulli.Tensor bernoulli.p bernoulli_.float", _drawing("bernoulli_"))
implement("bernoulli.default", lg.bernoulli)
implement("normal.Tensor_float normal.float_Tensor normal.Tensor_Tensor", lg.normal)
implement("multinomial", lg.multinomial)


@implements("random.from")
def whole_numbers(x: Tensor, start: int, end: int | None, generator: Any = None) -> Tensor:
    """With no end, it goes as far as the dtype holds every whole number."""
    if end is None and x.is_floating_point():
        end = round(2 / lg.finfo(x.dtype).eps) + 1
    elif end is None:
        end = 2 if x.dtype is lg.bool else min(lg.iinfo(x.dtype).max + 1, 2**63 - 1)
    return lg.randint(start, end, x.shape, generator=generator, device=x.device).to(x.dtype)


implement("random.to", lambda x, end, generator=None: whole_numbers(x, 0, end, generator))
implement("random.default", lambda x, generator=None: whole_numbers(x, 0, None, generator))


@kernel("randperm.generator_out")
def randperm(count: int, *, generator: Any, out: torch.Tensor) -> torch.Tensor:
    order = lg.randperm(count, generator=ours(generator), dtype=our_dtype(out.dtype))
    store("randperm", out.resize_(count), order)
    return out


@implements("native_dropout_backward", like_first)
def dropout_backward(gradient: Tensor, kept: Tensor, scale: float) -> Tensor:
    return (wide(gradient) * kept * scale).to(lg.result_type(gradient, 1.0))
