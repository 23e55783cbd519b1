"""Data sets and loaders, with the names and arguments of `torch.utils.data`."""

from lazygrad._absent import lookup
from lazygrad.nn._data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Sampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    default_collate,
    get_worker_info,
    random_split,
)
from lazygrad.utils.data import distributed

__all__ = [
    "BatchSampler",
    "ConcatDataset",
    "DataLoader",
    "Dataset",
    "DistributedSampler",
    "IterableDataset",
    "RandomSampler",
    "Sampler",
    "SequentialSampler",
    "Subset",
    "SubsetRandomSampler",
    "TensorDataset",
    "default_collate",
    "distributed",
    "get_worker_info",
    "random_split",
]


__getattr__ = lookup(__name__)


def __dir__() -> list[str]:
    return __all__
