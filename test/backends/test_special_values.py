"""Arithmetic at zeros, infinities, NaN and the ends of each range, and expressions that a compiler would simplify.

Each check runs on every backend, and all of them once more under clang's fast math, which stands in for Metal's.
"""

import math

import ml_dtypes
import numpy as np
import pytest
from support.fast_math_device import fast_math_device, find_clang

import lazygrad as lg
from lazygrad.nn import functional as F

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
inf, nan = math.inf, math.nan
equal = np.testing.assert_array_equal

SMALL = [0, 1e-37, 1e-30, 1e-7, 1e-3, 0.3, 0.35, 0.5, 0.7, 0.99999994, 1, 1.0000001, 1.5, 2, 2.5, 3, 9, 31, 33, 55]
LARGE = [85, 88.7, 89, 110, 8191, 8192, 65520, 2**23 + 1, 2**24, 2**31, 2e19, 1e30, 8e37, 1e38, 3e38, inf]
VALUES = np.float32([*SMALL, *LARGE, *np.negative([0.0, *SMALL[1:], *LARGE]), nan, nan, nan, nan])
X, Y = (each.ravel() for each in np.meshgrid(VALUES, VALUES))
FLUSHED = 2.4e-38  # GPUs may give 0 for anything this small

# Each function in float64, and its relative error. WGSL lets that of exp grow by two units of rounding with each 1.
UNARY = {
    "exp": (np.exp, 2.2e-5),
    "expm1": (np.expm1, 2.2e-5),
    "log": (np.log, 3e-6),
    "log1p": (np.log1p, 3e-6),
    "sqrt": (np.sqrt, 2e-7),
    "rsqrt": (lambda x: 1 / np.sqrt(x), 3e-7),
    "sin": (np.sin, 1e-5),
    "cos": (np.cos, 1e-5),
    "tanh": (np.tanh, 2e-6),
    "erf": (np.vectorize(math.erf), 1e-6),
    "floor": (np.floor, 0),
    "round": (np.rint, 0),
    "relu": (lambda x: np.maximum(x, 0), 0),
    "nan_to_num": (lambda x: np.nan_to_num(np.float32(x)), 0),
}
BINARY = {
    "div": (np.divide, 4e-7),
    "fmod": (np.fmod, 0),
    "pow": (np.power, 5e-5),
    "atan2": (np.arctan2, 1e-6),
    "maximum": (np.maximum, 0),
    "minimum": (np.minimum, 0),
    "lt": (np.less, 0),
    "le": (np.less_equal, 0),
    "eq": (np.equal, 0),
    "ne": (np.not_equal, 0),
}


def rounding_error(a, b):
    """Knuth's two-sum."""
    total = a + b
    part = total - a
    return (a - (total - part)) + (b - part)


# Each is exact in float32 when its steps are done as written, and is something else in real numbers.
EXPRESSIONS = {
    "(x + y) - y": lambda x, y: (x + y) - y,
    "(x - y) + y": lambda x, y: (x - y) + y,
    "y - (x + y)": lambda x, y: y - (x + y),
    "((x + y) - x) - y": lambda x, y: ((x + y) - x) - y,
    "two-sum": rounding_error,
    "x - x": lambda x, y: x - x,
    "x + -x": lambda x, y: x + -x,
    "x - (x + x)": lambda x, y: x - (x + x),
    "x * y + x * x": lambda x, y: x * y + x * x,
    "x * a zero that follows from comparing": lambda x, y: x * ((y < y) * 2),
    "x * 0": lambda x, y: x * 0,
    "x / x is NaN": lambda x, y: x / x != x / x,
    "overflow is inf": lambda x, y: (lg if isinstance(x, lg.Tensor) else np).isinf(x * y),
}


def assert_close(result, expected, tolerance, name):
    expected = np.float32(expected)
    np.testing.assert_allclose(np.float32(result.numpy()), expected, rtol=tolerance, atol=FLUSHED, err_msg=name)


def check_functions():
    for table, operands in ((UNARY, [VALUES]), (BINARY, [X, Y])):
        tensors = [lg.tensor(each) for each in operands]
        results = {name: getattr(lg, name)(*tensors) for name in table}
        lg.realize(*results.values())
        for name, (function, tolerance) in table.items():
            assert_close(results[name], function(*map(np.float64, operands)), tolerance, name)


def check_expressions():
    for name, expression in EXPRESSIONS.items():
        assert_close(expression(lg.tensor(X), lg.tensor(Y)), expression(X, Y), 0, name)


def check_narrow_floats():
    """Every 16-bit number widens exactly, and every point halfway between two rounds to the even one."""
    for dtype, storage in ((lg.float16, np.float16), (lg.bfloat16, ml_dtypes.bfloat16)):
        wide = np.arange(1 << 16, dtype=np.uint16).view(storage).astype(np.float32)
        assert_close(lg.tensor(wide, dtype=dtype).realize().float(), wide, 0, f"from {dtype}")
        halves = np.float32(np.float64(wide[:-1]) / 2 + wide[1:] / 2)
        points = np.concatenate([halves, np.nextafter(halves, 0), np.nextafter(halves, inf), VALUES])
        assert_close(lg.tensor(points).to(dtype).realize(), points.astype(storage), 0, f"to {dtype}")


def check_masks():
    """-inf and large finite masks, through softmax, the reductions and both forms of attention."""
    x = lg.tensor([[2.0, 50, 2, 1], [1, nan, 3, inf]])
    mask = lg.tensor([False, True, False, True])
    assert_close(x.masked_fill(mask, -inf).softmax(-1), [[0.5, 0, 0.5, 0], [0.11920292, 0, 0.880797, 0]], 2e-6, "-inf")
    assert_close(x[0] * ~mask + (1 - (~mask).float()) * -1e10, [2, -1e10, 2, -1e10], 0, "-1e10")
    assert_close(lg.stack([x.amax(1), x.argmax(1).float(), x.amin(1)]), [[50, nan], [1, 1], [1, nan]], 0, "max")
    q, v = lg.zeros(1, 1, 9, 4).realize(), lg.arange(9.0).view(1, 1, 9, 1).expand(1, 1, 9, 4)
    seen = lg.tensor(np.tri(9, k=-1, dtype=bool))  # the first query sees nothing
    means = np.maximum(np.arange(9) - 1, 0) / 2
    for count in (9, 2):
        result = F.scaled_dot_product_attention(q[:, :, :count], q, v, seen[:count])
        assert_close(result[0, 0, :, 0], means[:count], 1e-6, "attention")


def check_softmax_of_large_products():
    """The product must be rounded before its row's maximum is taken off, not fused with the subtraction."""
    for columns in (3, 9000):
        x = np.random.default_rng(0).random((8, columns), np.float32)
        winners = x == x.max(1, keepdims=True)
        assert_close((lg.tensor(x) * 1e12).softmax(1), winners, 0, "softmax")
        assert_close((lg.tensor(x) * 1e12).log_softmax(1).realize().amax(1), np.zeros(8), 0, "log_softmax")


CHECKS = [check_functions, check_expressions, check_narrow_floats, check_masks, check_softmax_of_large_products]


@pytest.mark.parametrize("check", CHECKS)
def test_floats(check, device):
    check()


@pytest.mark.parametrize("name", ["int32", "uint32", "int8", "uint8"])
def test_integers_wrap_and_divide_at_their_limits(name, device):
    low, high = np.iinfo(name).min, np.iinfo(name).max
    values = np.array([0, 1, 2, 3, 7, 31, -1, -2, -7, low, low + 1, high, high - 1, high // 2 + 1]).astype(name)
    a, b = (each.ravel() for each in np.meshgrid(values, values[1:]))
    a, b = a[b != 0], b[b != 0]
    x, y = lg.tensor(a, dtype=getattr(lg, name)), lg.tensor(b, dtype=getattr(lg, name))

    def everything(a, b):
        return [a + b, a - b, a * b, a // b, a % b, a ^ b, a << (b & 7), a >> (b & 7), a < b, abs(a), -a]

    results = everything(x, y)
    lg.realize(*results)
    for number, (result, expected) in enumerate(zip(results, everything(a, b), strict=True)):
        equal(result.numpy(), expected, err_msg=f"result {number}")


@pytest.mark.parametrize("negated", [lambda x: -x, lambda x: x - (x + x)])
@pytest.mark.parametrize("length", [3, 4, 12])
def test_extremes_of_negated_integers(negated, length, device):
    a = np.random.default_rng(0).integers(-9, 9, (40, length), np.int32)
    x = negated(lg.tensor(a))
    equal(lg.maximum(lg.maximum(x[:, 0], x[:, 1]), x[:, 2]).numpy(), (-a[:, :3]).max(1))
    equal(negated(lg.tensor(a)).amin(1).numpy(), (-a).min(1))
    equal(negated(lg.tensor(a)).amax(1).numpy(), (-a).max(1))


@pytest.fixture
def clang():
    if not find_clang():
        pytest.skip("no clang++ 16 or later, which stands in for Metal's compiler")


@pytest.mark.parametrize("check", CHECKS)
def test_floats_under_fast_math(check, clang, tmp_path):
    lg.set_default_device(fast_math_device(tmp_path))
    check()


def test_fast_math_breaks_kernels_that_are_not_written_for_it(clang, tmp_path):
    lg.set_default_device(fast_math_device(tmp_path, guarded=False))
    large = lg.tensor([1e30, 2.0])
    assert (large * large).isinf().tolist() == [False, False]  # so the stand-in does what Metal is known to do
