"""The matmul skeleton on opaque fragments.

Each subgroup keeps a block of the result in fragments. The operands' tiles pass through shared memory, and the next
are fetched while these are multiplied. The results would not fit in that memory all at once, so they leave in bands:
one row of fragments from each subgroup at a time.
"""

from __future__ import annotations

from collections.abc import Iterator

from lazygrad.codegen.axes import part_length
from lazygrad.codegen.index import ZERO, Expr, ceil_div
from lazygrad.codegen.ir import Array, Value
from lazygrad.codegen.skeletons.matmul import OutputTile
from lazygrad.codegen.skeletons.tensor_cores.chunks import Source, product_source
from lazygrad.codegen.skeletons.tensor_cores.epilogue import write_epilogue
from lazygrad.codegen.skeletons.tensor_cores.opaque.tiles import (
    OperandTile,
    SumsTile,
    add_products,
    subgroup_number,
    zero_sums,
)
from lazygrad.codegen.spec import MatmulOperand, MatmulSpec
from lazygrad.codegen.stores import Writer
from lazygrad.codegen.target import WORD, MatrixUnit


class _Product:
    def __init__(self, writer: Writer, spec: MatmulSpec, unit: MatrixUnit) -> None:
        self.writer, self.code, self.spec, self.tile, self.unit = writer, writer.code, spec, spec.tile, unit
        self.output, tile = OutputTile(writer, spec), spec.tile
        self.array: Array = self.code.share("tiles", "u32", tile.shared_bytes // WORD)
        self.a = self._operand_tile(spec.a, tile.m, start=0)
        self.b = self._operand_tile(spec.b, tile.n, start=self.a.end)
        subgroup, across = subgroup_number(self.code, unit), tile.n // tile.columns
        self.down, self.left = subgroup // across, subgroup % across * tile.columns  # of this subgroup's block
        self.sums = zero_sums(self.code, tile.rows, tile.columns, unit)

    def _operand_tile(self, operand: MatmulOperand, extent: int, start: int) -> OperandTile:
        lines, width = (extent, self.tile.depth) if operand.along_k else (self.tile.depth, extent)
        return OperandTile(self.code, self.array, start, lines, width)

    def _sources(self, step: Expr) -> list[tuple[OperandTile, Source]]:
        output, depth = self.output, self.tile.depth
        return [
            (self.a, product_source(output, self.spec.a, output.top, depth, step)),
            (self.b, product_source(output, self.spec.b, output.left, depth, step)),
        ]

    def _fetch(self, step: Expr) -> None:
        for tile, source in self._sources(step):
            tile.fetch(self.writer, source)

    def _operands(self, fragment: Expr) -> tuple[list[Value], Iterator[Value]]:
        """Those for that fragment of the tiles' depth. Each of the second kind is loaded as it is taken."""
        tile, unit, k, top = self.tile, self.unit, fragment * self.unit.k, self.down * self.tile.rows
        lefts = [self.a.left(top + i, k, self.spec.a.along_k) for i in range(0, tile.rows, unit.m)]
        return lefts, (self.b.right(self.left + j, k, self.spec.b.along_k) for j in range(0, tile.columns, unit.n))

    def _multiply(self, fragment: Expr) -> None:
        add_products(self.code, self.sums, *self._operands(fragment))

    def _fetch_next(self, step: Expr, steps: int) -> None:
        code = self.code
        if steps != 1:
            with code.when(code.all(code.below(step, steps - 1), code.always())):
                self._fetch(code.known_below(step, steps - 1) + 1)

    def add_up(self) -> None:
        code, steps = self.code, ceil_div(part_length(self.spec.node), self.tile.depth)
        fragments = self.tile.depth // self.unit.k
        self._fetch(ZERO)
        with code.loop(steps, rolled=True) as step:  # unrolled, a large tile spills registers
            for tile, source in self._sources(step):
                tile.stage(source)
            code.barrier()
            if self.tile.runs_alone:  # nothing else would multiply while its first operands queued behind the fetch
                lefts, rights = self._operands(ZERO)
                loaded = list(rights)
                self._fetch_next(step, steps)
                add_products(code, self.sums, lefts, iter(loaded))
                for fragment in range(1, fragments):
                    self._multiply(Expr(fragment))
            else:
                self._fetch_next(step, steps)
                code.repeat(fragments, self._multiply, fragments if code.limits.unroll else 1)
            code.barrier()

    def store(self) -> None:
        code, tile, unit = self.code, self.tile, self.unit
        results = SumsTile(code, self.array, 0, tile.m // tile.rows * unit.m, tile.n)
        with code.loop(len(self.sums)) as band:
            for i, row in enumerate(self.sums):  # fragments cannot be indexed
                with code.when(code.below(band - i, 1)):
                    results.store([row], self.down * unit.m, self.left, unit)
            code.barrier()

            def row_of(line: Expr) -> Expr:
                return line // unit.m * tile.rows + band * unit.m + line % unit.m

            write_epilogue(self.writer, self.output, self.array, (results.lines, tile.n), 4 * results.stride, row_of)
            code.barrier()


def write_opaque_matmul(writer: Writer, spec: MatmulSpec) -> None:
    assert spec.tile.unit is not None
    product = _Product(writer, spec, spec.tile.unit)
    product.add_up()
    product.store()
