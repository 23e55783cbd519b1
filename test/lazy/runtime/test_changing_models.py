"""Ordinary models on inputs of changing size compile a few times the kernels of one, and then nothing."""

import numpy as np
import pytest
from support.dry_run import dry_device

import lazygrad as lg
from lazygrad import nn
from lazygrad.nn import functional as F


class UNet(nn.Module):
    def __init__(self, enlarge):
        super().__init__()
        self.down, self.up, self.enlarge = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(11, 4, 3, padding=1), enlarge

    def forward(self, x):
        return self.up(lg.cat([self.enlarge(self.down(F.max_pool2d(x, 2)), *x.shape[2:]), x], 1))


def nearest(x, *size):
    return F.interpolate(x, size)


def doubled_and_padded(x, height, width):
    x = F.interpolate(x, scale_factor=2, mode="bilinear")
    return F.pad(x, (0, width - x.shape[3], 0, height - x.shape[2]))


def classifier(pool):
    return nn.Sequential(nn.Conv2d(3, 8, 3, 4, 1), nn.ReLU(), pool, nn.Flatten(), nn.Linear(8 * 7 * 7, 4))


class Patches(nn.Module):
    """The start of a ViT, whose positions are resized."""

    def __init__(self):
        super().__init__()
        self.cut, self.positions = nn.Conv2d(3, 8, 4, 4), nn.Parameter(lg.randn(1, 8, 7, 7))

    def forward(self, x):
        x = self.cut(x)
        return (x + F.interpolate(self.positions, x.shape[2:], mode="bicubic")).flatten(2).mT


class Cropped(nn.Module):
    """It pads an image to whole squares, and cuts the result back."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.PixelUnshuffle(2), nn.Conv2d(12, 12, 1), nn.PixelShuffle(2))

    def forward(self, x):
        height, width = x.shape[2:]
        return self.layers(F.pad(x, (0, width % 2, 0, height % 2)))[..., :height, :width] * x


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.body = nn.Embedding(9, 16), nn.TransformerDecoderLayer(16, 2, 24, 0.0, batch_first=True)

    def forward(self, source, target):
        future = nn.Transformer.generate_square_subsequent_mask(target.shape[1])
        masks = {"tgt_key_padding_mask": target == 0, "memory_key_padding_mask": source == 0}
        return self.body(self.words(target), self.words(source), future, **masks)


def listener():
    first = nn.Conv1d(1, 8, 10, 5), nn.GroupNorm(2, 8), nn.GELU()
    return nn.Sequential(*first, nn.MaxPool1d(4), nn.Conv1d(8, 4, 3, dilation=2), nn.AdaptiveAvgPool1d(1))


def floats(rng, *shape):
    return lg.tensor(rng.standard_normal(shape, np.float32))


def images(rng):
    return [floats(rng, 2, 3, *rng.integers(20, 60, 2))]


def sentences(rng):
    return [lg.tensor(rng.integers(1, 9, (3, length))) for length in rng.integers(5, 60, 2)]


MODELS = {
    "u_net": (lambda: UNet(nearest), images),
    "padded_u_net": (lambda: UNet(doubled_and_padded), images),
    "average_pooling": (lambda: classifier(nn.AdaptiveAvgPool2d(7)), images),
    "max_pooling": (lambda: classifier(nn.AdaptiveMaxPool2d(7)), images),
    "vit": (Patches, images),
    "cropped": (Cropped, images),
    "two_lengths": (Translator, sentences),
    "audio": (listener, lambda rng: [floats(rng, 2, 1, rng.integers(1000, 4000))]),
    "batches": (listener, lambda rng: [floats(rng, rng.integers(2, 40), 1, 400)]),
}


def stepper(name, trains):
    lg.manual_seed(0)
    model = MODELS[name][0]().requires_grad_(trains)
    lg.realize(*model.parameters())
    optimizer = lg.optim.SGD(model.parameters(), 0.01, 0.9)

    def step(inputs):
        optimizer.zero_grad()
        loss = model(*inputs).square().mean()
        if trains:
            loss.backward()
            optimizer.step()
        return loss.item()

    return step


def batches(name, count):
    rng = np.random.default_rng(0)
    return [MODELS[name][1](rng) for _ in range(count)]


@pytest.mark.parametrize("trains", [True, False], ids=["training", "inference"])
@pytest.mark.parametrize("name", MODELS)
def test_compiles_are_bounded_and_a_second_epoch_schedules_nothing(name, trains):
    lg.set_default_device(device := dry_device())
    step, epoch, start = stepper(name, trains), batches(name, 30), lg.stats().compiles
    counts = [(step(inputs), lg.stats().compiles - start)[1] for inputs in epoch]
    assert counts[-1] <= 4 * counts[0]
    device._backend.schedule = lambda program: pytest.fail("the second epoch scheduled a plan")
    for inputs in epoch:
        step(inputs)


@pytest.mark.long
@pytest.mark.parametrize("name", ["u_net", "padded_u_net", "average_pooling", "max_pooling", "vit", "cropped"])
def test_training_matches_numpy(gpu, name):
    def losses(device):
        lg.set_default_device(device)
        return list(map(stepper(name, trains=True), batches(name, 8)))

    np.testing.assert_allclose(losses(gpu), losses("numpy"), rtol=1e-4)


def test_a_plan_that_mends_a_guess_compiles_only_the_kernels_that_change():
    lg.set_default_device(dry_device())

    def compiles(rows, columns, other):
        x, y, start = lg.zeros(rows, columns).realize(), lg.zeros(other, 8).realize(), lg.stats().compiles
        lg.realize(x.softmax(1), x.cumsum(1), x.amax(0), y.softmax(1))
        return lg.stats().compiles - start

    assert compiles(200, 30, 5) and compiles(300, 20, 5) >= 3
    assert compiles(20, 200, 7) == 1


def test_fixed_sizes_that_divide_need_no_table():
    lg.set_default_device(dry_device())
    x = lg.zeros(2, 8, 12, 12).realize()
    for y in (F.interpolate(x, 24), F.adaptive_avg_pool2d(x, 3), F.adaptive_max_pool2d(x, 3)) * 2:
        (kernel,) = lg.explain(y).kernels
        assert "in1" not in kernel.source


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_sizes_that_undo_a_stride_have_the_values_and_gradients_of_numpy(gpu, mode):
    def results(device, length, size):
        x = lg.arange(3.0 * length, device=device).view(1, 3, length).requires_grad_()
        y = F.interpolate(x, size, mode=mode)
        (first,) = lg.autograd.grad((y * y * lg.arange(size, device=device)).sum(), x, create_graph=True)
        return [each.tolist() for each in (y, first, *lg.autograd.grad((first * x.detach()).sum(), x))]

    for sizes in [(1, 2), (2, 3), (5, 9), (5, 10), (5, 11), (6, 13), (7, 19), (7, 23), (9, 38)]:
        assert results(gpu, *sizes) == results("numpy", *sizes)


def test_a_crop_or_padding_that_does_nothing_still_views_or_copies(gpu):
    def results(device, length):
        x = lg.arange(12.0, device=device).view(2, 6).realize()
        pending, padded = x * 2, F.pad(x, (0, 6 - length))
        crop = pending[:, :length]
        before, total = crop.clone(), (crop + padded[:, :length]).sum().realize()
        x.add_(1).realize()
        crop.copy_(x[:, :length])
        lg.realize(before, pending, padded)
        padded.mul_(3)
        weight = x.clone().requires_grad_()
        F.pad((weight * weight)[:, :length], (0, 6 - length)).backward(x)
        return [each.tolist() for each in (x, pending, padded, crop, before, total, weight.grad)]

    for length in (6, 4, 5, 6, 3, 6):
        assert results(gpu, length) == results("numpy", length)
