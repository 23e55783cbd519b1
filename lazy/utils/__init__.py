"""Loading data and activation checkpointing, where `torch.utils` has them."""

from lazygrad import _absent
from lazygrad.utils import checkpoint, data

__all__ = ["checkpoint", "data"]

__getattr__ = _absent.lookup(__name__)
