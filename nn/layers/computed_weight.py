"""A layer's weight that is computed from other tensors, as a quantized or a low-rank adapted one is.

It is a submodule named `weight`, in the place of the parameter. So the layer keeps its class, its hooks and its
identity, and layers that share the submodule stay tied. Reading `layer.weight` still gives a tensor.
"""

from __future__ import annotations

from collections.abc import Iterable

from lazygrad import Tensor, _internal
from lazygrad.nn import functional as F
from lazygrad.nn.module import Module

_LOST = (
    "this weight is quantized or has a LoRA adapter, so it is computed at each read and a change to it would be lost: "
    "assign a new Parameter to the layer's weight instead"
)


class ComputedWeight(Module):
    def matrix(self) -> Tensor:
        """The weight that it stands for."""
        raise NotImplementedError

    def linear(self, input: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(input, self.matrix(), bias)

    def embedding(self, input: Tensor) -> Tensor:
        return F.embedding(input, self.matrix())

    def _as_attribute(self) -> Tensor:
        return _internal.read_only(self.matrix(), _LOST).as_subclass(_ReadOnly)


def stored_weight(layer: Module) -> Tensor | ComputedWeight:
    """The `weight` of `layer` as it is held: a tensor, or the module that computes one."""
    computed = layer._modules.get("weight")
    return computed if isinstance(computed, ComputedWeight) else layer.weight


def need_replaceable(action: str, model: Module, names: Iterable[str]) -> None:
    """Called before any layer is changed, since `set_weight` would refuse these."""
    for name in names:
        if "weight" in model.get_submodule(name)._derived:
            raise ValueError(f"{action}: remove the weight_norm or the parametrization of layer {name!r} first")


def set_weight(layer: Module, weight: Tensor | ComputedWeight) -> None:
    if isinstance(weight, ComputedWeight):
        weight.train(layer.training)
        layer._register("_modules", "weight", weight)
    else:
        layer._register("_parameters", "weight", weight)


def apply_weight(layer: Module, input: Tensor, bias: Tensor | None) -> Tensor:
    weight = stored_weight(layer)
    return F.linear(input, weight, bias) if isinstance(weight, Tensor) else weight.linear(input, bias)


def look_up(layer: Module, input: Tensor, padding_idx: int | None) -> Tensor:
    weight = stored_weight(layer)
    return F.embedding(input, weight, padding_idx) if isinstance(weight, Tensor) else weight.embedding(input)


class _ReadOnly(Tensor):
    """Its elements refuse writes. This also refuses the changes that are made to a tensor and not to its elements."""

    def _refuse_data(self, other: Tensor) -> None:
        raise RuntimeError(_LOST)

    def _refuse_change(self, value: bool) -> None:
        if bool(value) != self.requires_grad:
            raise RuntimeError(_LOST)

    data = property(Tensor.detach, _refuse_data)
    requires_grad = property(lambda self: super().requires_grad, _refuse_change)
