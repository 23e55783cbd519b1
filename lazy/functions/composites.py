"""The parts of a network whose gradient is written by hand, so that it saves little and fuses well.

Each widens 16-bit floats first. When a gradient is itself being recorded, what was saved without history is computed
again from the input, so that second derivatives are right.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from lazygrad.functions.bounds import checked_index
from lazygrad.functions.gathering import gathered
from lazygrad.functions.generator import draw_key
from lazygrad.functions.logic import where
from lazygrad.functions.random import dropped
from lazygrad.functions.reductions import Axes, average, reduced, total
from lazygrad.ops.shapes import Shape
from lazygrad.tensor.arguments import need_float, present, same_device, whole_number
from lazygrad.tensor.core import Tensor, record, record_joint, wrap
from lazygrad.tensor.promotion import HALF, ONE, ZERO, Fixed, cast, wide
from lazygrad.tensor.recipes import by_recipe, one_by_recipe
from lazygrad.tensor.tape import Gradients, mode
from lazygrad.tensor.views import positions

_ROOT_HALF = Fixed(math.sqrt(0.5))
_DENSITY_PEAK = Fixed(1 / math.sqrt(2 * math.pi))
_TANH_LINEAR = Fixed(math.sqrt(2 / math.pi))
_TANH_CUBIC = Fixed(math.sqrt(2 / math.pi) * 0.044715)


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """`input` times the normal distribution function of it. `approximate="tanh"` is the form that GPT-2 uses."""
    need_float("gelu", input)
    if approximate not in ("none", "tanh"):
        raise RuntimeError(f"gelu: approximate must be 'none' or 'tanh', not {approximate!r}")
    result = one_by_recipe(_gelu, [input.detach()], approximate)
    rule = _gelu_gradient if approximate == "none" else _tanh_gelu_gradient
    return record(result, (input, _gradient_by_recipe, rule, input))


def _gradient_by_recipe(gradient: Tensor, rule: Callable[[Tensor, Tensor], Tensor], x: Tensor) -> Tensor:
    return one_by_recipe(rule, [gradient, x])


def _gelu(input: Tensor, approximate: str) -> Tensor:
    x = wide(input)
    odd = (x * _ROOT_HALF).erf() if approximate == "none" else (x * (_TANH_LINEAR + x * x * _TANH_CUBIC)).tanh()
    return cast(x * HALF * (ONE + odd), input._dtype)


def _gelu_gradient(gradient: Tensor, x: Tensor) -> Tensor:
    x = wide(x)
    return gradient * (HALF * (ONE + (x * _ROOT_HALF).erf()) + x * (x * x * Fixed(-0.5)).exp() * _DENSITY_PEAK)


def _tanh_gelu_gradient(gradient: Tensor, x: Tensor) -> Tensor:
    x = wide(x)
    cubic = x * x * _TANH_CUBIC
    odd = (x * (_TANH_LINEAR + cubic)).tanh()
    return gradient * (HALF * (ONE + odd + x * (ONE - odd * odd) * (_TANH_LINEAR + cubic * Fixed(3))))


def silu(input: Tensor) -> Tensor:
    need_float("silu", input)
    return record(one_by_recipe(_silu, [input.detach()]), (input, _gradient_by_recipe, _silu_gradient, input))


def _silu(input: Tensor) -> Tensor:
    x = wide(input)
    return cast(x / (ONE + (-x).exp()), input._dtype)


def _silu_gradient(gradient: Tensor, x: Tensor) -> Tensor:
    x = wide(x)
    gate = x.sigmoid()
    return gradient * (gate * (ONE + x * (ONE - gate)))


def dropout(input: Tensor, p: float, shape: Shape | None = None) -> Tensor:
    """Dropout with one draw for each element of `shape`, which broadcasts to the input's."""
    need_float("dropout", input)
    return dropped(input, p, tuple(shape or input._shape), draw_key())


def _statistics(x: Tensor, axes: Axes, eps: float, centred: bool) -> tuple[Tensor | None, Tensor, Tensor, Tensor]:
    """The mean, `x` less it, the variance, and the factor that normalizes."""
    mean = average(x, axes) if centred else None
    deviation = x if mean is None else x - mean
    variance = average(deviation * deviation, axes)
    return mean, deviation, variance, (variance + eps).rsqrt()


def normalize(
    input: Tensor, axes: Axes, weight: Tensor | None, bias: Tensor | None, eps: float, centred: bool = True
) -> tuple[Tensor, Tensor | None, Tensor]:
    """`input` with variance 1 over `axes`, and mean 0 if `centred`, times `weight` plus `bias`, which broadcast.

    Also gives the mean and the biased variance, with no history. It is layer, RMS, group and batch norm.
    """
    need_float("normalization", input)
    same_device("normalization", input, *present(weight, bias))
    values = [None if tensor is None else tensor.detach() for tensor in (input, weight, bias)]
    result, mean, variance, factor = by_recipe(_normalized, values, axes, eps, centred)
    record_joint(result, (input, weight, bias), normalize_gradients, input, weight, mean, factor, axes, eps)
    return result, mean, variance


def _normalized(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, axes: Axes, eps: float, centred: bool
) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:
    mean, deviation, variance, factor = _statistics(wide(input), axes, eps, centred)
    result = deviation * factor
    if weight is not None:
        result = result * weight
    if bias is not None:
        result = result + bias
    return cast(result, input._dtype), mean, variance, factor


def _is_constant(weight: Tensor, axes: Axes, rank: int) -> bool:
    """Whether `weight`, and so a bias of its shape, is broadcast along all of `axes`."""
    return all(size == 1 for axis, size in enumerate(weight._shape, rank - len(weight._shape)) if axis in axes)


def normalize_gradients(
    gradient: Tensor,
    wanted: Sequence[bool],
    x: Tensor,
    weight: Tensor | None,
    mean: Tensor | None,
    factor: Tensor,
    axes: Axes,
    eps: float,
) -> Gradients:
    if mode.enabled:
        x = wide(x)
        mean, _, _, factor = _statistics(x, axes, eps, mean is not None)
    gradients: Gradients = by_recipe(_norm_gradients, [gradient, x, weight, mean, factor], tuple(wanted), tuple(axes))
    return gradients


def _norm_gradients(
    gradient: Tensor,
    x: Tensor,
    weight: Tensor | None,
    mean: Tensor | None,
    factor: Tensor,
    wanted: Sequence[bool],
    axes: Axes,
) -> Gradients:
    gradient, x = wide(gradient), wide(x)
    normal = (x if mean is None else x - mean) * factor
    if weight is not None and mean is not None and x.numel() and _is_constant(weight, axes, len(x._shape)):
        # As in batch norm. The sums for the weight and the bias then serve the input's gradient too.
        for_weight, for_bias = total(gradient * normal, axes, True), total(gradient, axes, True)
        share = Fixed(for_bias.numel() / x.numel())
        return (gradient - (for_bias + normal * for_weight) * share) * (factor * weight), for_weight, for_bias
    for_input = None
    if wanted[0]:
        scaled = gradient if weight is None else gradient * weight
        centred = scaled if mean is None else scaled - average(scaled, axes)
        for_input = (centred - normal * average(scaled * normal, axes)) * factor
    return for_input, gradient * normal if wanted[1] else None, gradient


def class_indices(name: str, target: Tensor, scores: Tensor, ignore_index: int) -> Tensor:
    """`target`, checked against the classes on axis 1 of `scores`, with that axis added and 0 for ignored entries."""
    ignored = whole_number(name, "ignore_index", ignore_index)
    return checked_index(name, target, scores, scores._shape[1], ignored=ignored).unsqueeze(1)


def pick_class(scores: Tensor, classes: Tensor) -> Tensor:
    """The score of each of the `class_indices`."""
    return gathered(scores, classes, 1)


def class_loss(logits: Tensor, classes: Tensor) -> Tensor:
    """`-log_softmax(logits, 1)` at the `class_indices`, widened. No tensor of log-probabilities is made."""
    x = wide(logits.detach())
    peak = reduced("max", x, (1,))
    # The log-sum-exp stays in two parts, since their sum would round away the second for large logits.
    excess = reduced("sum", (x - peak).exp(), (1,)).log()
    loss = peak - wide(gathered(logits.detach(), classes, 1)) + excess
    return record(loss, (logits, _class_loss_gradient, logits, classes, peak, excess))


def _class_loss_gradient(gradient: Tensor, logits: Tensor, classes: Tensor, peak: Tensor, excess: Tensor) -> Tensor:
    x = wide(logits)
    probabilities = x.softmax(1) if mode.enabled else (x - peak - excess).exp()
    return gradient * (probabilities - where(wrap(positions(x._shape, 1), x.device) == classes, ONE, ZERO))
