"""A plan that does another's work several times, for `replay`. Nothing is scheduled: only slots are renamed.

    the plan, which carries slot 2 to slot 0         three times
    slot 2 = slot 0 + slot 1                         slot 3 = slot 0 + slot 1
                                                     slot 4 = slot 3 + slot 1
                                                     slot 2 = slot 4 + slot 1

A value that is written over its own input needs no new slot.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from lazygrad.schedule.plan import Launch, Plan

MOST_EXTRA_BYTES = 1 << 20  # for each run; copies of larger state would cost more memory than a few submits are worth


def repeat_plan(plan: Plan, times: int, carried: Mapping[int, int]) -> Plan | None:
    """`carried` maps positions in the plan's outputs to the inputs that take them in the next run."""
    results = list(plan.outputs.values())
    moves = {results[output]: slot for output, slot in carried.items() if results[output] != slot}
    if any(source < plan.inputs for source in moves):
        return None  # one value takes the buffer of another
    extra = {source: plan.sizes[source - plan.inputs] for source in moves}
    if sum(extra.values()) > MOST_EXTRA_BYTES:
        return None
    launches: list[Launch] = []
    sizes = list(plan.sizes)
    names: dict[int, int] = {}
    for run in range(times):
        names = {moves[source]: names[source] for source in moves if run}
        if run + 1 < times:
            for source, nbytes in extra.items():
                names[source] = plan.inputs + len(sizes)
                sizes.append(nbytes)
        launches += [replace(each, slots=tuple(names.get(slot, slot) for slot in each.slots)) for each in plan.launches]
    outputs = {step: names.get(slot, slot) for step, slot in plan.outputs.items()}  # one may lie over a renamed input
    return replace(plan, launches=tuple(launches), sizes=tuple(sizes), outputs=outputs)
