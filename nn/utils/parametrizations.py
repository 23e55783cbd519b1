"""Weight normalization, as a parametrization."""

from __future__ import annotations

from lazygrad import Tensor, _internal
from lazygrad.nn.module import Module
from lazygrad.nn.utils._weight_norm import lengths, scaled
from lazygrad.nn.utils.parametrize import Layer, register_parametrization

__all__ = ["weight_norm"]


class _WeightNorm(Module):
    def __init__(self, dim: int | None) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, length: Tensor, direction: Tensor) -> Tensor:
        return scaled(length, direction, self.dim)

    def right_inverse(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        return lengths(weight, self.dim), weight


def weight_norm(module: Layer, name: str = "weight", dim: int | None = 0) -> Layer:
    """As `nn.utils.weight_norm`, with the parameters `parametrizations.weight.original0` and `original1`."""
    return register_parametrization(module, name, _WeightNorm(dim), unsafe=True)


__getattr__ = _internal.lookup(__name__)


def __dir__() -> list[str]:
    return __all__
