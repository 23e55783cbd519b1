"""Activation checkpointing, which trades a second forward pass for the memory of saved values."""

from lazygrad.frontend.checkpoint import checkpoint, checkpoint_sequential

__all__ = ["checkpoint", "checkpoint_sequential"]
