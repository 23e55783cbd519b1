"""Tools for training, with the names and arguments of `torch.nn.utils`."""

from lazygrad.nn.utils import rnn
from lazygrad.nn.utils.clip_grad import clip_grad_norm_, clip_grad_value_

__all__ = ["clip_grad_norm_", "clip_grad_value_", "rnn"]


def __dir__() -> list[str]:
    return __all__
