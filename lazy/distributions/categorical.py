"""The distribution of a choice among classes."""

from __future__ import annotations

import math
from functools import cached_property

import lazygrad as lg
from lazygrad import Tensor
from lazygrad.distributions.distribution import Distribution, Shape, either, inside_unit


class Categorical(Distribution):
    """An index into the last dimension, drawn in proportion to `probs` or to `exp(logits)`.

    Both are attributes, normalized.
    """

    has_enumerate_support = True
    _parameter_names = ("probs", "logits")

    def __init__(
        self, probs: Tensor | None = None, logits: Tensor | None = None, validate_args: bool | None = None
    ) -> None:
        given = either("Categorical", probs, logits)
        if not given.ndim:
            raise ValueError("Categorical: the parameter needs a last dimension, for the classes")
        super().__init__(given.shape[:-1], validate_args=validate_args)
        self._classes = given.shape[-1]
        if logits is None:
            self.probs = given / given.sum(-1, keepdim=True)
            self._require("probs must be finite and not negative, with a positive sum", lambda: self.probs >= 0)
        else:
            self.logits = given - given.logsumexp(-1, keepdim=True)
            self._require("logits must not be NaN or inf, or all be -inf", lambda: ~self.logits.isnan())

    # These are kept, so they need their gradient even if a draw under `no_grad` is the first to read them.

    @cached_property
    def probs(self) -> Tensor:
        with lg.enable_grad():
            return self.logits.softmax(-1)

    @cached_property
    def logits(self) -> Tensor:
        with lg.enable_grad():
            return inside_unit(self.probs).log()

    @property
    def mean(self) -> Tensor:
        return self.probs.new_full(self.batch_shape, math.nan)

    @property
    def mode(self) -> Tensor:
        return self.probs.argmax(-1)

    @property
    def variance(self) -> Tensor:
        return self.probs.new_full(self.batch_shape, math.nan)

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        shape = self._extended_shape(sample_shape)
        rows = self.probs.detach().expand(*shape, self._classes).reshape(shape.numel(), self._classes)
        return rows.multinomial(1).view(shape)

    def log_prob(self, value: Tensor) -> Tensor:
        last = self._classes - 1
        self._require_value(value, f"a whole number from 0 to {last}", lambda: value == value.long().clamp(0, last))
        shape = lg.broadcast_shapes(value.shape, self.batch_shape)
        return self.logits.expand(*shape, self._classes).gather(-1, value.long().expand(shape)[..., None]).squeeze(-1)

    def entropy(self) -> Tensor:
        finite = self.logits.clamp_min(lg.finfo(self.logits.dtype).min)  # so that a masked class adds 0, not NaN
        return -(finite * self.probs).sum(-1)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        values = lg.arange(self._classes, device=self.probs.device).view(self._classes, *[1] * len(self.batch_shape))
        return values.expand(self._classes, *self.batch_shape) if expand else values
