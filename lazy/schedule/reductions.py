"""Settles how each reduction runs: in which skeleton, and whole or in parts.

One workgroup would take too long over a row of a million, so that is split:

    before                      after
    x          (1048576,)       parts = sum(x) in 32 parts      (32, 1)
    y = sum(x) (1,)             total = sum(parts)              (1, 1)
                                y     = STORE(total)            (1,)

The result is a `Work` for each stored node, which is what fusion puts in kernels.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable

from lazygrad.codegen.axes import part_length, reduced_length
from lazygrad.codegen.contraction import is_contraction
from lazygrad.codegen.index import ceil_div
from lazygrad.codegen.spec import Tile
from lazygrad.codegen.target import Limits
from lazygrad.graph import build
from lazygrad.graph.node import Node
from lazygrad.graph.sizes import guard_at_most, usual, varies
from lazygrad.ops.primitives import Op, Reduction
from lazygrad.schedule import tiles
from lazygrad.schedule.contraction import problem_of, source_of
from lazygrad.schedule.geometry import runs_along_columns
from lazygrad.schedule.inlining import Inlined
from lazygrad.schedule.matvec import FEWEST_TERMS, suits_matvec
from lazygrad.schedule.storage import Storage, body_of
from lazygrad.schedule.tiles import Problem, Tiling
from lazygrad.schedule.work import Work, needed_work

ChooseTiling = Callable[[Problem], Tiling]

FEWEST_TILED_ROWS = 4

# When to split a reduction. Lengths count columns.
SHORT_ROW = 256  # is never split
SMALL_REDUCTION = 1 << 20  # elements in all; a second launch would cost a smaller one more than it saves
LONGEST_CONTIGUOUS_ROW, CONTIGUOUS_PART = 1 << 17, 1 << 15
# An argmax takes several operations for each element, so a few rows of it are split sooner.
LONGEST_SEARCH, SEARCH_PART = 1 << 15, 2048
# Where neighbours in memory belong to different rows, few threads share a row, so parts are shorter.
LONGEST_STRIDED_PART, SHORTEST_STRIDED_PART = 8192, 128
ROWS_PER_UNIT = 128  # that it takes to fill the device
FEW_ROWS, PART_OF_FEW_ROWS = 32, 4096
OUTGROWN = 4  # times the length that a split was chosen for. Longer parts would be slow, and lose accuracy


def choose_parts(node: Node, storage: Storage, limits: Limits) -> int:
    """Into how many parts to split a reduction, so that it fills the device and no thread's sum gets long."""
    rows, columns = usual(node.size), usual(reduced_length(node))
    is_small = columns <= LONGEST_STRIDED_PART and rows * columns < SMALL_REDUCTION
    if columns <= SHORT_ROW or is_small:
        return 1
    if runs_along_columns(node, storage):
        return 1 if columns <= LONGEST_CONTIGUOUS_ROW else ceil_div(columns, CONTIGUOUS_PART)
    if rows < FEW_ROWS:
        to_fill_device = columns // PART_OF_FEW_ROWS
    else:
        to_fill_device = min(ceil_div(ROWS_PER_UNIT * limits.units, rows), columns // SHORTEST_STRIDED_PART)
    return max(to_fill_device, ceil_div(columns, LONGEST_STRIDED_PART))


def _extreme_sought(node: Node) -> Hashable:
    """It is the same for an argmax and a maximum of the same rows."""
    return node.srcs, node.arg.axes, node.arg.kind.removeprefix("arg")


def _long_searches(reductions: list[Node], storage: Storage) -> set[Node]:
    """Each argmax or argmin of a few long rows, and the maximum or minimum of those rows, which it finds anyway."""
    searched = {
        _extreme_sought(node)
        for node in reductions
        if node.arg.kind in ("argmax", "argmin")
        and usual(node.size) < FEW_ROWS
        and LONGEST_SEARCH < usual(reduced_length(node)) <= LONGEST_CONTIGUOUS_ROW
        and runs_along_columns(node, storage)
    }
    return {node for node in reductions if _extreme_sought(node) in searched}


def _split(node: Node, parts: int, storage: Storage, limits: Limits, tile: Tile | None) -> list[Work]:
    """Work for the parts of a reduction, and for combining them. `node` stays, to pass the result to its readers."""
    kind, partials = node.arg.kind, []

    def by_part(kind: str) -> Node:
        """A reduction of `kind` over each part. An argmax and a maximum of the same rows share one."""
        arg = node.arg._replace(kind=kind, parts=parts)
        dtype = node.dtype if kind == node.arg.kind else node.srcs[0].dtype
        key, body = (node.srcs, arg, dtype), storage.bodies[node]
        if kind == "sum" or key not in storage.partials:  # a product's parts are too large to keep for another
            storage.partials[key] = partial = type(node)(Op.REDUCE, node.srcs, arg, (parts, *node.shape), dtype)
            storage.reasons[partial] = "it is one part of a long reduction"
            partials.append(Work(partial, Inlined(body.nodes - {node} | {partial}, body.loads), tile=tile))
        return build.reshape(storage.partials[key], (parts, node.size))

    if kind in ("argmax", "argmin"):
        # Each part finds a position and the value there. The result is the position that the best part found.
        positions, values = by_part(kind), by_part(kind.removeprefix("arg"))
        combined = build.reduce(kind, values, (0,))
        result = build.gather(positions, combined, 0)
    else:
        result = combined = build.reduce(kind, by_part(kind), (0,))
    node.op, node.srcs, node.arg = Op.STORE, (build.reshape(result, node.shape),), None
    storage.reasons[combined] = storage.reasons[node]
    storage.bodies[combined] = body_of(combined, storage)
    return [*partials, *_settle_reduction(combined, storage, limits), Work(node, body_of(node, storage))]


def _unfold(node: Node, storage: Storage) -> None:
    """Turn a contraction that suits neither of its skeletons back into a sum of a MUL."""
    product = node.arg
    terms = type(node)(Op.MUL, node.srcs, None, product.shape, node.dtype)
    node.srcs, node.arg = (terms,), Reduction("sum", product.k)
    storage.bodies[node] = body_of(node, storage)


def _settle_reduction(node: Node, storage: Storage, limits: Limits) -> list[Work]:
    parts = choose_parts(node, storage, limits)
    return _split(node, parts, storage, limits, None) if parts > 1 else [Work(node, storage.bodies[node])]


def _swept_inputs(reductions: list[Node], storage: Storage) -> set[Node]:
    """The stored nodes that a plain reduction passes over."""
    return {load for node in reductions for load in storage.bodies[node].loads if load.size == node.srcs[0].size}


def _settle_contraction(
    node: Node, swept: set[Node], storage: Storage, limits: Limits, choose: ChooseTiling
) -> list[Work]:
    product, (a, b) = node.arg, node.srcs
    _, m, n, k = sizes = tuple(map(usual, product.sizes))
    if n < m:  # the matvec skeleton wants the few rows in `a`
        product, a, b = product._replace(m=product.n, n=product.m), b, a
    # A weighted sum of rows that other reductions pass over, as in a norm's gradient, can share their kernel.
    is_one_of_several = min(m, n) == 1 and source_of(b) in swept
    if not is_one_of_several and suits_matvec(product, b, storage, limits):
        node.arg, node.srcs = product, (a, b)
        return [Work(node, storage.bodies[node], is_matvec=True)]
    # Sizes that vary rule the matvec skeleton out, and a tile that is mostly empty is the next best.
    stands_in_for_matvec = any(map(varies, product.sizes)) and min(m, n) >= FEWEST_TILED_ROWS and k >= FEWEST_TERMS
    if node.dtype.kind == "float" and (tiles.is_worth_tiling(sizes) or stands_in_for_matvec):
        tile, parts = choose(problem_of(node, storage, limits))
        return (
            _split(node, parts, storage, limits, tile) if parts > 1 else [Work(node, storage.bodies[node], tile=tile)]
        )
    _unfold(node, storage)
    return _settle_reduction(node, storage, limits)


def list_work(nodes: list[Node], storage: Storage, limits: Limits, choose: ChooseTiling) -> list[Work]:
    """The work that the plan's results need, in order."""
    works: list[Work] = []
    reductions = [node for node in storage.bodies if node.op is Op.REDUCE and not is_contraction(node)]
    swept, searches = _swept_inputs(reductions, storage), _long_searches(reductions, storage)
    for node in nodes:
        if node not in storage.reasons or node.size == 0:
            continue
        if is_contraction(node):
            works += _settle_contraction(node, swept, storage, limits, choose)
        elif node in searches:
            works += _split(node, ceil_div(usual(reduced_length(node)), SEARCH_PART), storage, limits, None)
        elif node.op is Op.REDUCE:
            works += _settle_reduction(node, storage, limits)
        else:
            works.append(Work(node, storage.bodies[node], node in storage.in_place, node in storage.guarded))
    for work in works:
        if work.node.op is Op.REDUCE and varies(length := part_length(work.node)):
            guard_at_most(length, max(OUTGROWN * usual(length), LONGEST_STRIDED_PART))
    return needed_work(works, storage.kept)
