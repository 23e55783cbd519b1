"""Einstein summation, as contractions of two operands at a time."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from functools import reduce
from string import ascii_letters
from typing import Any

import numpy as np

from lazygrad.functions.products import contract
from lazygrad.functions.reductions import total
from lazygrad.functions.shaping import permuted
from lazygrad.ops import dtypes
from lazygrad.tensor.arguments import integer, listed_axes, same_device
from lazygrad.tensor.core import Tensor
from lazygrad.tensor.hints import hinting
from lazygrad.tensor.promotion import autocasted, cast
from lazygrad.tensor.ranges import MAX_ELEMENTS

__all__ = ["einsum", "tensordot"]

Labels = list[str]  # a letter for each axis. Those under an ellipsis are numbered from its end


def _labels(term: str, hidden: int) -> Labels:
    before, dots, after = term.partition("...")
    return [*before, *(str(n) for n in range(hidden if dots else 0, 0, -1)), *after]


def _parse(equation: str, tensors: Sequence[Tensor]) -> tuple[list[Labels], Labels]:
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    terms = inputs.split(",")
    if not all(re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", term) for term in (*terms, output)):
        raise RuntimeError(f"einsum: cannot read {equation!r}: a term is letters with at most one '...'")
    if len(terms) != len(tensors):
        raise RuntimeError(f"einsum: {equation!r} has {len(terms)} terms for {len(tensors)} tensors")
    labelled, hidden = [], 0
    for term, tensor in zip(terms, tensors, strict=True):
        spare = tensor.ndim - len(term.replace("...", ""))
        labelled.append(_labels(term, spare))
        hidden = max(hidden, spare)
        if len(labelled[-1]) != tensor.ndim:
            raise RuntimeError(f"einsum: the term {term!r} does not match shape {tensor._shape}")
    counts = Counter(label for labels in labelled for label in labels)
    if not arrow:
        output = "..." + "".join(sorted(label for label, count in counts.items() if count == 1 and label.isalpha()))
    result = _labels(output, hidden)
    if len(set(result)) < len(result) or not set(result) <= set(counts):
        raise RuntimeError(f"einsum: each output letter of {equation!r} must be there once, and in some input")
    return labelled, result


def _simplified(tensor: Tensor, labels: Labels, needed: set[str]) -> tuple[Tensor, Labels]:
    """The operand with repeated labels made diagonals, and labels that nothing else needs summed away."""
    while repeated := [label for label in labels if labels.count(label) > 1]:
        first, second = [axis for axis, label in enumerate(labels) if label == repeated[0]][:2]
        if tensor._shape[first] != tensor._shape[second]:
            raise RuntimeError(f"einsum: {repeated[0]!r} is repeated over different sizes in {tensor._shape}")
        tensor = tensor.diagonal(0, first, second)
        labels = [label for axis, label in enumerate(labels) if axis not in (first, second)] + repeated[:1]
    unneeded = tuple([axis for axis, label in enumerate(labels) if label not in needed])
    return total(tensor, unneeded, False) if unneeded else tensor, [label for label in labels if label in needed]


def _product(a: Tensor, left: Labels, b: Tensor, right: Labels, needed: set[str]) -> tuple[Tensor, Labels]:
    every = list(dict.fromkeys(left + right))
    order = [label for label in every if label in needed] + [label for label in every if label not in needed]
    a_sizes, b_sizes = dict(zip(left, a._shape, strict=True)), dict(zip(right, b._shape, strict=True))
    a_shape, b_shape = (tuple([sizes.get(label, 1) for label in order]) for sizes in (a_sizes, b_sizes))
    summed = []
    for label, m, n in zip(order, a_shape, b_shape, strict=True):
        if m != n and 1 not in (m, n):
            raise RuntimeError(f"einsum: {label if label.isalpha() else '...'!r} has the sizes {m} and {n}")
        summed.append(1 if label not in needed else n if m == 1 else m)
    a = permuted(a, [left.index(label) for label in order if label in left])
    b = permuted(b, [right.index(label) for label in order if label in right])
    kept = [label for label in order if label in needed]
    return contract(a, b, a_shape, b_shape, tuple(summed), tuple(summed[: len(kept)])), kept


def _contracted(operands: list[tuple[Tensor, Labels]], kept: set[str]) -> tuple[Tensor, Labels]:
    """The product of `operands` from left to right, summed over the labels that are not `kept`."""
    terms = [term for _, term in operands]
    result, labels = _simplified(*operands[0], kept.union(*terms[1:]))
    for position in range(1, len(operands)):
        needed = kept.union(*terms[position + 1 :])
        operand, own = _simplified(*operands[position], needed.union(labels))
        result, labels = _product(result, labels, operand, own, needed)
    return result, labels


def _order(tensors: list[Tensor], terms: list[Labels], output: Labels) -> list[Sequence[int]]:
    """The places of the operands that each contraction takes. Its result goes to the end of those that are left."""
    if len(tensors) <= 2:
        return [range(len(tensors))]
    # Axes of one element cost nothing. Sizes that disagree are left for `_product` to report.
    axes = [pair for tensor, term in zip(tensors, terms, strict=True) for pair in zip(term, tensor._shape, strict=True)]
    sizes = {label: size for label, size in axes if size > 1}
    numbers = {label: number for number, label in enumerate(sizes)}
    arguments: list[Any] = []
    for term in terms:
        labels = [label for label in dict.fromkeys(term) if label in sizes]
        arguments += [np.broadcast_to(False, [sizes[label] for label in labels]), [numbers[label] for label in labels]]
    arguments.append([numbers[label] for label in output if label in sizes])
    path, _ = np.einsum_path(*arguments, optimize=("greedy", MAX_ELEMENTS))
    return list(path[1:])  # the first entry is a tag


@hinting
def einsum(equation: str, *operands: Any) -> Tensor:
    """Products and sums over the dimensions that `equation` names, as in "bij,bjk->bik"."""
    tensors = list(operands[0] if len(operands) == 1 and isinstance(operands[0], (list, tuple)) else operands)
    if not isinstance(equation, str) or not tensors:
        raise ValueError("einsum: needs an equation, as a string, and at least one tensor")
    same_device("einsum", *tensors)
    if len(tensors) > 1:
        tensors = [autocasted(tensor) for tensor in tensors]
    dtype = reduce(dtypes.promote, [tensor._dtype for tensor in tensors])
    terms, output = _parse(equation, tensors)
    everywhere = [label for term in terms for label in set(term)] + output
    if not dtype.is_floating_point and 1 in Counter(everywhere).values():
        dtype = dtypes.int64  # as in `sum`, which one operand gets by itself
    waiting = [(cast(tensor, dtype), term) for tensor, term in zip(tensors, terms, strict=True)]
    for places in _order(tensors, terms, output):
        chosen = [waiting[place] for place in sorted(places)]
        waiting = [operand for place, operand in enumerate(waiting) if place not in places]
        waiting.append(_contracted(chosen, set(output).union(*[term for _, term in waiting])))
    ((result, labels),) = waiting
    return permuted(result, [labels.index(label) for label in output])


def tensordot(a: Tensor, b: Tensor, dims: int | Sequence[Sequence[int]] = 2) -> Tensor:
    """The product summed over the last `dims` of `a` and the first of `b`, or over two lists of dimensions."""
    same_device("tensordot", a, b)
    if isinstance(dims, (np.ndarray, Tensor)) and dims.ndim:
        dims = dims.tolist()
    if not isinstance(dims, Sequence):
        count = integer("tensordot", "dims", dims)
        if not 0 <= count <= min(a.ndim, b.ndim):
            raise RuntimeError(f"tensordot: cannot sum over {count} dimensions of {a._shape} and {b._shape}")
        dims = list(range(-count, 0)), list(range(count))
    if len(dims) != 2 or a.ndim + b.ndim > len(ascii_letters):
        raise RuntimeError(f"tensordot: needs two lists in dims, and at most {len(ascii_letters)} dimensions in all")
    ours, theirs = (listed_axes("tensordot", d, x.ndim) for d, x in zip(dims, (a, b), strict=True))
    if len(ours) != len(theirs):
        raise RuntimeError(f"tensordot: the two lists in {dims} differ in length")
    left, right = list(ascii_letters[: a.ndim]), list(ascii_letters[a.ndim : a.ndim + b.ndim])
    for mine, other in zip(ours, theirs, strict=True):
        right[other] = left[mine]
    output = [label for label in left + right if (label in left) != (label in right)]
    return einsum(f"{''.join(left)},{''.join(right)}->{''.join(output)}", a, b)
