"""Activations."""

from __future__ import annotations

from typing import Any

import lazygrad as lg
from lazygrad import Tensor
from lazygrad.nn import functional as F
from lazygrad.nn.layers.dropout import Dropout as Dropout  # pickled models name it here
from lazygrad.nn.layers.stateless import Unary
from lazygrad.nn.module import Module
from lazygrad.nn.parameter import Parameter


class Identity(Module):
    """Returns its input. It takes and ignores any settings, so that it can stand in for another layer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def forward(self, input: Any) -> Any:
        return input


class ReLU(Unary):
    """`max(input, 0)`."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__(F.relu, inplace=inplace)


class ReLU6(Unary):
    """The input, kept between 0 and 6."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__(F.relu6, inplace=inplace)


class LeakyReLU(Unary):
    """The input where it is positive, and `negative_slope` times it elsewhere."""

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        super().__init__(F.leaky_relu, negative_slope=negative_slope, inplace=inplace)


class PReLU(Module):
    """`LeakyReLU` with a trained slope: one, or one for each channel."""

    def __init__(
        self,
        num_parameters: int = 1,
        init: float = 0.25,
        device: str | lg.device | None = None,
        dtype: lg.dtype | None = None,
    ) -> None:
        super().__init__()
        self.num_parameters, self.init = num_parameters, init
        self.weight = Parameter(lg.full((num_parameters,), float(init), device=device, dtype=dtype))

    def forward(self, input: Tensor) -> Tensor:
        if self.num_parameters not in (1, *input.shape[1:2]):
            raise RuntimeError(f"PReLU: {self.num_parameters} slopes do not match the channels of {tuple(input.shape)}")
        slopes = self.weight.view((-1, *[1] * (input.ndim - 2)) if input.ndim else ())
        return input.where(input > 0, input * slopes)

    def extra_repr(self) -> str:
        return f"num_parameters={self.num_parameters}"


class ELU(Unary):
    """The input where it is positive, and `alpha * (exp(input) - 1)` elsewhere."""

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        super().__init__(F.elu, alpha=alpha, inplace=inplace)


class CELU(Unary):
    """The input where it is positive, and `alpha * (exp(input / alpha) - 1)` elsewhere."""

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        super().__init__(F.celu, alpha=alpha, inplace=inplace)


class SELU(Unary):
    """`functional.selu` as a layer."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__(F.selu, inplace=inplace)


class Softsign(Unary):
    """`input / (1 + abs(input))`."""

    def __init__(self) -> None:
        super().__init__(F.softsign)


class GELU(Module):
    """`x * Phi(x)`, where Phi is the normal distribution function. `approximate="tanh"` is GPT-2's form."""

    def __init__(self, approximate: str = "none") -> None:
        super().__init__()
        self.approximate = approximate

    def forward(self, input: Tensor) -> Tensor:
        return F.gelu(input, approximate=self.approximate)

    def extra_repr(self) -> str:
        return f"approximate={self.approximate!r}"


class SiLU(Unary):
    """`input * sigmoid(input)`."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__(F.silu, inplace=inplace)


class Mish(Unary):
    """`input * tanh(softplus(input))`."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__(F.mish, inplace=inplace)


class Hardtanh(Unary):
    """The input, kept between two values."""

    def __init__(self, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> None:
        super().__init__(F.hardtanh, min_val=min_val, max_val=max_val, inplace=inplace)


class Hardsigmoid(Unary):
    """`relu6(input + 3) / 6`."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__(F.hardsigmoid, inplace=inplace)


class Hardswish(Unary):
    """`input * hardsigmoid(input)`."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__(F.hardswish, inplace=inplace)


class Sigmoid(Unary):
    """`1 / (1 + exp(-input))`."""

    def __init__(self) -> None:
        super().__init__(F.sigmoid)


class LogSigmoid(Unary):
    """`log(sigmoid(input))`."""

    def __init__(self) -> None:
        super().__init__(F.logsigmoid)


class Tanh(Unary):
    """The hyperbolic tangent."""

    def __init__(self) -> None:
        super().__init__(F.tanh)


class Softplus(Unary):
    """`log(1 + exp(beta * input)) / beta`, and the input itself where `beta * input` passes `threshold`."""

    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        super().__init__(F.softplus, beta=beta, threshold=threshold)


class GLU(Unary):
    """The first half along `dim` times the sigmoid of the second."""

    def __init__(self, dim: int = -1) -> None:
        super().__init__(F.glu, dim=dim)


class Softmax(Unary):
    """`exp(input)`, scaled to sum to 1 along `dim`."""

    def __init__(self, dim: int | None = None) -> None:
        super().__init__(F.softmax, dim=dim)


class LogSoftmax(Unary):
    """The logarithm of `Softmax`, without underflow."""

    def __init__(self, dim: int | None = None) -> None:
        super().__init__(F.log_softmax, dim=dim)
