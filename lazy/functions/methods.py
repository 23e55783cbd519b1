"""The ops that are also methods of `Tensor`, and its operators.

A type checker sees `Methods` as the base of `Tensor`. At run time its attributes are copied there, since the ops
need `Tensor` to exist first.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from lazygrad.functions import (
    arithmetic,
    creation,
    diagonals,
    gathering,
    indexing,
    joining,
    legacy,
    logic,
    moments,
    ordering,
    products,
    random,
    reductions,
    running,
    scattering,
    shaping,
    softmaxes,
    splitting,
    statistics,
    unary,
)
from lazygrad.ops import dtypes
from lazygrad.ops.dtypes import DType
from lazygrad.tensor import conversion, copying, hints, host, mutation, printing
from lazygrad.tensor.arguments import DeviceLike
from lazygrad.tensor.core import Tensor
from lazygrad.tensor.mutation import in_place, reshaping_in_place
from lazygrad.tensor.promotion import is_operand
from lazygrad.tensor.size import Size

Operator = Callable[[Tensor, Any], Tensor]


def _operator(op: Callable[[Any, Any], Tensor]) -> Operator:
    """Python gives the other operand its turn, or its own TypeError, when that is of a type we do not know."""
    return lambda self, other: op(self, other) if is_operand(other) else NotImplemented


def _reflected(op: Callable[[Any, Any], Tensor]) -> Operator:
    return lambda self, other: op(other, self) if is_operand(other) else NotImplemented


class Methods:
    def __init__(
        self: Any,
        data: Any = (),
        *_sizes: object,
        dtype: DType | None = None,
        device: DeviceLike = None,
        requires_grad: bool = False,
    ) -> None:
        if _sizes or isinstance(data, Size):
            raise TypeError("Tensor takes data, not sizes: for a tensor of a given shape use empty(*sizes)")
        self._grad = self._grad_fn = self._base = self._base_grad_fn = None
        self._share(creation.tensor(data, dtype=dtype, device=device))
        if dtype is None and device is None and not isinstance(data, Tensor):
            hints.note_constructed(self, data)
        self.requires_grad = requires_grad

    add = arithmetic.add
    addcdiv = arithmetic.addcdiv
    addcmul = arithmetic.addcmul
    atan2 = arithmetic.atan2
    clamp = arithmetic.clamp
    clamp_max = arithmetic.clamp_max
    clamp_min = arithmetic.clamp_min
    div = arithmetic.div
    floor_divide = arithmetic.floor_divide
    fmod = arithmetic.fmod
    lerp = arithmetic.lerp
    maximum = arithmetic.maximum
    minimum = arithmetic.minimum
    mul = arithmetic.mul
    pow = arithmetic.pow
    remainder = arithmetic.remainder
    sub = arithmetic.sub
    true_divide = arithmetic.true_divide
    clip = arithmetic.clamp
    divide = arithmetic.div
    multiply = arithmetic.mul
    subtract = arithmetic.sub

    abs = unary.abs
    acos = unary.acos
    acosh = unary.acosh
    asin = unary.asin
    asinh = unary.asinh
    atan = unary.atan
    ceil = unary.ceil
    copysign = unary.copysign
    cos = unary.cos
    cosh = unary.cosh
    erf = unary.erf
    erfinv = unary.erfinv
    exp = unary.exp
    exp2 = unary.exp2
    expm1 = unary.expm1
    floor = unary.floor
    frac = unary.frac
    log = unary.log
    log1p = unary.log1p
    log2 = unary.log2
    log10 = unary.log10
    neg = unary.neg
    reciprocal = unary.reciprocal
    relu = unary.relu
    round = unary.round
    rsqrt = unary.rsqrt
    sigmoid = unary.sigmoid
    sign = unary.sign
    signbit = unary.signbit
    sin = unary.sin
    sinh = unary.sinh
    sqrt = unary.sqrt
    square = unary.square
    tan = unary.tan
    tanh = unary.tanh
    trunc = unary.trunc

    allclose = logic.allclose
    bitwise_and = logic.bitwise_and
    bitwise_left_shift = logic.bitwise_left_shift
    bitwise_not = logic.bitwise_not
    bitwise_or = logic.bitwise_or
    bitwise_right_shift = logic.bitwise_right_shift
    bitwise_xor = logic.bitwise_xor
    eq = logic.eq
    equal = logic.equal
    ge = logic.ge
    gt = logic.gt
    isclose = logic.isclose
    isfinite = logic.isfinite
    isinf = logic.isinf
    isnan = logic.isnan
    isneginf = logic.isneginf
    isposinf = logic.isposinf
    le = logic.le
    logical_and = logic.logical_and
    logical_not = logic.logical_not
    logical_or = logic.logical_or
    logical_xor = logic.logical_xor
    lt = logic.lt
    masked_fill = logic.masked_fill
    nan_to_num = logic.nan_to_num
    ne = logic.ne
    where = logic.where_method

    all = reductions.all
    amax = reductions.amax
    amin = reductions.amin
    any = reductions.any
    argmax = reductions.argmax
    argmin = reductions.argmin
    count_nonzero = reductions.count_nonzero
    max = reductions.max
    mean = reductions.mean
    min = reductions.min
    prod = reductions.prod
    sum = reductions.sum

    norm = moments.norm
    std = moments.std
    var = moments.var

    log_softmax = softmaxes.log_softmax
    logsumexp = softmaxes.logsumexp
    softmax = softmaxes.softmax

    argsort = ordering.argsort
    cumprod = ordering.cumprod
    cumsum = ordering.cumsum
    diff = ordering.diff
    sort = ordering.sort
    topk = ordering.topk

    cummax = running.cummax
    cummin = running.cummin
    logcumsumexp = running.logcumsumexp

    broadcast_to = shaping.broadcast_to
    chunk = splitting.chunk
    contiguous = shaping.contiguous
    diagonal = shaping.diagonal
    expand = shaping.expand
    expand_as = shaping.expand_as
    flatten = shaping.flatten
    is_contiguous = shaping.is_contiguous
    moveaxis = shaping.movedim
    movedim = shaping.movedim
    narrow = shaping.narrow
    permute = shaping.permute
    reshape = shaping.reshape
    reshape_as = shaping.reshape_as
    select = shaping.select
    split = splitting.split_method
    squeeze = shaping.squeeze
    stride = shaping.stride
    sum_to_size = shaping.sum_to_size
    swapaxes = shaping.transpose
    swapdims = shaping.transpose
    t = shaping.t
    transpose = shaping.transpose
    unbind = splitting.unbind
    unflatten = shaping.unflatten
    unfold = shaping.unfold
    unsqueeze = shaping.unsqueeze
    view = shaping.view
    view_as = shaping.view_as

    flip = joining.flip
    repeat = joining.repeat
    repeat_interleave = joining.repeat_interleave
    roll = joining.roll
    tile = joining.tile

    diag = diagonals.diag
    diag_embed = diagonals.diag_embed
    tril = diagonals.tril
    triu = diagonals.triu

    gather = gathering.gather
    index_add = gathering.index_add
    index_copy = gathering.index_copy
    index_fill = gathering.index_fill
    index_select = gathering.index_select
    masked_scatter = gathering.masked_scatter
    masked_select = gathering.masked_select
    nonzero = gathering.nonzero
    scatter = gathering.scatter
    scatter_add = gathering.scatter_add
    take = gathering.take
    take_along_dim = gathering.take_along_dim

    index_put = indexing.index_put
    scatter_reduce = scattering.scatter_reduce

    argwhere = gathering.argwhere
    atanh = unary.atanh
    fill_diagonal_ = diagonals.fill_diagonal_
    logaddexp = arithmetic.logaddexp
    logit = unary.logit
    nanmean = reductions.nanmean
    nansum = reductions.nansum
    ravel = shaping.ravel
    tensor_split = splitting.tensor_split

    bincount = statistics.bincount
    histc = statistics.histc
    median = statistics.median
    quantile = statistics.quantile
    unique = statistics.unique

    addmm = products.addmm
    baddbmm = products.baddbmm
    bmm = products.bmm
    dot = products.dot
    matmul = products.matmul
    mm = products.mm
    mv = products.mv
    outer = products.outer
    trace = products.trace

    bernoulli = random.bernoulli
    bernoulli_ = random.bernoulli_
    exponential_ = random.exponential_
    multinomial = random.multinomial
    normal_ = random.normal_
    random_ = random.random_
    uniform_ = random.uniform_

    new = legacy.new
    new_empty = creation.new_zeros
    new_full = creation.new_full
    new_ones = creation.new_ones
    new_tensor = creation.new_tensor
    new_zeros = creation.new_zeros

    clone = mutation.clone
    copy_ = mutation.copy_
    fill_ = mutation.fill_
    zero_ = mutation.zero_

    as_subclass = copying.as_subclass
    cpu = conversion.cpu
    cuda = conversion.cuda
    dim = host.dim
    element_size = host.element_size
    is_complex = host.is_complex
    is_floating_point = host.is_floating_point
    item = host.item
    ndimension = host.dim
    nelement = host.numel
    numel = host.numel
    numpy = host.numpy
    pin_memory = conversion.pin_memory
    realize = host.realize_one
    size = host.size
    to = conversion.to
    tolist = host.tolist
    type = legacy.type_
    type_as = conversion.type_as

    bfloat16 = conversion.caster(dtypes.bfloat16)
    bool = conversion.caster(dtypes.bool_)
    byte = conversion.caster(dtypes.uint8)
    char = conversion.caster(dtypes.int8)
    double = conversion.caster(dtypes.float64)
    float = conversion.caster(dtypes.float32)
    half = conversion.caster(dtypes.float16)
    int = conversion.caster(dtypes.int32)
    long = conversion.caster(dtypes.int64)

    add_ = in_place(arithmetic.add)
    addcdiv_ = in_place(arithmetic.addcdiv)
    addcmul_ = in_place(arithmetic.addcmul)
    atan2_ = in_place(arithmetic.atan2)
    clamp_ = in_place(arithmetic.clamp)
    clamp_max_ = in_place(arithmetic.clamp_max)
    clamp_min_ = in_place(arithmetic.clamp_min)
    clip_ = in_place(arithmetic.clamp)
    div_ = in_place(arithmetic.div)
    floor_divide_ = in_place(arithmetic.floor_divide)
    fmod_ = in_place(arithmetic.fmod)
    lerp_ = in_place(arithmetic.lerp)
    mul_ = in_place(arithmetic.mul)
    pow_ = in_place(arithmetic.pow)
    remainder_ = in_place(arithmetic.remainder)
    sub_ = in_place(arithmetic.sub)
    true_divide_ = in_place(arithmetic.true_divide)
    abs_ = in_place(unary.abs)
    acos_ = in_place(unary.acos)
    acosh_ = in_place(unary.acosh)
    asin_ = in_place(unary.asin)
    asinh_ = in_place(unary.asinh)
    atan_ = in_place(unary.atan)
    atanh_ = in_place(unary.atanh)
    ceil_ = in_place(unary.ceil)
    copysign_ = in_place(unary.copysign)
    cos_ = in_place(unary.cos)
    cosh_ = in_place(unary.cosh)
    erf_ = in_place(unary.erf)
    erfinv_ = in_place(unary.erfinv)
    exp_ = in_place(unary.exp)
    exp2_ = in_place(unary.exp2)
    expm1_ = in_place(unary.expm1)
    floor_ = in_place(unary.floor)
    frac_ = in_place(unary.frac)
    log_ = in_place(unary.log)
    log1p_ = in_place(unary.log1p)
    log2_ = in_place(unary.log2)
    log10_ = in_place(unary.log10)
    neg_ = in_place(unary.neg)
    reciprocal_ = in_place(unary.reciprocal)
    relu_ = in_place(unary.relu)
    round_ = in_place(unary.round)
    rsqrt_ = in_place(unary.rsqrt)
    sigmoid_ = in_place(unary.sigmoid)
    sign_ = in_place(unary.sign)
    sin_ = in_place(unary.sin)
    sinh_ = in_place(unary.sinh)
    sqrt_ = in_place(unary.sqrt)
    square_ = in_place(unary.square)
    tan_ = in_place(unary.tan)
    tanh_ = in_place(unary.tanh)
    trunc_ = in_place(unary.trunc)
    bitwise_and_ = in_place(logic.bitwise_and)
    bitwise_left_shift_ = in_place(logic.bitwise_left_shift)
    bitwise_not_ = in_place(logic.bitwise_not)
    bitwise_or_ = in_place(logic.bitwise_or)
    bitwise_right_shift_ = in_place(logic.bitwise_right_shift)
    bitwise_xor_ = in_place(logic.bitwise_xor)
    eq_ = in_place(logic.eq)
    ge_ = in_place(logic.ge)
    gt_ = in_place(logic.gt)
    le_ = in_place(logic.le)
    logical_and_ = in_place(logic.logical_and)
    logical_not_ = in_place(logic.logical_not)
    logical_or_ = in_place(logic.logical_or)
    logical_xor_ = in_place(logic.logical_xor)
    lt_ = in_place(logic.lt)
    masked_fill_ = in_place(logic.masked_fill)
    nan_to_num_ = in_place(logic.nan_to_num)
    ne_ = in_place(logic.ne)
    cumprod_ = in_place(ordering.cumprod)
    cumsum_ = in_place(ordering.cumsum)
    tril_ = in_place(diagonals.tril)
    triu_ = in_place(diagonals.triu)
    index_add_ = in_place(gathering.index_add)
    index_copy_ = in_place(gathering.index_copy)
    index_fill_ = in_place(gathering.index_fill)
    index_put_ = in_place(indexing.index_put)
    masked_scatter_ = in_place(gathering.masked_scatter)
    scatter_ = in_place(gathering.scatter)
    scatter_add_ = in_place(gathering.scatter_add)
    scatter_reduce_ = in_place(scattering.scatter_reduce)
    addmm_ = in_place(products.addmm)
    squeeze_ = reshaping_in_place(shaping.squeeze)
    t_ = reshaping_in_place(shaping.t)
    transpose_ = reshaping_in_place(shaping.transpose)
    unsqueeze_ = reshaping_in_place(shaping.unsqueeze)

    # The longer names, most of them numpy's.
    absolute, absolute_ = abs, abs_
    arccos, arccos_ = acos, acos_
    arccosh, arccosh_ = acosh, acosh_
    arcsin, arcsin_ = asin, asin_
    arcsinh, arcsinh_ = asinh, asinh_
    arctan, arctan_ = atan, atan_
    arctan2, arctan2_ = atan2, atan2_
    arctanh, arctanh_ = atanh, atanh_
    fix, fix_ = trunc, trunc_
    greater, greater_ = gt, gt_
    greater_equal, greater_equal_ = ge, ge_
    less, less_ = lt, lt_
    less_equal, less_equal_ = le, le_
    negative, negative_ = neg, neg_
    not_equal, not_equal_ = ne, ne_
    divide_, multiply_, subtract_ = div_, mul_, sub_
    ger = outer

    __add__ = _operator(arithmetic.add)
    __radd__ = _reflected(arithmetic.add)
    __iadd__ = _operator(add_)
    __sub__ = _operator(arithmetic.sub)
    __rsub__ = _reflected(arithmetic.sub)
    __isub__ = _operator(sub_)
    __mul__ = _operator(arithmetic.mul)
    __rmul__ = _reflected(arithmetic.mul)
    __imul__ = _operator(mul_)
    __truediv__ = _operator(arithmetic.true_divide)
    __rtruediv__ = _reflected(arithmetic.true_divide)
    __itruediv__ = _operator(true_divide_)
    __floordiv__ = _operator(arithmetic.floor_divide)
    __rfloordiv__ = _reflected(arithmetic.floor_divide)
    __ifloordiv__ = _operator(floor_divide_)
    __mod__ = _operator(arithmetic.remainder)
    __rmod__ = _reflected(arithmetic.remainder)
    __imod__ = _operator(remainder_)
    __pow__ = _operator(arithmetic.pow)
    __rpow__ = _reflected(arithmetic.pow)
    __ipow__ = _operator(pow_)
    __lshift__ = _operator(logic.bitwise_left_shift)
    __rlshift__ = _reflected(logic.bitwise_left_shift)
    __ilshift__ = _operator(bitwise_left_shift_)
    __rshift__ = _operator(logic.bitwise_right_shift)
    __rrshift__ = _reflected(logic.bitwise_right_shift)
    __irshift__ = _operator(bitwise_right_shift_)
    __xor__ = _operator(logic.bitwise_xor)
    __rxor__ = _reflected(logic.bitwise_xor)
    __ixor__ = _operator(bitwise_xor_)
    __and__ = _operator(logic.bitwise_and)
    __rand__ = _reflected(logic.bitwise_and)
    __iand__ = _operator(bitwise_and_)
    __or__ = _operator(logic.bitwise_or)
    __ror__ = _reflected(logic.bitwise_or)
    __ior__ = _operator(bitwise_or_)
    __matmul__ = _operator(products.matmul)
    __rmatmul__ = _reflected(products.matmul)
    __eq__ = _operator(logic.eq)  # type: ignore[assignment]
    __ne__ = _operator(logic.ne)  # type: ignore[assignment]
    __lt__ = _operator(logic.lt)
    __le__ = _operator(logic.le)
    __gt__ = _operator(logic.gt)
    __ge__ = _operator(logic.ge)
    __neg__ = unary.neg
    __pos__ = unary.positive
    __abs__ = unary.abs
    __invert__ = logic.bitwise_not
    __getitem__ = indexing.getitem
    __setitem__ = indexing.setitem
    __len__ = host.length
    __iter__ = host.iterate
    __reversed__ = host.reverse
    __contains__ = host.contains
    __bool__ = host.as_bool
    __int__ = host.as_int
    __float__ = host.as_float
    __index__ = host.as_index
    __array__ = host.as_array
    __dlpack__ = host.dlpack
    __dlpack_device__ = host.dlpack_device
    __copy__ = copying.shallow_copy
    __deepcopy__ = copying.deep_copy
    __reduce__ = copying.reduce_for_pickle
    __repr__ = printing.represent
    __format__ = printing.formatted
    __hash__ = object.__hash__


for _name, _method in vars(Methods).items():
    if callable(_method):
        setattr(Tensor, _name, _method)
