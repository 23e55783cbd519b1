"""Taking writes back when the plan for them fails.

A write that stayed pending would be tried again at each read. After a batch that was too large for the device, the
weights could then never be read. So an optimizer's step and a call under `jit` are each a transaction:

    with Transaction() as transaction:
        transaction.save(cell)
        transaction.on_failure(undo)  # for what changes on the host, such as a count of steps
        ...  # write the cell, and compute it
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Self

from lazygrad.graph import build
from lazygrad.graph.node import Node, computed, unshaped
from lazygrad.graph.program import in_order
from lazygrad.ops.primitives import Op
from lazygrad.runtime.backend import Buffer
from lazygrad.runtime.cell import Cell, watching

Undo = Callable[[], None]


@dataclass(slots=True)
class _Saved:
    """What a cell held. It must not hold the node itself, since that would keep a plan from writing over it."""

    cell: Cell
    node: weakref.ref[Node]
    buffer: Buffer | None
    taint: int


class Transaction:
    """If its block raises, the writes that are still pending are taken back.

    While `jit` records, the block computes nothing. Its undos then pass to the recording, which runs in a transaction
    of its own at each call.
    """

    __slots__ = ("_adopted", "_saved", "_undos")

    def __init__(self, undos: Iterable[Undo] = ()) -> None:
        self._undos = list(undos)
        self._saved: list[_Saved] = []
        self._adopted: list[tuple[Cell, weakref.ref[Node]]] = []

    def save(self, cell: Cell, old: Node | None = None) -> None:
        """After a failure, `cell` goes back to `old`, or to what it holds now."""
        source = unshaped(old or cell.node)
        buffer = source.payload if source.op is Op.BUFFER else None
        self._saved.append(_Saved(cell, weakref.ref(source), buffer, source.taint))

    def adopt(self, cell: Cell, old: weakref.ref[Node]) -> None:
        """Take in updates from before the block. `cell` goes back to `old` only if it is still computed from that."""
        self._adopted.append((cell, old))

    def on_failure(self, undo: Undo) -> None:
        """After a failure, the undos are called from the last to the first."""
        self._undos.append(undo)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        watcher = watching.watcher
        if watcher is None and error_type is not None:
            self._roll_back()
        elif watcher is not None and error_type is None:
            for undo in self._undos:
                watcher.on_failure(undo)

    def _roll_back(self) -> None:
        for cell, reference in self._adopted:
            old = reference()
            if old is not None and old in in_order([cell.node]):
                cell.node = build.reshape(old, cell.node.shape)
        changed = [saved for saved in self._saved if unshaped(saved.cell.node) is not saved.node()]
        pending = [saved for saved in changed if unshaped(saved.cell.node).op is not Op.BUFFER]
        if changed and not pending:
            return  # the plan ran, and the error came after it, as Ctrl-C may
        _restore(pending)
        for undo in reversed(self._undos):
            undo()


def _restore(pending: list[_Saved]) -> None:
    revived: dict[Buffer, Node] = {}  # cells that shared a node must again, or a plan could write over both
    for saved in pending:
        cell, buffer = saved.cell, saved.buffer
        old, new = saved.node(), cell.node
        if old is None and buffer is not None:
            old = revived.setdefault(buffer, computed(buffer, new.shape, new.dtype, saved.taint))
        if old is not None:
            cell.node = build.reshape(old, new.shape)
