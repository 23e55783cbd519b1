"""A recorded call: one program, where its inputs come from, and where its results go."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import replace
from sys import getrefcount
from typing import Any

from lazygrad.frontend.autograd import no_grad
from lazygrad.frontend.tensor import Tensor
from lazygrad.graph.node import Node, computed, unshaped
from lazygrad.graph.program import linearize
from lazygrad.ops import dtypes
from lazygrad.ops.dtypes import Number
from lazygrad.ops.primitives import Op
from lazygrad.runtime.backend import Buffer
from lazygrad.runtime.cell import Cell
from lazygrad.runtime.compute import compute
from lazygrad.runtime.conditions import Conditions
from lazygrad.runtime.devices import Device
from lazygrad.runtime.interrupts import Uninterrupted
from lazygrad.runtime.recorder import Recorder, copied, distinct_roots

_BUFFER = Op.BUFFER


def _references(cell: Cell) -> int:
    return getrefcount(cell.node)


_ALONE = _references(Cell(Node(Op.CONST, (), 0, (), dtypes.int32), Device("numpy")))


class Recording:
    """Its cells are numbered: the arguments, then the gradients that it reads, then the closed-over ones."""

    def __init__(
        self, recorder: Recorder, outputs: list[Node], grads: list[tuple[Tensor, Node | None]], device: Device
    ) -> None:
        """It takes the function's writes back out of the cells: `run` makes them."""
        self._device, self._doubts, self._undos = device, device._backend.doubts, recorder.undos
        cells = [each.cell for each in recorder.arguments] + recorder.state_cells()
        # A pinned argument is written through the cell that it aliases.
        self._only_read = {i for i, each in enumerate(recorder.arguments) if each.pinned}
        changed = [i for i, cell in enumerate(cells) if cell.node is not recorder.inputs[cell]]
        self._written = [i for i in changed if i not in self._only_read]
        self._grads_written = [(weakref.ref(tensor), node is not None) for tensor, node in grads]
        self.conditions = Conditions(recorder, self._written, [tensor for tensor, _ in grads])

        results = [*outputs, *(node for _, node in grads if node is not None), *(cells[i].node for i in self._written)]
        self._results = [(node.shape, node.dtype, not self._doubts.is_safe(node)) for node in results]
        self._outputs = range(len(outputs))
        program, nodes = linearize(distinct_roots(results))
        self._checks = any(node.op is Op.CHECK for node in nodes) and not device._backend.is_host

        owner = {unshaped(recorder.inputs[cell]): i for i, cell in enumerate(cells)}
        buffers = [node for node in nodes if node.op is _BUFFER]
        # Each input is a cell's buffer, or past those one that the function made, which never changes.
        self._frozen = [node for node in buffers if node not in owner]
        owner |= {node: len(cells) + i for i, node in enumerate(self._frozen)}
        self._inputs = [owner[node] for node in buffers]
        grad_cells = range(len(recorder.arguments), len(cells) - len(recorder.closed_over))
        self._reads_grads = any(i in grad_cells for i in self._inputs)
        replaced = set(self._written)
        held = [i for i, node in enumerate(nodes) if node.op is _BUFFER and owner[node] not in replaced]

        place = {node: i for i, node in enumerate(node for node in nodes if node.op is Op.SCALAR)}
        self.scalars: Sequence[Number] = tuple(node.payload for node in place)
        self._sources = [(source, [place.get(node) for node in made]) for source, made in recorder.sources]

        for cell, node in recorder.inputs.items():
            cell.node = node
        try:
            self._executable = device._backend.executable(replace(program, held=frozenset(held)))
        except BaseException:
            self._undo()
            raise
        self._overwritten = [self._inputs[position] for position in self._executable.overwrites]

    def next_scalars(self) -> Sequence[Number]:
        if not self._sources:
            return self.scalars
        scalars = list(self.scalars)
        for source, places in self._sources:
            for place, value in zip(places, source(), strict=True):
                if place is not None:
                    scalars[place] = value
        return scalars

    def run(self, cells: list[Cell], arguments: Sequence[Tensor], scalars: Sequence[Number]) -> list[Tensor]:
        with Uninterrupted():
            return self._run(cells, arguments, scalars)

    def _undo(self) -> None:
        for undo in self._undos:
            undo()

    def _take_inputs(self, cells: list[Cell], arguments: Sequence[Tensor]) -> tuple[list[Buffer], int]:
        """The plan's buffers, and the most doubt that is in them."""
        for i, tensor in enumerate(arguments):
            if tensor._views or i in self._only_read:
                cells[i] = Cell(tensor._node(), tensor.device)
        nodes = [cell.node for cell in cells]
        if any([node.op is not _BUFFER for node in nodes]):
            compute(nodes, self._device)
            nodes = [unshaped(node) for node in nodes]
        if self._doubts.failures:
            self._doubts.refuse_failed(nodes)
        doubt = 0 if self._checks else max([node.doubt for node in nodes], default=0)
        buffers = [node.payload for node in (*nodes, *self._frozen)]
        del nodes
        for i in self._overwritten:
            if _references(cells[i]) > _ALONE or cells[i].node.op is not _BUFFER:
                cells[i].node = copied(cells[i])  # something else still needs the old value
                buffers[i] = cells[i].node.payload
        return [buffers[i] for i in self._inputs], doubt

    def _run(self, cells: list[Cell], arguments: Sequence[Tensor], scalars: Sequence[Number]) -> list[Tensor]:
        device = self._device
        graded: list[tuple[Any, bool]] = [(reference(), is_set) for reference, is_set in self._grads_written]
        needed = [(tensor, tensor._grad) for tensor, _ in graded] if self._reads_grads else []
        try:
            inputs, doubt = self._take_inputs(cells, arguments)
            written = [cells[i] for i in self._written]
            # Gradients that are replaced go first, so that their memory can hold the new ones.
            cells.clear()
            for tensor, _ in graded:
                tensor._grad = None
            made = self._executable.run(inputs, scalars, self._outputs)
        except BaseException:
            for tensor, grad in needed:
                tensor._grad = grad
            self._undo()
            raise
        doubt = self._doubts.next_run() if self._checks else doubt
        pairs = zip(self._results, made, strict=False)
        results = iter([computed(each, shape, dtype, doubt * inherits) for (shape, dtype, inherits), each in pairs])
        outputs = [Tensor._wrap(next(results), device) for _ in self._outputs]
        for tensor, is_set in graded:
            tensor._grad = Tensor._wrap(next(results), device) if is_set else None
        for i, cell, node in zip(self._written, written, results, strict=True):
            cell.node = node
            if i < len(arguments) and arguments[i]._views:
                with no_grad():
                    arguments[i].detach().copy_(Tensor._wrap(node, device))
        return outputs
