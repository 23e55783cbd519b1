"""Random numbers.

A draw hashes each element's position with a key from the generator. So it fuses like any elementwise op, and is the
same on every backend.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from lazygrad.functions.creation import like, made
from lazygrad.functions.generator import Generator, draw_key
from lazygrad.graph import build
from lazygrad.graph.node import Node
from lazygrad.ops import dtypes, shapes
from lazygrad.ops.dtypes import DType
from lazygrad.ops.primitives import Op
from lazygrad.ops.shapes import Shape
from lazygrad.runtime.devices import Device, resolve
from lazygrad.tensor.arguments import DeviceLike, Sizes, count_of, dtype_of, integer, need_float, need_tensor, shape_of
from lazygrad.tensor.core import Tensor, record, wrap
from lazygrad.tensor.hints import hinting
from lazygrad.tensor.mutation import assign
from lazygrad.tensor.promotion import HALF, ONE, ZERO, Fixed, Operand, cast, together, wide
from lazygrad.tensor.ranges import need_countable

__all__ = [
    "bernoulli", "multinomial", "normal", "rand", "rand_like", "randint", "randint_like", "randn", "randn_like",
    "randperm",
]  # fmt: skip

_SIGNIFICANT_BITS = {dtypes.float16: 11, dtypes.bfloat16: 8}


def _bits(shape: Shape, generator: Generator | None) -> Node:
    need_countable("random", math.prod(shape))
    return build.random_bits(shape, *draw_key(generator))


def _64_bits(shape: Shape, generator: Generator | None) -> Node:
    high, low = (build.cast(_bits(shape, generator), dtypes.int64) for _ in range(2))
    return build.binary(Op.OR, build.binary(Op.SHL, high, build.const(32, dtypes.int64)), low)


def _63_bits(shape: Shape, generator: Generator | None) -> Node:
    return build.binary(Op.AND, _64_bits(shape, generator), build.const(2**63 - 1, dtypes.int64))


def _plus(x: Node, number: int) -> Node:
    return build.binary(Op.ADD, x, build.scalar(number, x.dtype))


def _below(count: int, width: int, draw: Callable[[], Node]) -> Node:
    """Uniform integers below `count`, from draws of `width` bits."""
    bits = draw()
    if count == 2**width:
        return bits
    # A remainder favours small values unless the bits fall below a whole multiple, so large ranges draw again.
    limit, spare_bits = build.scalar(2**width // count * count - 1, bits.dtype), width - count.bit_length()
    for _ in range(0 if spare_bits >= 16 else 2 if spare_bits >= 6 else 16):
        bits = build.where(build.binary(Op.LE, bits, limit), bits, draw())
    return build.binary(Op.REM, bits, build.scalar(count, bits.dtype))


def _top_bits(bits: Node, count: int, dtype: DType, device: Device) -> Tensor:
    return wrap(build.cast(build.binary(Op.SHR, bits, build.const(32 - count, dtypes.uint32)), dtype), device)


def _fraction(shape: Shape, device: Device, generator: Generator | None, dtype: DType, centred: bool = False) -> Tensor:
    """Evenly spaced numbers in [0, 1) that `dtype` holds, widened. Centred ones are never 0."""
    need_countable("random", math.prod(shape))
    key0, key1 = draw_key(generator)
    bits, working = _SIGNIFICANT_BITS.get(dtype, 24) - centred, dtypes.widened(dtype)
    steps = _top_bits(build.random_bits(shape, key0, key1), bits, working, device)
    if dtype is not dtypes.float64:
        return (steps + HALF if centred else steps) * Fixed(2.0**-bits)
    # The swapped key gives 29 more bits, so these are float32's numbers with further digits.
    digits = _top_bits(build.random_bits(shape, key1, key0), 29, working, device)
    fraction = (steps + (digits + HALF if centred else digits) * Fixed(2.0**-29)) * Fixed(2.0**-bits)
    return fraction.where(fraction < ONE, Fixed(1 - 2.0**-24))  # a device with no float64 may round up to 1


def _gaussian(shape: Shape, device: Device, generator: Generator | None, dtype: DType) -> Tensor:
    """By the Box-Muller transform, widened. The angle stays where every driver's cosine is accurate."""
    working = dtypes.widened(dtype)
    radius = (_fraction(shape, device, generator, working, centred=True).log() * Fixed(-2)).sqrt()
    return radius * (_fraction(shape, device, generator, working) * Fixed(math.pi)).cos()


def _exponential(shape: Shape, device: Device, generator: Generator | None, dtype: DType) -> Tensor:
    return -(-_fraction(shape, device, generator, dtypes.widened(dtype), centred=True)).log1p()


def keep_multiplier(shape: Shape, p: float, key: list[Node], dtype: DType = dtypes.float32) -> Node:
    """Dropout's factor: 0 with probability `p`, else 1 / (1 - p). The same key gives the same factor."""
    need_countable("dropout", math.prod(shape))
    threshold = build.scalar(min(int(p * 2**32), 2**32 - 1), dtypes.uint32)
    kept = build.binary(Op.LE, threshold, build.random_bits(shape, *key))
    return build.where(kept, build.scalar(1 / (1 - p) if p < 1 else 0, dtype), build.const(0, dtype))


def dropped(input: Tensor, p: float, shape: Shape, key: list[Node]) -> Tensor:
    """Dropout with a factor of `shape`. The gradient makes the factor again instead of saving it."""
    factor = wrap(keep_multiplier(shape, p, key, dtypes.widened(input._dtype)), input._cell.device)
    return record(cast(wide(input.detach()) * factor, input._dtype), (input, dropped, p, shape, key))


def _float_dtype(name: str, dtype: DType | None) -> DType:
    dtype = dtype_of(name, dtype, dtypes.float32)
    if not dtype.is_floating_point:
        raise NotImplementedError(f"{name}: needs a floating point dtype, not {dtype.name}")
    return dtype


def _need_room(name: str, low: int, high: int, dtype: DType) -> None:
    """Integers that wrapped, or all became True, would not be uniform."""
    holder = dtypes.int64 if dtype.is_floating_point else dtype
    if low < dtypes.lowest(holder) or high > dtypes.highest(holder):
        raise OverflowError(f"{name}: {low} to {high} does not fit {holder.name}")


def rand(
    *sizes: Sizes,
    size: Sizes | None = None,
    generator: Generator | None = None,
    dtype: DType | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    """Uniform numbers in [0, 1)."""
    dtype = _float_dtype("rand", dtype)
    values = _fraction(shape_of("rand", sizes, size), resolve(device), generator, dtype)
    return cast(values, dtype).requires_grad_(requires_grad)


def randn(
    *sizes: Sizes,
    size: Sizes | None = None,
    generator: Generator | None = None,
    dtype: DType | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> Tensor:
    """Normal numbers with mean 0 and variance 1."""
    dtype = _float_dtype("randn", dtype)
    values = _gaussian(shape_of("randn", sizes, size), resolve(device), generator, dtype)
    return cast(values, dtype).requires_grad_(requires_grad)


def randint(
    low: Any = 0,
    high: Any = None,
    size: Sizes | None = None,
    *,
    generator: Generator | None = None,
    dtype: DType | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """Uniform integers in [low, high). `randint(high, size)` starts at 0."""
    if size is None:
        low, high, size = 0, low, high
    elif high is None:
        low, high = 0, low
    shape, low, high = shape_of("randint", [size]), int(low), int(high)
    dtype = dtype_of("randint", dtype, dtypes.int64)
    if low >= high:
        raise RuntimeError(f"randint: low must be below high, not {low} and {high}")
    _need_room("randint", low, high - 1, dtype)
    count, draw_63_bits = high - low, partial(_63_bits, shape, generator)
    if count <= 2**32:
        offsets = _below(count, 32, partial(_bits, shape, generator))
        if low >= -(2**31) and high <= 2**31:
            node = build.bitcast(_plus(offsets, low % 2**32), dtypes.int32)
        else:
            node = _plus(build.cast(offsets, dtypes.int64), low)
    elif count <= 2**63:
        node = _plus(_below(count, 63, draw_63_bits), low)
    else:  # most of all the integers are in range, so take one that is
        node = _plus(draw_63_bits(), low)
        for _ in range(16):
            drawn = _64_bits(shape, generator)
            least, most = build.scalar(low, dtypes.int64), build.scalar(high - 1, dtypes.int64)
            is_inside = build.binary(Op.AND, build.binary(Op.LE, least, drawn), build.binary(Op.LE, drawn, most))
            node = build.where(is_inside, drawn, node)
    return made(build.cast(node, dtype), device, requires_grad)


def randperm(
    n: int, *, generator: Generator | None = None, dtype: DType | None = None, device: DeviceLike = None
) -> Tensor:
    """The integers below `n` in random order."""
    (n,) = shape = (count_of("randperm", n),)
    dtype = dtype_of("randperm", dtype, dtypes.int64)
    _need_room("randperm", 0, n - 1, dtype)
    order = build.argsort(_bits(shape, generator), False, n)
    if n > 2**12:  # keys may tie, and a second shuffle breaks the order that ties keep
        order = build.gather(order, build.argsort(_bits(shape, generator), False, n), 0)
    return made(build.cast(order, dtype), device, False)


@hinting
def rand_like(
    input: Tensor, *, dtype: DType | None = None, device: DeviceLike = None, requires_grad: bool = False
) -> Tensor:
    """`rand` with the shape, dtype and device of `input`."""
    options = like("rand_like", input, dtype, device, requires_grad)
    return rand(input._shape, **options)


@hinting
def randn_like(
    input: Tensor, *, dtype: DType | None = None, device: DeviceLike = None, requires_grad: bool = False
) -> Tensor:
    """`randn` with the shape, dtype and device of `input`."""
    options = like("randn_like", input, dtype, device, requires_grad)
    return randn(input._shape, **options)


def randint_like(
    input: Tensor, low: int = 0, high: int | None = None, *, dtype: DType | None = None, device: DeviceLike = None
) -> Tensor:
    """`randint` with the shape, dtype and device of `input`."""
    options = like("randint_like", input, dtype, device, False)
    return randint(low, high, input._shape, **options)


def normal(
    mean: Operand = 0.0,
    std: Operand = 1.0,
    size: Sizes | None = None,
    *,
    generator: Generator | None = None,
    dtype: DType | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """Normal numbers. `mean` and `std` are tensors that give the shape, or numbers with a `size`."""
    if not isinstance(std, Tensor) and not std >= 0:
        raise RuntimeError(f"normal: std must not be negative, not {std}")
    tensors = [x for x in (mean, std) if isinstance(x, Tensor)]
    if tensors:
        device, dtype = device or together("normal", mean, std)[1], dtype or tensors[0]._dtype
        given = shapes.broadcast("normal", tensors[0]._shape, tensors[-1]._shape)
        size = given if size is None else shapes.expanded(given, shape_of("normal", [size]))
    dtype = _float_dtype("normal", dtype)
    noise = _gaussian(shape_of("normal", [], size), resolve(device), generator, dtype)
    return cast((noise * std + mean).detach(), dtype).requires_grad_(requires_grad)


@hinting
def normal_(self: Tensor, mean: float = 0.0, std: float = 1.0, *, generator: Generator | None = None) -> Tensor:
    """Fill with normal numbers."""
    return assign(self, normal(mean, std, self._shape, generator=generator, dtype=self._dtype, device=self.device))


@hinting
def uniform_(self: Tensor, low: float = 0.0, /, to: float = 1.0, *, generator: Generator | None = None) -> Tensor:
    """Fill with uniform numbers between two bounds."""
    if not 0 <= to - low < math.inf:
        raise RuntimeError(f"uniform_: the range from {low} to {to} is empty or endless")
    values = rand(self._shape, generator=generator, dtype=self._dtype, device=self.device)
    return assign(self, cast(wide(values) * (to - low) + low, self._dtype))


def exponential_(self: Tensor, lambd: float = 1.0, *, generator: Generator | None = None) -> Tensor:
    """Fill with exponential numbers of rate `lambd`."""
    need_float("exponential_", self)
    if not lambd > 0:
        raise RuntimeError(f"exponential_: the rate must be positive, not {lambd}")
    return assign(self, cast(_exponential(self._shape, self.device, generator, self._dtype) / lambd, self._dtype))


def random_(self: Tensor, low: int = 0, /, to: int | None = None, *, generator: Generator | None = None) -> Tensor:
    """Fill with uniform integers in [low, to). `random_(to)` starts at 0."""
    if to is None and not low:
        raise TypeError("random_: needs the end of the range, as in random_(to)")
    return assign(self, randint(low, to, self._shape, generator=generator, dtype=self._dtype, device=self.device))


def bernoulli(input: Tensor, p: Operand | None = None, *, generator: Generator | None = None) -> Tensor:
    """Ones with the probabilities in `input`, or with probability `p`, and zeros elsewhere."""
    need_tensor("bernoulli", input)
    if p is None:
        need_float("bernoulli", input)
        p = input
    elif not isinstance(p, Tensor) and not 0 <= p <= 1:
        raise RuntimeError(f"bernoulli: p must lie between 0 and 1, not {p}")
    working = dtypes.promote(input._dtype, dtypes.float32)
    return cast(_fraction(input._shape, input.device, generator, working) < p, input._dtype)


def bernoulli_(self: Tensor, p: Operand = 0.5, *, generator: Generator | None = None) -> Tensor:
    """Fill with ones with probability `p`, and zeros elsewhere."""
    return self.copy_(bernoulli(self, p, generator=generator))


def multinomial(
    input: Tensor, num_samples: int, replacement: bool = False, *, generator: Generator | None = None
) -> Tensor:
    """Indices drawn in proportion to the weights in each row. A weight of zero is never drawn."""
    need_float("multinomial", input)
    if len(input._shape) not in (1, 2):
        raise RuntimeError(f"multinomial: the weights must have 1 or 2 dimensions, not shape {input._shape}")
    count, num_samples = input._shape[-1], integer("multinomial", "num_samples", num_samples)
    if num_samples < 1 or not count or (num_samples > count and not replacement):
        raise RuntimeError(f"multinomial: cannot draw {num_samples} samples from {count} weights")
    weights = wide(input.detach())
    if replacement and num_samples > 1:
        weights = weights.unsqueeze(-2).expand(*input._shape[:-1], num_samples, count)
    # The first of several exponential clocks to ring is each one in proportion to its rate.
    speeds = (weights / _exponential(weights._shape, input.device, generator, input._dtype)).where(weights > ZERO, -ONE)
    if num_samples > 1 and not replacement:
        return speeds.topk(num_samples).indices
    return speeds.argmax(-1, keepdim=num_samples == 1)
