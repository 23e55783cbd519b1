"""Finding out where a computation reads memory, by writing its code and throwing that away."""

from __future__ import annotations

from collections.abc import Callable, Container
from functools import cache
from itertools import pairwise

from lazygrad.codegen.builder import Builder
from lazygrad.codegen.evaluate import Evaluator
from lazygrad.codegen.index import ZERO, Expr, Index, broadcast, flatten
from lazygrad.codegen.ir import Value, type_of
from lazygrad.codegen.target import WIDEST_LOAD, Limits
from lazygrad.graph.node import Node
from lazygrad.graph.sizes import current, usual, varies
from lazygrad.ops.primitives import ELEMENTWISE, MOVEMENT, Op, Window

FAR = 32  # elements; loads this far apart share no cache line
SAMPLES = 5
MOST_IN_A_WORD = 32  # elements of 4 bits

_ANY_DEVICE = Limits()

At = Callable[[Expr, Expr], Index]  # from two coordinates to an index
InMemory = Container[Node]  # the nodes that are loaded, and not inlined


class Probe(Evaluator):
    """An evaluator that notes each load and its position."""

    def __init__(self, in_memory: InMemory) -> None:
        super().__init__(Builder(_ANY_DEVICE), {}, {})
        self.loaded = in_memory
        self.reads: list[tuple[Node, Expr]] = []
        self._visited: set[tuple[Node, Index]] = set()

    def visit(self, node: Node, index: Index) -> None:
        """Note the loads of `operand`. Code is written only for values that say where another is read."""
        index = broadcast(index, node.shape)
        while node.op in MOVEMENT and node not in self.loaded:
            node, index = node.srcs[0], self._unmove(node, index)
        if (node, index) in self._visited:
            return
        self._visited.add((node, index))
        if node in self.loaded:
            self.reads.append((node, flatten(index, node.shape)))
        else:
            self.visit_operands(node, index)

    def visit_operands(self, node: Node, index: Index) -> None:
        """Note the loads of `compute`."""
        if node.op not in ELEMENTWISE:
            self.compute(node, index)
            return
        for src in node.srcs:
            if src.srcs or src in self.loaded:  # a number loads nothing
                self.visit(src, index)

    def load(self, node: Node, position: Expr) -> Value:
        self.reads.append((node, position))
        return Value(f"read{len(self.reads)}", type_of(node.dtype))

    def symbol(self, name: str, count: int) -> Expr:
        return self.code.variable(Value(name, "u32"), count)


def _mean_stride(samples: list[dict[Node, Expr]]) -> float:
    """How far the loads move from each sample to the next. Larger inputs count for more."""
    total = 0
    for before, after in pairwise(samples):
        gaps = {node: after[node] - before[node] for node in before.keys() & after.keys()}
        # A position that comes from the data has the same form in each sample, wherever that data was read.
        has_new_indices = any(
            node.dtype.kind == "int" and not after[node].terms and gap != ZERO for node, gap in gaps.items()
        )
        for node, gap in gaps.items():
            is_unknown = gap.terms or (has_new_indices and after[node].terms)
            total += usual(node.size) * (FAR if is_unknown else min(abs(current(gap.const)), FAR))
    return total / (len(samples) - 1)


def _at_current_sizes(root: Node, in_memory: InMemory) -> tuple[Node, InMemory]:
    """A copy of a node, down to its loads, that has no extents."""
    loads: set[Node] = set()

    @cache
    def copy(node: Node) -> Node:
        srcs = () if node in in_memory else tuple(map(copy, node.srcs))
        arg = Window(*map(current, node.arg)) if node.op is Op.WINDOW else current(node.arg)
        result = type(node)(node.op, srcs, arg, tuple(map(current, node.shape)), node.dtype)
        if node in in_memory:
            loads.add(result)
        return result

    return copy(root), loads


def runs_along_second(node: Node, at: At, sizes: tuple[int, int], in_memory: InMemory) -> bool:
    """Whether steps along the second coordinate stay closer together in memory than steps along the first."""
    rows, columns = map(current, sizes)
    if any(map(varies, sizes)):  # or no sample could be told from the padding
        node, in_memory = _at_current_sizes(node, in_memory)
    if rows == 1 or columns == 1:
        return rows == 1
    # Sample the middle, since padding hides the order at the edges.
    middle_row, middle_column = (max(size - SAMPLES, 0) // 2 for size in (rows, columns))

    def reads(down: int, across: int) -> dict[Node, Expr]:
        probe = Probe(in_memory)
        index = at(Expr(middle_row + down), Expr(middle_column + across))
        probe.visit(node, tuple([Expr(current(position.const)) for position in index]))
        return dict(probe.reads)

    start = reads(0, 0)
    along_first = [start, *(reads(i, 0) for i in range(1, min(SAMPLES, rows)))]
    along_second = [start, *(reads(0, i) for i in range(1, min(SAMPLES, columns)))]
    return _mean_stride(along_second) <= _mean_stride(along_first)


def loads_vectors(node: Node, at: At, sizes: tuple[int, int], in_memory: InMemory) -> bool:
    """Whether each four steps along the second coordinate read one aligned vector of the largest input."""
    rows, columns = sizes
    if columns % 4 != 0:
        return False
    probe = Probe(in_memory)
    row, vector = probe.symbol("row", rows), probe.symbol("vector", columns // 4)
    for lane in range(4):
        probe.visit(node, at(row, vector * 4 + lane))
    if not probe.reads:
        return True
    largest = max((read for read, _ in probe.reads), key=lambda read: usual(read.size))
    places = [place for read, place in probe.reads if read is largest]
    return places[0] % 4 == ZERO and places == [places[0] + lane for lane in range(4)]


def word_width(node: Node, at: At, sizes: tuple[int, int], in_memory: InMemory) -> int:
    """How many steps along the second coordinate one load from the largest input covers: 1, or from 4 to 32."""
    rows, columns = sizes
    for width in (MOST_IN_A_WORD, 16, 8, 4):
        if columns % width != 0:
            continue
        probe = Probe(in_memory)
        row, word = probe.symbol("row", rows), probe.symbol("word", columns // width)
        for lane in (0, 1, width - 2, width - 1):
            probe.visit(node, at(row, word * width + lane))
        if not probe.reads:
            return 4 if columns % 4 == 0 else 1
        largest = max((read for read, _ in probe.reads), key=lambda read: usual(read.nbytes))
        first, *others = [place for read, place in probe.reads if read is largest]
        gaps, in_a_word = [place - first for place in others], WIDEST_LOAD // largest.dtype.itemsize
        if first % 4 == ZERO and all(gap.is_number and 0 <= gap.const < max(in_a_word, 4) for gap in gaps):
            return width
    return 1
