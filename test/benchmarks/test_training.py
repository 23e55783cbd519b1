"""One training step on 4 x 1024 tokens, with clipping and AdamW. PyTorch has fused attention and AdamW."""

import functools
import gc

import numpy as np
import pytest
import torch

import lazygrad as lg
from benchmarks import compiling, models, workloads
from benchmarks.machine import COMPILE, CUDA, FULL, ON_CUDA, ON_DAWN
from benchmarks.timing import Runner, pytorch, tile_search
from benchmarks.workloads import BATCH, CONTEXT, GPT2_SHAPE, on_torch

CHECKED_STEPS = compiling.DIRECT_CALLS + 1  # the last is a replay, under `jit` and as a graph
GIB = 2**30


class Trainer:
    """Takes the first steps, noting their losses and the most memory that the model and a step use."""

    def __init__(self, library, make_model, vocabulary, jit=False, compiled=False, rows=BATCH, mixed=None):
        gc.collect()
        before = self._memory(library)[0]
        self.model = make_model()
        step = workloads.training_step(library, self.model, mixed, compiled)
        batch = map(on_torch if library is torch else lg.tensor, workloads.training_batch(vocabulary, rows))
        self.step = functools.partial(lg.jit(step) if jit else step, *batch)
        if compiled:
            self.step = compiling.graphed(self.step)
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

    def runner(self, name, **options):
        make = Runner if isinstance(self.model, lg.nn.Module) else pytorch
        return make(name, self.two_steps, units=2, warm_ups=1, **options)

    @staticmethod
    def _memory(library):
        if library is lg:
            return lg.stats().bytes_live, lg.stats().bytes_peak
        return (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()) if CUDA else (0, 0)


def torch_trainers(make_model, vocabulary, **options):
    """PyTorch's forms of one step, by their names in the table."""
    trainers = {}
    if COMPILE:
        trainers[compiling.FASTEST] = Trainer(torch, make_model, vocabulary, compiled=True, **options)
    trainers["eager"] = Trainer(torch, make_model, vocabulary, **options)
    return trainers


@functools.cache
def our_gpt2(folder, jit):
    return Trainer(lg, lambda: workloads.load_ours(folder), GPT2_SHAPE["vocab_size"], jit)


def compare(row, ours, theirs, *peers, target=None, tolerance=1e-3):
    """`theirs` are PyTorch's trainers by name, and `target` is against the eager one."""
    runners = [trainer.runner(name, target=target if name == "eager" else None) for name, trainer in theirs.items()]
    row.race(ours.runner("lazygrad"), *runners, *peers, rounds=3)
    row.count_kernels(ours.step)
    row.note("peak", ours.peak, min(trainer.peak for trainer in theirs.values()) if CUDA else None, " GiB")
    if CUDA:
        row.note("eager's peak", theirs["eager"].peak, unit=" GiB")
    for trainer in theirs.values():
        assert trainer.losses[-1] < trainer.losses[0] - 0.02, "the loss hardly moves, so it would show no fault"
        np.testing.assert_allclose(ours.losses, trainer.losses, atol=tolerance, rtol=0)


def operations(model, table, layers):
    """Of one step. `table` is the model's embedding that takes part in no matrix product."""
    weights = sum(weight.numel() for weight in model.parameters() if weight.ndim == 2) - table.weight.numel()
    return 6 * BATCH * CONTEXT * (weights + layers * CONTEXT * table.weight.shape[1])  # causal attention counts half


def test_train_gpt2(row, gpt2_folder):
    theirs = torch_trainers(lambda: models.plain_gpt2(gpt2_folder), GPT2_SHAPE["vocab_size"])
    ours, peers = our_gpt2(gpt2_folder, True), []
    if FULL:
        with tile_search():
            tuned = our_gpt2.__wrapped__(gpt2_folder, True)
        np.testing.assert_allclose(tuned.losses, theirs["eager"].losses, atol=1e-3, rtol=0)
        peers.append(tuned.runner("our tuned"))
    compare(row, ours, theirs, *peers, target=0.9)
    row.computed(operations(ours.model, ours.model.wpe, GPT2_SHAPE["n_layer"]))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_train_mixed(row, gpt2_folder, dtype):
    """Mixed precision on 16 x 1024 tokens."""
    if FULL and not (ON_CUDA or (ON_DAWN and dtype == "float16")):
        pytest.skip(f"this device has no tensor cores for {dtype}")
    options = {"vocabulary": GPT2_SHAPE["vocab_size"], "rows": 4 * BATCH, "mixed": dtype}
    theirs = torch_trainers(lambda: models.plain_gpt2(gpt2_folder), **options)
    ours = Trainer(lg, lambda: workloads.load_ours(gpt2_folder), jit=True, **options)
    compare(row, ours, theirs, target=0.8 if ON_CUDA else 0.6, tolerance=5e-3)


def test_train_no_jit(row, gpt2_folder):
    """Neither side records or compiles its step."""
    theirs = {"eager": Trainer(torch, lambda: models.plain_gpt2(gpt2_folder), GPT2_SHAPE["vocab_size"])}
    ours = our_gpt2(gpt2_folder, False)
    compare(row, ours, theirs, our_gpt2(gpt2_folder, True).runner("our jit", target=0.8))
    row.computed(operations(ours.model, ours.model.wpe, GPT2_SHAPE["n_layer"]))


def test_train_no_jit_reading(row, gpt2_folder):
    """With the loss read after each step, so that the host cannot build the next while the device works."""
    plain, jitted = our_gpt2(gpt2_folder, False), our_gpt2(gpt2_folder, True)
    peer = Runner("our jit", lambda: jitted.step().item(), target=0.8)
    row.race(Runner("lazygrad", lambda: plain.step().item()), peer, rounds=7)
    np.testing.assert_allclose(plain.losses, jitted.losses, atol=1e-4, rtol=0)


def test_train_llama(row):
    build, shape = models.llama, models.LLAMA
    theirs = torch_trainers(lambda: models.in_torch(build, shape), shape["vocabulary"])
    ours = Trainer(
        lg, lambda: models.in_lazygrad(build, shape, models.in_torch(build, shape)), shape["vocabulary"], jit=True
    )
    compare(row, ours, theirs, target=0.75)
    row.computed(operations(ours.model, ours.model.embedding, shape["layers"]))
