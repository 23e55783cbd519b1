"""Tells which sizes vary in a program of a new form, from earlier programs that are made of the same ops.

A recurrent layer adds steps for each token, so every length has a form of its own, and must be scheduled. But if each
gets a general plan at once, its kernels have the source of the last one's, and nothing is compiled.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Hashable

from lazygrad.graph.program import Program
from lazygrad.ops.primitives import Op
from lazygrad.runtime.gpu.runner import PlanRunner
from lazygrad.schedule.outline import Outline
from lazygrad.schedule.template import Familiar

FEWEST_STEPS = 100  # shorter programs of the same ops may well have nothing to do with each other
WITNESSES = 2  # earlier programs


def kinship(program: Program) -> Hashable | None:
    ops, _, shapes, dtypes = program.columns
    return frozenset(zip(ops, dtypes, map(len, shapes), strict=True)) if len(ops) >= FEWEST_STEPS else None


class Kin:
    def __init__(self) -> None:
        self._earlier: deque[Familiar] = deque(maxlen=WITNESSES)
        self.patience = 1  # how many times as long as usual sizes must wait for a static plan
        self.last_static: weakref.ref[PlanRunner] | None = None  # the last one's plan, if it was static

    def add(self, outline: Outline, static: weakref.ref[PlanRunner] | None) -> None:
        self.last_static = static
        self._earlier.append(Familiar(frozenset([0, 1, *outline.sizes.tolist()]), frozenset(outline.constants)))

    def familiar(self, program: Program, outline: Outline) -> Familiar | None:
        """The numbers that have stayed, if this seems to be the same model, and has other sizes too."""
        if len(self._earlier) < WITNESSES:
            return None
        sizes, constants = (frozenset.intersection(*each) for each in zip(*self._earlier, strict=True))
        inputs = [shape for op, _, _, shape, _ in program.steps if op is Op.BUFFER]
        is_same_model = 2 * sum(map(sizes.issuperset, inputs)) > len(inputs)
        return Familiar(sizes, constants) if is_same_model and not sizes.issuperset(outline.sizes.tolist()) else None
