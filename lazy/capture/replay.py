"""A recorded call: one program, where its inputs come from, and where its results go."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from lazygrad.capture.binding import Binding
from lazygrad.capture.history import Template, give_histories
from lazygrad.capture.recorder import Recorder, copied, distinct_roots
from lazygrad.graph.cache import BoundedCache
from lazygrad.graph.intervals import mark_32_bit_steps
from lazygrad.graph.node import Node, computed, unshaped
from lazygrad.graph.ownership import is_shared
from lazygrad.graph.program import in_order, linearize
from lazygrad.ops.dtypes import Number
from lazygrad.ops.primitives import Op
from lazygrad.runtime.backend import Buffer, Executable
from lazygrad.runtime.cell import Cell
from lazygrad.runtime.compute import compute
from lazygrad.runtime.devices import Device
from lazygrad.runtime.index_faults import fallback
from lazygrad.runtime.interrupts import Uninterrupted
from lazygrad.runtime.transaction import Transaction
from lazygrad.tensor.core import Tensor, wrap
from lazygrad.tensor.grad_mode import no_grad

_BUFFER = Op.BUFFER
KEPT_REPEATS = 4  # counts of calls for which a recording keeps a plan


class Recording:
    """Its cells are numbered: the arguments, then the gradients that it reads, then the closed-over ones."""

    def __init__(
        self,
        recorder: Recorder,
        outputs: list[Node],
        grads: list[tuple[Tensor, Node | None]],
        device: Device,
        tape: Template | None,
    ) -> None:
        """It takes the function's writes back out of the cells: `first_run` makes them."""
        self._device, self._faults, self._undos = device, device._backend.index_faults, recorder.undos
        cells = [each.cell for each in recorder.arguments] + recorder.state_cells()
        # A pinned argument is written through the cell that it aliases.
        self._only_read = {i for i, each in enumerate(recorder.arguments) if each.pinned}
        changed = [i for i, cell in enumerate(cells) if cell.node is not recorder.inputs[cell]]
        self._written = [i for i in changed if i not in self._only_read]
        self._written_arguments = [i for i in self._written if i < len(recorder.arguments)]
        self._grads_written = [(weakref.ref(tensor), node is not None) for tensor, node in grads]
        self._binding = Binding(recorder, self._written, [tensor for tensor, _ in grads])

        results = [*outputs, *(node for _, node in grads if node is not None), *(cells[i].node for i in self._written)]
        self._returned = [(node.shape, node.dtype) for node in results[: len(results) - len(self._written)]]
        self._outputs = range(len(outputs))
        program, nodes = linearize(distinct_roots(results))
        program = mark_32_bit_steps(program, nodes, trust_data=False)
        self.steps = len(nodes)
        self._checks = self._faults.defers_checks(nodes)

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

        # After a bad index a written cell keeps its old value, or it gets one that was made without any guard.
        fallbacks = [fallback(cells[i].node) for i in self._written]
        self._keeps_old = [owner.get(node) == i for i, node in zip(self._written, fallbacks, strict=True)]
        unguarded = in_order([node for node, keeps in zip(fallbacks, self._keeps_old, strict=True) if not keeps])
        self._trusted = [owner[node] for node in unguarded if node in owner and not self._faults.is_tainted(node)]

        place = {node: i for i, node in enumerate(node for node in nodes if node.op is Op.SCALAR)}
        self._scalars: Sequence[Number] = tuple(node.payload for node in place)
        self._sources = [source for source, _ in recorder.sources]
        drawn = [node for _, made in recorder.sources for node in made]
        self._first_drawn = [node.payload for node in drawn]
        self._drawn_places = [place.get(node) for node in drawn]

        self._tape = tape
        if tape is not None:
            tape.detach(owner, {node: i for i, node in enumerate(drawn)}, device)

        for cell, node in recorder.inputs.items():
            cell.node = node
        with Transaction(self._undos):
            self._use(device._backend.executable(replace(program, held=frozenset(held))))

    def _use(self, executable: Executable) -> None:
        self._executable = executable
        self._repeats: BoundedCache[int, tuple[Executable | None]] = BoundedCache(KEPT_REPEATS)
        self._overwritten = [(position, self._inputs[position]) for position in executable.overwrites]

    @property
    def shares_its_plan(self) -> bool:
        """With recordings for other sizes."""
        return self._executable.is_general

    def first_run(self, cells: list[Cell], arguments: Sequence[Tensor]) -> list[Tensor]:
        with Uninterrupted():
            with Transaction(self._undos):
                nodes = self._load(cells, arguments)
            return self._run(self._executable, cells, nodes, arguments, self._first_drawn)

    def _repeated(self, times: int) -> Executable | None:
        """For so many calls in a row, if each leaves the next nothing but the tensors that it has written."""
        needs_the_host = self._sources or self._grads_written or self._tape is not None
        if needs_the_host or self._executable.is_general:
            return None
        found = self._repeats.get(times)
        if found is None:
            position = {cell: i for i, cell in enumerate(self._inputs)}
            written = enumerate(self._written, len(self._returned))
            carried = {output: position[cell] for output, cell in written if cell in position}
            found = (self._executable.repeated(times, carried),)
            self._repeats.put(times, found)
        return found[0]

    def replay(self, arguments: Sequence[Tensor], times: int = 1) -> list[Tensor] | None:
        """The function's results, or None if the recording does not hold now, or cannot serve `times` calls at once."""
        cells = self._binding.bind(arguments)
        if cells is None:
            return None
        if self._executable.is_general:
            self._use(self._executable.renewed())
        executable = self._executable if times == 1 else self._repeated(times)
        if executable is None:
            return None
        nodes = self._load(cells, arguments)
        if self._faults.unsettled_taint(map(nodes.__getitem__, self._trusted)):
            return None  # it would write what may have come from a bad index
        with Uninterrupted():  # drawing the scalars counts an optimizer's step
            drawn = [value for draw in self._sources for value in draw()]
            return self._run(executable, cells, nodes, arguments, drawn)

    def _scalars_with(self, drawn: Sequence[Number]) -> Sequence[Number]:
        if not drawn:
            return self._scalars
        scalars = list(self._scalars)
        for place, value in zip(self._drawn_places, drawn, strict=True):
            if place is not None:
                scalars[place] = value
        return scalars

    def _load(self, cells: list[Cell], arguments: Sequence[Tensor]) -> list[Node]:
        """The BUFFER of each cell, then the frozen ones. An argument that is a view gets a cell of its own."""
        for i, tensor in enumerate(arguments):
            if tensor._views or i in self._only_read:
                cells[i] = Cell(tensor._node(), tensor.device)
        nodes = [cell.node for cell in cells]
        if [node for node in nodes if node.op is not _BUFFER]:
            compute(nodes, self._device)
            nodes = [unshaped(node) for node in nodes]
        nodes += self._frozen
        self._faults.refuse_failed(map(nodes.__getitem__, self._inputs))
        return nodes

    def _take_inputs(self, cells: list[Cell], nodes: list[Node]) -> tuple[list[Buffer], int]:
        """The plan's buffers, and the taint that its results inherit. It empties `nodes`."""
        taint = 0 if self._checks else self._faults.unsettled_taint(map(nodes.__getitem__, self._inputs))
        buffers = [nodes[i].payload for i in self._inputs]
        nodes.clear()
        for position, i in self._overwritten:
            cell = cells[i]
            if is_shared(cell) or cell.node.op is not _BUFFER:
                cell.node = copied(cell)  # something else still needs the old value
                buffers[position] = cell.node.payload
        return buffers, taint

    def _run(
        self,
        executable: Executable,
        cells: list[Cell],
        nodes: list[Node],
        arguments: Sequence[Tensor],
        drawn: Sequence[Number],
    ) -> list[Tensor]:
        device, tape = self._device, self._tape
        call = None if tape is None else tape.start(nodes, drawn, arguments)
        graded: list[tuple[Any, bool]] = [(reference(), is_set) for reference, is_set in self._grads_written]
        with Transaction(self._undos) as transaction:
            if self._reads_grads:  # or the old ones are not needed again, even after a failure
                transaction.on_failure(partial(_set_grads, [(tensor, tensor._grad) for tensor, _ in graded]))
            inputs, taint = self._take_inputs(cells, nodes)
            written = [cells[i] for i in self._written]
            # Gradients that are replaced go first, so that their memory can hold the new ones.
            cells.clear()
            for tensor, _ in graded:
                tensor._grad = None
            made = iter(executable.run(inputs, self._scalars_with(drawn), self._outputs))
        taint = self._faults.count_run() if self._checks else taint
        returned = iter([computed(next(made), shape, dtype, taint) for shape, dtype in self._returned])
        outputs = [wrap(next(returned), device) for _ in self._outputs]
        for tensor, is_set in graded:
            tensor._grad = wrap(next(returned), device) if is_set else None
        for cell, keeps_old, buffer in zip(written, self._keeps_old, made, strict=False):
            cell.writes += 1
            node = cell.node
            if buffer is node.payload:
                # It was written in place, so nothing else refers to the node, and that can stand for the new value.
                node.taint, node.claimed = node.taint if keeps_old else 0, False
            else:
                cell.node = computed(buffer, node.shape, node.dtype, node.taint if keeps_old else 0)
        for i, cell in zip(self._written_arguments, written, strict=False):
            if arguments[i]._views:
                with no_grad():
                    arguments[i].detach().copy_(wrap(cell.node, device))
        if tape is not None and call is not None:
            give_histories(outputs, [arguments[i] for i in tape.written], call.histories)
        return outputs


def _set_grads(grads: list[tuple[Tensor, Tensor | None]]) -> None:
    for tensor, grad in grads:
        tensor._grad = grad
