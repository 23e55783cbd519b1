"""The Kullback-Leibler divergence, in closed form for each pair of distributions that has one."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any

from lazygrad import Tensor
from lazygrad.distributions.bernoulli import Bernoulli
from lazygrad.distributions.categorical import Categorical
from lazygrad.distributions.distribution import Distribution
from lazygrad.distributions.independent import Independent
from lazygrad.distributions.normal import Normal
from lazygrad.distributions.uniform import Uniform
from lazygrad.nn import functional as F

Formula = Callable[[Any, Any], Tensor]

_FORMULAS: dict[tuple[type, type], Formula] = {}


def register_kl(type_p: type[Distribution], type_q: type[Distribution]) -> Callable[[Formula], Formula]:
    """A decorator that gives `kl_divergence` its formula for two classes, and for their subclasses."""
    for each in (type_p, type_q):
        if not (isinstance(each, type) and issubclass(each, Distribution)):
            raise TypeError(f"register_kl: expected a subclass of Distribution, not {each!r}")

    def register(formula: Formula) -> Formula:
        _FORMULAS[type_p, type_q] = formula
        return formula

    return register


def kl_divergence(p: Distribution, q: Distribution) -> Tensor:
    """The mean of `p.log_prob(x) - q.log_prob(x)` for x drawn from `p`, over their batch."""
    for pair in itertools.product(type(p).__mro__, type(q).__mro__):
        if pair in _FORMULAS:
            return _FORMULAS[pair](p, q)
    raise NotImplementedError(f"kl_divergence: no formula for {type(p).__name__} and {type(q).__name__}")


def _term(p: Tensor, q: Tensor, log_ratio: Tensor) -> Tensor:
    """What one outcome adds, where its probabilities are `p` and `q`."""
    return (p * log_ratio).masked_fill(q == 0, math.inf).masked_fill(p == 0, 0)


@register_kl(Categorical, Categorical)
def _categoricals(p: Categorical, q: Categorical) -> Tensor:
    return _term(p.probs, q.probs, p.logits - q.logits).sum(-1)


@register_kl(Bernoulli, Bernoulli)
def _bernoullis(p: Bernoulli, q: Bernoulli) -> Tensor:
    heads = _term(p.probs, q.probs, F.logsigmoid(p.logits) - F.logsigmoid(q.logits))
    return heads + _term(1 - p.probs, 1 - q.probs, F.logsigmoid(-p.logits) - F.logsigmoid(-q.logits))


@register_kl(Normal, Normal)
def _normals(p: Normal, q: Normal) -> Tensor:
    ratio = p.scale / q.scale
    return (ratio.square() + ((p.loc - q.loc) / q.scale).square() - 1) / 2 - ratio.log()


@register_kl(Uniform, Uniform)
def _uniforms(p: Uniform, q: Uniform) -> Tensor:
    return (q.entropy() - p.entropy()).masked_fill((p.low < q.low) | (p.high > q.high), math.inf)


@register_kl(Uniform, Normal)
def _uniform_and_normal(p: Uniform, q: Normal) -> Tensor:
    return q.entropy() - p.entropy() + ((p.variance + (p.mean - q.loc).square()) / q.variance - 1) / 2


@register_kl(Normal, Uniform)
def _normal_and_uniform(p: Normal, q: Uniform) -> Tensor:
    return (p.loc + q.low).detach().fill_(math.inf)


@register_kl(Independent, Independent)
def _independents(p: Independent, q: Independent) -> Tensor:
    if p.reinterpreted_batch_ndims != q.reinterpreted_batch_ndims:
        raise NotImplementedError("kl_divergence: the two Independent distributions differ in their event dimensions")
    return p._over_event(kl_divergence(p.base_dist, q.base_dist))
