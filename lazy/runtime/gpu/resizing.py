"""Running a plan with extents. Its buffers and bindings stay as the sizes change: only parameters and grids move."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from lazygrad.codegen.index import round_up
from lazygrad.codegen.ir import Kernel
from lazygrad.graph.sizes import Point, varies
from lazygrad.ops.dtypes import Number
from lazygrad.runtime.backend import Buffer
from lazygrad.runtime.gpu.pool import Memory, OutOfMemoryError
from lazygrad.runtime.gpu.runner import PlanRunner, operations
from lazygrad.schedule.memory import size_class

GROWTH_BITS = 4  # significant bits in the size of a slot that varies, so that a growing tensor seldom moves
SLACK = 4  # a result, which may live long, gets less than this many times the memory that it needs


def _with_room(nbytes: int) -> int:
    return size_class(round_up(nbytes, 1 << max(nbytes.bit_length() - GROWTH_BITS, 0)))


class ResizingRunner(PlanRunner):
    """A slot keeps the largest size that it has needed, so that the pool serves every run with the same memory."""

    def _start(self) -> None:
        plan = self._plan
        self._point: Point | None = None
        self._sizes = ()
        self._most = dict.fromkeys(plan.sizes, 0)  # the bytes that slots of each size have needed
        self._work = [operations(launch.kernel) for launch in plan.launches]
        self._grids = [
            (i, launch.kernel.groups) for i, launch in enumerate(plan.launches) if varies(launch.kernel.groups)
        ]
        results = set(self._slots)
        self._slot_kinds = [(size, slot in results) for slot, size in enumerate(plan.sizes, plan.inputs)]
        # Layers repeat their sizes, so each is worked out once for a run.
        self._distinct = {*plan.output_bytes, *self._work, *[groups for _, groups in self._grids]}
        self._values: dict[int, int] = {}
        self._resized: tuple[tuple[Any, ...], tuple[Any, ...]] = (), ()  # the last dispatches: as bound, and as run
        # Asked now, since the answers are guards.
        self._segments = {
            kernel: [self._backend.limits.segments(array.nbytes) for array in kernel.buffers]
            for kernel in dict.fromkeys(launch.kernel for launch in plan.launches)
        }

    def _slot_bytes(self, size: int, is_result: bool, point: Point) -> int:
        if not varies(size):
            return size
        needed = point[size]
        if needed > self._most[size]:
            self._most[size] = _with_room(needed)
        nbytes = self._most[size]
        while is_result and nbytes >= SLACK * needed:
            nbytes //= SLACK
        return size_class(nbytes)

    def _resize(self, point: Point) -> None:
        before, plan, parameters = self._sizes, self._plan, self._parameters
        values = self._values = {size: point[size] for size in self._distinct}
        bytes_of = {kind: self._slot_bytes(*kind, point) for kind in set(self._slot_kinds)}
        self._set_sizes(
            [bytes_of[kind] for kind in self._slot_kinds],
            [values[each] for each in plan.output_bytes],
            [values[each] for each in self._work],
        )
        if self._sizes != before:
            self._last_taken = ()
        parameters.set_sizes(point.__getitem__)
        self._point, self._resized = point, ((), ())

    def _kernel(self, i: int) -> Kernel:
        kernel, point = super()._kernel(i), self._point
        assert point is not None
        buffers = tuple([array._replace(size=point[array.size]) for array in kernel.buffers])
        return replace(kernel, buffers=buffers, groups=point[kernel.groups], flops=point[kernel.flops])

    def _dispatch(self, i: int, buffers: Sequence[Memory]) -> Any:
        """An array whose size varies is bound as all of its memory, as far as its segments reach."""
        compiled, sized, parameters = self._compiled[i], self._kernel(i), self._parameters
        arrays, segments = list(sized.buffers), self._segments[compiled.kernel]
        for place, (array, memory) in enumerate(zip(compiled.kernel.buffers, buffers, strict=False)):
            if varies(array.size):
                nbytes = min(memory.size, segments[place] * self._backend.limits.binding_bytes)
                arrays[place] = array._replace(size=nbytes // array.dtype.itemsize)
        compiled = compiled._replace(kernel=replace(sized, buffers=tuple(arrays)))
        return self._backend.bind(compiled, buffers, parameters.buffer, parameters.offsets[i])

    def _dispatches_on(self, memory: tuple[Memory, ...]) -> tuple[Any, ...]:
        bound = super()._dispatches_on(memory)
        if self._resized[0] is not bound:
            resized, launches = list(bound), self._plan.launches
            for i, groups in self._grids:
                moved = self._backend.with_grid(bound[i], self._values[groups])
                resized[i] = moved or self._dispatch(i, [memory[slot] for slot in launches[i].slots])
            self._resized = bound, tuple(resized)
        return self._resized[1]

    def run_at(
        self, point: Point, inputs: Sequence[Any], scalars: Sequence[Number], reads: Sequence[int]
    ) -> list[Buffer]:
        if point is not self._point:
            self._point = None  # until all that follows from it is set
            self._resize(point)
        try:
            return self.run(inputs, scalars, reads)
        except OutOfMemoryError:
            # No input has changed, and there may be room for just what these sizes need.
            self._point, self._most = None, {size: point[size] for size in self._plan.sizes}
            self._resize(point)
        return self.run(inputs, scalars, reads)
