"""Sizes that are known only at run time. The scheduler and the skeletons compute with them as they do with ints.

An *extent* is a size that a plan takes as a parameter, within bounds. A `Size` is a polynomial in extents, and in
quotients and the like of other sizes. Whatever is sure to be one number is a plain int.

    for an extent n from 2 to 1,024, which is 50 now
    (4 * n + 8) // 4        the Size n + 2
    4 * n % 4               the int 0
    n < 2000                True
    n < 100                 True, and the plan gets the guard n < 100
    range(n)                range(50), and the plan gets the guard n == 50

So code cannot learn anything about a size that does not hold wherever its plan runs. There are two exceptions:

- `==` asks whether two sizes are always equal, so `!=` means only that they may differ. Equality may allow a shortcut,
  and the other branch must be right for any sizes.
- `usual` and `current` give a number with no guard. They are for a choice that is right whichever way it goes.

In annotations a Size passes for an int.
"""

from __future__ import annotations

import math
import operator
import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from itertools import product
from typing import Any, NamedTuple

_CACHED = 1 << 14  # results of each function


class Bounds(NamedTuple):
    low: int
    high: int  # it belongs to them too


class _Unknown(NamedTuple):
    """An extent, or a function of sizes that is no polynomial."""

    name: str
    bounds: Bounds
    function: Callable[..., int] | None = None
    operands: tuple[int, ...] = ()


Monomial = tuple[str, ...]  # the names of the unknowns in a product, in order
Terms = dict[Monomial, int]  # each with its coefficient


class Point:
    """A number for each extent. Indexing it with a size, or an int, gives the number which that then is."""

    def __init__(self, extents: Extents, values: Sequence[int]) -> None:
        self.extents, self._unknowns = tuple(values), extents.unknowns
        self._values = dict(zip(extents.unknowns, values, strict=False))
        self._sizes: dict[Size, int] = {}

    def _value(self, name: str) -> int:
        if name not in self._values:
            _, _, function, operands = self._unknowns[name]
            assert function is not None
            self._values[name] = function(*[self[operand] for operand in operands])
        return self._values[name]

    def __getitem__(self, size: Any) -> int:
        if not isinstance(size, Size):
            return size  # type: ignore[no-any-return]
        value = self._sizes.get(size)
        if value is None:
            terms = [factor * math.prod(map(self._value, names)) for names, factor in size.terms.items()]
            value = self._sizes[size] = sum(terms)
        return value


class Extents:
    """The extents of one plan, and its guards."""

    def __init__(
        self, bounds: Sequence[Bounds], current: Sequence[int], usual: Sequence[int], numbers: Sequence[int] = ()
    ) -> None:
        """The plan is made for the `current` values, which decide its guards, and is tuned for the `usual` ones.

        `numbers` are in their names, which decide the order of the terms in a kernel.
        """
        self.bounds, self.numbers = bounds, numbers or range(len(bounds))
        self.unknowns = {f"n{i}": _Unknown(f"n{i}", each) for i, each in zip(self.numbers, bounds, strict=True)}
        self.guards: dict[int, None] = {}  # sizes that must not be negative. Each may rely on those before it
        self.current, self.usual = Point(self, current), Point(self, usual)
        self._sizes: dict[frozenset[tuple[Monomial, int]], Size] = {}
        self.sizes = [self.polynomial({(name,): 1}) for name in self.unknowns]

    def point(self, values: Sequence[int]) -> Point | None:
        """None unless the values are within the bounds, and pass every guard."""
        if not all(low <= value <= high for value, (low, high) in zip(values, self.bounds, strict=True)):
            return None
        point = Point(self, values)
        return point if all(point[guard] >= 0 for guard in self.guards) else None

    def polynomial(self, terms: Terms) -> Any:
        """Equal ones are one object."""
        terms = {names: factor for names, factor in terms.items() if factor}
        if terms.keys() <= {()}:
            return terms.get((), 0)
        key = frozenset(terms.items())
        if key not in self._sizes:
            self._sizes[key] = Size(self, terms)
        return self._sizes[key]

    def derived(self, function: Callable[..., int], operands: tuple[int, ...], bounds: Bounds) -> Any:
        if bounds.low == bounds.high:
            return bounds.low
        name = f"{function.__name__}({', '.join(map(repr, operands))})"
        self.unknowns.setdefault(name, _Unknown(name, bounds, function, operands))
        return self.polynomial({(name,): 1})


class Size:
    def __init__(self, extents: Extents, terms: Terms) -> None:
        self.extents, self.terms = extents, terms

    @cached_property
    def bounds(self) -> Bounds:
        """With each unknown counted from its lowest value, so that terms such as those of `n * m - n` can cancel."""
        unknowns, shifted = self.extents.unknowns, Counter[Monomial]()
        for names, factor in self.terms.items():
            for stays in product((False, True), repeat=len(names)):
                lows = [unknowns[name].bounds.low for name, kept in zip(names, stays, strict=True) if not kept]
                shifted[tuple([name for name, kept in zip(names, stays, strict=True) if kept])] += factor * math.prod(
                    lows
                )
        low = high = shifted.pop((), 0)
        for names, factor in shifted.items():
            most = factor * math.prod([unknowns[name].bounds.high - unknowns[name].bounds.low for name in names])
            low, high = low + min(most, 0), high + max(most, 0)
        return Bounds(low, high)

    def __repr__(self) -> str:
        terms = sorted(self.terms.items(), reverse=True)
        return " + ".join(
            "*".join(names if factor == 1 and names else (str(factor), *names)) for names, factor in terms
        )

    def __add__(self, other: int) -> int:
        return _sum(self, other)

    def __mul__(self, other: int) -> int:
        return _product(self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> int:
        return self * -1

    def __sub__(self, other: int) -> int:
        return self + -other

    def __rsub__(self, other: int) -> int:
        return -self + other

    def __floordiv__(self, other: int) -> int:
        return _divide(self.extents, self, other)[0]

    def __rfloordiv__(self, other: int) -> int:
        return _divide(self.extents, other, self)[0]

    def __mod__(self, other: int) -> int:
        return _divide(self.extents, self, other)[1]

    def __rmod__(self, other: int) -> int:
        return _divide(self.extents, other, self)[1]

    def __divmod__(self, other: int) -> tuple[int, int]:
        return _divide(self.extents, self, other)

    # The rest make guards.

    def __ge__(self, other: int) -> bool:
        return _is_not_negative(self - other)

    def __le__(self, other: int) -> bool:
        return _is_not_negative(other - self)

    def __gt__(self, other: int) -> bool:
        return not self <= other

    def __lt__(self, other: int) -> bool:
        return not self >= other

    def __bool__(self) -> bool:
        return self > 0 or self < 0

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __index__(self) -> int:
        value = current(self)
        self.extents.guards.update({self - value: None, value - self: None})
        return value

    def __format__(self, format: str) -> str:
        return f"{int(self):{format}}"


def _is_not_negative(size: Any) -> bool:
    low, high = bounds_of(size)
    if low >= 0 or high < 0:
        return low >= 0
    result = current(size) >= 0
    size.extents.guards[size if result else -1 - size] = None
    return result


def _terms(size: Any) -> Terms:
    return size.terms if isinstance(size, Size) else {(): operator.index(size)}


@lru_cache(maxsize=_CACHED)
def _sum(a: Size, b: Any) -> int:
    terms = dict(a.terms)
    for names, factor in _terms(b).items():
        terms[names] = terms.get(names, 0) + factor
    return a.extents.polynomial(terms)  # type: ignore[no-any-return]


@lru_cache(maxsize=_CACHED)
def _product(a: Size, b: Any) -> int:
    terms = Counter[Monomial]()
    for (ours, x), (theirs, y) in product(a.terms.items(), _terms(b).items()):
        terms[tuple(sorted(ours + theirs))] += x * y
    return a.extents.polynomial(terms)  # type: ignore[no-any-return]


def _whole_multiples(dividend: Terms, divisor: Terms) -> Terms:
    """The quotient of those terms that a divisor of one term divides."""
    if len(divisor) > 1:
        return {(): 1} if dividend == divisor else {}
    ((by_names, by),) = divisor.items()
    whole, needed = {}, Counter(by_names)
    for names, factor in dividend.items():
        if needed <= Counter(names) and (factor % by == 0 or not names):
            whole[tuple((Counter(names) - needed).elements())] = factor // by
    return whole


def quotient(a: int, b: int) -> int:
    return a // max(b, 1)  # a guard keeps `b` above 0 wherever a plan runs, but not at the usual sizes


def remainder(a: int, b: int) -> int:
    return a % max(b, 1)


@lru_cache(maxsize=_CACHED)
def _divide(extents: Extents, a: Any, b: Any) -> tuple[int, int]:
    if b <= 0:
        raise ZeroDivisionError("a size is divided only by a positive one")
    whole = extents.polynomial(_whole_multiples(_terms(a), _terms(b)))
    rest = a - whole * b
    for carry in (0, -1):
        if surely_less(carry * b - 1, rest) and surely_less(rest, (carry + 1) * b):
            return whole + carry, rest - carry * b
    corners = [quotient(x, y) for x in bounds_of(rest) for y in bounds_of(b)]
    more = extents.derived(quotient, (rest, b), Bounds(min(corners), max(corners)))
    return whole + more, extents.derived(remainder, (rest, b), Bounds(0, bounds_of(b).high - 1))


def guard_at_most(size: Any, most: int) -> None:
    """Keep the plan from the sizes at which this one is larger. It must not be larger now."""
    if size > most:
        raise RuntimeError(f"a plan is limited to {most:,}, and is being made for {size:,}")


def varies(size: Any) -> bool:
    return isinstance(size, Size)


def bounds_of(size: Any) -> Bounds:
    return size.bounds if isinstance(size, Size) else Bounds(size, size)


def surely_less(a: int, b: int) -> bool:
    """Whether `a < b` at all sizes within the bounds. It makes no guard."""
    gap: Any = b - a
    return (gap.bounds.low if type(gap) is Size else gap) > 0


def usual(size: Any) -> int:
    """The number for which to tune a plan."""
    return size.extents.usual[size] if isinstance(size, Size) else size


def current(size: Any) -> int:
    """The number in the program that a plan is being made for."""
    return size.extents.current[size] if isinstance(size, Size) else size


def rising(function: Callable[..., int], *sizes: Any) -> int:
    """The size that is a function of others. The function never falls when one of them grows."""
    for size in sizes:
        if isinstance(size, Size):
            lows, highs = zip(*map(bounds_of, sizes), strict=True)
            return size.extents.derived(function, sizes, Bounds(function(*lows), function(*highs)))  # type: ignore[no-any-return]
    return function(*sizes)


def larger(a: int, b: int) -> int:
    """`max`, with no guard."""
    if surely_less(b - 1, a):
        return a
    return b if surely_less(a - 1, b) else rising(max, a, b)


def common_factor(a: Any, b: Any) -> int:
    """For ints it is their greatest common divisor."""
    size = a if isinstance(a, Size) else b
    if not isinstance(size, Size):
        return math.gcd(a, b)
    terms = [*_terms(a).items(), *_terms(b).items()]
    names = Counter(terms[0][0])
    for each, _ in terms:
        names &= Counter(each)
    positive = [name for name in names.elements() if size.extents.unknowns[name].bounds.low > 0]
    return size.extents.polynomial({tuple(positive): math.gcd(*[factor for _, factor in terms])})  # type: ignore[no-any-return]


def fingerprint(size: Any) -> int:
    """An int that is the same for equal sizes, in any plan and any process."""
    return zlib.crc32(repr(size).encode()) if isinstance(size, Size) else size
