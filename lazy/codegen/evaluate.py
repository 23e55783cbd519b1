"""Writes the code for one element of a node. This is where fusion happens: nodes that are not in memory are inlined.

The recursion is bounded, since the scheduler caps the nodes between a kernel's loads and its stores.
"""

from __future__ import annotations

from collections.abc import Container

from lazygrad.codegen import index as ix
from lazygrad.codegen.builder import Builder
from lazygrad.codegen.index import Expr, Index
from lazygrad.codegen.ir import (
    FALSE,
    FAULT,
    FAULT_EXCESS,
    FAULT_INDEX,
    FAULT_SIZE,
    MAY_MERGE,
    TRUE,
    Array,
    Do,
    Type,
    Value,
    literal,
    type_of,
)
from lazygrad.codegen.precision import working_dtype
from lazygrad.codegen.target import CHUNK, WORD
from lazygrad.graph.node import Node
from lazygrad.graph.operands import slice_starts
from lazygrad.graph.sizes import varies
from lazygrad.ops.dtypes import DType
from lazygrad.ops.primitives import MOVEMENT, Op
from lazygrad.ops.shapes import Shape

# On narrow types these give one of their operands or its negation, so there is nothing to round.
_EXACT = frozenset((Op.MAX, Op.MIN, Op.AND, Op.OR, Op.XOR, Op.FLOOR, Op.ROUND))
_INT32_END = 1 << 31


def _is_exact(node: Node) -> bool:
    """Whether the result of an op fits its narrow dtype with no rounding. Both 16-bit floats hold every byte."""
    if node.op is Op.CAST:
        return node.dtype.kind == "float" and node.srcs[0].dtype.itemsize == 1
    return node.op in _EXACT


class Evaluator:
    def __init__(self, code: Builder, inputs: dict[Node, Array], scalars: dict[Node, int]) -> None:
        self.code = code
        self.inputs = inputs
        self.scalars = scalars
        self.loaded: Container[Node] = inputs
        self.results: dict[Node, Value] = {}  # this kernel's reductions, for the row at hand
        self.products: dict[tuple[Node, Expr], Value] = {}  # or those of a matvec kernel, by their position
        self.merging: Container[Node] = ()  # float32 ops that a compiler may merge into a product's multiply-adds
        self.indices_ok: Value | None = None  # in a kernel that commits: false once a check has failed

    def load(self, node: Node, position: Expr) -> Value:
        return self.code.read(self.inputs[node], position)

    def may_commit(self) -> Value:
        return TRUE

    def value(self, node: Node, index: Index) -> Value:
        while node.op in MOVEMENT and node not in self.loaded:
            node, index = node.srcs[0], self._unmove(node, index)
        if node in self.results:
            return self.results[node]
        # Out-of-bounds lanes are clamped onto the index of a real one, and must not lend it their reductions.
        key = (id(self), node, index, *self.results.values())
        value: Value | None = self.code.known.get(key)
        if value is None:
            value = self.load(node, ix.flatten(index, node.shape)) if node in self.loaded else self.compute(node, index)
            self.code.known[key] = value
        return value

    def operand(self, node: Node, index: Index) -> Value:
        """An element of a node that is broadcast to the shape that `index` is in."""
        return self.value(node, ix.broadcast(index, node.shape))

    def working_type(self, node: Node, dtype: DType) -> Type:
        return type_of(dtype if dtype.itemsize <= WORD else working_dtype(node, dtype, self.code.limits))

    def term(self, node: Node, source: Node, index: Index) -> Value:
        """`operand`, in the type in which `node` computes with it."""
        value = self.value(source, ix.broadcast(index, source.shape))
        if source.dtype.itemsize <= WORD:
            return value
        type = self.working_type(node, source.dtype)
        if value.type == "f64" and type == "f32" and not value.is_literal:
            return self.code.op(Do.STAND_IN, value, type=type)
        return self.code.convert(value, type)

    def locate(self, node: Node, index: Index) -> tuple[Node, Expr] | None:
        """Where in memory `operand` would find an element, if it is only loaded and widened."""
        index = ix.broadcast(index, node.shape)
        while node not in self.loaded:
            if node.op in MOVEMENT:
                index = self._unmove(node, index)
            elif node.op is not Op.CAST or node.dtype.itemsize < WORD:
                return None
            node = node.srcs[0]
        return node, ix.flatten(index, node.shape)

    def stored_chunk(self, node: Node, indices: list[Index], dtype: DType) -> tuple[Node, Expr] | None:
        """The buffer of `dtype` that has these elements as one aligned chunk, if any does, and the chunk's number."""
        locations = [self.locate(node, index) for index in indices]
        if locations[0] is None:
            return None
        buffer, position = locations[0]
        are_neighbours = locations == [(buffer, position + lane) for lane in range(CHUNK)]
        if are_neighbours and position % CHUNK == ix.ZERO and buffer.dtype is dtype:
            return buffer, position // CHUNK
        return None

    def compute(self, node: Node, index: Index) -> Value:
        code, op, type = self.code, node.op, type_of(node.dtype)
        if op is Op.CONST:
            if node.dtype.kind == "float" and node.arg == 0:  # a compiler would fold `x * 0.0`, though x may be NaN
                return code.convert(code.op(Do.ZERO, type="f32"), type)
            return literal(node.arg, type)
        if op is Op.SCALAR:
            return code.op(Do.SCALAR, type=type, detail=self.scalars.get(node, 0))
        if op is Op.IOTA:
            if node.size > _INT32_END:
                raise RuntimeError(f"cannot count to {node.size:,}: positions have 32 bits")
            return code.op(Op.BITCAST, code.index(index[0]), type=type, name="iota")
        if op in MOVEMENT:
            return self.value(node.srcs[0], self._unmove(node, index))
        if op is Op.GATHER:
            source, positions = node.srcs
            position = self.position(self.operand(positions, index), source.shape[node.arg])
            return self.value(source, ix.replaced(index, node.arg, position))
        if op is Op.REDUCE:
            return self.products[node, ix.flatten(index, node.shape)]
        if op is Op.UPDATE:
            return self._select_update(node, index)
        if op in (Op.STORE, Op.COMMIT, Op.BITCAST) or (op is Op.WHERE and type == "f64"):
            return self._pass_on(node, [self.operand(src, index) for src in node.srcs])
        args = [self.term(node, src, index) for src in node.srcs]
        if op is Op.CHECK:
            return self._check(args[0], *node.arg)
        return code.convert(self._apply(node, args), type)

    def _pass_on(self, node: Node, args: list[Value]) -> Value:
        """An op that gives the bits of an operand as they are, even those of a float64 on a device that has none."""
        if node.op is Op.STORE:
            return args[0]
        if node.op is Op.BITCAST:
            return self.code.op(Op.BITCAST, *args, type=type_of(node.dtype))
        return self.code.select(self.may_commit(), *args) if node.op is Op.COMMIT else self.code.select(*args)

    def _apply(self, node: Node, args: list[Value]) -> Value:
        """An elementwise op, in its working type."""
        code, op, type = self.code, node.op, self.working_type(node, node.dtype)
        if op is Op.WHERE:
            return code.select(*args)
        if node in self.merging:
            return code.op(op, *args, type=type, detail=MAY_MERGE)
        if op in (Op.MAX, Op.MIN):
            args = [code.opaque(arg) for arg in args]
        result = code.convert(args[0], type) if op is Op.CAST else code.op(op, *args, type=type)
        is_narrow = node.dtype.itemsize < WORD and type != "bool"
        if is_narrow and not _is_exact(node):
            result = code.op(Do.NARROW, result, detail=node.dtype)
        return result

    def position(self, value: Value, count: int) -> Expr:
        """An integer from the data as an index expression. It is clamped: no data can make a kernel leave a buffer."""
        code = self.code
        if value.is_literal and not varies(value.number):
            return Expr(min(max(int(value.number), 0), count - 1))
        unsigned = value if value.type == "u32" else code.op(Op.BITCAST, value, type="u32", name="i")
        return code.variable(code.op(Op.MIN, unsigned, literal(count - 1), name="i"), count)

    def starts(self, node: Node, whole: Shape, part: Shape) -> list[Expr]:
        """Where a SLICE or UPDATE begins on each axis that it cuts."""
        starts = []
        for cut, start in zip(node.arg, slice_starts(node), strict=True):
            last = whole[cut.axis] - (part[cut.axis] - 1) * cut.step - 1
            starts.append(self.position(self.value(start, ()), last + 1) // cut.align * cut.align)
        return starts

    def placed(self, node: Node, index: Index, whole: Shape, part: Shape) -> Index:
        """Where an element of the slice of a SLICE or UPDATE lies in the whole."""
        for cut, start in zip(node.arg, self.starts(node, whole, part), strict=True):
            index = ix.replaced(index, cut.axis, start + index[cut.axis] * cut.step)
        return index

    def _unmove(self, node: Node, index: Index) -> Index:
        """The index into the operand of a movement op."""
        op, shape = node.op, node.srcs[0].shape
        if op is Op.RESHAPE:
            return ix.reshape(index, node.shape, shape)
        if op is Op.PERMUTE:
            return tuple([index[node.arg.index(axis)] for axis in range(len(shape))])
        if op is Op.EXPAND:
            return ix.broadcast(index, shape)
        if op is Op.FLIP:
            return tuple([Expr(shape[axis] - 1) - i if axis in node.arg else i for axis, i in enumerate(index)])
        if op is Op.SLICE:
            return self.placed(node, index, shape, node.shape)
        window = node.arg
        outer, within_window = index[:-1], index[-1]
        return ix.replaced(outer, window.axis, outer[window.axis] * window.step + within_window * window.dilation)

    def _select_update(self, node: Node, index: Index) -> Value:
        """An UPDATE that is not written in place: its value inside the slice, and its base outside."""
        code, (base, part, *_starts) = self.code, node.srcs
        conditions, inner = [], index
        for cut, start in zip(node.arg, self.starts(node, node.shape, part.shape), strict=True):
            offset, count = index[cut.axis] - start, part.shape[cut.axis]
            conditions += [code.below(offset // cut.step, count), code.below(offset % cut.step, 1)]
            inner = ix.replaced(inner, cut.axis, code.clamp(offset // cut.step, count))
        inside = code.all(*conditions)
        if inside.is_literal:
            return self.value(part, inner) if inside.number else self.value(base, index)
        return code.select(inside, self.value(part, inner), self.value(base, index))

    def _check(self, value: Value, low: int, high: int) -> Value:
        """The index as an i32, clamped. If that changed it, the fault buffer records it for the host."""
        code = self.code
        low_word = code.convert(value, "i32")
        above = code.op(Op.MAX, low_word, literal(low, "i32"))
        clamped = code.op(Op.MIN, above, literal(high - 1, "i32"), name="checked")
        with code.when(code.op(Op.NE, code.convert(clamped, value.type), value, name="bad")):
            bits, excess = code.op(Op.BITCAST, low_word, type="u32"), literal(0)
            if value.type == "i64":  # a negative low word has borrowed from the high one
                excess = code.op(Op.ADD, code.op(Do.HIGH_WORD, value, type="u32"), code.op(Op.SHR, bits, literal(31)))
            for place, word in ((FAULT_SIZE, literal(high + 1)), (FAULT_INDEX, bits), (FAULT_EXCESS, excess)):
                code.store(FAULT, Expr(place), word)
            if self.indices_ok is not None:
                code.assign(self.indices_ok, FALSE)
        return clamped
