"""One open wgpu device: buffers, pipelines and submits."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import wgpu
from numpy.typing import NDArray

from lazygrad.backends.wgpu import adapters, native
from lazygrad.backends.wgpu.arrays import layouts
from lazygrad.backends.wgpu.printer import print_kernel
from lazygrad.backends.wgpu.readback import Reader
from lazygrad.kernels.code import grid
from lazygrad.kernels.index import round_up
from lazygrad.kernels.ir import FAULT, Kernel
from lazygrad.runtime.launcher import Batch, Compiled, KernelBackend
from lazygrad.runtime.pool import Memory

TRANSFER_BYTES = 32 << 20  # in one piece; each needs staging memory of its size
TIMED_AT_ONCE = 2048  # a query set holds 4096 timestamps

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
    ) -> None:
        info = adapters.describe(adapter, name)
        features = {"timestamp-query", *(["subgroup"] if subgroups else [])}.intersection(info.features)
        try:
            self._device = adapter.request_device_sync(required_features=sorted(features), required_limits=limits or {})
        except (wgpu.GPUError, RuntimeError) as error:
            raise RuntimeError(f"wgpu could not open {info.name}: {error}") from None
        granted = {**info.limits, **(limits or {})}
        compiler_limits = adapters.compiler_limits(adapter, granted, "subgroup" in features)
        super().__init__(replace(info, limits=granted), replace(compiler_limits, **(assume or {})))
        self.parameter_alignment = granted["min-uniform-buffer-offset-alignment"]
        self._trusted, self._lane_stores = trusted, info.api == "Vulkan" and subgroups
        self._process = os.getpid()
        self._queue = native.Queue(self._device, info.type != "cpu", self.stats)
        self._fault = self._device.create_buffer(size=4 * FAULT.size, usage=_STORAGE)
        self._reader = Reader(self._device, self._queue, self._fault)

    def _check_process(self) -> None:
        if os.getpid() != self._process:
            raise RuntimeError("a GPU cannot be used after fork: start processes with the 'spawn' method")

    # Kernels

    def source(self, kernel: Kernel) -> str:
        return print_kernel(kernel, self.limits, self._lane_stores)

    def build(self, kernels: Sequence[tuple[Kernel, str]]) -> list[Any]:
        self._check_process()
        if len(kernels) < 2 or self.info.type == "cpu" or self.info.api == "OpenGL":
            return [self._build(*each) for each in kernels]
        with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as threads:
            return list(threads.map(lambda each: self._build(*each), kernels))

    def _build(self, kernel: Kernel, source: str) -> tuple[Any, Any]:
        device, arrays = self._device, layouts(kernel, self.limits, self._lane_stores)
        kinds = [
            "storage" if arrays[array.name].written else "read-only-storage"
            for array in kernel.buffers
            for _ in range(arrays[array.name].windows)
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
            module = (
                native.trusted_module(device, source) if self._trusted else device.create_shader_module(code=source)
            )
            bindings = device.create_bind_group_layout(entries=entries)
            layout = device.create_pipeline_layout(bind_group_layouts=[bindings])
            return device.create_compute_pipeline(
                layout=layout, compute={"module": module, "entry_point": "main"}
            ), bindings
        except wgpu.GPUError as error:
            raise RuntimeError(f"{self.info.name} could not compile the kernel {kernel.name}: {error}") from None

    def bind(self, compiled: Compiled, buffers: Sequence[Memory], parameters: Any, offset: int) -> native.Dispatch:
        kernel, (pipeline, bindings) = compiled
        resources, window = [], self.limits.binding_bytes
        for array, buffer in zip(kernel.buffers, [*(memory.handle for memory in buffers), self._fault], strict=False):
            nbytes = round_up(array.size * array.dtype.itemsize, 16)
            for start in range(0, nbytes, window):
                resources.append({"buffer": buffer, "offset": start, "size": min(window, nbytes - start)})
        if kernel.scalars:
            resources.append({"buffer": parameters, "offset": offset, "size": round_up(4 * kernel.scalars, 16)})
        entries = [{"binding": i, "resource": resource} for i, resource in enumerate(resources)]
        group = self._device.create_bind_group(layout=bindings, entries=entries)
        return native.Dispatch(pipeline._internal, group._internal, *grid(kernel.groups), (pipeline, group))

    def submit(self, batch: Batch) -> Callable[[], Any] | None:
        self._check_process()
        if batch.parameters:
            self._queue.write(batch.parameters[0], 0, batch.parameters[1])
        if batch.reads:
            pieces = [(memory.handle, 0, nbytes) for memory, nbytes in batch.reads]
            return partial(self._reader.wait, self._reader.submit(pieces, batch.dispatches))
        if batch.is_short and not batch.parameters:
            self._queue.submit_soon(batch.dispatches)
        else:
            self._queue.submit(batch.dispatches)
        return None

    def time(self, batch: Batch) -> list[float]:
        device = self._device
        if "timestamp-query" not in device.features:
            raise RuntimeError(f"{self.info.name} has no timestamp queries, so it cannot be profiled")
        self.submit(batch._replace(dispatches=(), reads=(), is_short=False))
        seconds: list[float] = []
        for first in range(0, len(batch.dispatches), TIMED_AT_ONCE):
            dispatches = batch.dispatches[first : first + TIMED_AT_ONCE]
            queries = device.create_query_set(type="timestamp", count=2 * len(dispatches))
            ticks = device.create_buffer(size=16 * len(dispatches), usage=_Usage.QUERY_RESOLVE | _Usage.COPY_SRC)
            encoder = device.create_command_encoder()
            for i, (_, _, x, y, (pipeline, group)) in enumerate(dispatches):
                marks = {
                    "query_set": queries,
                    "beginning_of_pass_write_index": 2 * i,
                    "end_of_pass_write_index": 2 * i + 1,
                }
                compute = encoder.begin_compute_pass(timestamp_writes=marks)
                compute.set_pipeline(pipeline)
                compute.set_bind_group(0, group)
                compute.dispatch_workgroups(x, y)
                compute.end()
            encoder.resolve_query_set(queries, 0, 2 * len(dispatches), ticks, 0)
            self.stats.submits += 1
            device.queue.submit([encoder.finish()])
            starts, ends = np.frombuffer(device.queue.read_buffer(ticks), np.int64).reshape(-1, 2).T
            # Kernels may overlap, so each is charged from the end of those before it.
            starts = np.maximum(starts, np.maximum.accumulate(np.concatenate([starts[:1], ends[:-1]])))
            seconds += (np.maximum(ends - starts, 0) * self._queue.tick_seconds()).tolist()
        return seconds

    # Memory

    def allocate(self, nbytes: int) -> Any:
        self._check_process()
        try:
            return self._device.create_buffer(size=nbytes, usage=_STORAGE)
        except wgpu.GPUError as error:
            self._queue.wait()  # which lets go of the buffers that were freed while in use
            raise MemoryError(str(error)) from None

    def free(self, handle: Any) -> None:
        self._queue.flush()  # submitting work on a destroyed buffer aborts the process
        handle.destroy()

    def allocate_parameters(self, nbytes: int) -> Any:
        return self._device.create_buffer(size=nbytes, usage=_Usage.UNIFORM | _Usage.COPY_DST)

    def write(self, memory: Memory, data: NDArray[np.uint8]) -> None:
        for start in range(0, data.size, TRANSFER_BYTES):
            piece = data[start : start + TRANSFER_BYTES]
            self._check_process()
            self._queue.write(memory.handle, start, np.pad(piece, (0, -piece.size % 4)) if piece.size % 4 else piece)
            self._queue.submit()

    def read(self, memory: Memory, out: NDArray[np.uint8]) -> None:
        for start in range(0, out.size, TRANSFER_BYTES):
            piece = out[start : start + TRANSFER_BYTES]
            self._check_process()
            data = self._reader.wait(self._reader.submit([(memory.handle, start, round_up(piece.size, 4))]))
            piece[:] = np.frombuffer(data, np.uint8, piece.size)

    def copy_memory(self, source: Memory, target: Memory) -> None:
        self._check_process()
        self._queue.submit(copies=[native.Copy(source.handle, 0, target.handle, 0, min(source.size, target.size))])

    def flush(self) -> None:
        self._queue.flush()

    def synchronize(self) -> None:
        self._check_process()
        self._queue.wait()
