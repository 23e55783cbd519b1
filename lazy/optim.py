"""Optimizers, with the names and arguments of `torch.optim`."""

from lazygrad.nn.optim import SGD, Adadelta, Adam, AdamW, Optimizer, RMSprop

__all__ = ["SGD", "Adadelta", "Adam", "AdamW", "Optimizer", "RMSprop"]
