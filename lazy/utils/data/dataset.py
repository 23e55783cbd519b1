"""The data sets, where `torch.utils.data.dataset` has them."""

from lazygrad.nn._data import ConcatDataset, Dataset, IterableDataset, Subset, TensorDataset, random_split

__all__ = ["ConcatDataset", "Dataset", "IterableDataset", "Subset", "TensorDataset", "random_split"]
