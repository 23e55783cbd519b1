"""Data sets and loaders."""

import collections

import numpy as np
import pytest

import lazygrad as lg
from lazygrad.utils.data import DataLoader, RandomSampler, TensorDataset, random_split

Pair = collections.namedtuple("Pair", "left right")
ITEMS = [{"x": np.full(2, i, np.float32), "more": (i, i / 2, i > 2, f"s{i}"), "pair": Pair(i, -i)} for i in range(5)]


def plain(value):
    if hasattr(value, "tolist"):
        return str(value.dtype).split(".")[1], value.tolist()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return (type(value), [plain(item) for item in value]) if isinstance(value, (list, tuple)) else value


@pytest.mark.parametrize(
    "source",
    [
        "DataLoader(ITEMS, 2)",
        "DataLoader(ITEMS, 2, drop_last=True)",
        "DataLoader(ITEMS, None)",
        "DataLoader(ITEMS, batch_sampler=[[4, 0], [1]], collate_fn=len)",
        "DataLoader(rows, 3, sampler=[5, 1, -1, 0])",
        "DataLoader(Subset(Subset(rows, [5, 4, 3, 2]), [3, 0, 1]), 2)",
        "DataLoader(rows + Subset(rows, [1]), 4)",
        "DataLoader(Stream(), 2)",
    ],
)
def test_batches(torch, source):
    found = []
    for library in (lg, torch):

        class Stream(library.utils.data.IterableDataset):
            def __iter__(self):
                return iter(ITEMS)

            def __len__(self):
                return len(ITEMS)

        rows = library.utils.data.TensorDataset(library.arange(12.0).view(6, 2), library.arange(6))
        loader = eval(source, {**vars(library.utils.data), "ITEMS": ITEMS, "rows": rows, "Stream": Stream})
        found.append((len(loader), plain(list(loader))))
    assert found[0] == found[1]


def test_shuffling_follows_the_seed_and_keeps_rows_together(device):
    loader = DataLoader(TensorDataset(lg.arange(20), -lg.arange(20)), 10, shuffle=True, num_workers=2, pin_memory=True)

    def epoch():
        return [pair for a, b in loader for pair in zip(a.tolist(), b.tolist(), strict=True)]

    lg.manual_seed(1)
    first, second = epoch(), epoch()
    lg.manual_seed(1)
    assert epoch() == first != second
    assert sorted(first) == sorted(second) == [(i, -i) for i in range(20)]


def test_random_parts():
    parts = random_split(range(11), [0.5, 0.3, 0.2], lg.Generator().manual_seed(0))
    assert [len(part) for part in parts] == [6, 3, 2]
    assert sorted(item for part in parts for item in part) == list(range(11))
    assert sorted(RandomSampler(range(3), num_samples=6)) == [0, 0, 1, 1, 2, 2]
    assert set(RandomSampler(range(3), True, 2000)) == {0, 1, 2}


@pytest.mark.parametrize(
    ("error", "action"),
    [
        (ValueError, lambda: DataLoader(ITEMS, 0)),
        (ValueError, lambda: DataLoader(ITEMS, shuffle=True, sampler=[0])),
        (ValueError, lambda: DataLoader([], shuffle=True)),
        (ValueError, lambda: random_split(ITEMS, [2, 2])),
        (AssertionError, lambda: TensorDataset(lg.ones(2), lg.ones(3))),
        (RuntimeError, lambda: list(DataLoader([np.ones(2), np.ones(3)], 2))),
        (TypeError, lambda: list(DataLoader([object()]))),
    ],
)
def test_errors(error, action):
    with pytest.raises(error):
        action()


@pytest.mark.filterwarnings("error")
def test_a_change_to_a_loader_warns_only_if_it_does_nothing():
    loader, single = DataLoader(range(6), 2), DataLoader(range(6), None)
    loader.batch_size, single.sampler = 2, np.array([4, 1])
    with pytest.warns(UserWarning, match="keeps the old batch_size"):
        loader.batch_size = 3
    assert len(loader) == 3 and list(single) == [4, 1]
    loader.batch_sampler, loader.batch_size = [[0, 1, 2, 3]], 4
    assert [batch.tolist() for batch in loader] == [[0, 1, 2, 3]]


def test_counts_may_be_floats_that_are_nearly_whole():
    assert [len(part) for part in random_split(range(100), [0.07 * 100, 93])] == [7, 93]
    with pytest.raises(ValueError, match="neither counts nor fractions"):
        random_split(range(4), [2.5, 2.5])


@pytest.mark.parametrize(("count", "drop_last"), [(7, False), (7, True), (1, False), (6, False)])
def test_each_rank_samples_its_own_share(torch, count, drop_last):
    def shares(library, **settings):
        make = library.utils.data.distributed.DistributedSampler
        return [list(make(range(count), 3, rank, drop_last=drop_last, **settings)) for rank in range(3)]

    assert shares(lg, shuffle=False) == shares(torch, shuffle=False)
    drawn = [index for share in shares(lg, seed=5) for index in share]
    assert len(set(drawn)) == min(count, len(drawn)) and shares(lg, seed=5) == shares(lg, seed=5)
    assert count == 1 or shares(lg, seed=5) != shares(lg, seed=6)
