"""The description of one kernel, which is all that the scheduler hands to the skeletons.

Every choice is made before it gets here: what is computed and stored, by which skeleton, and in what layout.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lazygrad.codegen.columns import Columns, Span
from lazygrad.codegen.contraction import Axes
from lazygrad.codegen.index import ceil_div, power_of_two, round_up
from lazygrad.codegen.target import CHUNK, SUBGROUP, UNIT_SHARED_BYTES, WORD, MatrixUnit
from lazygrad.graph.node import Node
from lazygrad.graph.operands import written_value
from lazygrad.ops.dtypes import DType
from lazygrad.ops.primitives import Op
from lazygrad.ops.shapes import Shape


class Member(NamedTuple):
    """A node with one element for each row, or for each (row, column), of its kernel."""

    node: Node
    per_column: bool = False
    in_place: bool = False  # an UPDATE or SCATTER that writes only its slice, into the buffer of its base
    guarded: bool = False  # an in-place member that stands for a COMMIT: after a bad index it stores nothing
    span: Span | None = None  # in a matvec kernel: the columns of the product that it is made from

    @property
    def shape(self) -> Shape:
        """The shape of what is computed for it."""
        if self.in_place and self.node.op is Op.UPDATE:
            return written_value(self.node).shape
        return self.node.shape


class MapSpec(NamedTuple):
    size: int
    transposed: tuple[int, int] | None = None  # the output as matrices of this shape, whose columns are read as vectors


class Geometry(NamedTuple):
    """How the threads of a reduce kernel share its rows."""

    threads: int
    lanes: int  # threads that share a row
    stride: int  # how far apart they are
    rows_each: int  # neighbouring rows that a thread works on at once
    width: int  # neighbouring columns that it takes at once
    is_looped: bool  # if not, a row is unrolled, and its elements stay in registers from one pass to the next
    unroll: int  # steps along a row in one iteration of the loop
    held_steps: tuple[int, ...] = ()  # for a row whose length varies: the most steps of each form with no loop


class ReduceSpec(NamedTuple):
    node: Node  # the first reduction. All have its rows and columns
    passes: Sequence[Sequence[Node]]  # the reductions that share each pass over a row
    geometry: Geometry


class Teams(NamedTuple):
    """How the threads of a matvec kernel share the matrix."""

    in_group: int  # teams in a workgroup
    lanes: int  # threads in a team, which share its columns' terms
    stride: int  # how far apart they are: 1 if the matrix is contiguous along the sum, and otherwise `in_group`
    shuffled: int  # how many of them are sure to be in one subgroup
    leads_each: int  # neighbouring lead columns that a team takes
    width: int  # neighbouring terms that a lane takes in one step
    steps: int  # in a chunk, whose loads are all started at once
    is_staged: bool  # whether the rows pass through shared memory

    @property
    def leads(self) -> int:
        """In a workgroup."""
        return self.in_group * self.leads_each

    @property
    def piece(self) -> int:
        """Terms of a row that are handled together, as one vector if they can be."""
        return min(self.width, 4)

    @property
    def chunk(self) -> int:
        """In terms."""
        return self.steps * self.lanes * self.width


class MatvecSection(NamedTuple):
    """Workgroups of a matvec kernel that do the same work."""

    products: Sequence[Node]  # contractions with the same axes and the same `a`, which has the few rows
    statistics: Sequence[Sequence[Node]]  # the prologue: reductions of each row that `a` reads, pass by pass
    members: Sequence[Member]  # the products and their epilogue
    columns: Columns
    teams: Teams

    @property
    def groups(self) -> int:
        batches, *_ = self.columns.product.sizes
        return batches * ceil_div(self.columns.whole.leads, self.teams.leads)

    @property
    def padded_sums(self) -> int:
        """A thread's sums, and enough zeros that they can be halved at each shuffle until one is left."""
        _, rows, _, _ = self.columns.product.sizes
        sums = rows * self.teams.leads_each * len(self.products) * self.columns.each
        return round_up(sums, min(self.teams.shuffled, power_of_two(sums)))

    @property
    def sum_words(self) -> int:
        return self.teams.in_group * self.teams.lanes // self.teams.shuffled * self.padded_sums

    @property
    def staged_words(self) -> int:
        _, rows, _, _ = self.columns.product.sizes
        return round_up(rows * self.teams.chunk, 4) if self.teams.is_staged else 0


class MatvecSpec(NamedTuple):
    threads: int
    sections: Sequence[MatvecSection]
    early_words: int  # registers of a thread for the loads that start before they are needed

    @property
    def sum_words(self) -> int:
        """In shared memory, which a workgroup needs for its own section alone."""
        return max(section.sum_words for section in self.sections)

    @property
    def staged_words(self) -> int:
        return max(section.staged_words for section in self.sections)


class Tile(NamedTuple):
    """A workgroup computes m x n results, `depth` terms at a time. A thread holds `rows` x `columns` of them."""

    m: int
    n: int
    depth: int
    rows: int
    columns: int
    buffers: int = 1  # with two, one is filled while the other is read, which saves a barrier
    matrix_threads: int = 0  # on tensor cores with NVIDIA's layout: how many threads multiply together
    unit: MatrixUnit | None = None  # on opaque fragments, where a whole subgroup holds the `rows` x `columns`

    @property
    def on_tensor_cores(self) -> bool:
        return self.matrix_threads > 0 or self.unit is not None

    @property
    def threads(self) -> int:
        return self.m // self.rows * (self.n // self.columns) * (self.unit.threads if self.unit else 1)

    @property
    def shared_bytes(self) -> int:
        """Lines in shared memory are padded against bank conflicts, unless they are swizzled."""
        if self.unit:  # each operand's lines may run either way, and the results pass in bands
            padded = sum(size * self.depth + CHUNK * max(size, self.depth) for size in (self.m, self.n))
            return max(WORD // 2 * padded, WORD * self.m // self.rows * self.unit.m * (self.n + 4))
        if not self.matrix_threads:
            return WORD * self.buffers * self.depth * ((self.m + 4) + (self.n + 4))
        padding = CHUNK if self.matrix_threads == SUBGROUP else 0
        operands = WORD // 2 * self.buffers * (self.depth + padding) * (self.m + self.n)
        results = WORD * self.m * (self.n + CHUNK)  # they pass through the same memory at the end
        return max(operands, results)

    @property
    def runs_alone(self) -> bool:
        """Whether a workgroup leaves its unit no shared memory for a second."""
        return 2 * self.shared_bytes > UNIT_SHARED_BYTES


class MatmulOperand(NamedTuple):
    node: Node
    axes: Axes  # the product's `m` or `n`
    along_k: bool  # whether its memory is contiguous along the sum
    in_vectors: bool = False  # whether each four neighbours in that direction are one aligned vector
    narrow: DType | None = None  # the 16-bit dtype that it is widened from, if it is


class MatmulSpec(NamedTuple):
    node: Node  # the contraction
    tile: Tile
    a: MatmulOperand
    b: MatmulOperand
    unroll_epilogue: bool = False
    tensor_core_dtype: DType | None = None  # the 16-bit dtype of the operands, if the tile is for tensor cores


class Blocking(NamedTuple):
    """How an attention kernel cuts up the rows that it owns, and those that it streams past them."""

    threads: int
    rows: int  # owned rows for each thread
    streamed: int  # streamed rows for each thread
    lanes: int  # threads that share an owned row
    depth: int = 0  # terms in a slab, without tensor cores

    @property
    def block(self) -> int:
        """Owned rows in a workgroup."""
        return self.threads // self.lanes * self.rows

    @property
    def step(self) -> int:
        """Streamed rows in one iteration."""
        return self.lanes * self.streamed


class AttentionSpec(NamedTuple):
    node: Node
    blocking: Blocking
    tensor_core_dtype: DType | None = None


class OneTokenSpec(NamedTuple):
    node: Node
    threads: int
    lanes: int  # threads that share a key
    keys_each: int  # keys that they take in one iteration


class ScatterSpec(NamedTuple):
    member: Member


class ScanSpec(NamedTuple):
    node: Node


class SortSpec(NamedTuple):
    node: Node


SkeletonSpec = (
    MapSpec | ReduceSpec | MatvecSpec | MatmulSpec | AttentionSpec | OneTokenSpec | ScatterSpec | ScanSpec | SortSpec
)


@dataclass(frozen=True)
class KernelSpec:
    name: str
    skeleton: SkeletonSpec
    members: Sequence[Member]  # each after those that it reads
    outputs: Sequence[Member]  # the members that are stored
    inputs: Sequence[Node]  # the nodes that are loaded. All between them and the members is inlined
    buffers: Sequence[Node]  # the inputs, then the outputs that are not written over one of them
    donations: Mapping[Node, Node]  # for each output that is written over a node: that node
    scalars: Sequence[Node]
    flops: int  # of products and attention alone
    has_extents: bool

    # Indices that come from data.
    has_checks: bool
    has_commits: bool  # writes that a bad index holds back
    uniform_checks: Sequence[Node]  # the checks that every thread makes for itself before it commits
    checks_only: bool  # the kernel checks its indices, and stores nothing
