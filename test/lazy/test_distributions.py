"""Distributions against PyTorch's, and their draws against their own moments."""

import pytest
from support.against_torch import check, table

import lazygrad as lg
from lazygrad import distributions as D

MOMENTS = "p.mean, p.variance, p.stddev, p.mode, p.entropy(), p.batch_shape, p.event_shape, p.has_rsample"
ON_BOTH = table("""
p = D.Categorical(logits=a); p.log_prob(labels), p.entropy()    p = D.Normal(a, pos); p.log_prob(v), p.entropy()
""")
RIGHT = [
    f"p = D.{made}; {MOMENTS}, p.log_prob({value}), p.sample((2, 1)).shape, p.sample().dtype.is_floating_point"
    for made, value in [
        ("Normal(v, pos)", "c"),
        ("Normal(0, 2)", "a"),
        ("Normal(double, 0.5)", "s"),
        ("Normal(v, 1).expand((2, 5))", "v2"),
        ("Uniform(-pos, 2)", "unit"),
        ("Uniform(0, 1)", "m.float()"),
        ("Bernoulli(unit)", "m.float()"),
        ("Bernoulli(logits=a * 30)", "m[0].float()"),
        ("Bernoulli(T.tensor([0, 0.5, 1]))", "T.ones(2, 1)"),
        ("Bernoulli(0.3).expand([2])", "T.ones(())"),
        ("Categorical(pos)", "idx.T"),
        ("Categorical(pos * (idx > 0))", "labels"),
        ("Categorical(logits=v)", "idx.float()"),
        ("Categorical(logits=a.masked_fill(T.arange(5) == 1, -inf))", "labels"),
        ("Categorical(logits=v).expand((2, 3))", "labels"),
        ("Independent(D.Normal(c, pos), 2)", "a"),
        ("Independent(D.Bernoulli(unit), 1).expand((2, 3))", "m.float()"),
    ]
] + table("""
p = D.Normal(v, pos); p.cdf(a), p.icdf(unit), p.perplexity()    p = D.Uniform(-pos, 2); p.cdf(unit), p.icdf(unit)
p = D.Categorical(pos); p.sample(); p.logits, p.enumerate_support(), p.enumerate_support(False)
p = D.Categorical(logits=a); p.sample(); p.probs
p = D.Bernoulli(logits=a); p.sample(); p.probs, p.enumerate_support()
K(D.Normal(a, pos), D.Normal(v, unit)), K(D.Uniform(-unit, unit), D.Normal(v, pos)), K(D.Normal(a, 1), D.Uniform(0, 1))
K(D.Uniform(-unit, unit), D.Uniform(-pos, 0.7))    K(D.Bernoulli(unit), D.Bernoulli(logits=a))
K(D.Categorical(pos), D.Categorical(logits=v))    K(D.Bernoulli(m.float()), D.Bernoulli(m2.float()))
K(D.Categorical(idx.float()), D.Categorical(idx.float().flip(0)))
K(D.Independent(D.Normal(a, 1), 1), D.Independent(D.Normal(b, pos), 1))
D.Normal(a, b, False).log_prob(v.detach()).shape
""")
WRONG = table("""
D.Normal(a, b)    D.Normal(odd, 1)    D.Normal(a, w)    D.Normal([0], 1)    D.Normal(a, 1).log_prob(w)    D.Normal(0, 0)
D.Normal(0, 1).log_prob(0.5)    D.Normal(0, 1).log_prob(odd)    D.Uniform(1, 1)    D.Uniform(0, 1).log_prob(a)
D.Bernoulli()    D.Bernoulli(unit, a)    D.Bernoulli(a)    D.Bernoulli(logits=odd)    D.Bernoulli(unit).log_prob(unit)
D.Bernoulli(unit).rsample()    D.Categorical(a)    D.Categorical(s)    D.Categorical(pos * 0)
D.Categorical(logits=odd)
D.Categorical(pos).log_prob(labels + 1)    D.Categorical(pos).log_prob(labels / 3)    D.Categorical(pos).log_prob(rows)
D.Independent(D.Normal(v, 1), 2)    K(D.Categorical(pos), D.Normal(0, 1))
""")
START = "D = T.distributions; K = D.kl_divergence; "


@pytest.mark.parametrize("snippet", ON_BOTH)
def test_on_each_backend(device, reference, snippet):
    assert check(reference, START + snippet)


@pytest.mark.parametrize("snippet", RIGHT)
def test_values_and_gradients(torch, snippet):
    assert check(torch, START + snippet)


@pytest.mark.parametrize("snippet", WRONG)
def test_errors(torch, snippet):
    assert not check(torch, START + snippet)


def test_draws_have_the_right_moments():
    lg.manual_seed(0)
    for p in (D.Normal(lg.tensor([1.0, -2.0]), 0.5), D.Uniform(-1, 2), D.Bernoulli(lg.tensor([0.2, 0.9]))):
        draws = p.sample((20_000,))
        assert lg.allclose(draws.mean(0), p.mean, atol=0.02) and lg.allclose(draws.var(0), p.variance, atol=0.02)
    p = D.Categorical(lg.tensor([[1.0, 0.0, 3.0], [1.0, 1.0, 0.0]]))
    assert lg.allclose(lg.nn.functional.one_hot(p.sample((20_000,))).float().mean(0), p.probs, atol=0.01)


def test_only_rsample_has_a_gradient():
    scale = lg.tensor(2.0, requires_grad=True)
    for p in (D.Normal(0, scale), D.Uniform(0, scale)):
        draws = p.rsample((5,))
        assert lg.allclose(lg.autograd.grad(draws.sum(), scale)[0], draws.sum() / 2) and not p.sample().requires_grad


def test_jit_draws_what_a_plain_call_would():
    def act(logits):
        p = D.Categorical(logits=logits)
        action = p.sample()
        return lg.stack([action, p.log_prob(action), D.Normal(logits[:, 0], 1).sample()])

    results = []
    for call in (act, lg.jit(act)):
        lg.manual_seed(0)
        results.append(lg.stack([call(lg.randn(8, 3)) for _ in range(4)]))
    assert lg.allclose(*results)


def test_a_formula_for_a_subclass_comes_first():
    class Wide(D.Normal):
        pass

    D.register_kl(Wide, D.Distribution)(lambda p, q: p.scale * 7)
    assert D.kl_divergence(Wide(0, 1), D.Normal(0, 1)).item() == 7
    assert D.kl_divergence(D.Normal(0, 1), Wide(0, 1)).item() == 0
