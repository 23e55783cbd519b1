"""The normal distribution."""

from __future__ import annotations

import math

import lazygrad as lg
from lazygrad import Tensor
from lazygrad.distributions.distribution import Distribution, Shape, as_parameters

_LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2


class Normal(Distribution):
    """The normal distribution with mean `loc` and standard deviation `scale`."""

    has_rsample = True
    _parameter_names = ("loc", "scale")

    def __init__(self, loc: Tensor | float, scale: Tensor | float, validate_args: bool | None = None) -> None:
        self.loc, self.scale = as_parameters("Normal", loc, scale)
        super().__init__(self.loc.shape, validate_args=validate_args)
        self._require("scale must be positive, and loc not NaN", lambda: (self.scale > 0) & ~self.loc.isnan())

    @property
    def mean(self) -> Tensor:
        return self.loc

    @property
    def mode(self) -> Tensor:
        return self.loc

    @property
    def variance(self) -> Tensor:
        return self.scale.square()

    @property
    def stddev(self) -> Tensor:
        return self.scale

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        noise = lg.randn(self._extended_shape(sample_shape), dtype=self.loc.dtype, device=self.loc.device)
        return self.loc + noise * self.scale

    def _standardized(self, value: Tensor) -> Tensor:
        self._require_value(value, "a number, not NaN", lambda: ~value.isnan())
        return (value - self.loc) / self.scale

    def log_prob(self, value: Tensor) -> Tensor:
        return self._standardized(value).square() * -0.5 - self.scale.log() - _LOG_ROOT_TWO_PI

    def cdf(self, value: Tensor) -> Tensor:
        return ((self._standardized(value) / math.sqrt(2)).erf() + 1) / 2

    def icdf(self, value: Tensor) -> Tensor:
        return self.loc + self.scale * (2 * value - 1).erfinv() * math.sqrt(2)

    def entropy(self) -> Tensor:
        return self.scale.log() + (0.5 + _LOG_ROOT_TWO_PI)
