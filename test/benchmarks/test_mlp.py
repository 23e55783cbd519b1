"""A 19-64-64-64-1 MLP on 800,000 rows that are already on the device. PyTorch is eager."""

from itertools import pairwise

import numpy as np
import torch

import lazygrad as lg
from benchmarks.machine import TORCH_DEVICE, sized
from benchmarks.timing import Runner, pytorch
from benchmarks.workloads import on_torch

SIZES = (19, 64, 64, 64, 1)
ROWS = sized(800_000, 20_000)


def test_mlp(row):
    torch.manual_seed(0)
    layers = [layer for pair in pairwise(SIZES) for layer in (torch.nn.Linear(*pair), torch.nn.ReLU())]
    theirs, ours = torch.nn.Sequential(*layers[:-1]), lg.nn.models.MLP(SIZES)
    ours.layers.load_state_dict({name: lg.tensor(tensor.numpy()) for name, tensor in theirs.state_dict().items()})
    run_ours, run_theirs = lg.no_grad()(lg.jit(ours)), torch.no_grad()(theirs.to(TORCH_DEVICE))
    rows = np.random.default_rng(0).standard_normal((ROWS, SIZES[0]), np.float32)
    x, y = lg.tensor(rows), on_torch(rows)

    row.race(Runner("lazygrad", lambda: run_ours(x)), pytorch("eager", lambda: run_theirs(y), target=1.0))
    row.computed(2 * ROWS * sum(inputs * outputs for inputs, outputs in pairwise(SIZES)))
    launches = lg.stats().launches
    result = run_ours(x).numpy()
    row.note("kernels", lg.stats().launches - launches, at_most=len(SIZES) - 1)
    np.testing.assert_allclose(result, run_theirs(y).cpu().numpy(), atol=1e-6, rtol=0)
