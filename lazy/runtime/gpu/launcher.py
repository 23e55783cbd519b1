"""The half of a GPU backend that is the same for all: scheduling, compiled kernels and memory.

A backend that builds on it is a printer, an allocator and a launcher. Ctrl-C is held back while it is called to
allocate, launch or transfer, so its waits should use `interrupts.wait_for`.
"""

from __future__ import annotations

import sys
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lazygrad.codegen.ir import CACHED_STATEMENTS, Kernel
from lazygrad.codegen.target import Limits
from lazygrad.graph.cache import BoundedCache
from lazygrad.graph.program import Program
from lazygrad.ops.dtypes import DType, bfloat16, float16
from lazygrad.runtime.backend import Backend, Buffer, DeviceInfo, Executable
from lazygrad.runtime.gpu.families import Families
from lazygrad.runtime.gpu.float64 import warn_of_float64
from lazygrad.runtime.gpu.pool import Memory, Pool, PooledBuffer
from lazygrad.runtime.gpu.runner import SUBMIT_OPERATIONS, Batch, Compiled
from lazygrad.runtime.interrupts import Uninterrupted
from lazygrad.schedule.attention import widest_head
from lazygrad.schedule.memory import size_class
from lazygrad.schedule.plan import Plan, check_size, schedule
from lazygrad.schedule.reductions import ChooseTiling
from lazygrad.schedule.tiles import Problem, Tiling, candidates


class KernelBackend(Backend):
    fuses_attention = True
    parameter_alignment = 256
    submit_operations = SUBMIT_OPERATIONS

    def __init__(self, info: DeviceInfo, limits: Limits) -> None:
        super().__init__(info)
        self.limits = limits
        self.has_float64 = limits.float64
        self.attention_width = widest_head(limits)
        self.narrow_attention = limits.has_tensor_cores_for(float16)
        self.pool = Pool(self.allocate, self.free, self.stats)
        self.choose_tiling: ChooseTiling | None = None
        self.on_timed: Callable[[Kernel, float], None] | None = None  # set while profiling
        self._families = Families(self)
        self._compiled: BoundedCache[Kernel, Compiled] = BoundedCache(CACHED_STATEMENTS)
        self._pipelines: BoundedCache[str, Any] = BoundedCache(1024)

    @abstractmethod
    def source(self, kernel: Kernel) -> str:
        """The kernel's code, without its name or any size that is not in its statements."""

    @abstractmethod
    def build(self, kernels: Sequence[tuple[Kernel, str]]) -> list[Any]:
        """A pipeline for each kernel and its source."""

    @abstractmethod
    def allocate(self, nbytes: int) -> Any:
        """A handle, or MemoryError."""

    @abstractmethod
    def free(self, handle: Any) -> None: ...

    @abstractmethod
    def allocate_parameters(self, nbytes: int) -> Any:
        """A buffer for parameters, which is freed when it is dropped."""

    @abstractmethod
    def bind(self, compiled: Compiled, buffers: Sequence[Memory], parameters: Any, offset: int) -> Any:
        """A dispatch that can be submitted many times."""

    def with_grid(self, dispatch: Any, groups: int) -> Any | None:
        """The same dispatch over another number of workgroups, or None to have it bound again, which is slower."""
        return None

    @abstractmethod
    def submit(self, batch: Batch) -> Callable[[], bytes] | None:
        """Start the work. With reads, the result waits for their bytes, end to end, or raises a pending IndexError."""

    @abstractmethod
    def time(self, batch: Batch) -> list[float]:
        """Run the work, and give the device's seconds for each dispatch."""

    @abstractmethod
    def write(self, memory: Memory, data: NDArray[np.uint8]) -> None: ...

    @abstractmethod
    def read(self, memory: Memory, out: NDArray[np.uint8]) -> None:
        """Fill `out`, or raise a pending IndexError."""

    @abstractmethod
    def copy_memory(self, source: Memory, target: Memory) -> None: ...

    def compile(self, program: Program) -> Executable:
        if not self.has_float64:
            warn_of_float64(program)
        return self._families.executable(program)

    def schedule(self, program: Program) -> Plan:
        return schedule(program, self.limits, self._tiling)

    def next_plan(self, program: Program) -> Plan:
        """The plan with which `program` would run now."""
        general = None if self._plans.get(program) else self._families.next_plan(program)
        return general or self.schedule(program)

    def forget_plans(self) -> None:
        super().forget_plans()
        self.forget_sizes()

    def forget_sizes(self) -> None:
        """Drop the general plans, and all knowledge of which sizes have changed."""
        self._families = Families(self)

    def _tiling(self, problem: Problem) -> Tiling:
        if problem.narrow is bfloat16 and self.limits.matrix_unit is not None:
            _mention_float16(self.info.name)
        return self.choose_tiling(problem) if self.choose_tiling else candidates(problem, self.limits)[0]

    def release_memory(self) -> None:
        self.pool.release()

    def load(self, kernels: Sequence[Kernel]) -> list[Compiled]:
        """Compile those of a plan's kernels that are new, all at once."""
        found = {kernel: self._compiled.get(kernel) for kernel in kernels}
        sources = {kernel: self.source(kernel) for kernel, compiled in found.items() if compiled is None}
        pipelines = {source: self._pipelines.get(source) for source in sources.values()}
        new = {source: kernel for kernel, source in sources.items() if pipelines[source] is None}
        for source, pipeline in zip(new, self.build([(kernel, source) for source, kernel in new.items()]), strict=True):
            pipelines[source] = pipeline
            self._pipelines.put(source, pipeline)
            self.stats.compiles += 1
        for kernel, source in sources.items():
            found[kernel] = compiled = Compiled(kernel, pipelines[source])
            self._compiled.put(kernel, compiled, kernel.length)
        return [found[kernel] for kernel in kernels]  # type: ignore[misc]

    def _new_buffer(self, nbytes: int) -> PooledBuffer:
        return PooledBuffer(self.pool.take((self.rounded(size_class(nbytes)),))[0], self.pool)

    def rounded(self, nbytes: int) -> int:
        """A size class, cut back where rounding up took it past the limit."""
        return min(nbytes, self.limits.buffer_bytes)

    def upload(self, array: NDArray[Any]) -> Buffer:
        check_size(array.shape, array.size, array.nbytes, self.limits)
        with Uninterrupted():
            buffer = self._new_buffer(array.nbytes)
            if array.size:
                self.write(_memory(buffer), array.reshape(-1).view(np.uint8))
        return buffer

    def download(self, buffer: Buffer, size: int, dtype: DType) -> NDArray[Any]:
        assert isinstance(buffer, PooledBuffer)
        if buffer.on_read is not None:
            buffer.on_read()
        mirror, buffer.mirror, buffer.on_read = buffer.mirror, None, None
        with Uninterrupted():
            if mirror is not None:
                return np.frombuffer(mirror[0](), dtype.storage, size, mirror[1]).copy()
            result = np.empty(size, dtype.storage)
            self.read(_memory(buffer), result.view(np.uint8))
        return result

    def copy(self, buffer: Buffer) -> Buffer:
        source = _memory(buffer)
        with Uninterrupted():
            result = self._new_buffer(source.size)
            self.copy_memory(source, _memory(result))
        return result


@cache
def _mention_float16(device: str) -> None:
    print(
        f"lazygrad: float16 is faster than bfloat16 on {device}, as WGSL has tensor cores only for it", file=sys.stderr
    )


def _memory(buffer: Buffer) -> Memory:
    assert isinstance(buffer, PooledBuffer)
    return buffer.memory
