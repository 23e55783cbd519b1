"""How the kernel IR's arrays look in WGSL: as vectors, as packed words, or as several segments."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from lazygrad.codegen.ir import WIDE_TYPES, Array, Do, Kernel, Type, type_of
from lazygrad.codegen.target import WORD, Limits
from lazygrad.ops import dtypes
from lazygrad.ops.dtypes import DType

# For each narrow dtype: from its bits to a register, and back.
CODECS = {
    dtypes.bool_: ("{} != 0u", "u32({})"),
    dtypes.uint8: ("i32({})", "(bitcast<u32>({}) & 0xffu)"),
    dtypes.int8: ("bitcast<i32>({} << 24u) >> 24u", "(bitcast<u32>({}) & 0xffu)"),
    dtypes.float16: ("unpack2x16float({}).x", "float16_bits({})"),
    dtypes.bfloat16: ("bitcast<f32>({} << 16u)", "bfloat16_bits({})"),
}

MOST_SHARED = 31  # workgroup variables in one Metal kernel
HOLDER = "scratch"  # the struct that holds them where there would be more

_Functions = dict[str, tuple[str, str]]  # each kind of function's head and body


def unpacked(dtype: DType, word: str, place: int) -> str:
    """One of the narrow elements in a word."""
    if dtype is dtypes.float16:
        return f"unpack2x16float({word}).{'xy'[place]}"
    (decode, _), bits = CODECS[dtype], 8 * dtype.itemsize
    return decode.format(f"(({word} >> {place * bits}u) & {(1 << bits) - 1}u)")


def type_name(type: Type) -> str:
    return "vec2<u32>" if type in WIDE_TYPES else type


@dataclass
class Layout:
    """One array, and how a kernel uses it."""

    array: Array
    segments: int  # each is one binding
    segment_bytes: int
    prefix: str = ""  # before its name in an expression
    vectors: bool = False  # whether it is read or written four elements at a time
    in_words: bool = False  # whether it is read 16 bytes at a time, and so is not written
    written: bool = False
    single_stores: bool = False
    has_f16: bool = False  # whether the device has that type

    @property
    def is_packed(self) -> bool:
        return self.array.dtype.itemsize < WORD

    @property
    def is_f16(self) -> bool:
        """Whether its entries are single halves, which saves the atomics."""
        return self.has_f16 and self.array.dtype is dtypes.float16 and self.single_stores

    @property
    def is_atomic(self) -> bool:
        """Neighbours in a word may belong to other threads."""
        return self.is_packed and self.single_stores and not self.is_f16

    @property
    def words(self) -> int:
        """Words, or 64-bit pairs, in one entry of the array. WGSL lets a store to one lane rewrite a whole vector."""
        if self.in_words:
            return 4
        if self.vectors and not self.single_stores:
            return self.array.dtype.itemsize  # four elements take as many words as one takes bytes
        return 1

    @property
    def is_plain(self) -> bool:
        """Whether a load or a store is an array access, and needs no function."""
        splits_vectors = self.vectors and self.words != 4
        return self.segments == 1 and not self.is_packed and not splits_vectors

    @property
    def word_type(self) -> str:
        return "u32" if self.is_packed else type_name(type_of(self.array.dtype))

    @property
    def entry(self) -> str:
        if self.is_atomic:
            return "atomic<u32>"
        if self.is_f16:
            return "f16"
        return self.word_type if self.words == 1 else f"vec{self.words}<{self.word_type}>"

    @property
    def names(self) -> list[str]:
        name = self.prefix + self.array.name
        return [name] if self.segments == 1 else [f"{name}_{i}" for i in range(self.segments)]

    def load(self, position: str, width: int) -> str:
        if not self.is_plain:
            return f"load{width}_{self.array.name}({position})"
        name = self.prefix + self.array.name
        return f"{name}[{position}]" if width == self.words else f"{name}[{position} >> 2u][{position} & 3u]"

    def store(self, position: str, value: str, width: int) -> str:
        if not self.is_plain:
            return f"store{width}_{self.array.name}({position}, {value});"
        return f"{self.prefix}{self.array.name}[{position}] = {value};"

    def store_lane(self, position: str, lane: str, value: str) -> str:
        if self.is_plain:
            return f"{self.prefix}{self.array.name}[{position}][{lane}] = {value};"
        return self.store(f"{position} * 4u + {lane}", value, 1)

    def _in_segment(self, statement: Callable[[str], str]) -> str:
        """`statement` for entry `i`, in whichever binding holds it."""
        itemsize = self.array.dtype.itemsize
        count = self.segment_bytes // (itemsize if self.is_f16 else max(WORD, itemsize) * self.words)
        first, *others = self.names
        if not others:
            return statement(f"{first}[i]")
        entries = [f"{first}[i]", *(f"{name}[i - {n * count}u]" for n, name in enumerate(others, 1))]
        *earlier, last = [f"{{ {statement(entry)} }}" for entry in entries]
        branches = [f"if (i < {n * count}u) {case}" for n, case in enumerate(earlier, 1)]
        return " else ".join([*branches, last])

    def functions(self) -> dict[str, str]:
        """The functions behind `load` and `store`, by name. Those of elements call those of entries."""
        if self.is_plain:
            return {}
        elements = self._f16_functions() if self.is_f16 else self._single_functions() | self._vector_functions()
        parts = self._entry_functions() | elements
        names = {kind: f"{kind}_{self.array.name}" for kind in parts}
        return {names[kind]: f"fn {names[kind]}{head} {{\n  {body}\n}}" for kind, (head, body) in parts.items()}

    def _entry_functions(self) -> _Functions:
        if not self.is_atomic:
            return {
                "get": (f"(i: u32) -> {self.entry}", self._in_segment("return {};".format)),
                "put": (f"(i: u32, x: {self.entry})", self._in_segment("{} = x;".format)),
            }
        patch = self._in_segment("atomicAnd(&{0}, ~mask); atomicOr(&{0}, x);".format)
        return {
            "get": ("(i: u32) -> u32", self._in_segment("return atomicLoad(&{});".format)),
            "put": ("(i: u32, x: u32)", self._in_segment("atomicStore(&{}, x);".format)),
            "patch": ("(i: u32, mask: u32, x: u32)", patch),
        }

    def _f16_functions(self) -> _Functions:
        name, places = self.array.name, [f"i * 4u + {n}u" for n in range(4)]
        loads = ", ".join(f"load1_{name}({place})" for place in places)
        stores = "\n  ".join(f"store1_{name}({place}, x[{n}]);" for n, place in enumerate(places))
        return {
            "load1": ("(i: u32) -> f32", f"return f32(get_{name}(i));"),
            "store1": ("(i: u32, x: f32)", f"put_{name}(i, bitcast<vec2<f16>>(float16_bits(x)).x);"),
            "load4": ("(i: u32) -> vec4<f32>", f"return vec4<f32>({loads});"),
            "store4": ("(i: u32, x: vec4<f32>)", stores),
        }

    def _word(self, position: str) -> str:
        name, words = self.array.name, self.words
        if words == 1:
            return f"get_{name}({position})"
        return f"get_{name}(({position}) / {words}u)[({position}) % {words}u]"

    def _single_functions(self) -> _Functions:
        name, dtype = self.array.name, self.array.dtype
        load, store = f"return {self._word('i')};", f"put_{name}(i, x);"
        if self.is_packed:
            (decode, encode), bits, per_word = CODECS[dtype], 8 * dtype.itemsize, WORD // dtype.itemsize
            mask, shift = f"{(1 << bits) - 1}u", f"let shift = i % {per_word}u * {bits}u;"
            field = f"(({self._word(f'i / {per_word}u')} >> shift) & {mask})"
            load = f"{shift}\n  return {decode.format(field)};"
            store = f"{shift}\n  patch_{name}(i / {per_word}u, {mask} << shift, {encode.format('x')} << shift);"
        type = type_name(type_of(dtype))
        return {"load1": (f"(i: u32) -> {type}", load), "store1": (f"(i: u32, x: {type})", store)}

    def _unpacked_vector(self) -> str:
        """The four elements in the loaded words `w`."""
        if not self.is_packed:
            return "w"
        dtype = self.array.dtype
        if dtype.itemsize == 1:
            return ", ".join(unpacked(dtype, "w", place) for place in range(4))
        return ", ".join(unpacked(dtype, f"w[{word}]", place) for word in range(2) for place in range(2))

    def _packed_vector(self) -> list[str]:
        """The words that hold the four elements `x`."""
        elements = [f"x[{n}]" for n in range(4)]
        if not self.is_packed:
            return elements
        dtype = self.array.dtype
        if dtype is dtypes.float16:
            return ["float16_pair(x[0], x[1])", "float16_pair(x[2], x[3])"]
        (_, encode), bits, per_word = CODECS[dtype], 8 * dtype.itemsize, WORD // dtype.itemsize
        fields = [f"({encode.format(element)} << {n % per_word * bits}u)" for n, element in enumerate(elements)]
        return [" | ".join(fields[start : start + per_word]) for start in range(0, 4, per_word)]

    def _vector_functions(self) -> _Functions:
        name, vector = self.array.name, f"vec4<{type_of(self.array.dtype)}>"
        words = self._packed_vector()
        if self.words == len(words):  # a vector is one entry
            entry = "u32" if self.is_atomic else self.entry
            load, store = f"get_{name}(i)", f"put_{name}(i, {entry}({', '.join(words)}));"
        else:
            places = [f"i * {len(words)}u + {n}u" for n in range(len(words))]
            loads = ", ".join(map(self._word, places))
            load = loads if len(words) == 1 else f"vec{len(words)}<{self.word_type}>({loads})"
            store = "\n  ".join(f"put_{name}({place}, {word});" for place, word in zip(places, words, strict=True))
        return {
            "load4": (f"(i: u32) -> {vector}", f"let w = {load};\n  return {vector}({self._unpacked_vector()});"),
            "store4": (f"(i: u32, x: {vector})", store),
        }

    def note_load(self, width: int) -> None:
        if width == 4:
            self.vectors = True

    def note_store(self, width: int) -> None:
        self.written = True
        if width == 4:
            self.vectors = True
        else:
            self.single_stores = True

    def note_lane_store(self, leaves_other_lanes: bool) -> None:
        self.written = self.vectors = True
        if not leaves_other_lanes:
            self.single_stores = True


def layouts(kernel: Kernel, limits: Limits, lane_stores: bool) -> dict[str, Layout]:
    """`lane_stores` says that storing one lane of a shared vector leaves the others alone, as it does in Vulkan."""
    has_f16 = limits.matrix_unit is not None
    result = {}
    for array in (*kernel.buffers, *kernel.shared):
        segments = 1 if array.shared else limits.segments(array.nbytes)
        result[array.name] = Layout(array, segments, limits.binding_bytes, has_f16=has_f16)
    if len(kernel.shared) > MOST_SHARED:
        for array in kernel.shared:
            result[array.name].prefix = f"{HOLDER}."
    for op, loaded, args, array, _ in kernel.statements:
        if op is Do.LOAD:
            assert loaded is not None
            result[array.name].note_load(loaded.width)
        elif op is Do.LOAD_WORDS:
            result[array.name].in_words = True
        elif op is Do.STORE:
            _position, value = args
            result[array.name].note_store(value.width)
        elif op is Do.STORE_LANE:
            result[array.name].note_lane_store(lane_stores)
    return result
