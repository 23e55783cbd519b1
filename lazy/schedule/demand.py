"""How often each node's elements would be computed if it were inlined into its readers."""

from __future__ import annotations

from collections.abc import Container, Hashable
from enum import IntEnum

from lazygrad.codegen.contraction import is_contraction
from lazygrad.graph.node import Node
from lazygrad.graph.operands import attention_operands
from lazygrad.graph.sizes import usual
from lazygrad.ops.primitives import ELEMENTWISE, MOVEMENT, Op
from lazygrad.schedule.inlining import widens


class Demand(IntEnum):
    """How a node is read. Each asks for it to be cheaper than the one before, if it is to be inlined."""

    ONCE = 0
    SHARED = 1  # by several kernels, at several places in one, or from outside the plan
    REPEATED = 2  # each element many times, as in a broadcast
    STREAMED = 3  # in the inner loop of a matrix product whose other side is so short that it takes each about once
    OPERAND = 4  # in the inner loop of any other matrix product, or of attention


ONCE, SHARED, REPEATED, STREAMED, OPERAND = Demand
SHORT_SIDE = 128  # of a product: one or two tiles


def _repeated_if_smaller(src: Node, size: int) -> Demand:
    return REPEATED if usual(src.size) < usual(size) else ONCE


def _demands_on_operands(node: Node) -> list[Demand]:
    """How computing each element of `node` once reads each of its operands."""
    if node.op in ELEMENTWISE:
        return [ONCE if src.shape == node.shape else _repeated_if_smaller(src, node.size) for src in node.srcs]
    if is_contraction(node):
        _, m, n, _ = node.arg.sizes
        return [STREAMED if usual(other_side) <= SHORT_SIDE else OPERAND for other_side in (n, m)]
    if node.op is Op.ATTENTION:
        operands = attention_operands(node)
        (batches, heads, queries, _), (_, _, keys, _) = operands.q.shape, operands.k.shape
        scores = batches * heads * queries * keys
        return [OPERAND if src in operands.matrices else _repeated_if_smaller(src, scores) for src in node.srcs]
    if node.op is Op.SCATTER:
        return [ONCE, REPEATED, ONCE]  # (base, index, value): a thread compares its index with its neighbours'
    size = node.size
    if node.op is Op.UPDATE:
        _base, _value, *starts = node.srcs
        return [ONCE, ONCE, *(_repeated_if_smaller(start, size) for start in starts)]
    return [_repeated_if_smaller(src, size) for src in node.srcs]


def _keeps_positions(node: Node) -> bool:
    return node.op is Op.RESHAPE or node.op not in MOVEMENT


def find_demand(nodes: list[Node], in_memory: Container[Node], held: Container[Node]) -> dict[Node, Demand]:
    """Walks from the results backwards."""
    demand = dict.fromkeys(nodes, ONCE)
    # Reads with the same owner are at the same position in one kernel, so they share a register.
    first_owner: dict[Node, Hashable] = {}
    for node in reversed(nodes):
        if node in held:
            demand[node] = max(demand[node], SHARED)
        if not node.srcs:
            continue
        is_inlined = node not in in_memory
        # A view or a widening cast is free, so what is asked of it is asked of its operand.
        is_free = node.op in MOVEMENT or widens(node)
        passed_on = demand[node] if is_inlined and is_free else ONCE
        if passed_on is STREAMED and node.op is Op.WINDOW:  # windows overlap
            passed_on = OPERAND
        owner: Hashable = node
        if node.op is Op.ATTENTION:
            owner = Op.ATTENTION  # the parts of an attention share its mask, which is as large as the scores
        elif is_inlined and demand[node] is ONCE and _keeps_positions(node):
            owner = first_owner.get(node)
        for src, direct in zip(node.srcs, _demands_on_operands(node), strict=True):
            has_another_owner = first_owner.setdefault(src, owner) != owner
            if direct or passed_on or has_another_owner:
                demand[src] = max(demand[src], direct, passed_on, SHARED if has_another_owner else ONCE)
    return demand
