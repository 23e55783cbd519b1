"""The attention skeleton for decoding: a workgroup for each query.

A few neighbouring threads, its lanes, share a key. Each such set of lanes runs an online softmax over its own share
of the keys, and at the end the sets are merged.
"""

from __future__ import annotations

from lazygrad.codegen.early_loads import start_loads_together
from lazygrad.codegen.index import Expr, ceil_div, unflatten
from lazygrad.codegen.ir import FLOAT_ZERO, Do, Value
from lazygrad.codegen.skeletons.attention.scores import LOWEST, Scores
from lazygrad.codegen.skeletons.combine import all_reduce_values, reduce_values
from lazygrad.codegen.spec import OneTokenSpec
from lazygrad.codegen.stores import Writer
from lazygrad.graph.node import Node
from lazygrad.graph.operands import attention_operands
from lazygrad.ops.primitives import Op

EARLY_WORDS = 64  # registers for the loads that a step starts together


def vectors_each(node: Node, lanes: int) -> int:
    """How many vectors of a row of q, k or v each lane holds."""
    return ceil_div(int(node.shape[-1]), 4 * lanes)


def line_words(v: Node, lanes: int) -> int:
    """A subgroup's line of shared memory holds its sums, and then its total weight."""
    return 4 * lanes * vectors_each(v, lanes) + 1


class _Query:
    def __init__(self, writer: Writer, spec: OneTokenSpec) -> None:
        self.writer, self.code, self.spec = writer, writer.code, spec
        code, operands = self.code, attention_operands(spec.node)
        batches, heads, queries, _ = operands.q.shape
        group, thread = code.launch(batches * heads * queries, spec.threads)
        batch, head, self.query = unflatten(group, (batches, heads, queries))
        self.scores, self.lane = Scores(writer, spec.node, batch, head), thread % spec.lanes
        self.sets = spec.threads // spec.lanes
        self.q_row = self.load_row(operands.q, self.query)
        self.maximum, self.total = code.declare("maximum", LOWEST), code.declare("total", FLOAT_ZERO)
        zeros = code.vector([FLOAT_ZERO] * 4)
        self.sums = [code.declare("sum", zeros) for _ in range(vectors_each(operands.v, spec.lanes))]

    def load_row(self, node: Node, row: Expr) -> list[Value]:
        lanes = self.spec.lanes
        return [self.scores.vector(node, row, self.lane + lanes * c) for c in range(vectors_each(node, lanes))]

    def lane_product(self, k_row: list[Value]) -> Value:
        product = FLOAT_ZERO
        for ours, theirs in zip(self.q_row, k_row, strict=True):
            product = self.scores.dot(ours, theirs, product)
        return product

    def add_keys(self, keys: list[Expr]) -> None:
        """One step of the online softmax."""
        code, scores, query = self.code, self.scores, self.query
        rows = [scores.key_in_use(key) for key in keys]
        k_rows = [self.load_row(scores.operands.k, row) for row in rows]
        v_rows = [self.load_row(scores.operands.v, row) for row in rows]
        products = all_reduce_values(code, Op.ADD, [self.lane_product(k_row) for k_row in k_rows], self.spec.lanes)
        step_scores = [scores.score(product, query, key) for product, key in zip(products, keys, strict=True)]
        maximum = reduce_values(code, Do.QUICK_MAX, [*step_scores, self.maximum])
        rescale = scores.weight(self.maximum, maximum)
        code.assign(self.maximum, maximum)
        for register in (self.total, *self.sums):
            code.assign(register, code.op(Op.MUL, rescale, register))
        for score, key, v_row in zip(step_scores, keys, v_rows, strict=True):
            weight = scores.weight(score, maximum)
            code.assign(self.total, code.op(Op.ADD, self.total, weight))
            for register, vector in zip(self.sums, v_row, strict=True):
                code.assign(register, code.op(Do.FMA, scores.dropped(weight, query, key), vector, register))

    def loop_over_keys(self) -> None:
        code, scores, spec = self.code, self.scores, self.spec
        stride = self.sets * spec.keys_each
        with code.loop(ceil_div(scores.keys, stride), scores.steps(scores.seen_by(self.query), stride)) as step:
            self.add_keys([step * stride + code.thread // spec.lanes + self.sets * i for i in range(spec.keys_each)])
            start_loads_together(code, 0, EARLY_WORDS)

    def merge_and_store(self) -> None:
        """Bring every set to one scale, add up within each subgroup, then across them through shared memory."""
        code, scores, thread = self.code, self.scores, self.code.thread
        threads, lanes, v = self.spec.threads, self.spec.lanes, scores.operands.v
        (maximum,) = all_reduce_values(code, Do.QUICK_MAX, [self.maximum], self.sets, stride=lanes)
        rescale = scores.weight(self.maximum, maximum)
        numbers = [number for vector in self.sums for number in vector.lanes]
        rescaled = [code.op(Op.MUL, rescale, value) for value in (*numbers, self.total)]
        subgroup = min(code.limits.subgroup, threads)
        *sums, total = all_reduce_values(code, Op.ADD, rescaled, subgroup // lanes, stride=lanes)

        line, subgroups = line_words(v, lanes), threads // subgroup
        total_column = Expr(line - 1)
        partials = code.share("sums", "f32", line * subgroups)
        with code.when(code.below(thread % subgroup, lanes)):
            start = thread // subgroup * line
            for i, value in enumerate(sums):
                code.store(partials, start + (self.lane + lanes * (i // 4)) * 4 + i % 4, value)
            with code.when(code.below(self.lane, 1)):
                code.store(partials, start + total_column, total)
        code.barrier()

        def add_up(column: Expr) -> Value:
            return reduce_values(code, Op.ADD, [code.load(partials, column + line * i) for i in range(subgroups)])

        if "out" in scores.parts:
            node, width = scores.parts["out"], v.shape[-1]
            for step in range(ceil_div(width, threads)):
                column = thread + threads * step
                with code.when(code.below(column, width)):
                    value = scores.normalized(add_up(column), add_up(total_column))
                    code.store(self.writer.outputs[node], scores.position(node, self.query) * width + column, value)
        if "lse" in scores.parts:
            with code.when(code.below(thread, 1)):
                scores.store_lse(self.query, maximum, add_up(total_column))


def write_one_token(writer: Writer, spec: OneTokenSpec) -> None:
    query = _Query(writer, spec)
    query.loop_over_keys()
    query.merge_and_store()
