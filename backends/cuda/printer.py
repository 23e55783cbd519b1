"""Prints the kernel IR as CUDA C, which calls the functions of prelude.cuh."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from lazygrad.codegen.index import ceil_div, round_up
from lazygrad.codegen.ir import WIDE_TYPES, Array, Do, Kernel, Statement, Type, Value, WarpgroupMma, type_of
from lazygrad.codegen.printing import COMMON_FORMS, Forms, Printer, signed, wide_bits
from lazygrad.ops import dtypes
from lazygrad.ops.primitives import Op

ENTRY, HEADER = "run", "prelude.cuh"
STATIC_BYTES = 48 << 10  # more shared memory than this must be asked for at the launch
PAIRED_BYTES = 112 << 10  # two workgroups with more than this never share a multiprocessor
PAIRED_THREADS = 256  # workgroups of this size run best two to a multiprocessor
VECTOR_BYTES = 16

_NARROW = {dtypes.bool_: "flag", dtypes.uint8: "u8", dtypes.int8: "i8", dtypes.float16: "f16", dtypes.bfloat16: "bf16"}
_FLOATS, _INTEGERS = {"f32": "float", "f64": "double"}, {"i32": "int", "u32": "uint", "i64": "ll"}  # as CUDA names them
_LIBRARY = (Op.EXP, Op.EXPM1, Op.LOG, Op.LOG1P, Op.SQRT, Op.RSQRT, Op.SIN, Op.COS, Op.TANH, Op.ERF, Op.FLOOR)
_FORMS: Forms = {
    **COMMON_FORMS,
    **{(op, "f32"): f"{op.name.lower()}f({{0}})" for op in _LIBRARY},
    (Op.ABS, "f32"): "fabsf({0})",
    (Op.ROUND, "f32"): "rintf({0})",
    (Op.DIV, "f32"): "{0} / {1}",
    (Op.REM, "f32"): "fmodf({0}, {1})",
    (Op.ATAN2, "f32"): "atan2f({0}, {1})",
    **{(op, "f64"): f"{op.name.lower()}({{0}})" for op in _LIBRARY},
    (Op.ABS, "f64"): "fabs({0})",
    (Op.ROUND, "f64"): "rint({0})",
    (Op.DIV, "f64"): "{0} / {1}",
    (Op.REM, "f64"): "fmod({0}, {1})",
    (Op.ATAN2, "f64"): "atan2({0}, {1})",
    (Do.FMA, "f64"): "fma({0}, {1}, {2})",
    # Signed overflow is undefined in C, and unsigned arithmetic wraps.
    **{(op, "i32"): "(u32)" + COMMON_FORMS[op] for op in (Op.ADD, Op.SUB, Op.MUL)},
    (Op.NEG, "i32"): "0u - {0}",
    (Op.ABS, "i32"): "{0} < 0 ? 0u - {0} : {0}",
    Op.SHL: "(u32){0} << ({1} & 31)",
    Op.SHR: "{0} >> ({1} & 31)",
    **{(op, "i64"): "(u64)" + COMMON_FORMS[op] for op in (Op.ADD, Op.SUB, Op.MUL)},
    (Op.NEG, "i64"): "0ull - {0}",
    (Op.ABS, "i64"): "{0} < 0 ? 0ull - {0} : {0}",
    (Op.SHL, "i64"): "(u64){0} << ({1} & 63)",
    (Op.SHR, "i64"): "{0} >> ({1} & 63)",
    Do.HIGH_WORD: "(u64){0} >> 32",
    Op.WHERE: "{0} ? {1} : {2}",
    Do.ZERO: "blockIdx.z",
    (Do.ZERO, "f32"): "0.0f",
    Do.IS_NAN: "{0} != {0}",
    Do.FMA: "fmaf({0}, {1}, {2})",
    Do.QUICK_MAX: "fmaxf({0}, {1})",
    Do.QUICK_EXP: "quick_exp({0})",
    Do.BARRIER: "__syncthreads()",
    Do.GROUP_COPIES: "group_copies()",
    Do.FENCE_SHARED: "fence_shared()",
}


def _element(array: Array) -> str:
    return _NARROW.get(array.dtype) or type_of(array.dtype)


def _bitcast(text: str, source: str, type: str) -> str:
    """C converts between the integer types without changing a bit."""
    if source == type:
        return text
    if "f64" in (source, type):
        return f"__longlong_as_double({text})" if type == "f64" else f"__double_as_longlong({text})"
    if type == "f32":
        return f"__uint_as_float({text})"
    if source == "f32":
        return f"__float_as_uint({text})"
    return text


def _action(statement: Statement, args: list[str]) -> str:
    op, _, values, detail, _ = statement
    if op is Do.STORE:
        function = "store4" if values[-1].width == 4 else "store"
        return f"{function}({detail.name}, {', '.join(args)})"
    if op is Do.STORE_LANE:
        vector, lane, value = args
        return f"store({detail.name}, {vector} * 4u + {lane}, {value})"
    if op is Do.START_COPY:
        (target, source), (to, start, count) = detail, args
        return f"start_copy({target.name}, {to}, {source.name}, {start}, {count})"
    if op in (Do.AWAIT_COPIES, Do.AWAIT_MMAS):
        return f"{op.name.lower()}<{detail}>()"
    return _FORMS[op].format(*args)


def _warpgroup_mma(product: WarpgroupMma, places: list[str], sums: list[str]) -> list[str]:
    """The instruction names each register of the sums, so no function of the prelude could serve every width."""
    type, count = _NARROW[product.dtype], len(sums)
    transposes = ", ".join("0" if along_k else "1" for along_k in product.along_k)
    descriptors = [
        f'"l"(describe_tile<{str(along_k).lower()}>({product.array.name}, {place}, term))'
        for along_k, place in zip(product.along_k, places, strict=True)
    ]
    return [
        "open_mma();",
        "#pragma unroll",
        "for (u32 term = 0; term < 64; term += 16) {",
        f'  asm volatile("wgmma.mma_async.sync.aligned.m64n{2 * count}k16.f32.{type}.{type} "',
        f'    "{{{", ".join(f"%{i}" for i in range(count))}}}, %{count}, %{count + 1}, 1, 1, 1, {transposes};"',
        "    : " + ", ".join(f'"+f"({register})' for register in sums),
        f'    : {", ".join(descriptors)} : "memory");',
        "}",
        "close_mma();",
    ]


class _Printer(Printer):
    forms = _FORMS

    def integer(self, number: int, type: Type) -> str:
        if type == "u32":
            return f"{number}u"
        return str(number) if number >= 0 else f"(i32)({number})"

    def real(self, number: np.float32) -> str:
        if not math.isfinite(number):
            return f"__uint_as_float({int(number.view(np.uint32)):#x}u)"
        return signed(number, f"{number!s}f")

    def wide(self, value: Value) -> str:
        if value.type == "f64" and math.isfinite(value.number):
            return signed(value.number, repr(float(value.number)))
        return _bitcast(f"(i64){wide_bits(value):#x}ull", "i64", value.type)

    def loop(self, counter: str, start: str, stop: str) -> list[str]:
        # The skeletons have unrolled what is worth it.
        return ["#pragma unroll 1", f"for (u32 {counter} = {start}; {counter} < {stop}; {counter}++) {{"]

    def define(self, statement: Statement, result: Value, args: list[str]) -> list[str]:
        type = result.type if result.width == 1 else f"Vec<{result.type}>"
        return [f"{type} {result.name} = {self._expression(statement, result, args)};"]

    def act(self, statement: Statement, args: list[str]) -> list[str]:
        if statement.op is Do.START_MMA:
            a, b, *sums = args
            return _warpgroup_mma(statement.detail, [a, b], sums)
        return [f"{_action(statement, args)};"]

    def _expression(self, statement: Statement, result: Value, args: list[str]) -> str:
        op, _, values, detail, _ = statement
        if op is Do.LOAD:
            function = "load4" if result.width == 4 else "load"
            return f"{function}({detail.name}, {args[0]})"
        if op is Do.LOAD_WORDS:
            return f"((const Vec<u32>*){detail.name})[{args[0]}]"
        if op is Do.UNPACK:
            dtype, place = detail
            name = _NARROW[dtype]
            return (
                f"unpack<{name}>({args[0]}, {place})" if result.type == "f32" else f"({name})({args[0]} >> {8 * place})"
            )
        if op is Do.LOAD_FRAGMENTS:
            array, is_transposed = detail
            function = "load_transposed" if is_transposed else "load_fragments"
            return f"{function}({array.name}, {args[0]})"
        if op is Do.MMA:
            return f"multiply_{_NARROW[detail]}({', '.join(args)})"
        if op is Do.DECLARE:
            return args[0]
        if result.width == 1:
            return self._lane(statement, result, values)
        if op is not Do.VECTOR:
            lanes = [[value.at(lane) if value.width == 4 else value for value in values] for lane in range(4)]
            args = [self._lane(statement, result, each) for each in lanes]
        if result.type != "f32":  # braces allow no implicit conversion between integer types
            args = [f"{result.type}({arg})" for arg in args]
        return "{" + ", ".join(args) + "}"

    def _lane(self, statement: Statement, result: Value, values: Sequence[Value]) -> str:
        """An elementwise operation on single numbers."""
        op, detail = statement.op, statement.detail
        args = [self.text(value) for value in values]
        if op is Do.SCALAR and result.type in WIDE_TYPES:
            return _bitcast(f"joined(parameters[{detail}], parameters[{detail + 1}])", "i64", result.type)
        if op is Do.SCALAR:
            return _bitcast(f"parameters[{detail}]", "u32", result.type)
        if op is Do.SHUFFLE_XOR:
            return f"__shfl_xor_sync(~0u, {args[0]}, {detail})"
        if op is Do.PACK:
            return f"pack<{_NARROW[detail]}>({args[0]}, {args[1]})"
        if op is Do.NARROW:
            name = _NARROW[detail]
            return f"unpack<{name}>(pack<{name}>(0.0f, {args[0]}), 1)" if result.type == "f32" else f"({name}){args[0]}"
        if op is Op.BITCAST:
            return _bitcast(args[0], values[0].type, result.type)
        if op is Op.CAST and values[0].type in _FLOATS and result.type in _INTEGERS:
            return f"__{_FLOATS[values[0].type]}2{_INTEGERS[result.type]}_rz({args[0]})"  # defined even out of range
        if op is Op.CAST:
            return f"({result.type}){args[0]}"
        return self.formula(op, result.type, values, args)


def dynamic_bytes(kernel: Kernel) -> int:
    """The shared memory that the launch must ask for."""
    total = sum(round_up(array.nbytes, VECTOR_BYTES) for array in kernel.shared)
    return total if total > STATIC_BYTES else 0


def print_kernel(kernel: Kernel) -> str:
    """Its arguments are a pointer to each buffer, then one to the parameters if there are any."""
    written = {statement.detail.name for statement in kernel.statements if statement.op is Do.STORE}
    arguments = [
        f"{_element(array)}* {array.name}"
        if array.name in written
        else f"const {_element(array)}* __restrict__ {array.name}"
        for array in kernel.buffers
    ]
    if kernel.scalars:
        arguments.append("const u32* __restrict__ parameters")
    # Left alone, the compiler gives a product's thread so many registers that one workgroup fills a whole unit.
    in_pairs = kernel.flops > 0 and kernel.threads == PAIRED_THREADS and dynamic_bytes(kernel) <= PAIRED_BYTES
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
            start += ceil_div(array.nbytes, VECTOR_BYTES)
    else:
        lines += [f"  __shared__ __align__(16) {_element(each)} {each.name}[{each.size}];" for each in kernel.shared]
    return "\n".join([*lines, *_Printer().block(kernel.body), "}\n"])
