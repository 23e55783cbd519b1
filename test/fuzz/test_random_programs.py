"""Random programs of views, reductions, products, indexing, writes, gradients, `jit` and reads at random points.

PyTorch checks the front end and the numpy backend, and numpy checks the fused kernels. For more programs than the
suite runs: `pytest test/fuzz --seeds 1000:2000 -k wgpu`. A failure prints a short script that shows it.
"""

import functools

import pytest

import lazygrad as lg
from fuzz import running
from fuzz.running import Side
from fuzz.statements import generate
from lazygrad.backends import wgpu

NUMPY = Side(lg, "numpy", "'numpy'")
VARIANTS = {
    "default": {},
    "browser": {"limits": "browser"},
    "checked": {"trusted": False},
    "windows": {"limits": {"max-storage-buffer-binding-size": 1 << 16}},  # larger tensors are bound in pieces
    "hardware": {"unroll": True, "units": 128},  # the kernel shapes of a large GPU, on whatever adapter there is
}
# The software GPU spends about half a second compiling each program, so each variant gets a few of its own.
QUICK_SEEDS = {
    "torch": range(300),
    "other": range(60),
    "default": range(30),
    "browser": range(30, 50),
    "checked": range(50, 58),
    "windows": range(58, 70),
    "hardware": range(70, 78),
}


def pytest_generate_tests(metafunc):
    chosen = metafunc.config.getoption("--seeds")

    def seeds(name):
        start, _, stop = (chosen or "").partition(":")
        return range(int(start), int(stop or int(start) + 1)) if chosen else QUICK_SEEDS[name]

    if "variant" in metafunc.fixturenames:
        metafunc.parametrize(("variant", "seed"), [(variant, seed) for variant in VARIANTS for seed in seeds(variant)])
    elif "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", seeds("other" if "other_device" in metafunc.fixturenames else "torch"))


@functools.cache
def wgpu_side(variant):
    options = VARIANTS[variant]
    arguments = ", ".join(f"{name}={value!r}" for name, value in options.items())
    return (
        Side(lg, wgpu.open_variant(**options), f"open_variant({arguments})") if options else Side(lg, "wgpu", "'wgpu'")
    )


def check(statements, side, reference):
    if found := running.difference(statements, side, reference):
        pytest.fail(running.script(*running.shrink(statements, found, side, reference), side), pytrace=False)


def test_numpy_against_pytorch(torch, seed):
    check(generate(seed), NUMPY, Side(torch))


def test_wgpu_against_numpy(adapter, variant, seed):
    check(generate(seed), wgpu_side(variant), NUMPY)


def test_other_backend_against_numpy(other_device, seed):
    check(generate(seed), Side(lg, other_device, repr(other_device)), NUMPY)


def test_a_fault_is_found_and_shrunk_to_a_script(torch, monkeypatch, capsys):
    monkeypatch.setattr(lg.Tensor, "flip", lambda x, axis: x.clone())
    statements = ["a = data((3,), 'int32', 1)", "b = a + 1", "read(b)", "c = a.flip(0)", "del b", "read(c)", "read(a)"]
    with pytest.raises(pytest.fail.Exception) as failure:
        check(statements, NUMPY, Side(torch))
    script = failure.value.msg
    assert "a = data((3,), 'int32', 1)\nc = a.flip(0)\nread(c)  # 2 of 3 differ" in script
    exec(script, {})
    assert capsys.readouterr().out.startswith("tensor([")
