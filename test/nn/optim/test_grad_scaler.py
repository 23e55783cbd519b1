import copy
import math
import pickle

import numpy as np
import pytest
from support.dry_run import dry_device
from support.jit import Counted

import lazygrad as lg
from lazygrad.runtime import cell

START = np.random.default_rng(0).normal(size=(2, 3, 4)).astype(np.float32)
# What each step's loss is multiplied by. The first steps overflow, before an optimizer has any state.
FACTORS = [math.inf, math.nan, 1, 1, 1, 1, -math.inf, 1, 1e36, 1, 1, 1]
OPTIMIZERS = {
    "Adam": {"lr": 0.1, "weight_decay": 0.3, "amsgrad": True, "betas": (0.0, 0.9999)},
    "AdamW": {"lr": 0.1, "eps": 0.01},
    "RAdam": {"lr": 0.02, "betas": (0.8, 0.9999)},
    "NAdam": {"lr": 0.1, "momentum_decay": 0.5},
    "SGD": {"lr": 0.02, "momentum": 0.9, "dampening": 0.5},
    "RMSprop": {"momentum": 0.5, "centered": True},
    "Adadelta": {"weight_decay": 0.1},
}
with_and_without_jit = pytest.mark.parametrize("wrap", [lambda f: f, lg.jit], ids=["plain", "jit"])


def setup(lib, name="AdamW"):
    a, b = (lib.nn.Parameter(lib.tensor(values)) for values in START)
    optimizer = getattr(lib.optim, name)([a, b], **OPTIMIZERS[name])
    return a, b, optimizer, lib.amp.GradScaler("cpu", 1024.0, growth_factor=3.0, growth_interval=3)


def loss_of(a, b, factor):
    return ((a * b - 1) ** 2).sum() * factor


def stepper(a, b, optimizer, scaler):
    def step(factor):
        optimizer.zero_grad()
        scaler.scale(loss_of(a, b, factor)).backward()
        scaler.step(optimizer)
        scaler.update()

    return step


def snapshot(a, b, optimizer, scaler):
    values = {"a": a, "b": b, **scaler.state_dict()}
    for number, state in optimizer.state_dict()["state"].items():
        values |= {f"{name} of {number}": value for name, value in state.items()}
    return {name: np.array(value.tolist() if hasattr(value, "tolist") else value) for name, value in values.items()}


def assert_close(ours, expected, tolerance=1e-5):
    assert len(ours) == len(expected) > 0
    for number, (got, wanted) in enumerate(zip(ours, expected, strict=True)):
        assert got.keys() == wanted.keys(), number
        for name in wanted:
            np.testing.assert_allclose(got[name], wanted[name], tolerance, tolerance, err_msg=f"{name}, step {number}")


def history(lib, name, wrap=lambda f: f):
    parts = a, b, optimizer, _ = setup(lib, name)
    step, states = wrap(stepper(*parts)), []
    for number, factor in enumerate(FACTORS):
        b.requires_grad_(number != 4)  # so that the step counts come apart
        optimizer.param_groups[0]["lr"] *= 0.9
        step(lib.tensor(float(factor)))
        # PyTorch's SGD counts no steps.
        states.append({key: value for key, value in snapshot(*parts).items() if name != "SGD" or "step" not in key})
    assert np.isfinite(a.tolist()).all()
    return states


@with_and_without_jit
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_step_matches_pytorch(torch, name, wrap):
    assert_close(history(lg, name, wrap), history(torch, name))


def test_each_device_matches(reference):
    assert_close(history(lg, "AdamW", lg.jit), reference.run(history, "AdamW"))


def test_float16_gradients_overflow_and_are_kept_from_vanishing(device):
    weight = lg.nn.Parameter(lg.ones(1, 1))
    optimizer, scaler = lg.optim.SGD([weight], lr=2.0**29), lg.GradScaler(init_scale=2.0**47)
    seen = []
    for _ in range(3):
        optimizer.zero_grad()
        with lg.autocast(weight.device.type, lg.float16):
            loss = (lg.ones(1, 1) @ weight).float().sum() * 2.0**-30  # float16 ends at 2**-24, and below 2**16
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        seen.append((weight.item(), math.log2(scaler.get_scale())))
    assert seen == [(1, 46), (1, 45), (0.5, 45)]


def clipped_and_accumulated(lib, wrap=lambda f: f):
    """Two optimizers, of which only the second sees an overflow."""
    a, b, _, scaler = setup(lib)
    first, second = lib.optim.Adam([a], 0.1), lib.optim.RMSprop([b])

    @wrap
    def backward(factor):
        for loss in scaler.scale([loss_of(a, b, 0.5), b.sum() * factor]):
            loss.backward()

    @wrap
    def update():
        scaler.unscale_(first)
        norm = lib.nn.utils.clip_grad_norm_([a], 2.0)
        for optimizer in (first, second):
            scaler.step(optimizer)
            optimizer.zero_grad()
        scaler.update()
        return norm

    states = []
    for factor in FACTORS:
        for each in (1, factor, 2):
            backward(lib.tensor(float(each)))
        norm = update().item()
        states += [snapshot(a, b, first, scaler) | {"norm": norm}, snapshot(a, b, second, scaler)]
    return states


@with_and_without_jit
def test_clipping_accumulation_and_two_optimizers(torch, wrap):
    assert_close(clipped_and_accumulated(lg, wrap), clipped_and_accumulated(torch))


@pytest.mark.parametrize("inside", [("unscale_", "step", "update"), ("unscale_", "step"), ("unscale_",), ("update",)])
def test_any_part_of_an_iteration_is_replayed(inside):
    parts = a, b, optimizer, scaler = setup(lg)
    calls = {"unscale_": lambda: scaler.unscale_(optimizer), "step": lambda: scaler.step(optimizer)}
    calls["update"] = scaler.update
    counted = {name: Counted(calls[name]) for name in inside}
    calls |= {name: lg.jit(call) for name, call in counted.items()}
    expected = setup(lg)
    for factor in FACTORS:
        optimizer.zero_grad()
        scaler.scale(loss_of(a, b, factor)).backward()
        for call in calls.values():
            call()
        stepper(*expected)(factor)
    assert_close([snapshot(*parts)], [snapshot(*expected)], 0)
    assert all(call.calls <= 2 for call in counted.values())
    scaler.scale(loss_of(a, b, 1)).backward()
    calls["unscale_"]()
    with pytest.raises(RuntimeError, match="already been called"):
        calls["unscale_"]()


def test_jit_follows_the_scalers_settings_and_loaded_state():
    results = []
    for wrap in (lambda f: f, lg.jit):
        parts = *_, optimizer, scaler = setup(lg)
        step, states = wrap(stepper(*parts)), []
        for number, factor in enumerate(FACTORS * 2):
            if number == 4:
                saved = copy.deepcopy(optimizer.state_dict()), scaler.state_dict()
            if number == 8:
                scaler.set_backoff_factor(0.25), scaler.set_growth_factor(8.0), scaler.set_growth_interval(2)
            if number == 16:
                optimizer.load_state_dict(saved[0]), scaler.load_state_dict(saved[1])
            step(lg.tensor(float(factor)))
            states.append(snapshot(*parts))
        results.append(states)
    assert_close(*results, 0)
    assert [results[0][number]["backoff_factor"] for number in (7, 8, 16)] == [0.5, 0.25, 0.5]


@with_and_without_jit
def test_an_iteration_reads_nothing(monkeypatch, wrap):
    step = wrap(stepper(*setup(lg)))
    monkeypatch.setattr(cell, "download", lambda *_: pytest.fail("a tensor was read"))
    for factor in FACTORS:
        step(lg.tensor(float(factor)))
    with pytest.raises(pytest.fail.Exception):
        lg.ones(1).item()


def test_scaling_costs_one_reduction_of_each_gradient_and_no_copy():
    lg.set_default_device(dry_device())
    backend, costs = lg.get_default_device()._backend, []
    for enabled in (False, True):
        weights = [lg.nn.Parameter(lg.ones(512, 512).realize()) for _ in range(16)]
        optimizer, scaler = lg.optim.AdamW(weights), lg.GradScaler(enabled=enabled)

        @lg.jit
        def update(optimizer=optimizer, scaler=scaler, weights=weights):
            scaler.unscale_(optimizer)
            lg.nn.utils.clip_grad_norm_(weights, 1.0)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

        for _ in range(3):
            scaler.scale(sum((weight * weight).sum() for weight in weights)).backward()
            lg.realize(*[weight.grad for weight in weights])
            backend.launched.clear()
            lg.reset_peak_memory_stats()
            before = lg.stats().bytes_live
            update()
        costs.append((len(backend.launched), lg.stats().bytes_peak - before))
    (plain_kernels, _), (kernels, extra_bytes) = costs
    # A reduction of this size is two kernels. The scale and the vector of counts each have one more.
    assert kernels <= plain_kernels + 2 * len(weights) + 2, costs
    assert extra_bytes < weights[0].nbytes


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("stop", [1, 7])
def test_a_run_resumes_exactly_from_a_file(tmp_path, name, stop):
    whole = a, b, optimizer, scaler = setup(lg, name)
    for factor in FACTORS[:stop]:
        stepper(*whole)(factor)
    lg.save([a, b, optimizer.state_dict(), scaler.state_dict()], tmp_path / "state")
    *weights, optimizer_state, scaler_state = lg.load(tmp_path / "state")
    resumed = *weights, getattr(lg.optim, name)(weights), lg.GradScaler()
    resumed[2].load_state_dict(optimizer_state)
    resumed[3].load_state_dict(scaler_state)
    others = [resumed, copy.deepcopy(whole), pickle.loads(pickle.dumps(whole))]
    for parts in (whole, *others):
        for factor in FACTORS[stop:]:
            stepper(*parts)(factor)
    assert_close([snapshot(*parts) for parts in others], [snapshot(*whole)] * 3, 0)


@pytest.mark.parametrize("name", ["AdamW", "SGD"])
def test_steps_with_and_without_the_scaler_may_be_mixed(torch, name):
    def run(lib, wrap):
        parts = a, b, optimizer, _ = setup(lib, name)

        @wrap
        def plain():
            optimizer.zero_grad()
            loss_of(a, b, 1).backward()
            optimizer.step()

        for factor in [None] * 3 * (name == "AdamW") + [math.inf, None, None, None, 1, math.inf, None]:
            plain() if factor is None else stepper(*parts)(factor)
        return [{"a": a.tolist(), "b": b.tolist()}]

    assert_close(run(lg, lg.jit), run(torch, lambda f: f))


@with_and_without_jit
@pytest.mark.parametrize("name", ["AdamW", "RAdam", "NAdam"])
def test_each_parameter_has_a_count_of_its_own(torch, name, wrap):
    def run(lib, wrap):
        parts = a, b, optimizer, _ = setup(lib, name)
        step, states = wrap(stepper(*parts)), []
        for number in range(8):
            step(lib.tensor(1.0))
            if number == 3:
                optimizer.state[b]["step"].add_(20)
            if number == 5:
                optimizer.state[a]["step"], optimizer.state[b]["step"] = (optimizer.state[p]["step"] for p in (b, a))
            states.append(snapshot(*parts))
        return states

    assert_close(run(lg, wrap), run(torch, lambda f: f))


def test_parameters_of_one_shape_share_their_kernels():
    lg.set_default_device(dry_device())
    weights = [lg.nn.Parameter(lg.ones(512).realize()) for _ in range(100)]
    optimizer, scaler = lg.optim.AdamW(weights), lg.GradScaler()
    for _ in range(3):
        scaler.scale(sum(weights).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert lg.stats().compiles < len(weights) / 2  # so the place of a count is not in their source


def test_an_optimizer_with_its_own_step_is_not_called_after_an_overflow():
    class Logged(lg.optim.AdamW):
        steps = 0

        def step(self, closure=None):
            self.steps += 1
            super().step()
            return self.steps

    a, b, _, scaler = setup(lg)
    optimizer, expected = Logged([a, b], **OPTIMIZERS["AdamW"]), setup(lg)
    for factor in FACTORS:
        optimizer.zero_grad()
        scaler.scale(loss_of(a, b, factor)).backward()
        assert scaler.step(optimizer) == (optimizer.steps if factor == 1 else None)
        scaler.update()
        stepper(*expected)(factor)
    assert optimizer.steps == FACTORS.count(1)
    assert_close([snapshot(a, b, optimizer, scaler)], [snapshot(*expected)])
    with pytest.raises(RuntimeError, match=r"Logged, which has its own step.*outside jit"):
        lg.jit(stepper(a, b, optimizer, scaler))(1)


@with_and_without_jit
@pytest.mark.parametrize("steps_before", [0, 1, 3])
def test_a_step_that_runs_out_of_memory_can_be_tried_again(monkeypatch, wrap, steps_before):
    def fail(*_):
        raise MemoryError

    parts, expected, one = setup(lg), setup(lg), lg.tensor(1.0).realize()
    step, backend = wrap(stepper(*parts)), lg.get_default_device()._backend
    for _ in range(steps_before):
        step(one)
    spoiled = lg.tensor(math.inf).realize()
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        lg.ones(1).add(1).realize()
        patch.setattr(type(backend.executable(next(iter(backend._plans._entries)))), "run", fail)
        step(spoiled)
    step(one)
    for _ in range(steps_before + 1):
        stepper(*expected)(one)
    assert_close([snapshot(*parts)], [snapshot(*expected)], 0)


def test_gradients_are_unscaled_after_an_interrupted_step(monkeypatch):
    def interrupted(scaler, optimizer, stage):
        reach(scaler, optimizer, stage)
        raise KeyboardInterrupt

    parts, expected, reach = setup(lg, "SGD"), setup(lg, "SGD"), lg.GradScaler._reach
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(lg.GradScaler, "_reach", interrupted)
        stepper(*parts)(1)
    for each in (parts, expected):
        stepper(*each)(1)
    assert_close([snapshot(*parts)], [snapshot(*expected)], 0)


MISUSES = """
scaler.step(optimizer)
scaler.unscale_(optimizer)
scaler.update()
scaler.scale(3.0)
scaler.scale(a); scaler.step(optimizer)
scaler.scale(a); scaler.unscale_(optimizer); scaler.update()
backward(); scaler.update()
backward(); scaler.unscale_(optimizer); scaler.unscale_(optimizer)
backward(); scaler.step(optimizer); scaler.unscale_(optimizer)
backward(); scaler.step(optimizer); scaler.step(optimizer)
backward(); scaler.step(optimizer, closure=print)
backward(); scaler.step(optimizer); pickle.dumps(scaler)
a.data = a.data.half(); backward(); scaler.step(optimizer)
scaler.load_state_dict({})
scaler.load_state_dict({"scale": 2.0})
lib.GradScaler("cpu", growth_factor=1.0)
lib.GradScaler("cpu", backoff_factor=1.0)
"""


@pytest.mark.parametrize("snippet", MISUSES.strip().splitlines())
def test_a_misuse_raises_what_pytorch_does(torch, snippet):
    errors = []
    for lib in (lg, torch):
        a, b, optimizer, scaler = setup(lib)
        names = {"lib": lib, "pickle": pickle, "a": a, "optimizer": optimizer, "scaler": scaler}
        names["backward"] = lambda a=a, b=b, scaler=scaler: scaler.scale(loss_of(a, b, 1)).backward()
        with pytest.raises((AssertionError, KeyError, RuntimeError, ValueError)) as caught:
            exec(snippet, names)
        errors.append(caught.value)
    assert type(errors[0]) is type(errors[1]) and str(errors[0]).startswith(str(errors[1]))


def test_the_scale_can_be_set_and_never_grows_to_infinity():
    parts = a, *_, scaler = setup(lg)
    assert scaler.get_scale() == 1024 and next(scaler.scale(iter([lg.tensor(2.0)]))).item() == 2048
    for new_scale in (8.0, lg.tensor([2.0**127])):
        scaler.update(new_scale)
        assert scaler.get_scale() == float(new_scale)
    for _ in range(3):
        stepper(*parts)(1e-30)
    assert scaler.get_scale() == 2.0**127 and parts[2].state_dict()["state"][0]["step"] == 3
    with pytest.raises(AssertionError, match="1-element"):
        scaler.update(a)
    with pytest.raises(TypeError, match="device"):
        lg.GradScaler(2.0**10)


def test_a_disabled_scaler_only_steps():
    a, b, optimizer, _ = setup(lg)
    scaler = lg.amp.GradScaler(enabled=False)
    stepper(a, b, optimizer, scaler)(1)
    scaler.load_state_dict({})
    assert scaler.scale(a) is a and (scaler.get_scale(), scaler.state_dict(), scaler.is_enabled()) == (1, {}, False)
    assert type(optimizer.state[a]["step"]) is int and list(optimizer.state[a]) == ["step", "exp_avg", "exp_avg_sq"]
