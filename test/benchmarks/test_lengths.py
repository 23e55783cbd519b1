"""Lengths that change: training on batches of random length, and kernels with extents beside their static forms."""

import time
from unittest import mock

import numpy as np
import pytest
import torch
from support.dry_run import dry_device

import lazygrad as lg
from benchmarks import machine, models, workloads
from benchmarks.machine import CUDA, TORCH_DEVICE, sized
from benchmarks.test_growth import memory, needs_linux
from benchmarks.timing import Runner
from lazygrad.runtime.gpu import families, launcher

BATCH, SHORTEST, LONGEST = sized((32, 16, 256), (4, 5, 40))
WARM_UP, STEPS = sized((20, 300), (4, 8))
CLASSES = 16
MANY = sized(5 * BATCH, BATCH)  # rows, for a pass over memory to take longer than the call that starts it
SHAPE = models.BERT_BASE
WIDTH, HEADS, HIDDEN = SHAPE["width"], SHAPE["heads"], SHAPE["hidden"]


def tagger(library, **shape):
    """The encoder, with a class for each token."""
    return library.nn.Sequential(models.encoder(library, **shape), library.nn.Linear(shape["width"], CLASSES))


def training_step(library, model):
    """With a rate low enough that this deep, random model trains smoothly, and so both sides stay together."""
    optimizer = library.optim.AdamW(model.parameters(), 2e-6, **({"fused": CUDA} if library is torch else {}))

    def step(inputs, targets):
        optimizer.zero_grad()
        loss = library.nn.functional.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def train(step, upload, wait, batches):
    """The losses of the first steps, and the seconds that one of the rest takes."""
    losses = [step(upload(ids), upload(ids % CLASSES)).item() for ids in batches[:WARM_UP]]
    start = time.perf_counter()
    for ids in batches[WARM_UP:]:
        step(upload(ids), upload(ids % CLASSES))
    wait()
    return losses, (time.perf_counter() - start) / STEPS


@pytest.mark.parametrize("wrap", [lambda step: step, lg.jit], ids=["no_jit", "jit"])
def test_train_random_lengths(row, wrap):
    """An encoder like BERT-base, with AdamW. Whatever compiles after the first steps is in the time."""
    random = np.random.default_rng(0)
    lengths = random.integers(SHORTEST, LONGEST + 1, WARM_UP + STEPS)
    batches = [random.integers(0, 1000, (BATCH, length)) for length in lengths]
    source = models.in_torch(tagger, SHAPE)
    ours = wrap(training_step(lg, models.in_lazygrad(tagger, SHAPE, source)))
    expected, seconds = train(training_step(torch, source), workloads.on_torch, machine.torch_wait, batches)
    compiles = lg.stats().compiles
    losses, row.seconds = row.benchmark.pedantic(train, (ours, lg.tensor, lg.synchronize, batches), rounds=1)
    row.peers = [("eager", seconds, 0.75)]
    row.benchmark.extra_info["seconds"] = {"lazygrad": row.seconds, "eager": seconds}
    row.note("compiles", lg.stats().compiles - compiles)
    np.testing.assert_allclose(losses, expected, atol=5e-3, rtol=0)


@needs_linux
def test_host_random_lengths(row):
    """Our own share of two epochs over 100 lengths, for two layers of width 32, on a device that computes nothing."""
    lg.set_default_device(dry_device())
    model = tagger(lg, vocabulary=100, width=32, layers=2, heads=4, hidden=128)
    lg.realize(*model.parameters())
    step, lengths = training_step(lg, model), np.random.default_rng(0).permutation(range(5, 105))
    start = lg.stats().compiles

    def epoch(lengths):
        for length in lengths:
            ids = lg.tensor(np.zeros((4, length), np.int64))
            step(ids, ids).item()
        return lg.stats().compiles - start

    megabytes, began = memory()[0], time.process_time()
    one, first = epoch(lengths[:1]), row.benchmark.pedantic(epoch, (lengths[1:],), rounds=1)
    seconds = time.process_time() - began
    row.seconds, row.judged = seconds / len(lengths), True
    with mock.patch.object(launcher, "schedule", wraps=launcher.schedule) as schedule:
        epoch(lengths)
    row.note("first epoch", seconds, 8, " s")
    row.note("times one length's kernels", first / one, 4)
    row.note("plans in the second", schedule.call_count, 0)
    row.note("MiB gained", memory()[0] - megabytes, 100)


def attend(library, x):
    q, k, v = (models.split_heads(part, HEADS) for part in x.chunk(3, -1))
    return library.nn.functional.scaled_dot_product_attention(q, k, v)


# Each with the shapes of its operands, for a length.
KERNELS = {
    "linear": (lambda _, x, weight: x @ weight.T, lambda n: [(BATCH, n, WIDTH), (HIDDEN, WIDTH)]),
    "weight_gradient": (
        lambda _, gradient, x: gradient.flatten(0, 1).T @ x.flatten(0, 1),
        lambda n: [(BATCH, n, HIDDEN), (BATCH, n, WIDTH)],
    ),
    "attention": (attend, lambda n: [(BATCH, n, 3 * WIDTH)]),
    "layer_norm": (lambda library, x: library.nn.functional.layer_norm(x, (HIDDEN,)), lambda n: [(MANY, n, HIDDEN)]),
    "merge_heads": (lambda _, x: x.transpose(1, 2).flatten(2) * 2, lambda n: [(4 * MANY, HEADS, n, WIDTH // HEADS)]),
    "column_sum": (lambda _, x: x.sum((0, 1)), lambda n: [(2 * MANY, n, HIDDEN)]),
    "softmax": (lambda _, x: x.softmax(-1), lambda n: [(MANY, HEADS, n, n)]),
    "convolution": (
        lambda library, x, weight: library.nn.functional.conv2d(x, weight, padding=1),
        lambda n: [(BATCH, WIDTH // 12, n // 4, n // 4 + 7), (WIDTH // 12, WIDTH // 12, 3, 3)],
    ),
}


@pytest.mark.parametrize("name", KERNELS)
def test_extents(row, monkeypatch, name):
    """The same work with a general plan and with a static one, at an odd length."""
    if lg.get_default_device().type == "numpy":
        pytest.skip("numpy has no kernels")
    for threshold in ("IN_A_ROW", "HEAVY_IN_A_ROW", "OFTEN"):  # or the general plan would soon give way
        monkeypatch.setattr(families, threshold, 1 << 40)
    (function, shapes), length, random = KERNELS[name], sized(201, 37), np.random.default_rng(0)

    def operands(length):
        return [lg.tensor(np.resize(random.random(100_003, np.float32) - 0.5, shape)) for shape in shapes(length)]

    static, general, tensors = *(lg.jit(lambda *each: function(lg, *each)) for _ in range(2)), operands(length)
    static(*tensors)
    lg.get_default_device()._backend.forget_plans()
    general(*operands(length - 22))
    row.race(Runner("lazygrad", lambda: general(*tensors)), Runner("static", lambda: static(*tensors), target=0.91))

    with lg.profile() as profile:
        result = general(*tensors)
    assert any("N" in kernel.name for kernel in profile.kernels), "the plan has no extents"
    expected = function(torch, *(torch.tensor(each.numpy(), device=TORCH_DEVICE) for each in tensors)).cpu().numpy()
    np.testing.assert_allclose(result.numpy(), expected, rtol=1e-3, atol=1e-3 * np.abs(expected).max())
