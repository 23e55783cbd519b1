"""The functions of `torch.distributed`, over `World`. Users import them from `lazygrad.distributed`."""

from __future__ import annotations

import os
from typing import Any

import numpy as np

import lazygrad as lg
from lazygrad import Tensor, _internal
from lazygrad.nn.distributed import World

# What `torchrun` would set, and where MPICH, Open MPI, MVAPICH and Slurm have it.
_LAUNCHERS = (
    ("PMI_RANK", "MPI_LOCALRANKID", "PMI_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_LOCALID", "SLURM_STEP_NUM_TASKS"),
)

_world: World | None = None


def export_ranks() -> None:
    """Scripts look for RANK in the environment to learn that they are one of several, before they call anything."""
    for names in _LAUNCHERS:
        if all(name in os.environ for name in names):
            for ours, theirs in zip(("RANK", "LOCAL_RANK", "WORLD_SIZE"), names, strict=True):
                os.environ.setdefault(ours, os.environ[theirs])
            return


class ReduceOp:
    """How `all_reduce` combines the ranks' values: `SUM`, `AVG`, `PRODUCT`, `MIN` or `MAX`."""

    SUM = "sum"
    AVG = "average"
    PRODUCT = "product"
    MIN = "minimum"
    MAX = "maximum"


def is_available() -> bool:
    """Always True: one rank needs no MPI."""
    return True


def is_initialized() -> bool:
    """Whether `init_process_group` has been called."""
    return _world is not None


def init_process_group(
    backend: str | None = None,
    init_method: str | None = None,
    timeout: object = None,
    world_size: int = -1,
    rank: int = -1,
    *,
    device_id: object = None,
) -> None:
    """Join the processes that `mpiexec` started. `world_size` and `rank`, if given, must be what it says.

    They always talk through MPI, so `backend`, `init_method`, `timeout` and `device_id` are ignored.
    """
    global _world
    if _world is not None:
        raise ValueError("init_process_group: it has already been called")
    world = World()
    size = world_size if world_size != -1 else int(os.environ.get("WORLD_SIZE", world.size))
    if size != world.size:
        raise RuntimeError(
            f"init_process_group: the script expects {size} ranks, and MPI has {world.size}: "
            f"start it with `mpiexec -n {size} python ...`, not with torchrun or by spawning processes"
        )
    if rank not in (-1, world.rank):
        raise RuntimeError(f"init_process_group: this process is rank {world.rank}, not {rank}")
    _world = world


def joined(name: str, group: object = None, async_op: bool = False) -> World:
    if _world is None:
        raise ValueError(f"{name}: call lazygrad.distributed.init_process_group first")
    if group is not None or async_op:
        raise NotImplementedError(f"{name}: there is only the group of all ranks, and no async_op")
    return _world


def destroy_process_group(group: None = None) -> None:
    """Undo `init_process_group`."""
    global _world
    joined("destroy_process_group", group)
    _world = None


def get_rank(group: None = None) -> int:
    """This process's number, from 0."""
    return joined("get_rank", group).rank


def get_world_size(group: None = None) -> int:
    """The number of processes."""
    return joined("get_world_size", group).size


def barrier(group: None = None, async_op: bool = False, device_ids: object = None) -> None:
    """Wait until every rank has called this."""
    joined("barrier", group, async_op).sum([0])


def _agreed(name: str, world: World, tensor: Tensor, setting: object = None) -> Any:
    """MPI's communicator, once every rank is known to make this very call. Otherwise they would swap garbage."""
    communicator = world._communicator()
    calls = communicator.allgather(f"{name}({tensor.dtype.name} {tuple(tensor.shape)}, {setting})")
    if len(set(calls)) > 1:
        raise RuntimeError(f"{name}: the ranks made different calls: {', '.join(calls)}")
    return communicator


def all_reduce(tensor: Tensor, op: str = ReduceOp.SUM, group: None = None, async_op: bool = False) -> None:
    """Replace `tensor` on every rank by its sum over the ranks, or by another `op` of them."""
    world = joined("all_reduce", group, async_op)
    _internal.need_tensors("all_reduce", tensor)
    if op not in (ReduceOp.SUM, ReduceOp.AVG, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX):
        raise TypeError(f"all_reduce: op must be a member of ReduceOp, not {op!r}")
    if world.size == 1:
        return
    mpi = world._mpi
    combine = {ReduceOp.PRODUCT: mpi.PROD, ReduceOp.MIN: mpi.MIN, ReduceOp.MAX: mpi.MAX}.get(op, mpi.SUM)
    values = np.array(_internal.wide(tensor.detach()).numpy(), order="C")
    _agreed("all_reduce", world, tensor, op).Allreduce(mpi.IN_PLACE, values.reshape(-1), combine)
    result = lg.tensor(values, device=tensor.device)
    tensor.detach().copy_(result / world.size if op == ReduceOp.AVG else result)


def broadcast(tensor: Tensor, src: int, group: None = None, async_op: bool = False) -> None:
    """Replace `tensor` on every rank by that of rank `src`."""
    world = joined("broadcast", group, async_op)
    _internal.need_tensors("broadcast", tensor)
    if not 0 <= src < world.size:
        raise ValueError(f"broadcast: there is no rank {src} among {world.size}")
    if world.size > 1:
        _agreed("broadcast", world, tensor, src)
        world._broadcast([tensor], src)


def all_gather(tensor_list: list[Tensor], tensor: Tensor, group: None = None, async_op: bool = False) -> None:
    """Write each rank's `tensor` to its entry of `tensor_list`, on every rank."""
    world = joined("all_gather", group, async_op)
    _internal.need_tensors("all_gather", tensor, *tensor_list)
    if len(tensor_list) != world.size or any(entry.shape != tensor.shape for entry in tensor_list):
        raise RuntimeError(f"all_gather: needs a list of {world.size} tensors of shape {tuple(tensor.shape)}")
    parts = [tensor.numpy()]
    if world.size > 1:
        parts = _agreed("all_gather", world, tensor).allgather(parts[0])
    for entry, part in zip(tensor_list, parts, strict=True):
        entry.detach().copy_(lg.tensor(part, device=entry.device))
