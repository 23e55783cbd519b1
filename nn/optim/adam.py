"""Adam, and AdamW, which decays the weights apart from the gradient."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import lazygrad as lg
from lazygrad import Tensor
from lazygrad.nn.optim.optimizer import Group, Optimizer, Params, State, state_dtype


class Moments(Optimizer):
    """What Adam and its variants share: weight decay, and the running means of the gradient and of its square."""

    _needed_state = ("exp_avg", "exp_avg_sq")

    def _check(self, group: Group) -> None:
        for name in ("lr", "eps", "weight_decay"):
            if not group[name] >= 0:
                raise ValueError(f"{type(self).__name__}: {name} must be 0 or more, not {group[name]}")
        if len(group["betas"]) != 2 or not all(0 <= beta < 1 for beta in group["betas"]):
            raise ValueError(f"{type(self).__name__}: betas must be two numbers in [0, 1), not {group['betas']}")

    def _variant(self, group: Group) -> tuple[object, ...]:
        return group["maximize"], group["decoupled_weight_decay"], group["weight_decay"] != 0

    def _pulls_and_decay(self, group: Group) -> tuple[float, float, float]:
        """The coefficients of `_advance`."""
        decay, (beta1, beta2) = group["weight_decay"], group["betas"]
        return 1 - beta1, 1 - beta2, 1 - float(group["lr"]) * decay if group["decoupled_weight_decay"] else decay

    def _advance(
        self, param: Tensor, grad: Tensor, state: State, group: Group, pull1: Tensor, pull2: Tensor, decay: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Update the two means. Gives the parameter and the gradient after weight decay, and those means."""
        dtype = state_dtype(param)
        for name in self._needed_state:
            if name not in state:
                state[name] = lg.zeros_like(param, dtype=dtype)
        value = param
        if dtype is not param.dtype:
            value, grad = param.to(dtype), grad.to(dtype)
        if group["maximize"]:
            grad = -grad
        if group["weight_decay"] and group["decoupled_weight_decay"]:
            value = value * decay
        elif group["weight_decay"]:
            grad = grad + value * decay
        return value, grad, state["exp_avg"].lerp_(grad, pull1), state["exp_avg_sq"].lerp_(grad * grad, pull2)


def logarithms(group: Group) -> list[float]:
    """Those of the betas."""
    return [math.log(max(beta, sys.float_info.min)) for beta in group["betas"]]


class Adam(Moments):
    """Steps along the running mean of the gradient, divided by the root of its running mean square.

    `weight_decay` adds that multiple of the parameter to the gradient. `foreach`, `capturable` and `fused` are speed
    hints and are ignored.
    """

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
    ) -> None:
        settings = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        variant = {"amsgrad": amsgrad, "maximize": maximize, "decoupled_weight_decay": decoupled_weight_decay}
        super().__init__(params, settings | variant)

    def _variant(self, group: Group) -> tuple[object, ...]:
        return group["amsgrad"], *super()._variant(group)

    def _coefficients(self, group: Group, step: int) -> Sequence[float]:
        beta1, beta2 = group["betas"]
        # Both bias corrections are folded into the step size and epsilon, which saves an op on every parameter.
        root_correction = math.sqrt(1 - beta2**step)
        step_size = float(group["lr"]) * root_correction / (1 - beta1**step)
        return *self._pulls_and_decay(group), step_size, group["eps"] * root_correction

    def _uncounted_coefficients(self, group: Group) -> Sequence[float]:
        return *self._pulls_and_decay(group), float(group["lr"]), group["eps"], *logarithms(group)

    def _counted(self, coefficients: Sequence[Tensor], step: Tensor) -> Sequence[Tensor]:
        *same, lr, eps, log_beta1, log_beta2 = coefficients
        # In float32, 1 - beta**step would lose most of its digits.
        correction, root_correction = -(step * log_beta1).expm1(), (-(step * log_beta2).expm1()).sqrt()
        return *same, lr * root_correction / correction, eps * root_correction

    def _update(self, param: Tensor, grad: Tensor, state: State, group: Group, coefficients: Sequence[Tensor]) -> None:
        *shared, step_size, eps = coefficients
        value, _, mean, square = self._advance(param, grad, state, group, *shared)
        if group["amsgrad"]:
            if "max_exp_avg_sq" not in state:
                state["max_exp_avg_sq"] = lg.zeros_like(square)
            square = state["max_exp_avg_sq"].copy_(lg.maximum(state["max_exp_avg_sq"], square))
        param.copy_(value - mean * step_size / (square.sqrt() + eps))


class AdamW(Adam):
    """Adam that also shrinks each parameter by the factor `1 - lr * weight_decay` at every step."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        fused: bool | None = None,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, maximize=maximize, decoupled_weight_decay=True)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict(state_dict)
        for group in self.param_groups:  # a state from Adam must not make this one
            group["decoupled_weight_decay"] = True
