"""What must not grow: memory in a long run, and scheduling time for each node of a larger graph."""

import gc
import os
import time
import warnings
from pathlib import Path

import numpy as np
import pytest

import lazygrad as lg
from benchmarks import workloads
from benchmarks.graphs import GRAPHS
from lazygrad.nn.models import GPT2, GPT2Config

COUNT, WARM_UP = 10_000, 2_000
HOST_SLACK = 4  # MiB that the allocators may move by
STATM = Path("/proc/self/statm")
needs_linux = pytest.mark.skipif(not STATM.exists(), reason="it reads the process's memory from /proc")


def small_model():
    lg.manual_seed(0)
    return GPT2(GPT2Config(vocab_size=101, n_positions=64, n_embd=32, n_layer=1, n_head=2, eos_token_id=None))


def memory():
    """MiB on the host and on the device."""
    lg.synchronize()
    gc.collect()
    return np.array([int(STATM.read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE"), lg.stats().bytes_live]) / 2**20


def note_growth(row, advance):
    """`advance(n)` does n more units of work."""
    advance(WARM_UP)
    before, start = memory(), time.perf_counter()
    row.benchmark.pedantic(advance, (COUNT,), rounds=1)
    host, device = memory() - before
    row.seconds = (time.perf_counter() - start) / COUNT
    row.note("host MiB gained", host, HOST_SLACK)
    row.note("device MiB gained", device, 0)


@needs_linux
@pytest.mark.parametrize("wrap", [lg.jit, lambda step: step], ids=["jit", "no_jit"])
def test_growth_in_training(row, wrap):
    step, rng, losses = wrap(workloads.training_step(lg, small_model())), np.random.default_rng(0), []

    def advance(steps):
        for _ in range(steps):
            ids = (rng.integers(0, 101, (2, 1)) + np.arange(17)) % 101
            loss = step(lg.tensor(ids[:, :-1]), lg.tensor(ids[:, 1:]))
        losses.append(loss.item())

    note_growth(row, advance)
    assert losses[-1] < 0.1  # it has learnt to count


@needs_linux
def test_growth_in_generation(row):
    model, rng = small_model().eval(), np.random.default_rng(0)

    def advance(tokens):
        while tokens:
            # Ever-new lengths, some of which outgrow the context.
            prompt, count = [1] * rng.integers(1, 60), min(int(rng.integers(1, 40)), tokens)
            assert len(model.generate(prompt, count, top_k=5)) == len(prompt) + count
            tokens -= count

    with warnings.catch_warnings(action="ignore"):
        note_growth(row, advance)


def test_growth_of_scheduling(row):
    def seconds(build, size):
        tensors, start = build(size), time.process_time()
        assert lg.explain(*tensors).kernels
        return time.process_time() - start

    def ratios():
        # The best of a few, since the first also generates the kernels that all share.
        best = {build: [min(seconds(build, size) for _ in range(3)) for size in (500, 5000)] for build in GRAPHS}
        return {build.__name__: large / small for build, (small, large) in best.items()}

    start = time.perf_counter()
    found = row.benchmark.pedantic(ratios, rounds=1)
    row.seconds = time.perf_counter() - start
    row.benchmark.extra_info["ratios"] = found
    worst = max(found, key=found.get)
    row.note(f"10x the graph, worst of {len(found)} ({worst}): time x", found[worst], 15)
