"""Attention for many queries, never storing the scores: one kernel forward, and two backward.

The forward pass is an online softmax. It keeps each query's running maximum, and rescales what it has added up
whenever that grows. The backward passes compute the weights again from each query's log-sum-exp.
"""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import NamedTuple

from lazygrad.codegen.index import Expr, ceil_div
from lazygrad.codegen.ir import FLOAT_ZERO, Do, Value, literal
from lazygrad.codegen.skeletons.attention.blocks import Block, Rows
from lazygrad.codegen.skeletons.attention.scores import LOWEST, Scores
from lazygrad.codegen.skeletons.combine import all_reduce_values, reduce_values
from lazygrad.graph.node import Node
from lazygrad.ops.primitives import Op


class _PairGradient(NamedTuple):
    weight: Value  # after dropout
    d_score: Value


def _stream_keys(block: Block, k: Rows, v: Rows) -> AbstractContextManager[Expr]:
    """Loop over the keys that the block's last query sees."""
    scores, step = block.scores, block.blocking.step
    last_query = block.first + (block.blocking.block - 1)
    stop = scores.steps(scores.seen_by(last_query), step)
    return block.stream((k, v), ceil_div(scores.keys, step), are_keys=True, start=None, stop=stop)


def _stream_queries(block: Block, q: Rows, d_out: Rows) -> AbstractContextManager[Expr]:
    """Loop over the queries, from the step that holds the first one to see any of the block's keys."""
    code, scores, step = block.code, block.scores, block.blocking.step
    start = None
    if scores.causal != "no":
        first = scores.signed(block.first - (step - 1))
        if scores.causal == "end":
            first = code.op(Op.ADD, first, code.op(Op.SUB, literal(scores.queries, "i32"), scores.length))
        start = scores.steps(first, step)
    return block.stream((q, d_out), ceil_div(scores.queries, step), are_keys=False, start=start, stop=None)


def _write_forward(block: Block) -> None:
    code, scores, lanes = block.code, block.scores, block.blocking.lanes
    q = block.owned_rows(scores.operands.q)
    k, v = block.streamed_rows(scores.operands.k), block.streamed_rows(scores.operands.v)
    block.fill(q, block.first, are_keys=False)
    sums = block.sums(v)
    maxima = [code.declare("maximum", LOWEST) for _ in block.owned]
    totals = [code.declare("total", FLOAT_ZERO) for _ in block.owned]  # of this lane's weights
    with _stream_keys(block, k, v) as first_key:
        keys = block.streamed(first_key)
        grid = [
            [scores.score(product, query, key) for product, key in zip(row, keys, strict=True)]
            for row, query in zip(block.products(q, k), block.owned, strict=True)
        ]
        lane_maxima = [reduce_values(code, Do.QUICK_MAX, [*row, old]) for row, old in zip(grid, maxima, strict=True)]
        weights = []
        for i, found in enumerate(all_reduce_values(code, Do.QUICK_MAX, lane_maxima, lanes)):
            maximum = block.next_maximum(maxima[i], found)
            rescale = scores.weight(maxima[i], maximum)
            row = [scores.weight(score, maximum) for score in grid[i]]
            code.assign(maxima[i], maximum)
            code.assign(totals[i], code.op(Do.FMA, rescale, totals[i], reduce_values(code, Op.ADD, row)))
            block.rescale(sums, i, rescale)
            weights.append([scores.dropped(weight, block.owned[i], key) for weight, key in zip(row, keys, strict=True)])
        block.accumulate(sums, weights, v)
    row_totals = [code.op(Do.COPY, total) for total in all_reduce_values(code, Op.ADD, totals, lanes)]
    block.store("out", sums, lambda i, value: scores.normalized(value, row_totals[i]))
    if "lse" in scores.parts:
        for query, maximum, total in zip(block.owned, maxima, row_totals, strict=True):
            with code.when(code.all(code.below(query, scores.queries), code.below(block.lane, 1))):
                scores.store_lse(query, maximum, total)


def _pair_gradient(scores: Scores, product: Value, d_weight: Value, query: Expr, key: Expr) -> _PairGradient:
    code, operands = scores.code, scores.operands
    assert operands.lse is not None and operands.delta is not None
    index = (scores.batch, scores.head, code.clamp(query, scores.queries))
    lse, delta = scores.writer.operand(operands.lse, index), scores.writer.operand(operands.delta, index)
    weight = scores.weight(scores.score(product, query, key), lse)
    weight = code.select(code.below(query, scores.queries), weight, FLOAT_ZERO)
    d_score = code.op(Op.MUL, weight, code.op(Op.SUB, scores.dropped(d_weight, query, key), delta), name="d_score")
    return _PairGradient(scores.dropped(weight, query, key), d_score)


def _write_query_gradient(block: Block, gradient: Node) -> None:
    scores = block.scores
    q, d_out = block.owned_rows(scores.operands.q), block.owned_rows(gradient)
    k, v = block.streamed_rows(scores.operands.k), block.streamed_rows(scores.operands.v)
    block.fill(q, block.first, are_keys=False)
    block.fill(d_out, block.first, are_keys=False)
    sums = block.sums(k)
    with _stream_keys(block, k, v) as first_key:
        products, d_weights = block.products(q, k), block.products(d_out, v)
        keys = list(enumerate(block.streamed(first_key)))
        d_scores = [
            [_pair_gradient(scores, products[i][j], d_weights[i][j], query, key).d_score for j, key in keys]
            for i, query in enumerate(block.owned)
        ]
        block.accumulate(sums, d_scores, k)
    block.store("dq", sums, lambda _, value: scores.scaled(value))


def _write_key_gradients(block: Block, gradient: Node) -> None:
    scores = block.scores
    k, v = block.owned_rows(scores.operands.k), block.owned_rows(scores.operands.v)
    q, d_out = block.streamed_rows(scores.operands.q), block.streamed_rows(gradient)
    block.fill(k, block.first, are_keys=True)
    block.fill(v, block.first, are_keys=True)
    d_keys, d_values = block.sums(q), block.sums(d_out)
    with _stream_queries(block, q, d_out) as first_query:
        products, d_weights = block.products(k, q), block.products(v, d_out)
        queries = list(enumerate(block.streamed(first_query)))
        pairs = [
            [_pair_gradient(scores, products[i][j], d_weights[i][j], query, key) for j, query in queries]
            for i, key in enumerate(block.owned)
        ]
        block.accumulate(d_values, [[pair.weight for pair in row] for row in pairs], d_out)
        block.accumulate(d_keys, [[pair.d_score for pair in row] for row in pairs], q)
    block.store("dk", d_keys, lambda _, value: scores.scaled(value))
    block.store("dv", d_values, lambda _, value: value)


def write_attention(block: Block) -> None:
    d_out = block.scores.operands.d_out
    if d_out is None:
        _write_forward(block)
    elif block.part == "dq":
        _write_query_gradient(block, d_out)
    else:
        _write_key_gradients(block, d_out)
