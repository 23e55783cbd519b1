"""One training step on 4 x 1024 tokens, with clipping and AdamW. PyTorch is eager, with fused attention and AdamW."""

import functools
import gc

import numpy as np
import pytest
import torch

import lazygrad as lg
from benchmarks import models, workloads
from benchmarks.machine import CUDA, FULL, ON_CUDA
from benchmarks.timing import Runner, pytorch, tile_search
from benchmarks.workloads import BATCH, CONTEXT, GPT2_SHAPE, on_torch

CHECKED_STEPS = 4  # enough that the last are replays under `jit`
GIB = 2**30


class Trainer:
    """Takes the first steps, noting their losses and the most memory that the model and a step use."""

    def __init__(self, library, make_model, vocabulary, jit=False, rows=BATCH, **options):
        gc.collect()
        before = self._memory(library)[0]
        self.model = make_model()
        step = workloads.training_step(library, self.model, **options)
        batch = map(on_torch if library is torch else lg.tensor, workloads.training_batch(vocabulary, rows))
        self.step = functools.partial(lg.jit(step) if jit else step, *batch)
        self.losses = [self.step().item() for _ in range(CHECKED_STEPS - 1)]
        gc.collect()
        if library is lg:
            lg.reset_peak_memory_stats()
        elif CUDA:
            torch.cuda.reset_peak_memory_stats()
        self.losses.append(self.step().item())
        self.peak = (self._memory(library)[1] - before) / GIB

    def two_steps(self):
        """With no wait between them, so that the host can run ahead as it does in a training loop."""
        self.step()
        self.step()

    @staticmethod
    def _memory(library):
        if library is lg:
            return lg.stats().bytes_live, lg.stats().bytes_peak
        return (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()) if CUDA else (0, 0)


@functools.cache
def torch_gpt2(folder):
    return Trainer(torch, lambda: models.PlainGPT2(workloads.load_transformers(folder)), GPT2_SHAPE["vocab_size"])


@functools.cache
def our_gpt2(folder, jit):
    return Trainer(lg, lambda: workloads.load_ours(folder), GPT2_SHAPE["vocab_size"], jit)


def compare(row, ours, theirs, table, *peers, target=None):
    """`table` is the PyTorch model's embedding that takes part in no matrix product."""
    peer = pytorch("eager", theirs.two_steps, units=2, target=target, warm_ups=1)
    row.race(Runner("lazygrad", ours.two_steps, units=2, warm_ups=1), peer, *peers, rounds=3)
    weights = sum(weight.numel() for weight in theirs.model.parameters() if weight.ndim == 2) - table.weight.numel()
    layers, width = theirs.model.cache_shape[0], table.weight.shape[1]
    row.computed(6 * BATCH * CONTEXT * (weights + layers * CONTEXT * width))  # causal attention counts half
    launches = lg.stats().launches
    ours.step()
    row.note("kernels", lg.stats().launches - launches)
    row.note("peak", ours.peak, theirs.peak if CUDA else None, " GiB")
    assert theirs.losses[-1] < theirs.losses[0] - 0.02, "the loss hardly moves, so it would show no fault"
    np.testing.assert_allclose(ours.losses, theirs.losses, atol=1e-3, rtol=0)


def test_train_gpt2(row, gpt2_folder):
    theirs = torch_gpt2(gpt2_folder)
    ours, peers = our_gpt2(gpt2_folder, True), []
    if FULL:
        with tile_search():
            tuned = our_gpt2.__wrapped__(gpt2_folder, True)
        np.testing.assert_allclose(tuned.losses, theirs.losses, atol=1e-3, rtol=0)
        peers.append(Runner("our tuned", tuned.two_steps, units=2, warm_ups=1))
    compare(row, ours, theirs, theirs.model.body.wpe, *peers, target=0.9 if ON_CUDA else 0.75)


def test_train_bfloat16(row, gpt2_folder):
    """Mixed precision on 16 x 1024 tokens. Compiling PyTorch's step takes most of this row's time."""
    if FULL and not ON_CUDA:
        pytest.skip("only BACKEND=cuda reaches tensor cores")
    options = {"vocabulary": GPT2_SHAPE["vocab_size"], "rows": 4 * BATCH, "mixed": True}

    def plain():
        return models.PlainGPT2(workloads.load_transformers(gpt2_folder))

    ours = Trainer(lg, lambda: workloads.load_ours(gpt2_folder), jit=True, **options)
    theirs = Trainer(torch, plain, **options)
    peers = [pytorch("eager", theirs.two_steps, units=2, target=0.8, warm_ups=1)]
    if CUDA:
        compiled = Trainer(torch, plain, compiled=True, **options)
        peers.append(pytorch("compile", compiled.two_steps, units=2, warm_ups=1))
    row.race(Runner("lazygrad", ours.two_steps, units=2, warm_ups=1), *peers, rounds=3)
    row.note("peak", ours.peak, theirs.peak if CUDA else None, " GiB")
    assert theirs.losses[-1] < theirs.losses[0] - 0.02, "the loss hardly moves, so it would show no fault"
    np.testing.assert_allclose(ours.losses, theirs.losses, atol=5e-3, rtol=0)


def test_train_no_jit(row, gpt2_folder):
    theirs, jitted = torch_gpt2(gpt2_folder), our_gpt2(gpt2_folder, True)
    peer = Runner("our jit", jitted.two_steps, units=2, target=0.8, warm_ups=1)
    compare(row, our_gpt2(gpt2_folder, False), theirs, theirs.model.body.wpe, peer)


def test_train_no_jit_reading(row, gpt2_folder):
    """With the loss read after each step, so that the host cannot build the next while the device works."""
    plain, jitted = our_gpt2(gpt2_folder, False), our_gpt2(gpt2_folder, True)
    peer = Runner("our jit", lambda: jitted.step().item(), target=0.8)
    row.race(Runner("lazygrad", lambda: plain.step().item()), peer, rounds=7)
    np.testing.assert_allclose(plain.losses, jitted.losses, atol=1e-4, rtol=0)


def test_train_llama(row):
    theirs = Trainer(torch, models.torch_llama, models.LLAMA["vocabulary"])
    ours = Trainer(lg, models.lazygrad_llama, models.LLAMA["vocabulary"], jit=True)
    compare(row, ours, theirs, theirs.model.embedding, target=0.75)
