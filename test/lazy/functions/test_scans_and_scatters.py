"""The scans, the reducing scatter and the histogram, against PyTorch, and what they cost."""

import numpy as np
import pytest
from support.against_torch import check, check_float64, table

import lazygrad as lg

REDUCTIONS = ["sum", "prod", "mean", "amax", "amin"]
ON_BOTH = table("""
ties.cummax(1), a.cummin(0)    odd.T.flatten()[1:].cummin(0)
(a * 3).logcumsumexp(1), (b.detach() * 100).logcumsumexp(1)
a.scatter_reduce(0, idx, b, "amax"), odd.detach().scatter_reduce(1, idx, odd.detach().flip(0), "amin")
a.scatter_reduce(1, idx, ties, "prod", include_self=False)    i.scatter_reduce(1, idx, j, "mean")
a.detach().histc(4), odd.detach().histc(5, -2.5, 3)
""")
EDGES = table("""
odd.cummax(0), odd.cummax(1), odd.cummin(-1)    i.cummax(1), u8.cummin(0), m.cummax(1), half.cummin(1)
s.cummax(0), empty.cummax(0), empty.cummin(1), col.cummax(1), strided.cummax(-1)    a.cummax(2)
d.logcumsumexp(1), s.logcumsumexp(0), empty.logcumsumexp(0), col.logcumsumexp(1)    half.logcumsumexp(1)
odd.detach().logcumsumexp(1), odd.detach().logcumsumexp(0), odd.detach().flip(1).logcumsumexp(1)    i.logcumsumexp(0)
y = a * 1; y.scatter_reduce_(0, idx, b, "mean"); y    a.scatter_reduce(0, idx, b, "median")
a.scatter_reduce(0, idx + 1, b, "amax")    a.scatter_reduce(0, idx, i, "sum")    a.scatter_reduce(0, idx, col, "sum")
ties.detach().histc(4), ties.detach().histc(3, 0, 3), s.detach().histc(3), empty.detach().histc(2)
T.tensor([1e30]).histc(2), double.detach().histc(), a.detach().histc(3, 1, 1)
odd.detach().histc()    a.histc(0)    a.histc(3, 2, 1)
""")


@pytest.mark.parametrize("snippet", ON_BOTH)
def test_on_each_backend(device, reference, snippet):
    assert check(reference, snippet)


@pytest.mark.parametrize("snippet", ON_BOTH + EDGES)
def test_edges_errors_and_second_derivatives(torch, snippet):
    # PyTorch has no second derivative of a product with several zeros.
    if check(torch, snippet, order=1 if "prod" in snippet else 2):
        check_float64(torch, snippet)


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize("include_self", [True, False])
def test_scatter_reduce(torch, reduce, include_self):
    settings = f"{reduce!r}, include_self={include_self}"
    for operands in table("""
        a.scatter_reduce(0, idx, b    w.scatter_reduce(1, idx[:2], a[:2]    ties.scatter_reduce(1, idx, ties.flip(1)
        i.scatter_reduce(1, idx, j    s.scatter_reduce(0, one * 0, s * 2    half.scatter_reduce(1, idx, half.flip(0)
        a.scatter_reduce(0, idx[:0], b[:0]    a.detach().scatter_reduce(1, idx, odd.detach()
    """):
        assert check(torch, f"{operands}, {settings})")


def test_masked_elements_get_no_gradient_from_logcumsumexp():
    x = lg.tensor([-np.inf, -np.inf, 0.0, -np.inf, 0.0], requires_grad=True)
    x.logcumsumexp(0)[2:].sum().backward()
    assert x.grad.tolist() == pytest.approx([0, 0, 2.5, 0, 0.5])


@pytest.mark.parametrize(
    "call", ["x.cummax(0)[0]", "x.logcumsumexp(0)", *[f"x.scatter_reduce(0, index, x, {r!r})" for r in REDUCTIONS]]
)
def test_kernels_grow_with_the_logarithm_of_the_length(call):
    def kernels(size):
        x, index = lg.ones(size).realize().requires_grad_(), lg.zeros(size, dtype=lg.int64).realize()
        y = eval(call, {"x": x, "index": index})
        return lg.explain(y, *lg.autograd.grad(y, x, lg.ones_like(y).realize())).kernels

    short, long = kernels(2**6), kernels(2**12)
    assert len(long) < 120 and max(len(k.source) for k in long) < 3 * max(len(k.source) for k in short)


@pytest.mark.long
def test_under_jit(device):
    def results(x, index):
        return x.cummax(0).indices, x.logcumsumexp(0), x.scatter_reduce(0, index, x, "amax"), x.histc(3)

    jitted = lg.jit(results)
    for _ in range(3):
        operands = lg.randn(4), lg.randint(4, (4,))
        assert all(map(lg.allclose, jitted(*operands), results(*operands)))
    assert jitted(lg.full((4,), np.inf), operands[1])[3].isnan().all()


@pytest.mark.long
def test_a_bin_may_hold_any_number_of_elements(device):
    assert lg.ones(300_000).histc(2, 0, 1).tolist() == [0, 300_000]
