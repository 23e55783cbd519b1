"""Convolution, pooling and resizing against PyTorch, and the kernels that they become."""

import random
import re

import numpy as np
import pytest
from support.against_torch import check, check_float64, table

import lazygrad as lg
import lazygrad.nn.functional as F

# `d` has shape (2, 4, 3, 5), `q` (2, 4, 3, 8), `k` (2, 4, 5, 8), `val` (2, 4, 5, 4) and `c` (2, 3, 5).
ON_BOTH = table("""
F.conv2d(k, d[..., :3], v[:2], padding=1)
F.conv2d(k, d.view(4, 2, 3, 5)[..., :3], stride=2, padding=1, groups=2)
F.conv_transpose2d(d, val.view(4, 2, 5, 4)[:, :, :2], v[:2].exp(), 2, (0, 1), 1)
F.conv1d(c, d.view(8, 3, 5)[..., :2], stride=2, dilation=3, padding=2)
F.max_pool2d(k, 3, 2, 1, return_indices=True)    F.max_pool2d(k.half(), 2)
F.avg_pool2d(k, 3, 2, 1, ceil_mode=True, count_include_pad=False)    F.adaptive_avg_pool2d(k, (3, 4))
F.interpolate(d, (4, 9), mode="bilinear")    F.interpolate(d, scale_factor=2)    F.unfold(k, 2, 2, 1, 2)
F.conv3d(k[:, None], d[:, None, :2, :2, :3], v[:2], padding=1)    F.fold(k.view(2, 8, 20), (5, 6), 2)
F.grid_sample(k, d[..., :2])    F.grid_sample(k, d[..., :2], "bicubic", "reflection", True)
""")
EDGES = table("""
F.conv2d(k[0], d)    F.conv2d(k[:0], d)    F.conv2d(k.mT, d.mT, padding="valid")    F.conv2d(k, val, padding="same")
F.conv2d(k, d[..., :2], padding="same", dilation=(1, 3))    F.conv1d(half, half[None, :, :2], half[0, :1].exp())
F.conv1d(i[None], j[None, :, :2])    F.conv1d(a[:, :1], c[..., :1], stride=3, padding=1)
F.conv_transpose1d(a, c.transpose(0, 1), stride=2)    F.conv_transpose2d(d[:0], k.transpose(0, 1))
F.conv_transpose1d(odd[:, None], pos[:1, None, :3], stride=2)    F.conv2d(k, d).relu_()
F.conv2d(a, d)    F.conv2d(k, c)    F.conv2d(d, k)    F.conv2d(k, d, v)    F.conv2d(k, d, groups=3)
F.conv2d(k, d, groups=2)    F.conv2d(k, d, groups=0)    F.conv2d(k, d.half())    F.conv2d(k, d, stride=0)
F.conv2d(k, d, padding=-1)    F.conv2d(k, d, padding=(1, 1, 1))    F.conv2d(k, d, padding="full")
F.conv2d(k, d, stride=2, padding="same")    F.conv2d(k, d, stride=1.5)    F.conv2d(k, None)
F.conv_transpose2d(d, k.transpose(0, 1), output_padding=1)    F.conv_transpose2d(d, k.transpose(0, 1), padding=9)
F.max_pool1d(ties, 2, 1, return_indices=True)    F.max_pool1d(odd, 3, 1, 1, return_indices=True)
F.max_pool2d(d - inf, 3, 1, 1, return_indices=True)    F.max_pool2d(k - inf, 2, 1, 1, 2, return_indices=True)
F.max_pool2d(i8[None], 2, padding=1)    F.max_pool2d(d[:0], 2)    F.max_pool2d(c, (1, 2), [])
F.max_pool2d(a, 2)    F.max_pool2d(d, 4)    F.max_pool2d(d, 2, padding=2)    F.max_pool2d(d, 0)
F.avg_pool2d(d, 2, divisor_override=3)    F.avg_pool2d(d, 2, divisor_override=0)    F.avg_pool1d(half, 3)
F.avg_pool1d(odd, 2, 1)    F.avg_pool2d(d[:0], 2)    F.avg_pool2d(d[..., :0], 1)
F.adaptive_avg_pool2d(d, 1)    F.adaptive_avg_pool2d(k, (None, 2))    F.adaptive_avg_pool2d(c, (7, 2))
F.adaptive_avg_pool1d(odd, 3)    F.adaptive_avg_pool1d(brain, 4)    F.adaptive_avg_pool2d(d, (1, 2, 3))
F.adaptive_max_pool2d(k, 1, True)    F.adaptive_max_pool2d(k, (2, 3), True)    F.adaptive_max_pool1d(ties, 3, True)
F.unfold(c, (1, 2))    F.unfold(k, 3, padding=1)    F.unfold(k, (2, 5), stride=(3, 1))    F.unfold(d, 4)
F.interpolate(u8[None], 7)    F.interpolate(half[None], 7, mode="linear")    F.interpolate(d[:0], 7)
F.interpolate(d[None], (3, 4, 6), mode="trilinear")    F.interpolate(k, (3, 5), mode="area")
F.interpolate(k, (2, 11), mode="bilinear", antialias=True)    F.interpolate(k, (7, 3), mode="bicubic", antialias=True)
F.interpolate(d)    F.interpolate(d, 2, 2)    F.interpolate(d, (2,))    F.interpolate(d, 0)    F.interpolate(a, 2)
F.interpolate(d, 2, mode="linear")    F.interpolate(d, 2, align_corners=True)    F.interpolate(d, 2, antialias=True)
F.interpolate(k.detach(), None, (1.1, 2))    F.interpolate(k.detach(), None, (1.1, 2), "bilinear")
F.batch_norm(d, None, None, w[0, :4], w[1, :4], True) ** 2    F.group_norm(d, 4, w[0, :4], w[1, :4]) ** 2
F.max_pool3d(k, 3, 2, 1, return_indices=True)    F.avg_pool3d(k, 2, 2, 1, True, False)    F.max_pool3d(c, 2)
F.adaptive_max_pool3d(k, (3, 2, 5), True), F.adaptive_avg_pool3d(k, (3, 2, 5))    F.conv3d(k, d)
F.conv_transpose3d(d, val.view(2, 2, 2, 5, 4), v[:2].exp(), 2, (0, 1, 1), 1)    F.fold(k[0].view(8, 20), (5, 6), 2)
F.fold(k.view(2, 8, 20), (5, 5), 2)    F.fold(k.view(2, 10, 16), (5, 5), 2)    F.fold(k, (5, 5), 1)
F.fold(c[:0], (1, 5), 1)
F.max_unpool2d(*F.max_pool2d(k, 2, return_indices=True), 2, output_size=k.shape)
F.max_unpool1d(*F.max_pool1d(c, 3, 1, 1, return_indices=True), 3, 1, 1)    F.max_unpool2d(c, idx, 2)
F.max_unpool3d(*F.max_pool3d(val, 2, (2, 3, 2), return_indices=True), 2, (2, 3, 2))
F.max_unpool2d(a[None], idx[None], 2, output_size=(9, 10))    F.max_unpool2d(a[None], idx[None] + 60, 2)
F.grid_sample(k, d[..., :3])    F.grid_sample(k, d[:1, ..., :2])    F.grid_sample(k, d[..., :2], "linear")
F.grid_sample(k, d[..., :2].double())    F.grid_sample(k[:0], d[:0, ..., :2])    F.grid_sample(k, d[:, :0, :, :2])
F.grid_sample(k[:, None], d[:, None, ..., :3], "bicubic")    F.grid_sample(k.detach() + inf, d.detach()[..., :2] + 9)
F.grid_sample(k, T.stack([ties, ties.flip(1)], -1).expand(2, 3, 5, 2) / 2, "bilinear", "border", True)
F.affine_grid(c[:, :2, :3], (2, 1, 3, 4)), F.affine_grid(c[..., :4], (2, 1, 3, 1, 2), True)
F.affine_grid(c, (2, 1, 3, 4))
F.pixel_shuffle(d, 2)    F.pixel_shuffle(d, 3)    F.pixel_unshuffle(k[:, :, :4], 2)    F.pixel_unshuffle(k, 2)
""")


@pytest.mark.parametrize("snippet", ON_BOTH)
def test_on_each_backend(device, reference, snippet):
    assert check(reference, snippet)


@pytest.mark.parametrize("snippet", ON_BOTH + EDGES)
def test_edges_errors_and_second_derivatives(torch, snippet):
    check(torch, snippet, order=1 if "F.max_pool1d(odd" in snippet else 2)


@pytest.mark.parametrize("snippet", ON_BOTH)
def test_float64_has_all_its_digits(torch, snippet):
    assert check_float64(torch, snippet) or "half" in snippet


def random_call(kind, rng):
    rank = rng.choice([1, 2])

    def each(low, high):
        return tuple(rng.randint(low, high) for _ in range(rank))

    def cut(sizes):
        return "[..., " + ", ".join(f":{size}" for size in sizes) + "]"

    x = ("k.view(2, 2, 10, 8).repeat(1, 2, 1, 1)" if rank == 2 else "k.view(2, 4, 40)") + cut(each(3, 10))
    if kind.startswith("conv"):
        groups = rng.choice([1, 2, 4])
        filters = ("val.view(4, 2, 5, 4)" if rank == 2 else "q.view(4, 6, 8)") + cut(each(1, 4))
        padding = each(0, 3 if kind == "conv" else 1)
        settings = f"stride={each(1, 4)}, padding={padding}, dilation={each(1, 3)}, groups={groups}"
        if kind == "conv":
            return f"F.conv{rank}d({x}, T.cat([{filters}, -2 * {filters}], 1)[:, :{4 // groups}], {settings})"
        return f"F.conv_transpose{rank}d({x}, {filters}, {settings}, output_padding={each(0, 1)})"
    if kind == "fold":
        settings = ", ".join(str((rng.randint(*span), rng.randint(*span))) for span in ((1, 6), (1, 2), (0, 3), (1, 4)))
        return f"y = F.unfold(k, {settings}); F.fold(y * y.detach().flip(1), (5, 8), {settings})"
    if kind == "grid":
        mode, padding = rng.choice(["bilinear", "nearest", "bicubic"]), rng.choice(["zeros", "border", "reflection"])
        image, grid = ("k", "d[..., :2]") if rank == 2 else ("k.view(2, 2, 2, 5, 8)", "d[:, None, ..., :3]")
        return f"F.grid_sample({image}{cut(each(1, 6))}, {grid} * 1.5, {mode!r}, {padding!r}, {rng.random() < 0.5})"
    window, flags = f"{each(2, 4)}, {each(1, 4)}, {each(0, 1)}", [rng.random() < 0.5 for _ in range(2)]
    if kind == "max":
        return f"F.max_pool{rank}d({x}.round() + ({x} - {x}.detach()), {window}, {each(1, 2)}, {flags[0]}, True)"
    if kind == "average":
        return f"F.avg_pool{rank}d({x}, {window}, {flags[0]}, {flags[1]})"
    if kind == "adaptive":
        return f"F.adaptive_avg_pool{rank}d({x}, {(size := each(1, 9))}), F.adaptive_max_pool{rank}d({x}, {size}, True)"
    mode = rng.choice(["nearest", "nearest-exact", *(["linear"] if rank == 1 else ["bilinear", "bicubic"])])
    size = f"size={each(1, 19)}" if flags[0] else f"scale_factor={rng.choice([0.5, 0.7, 1.5, 2, 2.6, 3])}"
    return f"F.interpolate({x}, {size}, mode={mode!r}, align_corners={None if 'nearest' in mode else flags[1]})"


@pytest.mark.parametrize(
    "kind", ["conv", "conv_transpose", "max", "average", "adaptive", "interpolate", "fold", "grid"]
)
def test_random_settings(torch, kind):
    rng = random.Random(kind)
    assert sum(check(torch, random_call(kind, rng)) for _ in range(150)) > 60


def allocated(plan):
    return int(re.search(r"allocating ([\d,]+)", str(plan))[1].replace(",", ""))


@pytest.mark.parametrize(("stride", "groups", "products"), [(1, 1, 1), (1, 2, 1), (2, 1, 4), (3, 1, 1)])
def test_convolution_and_its_gradients_are_tiled_products_that_store_no_windows(stride, groups, products):
    x, w = lg.ones(8, 64, 48, 48).realize(), lg.ones(64, 64 // groups, 3, 3).realize()
    y = F.conv2d(x.requires_grad_(), w.requires_grad_(), stride=stride, padding=1, groups=groups)
    for_x, for_w = lg.autograd.grad(y, (x, w), lg.ones_like(y).realize())
    for result, count in ((y, 1), (for_x, products), (for_w, 1)):
        plan = lg.explain(result)
        assert sum("tile0" in kernel.source for kernel in plan.kernels) == count
        assert allocated(plan) < 2.2 * x.nbytes


def test_pooling_and_its_gradient_store_no_windows():
    x = lg.ones(8, 16, 48, 48).realize().requires_grad_()
    for y in (F.max_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 3, 2, 1), F.max_pool2d(x, 2)):
        plan = lg.explain(y, *lg.autograd.grad(y, x, lg.ones_like(y).realize()))
        assert not any("scatter" in kernel.reason for kernel in plan.kernels)
        assert allocated(plan) <= 1.8 * x.nbytes


def test_a_convolution_large_enough_for_tiles(device, reference):
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(shape, np.float32) for shape in ((3, 17, 10, 9), (18, 17, 3, 2))]

    def run(library):
        x, w = (library.tensor(array, requires_grad=True) for array in arrays)
        y = library.nn.functional.conv2d(x, w, stride=2, padding=1)
        return [t.detach().numpy() for t in (y, *library.autograd.grad(y, (x, w), y.detach()))]

    for ours, theirs in zip(run(lg), reference.run(run), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5 * np.abs(theirs).max())


def test_resizing_under_jit(device):
    resize = lg.jit(lambda x: F.interpolate(x, 5, mode="linear", align_corners=True))
    for top in (4.0, 8.0, 12.0):
        assert resize(lg.tensor([[[0.0, top]]])).flatten().tolist() == [top * i / 4 for i in range(5)]
