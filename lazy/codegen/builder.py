"""Writes the statements of one kernel, computing each value once in a scope."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from lazygrad.codegen.index import ZERO, Atom, Expr, ceil_div, variable
from lazygrad.codegen.ir import (
    FALSE,
    GROUP,
    THREAD,
    TRUE,
    Array,
    Do,
    Statement,
    Type,
    Value,
    literal,
    new_tuple,
    type_of,
)
from lazygrad.codegen.target import WIDEST_LOAD, WORD, Limits
from lazygrad.graph.sizes import common_factor, surely_less, varies
from lazygrad.ops import dtypes
from lazygrad.ops.primitives import COMPARISONS, Op

MAX_GRID = 65_535  # workgroups along one axis
GRID_WIDTH = 4096  # of a launch that needs two axes

_WIDENINGS = (("i32", "i64"), ("f32", "f64"))
_SHARED_DTYPES = {type_of(dtype): dtype for dtype in dtypes.ALL if dtype.itemsize >= WORD}


def grid(groups: int) -> tuple[int, int]:
    """The two axes over which a kernel's workgroups are launched. There may be a few too many."""
    if groups <= MAX_GRID:
        return groups, 1
    return GRID_WIDTH, ceil_div(groups, GRID_WIDTH)


def _has_known_lane(position: Expr) -> bool:
    """Whether a position is a multiple of four plus a constant, and so always the same lane of a vector."""
    return (position % 4).is_number


def _has_vectors(array: Array) -> bool:
    """Four 64-bit elements are more than any device loads at once."""
    return array.dtype.itemsize <= WORD


class Builder:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.body: list[Statement] = []
        self.shared: list[Array] = []
        self.threads = self.groups = 1
        self.thread = ZERO
        self.loop_steps = 0  # the most iterations that one thread can run
        self.known: dict[Any, Any] = {}  # what the open scopes have computed
        self.in_words: set[Array] = set()  # those of narrow elements that `read` may load 16 bytes at a time
        self._variables: list[Value] = []
        self._names = 0
        self._repeats = 1

    def launch(self, groups: int, threads: int) -> tuple[Expr, Expr]:
        """Fix the launch's size, and give the workgroup's number and the thread's."""
        self.groups, self.threads = groups, int(threads)
        if groups > MAX_GRID:
            with self.when(self.op(Op.LE, literal(groups), GROUP)):
                self.do(Do.RETURN)
        group = self.variable(GROUP, groups)
        self.thread = self.variable(THREAD, threads)
        return group, self.thread

    # Values

    def _named(self, name: str, type: Type, width: int = 1, mutable: bool = False) -> Value:
        self._names += 1
        return new_tuple(Value, (f"{name}_{self._names}", type, width, None, mutable, 0))

    def do(self, op: Do, *args: Value, detail: Any = None) -> None:
        self.body.append(new_tuple(Statement, (op, None, args, detail, ())))

    def op(self, op: Op | Do, *args: Value, type: Type | None = None, detail: Any = None, name: str = "") -> Value:
        """A pure operation. Its type is that of the last operand, unless given."""
        key = (op, args, type, detail)
        result: Value | None = self.known.get(key)
        if result is None:
            if type is None:
                type = "bool" if op in COMPARISONS else args[-1].type
            width, is_lasting = 4 if op is Do.VECTOR else 1, True
            for arg in args:
                if arg.width > width:
                    width = arg.width
                if arg.mutable:
                    is_lasting = False
            result = self._named(name or op.name.lower(), type, width)
            self.body.append(new_tuple(Statement, (op, result, args, detail, ())))
            if is_lasting:
                self.known[key] = result
        return result

    def fresh(self, op: Op | Do, *args: Value, type: Type, width: int = 1, detail: Any = None) -> Value:
        """An operation that is made each time it is asked for."""
        result = self._named(op.name.lower(), type, width)
        self.body.append(new_tuple(Statement, (op, result, args, detail, ())))
        return result

    def vector_op(self, op: Do, *args: Value, type: Type = "f32", detail: Any = None) -> Value:
        return self.fresh(op, *args, type=type, width=4, detail=detail)

    def select(self, condition: Value, then: Value, otherwise: Value) -> Value:
        if condition.is_literal:
            return then if condition.number else otherwise
        return self.op(Op.WHERE, condition, then, otherwise)

    def convert(self, value: Value, type: Type) -> Value:
        """A CAST, if one is needed. A value that was widened is narrowed for nothing."""
        if value.type == type:
            return value
        if value.is_literal and (type, value.type) in _WIDENINGS and (type == "f32" or abs(value.number) < 1 << 31):
            return literal(value.number, type)
        result = self.op(Op.CAST, value, type=type)
        if (value.type, type) in _WIDENINGS and not value.mutable:
            for narrowing in (Op.CAST, Do.STAND_IN):
                self.known[narrowing, (result,), value.type, None] = value
        return result

    def opaque(self, value: Value) -> Value:
        """An operand for MIN or MAX. NVIDIA's compilers lose an integer's negation when they fuse two of those."""
        if value.is_literal or value.type not in ("i32", "u32"):
            return value
        return self.op(Op.ADD, value, self.op(Do.ZERO, type=value.type), name="opaque")

    def always(self) -> Value:
        """True, though no compiler can tell. What is loaded under this condition cannot be moved down to its use."""
        return self.fresh(Op.EQ, self.fresh(Do.ZERO, type="u32"), literal(0), type="bool")

    def all(self, *conditions: Value) -> Value:
        if FALSE in conditions:
            return FALSE
        result = TRUE
        for condition in conditions:
            if condition != TRUE:
                result = condition if result == TRUE else self.op(Op.AND, result, condition)
        return result

    def vector(self, lanes: Sequence[Value]) -> Value:
        first = lanes[0]
        if first.lane == 0 and list(lanes) == first.lanes:  # they are one vector already
            return Value(first.name, first.type, 4, None, first.mutable)
        return self.op(Do.VECTOR, *lanes)

    def declare(self, name: str, value: Value) -> Value:
        register = self._named(name, value.type, value.width, mutable=True)
        self.body.append(Statement(Do.DECLARE, register, (value,)))
        return register

    def assign(self, register: Value, value: Value) -> None:
        self.body.append(new_tuple(Statement, (Do.ASSIGN, None, (register, value), None, ())))

    # Index expressions

    def variable(self, value: Value, count: int) -> Expr:
        """An expression for a u32 that is known to be below `count`."""
        assert not value.mutable
        key = ("variable", value, count)
        if key not in self.known:
            self._variables.append(value)
            self.known[key] = variable(len(self._variables) - 1, count)
        expr: Expr = self.known[key]
        return expr

    def index(self, expr: Expr) -> Value:
        """The value of `expr` as a u32. A negative one wraps, and so compares as too large."""
        total: Value | None = self.known.get(expr)
        if total is None:
            total = self.known[expr] = self._index(expr)
        return total

    def _index(self, expr: Expr) -> Value:
        if expr.high >= 1 << 32 or expr.low < -(1 << 31):
            raise RuntimeError(f"a position in this computation reaches {expr.high:,}, which does not fit 32 bits")
        total = None
        for atom, factor in expr.terms:
            term = self._atom(atom)
            if abs(factor) != 1:
                term = self.op(Op.MUL, term, literal(abs(factor)), name="i")
            if total is None and factor > 0:
                total = term
            else:
                total = self.op(Op.ADD if factor > 0 else Op.SUB, total or literal(0), term, name="i")
        if varies(expr.const):  # whatever its sign, since parameters wrap too
            return literal(expr.const) if total is None else self.op(Op.ADD, total, literal(expr.const), name="i")
        if total is None:
            return literal(expr.const % (1 << 32))
        if expr.const:
            total = self.op(Op.ADD if expr.const > 0 else Op.SUB, total, literal(abs(expr.const)), name="i")
        return total

    def _atom(self, atom: Atom) -> Value:
        if atom.kind == "var":
            return self._variables[atom.number]
        if atom not in self.known:
            dividend, divisor = self.index(atom.inner), atom.number
            if not varies(divisor):
                value = self.op(Op.DIV if atom.kind == "div" else Op.REM, dividend, literal(divisor), name="i")
            elif atom.kind == "div":
                value = self._quotient(dividend, divisor)
            else:
                whole = self.op(Op.MUL, self._quotient(dividend, divisor), literal(divisor), name="i")
                value = self.op(Op.SUB, dividend, whole, name="i")
            self.known[atom] = value
        return self.known[atom]  # type: ignore[no-any-return]

    def _quotient(self, dividend: Value, size: int) -> Value:
        """Dividing by a parameter is slow. With the known factor first, `x // (8 * n)` and `x // 8 % n` share it."""
        factor = common_factor(size, 0)
        if factor != 1:
            dividend = self.op(Op.DIV, dividend, literal(factor), name="i")
        return self.op(Op.DIV, dividend, literal(size // factor), name="i")

    def below(self, expr: Expr, count: int) -> Value:
        """Whether 0 <= expr < count."""
        if surely_less(expr.high, count) and surely_less(-1, expr.low):
            return TRUE
        if surely_less(expr.high, 0) or surely_less(count - 1, expr.low):
            return FALSE
        if count % 4 == 0 and _has_known_lane(expr):
            return self.below(expr // 4, count // 4)
        return self.op(Op.LT, self.index(expr), literal(count), name="inside")

    def clamp(self, expr: Expr, count: int) -> Expr:
        """`expr` where it is below `count`, and some valid position elsewhere. It keeps vectors whole."""
        inside = self.below(expr, count)
        if inside.is_literal:
            return expr if inside.number else ZERO
        if count % 4 == 0 and _has_known_lane(expr):
            return self.clamp(expr // 4, count // 4) * 4 + expr % 4
        return self.variable(self.op(Op.MIN, self.index(expr), literal(count - 1), name="i"), count)

    def known_below(self, expr: Expr, count: int) -> Expr:
        """`expr`, where the code around makes sure that it is below `count`. It keeps vectors whole."""
        if count % 4 == 0 and _has_known_lane(expr):
            return self.known_below(expr // 4, count // 4) * 4 + expr % 4
        return self.variable(self.index(expr), count)

    # Memory

    def share(self, name: str, type: Type, size: int) -> Array:
        self.shared.append(Array(f"{name}{len(self.shared)}", _SHARED_DTYPES[type], int(size), shared=True))
        return self.shared[-1]

    def load(self, array: Array, position: Expr, width: int = 1) -> Value:
        """A load that is made each time it is asked for. With a width of 4, `position` counts vectors."""
        result = self._named("x", type_of(array.dtype), width)
        self.body.append(Statement(Do.LOAD, result, (self.index(position),), array))
        return result

    def read(self, array: Array, position: Expr) -> Value:
        """An element that does not change before it is used. Four neighbours share one vector load."""
        if array.dtype.itemsize < WORD and array in self.in_words:
            count = WIDEST_LOAD // array.dtype.itemsize
            if position.terms and (position % count).is_number:
                return self._unpacked(array, position // count, (position % count).const)
        if _has_vectors(array) and position.terms and _has_known_lane(position):
            return self._load_once(array, position // 4, 4).at((position % 4).const)
        return self._load_once(array, position, 1)

    def _unpacked(self, array: Array, position: Expr, element: int) -> Value:
        """One element of the 16 bytes at `position`. The load is shared, and the unpacking is not."""
        words = self.known.get((Do.LOAD_WORDS, array, position))
        if words is None:
            words = self.vector_op(Do.LOAD_WORDS, self.index(position), type="u32", detail=array)
            self.known[Do.LOAD_WORDS, array, position] = words
        word, place = divmod(element, WORD // array.dtype.itemsize)
        result = self._named("x", type_of(array.dtype))
        self.body.append(Statement(Do.UNPACK, result, (words.at(word),), (array.dtype, place)))
        return result

    def _load_once(self, array: Array, position: Expr, width: int) -> Value:
        key = (array, position, width)
        value: Value | None = self.known.get(key)
        if value is None:
            value = self.known[key] = self.load(array, position, width)
        return value

    def store(self, array: Array, position: Expr, value: Value) -> None:
        self.do(Do.STORE, self.index(position), value, detail=array)

    def write(self, array: Array, positions: Sequence[Expr], values: Sequence[Value]) -> None:
        """Store several elements, as one vector if they are four aligned neighbours."""
        first = positions[0]
        if _has_vectors(array) and first % 4 == ZERO and list(positions) == [first + lane for lane in range(4)]:
            self.store(array, first // 4, self.vector(values))
        else:
            for position, value in zip(positions, values, strict=True):
                self.store(array, position, value)

    def barrier(self) -> None:
        self.do(Do.BARRIER)

    # Control flow

    @contextmanager
    def _block(self, op: Do, result: Value | None, args: tuple[Value, ...]) -> Iterator[None]:
        outer, known = self.body, len(self.known)
        self.body = []
        yield
        outer.append(Statement(op, result, args, None, self.body))
        self.body = outer
        while len(self.known) > known:
            self.known.popitem()

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        if condition == TRUE:
            yield
        else:
            with self._block(Do.IF, None, (condition,)):
                yield

    @contextmanager
    def loop(
        self, count: int, stop: Value | None = None, start: Value | None = None, rolled: bool = False
    ) -> Iterator[Expr]:
        """Count up to `count`, or over the part of that range that `start` and `stop` give.

        A shader compiler cannot unroll a loop that is `rolled`, since it is not told that the stride is 1.
        """
        counter, bounds = self._named("step", "u32"), [start or literal(0), stop or literal(count)]
        if rolled and self.limits.is_shader:
            bounds.append(self.op(Op.ADD, self.op(Do.ZERO, type="u32"), literal(1), name="stride"))
        outer_repeats = self._repeats
        self._repeats *= count
        self.loop_steps += self._repeats
        with self._block(Do.LOOP, counter, tuple(bounds)):
            yield self.variable(counter, count)
        self._repeats = outer_repeats

    def repeat(self, count: int, body: Callable[[Expr], None], unroll: int) -> None:
        """Run `body` for each number below `count`, with up to `unroll` copies of it written out."""
        count = int(count)
        divisors = [n for n in range(1, min(unroll, count) + 1) if count % n == 0]
        copies = max(divisors, default=1)
        if copies == count:
            for copy in range(count):
                body(Expr(copy))
            return
        with self.loop(count // copies) as step:
            for copy in range(copies):
                body(step * copies + copy)


def prune(body: Sequence[Statement], used: set[str]) -> list[Statement]:
    """`body` without the values that nothing uses."""
    kept = []
    for statement in reversed(body):
        op, result, args, detail, inner = statement
        if op is Do.IF or op is Do.LOOP:
            statement = Statement(op, result, args, detail, prune(inner, used))
        elif result is not None and result.name not in used:
            continue
        for arg in args:
            used.add(arg.name)
        kept.append(statement)
    return kept[::-1]
