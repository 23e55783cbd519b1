"""A stored node with all that has been settled about it, which is what fusion puts in kernels."""

from __future__ import annotations

from collections.abc import Set
from dataclasses import dataclass
from functools import cached_property

from lazygrad.codegen.spec import Tile
from lazygrad.graph.node import Node
from lazygrad.graph.operands import written_base
from lazygrad.schedule.inlining import Inlined


@dataclass
class Work:
    node: Node
    body: Inlined
    in_place: bool = False
    guarded: bool = False
    # A contraction has a tile, or else takes the matvec skeleton.
    tile: Tile | None = None
    is_matvec: bool = False
    prologue: Set[Node] = frozenset()  # nodes that would have been stored, and are in its body instead

    @cached_property
    def needs(self) -> list[Node]:
        """What must be in memory first, in a fixed order."""
        loads = sorted(self.body.loads, key=lambda load: load.serial)
        return [written_base(self.node), *loads] if self.in_place else loads


def needed_work(works: list[Work], kept: set[Node]) -> list[Work]:
    """Those that lead to a node which the plan keeps."""
    needed, live = set(kept), []
    for work in reversed(works):
        if work.node in needed:
            needed.update(work.needs)
            live.append(work)
    return live[::-1]
