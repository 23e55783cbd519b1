"""Choosing the action that computes each step of a program."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from lazygrad.backends.numpy import indexing, reductions
from lazygrad.backends.numpy.action import Action, Operand
from lazygrad.backends.numpy.elementwise import elementwise
from lazygrad.backends.numpy.movement import movement
from lazygrad.backends.numpy.products import is_product, product
from lazygrad.graph.program import Program
from lazygrad.ops.dtypes import DType
from lazygrad.ops.primitives import ELEMENTWISE, MOVEMENT, Op
from lazygrad.ops.shapes import Shape

_GIVEN = (Op.BUFFER, Op.SCALAR, Op.CONST)
_RULES: dict[Op, Callable[[Op, Sequence[Operand], Any, Shape, DType], Action]] = {
    **dict.fromkeys(ELEMENTWISE, elementwise),
    **dict.fromkeys(MOVEMENT, movement),
    Op.UPDATE: indexing.update,
    Op.GATHER: indexing.gather,
    Op.SCATTER: indexing.scatter,
    Op.REDUCE: reductions.reduce,
    Op.SCAN: reductions.scan,
    Op.SORT: reductions.sort,
}


class Lowered(NamedTuple):
    """Each list has an entry for each step."""

    actions: list[Action | None]  # None for a value that is given, and for a multiplication inside matrix products
    reads: list[tuple[int, ...]]  # the steps whose arrays the action takes
    operands: list[Operand]


def lower(program: Program) -> Lowered:
    actions: list[Action | None] = []
    reads: list[tuple[int, ...]] = []
    operands: list[Operand] = []
    multiplications = set()
    for op, srcs, arg, shape, dtype in program.steps:
        if op in _GIVEN:
            action = None
        elif 0 in shape:
            action, srcs = Action(partial(np.empty, shape, dtype.storage), shape), ()
        elif op is Op.IOTA:
            action = Action(partial(np.arange, shape[0], dtype=np.int32), shape)
        elif (
            op is Op.REDUCE
            and arg.kind == "sum"
            and operands[srcs[0]].op is Op.MUL
            and is_product(factors := [operands[src] for src in reads[srcs[0]]], arg.axes)
        ):
            multiplications.add(srcs[0])
            action = product(factors, operands[srcs[0]].shape, arg.axes, dtype)
            srcs = reads[srcs[0]]
        elif op is Op.COMMIT:  # a run that meets a bad index raises, and never gets this far
            srcs = srcs[:1]
            action = elementwise(Op.STORE, [operands[srcs[0]]], None, shape, dtype)
        else:
            action = _RULES[op](op, [operands[src] for src in srcs], arg, shape, dtype)
        actions.append(action)
        reads.append(srcs)
        operands.append(Operand(op, arg, shape, shape if action is None else action.extent, dtype))
    for step in multiplications.difference(program.roots, *reads):
        actions[step], reads[step] = None, ()
    return Lowered(actions, reads, operands)
