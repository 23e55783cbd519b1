"""Runs the small kernels with which a device is asked, as it opens, about what WGSL leaves to the driver."""

from __future__ import annotations

from typing import Any

import wgpu

from lazygrad.backends.wgpu.calls import Copy, Requests
from lazygrad.backends.wgpu.queue import Queue
from lazygrad.runtime import interrupts


def run_trial(device: Any, queue: Queue, source: str, nbytes: int) -> bytearray:
    """What one workgroup writes. It takes none of the backend's kernels or memory, which depend on the answer."""
    usage = wgpu.BufferUsage
    written = device.create_buffer(size=nbytes, usage=usage.STORAGE | usage.COPY_SRC)
    staging = device.create_buffer(size=nbytes, usage=usage.MAP_READ | usage.COPY_DST)
    compute = {"module": device.create_shader_module(code=source), "entry_point": "main"}
    pipeline = device.create_compute_pipeline(layout="auto", compute=compute)
    entries = [{"binding": 0, "resource": {"buffer": written}}]
    group = device.create_bind_group(layout=pipeline.get_bind_group_layout(0), entries=entries)
    mapping = Requests()
    with interrupts.Uninterrupted():
        queue.submit((queue.calls.dispatch(pipeline, group, 1, 1),), (Copy(written, 0, staging, 0, nbytes),))
        queue.request_mapping(staging, nbytes, mapping)
        while not queue.wait_for(mapping):
            pass  # Ctrl-C waits for so short a kernel
        return queue.calls.take_mapped(staging, nbytes)
