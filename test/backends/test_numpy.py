"""What the numpy backend keeps, overwrites and counts."""

import tracemalloc

import numpy as np
import pytest

from lazygrad.graph import build
from lazygrad.graph.build import Span
from lazygrad.graph.program import linearize
from lazygrad.ops import dtypes
from lazygrad.ops.primitives import Op
from lazygrad.runtime import compute as runtime
from lazygrad.runtime.devices import Device, reset_peak_memory_stats, stats

pytestmark = pytest.mark.filterwarnings("error")
NUMPY = Device("numpy")


def ones(*shape):
    return runtime.upload(np.ones(shape), dtypes.float32, NUMPY)


def get(node):
    return runtime.download(node, NUMPY)


def total(x):
    return build.reduce("sum", x, tuple(range(len(x.shape))))


def plus_one(x):
    return build.binary(Op.ADD, x, build.scalar(1, dtypes.float32))


def test_a_held_and_shared_product_is_never_stored():
    terms = build.binary(Op.MUL, ones(300, 1, 300), ones(1, 300, 300))
    results = [build.reduce("sum", terms, (axis,)) for axis in range(3)]
    tracemalloc.start()
    runtime.compute(results, NUMPY)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < terms.nbytes / 20
    assert terms.op is Op.MUL
    assert all((get(result) == 300).all() for result in results)


def test_summing_an_operand_first_does_not_hide_nan():
    a = runtime.upload(np.array([[2.0], [-1.0]]), dtypes.float32, NUMPY)
    b = runtime.upload(np.array([[np.inf, 1.0]]), dtypes.float32, NUMPY)
    np.testing.assert_array_equal(get(build.reduce("sum", build.binary(Op.MUL, a, b), (0,))), [[np.nan, 1]])


def test_long_sums_lose_nothing():
    column = build.expand(ones(1, 2), (20_000_000, 2))
    np.testing.assert_array_equal(get(build.reduce("sum", column, (0,))), [[2e7, 2e7]])


def test_a_product_behind_a_held_view_is_kept():
    product = build.reduce("sum", build.binary(Op.MUL, ones(4, 1, 3), ones(1, 5, 3)), (2,))
    view = build.permute(build.reshape(product, (4, 5)), (1, 0))
    del product
    assert get(total(view)) == 60
    launches = stats(NUMPY).launches
    assert (get(view) == 3).all()
    assert stats(NUMPY).launches == launches


def test_a_held_broadcast_is_not_kept():
    differences = plus_one(build.binary(Op.SUB, ones(200, 1), ones(1, 200)))
    assert get(total(differences)) == 40_000
    assert differences.op is Op.ADD


@pytest.mark.parametrize("advance", [plus_one, lambda x: build.flip(x, (0,))])
def test_a_chain_that_is_only_read_through_other_values_stays_short(advance):
    x = build.expand(build.const(0, dtypes.float32), (8,))
    for _ in range(200):
        x = advance(x)
        get(total(x))
        assert x.depth < 40


def test_an_unshared_slice_update_is_in_place():
    x = ones(100, 100)
    memory = x.payload.array
    x = build.update(x, plus_one(ones(1, 100)), [Span(0, 7, 1)])
    assert NUMPY._backend.executable(linearize([x])[0]).overwrites == (0,)
    assert get(x).sum() == 10_100
    assert np.shares_memory(x.payload.array, memory)


def test_a_failed_check_undoes_earlier_writes():
    x = ones(4)
    buffer = x.payload
    x = build.update(x, plus_one(ones(1)), [Span(0, 0, 1)])
    x = build.scatter(x, build.iota(2), ones(2), 0, "add")
    x = build.gather(x, build.check(build.iota(5), 0, 4), 0)
    assert NUMPY._backend.executable(linearize([x])[0]).overwrites == (0,)
    with pytest.raises(IndexError, match="index 4 is out of range"):
        get(x)
    assert buffer.array.tolist() == [1, 1, 1, 1]


def test_a_held_buffer_is_not_overwritten():
    x = ones(4)
    y = build.update(x, plus_one(ones(1)), [Span(0, 0, 1)])
    assert get(y).tolist() == [2, 1, 1, 1]
    assert get(x).tolist() == [1, 1, 1, 1]


def test_outputs_share_no_memory():
    x = ones(4, 4)
    y = plus_one(x)
    nodes = [y, build.store(y), build.bitcast(y, dtypes.int32), build.store(x), build.slice_(x, [Span(0, 1, 2)])]
    runtime.compute(nodes, NUMPY)
    arrays = [node.payload.array for node in (x, *nodes)]
    assert not any(np.shares_memory(a, b) for i, a in enumerate(arrays) for b in arrays[:i])


def test_memory_is_counted_and_reused():
    live = stats(NUMPY).bytes_live
    x = ones(1000)
    for _ in range(2):  # the first run of a plan measures it, and later ones replay
        reset_peak_memory_stats(NUMPY)
        result = get(total(plus_one(plus_one(plus_one(x)))))  # outside the assert, which would hold each step
        assert result == 4000
        assert stats(NUMPY).bytes_peak - live == 4000 + 4000 + 4
    del x
    assert stats(NUMPY).bytes_live == live


def test_overflow_gives_no_warning():
    huge = build.binary(Op.MUL, ones(2), build.scalar(1e300, dtypes.float32))
    assert np.isnan(get(build.binary(Op.SUB, huge, build.const(1e300, dtypes.float32)))).all()
