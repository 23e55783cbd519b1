"""Prints the kernel IR as WGSL, in the strict form that browsers accept.

WGSL lets a compiler treat floats as real numbers: reorder sums, factor products, and assume that no value is NaN or
infinite. So every float result goes through the prelude's `hidden`, except the multiply-adds of products and attention,
and the scaling of a quantized weight on its way into one.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from functools import cache
from importlib.resources import files

import numpy as np

from lazygrad.backends.wgpu import matrices
from lazygrad.backends.wgpu.arrays import CODECS, HOLDER, MOST_SHARED, Layout, layouts, type_name, unpacked
from lazygrad.codegen.builder import grid
from lazygrad.codegen.index import ceil_div
from lazygrad.codegen.ir import MAY_MERGE, WIDE_TYPES, Do, Kernel, Statement, Type, Value
from lazygrad.codegen.printing import COMMON_FORMS, Forms, Printer, signed, wide_bits
from lazygrad.codegen.target import Limits, MatrixUnit
from lazygrad.ops.primitives import COMPARISONS, Op

_PAIR_FUNCTIONS = (Op.ADD, Op.SUB, Op.MUL, Op.MAX, Op.MIN, Op.SHL, Op.SHR)
_FORMS: Forms = {
    **COMMON_FORMS,
    (Op.NEG, "u32"): "0u - {0}",
    (Op.ABS, "f32"): "abs({0})",
    (Op.ABS, "i32"): "abs({0})",
    (Op.FLOOR, "f32"): "floor({0})",
    (Op.ROUND, "f32"): "round({0})",
    (Op.XOR, "bool"): "{0} != {1}",
    Op.RSQRT: "inverseSqrt({0})",
    Op.SHL: "{0} << (u32({1}) & 31u)",
    Op.SHR: "{0} >> (u32({1}) & 31u)",
    Op.WHERE: "select({2}, {1}, {0})",
    **{(op, "i64"): f"{op.name.lower()}_i64({{0}})" for op in (Op.NEG, Op.ABS)},
    **{(op, "i64"): f"{op.name.lower()}_i64({{0}}, {{1}})" for op in _PAIR_FUNCTIONS},
    Do.HIGH_WORD: "{0}.y",
    Do.STAND_IN: "stand_in_for_f64({0})",
    (Do.ZERO, "f32"): "bitcast<f32>(place.z)",
    (Do.ZERO, "i32"): "bitcast<i32>(place.z)",
    (Do.ZERO, "u32"): "place.z",
    Do.IS_NAN: "is_nan({0})",
    Do.QUICK_MAX: "max({0}, {1})",
    Do.QUICK_EXP: "exp({0})",
    Do.PACK: "float16_pair({0}, {1})",
    Do.BARRIER: "workgroupBarrier()",
    Do.VOTE: "vote({0}, {1})",
}
_PAIR_COMPARISONS = {
    Op.LT: "lt_i64({0}, {1})",
    Op.LE: "!lt_i64({1}, {0})",
    Op.EQ: "eq_i64({0}, {1})",
    Op.NE: "!eq_i64({0}, {1})",
}
# The casts of pairs that are no function of pairs.wgsl, by (from, to).
_PAIR_CASTS = {
    ("i64", "bool"): "({0}.x | {0}.y) != 0u",
    ("i64", "i32"): "bitcast<i32>({0}.x)",
    ("i64", "u32"): "{0}.x",
    ("bool", "i64"): "vec2<u32>(u32({0}), 0u)",
    ("u32", "i64"): "vec2<u32>({0}, 0u)",
    ("f64", "bool"): "({0}.x | ({0}.y << 1u)) != 0u",
    ("f64", "i32"): "bitcast<i32>(i64_from_f64({0}).x)",
    ("f64", "u32"): "i64_from_f64({0}).x",
    ("bool", "f64"): "vec2<u32>(0u, select(0u, 0x3ff00000u, {0}))",
    ("i32", "f64"): "f64_from_i64(i64_from_i32({0}))",
    ("u32", "f64"): "f64_from_i64(vec2<u32>({0}, 0u))",
}
# Their functions end by choosing between the result and a hidden NaN, which no compiler can reason across.
_SELF_HIDING = (Op.MAX, Op.MIN, Op.EXP, Op.DIV)
# Floats between these can be literals. Compilers disagree about those at the ends of the range.
_SMALLEST, _LARGEST = 1.2e-38, 3.4e38
# In place of the prelude's, with `Limits.packs_float16`. The zero keeps a compiler from undoing it with an unpack.
_PACKING = {
    "float16_bits": "fn float16_bits(x: f32) -> u32 {\n  return pack2x16float(vec2(x, 0.0)) + zero_bits;\n}",
    "float16_pair": "fn float16_pair(x: f32, y: f32) -> u32 {\n  return pack2x16float(vec2(x, y));\n}",
}
_CALL = re.compile(r"\((\w+)")  # read backwards, since a search for a fixed first character is far quicker


@cache
def _prelude() -> dict[str, str]:
    texts = [files(__package__).joinpath(name).read_text("utf-8") for name in ("prelude.wgsl", "pairs.wgsl")]
    blocks = [block for text in texts for block in text.strip().split("\n\n")]
    return {match[1]: block for block in blocks if (match := re.search(r"^fn (\w+)", block, re.MULTILINE))}


def _float_comparison(op: Op | Do, values: Sequence[Value], args: Sequence[str]) -> str:
    """Drivers rewrite comparisons as if there were no NaN."""
    plain = f"({_FORMS[op].format(*args)})"
    nans = [f"is_nan({arg})" for value, arg in zip(values, args, strict=True) if _may_be_nan(value)]
    if op is Op.NE:
        return " | ".join([plain, *nans])
    return " & ".join([plain, *(f"!{nan}" for nan in nans)])


def _may_be_nan(value: Value) -> bool:
    return not value.is_literal or math.isnan(value.number)


def _cast(source: Value, arg: str, type: str) -> str:
    if source.type in WIDE_TYPES or type in WIDE_TYPES:
        return _PAIR_CASTS.get((source.type, type), f"{type}_from_{source.type}({{0}})").format(arg)
    if type == "bool":
        return f"(bitcast<u32>({arg}) << 1u) != 0u" if source.type == "f32" else f"{arg} != {source.type}(0)"
    return f"bitcast<{type}>({arg})" if {source.type, type} == {"i32", "u32"} else f"{type}({arg})"


def _parameter(word: int) -> str:
    return f"parameters[{word // 4}].{'xyzw'[word % 4]}"


def _may_cancel(statement: Statement) -> bool:
    """Whether a compiler might find `x - x` or `x / x` here."""
    op, _, values, _, _ = statement
    if op is Op.SUB:
        return not any(value.is_literal for value in values)
    return op is Op.DIV and values[0] == values[1]


class _Printer(Printer):
    forms = _FORMS

    def __init__(self, arrays: dict[str, Layout], unit: MatrixUnit | None) -> None:
        self.arrays, self.unit = arrays, unit

    def integer(self, number: int, type: Type) -> str:
        if number < 0:
            return f"i32({number})"
        return f"{number}u" if type == "u32" else f"{number}i"

    def real(self, number: np.float32) -> str:
        if number == 0 or _SMALLEST <= abs(number) < _LARGEST:
            return signed(number, f"{number}f")
        return f"from_bits({int(number.view(np.uint32)):#x}u)"  # inf and NaN have no literal either

    def wide(self, value: Value) -> str:
        high, low = divmod(wide_bits(value), 1 << 32)
        return f"vec2<u32>({low:#x}u, {high:#x}u)"

    def loop(self, counter: str, start: str, stop: str, stride: str = "") -> list[str]:
        advance = f"{counter} += {stride}" if stride else f"{counter}++"
        return [f"for (var {counter} = {start}; {counter} < {stop}; {advance}) {{"]

    def define(self, statement: Statement, result: Value, args: list[str]) -> list[str]:
        if statement.op is Do.DECLARE:
            return [f"var {result.name} = {args[0]};"]
        lines = []
        is_op = isinstance(statement.op, Op)
        if is_op and not statement.args[0].name and all(value.is_literal for value in statement.args):
            # An operation on literals alone is evaluated by the compiler, which refuses any overflow.
            lines.append(f"let {result.name}_of = {args[0]};")
            args[0] = f"{result.name}_of"
        hides = is_op and result.type == "f32" and result.width == 1
        if statement.detail is MAY_MERGE:
            hides = False
            if statement.op is Op.SUB:
                args[1] = f"hidden({args[1]})"
        elif hides and _may_cancel(statement):
            args[0] = f"hidden({args[0]})"
        expression = self._expression(statement, result, args)
        expression = f"hidden({expression})" if hides and statement.op not in _SELF_HIDING else expression
        return [*lines, f"let {result.name} = {expression};"]

    def act(self, statement: Statement, args: list[str]) -> list[str]:
        op, _, values, detail, _ = statement
        if op is Do.STORE:
            position, value = args
            return [self.arrays[detail.name].store(position, value, values[-1].width)]
        if op is Do.STORE_LANE:
            return [self.arrays[detail.name].store_lane(*args)]
        if op is Do.MATRIX_STORE:
            return [f"{matrices.expression(statement, args, self.unit)};"]
        return [f"{_FORMS[op].format(*args)};"]

    def _expression(self, statement: Statement, result: Value, args: list[str]) -> str:
        op, _, values, detail, _ = statement
        if op is Do.LOAD:
            return self.arrays[detail.name].load(args[0], result.width)
        if op is Do.LOAD_WORDS:
            return f"get_{detail.name}({args[0]})"
        if op in matrices.STATEMENTS:
            return matrices.expression(statement, args, self.unit)
        if op is Do.UNPACK:
            dtype, place = detail
            return unpacked(dtype, args[0], place)
        if op is Do.SCALAR:
            word = _parameter(detail)
            if result.type in WIDE_TYPES:
                return f"vec2<u32>({word}, {_parameter(detail + 1)})"
            if result.type == "bool":
                return f"{word} != 0u"
            return word if result.type == "u32" else f"bitcast<{result.type}>({word})"
        if op is Do.FMA:
            first = args[0] if values[0].width == result.width else f"vec4<f32>({args[0]})"
            return f"fma({first}, {args[1]}, {args[2]})"
        if op is Do.VECTOR:
            return f"vec4<{result.type}>({', '.join(args)})"
        if op is Do.SHUFFLE:
            return f"subgroupShuffle({args[0]}, (lane & ~{detail - 1}u) | {args[1]})"
        if op is Do.SHUFFLE_XOR:
            return f"subgroupShuffleXor({args[0]}, {detail}u)"
        if op is Do.NARROW:
            decode, encode = CODECS[detail]
            return decode.format(encode.format(args[0]))
        if op is Op.BITCAST:
            return (
                args[0] if type_name(values[0].type) == type_name(result.type) else f"bitcast<{result.type}>({args[0]})"
            )
        if op is Op.CAST:
            return _cast(values[0], args[0], result.type)
        if op in COMPARISONS and values[0].type == "f32":
            return _float_comparison(op, values, args)
        if isinstance(op, Op) and op in COMPARISONS and values[0].type == "i64":
            return _PAIR_COMPARISONS[op].format(*args)
        return self.formula(op, result.type, values, args)


def _called(text: str, available: dict[str, str]) -> list[str]:
    """The functions that `text` calls, and those that they call."""
    found: dict[str, str] = {}
    todo = [text]
    while todo:
        for backwards in dict.fromkeys(reversed(_CALL.findall(todo.pop()[::-1]))):
            name = backwards[::-1]
            if name in available and name not in found:
                found[name] = available[name]
                todo.append(available[name])
    return list(found.values())[::-1]


def _declarations(kernel: Kernel, arrays: dict[str, Layout]) -> list[str]:
    bindings = [
        f"var<storage, {'read_write' if layout.written else 'read'}> {name}: array<{layout.entry}>;"
        for layout in [arrays[array.name] for array in kernel.buffers]
        for name in layout.names
    ]
    if kernel.scalars:
        bindings.append(f"var<uniform> parameters: array<vec4<u32>, {ceil_div(kernel.scalars, 4)}>;")
    lines = [f"@group(0) @binding({i}) {line}" for i, line in enumerate(bindings)]
    shared = [
        f"{layout.array.name}: array<{layout.entry}, {layout.array.size // layout.words}>"
        for layout in [arrays[array.name] for array in kernel.shared]
    ]
    if len(shared) <= MOST_SHARED:
        return [*lines, *(f"var<workgroup> {each};" for each in shared)]
    return [*lines, "struct Arrays {", *(f"  {each}," for each in shared), "}", f"var<workgroup> {HOLDER}: Arrays;"]


def _directives(used: set[Op | Do], arrays: dict[str, Layout], unit: MatrixUnit | None, for_subgroups: str) -> str:
    if unit is not None and used & matrices.STATEMENTS:
        return f"enable f16;\n{for_subgroups}{matrices.directives(unit)}"
    for_f16 = "enable f16;\n" if any(layout.is_f16 for layout in arrays.values()) else ""
    return for_f16 + (for_subgroups if used & {Do.SHUFFLE, Do.SHUFFLE_XOR} else "")


def _signature(kernel: Kernel, used: set[Op | Do], unit: MatrixUnit | None) -> list[str]:
    attributes = f"@compute @workgroup_size({kernel.threads})"
    builtins = "@builtin(workgroup_id) place: vec3<u32>, @builtin(local_invocation_index) thread: u32"
    if Do.SHUFFLE in used:
        builtins += ", @builtin(subgroup_invocation_id) lane: u32"
    if unit is not None and used & matrices.STATEMENTS:
        attributes += matrices.attribute(unit)
        builtins += f", {matrices.BUILTIN}"
    return [attributes, f"fn main({builtins}) {{"]


def print_kernel(kernel: Kernel, limits: Limits, lane_stores: bool = False, subgroup_directives: str = "") -> str:
    """Its bindings are the segments of each buffer in order, then the parameters if there are any."""
    used = {statement.op for statement in kernel.statements}
    arrays = layouts(kernel, limits, lane_stores)
    width, height = grid(kernel.groups)
    group = "place.x" if height == 1 else f"place.y * {width}u + place.x"
    body = _Printer(arrays, limits.matrix_unit).block(kernel.body)

    available = _prelude() | (_PACKING if limits.packs_float16 else {})
    for layout in arrays.values():
        available |= layout.functions()
    head, functions = _declarations(kernel, arrays), _called("\n".join(body), available)
    start = [*_signature(kernel, used, limits.matrix_unit), f"  let group = {group};"]
    if any("zero_bits" in function for function in functions):
        head.append("var<private> zero_bits: u32;")
        start.append("  zero_bits = place.z;")  # the grid has two axes
    if Do.VOTE in used:
        functions.append(matrices.VOTING)
    directives = _directives(used, arrays, limits.matrix_unit, subgroup_directives)
    return "\n\n".join([directives + "\n".join(head), *functions, "\n".join([*start, *body, "}"])]) + "\n"
