"""Prints the kernel IR as WGSL, one operation to a line, in the strict form that browsers accept."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from functools import cache
from importlib.resources import files

import numpy as np

from lazygrad.backends.wgpu.arrays import CODECS, Layout, layouts
from lazygrad.kernels.code import grid
from lazygrad.kernels.index import ceil_div
from lazygrad.kernels.ir import Do, Kernel, Statement, Value, walk
from lazygrad.kernels.limits import Limits
from lazygrad.ops.primitives import Op

_FORMS: dict[Op | Do, str] = {
    Op.ABS: "abs({0})",
    Op.RSQRT: "inverseSqrt({0})",
    Op.FLOOR: "floor({0})",
    Op.ROUND: "round({0})",
    Op.ADD: "{0} + {1}",
    Op.SUB: "{0} - {1}",
    Op.MUL: "{0} * {1}",
    Op.AND: "{0} & {1}",
    Op.OR: "{0} | {1}",
    Op.SHL: "{0} << (u32({1}) & 31u)",
    Op.SHR: "{0} >> (u32({1}) & 31u)",
    Op.WHERE: "select({2}, {1}, {0})",
    Do.COPY: "{0}",
    Do.ZERO: "bitcast<f32>(place.z)",
    Do.NOT: "!{0}",
    Do.IS_NAN: "is_nan({0})",
    Do.QUICK_MAX: "max({0}, {1})",
    Do.QUICK_EXP: "exp({0})",
}
_COMPARISONS: dict[Op | Do, str] = {Op.LT: "<", Op.LE: "<=", Op.EQ: "==", Op.NE: "!="}
# Where one type has a form of its own. What is in neither table is a function of the prelude.
_TYPED_FORMS: dict[tuple[Op | Do, str], str] = {
    (Op.NEG, "f32"): "-{0}",
    (Op.NEG, "i32"): "-{0}",
    (Op.NEG, "u32"): "0u - {0}",
    (Op.XOR, "bool"): "{0} != {1}",
    (Op.MAX, "bool"): "{0} | {1}",
    (Op.MIN, "bool"): "{0} & {1}",
    (Op.ABS, "bool"): "{0}",
}
_INTEGER_FORMS = {
    Op.XOR: "{0} ^ {1}",
    Op.MAX: "max({0}, {1})",
    Op.MIN: "min({0}, {1})",
    Op.FLOOR: "{0}",
    Op.ROUND: "{0}",
}
_TYPED_FORMS |= {(op, type): form for op, form in _INTEGER_FORMS.items() for type in ("i32", "u32")}
_PLAIN: dict[Op | Do, str] = {Do.BARRIER: "workgroupBarrier();", Do.BREAK: "break;", Do.RETURN: "return;"}
_CALL = re.compile(r"(\w+)\(")


@cache
def _prelude() -> dict[str, str]:
    blocks = files(__package__).joinpath("prelude.wgsl").read_text("utf-8").strip().split("\n\n")
    return {match[1]: block for block in blocks if (match := re.search(r"^fn (\w+)", block, re.MULTILINE))}


def _text(value: Value) -> str:
    if value.name:
        return value.name if value.lane is None else f"{value.name}.{'xyzw'[value.lane]}"
    if value.type == "bool":
        return "true" if value.number else "false"
    if value.type != "f32":
        number = int(value.number)
        return f"{number}{value.type[0]}" if number >= 0 else f"i32({number})"
    with np.errstate(over="ignore"):
        single = np.float32(value.number)
    if not abs(single) < 3.4e38 or 0 < abs(single) < 1.2e-38:
        return f"from_bits({int(single.view(np.uint32)):#x}u)"
    return f"({single}f)" if math.copysign(1, single) < 0 else f"{single}f"


def _type(value: Value) -> str:
    return value.type if value.width == 1 else f"vec4<{value.type}>"


def _comparison(op: Op | Do, values: Sequence[Value], args: Sequence[str]) -> str:
    plain = f"{args[0]} {_COMPARISONS[op]} {args[1]}"
    if values[0].type != "f32":
        return plain
    # Drivers rewrite comparisons as if there were no NaN.
    nans = [f"is_nan({arg})" for value, arg in zip(values, args, strict=True) if value.name or math.isnan(value.number)]
    return " | ".join([f"({plain})", *nans]) if op is Op.NE else " & !".join([f"({plain})", *nans])


def _cast(source: Value, arg: str, type: str) -> str:
    if type == "bool":
        return f"(bitcast<u32>({arg}) << 1u) != 0u" if source.type == "f32" else f"{arg} != {source.type}(0)"
    return f"bitcast<{type}>({arg})" if {source.type, type} == {"i32", "u32"} else f"{type}({arg})"


class _Printer:
    def __init__(self, arrays: dict[str, Layout]) -> None:
        self.arrays = arrays
        self.lines: list[str] = []

    def expression(self, statement: Statement, args: list[str]) -> str:
        op, result, values, detail, _ = statement
        assert result is not None
        if op is Do.LOAD:
            return self.arrays[detail.name].load(args[0], result.width)
        if op is Do.SCALAR:
            word = f"parameters[{detail // 4}].{'xyzw'[detail % 4]}"
            if result.type == "bool":
                return f"{word} != 0u"
            return word if result.type == "u32" else f"bitcast<{result.type}>({word})"
        if op is Do.FMA:
            first = args[0] if values[0].width == result.width else f"vec4<f32>({args[0]})"
            return f"fma({first}, {args[1]}, {args[2]})"
        if op is Do.VECTOR:
            return f"{_type(result)}({', '.join(args)})"
        if op is Do.SHUFFLE:
            return f"subgroupShuffle({args[0]}, (lane & ~{detail - 1}u) | {args[1]})"
        if op is Do.SHUFFLE_XOR:
            return f"subgroupShuffleXor({args[0]}, {detail}u)"
        if op is Do.NARROW:
            decode, encode = CODECS[detail]
            return decode.format(encode.format(args[0]))
        if op is Op.BITCAST:
            return args[0] if values[0].type == result.type else f"bitcast<{result.type}>({args[0]})"
        if op is Op.CAST:
            return _cast(values[0], args[0], result.type)
        if op in _COMPARISONS:
            return _comparison(op, values, args)
        if op in (Op.DIV, Op.REM) and result.type == "u32" and values[1].number:
            return f"{args[0]} {'/' if op is Op.DIV else '%'} {args[1]}"
        if op is Op.SUB and result.type == "f32" and values[0] == values[1]:
            return f"nan_if(0.0, !is_finite({args[0]}))"  # drivers fold x - x to 0
        form = _TYPED_FORMS.get((op, result.type)) or _FORMS.get(op)
        return form.format(*args) if form else f"{op.name.lower()}_{result.type}({', '.join(args)})"

    def block(self, body: Sequence[Statement], indent: str) -> None:
        add = self.lines.append
        for statement in body:
            op, result, values, detail, inner = statement
            args = [_text(value) for value in values]
            if op in (Do.IF, Do.LOOP):
                if result is None:
                    add(f"{indent}if ({args[0]}) {{")
                else:
                    step = result.name
                    add(f"{indent}for (var {step} = {args[0]}; {step} < {args[1]}; {step}++) {{")
                self.block(inner, indent + "  ")
                add(f"{indent}}}")
            elif op is Do.DECLARE and result:
                add(f"{indent}var {result.name} = {args[0]};")
            elif result:
                if isinstance(op, Op) and not any(value.name for value in values):
                    # An operation on literals alone is evaluated by the compiler, which refuses any overflow.
                    add(f"{indent}let {result.name}_of = {args[0]};")
                    args[0] = f"{result.name}_of"
                add(f"{indent}let {result.name} = {self.expression(statement, args)};")
            elif op is Do.STORE:
                add(indent + self.arrays[detail.name].store(args[0], args[1], values[1].width))
            elif op is Do.STORE_LANE and self.arrays[detail.name].is_plain:
                add(f"{indent}{detail.name}[{args[0]}][{args[1]}] = {args[2]};")
            elif op is Do.STORE_LANE:
                add(indent + self.arrays[detail.name].store(f"{args[0]} * 4u + {args[1]}", args[2], 1))
            elif op is Do.ASSIGN:
                add(f"{indent}{args[0]} = {args[1]};")
            else:
                add(indent + _PLAIN[op])


def _called(text: str, available: dict[str, str]) -> list[str]:
    """The functions that `text` calls, and those that they call."""
    found: dict[str, str] = {}
    todo = [text]
    while todo:
        for name in dict.fromkeys(_CALL.findall(todo.pop())):
            if name in available and name not in found:
                found[name] = available[name]
                todo.append(available[name])
    return list(found.values())[::-1]


def print_kernel(kernel: Kernel, limits: Limits, lane_stores: bool = False) -> str:
    """Its bindings are the windows of each buffer in order, then the parameters if there are any."""
    arrays = layouts(kernel, limits, lane_stores)
    head, functions = [], dict(_prelude())
    for layout in arrays.values():
        functions |= layout.functions()
        if not layout.array.shared:
            access = "read_write" if layout.written else "read"
            head += [f"var<storage, {access}> {name}: array<{layout.entry}>;" for name in layout.names]
    if kernel.scalars:
        head.append(f"var<uniform> parameters: array<vec4<u32>, {ceil_div(kernel.scalars, 4)}>;")
    head = [f"@group(0) @binding({i}) {line}" for i, line in enumerate(head)]
    for array in kernel.shared:
        layout = arrays[array.name]
        head.append(f"var<workgroup> {array.name}: array<{layout.entry}, {array.size // layout.words}>;")

    width, height = grid(kernel.groups)
    printer = _Printer(arrays)
    printer.block(kernel.body, "  ")
    builtins = "@builtin(workgroup_id) place: vec3<u32>, @builtin(local_invocation_index) thread: u32"
    if any(statement.op is Do.SHUFFLE for statement in walk(kernel.body)):
        builtins += ", @builtin(subgroup_invocation_id) lane: u32"
    group = "place.x" if height == 1 else f"place.y * {width}u + place.x"
    lines = [f"@compute @workgroup_size({kernel.threads})", f"fn main({builtins}) {{", f"  let group = {group};"]
    main = "\n".join([*lines, *printer.lines, "}"])
    return "\n\n".join(["\n".join(head), *_called(main, functions), main]) + "\n"
