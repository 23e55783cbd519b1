"""The uniform distribution."""

from __future__ import annotations

import math

import lazygrad as lg
from lazygrad import Tensor
from lazygrad.distributions.distribution import Distribution, Shape, as_parameters


class Uniform(Distribution):
    """The uniform distribution over [low, high)."""

    has_rsample = True
    _parameter_names = ("low", "high")

    def __init__(self, low: Tensor | float, high: Tensor | float, validate_args: bool | None = None) -> None:
        self.low, self.high = as_parameters("Uniform", low, high)
        super().__init__(self.low.shape, validate_args=validate_args)
        self._require("low must be below high", lambda: self.low < self.high)

    @property
    def mean(self) -> Tensor:
        return (self.low + self.high) / 2

    @property
    def mode(self) -> Tensor:
        return self.high * math.nan

    @property
    def variance(self) -> Tensor:
        return (self.high - self.low).square() / 12

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self.icdf(lg.rand(self._extended_shape(sample_shape), dtype=self.low.dtype, device=self.low.device))

    def _require_within(self, value: Tensor) -> None:
        self._require_value(value, "from low to high", lambda: (self.low <= value) & (value <= self.high))

    def log_prob(self, value: Tensor) -> Tensor:
        self._require_within(value)
        is_inside = (self.low <= value) & (self.high > value)
        return is_inside.to(self.low.dtype).log() - self.entropy()

    def cdf(self, value: Tensor) -> Tensor:
        self._require_within(value)
        return ((value - self.low) / (self.high - self.low)).clamp(0, 1)

    def icdf(self, value: Tensor) -> Tensor:
        return self.low + value * (self.high - self.low)

    def entropy(self) -> Tensor:
        return (self.high - self.low).log()
