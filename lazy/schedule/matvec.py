"""Chooses which products take the matvec skeleton, and how its threads share the matrix.

    the product, in float32, on a large GPU       its teams
    8 rows of 768 terms                           32 lanes a team, so 8 teams in a workgroup of 256 threads
    times a matrix of 3,072 columns               3 columns a team, and 4 terms a lane in each step

A team with more columns loads the rows less often, and one with more lanes fills the device sooner.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from lazygrad.codegen.columns import Columns
from lazygrad.codegen.contraction import Contraction
from lazygrad.codegen.index import ZERO, Expr, Index, ceil_div, power_of_two
from lazygrad.codegen.spec import MatvecSection, MatvecSpec, Teams
from lazygrad.codegen.target import CHUNK, WIDEST_LOAD, WORD, Limits
from lazygrad.graph.node import Node
from lazygrad.graph.sizes import varies
from lazygrad.ops.dtypes import float32
from lazygrad.schedule import tiles
from lazygrad.schedule.contraction import runs_along_k, source_of
from lazygrad.schedule.group import Group
from lazygrad.schedule.probe import InMemory, word_width

# Which products.
MOST_ROWS = 16
FEWEST_TERMS, MOST_TERMS = 16, 1 << 17
SMALL_MATRIX = 4096  # elements; a batch of smaller ones would leave most of each workgroup idle
LONG_WORKGROUP = 1 << 18  # multiply-adds; a few workgroups with more are slower than a split sum

# The teams.
THREADS, FEW_THREADS = 256, 64  # the second is for a device with no room for long code
COALESCED = 8  # neighbouring threads that should load side by side
TERMS_EACH = 32  # for a lane with one row or two. More rows have more sums to combine, and take twice as many
MOST_TERMS_EACH = 4096  # a longer running total in float32 loses accuracy
COLUMNS_EACH = 4  # at most, unless a word holds more
STAGED_COLUMNS = 16  # in a workgroup for each row, which repay the staging of that row
MANY_WORKGROUPS = 64  # for each unit; with more, even one row is worth sharing between two columns
MOST_SUMS, USUAL_SUMS = 64, 32  # in a thread's registers. It takes the first only to use the whole of a word
REGISTERS = 80  # for those, and for the words of the matrix that are in flight. With more, some spill at 128 a thread
MOST_IN_FLIGHT = 16  # words
# The weights push a kernel's own code out of the cache, and a shader then waits for each stretch of it.
LONGEST_CHUNK, UNPACKING = 640, 3  # operations in all, and for one weight of 8 bits or fewer


class _Layout(NamedTuple):
    """How a matrix lies in memory."""

    along_k: bool
    width: int  # neighbours in that direction that one load gives


def _layout(product: Contraction, matrix: Node, in_memory: InMemory) -> _Layout:
    _, _, columns, terms = product.sizes

    def at(column: Expr, term: Expr) -> Index:
        return product.operand_index(product.n, ZERO, column, term)

    if runs_along_k(product, matrix, product.n, in_memory):
        return _Layout(True, word_width(matrix, at, (columns, terms), in_memory))
    return _Layout(False, word_width(matrix, lambda term, column: at(column, term), (terms, columns), in_memory))


def suits_matvec(product: Contraction, matrix: Node, in_memory: InMemory, limits: Limits) -> bool:
    batches, rows, columns, terms = product.sizes
    if any(map(varies, product.sizes)):  # its loops are written out for the sizes
        return False
    if matrix.dtype is not float32 or rows > MOST_ROWS or not FEWEST_TERMS <= terms <= MOST_TERMS:
        return False
    if batches > 1 and columns * terms < SMALL_MATRIX:
        return False
    along_k, width = _layout(product, matrix, in_memory)
    if width == 1 and tiles.is_worth_tiling(product.sizes):  # a convolution's windows, say
        return False
    fewest_columns = 1 if along_k else _fewest_strided_teams(width) * width  # in a workgroup
    fills_device = 4 * batches * columns >= fewest_columns * limits.units
    return fills_device or rows * fewest_columns * terms <= LONG_WORKGROUP


def _fewest_strided_teams(width: int) -> int:
    """Together they should load whole sectors of the cache."""
    return 2 if width > 1 else COALESCED


class _Chooser:
    """For one section."""

    def __init__(self, group: Group, statistics: Sequence[Sequence[Node]], all_columns: int, limits: Limits) -> None:
        self.group, self.statistics, self.all_columns, self.limits = group, statistics, all_columns, limits
        operand, matrix = group.products[0].srcs
        self.columns = Columns(group.products[0].arg, group.distance)
        _, self.rows, _, self.terms = self.columns.product.sizes
        self.columns_per_lead = len(group.products) * self.columns.each
        self.along_k, self.word = _layout(self.columns.product, matrix, group.inputs)
        self.width = self.word if self.along_k else 4 if limits.unroll and self.terms % 4 == 0 else 1
        self.words = self.terms // self.width
        # A lane's share of a row must be one load too, or neighbouring lanes would load far apart.
        source = source_of(operand)
        is_one_load = source in group.inputs and self.width * source.dtype.itemsize <= WIDEST_LOAD
        # A short kernel is shaped to hide its prologue. One that unpacks weights for several rows is too long for that.
        self.hides_prologue = bool(statistics) and (self.rows == 1 or self.width <= CHUNK)
        self.is_staged = bool(statistics) or not is_one_load  # even a view has statistics, if they give its start

    def _workgroups(self, teams: int, leads_each: int) -> float:
        return self.all_columns / (teams * leads_each * self.columns_per_lead)

    def _is_short_of_workgroups(self, teams: int, leads_each: int) -> bool:
        # Each workgroup repeats a prologue, whose registers may leave no room for a second on the same unit.
        return self._workgroups(teams, leads_each) < (0.5 if self.hides_prologue else 0.75) * self.limits.units

    def _most_leads(self, columns: int) -> int:
        """For a team that would like so many columns."""
        columns = min(columns, MOST_SUMS // power_of_two(self.rows), columns if self.limits.unroll else 4)
        return max(1, min(columns // self.columns_per_lead, power_of_two(self.columns.whole.leads)))

    def _for_contiguous_terms(self, threads: int) -> tuple[int, int]:
        """Lanes, and leads for each team."""
        if not self.limits.unroll:
            columns = 1
        elif self.rows > 1:
            columns = min(COLUMNS_EACH, power_of_two(self.rows), USUAL_SUMS // power_of_two(self.rows))
        else:
            columns = 2 if self.all_columns * TERMS_EACH >= MANY_WORKGROUPS * self.limits.units * threads else 1
        leads_each = self._most_leads(columns)
        if self.is_staged:
            lanes = threads * leads_each * self.columns_per_lead // (STAGED_COLUMNS * power_of_two(self.rows))
        else:
            lanes = power_of_two(ceil_div(self.terms, TERMS_EACH if self.rows <= 2 else 2 * TERMS_EACH))
        lanes = min(max(lanes, COALESCED), threads, power_of_two(self.words))
        while self._is_short_of_workgroups(threads // lanes, leads_each):
            if lanes < threads and self.words >= 4 * lanes:  # each keeps two words
                lanes *= 2
            elif leads_each > 1:
                leads_each //= 2
            else:
                break
        # While each workgroup has a unit to itself, the kernel takes as long as one of them.
        if leads_each > 2:
            one_fewer, half = (self._workgroups(threads // lanes, leads) for leads in (leads_each - 1, leads_each // 2))
            if one_fewer <= self.limits.units < half:
                leads_each -= 1
        return lanes, leads_each

    def _for_contiguous_columns(self, threads: int) -> tuple[int, int]:
        leads_each = self._most_leads(self.word * self.columns_per_lead)
        teams = min(4 * COALESCED, threads, power_of_two(ceil_div(self.columns.whole.leads, leads_each)))
        while teams > _fewest_strided_teams(self.word) and self._is_short_of_workgroups(teams, leads_each):
            teams //= 2
        return min(threads // teams, power_of_two(self.words)), leads_each

    def _with_teams(self, threads: int, lanes: int, leads_each: int, steps: int) -> MatvecSection:
        count = threads // lanes
        stride = 1 if self.along_k else count
        shuffled = min(lanes, max(self.limits.subgroup // stride, 1))
        teams = Teams(count, lanes, stride, shuffled, leads_each, self.width, steps, self.is_staged)
        return MatvecSection(self.group.products, self.statistics, self.group.members, self.columns, teams)

    def section(self, threads: int, sum_words: int, staged_words: int) -> MatvecSection:
        """It keeps within so many words of shared memory, if it can with that many threads."""
        choose = self._for_contiguous_terms if self.along_k else self._for_contiguous_columns
        lanes, leads_each = choose(threads)
        lanes = max(lanes, min(power_of_two(self.terms // MOST_TERMS_EACH), threads))
        while lanes > 1 and self._with_teams(threads, lanes, leads_each, 1).staged_words > staged_words:
            lanes //= 2
        while leads_each > 1 and self._with_teams(threads, lanes, leads_each, 1).sum_words > sum_words:
            leads_each //= 2
        columns = leads_each * self.columns_per_lead
        in_flight = min(MOST_IN_FLIGHT, (REGISTERS - self.rows * columns) * WORD // WIDEST_LOAD)
        most_steps = in_flight * self.word // (columns * self.width) if self.limits.unroll else 1
        if self.is_staged:
            most_steps = min(most_steps, staged_words // (self.rows * lanes * self.width))
        if self.limits.is_shader and not self.hides_prologue:
            per_weight = self.rows + (UNPACKING if self.width > CHUNK else 0)
            most_steps = min(most_steps, LONGEST_CHUNK // (columns * self.width * per_weight))
        steps = ceil_div(self.words, lanes)
        chunks = ceil_div(steps, max(most_steps, 1))
        return self._with_teams(threads, lanes, leads_each, ceil_div(steps, chunks))


def _early_words(groups: int, limits: Limits) -> int:
    """A workgroup that has a unit to itself has registers to spare, and nothing else to hide its waits."""
    if groups <= limits.units:
        return 96
    if groups <= 4 * limits.units:
        return 40
    return 8


def choose_teams(
    group: Group, statistics_of: Callable[[Group], Sequence[Sequence[Node]]], limits: Limits
) -> MatvecSpec:
    """The largest workgroup whose sums, staged rows and statistics fit in shared memory."""
    all_columns = sum(node.size // node.arg.size(node.arg.m) for node in group.products)
    choosers = [_Chooser(each, statistics_of(each), all_columns, limits) for each in group.sections or [group]]
    statistics = sum(len(nodes) for chooser in choosers for nodes in chooser.statistics)
    threads = min(THREADS if limits.unroll else FEW_THREADS, limits.threads)
    while True:
        words = limits.shared_bytes // WORD - statistics * 2 * ceil_div(threads, limits.subgroup)
        sum_words = words // 2 if limits.subgroup == 1 else words // 4
        sections = [each.section(threads, sum_words, words - sum_words) for each in choosers]
        spec = MatvecSpec(threads, sections, _early_words(sum(section.groups for section in sections), limits))
        if spec.sum_words + spec.staged_words <= words or threads == MOST_ROWS:
            return spec
        threads //= 2
