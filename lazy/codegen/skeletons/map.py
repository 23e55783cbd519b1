"""The map skeleton: elementwise work, copies and gathers."""

from __future__ import annotations

from math import prod

from lazygrad.codegen.index import ceil_div, unflatten
from lazygrad.codegen.spec import MapSpec
from lazygrad.codegen.stores import Element, Writer
from lazygrad.graph.sizes import usual

THREADS = 256
MANY_WORKGROUPS = 64
PATCH = (4, 8)  # how neighbouring threads' blocks lie, so that their loads and their stores both fill cache lines


def write_map(writer: Writer, spec: MapSpec) -> None:
    if spec.transposed is None:
        _write_runs(writer, spec.size)
    else:
        _write_blocks(writer, spec.size, *spec.transposed)


def _write_blocks(writer: Writer, size: int, height: int, width: int) -> None:
    """Each thread takes 4 x 4 elements of one matrix."""
    code, matrices, threads = writer.code, size // (height * width), min(THREADS, writer.code.limits.threads)
    counts = (matrices, ceil_div(width, 4 * PATCH[1]), ceil_div(height, 4 * PATCH[0]), *PATCH)
    group, thread = code.launch(ceil_div(prod(counts), threads), threads)
    block = group * threads + thread
    matrix, across, down, y, x = unflatten(code.clamp(block, prod(counts)), counts)
    top, left = (down * PATCH[0] + y) * 4, (across * PATCH[1] + x) * 4
    in_bounds = code.all(code.below(block, prod(counts)), code.below(top, height), code.below(left, width))
    first = (matrix * height + code.clamp(top, height)) * width + code.clamp(left, width)
    writer.epilogue([[Element(first + i * width + j, in_bounds) for j in range(4)] for i in range(4)])


def _write_runs(writer: Writer, size: int) -> None:
    code = writer.code
    threads = min(THREADS, code.limits.threads)
    # Four elements a thread keep enough loads in flight to reach the memory's speed. If they cannot be one vector,
    # they are four copies of the code, which only a large kernel repays.
    in_vectors = size % 4 == 0
    is_large = code.limits.unroll and usual(size) > MANY_WORKGROUPS * threads
    each = 4 if in_vectors or is_large else 1
    group, thread = code.launch(ceil_div(size, threads * each), threads)
    if in_vectors:
        runs = [[(group * threads + thread) * 4 + lane for lane in range(4)]]
    else:
        runs = [[(group * each + copy) * threads + thread] for copy in range(each)]
    writer.epilogue([[Element(code.clamp(i, size), code.below(i, size)) for i in run] for run in runs])
