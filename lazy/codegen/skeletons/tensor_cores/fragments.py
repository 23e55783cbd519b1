"""Tiles of 16-bit floats in shared memory, and the fragments of them that a subgroup holds in registers.

A fragment is an 8 x 8 matrix that the 32 threads of a subgroup hold together. Thread `t` has row `t // 4` and the
two columns from `t % 4 * 2`: as one word if they are 16-bit operands, and as two numbers if they are sums.
One multiply-accumulate (MMA) takes 16 x 16 of the first operand and 16 x 8 of the second: four fragments and two.
"""

from __future__ import annotations

from lazygrad.codegen.builder import Builder
from lazygrad.codegen.evaluate import Evaluator
from lazygrad.codegen.index import Expr, ceil_div
from lazygrad.codegen.ir import FLOAT_ZERO, Array, Do, Value, literal
from lazygrad.codegen.skeletons.tensor_cores.chunks import Line, Source, chunk_columns, packed
from lazygrad.codegen.target import CHUNK, SUBGROUP
from lazygrad.graph.node import Node
from lazygrad.ops.dtypes import DType
from lazygrad.ops.primitives import Op

FRAGMENT = 8  # its rows, and its columns
ROW_LANES = 4  # threads that share a row of a fragment
MMA = 16  # the rows, and the terms, of one multiply-accumulate
PANEL_CHUNKS = 8  # the width of a panel in a swizzled tile


def padded_chunks(lines: int, width: int) -> int:
    """The size of a `SharedTile`. A spare chunk in each line puts the eight lines of a fragment in different banks."""
    return lines * (width // CHUNK + 1)


class SharedTile:
    """`lines` x `width` elements of an operand, from chunk `start` of a shared array."""

    def __init__(self, code: Builder, array: Array, start: Expr, lines: int, width: int, dtype: DType) -> None:
        self.code, self.array, self.start, self.lines, self.width, self.dtype = code, array, start, lines, width, dtype

    @staticmethod
    def chunks(lines: int, width: int) -> int:
        return padded_chunks(lines, width)

    def _place(self, line: Expr, chunk: Expr) -> Expr:
        return self.start + line * padded_chunks(1, self.width) + chunk

    def fill(self, reader: Evaluator, source: Source) -> None:
        """Start to copy it."""
        code, chunks = self.code, self.width // CHUNK
        for step in range(ceil_div(self.lines * chunks, code.threads)):
            slot = code.thread + step * code.threads
            with code.when(code.below(slot, self.lines * chunks)):
                line = source.line(slot // chunks)
                place = self._place(slot // chunks, slot % chunks)
                line = line._replace(exists=code.all(source.wanted, line.exists))
                self._copy_chunk(reader, source.node, line, source.first + slot % chunks, source.size, place)

    def _copy_chunk(self, reader: Evaluator, node: Node, line: Line, chunk: Expr, size: int, to: Expr) -> None:
        code = self.code
        columns = chunk_columns(code, chunk, size)
        wanted = code.all(line.exists, code.below(chunk, ceil_div(size, CHUNK)))
        if found := reader.stored_chunk(node, [line.at(column) for column in columns], self.dtype):
            buffer, position = found
            count = literal(CHUNK)
            if size % CHUNK != 0:
                count = code.select(code.below(chunk, size // CHUNK), count, literal(size % CHUNK))
            places = code.index(to), code.index(position), code.select(wanted, count, literal(0))
            code.do(Do.START_COPY, *places, detail=(self.array, reader.inputs[buffer]))
            return
        # It is computed, scattered or unaligned, so it goes through registers.
        values = [reader.operand(node, line.at(code.clamp(column, size))) for column in columns]
        values = [
            code.select(code.all(wanted, code.below(column, size)), value, FLOAT_ZERO)
            for column, value in zip(columns, values, strict=True)
        ]
        code.store(self.array, to, packed(code, values, self.dtype))

    def _fragments(self, line: Expr, column: Expr, *, down_first: bool, transposed: bool) -> Value:
        """The four fragments of the 16 x 16 block at (line, column). The second is below the first, or beside it."""
        code, lane = self.code, self.code.thread % SUBGROUP
        # Each eight threads name the lines of one fragment.
        fast, slow = lane // FRAGMENT % 2, lane // (2 * FRAGMENT)
        down, across = (fast, slow) if down_first else (slow, fast)
        place = self._place(line + down * FRAGMENT + lane % FRAGMENT, column // CHUNK + across)
        return code.vector_op(Do.LOAD_FRAGMENTS, code.index(place), type="u32", detail=(self.array, transposed))

    def a_fragments(self, row: Expr, k: Expr, along_k: bool = True) -> Value:
        """16 rows and 16 terms of a product's first operand. `along_k` says that the lines run along the sum."""
        if along_k:
            return self._fragments(row, k, down_first=True, transposed=False)
        return self._fragments(k, row, down_first=False, transposed=True)

    def b_fragments(self, column: Expr, k: Expr, along_k: bool = True) -> list[tuple[Value, Value]]:
        """16 terms of the second operand, for each of two runs of 8 columns."""
        if along_k:
            loaded = self._fragments(column, k, down_first=False, transposed=False)
        else:
            loaded = self._fragments(k, column, down_first=True, transposed=True)
        return [(loaded.at(0), loaded.at(1)), (loaded.at(2), loaded.at(3))]


class SwizzledTile(SharedTile):
    """The layout from which a warpgroup multiplies: panels 64 elements wide, with each line's chunks permuted."""

    @staticmethod
    def chunks(lines: int, width: int) -> int:
        return lines * width // CHUNK

    def _place(self, line: Expr, chunk: Expr) -> Expr:
        code = self.code
        permuted = code.op(Op.XOR, code.index(chunk % PANEL_CHUNKS), code.index(line % PANEL_CHUNKS), name="i")
        line_start = (chunk // PANEL_CHUNKS * self.lines + line) * PANEL_CHUNKS
        return self.start + line_start + code.variable(permuted, PANEL_CHUNKS)


def fragment_column(thread: Expr, j: int) -> Expr:
    """The column of the `j`th number that a thread holds of a row of fragments: it has two in each."""
    return thread % ROW_LANES * 2 + j // 2 * FRAGMENT + j % 2


class Accumulator:
    """A subgroup's block of results. `grid` is this thread's share: rows 8 apart, and pairs of columns 8 apart."""

    def __init__(self, code: Builder, rows: int, columns: int, dtype: DType) -> None:
        self.code, self.dtype = code, dtype
        self.grid = [
            [code.declare("sum", FLOAT_ZERO) for _ in range(columns // ROW_LANES)] for _ in range(rows // FRAGMENT)
        ]

    def row(self, i: int) -> Expr:
        return self.code.thread % SUBGROUP // ROW_LANES + FRAGMENT * i

    def column(self, j: int) -> Expr:
        return fragment_column(self.code.thread, j)

    def fragment(self, i: int, j: int) -> list[Value]:
        """This thread's two registers of the fragment that is `i` down and `j` across."""
        return [self.grid[i][2 * j], self.grid[i][2 * j + 1]]

    def add(self, from_a: list[Value], from_b: list[tuple[Value, Value]]) -> None:
        """Add 16 terms to every sum."""
        code = self.code
        for j, b in enumerate(from_b):
            for i, a in enumerate(from_a):
                sums = self.fragment(2 * i, j) + self.fragment(2 * i + 1, j)
                result = code.vector_op(Do.MMA, a, *b, code.vector(sums), detail=self.dtype)
                for register, value in zip(sums, result.lanes, strict=True):
                    code.assign(register, value)
