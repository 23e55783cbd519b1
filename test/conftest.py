"""Fixtures for the whole suite.

With `--no-skips`, as in CI, a missing wgpu adapter or a missing PyTorch fails the tests that need it.
"""

import functools
import importlib

import pytest

from lazygrad.runtime import devices


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail a test that needs wgpu or PyTorch and finds none")
    parser.addoption("--seeds", metavar="START:STOP", help="run the random programs of these seeds in test/fuzz")


@functools.cache
def has_adapter():
    return bool(devices.backend_module("wgpu").list_devices())


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _forbid_skip(item.config, (yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _forbid_skip(collector.config, (yield))


def _forbid_skip(config, report):
    if config.getoption("--no-skips") and report.skipped and isinstance(report.longrepr, tuple):
        reason = report.longrepr[2]
        if any(word in reason.lower() for word in ("no wgpu adapter", "torch", "transformers")):
            report.outcome, report.longrepr = "failed", f"--no-skips forbids this: {reason}"
    return report


@pytest.fixture(scope="session")
def adapter():
    """Skips the test where wgpu has nothing to run on."""
    if not has_adapter():
        pytest.skip("no wgpu adapter: on Debian, install mesa-vulkan-drivers")


@pytest.fixture(params=["numpy", "wgpu"])
def device(request):
    """Runs the test once with each backend as the default device, and gives its name."""
    if request.param == "wgpu":
        request.getfixturevalue("adapter")
    devices.set_default_device(request.param)
    return request.param


@pytest.fixture(autouse=True)
def _default_device():
    """A test that asks for no device runs on numpy, whatever the machine has and whatever ran before."""
    devices.set_default_device("numpy")


@pytest.fixture(scope="session")
def torch():
    """The PyTorch module."""
    try:
        return importlib.import_module("torch")
    except ModuleNotFoundError:
        pytest.skip("PyTorch is not installed: pip install torch==2.13.0")
