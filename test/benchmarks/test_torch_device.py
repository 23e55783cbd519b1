"""transformers on `torch_device()`, beside the same script on CUDA in eager mode. All is float32, with random weights.

BERT-base gets 32 x 128 tokens. `generate` makes 128 tokens with the shape of SmolLM2-135M, and its time includes the
prompt's.
"""

import numpy as np
import pytest

from benchmarks import pytorch_scripts as scripts
from benchmarks.machine import FULL, TORCH_DEVICE, sized
from benchmarks.timing import Runner

pytest.importorskip("transformers")


@pytest.fixture(scope="module")
def sides():
    ours, theirs = scripts.Side("wgpu"), scripts.Side(TORCH_DEVICE.type)
    yield ours, theirs
    ours.close()
    theirs.close()


def set_up(sides, script, jit, **options):
    for side, its_jit in zip(sides, (jit, False), strict=True):
        side.set_up(script, full=FULL, jit=its_jit, **options)


def race(row, sides, target, units=1):
    ours, theirs = sides
    row.race(
        Runner("lazygrad", ours.run, ours.wait, units=units, warm_ups=4),
        Runner("eager", theirs.run, theirs.wait, target, units),
    )


@pytest.mark.parametrize(("jit", "target"), [(False, 0.6), (True, 0.85)], ids=["no jit", "jit"])
def test_torch_bert(row, sides, jit, target):
    set_up(sides, scripts.inference, jit)
    race(row, sides, target)
    np.testing.assert_allclose(*[side.result() for side in sides], atol=1e-4)


def test_torch_bert_step(row, sides):
    set_up(sides, scripts.fine_tuning, True)
    race(row, sides, 0.75)
    set_up(sides, scripts.fine_tuning, True, dropout=0)  # the two sides draw other numbers
    losses, expected = ([side.result() for _ in range(4)] for side in sides)
    assert expected[-1] < expected[0] - 0.02, "the loss hardly moves, so it would show no fault"
    np.testing.assert_allclose(losses, expected, atol=2e-3)


def test_torch_generate(row, sides):
    tokens = sized(128, 16)
    set_up(sides, scripts.generation, True, tokens=tokens)
    race(row, sides, 2, tokens)
    ours, theirs = (side.result() for side in sides)
    assert len(ours) == tokens and ours[:16] == theirs[:16]  # later, rounding may decide between two near ties
