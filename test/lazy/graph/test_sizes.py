"""Run-time sizes against plain ints, at every value of their extents."""

import itertools
import operator
import random

import pytest

from lazygrad.codegen.index import power_of_two
from lazygrad.graph.sizes import Bounds, Extents, Point, bounds_of, common_factor, larger, surely_less, usual

BOUNDS = [Bounds(2, 13), Bounds(1, 6)]
VALUES = list(itertools.product(*[range(low, high + 1) for low, high in BOUNDS]))
COMPARISONS = [
    operator.lt,
    operator.le,
    operator.gt,
    operator.ge,
    lambda a, b: bool(larger(a - b, 0)),
    lambda a, b: int(a) + b,
]


def compute(seed, a, b):
    """The same steps on sizes or on ints."""
    rng, made = random.Random(seed), [a, b, a * b, 4 * a]
    divisors = [2, 4, 6, a, b, 2 * a, a * b, a + 1]
    for _ in range(8):
        x, y, divisor = rng.choice(made), rng.choice([*made, -1, 3, 8]), rng.choice(divisors)
        made.append(rng.choice([x + y, x - y, y - x, x * y, x // divisor, x % divisor, y // divisor, larger(x, y)]))
    return [*made, power_of_two(made[-1] % 20)]


@pytest.mark.parametrize("seed", range(40))
def test_arithmetic_bounds_and_proofs_hold_at_every_size(seed):
    extents = Extents(BOUNDS, (5, 3), (8, 4))
    sizes = compute(seed, *extents.sizes)
    less = [(i, j) for (i, x), (j, y) in itertools.product(enumerate(sizes), repeat=2) if surely_less(x, y)]
    factor = common_factor(sizes[-2], sizes[2] * 6)
    assert not extents.guards
    for values in VALUES:
        point, expected = Point(extents, values), compute(seed, *values)
        assert [point[size] for size in sizes] == expected
        assert all(low <= value <= high for value, (low, high) in zip(expected, map(bounds_of, sizes), strict=True))
        assert all(expected[i] < expected[j] for i, j in less)
        assert expected[-2] % point[factor] == expected[2] * 6 % point[factor] == 0


@pytest.mark.parametrize("seed", range(40))
def test_guards_admit_just_the_sizes_that_give_the_same_answer(seed):
    rng = random.Random(seed)
    extents, question = Extents(BOUNDS, rng.choice(VALUES), (8, 4)), rng.choice(COMPARISONS)
    answer = question(compute(seed, *extents.sizes)[-2], 7)
    for values in VALUES:
        assert (extents.point(values) is not None) == (question(compute(seed, *values)[-2], 7) == answer)
    assert extents.point((1, 3)) is None and extents.point((5, 7)) is None


def test_what_is_sure_is_a_plain_int_and_needs_no_guard():
    extents = Extents([Bounds(2, 1024)] * 2, (50, 3), (64, 4))
    n, m = extents.sizes
    assert (4 * n + 8) // 4 is n + 2 and (32 * n * m - 1) // (32 * n) is m - 1
    assert (4 * n % 4, n // 2000, (n - 1) // n, n < 2000, n * m > n, usual(n * m)) == (0, 0, 0, True, True, 256)
    assert not extents.guards
    assert len(range(n)) == 50 and f"{m}" == "3"
    assert [values for values in [(50, 3), (51, 3), (50, 4)] if extents.point(values)] == [(50, 3)]
