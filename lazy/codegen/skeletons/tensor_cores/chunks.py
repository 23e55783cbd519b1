"""Where the tiles of a tensor core's operands come from. They move in chunks of eight 16-bit elements."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from lazygrad.codegen.axes import part_length
from lazygrad.codegen.builder import Builder
from lazygrad.codegen.index import ZERO, Expr, Index, ceil_div
from lazygrad.codegen.ir import TRUE, Do, Value
from lazygrad.codegen.skeletons.attention.scores import Scores
from lazygrad.codegen.skeletons.matmul import OutputTile
from lazygrad.codegen.spec import MatmulOperand
from lazygrad.codegen.target import CHUNK
from lazygrad.graph.node import Node
from lazygrad.ops.dtypes import DType


class Line(NamedTuple):
    """Where one line of a tile comes from."""

    at: Callable[[Expr], Index]  # the index of each of its elements in the operand
    exists: Value = TRUE


class Source(NamedTuple):
    """What a tile is to hold: each of these lines, from chunk `first` on. What is not there becomes zero."""

    node: Node
    line: Callable[[Expr], Line]
    first: Expr
    size: int  # elements in a whole line
    wanted: Value = TRUE  # whether this thread's chunks are there at all


def product_source(output: OutputTile, operand: MatmulOperand, first: Expr, depth: int, step: Expr) -> Source:
    """An operand's rows or columns from `first` on, at a step of `depth` terms along the sum."""
    code, product, length = output.code, output.product, part_length(output.node)
    size, terms = product.size(operand.axes), product.size(product.k)
    within_part = step * depth
    first_term = output.part * length + within_part

    def across_k(line: Expr) -> Line:
        exists = code.all(code.below(first_term + line, terms), code.below(within_part + line, length))
        return Line(lambda i: output.operand_index(operand, i, code.clamp(first_term + line, terms)), exists)

    def along_k(line: Expr) -> Line:
        return Line(lambda k: output.operand_index(operand, code.clamp(first + line, size), k))

    if not operand.along_k:
        return Source(operand.node, across_k, first // CHUNK, size)
    in_part = code.below(within_part + code.thread % (depth // CHUNK) * CHUNK, length)
    return Source(operand.node, along_k, first_term // CHUNK, terms, TRUE if length == terms else in_part)


def attention_source(scores: Scores, node: Node, first: Expr, are_keys: bool, wanted: Value = TRUE) -> Source:
    """The rows of q, k, v or d_out from `first` on."""

    def line(row: Expr) -> Line:
        valid = scores.valid_row(first + row, are_keys)
        return Line(lambda column: scores.element(node, valid, column))

    return Source(node, line, ZERO, node.shape[-1], wanted)


def chunk_columns(code: Builder, chunk: Expr, size: int) -> list[Expr]:
    """The columns of a chunk of a line, or those of the last chunk if the line ends before it."""
    return [code.clamp(chunk, ceil_div(size, CHUNK)) * CHUNK + lane for lane in range(CHUNK)]


def packed(code: Builder, values: list[Value], dtype: DType) -> Value:
    """Eight numbers, rounded to `dtype`, as a vector of words."""
    words = [code.op(Do.PACK, values[i], values[i + 1], type="u32", detail=dtype) for i in range(0, CHUNK, 2)]
    return code.vector(words)
