"""How the threads of a reduce kernel share its rows.

Neighbouring threads must load neighbouring elements. So if a row is contiguous, neighbours share a row, and if it
is not, neighbours take different rows and the lanes of one row lie far apart.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from lazygrad.codegen.axes import reduced_index, reduced_length
from lazygrad.codegen.index import ceil_div, power_of_two
from lazygrad.codegen.precision import working_dtype
from lazygrad.codegen.spec import Geometry
from lazygrad.codegen.target import WORD, Limits
from lazygrad.graph.node import Node
from lazygrad.graph.sizes import usual, varies
from lazygrad.schedule.group import Group
from lazygrad.schedule.probe import InMemory, runs_along_second

SMALL_WORKGROUP, USUAL_WORKGROUP, LARGE_WORKGROUP = 128, 256, 1024  # threads
THREADS_PER_UNIT = 512  # that it takes to fill the device
SHARED_BYTES = 5  # for each partial result that leaves a subgroup: a word, and a share of the later rounds'
COALESCED = 8  # neighbouring threads that should load side by side
FEW_COLUMNS = 8  # for each lane; with fewer, combining the lanes' results outweighs the loads

MOST_COLUMNS, USUAL_COLUMNS = 32, 24  # in a lane's registers
LONG_KERNEL = 64  # nodes


class _Unrolling(NamedTuple):
    """How many elements a thread may have in straight-line code."""

    without_a_loop: int
    in_an_iteration: int


_GENEROUS, _SPARING = _Unrolling(64, 16), _Unrolling(8, 4)


def runs_along_columns(reduction: Node, in_memory: InMemory) -> bool:
    """Whether the rows of a reduction are closer to contiguous than its columns are."""
    sizes = (reduction.size // reduction.arg.parts, reduced_length(reduction))
    return runs_along_second(reduction.srcs[0], partial(reduced_index, reduction), sizes, in_memory)


def partial_words(reduction: Node, limits: Limits) -> int:
    """The words in one partial result. An argmax or argmin carries a position beside its value."""
    words = working_dtype(reduction, reduction.srcs[0].dtype, limits).itemsize // WORD
    return words + 1 if reduction.arg.kind in ("argmax", "argmin") else words


class _Chooser:
    def __init__(self, group: Group, limits: Limits) -> None:
        self.group, self.limits = group, limits
        self.rows, self.columns = usual(group.rows), usual(group.columns)
        self.full_device = limits.units * THREADS_PER_UNIT
        self.partials = sum(partial_words(node, limits) for node in group.reductions)

    def fits_shared_memory(self, threads: int, rows_each: int, stride: int) -> bool:
        lanes_in_subgroup = max(self.limits.subgroup // stride, 1)
        return SHARED_BYTES * self.partials * rows_each * threads // lanes_in_subgroup <= self.limits.shared_bytes

    def wants_more_lanes(self, lanes: int) -> bool:
        if lanes < COALESCED:
            return True
        threads = self.rows * lanes
        # Within a subgroup more lanes cost only a shuffle, so they are taken until the device is full four times over.
        if lanes < self.limits.subgroup and threads < 4 * self.full_device:
            return True
        # Beyond it they cost a barrier, which pays only if the device would be less than an eighth full.
        return self.columns > FEW_COLUMNS * lanes and 8 * threads < self.full_device

    def for_contiguous_rows(self) -> Geometry:
        columns, limits = self.columns, self.limits
        width = 4 if self.group.columns % 4 == 0 else 1
        may_be_large = limits.unroll and self.fits_shared_memory(LARGE_WORKGROUP, rows_each=1, stride=1)
        most = min(limits.threads, LARGE_WORKGROUP if may_be_large else USUAL_WORKGROUP)
        lanes = min(power_of_two(ceil_div(columns, USUAL_COLUMNS)), most)
        while 2 * lanes <= min(columns // width, most) and self.wants_more_lanes(lanes):
            lanes *= 2
        threads = max(lanes, min(SMALL_WORKGROUP, most))
        return self.geometry(threads, lanes, stride=1, rows_each=1, width=width)

    def for_strided_rows(self) -> Geometry:
        rows, columns = self.rows, self.columns
        threads = min(USUAL_WORKGROUP, self.limits.threads)
        # Four neighbouring rows are one vector.
        rows_each = (
            4 if self.group.rows % 4 == 0 and self.fits_shared_memory(threads, rows_each=4, stride=threads) else 1
        )
        slots = ceil_div(rows, rows_each)
        to_fill_device = power_of_two(ceil_div(self.full_device, slots))
        to_keep_four_columns_each = power_of_two(columns // 4)
        to_stay_coalesced = threads // min(COALESCED, power_of_two(slots))
        lanes = min(to_fill_device, to_keep_four_columns_each, to_stay_coalesced)
        return self.geometry(threads, lanes, stride=threads // lanes, rows_each=rows_each, width=1)

    def geometry(self, threads: int, lanes: int, stride: int, rows_each: int, width: int) -> Geometry:
        """A row gets a loop if a lane's share of it would take too many registers, or too much code."""
        allowed = _GENEROUS if self.limits.unroll and len(self.group.nodes) < LONG_KERNEL else _SPARING
        columns_each = ceil_div(self.columns, lanes * width) * width
        is_looped = columns_each > MOST_COLUMNS or columns_each * rows_each > allowed.without_a_loop
        unroll = max(1, allowed.in_an_iteration // (width * rows_each))
        if not varies(self.group.columns):
            return Geometry(threads, lanes, stride, rows_each, width, is_looped, unroll)
        # Unrolled forms save the later passes their loads. They must need no shared memory of their own.
        steps, stays_in_subgroup = columns_each // width, lanes * stride <= self.limits.subgroup
        has_passes = len(self.group.reductions) > 1 or any(member.per_column for member in self.group.outputs)
        held_steps = self.held_steps(steps) if has_passes and stays_in_subgroup and not is_looped else ()
        # An iteration that overhangs the row is wasted, so they are kept short.
        return Geometry(threads, lanes, stride, rows_each, width, True, min(unroll, ceil_div(steps, 2)), held_steps)

    def held_steps(self, most: int) -> tuple[int, ...]:
        """A step beyond the row's end costs as much as any other, so the longer rows have forms that fit closely."""
        if not self.limits.unroll:
            return (most,)
        return tuple(sorted({ceil_div(most * eighths, 8) for eighths in range(4, 9)}))


def choose_geometry(group: Group, limits: Limits) -> Geometry:
    chooser = _Chooser(group, limits)
    if runs_along_columns(group.reductions[0], group.inputs):
        return chooser.for_contiguous_rows()
    return chooser.for_strided_rows()
