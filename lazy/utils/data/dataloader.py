"""The loader and its default batching, where `torch.utils.data.dataloader` has them."""

from lazygrad.nn._data import DataLoader, default_collate

__all__ = ["DataLoader", "default_collate"]
