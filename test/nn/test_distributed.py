"""What needs no second rank. The tests of the gpt2 example start real ones."""

import sys

import pytest

import lazygrad as lg
from lazygrad.nn.distributed import World
from lazygrad.runtime.backend import DeviceInfo


def test_one_rank_needs_no_mpi_and_several_say_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with World() as world:
        assert (world.rank, world.size, world.device, world.sum([1, 2])) == (0, 1, "numpy", [1, 2])
    monkeypatch.setenv("PMI_SIZE", "2")
    with pytest.raises(RuntimeError, match=r"\.\[mpi\]"):
        World()


def test_ranks_take_the_gpus_in_turn(monkeypatch):
    kinds = [("Vulkan", "discrete"), ("Vulkan", "discrete"), ("OpenGL", "discrete"), ("Vulkan", "cpu")]
    adapters = [DeviceInfo(f"wgpu:{index}", "card", *kind) for index, kind in enumerate(kinds)]
    monkeypatch.setattr(lg, "devices", lambda: [*adapters, DeviceInfo("numpy", "host", "numpy", "cpu")])
    monkeypatch.setattr(lg, "get_default_device", lambda: lg.device("wgpu"))
    monkeypatch.delenv("BACKEND", raising=False)
    world = World()
    world.size, taken = 3, []
    for world.local_rank in range(3):
        taken.append(world.device.index)
    assert taken == [0, 1, 0]
    monkeypatch.setenv("BACKEND", "wgpu:0")
    world.local_rank = 1
    assert world.device.index == 0
