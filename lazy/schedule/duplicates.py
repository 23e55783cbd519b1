"""Finds the steps that repeat an earlier one, so that lowering can compute each value once.

    the program                    what is computed
    2  p = x * w                   p
    3  q = x * w                   (step 2 again)
    4  y = p + q                   y = p + p

Two numbers from Python never count as the same, since a plan serves any values of them.
"""

from __future__ import annotations

from collections.abc import Hashable
from math import prod

from lazygrad.graph.program import Program
from lazygrad.graph.sizes import usual
from lazygrad.ops.primitives import LEAVES, MOVEMENT, Op

# Sharing a value keeps it alive for longer. So a large one is shared only with a step that comes soon after, and what
# `checkpoint` computes again on purpose is left alone.
SMALL_VALUE = 1024  # elements
NEARBY = 64  # steps

_UNIQUE = frozenset((Op.BUFFER, Op.SCALAR, Op.STORE, Op.COMMIT))
_FREE = frozenset((*LEAVES, *MOVEMENT))  # nothing is saved by sharing these


def _outliving_steps(program: Program) -> set[int]:
    """The roots, and the steps that may still be pending afterwards. Each needs a value of its own."""
    pending = set(program.held).difference(program.roots)
    for number in reversed(range(len(program.steps))):
        if number in pending:
            _, operands, _, _, _ = program.steps[number]
            pending.update(operands)
    return pending.union(program.roots)


def find_duplicates(program: Program) -> dict[int, int]:
    """For each step that need not be computed: the earlier step that has its value."""
    outliving = _outliving_steps(program)
    first_with: dict[Hashable, int] = {}
    value_of: list[int] = []  # for each step: the first step that is taken to have the same value
    duplicates = {}
    for number, (op, operands, arg, shape, dtype) in enumerate(program.steps):
        if op in _UNIQUE:
            value_of.append(number)
            continue
        key = (op, tuple(map(value_of.__getitem__, operands)), arg, shape, dtype)
        first = first_with.setdefault(key, number)
        if first != number and op not in _FREE:
            if number - first > NEARBY and usual(prod(shape)) > SMALL_VALUE:
                first = first_with[key] = number
            elif number not in outliving:
                duplicates[number] = first
        value_of.append(first)
    return duplicates
