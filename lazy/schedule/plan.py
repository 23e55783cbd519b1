"""The scheduler's front door: from a program to a plan, which is plain data and needs no device."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

from lazygrad.codegen.generate import generate
from lazygrad.codegen.ir import CACHED_STATEMENTS, Kernel
from lazygrad.codegen.target import Limits
from lazygrad.graph.cache import BoundedCache
from lazygrad.graph.node import Node
from lazygrad.graph.program import Program
from lazygrad.ops.dtypes import DType
from lazygrad.ops.primitives import Op
from lazygrad.schedule import tiles
from lazygrad.schedule.arguments import list_arguments
from lazygrad.schedule.describe import describe
from lazygrad.schedule.donation import Donations, plan_donations
from lazygrad.schedule.fusion import fuse
from lazygrad.schedule.group import Group
from lazygrad.schedule.lower import Lowered, lower
from lazygrad.schedule.memory import Slots, assign_slots
from lazygrad.schedule.prologues import add_prologues
from lazygrad.schedule.reductions import ChooseTiling, list_work
from lazygrad.schedule.sections import join_sections
from lazygrad.schedule.storage import Storage, choose_storage

MAX_ELEMENTS = (1 << 31) - 1

_kernels: BoundedCache[Hashable, Kernel] = BoundedCache(CACHED_STATEMENTS)


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    slots: tuple[int, ...]  # a buffer for each of the kernel's, but for the fault buffer
    scalars: tuple[int, ...]  # the plan's scalars that are the kernel's parameters
    reason: str  # why the kernel ends where it does


@dataclass(frozen=True)
class Plan:
    launches: tuple[Launch, ...]
    inputs: int  # the first slots are the program's buffers
    sizes: tuple[int, ...]  # the bytes of each other slot
    scalars: tuple[DType, ...]
    outputs: dict[int, int]  # the slot of each step that is kept, the roots first
    output_bytes: tuple[int, ...]
    overwrites: tuple[int, ...]  # the inputs that it writes over


def check_size(shape: tuple[int, ...], size: int, nbytes: int, limits: Limits) -> None:
    if size > MAX_ELEMENTS or nbytes > limits.buffer_bytes:
        raise RuntimeError(
            f"a tensor of shape {shape} needs {nbytes:,} bytes in one buffer, and this device allows "
            f"{limits.buffer_bytes:,} bytes and {MAX_ELEMENTS:,} elements"
        )


def _launch(
    group: Group, donations: Donations, slots: Slots, reason: str, limits: Limits, checks_only: bool = False
) -> Launch:
    arguments = list_arguments(group, donations)
    key = (arguments.key, checks_only, limits)
    kernel = _kernels.get(key)
    if kernel is None:
        kernel = generate(describe(group, arguments, donations, checks_only, limits), limits)
        _kernels.put(key, kernel, kernel.length)
    buffers, scalars = [slots.of[node] for node in arguments.buffers], [node.payload for node in arguments.scalars]
    return Launch(kernel, tuple(buffers), tuple(scalars), reason)


def _must_check_first(group: Group) -> bool:
    """Whether one thread could commit before another has found a bad index, and so leave a write half made."""
    return group.has_commits and len(group.uniform_checks) < len(group.checks)


def _kept_steps(program: Program, lowered: Lowered, storage: Storage) -> dict[int, Node]:
    """The steps whose values the plan hands back: the roots, then the held steps that it stores."""
    kept = {step: lowered.steps[step] for step in program.roots}
    unclaimed = storage.kept.difference(kept.values())
    for step, node in enumerate(lowered.steps):
        if node in unclaimed and node.op is not Op.BUFFER:
            kept[step] = node
            unclaimed.remove(node)  # a later step that repeats this one has the same node, and nothing holds it
    return kept


def schedule(program: Program, limits: Limits, choose: ChooseTiling | None = None) -> Plan:
    lowered = lower(program, limits)
    roots = [lowered.steps[root] for root in program.roots]
    storage = choose_storage(lowered, roots, {lowered.steps[step] for step in program.held}, limits)
    works = list_work(lowered.nodes, storage, limits, choose or (lambda problem: tiles.candidates(problem, limits)[0]))
    groups, reasons = fuse(add_prologues(works, storage, limits), storage, limits)
    for node in reasons:
        check_size(node.shape, node.size, node.nbytes, limits)
    kernels = plan_donations(join_sections(groups, limits), storage)

    inputs = [node for node in dict.fromkeys(lowered.steps) if node.op is Op.BUFFER]
    kept = _kept_steps(program, lowered, storage)
    slots = assign_slots(kernels, inputs, [*kept.values(), *storage.kept.intersection(inputs)])

    reasons = storage.reasons | reasons  # the copies that donation adds never met fusion
    launches = []
    for group, donations in kernels:
        if _must_check_first(group):
            reason = "every index is checked before the next kernel writes a tensor"
            launches.append(_launch(group, donations, slots, reason, limits, checks_only=True))
        reason = "; ".join(dict.fromkeys(reasons[member.node] for member in group.outputs))
        launches.append(_launch(group, donations, slots, reason, limits))
    return Plan(
        launches=tuple(launches),
        inputs=len(inputs),
        sizes=tuple(slots.sizes),
        scalars=tuple(node.dtype for node in lowered.scalars),
        outputs={step: slots.of[node] for step, node in kept.items()},
        output_bytes=tuple(node.nbytes for node in kept.values()),
        overwrites=tuple(sorted(slots.overwritten_inputs)),
    )
