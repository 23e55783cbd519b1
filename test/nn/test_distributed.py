"""`World`, and PyTorch's names for it. The tests of the gpt2 example also start real ranks."""

import subprocess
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


def test_a_group_of_one_needs_no_mpi_and_works_under_jit(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    dist = lg.distributed
    with pytest.raises(ValueError, match="init_process_group first"):
        dist.get_rank()
    with pytest.raises(RuntimeError, match="mpiexec -n 2"):
        dist.init_process_group("nccl", world_size=2, rank=0)
    dist.init_process_group("nccl")
    try:
        model = lg.nn.parallel.DistributedDataParallel(lg.nn.Linear(1, 1), device_ids=[0])
        step = lg.jit(lambda x: model(x).sum().backward())
        for _ in range(3):
            step(lg.ones(1))
        assert (dist.get_rank(), dist.get_world_size(), model.module.weight.grad.item()) == (0, 1, 3)
        assert list(model.state_dict()) == ["module.weight", "module.bias"]
    finally:
        dist.destroy_process_group()
    assert not dist.is_initialized()


TWO_RANKS = """
import os
import pytest
import lazygrad as lg
import lazygrad.distributed as dist

lg.set_default_device("numpy")
rank = int(os.environ["RANK"])
dist.init_process_group()
assert (dist.get_rank(), dist.get_world_size(), os.environ["WORLD_SIZE"]) == (rank, 2, "2")

for op, expected in {"SUM": 5, "AVG": 2.5, "PRODUCT": 6, "MIN": 2, "MAX": 3}.items():
    x = lg.tensor(2.0 + rank, dtype=lg.bfloat16)
    dist.all_reduce(x, getattr(dist.ReduceOp, op))
    assert x.item() == expected
x, parts = lg.tensor([[rank, 2**40]]), [lg.zeros(1, 2, dtype=lg.int64) for _ in range(2)]
dist.all_gather(parts, x)
dist.broadcast(x[:, 0], 1)
assert (lg.cat(parts).tolist(), x.tolist()) == ([[0, 2**40], [1, 2**40]], [[1, 2**40]])
with pytest.raises(RuntimeError, match="different calls"):
    dist.all_reduce(lg.ones(1 + rank))
dist.barrier()

class Model(lg.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = lg.nn.Parameter(lg.tensor([1.0 + rank])), lg.nn.Buffer(lg.zeros(1))

    def forward(self, x):
        self.seen += x
        return {"y": (self.weight * x).view(())}

model = lg.nn.parallel.DistributedDataParallel(Model())
weight, x = model.module.weight, lg.tensor([2.0 + 4 * rank])
assert weight.item() == 1
with model.no_sync():
    y = model(x)["y"]
y.backward()
assert weight.grad.item() == x.item()
y = model(x)["y"]
y *= 3  # which replaces the history of a view
y.backward()
assert (weight.grad.item(), model.module.seen.item()) == (16, 4)
if rank == 0:  # neither of these involves the other rank
    model.module(x)["y"].backward()
    with lg.no_grad():
        model(x)
with pytest.raises(RuntimeError, match="jit the forward method"):
    lg.jit(model)(x)
model.module.forward = lg.jit(model.module.forward)
for _ in range(3):
    model.zero_grad()
    model(x)["y"].backward()
    assert weight.grad.item() == 4
print("done")
"""


@pytest.mark.long
def test_two_ranks(mpiexec):
    done = subprocess.run([*mpiexec, sys.executable, "-c", TWO_RANKS], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout.count("done")) == (0, 2), done.stderr
