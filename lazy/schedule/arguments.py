"""The arguments of a group's kernel, and its key. Groups with one key, such as a model's layers, share a kernel."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from lazygrad.codegen.precision import Node32
from lazygrad.graph.node import Node
from lazygrad.graph.operands import attention_operands, operands_after_base
from lazygrad.ops.dtypes import DType
from lazygrad.ops.primitives import Op
from lazygrad.schedule.contraction import narrow_dtype
from lazygrad.schedule.donation import Donations
from lazygrad.schedule.group import Group


class Arguments(NamedTuple):
    """In the order in which the kernel takes them, which follows from the group's structure alone."""

    inputs: list[Node]
    buffers: list[Node]  # the inputs, then the outputs that are not written over one of them
    scalars: list[Node]
    key: Hashable


def _operands_first(group: Group) -> dict[Node, tuple[Node, ...]]:
    """All that the kernel loads or computes, each after its operands, and those operands."""
    in_place = {member.node for member in group.members if member.in_place}
    result: dict[Node, tuple[Node, ...]] = {}

    def visit(node: Node) -> None:
        operands = () if node in group.inputs else operands_after_base(node) if node in in_place else node.srcs
        for operand in operands:
            if operand not in result:
                visit(operand)
        result[node] = operands

    for member in group.members:
        if member.node not in result:
            visit(member.node)
    return result


def _narrow_operands(group: Group) -> DType | None:
    """What lets it use tensor cores. That may lie behind its inputs, if they were widened and then stored."""
    if group.skeleton == "attention":
        return narrow_dtype(*attention_operands(group.members[0].node).matrices)
    return narrow_dtype(*group.products[0].srcs) if group.skeleton == "matmul" else None


def list_arguments(group: Group, donations: Donations) -> Arguments:
    number: dict[Node, int] = {}
    steps: list[Hashable] = []
    inputs, scalars = [], []
    for node, operands in _operands_first(group).items():
        number[node] = len(steps)
        if node in group.inputs:
            inputs.append(node)
            steps.append((node.shape, node.dtype))
        else:
            if node.op is Op.SCALAR:
                scalars.append(node)
            srcs = tuple(map(number.__getitem__, operands))
            steps.append((node.op, srcs, node.arg, node.shape, node.dtype, isinstance(node, Node32)))
    members = []
    for member in group.members:
        node, *placement = member
        donor = number.get(donations[node]) if node in donations else None
        members.append((number[node], *placement, member in group.outputs, donor))
    sections = tuple([(len(each.members), each.distance) for each in group.sections or [group]])
    key = (group.skeleton, group.tile, _narrow_operands(group), tuple(steps), tuple(members), sections)
    own_buffers = [member.node for member in group.outputs if donations.get(member.node) not in group.inputs]
    return Arguments(inputs, inputs + own_buffers, scalars, key)
