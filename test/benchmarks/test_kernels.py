"""Single operations: matrix products against cuBLAS, and passes over memory against a copy.

Ours run under `jit`, one call after another, so the smallest of them also show the cost of a call. A product is
one call to cuBLAS whether PyTorch compiles it or not.
"""

import numpy as np
import pytest
import torch

import lazygrad as lg
from benchmarks import compiling, tinygrad_peer
from benchmarks.machine import FULL, TORCH_DEVICE, sized
from benchmarks.timing import Runner, pytorch, tile_search
from benchmarks.workloads import BATCH, CONTEXT, GPT2_SHAPE

TOKENS, WIDTH = BATCH * CONTEXT, GPT2_SHAPE["n_embd"]
LINEARS = {
    "qkv": (WIDTH, 3 * WIDTH),
    "proj": (WIDTH, WIDTH),
    "up": (WIDTH, 4 * WIDTH),
    "down": (4 * WIDTH, WIDTH),
    "head": (WIDTH, GPT2_SHAPE["vocab_size"]),
}
DISTINCT_ROWS = 127  # operands repeat after this many rows, and so need not cross from the host whole


def operands(*shapes):
    """The same random tensors in both libraries."""
    ours, theirs, generator = [], [], np.random.default_rng(0)
    for *rows, columns in shapes:
        block = generator.random((DISTINCT_ROWS, columns), np.float32) * 2 - 0.9
        picks = np.arange(rows[0]) % DISTINCT_ROWS if rows else np.array(0)
        ours.append(lg.tensor(block)[lg.tensor(picks)].clone().realize())
        theirs.append(torch.tensor(block, device=TORCH_DEVICE)[torch.tensor(picks, device=TORCH_DEVICE)])
    return ours, theirs


def assert_agree(ours, theirs):
    """Compares one row in 61, and the last."""
    assert tuple(ours.shape) == tuple(theirs.shape)
    if theirs.ndim:
        picks = np.append(np.arange(0, len(theirs), 61), len(theirs) - 1)
        ours, theirs = ours[lg.tensor(picks)], theirs[torch.tensor(picks, device=TORCH_DEVICE)]
    expected = theirs.cpu().numpy()
    np.testing.assert_allclose(ours.numpy(), expected, rtol=1e-4, atol=5e-5 * np.abs(expected).max())


def compare(row, function, shapes, target, in_tinygrad=None, tuned=False, compiled=False):
    """Times `function(library, *operands)` in both libraries. Returns a check of its results."""
    ours, theirs = operands(*shapes)
    jitted = lg.jit(lambda *tensors: function(lg, *tensors))
    peers = [pytorch("eager", lambda: function(torch, *theirs), target=target)]
    fastest = compiling.fastest(lambda *tensors: function(torch, *tensors), *theirs) if compiled else []
    if tuned and FULL:
        searched = lg.jit(lambda *tensors: function(lg, *tensors))
        with tile_search():
            assert_agree(searched(*ours), function(torch, *theirs))
        peers.append(Runner("our tuned", lambda: searched(*ours)))
    if in_tinygrad:
        peers += tinygrad_peer.runners(in_tinygrad, theirs)
    row.race(Runner("lazygrad", lambda: jitted(*ours).realize(), warm_ups=3), *fastest, *peers)

    def check():
        result = jitted(*ours)
        assert_agree(result, function(torch, *theirs))
        for peer in fastest:
            assert_agree(result, peer.run())

    return check


def test_matmul_square(row):
    size = sized(4096, 256)
    check = compare(row, lambda _, a, b: a @ b, [(size, size)] * 2, 0.75, in_tinygrad=lambda a, b: a @ b, tuned=True)
    row.computed(2 * size**3)
    check()


@pytest.mark.parametrize("part", ["forward", "dx", "dw"])
@pytest.mark.parametrize("layer", LINEARS)
def test_matmul(row, layer, part):
    """The products of one training step."""
    inputs, outputs = LINEARS[layer]
    x, weight, gradient = (TOKENS, inputs), (outputs, inputs), (TOKENS, outputs)
    function, shapes = {
        "forward": (lambda _, x, weight: x @ weight.T, [x, weight]),
        "dx": (lambda _, gradient, weight: gradient @ weight, [gradient, weight]),
        "dw": (lambda _, gradient, x: gradient.T @ x, [gradient, x]),
    }[part]
    check = compare(row, function, shapes, 0.6, tuned=True)
    row.computed(2 * TOKENS * inputs * outputs)
    check()


def test_transposed_copy(row):
    size = sized(8192, 1024)
    check = compare(row, lambda _, x: x.T.contiguous(), [(size, size)], 0.8, compiled=True)
    row.moved(2 * 4 * size**2)
    check()


def test_sort(row):
    compare(row, lambda _, x: x.sort(-1).values, [sized((64, 131_072), (4, 8192))], 0.8)()


def test_top_5(row):
    compare(row, lambda _, x: x.topk(5).values, [sized((4096, 8192), (64, 4096))], 0.8)()


def test_wide_attention(row):
    """Causal, over 4,096 tokens, with 16 heads that are 128 wide."""
    heads, tokens = sized((16, 4096), (1, 128))

    def attend(library, *operands):
        q, k, v = (each.view(1, heads, tokens, 128) for each in operands)
        return library.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True).reshape(-1, 128)

    check = compare(row, attend, [(heads * tokens, 128)] * 3, 0.8)
    row.computed(2 * heads * tokens**2 * 128)
    check()


def chain(x):
    return ((x * 2 + 1).relu() * x - 0.5).tanh()


@pytest.mark.parametrize("name", ["chain", "sum", "softmax", "layer_norm"])
def test_memory(row, name):
    """256 MB, in rows of 1024."""
    shape = sized(65536, 256), 1024
    function, in_tinygrad = {
        "chain": (lambda _, x: chain(x), chain),
        "sum": (lambda _, x: x.sum(), lambda x: x.sum()),
        "softmax": (lambda _, x: x.softmax(-1), lambda x: x.softmax(-1)),
        "layer_norm": (
            lambda library, x, gain, bias: library.nn.functional.layer_norm(x, shape[1:], gain, bias),
            lambda x, gain, bias: x.layernorm() * gain + bias,
        ),
    }[name]
    shapes = [shape, shape[1:], shape[1:]] if name == "layer_norm" else [shape]
    check = compare(row, function, shapes, 1.0, in_tinygrad, compiled=True)
    row.moved(4 * shape[0] * shape[1] * (1 if name == "sum" else 2), target=0.85)
    check()
