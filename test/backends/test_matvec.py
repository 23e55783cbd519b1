"""The matvec skeleton against numpy: each layout, prologue and epilogue, under each kind of limits."""

from dataclasses import replace

import numpy as np
import pytest
from support import few_rows
from support.dry_run import LARGE_GPU
from support.fast_math_device import fast_math_device, find_clang
from support.few_rows import BLOCK

import lazygrad as lg
from lazygrad.backends.wgpu import open_variant
from lazygrad.nn import functional as F

VARIANTS = {
    "as a GPU": {"unroll": True, "units": 128},
    "crowded": {"unroll": True, "units": 1},
    "browser": {"limits": "browser", "trusted": False, "unroll": True},
    "small bindings": {"limits": {"max-storage-buffer-binding-size": 1 << 14}, "unroll": True, "units": 128},
}


class Inputs:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __call__(self, *shape, dtype=lg.float32):
        """Multiples of 1/8, so that products of them are exact in any order."""
        return lg.tensor(self.rng.integers(-8, 9, shape) / 8, dtype=dtype)

    def bytes(self, *shape, dtype):
        return lg.tensor(self.rng.integers(0, 256, shape).astype(np.uint8).view(dtype.name))


def with_infinities(given):
    """Lanes past the end load the last terms again, and must not add them."""
    x, w = given(3, 100).abs() + 1, given(9, 100)
    w[2, -1], x[1, -1] = lg.inf, lg.inf
    return F.linear(x.realize(), w.abs().add(1).realize())


def gated(given):
    x = given(5, 64)
    return F.linear(x, given(50, 64)).relu() * F.linear(x, given(50, 64))


def gated_by_neighbours(given):
    y = F.linear(given(2, 64), given(48, 64))
    return y[:, ::2].relu() * y[:, 1::2], y


def into_caches(given):
    keys, values, at = given(3, 5, 24), given(3, 5, 24), lg.tensor(2)
    q, k, v = F.linear(given(3, 1, 32), given(72, 32), given(72)).split(24, -1)
    keys.narrow(1, at, 1).copy_(k)
    values.narrow(1, at, 1).copy_(v * 2)
    return q + 1, keys, values


def over_the_residual(given):
    """Each sum is written over a residual, and the other section reads the first of those too."""
    x, first, second = given(4, 32), given(4, 40), given(4, 40)
    return F.linear(x, given(40, 32)) + first, F.linear(x, given(40, 32)) + second + first.flip(1)


def from_a_computed_start(given):
    """The row is only a view, but a statistic says where it starts."""
    start = given(1, 40).amax().mul(3).long()
    return F.linear(given(1, 48).narrow(1, start, 40), given(9, 40))


EXACT = {
    "one row": lambda given: F.linear(given(1, 200), given(37, 200)),
    "sixteen rows": lambda given: F.linear(given(16, 132), given(21, 132), given(21)),
    "an odd length": lambda given: F.linear(given(3, 77), given(10, 77)),
    "a long sum": lambda given: F.linear(given(2, 8200), given(3, 8200)),
    "three columns a team, if crowded": lambda given: F.linear(given(8, 1100), given(24, 1100), given(24)),
    "the same, and one over": lambda given: F.linear((x := given(3, 32)) - x.amax(1, True), given(70, 32)),
    "columns contiguous": lambda given: given(7, 100) @ given(100, 72),
    "an odd number of contiguous columns": lambda given: given(1, 33) @ given(33, 70)[:, 1:],
    "few columns": lambda given: given(50, 64) @ given(64, 3) + given(3),
    "a batch": lambda given: given(3, 2, 64) @ given(3, 68, 64).mT,
    "float16": lambda given: F.linear(given(6, 136, dtype=lg.float16), given(20, 136, dtype=lg.float16)),
    "bfloat16 columns": lambda given: given(2, 40, dtype=lg.bfloat16) @ given(40, 48, dtype=lg.bfloat16),
    "float16 weights": lambda given: F.linear(given(3, 1048), given(12, 1048, dtype=lg.float16).float()),
    "a bool matrix": lambda given: F.linear(given(2, 48), (given(12, 48) > 0).realize().float()),
    "8 bits": lambda given: F.linear(
        given(3, 96), few_rows.from_8_bits(given.bytes(10, 3, BLOCK, dtype=lg.int8), given(10, 3))
    ),
    "4 bits": lambda given: F.linear(
        given(2, 160), few_rows.from_4_bits(given.bytes(10, 5, BLOCK // 2, dtype=lg.uint8), given(10, 5))
    ),
    "4 bits, transposed": lambda given: (
        given(2, 20) @ few_rows.from_4_bits_by_shifts(given.bytes(20, 2, BLOCK // 2, dtype=lg.uint8), given(20, 2))
    ),
    "a maximum as the prologue": lambda given: F.linear((x := given(5, 1100)) - x.amax(1, True), given(9, 1100)),
    "a maximum as the start": from_a_computed_start,
    "infinities": with_infinities,
    "gated": gated,
    "gated by neighbours": gated_by_neighbours,
    "into caches": into_caches,
    "over the residual": over_the_residual,
}


def llama_layer(given, batch, dtype, fused, rotate):
    def make(*shape):
        return (given(*shape, dtype=dtype) / 4).realize()

    weights, caches = few_rows.llama_weights(make, 32, 16, 48, fused), [make(batch, 2, 4, 8) for _ in "kv"]
    angles = make(8), make(8)
    return few_rows.llama_layer(make(batch, 1, 32), weights, angles, caches, lg.tensor(2), rotate), *caches


CLOSE = {
    "a layer norm": (1e-5, lambda given: F.linear(F.layer_norm(given(7, 96), (96,), given(96)), given(70, 96))),
    "a softmax": (1e-5, lambda given: given(2, 3, 130).softmax(-1) @ given(2, 130, 40)),
    "a Llama layer": (1e-5, lambda given: llama_layer(given, 3, lg.float32, False, few_rows.rotate_halves)),
    "a fused layer": (2e-3, lambda given: llama_layer(given, 2, lg.float16, True, few_rows.rotate_neighbours)),
}
CASES = {name: (0, case) for name, case in EXACT.items()} | CLOSE


def results(device, case):
    lg.set_default_device(device)
    outputs = case(Inputs())
    outputs = [outputs] if isinstance(outputs, lg.Tensor) else outputs
    kernels = [kernel.name for kernel in lg.explain(*outputs).kernels] if device != "numpy" else []
    lg.realize(*outputs)
    return [output.float().numpy() for output in outputs], kernels


def check(device, name):
    tolerance, case = CASES[name]
    (expected, _), (got, kernels) = results("numpy", case), results(device, case)
    assert any(kernel.startswith("matvec") for kernel in kernels)
    for ours, theirs in zip(got, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance and tolerance * np.abs(theirs).max())


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("name", CASES)
def test_wgpu(adapter, name, variant):
    check(open_variant(**VARIANTS[variant]), name)


@pytest.mark.skipif(not find_clang(), reason="no clang++ 16 or later, to run kernels with a GPU's subgroups")
@pytest.mark.parametrize(("subgroup", "units"), [(32, 132), (64, 1)])
@pytest.mark.parametrize("name", [name for name in CASES if name != "a Llama layer"])
def test_subgroups_as_wide_as_a_gpus(name, subgroup, units, tmp_path):
    check(fast_math_device(tmp_path, limits=replace(LARGE_GPU, subgroup=subgroup, units=units)), name)


@pytest.mark.parametrize("name", CASES)
def test_another_backend(other_device, name):
    check(other_device, name)
