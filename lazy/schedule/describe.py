"""The last pass: from a group to the plain description that a skeleton writes its kernel from.

    the group, on a large GPU                    its description
    reduce, 64 rows of 256 columns               name:     max_sum_64x256
        top   = max(x, axis 1)                   passes:   [top], then [total], which reads top
        total = sum(exp(x - top), axis 1)        geometry: 32 lanes a row, 4 columns at a time, no loop
        y     = exp(x - top) / total             inputs:   x      outputs: y

It runs only for a group whose kernel is not cached.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from math import prod

from lazygrad.codegen.contraction import Axes
from lazygrad.codegen.spec import (
    KernelSpec,
    MatmulOperand,
    MatmulSpec,
    ReduceSpec,
    ScanSpec,
    ScatterSpec,
    SkeletonSpec,
    SortSpec,
)
from lazygrad.codegen.target import Limits
from lazygrad.graph.node import Node
from lazygrad.graph.sizes import varies
from lazygrad.ops.primitives import LEAVES, MOVEMENT, Op
from lazygrad.schedule import attention
from lazygrad.schedule.arguments import Arguments
from lazygrad.schedule.contraction import is_in_vectors, narrow_dtype, runs_along_k
from lazygrad.schedule.donation import Donations
from lazygrad.schedule.geometry import choose_geometry
from lazygrad.schedule.group import Group
from lazygrad.schedule.matvec import choose_teams
from lazygrad.schedule.transposes import describe_map

LONG_EPILOGUE = 12  # nodes; a longer one runs in a loop, or compiling it for every register takes seconds
OPS_IN_NAME = 3  # a map is named for its last few ops
_UNNAMED = LEAVES | MOVEMENT | {Op.STORE, Op.BITCAST, Op.COMMIT}


def _passes(group: Group, reductions: list[Node]) -> list[list[Node]]:
    """The reductions, each in the first pass that comes after all those it reads."""
    ready_after: dict[Node, int] = {}  # how many passes it takes to have each node
    passes: dict[int, list[Node]] = defaultdict(list)
    todo = list(reversed(reductions))
    while todo:
        node = todo[-1]
        missing = [src for src in node.srcs if src in group.nodes and src not in ready_after]
        if missing:
            todo += missing
        elif todo.pop() not in ready_after:
            ready_after[node] = max([ready_after.get(src, 0) for src in node.srcs], default=0)
            if node.op is Op.REDUCE:
                passes[ready_after[node]].append(node)
                ready_after[node] += 1
    return [passes[number] for number in range(len(passes))]


def _matmul(group: Group, limits: Limits) -> MatmulSpec:
    (node,), tile = group.products, group.tile
    product, (left, right) = node.arg, node.srcs
    assert tile is not None

    def operand(source: Node, axes: Axes) -> MatmulOperand:
        along_k = runs_along_k(product, source, axes, group.inputs)
        if tile.on_tensor_cores:  # these copy whole chunks
            return MatmulOperand(source, axes, along_k)
        in_vectors = is_in_vectors(product, source, axes, along_k, group.inputs)
        return MatmulOperand(source, axes, along_k, in_vectors, narrow_dtype(source))

    a, b = operand(left, product.m), operand(right, product.n)
    if tile.on_tensor_cores:
        return MatmulSpec(node, tile, a, b, tensor_core_dtype=narrow_dtype(left, right))
    epilogue = group.nodes - group.sources([node])
    return MatmulSpec(node, tile, a, b, unroll_epilogue=limits.unroll and len(epilogue) <= LONG_EPILOGUE)


def _skeleton(group: Group, limits: Limits) -> SkeletonSpec:
    first = group.members[0]
    match group.skeleton:
        case "map":
            return describe_map(group)
        case "reduce":
            return ReduceSpec(group.reductions[0], _passes(group, group.reductions), choose_geometry(group, limits))
        case "matvec":
            return choose_teams(group, lambda section: _passes(section, section.statistics), limits)
        case "matmul":
            return _matmul(group, limits)
        case "attention":
            return attention.choose_form(first.node, limits)
        case "scatter":
            return ScatterSpec(first)
        case "scan":
            return ScanSpec(first.node)
        case "sort":
            return SortSpec(first.node)


def _named(words: Iterable[str], sizes: Iterable[int]) -> str:
    return "_".join([*words, "x".join("N" if varies(size) else str(size) for size in sizes)])


def _name(group: Group) -> str:
    first = group.members[0].node
    if group.skeleton == "map":
        ops = [node.op for node in sorted(group.nodes, key=lambda node: node.serial) if node.op not in _UNNAMED]
        words = [op.name.lower() for op in dict.fromkeys(ops)]
        return _named(words[-OPS_IN_NAME:] or ["copy"], [group.rows])
    if group.skeleton == "attention":
        return _named(["attention", first.arg.part], first.shape)
    if not group.reductions:
        return _named([group.skeleton], first.shape)
    if not group.products:
        return _named([node.arg.kind for node in group.reductions], [group.rows, group.columns])
    batch, m, _, k = group.products[0].arg.sizes
    n = sum(node.arg.size(node.arg.n) for node in group.products)
    return _named([group.skeleton], [m, n, k] if batch == 1 else [batch, m, n, k])


def _flops(group: Group) -> int:
    if group.skeleton == "attention":
        return attention.attention_flops(group.members[0].node)
    return sum(2 * prod(node.arg.shape) for node in group.products)


def _has_extents(node: Node) -> bool:
    in_arg = node.arg if isinstance(node.arg, tuple) else [node.arg]  # such as the bounds of a check
    return any(map(varies, (*node.shape, *in_arg)))


def describe(group: Group, arguments: Arguments, donations: Donations, checks_only: bool, limits: Limits) -> KernelSpec:
    return KernelSpec(
        name=_name(group),
        skeleton=_skeleton(group, limits),
        members=group.members,
        outputs=group.outputs,
        inputs=arguments.inputs,
        buffers=arguments.buffers,
        donations=donations,
        scalars=arguments.scalars,
        flops=_flops(group),
        has_extents=any(map(_has_extents, [*group.nodes, *arguments.buffers])),
        has_checks=bool(group.checks),
        has_commits=group.has_commits,
        uniform_checks=group.uniform_checks,
        checks_only=checks_only,
    )
