"""Train a small convolutional network to tell noisy shapes apart. The pictures are drawn here: nothing is downloaded.

python -m lazygrad.examples.cnn
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Sequence

import lazygrad as lg
import lazygrad.nn.functional as F
from lazygrad import Tensor, nn
from lazygrad.optim.lr_scheduler import CosineAnnealingLR
from lazygrad.utils.data import DataLoader, TensorDataset

SHAPES = ("disc", "ring", "square", "frame", "plus", "cross")
SIDE, BATCH = 24, 64


def draw(count: int) -> TensorDataset:
    """Pictures of shape (1, SIDE, SIDE), each with one of the shapes at a random place and size, and their labels."""
    labels = lg.randint(len(SHAPES), (count,))
    left, top, size = lg.rand(3, count, 1, 1).unbind()
    grid, radius = lg.linspace(-1, 1, SIDE), 0.4 + 0.3 * size
    x = ((grid + 0.6 * left - 0.3) / radius).abs()
    y = ((grid[:, None] + 0.6 * top - 0.3) / radius).abs()
    round_, boxy = (x * x + y * y).sqrt(), lg.maximum(x, y)
    inked = [
        round_ < 1,
        (round_ < 1) & (round_ > 0.6),
        boxy < 1,
        (boxy < 1) & (boxy > 0.6),
        (boxy < 1) & (lg.minimum(x, y) < 0.25),
        (boxy < 1) & ((x - y).abs() < 0.3),
    ]
    pictures = 0.4 * lg.randn(count, SIDE, SIDE)
    for label, shape in enumerate(inked):
        pictures += shape & (labels == label).view(-1, 1, 1)
    return TensorDataset(pictures.unsqueeze(1), labels)


def network() -> nn.Module:
    def stage(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]

    return nn.Sequential(
        *stage(1, 16),
        nn.MaxPool2d(2),
        *stage(16, 32),
        nn.MaxPool2d(2),
        *stage(32, 32),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(32, len(SHAPES)),
    )


@lg.no_grad()
def accuracy(model: nn.Module, data: TensorDataset) -> float:
    model.eval()
    right = [(model(pictures).argmax(1) == labels).sum().item() for pictures, labels in DataLoader(data, BATCH)]
    return sum(right) / len(data)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Train a convolutional network on pictures of shapes.")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--pictures", type=int, default=4096, help="how many to train on (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    if options.epochs < 1 or options.pictures < BATCH:
        parser.error(f"training needs at least 1 epoch and {BATCH} pictures")

    lg.manual_seed(options.seed)
    batches: DataLoader[Tensor] = DataLoader(draw(options.pictures), BATCH, shuffle=True, drop_last=True)
    held_out, model = draw(16 * BATCH), network()
    optimizer = lg.optim.AdamW(model.parameters(), lr=1e-2)
    schedule = CosineAnnealingLR(optimizer, options.epochs * len(batches))

    @lg.jit
    def step(pictures: Tensor, labels: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(pictures), labels)
        loss.backward()
        optimizer.step()
        schedule.step()
        return loss

    for epoch in range(1, options.epochs + 1):
        start = time.perf_counter()
        model.train()
        loss = lg.stack([step(*batch) for batch in batches]).mean().item()
        seconds = time.perf_counter() - start
        print(f"epoch {epoch}: loss {loss:.4f}, held-out accuracy {accuracy(model, held_out):.1%}, {seconds:.1f} s")


if __name__ == "__main__":
    main()
