"""Prints the kernel IR as CUDA C, one operation to a line."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from lazygrad.kernels.index import round_up
from lazygrad.kernels.ir import Array, Do, Kernel, SheetProduct, Statement, Value, type_of, walk
from lazygrad.ops import dtypes
from lazygrad.ops.primitives import Op

ENTRY, HEADER = "run", "prelude.cuh"
STATIC_BYTES = 48 << 10  # more shared memory than this must be asked for at the launch
PAIRED_BYTES = 112 << 10  # two workgroups with more than this never share a multiprocessor

_NARROW = {dtypes.bool_: "flag", dtypes.uint8: "u8", dtypes.int8: "i8", dtypes.float16: "f16", dtypes.bfloat16: "bf16"}
_SIGNS = {Op.ADD: "+", Op.SUB: "-", Op.MUL: "*", Op.AND: "&", Op.OR: "|", Op.XOR: "^"}
_SIGNS |= {Op.LT: "<", Op.LE: "<=", Op.EQ: "==", Op.NE: "!="}
_FORMS: dict[Op | Do, str] = {op: f"{{0}} {sign} {{1}}" for op, sign in _SIGNS.items()}
_FORMS |= {
    Op.NEG: "0u - {0}",
    Op.ABS: "{0}",
    Op.FLOOR: "{0}",
    Op.ROUND: "{0}",
    Op.MAX: "max({0}, {1})",
    Op.MIN: "min({0}, {1})",
    Op.SHL: "(u32){0} << ({1} & 31)",
    Op.SHR: "{0} >> ({1} & 31)",
    Op.WHERE: "{0} ? {1} : {2}",
    Do.COPY: "{0}",
    Do.ZERO: "0.0f",
    Do.NOT: "!{0}",
    Do.IS_NAN: "{0} != {0}",
    Do.FMA: "fmaf({0}, {1}, {2})",
    Do.QUICK_MAX: "fmaxf({0}, {1})",
    Do.QUICK_EXP: "quick_exp({0})",
}
_LIBRARY = (Op.EXP, Op.EXPM1, Op.LOG, Op.LOG1P, Op.SQRT, Op.RSQRT, Op.SIN, Op.COS, Op.TANH, Op.ERF, Op.FLOOR)
# Where one type has a form of its own. What is in neither table is a function of the prelude.
_TYPED_FORMS: dict[tuple[Op | Do, str], str] = {(op, "f32"): f"{op.name.lower()}f({{0}})" for op in _LIBRARY}
_TYPED_FORMS |= {(op, "i32"): f"(u32){{0}} {_SIGNS[op]} {{1}}" for op in (Op.ADD, Op.SUB, Op.MUL)}  # so that they wrap
_TYPED_FORMS |= {
    (Op.NEG, "f32"): "-{0}",
    (Op.ABS, "f32"): "fabsf({0})",
    (Op.ROUND, "f32"): "rintf({0})",
    (Op.DIV, "f32"): "{0} / {1}",
    (Op.REM, "f32"): "fmodf({0}, {1})",
    (Op.ATAN2, "f32"): "atan2f({0}, {1})",
    (Op.MAX, "f32"): "max_f32({0}, {1})",
    (Op.MIN, "f32"): "min_f32({0}, {1})",
    (Op.ABS, "i32"): "{0} < 0 ? 0u - {0} : {0}",
    (Op.MAX, "bool"): "{0} | {1}",
    (Op.MIN, "bool"): "{0} & {1}",
}
_PLAIN = {Do.BARRIER: "__syncthreads()", Do.BREAK: "break", Do.RETURN: "return"}
_PLAIN |= {Do.GROUP_COPIES: "group_copies()", Do.PUBLISH: "publish()"}


def _text(value: Value) -> str:
    if value.name:
        return value.name if value.lane is None else f"{value.name}.{'xyzw'[value.lane]}"
    if value.type == "bool":
        return "true" if value.number else "false"
    if value.type != "f32":
        number = int(value.number)
        return f"{number}u" if value.type == "u32" else str(number) if number >= 0 else f"(i32)({number})"
    with np.errstate(over="ignore"):
        single = np.float32(value.number)
    if not math.isfinite(single):
        return f"__uint_as_float({int(single.view(np.uint32)):#x}u)"
    return f"({single!s}f)" if math.copysign(1, single) < 0 else f"{single!s}f"


def _element(array: Array) -> str:
    return _NARROW.get(array.dtype) or type_of(array.dtype)


def _bitcast(text: str, source: str, type: str) -> str:
    if source != type and "f32" in (source, type):
        return f"__uint_as_float({text})" if type == "f32" else f"__float_as_uint({text})"
    return text


def _lane(statement: Statement, values: Sequence[Value]) -> str:
    """An elementwise operation on single numbers."""
    op, result, _, detail, _ = statement
    assert result is not None
    args = [_text(value) for value in values]
    if op is Do.SCALAR:
        return _bitcast(f"parameters[{detail}]", "u32", result.type)
    if op is Do.SHUFFLE:
        return f"__shfl_sync(~0u, {args[0]}, {args[1]}, {detail})"
    if op is Do.SHUFFLE_XOR:
        return f"__shfl_xor_sync(~0u, {args[0]}, {detail})"
    if op is Do.PACK:
        return f"pack<{_NARROW[detail]}>({args[0]}, {args[1]})"
    if op is Do.NARROW:
        name = _NARROW[detail]
        return f"unpack<{name}>(pack<{name}>(0.0f, {args[0]}), 1)" if result.type == "f32" else f"({name}){args[0]}"
    if op is Op.BITCAST:
        return _bitcast(args[0], values[0].type, result.type)
    if op is Op.CAST and values[0].type == "f32" and result.type != "bool":
        return f"__float2{'int' if result.type == 'i32' else 'uint'}_rz({args[0]})"  # defined even out of range
    if op is Op.CAST:
        return f"({result.type}){args[0]}"
    if op in (Op.DIV, Op.REM) and result.type == "u32" and values[1].number:
        return f"{args[0]} {'/' if op is Op.DIV else '%'} {args[1]}"
    form = _TYPED_FORMS.get((op, result.type)) or _FORMS.get(op)
    return form.format(*args) if form else f"{op.name.lower()}_{result.type}({', '.join(args)})"


def _expression(statement: Statement, args: list[str]) -> str:
    op, result, values, detail, _ = statement
    assert result is not None
    if op is Do.LOAD:
        return f"load{'4' * (result.width == 4)}({detail.name}, {args[0]})"
    if op is Do.LOAD_TILES:
        return f"{'load_transposed' if detail[1] else 'load_tiles'}({detail[0].name}, {args[0]})"
    if op is Do.MULTIPLY_TILES:
        return f"multiply_{_NARROW[detail]}({', '.join(args)})"
    if op is Do.DECLARE:
        return args[0]
    if result.width == 1:
        return _lane(statement, values)
    if op is not Do.VECTOR:
        args = [_lane(statement, [v.at(lane) if v.width == 4 else v for v in values]) for lane in range(4)]
    return f"{{{', '.join(args if result.type == 'f32' else [f'{result.type}({arg})' for arg in args])}}}"


def _action(statement: Statement, args: list[str]) -> str:
    op, _, values, detail, _ = statement
    if op is Do.STORE:
        return f"store{'4' * (values[1].width == 4)}({detail.name}, {args[0]}, {args[1]})"
    if op is Do.STORE_LANE:
        return f"store({detail.name}, {args[0]} * 4u + {args[1]}, {args[2]})"
    if op is Do.ASSIGN:
        return f"{args[0]} = {args[1]}"
    if op is Do.START_COPY:
        return f"start_copy({detail[0].name}, {args[0]}, {detail[1].name}, {args[1]}, {args[2]})"
    if op in (Do.AWAIT_COPIES, Do.AWAIT_PRODUCTS):
        return f"{op.name.lower()}<{detail}>()"
    assert isinstance(op, Do)
    return _PLAIN[op]


def _sheet_product(product: SheetProduct, places: list[str], sums: list[str]) -> list[str]:
    """The instruction names each register of the sums, so no function of the prelude could serve every width."""
    type, count = _NARROW[product.dtype], len(sums)
    transposes = ", ".join(str(int(not along_k)) for along_k in product.along_k)
    sheets = [
        f'"l"(sheet<{str(along_k).lower()}>({product.array.name}, {place}, term))'
        for along_k, place in zip(product.along_k, places, strict=True)
    ]
    return [
        "open_product();",
        "#pragma unroll",
        "for (u32 term = 0; term < 64; term += 16) {",
        f'  asm volatile("wgmma.mma_async.sync.aligned.m64n{2 * count}k16.f32.{type}.{type} "',
        f'    "{{{", ".join(f"%{i}" for i in range(count))}}}, %{count}, %{count + 1}, 1, 1, 1, {transposes};"',
        "    : " + ", ".join(f'"+f"({register})' for register in sums),
        f'    : {", ".join(sheets)} : "memory");',
        "}",
        "close_product();",
    ]


def _block(body: Sequence[Statement], indent: str, lines: list[str]) -> None:
    for statement in body:
        op, result, values, detail, inner = statement
        args = [_text(value) for value in values]
        if op in (Do.IF, Do.LOOP):
            if result is None:
                lines.append(f"{indent}if ({args[0]}) {{")
            else:
                step = result.name
                lines.append(f"{indent}#pragma unroll 1")  # the skeletons have unrolled what is worth it
                lines.append(f"{indent}for (u32 {step} = {args[0]}; {step} < {args[1]}; {step}++) {{")
            _block(inner, indent + "  ", lines)
            lines.append(f"{indent}}}")
        elif op is Do.START_PRODUCT:
            lines += [indent + line for line in _sheet_product(detail, args[:2], args[2:])]
        elif result is None:
            lines.append(f"{indent}{_action(statement, args)};")
        else:
            type = result.type if result.width == 1 else f"Vec<{result.type}>"
            lines.append(f"{indent}{type} {result.name} = {_expression(statement, args)};")


def dynamic_bytes(kernel: Kernel) -> int:
    """The shared memory that the launch must ask for."""
    total = sum(round_up(4 * array.size, 16) for array in kernel.shared)
    return total if total > STATIC_BYTES else 0


def print_kernel(kernel: Kernel) -> str:
    """Its arguments are a pointer to each buffer, then one to the parameters if there are any."""
    written = {statement.detail.name for statement in walk(kernel.body) if statement.op is Do.STORE}
    arguments = [
        f"{_element(array)}* {array.name}"
        if array.name in written
        else f"const {_element(array)}* __restrict__ {array.name}"
        for array in kernel.buffers
    ]
    arguments += ["const u32* __restrict__ parameters"] * bool(kernel.scalars)
    # Left alone, the compiler gives a product's thread so many registers that one workgroup fills a whole unit.
    in_pairs = kernel.flops and kernel.threads == 256 and dynamic_bytes(kernel) <= PAIRED_BYTES
    bounds = f"{kernel.threads}, 2" if in_pairs else str(kernel.threads)
    lines = [
        f'#include "{HEADER}"\n',
        f'extern "C" __global__ void __launch_bounds__({bounds}) {ENTRY}({", ".join(arguments)}) {{',
        "  const u32 group = blockIdx.x, thread = threadIdx.x;",
    ]
    if dynamic_bytes(kernel):
        lines.append(f"  extern __shared__ __align__(1024) Vec<u32> memory[];  // {dynamic_bytes(kernel)} bytes")
        start = 0
        for array in kernel.shared:
            lines.append(f"  {_element(array)}* {array.name} = ({_element(array)}*)(memory + {start});")
            start += round_up(array.size, 4) // 4
    else:
        lines += [f"  __shared__ __align__(16) {_element(each)} {each.name}[{each.size}];" for each in kernel.shared]
    _block(kernel.body, "  ", lines)
    return "\n".join([*lines, "}\n"])
