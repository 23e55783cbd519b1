"""Chooses the form of an attention kernel, and the size of its blocks."""

from __future__ import annotations

from lazygrad.codegen.index import ceil_div, power_of_two, round_up
from lazygrad.codegen.skeletons.attention.one_token import line_words, vectors_each
from lazygrad.codegen.skeletons.attention.slabs import shared_vectors
from lazygrad.codegen.skeletons.tensor_cores.attention import STREAMED_COPIES
from lazygrad.codegen.skeletons.tensor_cores.fragments import MMA, ROW_LANES, padded_chunks
from lazygrad.codegen.skeletons.tensor_cores.opaque.attention import narrowest, shared_chunks
from lazygrad.codegen.spec import AttentionSpec, Blocking, OneTokenSpec
from lazygrad.codegen.target import WORD, Limits, MatrixUnit
from lazygrad.graph.node import Node
from lazygrad.graph.operands import attention_operands
from lazygrad.graph.sizes import usual
from lazygrad.ops.dtypes import float16
from lazygrad.ops.primitives import AttentionOperands
from lazygrad.schedule.contraction import narrow_dtype

FEW_QUERIES = 4  # these take the form for one token
LANES = 8  # that share a row, at least

# Without tensor cores.
THREADS, DEPTH = 128, 16
SCORES_EACH, SUMS_EACH, MOST_COLUMNS = 32, 64, 12  # in a thread's registers: for all its rows, and sums for one
SMALL_BLOCKING = Blocking(threads=64, rows=4, streamed=2, lanes=LANES, depth=32)  # where long code is slow to compile

# On tensor cores.
TENSOR_CORE_THREADS = 128
NARROW_HEAD, WIDEST_HEAD = 64, 128
SMALL_BLOCK = 64  # owned rows, at two for each thread
OPAQUE_SUBGROUPS = 4  # in a workgroup, each with one fragment's rows
KEYS_STEP = 32  # streamed rows, for the gradients of keys and values

# For one token.
FEWEST_THREADS, MOST_THREADS = 32, 512
THREADS_PER_UNIT = 1024  # that have the registers to run at once
IN_FLIGHT = 8  # vectors of k, and of v, that a thread loads before it waits for any. A full device takes half


def widest_head(limits: Limits) -> int:
    """Eight rows of it take a quarter of shared memory at most, and 32 lanes have the registers for its sums."""
    return min(limits.shared_bytes // (4 * 8 * WORD), 4 * LANES * MOST_COLUMNS)


def _widths(operands: AttentionOperands[Node]) -> tuple[int, int]:
    """Of a row of q or k, and of a row of v or d_out."""
    return int(operands.q.shape[-1]), int(operands.v.shape[-1])


def _fastest_blocking(node: Node, width: int) -> Blocking:
    operands = attention_operands(node)
    lanes = max(LANES, power_of_two(ceil_div(width, MOST_COLUMNS)))
    columns = round_up(width, 4 * lanes) // lanes
    # More lanes leave a workgroup fewer teams, so each takes more rows if it has the registers.
    rows = 8 if lanes > LANES and 8 * columns <= SUMS_EACH else 4
    _, _, streamed, _ = (operands.q if node.arg.part in ("dk", "dv") else operands.k).shape
    each = min(SCORES_EACH // rows, power_of_two(ceil_div(usual(streamed), lanes)))
    return Blocking(THREADS, rows, each, lanes, DEPTH)


def _plain(node: Node, limits: Limits) -> AttentionSpec:
    width = max(_widths(attention_operands(node)))

    def fits(blocking: Blocking) -> bool:
        words = 4 * shared_vectors(blocking, width)
        if limits.subgroup < blocking.lanes:  # each owned row's maximum and total cross lanes there too, in two rounds
            words += 2 * blocking.rows * (blocking.threads + blocking.threads // LANES)
        return WORD * words <= limits.shared_bytes and blocking.threads <= limits.threads

    best = _fastest_blocking(node, width) if limits.unroll else SMALL_BLOCKING
    narrower = best._replace(threads=SMALL_BLOCKING.threads)
    return AttentionSpec(node, next(filter(fits, [best, narrower, narrower._replace(depth=DEPTH // 2)])))


def _on_opaque_fragments(node: Node, unit: MatrixUnit, limits: Limits) -> AttentionSpec | None:
    widths, lanes, threads = _widths(attention_operands(node)), unit.threads // unit.m, OPAQUE_SUBGROUPS * unit.threads
    if not 1 <= lanes <= limits.subgroup or threads > limits.threads:
        return None
    # The shortest step leaves room for the most workgroups. But keys have two sums, whose registers leave none anyway.
    step = narrowest(unit, lanes)
    if node.arg.part in ("dk", "dv") and max(widths) <= NARROW_HEAD and limits.unroll:
        step = max(step, KEYS_STEP)
    blocking = Blocking(threads, 1, step // lanes, lanes)
    chunks = shared_chunks(blocking, widths, unit) + 1  # one is for the vote
    return AttentionSpec(node, blocking, float16) if 4 * WORD * chunks <= limits.shared_bytes else None


def _on_tensor_cores(node: Node, limits: Limits) -> AttentionSpec | None:
    operands = attention_operands(node)
    dtype, widths = narrow_dtype(*operands.matrices), _widths(operands)
    if not limits.has_tensor_cores_for(dtype) or max(widths) > WIDEST_HEAD:
        return None
    if limits.matrix_unit is not None:
        return _on_opaque_fragments(node, limits.matrix_unit, limits)
    # Registers set the limit: a wide head has more sums for each owned row, and a gradient more for each score.
    _, _, owned_count, *_ = node.shape
    rows = 4 if max(widths) <= NARROW_HEAD and usual(owned_count) > SMALL_BLOCK else 2
    streamed = 8 if node.arg.is_gradient else 16
    blocking = Blocking(TENSOR_CORE_THREADS, rows, streamed, ROW_LANES)
    lines = blocking.block + STREAMED_COPIES * blocking.step
    chunks = sum(padded_chunks(lines, round_up(width, MMA)) for width in widths)
    return AttentionSpec(node, blocking, dtype) if 4 * WORD * chunks <= limits.matrix_bytes else None


def _for_one_token(node: Node, limits: Limits) -> OneTokenSpec:
    operands = attention_operands(node)
    (batches, heads, queries, _), (_, _, keys, _) = map(usual, operands.q.shape), map(usual, operands.k.shape)
    lanes = min(LANES, limits.subgroup, power_of_two(ceil_div(max(_widths(operands)), 4)))
    in_flight = IN_FLIGHT if limits.unroll and batches * heads * queries <= limits.units else IN_FLIGHT // 2
    keys_each = max(1, in_flight // max(vectors_each(operands.q, lanes), vectors_each(operands.v, lanes)))
    # Enough threads to cover a full cache in two steps, if there are too few queries to fill the device.
    for_two_steps = keys * lanes // (2 * keys_each)
    to_fill_device = THREADS_PER_UNIT * limits.units // (batches * heads * queries)
    threads = max(power_of_two(min(for_two_steps, to_fill_device)), FEWEST_THREADS)
    threads = min(threads, MOST_THREADS if limits.unroll else FEWEST_THREADS, limits.threads)
    subgroup_words = line_words(operands.v, lanes) + 2 * lanes  # with room to find each lane's maximum
    while WORD * subgroup_words * threads // limits.subgroup > limits.shared_bytes:
        threads //= 2
    return OneTokenSpec(node, threads, lanes, keys_each)


def _has_few_queries(node: Node) -> bool:
    _, _, queries, _ = attention_operands(node).q.shape
    return usual(queries) <= FEW_QUERIES


def loops_in_step(node: Node) -> bool:
    """Whether a kernel's threads meet inside its loop over the keys, whose end depends on the length."""
    return node.arg.is_gradient or not _has_few_queries(node)


def choose_form(node: Node, limits: Limits) -> AttentionSpec | OneTokenSpec:
    if _has_few_queries(node):
        return _plain(node, limits) if node.arg.is_gradient else _for_one_token(node, limits)
    return _on_tensor_cores(node, limits) or _plain(node, limits)


def attention_flops(node: Node) -> int:
    operands = attention_operands(node)
    (batches, heads, queries, _), (_, _, keys, _) = operands.q.shape, operands.k.shape
    pairs = batches * heads * queries * keys
    if node.arg.causal != "no" and usual(queries) >= usual(keys):
        pairs //= 2
    q_width, v_width = _widths(operands)
    multiply_adds = q_width + v_width  # for a pair's score, and for its share of the result or its weight's gradient
    if node.arg.part == "dq":
        multiply_adds += q_width
    elif node.arg.is_gradient:
        multiply_adds += q_width + v_width
    return 2 * pairs * multiply_adds
