"""`replay` gives what so many calls give."""

import gc
import weakref

import numpy as np
import pytest
from support.dry_run import dry_device

import lazygrad as lg

# Each changes the state (a, b, at) and gives a result.
STEPS = {
    "in place": lambda a, b, at: a.add_(b).sum(),
    "each from the other's old value": lambda a, b, at: (old := a.clone(), a.copy_(b), b.add_(old))[2] * 1,
    "swapped": lambda a, b, at: (old := a.clone(), a.copy_(b), b.copy_(old))[2] + 1,
    "shifted": lambda a, b, at: a.copy_(lg.cat([a[1:], a[:1] + b[-1:]])).cumsum(0),
    "the state itself": lambda a, b, at: a.mul_(2),
    "only written": lambda a, b, at: (a.add_(1), b.copy_(a * 2))[1].sum(),
    "at a position": lambda a, b, at: (at.add_(1), a.narrow(0, at % 6, 1).add_(b.sum()), b.copy_(b.flip(0)))[1] - 1,
    "random": lambda a, b, at: a.add_(lg.randint(0, 9, (6,))).sum(),
}


def stepper(name):
    lg.manual_seed(0)
    state = lg.arange(6.0).realize(), lg.tensor([1.0, 0, 2, 0, 0, 1]), lg.tensor(0)
    return lambda: STEPS[name](*state), state


@pytest.mark.parametrize("name", STEPS)
def test_it_is_so_many_calls(device, name):
    step, state = stepper(name)
    expected = [[step().tolist() for _ in range(times)][-1] for times in (3, 7, 4)], [each.tolist() for each in state]
    step, state = stepper(name)
    jitted, first = lg.jit(step), state[0].clone()
    results = [lg.replay(jitted, times).clone() for times in (3, 7, 4)]
    assert ([each.tolist() for each in results], [each.tolist() for each in state]) == expected
    assert first.tolist() == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize("name", ["in place", "shifted", "the state itself", "at a position"])
def test_the_calls_are_one_submit(name):
    lg.set_default_device(dry_device())
    jitted = lg.jit(stepper(name)[0])
    lg.replay(jitted, 3)
    start, _, middle, _, end = lg.stats(), jitted(), lg.stats(), lg.replay(jitted, 8), lg.stats()
    assert (end.submits - middle.submits, end.compiles) == (1, start.compiles)
    assert end.launches - middle.launches == 8 * (middle.launches - start.launches)


def test_it_follows_python_state_and_an_optimizer(device):
    weight, settings = lg.ones(2, requires_grad=True), {"gain": 1.0}
    optimizer, total = lg.optim.SGD([weight], lr=0.5), lg.zeros(()).realize()

    @lg.jit
    def train():
        optimizer.zero_grad()
        weight.square().sum().div(2).backward()
        optimizer.step()

    add = lg.jit(lambda: total.add_(settings["gain"]))
    for settings["gain"] in (1.0, 10.0):
        lg.replay(add, 5)
        lg.replay(train, 3)
    assert (total.item(), weight.tolist()) == (55, [2**-6] * 2)
    assert lg.jit(lambda: lg.replay(add, 4))().item() == 95


def test_a_bad_index_stops_the_writes_from_there_on(device):
    values, at = lg.zeros(4).realize(), lg.tensor(0)
    fill = lg.jit(lambda: (values.narrow(0, at, 1).add_(1), at.add_(1), values.sum())[2])
    lg.replay(fill, 2).item()
    with pytest.raises(IndexError):
        lg.replay(fill, 4).item()
    np.testing.assert_array_equal(values.numpy(), 1)


def test_a_decorated_method_is_replayed_for_its_own_object(device):
    class Counter:
        def __init__(self, stride):
            self.count, self.stride = lg.zeros(()).realize(), stride

        @lg.jit
        def step(self):
            return self.count.add_(self.stride)

    counters = Counter(1), Counter(10)
    assert [lg.replay(each.step, times).item() for times in (5, np.int64(4)) for each in counters] == [5, 50, 9, 90]


def test_an_object_that_keeps_its_own_jitted_method_is_freed():
    class Counter:
        def __init__(self):
            self.count, self.step = lg.zeros(()).realize(), lg.jit(self.add)

        def add(self):
            return self.count.add_(1)

    counter = Counter()
    assert lg.replay(counter.step, 3).item() == 3
    reference = weakref.ref(counter)
    del counter
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize(
    ("function", "times", "message"),
    [(lg.jit(int), 0, "at least 1"), (lg.jit(int), 2.0, "an integer"), (lambda: 0, 2, "that `jit` returned")],
)
def test_bad_arguments(function, times, message):
    with pytest.raises((TypeError, ValueError), match=message):
        lg.replay(function, times)
