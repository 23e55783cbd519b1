"""Optimizers, with the names and arguments of `torch.optim`."""

from lazygrad.nn.optim import Adam, AdamW, Optimizer

__all__ = ["Adam", "AdamW", "Optimizer"]
