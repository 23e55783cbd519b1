"""A program, taken apart into its form and the numbers that may differ between programs of that form."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace
from itertools import chain, compress, islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lazygrad.graph.program import Program
from lazygrad.ops.dtypes import Number
from lazygrad.ops.primitives import Op

_HAS_NUMBERS = frozenset((Op.CONST, Op.SLICE, Op.UPDATE, Op.CHECK, Op.WINDOW, Op.SORT))  # in its arg


class Outline(NamedTuple):
    sizes: NDArray[np.int64]  # the shapes end to end, then the bound of each check and the step of each window
    constants: tuple[Number, ...]  # one for each CONST
    aligns: NDArray[np.int64]  # one for each cut


def take_apart(program: Program) -> tuple[Hashable, Outline]:
    """The form says which sizes are 0 or 1, since those decide what broadcasts and what is empty."""
    ops, args, shapes, dtypes = program.columns
    forms, others, constants, aligns = list(args), [], [], []
    for step in compress(range(len(ops)), map(_HAS_NUMBERS.__contains__, ops)):
        op, arg = ops[step], args[step]
        if op is Op.CONST:
            forms[step] = None
            constants.append(arg)
        elif op is Op.CHECK:
            low, high = arg
            forms[step] = None if low == -high else low
            others.append(high)
        elif op is Op.WINDOW:
            forms[step] = arg.axis, arg.dilation
            others.append(arg.step)
        elif op is Op.SORT:
            forms[step] = arg.descending
        else:
            forms[step] = tuple([(cut.axis, cut.step, cut.stays) for cut in arg])
            aligns += [cut.align for cut in arg]
    sizes = np.fromiter(chain(chain.from_iterable(shapes), others), np.int64)
    graph = program.arities, program.edges, program.roots, program.held, program.in_32_bits
    form = ops, tuple(forms), dtypes, tuple(map(len, shapes)), np.minimum(sizes, 2).astype(np.int8).tobytes(), graph
    return form, Outline(sizes, tuple(constants), np.array(aligns, np.int64))


def put_together(
    like: Program,
    sizes: Sequence[int],
    constants: Sequence[Number],
    aligns: Sequence[int],
    as_scalars: Collection[int] = (),
) -> Program:
    """A program of the same form, with these numbers. The constants at the places `as_scalars` become SCALARs."""
    old_ops, old_args, old_shapes, dtypes = like.columns
    next_sizes, next_constants, next_aligns = iter(sizes), enumerate(constants), iter(aligns)
    shapes = [tuple(islice(next_sizes, len(shape))) for shape in old_shapes]
    ops: list[Op] = list(old_ops)
    args: list[Any] = list(old_args)
    for step in compress(range(len(ops)), map(_HAS_NUMBERS.__contains__, old_ops)):
        op, arg = ops[step], args[step]
        if op is Op.CONST:
            place, value = next(next_constants)
            ops[step], args[step] = (Op.SCALAR, None) if place in as_scalars else (op, value)
        elif op is Op.CHECK:
            (low, old_high), high = arg, next(next_sizes)
            args[step] = -high if low == -old_high else low, high
        elif op is Op.WINDOW:
            args[step] = arg._replace(size=shapes[step][-1], step=next(next_sizes))
        elif op is Op.SORT:
            args[step] = arg._replace(keep=shapes[step][-1])
        else:
            args[step] = tuple([cut._replace(align=next(next_aligns)) for cut in arg])
    return replace(like, columns=(tuple(ops), tuple(args), tuple(shapes), dtypes))
