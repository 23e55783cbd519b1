"""SGD, RMSprop and Adadelta."""

from __future__ import annotations

from collections.abc import Sequence

import lazygrad as lg
from lazygrad import Tensor, _internal
from lazygrad.nn.optim.optimizer import Group, Optimizer, Params, State, is_unused, state_dtype


class _Descent(Optimizer):
    """Moves each parameter by `-lr` times a direction, which is made from the gradient and the weight decay."""

    _settings: tuple[str, ...]  # the numbers that `_direction` gets

    def _check(self, group: Group) -> None:
        for name in ("lr", "weight_decay", *self._settings):
            if name != "dampening" and not group[name] >= 0:
                raise ValueError(f"{type(self).__name__}: {name} must be 0 or more, not {group[name]}")

    def _variant(self, group: Group) -> tuple[object, ...]:
        return tuple(bool(group.get(name)) for name in ("maximize", "weight_decay", "momentum", "nesterov", "centered"))

    def _coefficients(self, group: Group, step: int) -> Sequence[float]:
        return [float(group[name]) for name in ("lr", "weight_decay", *self._settings)]

    def _update(self, param: Tensor, grad: Tensor, state: State, group: Group, coefficients: Sequence[Tensor]) -> None:
        lr, decay, *settings = coefficients
        value, grad = param.to(state_dtype(param)), grad.to(state_dtype(param))
        if group["maximize"]:
            grad = -grad
        if group["weight_decay"]:
            grad = grad + value * decay
        param.copy_(value - self._direction(grad, state, group, settings) * lr)

    def _direction(self, grad: Tensor, state: State, group: Group, settings: Sequence[Tensor]) -> Tensor:
        raise NotImplementedError


def _running(state: State, name: str, like: Tensor) -> Tensor:
    if name not in state:
        state[name] = lg.zeros_like(like)
    value: Tensor = state[name]
    return value


class SGD(_Descent):
    """Steps along the gradient, or with `momentum` along a decaying sum of gradients.

    `foreach` and `fused` are speed hints and are ignored.
    """

    _settings = ("momentum", "dampening")

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
    ) -> None:
        settings = {"lr": lr, "momentum": momentum, "dampening": dampening, "weight_decay": weight_decay}
        super().__init__(params, settings | {"nesterov": nesterov, "maximize": maximize})

    def _check(self, group: Group) -> None:
        super()._check(group)
        if group["nesterov"] and (not group["momentum"] or group["dampening"]):
            raise ValueError("SGD: nesterov needs a momentum and no dampening")

    def _direction(self, grad: Tensor, state: State, group: Group, settings: Sequence[Tensor]) -> Tensor:
        momentum, dampening = settings
        if not group["momentum"]:
            return grad
        velocity: Tensor | None = state.get("momentum_buffer")
        if velocity is None:
            # A bad index leaves the zeros. The product gets a buffer of its own, like every later velocity, where the
            # gradient may be a view of one. So the second step has the plan of the third.
            velocity = state["momentum_buffer"] = lg.zeros_like(grad).copy_(grad * _internal.Fixed(1))
        else:
            if (is_first := is_unused(state, "momentum_buffer")) is not None:
                dampening = lg.where(is_first, 0, dampening)  # the first gradient is taken whole
            velocity.copy_(velocity * momentum + grad * (1 - dampening))
        return grad + velocity * momentum if group["nesterov"] else velocity


class RMSprop(_Descent):
    """Steps along the gradient over the root of its running mean square, or with `centered` of its variance.

    `foreach` and `capturable` are speed hints and are ignored.
    """

    _settings = ("alpha", "eps", "momentum")
    _needed_state = ("square_avg",)

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
    ) -> None:
        settings = {"lr": lr, "alpha": alpha, "eps": eps, "weight_decay": weight_decay, "momentum": momentum}
        super().__init__(params, settings | {"centered": centered, "maximize": maximize})

    def _direction(self, grad: Tensor, state: State, group: Group, settings: Sequence[Tensor]) -> Tensor:
        alpha, eps, momentum = settings
        square = _running(state, "square_avg", grad).lerp_(grad * grad, 1 - alpha)
        if group["centered"]:
            mean = _running(state, "grad_avg", grad).lerp_(grad, 1 - alpha)
            square = square - mean * mean
        direction = grad / (square.sqrt() + eps)
        if group["momentum"]:
            return _running(state, "momentum_buffer", grad).mul_(momentum).add_(direction)
        return direction


class Adadelta(_Descent):
    """Scales the gradient by the root mean square of recent steps over that of recent gradients.

    `foreach` and `capturable` are speed hints and are ignored.
    """

    _settings = ("rho", "eps")
    _needed_state = ("square_avg", "acc_delta")

    def __init__(
        self,
        params: Params,
        lr: float = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, {"lr": lr, "rho": rho, "eps": eps, "weight_decay": weight_decay, "maximize": maximize})

    def _check(self, group: Group) -> None:
        super()._check(group)
        if group["rho"] > 1:
            raise ValueError(f"Adadelta: rho must lie between 0 and 1, not {group['rho']}")

    def _direction(self, grad: Tensor, state: State, group: Group, settings: Sequence[Tensor]) -> Tensor:
        rho, eps = settings
        square = _running(state, "square_avg", grad).lerp_(grad * grad, 1 - rho)
        moved = _running(state, "acc_delta", grad)
        direction = (moved + eps).sqrt() / (square + eps).sqrt() * grad
        moved.lerp_(direction * direction, 1 - rho)
        return direction
