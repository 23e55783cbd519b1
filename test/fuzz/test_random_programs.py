"""Random programs of views, reductions, products, indexing, writes, gradients, `jit` and reads at random points.

PyTorch checks the front end and the numpy backend, and numpy checks the fused kernels. A failure prints a short script
that shows it. `--seeds START:STOP` chooses other programs, and `python -m fuzz` runs thousands.
"""

import pytest

import lazygrad as lg
from fuzz import sides
from fuzz.flavours import FIRST_OF_HALVES, FIRST_RESIZED
from lazygrad.codegen.builder import Builder
from lazygrad.graph.cache import BoundedCache
from lazygrad.schedule import plan

# The software GPU spends most of a second compiling each program, so each variant gets a few of its own.
QUICK_SEEDS = {
    "numpy": range(320),
    "other": [*range(40), *range(FIRST_OF_HALVES, FIRST_OF_HALVES + 24), *range(FIRST_RESIZED + 3, FIRST_RESIZED + 9)],
    "wgpu": range(24),
    "browser": range(24, 40),
    "checked": range(40, 48),
    "segments": range(48, 56),
    "hardware": range(56, 64),
    "crowded": range(64, 72),
}


def pytest_generate_tests(metafunc):
    chosen = metafunc.config.getoption("--seeds")

    def seeds(name):
        return sides.seed_range(chosen) if chosen else QUICK_SEEDS[name]

    if "variant" in metafunc.fixturenames:
        pairs = [(variant, seed) for variant in ("wgpu", *sides.VARIANTS) for seed in seeds(variant)]
        metafunc.parametrize(("variant", "seed"), pairs)
    elif "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", seeds("other" if "other_device" in metafunc.fixturenames else "numpy"))


def check(name, seed):
    if script := sides.check(name, seed):
        pytest.fail(script, pytrace=False)


def test_numpy_against_pytorch(torch, seed):
    check("numpy", seed)


def test_wgpu_against_numpy(adapter, variant, seed):
    check(variant, seed)


@pytest.mark.long
@pytest.mark.parametrize("number", range(22))
def test_other_sizes_against_numpy(adapter, number):
    check("fenced", FIRST_RESIZED + number)


def test_a_fence_sees_a_stray_load(adapter, monkeypatch):
    device = sides.side_named("fenced", 0).device
    monkeypatch.setattr(Builder, "clamp", lambda code, expr, count: expr)
    monkeypatch.setattr(plan, "_kernels", BoundedCache(1000))
    with pytest.raises(IndexError):
        (lg.tensor([1.0, 2.0, 3.0], device=device) * 2).numpy()
    device._backend.forget_plans()


def test_other_backend_against_numpy(other_device, seed):
    check(other_device, seed)
