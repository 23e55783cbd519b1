"""Integer expressions with known bounds. Every view becomes one of these.

An expression is a constant plus multiples of atoms, and an atom is a variable, a quotient or a remainder. Atoms
are never negative. Division rounds down, as in Python, and every rule here holds for any integers.
Any number here may be a `Size`, and a rule then applies only if it does at every size.
"""

from __future__ import annotations

from functools import lru_cache
from math import prod
from operator import attrgetter
from typing import Any, Literal, NamedTuple
from weakref import WeakValueDictionary

from lazygrad.graph.sizes import common_factor, current, fingerprint, rising, surely_less, varies
from lazygrad.ops.shapes import Shape

_ORDER = attrgetter("order")
_CACHED = 1 << 16  # results of each function


class Atom:
    """Variable `number`, or `inner // number`, or `inner % number`. Equal atoms are one object."""

    __slots__ = ("__weakref__", "high", "inner", "kind", "number", "order")

    def __init__(self, kind: Literal["var", "div", "mod"], inner: Expr, number: int, high: int) -> None:
        self.kind, self.inner, self.number, self.high = kind, inner, number, high
        # Atoms of older variables sort first, so that sums in a loop begin with what the loop does not change.
        newest = max((atom.order[0] for atom, _ in inner.terms), default=number)
        terms = [(atom.order, fingerprint(k)) for atom, k in inner.terms]
        digest = hash((kind == "div", *map(fingerprint, (number, high, inner.const)), *terms))
        self.order: tuple[int, int] = (newest, digest)

    def __repr__(self) -> str:
        if self.kind == "var":
            return f"v{self.number!r}"
        return f"({self.inner}) {'//' if self.kind == 'div' else '%'} {self.number!r}"


Terms = tuple[tuple[Atom, int], ...]  # each atom with its factor


class Expr:
    """Equal expressions are one object, so they are quick to hash and to compare."""

    __slots__ = ("__weakref__", "const", "high", "low", "terms")
    const: int
    terms: Terms
    low: int
    high: int

    def __new__(cls, const: int, terms: Terms = ()) -> Expr:
        self = _expressions.get((const, terms))
        if self is None:
            self = _expressions[const, terms] = super().__new__(cls)
            low = high = const
            for atom, factor in terms:
                if factor > 0:
                    high += factor * atom.high
                else:
                    low += factor * atom.high
            self.const, self.terms, self.low, self.high = const, terms, low, high
        return self

    @property
    def is_number(self) -> bool:
        """Whether it is known when the kernel is written."""
        return not self.terms and not varies(self.const)

    @lru_cache(maxsize=_CACHED)  # noqa: B019 - the caches are bounded
    def __add__(self, other: Expr | int) -> Expr:
        if not isinstance(other, Expr):
            return Expr(self.const + other, self.terms)
        if not (self.terms and other.terms):
            return Expr(self.const + other.const, self.terms or other.terms)
        factors = dict(self.terms)
        for atom, factor in other.terms:
            factors[atom] = factors.get(atom, 0) + factor
        atoms = sorted([atom for atom, factor in factors.items() if factor != 0], key=_ORDER)
        return Expr(self.const + other.const, tuple([(atom, factors[atom]) for atom in atoms]))

    @lru_cache(maxsize=_CACHED)  # noqa: B019
    def __mul__(self, factor: int) -> Expr:
        if factor == 0:
            return ZERO
        return Expr(self.const * factor, tuple([(atom, k * factor) for atom, k in self.terms]))

    def __sub__(self, other: Expr | int) -> Expr:
        return self + other * -1

    def __floordiv__(self, divisor: int) -> Expr:
        return self if divisor == 1 else _divide(self, divisor).quotient

    def __mod__(self, divisor: int) -> Expr:
        return ZERO if divisor == 1 else _divide(self, divisor).remainder

    def __repr__(self) -> str:
        return " + ".join([*(f"{factor!r}*({atom})" for atom, factor in self.terms), str(self.const)])


_atoms: WeakValueDictionary[Any, Atom] = WeakValueDictionary()
_expressions: WeakValueDictionary[Any, Expr] = WeakValueDictionary()
ZERO = Expr(0)
Index = tuple[Expr, ...]


def _atom(kind: Literal["var", "div", "mod"], inner: Expr, number: int, high: int) -> Expr:
    key = (kind, inner, number, high)
    atom = _atoms.get(key)
    if atom is None:
        atom = _atoms[key] = Atom(*key)
    return Expr(0, ((atom, 1),))


@lru_cache(maxsize=_CACHED)
def variable(number: int, count: int) -> Expr:
    """A variable that takes the values below `count`."""
    return ZERO if surely_less(count, 2) else _atom("var", ZERO, number, count - 1)


def _split(x: Expr, divisor: int) -> tuple[Expr, Expr]:
    """(whole, rest) with x == whole * divisor + rest, and the lower bound of rest in [0, divisor)."""
    rest = Expr(x.const, tuple([(atom, k) for atom, k in x.terms if k % divisor != 0]))
    shift = rest.low // divisor
    whole = Expr(shift, tuple([(atom, k // divisor) for atom, k in x.terms if k % divisor == 0]))
    return whole, rest + -shift * divisor


class _Division(NamedTuple):
    quotient: Expr
    remainder: Expr


def _lone_atom(x: Expr) -> Atom | None:
    """The atom, if `x` is one atom plus a constant."""
    if len(x.terms) != 1:
        return None
    ((atom, factor),) = x.terms
    return atom if factor == 1 else None


@lru_cache(maxsize=_CACHED)
def _divide(x: Expr, divisor: int) -> _Division:
    if not x.terms:
        return _Division(Expr(x.const // divisor), Expr(x.const % divisor))
    whole, rest = _split(x, divisor)
    if surely_less(rest.high, divisor):
        return _Division(whole, rest)
    # Low digits that can never carry pass through: (4*a + 3) // 8 is a // 2.
    units = dict.fromkeys([common_factor(factor, divisor) for _, factor in rest.terms])
    for unit in sorted([unit for unit in units if unit != 1], key=current, reverse=True):
        upper, lower = _split(rest, unit)
        if surely_less(lower.high, unit):
            return _Division(whole + upper // (divisor // unit), upper % (divisor // unit) * unit + lower)
    atom = _lone_atom(rest)
    # Two divisions become one: (a // 4 + 1) // 8 is (a + 4) // 32.
    if atom is not None and atom.kind == "div":
        quotient = (atom.inner + rest.const * atom.number) // (atom.number * divisor)
        return _Division(whole + quotient, _atom("mod", rest, divisor, divisor - 1))
    # A remainder by a multiple of the divisor moves outwards: a % 32 // 8 is a // 8 % 4.
    if atom is not None and atom.kind == "mod" and rest.const == 0 and atom.number % divisor == 0:
        return _Division(whole + atom.inner // divisor % (atom.number // divisor), atom.inner % divisor)
    quotient = _atom("div", rest, divisor, rest.high // divisor)
    return _Division(whole + quotient, _atom("mod", rest, divisor, divisor - 1))


@lru_cache(maxsize=_CACHED)
def _join_digits(x: Expr) -> Expr | None:
    """Undo one division: (y // m) * m + y % m is y, and (y // m % n) * m + y % m is y % (m * n)."""
    remainders = [(atom, factor) for atom, factor in x.terms if atom.kind == "mod"]
    factors = dict(x.terms)
    for atom, factor in remainders:
        y, m = atom.inner, atom.number
        options = [(y // m, y)]
        options += [(y // m % up.number, y % (m * up.number)) for up, k in remainders if k == factor * m]
        for upper, joined in options:
            if upper.terms and all(factors.get(part) == k * factor * m for part, k in upper.terms):
                return x + (joined - upper * m - Expr(0, ((atom, 1),))) * factor
    return None


@lru_cache(maxsize=_CACHED)
def flatten(index: Index, shape: Shape) -> Expr:
    """The row-major position of `index`."""
    flat = ZERO
    for position, size in zip(index, shape, strict=True):
        flat = flat * size + position
    for _ in range(2 * len(flat.terms)):  # a bound, since a join may bring in new remainders
        joined = _join_digits(flat)
        if joined is None:
            break
        flat = joined
    return flat


@lru_cache(maxsize=_CACHED)
def unflatten(flat: Expr, shape: Shape) -> Index:
    """The index at a row-major position, which must lie inside `shape`."""
    index, outer = [], 1
    for axis, size in enumerate(shape):
        stride = prod(shape[axis + 1 :])
        if size == 1:
            index.append(ZERO)
        elif outer == 1:  # the first axis that varies cannot wrap around
            index.append(flat // stride)
        else:
            index.append(flat // stride % size)
        outer *= size
    return tuple(index)


@lru_cache(maxsize=_CACHED)
def reshape(index: Index, shape: Shape, target: Shape) -> Index:
    """The index in `target` of the same element. Only runs of axes that really mix are flattened."""
    result: list[Expr] = []
    start = end = 0
    while len(result) < len(target):
        stop = len(result) + 1
        while (have := prod(shape[start:end])) != (want := prod(target[len(result) : stop])):
            if end < len(shape) and (current(have) < current(want) or stop == len(target)):
                end += 1
            elif stop < len(target):
                stop += 1
            else:  # the runs are all that is left of both shapes, so their sizes are equal, if not in form
                break
        result += unflatten(flatten(index[start:end], shape[start:end]), target[len(result) : stop])
        start = end
    return tuple(result)


@lru_cache(maxsize=_CACHED)
def broadcast(index: Index, shape: Shape) -> Index:
    """The index into an operand of `shape` that is broadcast as in numpy."""
    index = index[len(index) - len(shape) :]
    if 1 not in shape:
        return index
    return tuple([ZERO if size == 1 else i for i, size in zip(index, shape, strict=True)])


@lru_cache(maxsize=_CACHED)
def assemble(shape: Shape, *parts: tuple[tuple[int, ...], Expr]) -> Index:
    """An index from (axes, flat position within those axes) pairs. Other axes are at 0."""
    index = [ZERO] * len(shape)
    for axes, flat in parts:
        for axis, position in zip(axes, unflatten(flat, tuple([shape[axis] for axis in axes])), strict=True):
            index[axis] = position
    return tuple(index)


def replaced(index: Index, axis: int, position: Expr) -> Index:
    return (*index[:axis], position, *index[axis + 1 :])


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def power_of_two(at_least: int) -> int:
    if varies(at_least):
        return rising(power_of_two, at_least)
    return 1 << max(at_least - 1, 0).bit_length()


def log2(power: int) -> int:
    return rising(log2, power) if varies(power) else power.bit_length() - 1
