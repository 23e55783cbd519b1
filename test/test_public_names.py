"""Modules import as PyTorch's do, and show only what is public."""

import importlib
import runpy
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


def test_what_is_absent_from_a_submodule_names_an_alternative():
    with pytest.raises(AttributeError, match="requires_grad_"):
        _ = lg.autograd.Variable
    with pytest.raises(AttributeError, match=r"lazygrad\.autocast"):
        _ = lg.cuda.amp
    with pytest.raises(AttributeError, match=r"numpy\.linalg"):
        _ = lg.linalg.svd


def test_the_accelerator_is_the_default_device(device):
    assert lg.accelerator.is_available() == (device != "numpy")
    assert lg.accelerator.current_accelerator() == (None if device == "numpy" else device)
