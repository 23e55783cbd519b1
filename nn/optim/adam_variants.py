"""RAdam and NAdam, which keep Adam's two running means and take another step from them."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence

import lazygrad as lg
from lazygrad import Tensor
from lazygrad.nn.optim.adam import Moments, logarithms
from lazygrad.nn.optim.optimizer import Group, Params, State, is_unused


class RAdam(Moments):
    """Adam that needs no warm-up: it scales its steps down while the mean square rests on few gradients.

    `foreach` and `capturable` are speed hints and are ignored.
    """

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
    ) -> None:
        settings = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, settings | {"maximize": maximize, "decoupled_weight_decay": decoupled_weight_decay})

    def _coefficients(self, group: Group, step: int) -> Sequence[float]:
        beta1, beta2 = group["betas"]
        # The mean square is as steady as a plain mean of `length` gradients, which tends to `limit`.
        limit = 2 / (1 - beta2) - 1
        length = limit - 2 * step * beta2**step / (1 - beta2**step)
        trust = math.sqrt(_steadiness(length) / _steadiness(limit) * (1 - beta2**step)) if length > 5 else 0
        return *self._pulls_and_decay(group), group["eps"], float(group["lr"]) / (1 - beta1**step), trust

    def _uncounted_coefficients(self, group: Group) -> Sequence[float]:
        limit, (log_beta1, log_beta2) = 2 / (1 - group["betas"][1]) - 1, logarithms(group)
        rates = log_beta1, log_beta2, limit + 2 / log_beta2, max(_steadiness(limit), sys.float_info.epsilon)
        return *self._pulls_and_decay(group), group["eps"], float(group["lr"]), *rates

    def _counted(self, coefficients: Sequence[Tensor], step: Tensor) -> Sequence[Tensor]:
        *same, lr, log_beta1, log_beta2, offset, last_steadiness = coefficients
        # `length` is a small difference of large numbers. In float32 it needs the series of 1 - x / expm1(x).
        x = -step * log_beta2
        series = x * (1 / 2 - x * (1 / 12 - x * x * (1 / 720 - x * x * (1 / 30240 - x * x / 1209600))))
        length = offset - 2 * lg.where(x < 0.2, series, 1 - x / x.expm1()) / log_beta2
        trust = ((length - 4) * (length - 2) / length / last_steadiness * -(-x).expm1()).sqrt()
        return *same, lr / -(step * log_beta1).expm1(), lg.where(length > 5, trust, 0)

    def _update(self, param: Tensor, grad: Tensor, state: State, group: Group, coefficients: Sequence[Tensor]) -> None:
        *shared, eps, step_size, trust = coefficients
        value, _, mean, square = self._advance(param, grad, state, group, *shared)
        param.copy_(value - mean * step_size * lg.where(trust > 0, trust / (square.sqrt() + eps), 1))


def _steadiness(length: float) -> float:
    return (length - 4) * (length - 2) / length


class NAdam(Moments):
    """Adam with Nesterov's momentum, which `momentum_decay` raises from half of `betas[0]` to all of it.

    `foreach` and `capturable` are speed hints and are ignored.
    """

    def __init__(
        self,
        params: Params,
        lr: float = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
    ) -> None:
        settings = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        variant = {"maximize": maximize, "decoupled_weight_decay": decoupled_weight_decay}
        super().__init__(params, settings | {"momentum_decay": momentum_decay} | variant)

    def _check(self, group: Group) -> None:
        super()._check(group)
        if not group["momentum_decay"] >= 0:
            raise ValueError(f"NAdam: momentum_decay must be 0 or more, not {group['momentum_decay']}")

    def _coefficients(self, group: Group, step: int) -> Sequence[float]:
        beta1, beta2 = group["betas"]
        momenta = [beta1 * (1 - 0.96 ** (t * group["momentum_decay"]) / 2) for t in (step, step + 1)]
        root_correction = math.sqrt(1 - beta2**step)
        scaled = [number * root_correction for number in (group["eps"], float(group["lr"]))]
        return *self._pulls_and_decay(group), *scaled, *momenta

    def _uncounted_coefficients(self, group: Group) -> Sequence[float]:
        rates = group["betas"][0], logarithms(group)[1], group["momentum_decay"] * math.log(0.96)
        return *self._pulls_and_decay(group), group["eps"], float(group["lr"]), *rates

    def _counted(self, coefficients: Sequence[Tensor], step: Tensor) -> Sequence[Tensor]:
        *same, eps, lr, beta1, log_beta2, log_decay = coefficients
        momenta = [beta1 * (1 - (t * log_decay).exp() / 2) for t in (step, step + 1)]
        root_correction = (-(step * log_beta2).expm1()).sqrt()
        return *same, eps * root_correction, lr * root_correction, *momenta

    def _update(self, param: Tensor, grad: Tensor, state: State, group: Group, coefficients: Sequence[Tensor]) -> None:
        *shared, eps, step_size, momentum, next_momentum = coefficients
        if "mu_product" not in state:
            state["mu_product"] = lg.ones_like(momentum)
        product = state["mu_product"]
        if (is_first := is_unused(state, "mu_product")) is not None:
            product = lg.where(is_first, 1, product)
        product = state["mu_product"].copy_(product * momentum)
        value, grad, mean, square = self._advance(param, grad, state, group, *shared)
        ahead = grad * ((1 - momentum) / (1 - product)) + mean * (next_momentum / (1 - product * next_momentum))
        param.copy_(value - ahead * step_size / (square.sqrt() + eps))
