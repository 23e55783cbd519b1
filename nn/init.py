"""Ways to fill a parameter before training. Each works in place, records no gradient and returns its tensor."""

from __future__ import annotations

import math

import numpy as np

import lazygrad as lg
from lazygrad import Tensor, _internal

__all__ = [
    "calculate_gain",
    "constant_",
    "eye_",
    "kaiming_normal_",
    "kaiming_uniform_",
    "normal_",
    "ones_",
    "orthogonal_",
    "trunc_normal_",
    "uniform_",
    "xavier_normal_",
    "xavier_uniform_",
    "zeros_",
]

_LINEAR = ("linear", "sigmoid", *(f"conv{kind}{n}d" for kind in ("", "_transpose") for n in (1, 2, 3)))
_GAINS = {**dict.fromkeys(_LINEAR, 1.0), "tanh": 5 / 3, "relu": math.sqrt(2), "selu": 3 / 4}


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor that keeps the variance steady through `nonlinearity`. `param` is leaky ReLU's slope."""
    if nonlinearity == "leaky_relu":
        return math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))
    if nonlinearity not in _GAINS:
        raise ValueError(f"calculate_gain: unknown nonlinearity {nonlinearity!r}")
    return _GAINS[nonlinearity]


def uniform_(tensor: Tensor, a: float = 0.0, b: float = 1.0, generator: lg.Generator | None = None) -> Tensor:
    """Fill with uniform numbers from [a, b)."""
    with lg.no_grad():
        return tensor.uniform_(a, b, generator=generator)


def normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0, generator: lg.Generator | None = None) -> Tensor:
    """Fill with normal numbers."""
    with lg.no_grad():
        return tensor.normal_(mean, std, generator=generator)


def constant_(tensor: Tensor, val: float) -> Tensor:
    """Fill with `val`."""
    with lg.no_grad():
        return tensor.fill_(val)


def zeros_(tensor: Tensor) -> Tensor:
    """Fill with 0."""
    return constant_(tensor, 0)


def ones_(tensor: Tensor) -> Tensor:
    """Fill with 1."""
    return constant_(tensor, 1)


def eye_(tensor: Tensor) -> Tensor:
    """Fill a matrix with the identity."""
    if tensor.ndim != 2:
        raise ValueError(f"eye_: expected a matrix, not shape {tuple(tensor.shape)}")
    with lg.no_grad():
        return tensor.copy_(lg.eye(tensor.shape[0], tensor.shape[1], device=tensor.device))


def _calculate_fan_in_and_fan_out(tensor: Tensor) -> tuple[int, int]:
    """Private in PyTorch too, but every layer that was copied from its `Linear` calls it."""
    return _fan(tensor, "fan_in"), _fan(tensor, "fan_out")


def _fan(tensor: Tensor, mode: str) -> int:
    if tensor.ndim < 2:
        raise ValueError(f"fan in and fan out need at least 2 dimensions, not shape {tuple(tensor.shape)}")
    mode = mode.lower()
    if mode not in ("fan_in", "fan_out"):
        raise ValueError(f"mode must be 'fan_in' or 'fan_out', not {mode!r}")
    return max(1, tensor.shape[1 if mode == "fan_in" else 0] * math.prod(tensor.shape[2:]))


def _uniform_with_std(tensor: Tensor, std: float, generator: lg.Generator | None) -> Tensor:
    return uniform_(tensor, -math.sqrt(3) * std, math.sqrt(3) * std, generator)


def _xavier_std(tensor: Tensor, gain: float) -> float:
    return gain * math.sqrt(2 / (_fan(tensor, "fan_in") + _fan(tensor, "fan_out")))


def xavier_uniform_(tensor: Tensor, gain: float = 1.0, generator: lg.Generator | None = None) -> Tensor:
    """Fill with uniform numbers of variance `2 * gain**2 / (fan_in + fan_out)`."""
    return _uniform_with_std(tensor, _xavier_std(tensor, gain), generator)


def xavier_normal_(tensor: Tensor, gain: float = 1.0, generator: lg.Generator | None = None) -> Tensor:
    """Fill with normal numbers of variance `2 * gain**2 / (fan_in + fan_out)`."""
    return normal_(tensor, 0.0, _xavier_std(tensor, gain), generator)


def kaiming_uniform_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: lg.Generator | None = None,
) -> Tensor:
    """Fill with uniform numbers of variance `gain**2 / fan`. `a` is leaky ReLU's slope."""
    return _uniform_with_std(tensor, calculate_gain(nonlinearity, a) / math.sqrt(_fan(tensor, mode)), generator)


def kaiming_normal_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: lg.Generator | None = None,
) -> Tensor:
    """Fill with normal numbers of variance `gain**2 / fan`. `a` is leaky ReLU's slope."""
    return normal_(tensor, 0.0, calculate_gain(nonlinearity, a) / math.sqrt(_fan(tensor, mode)), generator)


def trunc_normal_(
    tensor: Tensor,
    mean: float = 0.0,
    std: float = 1.0,
    a: float = -2.0,
    b: float = 2.0,
    generator: lg.Generator | None = None,
) -> Tensor:
    """Fill with normal numbers that lie in [a, b]. The bounds are values, not multiples of `std`."""
    if not (std > 0 and a <= b):
        raise ValueError(f"trunc_normal_: needs std > 0 and a <= b, not std {std} and the range from {a} to {b}")
    dtype = lg.promote_types(tensor.dtype, lg.float32)
    # Stay inside (-1, 1), whose ends would become infinities and then the bounds, however far away those are.
    low, high = (min(max(math.erf((end - mean) / std / math.sqrt(2)), 2**-24 - 1), 1 - 2**-24) for end in (a, b))
    shares = uniform_(lg.empty(tensor.shape, dtype=dtype, device=tensor.device), low, high, generator).clamp(low, high)
    with lg.no_grad():
        return tensor.copy_((shares.erfinv() * (std * math.sqrt(2)) + mean).clamp(a, b))


def orthogonal_(tensor: Tensor, gain: float = 1.0, generator: lg.Generator | None = None) -> Tensor:
    """Fill with `gain` times a random matrix with orthonormal rows or columns. Later dimensions count as one."""
    if tensor.ndim < 2:
        raise ValueError(f"orthogonal_: needs at least 2 dimensions, not shape {tuple(tensor.shape)}")
    rows, columns = tensor.shape[0], math.prod(tensor.shape[1:])
    shape, dtype = (max(rows, columns), min(rows, columns)), lg.promote_types(tensor.dtype, lg.float32)
    q, r = np.linalg.qr(lg.randn(shape, generator=generator, dtype=dtype, device="numpy").numpy())
    q = q * np.where(np.diag(r) < 0, -gain, gain)  # without this, QR favours some signs
    with lg.no_grad():
        return tensor.copy_(
            lg.tensor(q if rows >= columns else q.T, dtype=dtype, device=tensor.device).view(tensor.shape)
        )


__getattr__ = _internal.lookup(__name__)


def __dir__() -> list[str]:
    return __all__
