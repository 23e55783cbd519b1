"""Sizes that change share a plan. The random programs check the values that such plans give, far more widely."""

import re
import warnings

import numpy as np
import pytest
from support.dry_run import LARGE_GPU, dry_device

import lazygrad as lg
from lazygrad import nn
from lazygrad.backends.cuda import driver, nvrtc
from lazygrad.backends.cuda.printer import print_kernel
from lazygrad.capture import kept
from lazygrad.nn import functional as F
from lazygrad.runtime.gpu import families


@pytest.fixture
def dry():
    """A new default device that computes nothing. Its backend lists the `plans` that it has scheduled."""
    lg.set_default_device(device := dry_device())
    return with_plans(device._backend)


def with_plans(backend):
    backend.plans, schedule = [], backend.schedule
    backend.schedule = lambda program: backend.plans.append(schedule(program)) or backend.plans[-1]
    return backend


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places, self.norm = nn.Embedding(50, 32), nn.Embedding(300, 32), nn.LayerNorm(32)
        self.qkv, self.head = nn.Linear(32, 96), nn.Linear(32, 50)

    def forward(self, ids, cache=None):
        start = cache[0].shape[2] if cache else 0
        x = self.words(ids) + self.places.weight[start : start + ids.shape[1]]
        q, k, v = (part.unflatten(-1, (2, 16)).transpose(1, 2) for part in self.qkv(self.norm(x)).chunk(3, -1))
        if cache:
            k, v = cache[:] = lg.cat([cache[0], k], 2), lg.cat([cache[1], v], 2)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=not cache)
        return self.head(x + mixed.transpose(1, 2).flatten(2))


class Recurrent(nn.Module):
    def __init__(self, layer=nn.RNN):
        super().__init__()
        self.words, self.loop, self.head = nn.Embedding(50, 24), layer(24, 24, batch_first=True), nn.Linear(24, 50)

    def forward(self, ids):
        return self.head(self.loop(self.words(ids))[0])


def cnn():
    first = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*first, nn.Conv2d(8, 16, 3, 2, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 50))


def trainer(model):
    lg.realize(*model.parameters())
    optimizer = lg.optim.AdamW(model.parameters())

    def step(x):
        optimizer.zero_grad()
        logits = model(x).flatten(0, -2)
        loss = F.cross_entropy(logits, lg.arange(len(logits)) % 50)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def ids(length, batch=4):
    return lg.tensor(np.random.default_rng(length).integers(0, 50, (batch, length)))


def values(*shape):
    return lg.tensor(np.random.default_rng(shape).integers(-8, 9, shape) / 4, dtype=lg.float32)


def is_general(backend):
    """Whether the last kernel that ran has extents."""
    return "N" in backend.launched[-1]


def compiles_of(step, inputs):
    """Of the first input, and of all."""
    start = lg.stats().compiles
    counts = [(step(x).item(), lg.stats().compiles - start)[1] for x in inputs]
    return counts[0], counts[-1]


@pytest.mark.parametrize("wrap", [lambda step: step, lg.jit], ids=["eager", "jit"])
def test_a_transformer_schedules_three_plans_for_any_lengths(dry, wrap):
    step, lengths = wrap(trainer(Decoder())), np.random.default_rng(0).permutation(range(5, 105, 3)).tolist()
    dry.plans.clear()
    with warnings.catch_warnings(action="error"):
        first, total = compiles_of(step, map(ids, lengths * 2))
    assert len(dry.plans) == 3 and total <= 3 * first  # the first step, the second, and all the rest


def test_odd_and_even_images_share_a_plan(dry):
    step, sizes = trainer(cnn()), np.random.default_rng(0).integers(20, 64, (25, 2)).tolist()
    dry.plans.clear()
    first, total = compiles_of(step, [values(2, 3, *size) for size in sizes])
    assert len(dry.plans) == 3 and total <= 3 * first


def test_a_cache_that_grows_by_cat_keeps_its_kernels_and_mostly_its_memory(dry):
    model, cache = Decoder().requires_grad_(False), [values(1, 2, 3, 16), values(1, 2, 3, 16)]
    lg.realize(*model.parameters())
    dry.plans.clear()
    first, total = compiles_of(lambda token: model(token, cache).sum(), [ids(1, 1)] * 250)
    assert len(dry.plans) <= 3 and total <= 2 * first and len(dry.pool._all) < 250
    assert any(name.startswith("matvec") for name in dry.launched[-6:])


def test_a_recurrent_layer_is_scheduled_for_each_length_and_soon_compiles_nothing(dry):
    step = trainer(Recurrent())
    first, total = compiles_of(step, map(ids, [9, 14, 11, 15, 10]))
    assert total <= 3 * first and compiles_of(step, map(ids, [13, 17, 19]))[1] == 0


def test_a_pass_that_is_long_enough_for_a_survey_keeps_its_mean_in_its_plan(dry):
    model = Recurrent(nn.LSTM).requires_grad_(False)
    lg.realize(*model.parameters())
    compiles_of(lambda x: model(x).mean(), map(ids, [41, 45, 43]))
    assert compiles_of(lambda x: model(x).mean(), map(ids, [47, 42, 46]))[1] == 0
    assert not any(name.startswith("div_1") for name in dry.launched)


def test_sizes_that_keep_coming_get_a_static_plan_and_each_waits_longer(dry):
    def runs_until_static(length):
        for count in range(1, 100):
            values(length, 8).softmax(1).realize()
            if not is_general(dry):
                return count

    assert [runs_until_static(length) for length in (5, 6, 7, 6)] == [1, families.IN_A_ROW, 2 * families.IN_A_ROW, 1]


def test_so_do_a_few_that_take_turns_under_jit(dry, capsys):
    function, inputs = lg.jit(lambda x: print(len(x)) or x.softmax(1)), [values(n, 8) for n in (5, 6, 7)]
    general = [[(function(x), is_general(dry))[1] for x in inputs] for _ in range(3 * families.OFTEN)]
    assert general[0] == general[families.OFTEN - 1] == [False, True, True] and general[-1] == [False] * 3
    assert capsys.readouterr().out.split() == ["5", "6", "7"]


def test_sizes_that_follow_some_that_stayed_are_static_at_once(dry):
    for length in (5, 6, 7):
        for _ in range(families.IN_A_ROW):
            values(length, 8).softmax(1).realize()
            assert not is_general(dry)


def test_calls_that_are_replayed_together_count_as_runs(dry):
    for length in (5, 6):
        state = values(length)
        lg.replay(lg.jit(lambda state=state: state.mul_(2).sum()), 2 * families.IN_A_ROW + 1)
    assert not any("N" in name for name in dry.launched)


def test_a_second_model_of_the_same_form_keeps_its_width_fixed(dry):
    for width in (8, 12):
        for length in range(5, 10 + families.IN_A_ROW):
            values(length, width).softmax(1).realize()
        assert dry.launched[-1] == f"max_sum_Nx{width}"


def test_a_sum_that_outgrows_its_split_gets_a_new_one(dry):
    def kernels(side):
        dry.launched.clear()
        lg.zeros(side, side + 1).realize().sum().realize()
        return [name for name in dry.launched if name.startswith("sum")]

    assert [kernels(side) for side in (20, 30, 100)][1:] == [["sum_1xN"]] * 2
    assert len(kernels(1000)) == 2


def test_explain_shows_the_plan_that_runs(dry):
    for length in (5, 6, 7, 5, 2000, *[9] * 20):
        y = values(length, 8).softmax(1)
        names = [kernel.name for kernel in lg.explain(y).kernels]
        y.realize()
        assert names == dry.launched[-1:]


def test_jit_keeps_a_bounded_number_of_sizes_and_does_not_thrash(dry, monkeypatch, capsys):
    monkeypatch.setattr(kept, "MAX_SIZES", 70)
    function, inputs = lg.jit(lambda x: print(len(x)) or x * 2), [values(length) for length in range(2, 102)]
    for _ in range(3):
        for x in inputs:
            function(x)
        recorded = list(map(int, capsys.readouterr().out.split()))
    assert recorded == list(range(73, 102))  # the first has a static plan, and the next 70 are kept


def test_jit_still_warns_of_a_number_that_changes_beside_the_sizes(dry):
    function = lg.jit(lambda x, factor: x * factor)
    with pytest.warns(UserWarning, match="times in a row"):
        for i in range(30):
            function(values(5 + i % 7), i)


def test_a_small_result_does_not_keep_the_memory_of_a_large_one(dry):
    for length in (900, 1000, 10):
        x, y = values(length, 64), None
        before, y = lg.stats().bytes_live, x.flip(0).realize()
    assert is_general(dry) and lg.stats().bytes_live - before <= 4 * y.nbytes


def test_memory_that_only_larger_sizes_needed_is_given_up_when_there_is_none(dry):
    def run(length):
        values(length, 64).cumsum(1).cumsum(1).sum(1).realize()

    run(900), run(1000)
    dry.release_memory()
    dry.room = 100_000
    run(50)
    assert is_general(dry)


def test_a_tensor_that_outgrows_the_device_raises_as_at_a_fixed_size(dry):
    for length in (5, 6):
        lg.zeros(length, 1 << 20).realize()
    with pytest.raises(RuntimeError, match=r"shape \(2000, 1048576\) needs 8,388,608,000 bytes"):
        lg.zeros(2000, 1 << 20).realize()


def test_values_at_the_bounds_and_beyond(gpu):
    lg.set_default_device(gpu)
    for length in (30, 50, 2, 1024, 1025, 1, 0, 3):
        x = values(3, length)
        centered, expected = x - x.mean(1, keepdim=True), x.numpy()
        expected = expected - expected.sum(1, keepdims=True) / max(length, 1)
        np.testing.assert_allclose(lg.cat([centered, x[:, :1]], 1)[:, :length].numpy(), expected, atol=1e-6)


def test_a_bad_index_names_the_true_size_and_the_profile_the_true_work(gpu):
    lg.set_default_device(gpu)
    index = (lg.tensor([3, 9]) + 1).realize()
    for length in (23, 14, 11):
        x = values(length, 4)
        with lg.profile() as profile:
            y = x[index].realize()
        np.testing.assert_array_equal(y.numpy(), x.numpy()[[4, 10]])
    assert profile.kernels[0].bytes == x.nbytes + index.nbytes + y.nbytes + 16
    with pytest.raises(IndexError, match="index 10 is out of range for a dimension of size 10"):
        values(10, 4)[index].numpy()


@pytest.mark.long
@pytest.mark.parametrize("make", [Decoder, Recurrent, cnn])
def test_training_matches_numpy(gpu, make):
    def losses(device):
        lg.set_default_device(device)
        lg.manual_seed(0)
        step = trainer(make())
        sizes = [(17, 22), (12, 9), (21, 14), (8, 11), (10, 16), (13, 13)]
        return [step(values(2, 3, *size) if make is cnn else ids(size[0], size[1] // 4)).item() for size in sizes]

    np.testing.assert_allclose(losses(gpu), losses("numpy"), atol=1e-4)


@pytest.mark.long
@pytest.mark.parametrize("mixed", [False, True])
def test_kernels_with_extents_compile_as_cuda(mixed):
    try:
        nvrtc.version()
    except RuntimeError as error:
        pytest.skip(f"no NVRTC: {error}")
    limits = driver.compiler_limits(90, 132, 227 << 10) if mixed else LARGE_GPU
    lg.set_default_device(device := dry_device(limits))
    backend, step = with_plans(device._backend), trainer(Decoder())
    backend.source = print_kernel
    for length in (41, 50, 37):
        with lg.autocast(device.type, lg.bfloat16, enabled=mixed):
            step(ids(length))
    kernels = {
        re.sub(r"\d", "", each.kernel.name): each.kernel for each in backend.plans[-1].launches if each.kernel.sizes
    }
    assert len(kernels) > 10 and any("multiply_bf16" in print_kernel(each) for each in kernels.values()) == mixed
    for kernel in kernels.values():
        assert nvrtc.compile_source(kernel.name, print_kernel(kernel), 90).startswith(b"\x7fELF")
