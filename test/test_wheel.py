"""A wheel holds the whole library, and works away from the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
FOLDERS = {"lazy": "lazygrad", **{name: f"lazygrad/{name}" for name in ("ops", "backends", "nn", "examples")}}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy, so that the build neither writes to the checkout nor finds an earlier build's files."""
    copy = tmp_path_factory.mktemp("source")
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__", ".*"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)
    return copy


@pytest.fixture(scope="module")
def installed(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    build = "import sys, setuptools.build_meta as backend; backend.build_wheel(sys.argv[1])"
    result = subprocess.run([sys.executable, "-I", "-c", build, folder], cwd=source, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    (wheel,) = folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder / "site")
    return folder / "site"


def files(folder):
    paths = folder.rglob("*")
    return {path.relative_to(folder).as_posix() for path in paths if path.is_file() and path.suffix != ".pyc"}


def python(installed, *arguments):
    """Runs without `site`, which would bring in the editable install."""
    path = os.pathsep.join([str(installed), sysconfig.get_path("purelib"), sysconfig.get_path("platlib")])
    environment = {**os.environ, "PYTHONPATH": path, "BACKEND": "numpy"}
    command = [sys.executable, "-S", *arguments]
    result = subprocess.run(command, cwd=installed.parent, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_it_holds_every_module_and_data_file_and_nothing_else(source, installed):
    expected = {f"{package}/{name}" for folder, package in FOLDERS.items() for name in files(source / folder)}
    assert {name for name in files(installed) if ".dist-info/" not in name} == expected


def test_it_runs_outside_the_checkout(installed):
    program = "import lazygrad as lg; print(lg.__file__); print(lg.nn.GELU()(lg.ones(2) * 12).sum().item())"
    location, total = python(installed, "-c", program).splitlines()
    assert Path(location).is_relative_to(installed)
    assert float(total) == 24
    assert "--prompt" in python(installed, "-m", "lazygrad.examples.gpt2", "generate", "--help")
