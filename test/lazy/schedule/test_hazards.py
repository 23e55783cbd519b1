"""Small programs that each give a wrong answer if one rule of the scheduler or of a skeleton is left out.

Random programs meet these situations too seldom for the few in the suite. A case's tensors are computed in one plan
once it has returned, so an input that it does not return may be overwritten. All values are exact.
"""

import math

import numpy as np
import pytest
from support.dry_run import dry_device, most_bindings

import lazygrad as lg
from lazygrad.codegen.target import Limits

CASES = []


def case(function):
    CASES.append(function)
    return function


def given(*shape, seed=0):
    return lg.tensor(np.random.default_rng(seed).integers(-9, 10, shape), dtype=lg.float32)


def part(x, start, length):
    """A slice whose start the compiler knows, so that it may fuse with what it is cut from."""
    return x.split([start, length, len(x) - start - length])[1]


# Fusion


@case
def a_reader_of_another_part_than_was_written():
    x = given(4, 8)
    x[1] = given(8, seed=1)
    return x, part(x, 0, 1) + 1


@case
def a_slice_write_into_a_result_of_the_same_kernel():
    x = given(8, 16)
    sums, tops = x.sum(1), x.amax(1)
    sums[2:4] = part(tops, 0, 2)
    return [sums]


@case
def one_row_of_a_reduction_written_into_a_slice():
    x, target = given(12, 4).T, given(3, 5, seed=1)
    target[1, :1] = part(x.sum(1) + 1, 2, 1)
    target[2, :1] = part(given(12, 4, seed=2).sum(0) + 1, 3, 1)
    return [target]


@case
def a_reader_of_a_kernel_and_of_that_kernels_reader():
    sums = given(8, 16).sum(1)
    return [sums - sums.cumsum(0)]


@case
def an_epilogue_that_reads_what_the_prologue_recomputes():
    top = given(1, 64, seed=2).amax(1, keepdim=True)
    return [(given(1, 64) - top) @ given(12, 64, seed=1).T + top]


@case
def split_sums_of_nearly_the_same_length():
    x = given(140_000).abs() + 1
    x.realize()
    return x.sum(), part(x, 0, 139_999).sum()


# Writing over inputs


@case
def an_input_that_is_also_read_elsewhere():
    x = given(4096)
    return [x + x.flip(0)]


@case
def an_operand_that_the_epilogue_reads_too():
    x = given(16, 260)
    return [x + x @ given(260, 260, seed=1)]


@case
def a_value_for_each_row_that_its_columns_read():
    x, offsets = given(4, 2048), given(4, 1, seed=1)
    tops = x.amax(1, keepdim=True)
    return x - tops + offsets, offsets + tops


@case
def two_results_from_one_input():
    x = given(64)
    return x + 1, x * 2


@case
def a_result_that_a_later_kernel_reads_last():
    sums = given(8, 8).cumsum(1)
    return sums, sums + 1


@case
def a_slice_written_from_its_own_tensor():
    x = given(4096)
    x[1:] = x[:-1].clone()
    return [x]


@case
def an_input_that_only_a_view_holds():
    flipped = given(64).flip(0)
    return (flipped.flip(0) + 1).realize(), flipped


@case
def an_input_that_only_an_unsummed_product_holds():
    a = given(8, 8)
    terms = a[:, None] * given(5, 8, seed=1)
    results = terms.sum(2), a + 1
    del a
    lg.realize(*results)
    return *results, terms


# Sharing buffers


@case
def a_buffer_that_outlives_its_first_value():
    early = given(8, 8).cumsum(1)
    early[0] = 1
    return [given(8, 8, seed=1).cumsum(1).cumsum(1).cumsum(1) + early]


@case
def a_large_input_that_is_still_held():
    x = given(512, 512)
    return x.cumsum(1).remainder(3).cumsum(1).realize(), x


@case
def a_value_a_little_larger_than_a_free_buffer():
    total = given(10, 100).cumsum(1).sum()
    return [(given(12, 100, seed=1) + total.sign()).cumsum(1)]


# Cached plans and kernels


@case
def the_same_sum_with_each_input_held():
    def add(keep):
        inputs = [given(40), given(40, seed=1)]
        total, kept = inputs[0] + inputs[1], [inputs[i] for i in keep]
        del inputs
        return total.realize(), *kept

    return *add([]), *add([0]), *add([1]), *add([0, 1])


# Skeletons


@case
def a_split_sum_whose_parts_overhang():
    return [(given(140_001).abs() + 1).sum()]


@case
def the_place_of_the_least_in_a_split_row():
    x = given(140_000).abs()
    x[100_000] = -1
    return [x.realize().argmin()]


@case
def extremes_and_their_places_in_split_rows_with_ties_and_a_nan():
    x = given(3, 33_001)
    x[0, -1], x[1, 20_000], x[1, 30_000] = 10, math.nan, math.nan
    x.realize()
    return [*x.max(1), *x.min(1), x.amax(), (-x).amax(1)]


@case
def an_infinite_last_term_in_a_tile_that_overhangs():
    a, b = given(32, 20).abs() + 1, given(20, 32, seed=1).abs() + 1
    a[3, -1] = b[-1, 5] = math.inf
    return [a.realize() @ b.realize()]


@case
def repeated_indices_in_a_scatter():
    return [given(4).scatter(0, lg.tensor([2, 0, 2, 2, 0]), lg.arange(5.0))]


@case
def ties_in_a_sort_that_merges_runs():
    return [given(5000).argsort(stable=True)]


def results(function, device):
    lg.set_default_device(device)
    tensors = function()
    lg.realize(*tensors)
    return [tensor.numpy() for tensor in tensors]


@pytest.mark.parametrize("function", CASES)
def test_matches_numpy(adapter, function):
    for actual, expected in zip(results(function, "wgpu"), results(function, "numpy"), strict=True):
        np.testing.assert_array_equal(actual, expected)


def test_the_same_ops_on_other_operands_get_another_plan(device):
    """numpy has the same plan cache, so it cannot be the reference here."""
    a, b = lg.tensor([5.0, 7.0]), lg.tensor([1.0, 2.0])
    assert [(a - b).tolist(), (b - a).tolist()] == [[4, 5], [-4, -5]]


def test_results_that_share_an_input_stay_within_the_binding_limit():
    lg.set_default_device(dry_device(Limits()))
    x = given(64)
    kernels = lg.explain(*[x + i for i in range(1, 20)]).kernels
    assert most_bindings(kernels) == Limits().bindings
