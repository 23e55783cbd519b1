"""Each op against PyTorch: values, dtypes, shapes, first and second derivatives, and the types of errors.

`x` stands for an input of each kind in turn. A kernel is slow to compile on a software GPU, so wgpu gets the plain
input and one other kind for each row, and no second derivatives: those are made of the same ops.
"""

import zlib

import pytest
from support.against_torch import check, check_float64, table

import lazygrad as lg

SHAPES = ["s", "empty", "strided"]
DTYPES = ["half", "brain", "double", "i", "i32", "i8", "u8", "m"]

# These also meet NaN, the infinities and zero.
ELEMENTWISE = table("""
-x    x.abs()    x.sign()    x.reciprocal()    x.exp()    x.expm1()    x.exp2()    x.log()    x.log1p()    x.log2()
x.log10()    x.sqrt()    x.rsqrt()    x.sin()    x.cos()    x.tan()    x.tanh()    x.erf()    x.sigmoid()    x.relu()
x.asin()    x.acos()    x.atan()    x.sinh()    x.cosh()    x.floor(), x.ceil(), x.round(), x.trunc()    x.frac()
x.square()    x.isnan(), x.isinf(), x.isfinite(), x.isposinf(), x.isneginf()    x.logical_not()    ~x
x + 2, x * True    2.5 - x    x / 4, x * 0.1    3 / x    x // 2, x // -1.5    x % 3, x % -1.5    x.fmod(3)
x.div(4, rounding_mode="trunc")    x ** 2    x ** 3    x ** 0, x ** 1    x ** 0.5    x ** -1.0    x ** 1.7    1.5 ** x
x < 1, x <= 1, x > 0.5, x >= 0.5, x == 1, x != 1    x.clamp(-1, 1)    x.clamp_min(0.5), x.clamp_max(1)
T.maximum(x, s), T.minimum(s, x)    T.where(x > 0, x, 2), T.where(x > 0, 1.5, x)    x.masked_fill(x > 0, 3)
x.asinh()    (x.abs() + 1.5).acosh(), x.detach().acosh()    x.copysign(-2), x.copysign(b), x.signbit()
x.bool(), x.float(), x.half(), x.bfloat16(), x.double()    x.clone(), x.detach(), x.contiguous()
""")

ANY_INPUT = table("""
x + v    x * col    x - s    x / pos    x + one    x * half    x + i32    x & m, x | m, x ^ m    x == i, x < a
T.add(x, b, alpha=2)    x.sub(j, alpha=3)    x // j    x % j    T.atan2(x * 1.0, b)
x.logical_and(m), x.logical_xor(b)
x.sum(), x.sum(0), x.sum(-1, keepdim=True)    x.mean(), x.mean(-1)    x.mean(0)    x.sum(dtype=T.float32)
(x % 3).prod(0)    x.var(), x.std(0)    x.var(-1, correction=0)    x.max(), x.min()    x.max(0)    x.min(-1, True)
x.amax(0), x.amin(-1, keepdim=True)    x.argmax(), x.argmin(-1)    x.argmax(0, keepdim=True)    x.any(), x.all(0)
x.any(0), x.all()    x.norm(), x.norm(1, -1)    x.logsumexp(0)    x.softmax(-1)    x.log_softmax(0)    x.cumsum(0)
x.cumsum(-1)    x.sort(stable=True)    x.sort(dim=0, descending=True, stable=True)    x.count_nonzero()
x.reshape(-1), x.flatten(), x.unsqueeze(-1), x.squeeze()    x.t(), x.transpose(0, -1)    x.expand(2, *x.shape)
x.repeat(2, 1, 3)    x.repeat_interleave(2)    T.cat([x, x], -1)    T.cat([x, a])    T.stack([x, x], -1)    x.chunk(2)
x.split(2, -1)    x.unbind(-1)    x.flip(0)    x.roll(2)    F.pad(x, (1, 2), value=1)    x.tril(), x.triu(1)
x[..., None]    x[1:, ::2]    x[x > 0]    x.nonzero()    x[..., [4, 0, 0]]    x @ x.T    x.size(), x.dim(), x.numel()
y = x.clone(); y[y > 0] = 1; y    y = x.clone(); y[..., 1:4] = 0; y    y = x.clone(); y += 1; y    x.tolist()
y = x.clone(); y *= 0.5; y    T.zeros_like(x), T.ones_like(x), T.full_like(x, 3), x.new_ones(2), x.new_full((1,), 2)
""")

EXAMPLES = table("""
T.tensor([1, 2.5]), T.tensor(3), T.tensor([True]), T.tensor([]), T.tensor([[], []]), T.tensor(range(3))
T.tensor(np.ones(2)), T.tensor(np.float32(2)), T.tensor([np.ones(2, "f4")]), T.tensor([1.9, -1.9], dtype=T.int32)
T.tensor([T.tensor(1.5), T.tensor(2.0)]), T.tensor([T.tensor(1), 2]), T.from_numpy(np.arange(3, dtype="u1"))
T.tensor([T.tensor(1.5), 2.0]), T.tensor([np.float64(1)])    T.tensor([-1.0, 1.0, 2.0]).erfinv()
T.as_tensor(a), T.as_tensor([1], dtype=T.float16)
T.zeros(2, 3), T.ones((2,), dtype=T.int8), T.zeros(size=[]), T.ones(0)
T.full((2,), 1.5), T.full([2], 1), T.full((), True), T.empty(2, 3).shape    T.eye(3), T.eye(2, 4, dtype=T.bool)
T.arange(5), T.arange(5, -3, -2), T.arange(0, 1, 0.3), T.arange(0), T.arange(3, dtype=T.float16), T.arange(one + 2)
T.linspace(-1, 2, 7), T.linspace(3, 4, 1), T.linspace(0, 1, 0), T.linspace(0, 10, 4, dtype=T.int64)
a.long(), a.int(), (a * 9).char(), pos.byte(), i.to(T.uint8), a.to(half), a.type_as(i), a.type(T.float16)
pos ** b    a ** j    ties ** ties    j ** idx, 2 ** idx, j ** j    a // b    a % b, a.fmod(b)
7 // j, -7 % j, 7.5 % b
i.div(j, rounding_mode="trunc"), i.div(j, rounding_mode="floor"), i.fmod(j), i / j
unit.erfinv(), (-unit / 50).erfinv()
i << idx, i >> idx, u8 >> 3, i8 << 2, i32 << 40, i32 >> 40    u8 + 200, u8 - 255, i8 * i8, u8 > 99, m + m2, m * m2
half * 1e-5 * 1e5, half / 70000 * 70000, half + s, half + brain, i32 + one, s + double.sum(), i * s.double()
a.round(decimals=1), (ties / 2).round()    odd.nan_to_num(1, 2, 3)    a.clamp(b, pos), i.clamp(max=2), i.clamp(0.5)
T.maximum(ties, ties.flip(1)), T.min(ties, ties.flip(0))    ties.clamp(0, 2)    T.isin(i, labels)
a.lerp(b, 0.2), a.lerp(b, 0.9), a.lerp(b, unit), a.lerp(v, s)    a.addcmul(b, v, value=0.5), a.addcdiv(b, pos, value=-2)
T.where(m, a, v), a.where(m, s), T.where(m, 1, 0), T.where(m, 1.0, i), T.where(m)    a.masked_fill(m[0], s)
T.allclose(a, a + 1e-9), T.allclose(a, b), T.isclose(odd, odd), T.isclose(odd, odd, equal_nan=True), T.equal(a, a)
np.float32(2) * a, a + np.int64(1), a * np.ones(5, "f4").sum()    (2 ** T.arange(30)).log2().floor()
(10 ** T.arange(8)).log10().floor()    a.view(T.int32), a.view(T.int32).view(T.float32)
d.sum((0, 2)), d.mean((-1, 1), True), d.sum(axis=1, keepdims=True), d.amax((0, 3)), d.sum(())    a.prod(), ties.prod(1)
ties.cumprod(1), a.cumprod(0), idx.cumprod(1)    ties.max(), ties.amin(1), ties.max(1), ties.min(0)
odd.max(1), odd.detach().amin(1), odd.argmin(1), odd.sort(stable=True)    ties.std(1), ties.var(1, False), a.var(False)
T.var_mean(c, 1), T.std_mean(c, (0, 2), keepdim=True)    a.norm(3, 1), a.norm(inf), a.norm(-inf, 0), ties.norm(0)
(a * 0).norm(1), c.norm(dim=(1, 2)), pos.norm(0.5)    (a * 1000).logsumexp((0, 1)), odd.detach().logsumexp(1)
a.topk(2), a.topk(3, 0, largest=False), a.topk(0), s.topk(1), a.argsort(0, descending=True)    c.diff(), c.diff(2, 1)
half.softmax(1, dtype=T.float32), a.masked_fill(m & m2, -inf).softmax(1)
c.view(-1, 5), c.view(3, 10).T.reshape(5, 6), c.flatten(1), c.view_as(c.T.T), d.unflatten(1, (2, -1))
d.permute(3, 0, -2, 1), d.swapdims(0, 2), d.movedim(1, -1), d.movedim((0, 1), (2, 0)), d.mT, T.permute(c, (2, 0, 1))
col.squeeze(1), col.squeeze(0), col[None].squeeze((0, 2)), col.expand(-1, 4), col.expand_as(c)
T.broadcast_tensors(col, v)
a.tile(2), a.tile((2, 1, 2)), a.repeat_interleave(3, 0), a.repeat_interleave(labels, 0), a.repeat(0, 1)
T.cat([a, T.tensor([]), b, a, w, v[None]]), T.hstack([a, col]), T.vstack([v, a]), T.stack([s, s * 2])
c.split([1, 0, 4], 2), c.split(2, 2)[1], c.chunk(4, -1), T.split(w, 3), list(a), T.meshgrid(v, col[:, 0], indexing="xy")
d.flip(1, 3), T.flip(a, [0]), d.roll((1, -7), (1, 3)), a.roll(0, 0), c.tril(-1), c.triu(-1), m.tril()
F.pad(c, (2, -1, 0, 1)), F.pad(c, (-1, -2)), F.pad(a, (1, 1), value=-inf), F.pad(c, ())
F.pad(d, (2, 3, 1, 0), "reflect")    F.pad(d, (0, 6, 1, 2), "replicate")    F.pad(c, (2, 5), "circular")
a.diagonal(), d.diagonal(1, 3, 1), a.diagonal(-1), a.diagonal(9), v.diag(), v.diag(-2), a.diag(2), T.diag_embed(a, 1)
a.trace()
w.unfold(0, 3, 2), w.unfold(0, 2, 2), a.unfold(1, 5, 1), w.unfold(0, 2, 3)    d.view(4, 10, 3).unfold(1, 5, 2)
w.view(-1).unfold(0, 7, 3), w.view(-1).unfold(0, 5, 9), s.unfold(0, 1, 1)    c.sum_to_size(3, 1)
a.narrow(1, 1, 3), a.narrow(0, -2, 2), a.narrow(1, one, 3), a.narrow(1, -2 * one, 2), a.select(1, -2)
a.is_contiguous(), a.T.is_contiguous(), a[1:].is_contiguous(), a[:, :1].is_contiguous(), d[:, 1, ::2].stride()
d[1], d[-1, 2], d[..., 1], d[:, None, 1:3], d[1, ..., None, ::3], d[5:], d[()], d[:, -9:9, 2:1], a[one:], a[np.int64(1)]
a[rows], a[:, rows], a[rows, rows], a[idx], a[[-1, 0]], a[[]], a[one], a[one, -one], a[one[None]], a[:, [[-1]]]
d[:, rows, rows], d[[0, 1], :, [2, 0]], d[0, :, rows], d[:, rows[:, None], :, labels], d[[1], 1:, None, [0, 2]]
c[:, m], a[m[:, 0]], a[:, m[0]], c[[1], m], a[[True, False, True]], a[True], a[False], s[s > 0], a[np.array([1, 1])]
a.gather(0, idx), a.gather(1, idx[:2, :4]), v.gather(0, one), a.take(-idx), a.take_along_dim(idx[:, :1], 1)
a.index_select(1, rows), a.index_select(0, one), a.masked_select(m[0]), m.nonzero(as_tuple=True), a.masked_scatter(m, w)
a.scatter(1, labels[:, None], col), a.scatter(0, idx[:1, :3], 2.0), a.scatter_add(0, idx, b)
a.scatter_add(1, idx[:2], w[:2])
w.index_add(0, rows[:3], a, alpha=2), w.index_copy(0, labels, a), a.index_copy(1, one[None], col)
a.index_fill(1, rows, 9)
a.index_put((rows, rows), v[:4], accumulate=True), i.scatter_add(0, idx, j), half.index_add(0, rows[:3], half)
F.one_hot(idx), F.one_hot(labels, 7), F.embedding(idx, w), F.embedding(rows, w, padding_idx=2), F.embedding(one, w)
y = a * 1; y[0] = v; y[:, 1] = s; y[1:, ::2] = col[1:]; y    y = a * 1; y[m] = s; y[:, m[0]] = 2; y[m[:, 0]] = v; y
y = a * 1; y[m] = b[m]; y    y = w * 1; y[labels] = a; y[[0, 1], [1, 2]] = v[:2]; y[one] = v; y[[5]] = v2; y
y = d * 1; y[[0, 1], :, [2, 0]] = w[:4]; y    y = w * 1; y[labels] += a; y[1:4] *= b; y[0, 0] -= 1; y
y = T.zeros(3, 5); y[1] = v; y[:, 2] += col[:, 0]; y[0] = T.ones(1, 1, 5); y
y = i.clone(); y[0] = 2.7; y[1] = v.detach(); y
y = a * 1; z = y[1]; y.mul_(3); z    y = a * 1; y.T[1:3].add_(s); y.view(-1)[::4].mul_(2); y
y = a * 1; z = y.chunk(2, 1); z[0].sum() * z[1], y    y = a * 1; y.diagonal().zero_(); y.narrow(1, one, 1).copy_(col); y
y = a * 1; y.add_(b).mul_(2).sub_(1).div_(3).clamp_(-1, 1).neg_().exp_(); y    y = a * 1; y.fill_(s); y
y = a * 1; y.masked_fill_(m, 0).addcmul_(a, b).lerp_(b, 0.3).tril_(); y    y = a * 1; y.copy_(v); y
y = w * 1; y.index_add_(0, labels, a); y.scatter_(0, idx[:1], b[:1]); y.index_copy_(0, one[None], v[None]); y
y = a * 1; z = y[0]; y.unsqueeze_(0); y.transpose_(1, 2); y.mul_(2); y, z    y = w * 1; y.unfold(0, 2, 3).mul_(2); y
y = i.clone(); y //= 2; y %= 5; y <<= 1; y |= 1; y ^= j; y &= 30; y **= 2; y    y = half * 1; y += a; y.gt_(0)
a @ w.T, v @ v2, a @ v, v @ w.T, c @ w.T, c @ v, v @ c.mT    d @ d.mT, d @ c[:1].mT, a @ d.mT, d[:, :1] @ d[:1].mT
empty.T @ empty, empty @ v, col @ col.T, i @ j.T
T.bmm(c, c.mT), T.mm(a, b.T), a.mv(v), v.dot(v2), T.outer(v, col[:, 0])
T.addmm(col, a, w.T, beta=0.5, alpha=2), T.baddbmm(col, c, c.mT), T.tensordot(d, a), T.tensordot(c, d, ([0, 2], [0, 3]))
F.linear(c, w, w[:, 0]), F.linear(v, w), F.linear(a, v), F.linear(empty, w, w[:, 1])    F.linear(half, half, half[:, 0])
T.einsum("ij,kj->ik", a, w), T.einsum("ij,kj", a, w), T.einsum("ij->j", a), T.einsum("ji", a), T.einsum("i,i", v, v2)
T.einsum("bhqe,bhke->bhqk", q, k), T.einsum("...ij,...kj->...ki", d, a), T.einsum("ii->i", w[:5]), T.einsum("ii", w[:5])
T.einsum("ij,kj,kl->li", a, w, w), T.einsum("ij,ij->i", a, col), T.einsum("i,j->ij", [v, v2]), T.einsum(",i->", s, v)
T.einsum("ij->i", m), T.einsum("ij,kl->", u8, u8)    u8.sum_to_size(5), a.gather(0, rows[:0])
a.add(i * 10**7, alpha=1000), a.addcmul(i * 10**5, i * 10**5), a.addcdiv(i * 10**7, b, value=1000)
i.addcmul(i, j, value=1.5), i.index_add(0, rows[:3], j, alpha=1.5), T.addmm(i[:, :3], i, j.T, alpha=1.5, beta=2.5)
T.arange(2**24, 2**24 + 3, 1.0, dtype=T.int64), T.arange(-0.9, 2.1, 2.0, dtype=T.int8), T.linspace(0, inf, 1)
T.linspace(4.3, 2**24 + 1, 5, dtype=T.int64), T.logspace(0, 9, 10, dtype=T.int64), T.tensor([brain[0, 0].detach()])
T.tensor([89.0, -89.0]).sinh(), T.tensor([89.0]).cosh(), T.tensor([0.996, -0.99999, 0.9999999]).erfinv()
1 / (T.tensor([-0.0, 0.0, -1.0]) // T.tensor([2.0, 2.0, -2.0])), 1 / F.pad(s[None], (1, 0), value=-0.0)
F.pad(c, (-1, 2), "circular"), F.pad(d, (2, -3, -1, 1), "circular")    a.index_fill(0, rows, s)
T.tensor([1e-20, -1e30, 3e38, -0.0]).asinh(), T.tensor([1.0, 1.000001, 1e30, -1e30]).acosh()
a.copysign(-0.0), a.copysign(b * 0), i.copysign(j), s.copysign(v), (a * 0).signbit(), (a * 1).copysign_(b)
T.greater(a, b), a.less_equal(0), T.not_equal(i, j), a.absolute().negative(), T.arctan2(a, b), (a * 1).fix_()
a.diff(0, 0, b, b), a.tril(2**40), a.triu(-(2**40)), i.clamp(max=2**40), a[[np.array([0, 1]), np.array([1, 2])]]
""")

NETWORKS = table("""
F.relu(x)    F.relu6(x * 5)    F.leaky_relu(x, 0.2)    F.elu(x, 0.5)    F.gelu(x)    F.gelu(x, approximate="tanh")
F.silu(x)    F.mish(x)    F.softplus(x * 20), F.softplus(x, 2, 1)    F.logsigmoid(x * 30)    F.hardtanh(x)
F.hardsigmoid(x * 3)    F.hardswish(x * 3)    F.softmax(x, -1), F.log_softmax(x, dim=-1)    F.dropout(x, 0.3, False)
F.celu(x, 0.5)    F.selu(x)    F.softsign(x)
F.layer_norm(x, (5,))    F.rms_norm(x * v, (5,), eps=1e-3)    F.normalize(x, dim=-1)    F.mse_loss(x, x.detach() * 2)
""")

NETWORK_EXAMPLES = table("""
F.relu(ties), F.leaky_relu(ties), F.softplus(ties), F.logsigmoid(ties), F.hardtanh(ties), F.glu(d, 1)
y = a * 1; F.relu(y, inplace=True); y    y = a * 1; F.leaky_relu(y, inplace=True); y
F.dropout(a, 1.0), F.dropout(a, 0.0)
F.layer_norm(c, (5,), v, v2, 1e-3)    F.layer_norm(d, [3, 5], a)    F.rms_norm(c, (5,), v)    F.cosine_similarity(a, v)
F.group_norm(d, 2, v[:4], v2[:4]), F.group_norm(c, 1)    F.batch_norm(a, None, None, v, v2, True)
r = T.zeros(4), T.ones(4); F.batch_norm(d, *r, v[:4], v2[:4], True, 0.3), r
F.batch_norm(c, col.detach()[:, 0], pos.detach()[:, 0], v[:3], v2[:3])
F.cross_entropy(a, labels), F.cross_entropy(a, labels, reduction="none"), F.cross_entropy(v, one, reduction="none")
F.cross_entropy(a, labels, ignore_index=0), F.cross_entropy(a, labels - 100 * (labels == 0), reduction="sum")
F.cross_entropy(a, labels, pos.detach()[0], ignore_index=2, label_smoothing=0.2)    F.cross_entropy(half, labels)
F.cross_entropy(d, idx.expand(2, 3, 5), pos.detach()[0, :4]), F.cross_entropy(a, labels, label_smoothing=0.1)
F.cross_entropy(a, unit), F.cross_entropy(a, unit, pos.detach()[0], label_smoothing=0.3), F.cross_entropy(v, unit[0])
F.cross_entropy(a * 0 + 1e8, labels)
F.cross_entropy(empty, labels[:0]), F.cross_entropy(a, labels * 0, ignore_index=0)
F.cross_entropy(a.masked_fill(T.arange(5) == 1, -inf), labels)
F.nll_loss(a, labels), F.nll_loss(a, labels, pos.detach()[0], ignore_index=4), F.nll_loss(c, idx[:2], reduction="none")
F.mse_loss(a, b, reduction="none"), F.l1_loss(a, b), F.l1_loss(a, v, reduction="sum")
F.smooth_l1_loss(a, b, beta=0.5), F.huber_loss(a, b, delta=2.0)    F.binary_cross_entropy(unit, m.float(), pos.detach())
F.binary_cross_entropy_with_logits(a * 50, unit), F.binary_cross_entropy_with_logits(ties, unit, reduction="none")
F.binary_cross_entropy_with_logits(a, unit, pos.detach(), pos_weight=pos.detach()[0])
F.kl_div(a, unit, reduction="batchmean"), F.kl_div(a, b, reduction="sum", log_target=True)
""")

WRONG = table("""
a + w    a + "text"    a @ b    a @ s    a @ i.T    T.bmm(c, d)    T.mm(c, a)    m - m2    -m    a & b    i ** -1
i // 0
a.sum(2)    a.sum((0, 0))    i.mean()    i.var()    empty.max()    empty.max(0)    empty.argmax()    a.topk(6)
a.softmax(2)
a.view(4, 4)    a.view(-1, -1)    empty.view(0, -1)    a.reshape(2, -1)    a.view(1.5, 10)    a.permute(0)
a.permute(0, 0)
a.permute(0, 2)    a.transpose(0, 2)    c.t()    a.expand(3, 6)    a.expand(5)    v.expand(-1, 5)    a.unsqueeze(3)
a.flatten(1, 0)    a.repeat(2)    a.split([1, 1])    a.split(0)    a.chunk(0)    a.narrow(1, 3, 3)    a.narrow(1, 6, 0)
T.cat([])    T.cat([a, col])    T.cat([a, v])    T.cat(a)    T.cat([a, 1])    T.stack([a, w])    T.stack([])    v.tril()
a.flip(0, 0)    a.roll((1, 2), 0)    F.pad(a, (1,))    F.pad(c, (5, 0), "reflect")    a.unfold(1, 6, 1)    a.size(2)
a[3]    a[0, -6]    a[0, 0, 0]    s[0]    a[::-1]    a[::0]    a[1.0]    a[v]    a[m[0]]    a[labels]
a[[0, 1], [0, 1, 2]]
a[labels[0]]    empty[[0]]    a[0] = w; a    a[m] = v[:2]; a    a[[0, 3]] = 1; a    a.gather(1, rows)
a.gather(0, labels[None])
a.gather(1, a)    a.index_select(0, labels)    a.index_select(0, idx)    a.scatter(0, idx, i)    a.index_add(0, rows, b)
F.embedding(labels, a)    F.embedding(-rows, w)    F.embedding(v, w)    F.one_hot(labels, 3)    a.masked_fill(i, 0)
T.where(a, a, b)    a.clamp()    v.add_(a)    i.add_(a)    i.div_(2)    a.copy_(w)    a.fill_(v)
col.expand(3, 5).add_(1)
a.item()    bool(a)    float(a)    len(s)    list(s)    range(s)    f"{a:.2f}"    i.requires_grad_()    a.backward()
a.requires_grad_().backward()    a.requires_grad_().add_(1)    a.requires_grad_()[0].zero_()    a.grad = w; a
y = a.requires_grad_() * 2; y.requires_grad = False; y    y = a.requires_grad_().exp().sum(); y.backward(); y.backward()
T.autograd.grad(a.requires_grad_().sum(), b.requires_grad_())    T.tensor([[1], [2, 3]])    T.tensor("text")
T.zeros(-1)
T.zeros(2.0)    T.zeros(2, dtype="float32")    T.arange(0, 5, 0)    T.arange(5, 0)    T.randint(3, 3, (2,))
T.exp(1.0)
T.rand(2, dtype=T.int64)    T.multinomial(pos, 6)    T.multinomial(c, 1)    T.einsum("ij,jk", a, b)    T.einsum("i", a)
T.einsum("ij->k", a)    F.linear(a, a.T)    F.layer_norm(a, (3,))    F.layer_norm(a, (5,), col)    F.dropout(a, 2.0)
F.gelu(a, approximate="fast")    F.cross_entropy(a, rows)    F.cross_entropy(a, labels + 1)
F.cross_entropy(a, -labels)
F.cross_entropy(a, v[:3])    F.cross_entropy(a, labels, reduction="all")    F.binary_cross_entropy_with_logits(a, v)
F.batch_norm(v[None], None, None, training=True)    F.group_norm(d, 3)    F.scaled_dot_product_attention(q, val, val)
a.diff(-1)    a.movedim((), (0, 1))    T.tensordot(a, b, -1)
i.add(j, alpha=np.float32(0.5))    T.isclose(a, b, rtol=-1)    a.normal_(0, nan)    a.uniform_(0, inf)
T.cat([a, None])    F.kl_div(i, unit)    F.batch_norm(i, v, v * v)
""")


def sweep(reference, device, snippet, kinds):
    if device != "numpy":
        kinds = [kinds[zlib.crc32(snippet.encode()) % len(kinds)]]
    compared = [check(reference, snippet, 2 if device == "numpy" and kind in SHAPES else 1, x=kind) for kind in kinds]
    compared.append(check(reference, snippet, 2 if device == "numpy" else 1, x="a"))
    assert any(compared) or check(reference, snippet, x="i"), "it raises for every input"


@pytest.mark.parametrize("snippet", ELEMENTWISE)
def test_elementwise(reference, device, snippet):
    sweep(reference, device, snippet, SHAPES + DTYPES)
    check(reference, snippet, order=0, x="odd")


@pytest.mark.parametrize("snippet", ANY_INPUT)
def test_any_input(reference, device, snippet):
    sweep(reference, device, snippet, SHAPES + DTYPES)


@pytest.mark.parametrize("snippet", NETWORKS)
def test_network_function(reference, device, snippet):
    sweep(reference, device, snippet, [*SHAPES, "half", "brain"])


@pytest.mark.parametrize("snippet", EXAMPLES + NETWORK_EXAMPLES)
def test_example(reference, device, snippet):
    assert check(reference, snippet, 2 if device == "numpy" else 1), f"{reference.name} raises"


@pytest.mark.parametrize("part", range(4))
def test_float64_has_all_its_digits(torch, device, part):
    if not lg.device(device)._backend.has_float64:
        pytest.skip("this device computes float64 in float32")
    snippets = (ELEMENTWISE + ANY_INPUT + NETWORKS + EXAMPLES + NETWORK_EXAMPLES)[part::4]
    # PyTorch's gradient of hardsigmoid has a float32 constant, and only it can view float64 as int32.
    snippets = [each for each in snippets if "hardsigmoid" not in each and "view(T.int32)" not in each]
    assert sum(check_float64(torch, snippet, x="a") for snippet in snippets) > 0.8 * len(snippets)
    for snippet in ELEMENTWISE[part::4]:
        check_float64(torch, snippet, order=0, x="odd")


@pytest.mark.parametrize("snippet", WRONG)
def test_wrong_call(reference, device, snippet):
    assert not check(reference, snippet, order=0), f"{reference.name} does not raise"


@pytest.mark.parametrize("snippet", ["ties.norm(-1, 1)", "(odd * 1).div(odd, rounding_mode='trunc')"])
def test_first_derivatives_at_singular_points(torch, snippet):
    assert check(torch, snippet)
