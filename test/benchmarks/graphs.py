"""Graphs of many shapes, each built at any size `n`. A builder returns the tensors to compute."""

import numpy as np

import lazygrad as lg
from lazygrad.nn import functional as F


def given(*shape):
    return lg.tensor(np.ones(shape, np.float32))


def chain(n):
    x = given(64)
    for i in range(n):
        x = x * 0.5 + i
    return [x]


def layers(n):
    x, weights = given(32, 64), [given(64, 64).requires_grad_() for _ in range(n // 10)]
    for weight in weights:
        x = x + F.gelu(F.layer_norm(x, (64,)) @ weight)
    x.sum().backward()
    return [weight.grad for weight in weights]


def recurrence(n):
    inputs, weight, state = given(n // 5, 4, 16).requires_grad_(), given(16, 16).requires_grad_(), given(4, 16)
    for i in range(n // 5):
        state = (inputs[i] + state @ weight).tanh()
    state.sum().backward()
    return [inputs.grad, weight.grad]


def stack(n):
    return [lg.stack([given(4) * i for i in range(n)])]


def long_sum(n):
    return [sum(given(8) for _ in range(n))]


def many_readers(n):
    x = given(64, 64).exp().sum(0)
    return [sum((x * i).sum() for i in range(n))]


def many_results(n):
    x = given(64).softmax(0)
    return [x * i for i in range(n)]


def many_sizes(n):
    return [sum(given(i + 2, 8).softmax(1)[-1] for i in range(n // 10))]


def slice_writes(n):
    x = given(n, 8)
    for i in range(1, n // 2):
        x[i] += x[i - 1]
    return [x]


def views(n):
    x = given(6, 10, 4)
    for _ in range(n // 10):
        x = x.permute(2, 0, 1).reshape(6, 10, 4)
    return [x]


def windows(n):
    x = given(64)
    for _ in range(n // 10):
        x = F.pad(x, (1, 1))[1:].flip(0)[:64].roll(3)
    return [x]


GRAPHS = (
    chain,
    layers,
    recurrence,
    stack,
    long_sum,
    many_readers,
    many_results,
    many_sizes,
    slice_writes,
    views,
    windows,
)
