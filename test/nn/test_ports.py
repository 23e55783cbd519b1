"""The PyTorch programs in `ports/` follow the same losses from the same weights, with only their imports changed."""

import re
import sys
import types
from pathlib import Path

import numpy as np
import pytest

import lazygrad as lg


def loaded(name, source, monkeypatch):
    module = types.ModuleType(name)
    monkeypatch.setitem(sys.modules, name, module)
    exec(compile(source, name, "exec"), vars(module))
    return module


@pytest.mark.parametrize("name", ["gpt", "cnn"])
def test_port(device, torch, name, monkeypatch):
    source = (Path(__file__).parent / "ports" / f"{name}.py").read_text(encoding="utf-8")
    ported = re.sub(r"(?m)^(import|from) torch\b", r"\1 lazygrad", source)
    ported = ported.replace("import lazygrad\n", "import lazygrad as torch\n")
    theirs, ours = loaded("original", source, monkeypatch), loaded("ported", ported, monkeypatch)
    torch.manual_seed(0)
    their_model, our_model = theirs.Model(), ours.Model()
    our_model.load_state_dict({key: lg.tensor(value.numpy()) for key, value in their_model.state_dict().items()})
    assert {parameter.device.type for parameter in our_model.parameters()} == {device}
    (expected, their_predictions), (losses, predictions) = theirs.train(their_model), ours.train(our_model)
    assert expected[-1] < 0.8 * expected[0]
    np.testing.assert_allclose(losses, expected, atol=1e-4)
    assert predictions == their_predictions
