"""A graph as plain data. It is what a backend compiles, and the key under which the result is cached."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from operator import attrgetter
from typing import Any

import numpy as np

from lazygrad.graph.node import Node
from lazygrad.graph.ownership import count_references
from lazygrad.ops.dtypes import DType
from lazygrad.ops.primitives import Op
from lazygrad.ops.shapes import Shape

# (op, the numbers of the steps it reads, arg, shape, dtype)
Step = tuple[Op, tuple[int, ...], Any, Shape, DType]

_SERIAL = attrgetter("serial")


@dataclass(frozen=True)
class Program:
    """Steps in the order they were asked for. BUFFER and SCALAR steps get their values at each run, in step order."""

    # One of these is made and looked up for every read, so it is stored by column, which Python's builtins do fast.
    columns: tuple[tuple[Any, ...], ...]  # every step's op, arg, shape and dtype
    arities: tuple[int, ...]
    edges: tuple[int, ...]  # the steps that each step reads, end to end
    roots: tuple[int, ...]  # the steps to compute: all different, and none a BUFFER or a RESHAPE
    # Steps that something outside the program still refers to. A plan may keep their values. It may overwrite a
    # BUFFER only if no held step that it leaves uncomputed is that buffer or reads it.
    held: frozenset[int]
    # Steps on int64 whose operands and result are known to fit int32. A backend may compute them in 32 bits.
    in_32_bits: frozenset[int] = frozenset()

    @property
    def dtypes(self) -> tuple[DType, ...]:
        return self.columns[3]

    @cached_property
    def steps(self) -> tuple[Step, ...]:
        edges = iter(self.edges)
        rows = zip(self.arities, *self.columns, strict=True)
        return tuple([(op, tuple(islice(edges, arity)), arg, shape, dtype) for arity, op, arg, shape, dtype in rows])


def in_order(roots: Sequence[Node]) -> list[Node]:
    """All that `roots` depend on, in the order in which it was made."""
    seen = set(roots)
    nodes = list(seen)
    for node in nodes:
        for src in node.srcs:
            if src not in seen:
                seen.add(src)
                nodes.append(src)
    nodes.sort(key=_SERIAL)
    return nodes


def linearize(roots: Sequence[Node]) -> tuple[Program, list[Node]]:
    """The program that computes `roots`, and the node of each step."""
    nodes = in_order(roots)
    references = count_references(nodes)
    number = dict(zip(nodes, range(len(nodes)), strict=True))
    edges = tuple([number[src] for node in nodes for src in node.srcs])
    readers = np.bincount(np.fromiter(edges, np.intp, len(edges)), minlength=len(nodes))
    held = frozenset(np.flatnonzero(references > readers).tolist())
    columns = (
        tuple([node.op for node in nodes]),
        tuple([node.arg for node in nodes]),
        tuple([node.shape for node in nodes]),
        tuple([node.dtype for node in nodes]),
    )
    arities = tuple([len(node.srcs) for node in nodes])
    return Program(columns, arities, edges, tuple([number[root] for root in roots]), held), nodes
