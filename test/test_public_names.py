"""Modules import as PyTorch's do, and show only what is public."""

import importlib.metadata
import importlib.util
import runpy
import sys
from pathlib import Path

import pytest

import lazygrad as lg

MODULES = runpy.run_path(str(Path(__file__).parent.parent / "docs" / "make_api.py"))["MODULES"]


@pytest.mark.parametrize("suffix", MODULES)
def test_a_module_can_be_imported_and_lists_only_its_public_names(suffix):
    module = importlib.import_module(f"lazygrad{suffix}")
    assert {name for name in dir(module) if not name.startswith("_")} == set(module.__all__)


@pytest.mark.parametrize(
    ("path", "name"), [("dataloader", "DataLoader"), ("dataset", "Dataset"), ("sampler", "Sampler")]
)
def test_data_classes_are_also_where_pytorch_defines_them(path, name):
    assert getattr(importlib.import_module(f"lazygrad.utils.data.{path}"), name) is getattr(lg.utils.data, name)


def test_the_version_is_the_installed_one():
    assert lg.__version__ == importlib.metadata.version("lazygrad")


@pytest.mark.parametrize(
    "suffix",
    [each for each in MODULES if not each.startswith((".backends", ".nn.dist", ".nn.lora", ".nn.mod"))],
)
def test_what_is_absent_points_to_the_device_when_read_and_when_imported(suffix):
    module = importlib.import_module(f"lazygrad{suffix}")
    with pytest.raises(AttributeError, match=r"'nothing'.*torch_device\(\)"):
        _ = module.nothing
    for statement in (f"from lazygrad{suffix} import nothing", f"import lazygrad{suffix}.nothing.more"):
        with pytest.raises(ModuleNotFoundError, match=r"'nothing'.*torch_device\(\)"):
            exec(statement)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("lg.linalg.svd", "numpy.linalg"),
        ("import lazygrad.fft", "complex numbers"),
        ("from lazygrad.nn import DataParallel", "DistributedDataParallel"),
        ("lg.ones(1).lgamma()", "lgamma"),
        ("lg.nn.ReLU().register_full_backward_hook", "backward_hook"),
        ("lg.backends.mkldnn", "mkldnn"),
        ("lg.backends.cuda.cufft_plan_cache", "cufft"),
        ("lg.backends.cudnn.is_acceptable", "is_acceptable"),
        ("lg.jit.trace", "records a function"),
    ],
)
def test_what_is_absent_names_an_alternative(source, words):
    with pytest.raises((AttributeError, ImportError), match=f"{words}.*torch_device"):
        exec(source)


def test_a_member_that_is_absent_is_not_listed_and_can_be_set():
    x = lg.ones(1)
    assert not hasattr(x, "real") and "real" not in dir(x)
    x.real = 2
    assert x.real == 2 and "real" in dir(x)


def test_the_class_lacks_an_absent_member_too(monkeypatch):
    class Determinant:
        def det(self):
            return "mine"

    class Matrix(lg.Tensor, Determinant):
        pass

    for cls in (lg.Tensor, lg.nn.Parameter):
        assert not hasattr(cls, "det") and all(hasattr(cls, name) for name in dir(cls))
    assert Matrix.det is Determinant.det and object.__new__(Matrix).det() == "mine"
    monkeypatch.setattr(lg.Tensor, "det", Determinant.det, raising=False)
    assert lg.ones(1).det() == "mine"


@pytest.mark.parametrize("name", ["lazygrad.fft", "lazygrad.nn.nothing"])
def test_an_absent_module_is_missing_as_any_other_is(name, monkeypatch):
    assert importlib.util.find_spec(name) is None
    with pytest.raises(ModuleNotFoundError, match="torch_device") as caught:
        importlib.import_module(name)
    assert caught.value.name == name

    class Plugin:
        def find_spec(self, fullname, path, target=None):
            raise LookupError(fullname)

    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path, Plugin()])
    with pytest.raises(LookupError, match=name):  # a finder that comes after ours is still asked
        importlib.import_module(name)


def test_pytorchs_hints_change_nothing():
    from lazygrad.backends import cudnn
    from lazygrad.jit import script

    def double(x):
        return x * 2

    decorators = script, lg.jit.script, lg.jit.ignore, lg.jit.ignore(drop=True), lg.jit.unused, lg.jit.export
    assert all(decorate(double) is double for decorate in decorators) and not lg.jit.is_scripting()
    with cudnn.flags(enabled=False), lg.backends.cuda.sdp_kernel(enable_flash=False):
        assert lg.jit(double)(lg.ones(())).item() == 2
    assert lg.cuda.is_bf16_supported() and lg.utils.data.get_worker_info() is None


def test_the_accelerator_is_the_default_device(device):
    assert lg.accelerator.is_available() == (device != "numpy")
    assert lg.accelerator.current_accelerator() == (None if device == "numpy" else device)
