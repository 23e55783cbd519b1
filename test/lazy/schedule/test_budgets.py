"""Kernels, submits, compiles and bytes, which do not depend on the machine."""

import math

import numpy as np
import pytest

import lazygrad as lg
from lazygrad.nn import functional as F
from lazygrad.nn.models import GPT2, GPT2Config
from lazygrad.nn.models.generation import decoder

pytestmark = pytest.mark.usefixtures("dry")
GIB = 2**30


def gpt2(vocab_size=50257, n_embd=768, n_layer=12):
    model = GPT2(
        GPT2Config(vocab_size=vocab_size, n_positions=1024, n_embd=n_embd, n_layer=n_layer, n_head=n_embd // 64)
    )
    lg.realize(*model.parameters())
    return model


def ids(*shape):
    return lg.tensor(np.zeros(shape, int))


def peak_of(work):
    lg.reset_peak_memory_stats()
    before = lg.stats().bytes_live
    work()
    return lg.stats().bytes_peak - before


@pytest.mark.parametrize(
    ("dtype", "options", "kernels"),
    [(lg.float32, {"temperature": 0}, 65), (lg.float16, {"temperature": 0}, 65), (lg.float32, {"top_k": 50}, 69)],
)
def test_four_tokens_of_gpt2_are_one_submit_of_few_kernels(monkeypatch, dtype, options, kernels):
    monkeypatch.setattr(decoder, "QUICK_SECONDS", math.inf)
    tokens = gpt2().to(dtype).stream([1] * 16, 128, **options)
    for _ in range(12):
        next(tokens)
    before = lg.stats()
    for _ in range(100):
        next(tokens)
    after = lg.stats()
    assert after.launches - before.launches <= 100 * kernels
    assert after.submits - before.submits == 25
    assert (after.compiles, after.bytes_live) == (before.compiles, before.bytes_live)


def test_a_gpt2_training_step_needs_less_memory_than_pytorchs_6_gib(dry):
    model, x = gpt2(), ids(4, 1024)
    optimizer = lg.optim.AdamW(model.parameters())

    @lg.jit
    def step():
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x).flatten(0, 1), x.flatten())
        loss.backward()
        lg.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss

    for _ in range(3):
        dry.launched.clear()
        step()
    assert lg.stats().bytes_peak < 5.3 * GIB
    assert len(dry.launched) <= 900
    assert sum(name.startswith("matmul") for name in dry.launched) == 3 * (4 * 12 + 1)


def test_cross_entropy_keeps_no_copy_of_the_logits():
    hidden, weight = (lg.ones(rows, 64).realize().requires_grad_() for rows in (4096, 50257))
    F.cross_entropy(F.linear(hidden, weight), ids(4096)).backward()
    assert peak_of(lambda: lg.realize(hidden.grad, weight.grad)) < 1.25 * 4 * 4096 * 50257


def test_attention_stores_no_scores():
    q, k, v = (lg.ones(1, 2, 4096, 64).realize().requires_grad_() for _ in range(3))

    def work():
        loss = F.scaled_dot_product_attention(q, k, v, is_causal=True, dropout_p=0.1).square().sum()
        loss.item()
        loss.backward()
        lg.realize(q.grad, k.grad, v.grad)

    assert peak_of(work) < 4096 * 4096


def test_the_gradient_of_a_large_product_takes_operand_sized_memory():
    a, b = (lg.ones(2048, 2048).realize().requires_grad_() for _ in range(2))
    (a @ b).square().sum().backward()
    assert peak_of(lambda: lg.realize(a.grad, b.grad)) <= 6 * a.nbytes


@pytest.mark.parametrize("wrap", [lambda f: f, lg.jit], ids=["plain", "jit"])
def test_forty_micro_batches_take_the_memory_of_one(wrap):
    def peak(micro_batches):
        model, x = gpt2(vocab_size=1000, n_embd=128, n_layer=1), ids(8, 256)
        optimizer = lg.optim.AdamW(model.parameters())

        @wrap
        def step():
            for _ in range(micro_batches):
                (F.cross_entropy(model(x).flatten(0, 1), x.flatten()) / micro_batches).backward()
            optimizer.step()
            optimizer.zero_grad()

        return peak_of(step)

    assert peak(40) <= 1.2 * peak(1)


@pytest.mark.long
def test_a_growing_input_soon_stops_compiling():
    model, compiles = gpt2(vocab_size=1000, n_embd=128, n_layer=2), []
    for length in range(20, 80):
        with lg.no_grad():
            model(ids(1, length))[:, -1].argmax(-1).item()
        compiles.append(lg.stats().compiles)
    first = compiles[1] - compiles[0]
    assert first >= 8
    assert compiles[-1] - compiles[29] < 0.2 * 30 * first


def test_numbers_and_slice_starts_are_not_compiled_in():
    x = lg.ones(100, 64).realize()
    (x[1:3] * 0.5 + 2).realize()
    before = lg.stats().compiles
    for i in range(2, 50):
        (x[i : i + 2] * (0.5 + i) + i).realize()
    assert lg.stats().compiles == before


def test_a_slice_update_writes_only_the_slice(dry):
    cache, row = lg.zeros(1024, 1024).realize(), lg.ones(1024).realize()

    def write():
        cache[7] = row
        cache[9] += row
        cache.realize()

    assert peak_of(write) <= 2 * row.nbytes


def test_a_chain_that_is_only_read_through_other_values_stays_short(dry):
    x = lg.zeros(1000).realize()
    for step in range(50):
        x = x + 1
        x.sum().item()
        if step == 3:
            plans = len(dry._plans)
    assert len(dry._plans) == plans


def test_out_of_memory_frees_the_pool_then_raises_with_the_sizes(dry):
    dry.room = 10 << 20
    kept = lg.ones(1 << 20).realize()
    lg.ones(1 << 20).realize()  # leaves 4 MiB idle in the pool
    assert lg.ones(5 << 18).realize().nbytes == 5 << 20
    large = lg.ones(2 << 20) + kept.sum()
    with pytest.raises(RuntimeError, match=r"out of memory.*8,388,608"):
        large.realize()
    assert lg.stats().bytes_live == kept.nbytes
    dry.room += 10 << 20
    large.realize()


def test_a_result_too_large_to_index_is_refused_before_any_allocation():
    with pytest.raises(RuntimeError, match=r"\(65536, 65536\)|32 bits"):
        (lg.ones(65536, 1) + lg.ones(65536)).realize()
    assert lg.stats().bytes_peak == 0


def test_a_norm_of_looked_up_rows_runs_along_them():
    """Rows that an index picks lie far apart, so the threads of a row must be neighbours."""
    table = lg.ones(1000, 2048).realize()
    looked_up, stored = table[ids(512)], lg.ones(512, 2048).realize()
    (ours,), (usual,) = (lg.explain(rows.square().sum(1)).kernels for rows in (looked_up, stored))
    assert ours.source.count("subgroupShuffleXor") == usual.source.count("subgroupShuffleXor") == 5
