"""Activation checkpointing, which trades a second forward pass for the memory of saved values."""

from lazygrad import _absent
from lazygrad.gradients.checkpoint import checkpoint, checkpoint_sequential

__all__ = ["checkpoint", "checkpoint_sequential"]

__getattr__ = _absent.lookup(__name__)
