"""The primitive ops. Everything else, gradients included, is written in these.

The comments here are the contract that every backend keeps. `arg` is the part of an op that is fixed in a plan.
"""

from __future__ import annotations

from collections.abc import Sequence
from enum import auto
from typing import Generic, Literal, NamedTuple, TypeVar

from lazygrad.ops import dtypes
from lazygrad.ops.dtypes import DType, Number
from lazygrad.ops.enums import QuickEnum

T = TypeVar("T")


class Op(QuickEnum):
    # Leaves.
    BUFFER = auto()  # data on the device
    SCALAR = auto()  # a 0-d number that is a parameter of the plan
    CONST = auto()  # a 0-d number that is written into the source; arg is the number
    IOTA = auto()  # 0, 1, 2, ... along one axis, as int32

    # Elementwise. Operands broadcast as in numpy and share a dtype. Narrow types are computed in 32 bits, then
    # rounded or wrapped. Floats follow IEEE 754 for inf and NaN.
    NEG = auto()
    ABS = auto()
    EXP = auto()
    EXPM1 = auto()
    LOG = auto()
    LOG1P = auto()
    SQRT = auto()
    RSQRT = auto()
    SIN = auto()
    COS = auto()
    TANH = auto()
    ERF = auto()
    FLOOR = auto()
    ROUND = auto()  # halves go to the even neighbour
    ADD = auto()  # arithmetic takes no bools
    SUB = auto()
    MUL = auto()
    DIV = auto()  # on integers it truncates, and x / 0 is 0
    REM = auto()  # what truncating division leaves, as C's fmod; on integers x % 0 is 0
    POW = auto()  # floats only
    ATAN2 = auto()
    MAX = auto()  # NaN wins in both
    MIN = auto()
    AND = auto()  # logical on bools, bitwise on integers
    OR = auto()
    XOR = auto()
    SHL = auto()  # the count is taken modulo 32, or 64 for int64
    SHR = auto()
    LT = auto()  # comparisons give bool; LT and LE take no bools
    LE = auto()
    EQ = auto()
    NE = auto()
    WHERE = auto()  # (condition, then, otherwise)
    CAST = auto()  # float to integer truncates, and is unspecified out of range; anything to bool is `!= 0`
    BITCAST = auto()  # between types of 32 bits, or of 64
    RANDOM = auto()  # (counter, key0, key1), all uint32: the first word of Threefry-2x32-20 on (counter, 0)
    CHECK = auto()  # an int32 or int64 index, as int32; arg is (low, high). Outside low <= index < high, an IndexError
    COMMIT = auto()  # (new, old): old if a CHECK on the device has failed and no read has raised for it yet, else new
    STORE = auto()  # its operand, computed once and kept in memory

    # Movement.
    RESHAPE = auto()
    PERMUTE = auto()  # arg is the order of the axes
    EXPAND = auto()  # broadcast as in numpy
    FLIP = auto()  # arg is the axes
    SLICE = auto()  # (x, *starts); arg is a Cut for each start
    WINDOW = auto()  # arg is a Window. Its axis counts the windows, and a new last axis runs through each

    # The rest.
    UPDATE = auto()  # (base, value, *starts): base with that slice replaced; arg is a Cut for each start
    GATHER = auto()  # (x, int32 index) as numpy's take_along_axis; arg is the axis
    SCATTER = auto()  # (base, index, value); arg is a Scatter. Index broadcasts to value. In "set" the last wins
    REDUCE = auto()  # arg is a Reduction. Reduced axes stay, with size 1. No dtypes below 32 bits
    SCAN = auto()  # inclusive, along the last axis; arg is Op.ADD or Op.MUL. No dtypes below 32 bits
    SORT = auto()  # int32 indices that sort the last axis; arg is a Sort. Stable; NaN is the largest value
    ATTENTION = auto()  # arg is an Attention. Only for backends that set `fuses_attention`


LEAVES = frozenset((Op.BUFFER, Op.SCALAR, Op.CONST, Op.IOTA))
COMPARISONS = frozenset((Op.LT, Op.LE, Op.EQ, Op.NE))
ELEMENTWISE = frozenset(op for op in Op.__members__.values() if Op.NEG.value <= op.value <= Op.STORE.value)
MOVEMENT = frozenset(op for op in Op.__members__.values() if Op.RESHAPE.value <= op.value <= Op.WINDOW.value)


class Cut(NamedTuple):
    """One sliced axis. Its start is a 0-d integer operand, a known multiple of `align`."""

    axis: int
    step: int = 1
    align: int = 1
    stays: bool = False  # it may take the whole axis, and is there because at other sizes it would not


class Window(NamedTuple):
    axis: int
    size: int
    step: int = 1
    dilation: int = 1


class Scatter(NamedTuple):
    axis: int
    mode: Literal["set", "add"]


ReduceKind = Literal["sum", "prod", "max", "min", "argmax", "argmin"]


class Reduction(NamedTuple):
    """NaN wins in the last four kinds. The `arg` kinds give the first flat position within `axes`, as int32."""

    kind: ReduceKind
    axes: tuple[int, ...]
    parts: int = 1  # set by the scheduler alone: above 1, a new first axis holds that many partial results


class Sort(NamedTuple):
    descending: bool
    keep: int  # only the first `keep` indices are given


class Attention(NamedTuple):
    """One result of `softmax(scale * q @ k.T + bias) * keep @ v`, in float32.

    Its operands are those of an `AttentionOperands`, in that order, less the ones that are None.
    dk and dv have one head for each query head. A query that sees no key gives zeros, and +inf as its lse.
    A part of a 16-bit dtype is rounded as it is stored. Tensor cores also round the weights of 16-bit operands.
    """

    part: Literal["out", "lse", "dq", "dk", "dv"]
    # "start": query i sees keys up to i. "end": the last query sees the key before `length`.
    causal: Literal["no", "start", "end"]

    @property
    def is_gradient(self) -> bool:
        return self.part not in ("out", "lse")


class AttentionOperands(NamedTuple, Generic[T]):
    """The operands of an ATTENTION by name. An absent bias, keep or length is a CONST: 0, 1, and all the keys."""

    q: T  # (batch, heads, queries, width)
    k: T  # k and v may have fewer heads, each shared by a run of query heads
    v: T
    scale: T
    bias: T  # bias and keep broadcast to (batch, heads, queries, keys)
    keep: T
    length: T  # keys from here on are never read

    # The gradients take all three of these. "out" may name its lse: it does not read it, but a plan for one then
    # computes both.
    d_out: T | None = None
    lse: T | None = None  # each query's log-sum-exp: (batch, heads, queries)
    delta: T | None = None  # `(d_out * out).sum(-1)`, of the same shape

    @property
    def forward(self) -> tuple[T, ...]:
        """Those that every part reads."""
        return self.q, self.k, self.v, self.scale, self.bias, self.keep, self.length

    @property
    def matrices(self) -> tuple[T, ...]:
        """Those that are operands of matrix products."""
        if self.d_out is None:
            return self.q, self.k, self.v
        return self.q, self.k, self.v, self.d_out


def name_operands(operands: Sequence[T], attention: Attention) -> AttentionOperands[T]:
    """Names for an ATTENTION's operands, or for anything that is listed in their order."""
    q, k, v, scale, bias, keep, length, *rest = operands
    if attention.is_gradient:
        d_out, lse, delta = rest
        return AttentionOperands(q, k, v, scale, bias, keep, length, d_out, lse, delta)
    return AttentionOperands(q, k, v, scale, bias, keep, length, lse=rest[0] if rest else None)


def identity(kind: ReduceKind, dtype: DType) -> Number:
    """The value that leaves a reduction unchanged."""
    if kind == "sum":
        return 0
    if kind == "prod":
        return 1
    return dtypes.lowest(dtype) if kind in ("max", "argmax") else dtypes.highest(dtype)
