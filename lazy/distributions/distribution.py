"""The base class of distributions, and the checks of their parameters and values."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Self

import lazygrad as lg
from lazygrad import Tensor, _internal

Shape = Sequence[int]


class Distribution:
    """The base class of distributions. One object stands for a `batch_shape` of them, each over an `event_shape`.

    With `validate_args`, which is on by default, bad parameters and values raise ValueError. Checking them waits for
    the device, so under `jit` only shapes are checked.
    """

    has_rsample = False
    has_enumerate_support = False
    _validate_args = True
    _parameter_names: tuple[str, ...] = ()  # each has the batch's shape, and perhaps more dimensions

    def __init__(self, batch_shape: Shape = (), event_shape: Shape = (), validate_args: bool | None = None) -> None:
        self._batch_shape, self._event_shape = lg.Size(batch_shape), lg.Size(event_shape)
        if validate_args is not None:
            self._validate_args = validate_args

    @staticmethod
    def set_default_validate_args(value: bool) -> None:
        """Choose whether distributions that are given no `validate_args` check their parameters and values."""
        if value not in (True, False):
            raise ValueError(f"set_default_validate_args: expected True or False, not {value!r}")
        Distribution._validate_args = value

    @property
    def batch_shape(self) -> lg.Size:
        """The shape over which the parameters vary."""
        return self._batch_shape

    @property
    def event_shape(self) -> lg.Size:
        """The shape of one draw from one distribution."""
        return self._event_shape

    @property
    def mean(self) -> Tensor:
        """The mean."""
        raise self._lacks("mean")

    @property
    def mode(self) -> Tensor:
        """The most likely value."""
        raise self._lacks("mode")

    @property
    def variance(self) -> Tensor:
        """The variance."""
        raise self._lacks("variance")

    @property
    def stddev(self) -> Tensor:
        """The standard deviation."""
        return self.variance.sqrt()

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        """Draws of shape `sample_shape + batch_shape + event_shape`, with no gradient."""
        with lg.no_grad():
            return self.rsample(sample_shape)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        """As `sample`, with a gradient for the parameters."""
        raise self._lacks("rsample")

    def log_prob(self, value: Tensor) -> Tensor:
        """The logarithm of the density, or of the probability, at `value`."""
        raise self._lacks("log_prob")

    def cdf(self, value: Tensor) -> Tensor:
        """The probability of a draw up to `value`."""
        raise self._lacks("cdf")

    def icdf(self, value: Tensor) -> Tensor:
        """The inverse of `cdf`."""
        raise self._lacks("icdf")

    def entropy(self) -> Tensor:
        """The entropy, in nats."""
        raise self._lacks("entropy")

    def perplexity(self) -> Tensor:
        """`exp(entropy())`."""
        return self.entropy().exp()

    def enumerate_support(self, expand: bool = True) -> Tensor:
        """Every possible value, along a new first dimension. With `expand` they are repeated over the batch."""
        raise self._lacks("enumerate_support")

    def expand(self, batch_shape: Shape) -> Self:
        """The same distributions, broadcast to a larger batch."""
        if not self._parameter_names:
            raise self._lacks("expand")
        expanded = copy.copy(self)
        expanded._batch_shape = lg.Size(batch_shape)
        for name, parameter in self._parameters().items():
            setattr(expanded, name, parameter.expand((*batch_shape, *parameter.shape[len(self._batch_shape) :])))
        return expanded

    def __repr__(self) -> str:
        shown = [f"{name}: {x if x.numel() == 1 else x.shape}" for name, x in self._parameters().items()]
        return f"{type(self).__name__}({', '.join(shown)})"

    def _parameters(self) -> dict[str, Tensor]:
        return {name: vars(self)[name] for name in self._parameter_names if name in vars(self)}

    def _lacks(self, name: str) -> NotImplementedError:
        return NotImplementedError(f"{type(self).__name__} has no {name}")

    def _extended_shape(self, sample_shape: Shape = ()) -> lg.Size:
        return lg.Size((*sample_shape, *self._batch_shape, *self._event_shape))

    def _require(self, rule: str, holds: Callable[[], Tensor]) -> None:
        if self._validate_args and not _internal.is_recording():
            with lg.no_grad():
                if not holds().all():
                    raise ValueError(f"{type(self).__name__}: {rule}")

    def _require_value(self, value: Tensor, rule: str, holds: Callable[[], Tensor]) -> None:
        if not self._validate_args:
            return
        name, shape = type(self).__name__, tuple(self._extended_shape())
        if not isinstance(value, Tensor):
            raise ValueError(f"{name}: the value must be a tensor, not {_internal.kind_of(value)}")
        if any(a != b and 1 not in (a, b) for a, b in zip(reversed(value.shape), reversed(shape), strict=False)):
            raise ValueError(f"{name}: a value of shape {tuple(value.shape)} does not broadcast with {shape}")
        self._require(f"the value must be {rule}", holds)


def as_parameters(name: str, *values: Tensor | float) -> tuple[Tensor, ...]:
    """Tensors of one shape. Numbers take the dtype and the device of the first tensor."""
    like = next((value for value in values if isinstance(value, Tensor)), None)
    tensors = []
    for value in values:
        if not isinstance(value, Tensor):
            if hasattr(value, "__len__") or not hasattr(value, "__float__"):
                raise ValueError(f"{name}: expected tensors or numbers, not {_internal.kind_of(value)}")
            value = lg.full((), float(value)) if like is None else like.new_full((), value)
        tensors.append(value)
    return tuple(lg.broadcast_tensors(*tensors))


def either(name: str, probs: Tensor | float | None, logits: Tensor | float | None) -> Tensor:
    given = [each for each in (probs, logits) if each is not None]
    if len(given) != 1:
        raise ValueError(f"{name}: pass either probs or logits")
    return as_parameters(name, *given)[0]


def inside_unit(probs: Tensor) -> Tensor:
    """Away from 0 and 1, so that logarithms are finite."""
    margin = lg.finfo(probs.dtype).eps
    return probs.clamp(margin, 1 - margin)
