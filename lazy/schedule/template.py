"""A program with extents in its shapes, and the test of whether another program is that one at some sizes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress, count, islice
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lazygrad.codegen.index import power_of_two
from lazygrad.graph.cache import BoundedCache
from lazygrad.graph.program import Program
from lazygrad.graph.sizes import Bounds, Extents, Point, guard_at_most
from lazygrad.ops.dtypes import Number
from lazygrad.ops.primitives import Op
from lazygrad.schedule.guess import Product, guess, times
from lazygrad.schedule.outline import Outline, put_together

# Up to here a program takes about as long as its launches, so one plan may serve sizes that are far apart. It counts
# the elements of the largest step that varies, which for a matrix product are its multiply-adds.
LIGHT_WORK = 1 << 28
SMALLEST_USUAL, LIGHT_BOUND = 64, 1024
SHRINKAGE = 16  # how far the extents of heavy work may fall
REMEMBERED_POINTS = 512


class Familiar(NamedTuple):
    """The numbers that programs of other forms have had in common."""

    sizes: frozenset[int]
    constants: frozenset[Number]


def _value(size: Product, extents: Sequence[int]) -> int:
    return size.factor * prod([extents[each] for each in size.extents])


def _usual(values: Sequence[int], units: Sequence[int], is_light: bool) -> list[int]:
    """Extents are all tuned for the same multiple of their values, since fusion compares sizes."""
    largest = max(value * unit for value, unit in zip(values, units, strict=True))
    target = max(power_of_two(largest), SMALLEST_USUAL if is_light else 1)
    return [value * target // largest for value in values]


def _bounds(values: Sequence[int], usual: Sequence[int], units: Sequence[int], is_light: bool) -> list[Bounds]:
    bounds = []
    for value, tuned, unit in zip(values, usual, units, strict=True):
        least = 2 if unit == 1 else 1  # no size that varies is ever 1
        if is_light:
            bounds.append(Bounds(least, max(4 * power_of_two(tuned), LIGHT_BOUND // unit)))
        else:
            bounds.append(Bounds(max(value // SHRINKAGE, least), 2 * power_of_two(tuned)))
    return bounds


def _work(program: Program, sizes: Sequence[Product]) -> Product:
    """The elements of the largest step that varies."""
    remaining = iter(sizes)
    steps = [(prod(shape), times(list(islice(remaining, len(shape))))) for _, _, _, shape, _ in program.steps]
    return max([each for each in steps if each[1].extents], default=(0, Product(0)))[1]


def _has_fixed_runs(program: Program, sizes: Sequence[Product]) -> list[bool]:
    """For each cut: whether its alignment, which follows from the sizes from its axis on, is the same at all."""
    remaining = iter(sizes)
    shapes = [list(islice(remaining, len(shape))) for _, _, _, shape, _ in program.steps]
    result = []
    for step, (op, operands, arg, _, _) in enumerate(program.steps):
        if op in (Op.SLICE, Op.UPDATE):
            part = shapes[step if op is Op.SLICE else operands[1]]
            result += [not times(part[cut.axis :]).extents for cut in arg]
    return result


class Template:
    def __init__(
        self,
        program: Program,
        samples: Sequence[Outline],
        familiar: Familiar | None = None,
        earlier: Template | None = None,
    ) -> None:
        """The samples have the form of `program`. The last is its own, and some size differs or is not `familiar`.

        `earlier` would have served the program, had it not tied too much.
        """
        products, values = guess(program, np.array([sample.sizes for sample in samples]), familiar and familiar.sizes)
        distinct = {each: place for place, each in enumerate(dict.fromkeys(products))}
        self._which = np.array([distinct[each] for each in products])
        # Each extent is read from an axis that is a multiple of it alone.
        least_multiples = {each.extents: each for each in sorted(distinct, reverse=True)}
        shown = [least_multiples[extent,] for extent in range(len(values))]
        self._shown_at, self._units = [products.index(each) for each in shown], [each.factor for each in shown]

        work = _work(program, products)
        self.is_light = _value(work, values) <= LIGHT_WORK
        self.extents = self._extents(values, earlier)
        if self.is_light:
            guard_at_most(_value(work, self.extents.sizes), 4 * LIGHT_WORK)
        self._sizes = [_value(each, self.extents.sizes) for each in distinct]
        self._points: BoundedCache[tuple[int, ...], Point] = BoundedCache(REMEMBERED_POINTS)

        # A constant that differs, such as the divisor of a mean, becomes a parameter.
        by_place = zip(*[sample.constants for sample in samples], strict=True)
        self._is_fixed = [each.count(each[-1]) == len(each) for each in by_place]
        self._constants = samples[-1].constants
        if familiar is not None:
            self._is_fixed = [constant in familiar.constants for constant in self._constants]
        self._aligns = np.min([sample.aligns for sample in samples], axis=0)
        self._aligns[~np.array(_has_fixed_runs(program, products), bool)] = 1
        self._like = replace(program)  # without its cached steps

        # Each of those parameters, by its place among the constants, with its place among the scalars.
        self._parameters: dict[int, int] = {}
        constants = scalars = 0
        for op in program.columns[0]:
            if op is Op.CONST and not self._is_fixed[constants]:
                self._parameters[constants] = scalars + len(self._parameters)
            constants += op is Op.CONST
            scalars += op is Op.SCALAR

    def _extents(self, values: Sequence[int], earlier: Template | None) -> Extents:
        """Those that mend a guess keep its tuning and its names, so that most kernels are the same again."""
        usual = _usual(values, self._units, self.is_light)
        numbers: list[int] = []
        if earlier is not None and earlier.is_light == self.is_light:
            tuned = np.maximum(earlier.sizes_at(earlier.extents.usual)[self._shown_at] // self._units, 1).tolist()
            # A size that was taken to be fixed, or equal to another, may have outgrown that tuning.
            bounds = _bounds(values, tuned, self._units, self.is_light)
            fits = [value <= each.high for value, each in zip(values, bounds, strict=True)]
            usual = np.where(fits, tuned, values).tolist()
            known = dict(zip(earlier._shown_at, earlier.extents.numbers, strict=True))
            unused = count(max(known.values()) + 1)
            numbers = [known[axis] if axis in known else next(unused) for axis in self._shown_at]
        return Extents(_bounds(values, usual, self._units, self.is_light), values, usual, numbers)

    def program(self) -> Program:
        sizes = [self._sizes[place] for place in self._which.tolist()]
        return put_together(self._like, sizes, self._constants, self._aligns.tolist(), self._parameters)

    def _values(self, outline: Outline) -> tuple[int, ...]:
        return tuple((outline.sizes[self._shown_at] // self._units).tolist())

    def describes(self, outline: Outline, point: Point | None = None) -> bool:
        """Whether this is the program with that outline at some extents, within its bounds or not."""
        if not np.array_equal(self.sizes_at(point or Point(self.extents, self._values(outline))), outline.sizes):
            return False
        if list(compress(outline.constants, self._is_fixed)) != list(compress(self._constants, self._is_fixed)):
            return False
        return not np.any(outline.aligns % self._aligns)

    def has_room_for(self, outline: Outline) -> bool:
        """Whether the sizes that stand for its extents are within the bounds, and pass the guards."""
        return self.extents.point(self._values(outline)) is not None

    def match(self, outline: Outline) -> Point | None:
        """Those extents, if the plan serves them."""
        values = self._values(outline)
        point = self._points.get(values) or self.extents.point(values)
        if point is None or not self.describes(outline, point):
            return None
        self._points.put(values, point)
        return point

    def sizes_at(self, point: Point) -> NDArray[np.int64]:
        return np.array([point[size] for size in self._sizes], np.int64).take(self._which)

    def program_at(self, point: Point, constants: Sequence[Number], aligns: Sequence[int]) -> Program:
        """The program that `match` gave the point for."""
        return put_together(self._like, self.sizes_at(point).tolist(), constants, aligns)

    def scalars(self, given: Sequence[Number], constants: Sequence[Number]) -> tuple[Number, ...]:
        """The plan's, from those of a program that matches and its constants."""
        scalars = list(given)
        for constant, place in self._parameters.items():
            scalars.insert(place, constants[constant])
        return tuple(scalars)
