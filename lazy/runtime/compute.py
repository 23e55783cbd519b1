"""Turning nodes into buffers, and moving data between the host and a device."""

from __future__ import annotations

import gc
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lazygrad.graph.intervals import mark_32_bit_steps
from lazygrad.graph.lock import lock
from lazygrad.graph.node import Node, computed, unshaped
from lazygrad.graph.program import linearize
from lazygrad.ops.dtypes import DType
from lazygrad.ops.primitives import Op
from lazygrad.runtime.backend import Backend, integer_bounds
from lazygrad.runtime.devices import Device
from lazygrad.runtime.interrupts import Uninterrupted

RARE_COLLECTION = 50_000  # new objects between two searches for cycles: more than a large model's forward pass keeps


@contextmanager
def no_collection() -> Iterator[None]:
    """Pause the garbage collector. Graphs have no cycles, and its searches would double the time to build them."""
    was_enabled = gc.isenabled()
    try:
        if was_enabled:  # or this could undo another thread's `enable`, for good
            gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()


def collect_rarely() -> tuple[int, int, int] | None:
    """A milder pause, for users' code, which may make cycles. Gives the thresholds to set again, if it changed them.

    Nodes that live through a few searches count as old, and many of those set off a search of the whole process.
    """
    thresholds = gc.get_threshold()
    if not 0 < thresholds[0] < RARE_COLLECTION:
        return None
    gc.set_threshold(RARE_COLLECTION)
    return thresholds


def pending(nodes: Iterable[Node]) -> list[Node]:
    """The distinct nodes that must be computed for all of `nodes` to be in memory."""
    return [node for node in dict.fromkeys(map(unshaped, nodes)) if node.op is not Op.BUFFER]


def compute(nodes: Sequence[Node], device: Device, *, will_read: bool = False) -> None:
    """Compute `nodes` in one plan. It starts the work and does not wait for it."""
    if not [node for node in nodes if node.op is not Op.BUFFER]:
        return  # as for each result of `jit`
    with lock, no_collection():
        roots = pending(nodes)
        if roots:
            _run(roots, device._backend, will_read)
        for node in nodes:
            if node.srcs:  # a reshape, which is no step of the plan
                node.taint = node.srcs[0].taint


def _run(roots: list[Node], backend: Backend, will_read: bool) -> None:
    program, order = linearize(roots)
    backend.index_faults.refuse_failed(order)
    executable = backend.executable(program if backend.is_host else mark_32_bit_steps(program, order, trust_data=True))
    buffer, scalar = Op.BUFFER, Op.SCALAR
    inputs = [node.payload for node in order if node.op is buffer]
    scalars = [node.payload for node in order if node.op is scalar]
    outputs = [order[step] for step in executable.outputs]
    with Uninterrupted():
        try:
            results = executable.run(inputs, scalars, range(len(roots)) if will_read else ())
        except IndexError:
            backend.index_faults.run_raised(order)
            raise
        backend.index_faults.run_started(order, outputs)
        for node, result in zip(outputs, results, strict=True):
            node.become(result)


def upload(array: NDArray[Any], dtype: DType, device: Device) -> Node:
    """A node with a copy of `array`, whose values the caller has checked to fit `dtype`."""
    return upload_to(array, dtype, device._backend)


def upload_to(array: NDArray[Any], dtype: DType, backend: Backend) -> Node:
    with np.errstate(over="ignore"):
        array = np.asarray(array, dtype.storage, order="C")
    with lock:
        buffer = backend.upload(array)
    buffer.bounds = integer_bounds(array)
    return computed(buffer, array.shape, dtype)


def download(node: Node, device: Device) -> NDArray[Any]:
    """The value of `node` in its storage dtype, as an array that the caller owns."""
    with lock:
        source, backend = unshaped(node), device._backend
        faults = backend.index_faults
        is_underway = source.op is Op.BUFFER and source.payload.mirror is not None
        compute([node], device, will_read=True)
        faults.refuse_failed([source])
        try:
            flat = backend.download(source.payload, node.size, node.dtype)
        except IndexError as error:
            faults.read_raised(error)
            backend.stats.index_errors += 1
            raise
        if node.size:  # or the device was not asked
            faults.read_passed(source, is_underway)
        return flat.reshape(node.shape)
