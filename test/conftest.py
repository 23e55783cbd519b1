"""Fixtures for the whole suite.

A test that compares a device with PyTorch takes `reference`, which is lazygrad on numpy where PyTorch is missing. One
that needs PyTorch itself takes `torch`. The run ends by saying what was skipped, and how to run it.

With `--no-skips`, as in CI, a missing wgpu adapter, browser, NVRTC, PyTorch or Jupyter fails the tests that need it.
`--device NAME` runs only the tests that take a device, on that one, which may come from another package.
"""

import functools
import gc
import importlib.util
import os
import shutil
import signal
import sys

import pytest
from support import skips
from support.reference import Reference

import lazygrad as lg
from lazygrad.runtime import devices
from lazygrad.runtime.gpu.launcher import KernelBackend
from lazygrad.tensor import evaluation

# Marks a test's report, which is all that reaches the summary from another process.
AGAINST_NUMPY = ("reference", "numpy")


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail a test that lacks wgpu, PyTorch or the like")
    parser.addoption("--device", action="append", help="run the tests that every backend must pass on this one alone")
    parser.addoption("--long", action="store_true", help="also run the long tests, as CI does")
    parser.addoption("--slow", action="store_true", help="also run those that are too slow even for CI")
    parser.addoption("--seeds", metavar="START:STOP", help="give the tests that draw random inputs these seeds")


@functools.cache
def has_adapter():
    return bool(devices.backend_module("wgpu").list_devices())


@functools.cache
def has_pytorch():
    return importlib.util.find_spec("torch") is not None


@functools.cache
def has_card():
    return bool(devices.backend_module("cuda").list_devices())


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _forbid_skip(item.config, (yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _forbid_skip(collector.config, (yield))


def _forbid_skip(config, report):
    if config.getoption("--no-skips") and report.skipped and isinstance(report.longrepr, tuple):
        reason = report.longrepr[2]
        need = skips.lacking(reason)
        if need and need.required:
            report.outcome, report.longrepr = "failed", f"--no-skips forbids this: {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)  # so that these lines come after pytest's own lists
def pytest_terminal_summary(terminalreporter):
    yield
    reports = terminalreporter.stats
    compared = sum(AGAINST_NUMPY in report.user_properties for report in reports.get("passed", []))
    if compared:
        terminalreporter.write_line(f"Passed against the numpy backend in place of PyTorch ({compared:,}).")
    for line in skips.summary(report.longrepr[2] for report in reports.get("skipped", [])):
        terminalreporter.write_line(line, yellow=True)


@pytest.fixture(scope="session")
def adapter():
    """Skips the test where wgpu has nothing to run on."""
    if not has_adapter():
        pytest.skip("no wgpu adapter: on Debian, install mesa-vulkan-drivers")


@pytest.fixture(scope="session")
def card():
    """The backend of the first CUDA device. Skips the test, with the reason, where there is none."""
    try:
        return devices.resolve("cuda")._backend
    except RuntimeError as error:
        pytest.skip(f"no CUDA device: {error}")


@pytest.fixture(scope="session")
def dawn(pytestconfig):
    """The backend of the first Dawn device. Unless that was asked for, it skips the test where there is none."""
    try:
        return devices.resolve("dawn")._backend
    except RuntimeError as error:
        if "dawn" in (pytestconfig.getoption("--device") or ()):
            raise
        pytest.skip(f"no Dawn device: {str(error).splitlines()[0]}")


def pytest_generate_tests(metafunc):
    chosen = metafunc.config.getoption("--device")
    if "device" in metafunc.fixturenames:
        metafunc.parametrize("device", chosen or ["numpy", "wgpu", *["cuda"] * has_card()], indirect=True)
    if "other_device" in metafunc.fixturenames:
        metafunc.parametrize("other_device", chosen or ["cuda"], indirect=True)


def _is_for(devices, item):
    """Whether a test takes any device, or is marked with the name of one of these."""
    return {"device", "other_device"}.intersection(item.fixturenames) or any(map(item.get_closest_marker, devices))


def pytest_collection_modifyitems(config, items):
    if chosen := config.getoption("--device"):
        items[:] = [item for item in items if _is_for(chosen, item)]
    for marker in ("long", "slow"):
        for item in items:
            if item.get_closest_marker(marker) and not config.getoption(f"--{marker}"):
                item.add_marker(pytest.mark.skip(reason=f"it needs --{marker}"))


@pytest.fixture
def device(request):
    """Runs the test once with each backend as the default device, and gives its name."""
    if request.param == "wgpu":
        request.getfixturevalue("adapter")
    name = request.getfixturevalue("_browser_device") if request.param == "chromium" else request.param
    devices.set_default_device(name)
    return name


@pytest.fixture(scope="module")
def chromium():
    """Headless Chromium with WebGPU. Skips the test where it or Playwright is missing."""
    with importlib.import_module("support.browser").launch() as browser:
        yield browser


@pytest.fixture
def page(chromium, tmp_path):
    """A blank page, which is served the files of `tmp_path`."""
    with importlib.import_module("support.browser").open_page(chromium, tmp_path) as opened:
        yield opened


@pytest.fixture(scope="module")
def _browser_device(chromium, tmp_path_factory):
    """For `--device chromium`: the kernels that an export would hold, run by the browser."""
    with importlib.import_module("support.browser").open_page(chromium, tmp_path_factory.mktemp("blank")) as opened:
        yield str(importlib.import_module("support.chromium_device").chromium_device(opened))


@pytest.fixture
def other_device(request):
    """The name of a device that is neither numpy nor wgpu: "cuda", or the one that `--device` names."""
    if not request.config.getoption("--device"):
        request.getfixturevalue("card")
    return request.getfixturevalue("_browser_device") if request.param == "chromium" else request.param


@pytest.fixture(autouse=True)
def _default_device():
    """A test that asks for no device runs on numpy, whatever the machine has and whatever ran before."""
    devices.set_default_device("numpy")


@pytest.fixture(autouse=True)
def _nothing_unread():
    """What earlier tests left pending must not be computed in this one, nor put off its surveys."""
    evaluation._unread = evaluation._Unread()


@pytest.fixture(autouse=True)
def _no_sizes_seen():
    """The sizes of earlier tests must not make this one's plans general."""
    for device in devices._known.values():
        if isinstance(device._opened, KernelBackend):
            device._opened.forget_sizes()


@pytest.fixture(autouse=True)
def _ctrl_c_works():
    """A shell starts its background jobs with Ctrl-C ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture(autouse=True, scope="module")
def _short_collections():
    """Hide from the collector what earlier files left alive. Late in a run, each full pass over it takes seconds."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def torch():
    """The PyTorch module."""
    if not has_pytorch():
        pytest.skip("PyTorch is not installed: pip install torch==2.13.0")
    return importlib.import_module("torch")


@pytest.fixture
def mpiexec():
    """The start of a command that runs two ranks."""
    pytest.importorskip("mpi4py")
    program = shutil.which("mpiexec", path=os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]))
    if program is None:
        pytest.skip("no mpiexec: pip install mpich")
    return [program, "-n", "2"]


@pytest.fixture
def reference(request, device):
    """What to compare `device` with: PyTorch, or else lazygrad on numpy. Only PyTorch can check numpy itself."""
    if has_pytorch() or lg.get_default_device() == "numpy" or request.config.getoption("--no-skips"):
        return Reference(request.getfixturevalue("torch"))
    request.node.user_properties.append(AGAINST_NUMPY)
    return Reference(lg)
