"""A step whose plan fails leaves nothing behind, so that training can go on with a smaller batch."""

import numpy as np
import pytest

import lazygrad as lg

pytestmark = pytest.mark.usefixtures("device")


def training(wrap, make):
    lg.manual_seed(0)
    model, last = lg.nn.Linear(4, 2), lg.zeros(2).realize()
    optimizer = make(model.parameters())

    @wrap
    def step(x):
        optimizer.zero_grad()
        y = model(x)
        y.square().mean().backward()
        if wrap is lg.jit:
            last.copy_(y.detach().sum(0))
        optimizer.step()

    return step, lambda: np.concatenate([each.numpy().ravel() for each in (model.weight, model.bias, last)])


@pytest.mark.parametrize("wrap", [lambda f: f, lg.jit], ids=["plain", "jit"])
@pytest.mark.parametrize("make", [lg.optim.AdamW, lambda params: lg.optim.SGD(params, 0.1, 0.9, 0.5)])
@pytest.mark.parametrize(("steps_before", "failing"), [(0, "compile"), (0, "run"), (1, "compile"), (3, "run")])
def test_training_goes_on_as_if_a_failed_step_had_not_been_tried(monkeypatch, wrap, make, steps_before, failing):
    backend, x = lg.get_default_device()._backend, lg.tensor([[1.0, 2, 3, 4]] * 3)
    (step, values), (undisturbed, expected) = training(wrap, make), training(wrap, make)
    for _ in range(steps_before):
        step(x)
    before = values()

    def fail(*_):
        raise MemoryError

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        if failing == "compile":
            patch.setattr(backend, "executable", fail)
        else:
            lg.ones(1).add(1).realize()
            patch.setattr(type(backend.executable(next(iter(backend._plans._entries)))), "run", fail)
        step(x)
    np.testing.assert_array_equal(values(), before)
    step(x)
    for _ in range(steps_before + 1):
        undisturbed(x)
    np.testing.assert_allclose(values(), expected(), rtol=1e-6)
