"""Fusion: stored nodes that loop over the same rows are merged into one kernel.

    stored nodes, for x of (64, 256)          groups
    top   = max(x, axis 1)                    reduce, 64 rows of 256 columns
    total = sum(exp(x - top), axis 1)             top, total: one for each row, kept in registers
    y     = exp(x - top) / total                  y: one for each element, stored
    z     = sum(y, axis 0)                    reduce, 256 rows of 64 columns: z

A node joins a group if each thread then needs only what it has computed itself. `z` does not: it "loops over another
shape". Such a refusal is noted, and `explain` prints it.

Groups stand in the order in which they will run. A node may join a group that comes after everything else it reads,
or one that nothing reads yet, which then moves to the end. So there is never a cycle.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import count
from math import prod

from lazygrad.codegen.axes import part_length
from lazygrad.codegen.columns import Columns
from lazygrad.codegen.contraction import is_contraction
from lazygrad.codegen.spec import Member
from lazygrad.codegen.target import Limits
from lazygrad.graph.node import Node
from lazygrad.graph.operands import attention_reads, written_base
from lazygrad.graph.sizes import usual
from lazygrad.ops.primitives import Op
from lazygrad.schedule.contraction import have_same_rows
from lazygrad.schedule.geometry import partial_words
from lazygrad.schedule.group import Group, Skeleton
from lazygrad.schedule.inlining import bindings, needs_fault_buffer
from lazygrad.schedule.reads import Reads
from lazygrad.schedule.spans import place_members
from lazygrad.schedule.storage import Storage
from lazygrad.schedule.work import Work

MAX_NODES = 160  # in one kernel
MAX_REDUCTIONS = 6
MAX_PARTIAL_WORDS = 12  # of all of them together, which pass through shared memory
NEARBY = 32  # stored nodes; one that only shares an input joins no older group, or it would be held too long

_WITHOUT_EPILOGUE: dict[Op, Skeleton] = {
    Op.ATTENTION: "attention",
    Op.SCATTER: "scatter",
    Op.SCAN: "scan",
    Op.SORT: "sort",
}
_PAIRED_PARTS = ({"out", "lse"}, {"dk", "dv"})


def _new_group(work: Work) -> Group:
    node = work.node
    member = Member(node, in_place=work.in_place, guarded=work.guarded)
    if work.is_matvec:
        group, member = Group("matvec", node.size), member._replace(span=Columns(node.arg).whole)
    elif node.op is Op.REDUCE:
        group = Group("matmul" if work.tile else "reduce", node.size, part_length(node), work.tile)
    else:
        group = Group(_WITHOUT_EPILOGUE.get(node.op, "map"), prod(member.shape))
    group.members = [member]
    return group


def _are_partners(first: Node, second: Node) -> bool:
    """Whether these are two parts of one attention that come out of the same kernel."""
    if first.op is not Op.ATTENTION or second.op is not Op.ATTENTION:
        return False
    is_same_attention = first.arg.causal == second.arg.causal and attention_reads(first) == attention_reads(second)
    return is_same_attention and {first.arg.part, second.arg.part} in _PAIRED_PARTS


def _clash_of_kinds(group: Group, work: Work) -> str | None:
    if len(group.members) == 1 and _are_partners(group.members[0].node, work.node):
        return None
    if work.node.op in _WITHOUT_EPILOGUE:
        return "its reader has a kernel of its own kind"
    if group.skeleton in _WITHOUT_EPILOGUE.values():
        return "its kernel has no epilogue"
    if is_contraction(work.node):
        return "its reader starts a matrix product"
    return None


def _clash_of_writes(group: Group, work: Work) -> str | None:
    needs = work.needs
    for member in group.members:
        if member.in_place and member.node in needs:
            return "its reader sees more than the slice that it writes"
        if member.in_place and written_base(member.node) in needs:
            return "its reader needs a value that this kernel overwrites"
    if work.in_place:
        base = written_base(work.node)
        if base in group.inputs or any(member.node is base for member in group.members):
            return "its reader overwrites it"
    return None


def _plus(group: Group, member: Member) -> Group:
    return replace(group, members=[*group.members, member])


def _with_reduction(group: Group, alone: Group) -> Group | None:
    """A reduction joins a map over its operand's elements, or other reductions with its rows and columns."""
    (member,) = alone.members
    node = member.node
    if group.skeleton == "map" and node.arg.parts == 1 and group.rows == alone.rows * alone.columns:
        per_column = [each._replace(per_column=True) for each in group.members]
        return Group("reduce", alone.rows, alone.columns, members=[*per_column, member])
    if group.skeleton != "reduce" or (group.rows, group.columns) != (alone.rows, alone.columns):
        return None
    first = group.reductions[0]
    is_split_alike = first.arg.parts == node.arg.parts and first.srcs[0].size == node.srcs[0].size
    return _plus(group, member) if is_split_alike and len(group.reductions) < MAX_REDUCTIONS else None


def _with_epilogue(group: Group, alone: Group) -> Group | None:
    """Elementwise work joins if it has an element for each row, or for each (row, column)."""
    (member,) = alone.members
    if alone.rows == group.rows:
        return _plus(group, member)
    if group.sees_whole_rows and alone.rows == group.rows * group.columns:
        return _plus(group, member._replace(per_column=True))
    return None


class _Fuser:
    def __init__(self, works: list[Work], storage: Storage, limits: Limits) -> None:
        self.storage, self.limits = storage, limits
        self.readers: dict[Node, list[Node]] = {work.node: [] for work in works}
        for work in works:
            for need in work.needs:
                if need in self.readers:
                    self.readers[need].append(work.node)
        self.time: dict[Group, int] = {}  # when each runs
        self.clock = count()
        self.group_of: dict[Node, Group] = {}
        self.last_reader: dict[Node, Group] = {}
        self.already_read: set[Group] = set()  # by another group
        self.refusals: dict[Node, str] = {}  # why a stored node's reader is not in its kernel

    def add(self, work: Work) -> None:
        needs = work.needs
        producers = sorted({self.group_of[n] for n in needs if n in self.group_of}, key=self.time.__getitem__)
        if work.node.op is not Op.REDUCE and work.node.op not in _WITHOUT_EPILOGUE:
            self._pair_products(producers, work)
        group = self._place(work, needs, producers)
        self.group_of[work.node] = group
        group.nodes |= work.body.nodes
        for need in needs:
            if need in work.body.loads and self.group_of.get(need) is not group:
                group.inputs[need] = None
                self.last_reader[need] = group
        self.already_read.update(producer for producer in producers if producer is not group)

    def _pair_products(self, producers: list[Group], work: Work) -> None:
        """Merge the two latest matvecs among `producers`, such as a gate and its value, if `work` can then join.

        They become its latest producer, so it does join. Otherwise they might have more to store than they can bind.
        """
        matvecs = [group for group in producers if group.skeleton == "matvec"]
        if len(matvecs) < 2:
            return
        *_, first, second = matvecs
        products = first.products + second.products
        if len(products) > 2 or not have_same_rows(*products) or first in self.already_read:
            return
        if first.distance != second.distance or any(member.in_place for member in first.members + second.members):
            return
        must_move = second is not producers[-1]
        if must_move and second in self.already_read:
            return
        both = replace(
            second,
            members=first.members + second.members,
            inputs=first.inputs | second.inputs,
            nodes=first.nodes | second.nodes,
        )
        if self._clash(both, work) or self._in_matvec_epilogue(both, _new_group(work).members[0], work) is None:
            return
        second.members, second.inputs, second.nodes = both.members, both.inputs, both.nodes
        self.group_of.update({member.node: second for member in first.members})
        self.last_reader.update({node: second for node in first.inputs if self.last_reader[node] is first})
        del self.time[first]
        producers.remove(first)
        if must_move:
            self.time[second] = next(self.clock)
            producers.sort(key=self.time.__getitem__)

    def _place(self, work: Work, needs: list[Node], producers: list[Group]) -> Group:
        """Put `work` in the first group that takes it: its producers, latest first, then its siblings, or a new one."""
        alone, now = _new_group(work), next(self.clock)
        for group in dict.fromkeys([*reversed(producers), *self._siblings(needs, alone, now)]):
            must_move = bool(producers) and self.time[producers[-1]] > self.time[group]
            if must_move and group in self.already_read:
                refusal: str | None = "its reader also needs a later kernel"
            else:
                refusal = self._try_join(group, work, alone)
            if refusal is None:
                if must_move:
                    self.time[group] = now
                return group
            for need in needs:
                if self.group_of.get(need) is group:
                    self.refusals.setdefault(need, refusal)
        self.time[alone] = now
        return alone

    def _siblings(self, needs: list[Node], alone: Group, now: int) -> list[Group]:
        """Recent groups that load one of the same large inputs, or any of the same for the parts of an attention."""
        if alone.skeleton != "attention":
            first = alone.members[0].node
            is_sweep = alone.skeleton == "reduce"  # whose parts may overhang its operand
            elements = first.srcs[0].size if is_sweep else alone.rows * alone.columns
            needs = [need for need in needs if usual(need.size) >= usual(elements)]
        readers = [self.last_reader[need] for need in needs if need in self.last_reader]
        return [group for group in readers if now - self.time[group] <= NEARBY]

    def _clash(self, group: Group, work: Work) -> str | None:
        """Why `work` cannot join `group`, whichever elements it reads."""
        return _clash_of_kinds(group, work) or _clash_of_writes(group, work) or self._too_large(group, work)

    def _try_join(self, group: Group, work: Work, alone: Group) -> str | None:
        """Add `work` to `group`, or say why not."""
        refusal = self._clash(group, work)
        if refusal:
            return refusal
        if work.node.op is Op.ATTENTION:
            group.members.append(Member(work.node))
            return None
        if group.skeleton == "matvec" and work.node.op is not Op.REDUCE:
            placed = self._in_matvec_epilogue(group, alone.members[0], work)
            if placed is None:
                return "its reader needs elements that other threads compute"
            group.members, group.distance = placed
            return None
        trial = _with_reduction(group, alone) if work.node.op is Op.REDUCE else _with_epilogue(group, alone)
        if trial is None:
            return "its reader loops over another shape"
        if self._reads_across_threads(trial, work):
            return "its reader needs elements that other threads compute"
        group.skeleton, group.members = trial.skeleton, trial.members
        group.rows, group.columns = trial.rows, trial.columns
        return None

    def _in_matvec_epilogue(self, group: Group, member: Member, work: Work) -> tuple[list[Member], int] | None:
        """The group's members with this one, and its distance. Any of them but a product may be computed again."""
        loaded = {*group.inputs, *work.body.loads}.difference([each.node for each in group.members])
        return place_members([*group.members, member], group.distance, loaded.union(group.products))

    def _reads_across_threads(self, trial: Group, work: Work) -> bool:
        """Whether `work`, the newest member, reads another one anywhere but at this thread's own position."""
        members = {member.node: member for member in trial.members}
        if members.keys().isdisjoint(work.body.loads):
            return False
        reads = Reads(trial, trial.members[-1], self.storage)
        return any(node in members and at != reads.position_of(members[node]) for node, at in reads.pairs)

    def _too_large(self, group: Group, work: Work) -> str | None:
        members, nodes = [member.node for member in group.members], group.nodes | work.body.nodes
        inside = {*members, work.node}
        stored = [member for member in members if not self._stays_inside(member, inside)]
        buffers = {*group.inputs, *work.body.loads.difference(members), *stored, work.node}
        if bindings(buffers, self.limits, needs_fault_buffer(nodes)) > self.limits.bindings:
            return "one kernel for both would need too many buffers"
        if len(nodes) > MAX_NODES:
            return "one kernel for both would be too long"
        reductions = [node for node in (*members, work.node) if node.op is Op.REDUCE]
        if sum(partial_words(node, self.limits) for node in reductions) > MAX_PARTIAL_WORDS:
            return "one kernel for both would need too much shared memory"
        return None

    def _stays_inside(self, member: Node, members: set[Node]) -> bool:
        """Whether `member` will surely stay in registers, because only `members` read it."""
        return member not in self.storage.kept and members.issuperset(self.readers[member])

    def is_output(self, node: Node) -> bool:
        group = self.group_of[node]
        return node in self.storage.kept or any(self.group_of[reader] is not group for reader in self.readers[node])

    def why_stored(self, node: Node) -> str:
        reason = self.storage.reasons[node]
        return f"{reason}, and {self.refusals[node]}" if node in self.refusals else reason


def fuse(works: list[Work], storage: Storage, limits: Limits) -> tuple[list[Group], dict[Node, str]]:
    """The kernels in the order in which they run, and for each node that is stored, why."""
    fuser = _Fuser(works, storage, limits)
    for work in works:
        fuser.add(work)
    reasons: dict[Node, str] = {}
    for group in fuser.time:
        group.outputs = [member for member in group.members if fuser.is_output(member.node)]
        reasons |= {member.node: fuser.why_stored(member.node) for member in group.outputs}
    return sorted(fuser.time, key=fuser.time.__getitem__), reasons
