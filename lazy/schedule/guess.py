"""Guesses which sizes of a program vary, and how they depend on each other, from a few programs of its form.

    step             in two samples                the guess
    x                (4, 10, 32)   (4, 25, 32)     (4, n, 32)
    RESHAPE(x)       (40, 32)      (100, 32)       (4 * n, 32)
    x, padded        (4, 12, 32)   (4, 27, 32)     (4, m, 32)

Only products are followed, since a reshape needs them to cancel its divisions. Any other size is an extent of its own.

Nothing rests on the guess: a plan serves only the programs that equal it at some extents. A guess that ties too much
costs another plan, and one that ties too little costs speed.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterator, Sequence
from itertools import accumulate, count, pairwise
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lazygrad.graph.program import Program
from lazygrad.ops.primitives import ELEMENTWISE, Op, name_operands

UNIT = 16  # a size that has always been a multiple of this is taken to stay one, which keeps its vector loads

Axes = Sequence[int]  # places among the sizes of an outline


class Product(NamedTuple):
    factor: int
    extents: tuple[int, ...] = ()  # by their numbers, in order


def times(products: Sequence[Product]) -> Product:
    extents = [extent for each in products for extent in each.extents]
    return Product(prod([each.factor for each in products]), tuple(sorted(extents)))


class _Axes:
    """The axes of all steps, in classes whose sizes the shape rules make equal."""

    def __init__(self, program: Program, samples: NDArray[np.int64], familiar: Container[int] | None) -> None:
        self.values: list[tuple[int, ...]] = list(zip(*samples.tolist(), strict=True))  # of each axis, in each sample
        self.changes = [
            len(set(each)) > 1 or (familiar is not None and each[-1] not in familiar) for each in self.values
        ]
        self._parent = list(range(len(self.values)))
        self.equal_products: list[tuple[Axes, Axes]] = []
        # An axis, those that its size follows from, and whether it does so only after rounding.
        self.follows: list[tuple[int, Axes, bool]] = []
        starts = list(accumulate([len(step[3]) for step in program.steps], initial=0))
        self._of = [range(start, end) for start, end in pairwise(starts)]
        # After the shapes, an outline has one size for each check and each window.
        others = [number for number, step in enumerate(program.steps) if step[0] in (Op.CHECK, Op.WINDOW)]
        self._other_of = dict(zip(others, count(starts[-1])))
        for number in range(len(program.steps)):
            self._add(program, number)

    def find(self, axis: int) -> int:
        """The first axis of its class."""
        while self._parent[axis] != axis:
            self._parent[axis] = axis = self._parent[self._parent[axis]]
        return axis

    def _tie(self, ours: Axes, theirs: Axes) -> None:
        """From the last axis on, as in a broadcast."""
        for a, b in zip(reversed(ours), reversed(theirs), strict=False):
            if self.values[a] == self.values[b] and self.values[a][-1] > 1:
                first, second = sorted((self.find(a), self.find(b)))
                self._parent[second] = first

    def _tie_all_but(self, ours: Axes, theirs: Axes, axes: Sequence[int]) -> None:
        kept = [axis for axis in range(len(theirs)) if axis not in axes]
        self._tie([ours[axis] for axis in kept], [theirs[axis] for axis in kept])

    def _add(self, program: Program, number: int) -> None:
        op, operands, arg, _, _ = program.steps[number]
        own, srcs = self._of[number], [self._of[operand] for operand in operands]
        if op in ELEMENTWISE or op in (Op.EXPAND, Op.FLIP, Op.REDUCE, Op.SCAN, Op.SORT):
            for src in srcs:
                self._tie(own, src)
        elif op is Op.PERMUTE:
            self._tie(own, [srcs[0][axis] for axis in arg])
        elif op is Op.RESHAPE:
            self._add_reshape(own, srcs[0])
        elif op is Op.WINDOW:
            self._tie_all_but(own, srcs[0], [arg.axis])
            if not self.changes[self._other_of[number]]:  # a step that changes is chosen to give so many windows
                self.follows.append((own[arg.axis], [srcs[0][arg.axis]], arg.step > 1))
        elif op in (Op.SLICE, Op.UPDATE):
            whole, part = (srcs[0], own) if op is Op.SLICE else (own, srcs[1])
            self._tie_all_but(whole, part, [cut.axis for cut in arg])
            if op is Op.UPDATE:
                self._tie(own, srcs[0])
            for cut in arg:
                ours, theirs = own[cut.axis], srcs[0 if op is Op.SLICE else 1][cut.axis]
                amounts = {a - b for a, b in zip(self.values[ours], self.values[theirs], strict=True)}
                is_padding = op is Op.UPDATE and program.steps[operands[0]][0] is Op.EXPAND
                if cut.stays or (is_padding and len(amounts) == 1) or self.changes[ours]:
                    self.follows.append((ours, [theirs], cut.stays))
        elif op is Op.GATHER:
            self._tie_all_but(own, srcs[0], [arg])
            self._tie(own, srcs[1])
        elif op is Op.SCATTER:
            self._tie(own, srcs[0])
            self._tie(srcs[1], srcs[2])
            self._tie_all_but(own, srcs[2], [arg.axis])
        elif op is Op.ATTENTION:
            q, k, v, *_ = name_operands(srcs, arg)
            self._tie(k[:3], v[:3])
            self._tie([q[0], *own[:3]], [k[0], *q[:2], k[2] if arg.part in ("dk", "dv") else q[2]])

    def _add_reshape(self, ours: Axes, theirs: Axes) -> None:
        for left, right in self._runs(ours, theirs):
            if len(left) == len(right) == 1:
                self._tie(left, right)
            else:
                self.equal_products.append((left, right))
                changing = [axis for axis in left if self.changes[axis]]
                self.follows += [(axis, right, False) for axis in changing or [max(left, key=self.values.__getitem__)]]

    def _runs(self, ours: Axes, theirs: Axes) -> Iterator[tuple[Axes, Axes]]:
        """The shortest runs of axes that have equal products in every sample."""
        rests = [[axis for axis in reversed(axes) if self.values[axis][-1] > 1] for axes in (ours, theirs)]
        runs: list[list[int]] = [[], []]
        totals = [[1] * len(self.values[0])] * 2 if self.values else []
        while rests[0] or rests[1]:
            side = 0 if rests[0] and (totals[0] <= totals[1] or not rests[1]) else 1
            runs[side].append(rests[side].pop())
            totals[side] = [a * b for a, b in zip(totals[side], self.values[runs[side][-1]], strict=True)]
            if totals[0] == totals[1]:
                yield runs[0], runs[1]
                runs = [[], []]


def _origins(axes: _Axes) -> dict[int, int | None]:
    """For each class that varies: the last class, of those that its size follows from, whose size was rounded.

    Two classes of one origin share an extent if they are equal in every sample. For others that may be chance, as
    may be a rounded size that has yet to change.
    """
    classes = {axes.find(axis) for axis in range(len(axes.values))}
    origins: dict[int, int | None] = {each: None for each in classes if axes.changes[each]}
    derived = set()
    for axis, sources, is_rounded in axes.follows:
        own, varying = axes.find(axis), [each for each in map(axes.find, sources) if each in origins]
        if varying and own > max(varying) and own not in derived and axes.values[own][-1] > 1:
            derived.add(own)
            origins[own] = own if is_rounded else origins[varying[-1]]
    return origins


def _solve(a: Product, b: Product) -> tuple[int, Product] | None:
    """An extent, and what it must be for two products to be equal."""
    ours, theirs = Counter(a.extents), Counter(b.extents)
    a, b = a._replace(extents=tuple((ours - theirs).elements())), b._replace(extents=tuple((theirs - ours).elements()))
    for one, other in ((a, b), (b, a)):
        if len(one.extents) == 1 and other.extents and other.factor % one.factor == 0:
            return one.extents[0], Product(other.factor // one.factor, other.extents)
    return None


def guess(
    program: Program, samples: NDArray[np.int64], familiar: Container[int] | None
) -> tuple[list[Product], list[int]]:
    """Each size of the program's outline, and the value there of each extent. Its own sizes are the last sample.

    If `familiar` is given, any other size is taken to vary too.
    """
    axes = _Axes(program, samples, familiar)
    numbers: dict[tuple[int | None, tuple[int, ...]], int] = {}
    extent_of = {
        each: numbers.setdefault((origin, axes.values[each]), len(numbers))
        for each, origin in sorted(_origins(axes).items())
    }
    products = [Product(1, (extent,)) for extent in range(len(numbers))]

    def size(axis: int) -> Product:
        extent = extent_of.get(axes.find(axis))
        return Product(axes.values[axis][-1]) if extent is None else products[extent]

    def substitute(extent: int, value: Product) -> None:
        for i, (factor, extents) in enumerate(products):
            if extent in extents:
                products[i] = times(
                    [Product(factor), *(value if each == extent else Product(1, (each,)) for each in extents)]
                )

    for ours, theirs in axes.equal_products:
        if solution := _solve(times(list(map(size, ours))), times(list(map(size, theirs)))):
            substitute(*solution)
    values: list[int] = []
    for extent, (origin, sampled) in enumerate(numbers):
        if any(extent in each.extents for each in products):
            is_aligned = origin is None and len(set(sampled)) > 1 and not any(value % UNIT for value in sampled)
            unit = UNIT if is_aligned else 1
            substitute(extent, Product(unit, (len(values),)))
            values.append(sampled[-1] // unit)
    return list(map(size, range(len(axes.values)))), values
