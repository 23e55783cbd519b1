"""The kernel IR: typed statements that name no shading language. Skeletons write it and backends print it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import auto
from functools import cache, cached_property
from typing import Any, Literal, NamedTuple

from lazygrad.ops import dtypes
from lazygrad.ops.dtypes import DType, Number
from lazygrad.ops.enums import QuickEnum
from lazygrad.ops.primitives import Op

CACHED_STATEMENTS = 300_000  # in each cache of kernels

new_tuple = tuple.__new__  # makes a NamedTuple from all its fields, in half the time of calling its class

Type = Literal["f32", "i32", "u32", "bool", "f64", "i64", "left", "right", "sums"]  # the last three are fragments
WIDE_TYPES = ("f64", "i64")  # each takes two words, and only f64 on a device that has it comes in vectors


@cache
def type_of(dtype: DType) -> Type:
    """The register type that a load of `dtype` gives, and a store takes. precision.py says what ops compute in."""
    if dtype.itemsize == 8:
        return "f64" if dtype.kind == "float" else "i64"
    if dtype.kind == "float":
        return "f32"
    if dtype.kind == "bool":
        return "bool"
    return "u32" if dtype is dtypes.uint32 else "i32"


class Value(NamedTuple):
    """A named register, one lane of one, or a literal `number`, which has no name."""

    name: str
    type: Type
    width: int = 1  # 1 or 4
    lane: int | None = None
    mutable: bool = False
    number: Number = 0

    def at(self, lane: int) -> Value:
        return new_tuple(Value, (self.name, self.type, 1, lane, self.mutable, 0))

    @property
    def lanes(self) -> list[Value]:
        """The four numbers of a vector."""
        return [self.at(lane) for lane in range(4)]

    @property
    def is_literal(self) -> bool:
        return not self.name


def literal(number: Number, type: Type = "u32") -> Value:
    return new_tuple(Value, ("", type, 1, None, False, number))


TRUE, FALSE = literal(True, "bool"), literal(False, "bool")
FLOAT_ZERO = literal(0.0, "f32")
GROUP, THREAD = Value("group", "u32"), Value("thread", "u32")  # the workgroup's number, and the thread's within it
SUBGROUP_NUMBER = Value("subgroup_number", "u32")  # within the workgroup, in a kernel on a `MatrixUnit`


class Array(NamedTuple):
    """A buffer, or memory that the threads of one workgroup share."""

    name: str
    dtype: DType
    size: int
    shared: bool = False

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


# Present in kernels that check indices or commit. It describes a failed check until the host has read it: the size + 1,
# the index's low word as an i32, a word for exports, and how many times 2**32 the index lies above its low word.
FAULT = Array("fault", dtypes.uint32, 4)
FAULT_SIZE, FAULT_INDEX, FAULT_EXCESS = 0, 1, 3
FAULT_OPS = (Op.CHECK, Op.COMMIT)


class Do(QuickEnum):
    """Statements beside the elementwise `Op`s."""

    COPY = auto()
    ZERO = auto()  # 0, hidden from compilers that would fold `x * 0.0` or an integer negation wrongly
    NOT = auto()
    IS_NAN = auto()
    FMA = auto()  # (a, b, c); `a` may be one number where the others are vectors
    QUICK_MAX = auto()  # may drop a NaN
    QUICK_EXP = auto()  # of a number that is not far above 0
    NARROW = auto()  # round or wrap to the dtype in `detail`
    HIGH_WORD = auto()  # of an i64, as a u32
    STAND_IN = auto()  # an f64 rounded to f32, but the largest and the smallest normal f64 give those of f32
    VECTOR = auto()  # of four numbers
    SCALAR = auto()  # the kernel's parameter that starts at word `detail`
    SHUFFLE = auto()  # (value, lane): from that lane of this thread's aligned run of `detail` threads
    SHUFFLE_XOR = auto()  # from the thread whose number differs by the bits in `detail`
    LOAD = auto()  # (position) in the array `detail`. With vectors, positions count vectors
    LOAD_WORDS = auto()  # (position): 16 bytes of an array that the kernel does not write, as a vector of u32
    UNPACK = auto()  # (word); `detail` is (a narrow dtype, which of the word's elements)
    STORE = auto()  # (position, value)
    STORE_LANE = auto()  # (vector position, lane, value), in shared memory
    DECLARE = auto()  # a mutable register
    ASSIGN = auto()  # (register, value)
    IF = auto()
    LOOP = auto()  # (start, stop), and in a shader perhaps a stride; the result is the counter
    BREAK = auto()
    BARRIER = auto()
    RETURN = auto()

    # Only for devices with tensor cores. Positions count 16 bytes.
    PACK = auto()  # two floats, rounded to the 16-bit dtype in `detail`, as one word

    # With a `Limits.matrix_unit`. A whole subgroup runs each, with the same arguments, and holds the fragment.
    MATRIX_ZERO = auto()
    MATRIX_LOAD = auto()  # (position), with a FragmentLayout as `detail`
    MATRIX_MULTIPLY = auto()  # (left, right, sums): sums + left @ right
    MATRIX_STORE = auto()  # (position, sums), with a FragmentLayout as `detail`
    VOTE = auto()  # (condition, number of this vote): a barrier. True for all if it holds for any, and at times if not

    # With `Limits.matrix_bytes`. fragments.py says who holds what.
    START_COPY = auto()  # (to, from, count) between the arrays in `detail`: `count` 16-bit elements, then zeros
    GROUP_COPIES = auto()  # the copies that this thread has started since the last one of these become a group
    AWAIT_COPIES = auto()  # all its groups but the newest `detail`
    LOAD_FRAGMENTS = auto()  # four, of which each thread names one row; `detail` is (array, transposed)
    MMA = auto()  # (a, b0, b1, c): c + a @ b for 16 x 16 by 16 x 8 of the dtype in `detail`

    # Only where `Limits.matrix_threads` is a warpgroup, which multiplies 64 rows straight from shared memory.
    FENCE_SHARED = auto()  # what this thread has put in shared memory may, after a barrier, be multiplied there
    START_MMA = auto()  # (a, b, *sums): add 64 terms to the registers `sums`; `detail` is a WarpgroupMma
    AWAIT_MMAS = auto()  # all but the newest `detail`


# As the `detail` of a float op that ends in a product's multiply-add: a compiler may merge the two.
MAY_MERGE = "may merge"


class FragmentLayout(NamedTuple):
    """How an opaque fragment lies in shared memory."""

    array: Array
    stride: int  # from one line to the next
    by_columns: bool  # whether the lines are its columns


class WarpgroupMma(NamedTuple):
    array: Array
    dtype: DType
    along_k: tuple[bool, bool]  # for each operand: whether its lines run along the sum


class Statement(NamedTuple):
    op: Op | Do
    result: Value | None
    args: tuple[Value, ...] = ()
    detail: Any = None
    body: Sequence[Statement] = ()


def walk(body: Sequence[Statement]) -> list[Statement]:
    """Every statement, with those of a block after its own."""
    result = []
    for statement in body:
        result.append(statement)
        if statement.body:
            result += walk(statement.body)
    return result


@dataclass(frozen=True, eq=False)
class Kernel:
    name: str
    buffers: tuple[Array, ...]
    shared: tuple[Array, ...]
    scalars: int  # how many words its parameters take
    threads: int
    groups: int
    body: Sequence[Statement]
    flops: int = 0  # of products and attention alone
    sizes: tuple[int, ...] = ()  # the last of the parameters: the run-time sizes that it needs, a word each

    @cached_property
    def statements(self) -> list[Statement]:
        """Those in blocks too."""
        return walk(self.body)

    @property
    def length(self) -> int:
        """Its statements, which is what the host memory that it takes follows."""
        return len(self.statements)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.buffers)
