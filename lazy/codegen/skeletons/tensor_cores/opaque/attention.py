"""Attention on opaque fragments. Scores, softmax and sums are float32.

The passes are those of the plain skeleton, and only the block differs. A subgroup multiplies, and threads do the rest,
so the two hand their work over through shared memory at each step:

    owned rows, in fragments  x  streamed rows  ->  `results`  ->  scores, softmax  ->  `weights`  x  streamed rows

A thread has one owned row, and of that every few runs of eight columns. The sums stay in fragments. Those of the
forward pass are rescaled row by row, which takes them through `results` and back, since only threads can do it. So a
row keeps its old maximum until a score is far above it, and most steps rescale nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from lazygrad.codegen.index import ZERO, Expr, round_up
from lazygrad.codegen.ir import FALSE, Do, Value, literal
from lazygrad.codegen.skeletons.attention.blocks import Block, Grid, Rows
from lazygrad.codegen.skeletons.tensor_cores.chunks import Source, attention_source, packed
from lazygrad.codegen.skeletons.tensor_cores.opaque.tiles import (
    Fragments,
    OperandTile,
    SumsTile,
    add_products,
    subgroup_number,
    zero_sums,
)
from lazygrad.codegen.spec import AttentionSpec, Blocking
from lazygrad.codegen.stores import Writer
from lazygrad.codegen.target import CHUNK, MatrixUnit
from lazygrad.graph.node import Node
from lazygrad.ops.dtypes import float16
from lazygrad.ops.primitives import Op

SLACK = 8.0  # how far a score may be above its row's maximum. Its weight must still fit float16


def narrowest(unit: MatrixUnit, lanes: int) -> int:
    """Every width is a multiple of this: whole fragments, and a whole run for each thread of a row."""
    return max(unit.n, unit.k, CHUNK * lanes)


def shared_chunks(blocking: Blocking, widths: Sequence[int], unit: MatrixUnit) -> int:
    """For heads of these widths. The owned rows only pass through at the start, over all the rest."""
    padded = [round_up(width, narrowest(unit, blocking.lanes)) for width in widths]
    handed_over = sum(kind.chunks(blocking.block, blocking.step) for kind in (SumsTile, OperandTile))
    streamed = sum(OperandTile.chunks(blocking.step, width) for width in padded)
    return max(handed_over + streamed, OperandTile.chunks(blocking.block, max(padded)))


class OpaqueBlock(Block):
    def __init__(self, writer: Writer, spec: AttentionSpec) -> None:
        super().__init__(writer, spec)
        code, blocking, operands, unit = self.code, self.blocking, self.scores.operands, self.code.limits.matrix_unit
        assert unit is not None and blocking.rows == 1
        self.unit = unit
        self.height = unit.threads // blocking.lanes  # a subgroup's owned rows
        self.top, self.row = subgroup_number(code, unit) * self.height, code.thread // blocking.lanes
        self.owned = [self.first + self.row]
        chunks = shared_chunks(blocking, [operands.q.shape[-1], operands.v.shape[-1]], unit)
        self.array = code.share("tiles", "u32", 4 * chunks)
        self.results = SumsTile(code, self.array, 0, blocking.block, blocking.step)
        self.weights = OperandTile(code, self.array, self.results.end, blocking.block, blocking.step)
        self.owned_fragments: dict[Rows, Fragments] = {}  # a list for each fragment's worth of terms
        self.tiles: dict[Rows, OperandTile] = {}  # of the streamed rows
        self.is_outgrown, self.factor = FALSE, literal(1.0, "f32")  # of this thread's row, in this step
        self.step = ZERO
        self.being_read: set[SumsTile | OperandTile] = set()  # since the last barrier

    def _barrier(self) -> None:
        self.code.barrier()
        self.being_read.clear()

    @contextmanager
    def _handing_over(self, tile: SumsTile | OperandTile) -> Iterator[None]:
        """The body writes the tile, and what follows it reads."""
        if tile in self.being_read:
            self._barrier()
        yield
        self._barrier()
        self.being_read.add(tile)

    def owned_rows(self, node: Node) -> Rows:
        width = round_up(int(node.shape[-1]), narrowest(self.unit, self.blocking.lanes))
        return Rows(node, self.array, self.blocking.block, width)

    def _lefts(self, tile: OperandTile) -> Fragments:
        rows, terms = range(0, self.height, self.unit.m), range(0, tile.width, self.unit.k)
        return [[tile.left(self.top + i, Expr(k)) for i in rows] for k in terms]

    def _runs(self, width: int) -> list[Expr]:
        """The first column of each of this thread's runs."""
        return [self.lane * CHUNK + start for start in range(0, width, CHUNK * self.blocking.lanes)]

    def fill(self, rows: Rows, first: Expr, are_keys: bool) -> None:
        tile = OperandTile(self.code, self.array, 0, rows.height, rows.width)
        source = attention_source(self.scores, rows.node, first, are_keys)
        tile.fetch(self.writer, source)
        tile.stage(source)
        self._barrier()
        self.owned_fragments[rows] = self._lefts(tile)
        self._barrier()

    @contextmanager
    def stream(
        self, both: tuple[Rows, Rows], count: int, *, are_keys: bool, start: Value | None, stop: Value | None
    ) -> Iterator[Expr]:
        code, size, end = self.code, self.blocking.step, self.weights.end
        for rows in dict.fromkeys(both):
            self.tiles[rows] = OperandTile(code, self.array, end, rows.height, rows.width)
            end = self.tiles[rows].end

        def source(rows: Rows, step: Expr) -> Source:
            return attention_source(self.scores, rows.node, step * size, are_keys)

        def fetch(step: Expr) -> None:
            """Past the end it takes the last row again, which keeps the loop free of branches."""
            for rows, tile in self.tiles.items():
                tile.fetch(self.writer, source(rows, step))

        fetch(ZERO if start is None else code.variable(code.op(Op.MIN, start, literal(count)), count + 1))
        with code.loop(count, stop, start) as step:
            for rows, tile in self.tiles.items():
                tile.stage(source(rows, step))
            self._barrier()
            fetch(step + 1)
            self.step = step
            yield step * size
            self._barrier()

    def streamed(self, first: Expr) -> list[Expr]:
        return [first + run + column for run in self._runs(self.blocking.step) for column in range(CHUNK)]

    def _add_products(self, sums: Fragments, lefts: Fragments, streamed: Rows, along_k: bool) -> None:
        tile, unit = self.tiles[streamed], self.unit
        for k, at_k in enumerate(lefts):
            rights = (tile.right(Expr(j * unit.n), Expr(k * unit.k), along_k) for j in range(len(sums[0])))
            add_products(self.code, sums, at_k, rights)

    def _to_threads(self, sums: Fragments) -> list[Value]:
        """This thread's vectors of up to a step's width of sums."""
        with self._handing_over(self.results):
            self.results.store(sums, self.top, ZERO, self.unit)
        return [self.results.vector(self.row, column) for column in self._vector_columns(sums)]

    def _vector_columns(self, sums: Fragments) -> list[Expr]:
        return [run + half for run in self._runs(len(sums[0]) * self.unit.n) for half in (0, 4)]

    def products(self, owned: Rows, streamed: Rows) -> Grid:
        sums = zero_sums(self.code, self.height, self.blocking.step, self.unit)
        self._add_products(sums, self.owned_fragments[owned], streamed, along_k=True)
        return [[product for vector in self._to_threads(sums) for product in vector.lanes]]

    def sums(self, rows: Rows) -> Grid:
        return zero_sums(self.code, self.height, rows.width, self.unit)

    def _slices(self, sums: Fragments) -> list[Fragments]:
        """Each as wide as `results`."""
        count = self.blocking.step // self.unit.n
        return [[row[j : j + count] for row in sums] for j in range(0, len(sums[0]), count)]

    def next_maximum(self, old: Value, found: Value) -> Value:
        code, slack = self.code, 0.0 if self.scores.has_dropout else SLACK  # which scales the weights up too
        rises = code.op(Op.LT, literal(slack, "f32"), code.op(Op.SUB, found, old))
        self.is_outgrown = code.all(rises, code.op(Op.LT, literal(0), code.index(self.step)))  # the first has no sums
        return code.select(rises, found, old)

    def rescale(self, sums: Grid, i: int, factor: Value) -> None:
        self.factor = factor

    def _rescale_fragments(self, sums: Fragments) -> None:
        code = self.code
        for each in self._slices(sums):
            vectors = self._to_threads(each)
            with self._handing_over(self.results):
                for column, vector in zip(self._vector_columns(each), vectors, strict=True):
                    self.results.put_vector(self.row, column, code.op(Op.MUL, self.factor, vector))
            self.results.load(each, self.top, ZERO, self.unit)

    def accumulate(self, sums: Grid, weights: Grid, streamed: Rows) -> None:
        code, (own,) = self.code, weights
        if self.weights in self.being_read:
            self._barrier()
        for i, run in enumerate(self._runs(self.blocking.step)):
            words = packed(code, own[CHUNK * i : CHUNK * (i + 1)], float16)
            code.store(self.array, self.weights.place(self.row, run), words)
        if self.is_outgrown == FALSE:
            self._barrier()
        else:
            is_due = code.fresh(Do.VOTE, self.is_outgrown, code.index(self.step), type="bool")
            self.being_read.clear()
            with code.when(is_due):
                self._rescale_fragments(sums)
        self.being_read.add(self.weights)
        self._add_products(sums, self._lefts(self.weights), streamed, along_k=False)

    def vectors(self, totals: list[Value]) -> list[tuple[Expr, list[Value]]]:
        runs = self._runs(4 * len(totals) * self.blocking.lanes)
        numbers = [run // 4 + half for run in runs for half in range(2)]
        return [(number, total.lanes) for number, total in zip(numbers, totals, strict=True)]

    def store(self, part: str, sums: Grid, finish: Callable[[int, Value], Value]) -> None:
        if part in self.scores.parts:
            super().store(part, [[vector for each in self._slices(sums) for vector in self._to_threads(each)]], finish)
