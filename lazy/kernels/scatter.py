"""The scatter skeleton. Its indices are sorted, so each element of the result has one owner and no atomics."""

from __future__ import annotations

from lazygrad.kernels import index as ix
from lazygrad.kernels.index import Expr
from lazygrad.kernels.ir import Do, Value, literal
from lazygrad.kernels.stores import Writer
from lazygrad.ops.primitives import Op

BATCH = 4  # terms of a run that are loaded at once


def write_scatter(writer: Writer) -> None:
    code, node = writer.code, writer.group.members[0].node
    _, keys, values = node.srcs
    axis, mode = node.arg
    count, target = values.shape[axis], writer.outputs[node]
    threads = min(128, code.limits.threads)
    group, thread = code.launch(ix.ceil_div(values.size, threads), threads)
    flat = group * threads + thread
    index = ix.unflatten(code.clamp(flat, values.size), values.shape)

    def at(offset: Expr) -> ix.Index:
        return ix.replaced(index, axis, code.clamp(index[axis] + offset, count))

    def in_run(offset: Expr) -> Value:
        same = code.op(Op.EQ, writer.operand(keys, at(offset)), key)
        return code.all(code.below(index[axis] + offset, count), same)

    key = writer.operand(keys, index)
    position = ix.flatten(ix.replaced(index, axis, writer.position(key, node.shape[axis])), node.shape)
    # The last of a run of equal keys sets; the first adds up the run.
    owner = code.op(Do.NOT, in_run(Expr(1 if mode == "set" else -1)))
    with code.when(code.all(code.below(flat, values.size), owner)):
        value = writer.value(values, index)
        if mode == "add":
            add = Op.OR if value.type == "bool" else Op.ADD
            total = code.declare("sum", value)
            with code.loop(ix.ceil_div(count, BATCH)) as step:
                offsets = [step * BATCH + i + 1 for i in range(BATCH)]
                with code.when(code.op(Do.NOT, in_run(offsets[0]))):
                    code.do(Do.BREAK)
                for offset in offsets:
                    term = code.select(in_run(offset), writer.value(values, at(offset)), literal(0, value.type))
                    code.assign(total, code.op(add, total, term))
            value = code.op(add, code.load(target, position), total)
        with code.when(writer.may_store(writer.group.members[0])):
            code.store(target, position, value)
