"""transformers' models, exported, give the CPU's results in a browser."""

import json

import numpy as np
import pytest
import torch
from support.browser import call
from torch_device.architectures import make
from torch_device.comparing import to, twins

import lazygrad as lg


@pytest.mark.parametrize("name", ["bert", "vit"])
def test_in_chromium(name, page, tmp_path, wgpu):
    model, inputs = make(name, initializer_range=0.2)
    model, moved = twins(model)
    lg.export_web(moved.train(), tuple(to(wgpu, inputs).values()), tmp_path / "model")
    manifest = json.loads((tmp_path / "model/lazygrad.json").read_text())
    assert moved.training and manifest["tensors"].keys() & model.state_dict().keys()
    # transformers indexes BERT's mask by row, which fixes the size of its batch.
    others = [x.flip(0) if name == "bert" else torch.cat([x.flip(0), x[:1]]) for x in inputs.values()]
    arrays = {f"x{i}": (x if x.is_floating_point() else x.int()).numpy() for i, x in enumerate(others)}
    code = f"""
      const {{ load }} = await import("/model/lazygrad.js");
      return await (await load("/model")).run([{", ".join(arrays)}]);"""
    logits = call(page, code, **arrays)["logits"]
    np.testing.assert_allclose(logits, model(*others).logits.detach().flatten(), atol=1e-4)
