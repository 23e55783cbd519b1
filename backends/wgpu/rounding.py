"""Checks whether `pack2x16float` rounds as IEEE 754 says. WGSL does not promise it, and our own code is far longer."""

from __future__ import annotations

from typing import Any

import numpy as np

from lazygrad.backends.wgpu.queue import Queue
from lazygrad.backends.wgpu.trial import run_trial

_TIES = [1 + 2**-11, 1 + 3 * 2**-11, 2**-25, 3 * 2**-25, 2**-14 - 2**-25, 65520]  # the last is the first overflow
_OTHERS = [1 + 2**-11 + 2**-23, 2**-25 + 2**-48, 65519, 1e30, 0, np.inf, np.nan]
NUMBERS = np.array([sign * number for sign in (1.0, -1.0) for number in _TIES + _OTHERS], np.float32)

SOURCE = """
@group(0) @binding(0) var<storage, read_write> answers: array<u32>;

@compute @workgroup_size({count})
fn main(@builtin(local_invocation_index) thread: u32) {{
  var numbers = array({bits});
  let x = bitcast<f32>(numbers[thread]);
  answers[thread] = pack2x16float(vec2(x, 0.0));
}}
"""


def packs_float16_exactly(device: Any, queue: Queue) -> bool:
    source = SOURCE.format(count=NUMBERS.size, bits=", ".join(f"{bits}u" for bits in NUMBERS.view(np.uint32)))
    packed = np.frombuffer(run_trial(device, queue, source, NUMBERS.nbytes), np.float16)[::2]
    with np.errstate(over="ignore"):
        expected = NUMBERS.astype(np.float16)
    has_the_bits = packed.view(np.uint16) == expected.view(np.uint16)
    return bool(np.where(np.isnan(expected), np.isnan(packed), has_the_bits).all())
