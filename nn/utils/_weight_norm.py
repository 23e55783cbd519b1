"""Weight normalization: a weight's length and its direction are trained apart."""

from __future__ import annotations

from dataclasses import dataclass

import lazygrad as lg
from lazygrad import Tensor, _internal
from lazygrad.nn.module import Module
from lazygrad.nn.parameter import Parameter
from lazygrad.nn.utils.parametrize import Layer


def _wide_lengths(weight: Tensor, dim: int | None) -> Tensor:
    x = _internal.wide(weight)
    if dim is None or dim == -1:  # to PyTorch, -1 here means the whole tensor
        return x.norm()
    size = x.size(dim)
    shape = [size if axis == dim % x.ndim else 1 for axis in range(x.ndim)]
    return x.movedim(dim, 0).reshape(size, -1).norm(dim=1).view(shape)


def lengths(weight: Tensor, dim: int | None) -> Tensor:
    """The norm of each slice along `dim`, ready to broadcast."""
    return _wide_lengths(weight, dim).to(weight.dtype)


def scaled(length: Tensor, direction: Tensor, dim: int | None) -> Tensor:
    return (direction * (length / _wide_lengths(direction, dim))).to(direction.dtype)


@dataclass(frozen=True)
class _Normed:
    name: str
    dim: int | None

    def __call__(self, module: Module) -> Tensor:
        return scaled(getattr(module, f"{self.name}_g"), getattr(module, f"{self.name}_v"), self.dim)


def weight_norm(module: Layer, name: str = "weight", dim: int | None = 0) -> Layer:
    """Replace a weight by `weight_g`, the length of each slice along `dim`, and `weight_v`, their directions.

    Reading `module.weight` then computes it from those. With `dim=None` the whole weight has one length.
    """
    if name in module._derived:
        raise RuntimeError(f"weight_norm: {name!r} of {type(module).__name__} is already computed from others")
    weight = module._parameters.get(name)
    if weight is None:
        raise AttributeError(f"weight_norm: {type(module).__name__} has no parameter {name!r}")
    module.register_parameter(f"{name}_g", Parameter(lengths(weight.detach(), dim)))
    module.register_parameter(f"{name}_v", Parameter(weight))
    module._derive(name, _Normed(name, dim))
    return module


def remove_weight_norm(module: Layer, name: str = "weight") -> Layer:
    """Undo `weight_norm`. The weight keeps its present value."""
    if not isinstance(module._derived.get(name), _Normed):
        raise ValueError(f"remove_weight_norm: {name!r} of {type(module).__name__} has no weight_norm")
    with lg.no_grad():
        module._underive(name, Parameter(getattr(module, name)))
    delattr(module, f"{name}_g")
    delattr(module, f"{name}_v")
    return module
