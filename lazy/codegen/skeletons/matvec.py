"""The matvec skeleton: a few rows times a large matrix. It takes as long as reading the matrix, which it does once.

Several threads, its lanes, make up a team, which takes a few columns of the result for all the rows. At each step a
lane loads one 16-byte word of each of those columns. Here the words hold four terms, and a team has four lanes:

    term     0 1 2 3   4 5 6 7   8 9 10 11   12 13 14 15   16 17 18 19 ...
    lane     0         1         2           3             0
             step 0                                        step 1

The lanes' sums meet in shared memory, and then each thread runs the epilogue for one result.

Rows that take work, as those of a norm do, are staged: the workgroup computes their statistics, and then the rows
themselves, a chunk of steps at a time, into shared memory.

A kernel has a section of workgroups for each product, or for each two that an epilogue reads together.
"""

from __future__ import annotations

from collections.abc import Container
from copy import copy
from functools import partial

from lazygrad.codegen.axes import reduced_index
from lazygrad.codegen.builder import Builder, prune
from lazygrad.codegen.columns import Span
from lazygrad.codegen.early_loads import start_loads_together
from lazygrad.codegen.index import ZERO, Expr, ceil_div, log2, power_of_two, unflatten
from lazygrad.codegen.ir import FLOAT_ZERO, Array, Do, Statement, Value, literal
from lazygrad.codegen.skeletons.combine import REDUCING_OPS, all_reduce, merge_with, reduce_values
from lazygrad.codegen.spec import MatvecSection, MatvecSpec
from lazygrad.codegen.stores import Element, Writer
from lazygrad.graph.node import Node
from lazygrad.ops.dtypes import float32
from lazygrad.ops.primitives import MOVEMENT, Op, identity

UNROLLED = 8  # steps of a minor loop, where long code is quick to compile


class _Rows:
    """The operand with few rows, which is loaded where it is needed."""

    def __init__(self, writer: Writer, section: MatvecSection, batch: Expr) -> None:
        self.writer, self.code, self.section, self.batch = writer, writer.code, section, batch
        self.product, self.teams = section.columns.product, section.teams
        _, self.count, _, self.terms = self.product.sizes
        self.at_once = self.teams.width  # terms that one load gives

    def element(self, row: Expr, term: Expr) -> Value:
        operand, _ = self.section.products[0].srcs
        return self.writer.operand(operand, self.product.operand_index(self.product.m, self.batch, row, term))

    def read(self, row: int, terms: list[Expr], within_chunk: Expr) -> list[Value]:
        """`at_once` neighbouring elements of a row."""
        return [self.element(Expr(row), term) for term in terms]


class _StagedRows(_Rows):
    """That operand, computed once for the whole workgroup. Each row has an equal share of the threads."""

    def __init__(self, writer: Writer, section: MatvecSection, batch: Expr, array: Array) -> None:
        super().__init__(writer, section, batch)
        self.array, self.lanes = array, self.code.threads // power_of_two(self.count)
        self.own_row, self.lane = self.code.thread // self.lanes, self.code.thread % self.lanes
        self.row = self.code.clamp(self.own_row, self.count)
        self.unroll = UNROLLED if self.code.limits.unroll else 1
        self.at_once = self.teams.piece
        self.statistics: dict[Node, Value] = {}

    def compute_statistics(self) -> None:
        code, steps = self.code, ceil_div(self.terms, self.lanes * self.teams.piece)
        for nodes in self.section.statistics:
            totals = {node: code.declare(node.arg.kind, _identity(node)) for node in nodes}
            code.repeat(steps, partial(self._add_to_statistics, totals), self.unroll)
            work = [(merge_with(code, REDUCING_OPS[node.arg.kind]), (total,)) for node, total in totals.items()]
            for node, (result,) in zip(nodes, all_reduce(code, work, self.lanes), strict=True):
                self.statistics[node] = code.op(Op.BITCAST, result, type="f32", name=node.arg.kind)

    def _add_to_statistics(self, totals: dict[Node, Value], step: Expr) -> None:
        code, piece = self.code, self.teams.piece
        start = (step * self.lanes + self.lane) * piece
        first = code.clamp(start // piece, self.terms // piece) * piece
        row = self.batch * self.count + self.row
        self.writer.results = self.statistics
        for node, total in totals.items():
            op = REDUCING_OPS[node.arg.kind]
            values = [self.writer.operand(node.srcs[0], reduced_index(node, row, first + i)) for i in range(piece)]
            share = code.select(code.below(start, self.terms), reduce_values(code, op, values), _identity(node))
            code.assign(total, code.op(op, total, share))

    def _place(self, row: Expr, within_chunk: Expr) -> Expr:
        """Where a term is staged. The pieces that a team's lanes read at one time are neighbours, to share no bank."""
        lanes, width, piece = self.teams.lanes, self.teams.width, self.teams.piece
        step, lane, part = unflatten(within_chunk // piece, (self.teams.steps, lanes, width // piece))
        return row * self.teams.chunk + ((step * (width // piece) + part) * lanes + lane) * piece

    def stage(self, chunk: Expr) -> None:
        code, piece = self.code, self.teams.piece
        pieces = self.teams.chunk // piece

        def stage_piece(step: Expr) -> None:
            number = step * self.lanes + self.lane
            first = code.clamp(chunk * pieces + number, self.terms // piece) * piece
            self.writer.results = self.statistics
            values = [self.element(self.row, first + i) for i in range(piece)]
            place = self._place(self.row, code.clamp(number, pieces) * piece)
            with code.when(code.all(code.below(self.own_row, self.count), code.below(number, pieces))):
                code.write(self.array, [place + i for i in range(piece)], values)

        code.repeat(ceil_div(pieces, self.lanes), stage_piece, self.unroll)
        code.barrier()

    def read(self, row: int, terms: list[Expr], within_chunk: Expr) -> list[Value]:
        place = self._place(Expr(row), within_chunk)
        if self.teams.piece == 1:
            return [self.code.load(self.array, place)]
        return self.code.load(self.array, place // 4, 4).lanes


def _identity(statistic: Node) -> Value:
    return literal(identity(statistic.arg.kind, statistic.dtype), "f32")


def _scaling(matrix: Node, loaded: Container[Node]) -> list[Node]:
    """The float ops of a matrix that is `integers * scale`, or that less a minimum. They are most of its cost."""
    found, node = [], matrix
    for op in (Op.SUB, Op.MUL, Op.CAST):
        while node.op in MOVEMENT and node not in loaded:
            node = node.srcs[0]
        if node.op is op and node.dtype is float32 and node not in loaded:
            found.append(node)
            node = node.srcs[0]
    return found if found and found[-1].op is Op.CAST and node.dtype.kind == "int" else []


def _forget_all_but_loads(code: Builder, statements: list[Statement]) -> None:
    """Values that these statements computed from their loads are written again where they are next asked for."""
    loads = {each.result.name for each in statements if each.result and each.op in (Do.LOAD, Do.LOAD_WORDS)}
    needed = {each.result for each in prune(statements, loads)}
    unneeded = {each.result for each in statements if each.result} - needed
    for key in [key for key, value in code.known.items() if isinstance(value, Value) and value in unneeded]:
        del code.known[key]


class _Section:
    def __init__(self, writer: Writer, section: MatvecSection, group: Expr, staged: Array | None, sums: Array) -> None:
        self.writer, self.code, self.section, self.shared_sums = writer, writer.code, section, sums
        self.product, self.teams = section.columns.product, section.teams
        code, teams = self.code, self.teams
        batches, self.row_count, _, self.terms = self.product.sizes
        self.batch, block = unflatten(group, (batches, section.groups // batches))
        self.first_lead = block * teams.leads
        self.lane = code.thread // teams.stride % teams.lanes
        self.team = code.thread // teams.lanes if teams.stride == 1 else code.thread % teams.stride

        self.columns: list[tuple[Node, Expr]] = []  # this team's, each with its matrix
        for i in range(teams.leads_each):
            lead = self._lead(self.first_lead + self.team * teams.leads_each, i)
            columns = section.columns.of_lead(lead)
            self.columns += [(product.srcs[1], column) for product in section.products for column in columns]
        self.sums = [[code.declare("sum", FLOAT_ZERO) for _ in self.columns] for _ in range(self.row_count)]
        self.rows = _Rows(writer, section, self.batch)
        if teams.is_staged:
            assert staged is not None
            self.rows = _StagedRows(writer, section, self.batch, staged)

    def _lead(self, first: Expr, i: int) -> Expr:
        """One of a team's leads. A team beyond the last repeats it whole if it can, which keeps its words whole."""
        count, each = self.section.columns.whole.leads, self.teams.leads_each
        if count % each == 0:
            return self.code.clamp(first // each, count // each) * each + i
        return self.code.clamp(first + i, count)

    def _word(self, chunk: Expr, step: int) -> Expr:
        """Which run of `width` terms this lane takes. It may lie beyond the last."""
        return (chunk * self.teams.steps + step) * self.teams.lanes + self.lane

    def _steps(self, chunk: Expr) -> list[int]:
        """Those of a chunk's steps in which some lane may have terms."""
        words = self.terms // self.teams.width
        return [step for step in range(self.teams.steps) if self._word(chunk, step).low < words]

    def _first_term(self, word: Expr) -> Expr:
        return self.code.clamp(word, self.terms // self.teams.width) * self.teams.width

    def _weights(self, writer: Writer, column: tuple[Node, Expr], terms: list[Expr]) -> list[Value]:
        (matrix, i), product = column, self.product
        writer.results = {}
        return [writer.operand(matrix, product.operand_index(product.n, self.batch, i, term)) for term in terms]

    def fetch(self, chunk: Expr) -> None:
        """Start a chunk's loads, and keep nothing else. So `multiply` does its own unpacking, after the wait."""
        code, fetcher, start = self.code, copy(self.writer), len(self.code.body)
        for step in self._steps(chunk):
            first = self._first_term(self._word(chunk, step))
            for column in self.columns:
                self._weights(fetcher, column, [first + i for i in range(self.teams.width)])
        _forget_all_but_loads(code, code.body[start:])

    def multiply(self, chunk: Expr, step: int) -> None:
        code, teams, word = self.code, self.teams, self._word(chunk, step)
        first, within_chunk = self._first_term(word), self._word(ZERO, step) * teams.width
        with code.when(code.below(word, self.terms // teams.width)):
            for start in range(0, teams.width, self.rows.at_once):
                terms = [first + start + i for i in range(self.rows.at_once)]
                weights = [self._weights(self.writer, column, terms) for column in self.columns]
                for row, sums in enumerate(self.sums):
                    values = self.rows.read(row, terms, within_chunk + start)
                    for register, column in zip(sums, weights, strict=True):
                        total = register
                        for value, weight in zip(values, column, strict=True):
                            total = code.op(Do.FMA, value, weight, total)
                        code.assign(register, total)

    def add_chunk(self, chunk: Expr) -> None:
        """After its `fetch`."""
        if isinstance(self.rows, _StagedRows):
            if chunk != ZERO:
                self.code.barrier()  # the chunk before has been read
            self.rows.stage(chunk)
        for step in self._steps(chunk):
            self.multiply(chunk, step)

    def _add_later_chunk(self, chunk: Expr, early_words: int) -> None:
        start = len(self.code.body)
        self.fetch(chunk)
        fetched = len(self.code.body)
        self.add_chunk(chunk)
        start_loads_together(self.code, start, early_words, fetched - start)

    def write(self, early_words: int) -> None:
        code, chunks, start = self.code, ceil_div(self.terms, self.teams.chunk), len(self.code.body)
        # The first chunk stands outside the loop, so that its weights arrive while the statistics are computed.
        done = 1 if chunks == 1 or (self.section.statistics and code.limits.unroll) else 0
        if done:
            self.fetch(ZERO)
        fetched = len(code.body)
        if isinstance(self.rows, _StagedRows):
            self.rows.compute_statistics()
        if done:
            self.add_chunk(ZERO)
        if chunks > done:
            code.repeat(chunks - done, lambda chunk: self._add_later_chunk(chunk + done, early_words), unroll=1)
        self.share_sums()
        self.store()
        start_loads_together(code, start, early_words, fetched - start)

    def share_sums(self) -> None:
        """Add up within each subgroup, and leave its sums in shared memory.

        Two lanes need not both end with every sum. So each keeps half of them, and sends the other half across.
        """
        code, teams, section = self.code, self.teams, self.section
        sums = [register for row in self.sums for register in row]
        sums += [FLOAT_ZERO] * (section.padded_sums - len(sums))
        first, speaks = ZERO, []
        for turn in range(log2(teams.shuffled)):
            side, distance = self.lane // (1 << turn) % 2, teams.stride << turn
            is_lower, half = code.below(side, 1), len(sums) // 2
            if half:
                pairs = list(zip(sums[:half], sums[half:], strict=True))
                kept = [code.select(is_lower, lower, upper) for lower, upper in pairs]
                sent = [code.select(is_lower, upper, lower) for lower, upper in pairs]
                first += side * half
            else:
                kept = sent = sums
                speaks.append(is_lower)
            received = [code.op(Do.SHUFFLE_XOR, value, detail=distance) for value in sent]
            sums = [code.op(Op.ADD, ours, theirs) for ours, theirs in zip(kept, received, strict=True)]
        with code.when(code.all(*speaks)):
            for i, value in enumerate(sums):
                code.store(self.shared_sums, self._sum_place(self.lane // teams.shuffled, self.team, first + i), value)
        code.barrier()

    def _sum_place(self, subgroup: Expr, team: Expr, number: Expr) -> Expr:
        return (subgroup * self.teams.in_group + team) * self.section.padded_sums + number

    def _totals(self, row: Expr, lead: Expr) -> list[Value]:
        """The results for one of the workgroup's leads, in the order of `columns`."""
        code, teams, each = self.code, self.teams, len(self.columns) // self.teams.leads_each
        first = (row * teams.leads_each + lead % teams.leads_each) * each
        totals = [code.declare("total", FLOAT_ZERO) for _ in range(each)]

        def add(subgroup: Expr) -> None:
            for i, total in enumerate(totals):
                share = code.load(self.shared_sums, self._sum_place(subgroup, lead // teams.leads_each, first + i))
                code.assign(total, code.op(Op.ADD, total, share))

        code.repeat(teams.lanes // teams.shuffled, add, UNROLLED)
        return [code.op(Op.BITCAST, total, type="f32", name="product") for total in totals]

    def _store_span(self, span: Span, row: Expr, lead: Expr, totals: list[Value]) -> None:
        code, section = self.code, self.section
        with code.when(code.below(lead - span.first, span.leads)):
            # Each is one variable, as it was when the scheduler checked where the epilogue reads.
            coordinates = (self.batch, self.product.size(self.product.batch)), (row, self.row_count)
            place = [
                code.variable(code.index(x), count) for x, count in (*coordinates, (lead - span.first, span.leads))
            ]
            keys = [(node, at) for node in section.products for at in section.columns.results(span, *place)]
            self.writer.products = dict(zip(keys, totals, strict=True))
            runs = [[Element(position)] for position in section.columns.elements(span, *place)]
            self.writer.store(runs, [member for member in section.members if member.span == span])

    def store(self) -> None:
        code, leads = self.code, self.teams.leads
        count = self.row_count * leads

        def store_result(step: Expr) -> None:
            number = step * code.threads + code.thread
            with code.when(code.below(number, count)):
                row, lead = unflatten(code.clamp(number, count), (self.row_count, leads))
                totals = self._totals(row, lead)
                for span in dict.fromkeys(member.span for member in self.section.members):
                    assert span is not None
                    self._store_span(span, row, self.first_lead + lead, totals)

        code.repeat(ceil_div(count, code.threads), store_result, unroll=1)


def write_matvec(writer: Writer, spec: MatvecSpec) -> None:
    code, sections = writer.code, spec.sections
    group, _ = code.launch(sum(section.groups for section in sections), spec.threads)
    code.in_words = set(writer.inputs.values()).difference(writer.outputs.values())
    matrices = [product.srcs[1] for section in sections for product in section.products]
    writer.merging = {node for matrix in matrices for node in _scaling(matrix, writer.inputs)}
    staged = code.share("rows", "f32", spec.staged_words) if spec.staged_words else None
    sums = code.share("sums", "f32", spec.sum_words)
    longest = 0
    for section in sections:
        code.loop_steps = 0  # a thread runs only one section's loops
        with code.when(code.below(group, section.groups)):
            own_group = code.variable(code.index(group), section.groups)
            _Section(writer, section, own_group, staged, sums).write(spec.early_words)
        group, longest = group - section.groups, max(longest, code.loop_steps)
    code.loop_steps = longest
