"""The forms that maps, products and sorts take only at some sizes, against numpy."""

import numpy as np
import pytest

import lazygrad as lg
from lazygrad.backends.wgpu import open_variant
from lazygrad.codegen.spec import Tile
from lazygrad.schedule import tiles, transposes


@pytest.mark.parametrize(
    ("shape", "order", "dtype"),
    [((64, 48), (1, 0), np.float32), ((3, 36, 20), (0, 2, 1), np.float16), ((5, 8, 28), (2, 0, 1), np.int64)],
)
def test_a_transposing_map_takes_blocks(device, monkeypatch, shape, order, dtype):
    monkeypatch.setattr(transposes, "LARGE", 1000)
    x = (np.arange(np.prod(shape)) % 1009).astype(dtype).reshape(shape)
    expected = x.transpose(order) - np.arange(shape[order[-1]], dtype=dtype)
    result = lg.tensor(x).permute(order) - lg.tensor(np.arange(shape[order[-1]], dtype=dtype))
    (kernel,) = lg.explain(result).kernels
    if device != "cuda" and dtype is np.float32:
        assert kernel.source.count("= in0[") == kernel.source.count("out0[") == 4
    np.testing.assert_array_equal(result.numpy(), expected)


@pytest.mark.parametrize(
    ("shape", "k", "dtype"),
    [((7, 83), 5, np.float32), ((3, 5000), 16, np.float32), ((130, 16), 1, np.int32), ((2, 3, 700), 9, np.int64)],
)
def test_a_few_of_the_best_are_picked_in_a_stable_order(device, shape, k, dtype):
    x = np.random.default_rng(0).integers(-3, 4, shape).astype(dtype)
    worst = np.nan if dtype is np.float32 else np.iinfo(dtype).max  # its key is that of the padding
    x.reshape(-1, shape[-1])[0, 2:] = worst
    _, indices = lg.tensor(x).topk(k, largest=False)
    np.testing.assert_array_equal(indices.numpy(), x.argsort(-1, kind="stable")[..., :k])


@pytest.mark.parametrize("options", [{"units": 1, "unroll": True}, {"limits": "browser", "trusted": False}])
def test_a_thread_merges_several_elements(adapter, options):
    """Three blocks, so that the last run has no partner, and many ties."""
    x = np.random.default_rng(0).integers(0, 500, (3, 4500)).astype(np.float32)
    indices = lg.tensor(x, device=open_variant(**options)).argsort(-1, descending=True)
    np.testing.assert_array_equal(indices.numpy(), (-x).argsort(-1, kind="stable"))


@pytest.mark.parametrize(
    ("layout", "dtype", "parts"), [("nt", lg.float16, 1), ("tn", lg.bfloat16, 2), ("sliced", lg.float16, 1)]
)
def test_a_tiled_product_fetches_16_bit_operands_in_words(adapter, monkeypatch, layout, dtype, parts):
    """No tile is full. The slice is not aligned, and so is fetched element by element."""
    lg.set_default_device("wgpu")
    backend = lg.get_default_device()._backend
    monkeypatch.setattr(backend, "choose_tiling", lambda _: tiles.Tiling(Tile(64, 64, 16, 8, 8), parts))
    a, b = (np.random.default_rng(rows).integers(-1, 2, (rows, 56)).astype(np.float32) for rows in (72, 40))
    stored = {
        "nt": lambda x: lg.tensor(x, dtype=dtype),
        "tn": lambda x: lg.tensor(x.T.copy(), dtype=dtype).T,
        "sliced": lambda x: lg.tensor(np.pad(x, ((0, 0), (4, 4))), dtype=dtype)[:, 4:-4],
    }[layout]
    result = stored(a) @ stored(b).T
    assert ("in0: array<vec4<u32>>" in lg.explain(result).kernels[0].source) == (layout != "sliced")
    np.testing.assert_array_equal(result.float().numpy(), a @ b.T)
