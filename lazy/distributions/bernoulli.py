"""The distribution of one coin toss."""

from __future__ import annotations

import math
from functools import cached_property

import lazygrad as lg
from lazygrad import Tensor
from lazygrad.distributions.distribution import Distribution, Shape, either, inside_unit
from lazygrad.nn import functional as F


class Bernoulli(Distribution):
    """1 with the probability `probs`, or with the log-odds `logits`, and else 0. Both are attributes."""

    has_enumerate_support = True
    _parameter_names = ("probs", "logits")

    def __init__(
        self,
        probs: Tensor | float | None = None,
        logits: Tensor | float | None = None,
        validate_args: bool | None = None,
    ) -> None:
        given = either("Bernoulli", probs, logits)
        super().__init__(given.shape, validate_args=validate_args)
        if logits is None:
            self.probs = given
            self._require("probs must lie between 0 and 1", lambda: (given >= 0) & (given <= 1))
        else:
            self.logits = given
            self._require("logits must not be NaN", lambda: ~given.isnan())

    # These are kept, so they need their gradient even if a draw under `no_grad` is the first to read them.

    @cached_property
    def probs(self) -> Tensor:
        with lg.enable_grad():
            return self.logits.sigmoid()

    @cached_property
    def logits(self) -> Tensor:
        with lg.enable_grad():
            probs = inside_unit(self.probs)
            return probs.log() - (-probs).log1p()

    @property
    def mean(self) -> Tensor:
        return self.probs

    @property
    def mode(self) -> Tensor:
        return (self.probs > 0.5).to(self.probs.dtype).masked_fill(self.probs == 0.5, math.nan)

    @property
    def variance(self) -> Tensor:
        return self.probs * (1 - self.probs)

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        return lg.bernoulli(self.probs.detach().expand(self._extended_shape(sample_shape)))

    def log_prob(self, value: Tensor) -> Tensor:
        self._require_value(value, "0 or 1", lambda: (value == 0) | (value == 1))
        logits, value = lg.broadcast_tensors(self.logits, value)
        return -F.binary_cross_entropy_with_logits(logits, value, reduction="none")

    def entropy(self) -> Tensor:
        return F.binary_cross_entropy_with_logits(self.logits, self.probs, reduction="none")

    def enumerate_support(self, expand: bool = True) -> Tensor:
        values = lg.arange(2, dtype=self.probs.dtype, device=self.probs.device).view(2, *[1] * len(self.batch_shape))
        return values.expand(2, *self.batch_shape) if expand else values
