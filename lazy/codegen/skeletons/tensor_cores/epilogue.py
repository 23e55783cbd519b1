"""The epilogue of a product on tensor cores. Results pass through shared memory, to be walked in the output's order."""

from __future__ import annotations

from collections.abc import Callable

from lazygrad.codegen.index import Expr
from lazygrad.codegen.ir import Array
from lazygrad.codegen.skeletons.matmul import OutputTile
from lazygrad.codegen.stores import Writer
from lazygrad.ops.primitives import Op

IN_FLIGHT = 16  # results that a thread loads the epilogue's operands for, before it waits for any


def write_epilogue(
    writer: Writer,
    output: OutputTile,
    array: Array,
    shape: tuple[int, int],
    stride: int,
    row_of: Callable[[Expr], Expr],
) -> None:
    """`array` holds `shape` results, in lines `stride` words apart. `row_of` gives each line's row in the tile."""
    code, (lines, columns), (_, _, n, _) = writer.code, shape, output.sizes
    each, width = lines * columns // code.threads, 4 if n % 4 == 0 else 1
    most = IN_FLIGHT if code.limits.unroll else width
    in_flight = max(count for count in range(width, most + 1, width) if each % count == 0)
    with code.loop(each // in_flight) as step:
        runs = []
        for run in range(in_flight // width):
            first = ((step * (in_flight // width) + run) * code.threads + code.thread) * width
            places = [(first // columns, first % columns + lane) for lane in range(width)]
            totals = [code.op(Op.BITCAST, code.read(array, i * stride + j), type="f32") for i, j in places]
            runs.append([output.element(row_of(i), j, total) for (i, j), total in zip(places, totals, strict=True)])
        writer.epilogue(runs)
