"""Buffers in host memory, and the loop that runs a plan."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from lazygrad.backends.numpy.action import Array
from lazygrad.backends.numpy.indexing import UndoLog, undo
from lazygrad.backends.numpy.plan import Call, Plan
from lazygrad.graph.program import Program
from lazygrad.ops.dtypes import DType, Number
from lazygrad.runtime.backend import Backend, Buffer, DeviceInfo, Executable, Stats
from lazygrad.runtime.interrupts import deliver

_USED_UP = np.empty(0)


class HostBuffer(Buffer):
    def __init__(self, array: Array, stats: Stats) -> None:
        self.array = array  # row-major, in any shape, and shared with nothing else
        self._stats = stats
        stats._count_bytes(array.nbytes)

    def release(self) -> None:
        self._stats.bytes_live -= self.array.nbytes
        self.array = _USED_UP

    def __del__(self) -> None:
        self._stats.bytes_live -= self.array.nbytes


def _owner(value: Any) -> Any:
    """The array whose memory `value` lies in."""
    while getattr(value, "base", None) is not None:
        value = value.base
    return value


def _execute(calls: Sequence[Call], slots: list[Any]) -> None:
    look_up = slots.__getitem__
    for function, reads, result, frees in calls:
        deliver()
        slots[result] = function(*map(look_up, reads))
        for slot in frees:
            slots[slot] = None


def _execute_measuring(calls: Sequence[Call], slots: list[Any]) -> int:
    """As `_execute`. It gives the most bytes that results took at once, apart from scratch space inside an op."""
    users = Counter(id(_owner(value)) for value in slots)  # what is there already never drops to no users
    users.update(users)
    live = peak = 0

    def put(slot: int, value: Any) -> None:
        nonlocal live, peak
        new, old = _owner(value), _owner(slots[slot])
        if value is not None:
            live += 0 if users[id(new)] else new.nbytes
            users[id(new)] += 1
            peak = max(peak, live)
        if old is not None:
            users[id(old)] -= 1
            live -= 0 if users[id(old)] else old.nbytes
        slots[slot] = value

    for function, reads, result, frees in calls:
        deliver()
        put(result, function(*[slots[read] for read in reads]))
        for slot in frees:
            put(slot, None)
    return peak


class NumpyExecutable(Executable):
    def __init__(self, program: Program, stats: Stats) -> None:
        plan, steps = Plan(program), program.steps
        self.outputs = plan.outputs
        self.overwrites = tuple(position for position, step in enumerate(plan.inputs) if step in plan.overwritten)
        self._inputs = [(step, steps[step][3]) for step in plan.inputs]
        self._scalars = [(step, steps[step][4].storage) for step in plan.scalars]
        self._calls, self._slots, self._results = plan.calls, plan.slots, plan.results
        self._log_slot, self._launches = plan.log_slot, plan.launches
        self._stats = stats
        self._peak_bytes: int | None = None  # every run allocates alike, so only the first is measured

    def run(self, inputs: Sequence[Any], scalars: Sequence[Number], reads: Sequence[int] = ()) -> list[Buffer]:
        slots, stats = self._slots.copy(), self._stats
        log: UndoLog = []
        slots[self._log_slot] = log
        with np.errstate(all="ignore"):
            for (slot, shape), buffer in zip(self._inputs, inputs, strict=True):
                slots[slot] = buffer.array.reshape(shape)
            for (slot, storage), number in zip(self._scalars, scalars, strict=True):
                slots[slot] = np.array(number, storage)
            try:
                if self._peak_bytes is None:
                    self._peak_bytes = _execute_measuring(self._calls, slots)
                else:
                    _execute(self._calls, slots)
            except BaseException:
                undo(log)
                slots.clear()  # the traceback keeps this frame alive
                raise
        stats.launches += self._launches
        stats.submits += 1
        stats.bytes_peak = max(stats.bytes_peak, stats.bytes_live + self._peak_bytes)
        for position in self.overwrites:
            inputs[position].release()
        return [HostBuffer(slots[slot], stats) for slot in self._results]


class NumpyBackend(Backend):
    is_host = True

    def __init__(self, info: DeviceInfo) -> None:
        super().__init__(info)
        # glibc returns freed memory to the system, and each run then pays page faults to get it back. Once it has
        # seen a block freed it keeps up to twice that much, for blocks below 32 MiB. This one is never touched.
        np.empty(31 << 20, np.uint8)

    def compile(self, program: Program) -> Executable:
        self.stats.compiles += 1
        with np.errstate(all="ignore"):  # a constant may overflow its dtype
            return NumpyExecutable(program, self.stats)

    def upload(self, array: Array) -> Buffer:
        return HostBuffer(array.copy(), self.stats)

    def download(self, buffer: Buffer, size: int, dtype: DType) -> Array:
        assert isinstance(buffer, HostBuffer) and buffer.array.size == size
        return buffer.array.flatten()

    def copy(self, buffer: Buffer) -> Buffer:
        assert isinstance(buffer, HostBuffer)
        return HostBuffer(buffer.array.copy(), self.stats)

    def synchronize(self) -> None:
        """All work is done by the time `run` returns."""
