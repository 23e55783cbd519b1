"""Finds the operands that must be hidden from a shader compiler, which treats floats as real numbers.

WGSL allows `(x + y) - y` to become `x`, and a product to go unrounded into a sum. The prelude's `hidden` stops both
with one integer operation. Ordinary kernels have no such operand.
"""

from __future__ import annotations

from lazygrad.kernels.ir import Kernel, Value, walk
from lazygrad.ops.primitives import Op

_Terms = frozenset[tuple[Value, int]]  # what a value is the sum of, each with its sign
_WATCHED = frozenset((Op.ADD, Op.SUB, Op.NEG, Op.MUL, Op.DIV, Op.EXP, Op.MAX))


def _negated(terms: _Terms) -> _Terms:
    return frozenset([(value, -sign) for value, sign in terms])


def operands_to_hide(kernel: Kernel) -> dict[str, int]:
    """For the name of each result that a compiler could change: which of its operands to hide."""
    steps = [
        (op, result, args)
        for op, result, args, _, _ in walk(kernel.body)
        if op in _WATCHED and result and result.type == "f32"
    ]
    # `x * s - max(x * s)` must reach 0 exactly. Fused, it is off by up to 512 at 1e10, and its exponential overflows.
    is_like_softmax = any(op in (Op.EXP, Op.MAX) for op, _, _ in steps)
    sums: dict[Value, _Terms] = {}
    products: set[Value] = set()
    hide: dict[str, int] = {}

    def terms(value: Value) -> _Terms:
        return sums.get(value) or frozenset([(value, 1)])

    for op, result, args in steps:
        if op is Op.MUL or (op is Op.NEG and args[0] in products):
            products.add(result)
        if op is Op.NEG:
            sums[result] = _negated(terms(args[0]))
        elif (op is Op.DIV and args[0] == args[1]) or (op is Op.SUB and is_like_softmax and args[0] in products):
            hide[result.name] = 0
        elif op in (Op.ADD, Op.SUB):
            first, second = terms(args[0]), terms(args[1])
            if first.isdisjoint(second if op is Op.SUB else _negated(second)):
                sums[result] = first | (_negated(second) if op is Op.SUB else second)
            else:
                hide[result.name] = int(len(second) > len(first))
    return hide
