"""Generating text: a prompt of 16 tokens, then 128 more. The time of a step includes its share of the prompt."""

import functools

import numpy as np
import pytest
import torch

import lazygrad as lg
from benchmarks import models, workloads
from benchmarks.compiling import DIRECT_CALLS, FASTEST
from benchmarks.decoders import lazygrad_decoder, torch_decoder
from benchmarks.machine import CUDA, ON_CUDA, sized
from benchmarks.timing import Runner, pytorch
from benchmarks.workloads import GPT2_SHAPE, NEW_TOKENS, PROMPT, on_torch, token_ids

GPT2_PROMPT = token_ids((1, PROMPT), GPT2_SHAPE["vocab_size"])


@pytest.fixture(scope="module")
def reference(gpt2_folder):
    return workloads.load_transformers(gpt2_folder)


load_ours = functools.cache(workloads.load_ours)


def new_tokens(texts, prompt):
    return [text[prompt.shape[1] :] for text in texts.tolist()]


def generator(model, prompt, **options):
    """A function from a count to that many new tokens for each row, through our `generate`."""
    ids, options = lg.tensor(prompt), {"temperature": 0, **options}
    model.eval()
    return lambda count: new_tokens(model.generate(ids, max_new_tokens=count, **options), prompt)


def transformers_generator(model, prompt):
    ids = on_torch(prompt)
    options = {"attention_mask": torch.ones_like(ids), "do_sample": False, "pad_token_id": 0}
    return lambda count: new_tokens(model.generate(ids, max_new_tokens=count, **options), prompt)


def ours(generate, name="lazygrad", count=NEW_TOKENS, **options):
    return Runner(name, lambda: generate(count), units=count, **options)


def theirs(generate, name, count=NEW_TOKENS, **options):
    return pytorch(name, lambda: generate(count), units=count, **options)


def their_fastest(generate, **options):
    """A call reads the prompt once, so it takes this many to make a graph of that."""
    return theirs(generate, FASTEST, warm_ups=DIRECT_CALLS + 1 if CUDA else 2, **options)


def greedy_baseline(folder, target=None):
    return ours(generator(load_ours(folder), GPT2_PROMPT), "our greedy", target=target)


@torch.no_grad()
def assert_likely(model, prompt, generate, count=NEW_TOKENS, top_k=1, tolerance=2e-3):
    """Each token is among the reference's `top_k`, given those before it. A near tie may go either way."""
    tokens = np.array(generate(count))
    assert tokens.shape == (len(prompt), count)
    assert all(len(set(text)) > 3 for text in tokens), "the text hardly varies, so it would show no fault"
    logits = model(on_torch(np.hstack([prompt, tokens[:, :-1]])))
    logits = getattr(logits, "logits", logits)[:, -count:]
    shortfall = logits.topk(top_k).values[..., -1:] - logits.gather(2, on_torch(tokens)[..., None])
    assert shortfall.max().item() <= tolerance


def count_work(row, generate, kernels=None, count=NEW_TOKENS):
    """Notes what each further token costs, by comparing two lengths."""
    fewer = count - 16
    generate(fewer)
    start, _, middle, _, end = lg.stats(), generate(fewer), lg.stats(), generate(count), lg.stats()
    for name, counter, at_most in (("kernels", "launches", kernels), ("submits", "submits", 1)):
        a, b, c = (getattr(stats, counter) for stats in (start, middle, end))
        row.note(name, ((c - b) - (b - a)) / 16, at_most)


def weight_bytes(model, unread):
    """What one token has to read: all but the table of which it looks up one row."""
    return sum(parameter.nbytes for parameter in model.parameters()) - unread.weight.nbytes


def gpt2_bytes(reference):
    return weight_bytes(reference, reference.transformer.wpe)


def test_decode_gpt2(row, gpt2_folder, reference):
    generate = generator(load_ours(gpt2_folder), GPT2_PROMPT)
    graph = torch_decoder(models.plain_gpt2(gpt2_folder), GPT2_PROMPT, NEW_TOKENS)
    row.race(
        ours(generate),
        their_fastest(graph, target=1.2 if ON_CUDA else 1.15),
        theirs(transformers_generator(reference, GPT2_PROMPT), "transformers", target=3.0, warm_ups=1),
        rounds=3,
    )
    row.moved(gpt2_bytes(reference))
    count_work(row, generate, kernels=70)
    assert_likely(reference, GPT2_PROMPT, generate)
    assert_likely(reference, GPT2_PROMPT, graph)


@pytest.mark.parametrize("batch", [2, 8])
def test_decode_batch(row, gpt2_folder, reference, batch):
    """The time is for one step, which makes a token for each row."""
    prompt = token_ids((batch, PROMPT), GPT2_SHAPE["vocab_size"])
    generate = generator(load_ours(gpt2_folder), prompt)
    graph = torch_decoder(models.plain_gpt2(gpt2_folder), prompt, NEW_TOKENS)
    row.race(ours(generate), their_fastest(graph), greedy_baseline(gpt2_folder, 0.77), rounds=3)
    row.moved(gpt2_bytes(reference))
    count_work(row, generate, kernels=70)
    assert_likely(reference, prompt, generate)
    assert_likely(reference, prompt, graph)


def test_decode_at_1000(row, gpt2_folder, reference):
    """The last 48 positions of the context. The time to read the prompt is left out."""
    prompt = token_ids((1, GPT2_SHAPE["n_positions"] - 48), GPT2_SHAPE["vocab_size"])
    generate = generator(load_ours(gpt2_folder), prompt)
    late = Runner("lazygrad", lambda: generate(48), units=46, overhead=lambda: generate(2))
    row.race(late, greedy_baseline(gpt2_folder, 0.7))
    row.moved(gpt2_bytes(reference) + 2 * 4 * prompt.size * GPT2_SHAPE["n_layer"] * GPT2_SHAPE["n_embd"])
    count_work(row, generate, count=48)
    assert_likely(reference, prompt, generate, count=48)


def test_decode_top_k(row, gpt2_folder, reference):
    generate = generator(load_ours(gpt2_folder), GPT2_PROMPT, temperature=0.8, top_k=50)
    row.race(ours(generate), greedy_baseline(gpt2_folder, 0.7))
    row.moved(gpt2_bytes(reference))
    count_work(row, generate)
    assert_likely(reference, GPT2_PROMPT, generate, top_k=50)
    assert generate(NEW_TOKENS) != generate(NEW_TOKENS)


def test_decode_float16(row, gpt2_folder, reference):
    generate = generator(workloads.load_ours(gpt2_folder).to(lg.float16), GPT2_PROMPT)
    row.race(ours(generate), greedy_baseline(gpt2_folder))
    row.moved(gpt2_bytes(reference) // 2)
    count_work(row, generate)
    assert_likely(reference, GPT2_PROMPT, generate, tolerance=0.05)  # logits near 4 are 0.004 apart in float16


def test_decode_llama(row):
    prompt, reference = token_ids((1, PROMPT), models.LLAMA["vocabulary"]), models.in_torch(models.llama, models.LLAMA)
    generate = lazygrad_decoder(models.in_lazygrad(models.llama, models.LLAMA, reference), prompt, NEW_TOKENS)
    graph = torch_decoder(reference, prompt, NEW_TOKENS)
    row.race(ours(generate), their_fastest(graph, target=1.0))
    row.moved(weight_bytes(reference, reference.embedding))
    count_work(row, generate)
    assert_likely(reference, prompt, generate)
    assert_likely(reference, prompt, graph)


@functools.cache
def llamas_in_float16():
    """PyTorch's, and ours with its weights."""
    source = models.in_torch(models.llama, models.TINY_LLAMA).half().eval()
    return source, models.in_lazygrad(models.llama, models.TINY_LLAMA, source)


@pytest.mark.parametrize(("batch", "on_wgpu", "on_cuda"), [(1, 1.3, 1.6), (16, 0.7, 1.0)], ids=["1", "16"])
def test_decode_1b_float16(row, batch, on_wgpu, on_cuda):
    """The shape of TinyLlama, which has 1.1B weights. The targets are against a graph of PyTorch's own kernels."""
    prompt, (reference, model) = token_ids((batch, PROMPT), models.TINY_LLAMA["vocabulary"]), llamas_in_float16()
    generate = lazygrad_decoder(model, prompt, NEW_TOKENS)
    graph = torch_decoder(reference, prompt, NEW_TOKENS, fuse=lambda function: function)
    peer = theirs(graph, "graph", target=on_cuda if ON_CUDA else on_wgpu, warm_ups=DIRECT_CALLS + 1)
    row.race(ours(generate), peer, their_fastest(torch_decoder(reference, prompt, NEW_TOKENS)), rounds=3)
    row.moved(weight_bytes(reference, reference.embedding))
    count_work(row, generate)
    assert_likely(reference, prompt, generate, tolerance=0.05)  # as for GPT-2 in float16


@pytest.mark.skipif(CUDA, reason="this row is for a machine with no GPU")
def test_decode_numpy_124m(row, tmp_path):
    """Always at full size."""
    lg.set_default_device("numpy")
    folder, count = workloads.save_random_gpt2(tmp_path, workloads.GPT2_124M), sized(NEW_TOKENS, 64)
    prompt, reference = token_ids((1, PROMPT), 50257), workloads.load_transformers(folder)
    generate = generator(workloads.load_ours(folder), prompt)
    row.judged = True
    plain = torch_decoder(models.plain_gpt2(folder), prompt, count)
    row.race(
        ours(generate, count=count, warm_ups=1),
        their_fastest(plain, count=count),
        theirs(transformers_generator(reference, prompt), "transformers", count, target=0.5, warm_ups=1),
        rounds=3,
    )
    row.moved(gpt2_bytes(reference))
    assert_likely(reference, prompt, generate, count)
    assert_likely(reference, prompt, plain, count)
