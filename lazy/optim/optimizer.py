"""The base class of optimizers, where `torch.optim.optimizer` has it."""

from lazygrad.nn.optim import Optimizer

__all__ = ["Optimizer"]
