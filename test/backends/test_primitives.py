"""Each primitive op against its contract, on every backend, with graphs built by hand."""

import math

import numpy as np
import pytest

from lazygrad.graph import build
from lazygrad.graph.build import Span
from lazygrad.ops import dtypes
from lazygrad.ops.primitives import Op, Window
from lazygrad.runtime.compute import download, upload
from lazygrad.runtime.devices import get_default_device

pytestmark = [pytest.mark.usefixtures("device"), pytest.mark.filterwarnings("error")]
inf, nan = math.inf, math.nan
equal = np.testing.assert_array_equal


def put(values, dtype=dtypes.float32):
    return upload(np.array(values), dtype, get_default_device())


def ints(values):
    return put(values, dtypes.int32)


def get(node):
    return download(node, get_default_device())


def normal(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(np.float32)


def test_erf_is_accurate_near_zero_and_saturates():
    x = np.concatenate([np.linspace(-6, 6, 2001), np.logspace(-20, 0, 200)]).astype(np.float32)
    np.testing.assert_allclose(get(build.unary(Op.ERF, put(x))), [math.erf(v) for v in x], rtol=1e-6)
    equal(get(build.unary(Op.ERF, put([-inf, -1e30, 10, inf, nan]))), [-1, -1, 1, 1, nan])


def test_integer_division_truncates_and_survives_zero():
    a, b = [7, -7, 7, -7, 5, 2**31 - 1], [2, 2, -2, -2, 0, 3]
    equal(get(build.binary(Op.DIV, ints(a), ints(b))), [3, -3, -3, 3, 0, 715827882])
    equal(get(build.binary(Op.REM, ints(a), ints(b))), [1, -1, 1, -1, 0, 1])


def test_shift_counts_are_taken_modulo_32():
    equal(get(build.binary(Op.SHL, ints([1, 1, -1]), ints([33, 31, 32]))), [2, -(2**31), -1])
    equal(get(build.binary(Op.SHR, ints([8, -8]), ints([34, 1]))), [2, -4])


def test_narrow_types_wrap_and_round():
    equal(get(build.binary(Op.ADD, put([200, 1, 2], dtypes.uint8), put([100, 2, 3], dtypes.uint8))), [44, 3, 5])
    total = get(build.binary(Op.ADD, put([256, 1, 3], dtypes.bfloat16), put([1, 1, 0.5], dtypes.bfloat16)))
    equal(total.astype(np.float32), [256, 2, 3.5])


def test_random_is_threefry():
    zero = build.scalar(0, dtypes.uint32)
    bits = get(build.random_bits((70_000,), zero, zero))
    assert bits[0] == 0x6B200159  # the known answer published with Random123
    assert len(set(bits.tolist())) > 69_990


def test_nan_wins_in_reductions():
    x = [[1, nan, 3, nan], [1, 3, 3, 2]]
    equal(get(build.reduce("max", put(x), (1,))), [[nan], [3]])
    equal(get(build.reduce("argmax", put(x), (1,))), [[1], [1]])
    equal(get(build.reduce("argmin", put(x), (0, 1))), [[1]])


def test_sort_is_stable_with_nan_largest():
    x = [2, nan, 0.0, -inf, 2, -0.0, -nan, inf, -1]
    equal(get(build.argsort(put(x), False, 9)), [3, 8, 2, 5, 0, 4, 7, 1, 6])
    equal(get(build.argsort(put(x), True, 7)), [1, 6, 7, 0, 4, 2, 5])
    equal(get(build.argsort(put([2**32 - 1, 0, 2**31], dtypes.uint32), True, 3)), [0, 2, 1])
    equal(get(build.argsort(ints([0, -(2**31), 2**31 - 1]), True, 3)), [2, 0, 1])


def test_scan_of_a_broadcast():
    equal(get(build.scan(Op.ADD, build.expand(ints([[1], [2]]), (2, 3)))), [[1, 2, 3], [2, 4, 6]])
    equal(get(build.scan(Op.MUL, put([2, 3, 4]))), [2, 6, 24])


@pytest.mark.parametrize("shape", [(6, 4), (2, 12), (2, 3, 2, 2), (24,)])
def test_reshape_of_a_broadcast(shape):
    x = normal(2, 1, 4)
    equal(get(build.reshape(build.expand(put(x), (2, 3, 4)), shape)), np.broadcast_to(x, (2, 3, 4)).reshape(shape))


def test_slices_flips_and_windows():
    x = normal(5, 12)
    view = build.window(build.flip(build.slice_(put(x), [Span(0, 1, 2, 3)]), (1,)), Window(1, 3, 2, 2))
    equal(get(view), np.lib.stride_tricks.sliding_window_view(x[1::3, ::-1], 5, 1)[:, ::2, ::2])


def test_update_from_an_overlapping_slice_of_itself():
    x = put(np.arange(10))
    x = build.update(x, build.slice_(x, [Span(0, 0, 5)]), [Span(0, 1, 5, 2)])
    equal(get(x), [0, 0, 2, 1, 4, 2, 6, 3, 8, 4])


def test_gather_of_rows_and_of_elements():
    x = normal(4, 3)
    equal(get(build.gather(put(x), ints([[3], [0], [3]]), 0)), x[[3, 0, 3]])
    equal(get(build.gather(put(x), ints([[2], [0], [1], [1]]), 1))[:, 0], x[range(4), [2, 0, 1, 1]])


def test_scatter_with_repeated_indices():
    value = [[1, 2], [3, 4], [5, 6]]
    rows, elements = [[1], [0], [1]], [[1, 0], [1, 1], [0, 1]]
    equal(get(build.scatter(put(np.ones((2, 2))), ints(rows), put(value), 0, "set")), [[3, 4], [5, 6]])
    equal(get(build.scatter(put(np.ones((2, 2))), ints(rows), put(value), 0, "add")), [[4, 5], [7, 9]])
    equal(get(build.scatter(put(np.ones((2, 2))), ints(elements), put(value), 0, "set")), [[5, 2], [3, 6]])
    equal(get(build.scatter(put(np.ones((2, 2))), ints(elements), put(value), 0, "add")), [[6, 3], [5, 11]])


@pytest.mark.parametrize(
    ("a", "b", "axes"),
    [
        ((5, 1, 7), (1, 3, 7), (2,)),
        ((1, 7, 3), (5, 7, 1), (1,)),
        ((4, 2, 1, 3, 5), (1, 2, 6, 3, 5), (1, 4)),
        ((9, 5), (5,), (1,)),
        ((4, 1, 3), (1, 5, 3), (0, 2)),
        ((4, 1), (1, 5), (0, 1)),
        ((2, 1, 20_000), (1, 3, 20_000), (2,)),
    ],
)
def test_products(a, b, axes):
    a, b = normal(*a), normal(*b)
    expected = (a.astype(np.float64) * b).sum(axes, keepdims=True)
    result = get(build.reduce("sum", build.binary(Op.MUL, put(a), put(b)), axes))
    np.testing.assert_allclose(result, expected, atol=1e-5 * np.abs(expected).max())


def test_convolution_as_a_product_of_windows():
    image, kernel = normal(2, 3, 9, 8), normal(4, 3, 3, 2)
    patches = build.window(build.window(put(image), Window(2, 3, 2)), Window(3, 2))
    terms = build.binary(Op.MUL, build.reshape(patches, (2, 1, 3, 4, 7, 3, 2)), put(kernel[:, :, None, None]))
    windows = np.lib.stride_tricks.sliding_window_view(image, (3, 2), (2, 3))[:, :, ::2]
    result = get(build.reduce("sum", terms, (2, 5, 6))).squeeze()
    np.testing.assert_allclose(result, np.einsum("nchwij,ocij->nohw", windows, kernel), atol=1e-5)


def test_a_failed_check_raises_when_its_result_is_read():
    index = build.check(build.binary(Op.ADD, ints([1, 3]), ints([1, 4])), 0, 4)
    with pytest.raises(IndexError, match="index 7 is out of range for a dimension of size 4"):
        get(build.gather(put([1, 2, 3, 4]), index, 0))


def test_a_held_reader_keeps_the_old_value():
    x = put(np.arange(8))
    old = build.flip(x, (0,))
    x = build.update(x, build.slice_(old, [Span(0, 0, 2)]), [Span(0, 0, 2)])
    equal(get(x), [7, 6, 2, 3, 4, 5, 6, 7])
    equal(get(old), np.arange(8)[::-1])


def test_a_long_run_of_one_index_is_added_accurately():
    count = 100_000  # a running total of these is off by 1.4e-4
    index = build.expand(ints([1]), (count,))
    tenths = build.expand(build.const(0.1, dtypes.float32), (count,))
    zeros = build.expand(build.const(0, dtypes.float32), (2,))
    total = download(build.scatter(zeros, index, tenths, 0, "add"), get_default_device())
    np.testing.assert_allclose(total, [0, count / 10], rtol=2e-5)
