import pytest


@pytest.fixture(params=["wgpu", pytest.param("dawn", marks=pytest.mark.dawn), "cuda"])
def gpu(request):
    """The name of each kind of GPU device. Skips the test where there is none."""
    request.getfixturevalue({"wgpu": "adapter", "dawn": "dawn", "cuda": "card"}[request.param])
    return request.param


@pytest.fixture(params=["wgpu", pytest.param("dawn", marks=pytest.mark.dawn)])
def webgpu(request):
    """The same, for the devices of the wgpu backend."""
    request.getfixturevalue({"wgpu": "adapter", "dawn": "dawn"}[request.param])
    return request.param
