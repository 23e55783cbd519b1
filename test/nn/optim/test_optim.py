import copy
import math

import numpy as np
import pytest

import lazygrad as lg
from lazygrad import nn
from lazygrad.optim import AdamW

START = np.random.default_rng(0).normal(size=(2, 3, 4)).astype(np.float32)


def parameters(lib):
    return [lib.nn.Parameter(lib.tensor(values)) for values in START]


def stepper(optimizer, a, b):
    def step():
        optimizer.zero_grad()
        ((a * b - 1) ** 2).sum().backward()
        optimizer.step()

    return step


@pytest.mark.parametrize("name", ["Adam", "AdamW"])
@pytest.mark.parametrize(
    "settings",
    [{}, {"weight_decay": 0.3, "eps": 0.1}, {"amsgrad": True, "betas": (0.5, 0.2)}, {"maximize": True}],
    ids=str,
)
def test_steps_match_pytorch(torch, name, settings):
    results = []
    for lib in (lg, torch):
        a, b = parameters(lib)
        optimizer = getattr(lib.optim, name)([{"params": [a]}, {"params": b, "lr": 0.03}], lr=0.1, **settings)
        step = stepper(optimizer, a, b)
        for number in range(6):
            b.requires_grad_(number != 2)  # so that the step counts differ
            step()
        results.append(np.stack([a.detach().numpy(), b.detach().numpy()]))
    np.testing.assert_allclose(*results, atol=1e-5)


@pytest.mark.parametrize("name", ["RAdam", "NAdam"])
@pytest.mark.parametrize("wrap", [lambda f: f, lg.jit], ids=["plain", "jit"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"weight_decay": 0.3, "eps": 0.1, "maximize": True},
        {"weight_decay": 0.3, "decoupled_weight_decay": True, "betas": (0.5, 0.8)},
        {"betas": (0.0, 0.0)},
    ],
    ids=str,
)
def test_adams_variants_match_pytorch(torch, name, wrap, settings):
    results = []
    for lib in (lg, torch):
        a, b = parameters(lib)
        optimizer = getattr(lib.optim, name)([a, b], lr=0.01, **settings)
        step = wrap(stepper(optimizer, a, b)) if lib is lg else stepper(optimizer, a, b)
        for number in range(12):
            if number == 8:  # as a one-cycle schedule does
                optimizer.param_groups[0].update(betas=(0.7, optimizer.defaults["betas"][1]), lr=0.02)
                optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
            step()
        results.append({"a": a.tolist(), **{key: np.asarray(value) for key, value in optimizer.state[a].items()}})
    assert results[0].keys() == results[1].keys()
    for key in results[0]:
        np.testing.assert_allclose(results[0][key], results[1][key], rtol=1e-5, atol=1e-5, err_msg=key)


def test_a_tied_parameter_is_updated_once():
    once, twice = (nn.Parameter(lg.ones(2)) for _ in range(2))
    for listed in ([once], [twice, twice]):
        listed[0].grad = lg.ones(2)
        AdamW(listed, lr=0.1).step()
    assert once.tolist() == twice.tolist() != [1, 1]


def test_jit_follows_schedules_and_loaded_state(device):
    results = []
    for wrap in (lambda fn: fn, lg.jit):
        a, b = parameters(lg)
        optimizer = AdamW([a, b], weight_decay=0)
        step = wrap(stepper(optimizer, a, b))
        for number in range(12):
            optimizer.param_groups[0].update(lr=0.1 / (number + 1), weight_decay=0.5 * (number > 9))
            if number == 3:
                earlier = copy.deepcopy(optimizer.state_dict())
            if number == 6:
                optimizer.load_state_dict(earlier)
            step()
        assert optimizer.state[a]["step"] == 9
        results.append(a.numpy())
    np.testing.assert_allclose(*results, atol=1e-6)


def test_state_survives_a_file(tmp_path):
    a, b = parameters(lg)
    optimizer = AdamW([a, b], lr=0.1)
    stepper(optimizer, a, b)()
    lg.save(optimizer.state_dict(), tmp_path / "state")
    c, d = (nn.Parameter(p.detach().clone()) for p in (a, b))
    other = AdamW([c, d])
    other.load_state_dict(lg.load(tmp_path / "state"))
    stepper(optimizer, a, b)()
    stepper(other, c, d)()
    assert a.tolist() == c.tolist()
    with pytest.raises(ValueError, match="sizes"):
        AdamW([a]).load_state_dict(optimizer.state_dict())
    with pytest.raises(ValueError, match="shape"):
        AdamW([a, nn.Parameter(lg.ones(4, 3))]).load_state_dict(optimizer.state_dict())


def test_small_float16_gradients_take_a_normal_step():
    weight = nn.Parameter(lg.ones(1, dtype=lg.float16))
    weight.grad = lg.full((1,), 1e-4, dtype=lg.float16)
    AdamW([weight], lr=0.25, weight_decay=0).step()
    assert weight.dtype is lg.float16 and weight.item() == 0.75


def test_zero_grad_can_keep_the_gradients():
    a, b = parameters(lg)
    a.sum().backward()
    AdamW([a, b]).zero_grad(set_to_none=False)
    assert not a.grad.numpy().any() and b.grad is None


def test_bad_arguments_raise():
    a, _ = parameters(lg)
    for error, params, settings in [
        (TypeError, a, {}),
        (ValueError, [], {}),
        (ValueError, [a * 2], {}),
        (ValueError, [{"params": a}, {"params": a}], {}),
        (ValueError, [a], {"lr": -1}),
        (ValueError, [a], {"betas": (0.9, 1)}),
    ]:
        with pytest.raises(error):
            AdamW(params, **settings)


@pytest.mark.parametrize("limit", [0.5, 100])
@pytest.mark.parametrize("order", [2, 1, math.inf])
def test_clipping_matches_pytorch(torch, limit, order):
    results = []
    for lib in (lg, torch):
        a, b = parameters(lib)
        (a * b).sum().backward()
        norm = lib.nn.utils.clip_grad_norm_([a, b], limit, order)
        results.append([norm.item(), *a.grad.numpy().ravel(), *b.grad.numpy().ravel()])
    np.testing.assert_allclose(*results, rtol=1e-5)


def test_clipping_scales_gradients_with_one_source_once_each():
    a, b = (nn.Parameter(lg.ones(2)) for _ in range(2))
    (a + b).sum().backward()
    assert nn.utils.clip_grad_norm_([a, b, a], 1.0).item() == 2
    assert a.grad.tolist() == b.grad.tolist() == pytest.approx([0.5, 0.5], abs=1e-6)
    a.grad[0] = math.nan
    with pytest.raises(RuntimeError, match="nan"):
        nn.utils.clip_grad_norm_([a, b], 1.0, error_if_nonfinite=True)


def test_a_subclass_with_its_own_step_loads_its_own_state():
    own = type("Own", (AdamW,), {"step": lambda self: None})(parameters(lg))
    groups = own.state_dict()["param_groups"]
    own.load_state_dict({"state": {0: {"step": 3, "mean": lg.ones(())}}, "param_groups": groups})
    assert own.state_dict()["state"][0]["mean"].item() == 1


def test_another_optimizers_state_changes_no_update_rule():
    a, b = parameters(lg)
    (a * b).sum().backward()
    sgd, adam, adamw = lg.optim.SGD([a, b], 0.1, 0.9), lg.optim.Adam([a, b], weight_decay=0.5), AdamW([a, b])
    sgd.step()
    with pytest.raises(ValueError, match=r"no exp_avg.*another kind"):
        adamw.load_state_dict(sgd.state_dict())
    assert not adamw.state and adamw.param_groups[0]["lr"] == 1e-3
    adam.step()
    adamw.load_state_dict(adam.state_dict())
    assert adamw.param_groups[0]["decoupled_weight_decay"] and adamw.param_groups[0]["weight_decay"] == 0.5
