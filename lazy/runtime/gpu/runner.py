"""Running one plan on a GPU backend: its memory, its parameters, and the submits that it is cut into."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import compress, pairwise
from operator import is_not
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from lazygrad.codegen.index import round_up
from lazygrad.codegen.ir import Kernel
from lazygrad.graph.cache import BoundedCache
from lazygrad.graph.sizes import current
from lazygrad.ops.dtypes import Number
from lazygrad.runtime.backend import Buffer, Executable
from lazygrad.runtime.gpu.pool import Memory, PooledBuffer
from lazygrad.runtime.interrupts import Uninterrupted
from lazygrad.schedule.plan import Plan
from lazygrad.schedule.repeat import repeat_plan

if TYPE_CHECKING:
    from lazygrad.runtime.gpu.launcher import KernelBackend

PATIENCE = 4  # runs whose results may go unread before a plan stops sending them to the host
MAX_MIRRORED, MIRROR_BYTES = 8, 2048  # small results travel to the host with the submit that computes them
# Sets of buffers that a plan stays bound to. A short one keeps more, since it may serve each layer of a model in turn.
FEWEST_BINDINGS, MOST_BINDINGS, BOUND_LAUNCHES = 8, 64, 1024

# A plan is one submit unless it is longer than this, counting a byte as 10 operations. Then the device can start
# while the host is still recording, and a desktop's watchdog never sees one long job.
SUBMIT_OPERATIONS = 2e11
SHORT_OPERATIONS = 2.5e10


class Compiled(NamedTuple):
    kernel: Kernel
    pipeline: Any


class Batch(NamedTuple):
    """One submit."""

    dispatches: tuple[Any, ...]  # from `bind`. A plan passes the same tuple whenever it has the same buffers
    parameters: tuple[Any, bytes] | None = None  # what to write to a parameter buffer first
    reads: Sequence[tuple[Memory, int]] = ()  # buffers to send to the host, with their bytes: multiples of 4
    is_short: bool = False  # whether it may wait to go with the next, while the device is busy


class _Parameters:
    """The plan's scalars, laid out so that each launch finds its own in one block."""

    def __init__(self, backend: KernelBackend, plan: Plan) -> None:
        # `pack` lists a word for each scalar, then two more for each that has 64 bits, then the run-time sizes.
        self._wide = [i for i, dtype in enumerate(plan.scalars) if dtype.itemsize == 8]
        self._wide_format = "<" + "".join("d" if plan.scalars[i].is_floating_point else "q" for i in self._wide)
        words_of = [[i] for i in range(len(plan.scalars))]
        first_size = len(plan.scalars)
        for i in self._wide:
            words_of[i] = [first_size, first_size + 1]
            first_size += 2
        self.offsets: list[int] = []
        places: list[int] = []  # for each word of the block: its place in that list
        sizes = {0: 0}  # each with its place among them. The 0 pads the blocks
        for launch in plan.launches:
            self.offsets.append(4 * len(places))
            places += [word for scalar in launch.scalars for word in words_of[scalar]]
            places += [first_size + sizes.setdefault(size, len(sizes)) for size in launch.kernel.sizes]
            places += [first_size] * (-len(places) % (backend.parameter_alignment // 4))
        self._places = np.array(places, np.intp)
        self._sizes = list(sizes)
        self._is_float = np.array([dtype.kind == "float" for dtype in plan.scalars], bool)
        self.buffer = backend.allocate_parameters(4 * len(places)) if places else None
        self.written: tuple[Sequence[Number], bytes] | None = None
        self.set_sizes(current)

    def set_sizes(self, value_of: Callable[[int], int]) -> None:
        self._size_words = np.array([value_of(size) % (1 << 32) for size in self._sizes], np.uint32)
        if self.written is not None:
            self.written = [], self.written[1]  # the same scalars no longer mean the same bytes

    def pack(self, scalars: Sequence[Number]) -> bytes:
        values = np.array(scalars, np.float64)
        with np.errstate(over="ignore", invalid="ignore"):
            floats, integers = values.astype(np.float32).view(np.uint32), values.astype(np.int64).astype(np.uint32)
        words = [np.where(self._is_float, floats, integers)]
        if self._wide:
            words.append(np.frombuffer(struct.pack(self._wide_format, *[scalars[i] for i in self._wide]), np.uint32))
        return np.concatenate([*words, self._size_words])[self._places].tobytes()


def operations(kernel: Kernel) -> int:
    return kernel.flops + 10 * kernel.nbytes


def _cuts(work: Sequence[int], most: float) -> list[int]:
    """Where each submit starts, and where the last ends."""
    cuts, total = [0], 0
    for i, amount in enumerate(work):
        if total > most:
            cuts.append(i)
            total = 0
        total += amount
    return [*cuts, len(work)]


def _split(batch: Batch, cuts: list[int]) -> list[Batch]:
    """The first part sets up for all, and the last does the reads."""
    if len(cuts) == 2:
        return [batch]
    first, *middle, last = [batch.dispatches[start:end] for start, end in pairwise(cuts)]
    return [batch._replace(dispatches=first, reads=()), *map(Batch, middle), Batch(last, reads=batch.reads)]


class PlanRunner(Executable):
    def __init__(self, backend: KernelBackend, plan: Plan) -> None:
        self._backend, self._plan = backend, plan
        self._compiled = backend.load([launch.kernel for launch in plan.launches])
        self._parameters = _Parameters(backend, plan)
        self._slots = tuple(plan.outputs.values())
        self._scratch = sorted(set(range(plan.inputs, plan.inputs + len(plan.sizes))).difference(self._slots))
        self.runs = self._runs_unread = 0
        self._origin: PlanRunner | None = None  # whose work this one does `_times` over
        self._times = 1
        self.weight = sum(kernel.length for kernel in {launch.kernel for launch in plan.launches})
        self.outputs = tuple(plan.outputs)
        self.overwrites = plan.overwrites
        kept = max(FEWEST_BINDINGS, min(MOST_BINDINGS, BOUND_LAUNCHES // max(len(plan.launches), 1)))
        self._bound: BoundedCache[tuple[Memory, ...], tuple[Any, ...]] = BoundedCache(kept)
        self._dispatches: BoundedCache[tuple[Any, ...], Any] = BoundedCache(kept * (len(plan.launches) + 1))
        self._last_taken: Sequence[Memory] = ()
        self._last_bound: tuple[Memory, ...] = ()
        self._last_dispatches: tuple[Any, ...] = (None,) * len(plan.launches)
        self._users: list[list[int]] = [[] for _ in range(plan.inputs + len(plan.sizes))]  # each slot's launches
        for i, launch in enumerate(plan.launches):
            for slot in launch.slots:
                self._users[slot].append(i)
        self._start()

    def _start(self) -> None:
        work = [operations(launch.kernel) for launch in self._plan.launches]
        self._set_sizes(self._plan.sizes, self._plan.output_bytes, work)

    def _set_sizes(self, slot_bytes: Sequence[int], output_bytes: Sequence[int], work: Sequence[int]) -> None:
        self._sizes, self._output_bytes = tuple(map(self._backend.rounded, slot_bytes)), output_bytes
        self._cuts, self._is_short = _cuts(work, self._backend.submit_operations), sum(work) < SHORT_OPERATIONS

    @property
    def is_heavy(self) -> bool:
        return not self._is_short

    def repeated(self, times: int, carried: Mapping[int, int]) -> Executable | None:
        plan = repeat_plan(self._plan, times, carried)
        if plan is None:
            return None
        runner = PlanRunner(self._backend, plan)
        runner._origin, runner._times = self, times
        return runner

    def _kernel(self, i: int) -> Kernel:
        """That of a launch, with the sizes of this run."""
        return self._plan.launches[i].kernel

    def _dispatch(self, i: int, buffers: Sequence[Memory]) -> Any:
        return self._backend.bind(self._compiled[i], buffers, self._parameters.buffer, self._parameters.offsets[i])

    def _moved_launches(self, memory: tuple[Memory, ...]) -> Iterable[int]:
        """Those that use other buffers than they were last bound to."""
        if not self._last_bound:
            return range(len(self._plan.launches))
        has_moved = map(is_not, memory, self._last_bound)
        return sorted({i for users in compress(self._users, has_moved) for i in users})

    def _bind(self, memory: tuple[Memory, ...]) -> tuple[Any, ...]:
        dispatches = list(self._last_dispatches)
        for i in self._moved_launches(memory):
            buffers = [memory[slot] for slot in self._plan.launches[i].slots]
            dispatch = self._dispatches.get((i, *buffers))
            if dispatch is None:
                dispatch = self._dispatch(i, buffers)
                self._dispatches.put((i, *buffers), dispatch)
            dispatches[i] = dispatch
        self._last_bound, self._last_dispatches = memory, tuple(dispatches)
        self._bound.put(memory, self._last_dispatches)
        return self._last_dispatches

    def _dispatches_on(self, memory: tuple[Memory, ...]) -> tuple[Any, ...]:
        return self._bound.get(memory) or self._bind(memory)

    def _submit(self, dispatches: tuple[Any, ...], scalars: Sequence[Number], reads: list[tuple[Memory, int]]) -> Any:
        backend, parameters = self._backend, self._parameters
        written, upload = parameters.written, None
        if parameters.buffer is not None and (written is None or written[0] is not scalars):
            data = parameters.pack(scalars)
            upload = None if written is not None and written[1] == data else (parameters.buffer, data)
            # Only a tuple is sure to hold the same numbers when it comes again.
            written, parameters.written = (scalars if isinstance(scalars, tuple) else [], data), None
        batch, wait = Batch(dispatches, upload, reads, self._is_short), None
        if backend.on_timed is None:
            *earlier, last = _split(batch, self._cuts)
            for part in earlier:
                backend.submit(part)
            wait = backend.submit(last)
        else:
            for i, seconds in enumerate(backend.time(batch)):
                backend.on_timed(self._kernel(i), seconds)
        parameters.written = written
        backend.stats.launches += len(dispatches)
        return wait

    def _note_read(self) -> None:
        self._runs_unread = 0

    def run(self, inputs: Sequence[Any], scalars: Sequence[Number], reads: Sequence[int] = ()) -> list[Buffer]:
        with Uninterrupted():
            return self._run(inputs, scalars, reads)

    def _run(self, inputs: Sequence[Any], scalars: Sequence[Number], reads: Sequence[int]) -> list[Buffer]:
        pool, nbytes = self._backend.pool, self._output_bytes
        fresh = self._last_taken = pool.take(self._sizes, self._last_taken)
        memory = (*[buffer.memory for buffer in inputs], *fresh)
        mirrored = [i for i in reads if 0 < nbytes[i] <= MIRROR_BYTES][:MAX_MIRRORED]
        # A copy to the host costs a submit, so a plan whose results are left on the device stops sending them.
        mirrored = mirrored if self._runs_unread < PATIENCE else []
        self._runs_unread += 1
        self.runs += 1
        if self._origin is not None:
            self._origin.runs += self._times
        copies = [(memory[self._slots[i]], round_up(nbytes[i], 4)) for i in mirrored]
        try:
            wait = self._submit(self._dispatches_on(memory), scalars, copies)
        except BaseException:
            pool.give_back_all(fresh)
            raise
        pool.give_back_all([memory[slot] for slot in self._scratch])
        results = [inputs[slot] if slot < len(inputs) else PooledBuffer(memory[slot], pool) for slot in self._slots]
        for result in results:
            result.bounds = result.mirror = result.on_read = None  # these told of an overwritten input's old value
        for i in reads:
            results[i].on_read = self._note_read
        start = 0
        for i, (_, length) in zip(mirrored, copies, strict=True):
            results[i].mirror = None if wait is None else (wait, start)
            start += length
        return results
