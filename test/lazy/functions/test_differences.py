"""The claims of docs/differences.md that no other test makes. Each snippet ends in something true."""

import ast
import math

import numpy as np
import pytest
from support.against_torch import table

import lazygrad as lg
import lazygrad.nn.functional as F
from lazygrad import nn
from lazygrad.utils.data import DataLoader

TRUE = table("""
lg.tensor(np.ones(1, np.int16)).dtype is (x.byte() + x.char()).dtype is lg.int32
(x.byte() % 256).tolist() == [1, 2, 3]    (x.long() // lg.tensor([0])).tolist() == [0, 0, 0]
x.half().masked_fill(x > 0, -1e9).isneginf().all()    x.view(lg.int32).zero_(); x.sum() == 6
lg.device("cpu") == "cpu" and lg.device("cpu").type == "numpy"
lg.Tensor(3).item() == 3 and lg.Tensor([1, 2]).dtype is lg.int64    lg.tensor([x[:1], x[1:2]]).shape == (2, 1)
(square.T + 1).is_contiguous()    square.T.view(4)[1] = 9; square[1, 0] == 9
x[[0, 0]] = lg.tensor([7.0, 8.0]); x[0] == 8 and x.scatter(0, lg.tensor([1, 1]), x)[1] == 2
lg.ones(99).sort().indices.tolist() == list(range(99))    x.topk(2, sorted=False).values.tolist() == [3, 2]
not lg.no_grad(lambda: leaf[:1])().requires_grad
y = leaf * 2; y.retain_grad(); y.sum().backward(inputs=leaf); y.grad is None
y = Same.apply(leaf); y.add_(1); leaf.tolist() == [1, 1]
lg.tensor([-1, math.nan, 2]).expand(20, 3).multinomial(1).eq(2).all()
lg.tensor([-1.0, 2]).bernoulli().tolist() == [0, 1]
F.binary_cross_entropy(x, x).shape == ()    (x * 1e20).std().isinf()
F.max_pool1d(lg.full((1, 3), math.nan), 3, return_indices=True)[1].item() == 0
next(iter(DataLoader([1, 2], 2, num_workers=2, prefetch_factor=4, persistent_workers=True))).device == x.device
""")

READING = table("""
x.nonzero()    x.unique()    x.long().bincount()    x[x > 1]    x.masked_select(x > 1)    x.masked_scatter(x > 1, x)
x.__setitem__(x > 1, x[:2])    x.repeat_interleave(x.long())    F.one_hot(x.long())    x[: x[0].long()]
""")

NOT_READING = table("""
x.__setitem__(x > 1, 0)    x[x.long() - 1]    x.narrow(0, x[0].long(), 2)    x.multinomial(1)
""")

RAISING = table("""
x.expand(2, 3).add_(1)    x.unfold(0, 2, 1).zero_()    x.view(lg.float16)    lg.device("cpu").__enter__
lg.Tensor(2, 3)    lg.add(x, x, out=x)    lg.zeros(2, layout=None)    lg.zeros(2, names=None)    F.mse_loss(x, x, True)
F.l1_loss(x, x, reduce=False)    F.mse_loss(x, x, weight=x)    F.embedding(x.long(), square, max_norm=1)
x.quantile(0.5, interpolation="lower")    lg.diag_embed(x, dim1=0)    lg.searchsorted(x, x, sorter=None)
lg.cdist(square, square, compute_mode=None)    x.scatter(0, x.long() - 1, x, reduce="multiply")    square.norm("nuc")
x.half(memory_format=None)    F.avg_pool1d(square.long(), 1)    F.interpolate(square.byte()[None], 3, mode="linear")
nn.MultiheadAttention(2, 1, add_bias_kv=True)    nn.MultiheadAttention(2, 1, add_zero_attn=True)
nn.InstanceNorm2d(2, track_running_stats=True)    nn.ReLU().load_state_dict({}, assign=True)
nn.ReLU().register_forward_hook(print, prepend=True)
lg.optim.lr_scheduler.StepLR(lg.optim.SGD([leaf], 0.1), 1).step(3)
""")


class Same(lg.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)


def run(snippet):
    scope = {"lg": lg, "F": F, "nn": nn, "np": np, "math": math, "DataLoader": DataLoader, "Same": Same}
    scope |= {"x": lg.tensor([1.0, 2, 3]), "square": lg.eye(2), "leaf": lg.ones(2, requires_grad=True)}
    *statements, last = ast.parse(snippet).body
    exec(compile(ast.Module(statements, []), snippet, "exec"), scope)
    return eval(compile(ast.Expression(last.value), snippet, "eval"), scope)


@pytest.mark.parametrize("snippet", TRUE)
def test_it_holds(device, snippet):
    assert run(snippet)


@pytest.mark.parametrize("snippet", READING)
def test_a_shape_that_depends_on_values_raises_under_jit(snippet):
    with pytest.raises(RuntimeError, match="under jit read"):
        lg.jit(lambda: run(snippet))()


@pytest.mark.parametrize("snippet", NOT_READING)
def test_it_reads_nothing(snippet):
    def replayed_and_plain(wrap):
        lg.manual_seed(0)
        x = lg.tensor([1.0, 2, 3])
        return str(wrap(lambda: (eval(snippet, {"x": x}), x))())

    assert replayed_and_plain(lg.jit) == replayed_and_plain(lambda function: function)


@pytest.mark.parametrize("snippet", RAISING)
def test_what_is_not_supported_raises(snippet):
    with pytest.raises(AttributeError if "__enter__" in snippet else (TypeError, RuntimeError)):
        run(snippet)


def test_a_query_that_sees_no_key_gives_zeros_and_nan_weights():
    x, hidden = lg.ones(1, 2), lg.ones(1, 1, dtype=lg.bool)
    result, weights = nn.MultiheadAttention(2, 1, bias=False)(x, x, x, attn_mask=hidden)
    assert result.tolist() == [[0, 0]] and weights.isnan().all()


def test_an_encoder_computes_padded_positions_in_evaluation():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), 1).eval()
    with lg.no_grad():
        result = encoder(lg.arange(8.0).view(1, 2, 4), src_key_padding_mask=lg.tensor([[False, True]]))
    assert result[0, 1].norm().item() == pytest.approx(2, rel=1e-2)  # which its last layer norm gives


def test_a_checkpoint_updates_running_statistics_twice():
    norm = nn.BatchNorm1d(1, momentum=0.5)
    lg.utils.checkpoint.checkpoint(norm, lg.tensor([[3.0], [5]])).sum().backward()
    assert norm.running_mean.item() == 3


def test_like_pytorch_a_checkpoint_rewinds_only_the_default_generator(torch):
    import torch.utils.checkpoint

    def repeats_its_draws(library, generator):
        x = library.ones(4, requires_grad=True)
        y = library.utils.checkpoint.checkpoint(
            lambda x: x * library.rand(4, generator=generator), x, use_reentrant=False
        )
        y.sum().backward()
        return x.grad.equal(y)

    for library in (lg, torch):
        assert repeats_its_draws(library, None) and not repeats_its_draws(library, library.Generator().manual_seed(0))
