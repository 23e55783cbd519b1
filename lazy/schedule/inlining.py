"""What it takes to compute a node where it is read: arithmetic, loads and bindings."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from lazygrad.codegen.ir import FAULT_OPS
from lazygrad.codegen.target import WORD, Limits
from lazygrad.graph.node import Node
from lazygrad.ops.primitives import LEAVES, MOVEMENT, Op

# In additions. An op that is not here costs one.
_COSTS = {
    **dict.fromkeys((*LEAVES, *MOVEMENT, Op.BITCAST), 0),
    **dict.fromkeys((Op.EXP, Op.LOG, Op.SQRT, Op.RSQRT, Op.DIV, Op.GATHER), 3),
    **dict.fromkeys((Op.EXPM1, Op.LOG1P, Op.SIN, Op.COS, Op.TANH, Op.ERF, Op.REM, Op.POW, Op.ATAN2), 8),
    Op.RANDOM: 60,
}


class Inlined(NamedTuple):
    """What reading a node takes: the nodes that are computed inline, and those that are loaded from memory."""

    nodes: set[Node]
    loads: set[Node]

    @property
    def cost(self) -> int:
        return sum(_COSTS.get(node.op, 1) for node in self.nodes if not widens(node))

    @property
    def uses_fault_buffer(self) -> bool:
        return any(node.op in FAULT_OPS for node in self.nodes)


def widens(node: Node) -> bool:
    """Whether `node` is a cast that costs next to nothing: within its kind, to the type of a register."""
    return node.op is Op.CAST and node.dtype.itemsize >= WORD and node.dtype.kind == node.srcs[0].dtype.kind


def needs_fault_buffer(nodes: Iterable[Node]) -> bool:
    """Whether a kernel that computes `nodes` may. Any slice write may stand for a COMMIT."""
    return not {*FAULT_OPS, Op.UPDATE}.isdisjoint([node.op for node in nodes])


def bindings(buffers: Iterable[Node], limits: Limits, with_fault_buffer: bool = False) -> int:
    count = 1 if with_fault_buffer else 0
    for node in buffers:
        count += limits.segments(node.nbytes)
    return count
