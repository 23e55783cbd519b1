"""Starts the loads of a stretch of code together, before any of it waits for one.

Where a device has few threads to run, a kernel takes as long as its chain of waits for memory. Shader compilers make
that chain longer: to save registers they move each load down to its first use. They cannot move it out of a branch.

    before                          after
    w = matrix[...]                 if a condition that always holds:
    barrier                             b = bias[min(i, last)]
    if thread < 16:                     w = matrix[...]
        b = bias[i]                 barrier
        out[i] = sum(w) + b         if thread < 16:
                                        out[i] = sum(w) + b

A load that leaves its own condition is clamped, since its position was valid only under that. Narrow elements stay
where they are, as moving them made kernels slower on an H100.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from lazygrad.codegen.builder import Builder
from lazygrad.codegen.ir import Array, Do, Statement, Value, literal, walk
from lazygrad.codegen.target import WORD
from lazygrad.graph.sizes import varies
from lazygrad.ops.primitives import Op


class _Load:
    def __init__(self, statement: Statement, needs: set[str], is_conditional: bool) -> None:
        assert statement.result is not None
        self.statement, self.result = statement, statement.result
        self.needs = needs  # the names of the values that its position is computed from
        self.is_conditional = is_conditional

    def register(self, code: Builder) -> None:
        """Declare its result, under the name by which the later statements know it."""
        zero = literal(0, self.result.type)
        start = code.fresh(Do.VECTOR, *[zero] * 4, type=zero.type, width=4) if self.result.width == 4 else zero
        code.body.append(Statement(Do.DECLARE, self.result._replace(mutable=True), (start,)))

    def start(self, code: Builder) -> None:
        (_, _, (position,), array, _), result = self.statement, self.result
        if self.is_conditional and (not position.is_literal or varies(position.number)):
            position = code.op(Op.MIN, position, literal((array.size - 1) // result.width), name="i")
        loaded = code.fresh(Do.LOAD, position, type=result.type, width=result.width, detail=array)
        code.assign(result._replace(mutable=True), loaded)


def _outside_loops(body: Sequence[Statement], is_conditional: bool = False) -> Iterator[tuple[Statement, bool]]:
    for statement in body:
        yield statement, is_conditional
        if statement.op is Do.IF:
            yield from _outside_loops(statement.body, True)


def _names(body: Sequence[Statement]) -> set[str]:
    return {each.result.name for each in walk(body) if each.result is not None}


def _movable_loads(body: Sequence[Statement]) -> list[_Load]:
    """Those of buffers that nothing has stored to yet, at positions that follow from what came before `body`."""
    defined, loads = _names(body), []
    needs: dict[str, set[str]] = {}  # for each value that could be computed at the start
    stored: set[Array] = set()

    def is_ready(value: Value) -> bool:
        return not value.mutable and (value.name in needs or value.name not in defined)

    for statement, is_conditional in _outside_loops(body):
        op, result, args, detail, _ = statement
        if op in (Do.STORE, Do.LOOP):
            stored.update(each.detail for each in walk([statement]) if each.op is Do.STORE)
        elif result is not None and all(map(is_ready, args)):
            needed = set[str]().union(*[needs.get(arg.name, ()) for arg in args])
            if op is Do.LOAD and detail.dtype.itemsize == WORD and not detail.shared and detail not in stored:
                loads.append(_Load(statement, needed, is_conditional))
            elif isinstance(op, Op) or op in (Do.SCALAR, Do.ZERO):
                needs[result.name] = needed | {result.name}
    return loads


def _without(body: Sequence[Statement], names: set[str]) -> list[Statement]:
    kept = [each for each in body if each.result is None or each.result.name not in names]
    return [each._replace(body=_without(each.body, names)) if each.op is Do.IF else each for each in kept]


def _choose(loads: list[_Load], required: set[str], most_words: int) -> list[_Load]:
    """The narrowest first, since a wait costs the same whatever it is for."""
    chosen = []
    for load in sorted(loads, key=lambda load: load.result.width):
        if load.result.name not in required and load.result.width <= most_words:
            chosen.append(load)
            most_words -= load.result.width
    return chosen + [load for load in loads if load.result.name in required]


def start_loads_together(code: Builder, start: int, most_words: int, required: int = 0) -> None:
    """Rewrite the open block from statement `start` on.

    It takes the loads of the first `required` statements, and of the others as many as fit in `most_words` registers.
    """
    if not code.limits.is_shader:
        return
    body = code.body[start:]
    loads = _choose(_movable_loads(body), _names(body[:required]), most_words)
    if len(loads) < 2:
        return
    positions = set[str]().union(*[load.needs for load in loads])
    code.body[start:] = [each for each, _ in _outside_loops(body) if each.result and each.result.name in positions]
    for load in loads:
        load.register(code)
    with code.when(code.always()):
        for load in loads:
            load.start(code)
    code.body += _without(body, positions | {load.result.name for load in loads})
