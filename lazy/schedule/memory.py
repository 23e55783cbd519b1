"""Memory: values whose live ranges do not overlap share a buffer, which the plan calls a slot.

    kernel            live range       slot
       x, an input                     0
    0  a = SCAN(x)    kernels 0 to 1   1
    1  b = SCAN(a)    kernels 1 to 2   2
    2  c = SCAN(b)    from 2 on        1, which `a` has left

A value and all that are written over it by donation have one live range.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from lazygrad.codegen.index import round_up
from lazygrad.graph.node import Node
from lazygrad.graph.sizes import larger, rising, surely_less, usual, varies
from lazygrad.ops.primitives import Op
from lazygrad.schedule.donation import GroupWithDonations

LARGE_INPUT = 1 << 20  # bytes from which an input that is no longer needed lends its buffer to other values
SMALLEST_CLASS, CLASS_BITS = 256, 6  # a size class is a multiple of so many bytes, with so many significant bits
# A short-lived value may borrow a much larger buffer, but one that stays would waste it.
SHORT_LIVED = 4  # kernels
SHORT_LIVED_SLACK, SLACK = 16, 1.4  # times its own size


def size_class(nbytes: int) -> int:
    """Sizes are rounded up a little, so that buffers can be used again."""
    if varies(nbytes):
        return rising(size_class, nbytes)
    step = max(SMALLEST_CLASS, 1 << max(nbytes.bit_length() - CLASS_BITS, 0))
    return round_up(max(nbytes, 1), step)


@dataclass
class Slots:
    """The buffers of a plan. The inputs come first, then those that it allocates."""

    inputs: list[Node]
    sizes: list[int] = field(default_factory=list)  # in bytes, of those that it allocates
    of: dict[Node, int] = field(default_factory=dict)

    def allocate(self, size: int) -> int:
        self.sizes.append(size)
        return len(self.inputs) + len(self.sizes) - 1

    def size(self, slot: int) -> int:
        if slot < len(self.inputs):
            return size_class(self.inputs[slot].nbytes)
        return self.sizes[slot - len(self.inputs)]

    def can_hold(self, slot: int, nbytes: int) -> bool:
        """For a slot that is usually large enough. An input's must always be, since it cannot grow."""
        if slot >= len(self.inputs):
            return True
        return surely_less(nbytes - 1, self.inputs[slot].nbytes) or surely_less(nbytes - 1, self.size(slot))

    def grow(self, slot: int, size: int) -> None:
        if slot >= len(self.inputs):
            self.sizes[slot - len(self.inputs)] = larger(self.size(slot), size)

    @property
    def overwritten_inputs(self) -> set[int]:
        return {slot for node, slot in self.of.items() if slot < len(self.inputs) and node is not self.inputs[slot]}


class _Liveness:
    """The live ranges of a plan. Each is named by its first value."""

    def __init__(self, kernels: list[GroupWithDonations], kept: Sequence[Node]) -> None:
        self._first: dict[Node, Node] = {}
        self.end: dict[Node, int] = {}  # the last kernel that uses it
        for time, (group, donations) in enumerate(kernels):
            outputs = [member.node for member in group.outputs]
            for node in outputs:
                if node in donations:
                    self._first[node] = self.range_of(donations[node])
            for node in (*group.needs, *outputs):
                self.end[self.range_of(node)] = time
        self.live_out = {self.range_of(node) for node in kept}  # those that outlast the plan

    def range_of(self, node: Node) -> Node:
        return self._first.get(node, node)

    def is_short_lived(self, first: Node, now: int) -> bool:
        return first not in self.live_out and self.end[first] - now <= SHORT_LIVED

    def freed_by_kernel(self) -> dict[int, list[Node]]:
        freed = defaultdict(list)
        for first, time in self.end.items():
            is_small_input = first.op is Op.BUFFER and usual(first.nbytes) < LARGE_INPUT
            if first not in self.live_out and not is_small_input:
                freed[time].append(first)
        return freed


def assign_slots(kernels: list[GroupWithDonations], inputs: list[Node], kept: Sequence[Node]) -> Slots:
    """Each live range takes the smallest free buffer that is not far too large, or else a new one."""
    slots = Slots(inputs, of={node: i for i, node in enumerate(inputs)})
    liveness = _Liveness(kernels, kept)
    freed = liveness.freed_by_kernel()
    free: dict[int, list[int]] = defaultdict(list)  # by their usual size
    for time, (group, _) in enumerate(kernels):
        for member in group.outputs:
            first = liveness.range_of(member.node)
            if first not in slots.of:
                size = size_class(first.nbytes)
                largest = usual(size) * (SHORT_LIVED_SLACK if liveness.is_short_lived(first, time) else SLACK)
                suitable = [each for each in free if free[each] and usual(size) <= each <= largest]
                suitable = [each for each in suitable if slots.can_hold(free[each][-1], first.nbytes)]
                slots.of[first] = free[min(suitable)].pop() if suitable else slots.allocate(size)
                slots.grow(slots.of[first], size)
            slots.of[member.node] = slots.of[first]
        for first in freed[time]:
            slot = slots.of[first]
            free[usual(slots.size(slot))].append(slot)
    for node in kept:
        if node not in slots.of:  # it has no elements, and so no kernel
            slots.of[node] = slots.allocate(size_class(0))
    return slots
