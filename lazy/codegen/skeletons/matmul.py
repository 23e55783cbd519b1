"""The matmul skeleton: matrix products of any layout, and an epilogue of whatever is elementwise in their result.

A workgroup computes one tile of the result. At each step along the sum it stages a tile of each operand in shared
memory, and each thread multiplies its own block of the result in registers. The next step's tiles are fetched
meanwhile. Operands come from the evaluator, so transposes, casts, padding and sliding windows cost no copy.
"""

from __future__ import annotations

from itertools import pairwise

from lazygrad.codegen import index as ix
from lazygrad.codegen.axes import part_length
from lazygrad.codegen.contraction import Contraction
from lazygrad.codegen.index import Expr, Index, ceil_div
from lazygrad.codegen.ir import Do, Value, literal, type_of
from lazygrad.codegen.spec import MatmulOperand, MatmulSpec, Tile
from lazygrad.codegen.stores import Element, Writer
from lazygrad.codegen.target import CHUNK
from lazygrad.graph.node import Node
from lazygrad.graph.sizes import usual

PATCH_ROWS, PATCH_COLUMNS = 4, 8  # how the threads of a subgroup are arranged, so that they read few distinct vectors


class OutputTile:
    """Launches a workgroup for each tile of the result, and knows where this workgroup's tile lies."""

    def __init__(self, writer: Writer, spec: MatmulSpec) -> None:
        self.code, self.node = writer.code, spec.node
        self.product: Contraction = spec.node.arg
        self.zero = literal(0.0, writer.working_type(spec.node, spec.node.dtype))
        tile, parts = spec.tile, self.product.parts
        batches, m, n, _ = self.sizes = self.product.sizes
        down, across = ceil_div(m, tile.m), ceil_div(n, tile.n)
        group, _ = self.code.launch(parts * batches * down * across, tile.threads)
        # The short side runs fastest, so its operand stays cached.
        if usual(down) >= usual(across):
            self.part, self.batch, row, column = ix.unflatten(group, (parts, batches, down, across))
        else:
            self.part, self.batch, column, row = ix.unflatten(group, (parts, batches, across, down))
        self.top, self.left = row * tile.m, column * tile.n

    def operand_index(self, operand: MatmulOperand, i: Expr, k: Expr) -> Index:
        return self.product.operand_index(operand.axes, self.batch, i, k)

    def element(self, i: Expr, j: Expr, total: Value) -> Element:
        """The result at row `i` and column `j` of the tile."""
        code, (batches, m, n, _) = self.code, self.sizes
        row, column = self.top + i, self.left + j
        within_part = self.product.result_position(self.batch, code.clamp(row, m), code.clamp(column, n))
        position = self.part * (batches * m * n) + within_part
        in_bounds = code.all(code.below(row, m), code.below(column, n))
        return Element(position, in_bounds, {self.node: code.convert(total, type_of(self.node.dtype))})


class _OperandTile:
    """One operand's way from memory, through registers, into a shared array with a line of `extent` for each term."""

    def __init__(
        self, writer: Writer, output: OutputTile, tile: Tile, operand: MatmulOperand, first: Expr, extent: int
    ) -> None:
        self.writer, self.code, self.output, self.operand = writer, writer.code, output, operand
        self.first, self.extent = first, extent
        self.size, self.terms = output.product.size(operand.axes), output.product.size(output.product.k)
        self.line = extent // 4 + 1  # in vectors; the spare one spreads a column over the memory's banks
        self.array = self.code.share("tile", output.zero.type, 4 * self.line * tile.depth * tile.buffers)
        self.registers: list[Value] = []

        # Neighbouring threads take neighbouring runs of (i, k), in the direction in which the operand is contiguous.
        self.in_chunks = extent * tile.depth % (CHUNK * tile.threads) == 0 and self._lies_in_chunks()
        width = CHUNK if self.in_chunks else 4 if operand.in_vectors else 1
        runs_in_line = (tile.depth if operand.along_k else extent) // width
        self.runs: list[list[tuple[Expr, Expr]]] = []
        for step in range(extent * tile.depth // width // tile.threads):
            run = self.code.thread + step * tile.threads
            line, start = run // runs_in_line, run % runs_in_line * width
            if operand.along_k:
                self.runs.append([(line, start + lane) for lane in range(width)])
            else:
                self.runs.append([(start + lane, line) for lane in range(width)])

    def _chunk_place(self, i: Expr, k: Expr) -> tuple[Node, Expr] | None:
        """The buffer of the chunk of eight 16-bit elements that starts there, if they are one, and its number."""
        operand = self.operand
        places = [(i, k + lane) if operand.along_k else (i + lane, k) for lane in range(CHUNK)]
        indices = [self.output.operand_index(operand, *place) for place in places]
        return None if operand.narrow is None else self.writer.stored_chunk(operand.node, indices, operand.narrow)

    def _chunk_start(self, i: Expr, k: Expr) -> tuple[Expr, Expr]:
        """That of the last chunk, for one that lies beyond the operand."""
        code = self.code

        def clamp(position: Expr, count: int) -> Expr:
            """As one variable, so that it has the form that `_lies_in_chunks` checked."""
            return code.variable(code.index(code.clamp(position, count)), count)

        if self.operand.along_k:
            return clamp(i, self.size), clamp(k // CHUNK, self.terms // CHUNK) * CHUNK
        return clamp(i // CHUNK, self.size // CHUNK) * CHUNK, clamp(k, self.terms)

    def _lies_in_chunks(self) -> bool:
        length = self.terms if self.operand.along_k else self.size
        if self.operand.narrow is None or self.output.zero.type != "f32" or length % CHUNK != 0:
            return False
        any_i, any_k = (self.code.variable(Value(name, "u32"), 1 << 31) for name in ("any_i", "any_k"))
        return self._chunk_place(*self._chunk_start(any_i, any_k)) is not None

    def _fetch_chunk(self, i: Expr, k: Expr) -> Value:
        """Its words as they are, since widening them now would wait for the load."""
        found = self._chunk_place(*self._chunk_start(i, k))
        assert found is not None
        buffer, number = found
        return self.code.vector_op(
            Do.LOAD_WORDS, self.code.index(number), type="u32", detail=self.writer.inputs[buffer]
        )

    def _elements(self, register: Value) -> list[Value]:
        if not self.in_chunks:
            return register.lanes if self.operand.in_vectors else [register]
        halves = [(word, (self.operand.narrow, place)) for word in register.lanes for place in range(2)]
        return [self.code.fresh(Do.UNPACK, word, type="f32", detail=which) for word, which in halves]

    def fetch(self, first_term: Expr) -> None:
        """From memory into registers."""
        code, operand = self.code, self.operand
        fetched = []
        for run in self.runs:
            if self.in_chunks:
                i, k = run[0]
                fetched.append(self._fetch_chunk(self.first + i, first_term + k))
                continue
            places = [(code.clamp(self.first + i, self.size), code.clamp(first_term + k, self.terms)) for i, k in run]
            indices = [self.output.operand_index(operand, i, k) for i, k in places]
            values = [self.writer.term(self.output.node, operand.node, index) for index in indices]
            fetched.append(code.vector(values) if operand.in_vectors else values[0])
        if not self.registers:
            self.registers = [code.declare("fetched", value) for value in fetched]
        else:
            for register, value in zip(self.registers, fetched, strict=True):
                code.assign(register, value)

    def stage(self, first_term: Expr, first_line: Expr) -> None:
        """From registers into shared memory."""
        code, operand, zero = self.code, self.operand, self.output.zero
        for run, register in zip(self.runs, self.registers, strict=True):
            lanes = self._elements(register)
            # Terms past the end are zeroed here and not in `fetch`, where it would wait for the loads.
            conditions = [code.below(first_term + k, self.terms) for _, k in run]
            values = [code.select(exists, lane, zero) for exists, lane in zip(conditions, lanes, strict=True)]
            places = [(first_line + k) * (4 * self.line) + i for i, k in run]
            if operand.in_vectors and not operand.along_k:
                for start in range(0, len(run), 4):
                    code.write(self.array, places[start : start + 4], values[start : start + 4])
            else:
                for place, value in zip(places, values, strict=True):
                    code.do(Do.STORE_LANE, code.index(place // 4), code.index(place % 4), value, detail=self.array)

    def read(self, line: Expr, thread: Expr, count: int) -> list[Value]:
        """A thread's `count` elements of one line, as vectors that are spread evenly over it."""
        gap = self.extent // count
        return [self.code.load(self.array, line * self.line + thread + i * gap, 4) for i in range(count // 4)]


def _thread_place(thread: Expr, tile: Tile) -> tuple[Expr, Expr]:
    """The thread's (row, column) among the threads: patch by patch where whole patches fit, or else row by row."""
    down, across = tile.m // tile.rows, tile.n // tile.columns
    if across <= PATCH_COLUMNS or down % PATCH_ROWS != 0:
        return thread // across, thread % across
    patch, patches_across = thread // (PATCH_ROWS * PATCH_COLUMNS), across // PATCH_COLUMNS
    row = patch // patches_across * PATCH_ROWS + thread // PATCH_COLUMNS % PATCH_ROWS
    return row, patch % patches_across * PATCH_COLUMNS + thread % PATCH_COLUMNS


def write_matmul(writer: Writer, spec: MatmulSpec) -> None:
    code, tile, output = writer.code, spec.tile, OutputTile(writer, spec)
    a = _OperandTile(writer, output, tile, spec.a, output.top, tile.m)
    b = _OperandTile(writer, output, tile, spec.b, output.left, tile.n)
    y, x = _thread_place(code.thread, tile)
    zeros = code.vector([output.zero] * 4)
    sums = [[code.declare("sum", zeros) for _ in range(tile.columns // 4)] for _ in range(tile.rows)]

    def multiply(line: Expr) -> None:
        from_a, from_b = a.read(line, y, tile.rows), b.read(line, x, tile.columns)
        for i, row in enumerate(sums):
            factor = from_a[i // 4].at(i % 4)
            for total, vector in zip(row, from_b, strict=True):
                code.assign(total, code.vector_op(Do.FMA, factor, vector, total, type=total.type))

    start, steps = output.part * part_length(spec.node), ceil_div(part_length(spec.node), tile.depth)
    a.fetch(start)
    b.fetch(start)
    with code.loop(steps) as step:
        first_line = step % tile.buffers * tile.depth
        a.stage(start + step * tile.depth, first_line)
        b.stage(start + step * tile.depth, first_line)
        code.barrier()
        if steps != 1:
            with code.when(code.below(step, steps - 1)):
                following = start + (code.variable(code.index(step), steps - 1) + 1) * tile.depth
                a.fetch(following)
                b.fetch(following)
        code.repeat(tile.depth, lambda line: multiply(first_line + line), tile.depth if code.limits.unroll else 1)
        if tile.buffers == 1:
            code.barrier()

    def store_row(i: Expr, totals: list[Value]) -> None:
        row = (i // 4 * (tile.m // tile.rows) + y) * 4 + i % 4
        runs = []
        for j, total in enumerate(totals):
            first_column = (x + j * (tile.n // tile.columns)) * 4
            runs.append([output.element(row, first_column + lane, total.at(lane)) for lane in range(4)])
        writer.epilogue(runs)

    if spec.unroll_epilogue:
        for i, totals in enumerate(sums):
            store_row(Expr(i), totals)
    else:
        with code.loop(tile.rows) as step:
            store_row(step, sums[0])
            # Registers cannot be indexed, so each row moves up to become the first.
            for upper, lower in pairwise(sums):
                for register, value in zip(upper, lower, strict=True):
                    code.assign(register, value)
