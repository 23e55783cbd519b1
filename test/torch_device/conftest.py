"""The tests of `torch_device()`. It changes PyTorch for the whole process, so they have a run of their own:

    make test-torch

`wgpu` is the PyTorch device, over numpy unless the test also takes `device`. An op that runs on the CPU fails a test.
"""

import pytest
import torch

import lazygrad as lg


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", "error:.*so it runs on the CPU")


@pytest.fixture(autouse=True)
def wgpu():
    device = lg.torch_device()
    from lazygrad.nn._torch import fallback

    fallback.warned.clear()
    torch.manual_seed(0)
    return device


@pytest.fixture
def recordings(monkeypatch):
    """A list that gets an entry whenever `jit` records."""
    from lazygrad.capture.jit import _Jitted

    made, record = [], _Jitted.record
    monkeypatch.setattr(_Jitted, "record", lambda *args: made.append(1) or record(*args))
    return made
