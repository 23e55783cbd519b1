"""One open WebGPU device: its buffers and pipelines. `queue.py` submits their work."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import wgpu
from numpy.typing import NDArray

from lazygrad.backends.wgpu import adapters, lifetime, timing
from lazygrad.backends.wgpu.arrays import layouts
from lazygrad.backends.wgpu.calls import Copy, Dispatch
from lazygrad.backends.wgpu.library import WGPU, Library
from lazygrad.backends.wgpu.printer import print_kernel
from lazygrad.backends.wgpu.queue import Queue
from lazygrad.backends.wgpu.readback import WgpuReader
from lazygrad.backends.wgpu.rounding import packs_float16_exactly
from lazygrad.backends.wgpu.subgroups import neighbours_share_subgroups
from lazygrad.codegen.builder import grid
from lazygrad.codegen.index import round_up
from lazygrad.codegen.ir import FAULT, Kernel
from lazygrad.runtime import interrupts
from lazygrad.runtime.backend import Stats
from lazygrad.runtime.gpu.launcher import KernelBackend
from lazygrad.runtime.gpu.pool import Memory, OutOfMemoryError
from lazygrad.runtime.gpu.runner import SUBMIT_OPERATIONS, Batch, Compiled

TRANSFER_BYTES = 32 << 20  # in one piece; each needs staging memory of its size
PROBED_BYTES = 1 << 20  # smaller uploads fit in the staging memory that wgpu keeps
# Slower devices get shorter submits, so that none takes as long as a watchdog's two seconds.
SLOWER = {"discrete gpu": 1, "integrated gpu": 4, "unknown": 4, "cpu": 100}

_Usage = wgpu.BufferUsage
_STORAGE = _Usage.STORAGE | _Usage.COPY_SRC | _Usage.COPY_DST


class WgpuBackend(KernelBackend):
    def __init__(
        self,
        adapter: Any,
        name: str,
        limits: Mapping[str, int] | None = None,
        subgroups: bool = True,
        trusted: bool = True,
        assume: Mapping[str, Any] | None = None,
        library: Library = WGPU,
    ) -> None:
        lifetime.check()
        info = adapters.describe(adapter, name, library)
        features = {"timestamp-query", *([library.subgroup_feature] if subgroups else [])}.intersection(info.features)
        try:
            self._device = library.open(adapter, features, limits or {}, trusted)
            self._fault = self._device.create_buffer(size=4 * FAULT.size, usage=_STORAGE)
        except (library.api.GPUError, RuntimeError) as error:
            raise RuntimeError(f"{library.name} could not open {info.name}: {error}") from None
        granted = {**info.limits, **(limits or {})}
        compiler_limits = adapters.compiler_limits(adapter, granted, library.subgroup_feature in features)
        self._library = library
        self._queue = Queue(library.calls(self._device), info, Stats())  # the trials are not the user's work
        width, directives = compiler_limits.subgroup, library.subgroup_directives
        if width > 1 and neighbours_share_subgroups(
            self._device, self._queue, directives, width, compiler_limits.threads
        ):
            units = adapters.usable_units(adapter, library)
            compiler_limits = replace(compiler_limits, matrix_unit=units[0] if units else None)
        else:
            compiler_limits = replace(compiler_limits, subgroup=1)
        compiler_limits = replace(compiler_limits, packs_float16=packs_float16_exactly(self._device, self._queue))
        super().__init__(replace(info, limits=granted), replace(compiler_limits, **(assume or {})))
        self._queue.stats = self.stats
        self.parameter_alignment = granted["min-uniform-buffer-offset-alignment"]
        self.submit_operations = SUBMIT_OPERATIONS / SLOWER[info.type]
        self._trusted, self._lane_stores = trusted, info.api == "Vulkan" and subgroups
        self._reader = WgpuReader(self._queue, self._fault, self._unpooled_buffer)

    # Kernels

    def source(self, kernel: Kernel) -> str:
        return print_kernel(kernel, self.limits, self._lane_stores, self._library.subgroup_directives)

    def build(self, kernels: Sequence[tuple[Kernel, str]]) -> list[Any]:
        self._queue.check()
        threads = 1 if self.info.type == "cpu" or self.info.api == "OpenGL" else min(8, os.cpu_count() or 1)
        return self.pool.with_room(interrupts.map_in_threads, lambda each: self._build(*each), kernels, threads)

    def _build(self, kernel: Kernel, source: str) -> tuple[Any, Any]:
        device, arrays = self._device, layouts(kernel, self.limits, self._lane_stores)
        kinds = [
            "storage" if arrays[array.name].written else "read-only-storage"
            for array in kernel.buffers
            for _ in range(arrays[array.name].segments)
        ]
        if len(kinds) > self.limits.bindings:
            raise RuntimeError(
                f"{kernel.name} needs {len(kinds)} bindings of up to {self.limits.binding_bytes:,} bytes, "
                f"and {self.info.name} allows {self.limits.bindings}"
            )
        kinds += ["uniform"] if kernel.scalars else []
        entries = [
            {"binding": i, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": {"type": kind}}
            for i, kind in enumerate(kinds)
        ]
        try:
            trusted_module = self._queue.calls.trusted_module
            module = trusted_module(source) if self._trusted else device.create_shader_module(code=source)
            bindings = device.create_bind_group_layout(entries=entries)
            layout = device.create_pipeline_layout(bind_group_layouts=[bindings])
            pipeline = device.create_compute_pipeline(layout=layout, compute={"module": module, "entry_point": "main"})
        except self._queue.calls.Error as error:
            raise self._queue.failure(error, f"compile the kernel {kernel.name}") from None
        return pipeline, bindings

    def bind(self, compiled: Compiled, buffers: Sequence[Memory], parameters: Any, offset: int) -> Dispatch:
        self._queue.check()
        kernel, (pipeline, bindings) = compiled
        resources, segment = [], self.limits.binding_bytes
        for array, buffer in zip(kernel.buffers, [*(memory.handle for memory in buffers), self._fault], strict=False):
            nbytes = round_up(array.nbytes, 16)
            for start in range(0, nbytes, segment):
                resources.append({"buffer": buffer, "offset": start, "size": min(segment, nbytes - start)})
        if kernel.scalars:
            resources.append({"buffer": parameters, "offset": offset, "size": round_up(4 * kernel.scalars, 16)})
        entries = [{"binding": i, "resource": resource} for i, resource in enumerate(resources)]
        try:
            group = self._device.create_bind_group(layout=bindings, entries=entries)
        except self._queue.calls.Error as error:
            raise self._queue.failure(error, f"bind the buffers of {kernel.name}") from None
        return self._queue.calls.dispatch(pipeline, group, *grid(kernel.groups))

    def with_grid(self, dispatch: Dispatch, groups: int) -> Dispatch:
        pipeline_handle, bind_group_handle, _, _, pipeline, bind_group = dispatch
        return Dispatch(pipeline_handle, bind_group_handle, *grid(groups), pipeline, bind_group)

    def submit(self, batch: Batch) -> Callable[[], Any] | None:
        queue = self._queue
        if batch.parameters:
            queue.write(batch.parameters[0], 0, batch.parameters[1])
        elif not queue.is_hardware and interrupts.arrived():
            queue.put_off(batch.dispatches)  # a software driver's submit waits for the one before it
            return None
        if batch.reads:
            staging = None
            with contextlib.suppress(OutOfMemoryError):  # the plan may have begun, and its results can be read later
                staging = self._reader.staging(sum([nbytes for _, nbytes in batch.reads]))
            if staging is not None:
                pieces = [(memory.handle, 0, nbytes) for memory, nbytes in batch.reads]
                return partial(self._reader.wait, self._reader.submit(staging, pieces, batch.dispatches))
        if batch.is_short and not batch.parameters:
            queue.submit_soon(batch.dispatches)
        else:
            queue.submit(batch.dispatches)
        return None

    def time(self, batch: Batch) -> list[float]:
        self._queue.check()
        tick = self._queue.calls.tick_seconds()
        if tick is None or "timestamp-query" not in self._device.features:
            raise RuntimeError(f"{self._library.name} has no timestamps for {self.info.name}, so it cannot be profiled")
        seconds: list[float] = []
        try:
            stopwatch = timing.Stopwatch(self._device, max(1, len(batch.dispatches)), self._unpooled_buffer)
            if batch.parameters:
                self._queue.write(batch.parameters[0], 0, batch.parameters[1])
            self._queue.submit()
            for first in range(0, len(batch.dispatches), timing.AT_ONCE):
                self.stats.submits += 1
                seconds += [tick * ticks for ticks in stopwatch.run(batch.dispatches[first : first + timing.AT_ONCE])]
        except self._queue.calls.Error as error:
            raise self._queue.failure(error, "time a plan") from None
        return seconds

    # Memory

    def _create_buffer(self, nbytes: int, usage: int) -> Any:
        if self._queue.calls.frees_later:
            with contextlib.suppress(MemoryError):  # a failed try waits, and so lets earlier frees take effect
                return self._try_to_create(nbytes, usage)
        return self._try_to_create(nbytes, usage)

    def _try_to_create(self, nbytes: int, usage: int) -> Any:
        self._queue.check()
        try:
            return self._device.create_buffer(size=nbytes, usage=usage)
        except self._queue.calls.Error as error:
            failure = self._queue.failure(error, f"make a buffer of {nbytes:,} bytes")
        if isinstance(failure, MemoryError):
            self._queue.wait()  # which lets go of the buffers that were freed while in use
            self._queue.spares.clear()
            self._reader.release()
        try:
            raise failure
        finally:
            del failure  # its traceback holds this frame, and the cycle would keep the callers' tensors alive

    def _unpooled_buffer(self, nbytes: int, usage: int) -> Any:
        return self.pool.with_room(self._create_buffer, nbytes, usage)

    def allocate(self, nbytes: int) -> Any:
        return self._create_buffer(nbytes, _STORAGE)

    def free(self, handle: Any) -> None:
        self._queue.flush()  # submitting work on a destroyed buffer aborts the process
        self._queue.spares.clear()
        self._queue.calls.destroy(handle)

    def release_memory(self) -> None:
        super().release_memory()
        if self._queue.calls.frees_later:
            self.synchronize()

    def allocate_parameters(self, nbytes: int) -> Any:
        with interrupts.Uninterrupted():
            return self._unpooled_buffer(nbytes, _Usage.UNIFORM | _Usage.COPY_DST)

    def write(self, memory: Memory, data: NDArray[np.uint8]) -> None:
        for start in range(0, data.size, TRANSFER_BYTES):
            interrupts.deliver()
            piece = data[start : start + TRANSFER_BYTES]
            piece = np.pad(piece, (0, -piece.size % 4)) if piece.size % 4 else piece
            if piece.size > PROBED_BYTES:
                # wgpu gives the device up if a write finds no staging memory. A buffer of that kind fails safely.
                self._unpooled_buffer(piece.size, _Usage.MAP_WRITE | _Usage.COPY_SRC).destroy()
            self._queue.write(memory.handle, start, piece)
            self._queue.submit()

    def read(self, memory: Memory, out: NDArray[np.uint8]) -> None:
        for start in range(0, out.size, TRANSFER_BYTES):
            interrupts.deliver()
            piece = out[start : start + TRANSFER_BYTES]
            nbytes = round_up(piece.size, 4)
            if not self._queue.is_hardware:
                self._wait(0)  # its submit would wait too, but not for Ctrl-C
            read = self._reader.submit(self._reader.staging(nbytes), [(memory.handle, start, nbytes)], ())
            piece[:] = np.frombuffer(self._reader.wait(read), np.uint8, piece.size)

    def copy_memory(self, source: Memory, target: Memory) -> None:
        self._queue.submit(copies=(Copy(source.handle, 0, target.handle, 0, min(source.size, target.size)),))

    def flush(self) -> None:
        self._queue.check()
        if self._queue.has_waiting():  # holding Ctrl-C back costs two system calls
            with interrupts.Uninterrupted():
                self._queue.flush()

    def synchronize(self) -> None:
        with interrupts.Uninterrupted():
            self._queue.probe()
            self._wait(interrupts.SPIN_SECONDS_WHEN_TIMED)
            self._queue.probe()  # Dawn ends the wait as usual if the device is lost meanwhile

    def _wait(self, spin_seconds: float) -> None:
        while not self._queue.wait(spin_seconds):
            interrupts.deliver()
