"""When work that nobody has read is computed. This module alone decides that.

A read or `realize` computes what it needs. Other work stays pending, which lets it fuse, but pending work keeps its
inputs alive. So it is also computed at these points, none of which changes a result:

    an optimizer's step       the new weights, with the losses and running statistics that led to them
    `backward`                the gradients that it is about to add to, and a large forward pass
    any op or read            results that have long kept far more memory alive than they would take; see `_Unread`
    any op                    a chain, once it is very deep
    on `torch_device()`       the input of a large product in inference, and all that is alive at `synchronize`

While `jit` records, nothing is computed.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from math import prod
from operator import attrgetter, call
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary, WeakSet, ref

from lazygrad.graph.backlog import SMALL_BYTES, Backlog, backlogs, held_nodes, pieces
from lazygrad.graph.lock import is_held_here, lock
from lazygrad.graph.node import UNCHECKED, Node, next_serial, unshaped, update_depths
from lazygrad.graph.program import in_order
from lazygrad.ops.primitives import MOVEMENT, Op
from lazygrad.runtime.backend import Backend
from lazygrad.runtime.cell import Cell, realize_cells, watching
from lazygrad.runtime.compute import compute, no_collection, pending
from lazygrad.runtime.devices import Device
from lazygrad.runtime.index_faults import IndexFaults
from lazygrad.runtime.transaction import Transaction
from lazygrad.tensor.tape import GradFn, mode

if TYPE_CHECKING:
    from lazygrad.tensor.core import Tensor

LARGE_FORWARD = 1 << 28  # elements in all of a forward pass's results
EARLY_DEPTH = 32  # a shorter chain is not worth a plan of its own
MAX_DEPTH = 20_000  # several times a large training step

# A survey comes after this many ops, or when the device's memory in use has grown by this much.
SURVEY_OPS = 4096
SURVEY_BYTES, SURVEY_BYTES_PER_NODE = 256 << 10, 2048
LONG_READ = 1024  # or at a read, if this many nodes have been made since the last one
# It computes results if that frees this much. Less will do for a total, which cannot be the middle of a forward pass.
LEAST_GAIN, TOTAL_GAIN = 8 << 20, 512 << 10


class _NextStep(threading.local):
    """What the next optimizer's step computes besides the weights."""

    def __init__(self) -> None:
        # Gradients do not depend on a loss's value, so a loss left pending would keep its whole forward pass alive.
        self.losses: WeakSet[Cell] = WeakSet()
        self.statistics: WeakKeyDictionary[Cell, ref[Node]] = WeakKeyDictionary()  # each with its value before


_next_step = _NextStep()


def realize_with_step(tensor: Tensor) -> Tensor:
    """Call this before a write to running statistics, which nothing else reads.

    The next `realize_step` computes them. If it fails it takes the write back, or every later step would repeat it.
    """
    if watching.watcher is None:
        cell = tensor._cell
        old = unshaped(cell.node)
        if old.op is Op.BUFFER or cell not in _next_step.statistics:
            _next_step.statistics[cell] = ref(old)
    return tensor


def realize_step(tensors: Iterable[Tensor]) -> None:
    """Compute `tensors` in one plan with the losses that `backward` has been called on since the last time."""
    _realize_with_losses(tensors)
    _unread.forward_bytes.clear()
    _unread.note_plan()


def _realize_with_losses(tensors: Iterable[Tensor]) -> None:
    cells = [tensor._cell for tensor in tensors]
    with lock, Transaction() as transaction:
        if watching.watcher is None:
            for cell, old in _next_step.statistics.items():
                transaction.adopt(cell, old)
            # Sorted, since the order of a plan's roots is part of its key.
            cells += sorted([*_next_step.losses, *_next_step.statistics], key=attrgetter("node.serial"))
            _next_step.losses.clear()
            _next_step.statistics.clear()
        realize_cells(cells)


def before_backward(outputs: Sequence[Tensor], grad_fns: Sequence[GradFn], earlier_grads: Sequence[Tensor]) -> None:
    if earlier_grads:
        realize_step(earlier_grads)  # so that accumulation holds one micro-batch at a time
    if watching.watcher is not None or outputs[0].device._backend.is_host:
        return
    if sum([prod(grad_fn.shape) for grad_fn in grad_fns]) > LARGE_FORWARD:
        backend = outputs[0].device._backend
        before = backend.stats.bytes_live
        _realize_with_losses(outputs)  # the device runs the forward pass while the host builds the rest
        _unread.forward_bytes[backend] = backend.stats.bytes_live - before


def after_backward(outputs: Sequence[Tensor], grad_fns: Sequence[GradFn]) -> None:
    """Leave to the next step what `backward` started from, and the other 0-d values on its way."""
    if watching.watcher is None:
        on_the_way = [grad_fn.loss() for grad_fn in grad_fns if grad_fn.loss is not None]
        _next_step.losses.update(output._cell for output in outputs)
        _next_step.losses.update(filter(None, on_the_way))


@contextmanager
def foreign_backward(outputs: Sequence[Tensor], earlier_grads: Sequence[Tensor]) -> Iterator[None]:
    """Around a backward pass that another library makes from our ops."""
    if earlier_grads:
        realize_step(earlier_grads)
    outer, mode.in_backward = mode.in_backward, True
    try:
        with no_collection():
            yield
    finally:
        mode.in_backward = outer
    after_backward(outputs, ())


def start_early(tensor: Tensor) -> None:
    """Compute a value that is sure to be stored, unless it is part of a recording or of a backward pass."""
    if tensor._cell.node.depth >= EARLY_DEPTH and watching.watcher is None and not mode.in_backward:
        realize_cells([tensor._cell])


def realize_unread() -> None:
    """Compute every tensor that is alive, for a library whose `synchronize` promises that."""
    if watching.watcher is None:
        realize_cells([cell for cell in dict.fromkeys(map(call, _unread.cells[:])) if cell is not None])
        _unread.note_plan()


class _Unread:
    """The tensors that may be pending, and when to look at them next.

    A *survey* weighs what they keep alive, and computes those that keep far more than they would take. One that comes
    in the middle of an op takes only work from before the last survey, so a pass or a step that is underway is left
    alone.
    """

    def __init__(self) -> None:
        self.cells: list[ref[Cell]] = []  # weak, since a plan takes any reference for an owner
        self.most_cells = SURVEY_OPS  # more than this calls for a survey,
        self.most_growth = SURVEY_BYTES  # and so does more growth than this
        self.levels: dict[Backend, int] = {}  # from these bytes in use
        # What a forward pass has saved is no growth: the step will free it, and a survey before then would be long.
        self.forward_bytes: dict[Backend, int] = {}
        self.last_survey = self.last_plan = next_serial()
        self.plan_nodes = 0  # about how many the last step or read computed
        self.long_read = LONG_READ

    def in_use(self, backend: Backend) -> int:
        return backend.stats.bytes_live - self.forward_bytes.get(backend, 0)

    def note_plan(self) -> None:
        """Little is pending after a step or a read, so a survey that is nearly due is cheapest at the next op."""
        previous, self.last_plan = self.last_plan, next_serial()
        self.plan_nodes = self.last_plan - max(previous, self.last_survey)
        if 2 * len(self.cells) > self.most_cells:
            self.most_cells = 0

    def survey(self, before: int) -> int:
        """Compute what is overdue among the nodes with a serial number below `before`. Gives how many stay pending."""
        with lock, no_collection():
            self.last_survey = next_serial()
            listed = len(self.cells)
            by_device: dict[Device, list[Cell]] = {}
            for cell in dict.fromkeys(map(call, self.cells[:listed])):
                if cell is not None and unshaped(cell.node).srcs:
                    by_device.setdefault(cell.device, []).append(cell)
            cells = [cell for device, cells in by_device.items() for cell in _compute_overdue(cells, device, before)]
            self.cells[:listed] = list(map(ref, cells))  # other threads may have added more
            left = in_order(pending(cell.node for cell in cells))
            update_depths(left)
            # What is left will be walked again, so the more there is, the longer the next survey waits.
            self.most_cells = 2 * len(cells) + max(SURVEY_OPS, len(left) // 4, 2 * self.plan_nodes)
            self.most_growth = max(SURVEY_BYTES, len(left) * SURVEY_BYTES_PER_NODE)
            self.levels = {backend: self.in_use(backend) for backend in list(self.levels)}
            return len(left)


_unread = _Unread()


def note_tensor(cell: Cell) -> None:
    """Called for each new tensor, so it must be quick."""
    depth = cell.node.depth
    if not depth:
        note_memory(cell.device)
    elif depth > MAX_DEPTH:
        note_write(cell)
    elif not (is_held_here() or mode.in_backward):  # or it is a step on the way to a write or a gradient
        _unread.cells.append(ref(cell))
        if len(_unread.cells) > _unread.most_cells:
            _unread.survey(_unread.last_survey)


def note_write(cell: Cell) -> None:
    _unread.cells.append(ref(cell))
    if cell.node.depth > MAX_DEPTH and watching.watcher is None:
        realize_cells([cell])
    if len(_unread.cells) > _unread.most_cells:
        survey_if_due()


def note_gradients(gradients: Iterable[Tensor]) -> None:
    _unread.cells += [ref(gradient._cell) for gradient in gradients]


def note_memory(device: Device) -> None:
    """Called when new buffers may have arrived."""
    backend = device._backend
    in_use = _unread.in_use(backend)
    growth = in_use - _unread.levels.setdefault(backend, in_use)
    if growth > _unread.most_growth:
        _unread.most_cells = 0
    elif growth < -_unread.most_growth:
        _unread.levels[backend], _unread.most_growth = in_use, SURVEY_BYTES


def survey_if_due() -> None:
    if len(_unread.cells) > _unread.most_cells and _may_survey():
        _unread.survey(_unread.last_survey)


def before_read(cell: Cell) -> None:
    """The read that ends a loop would put all the turns since the last survey in one long plan, used only once."""
    if not cell.node.srcs:
        return
    if next_serial() - _unread.last_plan > _unread.long_read and _may_survey():
        left = _unread.survey(next_serial())
        _unread.long_read = max(LONG_READ, 2 * left)  # so a large model's passes are not surveyed each time
    _unread.note_plan()
    note_memory(cell.device)


def _may_survey() -> bool:
    # A thread that holds the lock is in the middle of a write, an optimizer's step or a call under `jit`.
    return not is_held_here() and not mode.in_backward


def _compute_overdue(cells: list[Cell], device: Device, before: int) -> list[Cell]:
    """Gives the cells that later surveys should look at."""
    plans = _overdue(pending(cell.node for cell in cells), before, device._backend.index_faults)
    plans.reverse()
    while plans:
        roots = plans.pop()  # a reference to an earlier root would keep this plan from writing over it
        try:
            compute(roots, device)
        except (RuntimeError, MemoryError):
            # The op that happens to be running is not to blame. Whoever reads these will get the error.
            return [cell for cell in cells if unshaped(cell.node) not in roots]
    return cells


def _overdue(results: list[Node], before: int, faults: IndexFaults) -> list[list[Node]]:
    """The roots of each plan that a survey is to run."""
    held = held_nodes(results)
    kept = {backlog: backlog.kept_bytes(before) for backlog in backlogs(faults.without_failures(results), held)}
    wasteful = [backlog for backlog in kept if kept[backlog] > 2 * backlog.result_bytes]
    # A bad index raises at the next read, whatever that reads. So checks do not run just because other work does.
    checked = {backlog for backlog in wasteful if any([node.taint == UNCHECKED for node in backlog.results])}
    chosen: list[Backlog] = []
    for group in (checked, set(wasteful) - checked):
        has_total = any([backlog.result_bytes <= SMALL_BYTES and kept[backlog] > TOTAL_GAIN for backlog in group])
        spare = sum([kept[backlog] for backlog in group]) - (TOTAL_GAIN if has_total else LEAST_GAIN)
        if spare > 0 and spare > _bytes_to_store(group, held, before):
            chosen += group
    return pieces(chosen, before) if chosen else []


def _bytes_to_store(group: Iterable[Backlog], held: set[Node], before: int) -> int:
    """The results, and the values on the way that other tensors hold, such as those saved for `backward`."""
    results = {result for backlog in group for result in backlog.results}
    others = [node for node in in_order(list(results)) if node in held and node.srcs and node.serial < before]
    return sum([node.nbytes for node in results.union([node for node in others if node.op not in MOVEMENT])])
