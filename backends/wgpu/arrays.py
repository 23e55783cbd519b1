"""How the kernel IR's arrays look in WGSL: as vectors, as packed words, or as several bindings."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from lazygrad.kernels.ir import Array, Do, Kernel, type_of, walk
from lazygrad.kernels.limits import Limits
from lazygrad.ops import dtypes

# For each narrow dtype: from its bits to a register, and back.
CODECS = {
    dtypes.bool_: ("{} != 0u", "u32({})"),
    dtypes.uint8: ("i32({})", "(bitcast<u32>({}) & 0xffu)"),
    dtypes.int8: ("bitcast<i32>({} << 24u) >> 24u", "(bitcast<u32>({}) & 0xffu)"),
    dtypes.float16: ("unpack2x16float({}).x", "float16_bits({})"),
    dtypes.bfloat16: ("bitcast<f32>({} << 16u)", "bfloat16_bits({})"),
}


@dataclass
class Layout:
    """One array, and how a kernel uses it."""

    array: Array
    windows: int  # bindings
    window_bytes: int
    vectors: bool = False  # whether it is read or written four elements at a time
    written: bool = False
    single_stores: bool = False

    @property
    def is_packed(self) -> bool:
        return self.array.dtype.itemsize < 4

    @property
    def is_atomic(self) -> bool:
        """Neighbours in a word may belong to other threads."""
        return self.is_packed and self.single_stores

    @property
    def words(self) -> int:
        """32-bit words in one entry of the WGSL array. WGSL lets a store to one lane rewrite the whole vector."""
        return self.array.dtype.itemsize if self.vectors and not self.single_stores else 1

    @property
    def is_plain(self) -> bool:
        return not self.is_packed and self.windows == 1 and (self.words == 4 or not self.vectors)

    @property
    def entry(self) -> str:
        word = "u32" if self.is_packed else type_of(self.array.dtype)
        return "atomic<u32>" if self.is_atomic else word if self.words == 1 else f"vec{self.words}<{word}>"

    @property
    def names(self) -> list[str]:
        return [self.array.name] if self.windows == 1 else [f"{self.array.name}_{i}" for i in range(self.windows)]

    def load(self, position: str, width: int) -> str:
        name = self.array.name
        if not self.is_plain:
            return f"load{width}_{name}({position})"
        return f"{name}[{position}]" if width == self.words else f"{name}[{position} >> 2u][{position} & 3u]"

    def store(self, position: str, value: str, width: int) -> str:
        name = self.array.name
        return f"{name}[{position}] = {value};" if self.is_plain else f"store{width}_{name}({position}, {value});"

    def _in_window(self, statement: Callable[[str], str]) -> str:
        """`statement` for entry `i`, in whichever binding holds it."""
        count = self.window_bytes // (4 * self.words)
        cases = [statement(f"{name}[i - {n * count}u]" if n else f"{name}[i]") for n, name in enumerate(self.names)]
        branches = [f"if (i < {(n + 1) * count}u) {{ {case} }} else " for n, case in enumerate(cases[:-1])]
        return "".join(branches) + (f"{{ {cases[-1]} }}" if branches else cases[-1])

    def functions(self) -> dict[str, str]:
        """The functions behind `load` and `store`, by name."""
        if self.is_plain:
            return {}
        name, type, words = self.array.name, type_of(self.array.dtype), self.words
        entry, vector = "u32" if self.is_atomic else self.entry, f"vec4<{type}>"
        get, put = ("return atomicLoad(&{});", "atomicStore(&{}, x);") if self.is_atomic else ("return {};", "{} = x;")
        word = "get_{0}({1})" if words == 1 else f"get_{{0}}(({{1}}) / {words}u)[({{1}}) % {words}u]"
        signatures = {
            "get": (f"(i: u32) -> {entry}", self._in_window(get.format)),
            "put": (f"(i: u32, x: {entry})", self._in_window(put.format)),
        }
        span = self.array.dtype.itemsize  # words in four elements
        lanes = [f"w[{n}]" if span > 1 else "w" for n in range(span)]
        word_type = "u32" if self.is_packed else type
        gathered = ", ".join(f"get_{name}(i * {span}u + {n}u)" for n in range(span))
        fetch = f"get_{name}(i)" if words == span else f"vec{span}<{word_type}>({gathered})"
        if self.is_packed:
            (decode, encode), bits, per_word = CODECS[self.array.dtype], 8 * span, 4 // span
            mask, shift = f"{(1 << bits) - 1}u", f"let shift = i % {per_word}u * {bits}u;"
            element = decode.format(f"(({word.format(name, f'i / {per_word}u')} >> shift) & {mask})")
            fields = [f"(({lanes[n // per_word]} >> {n % per_word * bits}u) & {mask})" for n in range(4)]
            unpacked = ", ".join(decode.format(field) for field in fields)
            parts = [f"({encode.format(f'x[{n}]')} << {n % per_word * bits}u)" for n in range(4)]
            packed = [" | ".join(parts[n * per_word : (n + 1) * per_word]) for n in range(span)]
            patch = self._in_window("atomicAnd(&{0}, ~mask); atomicOr(&{0}, x);".format)
            signatures["patch"] = ("(i: u32, mask: u32, x: u32)", patch)
            load1 = f"{shift}\n  return {element};"
            store1 = f"{shift}\n  patch_{name}(i / {per_word}u, {mask} << shift, {encode.format('x')} << shift);"
        else:
            unpacked, packed = "w", [f"x[{n}]" for n in range(4)]
            load1, store1 = f"return {word.format(name, 'i')};", f"put_{name}(i, x);"
        if words == span:
            store4 = f"put_{name}(i, {entry}({', '.join(packed)}));"
        else:
            store4 = "\n  ".join(f"put_{name}(i * {span}u + {n}u, {value});" for n, value in enumerate(packed))
        signatures |= {
            "load1": (f"(i: u32) -> {type}", load1),
            "load4": (f"(i: u32) -> {vector}", f"let w = {fetch};\n  return {vector}({unpacked});"),
            "store1": (f"(i: u32, x: {type})", store1),
            "store4": (f"(i: u32, x: {vector})", store4),
        }
        return {
            f"{kind}_{name}": f"fn {kind}_{name}{args} {{\n  {body}\n}}" for kind, (args, body) in signatures.items()
        }


def layouts(kernel: Kernel, limits: Limits, lane_stores: bool) -> dict[str, Layout]:
    """`lane_stores` says that storing one lane of a shared vector leaves the others alone, as it does in Vulkan."""
    result = {
        array.name: Layout(array, limits.windows(array.size * array.dtype.itemsize), limits.binding_bytes)
        for array in (*kernel.buffers, *kernel.shared)
    }
    for statement in walk(kernel.body):
        if statement.op in (Do.LOAD, Do.STORE, Do.STORE_LANE):
            layout, width = result[statement.detail.name], (statement.result or statement.args[-1]).width
            layout.vectors |= width == 4 or statement.op is Do.STORE_LANE
            layout.written |= statement.op is not Do.LOAD
            layout.single_stores |= (
                width == 1 if statement.op is Do.STORE else statement.op is Do.STORE_LANE and not lane_stores
            )
    return result
