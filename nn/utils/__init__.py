"""Tools for training, with the names and arguments of `torch.nn.utils`."""

from lazygrad import _internal
from lazygrad.nn.utils import parametrizations, parametrize, rnn
from lazygrad.nn.utils._weight_norm import remove_weight_norm, weight_norm
from lazygrad.nn.utils.clip_grad import clip_grad_norm_, clip_grad_value_

__all__ = [
    "clip_grad_norm_", "clip_grad_value_", "parametrizations", "parametrize", "remove_weight_norm", "rnn",
    "weight_norm",
]  # fmt: skip


__getattr__ = _internal.lookup(__name__)


def __dir__() -> list[str]:
    return __all__
