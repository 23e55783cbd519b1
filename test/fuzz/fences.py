"""Kernels that test each load and store against the true size of its array, and report one outside as a bad index.

Buffers are larger than their tensors, and far larger under a plan with extents. So a stray access would seldom change a
result, and not even a driver's bounds checks would see it.
"""

import functools
from dataclasses import replace

from lazygrad.codegen.index import ceil_div
from lazygrad.codegen.ir import FAULT, FAULT_SIZE, Do, Statement, Value, literal
from lazygrad.codegen.target import WIDEST_LOAD
from lazygrad.ops.primitives import Op


def _count(statement):
    """Of the positions that an access may have, or None if the statement is none."""
    op, result, args, array, _ = statement
    if op is Do.LOAD_WORDS:
        return ceil_div(array.nbytes, WIDEST_LOAD)
    if op in (Do.LOAD, Do.STORE, Do.STORE_LANE):
        width = 4 if op is Do.STORE_LANE else (result or args[-1]).width
        is_whole = op is Do.STORE and not array.shared  # a load may overhang the last vector
        return array.size // width if is_whole else ceil_div(array.size, width)
    return None


def fenced(kernel):
    counts, names = {}, iter(range(1 << 30))

    def with_tests(body):
        for statement in body:
            if (count := _count(statement)) is not None:
                limit = counts.setdefault(count, Value(f"fence{len(counts)}", "u32"))
                outside = Value(f"outside{next(names)}", "bool")
                report = Statement(Do.STORE, None, (literal(FAULT_SIZE), literal(1)), FAULT)
                yield Statement(Op.LE, outside, (limit, statement.args[0]))
                yield Statement(Do.IF, None, (outside,), None, [report])
            yield statement._replace(body=list(with_tests(statement.body)))

    body = list(with_tests(kernel.body))
    start = [Statement(Do.SCALAR, name, (), word) for word, name in enumerate(counts.values(), kernel.scalars)]
    return replace(
        kernel,
        buffers=tuple(dict.fromkeys([*kernel.buffers, FAULT])),
        body=start + body,
        scalars=kernel.scalars + len(counts),
        sizes=(*kernel.sizes, *counts),
    )


def fence(device):
    """From now on its reads raise IndexError after any access outside an array."""
    backend, known = device._backend, functools.lru_cache(4096)(fenced)

    def schedule(program):
        plan = type(backend).schedule(backend, program)
        has_room = lambda kernel: len(kernel.buffers) < backend.limits.bindings  # noqa: E731
        launches = [
            replace(each, kernel=known(each.kernel)) if has_room(each.kernel) else each for each in plan.launches
        ]
        return replace(plan, launches=tuple(launches))

    backend.schedule = schedule
    return device
