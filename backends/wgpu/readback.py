"""Reading device memory through staging buffers that are kept, and learning of bad indices on the way."""

from __future__ import annotations

import struct
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any

import wgpu

from lazygrad.backends.wgpu.native import Copy, Dispatch, Queue
from lazygrad.kernels.index import power_of_two
from lazygrad.runtime.backend import index_error

FAULT_BYTES = 8  # the words of the fault buffer that say what went wrong; they lead every read
_USAGE = wgpu.BufferUsage.MAP_READ | wgpu.BufferUsage.COPY_DST


class _Read:
    def __init__(self, staging: Any, nbytes: int, faults_seen: int) -> None:
        self.staging = staging
        self.data = bytearray(nbytes)
        self.arrived = False
        self.faults_seen = faults_seen


class Reader:
    def __init__(self, device: Any, queue: Queue, fault: Any) -> None:
        self._device, self._queue, self._fault = device, queue, fault
        self._idle: dict[int, list[Any]] = defaultdict(list)
        self._underway: deque[_Read] = deque()
        self._faults_seen = 0

    def submit(
        self, pieces: Sequence[tuple[Any, int, int]], dispatches: Sequence[Dispatch] = (), clear: Any = None
    ) -> _Read:
        """Submit `dispatches`, and after them a copy of each (buffer, offset, bytes) to the host."""
        while self._underway and self._queue.is_mapped(self._underway[0].staging):
            self._finish_oldest()
        nbytes = FAULT_BYTES + sum(length for _, _, length in pieces)
        size = FAULT_BYTES + power_of_two(max(nbytes - FAULT_BYTES, 1 << 14))
        staging = self._idle[size].pop() if self._idle[size] else self._device.create_buffer(size=size, usage=_USAGE)
        copies, end = [], 0
        for buffer, offset, length in [(self._fault, 0, FAULT_BYTES), *pieces]:
            copies.append(Copy(buffer, offset, staging, end, length))
            end += length
        self._queue.submit(dispatches, copies, clear)
        self._queue.start_mapping(staging, nbytes)
        self._underway.append(_Read(staging, nbytes, self._faults_seen))
        return self._underway[-1]

    def _finish_oldest(self) -> None:
        self._queue.await_mapping(self._underway[0].staging)
        read = self._underway.popleft()
        self._queue.take_mapped(read.staging, read.data)
        read.arrived = True
        self._idle[read.staging.size].append(read.staging)

    def wait(self, read: _Read) -> memoryview:
        while not read.arrived:
            if not self._underway:
                raise RuntimeError("the device could not be read: it was lost, perhaps to a driver reset")
            self._finish_oldest()
        size, index = struct.unpack_from("Ii", read.data)
        # A read that was already underway when a fault was reported carries that same fault.
        if size and read.faults_seen == self._faults_seen:
            self._faults_seen += 1
            self._queue.submit(clear=(self._fault, 0, FAULT_BYTES))
            raise index_error(index, size - 1)
        return memoryview(read.data)[FAULT_BYTES:]
