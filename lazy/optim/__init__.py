"""Optimizers, with the names and arguments of `torch.optim`."""

from lazygrad._absent import lookup
from lazygrad.nn.optim import SGD, Adadelta, Adam, AdamW, NAdam, Optimizer, RAdam, RMSprop
from lazygrad.optim import lr_scheduler

__all__ = ["SGD", "Adadelta", "Adam", "AdamW", "NAdam", "Optimizer", "RAdam", "RMSprop", "lr_scheduler"]


__getattr__ = lookup(__name__)


def __dir__() -> list[str]:
    return __all__
