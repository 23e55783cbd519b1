"""Optimizers, with the names and arguments of `torch.optim`."""

from lazygrad.nn.optim import SGD, Adadelta, Adam, AdamW, Optimizer, RMSprop
from lazygrad.optim import lr_scheduler

__all__ = ["SGD", "Adadelta", "Adam", "AdamW", "Optimizer", "RMSprop", "lr_scheduler"]


def __dir__() -> list[str]:
    return __all__
