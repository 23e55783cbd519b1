"""The scan skeleton, for rows that fit one workgroup. The scheduler splits longer ones."""

from __future__ import annotations

from math import prod

from lazygrad.codegen import index as ix
from lazygrad.codegen.ir import Value, literal, type_of
from lazygrad.codegen.spec import ScanSpec
from lazygrad.codegen.stores import Writer
from lazygrad.graph.sizes import bounds_of
from lazygrad.ops.primitives import Op

THREADS = 256
EACH = 4  # elements for each thread
SCAN_BLOCK = THREADS * EACH  # the longest row


def scan_identity(op: Op) -> int:
    return 1 if op is Op.MUL else 0


def write_scan(writer: Writer, spec: ScanSpec) -> None:
    """Each thread scans its own elements, then the threads of a row scan their totals by doubling."""
    code, node = writer.code, spec.node
    op, type = node.arg, writer.working_type(node, node.dtype)
    outer_shape, length = node.shape[:-1], node.shape[-1]
    rows, lanes = prod(outer_shape), ix.power_of_two(ix.ceil_div(length, EACH))
    group, thread = code.launch(ix.ceil_div(rows * lanes, THREADS), THREADS)
    row, lane = group * (THREADS // lanes) + thread // lanes, thread % lanes
    outer = ix.unflatten(code.clamp(row, rows), outer_shape)
    columns = [lane * EACH + i for i in range(EACH)]
    running: list[Value] = []
    for column in columns:
        value = writer.term(node, node.srcs[0], (*outer, code.clamp(column, length)))
        running.append(code.op(op, running[-1], value) if running else value)
    totals, total = code.share("totals", type, THREADS), running[-1]

    def from_earlier_lane(value: Value, gap: int) -> Value:
        code.store(totals, thread, value)
        code.barrier()
        earlier = code.load(totals, code.clamp(thread - gap, THREADS))
        code.barrier()
        return code.select(code.below(lane - gap, lanes), earlier, literal(scan_identity(op), type))

    most_lanes = min(bounds_of(lanes).high, THREADS)
    if most_lanes > 1:
        for power in range(ix.log2(most_lanes)):
            total = code.op(op, from_earlier_lane(total, 1 << power), total)
        carry = from_earlier_lane(total, 1)
        running = [code.op(op, carry, value) for value in running]
    for column, value in zip(columns, running, strict=True):
        with code.when(code.all(code.below(row, rows), code.below(column, length))):
            code.store(writer.outputs[node], row * length + column, code.convert(value, type_of(node.dtype)))
