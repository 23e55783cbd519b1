"""Inputs on which lazy and WebGPU tensor libraries have given wrong answers, each with its right one."""

import math

import numpy as np
import pytest
import safetensors.numpy
from support.against_torch import table

import lazygrad as lg
import lazygrad.nn.functional as F
from lazygrad.tensor.evaluation import MAX_DEPTH

inf, nan = math.inf, math.nan
pytestmark = pytest.mark.usefixtures("device")


def close(tensor, expected, tolerance=1e-6):
    np.testing.assert_allclose(tensor.float().numpy(), expected, rtol=tolerance, atol=tolerance)


def gradient(function, *values):
    x = lg.tensor(values, requires_grad=True)
    function(x).sum().backward()
    return x.grad


def test_functions_do_not_overflow_inside():
    close(lg.tensor([-1000.0, 50, 100]).tanh(), [-1, 1, 1])
    close(F.gelu(lg.tensor([12.0, -12, 1e4]), approximate="tanh"), [12, 0, 1e4])
    close(F.softplus(lg.tensor([20.0, 100, -100])), [20, 100, 0])
    close(lg.tensor([-200.0, 200]).sigmoid(), [0, 1])
    close(F.silu(lg.tensor([-200.0, 200])), [0, 200])


def test_gradients_do_not_overflow_inside():
    close(gradient(lg.sigmoid, -200.0, 200.0), [0, 0])
    close(gradient(lambda x: x**2.0, 0.0, -3.0), [0, -6])
    close(gradient(F.softplus, -200.0, 200.0), [0, 1])
    close(gradient(F.silu, -200.0, 200.0), [0, 1])
    close(gradient(lambda x: F.gelu(x, approximate="tanh"), -200.0, 200.0), [0, 1])
    close(gradient(lg.norm, 0.0, 0.0), [0, 0])


def test_pow():
    close(lg.tensor([-2.0, -3.0, 0.0]) ** lg.tensor([2.0, 3.0, 0.0]), [4, -27, 1])
    close(lg.tensor([0.0]) ** 0.0, [1])
    close(lg.tensor([-2.0]) ** 5, [-32])


def test_softmax_gives_zeros_where_masked():
    masked = lg.ones(3).masked_fill(lg.tensor([False, True, False]), -inf)
    assert masked.softmax(0).tolist() == [0.5, 0, 0.5]


def test_nan_spreads():
    x = lg.tensor([1, nan, 3])
    assert math.isnan(x.max()) and math.isnan(x.min())
    assert (x.argmax().item(), x.argmin().item()) == (1, 1)
    close(x.relu(), [1, nan, 3])
    close(x.clamp(0, 2), [1, nan, 2])
    assert (x != x).tolist() == [False, True, False]


def test_gather_does_not_touch_other_elements():
    assert lg.tensor([inf, 2, nan])[lg.tensor([1, 1])].tolist() == [2, 2]


def test_half_precision_is_computed_in_float32():
    x = lg.tensor([[800.0, -800, 790, -810]])
    close(F.layer_norm(x.half(), (4,)), F.layer_norm(x, (4,)).numpy(), 1e-3)
    close(lg.ones(70_000, dtype=lg.bfloat16).sum(), 70_000, 4e-3)
    close(lg.ones(70_000, dtype=lg.float16).mean(), 1)


@pytest.mark.parametrize("dtype", [lg.float16, lg.bfloat16])
def test_16_bit_floats_hold_every_byte_and_round_wider_integers(dtype):
    for values, byte in ((range(256), lg.uint8), (range(-128, 128), lg.int8)):
        assert lg.tensor(list(values), dtype=byte).to(dtype).float().tolist() == list(values)
    assert lg.tensor([2049], dtype=lg.int32).to(dtype).float().item() == 2048


def test_long_sums():
    close(lg.ones(20_000_000, 2).mean(0), [1, 1])


def test_ties_and_start_values():
    assert lg.tensor([1, 3, 3, 2]).argmax().item() == 1
    assert lg.tensor([-1e5, -2e5]).max().item() == -1e5
    assert lg.tensor([-inf, -inf]).argmax().item() == 0


@pytest.mark.parametrize("dtype", [lg.int32, lg.int64])
def test_integer_division(dtype):
    a, b = lg.tensor([[110, 7, -7, 2**31 - 1], [55, -2, 2, 1]], dtype=dtype)
    assert (a // b).tolist() == [2, -4, -4, 2**31 - 1]
    assert (lg.tensor([-1, 7], dtype=dtype) % lg.tensor([768, -2], dtype=dtype)).tolist() == [767, -1]


def test_narrow_integers_compare_with_the_number_as_given():
    assert (lg.tensor([0, 255], dtype=lg.uint8) < 256).tolist() == [True, True]


@pytest.mark.parametrize(
    "snippet",
    table("""
    lg.tensor([2**63])    lg.tensor(2**70)    lg.tensor([2**63, -1])    lg.arange(3) + 2**63    lg.arange(3) ** 2**70
    lg.tensor(array, dtype=lg.int32)    lg.arange(2).int() * array[1]    lg.randint(2**63 + 1, (2,))
    lg.linspace(0, 2**63, 2, dtype=lg.int64)    lg.logspace(0, 19, 2, dtype=lg.int64)    lg.ByteTensor([1]).clamp(300)
    lg.randperm(300, dtype=lg.uint8)    lg.randint(5, (2,), dtype=lg.bool)
    """),
)
def test_an_input_integer_that_does_not_fit_raises(snippet):
    array = np.array([7, 2**31], np.uint32)
    with pytest.raises(OverflowError, match="does not fit"):
        eval(snippet, {"lg": lg, "array": array})


def test_a_large_uint32_is_kept_where_it_fits():
    large = lg.tensor(np.array([7, 2**32 - 1], np.uint32))
    assert (large.tolist(), large[:1].long().tolist(), large.float().tolist()) == ([7, 2**32 - 1], [7], [7, 2**32])
    for index in ((large * 1)[1], large // 8 * 8):  # as int32 these would count from the end
        with pytest.raises(IndexError):
            lg.arange(9)[index].tolist()


def test_literals_are_exact():
    x = np.linspace(-5, 5, 11, dtype=np.float32)
    np.testing.assert_array_equal((lg.tensor(x) * (1 / 3)).numpy(), x * np.float32(1 / 3))
    np.testing.assert_array_equal((lg.tensor(x) - (-1.0)).numpy(), x + 1)


def test_padding_is_not_computed_on():
    assert F.pad(lg.tensor([0.0]).exp(), (0, 1)).tolist() == [1, 0]
    assert F.pad(lg.tensor([0.0]), (0, 1)).exp().tolist() == [1, 1]


def test_views_under_fusion():
    x = np.arange(8, dtype=np.float32).reshape(1, 2, 4) ** 2
    variance, mean = lg.var_mean(lg.tensor(x).transpose(1, 2), -1)
    close(mean, x.mean(1))
    close(variance, x.var(1, ddof=1))
    assert lg.from_numpy(x[0].T[::-2]).tolist() == x[0].T[::-2].tolist()


def test_the_same_graph_with_other_dtypes_offsets_and_aliases():
    for dtype in (lg.float32, lg.int32, lg.float16):
        x, y = lg.arange(12, dtype=dtype).realize(), (lg.arange(12, dtype=dtype) * 2).realize()
        for start in (0, 1, 4):
            values = range(start, start + 4)
            assert (x[start : start + 4] + x[start : start + 4]).tolist() == [2 * n for n in values]
            assert (x[start : start + 4] + y[start : start + 4]).tolist() == [3 * n for n in values]


def test_more_workgroups_than_one_axis_holds():
    rng = np.random.default_rng(0)
    a, b = rng.random((500, 500, 4, 5), np.float32), rng.random((500, 500, 5, 6), np.float32)
    assert np.abs((lg.tensor(a) @ lg.tensor(b)).numpy() - a @ b).max() < 1e-5
    assert np.array_equal((lg.arange(20_000_000, dtype=lg.int32) + 1).numpy(), np.arange(1, 20_000_001, dtype=np.int32))


def test_more_tensors_than_a_kernel_can_bind():
    tensors = [lg.tensor([float(n), 1]) for n in range(60)]
    assert sum(tensors).tolist() == [1770, 60]
    assert lg.cat(tensors).tolist() == [value for n in range(60) for value in (n, 1)]


def test_a_table_larger_than_one_binding():
    rows = np.arange(50257, dtype=np.float32)
    weight = (lg.tensor(rows)[:, None] + lg.zeros(768)).realize().requires_grad_()
    looked_up = F.embedding(lg.tensor([50256, 3, 50256]), weight)
    close(looked_up[:, -1], [50256, 3, 50256])
    scores = F.linear(lg.ones(768), weight)
    close(scores, rows * 768, 1e-5)
    (looked_up.sum() + scores.sum()).backward()
    with lg.no_grad():
        weight -= weight.grad
    close(weight.realize()[[3, 4, 50256], -1], [1, 3, 50253])


def test_more_elements_than_32_bits_can_number():
    huge, last = lg.arange(2**16).expand(2**16, -1), lg.tensor([-1, -2])
    for make in (lambda: lg.arange(2**31), lambda: lg.rand(huge.shape), lambda: huge[last, last], huge.argmax):
        with pytest.raises(RuntimeError, match="32 bits"):
            make()


def test_a_result_too_large_for_a_kernel_is_refused_before_any_allocation(device):
    if device == "numpy":
        assert lg.arange(2**16)[:, None].expand(-1, 2**16)[-1, -2:].tolist() == [2**16 - 1] * 2
        return
    column = lg.arange(2**16)[:, None].realize()
    before = lg.stats().bytes_live
    with pytest.raises((RuntimeError, MemoryError)):
        (column + column.T).realize()
    assert lg.stats().bytes_live == before


def test_empty_and_odd_sizes():
    assert lg.ones(0, 2).sum(0).tolist() == [0, 0]
    assert lg.tensor([True, False, True]).tolist() == [True, False, True]
    assert lg.tensor([1.5, -2, 3], dtype=lg.float16).tolist() == [1.5, -2, 3]


def test_a_bad_index_raises_and_touches_nothing():
    weight = lg.ones(4, 4).realize()
    for bad in (
        lambda: weight[0, 4],
        lambda: F.embedding(lg.tensor([1, 4]), weight),
        lambda: weight[lg.tensor([-5, 0])],
    ):
        with pytest.raises(IndexError, match="out of range"):
            bad()
    computed = lg.tensor([0, 3]) + 1
    for bad in (lambda: F.embedding(computed, weight), lambda: weight[computed[1]], lambda: weight[:, computed]):
        with pytest.raises(IndexError):
            bad().tolist()
    assert weight.tolist() == [[1] * 4] * 4


def test_a_result_keeps_the_values_that_it_was_made_from():
    x = lg.tensor([1, 2])
    result = x + 10
    x[:1] = 9
    assert (x.tolist(), result.tolist()) == ([9, 2], [11, 12])


def test_writes_show_through_views():
    x = lg.zeros(2, 2)
    first, data = x[:1], x.data
    x += 1
    x[0][1] = 5
    data.mul_(2)
    assert (x.tolist(), first.tolist()) == ([[2, 10], [2, 2]], [[2, 10]])


def test_writes_show_through_a_state_dict_and_data():
    model = lg.nn.Linear(2, 1)
    model.state_dict()["weight"].copy_(lg.tensor([[1.0, 2]]))
    model.weight.data.mul_(2)
    assert model.weight.tolist() == [[2, 4]]


def test_tied_weights_are_updated_once_and_stored_once(tmp_path):
    weight, path = lg.nn.Parameter(lg.ones(2)), tmp_path / "tied.safetensors"
    weight.sum().backward()
    lg.optim.SGD([weight, weight], lr=0.25).step()
    lg.save({"a": weight, "b": weight}, path)
    loaded = lg.load(path)
    loaded["a"].detach().mul_(2)
    assert (list(safetensors.numpy.load_file(path)), loaded["b"].tolist()) == (["a"], [1.5, 1.5])


@pytest.mark.parametrize(
    "step",
    [
        lambda x: x[1:],
        lambda x: x[:, 1::2, :-1],
        lambda x: x.swapaxes(0, 1).swapaxes(1, 2),
        lambda x: x.reshape(-1, 40),
    ],
    ids=["slice", "stride", "permute", "reshape"],
)
def test_views_of_views_do_not_pile_up(step):
    array = np.arange(40 * 5 * 40).reshape(40, 5, 40)
    whole = lg.tensor(array)
    ours, theirs = whole, array
    for _ in range(5):
        ours = ours.T.T
    for count in range(31):
        if count < 2 or theirs.shape[1] > 1:
            ours, theirs = step(ours), step(theirs)
    assert len(ours._views) < 15
    ours *= -1
    theirs *= -1
    assert (ours.tolist(), whole.tolist()) == (theirs.tolist(), array.tolist())


@pytest.mark.parametrize("dtype", [lg.float16, lg.bool, lg.uint8], ids=str)
def test_a_write_leaves_packed_neighbours(dtype):
    x = lg.ones(5, dtype=dtype).realize()
    x[1:4] = 0
    assert x.tolist() == [1, 0, 0, 0, 1]


def test_numpy_on_the_left():
    close(gradient(lambda x: np.float32(2) * x + np.array([3, 4], np.float32) * x, 1.0, 1.0), [5, 6])


def test_equal_constants_do_not_alias():
    a, b = lg.zeros(1), lg.zeros(1)
    a[0] = 2
    assert (a.tolist(), b.tolist()) == ([2], [0])


def test_overlapping_writes():
    x = lg.tensor([1, 2, 3, 4])
    x[1:] = x[:-1].clone()
    assert x.tolist() == [1, 1, 2, 3]
    x += x.flip(0)
    assert x.tolist() == [4, 3, 3, 4]
    square = lg.tensor([[1, 2], [3, 4]])
    assert square.copy_(square.T.clone()).tolist() == [[1, 3], [2, 4]]


def test_random_numbers_do_not_depend_on_the_order_of_reads():
    lg.manual_seed(0)
    in_order = lg.rand(4).tolist(), lg.rand(4).tolist()
    lg.manual_seed(0)
    a, b = lg.rand(4), lg.rand(4)
    assert b.tolist() == in_order[1] != in_order[0] == a.tolist()


def test_stacking_thousands_of_tensors():
    assert lg.stack([lg.tensor(n) for n in range(6000)]).tolist() == list(range(6000))


def test_a_long_chain():
    x = lg.zeros(2)
    for _ in range(100_000):
        x = x + 1
    assert x._node().depth <= MAX_DEPTH
    assert x.tolist() == [100_000] * 2


def test_backward_through_a_long_chain():
    y = x = lg.ones(2, requires_grad=True)
    for _ in range(5000):
        y = y + x
    y.sum().backward()
    assert x.grad.tolist() == [5001] * 2


def test_memory_stays_flat():
    weight, used = lg.ones(64, requires_grad=True), []
    for _ in range(60):
        (weight * weight).sum().backward()
        with lg.no_grad():
            weight.sub_(weight.grad, alpha=1e-3).realize()
        weight.grad = None
        used.append(lg.stats().bytes_live)
    assert max(used[30:]) <= max(used[:30])


def test_memory_stays_flat_for_ten_thousand_steps():
    weight, used = lg.ones(4, requires_grad=True), []
    optimizer = lg.optim.SGD([weight], lr=2**-10)

    @lg.jit
    def step():
        weight.sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(10):
        for _ in range(1000):
            step()
        used.append(lg.stats().bytes_live)
    assert max(used) == used[0] and weight.tolist() == [1 - 10_000 / 1024] * 4


def test_the_gradient_of_a_product_needs_only_operand_sized_memory(device):
    n = 2048 if device == "numpy" else 256
    a, b = lg.rand(n, n).realize().requires_grad_(), lg.rand(n, n).realize().requires_grad_()
    lg.reset_peak_memory_stats()
    before = lg.stats().bytes_live
    (a @ b).square().sum().backward()
    lg.realize(a.grad, b.grad)
    assert lg.stats().bytes_peak - before <= 8 * a.nbytes


def test_an_ignored_row_does_not_count():
    close(F.cross_entropy(lg.tensor([[0.0, 0], [5, nan]]), lg.tensor([0, -100])), 0.693147)


def test_a_row_as_long_as_a_vocabulary():
    x = np.random.default_rng(0).random(50257, np.float32)
    np.testing.assert_array_equal(lg.tensor(x).argsort().numpy(), np.argsort(x, kind="stable"))
    np.testing.assert_array_equal(lg.tensor(x).topk(40).values.numpy(), np.sort(x)[::-1][:40])
    close(lg.tensor(x).cumsum(0), np.cumsum(x, dtype=np.float64), 1e-5)


@pytest.mark.parametrize("shape", [(), (1,)])
def test_an_unread_running_total_does_not_hold_every_batch(shape):
    batch, total, before, most = np.ones((256, 256), np.float32), lg.zeros(shape), lg.stats().bytes_live, 0
    for _ in range(100):
        total += lg.tensor(batch).mean()
        most = max(most, lg.stats().bytes_live - before)
    assert total.item() == 100 and most < 20 * batch.nbytes
