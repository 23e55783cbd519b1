"""The tile shapes of the matmul skeleton, and the rule that picks one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from lazygrad.codegen.index import ceil_div
from lazygrad.codegen.spec import Tile
from lazygrad.codegen.target import SUBGROUP, WARPGROUP, Limits, MatrixUnit
from lazygrad.ops.dtypes import DType
from lazygrad.ops.shapes import Shape

# A product is tiled if it has this many terms, and its result is not too thin to share its operands.
FEWEST_TERMS = 4
FULL_SIDE = 16
THIN_SIDE, LONG_SIDE = 2, 64  # a thinner result will do if it is long

MOST_FLOAT64_SUMS = 16  # for one thread, since each takes two registers

# Splitting the sum.
SHORT_SUM = 1024
LONGEST_SUM = 16_384  # a longer running total in float32 loses accuracy
SHORTEST_PART = 64
SPLITS = (2, 3, 4, 5, 7, 11, 16, 24, 32, 64, 128)  # those that are tried, as multiples of the fewest parts
FEW_ROWS, LARGE_MATRIX = 256, 1 << 19

# The cost model, whose unit is a multiply-add. A workgroup's start and end take as long as its "overhead" in terms.
PARTIAL_RESULT_COST, LAUNCH_COST = 55, 600_000
# On tensor cores with NVIDIA's layout, whose loads run several steps ahead.
PIPELINE_OVERHEAD = 128
BUSY_THREADS = 256  # that a unit needs to hide its waits
IDLE_TAIL, WARPGROUP_IDLE_TAIL = 0.6, 0.25  # waves at the end, in which the device is part idle
# On the others, and without any.
MORE_UNITS = 1.035  # their count is a guess, so a few workgroups more make no wave
WORKING_THREADS = 128  # that a unit runs at one time
STEP_COST = 100_000  # at least, since each waits for memory


class _Habits(NamedTuple):
    """Of one kind of kernel. Two workgroups on a unit hide each other's waits, if both fit its shared memory."""

    overhead: int
    lone_overhead: int  # where they do not
    odd_one_out: float  # the time of a workgroup that is left without a second


_PLAIN, _OPAQUE = _Habits(32, 112, 1.15), _Habits(208, 256, 1.5)


class Problem(NamedTuple):
    sizes: Shape  # (batch, m, n, k)
    along_k: tuple[bool, ...]  # for each operand: whether its memory is contiguous along the sum
    narrow: DType | None = None  # the 16-bit dtype that holds both operands, if one does
    in_float64: bool = False


class Tiling(NamedTuple):
    tile: Tile
    parts: int  # above 1, the sum is split, and a second kernel adds up the parts


# Each with its speed on a full device, as a share of a good one without tensor cores.
TILES = {
    Tile(128, 128, 16, 8, 8, buffers=2): 1.03,
    Tile(96, 128, 16, 12, 8): 1.0,
    Tile(64, 128, 16, 8, 8): 0.97,
    Tile(128, 64, 16, 8, 8): 0.96,
    Tile(64, 64, 16, 8, 8): 0.87,
    Tile(64, 64, 16, 4, 4): 0.7,
    Tile(32, 32, 16, 4, 4): 0.55,
    Tile(16, 64, 16, 4, 4): 0.5,
    Tile(64, 16, 16, 4, 4): 0.5,
    Tile(256, 192, 64, 2, 48, buffers=4, matrix_threads=WARPGROUP): 15.0,
    Tile(192, 192, 64, 2, 48, buffers=4, matrix_threads=WARPGROUP): 14.0,
    Tile(128, 256, 64, 2, 64, buffers=4, matrix_threads=WARPGROUP): 14.0,
    Tile(128, 128, 64, 2, 32, buffers=3, matrix_threads=WARPGROUP): 12.0,
    Tile(128, 128, 64, 8, 16, buffers=3, matrix_threads=SUBGROUP): 7.5,
    Tile(128, 128, 32, 8, 16, buffers=4, matrix_threads=SUBGROUP): 7.2,
    Tile(128, 64, 32, 8, 8, buffers=4, matrix_threads=SUBGROUP): 5.0,
    Tile(64, 64, 32, 4, 8, buffers=4, matrix_threads=SUBGROUP): 3.8,
    Tile(32, 64, 64, 4, 4, buffers=4, matrix_threads=SUBGROUP): 2.2,
}
# The same for any `MatrixUnit`. The large ones wait for the cache, so their speed follows their area over their sides.
# The speeds of the three smallest are estimates.
OPAQUE_TILES = {
    Tile(192, 192, 32, 64, 48): 7.05,
    Tile(192, 128, 64, 48, 64): 7.05,
    Tile(128, 192, 64, 64, 48): 7.0,
    Tile(128, 128, 32, 64, 64): 6.6,
    Tile(128, 128, 64, 64, 32): 5.95,
    Tile(128, 64, 32, 64, 32): 5.2,
    Tile(64, 128, 32, 32, 64): 5.2,
    Tile(64, 64, 64, 32, 32): 3.9,
    Tile(64, 64, 32, 32, 32): 3.4,
    Tile(32, 64, 64, 16, 32): 1.9,
    Tile(32, 32, 32, 16, 16): 1.3,
}
SUMS_PER_LANE = 4  # a thread has registers for this many sums times its subgroup's width: 128 in a subgroup of 32


def is_worth_tiling(sizes: Shape) -> bool:
    """Whether a product of (batch, m, n, k) reuses its operands enough to stage them in shared memory."""
    _, m, n, k = sizes
    short, long = min(m, n), max(m, n)
    is_wide_enough = short >= FULL_SIDE or (short >= THIN_SIDE and long >= LONG_SIDE)
    return k >= FEWEST_TERMS and is_wide_enough


def _pipelined_terms(tile: Tile, groups: int, terms: int, limits: Limits) -> float:
    """The time that the device takes for `groups` workgroups, in terms of one of them at its full speed."""
    terms += PIPELINE_OVERHEAD
    if tile.matrix_threads == WARPGROUP:  # one workgroup can keep a unit busy, so they go in whole waves
        return terms * (ceil_div(groups, limits.units) + WARPGROUP_IDLE_TAIL)
    to_be_busy = BUSY_THREADS / tile.threads  # workgroups on one unit
    return terms * max(groups / limits.units + IDLE_TAIL * math.sqrt(to_be_busy), to_be_busy)


def _staged_terms(tile: Tile, groups: int, terms: int, limits: Limits) -> float:
    """The same for a kernel that fetches one step ahead."""
    habits, each = _OPAQUE if tile.unit else _PLAIN, math.ceil(groups / limits.units / MORE_UNITS)
    if tile.runs_alone:
        return (terms + habits.lone_overhead) * each
    pairs, odd = divmod(each, 2)
    return (terms + habits.overhead) * max(2 * pairs + odd * habits.odd_one_out, WORKING_THREADS / tile.threads)


def _cost(tiling: Tiling, sizes: Shape, limits: Limits) -> float:
    """Roughly the time that a tiling takes, in multiply-adds of one unit."""
    (tile, parts), (batch, m, n, k) = tiling, sizes
    groups, steps = batch * ceil_div(m, tile.m) * ceil_div(n, tile.n) * parts, ceil_div(k, parts * tile.depth)
    terms = (_pipelined_terms if tile.matrix_threads else _staged_terms)(tile, groups, steps * tile.depth, limits)
    speed = OPAQUE_TILES[tile._replace(unit=None)] if tile.unit else TILES[tile]
    cost = tile.m * tile.n * terms / speed
    if not tile.matrix_threads:
        cost = max(cost, steps * STEP_COST)
    if parts > 1:  # a second kernel adds them up
        cost += PARTIAL_RESULT_COST * parts * batch * m * n / limits.units + LAUNCH_COST
    return cost


def _part_counts(sizes: Shape) -> list[int]:
    """A short sum keeps its epilogue, unless a few rows meet a large matrix and could not fill the device otherwise."""
    _, m, n, k = sizes
    is_few_rows_by_large_matrix = min(m, n) <= FEW_ROWS and max(m, n) * k >= LARGE_MATRIX
    if k <= SHORT_SUM and not is_few_rows_by_large_matrix:
        return [1]
    fewest = ceil_div(k, LONGEST_SUM)
    return [fewest, *(fewest * split for split in SPLITS if fewest * split * SHORTEST_PART <= k)]


def _fits(tile: Tile, problem: Problem, limits: Limits) -> bool:
    if tile.threads > limits.threads:
        return False
    if problem.in_float64:
        has_registers = tile.matrix_threads == 0 and tile.rows * tile.columns <= MOST_FLOAT64_SUMS
        return has_registers and 2 * tile.shared_bytes <= limits.shared_bytes
    if problem.narrow is not None and limits.matrix_bytes > 0:
        return 0 < tile.matrix_threads <= limits.matrix_threads and tile.shared_bytes <= limits.matrix_bytes
    return tile.matrix_threads == 0 and tile.shared_bytes <= limits.shared_bytes


def _suits(tile: Tile, unit: MatrixUnit) -> bool:
    """Whether a subgroup's block is whole fragments, fits its registers, and has a vector for each thread in a band."""
    is_whole = tile.rows % unit.m == 0 and tile.columns % unit.n == 0 and tile.depth % unit.k == 0
    has_registers = tile.rows * tile.columns <= SUMS_PER_LANE * unit.threads**2
    return is_whole and has_registers and unit.m * tile.columns % (4 * unit.threads) == 0


def _opaque_tiles(problem: Problem, limits: Limits) -> list[Tile]:
    unit = limits.matrix_unit
    if unit is None or not limits.has_tensor_cores_for(problem.narrow):
        return []
    tiles = [tile._replace(unit=unit) for tile in OPAQUE_TILES if _suits(tile, unit)]
    return [tile for tile in tiles if tile.threads <= limits.threads and tile.shared_bytes <= limits.shared_bytes]


@lru_cache(maxsize=256)
def candidates(problem: Problem, limits: Limits) -> Sequence[Tiling]:
    """The tilings that fit the device, most promising first."""
    tiles = _opaque_tiles(problem, limits) or [tile for tile in TILES if _fits(tile, problem, limits)]
    counts = _part_counts(problem.sizes)
    tilings = [Tiling(tile, parts) for tile in tiles for parts in counts]
    return sorted(tilings, key=lambda tiling: _cost(tiling, problem.sizes, limits))
