"""A matvec kernel computes the statistics of its few rows for itself, which saves a norm its kernel.

    before, for x of (4, 768)                    after
    mean = sum(x, axis 1) / 768    a kernel      y, with `mean` as its prologue and `h` inlined
    h    = x - mean                the same
    y    = h @ w                   a kernel

Every workgroup repeats that work. So it is done only for a few short rows, and only if nothing else needs them.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cache

from lazygrad.codegen.axes import reduced_index, reduced_length
from lazygrad.codegen.contraction import Contraction, is_contraction
from lazygrad.codegen.skeletons.combine import REDUCING_OPS
from lazygrad.codegen.target import Limits
from lazygrad.graph.node import Node
from lazygrad.graph.sizes import usual
from lazygrad.ops.dtypes import float32
from lazygrad.ops.primitives import Op
from lazygrad.schedule.inlining import Inlined, bindings
from lazygrad.schedule.probe import Probe
from lazygrad.schedule.storage import Storage, body_of
from lazygrad.schedule.work import Work, needed_work

MOST_ROWS, MOST_ELEMENTS = 8, 1 << 15
MOST_RESULTS = 1 << 18  # so many workgroups would repeat the work that a launch is quicker
MOST_STORED = 6  # nodes that would have been stored
MOST_NODES = 64

_NEEDS_A_SKELETON = frozenset((Op.REDUCE, Op.SCATTER, Op.SCAN, Op.SORT, Op.ATTENTION, Op.STORE, Op.COMMIT))


def _is_statistic(node: Node, product: Contraction) -> bool:
    """Whether `node` is a reduction with as many rows and terms as `product` has."""
    if node.op is not Op.REDUCE or is_contraction(node) or node.arg.kind not in REDUCING_OPS:
        return False
    batches, rows, _, terms = product.sizes
    return node.dtype is float32 and (node.size, reduced_length(node), node.arg.parts) == (batches * rows, terms, 1)


def _candidates(operand: Node, product: Contraction, works: dict[Node, Work], storage: Storage) -> set[Node]:
    """The statistics behind `operand`, and the stored elementwise nodes between them and it."""
    found: set[Node] = set()

    @cache  # many paths may lead to one node
    def visit(node: Node, depth: int) -> bool:
        work = works.get(node)
        if (
            work is None
            or work.in_place
            or node in storage.kept
            or usual(node.size) > usual(operand.size)
            or depth > MOST_STORED
        ):
            return False
        is_statistic = _is_statistic(node, product)
        if node.op in _NEEDS_A_SKELETON and not is_statistic:
            return False
        follows_statistic = [load in found or visit(load, depth + 1) for load in work.needs]
        if is_statistic or any(follows_statistic):
            found.add(node)
        return node in found

    for load in [operand] if operand in storage else body_of(operand, storage).loads:
        visit(load, 1)
    return found


def _reads_own_row(operand: Node, product: Contraction, statistics: list[Node], loads: set[Node]) -> bool:
    """Whether each row of the operand, and of each statistic, needs the statistics of that row alone."""
    probe, (batches, rows, _, terms) = Probe({*loads, *statistics}), product.sizes
    batch, row, term = probe.symbol("batch", batches), probe.symbol("row", rows), probe.symbol("term", terms)
    probe.visit(operand, product.operand_index(product.m, batch, row, term))
    for node in statistics:
        probe.visit(node.srcs[0], reduced_index(node, batch * rows + row, term))
    return all(position == batch * rows + row for node, position in probe.reads if node in statistics)


def _with_prologue(work: Work, works: dict[Node, Work], storage: Storage, limits: Limits) -> Work | None:
    (operand, matrix), product = work.node.srcs, work.node.arg
    _, rows, columns, terms = product.sizes
    if rows > MOST_ROWS or rows * terms > MOST_ELEMENTS or rows * columns > MOST_RESULTS:
        return None
    absorbed = _candidates(operand, product, works, storage)
    if not absorbed or len(absorbed) > MOST_STORED:
        return None
    nodes = work.body.nodes.union(*[works[node].body.nodes for node in absorbed])
    loads = work.body.loads.union(*[works[node].body.loads for node in absorbed]) - absorbed
    body, statistics = Inlined(nodes, loads), [node for node in absorbed if node.op is Op.REDUCE]
    if len(nodes) > MOST_NODES or bindings([*loads, work.node], limits, body.uses_fault_buffer) > limits.bindings:
        return None
    if matrix in absorbed or (matrix not in storage and body_of(matrix, storage).loads & absorbed):
        return None
    return replace(work, body=body, prologue=absorbed) if _reads_own_row(operand, product, statistics, loads) else None


def add_prologues(works: list[Work], storage: Storage, limits: Limits) -> list[Work]:
    """`works`, less those that have become the prologue of all their readers."""
    by_node = {work.node: work for work in works}
    offers = {work.node: _with_prologue(work, by_node, storage, limits) for work in works if work.is_matvec}
    while True:
        result = needed_work([offers.get(work.node) or work for work in works], storage.kept)
        stored = {work.node for work in result}
        in_vain = [work.node for work in result if not stored.isdisjoint(work.prologue)]
        if not in_vain:
            return result
        for node in in_vain:
            offers[node] = None
