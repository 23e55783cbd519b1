"""Data sets, and loading them in batches. Users import them from `lazygrad.utils.data`."""

from __future__ import annotations

import bisect
import itertools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, Generic, TypeVar

import numpy as np

import lazygrad as lg
from lazygrad import Tensor, _internal
from lazygrad.nn._process_group import get_rank, get_world_size

Item = TypeVar("Item", covariant=True)


class Dataset(Generic[Item]):
    """The base class of data sets that are read by index. Define `__getitem__` and `__len__`."""

    def __getitem__(self, index: Any) -> Item:
        raise NotImplementedError(f"{type(self).__name__} has no __getitem__ method")

    def __add__(self, other: Dataset[Any]) -> ConcatDataset[Any]:
        return ConcatDataset([self, other])


class IterableDataset(Dataset[Item]):
    """The base class of data sets that are read as a stream. Define `__iter__`."""

    def __iter__(self) -> Iterator[Item]:
        raise NotImplementedError(f"{type(self).__name__} has no __iter__ method")


class TensorDataset(Dataset[tuple[Tensor, ...]]):
    """Item `i` is row `i` of each tensor. A `DataLoader` gathers a whole batch of them at once, on their device."""

    def __init__(self, *tensors: Tensor) -> None:
        if len({len(tensor) for tensor in tensors}) != 1:
            raise AssertionError(f"TensorDataset: the tensors need one length, not {[len(t) for t in tensors]}")
        self.tensors = tensors

    def __getitem__(self, index: Any) -> tuple[Tensor, ...]:
        return tuple(tensor[index] for tensor in self.tensors)

    def __len__(self) -> int:
        return len(self.tensors[0])


class Subset(Dataset[Item]):
    """The items of `dataset` at `indices`."""

    def __init__(self, dataset: Dataset[Item], indices: Sequence[int]) -> None:
        self.dataset, self.indices = dataset, indices

    def __getitem__(self, index: Any) -> Item:
        return self.dataset[[self.indices[i] for i in index] if isinstance(index, list) else self.indices[index]]

    def __len__(self) -> int:
        return len(self.indices)


class ConcatDataset(Dataset[Item]):
    """Several data sets, one after another."""

    def __init__(self, datasets: Iterable[Any]) -> None:
        self.datasets = list(datasets)
        self.cumulative_sizes = list(itertools.accumulate(map(len, self.datasets)))

    def __getitem__(self, index: int) -> Item:
        index = range(len(self))[index]
        which = bisect.bisect_right(self.cumulative_sizes, index)
        item: Item = self.datasets[which][index - (self.cumulative_sizes[which - 1] if which else 0)]
        return item

    def __len__(self) -> int:
        return self.cumulative_sizes[-1] if self.datasets else 0


def _shuffled(count: int, generator: lg.Generator | None) -> list[int]:
    order: list[int] = lg.randperm(count, generator=generator, device="numpy").tolist()
    return order


def random_split(dataset: Any, lengths: Sequence[float], generator: lg.Generator | None = None) -> list[Subset[Any]]:
    """Random parts of a data set that do not overlap. `lengths` are counts, or fractions that sum to 1."""
    total, counts = len(dataset), [int(length) for length in lengths]
    if math.isclose(sum(lengths), 1) and min(lengths) >= 0:
        counts = [math.floor(total * share) for share in lengths]
        for position in range(total - sum(counts)):
            counts[position % len(counts)] += 1
    elif not all(map(math.isclose, counts, lengths)):  # 0.7 * 10 is not quite 7
        raise ValueError(f"random_split: the lengths {list(lengths)} are neither counts nor fractions that add up to 1")
    if sum(counts) != total or min(counts) < 0:
        raise ValueError(f"random_split: the lengths {list(lengths)} do not add up to 1 or to the {total} items")
    order = iter(_shuffled(total, generator))
    return [Subset(dataset, list(itertools.islice(order, count))) for count in counts]


class Sampler(Generic[Item]):
    """The base class of orders in which to read a data set. Define `__iter__`, and `__len__` if it is known."""

    def __iter__(self) -> Iterator[Item]:
        raise NotImplementedError(f"{type(self).__name__} has no __iter__ method")


class SequentialSampler(Sampler[int]):
    """The indices in order."""

    def __init__(self, data_source: Sized) -> None:
        self.data_source = data_source

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self)))

    def __len__(self) -> int:
        return len(self.data_source)


class RandomSampler(Sampler[int]):
    """The indices in a new random order each time. `num_samples` may be more or fewer than there are."""

    def __init__(
        self,
        data_source: Sized,
        replacement: bool = False,
        num_samples: int | None = None,
        generator: lg.Generator | None = None,
    ) -> None:
        self.data_source, self.replacement, self.generator = data_source, replacement, generator
        self._num_samples = num_samples
        if not len(data_source) or (num_samples is not None and num_samples < 1):
            raise ValueError(f"RandomSampler: cannot draw {num_samples or 0} samples from {len(data_source)} items")

    def __iter__(self) -> Iterator[int]:
        count = len(self.data_source)

        def draw(_: int) -> Any:
            if self.replacement:
                return lg.randint(count, (1024,), generator=self.generator, device="numpy").tolist()
            return _shuffled(count, self.generator)

        return itertools.islice(itertools.chain.from_iterable(map(draw, itertools.count())), len(self))

    def __len__(self) -> int:
        return self._num_samples or len(self.data_source)


class SubsetRandomSampler(Sampler[int]):
    """The given indices in a new random order each time."""

    def __init__(self, indices: Sequence[int], generator: lg.Generator | None = None) -> None:
        self.indices, self.generator = indices, generator

    def __iter__(self) -> Iterator[int]:
        return (self.indices[i] for i in _shuffled(len(self), self.generator))

    def __len__(self) -> int:
        return len(self.indices)


class DistributedSampler(Sampler[int]):
    """This rank's share of the indices. All shares are equally long: a few indices repeat, or with `drop_last` go."""

    def __init__(
        self,
        dataset: Sized,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        self.num_replicas = get_world_size() if num_replicas is None else num_replicas
        self.rank = get_rank() if rank is None else rank
        if not 0 <= self.rank < self.num_replicas:
            raise ValueError(f"DistributedSampler: there is no rank {self.rank} among {self.num_replicas}")
        self.dataset, self.shuffle, self.seed, self.drop_last, self.epoch = dataset, shuffle, seed, drop_last, 0
        self.num_samples = (len(dataset) + (0 if drop_last else self.num_replicas - 1)) // self.num_replicas
        self.total_size = self.num_samples * self.num_replicas

    def set_epoch(self, epoch: int) -> None:
        """Choose the order, which depends only on `seed + epoch`."""
        self.epoch = epoch

    def __iter__(self) -> Iterator[int]:
        count, generator = len(self.dataset), lg.Generator().manual_seed(self.seed + self.epoch)
        order = _shuffled(count, generator) if self.shuffle else range(count)
        return itertools.islice(itertools.cycle(order), self.rank, self.total_size, self.num_replicas)

    def __len__(self) -> int:
        return self.num_samples


class BatchSampler(Sampler[list[Any]]):
    """What `sampler` yields, in lists of `batch_size`. `drop_last` leaves out a last list that is shorter."""

    def __init__(self, sampler: Any, batch_size: int, drop_last: bool) -> None:
        if not isinstance(batch_size, int) or batch_size < 1:
            raise ValueError(f"batch_size must be a positive integer, not {batch_size!r}")
        self.sampler, self.batch_size, self.drop_last = sampler, batch_size, drop_last

    def __iter__(self) -> Iterator[list[Any]]:
        items = iter(self.sampler)
        while batch := list(itertools.islice(items, self.batch_size)):
            if len(batch) == self.batch_size or not self.drop_last:
                yield batch

    def __len__(self) -> int:
        return (len(self.sampler) + (0 if self.drop_last else self.batch_size - 1)) // self.batch_size


def default_collate(batch: Sequence[Any]) -> Any:
    """Items of one form as one batch of that form. Tensors, arrays and numbers are stacked; strings stay a list."""
    first = batch[0]
    if isinstance(first, Tensor):
        return lg.stack(list(batch))
    if isinstance(first, str | bytes):
        return batch
    if isinstance(first, np.ndarray | np.generic | int | float):
        if len(shapes := {np.shape(item) for item in batch}) > 1:
            raise RuntimeError(f"default_collate: cannot stack arrays of shapes {sorted(shapes)}: pass a collate_fn")
        return lg.tensor(np.array(batch))
    if isinstance(first, Mapping):
        return {key: default_collate([item[key] for item in batch]) for key in first}
    if not isinstance(first, Sequence):
        raise TypeError(f"default_collate: cannot make a batch of {_internal.kind_of(first)} items: pass a collate_fn")
    if len({len(item) for item in batch}) > 1:
        raise RuntimeError("default_collate: the items of a batch differ in length: pass a collate_fn")
    fields = [default_collate(column) for column in zip(*batch, strict=True)]
    return type(first)(*fields) if hasattr(first, "_fields") else fields


def _converted(item: Any) -> Any:
    """An item that is not batched, with its arrays as tensors."""
    if isinstance(item, Mapping):
        return {key: _converted(value) for key, value in item.items()}
    if isinstance(item, list | tuple):
        fields = [_converted(value) for value in item]
        return type(item)(*fields) if hasattr(item, "_fields") else fields
    return lg.tensor(item) if isinstance(item, np.ndarray | np.number | np.bool_) else item


def get_worker_info() -> None:
    """Always None, as in PyTorch's main process: a `DataLoader` starts no workers."""


class DataLoader(Generic[Item]):
    """Iterates over a data set in batches, which `collate_fn` makes from lists of items.

    It works in this process: `num_workers`, `pin_memory`, `prefetch_factor` and `persistent_workers` are speed hints,
    and are ignored, as are `timeout` and `worker_init_fn`, which concern only workers. Arrays and numbers become
    tensors on the default device.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        *,
        generator: lg.Generator | None = None,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
    ) -> None:
        self._streams = isinstance(dataset, IterableDataset)
        if bool(shuffle) + (sampler is not None) + (batch_sampler is not None) + self._streams > 1:
            raise ValueError("DataLoader: shuffle, sampler, batch_sampler and an IterableDataset exclude one another")
        if batch_sampler is not None and (batch_size != 1 or drop_last):
            raise ValueError("DataLoader: with a batch_sampler, there is no batch_size or drop_last")
        if sampler is None and not self._streams:
            sampler = RandomSampler(dataset, generator=generator) if shuffle else SequentialSampler(dataset)
        self.dataset, self.sampler, self.drop_last, self.num_workers = dataset, sampler, drop_last, num_workers
        self.batch_size = batch_size if batch_sampler is None else None
        if self.batch_size is not None:
            batch_sampler = BatchSampler(dataset if self._streams else sampler, self.batch_size, drop_last)
        self.batch_sampler = batch_sampler
        self.collate_fn = collate_fn or (_converted if batch_sampler is None else default_collate)
        self._own_batches = None if self.batch_size is None else batch_sampler

    def __setattr__(self, name: str, value: Any) -> None:
        batches = vars(self).get("_own_batches")
        if name in ("batch_size", "drop_last", "sampler") and batches is not None and batches is self.batch_sampler:
            old = getattr(self, name)
            if value is not old and (name == "sampler" or value != old):
                warnings.warn(f"DataLoader: its batch_sampler keeps the old {name}: make a new loader", stacklevel=2)
        super().__setattr__(name, value)

    def _source(self) -> Any:
        """Yields, for each batch, its indices or else its items."""
        if self.batch_sampler is not None:
            return self.batch_sampler
        return self.dataset if self._streams else self.sampler

    def _batch(self, indices: list[Any]) -> Any:
        dataset, rows = self.dataset, indices
        while type(dataset) is Subset:
            rows = [dataset.indices[row] for row in rows]
            dataset = dataset.dataset
        if type(dataset) is not TensorDataset or self.collate_fn is not default_collate:
            return self.collate_fn([self.dataset[index] for index in indices])
        lg.realize(*dataset.tensors)
        return [tensor[[int(row) for row in rows]] for tensor in dataset.tensors]

    def __iter__(self) -> Iterator[Any]:
        if self._streams:
            return map(self.collate_fn, self._source())
        if self.batch_sampler is None:
            return (self.collate_fn(self.dataset[index]) for index in self._source())
        return map(self._batch, self._source())

    def __len__(self) -> int:
        return len(self._source())
