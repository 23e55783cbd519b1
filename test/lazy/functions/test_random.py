"""Random numbers: their distributions, and that a seed fixes them."""

import numpy as np
import pytest

import lazygrad as lg
import lazygrad.nn.functional as F

N = 40_000


@pytest.fixture(autouse=True)
def _seeded():
    lg.manual_seed(0)


def test_a_seed_gives_the_same_numbers_on_every_backend_and_in_every_release(device):
    assert lg.randint(1000, (4,)).tolist() == [136, 713, 267, 841]
    assert lg.rand(2).tolist() == pytest.approx([0.27328038, 0.32352883], abs=1e-7)
    assert lg.randn(2).tolist() == pytest.approx([1.17091, 0.51005], abs=1e-4)


@pytest.mark.parametrize(
    ("draw", "mean", "deviation", "low", "high"),
    [
        (lambda: lg.rand(N), 0.5, 12**-0.5, 0, 1),
        (lambda: lg.rand(N, dtype=lg.float16), 0.5, 12**-0.5, 0, 1),
        (lambda: lg.empty(N).uniform_(-3, 1), -1, 4 * 12**-0.5, -3, 1),
        (lambda: lg.randn_like(lg.empty(N)), 0, 1, -6, 6),
        (lambda: lg.empty(N).normal_(2, 0.5), 2, 0.5, -1, 5),
        (lambda: lg.normal(lg.ones(N), 2), 1, 2, -11, 13),
        (lambda: lg.empty(N).exponential_(2), 0.5, 0.5, 0, 9),
        (lambda: lg.randint(-2, 3, (N,)), 0, 2**0.5, -2, 3),
        (lambda: lg.randint(3 * 2**29, (N,)), 1.5 * 2**29, 3 * 2**29 * 12**-0.5, 0, 3 * 2**29),
        (lambda: lg.bernoulli(lg.full((N,), 0.2)), 0.2, 0.4, 0, 2),
        (lambda: F.dropout(lg.ones(N), 0.2), 1, 0.5, 0, 1.26),
    ],
)
def test_distribution(device, draw, mean, deviation, low, high):
    values = draw().numpy().astype(np.float64)
    assert low <= values.min() and values.max() < high
    assert values.mean() == pytest.approx(mean, abs=4 * deviation / N**0.5)
    assert values.std() == pytest.approx(deviation, rel=0.03)


def test_draws_and_seeds_are_independent():
    draws = [lg.rand(N).numpy(), lg.rand(N).numpy(), lg.rand(N, generator=lg.Generator().manual_seed(1)).numpy()]
    assert np.abs(np.corrcoef(draws) - np.eye(3)).max() < 0.02


def test_state_is_restored():
    lg.rand(1)
    state = lg.get_rng_state()
    expected = lg.rand(3).tolist()
    lg.seed()
    lg.set_rng_state(state)
    assert lg.rand(3).tolist() == expected and lg.initial_seed() == 0
    with pytest.raises(RuntimeError, match="not a random state"):
        lg.set_rng_state(state[1:])


def test_a_generator_leaves_the_default_stream_alone():
    state = lg.get_rng_state()
    lg.randn(2, generator=lg.Generator())
    assert lg.equal(state, lg.get_rng_state())


@pytest.mark.parametrize("n", [0, 1, 50, 5000])
def test_randperm(device, n):
    order = lg.randperm(n).tolist()
    assert sorted(order) == list(range(n)) and (n < 2 or order != sorted(order))


def test_multinomial(device):
    weights = lg.tensor([1.0, 0, 3, 6, 0])
    for drawn in (weights.expand(N, 5).multinomial(1), weights.multinomial(N, replacement=True)):
        shares = np.bincount(drawn.numpy().ravel(), minlength=5) / N
        assert shares == pytest.approx([0.1, 0, 0.3, 0.6, 0], abs=0.01) and not shares[[1, 4]].any()
    assert weights.expand(100, 5).multinomial(3).sort().values.tolist() == [[0, 2, 3]] * 100


def test_dropout_uses_one_mask_both_ways(device):
    x = lg.ones(2, 50, 3, 3, requires_grad=True)
    y = F.dropout2d(x, 0.5)
    y.sum().backward()
    assert lg.equal(y, x.grad) and lg.equal(y.amax((2, 3)), y.amin((2, 3))) and set(y.flatten().tolist()) == {0, 2}


def test_tensors_as_mean_and_deviation_give_each_element_its_own_draw(device):
    lg.manual_seed(0)
    expected = lg.empty(5).normal_(1, 2).tolist()
    for draw in (lg.empty(5).normal_, lambda mean, std: lg.normal(mean, std, (5,))):
        lg.manual_seed(0)
        assert draw(lg.tensor(1.0), lg.tensor(2.0)).tolist() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("shape", [(), (4,)])
def test_a_draw_by_one_thread_compiles(device, shape):
    lg.manual_seed(0)
    drawn = lg.randn(shape)
    lg.manual_seed(0)
    np.testing.assert_allclose(drawn.numpy(), lg.randn(shape, device="numpy").numpy(), atol=1e-5)


def test_gumbel_softmax_draws_in_proportion_and_passes_the_soft_gradient():
    logits, gradients = lg.tensor([0.1, 0.3, 0.6]).log().requires_grad_(), []
    for hard in (False, True):
        lg.manual_seed(0)
        draws = lg.nn.functional.gumbel_softmax(logits.expand(20_000, 3).T, 0.5, hard, dim=0)
        gradients += lg.autograd.grad(draws[0].mean(), logits)
    assert draws.unique().tolist() == [0, 1] and draws.mean(1).tolist() == pytest.approx([0.1, 0.3, 0.6], abs=0.01)
    assert lg.allclose(*gradients) and gradients[0][0] > 0.05
