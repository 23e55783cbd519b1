"""The reduce skeleton: several reductions over the same rows, with outputs for each row and for each element.

Several threads, its lanes, share a row, and walk along it in steps. Here four lanes take two columns each:

    column   0 1 2 3 4 5 6 7   8 9 ...
    lane     0 0 1 1 2 2 3 3   0 0 ...
             step 0            step 1

Reductions that do not depend on each other share a pass over the row. After a pass the lanes combine their partial
results, so the next pass and the epilogue can read them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from copy import copy
from itertools import pairwise
from typing import NamedTuple

from lazygrad.codegen.axes import part_length, reduced_index, reduced_length, reduced_position
from lazygrad.codegen.index import ZERO, Expr, ceil_div
from lazygrad.codegen.ir import TRUE, Do, Value, literal, type_of
from lazygrad.codegen.precision import working_dtype
from lazygrad.codegen.skeletons import combine
from lazygrad.codegen.skeletons.combine import REDUCING_OPS, Merge, Partial
from lazygrad.codegen.spec import ReduceSpec
from lazygrad.codegen.stores import Element, Writer
from lazygrad.graph.node import Node
from lazygrad.graph.sizes import varies
from lazygrad.ops.primitives import Op, identity


class _Row(NamedTuple):
    position: Expr  # in the result
    in_bounds: Value
    source: Expr  # the row of the operand, which differs from `position` if the reduction is split
    start: Expr  # the first column of its part
    results: dict[Node, Value]


class _Reducer:
    def __init__(self, writer: Writer, spec: ReduceSpec) -> None:
        self.writer, self.code, self.spec = writer, writer.code, spec
        self.geometry = geometry = spec.geometry
        self.length, self.part_length = reduced_length(spec.node), part_length(spec.node)
        self.steps = ceil_div(self.part_length, geometry.lanes * geometry.width)
        self.full_steps = 0  # those from the start that a row of varying length is known to fill

        # A slot is a set of lanes, and the neighbouring rows that they share.
        slots = geometry.threads // geometry.lanes
        group, thread = self.code.launch(ceil_div(spec.node.size, slots * geometry.rows_each), geometry.threads)
        self.lane = thread // geometry.stride % geometry.lanes
        slot = thread // geometry.lanes if geometry.stride == 1 else thread % geometry.stride
        first_row = (group * slots + slot) * geometry.rows_each
        self.rows = [self._row(first_row + i) for i in range(geometry.rows_each)]

    def _row(self, row: Expr) -> _Row:
        count, parts = self.spec.node.size, self.spec.node.arg.parts
        position, in_bounds = self.code.clamp(row, count), self.code.below(row, count)
        if parts == 1:
            return _Row(position, in_bounds, position, ZERO, {})
        source_rows = count // parts
        return _Row(position, in_bounds, position % source_rows, position // source_rows * self.part_length, {})

    def columns(self, step: Expr, row: _Row) -> list[tuple[Expr, Value]]:
        """The columns that this lane takes in one step, and whether each exists."""
        code, geometry, result = self.code, self.geometry, []
        for i in range(geometry.width):
            within_part = (step * geometry.lanes + self.lane) * geometry.width + i
            column = row.start + within_part
            if step.is_number and step.const < self.full_steps:
                result.append((code.known_below(column, self.length), TRUE))
                continue
            exists = code.below(column, self.length)
            if self.part_length != self.length:
                exists = code.all(exists, code.below(within_part, self.part_length))
            result.append((code.clamp(column, self.length), exists))
        return result

    def sweep(self, visit: Callable[[list[Expr]], None]) -> None:
        """Call `visit` with batches of steps that cover the row: whole batches in a loop, then the rest."""
        geometry, unroll = self.geometry, self.geometry.unroll
        if geometry.is_looped and varies(self.part_length):  # the last batch may overhang
            with self.code.loop(ceil_div(self.part_length, geometry.lanes * geometry.width * unroll)) as iteration:
                visit([iteration * unroll + i for i in range(unroll)])
            return
        iterations = self.part_length // (geometry.lanes * geometry.width * unroll) if geometry.is_looped else 0
        if iterations:
            with self.code.loop(iterations) as iteration:
                visit([iteration * unroll + i for i in range(unroll)])
        rest = [Expr(step) for step in range(iterations * unroll, self.steps)]
        if rest:
            visit(rest)

    def merge(self, node: Node) -> Merge:
        kind = node.arg.kind
        return (
            combine.merge_with(self.code, REDUCING_OPS[kind])
            if kind in REDUCING_OPS
            else combine.merge_by_key(self.code)
        )

    def identity(self, node: Node) -> Partial:
        dtype = working_dtype(node, node.srcs[0].dtype, self.code.limits)
        if node.arg.kind in REDUCING_OPS:
            return (literal(identity(node.arg.kind, dtype), type_of(dtype)),)
        return combine.last_key(type_of(dtype)), combine.LAST_KEY

    def term(self, node: Node, source: Expr, column: Expr) -> Partial:
        code, kind = self.code, node.arg.kind
        value = self.writer.term(node, node.srcs[0], reduced_index(node, source, column))
        if kind in ("max", "min"):
            return (code.opaque(value),)
        if kind in REDUCING_OPS:
            return (value,)
        return combine.sort_key(code, value, descending=kind == "argmax", nan_first=True), code.index(column)

    def lane_result(self, node: Node, row: _Row, steps: list[Expr]) -> Partial:
        """This lane's share of a reduction over some steps."""
        self.writer.results = row.results
        columns = [column for step in steps for column in self.columns(step, row)]
        terms = []
        for column, exists in columns:
            pairs = zip(self.term(node, row.source, column), self.identity(node), strict=True)
            terms.append(tuple([self.code.select(exists, value, neutral) for value, neutral in pairs]))
        return combine.tree_reduce(self.merge(node), terms)

    def lane_results(self, jobs: list[tuple[Node, _Row]]) -> list[Partial]:
        """This lane's share of each reduction over the whole of its row."""
        code = self.code
        if not self.geometry.is_looped:
            return [self.lane_result(node, row, [Expr(step) for step in range(self.steps)]) for node, row in jobs]
        totals = [tuple([code.declare(node.arg.kind, value) for value in self.identity(node)]) for node, _ in jobs]

        def accumulate(steps: list[Expr]) -> None:
            for (node, row), total in zip(jobs, totals, strict=True):
                merged = self.merge(node)(total, self.lane_result(node, row, steps))
                for register, value in zip(total, merged, strict=True):
                    code.assign(register, value)

        self.sweep(accumulate)
        return totals

    def run_pass(self, nodes: Sequence[Node]) -> None:
        jobs = [(node, row) for node in nodes for row in self.rows]
        work = [(self.merge(node), partial) for (node, _), partial in zip(jobs, self.lane_results(jobs), strict=True)]
        combined = combine.all_reduce(self.code, work, self.geometry.lanes, self.geometry.stride)
        for (node, row), (*_key, value) in zip(jobs, combined, strict=True):
            result = self.code.op(
                Op.BITCAST, value, type=self.writer.working_type(node, node.dtype), name=node.arg.kind
            )
            row.results[node] = self.code.convert(result, type_of(node.dtype))

    def elements(self, step: Expr, row: _Row) -> list[Element]:
        result = []
        for column, exists in self.columns(step, row):
            position = reduced_position(self.spec.node, row.position, column)
            result.append(Element(position, self.code.all(row.in_bounds, exists), row.results))
        return result

    def store_elements(self, steps: list[Expr]) -> None:
        """Neighbours in memory are a lane's columns if it takes several at once, and otherwise its rows."""
        if self.geometry.width > 1:
            runs = [self.elements(step, row) for step in steps for row in self.rows]
        else:
            runs = [[element for row in self.rows for element in self.elements(step, row)] for step in steps]
        self.writer.epilogue(runs, per_column=True)

    def store_rows(self) -> None:
        with self.code.when(self.code.below(self.lane, 1)):
            self.writer.epilogue([[Element(row.position, row.in_bounds, row.results) for row in self.rows]])

    def write(self) -> None:
        outputs = self.writer.spec.outputs
        for nodes in self.spec.passes:
            self.run_pass(nodes)
        if any(member.per_column for member in outputs):
            self.sweep(self.store_elements)
        if any(not member.per_column for member in outputs):
            self.store_rows()

    def unrolled(self, more_than: int, steps: int) -> _Reducer:
        """The same, for rows of so many steps, which are held in registers."""
        result = copy(self)
        result.geometry, result.steps = self.geometry._replace(is_looped=False), steps
        result.full_steps = more_than if self.spec.node.arg.parts == 1 else 0
        result.rows = [row._replace(results={}) for row in self.rows]
        return result


def write_reduce(writer: Writer, spec: ReduceSpec) -> None:
    code, reducer = writer.code, _Reducer(writer, spec)
    if not spec.geometry.held_steps:
        reducer.write()
        return
    last_step = Expr(reducer.steps - 1)
    for more_than, steps in pairwise([0, *spec.geometry.held_steps]):
        with code.when(code.below(last_step - more_than, steps - more_than)):
            reducer.unrolled(more_than, steps).write()
    with code.when(code.op(Do.NOT, code.below(last_step, spec.geometry.held_steps[-1]))):
        reducer.write()
