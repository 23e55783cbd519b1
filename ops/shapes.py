"""The shape rule of each primitive op. A broken rule raises here, when the op is called."""

from __future__ import annotations

from math import prod

from lazygrad.ops.primitives import Attention, Window

Shape = tuple[int, ...]


def broadcast(name: str, a: Shape, b: Shape) -> Shape:
    if a == b or not b:
        return a
    if not a:
        return b
    rank = max(len(a), len(b))
    result = []
    for m, n in zip((1,) * (rank - len(a)) + a, (1,) * (rank - len(b)) + b, strict=True):
        if m != n and m != 1 and n != 1:
            raise RuntimeError(f"{name}: cannot broadcast {a} with {b}: the sizes {m} and {n} differ and neither is 1")
        result.append(n if m == 1 else m)
    return tuple(result)


def reshaped(shape: Shape, target: Shape) -> Shape:
    if prod(shape) != prod(target):
        raise RuntimeError(f"reshape: cannot turn {shape} into {target}: {prod(shape)} elements are not {prod(target)}")
    return target


def permuted(shape: Shape, order: tuple[int, ...]) -> Shape:
    if sorted(order) != list(range(len(shape))):
        raise RuntimeError(f"permute: {order} does not name each dimension of {shape} once")
    return tuple([shape[axis] for axis in order])


def expanded(shape: Shape, target: Shape) -> Shape:
    if len(target) < len(shape) or any(m not in (1, n) for m, n in zip(shape[::-1], target[::-1], strict=False)):
        raise RuntimeError(f"expand: cannot expand {shape} to {target}: only dimensions of size 1 can grow")
    return target


def resized(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def reduced(shape: Shape, axes: tuple[int, ...]) -> Shape:
    return tuple([1 if axis in axes else size for axis, size in enumerate(shape)])


def windowed(shape: Shape, window: Window) -> Shape:
    span = (window.size - 1) * window.dilation + 1
    if span > shape[window.axis]:
        raise RuntimeError(f"unfold: a window that spans {span} does not fit dimension {window.axis} of {shape}")
    return (*resized(shape, window.axis, (shape[window.axis] - span) // window.step + 1), window.size)


def gathered(name: str, shape: Shape, index: Shape, axis: int) -> Shape:
    """The index has the rank of the data, and on every other axis its size or 1."""
    result = resized(shape, axis, index[axis]) if len(index) == len(shape) else None
    if result is None or any(m not in (1, n) for m, n in zip(index, result, strict=True)):
        raise RuntimeError(f"{name}: an index of shape {index} does not match {shape} outside dimension {axis}")
    return result


def attended(q: Shape, k: Shape, v: Shape, attention: Attention) -> Shape:
    return {
        "out": (*q[:3], v[3]),
        "lse": q[:3],
        "dq": q,
        "dk": (*q[:2], *k[2:]),
        "dv": (*q[:2], *v[2:]),
    }[attention.part]
