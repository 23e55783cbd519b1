"""Reading device memory through pinned buffers that are kept, and learning of bad indices on the way."""

from __future__ import annotations

import ctypes
import struct
from collections import deque
from collections.abc import Sequence
from typing import Any

from lazygrad.backends.cuda.driver import call, load
from lazygrad.runtime.backend import index_error
from lazygrad.runtime.launcher import MAX_MIRRORED, MIRROR_BYTES

FAULT_BYTES = 8  # the words of the fault buffer that say what went wrong; they lead every read
SLOTS = 16  # reads that may be underway at once
SLOT_BYTES = 256 + MAX_MIRRORED * MIRROR_BYTES


class _Read:
    def __init__(self, slot: int, nbytes: int, faults_seen: int) -> None:
        self.slot, self.nbytes, self.faults_seen = slot, nbytes, faults_seen
        self.data: bytes | None = None


class Reader:
    def __init__(self, stream: Any, fault: int) -> None:
        self._cuda = cuda = load()
        self._stream, self._fault = stream, fault
        self._pinned = int(call(cuda.cuMemAllocHost, SLOTS * SLOT_BYTES))
        self._events = [call(cuda.cuEventCreate, int(cuda.CUevent_flags.CU_EVENT_DISABLE_TIMING)) for _ in range(SLOTS)]
        self._underway: deque[_Read] = deque()
        self._next_slot = self._faults_seen = 0

    def start(self, pieces: Sequence[tuple[int, int]]) -> _Read:
        """Queue a copy of each small (address, bytes) to the host."""
        cuda, slot, end = self._cuda, self._next_slot, 0
        if len(self._underway) == SLOTS:
            self._finish_oldest()
        for address, nbytes in [(self._fault, FAULT_BYTES), *pieces]:
            assert end + nbytes <= SLOT_BYTES
            call(cuda.cuMemcpyDtoHAsync, self._pinned + slot * SLOT_BYTES + end, address, nbytes, self._stream)
            end += nbytes
        call(cuda.cuEventRecord, self._events[slot], self._stream)
        self._underway.append(_Read(slot, end, self._faults_seen))
        self._next_slot = (slot + 1) % SLOTS
        return self._underway[-1]

    def _finish_oldest(self) -> None:
        read = self._underway[0]
        call(self._cuda.cuEventSynchronize, self._events[read.slot])
        read.data = ctypes.string_at(self._pinned + read.slot * SLOT_BYTES, read.nbytes)
        self._underway.popleft()

    def wait(self, read: _Read) -> bytes:
        while read.data is None:
            self._finish_oldest()
        size, index = struct.unpack_from("Ii", read.data)
        # A read that was already underway when a fault was reported carries that same fault.
        if size and read.faults_seen == self._faults_seen:
            self._faults_seen += 1
            call(self._cuda.cuMemsetD8Async, self._fault, 0, FAULT_BYTES, self._stream)
            raise index_error(index, size - 1)
        return read.data[FAULT_BYTES:]
