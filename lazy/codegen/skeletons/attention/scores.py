"""What the attention kernels share: which keys a query sees, and the score of a pair."""

from __future__ import annotations

from math import inf

from lazygrad.codegen.index import ZERO, Expr, Index
from lazygrad.codegen.ir import FLOAT_ZERO, Do, Value, literal
from lazygrad.codegen.stores import Writer
from lazygrad.graph.node import Node
from lazygrad.graph.operands import attention_operands
from lazygrad.ops.primitives import Op

MINUS_INF = literal(-inf, "f32")
LOWEST = literal(-3.4028234663852886e38, "f32")  # a running maximum starts finite, so it can be subtracted from -inf


def _is_constant(node: Node, number: float) -> bool:
    return node.op is Op.CONST and node.arg == number


class Scores:
    """The scores of one (batch, head)."""

    def __init__(self, writer: Writer, node: Node, batch: Expr, head: Expr) -> None:
        self.writer, self.code = writer, writer.code
        self.parts = {output.arg.part: output for output in writer.outputs}  # those that the kernel stores
        self.operands = operands = attention_operands(node)
        self.causal = node.arg.causal
        _, self.heads, self.queries, _ = operands.q.shape
        _, _, self.keys, _ = operands.k.shape
        self.batch, self.head = batch, head
        self.has_dropout = not _is_constant(operands.keep, 1)
        self.scale = writer.value(operands.scale, ())
        self.length = self._clamped_length(operands.length)

    def _clamped_length(self, length: Node) -> Value:
        code = self.code
        given = self.writer.operand(length, (ZERO,) * len(length.shape))
        if given.type != "i32":
            given = code.op(Op.BITCAST, given, type="i32")
        return code.op(Op.MAX, code.op(Op.MIN, given, literal(self.keys, "i32")), literal(0, "i32"))

    def signed(self, position: Expr) -> Value:
        return self.code.op(Op.BITCAST, self.code.index(position), type="i32")

    def seen_by(self, query: Expr) -> Value:
        """How many keys a query sees, as an i32 that may be negative."""
        code = self.code
        if self.causal == "no":
            return self.length
        count = self.signed(query + 1)
        if self.causal == "end":
            count = code.op(Op.ADD, count, code.op(Op.SUB, self.length, literal(self.queries, "i32")))
        return code.op(Op.MIN, count, self.length, name="seen")

    def steps(self, count: Value, size: int) -> Value:
        """How many steps of `size` cover an i32 `count`."""
        code = self.code
        unsigned = code.op(Op.BITCAST, code.op(Op.MAX, count, literal(0, "i32")), type="u32")
        return code.op(Op.DIV, code.op(Op.ADD, unsigned, literal(size - 1)), literal(size), name="steps")

    def key_in_use(self, key: Expr) -> Expr:
        """`key`, or the last key before the length: what lies beyond may be anything, even NaN."""
        code = self.code
        last = code.op(Op.SUB, code.op(Op.MAX, self.length, literal(1, "i32")), literal(1, "i32"))
        return code.variable(code.op(Op.MIN, code.index(key), code.op(Op.BITCAST, last, type="u32")), self.keys)

    def valid_row(self, row: Expr, is_key: bool) -> Expr:
        return self.key_in_use(row) if is_key else self.code.clamp(row, self.queries)

    def element(self, node: Node, row: Expr, column: Expr) -> Index:
        """An index into q, k, v or d_out. A run of query heads may share a head of k and v."""
        _, own_heads, _, _ = node.shape
        return self.batch, self.head // (self.heads // own_heads), row, column

    def vector(self, node: Node, row: Expr, number: Expr) -> Value:
        """Four neighbours in a row of q, k, v or d_out, with zeros past its end."""
        code, width = self.code, node.shape[-1]
        lanes = []
        for column in [number * 4 + lane for lane in range(4)]:
            value = self.writer.operand(node, self.element(node, row, code.clamp(column, width)))
            lanes.append(code.select(code.below(column, width), value, FLOAT_ZERO))
        return code.vector(lanes)

    def _pairwise(self, node: Node, query: Expr, key: Expr) -> Value:
        index = (self.batch, self.head, self.code.clamp(query, self.queries), self.code.clamp(key, self.keys))
        return self.writer.operand(node, index)

    def sees(self, query: Expr, key: Expr) -> Value:
        return self.code.op(Op.LT, self.signed(key), self.seen_by(query), name="sees")

    def score(self, product: Value, query: Expr, key: Expr) -> Value:
        code = self.code
        score = code.op(Op.MUL, product, self.scale, name="score")
        if not _is_constant(self.operands.bias, 0):
            score = code.op(Op.ADD, score, self._pairwise(self.operands.bias, query, key), name="score")
        return code.select(self.sees(query, key), score, MINUS_INF)

    def scaled(self, value: Value) -> Value:
        return self.code.op(Op.MUL, value, self.scale)

    def dropped(self, value: Value, query: Expr, key: Expr) -> Value:
        if not self.has_dropout:
            return value
        return self.code.op(Op.MUL, value, self._pairwise(self.operands.keep, query, key), name="dropped")

    def weight(self, score: Value, maximum: Value) -> Value:
        return self.code.op(Do.QUICK_EXP, self.code.op(Op.SUB, score, maximum), name="weight")

    def dot(self, a: Value, b: Value, total: Value) -> Value:
        for lane in range(4):
            total = self.code.op(Do.FMA, a.at(lane), b.at(lane), total)
        return total

    def position(self, node: Node, row: Expr) -> Expr:
        """The number of a row of a result, counted over all batches and heads."""
        _, heads, rows, *_ = node.shape
        return (self.batch * heads + self.head) * rows + row

    def normalized(self, value: Value, total: Value) -> Value:
        """`value / total`, and zero for a query that sees nothing."""
        code = self.code
        share = code.op(Op.MUL, value, code.op(Op.DIV, literal(1.0, "f32"), total))
        return code.select(code.op(Op.EQ, total, FLOAT_ZERO), FLOAT_ZERO, share)

    def store_lse(self, query: Expr, maximum: Value, total: Value) -> None:
        code, node = self.code, self.parts["lse"]
        sees_nothing = code.op(Op.EQ, total, FLOAT_ZERO)
        lse = code.select(sees_nothing, literal(inf, "f32"), code.op(Op.ADD, maximum, code.op(Op.LOG, total)))
        code.store(self.writer.outputs[node], self.position(node, query), lse)
