"""What `export_web` writes and refuses, without a browser."""

import json
import stat

import numpy as np
import pytest
from support.language_models import small_gpt2

import lazygrad as lg
from lazygrad import nn
from lazygrad.capture import bundle
from lazygrad.nn import functional as F


@pytest.fixture
def export(tmp_path, monkeypatch):
    monkeypatch.setattr(bundle, "BATCHES", bundle.BATCHES[:1])

    def manifest(function, example):
        lg.export_web(function, example, tmp_path)
        return json.loads((tmp_path / "lazygrad.json").read_text())

    return manifest


def scope():
    lg.manual_seed(0)
    names = {"table": lg.randn(64, 4), "four": lg.randn(4, 4), "norm": nn.BatchNorm1d(4, track_running_stats=False)}
    return names | {"lg": lg, "F": F, "np": np, "attend": F.scaled_dot_product_attention}


# x is (batch, 4, 4), and the example's batch is 4 too, so that no size gives the batch away.
APART = [
    "x.softmax(-1) @ four",
    "x.transpose(0, 2).cumsum(0).sum(1).T",
    "(x.reshape(-1, 4) @ four).reshape(len(x), -1)",
    "x.permute(1, 0, 2).reshape(-1, 4).relu().reshape(4, -1, 4).transpose(0, 1)",
    "table[x.argmax(1)]",
    "x.gather(1, x.argsort(1)), x.flip(2)[:, 1:]",
    "lg.cat([x, lg.zeros(len(x), 1, 4), four.expand(len(x), 4, 4)], 1)",
    "F.max_pool2d(F.conv2d(x[:, None], four[None, None, :3, :3], padding=1), 2)",
    "attend(x, x, x, is_causal=True)",
    "lg.zeros_like(x).scatter_add(2, x.argsort(2), x) * lg.tensor([1.0, 2, 3, 4])",
]
TOGETHER = [
    "x - x.mean(0)",
    "norm(x)",
    "x.flip(0)",
    "x.roll(1, 0)",
    "x.cumsum(0)",
    "x.sort(0).values",
    "x.softmax(0)",
    "x - x[0]",
    "x / len(x)",
    "x * lg.arange(len(x))[:, None, None]",
    "x[:, 0] + table[: len(x)]",
    "x[:, 0] + four",
    "x[:, 0] + lg.tensor(np.arange(len(x) * 4.0).reshape(-1, 4))",
    "x[:, 0] @ x[:, 0].T @ x[:, 0]",
    "x.transpose(0, 1).reshape(-1, 4, 4)",
    "x.reshape(4, -1, 4).transpose(0, 1)",
    "x + x.repeat(2, 1, 1)[::2]",
    "x[x[:, 0, 0].long()]",
    "x.transpose(0, 1)",
    "attend(*[x.transpose(0, 1)] * 3).transpose(0, 1)",
    "x * 2 if len(x) > 8 else x * 3",
    "x.exp() if len(x) == 1 else x.sin()",
    "x, four",
    "x.sum()",
]


@pytest.mark.parametrize("code", APART + TOGETHER)
def test_any_batch_is_offered_only_where_rows_are_independent(export, code):
    function = export(eval(f"lambda x: ({code})", scope()), lg.zeros(4, 4, 4))["functions"]["forward"]
    assert (function["fixed"] is None) == (code in APART), function["fixed"]
    assert function["inputs"][0]["shape"] == [None if code in APART else 4, 4, 4]


def test_a_crop_or_padding_that_leaves_the_batch_alone_keeps_rows_apart_on_any_device(device, export):
    manifest = export(lambda x: F.pad((x * 2)[: len(x)], (1, 1, 0, 0)), lg.zeros(4, 4))
    assert manifest["functions"]["forward"]["fixed"] is None


def test_attention_is_fused_from_any_device(device, export):
    manifest = export(small_gpt2(n_layer=1), lg.zeros(1, 8, dtype=lg.int64))
    assert any(kernel["name"].startswith("attention") for kernel in manifest["kernels"])
    assert manifest["functions"]["forward"]["inputs"] == [{"shape": [None, 8], "dtype": "int32"}]
    assert not any("subgroup" in kernel["source"] or "enable" in kernel["source"] for kernel in manifest["kernels"])


def test_the_model_is_exported_in_eval_mode_and_left_as_it_was(device, export, tmp_path):
    class Counting(nn.Sequential):
        def forward(self, x):
            self[1].num_batches_tracked += 1
            return super().forward(x.mul_(2))

    model, x = Counting(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(), nn.Dropout().eval()), lg.ones(2, 3)
    before = {key: value.numpy() for key, value in model.state_dict().items()}
    manifest = export(model, x)
    assert [name for name, tensor in manifest["tensors"].items() if tensor["state"]] == ["1.num_batches_tracked"]
    assert "random" not in json.dumps(manifest["functions"])
    assert [layer.training for layer in model] == [True, True, True, False]
    np.testing.assert_equal({key: value.numpy() for key, value in model.state_dict().items()}, before)
    assert x.tolist() == [[1] * 3] * 2
    np.testing.assert_array_equal(lg.load(tmp_path / "lazygrad.safetensors")["0.weight"].numpy(), before["0.weight"])


def test_files_are_readable_and_others_are_kept(export, tmp_path):
    (tmp_path / "index.html").write_text("mine")
    assert export(lg.exp, lg.ones(2))["version"] == 1
    files = {path.name: stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()}
    assert set(files) == {"index.html", *(f"lazygrad.{end}" for end in ("json", "safetensors", "js", "d.ts"))}
    assert len(set(files.values())) == 1 and (tmp_path / "index.html").read_text() == "mine"


def test_large_rows_get_small_batches(tmp_path):
    lg.export_web(lg.exp, lg.zeros(1, 1 << 18), tmp_path)
    plans = json.loads((tmp_path / "lazygrad.json").read_text())["functions"]["forward"]["plans"]
    assert [plan["batch"] for plan in plans] == [1, 16, 32]


def test_what_cannot_be_exported_raises_and_changes_nothing(tmp_path):
    layer, kept, count, x = nn.Linear(2, 2), [], lg.zeros(()), lg.ones(1, 2)
    optimizer = lg.optim.SGD(layer.parameters(), lr=0.1)

    def step(x):
        layer.weight.grad = lg.ones(2, 2)
        optimizer.step()

    for function, example, error, says in [
        (lambda x: x * count.add_(1).item(), x, RuntimeError, "read a tensor's value"),
        (lambda x: kept.append(x + 1) or x, x, RuntimeError, "leaves a new tensor behind"),
        (step, x, RuntimeError, "only inference"),
        (lambda x: lg.manual_seed(0) and lg.rand_like(x), x, RuntimeError, "sets a seed"),
        (lambda x: (x, 3), x, TypeError, "returned a int"),
        (lambda x: None, x, ValueError, "returns no tensor"),
        (lambda x: x.expand(1 << 26, 2).exp(), x, RuntimeError, "268,435,456 bytes"),
        (layer, np.ones(2), TypeError, "must be tensors, not ndarray"),
        (layer, lg.ones(3), RuntimeError, r"\(3,\)"),
        ("model", x, TypeError, "not str"),
        ({"a": layer}, {"b": x}, ValueError, "same keys"),
    ]:
        with pytest.raises(error, match=says):
            lg.export_web(function, example, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    assert (count.item(), layer.weight.grad, layer.training, kept[0].tolist()) == (0, None, True, [[2, 2]])
