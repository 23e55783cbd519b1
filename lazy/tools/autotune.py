"""The opt-in search for the fastest tiling of each matrix product, and its cache on disk."""

from __future__ import annotations

import contextlib
import hashlib
import json
import math
import time
from collections.abc import Sequence

import numpy as np

from lazygrad.graph import build
from lazygrad.graph.lock import lock
from lazygrad.graph.program import linearize
from lazygrad.ops import dtypes
from lazygrad.ops.primitives import Op
from lazygrad.runtime.compute import upload_to
from lazygrad.runtime.devices import Device, resolve
from lazygrad.runtime.disk import read_cached, write_cached
from lazygrad.runtime.gpu.launcher import KernelBackend
from lazygrad.runtime.gpu.runner import PlanRunner
from lazygrad.schedule import tiles
from lazygrad.schedule.plan import schedule
from lazygrad.schedule.tiles import Problem, Tiling

TRIED = 12  # tilings for each product
ROUNDS, ROUND_SECONDS = 3, 0.008
SMALLEST = 1 << 24  # multiply-adds; launching a smaller product takes longer than running it
LARGEST_BYTES = 1 << 30  # of an operand; a convolution's would be far larger as a plain matrix than it really is
FILE_BYTES = 1 << 16  # an answer takes about two thousand


def measure(backend: KernelBackend, problem: Problem, tilings: Sequence[Tiling]) -> list[float]:
    """The device's seconds for a plain product of that size and layout, with each tiling."""
    batch, m, n, k = problem.sizes
    pattern = np.random.default_rng(0).standard_normal(65_537, np.float32)  # zeros would run faster than real data
    operands, dtype = [], dtypes.float64 if problem.in_float64 else dtypes.float32
    for size, along_k, shape in zip((m, n), problem.along_k, ((batch, m, 1, k), (batch, 1, n, k)), strict=True):
        stored = (batch, size, k) if along_k else (batch, k, size)
        node = upload_to(np.resize(pattern, stored), problem.narrow or dtype, backend)
        view = build.reshape(node if along_k else build.permute(node, (0, 2, 1)), shape)
        operands.append((node, build.cast(view, dtype)))
    program, _ = linearize([build.reduce("sum", build.binary(Op.MUL, operands[0][1], operands[1][1]), (3,))])
    plans = [schedule(program, backend.limits, lambda _, tiling=tiling: tiling) for tiling in tilings]  # type: ignore[misc]
    backend.load([launch.kernel for plan in plans for launch in plan.launches])
    runners, buffers = [PlanRunner(backend, plan) for plan in plans], [node.payload for node, _ in operands]

    def seconds(runner: PlanRunner, runs: int) -> float:
        backend.synchronize()
        start = time.perf_counter()
        for _ in range(runs):
            runner.run(buffers, ())
        backend.synchronize()
        return (time.perf_counter() - start) / runs

    # A device that is left idle lowers its clock, so keep it busy, and let the tilings take turns.
    outer = backend.on_timed
    try:
        backend.on_timed = None
        runs = max(1, int(ROUND_SECONDS / min(seconds(runner, 1) for runner in runners)))
        rounds = [[seconds(runner, runs) for runner in runners] for _ in range(ROUNDS)]
    finally:
        backend.on_timed = outer
    return [min(times) for times in zip(*rounds, strict=True)]


def _stored_best(data: bytes, question: str, count: int) -> int | None:
    """The fastest of `count` tilings, or None unless the file answers this question and agrees with itself."""
    with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
        stored = json.loads(data)
        seconds = stored["seconds"]
        if stored["question"] == question and len(seconds) == count and all(0 < each < math.inf for each in seconds):
            best: int = seconds.index(min(seconds))
            return best if stored["best"] == best else None
    return None


class Tuner:
    """Picks tilings by timing them. Each answer is a small file, so processes can share the folder."""

    def __init__(self, backend: KernelBackend) -> None:
        self._backend = backend

    def __call__(self, problem: Problem) -> Tiling:
        backend, (batch, m, n, k) = self._backend, problem.sizes
        tilings = tiles.candidates(problem, backend.limits)[:TRIED]
        largest = 4 * batch * max(m * k, n * k, m * n * max(tiling.parts for tiling in tilings))
        if batch * m * n * k < SMALLEST or largest > min(LARGEST_BYTES, backend.limits.binding_bytes):
            return tilings[0]
        question = repr((backend.info.name, backend.info.api, backend.limits, problem, tilings))
        file = f"tiles/{hashlib.sha256(question.encode()).hexdigest()[:32]}.json"
        best = _stored_best(read_cached(file, FILE_BYTES), question, len(tilings))
        if best is None:
            seconds = measure(backend, problem, tilings)
            best = seconds.index(min(seconds))
            write_cached(file, json.dumps({"question": question, "seconds": seconds, "best": best}).encode())
        return tilings[best]


def autotune(enabled: bool = True, device: str | Device | None = None) -> None:
    """Time a dozen tile sizes for each new large matrix product and use the fastest. It is off by default.

    The results are cached on disk, in `$LAZYGRAD_CACHE` or the user's cache folder. Functions that `jit` has already
    recorded keep their kernels. On the numpy backend it does nothing.
    """
    backend = resolve(device)._backend
    if isinstance(backend, KernelBackend):
        with lock:
            backend.choose_tiling = Tuner(backend) if enabled else None
            backend.forget_plans()
