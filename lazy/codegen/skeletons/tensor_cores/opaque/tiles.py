"""Tiles in shared memory, and the opaque fragments that a subgroup loads from them and stores to them.

    memory --fetch--> registers --stage--> OperandTile --left, right--> fragments --add--> Sums --> SumsTile

The tiles of a kernel share one array of 16-byte chunks. A spare chunk ends each line, against bank conflicts.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from lazygrad.codegen.builder import Builder
from lazygrad.codegen.evaluate import Evaluator
from lazygrad.codegen.index import Expr, ceil_div
from lazygrad.codegen.ir import SUBGROUP_NUMBER, Array, Do, FragmentLayout, Type, Value, literal
from lazygrad.codegen.skeletons.banks import own_pieces
from lazygrad.codegen.skeletons.tensor_cores.chunks import Source, chunk_columns, packed
from lazygrad.codegen.target import CHUNK, MatrixUnit
from lazygrad.graph.sizes import rising
from lazygrad.ops.dtypes import float16
from lazygrad.ops.primitives import Op

SHORT_LINE = 2  # chunks. A spare one would cost such lines more in room for workgroups than it saves
Fragments = list[list[Value]]  # those of a block, row by row


def subgroup_number(code: Builder, unit: MatrixUnit) -> Expr:
    return code.variable(SUBGROUP_NUMBER, code.threads // unit.threads)


def _mask(elements: int) -> int:
    """The bits of a word that its first so many elements take."""
    return (1 << 16 * min(max(elements, 0), 2)) - 1


class _Tile:
    """`lines` x `width` elements, from chunk `start` of a shared array."""

    per_chunk: int

    def __init__(self, code: Builder, array: Array, start: int, lines: int, width: int) -> None:
        self.code, self.array, self.start, self.lines, self.width = code, array, start, lines, width
        self.stride = self.chunks(1, width)
        self.end = start + self.chunks(lines, width)
        assert 4 * self.end <= array.size

    @classmethod
    def chunks(cls, lines: int, width: int) -> int:
        whole = width // cls.per_chunk
        return lines * (whole + 1 if whole > SHORT_LINE else whole)

    def place(self, line: Expr, column: Expr) -> Expr:
        """The chunk that starts at that element."""
        return line * self.stride + column // self.per_chunk + self.start


class OperandTile(_Tile):
    """Of float16. It is filled in two moves, so that other work can go on while the loads are underway."""

    per_chunk = CHUNK

    def __init__(self, code: Builder, array: Array, start: int, lines: int, width: int) -> None:
        super().__init__(code, array, start, lines, width)
        self._own_chunks = list(own_pieces(code, lines, width // CHUNK))
        self._registers: list[Value] = []

    def fetch(self, reader: Evaluator, source: Source) -> None:
        """From memory into registers. It takes something valid in place of what is not there."""
        code, fetched = self.code, []
        for line, chunk in self._own_chunks:
            at, columns = source.line(line).at, chunk_columns(code, source.first + chunk, source.size)
            if found := reader.stored_chunk(source.node, [at(column) for column in columns], float16):
                buffer, position = found
                words = code.vector_op(Do.LOAD_WORDS, code.index(position), type="u32", detail=reader.inputs[buffer])
            else:  # it is computed, scattered or unaligned
                values = [reader.operand(source.node, at(code.clamp(column, source.size))) for column in columns]
                words = packed(code, values, float16)
            fetched.append(words)
        if not self._registers:
            self._registers = [code.declare("fetched", words) for words in fetched]
        else:
            for register, words in zip(self._registers, fetched, strict=True):
                code.assign(register, words)

    def stage(self, source: Source) -> None:
        """From registers into shared memory. The zeros go in here and not in `fetch`, where it would have to wait."""
        code = self.code
        for (line, chunk), words in zip(self._own_chunks, self._registers, strict=True):
            with code.when(code.below(line, self.lines)):
                exists = code.all(source.wanted, source.line(line).exists)
                kept = self._without_excess(words, exists, source.first + chunk, source.size)
                code.store(self.array, self.place(line, chunk * CHUNK), kept)

    def _without_excess(self, words: Value, exists: Value, chunk: Expr, size: int) -> Value:
        """A chunk of a line of `size` elements, with zeros for those that are past its end."""
        code, (whole_chunks, rest) = self.code, divmod(size, CHUNK)
        if rest != 0:
            masks = code.vector([literal(rising(_mask, rest - 2 * word)) for word in range(4)])
            words = code.select(code.below(chunk, whole_chunks), words, code.op(Op.AND, words, masks))
        exists = code.all(exists, code.below(chunk, ceil_div(size, CHUNK)))
        return code.select(exists, words, code.vector([literal(0)] * 4))

    def _fragment(self, type: Type, line: Expr, column: Expr, by_columns: bool) -> Value:
        layout = FragmentLayout(self.array, self.stride, by_columns)
        return self.code.fresh(Do.MATRIX_LOAD, self.code.index(self.place(line, column)), type=type, detail=layout)

    def left(self, row: Expr, k: Expr, along_k: bool = True) -> Value:
        """A fragment of a product's first operand. `along_k` says that the lines run along the sum."""
        return self._fragment("left", row, k, False) if along_k else self._fragment("left", k, row, True)

    def right(self, column: Expr, k: Expr, along_k: bool = True) -> Value:
        """A fragment of the second."""
        return self._fragment("right", column, k, True) if along_k else self._fragment("right", k, column, False)


class SumsTile(_Tile):
    """Of float32."""

    per_chunk = 4

    @property
    def _layout(self) -> FragmentLayout:
        return FragmentLayout(self.array, self.stride, by_columns=False)

    def _placed(self, sums: Fragments, top: Expr, left: Expr, unit: MatrixUnit) -> Iterator[tuple[Value, Value]]:
        for i, row in enumerate(sums):
            for j, fragment in enumerate(row):
                yield self.code.index(self.place(top + i * unit.m, left + j * unit.n)), fragment

    def store(self, sums: Fragments, top: Expr, left: Expr, unit: MatrixUnit) -> None:
        for place, fragment in self._placed(sums, top, left, unit):
            self.code.do(Do.MATRIX_STORE, place, fragment, detail=self._layout)

    def load(self, sums: Fragments, top: Expr, left: Expr, unit: MatrixUnit) -> None:
        for place, fragment in self._placed(sums, top, left, unit):
            self.code.assign(fragment, self.code.fresh(Do.MATRIX_LOAD, place, type="sums", detail=self._layout))

    def put_vector(self, line: Expr, column: Expr, vector: Value) -> None:
        words = [self.code.op(Op.BITCAST, number, type="u32") for number in vector.lanes]
        self.code.store(self.array, self.place(line, column), self.code.vector(words))

    def vector(self, line: Expr, column: Expr) -> Value:
        words = self.code.load(self.array, self.place(line, column), 4)
        return self.code.vector([self.code.op(Op.BITCAST, word, type="f32") for word in words.lanes])


def zero_sums(code: Builder, rows: int, columns: int, unit: MatrixUnit) -> Fragments:
    zero = code.op(Do.MATRIX_ZERO, type="sums")
    return [[code.declare("sums", zero) for _ in range(columns // unit.n)] for _ in range(rows // unit.m)]


def add_products(code: Builder, sums: Fragments, lefts: Sequence[Value], rights: Iterator[Value]) -> None:
    """Add one fragment's terms to every sum. Each of `rights` is loaded only when its turn comes, to save registers."""
    for j, right in enumerate(rights):
        for row, left in zip(sums, lefts, strict=True):
            code.assign(row[j], code.op(Do.MATRIX_MULTIPLY, left, right, row[j]))
