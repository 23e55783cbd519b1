"""Several independent draws as one event."""

from __future__ import annotations

from typing import Self

from lazygrad import Tensor
from lazygrad.distributions.distribution import Distribution, Shape


class Independent(Distribution):
    """A distribution with its last batch dimensions moved into the event, so that `log_prob` adds over them."""

    def __init__(
        self, base_distribution: Distribution, reinterpreted_batch_ndims: int, validate_args: bool | None = None
    ) -> None:
        batch, kept = base_distribution.batch_shape, len(base_distribution.batch_shape) - reinterpreted_batch_ndims
        if not 0 <= kept <= len(batch):
            raise ValueError(f"Independent: a batch of {tuple(batch)} has no {reinterpreted_batch_ndims} dimensions")
        super().__init__(batch[:kept], (*batch[kept:], *base_distribution.event_shape), validate_args)
        self.base_dist, self.reinterpreted_batch_ndims = base_distribution, reinterpreted_batch_ndims
        self.has_rsample = base_distribution.has_rsample

    @property
    def mean(self) -> Tensor:
        return self.base_dist.mean

    @property
    def mode(self) -> Tensor:
        return self.base_dist.mode

    @property
    def variance(self) -> Tensor:
        return self.base_dist.variance

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        return self.base_dist.sample(sample_shape)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self.base_dist.rsample(sample_shape)

    def _over_event(self, terms: Tensor) -> Tensor:
        count = self.reinterpreted_batch_ndims
        return terms.sum(list(range(-count, 0))) if count else terms

    def log_prob(self, value: Tensor) -> Tensor:
        return self._over_event(self.base_dist.log_prob(value))

    def entropy(self) -> Tensor:
        return self._over_event(self.base_dist.entropy())

    def expand(self, batch_shape: Shape) -> Self:
        count = self.reinterpreted_batch_ndims
        return type(self)(self.base_dist.expand((*batch_shape, *self.event_shape[:count])), count)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.base_dist}, {self.reinterpreted_batch_ndims})"
