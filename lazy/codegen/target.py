"""What the scheduler and the skeletons know about a device."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from lazygrad.codegen.index import ceil_div, power_of_two
from lazygrad.ops.dtypes import DType, float16

WORD = 4  # bytes in the usual register
WIDEST_LOAD = 16  # bytes

UNIT_SHARED_BYTES = 48 << 10  # for all the workgroups on a unit together, under NVIDIA's Vulkan driver

CHUNK = 8  # 16-bit elements in 16 bytes, which is the unit of every copy to shared memory for a tensor core

# On devices whose tensor cores have NVIDIA's layout.
SUBGROUP = 32  # threads that multiply from their registers together
WARPGROUP = 128  # threads that multiply from shared memory together, where the device can


class MatrixUnit(NamedTuple):
    """A tensor core with opaque fragments: a subgroup adds the product of m x k and k x n float16 to float32 sums."""

    m: int
    n: int
    k: int
    threads: int  # in that subgroup
    pins_width: bool = False  # whether a kernel asks for subgroups of that width, where it might get others

    @property
    def is_usable(self) -> bool:
        """Our tiles are powers of two, and are copied in whole chunks."""
        return all(size >= CHUNK and size == power_of_two(size) for size in (self.m, self.n, self.k, self.threads))


@dataclass(frozen=True)
class Limits:
    """The defaults are what WebGPU promises in every browser."""

    bindings: int = 8  # buffers in one kernel
    binding_bytes: int = 128 << 20  # a larger buffer is bound in several segments
    buffer_bytes: int = 256 << 20
    shared_bytes: int = 16 << 10
    threads: int = 256  # in a workgroup
    subgroup: int = 1  # this many neighbouring threads, or more, can exchange registers
    loop_steps: int = 1 << 62  # iterations that one thread may run, all its loops together
    units: int = 128  # a guess at how many large workgroups run at once
    unroll: bool = True  # false where compiling long code costs more than running loops
    is_shader: bool = True  # whether a driver compiles the kernels, which cannot be told how many registers to use
    float64: bool = False  # whether there is arithmetic on 64-bit floats
    packs_float16: bool = False  # whether WGSL's own conversion to it is known to round as IEEE 754 says
    matrix_bytes: int = 0  # shared memory for a kernel on tensor cores with NVIDIA's layout, or 0 if there are none
    matrix_threads: int = SUBGROUP  # the most threads that can multiply together: a SUBGROUP, or a WARPGROUP
    matrix_unit: MatrixUnit | None = None  # in place of those two, where WGSL reaches the tensor cores

    def has_tensor_cores_for(self, dtype: DType | None) -> bool:
        """`dtype` is that of 16-bit operands, or None for any others."""
        if self.matrix_unit is not None:
            return dtype is float16
        return dtype is not None and self.matrix_bytes > 0

    def segments(self, nbytes: int) -> int:
        """How many bindings a buffer takes."""
        return 1 if nbytes <= self.binding_bytes else int(ceil_div(nbytes, self.binding_bytes))
