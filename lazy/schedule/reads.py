"""Where a member of a group reads the stored nodes, in terms of the group's row and column.

A thread has in its registers only what belongs to its own row and column. So fusion and donation both ask whether a
read is at that position.
"""

from __future__ import annotations

from lazygrad.codegen.axes import part_length, reduced_index, reduced_position
from lazygrad.codegen.index import Expr, unflatten
from lazygrad.codegen.spec import Member
from lazygrad.graph.node import Node
from lazygrad.graph.operands import written_value
from lazygrad.ops.primitives import Op
from lazygrad.schedule.group import Group
from lazygrad.schedule.probe import InMemory, Probe


def probe_element(probe: Probe, member: Member, position: Expr) -> None:
    """Note what a member that is no reduction reads for one of its elements."""
    node, index = member.node, unflatten(position, member.shape)
    if member.in_place:
        probe.starts(node, node.shape, member.shape)
        probe.visit(written_value(node), index)
    else:
        probe.visit_operands(node, index)


class Reads:
    """For any member but a contraction."""

    def __init__(self, group: Group, member: Member, in_memory: InMemory) -> None:
        probe = Probe(in_memory)
        self.row, column = probe.symbol("row", group.rows), probe.symbol("column", group.columns)
        self.element = reduced_position(group.reductions[0], self.row, column) if group.sees_whole_rows else None
        if member.node.op is Op.REDUCE:
            self._probe_term(probe, member.node, group.rows, column)
        else:
            position = self.position_of(member)
            assert position is not None
            probe_element(probe, member, position)
        self.pairs = probe.reads  # each node that is read, and where

    def _probe_term(self, probe: Probe, reduction: Node, rows: int, column: Expr) -> None:
        source_rows = rows // reduction.arg.parts
        row, part = self.row % source_rows, self.row // source_rows
        probe.visit(reduction.srcs[0], reduced_index(reduction, row, part * part_length(reduction) + column))

    def position_of(self, member: Member) -> Expr | None:
        """The element of `member` that this thread computes."""
        return self.element if member.per_column else self.row
