"""The scheduler's front door: from a program to a plan, which is plain data and needs no device."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

from lazygrad.graph.node import Node
from lazygrad.graph.program import Program
from lazygrad.kernels import tiles
from lazygrad.kernels.generate import describe, generate
from lazygrad.kernels.group import Group
from lazygrad.kernels.ir import CACHED_STATEMENTS, Kernel
from lazygrad.kernels.limits import Limits
from lazygrad.ops.dtypes import DType
from lazygrad.ops.primitives import Op
from lazygrad.runtime.cache import BoundedCache
from lazygrad.schedule.fusion import fuse
from lazygrad.schedule.lower import lower
from lazygrad.schedule.memory import assign_slots, plan_reuse
from lazygrad.schedule.reductions import ChooseTiling, list_work
from lazygrad.schedule.storage import choose_storage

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
    guards: bool  # whether any store depends on a check of an index


def check_size(shape: tuple[int, ...], size: int, nbytes: int, limits: Limits) -> None:
    if size > MAX_ELEMENTS or nbytes > limits.buffer_bytes:
        raise RuntimeError(
            f"a tensor of shape {shape} needs {nbytes:,} bytes in one buffer, and this device allows "
            f"{limits.buffer_bytes:,} bytes and {MAX_ELEMENTS:,} elements"
        )


def _guarded(group: Group, reuse: dict[Node, Node], suspect: set[Node], tensors: set[Node]) -> frozenset[Node]:
    """The outputs that must not be stored after a bad index. It brings both sets up to date.

    `suspect` are the nodes that depend on a checked index, and `tensors` those that live in an input's buffer.
    """
    tensors.update(new for new, old in reuse.items() if old in tensors)
    doubtful = set()
    for node in sorted(group.nodes, key=lambda node: node.serial):
        if node.op is Op.CHECK or any(src in suspect or src in doubtful for src in node.srcs):
            doubtful.add(node)
    # Split reductions break the order by serial, so what follows a doubtful reduction is doubtful as a whole.
    if doubtful.intersection(group.reductions):
        doubtful = group.nodes
    outputs = [member for member in group.outputs if member.node in doubtful]
    suspect.update(member.node for member in outputs)
    return frozenset(member.node for member in outputs if member.in_place or member.node in tensors)


def schedule(program: Program, limits: Limits, choose: ChooseTiling | None = None) -> Plan:
    lowered = lower(program, limits)
    roots = [lowered.steps[root] for root in program.roots]
    storage = choose_storage(lowered.nodes, roots, {lowered.steps[step] for step in program.held}, limits)
    choose = choose or (lambda problem: tiles.candidates(problem, limits)[0])
    groups, reasons = fuse(list_work(lowered.nodes, storage, limits, choose), storage, limits)
    for node in reasons:
        check_size(node.shape, node.size, node.nbytes, limits)
    steps = plan_reuse(groups, storage)

    inputs = [node for node in lowered.steps if node.op is Op.BUFFER]
    kept = {step: lowered.steps[step] for step in program.roots}
    kept |= {step: node for step, node in enumerate(lowered.steps) if node in storage.kept and node.op is not Op.BUFFER}
    slots = assign_slots(steps, inputs, [*kept.values(), *storage.kept.intersection(inputs)])

    launches, suspect, tensors, guards = [], set[Node](), set(inputs), False
    for group, reuse in steps:
        call = describe(group, reuse, _guarded(group, reuse, suspect, tensors))
        kernel = _kernels.get((call.key, limits))
        if kernel is None:
            kernel = generate(call, limits)
            _kernels.put((call.key, limits), kernel, kernel.length)
        reason = "; ".join(dict.fromkeys(reasons.get(m.node) or storage.reasons[m.node] for m in group.outputs))
        buffers, scalars = [slots.of[node] for node in call.buffers], [node.payload for node in call.scalars]
        launches.append(Launch(kernel, tuple(buffers), tuple(scalars), reason))
        guards = guards or bool(call.guarded)
    return Plan(
        launches=tuple(launches),
        inputs=len(inputs),
        sizes=tuple(slots.sizes),
        scalars=tuple(node.dtype for node in lowered.scalars),
        outputs={step: slots.of[node] for step, node in kept.items()},
        output_bytes=tuple(node.nbytes for node in kept.values()),
        overwrites=tuple(
            sorted({slot for node, slot in slots.of.items() if slot < len(inputs) and node is not inputs[slot]})
        ),
        guards=guards,
    )
