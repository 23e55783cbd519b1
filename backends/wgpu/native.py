"""The calls that go straight to wgpu-native, since wgpu-py's classes cost several microseconds each.

Only work that cannot fail validation comes here: these calls abort the process where wgpu-py would raise.
"""

from __future__ import annotations

import time
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from wgpu.backends.wgpu_native import GPUShaderModule
from wgpu.backends.wgpu_native._api import libf
from wgpu.backends.wgpu_native._ffi import ffi, lib

from lazygrad.runtime.backend import Stats

IN_FLIGHT = 32  # submits; the host may run up to twice this far ahead of the device
MAX_WAITING = 32  # dispatches that may wait for a later submit
SPIN_SECONDS = 0.004  # a sleep takes longer than a decoding step, so short waits spin

_NULL = ffi.NULL


class Dispatch(NamedTuple):
    pipeline: Any
    bind_group: Any
    x: int
    y: int
    owners: Any  # the wgpu-py objects, which keep the handles alive


class Copy(NamedTuple):
    source: Any
    source_offset: int
    target: Any
    target_offset: int
    nbytes: int


def trusted_module(device: Any, source: str) -> Any:
    """A shader without wgpu's bounds checks and loop counters. Our kernels clamp every index themselves."""
    encoded = source.encode()
    text, chained = ffi.new("char[]", encoded), ffi.new("WGPUShaderSourceWGSL *")
    chained.chain.sType = lib.WGPUSType_ShaderSourceWGSL
    chained.code.data, chained.code.length = text, len(encoded)
    descriptor = ffi.new("WGPUShaderModuleDescriptor *")
    descriptor.nextInChain = ffi.cast("WGPUChainedStruct *", chained)
    return GPUShaderModule("", libf.wgpuDeviceCreateShaderModuleTrusted(device._internal, descriptor, 0), device)


_map_status: dict[int, int] = {}


def _note_mapping(status: int, _message: Any, buffer: Any, _unused: Any) -> None:
    _map_status[_address(buffer)] = status


_on_mapped = ffi.callback("void(WGPUMapAsyncStatus, WGPUStringView, void *, void *)", _note_mapping)


_unfinished: Counter[int] = Counter()  # for each queue


def _note_done(_status: int, _message: Any, queue: Any, _unused: Any) -> None:
    _unfinished[_address(queue)] -= 1


_on_done = ffi.callback("void(WGPUQueueWorkDoneStatus, WGPUStringView, void *, void *)", _note_done)


def _address(handle: Any) -> int:
    return int(ffi.cast("size_t", handle))


class Queue:
    def __init__(self, device: Any, is_hardware: bool, stats: Stats) -> None:
        self._owner = device
        self._device, self._queue = device._internal, device.queue._internal
        self._is_hardware, self._stats = is_hardware, stats
        self._waiting: list[Dispatch] = []
        self._marks: deque[int] = deque()

    def write(self, buffer: Any, offset: int, data: Any) -> None:
        """It lands at the start of the next submit."""
        self.flush()
        memory = ffi.from_buffer(data)
        libf.wgpuQueueWriteBuffer(self._queue, buffer._internal, offset, memory, len(memory))

    def submit_soon(self, dispatches: Sequence[Dispatch]) -> None:
        """Submit short work, or while the device is busy anyway let it go with the next: a submit idles a GPU 14 us."""
        if self._is_hardware and len(self._waiting) + len(dispatches) <= MAX_WAITING and self._is_busy():
            self._waiting += dispatches
            return
        self.submit(dispatches)
        if self._is_hardware:
            _unfinished[_address(self._queue)] += 1
            notify = {"mode": lib.WGPUCallbackMode_AllowProcessEvents, "callback": _on_done, "userdata1": self._queue}
            lib.wgpuQueueOnSubmittedWorkDone(self._queue, notify)

    def _is_busy(self) -> bool:
        """Whether short work that was submitted earlier is still running."""
        lib.wgpuDevicePoll(self._device, False, _NULL)
        return _unfinished[_address(self._queue)] > 0

    def flush(self) -> None:
        if self._waiting:
            self.submit()

    def submit(
        self,
        dispatches: Sequence[Dispatch] = (),
        copies: Iterable[Copy] = (),
        clear: tuple[Any, int, int] | None = None,
    ) -> None:
        """Clear, then dispatch, then copy."""
        if clear is not None:
            self.flush()
        dispatches = [*self._waiting, *dispatches] if self._waiting else dispatches
        encoder = lib.wgpuDeviceCreateCommandEncoder(self._device, _NULL)
        try:
            if clear is not None:
                lib.wgpuCommandEncoderClearBuffer(encoder, clear[0]._internal, *clear[1:])
            if dispatches:
                self._record(encoder, dispatches)
            for source, source_offset, target, target_offset, nbytes in copies:
                lib.wgpuCommandEncoderCopyBufferToBuffer(
                    encoder, source._internal, source_offset, target._internal, target_offset, nbytes
                )
            commands = libf.wgpuCommandEncoderFinish(encoder, _NULL)
        finally:
            lib.wgpuCommandEncoderRelease(encoder)
        self._marks.append(lib.wgpuQueueSubmitForIndex(self._queue, 1, [commands]))
        self._waiting = []
        self._stats.submits += 1
        lib.wgpuCommandBufferRelease(commands)
        if len(self._marks) >= 2 * IN_FLIGHT:
            mark = [self._marks.popleft() for _ in range(IN_FLIGHT)][-1]
            lib.wgpuDevicePoll(self._device, True, ffi.new("WGPUSubmissionIndex *", mark))

    def _record(self, encoder: Any, dispatches: Sequence[Dispatch]) -> None:
        compute = lib.wgpuCommandEncoderBeginComputePass(encoder, _NULL)
        set_pipeline, set_group = lib.wgpuComputePassEncoderSetPipeline, lib.wgpuComputePassEncoderSetBindGroup
        dispatch = lib.wgpuComputePassEncoderDispatchWorkgroups
        try:
            for pipeline, group, x, y, _ in dispatches:
                set_pipeline(compute, pipeline)
                set_group(compute, 0, group, 0, _NULL)
                dispatch(compute, x, y, 1)
        finally:
            lib.wgpuComputePassEncoderEnd(compute)
            lib.wgpuComputePassEncoderRelease(compute)

    def wait(self) -> None:
        self.flush()
        lib.wgpuDevicePoll(self._device, True, _NULL)
        self._marks.clear()

    def start_mapping(self, buffer: Any, nbytes: int) -> None:
        notify = {
            "mode": lib.WGPUCallbackMode_AllowProcessEvents,
            "callback": _on_mapped,
            "userdata1": buffer._internal,
        }
        lib.wgpuBufferMapAsync(buffer._internal, lib.WGPUMapMode_Read, 0, nbytes, notify)

    def is_mapped(self, buffer: Any) -> bool:
        return _address(buffer._internal) in _map_status

    def await_mapping(self, buffer: Any) -> None:
        """Wait in short steps, so that Ctrl-C gets through and later submits are not waited for."""
        key, start = _address(buffer._internal), time.perf_counter()
        while key not in _map_status:
            lib.wgpuDevicePoll(self._device, False, _NULL)
            waited = time.perf_counter() - start
            if key not in _map_status and (waited > SPIN_SECONDS or not self._is_hardware):
                time.sleep(min(waited / 200, 0.005))

    def take_mapped(self, buffer: Any, out: Any) -> None:
        """Fill `out` from a buffer whose mapping has come through, and unmap it."""
        if _map_status.pop(_address(buffer._internal)) != lib.WGPUMapAsyncStatus_Success:
            raise RuntimeError("the device could not be read: it was lost, perhaps to a driver reset")
        ffi.memmove(out, lib.wgpuBufferGetConstMappedRange(buffer._internal, 0, len(out)), len(out))
        lib.wgpuBufferUnmap(buffer._internal)

    def tick_seconds(self) -> float:
        return float(lib.wgpuQueueGetTimestampPeriod(self._queue)) * 1e-9
