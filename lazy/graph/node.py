"""The node: one value in the graph."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import count
from math import prod
from typing import Any

from lazygrad.ops.dtypes import DType
from lazygrad.ops.primitives import MOVEMENT, Op
from lazygrad.ops.shapes import Shape

UNCHECKED = 1 << 62  # the taint of a node that depends on a CHECK which has not run; see runtime/index_faults.py

next_serial = count().__next__


class Node:
    """An op applied to other nodes. Its value never changes; once computed, it becomes a BUFFER of that value.

    A plan asks `ownership.py` who else refers to a node, to know what to keep and what to overwrite.
    So a reference that outlives its use costs memory and copies: never cache nodes. And a reference must count
    once for each reader, so two nodes never share one `srcs` tuple.
    """

    __slots__ = ("__weakref__", "arg", "claimed", "depth", "dtype", "op", "payload", "serial", "shape", "srcs", "taint")

    def __init__(
        self, op: Op, srcs: tuple[Node, ...], arg: Any, shape: Shape, dtype: DType, payload: Any = None
    ) -> None:
        self.op = op
        self.srcs = srcs
        self.arg = arg
        self.shape = shape
        self.dtype = dtype
        self.payload = payload  # the Buffer of a BUFFER, the number of a SCALAR
        self.serial = next_serial()  # work runs in the order it was asked for, which bounds memory as in eager code
        self.claimed = False  # whether a thread must wait for the lock to take it from a cell; see ownership.py
        depth = taint = 0
        for src in srcs:
            if src.depth >= depth:
                depth = src.depth + 1
            if src.taint > taint:
                taint = src.taint
        self.depth: int = depth
        self.taint: int = taint

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    def become(self, buffer: Any) -> None:
        """Swap the recipe for the computed value, which frees whatever only the recipe used."""
        # In this order, since another thread may look between any two lines.
        self.payload = buffer
        self.op = Op.BUFFER
        self.srcs, self.arg, self.depth = (), None, 0

    def __repr__(self) -> str:
        return f"<{self.op.name.lower()} {self.shape} {self.dtype.name}>"


def computed(buffer: Any, shape: Shape, dtype: DType, taint: int = 0) -> Node:
    node = Node(Op.BUFFER, (), None, shape, dtype, buffer)
    node.taint = taint
    return node


def update_depths(nodes: Iterable[Node]) -> None:
    """For `nodes`, which are in order, after the work behind them has been computed."""
    for node in nodes:
        node.depth = 1 + max([src.depth for src in node.srcs], default=-1)


def unshaped(node: Node) -> Node:
    """The node that holds the same elements in the same order. A reshape never needs memory of its own."""
    srcs = node.srcs  # before the op, since another thread may be computing the node
    return srcs[0] if srcs and node.op is Op.RESHAPE else node


def unmoved(node: Node) -> Node:
    """The node that `node` is a view of."""
    while (srcs := node.srcs) and node.op in MOVEMENT:
        node = srcs[0]
    return node
