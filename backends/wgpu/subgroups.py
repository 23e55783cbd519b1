"""Checks that neighbouring threads share a subgroup. Our shuffles rely on it, and WGSL does not promise it."""

from __future__ import annotations

from typing import Any

import numpy as np

from lazygrad.backends.wgpu.queue import Queue
from lazygrad.backends.wgpu.trial import run_trial

THREADS = 256  # several of the widest subgroups

# Each thread gives its lane, and the number of the thread in the first lane of its run of lanes.
SOURCE = """
@group(0) @binding(0) var<storage, read_write> answers: array<vec2<u32>>;

@compute @workgroup_size({threads})
fn main(@builtin(local_invocation_index) thread: u32, @builtin(subgroup_invocation_id) lane: u32) {{
  let place = lane % {width}u;
  answers[thread] = vec2(place, subgroupShuffle(thread, lane - place));
}}
"""


def neighbours_share_subgroups(device: Any, queue: Queue, directives: str, width: int, most_threads: int) -> bool:
    """Whether each aligned run of `width` threads is such a run of lanes too, in the same order."""
    threads = np.arange(min(THREADS, most_threads))
    source = directives + SOURCE.format(threads=threads.size, width=width)
    try:
        answers = run_trial(device, queue, source, 8 * threads.size)
    except queue.calls.Error:  # a driver that cannot run this is not trusted with other shuffles
        return False
    places, firsts = np.frombuffer(answers, np.uint32).reshape(-1, 2).T
    return np.array_equal(places, threads % width) and np.array_equal(firsts, threads - places)
