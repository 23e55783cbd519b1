"""What the host does for each turn of a loop: its submits, and the launches that it must bind again."""

import math

import pytest
from support.dry_run import dry_device

import lazygrad as lg
from lazygrad.nn.models import GPT2, GPT2Config
from lazygrad.nn.models.generation import decoder

with_and_without_jit = pytest.mark.parametrize("wrap", [lambda f: f, lg.jit], ids=["plain", "jit"])


@pytest.fixture
def bound(monkeypatch):
    """Makes a device that computes nothing the default, and lists the launches that it binds."""
    lg.set_default_device(dry_device())
    backend, launches = lg.get_default_device()._backend, []
    bind = backend.bind
    monkeypatch.setattr(backend, "bind", lambda *args: launches.append(args) or bind(*args))
    return launches


@pytest.fixture
def quick_steps(monkeypatch):
    """However busy this machine is."""
    monkeypatch.setattr(decoder, "QUICK_SECONDS", math.inf)


def test_a_token_is_at_most_one_submit_and_binds_nothing(bound, quick_steps):
    tokens = GPT2(GPT2Config(vocab_size=100, n_embd=64, n_layer=2, n_head=2)).stream([1] * 16, 128, temperature=0)
    for _ in range(6):
        next(tokens)
    bound.clear()
    before = lg.stats().submits
    for _ in range(100):
        next(tokens)
    assert lg.stats().submits - before <= 100 and not bound


def test_the_next_text_binds_no_layer_again(bound, quick_steps):
    model = GPT2(GPT2Config(vocab_size=100, n_embd=256, n_layer=2, n_head=2))
    for _ in range(2):
        model.generate([1] * 16, 30, temperature=0)
    bound.clear()
    for length in (9, 14, 11):
        model.generate([2] * length, 30, temperature=0)
    assert not [compiled.kernel.name for compiled, *_ in bound if compiled.kernel.name.startswith("attention")]


@with_and_without_jit
def test_keeping_each_loss_binds_few_launches_again(bound, wrap):
    model = lg.nn.Sequential(*[lg.nn.Linear(8, 8) for _ in range(20)])
    optimizer, x = lg.optim.SGD(model.parameters(), 0.1), lg.ones(4, 8).realize()

    @wrap
    def step():
        optimizer.zero_grad()
        loss = model(x).square().sum()
        loss.backward()
        lg.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.detach()

    losses = [step() for _ in range(5)]
    bound.clear()
    launches = lg.stats().launches
    losses += [step() for _ in range(10)]
    assert 10 <= len(bound) <= (lg.stats().launches - launches) / 10


def test_keeping_each_token_binds_only_the_launches_that_read_and_write_it(bound):
    embedding, layers = lg.nn.Embedding(128, 128), lg.nn.Sequential(*[lg.nn.Linear(128, 128) for _ in range(20)])
    step = lg.jit(lg.no_grad()(lambda token: layers(embedding(token)).argmax(1)))
    tokens = [lg.tensor([1])]
    for turn in range(15):
        if turn == 5:
            bound.clear()
        tokens.append(step(tokens[-1]))
    assert len(bound) == 2 * 10


def test_kept_results_and_changing_inputs_each_get_their_own_buffers(device):
    weights = [lg.eye(8).mul(2).realize() for _ in range(3)]
    step = lg.jit(lambda x, y: (x @ weights[0] @ weights[1] + y) @ weights[2])
    inputs, kept = [lg.full((1, 8), float(number)).realize() for number in range(5)], []
    for turn in range(40):
        x, y = turn // 3 % 5, turn // 4 % 5
        if turn == 20:
            weights[1].mul_(-1)
        kept.append((step(inputs[x], inputs[y] + 0), (8 if turn < 20 else -8) * x + 2 * y))
        if turn % 7 == 6:
            del kept[turn // 2]
    assert [result.tolist() for result, _ in kept] == [[[expected] * 8] for _, expected in kept]


def test_state_that_is_written_in_place_keeps_nothing_of_its_old_value(device):
    index, table = lg.tensor([0, 1]), lg.tensor([1.0, 2.0, 3.0])
    advance = lg.jit(lambda: index.add_(1).sum())
    assert advance().item() == 3 and table[index].tolist() == [2, 3]
    earlier = index * 1  # still pending when `index` is written again
    assert advance().item() == 5 and earlier.tolist() == [1, 2]
    index.copy_(lg.tensor([1, 2]))  # the host knows that these are in range
    advance()
    with pytest.raises(IndexError, match="index 3"):
        table[index].tolist()


def test_a_plan_that_serves_many_layers_in_turn_stays_bound_to_each(bound):
    layers, x = [lg.nn.Linear(32, 32) for _ in range(24)], lg.ones(40, 32).realize()
    for turn in range(5):
        if turn == 3:
            bound.clear()
        h = x
        for layer in layers:
            h = layer(h).detach().realize()
    assert not bound
