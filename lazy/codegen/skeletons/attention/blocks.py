"""What a workgroup of the attention skeleton can do with its rows. The passes are written in these steps.

A workgroup owns a block of rows (queries, or keys for their gradients), and streams the other side past it. A few
neighbouring threads, its lanes, share each owned row: each takes some of the streamed rows when scoring, and some of
the result's columns when adding up. A subclass does the multiplying, on tensor cores or without them.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

from lazygrad.codegen.index import Expr, ceil_div, unflatten
from lazygrad.codegen.ir import Array, Value
from lazygrad.codegen.skeletons.attention.scores import Scores
from lazygrad.codegen.spec import AttentionSpec
from lazygrad.codegen.stores import Writer
from lazygrad.graph.node import Node
from lazygrad.ops.primitives import Op

Grid = list[list[Value]]  # a thread's registers, with a list for each of its owned rows


class Rows(NamedTuple):
    """Rows of q, k, v or d_out, and the shared memory that they pass through."""

    node: Node
    array: Array
    height: int
    width: int  # with its padding


class Block(ABC):
    owned: list[Expr]  # this thread's rows

    def __init__(self, writer: Writer, spec: AttentionSpec) -> None:
        self.writer, self.code, self.part = writer, writer.code, spec.node.arg.part
        self.blocking = blocking = spec.blocking
        batches, heads, self.owned_count, *_ = spec.node.shape
        blocks = ceil_div(self.owned_count, blocking.block)
        group, thread = self.code.launch(blocks * batches * heads, blocking.threads)
        block, batch, head = unflatten(group, (blocks, batches, heads))
        # Under a causal mask, start with the blocks that have most to do: the first keys, or the last queries.
        if self.part not in ("dk", "dv"):
            block = Expr(blocks - 1) - block
        self.first = block * blocking.block
        self.scores = Scores(writer, spec.node, batch, head)
        self.lane = thread % blocking.lanes

    @abstractmethod
    def owned_rows(self, node: Node) -> Rows: ...

    def streamed_rows(self, node: Node) -> Rows:
        return self.owned_rows(node)._replace(height=self.blocking.step)

    @abstractmethod
    def fill(self, rows: Rows, first: Expr, are_keys: bool) -> None:
        """Load what the block keeps of some owned rows."""

    @abstractmethod
    def stream(
        self, both: tuple[Rows, Rows], count: int, *, are_keys: bool, start: Value | None, stop: Value | None
    ) -> AbstractContextManager[Expr]:
        """Loop over the other side a step at a time, and give the number of the step's first row."""

    @abstractmethod
    def streamed(self, first: Expr) -> list[Expr]:
        """This thread's streamed rows, in the step that begins at `first`."""

    @abstractmethod
    def products(self, owned: Rows, streamed: Rows) -> Grid:
        """The dot product of each of this thread's owned rows with each of its streamed rows."""

    @abstractmethod
    def sums(self, rows: Rows) -> Grid:
        """Registers in which to add up rows that are as wide as `rows`."""

    @abstractmethod
    def accumulate(self, sums: Grid, weights: Grid, streamed: Rows) -> None:
        """Add the streamed rows, weighted, to each owned row's sum."""

    @abstractmethod
    def vectors(self, totals: list[Value]) -> list[tuple[Expr, list[Value]]]:
        """This thread's share of a row of sums, as runs of four with each run's number."""

    def next_maximum(self, old: Value, found: Value) -> Value:
        """What a row's scores are lowered by from this step on, when the greatest so far is `found`."""
        return found

    def rescale(self, sums: Grid, i: int, factor: Value) -> None:
        """Multiply the sums of owned row `i`, before the next `accumulate`."""
        for total in sums[i]:
            self.code.assign(total, self.code.op(Op.MUL, factor, total))

    def store(self, part: str, sums: Grid, finish: Callable[[int, Value], Value]) -> None:
        """Store `finish(i, sum)` for each sum of owned row `i`, if the kernel is to give that part."""
        code, node = self.code, self.scores.parts.get(part)
        if node is None:
            return
        width, target = node.shape[-1], self.writer.outputs[node]
        stored_together = [[0, 1, 2, 3]] if width % 4 == 0 else [[0], [1], [2], [3]]
        for i, (row, totals) in enumerate(zip(self.owned, sums, strict=True)):
            start = self.scores.position(node, code.clamp(row, self.owned_count)) * width
            for vector, run in self.vectors(totals):
                for lanes in stored_together:
                    columns = [vector * 4 + lane for lane in lanes]
                    with code.when(code.all(code.below(row, self.owned_count), code.below(columns[0], width))):
                        values = [finish(i, run[lane]) for lane in lanes]
                        code.write(target, [start + column for column in columns], values)
