"""What a training script uses besides layers."""

import copy
import io
import pickle
import subprocess
import sys

import pytest
import torch
import transformers
from support.dry_run import dry_device
from torch import distributions, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch_device.architectures import make
from torch_device.comparing import assert_close, assert_same_on_both, gradients, to, twins

import lazygrad as lg

OPTIMIZERS = [
    ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    ("Adam", {"amsgrad": True, "weight_decay": 0.1}),
    ("Adam", {"fused": True, "amsgrad": True, "weight_decay": 0.1, "maximize": True}),
    ("AdamW", {}),
    ("AdamW", {"fused": True}),
    ("AdamW", {"foreach": False}),
    *[
        (name, {})
        for name in ("Adadelta", "Adafactor", "Adagrad", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop")
    ],
    ("LBFGS", {"max_iter": 2, "lr": 0.1}),
]


def small_network():
    return nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))


def batch(device):
    return torch.randn(6, 4).to(device), torch.randint(3, (6,)).to(device)


@pytest.mark.parametrize(("name", "options"), OPTIMIZERS)
def test_optimizers_with_clipping_and_a_schedule(name, options):
    def train(device):
        model = small_network().to(device)
        optimizer = getattr(torch.optim, name)(model.parameters(), **options)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2)

        def loss():
            optimizer.zero_grad()
            value = F.cross_entropy(model(x), labels)
            value.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            nn.utils.clip_grad_value_(model.parameters(), 0.1)
            return value

        for _ in range(4):
            x, labels = batch(device)
            optimizer.step(loss)
            schedule.step()
        return model.state_dict()

    assert_same_on_both(train)


def test_a_step_leaves_nothing_pending(wgpu):
    model = small_network().to(wgpu)
    optimizer = torch.optim.AdamW(model.parameters())
    x, labels = batch(wgpu)
    loss = F.cross_entropy(model(x), labels)
    loss.backward()
    assert lg.explain(loss).kernels
    optimizer.step()
    state = [entry["exp_avg"] for entry in optimizer.state.values()]
    assert not lg.explain(loss, *model.parameters(), *state, model[1].running_var).kernels


def test_accumulating_gradients_holds_one_batch_at_a_time(wgpu):
    lg.set_default_device(dry_device())

    def peak(batches):
        model = nn.Sequential(*[layer for _ in range(4) for layer in (nn.Linear(256, 256), nn.Tanh())]).to(wgpu)
        optimizer = torch.optim.SGD(model.parameters())
        lg.reset_peak_memory_stats()
        before = lg.stats().bytes_live
        for _ in range(batches):
            model(torch.rand(8192, 256, device=wgpu)).sum().backward()
        optimizer.step()
        return lg.stats().bytes_peak - before

    assert peak(6) < 1.3 * peak(1)


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("packed", [False, True])
def test_recurrent_layers(layer, packed):
    def run(device):
        model = layer(3, 4, 2, bidirectional=True, bias=packed).to(device)
        x = torch.randn(5, 2, 3).to(device).requires_grad_()
        given = nn.utils.rnn.pack_padded_sequence(x, [3, 5], enforce_sorted=False) if packed else x
        output, state = model(given)
        output = nn.utils.rnn.pad_packed_sequence(output)[0] if packed else output
        (output.square().sum() + state[-1].sum()).backward()
        return output, state, x.grad, gradients(model)

    assert_same_on_both(run)


@pytest.mark.parametrize("training", [False, True])
def test_the_transformer_layers(training):
    def run(device):
        encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, 0, batch_first=True), 2)
        padding = torch.tensor([[False] * 4, [False, False, True, True]], device=device)
        with torch.set_grad_enabled(training):
            return encoder.to(device).train(training)(torch.randn(2, 4, 8).to(device), src_key_padding_mask=padding)

    assert_same_on_both(run)


def test_second_derivatives():
    def penalty(device):
        model = nn.Sequential(nn.Conv1d(2, 4, 3), nn.LayerNorm(4), nn.Linear(4, 4), nn.GELU()).to(device)
        x = torch.randn(3, 2, 6).to(device).requires_grad_()
        h = model(x)
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
            loss = F.cross_entropy(
                F.scaled_dot_product_attention(h, h, h).sum(1), torch.tensor([0, 3, 1], device=device)
            )
        torch.autograd.grad(loss, x, create_graph=True)[0].square().sum().backward()
        return gradients(model)

    assert_same_on_both(penalty, 1e-4)


def test_torch_func():
    def per_example(device):
        weight, (x, labels) = torch.randn(3, 4).to(device), batch(device)
        gradient = torch.func.grad(lambda weight, x, label: F.cross_entropy(F.linear(x, weight), label))
        tangent = torch.func.jvp(lambda x: F.linear(x, weight).tanh(), (x,), (x,))
        return torch.func.vmap(gradient, (None, 0, 0))(weight, x, labels), tangent

    assert_same_on_both(per_example)


def test_dropouts_derivatives_all_use_its_mask(wgpu):
    x = torch.full((64,), 3.0, device=wgpu, requires_grad=True)
    result, kept = torch.native_dropout(x, 0.5, True)
    assert 0 < kept.sum() < 64 and torch.equal(result, kept * 6.0)
    (first,) = torch.autograd.grad(result.square().sum(), x, create_graph=True)
    (second,) = torch.autograd.grad(first.sum(), x, retain_graph=True)
    (batch,) = torch.autograd.grad(result, x, torch.eye(64, device=wgpu), is_grads_batched=True)
    assert torch.equal(first, kept * 24.0) and torch.equal(second, kept * 8.0) and torch.equal(batch, kept.diag() * 2.0)
    for result, slope in (
        torch.func.jvp(F.dropout, (x.detach(),), (torch.ones_like(x),)),
        torch.func.vmap(torch.func.grad_and_value(F.dropout), randomness="different")(x.detach())[::-1],
    ):
        assert 0 < result.count_nonzero() < 64 and torch.equal(result, slope * 3)


@pytest.mark.parametrize("places", [[0, 1, 2], [0, 1], [1, 2], [2, 0, 1], [0, 0, 1]])
def test_an_op_on_a_list_of_one_vectors_elements(places):
    def run(device):
        vector = torch.arange(3.0, device=device)
        elements = [vector[place] for place in places]
        torch._foreach_add_(elements, 1)
        torch._foreach_mul_(elements, torch.tensor(3.0, device=device))
        torch._foreach_add_(elements, list(range(len(places))))
        return vector

    assert_same_on_both(run)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_draws_the_same_dropout(reentrant, wgpu):
    def block(x):
        return F.dropout(F.scaled_dot_product_attention(x, x, x, dropout_p=0.3), 0.5).square()

    found = []
    for run in (block, lambda x: checkpoint(block, x, use_reentrant=reentrant)):
        torch.manual_seed(1)
        x = torch.randn(1, 2, 5, 4, device=wgpu, requires_grad=True)
        run(x).sum().backward()
        found.append(x.grad.cpu())
    assert_close(*found)


def test_saved_tensors_may_wait_on_the_cpu():
    def run(device):
        x = torch.randn(1, 2, 5, 4).to(device).requires_grad_()
        with torch.autograd.graph.save_on_cpu():
            loss = F.scaled_dot_product_attention(x, x, x).square().sum()
        return torch.autograd.grad(loss, x)

    assert_same_on_both(run)


def test_a_write_to_a_saved_tensor_is_noticed(wgpu):
    x = torch.ones(1, 2, 2, device=wgpu, requires_grad=True) * 1
    for result in (x.square(), F.scaled_dot_product_attention(x, x, x)):
        x.detach().add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            result.sum().backward()


class Failing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        raise KeyError("in backward")


def failing_hook(gradient):
    raise KeyboardInterrupt


def test_an_error_in_backward_is_an_exception(wgpu, monkeypatch):
    x = torch.ones(2, device=wgpu, requires_grad=True)
    with pytest.raises(KeyError, match="in backward"):
        Failing.apply(x).sum().backward()
    with pytest.raises(KeyError, match="in backward"):
        checkpoint(Failing.apply, x, use_reentrant=True).sum().backward()
    y = x * 2
    y.register_hook(failing_hook)
    with pytest.raises(KeyboardInterrupt):
        torch.autograd.grad(y.sum(), x)
    loss = x.tanh().sum()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(lg.Tensor, "square", lambda x: 1 / 0)  # in one of our kernels
        loss.backward()
    (x * 3).sum().backward()
    assert x.grad.tolist() == [3, 3]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast(dtype, wgpu):
    model, (x, labels) = small_network().to(wgpu), batch(wgpu)
    exact = F.cross_entropy(model(x), labels)
    with torch.autocast("wgpu", dtype):
        logits = model(x)
        loss = F.cross_entropy(logits, labels)
        assert logits.softmax(1).dtype is torch.float32 and (x @ x.T).dtype is dtype
    loss.backward()
    assert (logits.dtype, loss.dtype, model[0].weight.grad.dtype) == (dtype, torch.float32, torch.float32)
    assert 0 < abs(loss.item() - exact.item()) < 0.02


@pytest.mark.parametrize("fused", [False, True])
def test_a_grad_scaler_skips_the_steps_that_overflow(fused):
    def train(device):
        model = nn.Linear(4, 3).to(device)
        optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
        scaler, scales = torch.amp.GradScaler(device.type, growth_interval=2), []
        for factor in (1, 1, 1e38, 1):
            x, labels = batch(device)
            optimizer.zero_grad()
            scaler.scale(F.cross_entropy(model(x), labels) * factor).backward()
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        assert scales == [2**16, 2**17, 2**16, 2**16]
        return model.state_dict()

    assert_same_on_both(train)


def draws(device, generator=None):
    options = {"device": device, "generator": generator}
    blank = torch.empty(8, device=device)
    return [
        torch.rand(8, **options),
        torch.randn(8, **options),
        torch.randint(5, 1000, (8,), **options),
        torch.randperm(20, **options),
        torch.bernoulli(torch.full((40,), 0.5, device=device), generator=generator),
        torch.multinomial(torch.ones(99, device=device), 8, generator=generator),
        torch.normal(torch.zeros(8, device=device), 2.0, generator=generator),
        blank.clone().exponential_(generator=generator),
        blank.clone().random_(1000, generator=generator),
        blank.long().random_(generator=generator),
        blank.new_empty(40).bernoulli_(0.5, generator=generator),
        nn.init.trunc_normal_(blank, generator=generator),
    ]


@pytest.mark.parametrize("own", [False, True], ids=["default", "own"])
def test_seeds_and_generators(own, wgpu):
    generator = torch.Generator(wgpu) if own else None
    assert not own or (isinstance(generator, torch.Generator) and generator.device == wgpu)

    def seeded(seed):
        (generator or torch).manual_seed(seed)
        return [x.tolist() for x in draws(wgpu, generator)]

    first, again, other = seeded(1), seeded(1), seeded(2)
    assert first == again and all(a != b for a, b in zip(first, other, strict=True))
    get, put = (
        (generator.get_state, generator.set_state) if own else (torch.wgpu.get_rng_state, torch.wgpu.set_rng_state)
    )
    state, following = get(), draws(wgpu, generator)[0].tolist()
    put(state)
    assert draws(wgpu, generator)[0].tolist() == following != other[0]


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: F.dropout(x + 1, 0.3),
        lambda x: F.dropout2d(x.view(1, -1, 1, 1) + 1, 0.3),
        lambda x: x.uniform_(-1, 3),
        lambda x: x.normal_(2, 3),
        lambda x: torch.normal(1.0, x + 2),
        lambda x: x.log_normal_(0, 0.5),
        lambda x: x.geometric_(0.4),
        lambda x: x.random_(-3, 4),
        lambda x: x.bool().random_().float(),
        lambda x: x.half().random_().float() / 2048,
        lambda x: torch.multinomial(x.new_tensor([1, 0, 3]), len(x), True).float(),
    ],
)
def test_draws_have_the_mean_and_the_spread_of_the_cpus(draw):
    assert_same_on_both(lambda device: torch.std_mean(draw(torch.zeros(100_000, device=device))), 0.02)


def test_generators_of_the_cpu_are_as_before():
    generator = torch.Generator().manual_seed(3)
    assert type(generator) is type(torch.default_generator) and isinstance(torch.default_generator, torch.Generator)
    assert pickle.loads(pickle.dumps(generator)).initial_seed() == 3


@pytest.mark.filterwarnings("ignore:.*so it runs on the CPU")  # gamma functions and Cholesky factors do
@pytest.mark.parametrize(
    "make_distribution",
    [
        lambda p: distributions.Normal(p, p),
        lambda p: distributions.Categorical(logits=p),
        lambda p: distributions.Bernoulli(p),
        lambda p: distributions.Uniform(-p, 2 * p),
        lambda p: distributions.Exponential(p),
        lambda p: distributions.Laplace(p, p),
        lambda p: distributions.Beta(p + 1, 2),
        lambda p: distributions.Poisson(p),
        lambda p: distributions.MultivariateNormal(p, p.diag()),
    ],
)
def test_distributions(make_distribution, wgpu):
    parameter = torch.tensor([0.2, 0.5, 0.9], requires_grad=True)
    theirs, ours = make_distribution(parameter), make_distribution(parameter.to(wgpu))
    samples, expected = ours.sample((4000,)), theirs.sample((4000,)).float()
    assert samples.device == wgpu
    assert_close([samples.float().mean(0), samples.float().std(0)], [expected.mean(0), expected.std(0)], 0.12)
    scores = ours.log_prob(samples[:5]), theirs.log_prob(samples[:5].cpu())
    assert_close(*scores)
    assert_close(*[torch.autograd.grad(each.sum(), parameter) for each in scores], 1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool, torch.int16, torch.complex64])
def test_save_load_and_copy_keep_values_and_views(dtype, wgpu):
    base = torch.arange(12).view(3, 4).to(dtype)
    moved = base.to(wgpu)
    state = {"part": moved.t()[1:], "base": moved, "none": moved.new_empty(0)}
    file = io.BytesIO()
    torch.save(state, file)
    loaded = torch.load(io.BytesIO(file.getvalue()))
    on_cpu = torch.load(io.BytesIO(file.getvalue()), map_location="cpu")
    assert on_cpu["part"].is_cpu and on_cpu["part"].tolist() == base.t()[1:].tolist()
    for each in (loaded, copy.deepcopy(state)):
        assert each["base"].device == wgpu and each["base"].tolist() == base.tolist()
        each["part"].zero_()
        assert each["base"].tolist() == torch.cat([base[:, :1], base.new_zeros(3, 3)], 1).tolist()
    assert pickle.loads(pickle.dumps(moved)).tolist() == moved.tolist() == base.tolist()


def test_training_resumes_from_a_file(wgpu, tmp_path):
    def step(model, optimizer):
        optimizer.zero_grad()
        model(torch.eye(4, device=wgpu)).square().sum().backward()
        optimizer.step()

    models = [small_network().to(wgpu) for _ in range(2)]
    optimizers = [torch.optim.Adam(model.parameters()) for model in models]
    step(models[0], optimizers[0])
    torch.save([models[0].state_dict(), optimizers[0].state_dict()], tmp_path / "state.pt")
    for target, state in zip((models[1], optimizers[1]), torch.load(tmp_path / "state.pt", wgpu), strict=True):
        target.load_state_dict(state)
    for pair in zip(models, optimizers, strict=True):
        step(*pair)
    assert_close(models[1].state_dict(), to("cpu", models[0].state_dict()), 0)


def test_tied_weights_stay_tied_through_conversion_and_files(wgpu, tmp_path):
    model, moved = twins(make("llama")[0])
    assert moved.lm_head.weight is moved.model.embed_tokens.weight
    moved.save_pretrained(tmp_path)
    for options in ({}, {"device_map": wgpu, "use_kernels": False}):
        loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **options)
        assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
        assert_close(loaded.state_dict(), model.state_dict(), 0)
    assert moved.half().cpu().lm_head.weight is moved.model.embed_tokens.weight


def test_conversion_changes_the_data_while_a_graph_holds_the_parameter(wgpu):
    layer = nn.Linear(2, 2).to(wgpu)
    weight, output = layer.weight, layer(torch.ones(2, device=wgpu))
    layer.half()
    assert layer.weight is weight and output.grad_fn is not None
    assert lg.from_torch(weight).dtype is lg.float16


def test_trainer_fine_tunes(wgpu, tmp_path, monkeypatch):
    pytest.importorskip("accelerate", reason="transformers' Trainer needs accelerate")
    model, inputs = make("bert")
    rows = [{"input_ids": row, "labels": row} for row in inputs["input_ids"]] * 4
    options = {"max_steps": 6, "learning_rate": 1e-2, "logging_steps": 1, "report_to": [], "disable_tqdm": True}
    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", "wgpu")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # it would take that first
    trainer = transformers.Trainer(model, transformers.TrainingArguments(tmp_path, **options), train_dataset=rows)
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert model.device == wgpu and losses[-1] < losses[0] - 0.3


def test_a_loader_may_pin_its_memory(wgpu):
    loader = torch.utils.data.DataLoader(torch.arange(4), batch_size=2, pin_memory=True)
    assert [x.to(wgpu, non_blocking=True).to("cpu", non_blocking=True).tolist() for x in loader] == [[0, 1], [2, 3]]


def test_nothing_is_imported_or_registered_until_it_is_asked_for():
    program = """if True:
        import sys, lazygrad as lg
        lg.torch_device, lg.from_torch, lg.jit(abs)(lg.ones(1)), lg.export_web
        assert "torch" not in sys.modules
        import torch
        assert not hasattr(torch, "wgpu")
        torch.__version__ = "2.99.0"
        assert lg.torch_device() == lg.torch_device() == torch.device("wgpu:0")
    """
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("tested with PyTorch 2.11 and 2.13, not 2.99.0") == 1
