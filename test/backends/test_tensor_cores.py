"""Products and attention on 16-bit floats, on each kind of tensor core, against exact results and the numpy backend."""

from dataclasses import replace

import numpy as np
import pytest
from support.dry_run import LARGE_GPU
from support.fast_math_device import fast_math_device, find_clang

import lazygrad as lg
import lazygrad.nn.functional as F
from lazygrad.backends import dawn
from lazygrad.backends.wgpu import open_variant
from lazygrad.codegen.target import MatrixUnit
from lazygrad.schedule import tiles

MATRIX_TILES = [*(tile for tile in tiles.TILES if tile.matrix_threads), *tiles.OPAQUE_TILES]
# A software driver's fragments are 8 x 8, which would hide a mix-up of m, n and k. So the host stands in for these.
UNITS = {
    "NVIDIA's": MatrixUnit(16, 16, 16, 32),
    "Intel's": MatrixUnit(8, 16, 16, 16),
    "AMD's": MatrixUnit(16, 16, 16, 64),
    "lopsided": MatrixUnit(16, 8, 32, 32),
}
CORES = [
    "cuda",
    pytest.param("dawn", marks=pytest.mark.dawn),
    pytest.param("dawn unrolled", marks=[pytest.mark.dawn, pytest.mark.slow]),
    *(pytest.param(name, marks=pytest.mark.slow) for name in UNITS),
]


def emulated(unit, folder):
    if find_clang() is None:
        pytest.skip("no clang 16 or later")
    return fast_math_device(folder, limits=replace(LARGE_GPU, subgroup=unit.threads, matrix_unit=unit))


@pytest.fixture(params=CORES)
def cores(request, tmp_path):
    """Makes a device with tensor cores the default, and gives its backend."""
    name = request.param
    if name in UNITS:
        device = emulated(UNITS[name], tmp_path)
    else:
        request.getfixturevalue("card" if name == "cuda" else "dawn")
        device = open_variant(library=dawn.library(), unroll=True, units=128) if name == "dawn unrolled" else name
    lg.set_default_device(device)
    backend = lg.get_default_device()._backend
    if not backend.limits.has_tensor_cores_for(lg.float16):
        pytest.skip(f"{backend.info.name} has no tensor cores")
    return backend


def usual_dtype():
    return lg.bfloat16 if lg.get_default_device().type == "cuda" else lg.float16


def whole(seed, *shape):
    """Small integers, whose products and sums are exact in any order."""
    return np.random.default_rng(seed).integers(-4, 5, shape).astype(np.float32)


def narrow(array, dtype=None, transposed=False):
    if transposed:
        return narrow(array.swapaxes(-1, -2).copy(), dtype).mT
    return lg.tensor(array, dtype=dtype or usual_dtype())


def uses_tensor_cores(kernel):
    return any(word in kernel.source for word in ("multiply_", "wgmma", "subgroupMatrixMultiply"))


def assert_exact(result, expected):
    assert any(uses_tensor_cores(kernel) for kernel in lg.explain(result).kernels), "no tensor cores were used"
    np.testing.assert_array_equal(result.numpy(), expected)


@pytest.mark.parametrize("layout", ["nn", "nt", "tn", "tt"])
@pytest.mark.parametrize(("m", "n", "k"), [(136, 72, 200), (37, 131, 75)])
def test_product_in_each_layout(cores, m, n, k, layout):
    a, b = whole(0, 2, m, k), whole(1, 2, k, n)
    dtype = lg.float16 if layout == "nt" else usual_dtype()
    x, y = narrow(a, dtype, layout[0] == "t"), narrow(b, dtype, layout[1] == "t")
    assert_exact(x.float() @ y.float(), a @ b)


@pytest.mark.parametrize("layout", ["nn", "nt", "tn", "tt"])
@pytest.mark.parametrize("tile", MATRIX_TILES, ids=lambda tile: "x".join(map(str, (*tile[:3], tile.matrix_threads))))
def test_each_tile_with_a_split_sum(cores, monkeypatch, tile, layout):
    tile = tile._replace(unit=cores.limits.matrix_unit)
    problem = tiles.Problem((1, 144, 264, 840), (True, True), lg.float16)
    if tile not in [tiling.tile for tiling in tiles.candidates(problem, cores.limits)]:
        pytest.skip(f"{cores.info.name} cannot run this tile")
    monkeypatch.setattr(cores, "choose_tiling", lambda problem: tiles.Tiling(tile, 3))
    cores.forget_plans()
    a, b = whole(2, 144, 840), whole(3, 840, 264)  # each part is 288 long, and so ends inside a step of 64
    dtype = lg.float16 if layout == "tt" else usual_dtype()
    assert_exact(narrow(a, dtype, layout[0] == "t").float() @ narrow(b, dtype, layout[1] == "t").float(), a @ b)
    cores.forget_plans()


def test_rows_of_an_odd_length_are_copied_to_aligned_ones(cores):
    a, b, c = whole(4, 264, 257), whole(5, 257, 256), whole(6, 264, 256)
    x = narrow(a).float()
    assert_exact(x @ narrow(b).float(), a @ b)
    assert_exact(x.T @ narrow(c).float(), a.T @ c)


def test_what_lies_beside_a_slice_is_not_read(cores):
    a, b = whole(7, 72, 80), whole(8, 80, 72)
    a[:, 75:] = b[75:] = np.nan
    left, right = narrow(a).split(75, 1)[0], narrow(b).split(75, 0)[0]
    assert_exact(left.float() @ right.float(), a[:, :75] @ b[:75])


def test_a_convolution_and_its_epilogue(cores):
    image, filters, bias = whole(9, 2, 5, 9, 11), whole(10, 24, 5, 3, 3), whole(11, 24)
    expected = F.conv2d(
        *(lg.tensor(x, dtype=usual_dtype(), device="numpy") for x in (image, filters, bias)), padding=1
    ).relu()
    assert_exact(F.conv2d(*map(narrow, (image, filters, bias)), padding=1).relu(), expected.numpy())


def test_a_convolutions_gradients(cores):
    def run(device):
        arrays = whole(13, 2, 20, 6, 7), whole(14, 24, 20, 3, 3) / 4, whole(15, 2, 24, 6, 7) / 4
        image, filters, given = (lg.tensor(x, dtype=lg.float16, device=device, requires_grad=True) for x in arrays)
        return lg.autograd.grad(F.conv2d(image, filters, padding=1), (image, filters), given.detach())

    results = run(lg.get_default_device())
    assert sum(map(uses_tensor_cores, lg.explain(*results).kernels)) == 2
    lg.realize(*results)
    for result, expected in zip(results, run("numpy"), strict=True):
        np.testing.assert_array_equal(result.numpy(), expected.numpy())


def test_a_weight_is_unpacked_as_it_is_loaded(cores):
    x, levels, scales = whole(16, 40, 256), whole(17, 520, 8, 32).astype(np.int8), whole(18, 520, 8, 1) / 4
    weight = (lg.tensor(levels).half() * narrow(scales, lg.float16)).flatten(1)
    result = F.linear(narrow(x, lg.float16).float(), weight.float())
    assert len(lg.explain(result).kernels) == 1
    assert_exact(result, x @ (levels * scales).reshape(520, 256).T)


def test_inf_and_nan_reach_only_their_own_results(cores):
    a, b = whole(19, 40, 43), whole(20, 43, 35) % 3 + 1
    a[3, 42], a[39, 0], b[5, 34] = np.inf, -np.inf, np.nan
    with np.errstate(invalid="ignore"):
        assert_exact(narrow(a).float() @ narrow(b).float(), np.einsum("ik,kj", a, b))


def test_halves_are_stored_one_by_one_beside_others(cores):
    a, b, target = whole(21, 37, 24), whole(22, 24, 35), narrow(np.ones((37, 38)), lg.float16)
    target[:, 1:36] = narrow(a, lg.float16) @ narrow(b, lg.float16)
    assert not any("atomic<" in kernel.source for kernel in lg.explain(target).kernels)
    assert_exact(target, np.pad(a @ b, [(0, 0), (1, 2)], constant_values=1))


def test_float32_is_never_rounded(cores):
    a = whole(12, 128, 128) + 2**-12
    result = narrow(a, lg.float32) @ lg.eye(128)
    np.testing.assert_array_equal(result.numpy(), a)


ATTENTION = {
    "causal": ((1, 2, 150, 64), (1, 2, 150, 64), 64, {"is_causal": True}),
    "odd widths": ((2, 1, 33, 21), (2, 1, 70, 21), 10, {}),
    "wide, shared heads": ((1, 2, 70, 128), (1, 1, 45, 128), 96, {"enable_gqa": True}),
    "dropout": ((1, 1, 40, 32), (1, 1, 40, 32), 32, {"dropout_p": 0.25, "is_causal": True}),
    "key length": ((1, 1, 20, 16), (1, 1, 200, 16), 16, {"key_length": 77, "is_causal": True}),
    "mask": ((1, 2, 24, 16), (1, 2, 31, 16), 16, {"attn_mask": True}),
}


def check_attention(case):
    q_shape, k_shape, width, options = ATTENTION[case]
    dtype, tolerance = (lg.float16, 1.5e-3)
    if usual_dtype() is lg.bfloat16 and case in ("causal", "dropout"):
        dtype, tolerance = lg.bfloat16, 1e-2
    rng = np.random.default_rng(0)
    shapes = q_shape, k_shape, (*k_shape[:3], width), (*q_shape[:3], width)
    arrays = [lg.tensor(rng.standard_normal(shape), dtype=dtype, device="numpy").float().numpy() for shape in shapes]
    for unread in arrays[1:3]:
        unread[:, :, options.get("key_length", k_shape[2]) :] = np.nan
    mask = (rng.random((q_shape[2], k_shape[2])) < 0.7) & (np.arange(q_shape[2])[:, None] != 3)  # one query is blind

    def run(device, dtype):
        lg.manual_seed(0)
        *operands, weights = [lg.tensor(array, dtype=dtype, device=device, requires_grad=True) for array in arrays]
        given = options | ({"attn_mask": lg.tensor(mask, device=device)} if "attn_mask" in options else {})
        out = F.scaled_dot_product_attention(*operands, **given)
        return [out, *lg.autograd.grad(out, operands, weights.detach())]

    results = run(lg.get_default_device(), dtype)
    kernels = [kernel for kernel in lg.explain(*results).kernels if kernel.name.startswith("attention")]
    assert len(kernels) == 3 and all(map(uses_tensor_cores, kernels))
    for result, reference in zip(results, run("numpy", lg.float32), strict=True):
        ours, expected = result.float().numpy(), reference.numpy()
        assert result.dtype is dtype
        assert np.abs(ours - expected).max() <= tolerance * np.abs(expected).max()


@pytest.mark.parametrize("case", ATTENTION)
def test_attention_and_its_gradients(cores, case):
    check_attention(case)


@pytest.mark.parametrize("rise", [0.1, 0.45, 3.0])
def test_attention_whose_scores_keep_rising(cores, rise):
    """For some queries, by so much from key to key: sums are rescaled seldom, at every other step, or at each."""
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal((1, 1, rows, 48)).astype(np.float16) for rows in (40, 130, 130))
    q[..., 0], k[..., 0] = np.where(np.arange(40) % 7 == 3, 48**0.5, 0), rise * np.arange(130)
    result = F.scaled_dot_product_attention(*map(lg.tensor, (q, k, v)))
    assert all(map(uses_tensor_cores, lg.explain(result).kernels))
    expected = F.scaled_dot_product_attention(*(lg.tensor(each, device="numpy").float() for each in (q, k, v))).numpy()
    assert np.abs(result.numpy() - expected).max() <= 1.5e-3 * np.abs(expected).max()


def test_attention_with_one_tensor_as_all_three_operands(cores):
    x = np.random.default_rng(0).standard_normal((1, 1, 70, 32)).astype(np.float16)
    ours, theirs = lg.tensor(x), lg.tensor(x, device="numpy").float()
    result = F.scaled_dot_product_attention(ours, ours, ours)
    assert all(map(uses_tensor_cores, lg.explain(result).kernels))
    expected = F.scaled_dot_product_attention(theirs, theirs, theirs).numpy()
    assert np.abs(result.numpy() - expected).max() <= 1.5e-3 * np.abs(expected).max()


def test_float32_does_not_get_the_kernel_of_stored_widened_operands(cores):
    widened = [narrow(whole(seed, 1, 1, 24, 16)).float() for seed in range(3)]
    lg.realize(*widened, F.scaled_dot_product_attention(*widened))
    plain = [lg.tensor(whole(seed, 1, 1, 24, 16)) for seed in range(3)]
    assert not any(map(uses_tensor_cores, lg.explain(F.scaled_dot_product_attention(*plain)).kernels))


def test_an_overflow_inside_attentions_gradient_is_not_hidden(cores):
    """A loss scaler can only back off if it sees one. Each score's gradient is about 4e6 here, and `dq` is near 0."""
    q, k = (lg.zeros(1, 1, 8, 16, dtype=lg.float16, requires_grad=True) for _ in range(2))
    v = narrow(np.tile(np.float32([[1000], [-1000]]), (1, 1, 4, 16)), lg.float16)
    out = F.scaled_dot_product_attention(q, k, v)
    (dq,) = lg.autograd.grad(out, [q], lg.full_like(out, 2000))
    assert not dq.isfinite().any()


def test_fragments_that_are_not_square(tmp_path):
    """The least that the slow tests do on the host, so that every run has some of it."""
    lg.set_default_device(emulated(UNITS["lopsided"], tmp_path))
    a, b = whole(0, 70, 75), whole(1, 75, 40)
    assert_exact(narrow(a).float() @ narrow(b).float(), a @ b)
    check_attention("odd widths")
