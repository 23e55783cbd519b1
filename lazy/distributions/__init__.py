"""Probability distributions, with the names and arguments of `torch.distributions`."""

from lazygrad._absent import lookup
from lazygrad.distributions.bernoulli import Bernoulli
from lazygrad.distributions.categorical import Categorical
from lazygrad.distributions.distribution import Distribution
from lazygrad.distributions.independent import Independent
from lazygrad.distributions.kl import kl_divergence, register_kl
from lazygrad.distributions.normal import Normal
from lazygrad.distributions.uniform import Uniform

__all__ = [
    "Bernoulli", "Categorical", "Distribution", "Independent", "Normal", "Uniform", "kl_divergence", "register_kl",
]  # fmt: skip

__getattr__ = lookup(__name__)


def __dir__() -> list[str]:
    return __all__
