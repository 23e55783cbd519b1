"""A recipe builds what its function would. The tests of the norms and the optimizers check many more values."""

import numpy as np
import pytest

import lazygrad as lg
from lazygrad import nn
from lazygrad.graph.program import linearize
from lazygrad.tensor import recipes
from lazygrad.tensor.recipes import one_by_recipe


def values(*shape, dtype=lg.float32):
    return lg.tensor(np.random.default_rng(shape).integers(-8, 9, shape) / 4, dtype=dtype, device="numpy")


def test_a_function_runs_once_for_each_kind_of_arguments_and_gives_the_same_graph():
    calls = []

    def centered(x, y, factor):
        calls.append(factor)
        return (x - x.sum(1, keepdim=True) * factor).exp() * (1 if y is None else y)

    x, y = values(3, 4), values(4)
    kinds = [(x, y, 0.25), (x, y, 0.5), (x, None, 0.5), (values(2, 4), y, 0.5), (x, values(4, dtype=lg.float64), 0.5)]
    for *tensors, factor in kinds * 2:
        result, expected = one_by_recipe(centered, tensors, factor), centered(*tensors, factor)
        assert linearize([result._node()])[0] == linearize([expected._node()])[0]
        np.testing.assert_array_equal(result.numpy(), expected.numpy())
    assert len(calls) == 3 * len(kinds)


def test_what_a_recipe_cannot_repeat_is_run_each_time():
    x, outside = values(3, 4), lg.full((), 2.0, device="numpy")
    cases = [lambda x: x * outside, lambda x: x.T.flatten() * 2]
    for function in cases * 2:
        outside += 1
        np.testing.assert_array_equal(one_by_recipe(function, [x]).numpy(), function(x).numpy())


def test_a_tensor_with_history_keeps_it():
    x = values(3)
    one_by_recipe(lg.square, [x])
    one_by_recipe(lg.square, [x.requires_grad_()]).sum().backward()
    np.testing.assert_array_equal(x.grad.numpy(), 2 * x.detach().numpy())


def test_a_norm_takes_an_array_or_a_tensor_as_its_epsilon():
    x, eps = values(3, 4), lg.tensor(0.0, device="numpy")
    for number in (0.5, 2.0):
        expected = nn.functional.layer_norm(x, (4,), eps=number).numpy()
        for given in (np.array(number, np.float32), eps.fill_(number)):
            np.testing.assert_array_equal(nn.functional.layer_norm(x, (4,), eps=given).numpy(), expected)


def test_recipes_are_bounded(monkeypatch):
    monkeypatch.setattr(recipes, "MOST_RECIPES", 5)
    for length in range(20):
        one_by_recipe(lg.neg, [values(length)])
    assert len(recipes._recipes) <= 5


@pytest.mark.parametrize(
    ("make", "change"),
    [(lg.optim.AdamW, {"amsgrad": True}), (lg.optim.NAdam, {"maximize": True}), (lg.optim.SGD, {"momentum": 0.5})],
)
def test_views_of_one_tensor_step_together_as_they_do_apart(make, change):
    """The first parameter of an optimizer never goes by a recipe. The change may add to the state."""
    together = [nn.Parameter(row) for row in values(3, 4)]
    apart = [nn.Parameter(row.clone()) for row in values(3, 4)]
    optimizers = [make(together, 0.1), *[make([param], 0.1) for param in apart]]
    for step in range(4):
        for a, b, grad in zip(together, apart, values(3 + step, 4), strict=False):
            a.grad, b.grad = grad.clone(), grad.clone()
        for optimizer in optimizers:
            optimizer.param_groups[0].update(change if step == 2 else {})
            optimizer.step()
    np.testing.assert_array_equal(lg.stack(together).detach().numpy(), lg.stack(apart).detach().numpy())
