import functools
import io
import json
import math
import os
import pickle

import numpy as np
import pytest
import safetensors.numpy
from support.damage import joined

import lazygrad as lg
from lazygrad import nn


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.safetensors"


def test_nesting_and_values_come_back(path):
    plain = {"step": 3, 0: [None, True, "é", -math.inf], "betas": (0.9, 0.99), "tensor": {"list": {}}}
    lg.save({**plain, "a.b": lg.tensor(1.0), "a": {"b": lg.tensor(2.0)}}, path)
    loaded = lg.load(path)
    assert (loaded.pop("a.b").tolist(), loaded.pop("a")["b"].tolist()) == (1, 2)
    assert loaded == plain


@pytest.mark.parametrize(
    "name", ["bool", "uint8", "int8", "int32", "uint32", "int64", "float16", "bfloat16", "float32", "float64"]
)
def test_every_dtype_comes_back(path, name):
    tensors = [lg.tensor([1, 0, 1]).to(getattr(lg, name)), lg.zeros(0, 2, dtype=getattr(lg, name))]
    lg.save(tensors, path)
    assert [(t.dtype, t.shape, t.tolist()) for t in lg.load(path)] == [(t.dtype, t.shape, t.tolist()) for t in tensors]


def test_a_transposed_tensor_can_be_loaded_and_saved_over(device, path):
    lg.save({"t": lg.arange(6).reshape(2, 3).T}, path)
    loaded = lg.load(path)
    lg.save({"t": loaded["t"], "more": lg.ones(100)}, path)
    assert loaded["t"].tolist() == lg.load(path)["t"].tolist() == [[0, 3], [1, 4], [2, 5]]
    assert loaded["t"].device == device


def test_tied_weights_are_stored_once_and_tied_again(path):
    net = nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 3, bias=False))
    net[1].weight = net[0].weight
    lg.save(net.state_dict(), path)
    assert list(safetensors.numpy.load_file(path)) == ["0.weight"]
    loaded = lg.load(path)
    loaded["0.weight"].fill_(7)
    assert loaded["1.weight"].tolist() == [[7, 7]] * 3


def test_different_views_of_one_tensor_stay_different(path):
    x = lg.arange(4).reshape(2, 2)
    lg.save([x[0], x[1], x, x.T], path)
    assert [t.tolist() for t in lg.load(path)] == [[0, 1], [2, 3], [[0, 1], [2, 3]], [[0, 2], [1, 3]]]


def test_plain_safetensors_and_version_1_files_load(path):
    safetensors.numpy.save_file({"w": np.ones(2, np.float32)}, path)
    assert lg.load(path)["w"].tolist() == [1, 1]
    tree = {"dict": [[5, {"tuple": [{"tensor": "w", "requires_grad": True}, {"float": "inf"}]}]]}
    safetensors.numpy.save_file(
        {"w": np.ones(2, np.float32)}, path, {"lazygrad": json.dumps({"version": 1, "tree": tree})}
    )
    weight, number = lg.load(path)[5]
    assert (weight.tolist(), weight.requires_grad, number) == ([1, 1], True, math.inf)


def test_a_failed_save_leaves_the_old_file(path, monkeypatch):
    lg.save([1], path)
    with pytest.raises(TypeError, match=r"Linear at model.*state_dict"):
        lg.save({"model": nn.Linear(1, 1)}, path)

    def fill_the_disk(arrays, partial, metadata):
        partial.write_bytes(b"half")
        raise safetensors.SafetensorError("No space left on device")

    monkeypatch.setattr(safetensors.numpy, "save_file", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        lg.save([2], path)
    assert lg.load(path) == [1] and list(path.parent.iterdir()) == [path]


def test_bad_files_say_what_is_wrong(path):
    with pytest.raises(FileNotFoundError):
        lg.load(path)
    lg.save(lg.ones(100), path)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match="damaged"):
        lg.load(path)
    path.write_bytes(pickle.dumps({"weights": [1, 2, 3]}))
    with pytest.raises(ValueError, match="pickle"):
        lg.load(path)
    safetensors.numpy.save_file({}, path, {"lazygrad": '{"version": 2}'})
    with pytest.raises(ValueError, match="newer lazygrad"):
        lg.load(path)


def nested(depth):
    return functools.reduce(lambda inner, _: [inner], range(depth), 1)


def test_what_could_not_be_loaded_is_not_saved(path):
    lg.save(nested(300), path)
    loop = []
    loop.append(loop)
    for state, message in [(loop, "holds itself"), (nested(10**5), "nested"), ("\0" * 15_000_000, "100 MB")]:
        with pytest.raises(ValueError, match=message):
            lg.save(state, path)
    assert lg.load(path) == nested(300)


def test_any_string_can_be_a_key(path):
    lg.save({"\ud800": lg.ones(1), "\\ud800": lg.zeros(1), "__metadata__": lg.ones(2)}, path)
    assert [(k, v.tolist()) for k, v in lg.load(path).items()] == [
        ("\ud800", [1]), ("\\ud800", [0]), ("__metadata__", [1, 1])
    ]  # fmt: skip


@pytest.mark.skipif(os.name != "posix", reason="needs a named pipe")
def test_only_a_regular_file_is_replaced(path):
    os.mkfifo(path)
    with pytest.raises(OSError, match="not a regular file"):
        lg.save(1, path)
    with pytest.raises(OSError, match="not a regular file"):
        nn.models.MLP([1, 1]).save_web_mlp(path)
    assert path.is_fifo()


@pytest.mark.parametrize(
    ("dtype", "shape", "size", "error"),
    [("F8_E4M3", [1], 1, ValueError), ("U64", [1], 8, OverflowError), ("U8", [1] * 99, 1, ValueError)],
)
def test_a_tensor_that_does_not_fit_is_named(path, dtype, shape, size, error):
    header = {"odd": {"dtype": dtype, "shape": shape, "data_offsets": [0, size]}}
    path.write_bytes(joined(json.dumps(header), b"\xfe" * size))
    with pytest.raises(error, match=r"odd in .*state"):
        lg.load(path)


def test_open_files(tmp_path):
    memory = io.BytesIO()
    lg.save({"w": lg.ones(2), "step": 3}, memory)
    with pytest.raises(ValueError, match="the open file is damaged"):
        lg.load(memory)  # which is at its end
    memory.seek(0)
    with (tmp_path / "file").open("wb") as file:
        lg.save(lg.load(memory), file)
    with (tmp_path / "file").open("rb") as file:
        for state in (lg.load(file), lg.load(tmp_path / "file")):
            assert (state["w"].tolist(), state["step"]) == ([1, 1], 3)
    with pytest.raises(TypeError, match="mode 'wb'"):
        lg.save({}, io.StringIO())


def test_a_function_may_place_the_tensors(device, tmp_path):
    lg.save([lg.ones(1)], tmp_path / "file")
    assert lg.load(tmp_path / "file", lambda storage, location: storage)[0].is_cpu
    assert lg.load(tmp_path / "file", lambda storage, location: storage.to(device))[0].device == device
