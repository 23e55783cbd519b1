"""Weights that are computed from other parameters each time they are read."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, TypeVar

import lazygrad as lg
from lazygrad import Tensor, _internal
from lazygrad.nn.layers.container import ModuleDict, ModuleList
from lazygrad.nn.module import Module
from lazygrad.nn.parameter import Parameter

__all__ = ["is_parametrized", "register_parametrization", "remove_parametrizations"]

Layer = TypeVar("Layer", bound=Module)


class _Chain(ModuleList):
    """The parametrizations of one weight, with the parameters that the first of them takes."""

    def __init__(self, first: Module, weight: Tensor) -> None:
        super().__init__([first])
        with lg.no_grad():
            sources = first.right_inverse(weight) if hasattr(first, "right_inverse") else weight
        if isinstance(sources, Sequence):
            for number, source in enumerate(sources):
                self.register_parameter(f"original{number}", Parameter(source.clone(), weight.requires_grad))
        else:
            weight.data = sources  # the same object, so that it stays tied and an optimizer still has it
            self.original = weight

    def forward(self) -> Tensor:
        values = [parameter for parameter in self._parameters.values() if parameter is not None]
        for parametrization in self:
            values = [parametrization(*values)]
        return values[0]


def _computed(name: str, module: Module) -> Any:
    return module.parametrizations[name]()


def register_parametrization(
    module: Layer, tensor_name: str, parametrization: Module, *, unsafe: bool = False
) -> Layer:
    """Make a parameter the result of `parametrization`, whose argument moves to `module.parametrizations`.

    If it has a `right_inverse`, that gives the argument, or several, from the present value. Unless `unsafe`, the
    result must keep the parameter's shape and dtype.
    """
    is_further = is_parametrized(module, tensor_name)
    if not is_further and module._parameters.get(tensor_name) is None:
        raise ValueError(f"register_parametrization: {type(module).__name__} has no parameter {tensor_name!r}")
    weight = getattr(module, tensor_name)
    chain = module.parametrizations[tensor_name] if is_further else _Chain(parametrization, weight)
    if not unsafe:
        with lg.no_grad():
            result = parametrization(weight) if is_further else chain()
        if result.shape != weight.shape or result.dtype is not weight.dtype:
            raise ValueError(f"register_parametrization: it changes the shape or dtype of {tensor_name!r}")
    if is_further:
        chain.append(parametrization.train(module.training))
        return module
    if not is_parametrized(module):
        module.parametrizations = ModuleDict().train(module.training)
    module.parametrizations[tensor_name] = chain.train(module.training)
    module._derive(tensor_name, partial(_computed, tensor_name))
    return module


def is_parametrized(module: Module, tensor_name: str | None = None) -> bool:
    """Whether that tensor of `module`, or else any, has a parametrization."""
    chains = module._modules.get("parametrizations")
    return isinstance(chains, ModuleDict) and (tensor_name is None or tensor_name in chains)


def remove_parametrizations(module: Layer, tensor_name: str, leave_parametrized: bool = True) -> Layer:
    """Make it a plain parameter again, with its present value. Without `leave_parametrized`, with its argument's."""
    if not is_parametrized(module, tensor_name):
        raise ValueError(f"remove_parametrizations: {tensor_name!r} of {type(module).__name__} has none")
    chain = module.parametrizations[tensor_name]
    weight = chain._parameters.get("original")
    if weight is None and not leave_parametrized:
        raise ValueError(f"remove_parametrizations: {tensor_name!r} has several arguments, so it cannot go back to one")
    if leave_parametrized:
        with lg.no_grad():
            value = chain()
        weight = Parameter(value, chain.original0.requires_grad) if weight is None else weight
        weight.data = value
    module._underive(tensor_name, weight)
    del module.parametrizations[tensor_name]
    if not len(module.parametrizations):
        del module.parametrizations
    return module


__getattr__ = _internal.lookup(__name__)


def __dir__() -> list[str]:
    return __all__
