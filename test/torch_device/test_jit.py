"""`jit` on PyTorch's tensors gives what the function gives without it, and replays where it can."""

import collections
import gc
import weakref

import pytest
import torch
import transformers
from support.dry_run import dry_device
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch_device.architectures import make
from torch_device.comparing import assert_close, assert_same_on_both, gradients, to, twins

import lazygrad as lg


def network():
    return nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))


def zeroing_first(model, optimizer):
    def step(x):
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        return loss

    return step, lambda step, x: step(x)


def zeroing_last(model, optimizer):
    def step(x):
        loss = model(x).square().mean()
        (loss / 2).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step, lambda step, x: step(x)


def accumulating(model, optimizer):
    def backward(x):
        loss = model(x).square().mean()
        loss.backward()
        return loss.detach()

    def step(backward, x):
        optimizer.zero_grad()
        loss = backward(x) + backward(x * 2)
        optimizer.step()
        return loss

    return backward, step


def only_stepping(model, optimizer):
    def step(update, x):
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        update()
        return loss

    return optimizer.step, step


def train_both(style, make_optimizer, wgpu, between=lambda optimizer: None):
    models = twins(network())
    optimizers = [make_optimizer(model) for model in models]
    (plain, run_plain), (function, run) = map(style, models, optimizers)
    function = lg.jit(function)
    for _ in range(7):
        x = torch.randn(6, 4)
        assert_close(run(function, x.to(wgpu)), run_plain(plain, x))
        assert_close(gradients(models[1]), gradients(models[0]))
        for optimizer in optimizers:
            between(optimizer)
    assert_close(models[1].state_dict(), models[0].state_dict())


@pytest.mark.parametrize("style", [zeroing_first, zeroing_last, accumulating, only_stepping])
@pytest.mark.parametrize(
    ("name", "options"), [("AdamW", {}), ("AdamW", {"fused": True}), ("SGD", {"momentum": 0.9}), ("RMSprop", {})]
)
def test_training_is_replayed(style, name, options, wgpu, recordings):
    train_both(style, lambda model: getattr(torch.optim, name)(model.parameters(), 0.01, **options), wgpu)
    assert len(recordings) <= 3


def test_training_in_kernels(wgpu, device):
    train_both(zeroing_first, lambda model: torch.optim.AdamW(model.parameters(), 0.01), wgpu)


@pytest.mark.parametrize("options", [{}, {"fused": True}], ids=["plain", "fused"])
def test_counts_of_steps_come_apart_and_are_saved(options, tmp_path):
    def run(device):
        weights = [torch.full((2,), 1.0 + i, device=device, requires_grad=True) for i in range(3)]
        optimizer = torch.optim.AdamW(weights, lr=0.1, **options)

        def step(used):
            optimizer.zero_grad()
            sum(weights[i].square().sum() for i in used).backward()
            optimizer.step()

        step = step if device.type == "cpu" else lg.jit(step)
        for _ in range(2):
            for used in [(0, 1, 2)] * 3 + [(0, 1), (1, 2), (1,)] * 3:
                step(used)
            torch.save(optimizer.state_dict(), tmp_path / "state")
            optimizer.load_state_dict(torch.load(tmp_path / "state"))
        return weights, [optimizer.state[weight]["step"] for weight in weights]

    assert_same_on_both(run, 1e-4)


def test_an_optimizer_that_counts_on_the_cpu_does_not_drift(wgpu):
    train_both(zeroing_first, lambda model: torch.optim.Adagrad(model.parameters(), lr_decay=0.5), wgpu)


@pytest.mark.parametrize("name", ["AdamW", "SGD", "Adadelta", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop"])
def test_a_rate_that_changes_is_followed_by_replays(name, wgpu, recordings):
    def lower(optimizer):
        assert type(optimizer.param_groups[0]["lr"]) is float
        optimizer.param_groups[0]["lr"] *= 0.8

    train_both(zeroing_first, lambda model: getattr(torch.optim, name)(model.parameters(), 0.01), wgpu, lower)
    assert len(recordings) <= 3


@pytest.mark.parametrize("is_inside", [False, True])
@pytest.mark.parametrize("as_tensor", [False, True])
def test_a_schedule_is_followed(is_inside, as_tensor, wgpu, recordings):
    schedules = {}

    def make_optimizer(model):
        device = model[0].weight.device
        optimizer = torch.optim.AdamW(model.parameters(), torch.tensor(0.01, device=device) if as_tensor else 0.01)
        schedules[optimizer] = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        return optimizer

    def scheduling(model, optimizer):
        step, run = zeroing_first(model, optimizer)
        return lambda x: (step(x), schedules[optimizer].step())[0], run

    if is_inside:
        train_both(scheduling, make_optimizer, wgpu)
    else:
        train_both(zeroing_first, make_optimizer, wgpu, lambda optimizer: schedules[optimizer].step())
        assert len(recordings) <= 3


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_draws_the_same_dropout_in_each_replay(reentrant, wgpu, recordings):
    weight = torch.ones(64, device=wgpu, requires_grad=True)

    @lg.jit
    def step():
        weight.grad = None
        output = checkpoint(lambda x: F.dropout(x).square(), weight * 1, use_reentrant=reentrant)
        output.sum().backward()
        return output.detach()

    outputs = [(step().tolist(), (weight.grad / 2).tolist()) for _ in range(5)]
    assert all(output == half_gradient for output, half_gradient in outputs) and outputs[3] != outputs[4]
    assert len(recordings) <= 2


def test_a_grad_scaler_with_a_fused_optimizer_is_replayed(wgpu, recordings):
    def make_step(model):
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        scaler = torch.amp.GradScaler(model.weight.device.type, growth_interval=2)

        def step(x):
            optimizer.zero_grad()
            scaler.scale(model(x).square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()

        return step, scaler

    models = twins(nn.Linear(4, 3))
    (plain, expected), (step, scaler) = map(make_step, models)
    step = lg.jit(step)
    for factor in (1, 1, 1, 1, 1e30, 1):
        x = torch.randn(6, 4) * factor
        plain(x), step(x.to(wgpu))
        assert scaler.get_scale() == expected.get_scale()
    assert_close(models[1].state_dict(), models[0].state_dict())
    assert len(recordings) <= 3


def test_a_transformers_model_that_reads_its_mask(wgpu, recordings):
    model, inputs = make("bert")
    model, moved = twins(model)
    run = lg.jit(moved)
    for mask in (torch.ones(2, 10, dtype=torch.long), inputs["attention_mask"]):
        inputs["attention_mask"] = mask
        with torch.no_grad():
            actual, expected = run(**to(wgpu, inputs)), model(**inputs)
        assert type(actual) is type(expected)
        assert_close([actual.logits, actual[0]], [expected.logits] * 2)
    assert len(recordings) == 1 and not torch.compiler.is_compiling()


@pytest.mark.parametrize("finish", [torch.Tensor.detach, lambda loss: loss * 2], ids=["detached", "scaled"])
def test_a_fine_tuning_step_of_a_transformers_model(finish, wgpu, recordings):
    def make_step(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def step(batch):
            optimizer.zero_grad()
            loss = model(**batch, labels=batch["input_ids"]).loss
            loss.backward()
            optimizer.step()
            return finish(loss)

        return step

    model, inputs = make("bert")
    plain, step = map(make_step, twins(model))
    step = lg.jit(step)
    for _ in range(4):
        assert_close(step(transformers.BatchEncoding(to(wgpu, inputs))), plain(inputs))
    assert len(recordings) == 2


def test_changes_to_a_model_are_noticed(wgpu):
    models = twins(network().eval())
    run, x = lg.jit(models[1]), torch.randn(6, 4)

    def new_data(model):
        model[3].bias.data = torch.ones_like(model[3].bias)

    def transposed_data(model):
        model[0].weight.data = model[0].weight.data.view(4, 8).t()

    for change in (
        lambda model: None,
        lambda model: model[0].weight.mul_(2),
        new_data,
        transposed_data,
        lambda model: model.train(),
        lambda model: model[2].register_forward_hook(lambda module, args, output: -output),
        lambda model: model.__setitem__(2, nn.ReLU()),
        lambda model: setattr(model[1], "eps", 1.0),
    ):
        with torch.no_grad():
            for model in models:
                change(model)
            for _ in range(2):
                assert_close(run(x.to(wgpu)), models[0](x))


def test_training_and_evaluation_are_each_recorded_once(wgpu, recordings):
    model = network().to(wgpu)
    run = lg.jit(model)
    with torch.no_grad():
        for turn in range(6):
            model.train(turn % 2 == 0)
            run(torch.randn(6, 4, device=wgpu))
    assert len(recordings) == 2


def test_freezing_and_hooking_a_parameter_are_noticed(wgpu):
    a, b = (torch.ones(2, device=wgpu, requires_grad=True) for _ in range(2))
    backward = lg.jit(lambda: (a * b).sum().backward())
    for _ in range(3):
        backward()
    b.requires_grad_(False)
    backward()
    a.register_hook(lambda gradient: gradient * 10)
    backward()
    assert (a.grad.tolist(), b.grad.tolist()) == ([14, 14], [3, 3])


def test_modes_are_noticed(wgpu):
    run, x = lg.jit(lambda x: x @ x), torch.ones(2, 2, device=wgpu)
    assert run(x).dtype is torch.float32
    with torch.autocast("wgpu", torch.bfloat16):
        assert run(x).dtype is torch.bfloat16


def test_backward_may_come_after_the_call(wgpu):
    model, moved = twins(network())
    run = lg.jit(moved)
    with pytest.warns(UserWarning, match="its result has a history"):
        for _ in range(12):
            x = torch.randn(6, 4)
            model(x).square().sum().backward()
            run(x.to(wgpu)).square().sum().backward()
    assert_close(gradients(moved), gradients(model), 1e-4)
    leaf = torch.ones(2, device=wgpu, requires_grad=True)
    lg.jit(torch.square)(leaf * 3).sum().backward()
    assert leaf.grad.tolist() == [18, 18]


def test_the_gradient_of_an_input_is_replayed(wgpu, recordings):
    @lg.jit
    def slope(x):
        x = x.detach().requires_grad_()
        x.square().sum().backward()
        return x.grad

    assert [slope(torch.full((1,), float(n), device=wgpu)).item() for n in range(4)] == [0, 2, 4, 6]
    assert len(recordings) == 1


def test_what_lives_on_the_cpu_is_never_frozen(wgpu):
    scale, generator, x = torch.tensor(1.0), torch.Generator(wgpu), torch.ones(1, device=wgpu)
    scaled = lg.jit(lambda x: x * scale)
    assert [scaled(x).item() for _ in range(3) if scale.add_(1)] == [2, 3, 4]
    moving = lg.jit(lambda x: x.to(wgpu) * 2)
    assert [moving(torch.tensor([n])).item() for n in range(3)] == [0, 2, 4]
    for draw in (lambda: torch.rand(1).to(wgpu), lambda: torch.rand(1, device=wgpu, generator=generator)):
        jitted = lg.jit(draw)
        assert len({jitted().item() for _ in range(4)}) == 4


@pytest.mark.parametrize("count", [4, 300_000])
@pytest.mark.parametrize("alias", [torch.Tensor.numpy, lambda table: table.data], ids=["numpy", "data"])
def test_a_write_on_the_cpu_that_pytorch_does_not_count(alias, count, wgpu, recordings):
    table = torch.zeros(count)
    total = lg.jit(lambda: table.to(wgpu).sum())
    assert total().item() == total().item() == 0 and len(recordings) == 1
    alias(table)[1] = 5
    assert total().item() == 5


@pytest.mark.parametrize("library", [torch, lg], ids=["theirs", "ours"])
def test_replay_makes_its_calls_at_once(library, wgpu, adapter):
    def stepper():
        state = torch.arange(3.0, device=wgpu) if library is torch else lg.arange(3.0)
        return lg.jit(lambda: {"sum": state.mul_(2).sum()})

    lg.set_default_device("wgpu")
    step = stepper()
    assert [lg.replay(step, 5)["sum"].item() for _ in range(2)] == [3 * 2**5, 3 * 2**10]
    lg.set_default_device(dry_device())
    step = stepper()
    lg.replay(step, 17)
    before = lg.stats().submits
    assert isinstance(lg.replay(step, 16)["sum"], library.Tensor) and lg.stats().submits == before + 1


def test_replay_of_a_step_accumulates_each_gradient(wgpu, device):
    weight = torch.ones(2, device=wgpu, requires_grad=True)
    lg.replay(lg.jit(lambda: (weight * 2).sum().backward()), 9)
    assert weight.grad.tolist() == [18, 18]


def test_dropout_draws_anew_and_follows_the_seed(wgpu, recordings):
    def masks(function):
        torch.manual_seed(5)
        return [function(torch.ones(64, device=wgpu)).tolist() for _ in range(3)]

    plain = masks(F.dropout)
    assert masks(lg.jit(F.dropout)) == plain and plain[1] != plain[2] and len(recordings) == 1


def test_writes_reach_arguments_and_state(wgpu, recordings):
    total, rows = torch.zeros(2, device=wgpu), torch.arange(8.0, device=wgpu).view(4, 2)

    @lg.jit
    def absorb(row):
        total.add_(row)
        return row.zero_()

    assert all(absorb(row) is row for row in rows[:3])
    assert total.tolist() == [6, 9] and rows.sum().item() == 13 and len(recordings) == 1


def test_a_replayed_write_to_a_saved_tensor_is_noticed(wgpu):
    weight, x = torch.ones(2, device=wgpu, requires_grad=True), torch.ones(2, device=wgpu)
    weight.grad = torch.ones_like(weight)
    step, double = lg.jit(torch.optim.SGD([weight]).step), lg.jit(lambda x: x.mul_(2))
    for _ in range(4):
        for write, loss in ((step, lambda: weight.square().sum()), (lambda: double(x), lambda: weight @ x)):
            saved = loss()
            write()
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                saved.backward()


def test_writes_that_a_stand_in_cannot_pass_on_raise(wgpu):
    x, weight = torch.zeros(2, 4, device=wgpu), torch.ones(4, device=wgpu, requires_grad=True)
    with pytest.raises(RuntimeError, match="have gaps"):
        lg.jit(lambda x: x.contiguous().add_(1))(x[:, :2])
    with pytest.raises(RuntimeError, match="with a history to an argument"):
        lg.jit(lambda x: x.add_(weight))(x)


def test_a_subclass_keeps_its_class(wgpu):
    class Tagged(torch.Tensor):
        pass

    double, tag, x = lg.jit(lambda x: x * 2), lg.jit(lambda x: x.as_subclass(Tagged)), torch.ones(2, device=wgpu)
    assert all(type(double(tag(x))) is Tagged for _ in range(3))


def test_nested_arguments_and_results(wgpu, recordings):
    Pair = collections.namedtuple("Pair", "first second")
    run = lg.jit(lambda batch, n: {"pair": Pair(batch["x"][0] * n, None), "max": batch["x"][1].t().max(0), "n": n})
    for value in (1.0, 2.0):
        x = torch.full((2, 2), value, device=wgpu)
        result = run({"x": [x, x + 1]}, n=3)
        assert result["pair"].first.tolist() == [[3 * value] * 2] * 2 and result["n"] == 3
        assert result["max"].values.tolist() == [value + 1] * 2
    assert len(recordings) == 1


def test_a_read_or_an_op_on_the_cpu_raises(wgpu):
    x = torch.ones(1, device=wgpu)
    with pytest.raises(RuntimeError, match="read a tensor's value"):
        lg.jit(lambda x: x.item())(x)
    with pytest.raises(RuntimeError, match="aten::lgamma runs on the CPU"):
        lg.jit(torch.lgamma)(x)


def test_a_recording_keeps_no_model_alive(wgpu):
    model, run = nn.Linear(2, 2).to(wgpu), lg.jit(lambda model, x: model(x).sum().backward())
    for _ in range(3):
        run(model, torch.ones(2, device=wgpu))
    weight = weakref.ref(model.weight)
    del model
    gc.collect()
    assert weight() is None
