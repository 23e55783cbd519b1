"""What a backend provides: memory, and a way to run a `Program`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lazygrad.graph.cache import BoundedCache
from lazygrad.graph.program import Program
from lazygrad.ops.dtypes import DType, Number
from lazygrad.runtime.index_faults import IndexFaults

PLAN_CACHE_STEPS = 600_000  # plans are weighed by their steps and statements, since their memory follows those
MATRIX_FEATURE = "matrix-"  # starts each feature that names the shape of a matrix unit, as in matrix-16x16x16


@dataclass
class Stats:
    """Counters of one device since the process began."""

    launches: int = 0
    submits: int = 0
    compiles: int = 0
    bytes_live: int = 0
    bytes_peak: int = 0
    index_errors: int = 0  # reads that raised for a bad index; before each, writes may have been skipped

    def _count_bytes(self, change: int) -> None:
        self.bytes_live += change
        self.bytes_peak = max(self.bytes_peak, self.bytes_live)


@dataclass(frozen=True)
class DeviceInfo:
    """One entry of `devices()`."""

    device: str  # what to pass as `device=`
    name: str
    api: str
    type: str
    features: tuple[str, ...] = ()
    limits: dict[str, int] = field(default_factory=dict)
    version: str = ""  # of the library or the driver behind it


class Buffer:
    """The elements of one node, in row-major order. Its memory is freed when the last reference goes."""

    # The least and greatest element, for integers that came from the host. A write leaves none.
    bounds: tuple[int, int] | None = None
    # A copy that is on its way to the host: something that waits for the bytes, and where in them it starts.
    mirror: tuple[Callable[[], bytes], int] | None = None


class Executable(ABC):
    """A compiled program."""

    outputs: tuple[int, ...]  # the steps whose values `run` returns: the roots in order, then others worth keeping
    overwrites: tuple[int, ...]  # the positions in `inputs` of the buffers that `run` may use up
    weight = 0  # the statements of its kernels
    is_general = False  # whether it runs a plan that serves other sizes too

    def renewed(self) -> Executable:
        """What to run in place of a general one from now on: itself, until its sizes have earned their own plan."""
        return self

    def repeated(self, times: int, carried: Mapping[int, int]) -> Executable | None:
        """One that does the work so many times in a row, if that can be had without scheduling.

        `carried` maps positions in `outputs` to those in `inputs`: each run takes them from the run before.
        """
        return None

    @abstractmethod
    def run(self, inputs: Sequence[Buffer], scalars: Sequence[Number], reads: Sequence[int] = ()) -> list[Buffer]:
        """Start the work and return a Buffer for each output. If it raises, no input has changed.

        An output's Buffer is new, or is that of an input which it has overwritten.
        `reads` hints at the positions in `outputs` that the host is about to read.
        """


class Backend(ABC):
    """One open device."""

    is_host = False  # whether reading a value is free of any wait for a device
    has_float64 = True  # without it, float64 is stored whole but computed in float32
    fuses_attention = False  # whether it runs Op.ATTENTION, for heads up to `attention_width` wide
    attention_width = 0
    narrow_attention = False  # whether attention on 16-bit floats should store its results in 16 bits too

    def __init__(self, info: DeviceInfo) -> None:
        self.info = info
        self.stats = Stats()
        self.index_faults = IndexFaults(self.is_host)
        self._plans: BoundedCache[Program, Executable] = BoundedCache(PLAN_CACHE_STEPS)

    def executable(self, program: Program) -> Executable:
        executable = self._plans.get(program)
        if executable is None:
            executable = self.compile(program)
            if not executable.is_general:
                self._plans.put(program, executable, weight=len(program.arities) + executable.weight + 100)
        return executable

    def flush(self) -> None:  # noqa: B027 - most backends hold nothing back
        """Start any work that is being held back."""

    def release_memory(self) -> None:  # noqa: B027
        """Hand back the memory that is being kept for later tensors."""

    def forget_plans(self) -> None:
        self._plans = BoundedCache(PLAN_CACHE_STEPS)

    @abstractmethod
    def compile(self, program: Program) -> Executable: ...

    @abstractmethod
    def upload(self, array: NDArray[Any]) -> Buffer:
        """Copy a C-contiguous array that already has a storage dtype."""

    @abstractmethod
    def download(self, buffer: Buffer, size: int, dtype: DType) -> NDArray[Any]:
        """A flat copy that the caller owns. If a CHECK has failed since the last one, it raises that instead."""

    @abstractmethod
    def copy(self, buffer: Buffer) -> Buffer: ...

    @abstractmethod
    def synchronize(self) -> None: ...


def integer_bounds(array: NDArray[Any]) -> tuple[int, int] | None:
    if array.size and np.issubdtype(array.dtype, np.integer):
        return int(array.min()), int(array.max())
    return None


def index_error(index: int, size: int) -> IndexError:
    return IndexError(f"index {index} is out of range for a dimension of size {size}")
