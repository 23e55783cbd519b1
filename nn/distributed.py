"""Data parallelism over MPI: every rank holds the whole model, and they average their gradients.

    with World() as world:
        lg.set_default_device(world.device)
        model = ...
        world.broadcast_weights(model)
        ...
        loss.backward()
        world.average_gradients(model.parameters())

Tensors travel through host memory. Outside `mpiexec` there is one rank, every method does nothing, and mpi4py is
not needed.
"""

from __future__ import annotations

import atexit
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from types import TracebackType
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

import lazygrad as lg
from lazygrad import Tensor
from lazygrad.nn.module import Module

__all__ = ["World"]

BUCKET_BYTES = 32 << 20
_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")


class _RollCall:
    """Tells the ranks that one has exited, where they would otherwise wait for it for ever.

    Every exchange begins with a count of the ranks that are exiting. A rank that exits answers one last count.
    """

    def __init__(self, mpi: Any) -> None:
        self._mpi, self._all = mpi, mpi.COMM_WORLD.Dup()  # apart from the program's own messages
        self._missing = 0
        self.is_aborting = False
        atexit.register(self._leave)

    def require_everyone(self) -> None:
        if not self._missing:
            exiting = np.zeros(1, np.int32)
            self._all.Iallreduce(self._mpi.IN_PLACE, exiting).Wait()
            self._missing = int(exiting[0])
        if self._missing:
            raise RuntimeError(
                f"rank {self._all.Get_rank()} cannot go on, since {self._missing} of the {self._all.Get_size()} ranks "
                "exited: all ranks must call the same methods of World in the same order"
            )

    def _leave(self) -> None:
        if self._missing or self.is_aborting or self._mpi.Is_finalized():
            return
        exiting = np.ones(1, np.int32)
        request = self._all.Iallreduce(self._mpi.IN_PLACE, exiting)
        while not request.Test():
            time.sleep(0.001)  # Wait would spin, and another rank may have long to go


@cache
def _roll_call(mpi: Any) -> _RollCall:
    """One for the process, however many worlds it makes."""
    return _RollCall(mpi)


class World:
    """The processes that `mpiexec` started: `size` of them, this one being `rank`, and `local_rank` on its host.

    Use it in a `with` block. A rank that leaves the block by an exception, or by `sys.exit` with a status other than 0,
    ends the whole job when it exits. After `sys.exit(0)` the others go on. All ranks must call the same methods in the
    same order, and a method raises if it needs a rank that has exited.
    """

    def __init__(self) -> None:
        self.rank, self.local_rank, self.size = 0, 0, 1
        launched = max(int(os.environ.get(name) or 1) for name in _SIZE_VARIABLES)
        if launched == 1 and "PMIX_RANK" not in os.environ:
            return
        try:
            from mpi4py import MPI
        except (ImportError, RuntimeError) as error:
            advice = 'run pip install ".[mpi]" in a clone of lazygrad'
            raise RuntimeError(f"running under MPI needs mpi4py: {advice} ({error})") from None
        self._mpi, self._all = MPI, MPI.COMM_WORLD
        self.rank, self.size = self._all.Get_rank(), self._all.Get_size()
        if self.size < launched:
            raise RuntimeError(f"{launched} ranks were started but mpi4py sees {self.size}: use its own MPI's mpiexec")
        self.local_rank = self._all.Split_type(MPI.COMM_TYPE_SHARED).Get_rank()
        self._roll_call = _roll_call(MPI)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        status = _exit_status(error)
        if status and self.size > 1:
            from mpi4py.run import set_abort_status

            set_abort_status(status)
            self._roll_call.is_aborting = True

    @property
    def device(self) -> lg.device:
        """This rank's device: the ranks of a host take its GPUs in turn, unless BACKEND names one by number."""
        default = lg.get_default_device()
        if self.size == 1 or default.index or ":" in os.environ.get("BACKEND", ""):
            return default
        # One card can be listed under several graphics APIs, and beside a weaker kind of adapter.
        listed = [info for info in lg.devices() if lg.device(info.device).type == default.type]
        alike = [info.device for info in listed if (info.api, info.type) == (listed[0].api, listed[0].type)]
        return lg.device(alike[self.local_rank % len(alike)])

    def sum(self, values: Sequence[float]) -> list[float]:
        """Each of `values`, summed over the ranks."""
        totals = np.array(values, np.float64)
        if self.size > 1:
            self._communicator().Allreduce(self._mpi.IN_PLACE, totals)
        return [float(total) for total in totals]

    def broadcast_weights(self, module: Module) -> None:
        """Give every rank the parameters and buffers of rank 0."""
        self._broadcast([*module.parameters(), *module.buffers()])

    def _communicator(self) -> Any:
        """MPI's, for one exchange. It raises if a rank has exited."""
        self._roll_call.require_everyone()
        return self._all

    def _broadcast(self, tensors: Sequence[Tensor], source: int = 0) -> None:
        if self.size == 1 or not tensors:
            return
        communicator = self._communicator()
        for tensor in tensors:
            array = np.asarray(tensor.detach().numpy(), order="C")
            communicator.Bcast(array.reshape(-1).view(np.uint8), source)
            tensor.detach().copy_(lg.tensor(array, dtype=tensor.dtype, device=tensor.device))

    def average_gradients(self, parameters: Iterable[Tensor], bucket_bytes: int = BUCKET_BYTES) -> None:
        """Replace each gradient by its mean over the ranks, in messages of about `bucket_bytes`.

        16-bit gradients travel as float32. A gradient that only some ranks have counts as zero on the others.
        """
        if self.size == 1:
            return
        given = list(parameters)
        holders = self.sum([parameter.grad is not None for parameter in given])
        used = [parameter for parameter, count in zip(given, holders, strict=True) if count]
        lg.realize(*[parameter.grad for parameter in used if parameter.grad is not None])
        # Each bucket is on the wire while the next is read from the device.
        sent: list[tuple[list[Tensor], NDArray[Any], Callable[[], object]]] = []
        for bucket in _buckets(used, bucket_bytes):
            flat = np.concatenate([_gradient_on_host(parameter) for parameter in bucket])
            sent.append((bucket, flat, self._all.Iallreduce(self._mpi.IN_PLACE, flat).Wait))
        for bucket, flat, wait in sent:
            wait()
            flat /= self.size
            pieces = np.split(flat, np.cumsum([parameter.numel() for parameter in bucket])[:-1])
            for parameter, piece in zip(bucket, pieces, strict=True):
                parameter.grad = lg.tensor(
                    piece.reshape(parameter.shape), dtype=parameter.dtype, device=parameter.device
                )


def _exit_status(error: BaseException | None) -> int:
    """The status with which Python exits, if nothing catches `error`."""
    if isinstance(error, SystemExit):
        return int(error.code) if isinstance(error.code, int) else int(error.code is not None)
    if isinstance(error, KeyboardInterrupt):
        return 130
    return int(error is not None)


def _gradient_on_host(parameter: Tensor) -> NDArray[Any]:
    dtype = np.float64 if parameter.dtype is lg.float64 else np.float32
    if parameter.grad is None:
        return np.zeros(parameter.numel(), dtype)
    return parameter.grad.numpy().astype(dtype, copy=False).reshape(-1)


def _buckets(parameters: list[Tensor], bucket_bytes: int) -> Iterator[list[Tensor]]:
    bucket: list[Tensor] = []
    filled = 0
    for parameter in parameters:
        bucket.append(parameter)
        filled += max(parameter.itemsize, 4) * parameter.numel()
        if filled >= bucket_bytes:
            yield bucket
            bucket, filled = [], 0
    if bucket:
        yield bucket


def __dir__() -> list[str]:
    return __all__
