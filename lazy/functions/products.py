"""Matrix products. Each is one `contract`: a multiply of operands that broadcast against each other, then a sum."""

from __future__ import annotations

from math import prod

from lazygrad.graph import build
from lazygrad.ops import dtypes, shapes
from lazygrad.ops.dtypes import DType
from lazygrad.ops.primitives import Op
from lazygrad.ops.shapes import Shape
from lazygrad.tensor.arguments import need_tensor, same_device, same_dtype
from lazygrad.tensor.core import Tensor, record, wrap
from lazygrad.tensor.hints import hinting
from lazygrad.tensor.promotion import as_factor, autocasted, cast, node_as

__all__ = ["addmm", "baddbmm", "bmm", "dot", "matmul", "mm", "mv", "outer", "trace"]


def contract(
    a: Tensor, b: Tensor, left: Shape, right: Shape, summed: Shape, shape: Shape, dtype: DType | None = None
) -> Tensor:
    """`a` seen as `left` times `b` seen as `right`, summed where `summed` has size 1, and seen as `shape`.

    The three have one rank. Each gradient is the same op with the roles changed. Narrow dtypes are widened for it.
    """
    dtype = dtype or a._dtype
    working = dtypes.widened(dtype)
    product = build.binary(Op.MUL, build.reshape(node_as(a, working), left), build.reshape(node_as(b, working), right))
    node = build.reduce("sum", product, tuple([axis for axis, size in enumerate(summed) if size == 1]))
    result = wrap(build.reshape(build.cast(build.expand(node, summed), dtype), shape), a._cell.device)
    return record(
        result,
        (a, contract, b, summed, right, left, a._shape, a._dtype),
        (b, contract, a, summed, left, right, b._shape, b._dtype),
    )


@hinting
def _check(name: str, a: Tensor, b: Tensor, ranks: tuple[int, int] | None = None) -> None:
    same_device(name, a, b)
    same_dtype(name, autocasted(a), autocasted(b))
    if a._dtype is dtypes.bool_:
        raise NotImplementedError(f"{name}: not defined on bool tensors")
    if ranks and (len(a._shape), len(b._shape)) != ranks:
        raise RuntimeError(f"{name}: needs {ranks[0]} and {ranks[1]} dimensions, not {a._shape} and {b._shape}")


def matmul(input: Tensor, other: Tensor) -> Tensor:
    """`input @ other`: the matrix product over the last two dimensions, with the others broadcast."""
    input, other = autocasted(input), autocasted(other)
    _check("matmul", input, other)
    a, b = input._shape, other._shape
    if not a or not b:
        raise RuntimeError(f"matmul: cannot multiply {a} by {b}: both need at least one dimension")
    rows, columns = a[-2:-1], b[-1:] if len(b) > 1 else ()
    k, n = a[-1], prod(columns)
    if k != (inner := b[-2] if columns else b[0]):
        raise RuntimeError(f"matmul: cannot multiply {a} by {b}: the inner sizes {k} and {inner} differ")
    if len(b) <= 2:
        m = prod(a[:-1])
        return contract(input, other, (m, k, 1), (1, k, n), (m, 1, n), a[:-1] + columns)
    batch, m = shapes.broadcast("matmul", a[:-2], b[:-2]), prod(rows)
    left, right = ((1,) * (len(batch) - len(x[:-2])) + x[:-2] for x in (a, b))
    return contract(input, other, (*left, m, k, 1), (*right, 1, k, n), (*batch, m, 1, n), batch + rows + columns)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`input @ weight.T + bias`."""
    input, weight, bias = autocasted(input), autocasted(weight), autocasted(bias)
    _check("linear", input, weight)
    x, w = input._shape, weight._shape
    if not x or len(w) not in (1, 2) or x[-1] != w[-1]:
        raise RuntimeError(f"linear: cannot apply a weight of shape {w} to {x}: their last sizes must be equal")
    m, n, k = prod(x[:-1]), prod(w[:-1]), w[-1]
    dtype = input._dtype if bias is None else dtypes.widened(input._dtype)
    result = contract(input, weight, (m, 1, k), (1, n, k), (m, n, 1), x[:-1] + w[:-1], dtype)
    if bias is None:
        return result
    same_device("linear", input, bias)
    same_dtype("linear", input, bias)
    return cast(result + bias, input._dtype)


def mm(input: Tensor, mat2: Tensor) -> Tensor:
    """The product of two matrices."""
    _check("mm", input, mat2, (2, 2))
    return matmul(input, mat2)


def bmm(input: Tensor, mat2: Tensor) -> Tensor:
    """The products of two equal batches of matrices."""
    _check("bmm", input, mat2, (3, 3))
    if input._shape[0] != mat2._shape[0]:
        raise RuntimeError(f"bmm: cannot multiply {input._shape} by {mat2._shape}: the batch sizes differ")
    return matmul(input, mat2)


def mv(input: Tensor, vec: Tensor) -> Tensor:
    """The product of a matrix and a vector."""
    _check("mv", input, vec, (2, 1))
    return matmul(input, vec)


def dot(input: Tensor, tensor: Tensor) -> Tensor:
    """The inner product of two vectors."""
    _check("dot", input, tensor, (1, 1))
    return matmul(input, tensor)


@hinting
def outer(input: Tensor, vec2: Tensor) -> Tensor:
    """The matrix of each element of one vector times each of another."""
    same_device("outer", input, vec2)
    if len(input._shape) != 1 or len(vec2._shape) != 1:
        raise RuntimeError(f"outer: needs two vectors, not {input._shape} and {vec2._shape}")
    return input.unsqueeze(1) * vec2


def _added(name: str, input: Tensor, product: Tensor, beta: float, alpha: float) -> Tensor:
    input = autocasted(input)
    same_dtype(name, input, product)
    shapes.expanded(input._shape, product._shape)
    if alpha != 1:
        product = product * as_factor(name, alpha, product._dtype)
    # With beta 0 the input is not read, even if it holds NaN.
    return product.add(input, alpha=as_factor(name, beta, product._dtype)) if beta else product


def addmm(input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    """`beta * input + alpha * mm(mat1, mat2)`."""
    return _added("addmm", input, mm(mat1, mat2), beta, alpha)


def baddbmm(input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    """`beta * input + alpha * bmm(batch1, batch2)`."""
    return _added("baddbmm", input, bmm(batch1, batch2), beta, alpha)


def trace(input: Tensor) -> Tensor:
    """The sum of a matrix's diagonal."""
    need_tensor("trace", input)
    if len(input._shape) != 2:
        raise RuntimeError(f"trace: needs a matrix, not shape {input._shape}")
    return input.diagonal().sum()
