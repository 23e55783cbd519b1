"""Storage: which nodes are worth keeping in memory. All others are inlined into their readers.

    the graph, for x of (64, 256)      stored                        inlined into it
    top    = max(x, axis 1)            top:   it is a reduction
    powers = exp(x - top)
    total  = sum(powers, axis 1)       total: it is a reduction      powers
    y      = powers / total            y:     it is a result         powers

`powers` has two readers, but is cheap enough to compute twice. With `tanh` in place of `exp` it would be stored.
A node marked here may still stay in registers, if fusion puts all its readers in its own kernel.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field

from lazygrad.codegen.contraction import is_contraction
from lazygrad.codegen.target import Limits
from lazygrad.graph.node import Node, unshaped
from lazygrad.graph.operands import (
    attention_operands,
    attention_reads,
    operands_after_base,
    written_base,
    written_value,
)
from lazygrad.graph.sizes import bounds_of, usual
from lazygrad.ops.dtypes import float32, int32
from lazygrad.ops.primitives import LEAVES, MOVEMENT, Op
from lazygrad.schedule.attention import loops_in_step
from lazygrad.schedule.contraction import is_half_float, narrow_dtype
from lazygrad.schedule.demand import ONCE, SHARED, STREAMED, Demand, find_demand
from lazygrad.schedule.inlining import Inlined, bindings, widens
from lazygrad.schedule.lower import Lowered

CHEAP = 6  # work that is better done twice than stored
MODEST = 24  # work that is better done twice than given a kernel, or much memory, of its own
FAR_LARGER = 4  # times the size of anything that it loads
PACKED = 0.75  # of its own bytes, in all that it loads
TINY, SMALL = 16, 8192  # elements
FEW_LOADS = 3  # of a tiny node that is computed again wherever it is read
MANY_TERMS = 4  # reductions in one sum
MAX_INLINED = 64  # nodes between two stored ones
MAX_REORDERS = 6  # reshapes of a permute among them, each of which adds divisions
MAX_PADS = 4  # slice updates that may be inlined on top of each other, as selects

_OWN_KERNEL = {
    Op.REDUCE: "it is a reduction",
    Op.SCATTER: "it is a scatter",
    Op.SCAN: "it is a scan",
    Op.SORT: "it is a sort",
    Op.ATTENTION: "it is attention",
    Op.STORE: "it was asked to be kept in memory",
}
_RUNNING_TOTAL = "it is a running total"


@dataclass
class Storage:
    reasons: dict[Node, str] = field(default_factory=dict)  # the nodes to store, and why
    bodies: dict[Node, Inlined] = field(default_factory=dict)  # what computing each of them takes
    in_place: set[Node] = field(default_factory=set)  # those that write into the buffer of their base
    guarded: set[Node] = field(default_factory=set)  # those of them that stand for a COMMIT
    kept: set[Node] = field(default_factory=set)  # results and inputs that must outlive the plan
    partials: dict[Hashable, Node] = field(default_factory=dict)  # the parts of split reductions, by what they compute

    def __contains__(self, node: object) -> bool:
        """Whether `node` is in memory."""
        return node in self.reasons or node.op is Op.BUFFER  # type: ignore[attr-defined]


def body_of(node: Node, storage: Storage) -> Inlined:
    """What computing `node` takes, once all that is stored has been chosen."""
    nodes, loads, todo = {node}, set(), [node]
    while todo:
        for src in todo.pop().srcs:
            if src in storage:
                loads.add(src)
            elif src not in nodes:
                nodes.add(src)
                todo.append(src)
    return Inlined(nodes, loads)


def _elements(node: Node) -> int:
    return usual(node.size)


def _bytes(node: Node) -> int:
    return usual(node.nbytes)


def _is_one_number_repeated(node: Node) -> bool:
    return node.op is Op.EXPAND and node.srcs[0].op in (Op.CONST, Op.SCALAR)


def _repeats(node: Node, body: Inlined) -> bool:
    """Whether `node` is a view that is far larger than anything it loads, and so is never worth storing."""
    largest = max(map(_elements, body.loads), default=0)
    return node.op in MOVEMENT and 0 < FAR_LARGER * largest < _elements(node)


def _reorders(node: Node) -> bool:
    return node.op is Op.RESHAPE and node.srcs[0].op is Op.PERMUTE


def _has_long_index_arithmetic(node: Node, body: Inlined) -> bool:
    """Many reorders are cut short by a copy, but only where that is no larger than something they load."""
    if not _reorders(node):
        return False
    reorders = [each for each in body.nodes if _reorders(each)]
    return len(reorders) > MAX_REORDERS and any(_elements(load) >= _elements(node) for load in body.loads)


def _narrows_a_product(node: Node, body: Inlined) -> bool:
    if node.op is not Op.CAST or not is_half_float(node.dtype) or _elements(node) <= SMALL:
        return False
    return any(load.size == node.size and is_contraction(load) for load in body.loads)


def _checks_many_indices(node: Node, body: Inlined) -> bool:
    return node.op is Op.GATHER and any(each.op is Op.CHECK and each.size > 1 for each in body.nodes)


def _is_far_larger_than_its_loads(node: Node, body: Inlined) -> bool:
    return bool(body.loads) and _elements(node) > FAR_LARGER * max(map(_elements, body.loads))


def _is_packed(node: Node, body: Inlined) -> bool:
    """Whether it loads far fewer bytes than it would take in memory, as a quantized weight does."""
    return sum(map(_bytes, body.loads)) <= PACKED * _bytes(node)


def _is_small_and_scaled(node: Node, body: Inlined) -> bool:
    """By a total, as a clipped gradient is."""
    return _elements(node) <= SMALL and any(load.size == 1 and load.op is Op.REDUCE for load in body.loads)


def _is_not_worth_a_kernel(node: Node, body: Inlined, cost: int) -> bool:
    """Small, cheap work is inlined however it is read, since storing it would take a launch of its own."""
    if cost <= MODEST and _elements(node) <= TINY:
        return True
    reads_only_attention = all(load.op is Op.ATTENTION for load in body.loads)  # which has no epilogue to join
    return cost <= CHEAP and _elements(node) <= SMALL and reads_only_attention


def _suits_an_inner_loop(node: Node, cost: int) -> bool:
    """A product's operand is inlined only if it is a view, or a view with padding, as a convolution's is."""
    is_one_padding = node.op is Op.UPDATE and cost == 1
    return cost == 0 or is_one_padding


class _Marker:
    def __init__(self, lowered: Lowered, roots: list[Node], held: set[Node], limits: Limits) -> None:
        self.nodes, self.held, self.limits = lowered.nodes, held, limits
        self.storage = Storage(dict.fromkeys(roots, "it is a result"), guarded=lowered.guarded)
        self.demand: dict[Node, Demand] = {}
        self.inlined: dict[Node, Inlined] = {}
        self.segmented = {node for node in self.nodes if bounds_of(node.nbytes).high > limits.binding_bytes}

    def run(self) -> Storage:
        self.mark_required()
        self.demand = find_demand(self.nodes, self.storage, self.held)
        while self.mark_costly():
            pass
        return self.storage

    def store(self, node: Node, reason: str) -> None:
        if node.op is not Op.BUFFER:
            self.storage.reasons.setdefault(node, reason)

    def _is_plainly_uniform(self, node: Node) -> bool:
        """Whether Chromium's compiler can see that all threads compute the same. Floats and commits hide that."""
        todo, seen = [node], set()
        while todo:
            each = todo.pop()
            if each in seen or each in self.storage or each.op in LEAVES:
                continue
            only_moves = each.op in MOVEMENT or (each.op is Op.CAST and each.dtype is int32)
            has_floats = any(value.dtype.kind == "float" for value in (each, *each.srcs))
            if each.op is Op.COMMIT or (has_floats and not only_moves):
                return False
            seen.add(each)
            todo += each.srcs
        return True

    def mark_required(self) -> None:
        """Store the ops that need a skeleton, and the writes that go in place.

        A few slice updates on top of one repeated number, as in padding and `cat`, can be selects. Any other write
        goes into the buffer of its base.
        """
        pads: dict[Node, int] = {}  # for each update that is a select: how many it takes, with those below
        for node in self.nodes:
            if node.op in _OWN_KERNEL:
                self.store(node, "it is a matrix product" if is_contraction(node) else _OWN_KERNEL[node.op])
            if node.op is Op.ATTENTION and loops_in_step(node):
                length = attention_operands(node).length
                if not self._is_plainly_uniform(length):
                    self.store(length, "a loop with barriers ends at it")
            if node.op not in (Op.UPDATE, Op.SCATTER):
                continue
            base = node.srcs[0]
            pads_below = 0 if _is_one_number_repeated(base) else pads.get(base)
            may_be_select = node.op is Op.UPDATE and node not in self.storage.guarded
            if may_be_select and pads_below is not None and pads_below < MAX_PADS:
                pads[node] = pads_below + 1
            else:
                self.storage.in_place.add(node)
                self.store(node, "it writes into a slice")
                self.store(written_base(node), "a slice of it is written next")

    def reading(self, node: Node) -> Inlined:
        if node in self.storage:
            return Inlined(set(), {node})
        return self.body(node) if node.op in MOVEMENT else self.inlined[node]

    def operands(self, node: Node) -> tuple[Node, ...]:
        """Those that the kernel of `node` reads."""
        if node.op is Op.ATTENTION:
            return attention_reads(node)
        return operands_after_base(node) if node in self.storage.in_place else node.srcs

    def body(self, node: Node) -> Inlined:
        nodes, loads = {node}, set()
        for src in self.operands(node):
            if src.op is Op.BUFFER or src in self.storage.reasons:
                loads.add(src)
            else:
                inlined = self.body(src) if src.op in MOVEMENT else self.inlined[src]
                nodes |= inlined.nodes
                loads |= inlined.loads
        return Inlined(nodes, loads)

    def _fits(self, node: Node, body: Inlined) -> bool:
        """Whether a kernel for `node` would have enough bindings."""
        has_room = len(body.loads) + 2 <= self.limits.bindings  # with its own buffer, and the fault buffer
        if has_room and node not in self.segmented and self.segmented.isdisjoint(body.loads):
            return True
        buffers = list(body.loads)
        # A node too large for any buffer can only be inlined, and then it is its readers that must fit.
        if (node in self.storage or not _repeats(node, body)) and node.nbytes <= self.limits.buffer_bytes:
            buffers.append(node)
        needs_fault_buffer = node in self.storage.in_place or body.uses_fault_buffer
        return bindings(buffers, self.limits, needs_fault_buffer) <= self.limits.bindings

    def _operand_that_loads_most(self, node: Node) -> Node | None:
        """The one to store, if storing any would save the kernel of `node` a binding."""
        savings: dict[Node, int] = {}
        todo = list(self.operands(node))
        while todo:
            src = todo.pop()
            if src in self.storage:
                continue
            if src.op in MOVEMENT:
                todo += src.srcs
                continue
            inlined = self.inlined[src]
            saved = bindings(inlined.loads, self.limits, inlined.uses_fault_buffer) - bindings([src], self.limits)
            if saved > 0:
                savings[src] = saved
        return max(savings, key=lambda src: (savings[src], src.serial), default=None)

    def _is_running_total(self, node: Node, body: Inlined) -> bool:
        """Whether it only adds up many reductions, as the gradient of a weight that a loop uses at each turn does.

        Stored, each further sum is the epilogue of its term. So every turn has the same kernel, and no term waits.
        """
        if node.op is not Op.ADD or _elements(node) <= TINY:  # many scalars, as in a norm, are best added at once
            return False
        if not all(each.op is Op.ADD or each.op in MOVEMENT for each in body.nodes):
            return False
        terms = sum(load.op is Op.REDUCE and load.size == node.size for load in body.loads)
        goes_on = terms > 0 and any(self.storage.reasons.get(load) is _RUNNING_TOTAL for load in body.loads)
        return goes_on or terms >= MANY_TERMS

    def _why_store(self, node: Node, body: Inlined) -> str | None:
        """Why to store a node that could be inlined."""
        if len(body.nodes) > MAX_INLINED and node.op is not Op.EXPAND and not _repeats(node, body):
            return "its kernel is long enough"
        if _narrows_a_product(node, body):
            return "it takes half the memory of the product that it rounds"
        if self._is_running_total(node, body):
            return _RUNNING_TOTAL
        if _has_long_index_arithmetic(node, body):
            return "its index arithmetic is long enough"
        if node.op is Op.COMMIT and node in self.held:
            return "a live tensor needs it"  # left lazy, it would meet a bad index at every read
        if self.demand[node] is ONCE or node.op in MOVEMENT:
            return None
        if self.storage.guarded and _checks_many_indices(node, body):
            return "a kernel that checked its indices and wrote a slice would have to run twice"
        return self._why_not_compute_again(node, body)

    def _why_not_compute_again(self, node: Node, body: Inlined) -> str | None:
        """Why to store a node that would otherwise be computed more than once. The first rule that applies decides."""
        demand, cost = self.demand[node], body.cost
        if cost <= MODEST and demand < STREAMED and _is_far_larger_than_its_loads(node, body):
            return None
        if cost <= MODEST and demand is STREAMED and _is_packed(node, body):
            return None  # such a product takes as long as its loads
        if node in self.held and self._is_worth_keeping(node, body, cost):
            return "a live tensor needs it"
        if _elements(node) <= TINY and len(body.loads) > FEW_LOADS:
            return "each of its readers would need all its buffers"
        if widens(node) or _is_not_worth_a_kernel(node, body, cost):
            return None
        if demand >= STREAMED and not _suits_an_inner_loop(node, cost):
            return "a matrix product reads each of its elements many times"
        if cost <= MODEST and _is_small_and_scaled(node, body):
            return None
        large_loads = [load for load in body.loads if _elements(load) >= _elements(node)]
        if cost > CHEAP or len(large_loads) > 1:
            return "several kernels read it" if demand is SHARED else "each of its elements is read many times"
        return None

    def _is_worth_keeping(self, node: Node, body: Inlined, cost: int) -> bool:
        """A held node is stored if it is costly, or if leaving it lazy would keep half its size alive anyway."""
        is_widened_operand = self.demand[node] >= STREAMED and node.dtype is float32
        if is_widened_operand and self.limits.has_tensor_cores_for(narrow_dtype(node)):
            return False  # stored, it would be float32 to every later product
        affordable = CHEAP if node.size > 1 else MODEST
        kept_alive = sum(_bytes(load) for load in body.loads if load not in self.held)
        return cost > affordable or 2 * kept_alive >= _bytes(node)

    def _value_that_reads_its_target(self, write: Node, body: Inlined) -> Node | None:
        """The inlined value of an in-place write, if it reads the buffer that other threads would be writing."""
        base = written_base(write)
        if base not in body.loads:
            return None
        value = unshaped(written_value(write))
        if value.op is Op.EXPAND:
            value = unshaped(value.srcs[0])
        return value if value not in self.storage and base in self.reading(value).loads else None

    def mark_costly(self) -> bool:
        """One pass from the inputs. True if it stored a node that it had already passed, and must run again."""
        again = False
        for node in self.nodes:
            if node.op is Op.BUFFER:
                continue
            if not node.srcs and node not in self.storage.reasons:
                self.inlined[node] = Inlined({node}, set())
                continue
            body = self.body(node)
            while not self._fits(node, body) and (operand := self._operand_that_loads_most(node)):
                self.store(operand, "its reader would need too many buffers")
                again = True
                body = self.body(node)
            if node in self.storage.in_place and (value := self._value_that_reads_its_target(node, body)):
                self.store(value, "it is read from the tensor that it is written to")
                again = True
            if node not in self.storage and (reason := self._why_store(node, body)):
                self.store(node, reason)
            if node in self.storage:
                self.storage.bodies[node] = body
            else:
                self.inlined[node] = body
        return again


def _all_held(nodes: list[Node], roots: list[Node], held: set[Node]) -> set[Node]:
    """The nodes that are held, directly or through a node that is never stored."""
    # A held node that lowering left out, such as the MUL of a matrix product, still holds its operands.
    present = set(nodes)
    held, absent = held.difference(roots), list(held - present)
    while absent:
        srcs = set(absent.pop().srcs) - held
        held |= srcs
        absent += srcs - present
    held &= present
    # So does a held view.
    for node in reversed(nodes):
        if node in held and node.op in MOVEMENT:
            held.update(node.srcs)
    return held


def choose_storage(lowered: Lowered, roots: list[Node], held: set[Node], limits: Limits) -> Storage:
    """`held` are the nodes that something outside the plan refers to."""
    held = _all_held(lowered.nodes, roots, held)
    marker = _Marker(lowered, roots, held.union(roots), limits)
    storage = marker.run()
    storage.kept = set(roots).union(*[marker.reading(node).loads for node in held])
    return storage
