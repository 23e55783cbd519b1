"""Finds the maps that transpose, in which a thread must take a block of elements and not a run.

y = x.T.contiguous()       a run of y: 4 loads of one element, far apart, and 1 vector stored
                           a block of 4 x 4: 4 vectors loaded, and 4 stored
"""

from __future__ import annotations

from math import prod

from lazygrad.codegen import index as ix
from lazygrad.codegen.index import Expr, Index
from lazygrad.codegen.skeletons.map import PATCH
from lazygrad.codegen.spec import MapSpec
from lazygrad.graph.node import Node
from lazygrad.graph.sizes import usual
from lazygrad.ops.primitives import Op
from lazygrad.schedule.group import Group
from lazygrad.schedule.probe import InMemory, loads_vectors

LARGE = 1 << 20  # elements. A smaller map stays in the cache, and needs all the threads that it can get


def _loads_vectors_along(node: Node, axis: int, in_memory: InMemory) -> bool:
    others = tuple([each for each in range(len(node.shape)) if each != axis])

    def at(rest: Expr, along: Expr) -> Index:
        return ix.assemble(node.shape, (others, rest), ((axis,), along))

    return loads_vectors(node, at, (node.size // node.shape[axis], node.shape[axis]), in_memory)


def describe_map(group: Group) -> MapSpec:
    node = group.outputs[0].node if group.outputs else None
    may_transpose = usual(group.rows) >= LARGE and any(each.op is Op.PERMUTE for each in group.nodes)
    if node is None or not may_transpose or any(member.in_place for member in group.members):
        return MapSpec(group.rows)
    if _loads_vectors_along(node, len(node.shape) - 1, group.inputs):
        return MapSpec(group.rows)
    for axis, height in enumerate(node.shape[:-1]):
        width = prod(node.shape[axis + 1 :])
        fills_a_patch = usual(height) >= 4 * PATCH[0] and usual(width) >= 4 * PATCH[1] and width % 4 == 0
        if fills_a_patch and _loads_vectors_along(node, axis, group.inputs):
            return MapSpec(group.rows, (height, width))
    return MapSpec(group.rows)
