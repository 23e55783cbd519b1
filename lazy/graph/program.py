"""A graph as plain data. It is what a backend compiles, and the key under which the result is cached."""

from __future__ import annotations

from collections.abc import Sequence
from operator import attrgetter
from sys import getrefcount
from typing import Any, NamedTuple

from lazygrad.graph.node import Node
from lazygrad.ops import dtypes
from lazygrad.ops.dtypes import DType
from lazygrad.ops.primitives import Op
from lazygrad.ops.shapes import Shape

# (op, the numbers of the steps it reads, arg, shape, dtype)
Step = tuple[Op, tuple[int, ...], Any, Shape, DType]


class Program(NamedTuple):
    """Steps in the order they were asked for. BUFFER and SCALAR steps get their values at each run, in step order."""

    steps: tuple[Step, ...]
    roots: tuple[int, ...]  # the steps to compute: all different, and none a BUFFER or a RESHAPE
    # Steps that something outside the program still refers to. A plan may keep their values. It may overwrite a
    # BUFFER only if no held step that it leaves uncomputed is that buffer or reads it.
    held: frozenset[int]


def _count_readers(roots: Sequence[Node]) -> dict[Node, int]:
    readers = dict.fromkeys(roots, 0)
    stack = list(readers)
    while stack:
        for src in stack.pop().srcs:
            if src in readers:
                readers[src] += 1
            else:
                readers[src] = 1
                stack.append(src)
    return readers


def linearize(roots: Sequence[Node]) -> tuple[Program, list[Node]]:
    """The program that computes `roots`, and the node of each step."""
    readers = _count_readers(roots)
    # Nothing else refers to this probe, so its count is what our own bookkeeping adds to every node.
    readers[Node(Op.CONST, (), 0, (), dtypes.int32)] = 0
    nodes = sorted(readers, key=attrgetter("serial"))
    counts = list(map(getrefcount, nodes))
    baseline = counts.pop()
    nodes.pop()
    number = {node: i for i, node in enumerate(nodes)}
    look_up = number.__getitem__
    steps = tuple([(node.op, tuple(map(look_up, node.srcs)), node.arg, node.shape, node.dtype) for node in nodes])
    held = frozenset([i for i, node in enumerate(nodes) if counts[i] - baseline > readers[node]])
    return Program(steps, tuple(map(look_up, roots)), held), nodes
