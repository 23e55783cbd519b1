"""Tensors as Python objects: printing, conversion, copying, devices and the public names."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest

import lazygrad as lg
from lazygrad import _internal


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: lg.tensor([1.0, 2.0]), "tensor([1., 2.])"),
        (lambda: lg.tensor(0.5), "tensor(0.5000)"),
        (lambda: lg.tensor([[1, 2], [3, 4]]), "tensor([[1, 2],\n        [3, 4]])"),
        (lambda: lg.tensor([0.25], dtype=lg.bfloat16), "tensor([0.2500], dtype=lazygrad.bfloat16)"),
        (lambda: lg.ones(1, requires_grad=True), "tensor([1.], requires_grad=True)"),
        (lambda: lg.ones(0, 3), "tensor([], size=(0, 3))"),
        (lambda: lg.arange(2000), "tensor([   0,    1,    2, ..., 1997, 1998, 1999])"),
        (lambda: lg.tensor([1e-8, 1]), "tensor([1.0000e-08, 1.0000e+00])"),
    ],
)
def test_print(make, text):
    assert str(make()) == text


def test_conversions(device):
    two = lg.tensor(2)
    assert f"{lg.tensor(0.5):.4f} {two}" == "0.5000 2"
    assert ([0, 1, 2][:two], float(two), int(lg.tensor([2.9])), bool(two)) == ([0, 1], 2.0, 2, True)
    assert [row.tolist() for row in lg.eye(2)] == [[1, 0], [0, 1]] and len(lg.eye(2)) == 2 and 1 in lg.eye(2)
    assert np.asarray(two).dtype == np.int64 and np.asarray(lg.ones(2), np.int8).tolist() == [1, 1]
    assert lg.tensor([1.5], dtype=lg.bfloat16).item() == 1.5
    assert lg.ones(2, 3, 4).shape[1:].numel() == 12
    assert two != None and two in {two}  # noqa: E711


def test_arrays_are_copied_at_the_call(device):
    array = np.ones(2, np.float32)
    tensor = lg.from_numpy(array)
    array[0] = tensor.numpy()[1] = 5
    assert tensor.tolist() == [1, 1]


def test_dlpack(torch, device):
    assert torch.from_dlpack(lg.arange(3)).tolist() == lg.from_dlpack(torch.arange(3)).tolist() == [0, 1, 2]


def test_deepcopy_keeps_aliases_among_the_copies(device):
    base = lg.zeros(3)
    base.note = ["kept"]
    parameter = lg.nn.Parameter(lg.ones(1))
    parameter.grad = lg.ones(1)
    whole, part, other = copy.deepcopy([base, base[1:], parameter])
    part += 1
    assert (base.tolist(), whole.tolist(), whole.note) == ([0, 0, 0], [0, 1, 1], ["kept"])
    assert type(other) is lg.nn.Parameter and other.requires_grad and other.grad is not parameter.grad
    with pytest.raises(RuntimeError, match="only leaf"):
        copy.deepcopy(parameter * 2)


def test_pickle(device):
    restored = pickle.loads(pickle.dumps(lg.nn.Parameter(lg.arange(4.0).view(2, 2).T.half())))
    assert type(restored) is lg.nn.Parameter and restored.requires_grad
    assert (restored.tolist(), restored.dtype, restored.device) == ([[0, 2], [1, 3]], lg.float16, device)


def test_to_carries_gradients_between_devices(adapter):
    x = lg.tensor([1.0, 2.0], requires_grad=True)
    y = x.to("wgpu", lg.float16)
    (y * y).sum().backward()
    assert (y.device, y.dtype, x.grad.device, x.grad.tolist()) == ("wgpu", lg.float16, "numpy", [2, 4])
    assert x.to("cpu") is x and x.to(x, copy=True) is not x and "device='wgpu'" in str(y)


def test_devices_do_not_mix_except_for_host_scalars_and_indices(adapter):
    x = lg.tensor([1.0, 2.0], device="wgpu")
    assert (x * lg.tensor(2.0)).tolist() == [2, 4] and x[lg.tensor([1, 0])].tolist() == [2, 1]
    for mix in (lg.add, lg.matmul, lambda a, b: lg.cat([a, b])):
        with pytest.raises(RuntimeError, match="different devices, wgpu and numpy"):
            mix(x, lg.ones(2))


def test_masks_and_tensor_starts_are_not_read(monkeypatch, adapter):
    x = lg.zeros(4, 2, device="wgpu")
    start = lg.tensor([1], device="wgpu") + 1
    with monkeypatch.context() as patch:
        patch.setattr(type(x.device._backend), "download", None)
        x.narrow(0, start, 2).fill_(1)
        x[x == 0] = 5
        x[start] = 7
        x.index_copy_(0, start - 2, x[start] + 1)
        x[1].multinomial(1)
    assert x[:, 0].tolist() == [8, 5, 7, 1]


def test_errors_name_the_op_the_shapes_and_the_rule():
    with pytest.raises(RuntimeError, match=r"matmul: cannot multiply \(2, 3\) by \(4, 5\): the inner sizes 3 and 4"):
        lg.ones(2, 3) @ lg.ones(4, 5)


def test_what_is_missing_names_the_alternative():
    with pytest.raises(AttributeError, match="two tensors"):
        _ = lg.complex64
    with pytest.raises(TypeError, match="two tensors"):
        lg.tensor([1j])
    with pytest.raises(AttributeError, match="mpiexec"):
        _ = lg.multiprocessing


def test_speed_hints_change_nothing():
    x = lg.ones(1, pin_memory=True)
    assert x.pin_memory().to("cpu", non_blocking=True) is x
    assert lg.compile(len) is lg.compile(mode="max-autotune")(len) is len


def test_storage_key_is_equal_for_exact_aliases():
    x = lg.ones(2, 2)
    assert len({_internal.storage_key(t) for t in (x, x.detach(), x.view(4).view(2, 2))}) == 1
    assert len({_internal.storage_key(t) for t in (x, x.clone(), x.T, x[0], x[1], x.view(4))}) == 6


def test_public_functions_have_docstrings():
    named = [(module, name) for module in (lg, lg.nn.functional, lg.autograd) for name in module.__all__]
    named += [(lg.Tensor, name) for name in dir(lg.Tensor) if not name.startswith("_")]
    ours = [(name, getattr(owner, name)) for owner, name in named]
    assert [name for name, value in ours if callable(value) and not value.__doc__] == []


def test_import_loads_no_backend():
    code = "import sys, lazygrad; print([name for name in sys.modules if 'wgpu' in name or 'backends' in name])"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "[]\n"
