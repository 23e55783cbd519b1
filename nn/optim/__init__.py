"""Optimizers, with the names and arguments of `torch.optim`. Users import them from `lazygrad.optim`."""

from lazygrad.nn.optim.adam import Adam, AdamW
from lazygrad.nn.optim.adam_variants import NAdam, RAdam
from lazygrad.nn.optim.optimizer import Optimizer
from lazygrad.nn.optim.sgd import SGD, Adadelta, RMSprop

__all__ = ["SGD", "Adadelta", "Adam", "AdamW", "NAdam", "Optimizer", "RAdam", "RMSprop"]
