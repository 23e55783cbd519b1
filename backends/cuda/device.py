"""One open CUDA device: memory, modules, and launches on one stream. Work that repeats is replayed as a graph."""

from __future__ import annotations

import math
import os
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lazygrad.backends.cuda import nvrtc
from lazygrad.backends.cuda.driver import LOST, Card, call, check_process, is_ready, load
from lazygrad.backends.cuda.printer import ENTRY, dynamic_bytes, print_kernel
from lazygrad.backends.cuda.readback import CudaReader
from lazygrad.backends.cuda.uploads import Uploader
from lazygrad.codegen.ir import FAULT, Kernel
from lazygrad.graph.cache import BoundedCache
from lazygrad.runtime import interrupts
from lazygrad.runtime.backend import DeviceInfo
from lazygrad.runtime.gpu.launcher import KernelBackend
from lazygrad.runtime.gpu.pool import Memory, OutOfMemoryError
from lazygrad.runtime.gpu.readback import Read
from lazygrad.runtime.gpu.runner import Batch, Compiled

COPIED_BYTES = 4 << 20  # an upload up to this size does not wait for the device
TRANSFER_BYTES = 256 << 20  # in one piece, which Ctrl-C cannot stop
MOST_GARBAGE = 256  # dead driver objects; freeing them waits for the device
SHORTEST_GRAPH = 3  # launches
GRAPHED_LAUNCHES = 20_000  # in all the graphs that are kept

Garbage = deque[tuple[Any, Any]]  # a driver function that destroys something, and its handle


class _Owned:
    """A driver object. It can die on any thread and in the middle of a capture, so it only queues up to be freed."""

    def __init__(self, handle: Any, destroy: Any, garbage: Garbage) -> None:
        self.handle, self._destroy, self._garbage = handle, destroy, garbage

    def __del__(self) -> None:
        self._garbage.append((self._destroy, self.handle))


class _Dispatch:
    """The arguments of `cuLaunchKernel`, and what must live as long as they do."""

    __slots__ = ("arguments", "keeps")

    def __init__(self, compiled: Compiled, addresses: list[int], stream: Any, parameters: _Owned | None) -> None:
        kernel, (function, module) = compiled
        # The driver takes a pointer to each argument. Here the arguments follow those pointers.
        count = len(addresses)
        words = np.array([0] * count + addresses, np.uint64)
        start = words.ctypes.data
        words[:count] = range(start + 8 * count, start + 16 * count, 8)
        self.arguments: tuple[Any, ...] = (
            function,
            kernel.groups,
            1,
            1,
            kernel.threads,
            1,
            1,
            dynamic_bytes(kernel),
            stream,
            start,
            0,
        )
        self.keeps = words, module, parameters


class CudaBackend(KernelBackend):
    parameter_alignment = 16
    submit_operations = math.inf  # the card starts on the first launch at once, and a whole plan makes the best graph

    def __init__(self, card: Card, info: DeviceInfo) -> None:
        super().__init__(info, card.limits)
        self._cuda = cuda = load()
        self._capability = card.capability
        self._lost: str | None = None  # for a failure that the driver does not remember itself
        self._garbage: Garbage = deque()
        self._graphs: BoundedCache[tuple[_Dispatch, ...], list[_Owned]] = BoundedCache(GRAPHED_LAUNCHES)
        try:
            self._context = call(cuda.cuDevicePrimaryCtxRetain, card.handle)
            self._enter()
            self._stream = call(cuda.cuStreamCreate, int(cuda.CUstream_flags.CU_STREAM_NON_BLOCKING))
            self._fault = int(call(cuda.cuMemAlloc, 4 * FAULT.size))
            call(cuda.cuMemsetD8Async, self._fault, 0, 4 * FAULT.size, self._stream)
            self._reader = CudaReader(self._stream, self._fault)
            self._uploader = Uploader(self._stream)
        except MemoryError as error:
            raise OutOfMemoryError(f"{info.name} is too full to be opened: {error}") from None

    def _enter(self) -> None:
        """Make this device the calling thread's current one."""
        check_process()
        if self._lost is not None:
            raise RuntimeError(self._lost)
        call(self._cuda.cuCtxSetCurrent, self._context)

    def _with_room(self, function: Any, *args: Any) -> Any:
        """A driver call that takes some device memory outside the pool."""
        return self.pool.with_room(call, function, *args)

    def _wait(self) -> bool:
        """Wait for all the work, and then free the garbage. False means that Ctrl-C ended the wait."""
        self._enter()
        query, stream = self._cuda.cuStreamQuery, self._stream
        if not interrupts.wait_for(lambda: is_ready(query, stream), interrupts.SPIN_SECONDS_WHEN_TIMED):
            return False
        self._uploader.release()
        while self._garbage:
            call(*self._garbage.popleft())
        return True

    # Kernels

    def source(self, kernel: Kernel) -> str:
        return print_kernel(kernel)

    def build(self, kernels: Sequence[tuple[Kernel, str]]) -> list[Any]:
        self._enter()
        if len(self._garbage) > MOST_GARBAGE:
            self.synchronize()
        binaries = interrupts.map_in_threads(
            lambda each: nvrtc.binary(each[0].name, each[1], self._capability), kernels, min(16, os.cpu_count() or 1)
        )
        return [self._load(kernel, binary) for (kernel, _), binary in zip(kernels, binaries, strict=True)]

    def _load(self, kernel: Kernel, binary: bytes) -> tuple[Any, _Owned]:
        cuda = self._cuda
        module = _Owned(self._with_room(cuda.cuModuleLoadData, binary), cuda.cuModuleUnload, self._garbage)
        function = self._with_room(cuda.cuModuleGetFunction, module.handle, ENTRY.encode())
        if nbytes := dynamic_bytes(kernel):
            attribute = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            call(cuda.cuFuncSetAttribute, function, attribute, nbytes)
        return function, module

    def bind(self, compiled: Compiled, buffers: Sequence[Memory], parameters: Any, offset: int) -> _Dispatch:
        kernel = compiled.kernel
        addresses = [*(memory.handle for memory in buffers), self._fault][: len(kernel.buffers)]
        addresses += [parameters.handle + offset] if kernel.scalars else []
        return _Dispatch(compiled, addresses, self._stream, parameters)

    def with_grid(self, dispatch: _Dispatch, groups: int) -> _Dispatch:
        result = object.__new__(_Dispatch)
        function, _, *others = dispatch.arguments
        result.arguments, result.keeps = (function, groups, *others), dispatch.keeps
        return result

    def _launch(self, dispatches: Sequence[_Dispatch], is_first: bool = True) -> None:
        """A launch can run out of memory, when the driver has to enlarge the threads' stacks."""
        launch = self._cuda.cuLaunchKernel
        for dispatch in dispatches:
            try:
                self.pool.with_room(call, launch, *dispatch.arguments)
            except OutOfMemoryError as error:
                if is_first:
                    raise
                self._lost = LOST.format(f"a plan stopped after it may have overwritten tensors, since {error}")
                raise RuntimeError(self._lost) from None
            is_first = False

    def _capture(self, dispatches: Sequence[_Dispatch]) -> _Owned:
        cuda = self._cuda
        call(cuda.cuStreamBeginCapture, self._stream, cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        try:
            for dispatch in dispatches:
                call(cuda.cuLaunchKernel, *dispatch.arguments)
        finally:
            graph = call(cuda.cuStreamEndCapture, self._stream)
        try:
            return _Owned(call(cuda.cuGraphInstantiate, graph, 0), cuda.cuGraphExecDestroy, self._garbage)
        finally:
            call(cuda.cuGraphDestroy, graph)

    def _graph(self, dispatches: Sequence[_Dispatch]) -> _Owned | None:
        """A graph of these launches, from the second time that they come."""
        key = tuple(dispatches)
        graphs = self._graphs.get(key)
        if graphs is None:
            self._graphs.put(key, [], weight=len(key))
            return None
        if not graphs:
            if len(self._garbage) > MOST_GARBAGE:
                self._wait()
            try:
                graphs.append(self._capture(dispatches))
            except MemoryError:
                return None
        return graphs[0]

    def submit(self, batch: Batch) -> Callable[[], Any] | None:
        self._enter()
        cuda, stream = self._cuda, self._stream
        if batch.parameters:
            buffer, data = batch.parameters
            self._uploader.start(buffer.handle, data)
        graph = self._graph(batch.dispatches) if len(batch.dispatches) >= SHORTEST_GRAPH else None
        if graph is None:
            self._launch(batch.dispatches)
        else:
            self._with_room(cuda.cuGraphLaunch, graph.handle, stream)
        self.stats.submits += 1
        read = self._reader.start([(memory.handle, nbytes) for memory, nbytes in batch.reads]) if batch.reads else None
        return None if read is None else partial(self._receive, read)

    def _receive(self, read: Read) -> memoryview:
        self._enter()
        return self._reader.wait(read)

    def time(self, batch: Batch) -> list[float]:
        cuda = self._cuda
        self.submit(batch._replace(dispatches=(), reads=()))
        count = len(batch.dispatches) + 1
        marks = [_Owned(call(cuda.cuEventCreate, 0), cuda.cuEventDestroy, self._garbage) for _ in range(count)]
        call(cuda.cuEventRecord, marks[0].handle, self._stream)
        for dispatch, mark in zip(batch.dispatches, marks[1:], strict=True):
            self._launch([dispatch], is_first=mark is marks[1])
            call(cuda.cuEventRecord, mark.handle, self._stream)
        call(cuda.cuStreamSynchronize, self._stream)  # not even Ctrl-C may make a plan raise once it has run
        self._wait()
        return [call(cuda.cuEventElapsedTime, start.handle, end.handle) / 1e3 for start, end in pairwise(marks)]

    # Memory

    def allocate(self, nbytes: int) -> int:
        self._enter()
        try:
            return int(call(self._cuda.cuMemAlloc, nbytes))
        except MemoryError:
            self._wait()  # which frees the garbage, before the pool tries again
            raise MemoryError(f"there is no room for a buffer of {nbytes:,} bytes") from None

    def free(self, handle: int) -> None:
        if len(self._graphs):
            self._graphs = BoundedCache(GRAPHED_LAUNCHES)  # they take memory too, and some will never run again
        self._garbage.append((self._cuda.cuMemFree, handle))
        self._wait()

    def free_bytes(self) -> int:
        """What the driver has left to give, to this process or any other."""
        self.synchronize()
        return int(call(lambda: self._cuda.cuMemGetInfo()[:2]))

    def allocate_parameters(self, nbytes: int) -> _Owned:
        with interrupts.Uninterrupted():
            return _Owned(self.pool.with_room(self.allocate, nbytes), self._cuda.cuMemFree, self._garbage)

    def write(self, memory: Memory, data: NDArray[np.uint8]) -> None:
        self._enter()
        if data.size <= COPIED_BYTES:
            self._uploader.start(memory.handle, data.tobytes())  # a copy, since the caller may change its array
            return
        for start in range(0, data.size, TRANSFER_BYTES):
            piece = data[start : start + TRANSFER_BYTES]
            self._transfer(self._cuda.cuMemcpyHtoDAsync, memory.handle + start, piece.ctypes.data, piece.size)

    def read(self, memory: Memory, out: NDArray[np.uint8]) -> None:
        self._enter()
        for start in range(0, out.size, TRANSFER_BYTES):
            piece = out[start : start + TRANSFER_BYTES]
            self._transfer(self._cuda.cuMemcpyDtoHAsync, piece.ctypes.data, memory.handle + start, piece.size)
        if out.size:
            read = self._reader.start([])
            assert read is not None  # the device is idle, so every slot is free
            self._reader.wait(read)

    def _transfer(self, copy: Any, target: int, source: int, nbytes: int) -> None:
        """A copy to or from ordinary memory blocks until earlier work is done, so wait for that where Ctrl-C works."""
        interrupts.deliver()
        self.synchronize()
        call(copy, target, source, nbytes, self._stream)
        call(self._cuda.cuStreamSynchronize, self._stream)

    def copy_memory(self, source: Memory, target: Memory) -> None:
        self._enter()
        call(self._cuda.cuMemcpyDtoDAsync, target.handle, source.handle, min(source.size, target.size), self._stream)

    def synchronize(self) -> None:
        with interrupts.Uninterrupted():
            while not self._wait():
                interrupts.deliver()
