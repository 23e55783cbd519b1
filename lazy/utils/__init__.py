"""Loading data and activation checkpointing, where `torch.utils` has them."""

from lazygrad.utils import checkpoint, data

__all__ = ["checkpoint", "data"]
