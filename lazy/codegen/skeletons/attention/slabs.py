"""Attention without tensor cores.

Each of a step's products runs as a matmul does: slabs of both operands, a few terms deep, pass through shared memory,
and each thread multiplies a block of the result in its registers. No whole row stays in that memory, so a wide head
leaves room for a large block, and several workgroups fit on one unit.

    scores  = owned rows x streamed rows      a slab is a few columns of both
    sums   += weights    x streamed rows      a slab is a few streamed rows, and the weights for them
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from lazygrad.codegen.index import ZERO, Expr, ceil_div, power_of_two, round_up
from lazygrad.codegen.ir import FLOAT_ZERO, Do, Value
from lazygrad.codegen.skeletons.attention.blocks import Block, Grid, Rows
from lazygrad.codegen.skeletons.banks import own_pieces
from lazygrad.codegen.spec import AttentionSpec, Blocking
from lazygrad.codegen.stores import Writer
from lazygrad.graph.node import Node

# Copies in a loop over the vectors of a slab's columns, and in one over its streamed rows. A driver that compiles long
# code slowly gets two of each, which keeps long sequences within Mesa's limit on loops.
UNROLL, UNROLL_ROWS, FEW_COPIES = 4, 8, 2


def shared_vectors(blocking: Blocking, width: int) -> int:
    """For heads of up to that width."""
    for_scores = (blocking.block + blocking.step) * (blocking.depth // 4 + 1)
    row, weights = round_up(width, 4 * blocking.lanes) // 4 + 1, blocking.block // 4 + 1
    return max(for_scores, min(blocking.depth, blocking.step) * (row + weights))


class _Slab:
    """`lines` x `vectors` of q, k, v or d_out, on their way through registers to shared memory from `start` on."""

    def __init__(self, block: Block, rows: Rows, are_keys: bool, start: int, lines: int, vectors: int) -> None:
        self.code, self.scores, self.rows, self.are_keys = block.code, block.scores, rows, are_keys
        self.start, self.lines, self.stride = start, lines, vectors + 1
        self.end = start + lines * self.stride
        self._own = list(own_pieces(self.code, lines, vectors))
        self._registers = [self.code.declare("fetched", self.code.vector([FLOAT_ZERO] * 4)) for _ in self._own]

    def _place(self, line: Expr, vector: Expr) -> Expr:
        return line * self.stride + vector + self.start

    def fetch(self, first_row: Expr, first_vector: Expr) -> None:
        for register, (line, vector) in zip(self._registers, self._own, strict=True):
            row = self.scores.valid_row(first_row + line, self.are_keys)
            self.code.assign(register, self.scores.vector(self.rows.node, row, first_vector + vector))

    def stage(self) -> None:
        for register, (line, vector) in zip(self._registers, self._own, strict=True):
            with self.code.when(self.code.below(line, self.lines)):
                self.code.store(self.rows.array, self._place(line, vector), register)

    def read(self, line: Expr, vector: Expr) -> Value:
        return self.code.load(self.rows.array, self._place(line, vector), 4)


class SlabBlock(Block):
    def __init__(self, writer: Writer, spec: AttentionSpec) -> None:
        super().__init__(writer, spec)
        code, blocking, operands = self.code, self.blocking, self.scores.operands
        self.team = code.thread // blocking.lanes  # the lanes that share some owned rows
        self.local = [self.team + i * (blocking.threads // blocking.lanes) for i in range(blocking.rows)]
        self.owned = [self.first + row for row in self.local]
        vectors = shared_vectors(blocking, max(operands.q.shape[-1], operands.v.shape[-1]))
        self.array = code.share("slabs", "f32", 4 * vectors)
        self.first_streamed, self.streams_keys = ZERO, True

    def owned_rows(self, node: Node) -> Rows:
        return Rows(node, self.array, self.blocking.block, round_up(node.shape[-1], 4 * self.blocking.lanes))

    def fill(self, rows: Rows, first: Expr, are_keys: bool) -> None:
        """It keeps nothing: the owned rows are loaded anew at each step."""

    @contextmanager
    def stream(
        self, both: tuple[Rows, Rows], count: int, *, are_keys: bool, start: Value | None, stop: Value | None
    ) -> Iterator[Expr]:
        with self.code.loop(count, stop, start) as step:
            self.first_streamed, self.streams_keys = step * self.blocking.step, are_keys
            yield self.first_streamed

    def streamed(self, first: Expr) -> list[Expr]:
        return [first + self.lane + self.blocking.lanes * j for j in range(self.blocking.streamed)]

    def _turn(self, slabs: list[_Slab], number: Expr, count: int, fetch: Callable[[Expr], None]) -> None:
        """Stage the slabs of that number, which have been fetched, and start on the next."""
        code = self.code
        for slab in slabs:
            slab.stage()
        code.barrier()
        if count > 1:
            with code.when(code.all(code.below(number + 1, count), code.always())):
                fetch(code.known_below(number + 1, count))

    def products(self, owned: Rows, streamed: Rows) -> Grid:
        code, blocking, width = self.code, self.blocking, int(owned.node.shape[-1])
        vectors = min(blocking.depth // 4, power_of_two(ceil_div(width, 4)))
        totals = [[code.declare("product", FLOAT_ZERO) for _ in range(blocking.streamed)] for _ in self.local]
        ours = _Slab(self, owned, not self.streams_keys, 0, owned.height, vectors)
        theirs = _Slab(self, streamed, self.streams_keys, ours.end, streamed.height, vectors)
        count = ceil_div(width, 4 * vectors)

        def fetch(number: Expr) -> None:
            ours.fetch(self.first, number * vectors)
            theirs.fetch(self.first_streamed, number * vectors)

        def add(vector: Expr) -> None:
            all_ours = [ours.read(row, vector) for row in self.local]
            for j, row in enumerate(self.streamed(ZERO)):
                other = theirs.read(row, vector)
                for i, own in enumerate(all_ours):
                    code.assign(totals[i][j], self.scores.dot(own, other, totals[i][j]))

        fetch(ZERO)
        with code.loop(count) as number:
            self._turn([ours, theirs], number, count, fetch)
            code.repeat(vectors, add, UNROLL if code.limits.unroll else FEW_COPIES)
            code.barrier()
        return totals

    def sums(self, rows: Rows) -> Grid:
        zeros, each = self.code.vector([FLOAT_ZERO] * 4), rows.width // 4 // self.blocking.lanes
        return [[self.code.declare("sum", zeros) for _ in range(each)] for _ in self.local]

    def accumulate(self, sums: Grid, weights: Grid, streamed: Rows) -> None:
        code, blocking = self.code, self.blocking
        lines = min(blocking.depth, blocking.step)
        slab = _Slab(self, streamed, self.streams_keys, 0, lines, int(streamed.width) // 4)
        count, fours = blocking.step // lines, blocking.rows // 4

        def weights_place(line: Expr, four: int) -> Expr:
            """That of a streamed row's weights for four of this thread's owned rows."""
            return line * (blocking.block // 4 + 1) + self.team * fours + four + slab.end

        def stage_weights(number: Expr) -> None:
            for j, row in enumerate(self.streamed(ZERO)):  # registers cannot be indexed
                with code.when(code.below(row // lines - number, 1)):
                    for four in range(fours):
                        column = code.vector([each[j] for each in weights[4 * four : 4 * four + 4]])
                        code.store(self.array, weights_place(row % lines, four), column)

        def fetch(number: Expr) -> None:
            slab.fetch(self.first_streamed + number * lines, ZERO)

        def add(line: Expr) -> None:
            columns = [code.load(self.array, weights_place(line, four), 4) for four in range(fours)]
            vectors = [slab.read(line, vector) for vector, _ in self.vectors(sums[0])]
            for weight, row in zip([each for column in columns for each in column.lanes], sums, strict=True):
                for total, vector in zip(row, vectors, strict=True):
                    code.assign(total, code.op(Do.FMA, weight, vector, total))

        fetch(ZERO)
        with code.loop(count) as number:
            stage_weights(number)
            self._turn([slab], number, count, fetch)
            code.repeat(lines, add, UNROLL_ROWS if code.limits.unroll else FEW_COPIES)
            code.barrier()

    def vectors(self, totals: list[Value]) -> list[tuple[Expr, list[Value]]]:
        return [(self.lane + self.blocking.lanes * c, total.lanes) for c, total in enumerate(totals)]
