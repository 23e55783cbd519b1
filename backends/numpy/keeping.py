"""Which values a run keeps besides its roots.

A held step that is not kept stays lazy, and is computed again if it is read. Here every step is computed anyway,
so the rule is that of eager code: keep it, unless it is only a view or was blown up by broadcasting. In those
cases keep what it is made from.
"""

from __future__ import annotations

from math import prod

from lazygrad.backends.numpy.action import Memory
from lazygrad.backends.numpy.lowering import Lowered
from lazygrad.graph.program import Program
from lazygrad.ops.primitives import ELEMENTWISE, Op

MAX_LAZY_DEPTH = 32  # a chain of views and broadcasts is cut here, or a loop could grow it for ever


def _worth_keeping(program: Program, lowered: Lowered) -> list[bool]:
    written = {srcs[0] for op, srcs, *_ in program.steps if op in (Op.UPDATE, Op.SCATTER)}
    worth: list[bool] = []
    depths: list[int] = []  # the length of the chain back to steps that are worth keeping
    origins: list[int] = []  # the most elements that the step could have without a broadcast
    for (op, srcs, _, shape, _), action in zip(program.steps, lowered.actions, strict=True):
        origin = size = prod(shape)
        depth = 1 + max([depths[src] for src in srcs], default=-1)
        if action is None or op is Op.IOTA:
            keep = False
        elif action.is_view or op is Op.RESHAPE:
            origin = min(size, origins[srcs[0]])
            # A small slice is copied, so that it neither keeps a large temporary alive nor stops a write in place.
            blocks = srcs[0] in written or (worth[srcs[0]] and srcs[0] not in program.held)
            is_small = action.memory is Memory.VIEW and 4 * size < origins[srcs[0]]
            is_deep = depth > MAX_LAZY_DEPTH and op is not Op.RESHAPE
            keep = op in (Op.STORE, Op.COMMIT) or (is_small and blocks) or is_deep
        elif op in ELEMENTWISE:
            origin = min(size, max([origins[src] for src in srcs]))
            keep = size == origin or depth > MAX_LAZY_DEPTH
        else:
            keep = True
        worth.append(keep)
        depths.append(0 if keep else depth)
        origins.append(size if keep else origin)
    return worth


def choose_outputs(program: Program, lowered: Lowered) -> tuple[tuple[int, ...], set[int]]:
    """The steps to return, and the BUFFER steps that must not change, since a step that stays lazy reads them."""
    worth, roots = _worth_keeping(program, lowered), set(program.roots)
    wanted, kept, pinned = set(program.held), [], set()
    for step in reversed(range(len(program.steps))):
        if step not in wanted or step in roots:
            continue
        op, srcs = program.steps[step][:2]
        if worth[step]:
            kept.append(step)
        elif op is Op.BUFFER:
            pinned.add(step)
        else:
            wanted.update(srcs)
    return (*program.roots, *reversed(kept)), pinned
