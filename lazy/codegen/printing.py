"""What printing the kernel IR takes in any language with C's operators and braces: one operation to a line."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np

from lazygrad.codegen.ir import WIDE_TYPES, Do, Statement, Type, Value
from lazygrad.ops.primitives import Op

# How operations are written, with `{0}` for the first operand. An entry for (op, the result's type) comes first.
Forms = Mapping[Op | Do | tuple[Op | Do, Type], str]

COMMON_FORMS: Forms = {
    Op.ADD: "{0} + {1}",
    Op.SUB: "{0} - {1}",
    Op.MUL: "{0} * {1}",
    Op.AND: "{0} & {1}",
    Op.OR: "{0} | {1}",
    Op.XOR: "{0} ^ {1}",
    Op.LT: "{0} < {1}",
    Op.LE: "{0} <= {1}",
    Op.EQ: "{0} == {1}",
    Op.NE: "{0} != {1}",
    Op.NEG: "-{0}",
    Op.ABS: "{0}",
    Op.FLOOR: "{0}",
    Op.ROUND: "{0}",
    Op.MAX: "max({0}, {1})",
    Op.MIN: "min({0}, {1})",
    (Op.MAX, "f32"): "max_f32({0}, {1})",
    (Op.MIN, "f32"): "min_f32({0}, {1})",
    (Op.MAX, "f64"): "max_f64({0}, {1})",
    (Op.MIN, "f64"): "min_f64({0}, {1})",
    (Op.MAX, "bool"): "{0} | {1}",
    (Op.MIN, "bool"): "{0} & {1}",
    Do.COPY: "{0}",
    Do.NOT: "!{0}",
    Do.ASSIGN: "{0} = {1}",
    Do.BREAK: "break",
    Do.RETURN: "return",
}
_DIVISIONS: Forms = {Op.DIV: "{0} / {1}", Op.REM: "{0} % {1}"}


def signed(number: float | np.float32, text: str) -> str:
    """A negative literal goes in parentheses, or subtracting it would print `--`."""
    return f"({text})" if math.copysign(1, number) < 0 else text


def wide_bits(value: Value) -> int:
    """The 64 bits of a literal, as an unsigned number."""
    return int(np.array(value.number, np.float64 if value.type == "f64" else np.int64).view(np.uint64))


class Printer(ABC):
    """Walks a kernel's statements. A subclass says how its language writes each kind."""

    forms: ClassVar[Forms]

    @abstractmethod
    def integer(self, number: int, type: Type) -> str: ...

    @abstractmethod
    def real(self, number: np.float32) -> str: ...

    @abstractmethod
    def wide(self, value: Value) -> str:
        """A literal of 64 bits."""

    @abstractmethod
    def loop(self, counter: str, start: str, stop: str) -> list[str]:
        """The lines up to a loop's opening brace."""

    @abstractmethod
    def define(self, statement: Statement, result: Value, args: list[str]) -> list[str]:
        """The lines of a statement that has a result."""

    @abstractmethod
    def act(self, statement: Statement, args: list[str]) -> list[str]:
        """The lines of one that has none."""

    def text(self, value: Value) -> str:
        if value.name:
            return value.name if value.lane is None else f"{value.name}.{'xyzw'[value.lane]}"
        if value.type == "bool":
            return "true" if value.number else "false"
        if value.type in WIDE_TYPES:
            return self.wide(value)
        if value.type != "f32":
            return self.integer(int(value.number), value.type)
        with np.errstate(over="ignore"):
            return self.real(np.float32(value.number))

    def formula(self, op: Op | Do, type: Type, values: Sequence[Value], args: Sequence[str]) -> str:
        """An operation in its form. One that has none is a function of the backend's prelude, such as `pow_f32`."""
        if type == "u32" and op in _DIVISIONS:
            _, divisor = values
            if divisor.is_literal and divisor.number != 0:  # no need to guard against a zero
                return _DIVISIONS[op].format(*args)
        form = self.forms.get((op, type)) or self.forms.get(op)
        return form.format(*args) if form else f"{op.name.lower()}_{type}({', '.join(args)})"

    def block(self, body: Sequence[Statement], indent: str = "  ") -> list[str]:
        """The lines of `body`."""
        lines = []
        for statement in body:
            op, result, values, _, inner = statement
            args = list(map(self.text, values))
            if op is Do.IF:
                own = [f"if ({args[0]}) {{"]
            elif result is None:
                own = self.act(statement, args)
            elif op is Do.LOOP:
                own = self.loop(result.name, *args)
            else:
                own = self.define(statement, result, args)
            for line in own:
                lines.append(indent + line)
            if op is Do.IF or op is Do.LOOP:
                lines += [*self.block(inner, indent + "  "), indent + "}"]
        return lines
