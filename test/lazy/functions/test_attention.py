"""Attention against PyTorch, and its own extension: a key length that is data."""

import contextlib
import math

import numpy as np
import pytest
from support.against_torch import check, table
from support.dry_run import dry_device

import lazygrad as lg
from lazygrad.codegen.target import Limits
from lazygrad.nn.functional import scaled_dot_product_attention as attend

ARGUMENTS = table("""
q, k, val    q, k, val, is_causal=True    k, q, q, is_causal=True, scale=0.2    q, k, val, m    q, k, val, a.detach()
q, k, val, c[:, None]    q, k, val, m & m[:, :1]    q, k[:, :2], val[:, :2], is_causal=True, enable_gqa=True
q, k[:, :1], val[:, :2], enable_gqa=True    q, k[:1, :1], val[0]    q[0, 0], k[0, 0], val[0, 0], m    q[0], k[0], val[0]
q.view(2, 2, 2, 3, 8), k.view(2, 2, 2, 5, 8), val.view(2, 2, 2, 5, 4), c.detach()[:, None, None] > 0
q[:, :, :1], k, val    q[:, :, :0], k, val    q, k[:, :, :0], val[:, :, :0]    half, half, half
""")


@pytest.mark.parametrize("arguments", ARGUMENTS)
def test_as_pytorch(reference, device, arguments):
    assert check(reference, f"F.scaled_dot_product_attention({arguments})")


def with_second_derivatives(library):
    """PyTorch has them only in its plain form of attention."""
    if library is lg:
        return contextlib.nullcontext()
    return library.nn.attention.sdpa_kernel(library.nn.attention.SDPBackend.MATH)


def test_second_derivatives(reference, device):
    with reference.run(with_second_derivatives):
        assert check(reference, "F.scaled_dot_product_attention(k, k, val, is_causal=True)", order=2)


def operands():
    rng = np.random.default_rng(0)
    return [lg.tensor(rng.standard_normal((1, 2, n, 8), np.float32), requires_grad=True) for n in (2, 6, 6)]


def with_gradients(result, inputs):
    return [x.numpy() for x in (result, *lg.autograd.grad(result.square().sum(), inputs))]


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("as_length", [int, lg.tensor])
def test_keys_past_the_length_are_ignored(device, causal, as_length):
    q, k, v = inputs = operands()
    mask = lg.tensor([True, False, True, True, True, True])
    expected = attend(q, k[:, :, :4], v[:, :, :4], mask[:4] & lg.ones(2, 4).tril(2 if causal else 4).bool())
    k.data[:, :, 4:] = v.data[:, :, 4:] = math.nan
    found = attend(q, k, v, mask, is_causal=causal, key_length=as_length(4))
    for ours, right in zip(with_gradients(found, inputs), with_gradients(expected, inputs), strict=True):
        np.testing.assert_allclose(ours, right, atol=1e-5, equal_nan=False)


def test_with_no_keys_nothing_of_them_is_read(device):
    q, k, v = inputs = operands()
    k.data[:] = v.data[:] = math.nan
    for ours in with_gradients(attend(q, k, v, key_length=lg.tensor(0)), inputs):
        np.testing.assert_array_equal(ours, 0)


@pytest.mark.parametrize(("width", "length"), [(8, 38_000), (64, 16_384), (128, 9_800)])
def test_long_sequences_stay_within_mesas_limit_on_loops(width, length):
    device = dry_device(Limits(shared_bytes=32 << 10, subgroup=8, unroll=False, units=4, loop_steps=60_000))
    x = lg.ones(1, 1, length, width, device=device).clone().realize().requires_grad_()
    (gradient,) = lg.autograd.grad(attend(x, x, x).sum(), [x])
    assert sum(kernel.name.startswith("attention") for kernel in lg.explain(gradient).kernels) == 3


def committed():
    length, index = lg.tensor(1), (lg.tensor([0]) * 2).realize()
    return length.add_(lg.tensor([3, 9])[index][0])


@pytest.mark.parametrize("make_length", [lambda: (lg.ones(5).sum() - 1).long(), committed], ids=["float", "commit"])
def test_a_length_may_be_computed(device, make_length):
    """Chromium's compiler refuses a barrier in a loop unless it can see that every thread has the same bound."""
    q, k = lg.zeros(1, 1, 8, 4), lg.arange(6.0).view(1, 1, 6, 1).expand(1, 1, 6, 4)
    np.testing.assert_allclose(attend(q, k, k, key_length=make_length()).numpy(), 1.5, rtol=1e-6)  # the mean of 0 to 3


@pytest.mark.parametrize("as_length", [int, lg.tensor])
def test_a_length_past_the_keys_raises(device, as_length):
    with pytest.raises(IndexError, match="key_length"):
        attend(*operands(), key_length=as_length(7))


def test_dropout_is_that_of_the_weights(device):
    q, k, v = inputs = operands()
    lg.manual_seed(0)
    found = attend(q, k, v, dropout_p=0.4)
    lg.manual_seed(0)
    expected = lg.nn.functional.dropout((q @ k.mT / math.sqrt(8)).softmax(-1), 0.4) @ v
    for ours, right in zip(with_gradients(found, inputs), with_gradients(expected, inputs), strict=True):
        np.testing.assert_allclose(ours, right, atol=1e-5)
