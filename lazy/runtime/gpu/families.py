"""Chooses between a static plan and a general one, for a program that has no static plan yet.

A *family* is the programs that differ only in their sizes. With a batch of 4:

    length   50        37             90, 12, 61, ...     64, 64, 64, ...
    plan     static    a general one  the same            the same, and soon a static one
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from lazygrad.graph.cache import BoundedCache
from lazygrad.graph.program import Program
from lazygrad.graph.sizes import Point
from lazygrad.ops.dtypes import Number
from lazygrad.runtime.backend import PLAN_CACHE_STEPS, Buffer, Executable
from lazygrad.runtime.gpu.kin import Kin, kinship
from lazygrad.runtime.gpu.resizing import ResizingRunner
from lazygrad.runtime.gpu.runner import PlanRunner
from lazygrad.schedule.outline import Outline, take_apart
from lazygrad.schedule.plan import Plan
from lazygrad.schedule.template import Template

if TYPE_CHECKING:
    from lazygrad.runtime.gpu.launcher import KernelBackend

MOST_SAMPLES, MOST_PLANS = 8, 8  # in a family
MOST_KIN = 256

# When sizes earn a static plan. Each that has been given makes the next wait as long again.
IN_A_ROW, HEAVY_IN_A_ROW = 16, 3  # runs. Heavy work repays a compiler sooner
OFTEN, SHARE = 64, 16  # or so many runs, if they are one in so many


def _has_stayed(plan: weakref.ref[PlanRunner] | None) -> bool:
    """Whether a plan has run for long. Then whatever takes the place of its fixed sizes may well stay too."""
    runner = plan() if plan else None
    if runner is None:
        return False
    is_heavy = not isinstance(runner, ResizingRunner) and runner.is_heavy
    return runner.runs >= (HEAVY_IN_A_ROW if is_heavy else IN_A_ROW)


class _General:
    def __init__(self, template: Template, plan: Plan, backend: KernelBackend) -> None:
        self.template, self.plan, self.runner = template, plan, ResizingRunner(backend, plan)
        self._counts: dict[tuple[int, ...], int] = {}  # of the recent runs, by their extents
        self._last: tuple[int, ...] = ()
        self._recent = self._in_a_row = 0

    def note_run(self, extents: tuple[int, ...], patience: int) -> None:
        if self._recent >= SHARE * OFTEN * patience:
            self._counts, self._recent = {}, 0
        self._counts[extents] = self._counts.get(extents, 0) + 1
        self._recent += 1
        self._last, self._in_a_row = extents, self._in_a_row + 1 if extents == self._last else 1

    def keeps_coming(self, extents: tuple[int, ...], patience: int) -> bool:
        in_a_row = self._in_a_row + 1 if extents == self._last else 1
        enough = IN_A_ROW if self.template.is_light else HEAVY_IN_A_ROW
        return in_a_row >= enough * patience or self._counts.get(extents, 0) >= OFTEN * patience


class _Family:
    def __init__(self, kin: Kin) -> None:
        self.kin = kin
        self.samples: deque[Outline] = deque(maxlen=MOST_SAMPLES)  # those for which a plan was made
        self.plans: list[_General] = []  # in the order in which they are tried
        self.newest: weakref.ref[PlanRunner] | None = None  # the last plan that was made for a sample

    def find(self, outline: Outline) -> tuple[_General, Point] | None:
        for general in self.plans:
            if point := general.template.match(outline):
                return general, point
        return None

    def nearest(self, outline: Outline) -> Template | None:
        """For sizes that no plan serves: the template with the most extents, of those that failed only as a guess."""
        return next((each.template for each in reversed(self.plans) if each.template.has_room_for(outline)), None)

    def starts_anew(self, outline: Outline) -> bool:
        """Whether sizes that stayed for long have changed, as in a sweep over models. The samples then say nothing."""
        return _has_stayed(self.newest) and not any(general.template.describes(outline) for general in self.plans)

    def has_other_sizes(self, outline: Outline) -> bool:
        return any(not np.array_equal(sample.sizes, outline.sizes) for sample in self.samples)

    def add(self, general: _General) -> None:
        """Fewer extents make better kernels. Among equals the newest comes first, so that few are in use at a time."""
        self.plans = sorted([general, *self.plans][:MOST_PLANS], key=lambda each: len(each.template.extents.sizes))


class _Sized(Executable):
    """A general plan at the sizes of one program."""

    is_general = True

    def __init__(
        self, backend: KernelBackend, family: _Family, general: _General, point: Point, outline: Outline
    ) -> None:
        self._backend, self._family, self._general, self._point = backend, family, general, point
        self._constants, self._aligns = outline.constants, outline.aligns
        self._given: Sequence[Number] | None = None
        self._scalars: tuple[Number, ...] = ()
        self.outputs, self.overwrites = general.runner.outputs, general.runner.overwrites

    def run(self, inputs: Sequence[Buffer], scalars: Sequence[Number], reads: Sequence[int] = ()) -> list[Buffer]:
        general = self._general
        general.note_run(self._point.extents, self._family.kin.patience)
        # A replay passes the same tuple each time, and the runner packs its parameters only for a new one.
        if scalars is not self._given or not isinstance(scalars, tuple):
            self._given, self._scalars = scalars, general.template.scalars(scalars, self._constants)
        return general.runner.run_at(self._point, inputs, self._scalars, reads)

    def renewed(self) -> Executable:
        if not self._general.keeps_coming(self._point.extents, self._family.kin.patience):
            return self
        program = self._general.template.program_at(self._point, self._constants, self._aligns.tolist())
        return self._backend.executable(program)


class Families:
    def __init__(self, backend: KernelBackend) -> None:
        self._backend = backend
        self._families: BoundedCache[Hashable, _Family] = BoundedCache(PLAN_CACHE_STEPS)
        self._kin: BoundedCache[Hashable, Kin] = BoundedCache(MOST_KIN)

    def _kin_of(self, program: Program) -> Kin:
        key = kinship(program)
        kin = self._kin.get(key) or Kin()
        if key is not None:
            self._kin.put(key, kin)
        return kin

    def _template(self, program: Program, outline: Outline, family: _Family) -> Template | None:
        """For a program that no plan serves, if its sizes seem to vary."""
        if family.samples:
            varies = family.has_other_sizes(outline) and not family.starts_anew(outline)
            return Template(program, [*family.samples, outline], earlier=family.nearest(outline)) if varies else None
        familiar = None if _has_stayed(family.kin.last_static) else family.kin.familiar(program, outline)
        return familiar and Template(program, [outline], familiar)

    def _schedule(self, program: Program, outline: Outline, family: _Family) -> tuple[Template, Plan] | None:
        template = self._template(program, outline, family)
        try:
            return None if template is None else (template, self._backend.schedule(template.program()))
        except RuntimeError:  # such as sizes that must be equal, and are not in the guess
            return None

    def next_plan(self, program: Program) -> Plan | None:
        """The general plan that `executable` would run, if it would run one."""
        form, outline = take_apart(program)
        family = self._families.get(form) or _Family(self._kin_of(program))
        if found := family.find(outline):
            general, point = found
            return None if general.keeps_coming(point.extents, family.kin.patience) else general.plan
        made = self._schedule(program, outline, family)
        return made and made[1]

    def executable(self, program: Program) -> Executable:
        form, outline = take_apart(program)
        family = self._families.get(form) or _Family(self._kin_of(program))
        if found := family.find(outline):
            general, point = found
            if not general.keeps_coming(point.extents, family.kin.patience):
                return _Sized(self._backend, family, general, point, outline)
            runner = PlanRunner(self._backend, self._backend.schedule(program))
            family.kin.patience += 1
            return runner
        runner, executable = self._new_plan(program, outline, family)
        if not family.samples:
            family.kin.add(outline, None if executable.is_general else weakref.ref(runner))
        elif not executable.is_general and _has_stayed(family.newest):
            family.samples.clear()
        family.samples.append(outline)
        family.newest, steps = weakref.ref(runner), len(program.arities) + 100
        self._families.put(form, family, steps + sum(steps + general.runner.weight for general in family.plans))
        return executable

    def _new_plan(self, program: Program, outline: Outline, family: _Family) -> tuple[PlanRunner, Executable]:
        if made := self._schedule(program, outline, family):
            general = _General(*made, self._backend)
            if point := general.template.match(outline):
                family.add(general)
                return general.runner, _Sized(self._backend, family, general, point, outline)
        runner = PlanRunner(self._backend, self._backend.schedule(program))
        return runner, runner
