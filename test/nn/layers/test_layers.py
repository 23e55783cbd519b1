"""Each layer beside PyTorch's: the same state, results and gradients, in training and then in evaluation."""

import copy

import numpy as np
import pytest
from support.reference import Reference

import lazygrad as lg
from lazygrad import nn

# "LAYER @ ARGUMENTS", where x(*shape) is a random leaf and T is the library.
ON_BOTH = """
Conv2d(2, 4, 3, stride=2, padding=1, padding_mode="reflect") @ x(2, 2, 5, 6)
BatchNorm2d(3) @ x(4, 3, 2, 5)
LSTM(3, 4) @ x(3, 2, 3), (x(1, 2, 4), x(1, 2, 4))
MultiheadAttention(8, 2, batch_first=True) @ *[x(2, 3, 8)] * 3, T.tensor([[0, 0, 1], [0, 1, 0]]) > 0
""".strip().splitlines()
OTHERS = """
Conv1d(4, 6, 2, padding="same", groups=2, padding_mode="circular") @ x(2, 4, 5)
Conv2d(2, 2, (1, 3), dilation=2, bias=False) @ x(2, 6, 7)
ConvTranspose1d(4, 2, 3, 2, 1, 1, 2) @ x(2, 4, 5)
ConvTranspose2d(2, 3, 3, 2, 1) @ x(1, 2, 3, 3), (1, 3, 6, 5)
BatchNorm1d(3, momentum=None) @ x(5, 3)
BatchNorm1d(3, affine=False, momentum=0.4) @ x(5, 3, 2)
BatchNorm2d(3, track_running_stats=False, bias=False) @ x(2, 3, 2, 2)
GroupNorm(2, 6) @ x(2, 6, 5)
GroupNorm(3, 3) @ x(2, 3, 5)
InstanceNorm2d(3, affine=True) @ x(3, 4, 2)
InstanceNorm1d(3) @ x(2, 3, 4)
InstanceNorm3d(3, affine=True) @ x(3, 4, 2, 2)
BatchNorm3d(3) @ x(2, 3, 2, 3, 2)
Conv3d(2, 4, (2, 3, 1), padding=1, padding_mode="replicate") @ x(2, 2, 3, 4, 3)
ConvTranspose3d(2, 3, 3, 2, 1) @ x(1, 2, 2, 3, 3), (4, 6, 5)
MaxPool3d(2, return_indices=False) @ x(2, 4, 5, 4)
AvgPool3d(2, 1, 1, count_include_pad=False) @ x(2, 3, 4, 5)
AdaptiveAvgPool3d((1, None, 2)) @ x(2, 3, 4, 5)
AdaptiveMaxPool3d(2) @ x(2, 3, 4, 5)
MaxUnpool2d(2) @ *T.nn.functional.max_pool2d(x(1, 2, 5, 4), 2, return_indices=True), (5, 4)
Fold((4, 5), 2, padding=1, stride=2) @ x(2, 8, 9)
Dropout3d(1.0) @ x(3, 2, 2, 2)
RNN(3, 4, 2, "relu", bidirectional=True) @ x(4, 2, 3)
RNN(3, 4, bias=False, batch_first=True) @ x(2, 5, 3), x(1, 2, 4)
GRU(3, 4, 2, batch_first=True, bidirectional=True) @ x(2, 3, 3), x(4, 2, 4)
GRU(3, 4, 2, dropout=1.0, batch_first=True) @ x(5, 3), x(2, 4)
LSTM(3, 5, 2, bidirectional=True, proj_size=2) @ x(3, 2, 3), (x(4, 2, 2), x(4, 2, 5))
LSTM(3, 4, 2, bias=False) @ x(1, 3)
LSTM(3, 4) @ x(2, 0, 3)
LSTM(3, 4, 2, bidirectional=True) @ pack(x(5, 3, 3), [2, 4, 1], False, False), (x(4, 3, 4), x(4, 3, 4))
GRU(3, 4) @ pack(x(2, 3, 3), [3, 2], True)
RNNCell(3, 4, nonlinearity="relu") @ x(2, 3), x(2, 4)
GRUCell(3, 4, bias=False) @ x(3)
LSTMCell(3, 4) @ x(2, 3), (x(2, 4), x(2, 4))
CELU(0.5) @ x(9)
SELU(True) @ x(9) * 2
Softsign() @ x(9)
RMSNorm((2, 5)) @ x(3, 2, 5)
MaxPool1d(3, 2, 1, 2, True, True) @ x(2, 9)
MaxPool2d(2) @ x(2, 5, 4)
AvgPool1d(3, 2, 1, True, False) @ x(2, 8)
AvgPool2d(2, divisor_override=3) @ x(2, 4, 5)
AdaptiveAvgPool1d(3) @ x(2, 7)
AdaptiveAvgPool2d((1, None)) @ x(2, 3, 4)
AdaptiveMaxPool1d(3, True) @ x(2, 7)
AdaptiveMaxPool2d(1) @ x(2, 3, 4)
Upsample(scale_factor=2, mode="bilinear", align_corners=True) @ x(1, 2, 3, 4)
Unfold(2, padding=1) @ x(1, 2, 3, 4)
PixelShuffle(2) @ x(4, 2, 3)
PixelUnshuffle(2) @ x(1, 2, 4)
ZeroPad2d((1, 0, 2, -1)) @ x(2, 3, 4)
ReflectionPad2d(2) @ x(2, 3, 4)
ReplicationPad2d(1) @ x(2, 3, 4)
Flatten() @ x(2, 3, 4)
Unflatten(1, (2, -1)) @ x(2, 6)
Identity(4, unused=True) @ x(2)
PReLU(3) @ x(2, 3, 4)
ReLU(True) @ x(9) * 2
LeakyReLU(0.2, True) @ x(9) * 2
Softplus(2, 1) @ x(9)
Softmax(0) @ x(3, 2)
LogSoftmax(1) @ x(3, 2)
Dropout1d(1.0) @ x(3, 2)
Dropout2d(1.0) @ x(3, 2, 2, 2)
NLLLoss(T.tensor([1.0, 2, 3]), ignore_index=0) @ x(3, 3), T.tensor([0, 2, 1])
CrossEntropyLoss(T.tensor([1.0, 2, 3]), label_smoothing=0.1) @ x(3, 3), T.tensor([0, 2, 1])
MSELoss(reduction="sum") @ x(4), x(4)
L1Loss() @ x(4), x(4)
SmoothL1Loss(beta=0.5) @ x(4), x(4)
HuberLoss("none", 0.5) @ x(4), x(4)
BCELoss(T.tensor([1.0, 2])) @ x(3, 2).sigmoid(), x(3, 2).sigmoid().detach()
BCEWithLogitsLoss(pos_weight=T.tensor([1.0, 2])) @ x(3, 2), x(3, 2).sigmoid()
KLDivLoss(reduction="batchmean") @ x(3, 2), x(3, 2).softmax(1)
MultiheadAttention(8, 2, kdim=3, vdim=5, bias=False) @ x(4, 2, 8), x(6, 2, 3), x(6, 2, 5), None, True, x(4, 4, 6), False
MultiheadAttention(8, 4) @ x(4, 8), x(3, 8), x(3, 8), T.tensor([False, True, False])
MultiheadAttention(8, 2, dropout=1.0) @ x(4, 2, 8), x(3, 2, 8), x(3, 2, 8)
MultiheadAttention(8, 2) @ *[x(3, 2, 8)] * 3, None, False, T.ones(3, 3).triu(1) > 0, True, True
TransformerEncoderLayer(8, 2, 12, 0.0, "gelu", batch_first=True, norm_first=True) @ x(2, 3, 8)
Transformer(8, 2, 2, 1, 12, 0.0) @ x(4, 2, 8), x(3, 2, 8), None, Transformer.generate_square_subsequent_mask(3)
""".strip().splitlines()
PLAIN = ["ReLU6", "ELU", "SiLU", "Mish", "Hardtanh", "Hardsigmoid", "Hardswish", "Sigmoid", "LogSigmoid", "Tanh", "GLU"]


def tensors_in(result):
    if isinstance(result, tuple):
        return [tensor for part in result for tensor in tensors_in(part)]
    return [] if result is None else [result]


def outcome(library, case, state):
    rng, leaves = np.random.default_rng(0), []

    def x(*shape):
        leaves.append(library.tensor(rng.standard_normal(shape, np.float32), requires_grad=True))
        return leaves[-1]

    scope = {**vars(library.nn), "T": library, "x": x, "pack": library.nn.utils.rnn.pack_padded_sequence}
    layer = eval(case.split("@")[0], scope)
    if state is None:
        state = {name: t.numpy() + rng.random(t.shape) / 4 for name, t in layer.state_dict().items()}
        rng = np.random.default_rng(0)
    layer.load_state_dict({name: library.tensor(value) for name, value in state.items()})
    found = []
    for training in (True, True, False):
        results = layer.train(training)(*eval(f"[{case.split('@')[1]}]", scope))
        results = tensors_in(results)
        sum((y * x(*y.shape).detach()).sum() for y in results if y.requires_grad).backward()
        found += results
    found += [*layer.state_dict().values(), *(t.grad for t in (*leaves, *layer.parameters()) if t.grad is not None)]
    return state, list(layer.state_dict()), [t.detach().numpy() for t in found]


def compare(reference, case):
    state, their_names, theirs = reference.run(outcome, case, None)
    _, our_names, ours = outcome(lg, case, state)
    assert our_names == their_names
    for a, b in zip(ours, theirs, strict=True):
        assert a.shape == b.shape
        np.testing.assert_allclose(a, b, atol=5e-5, rtol=1e-4)


@pytest.mark.parametrize("case", ON_BOTH)
def test_on_each_backend(device, reference, case):
    compare(reference, case)


@pytest.mark.filterwarnings("ignore:enable_nested_tensor", "ignore:Using padding='same'")
@pytest.mark.parametrize("case", OTHERS + [f"{name}() @ x(3, 4) * 4" for name in PLAIN])
def test_layer(torch, case):
    compare(Reference(torch), case)


@pytest.mark.parametrize(
    "source",
    [
        "Conv2d(3, 4, 1, groups=2)",
        "Conv2d(3, 4, 1, 2, 'same')",
        "Conv2d(3, 4, 1, padding_mode='edge')",
        "ConvTranspose2d(3, 4, 1, padding_mode='reflect')",
        "ConvTranspose1d(1, 1, 3, 2)(T.ones(1, 3), [20])",
        "BatchNorm2d(3)(T.ones(2, 3))",
        "BatchNorm1d(3)(T.ones(1, 3))",
        "BatchNorm1d(3)(T.ones(2, 4))",
        "GroupNorm(2, 3)",
        "MultiheadAttention(8, 3)",
        "MultiheadAttention(4, 2)(T.ones(3, 4), T.ones(3, 4), T.ones(2, 4))",
        "MultiheadAttention(4, 2)(*[T.ones(3, 4)] * 3, attn_mask=T.ones(2, 3))",
        "MultiheadAttention(4, 2)(*[T.ones(3, 4)] * 3, is_causal=True)",
        "LSTM(3, 0)",
        "LSTM(3, 4.0)",
        "LSTM(3, 4, proj_size=4)",
        "GRU(3, 4, 2, dropout=2)",
        "RNN(3, 4, nonlinearity='gelu')",
        "LSTM(3, 4)(T.ones(2, 2, 4))",
        "LSTM(3, 4)(T.ones(0, 2, 3))",
        "LSTM(3, 4)(T.ones(3))",
        "LSTM(3, 4)(T.ones(2, 2, 3).long())",
        "LSTM(3, 4)(T.ones(2, 2, 3), (T.ones(1, 2, 4), T.ones(1, 1, 4)))",
        "GRU(3, 4, batch_first=True)(T.ones(2, 5, 3), T.ones(2, 1, 4))",
        "GRU(3, 4)(T.ones(2, 3), T.ones(1, 1, 4))",
        "GRUCell(3, 4)(T.ones(2, 3), T.ones(1, 4))",
        "LSTMCell(3, 4)(T.ones(2, 2, 3))",
        "BatchNorm3d(3)(T.ones(2, 3, 2, 2))",
        "ModuleDict({'a': 1})",
        "ModuleDict()['a']",
    ],
)
def test_errors(torch, source):
    with pytest.raises(Exception) as theirs:
        eval(source, {**vars(torch.nn), "T": torch})
    with pytest.raises(theirs.type):
        eval(source, {**vars(nn), "T": lg})


@pytest.mark.parametrize(
    "source", ["Conv2d(8, 64, 3, groups=2)", "ConvTranspose1d(64, 8, 5)", "Transformer(64, 2, 1, 1)", "LSTM(16, 32)"]
)
def test_first_weights_have_pytorchs_spread(torch, source):
    lg.manual_seed(0), torch.manual_seed(0)
    ours, theirs = (eval(source, dict(vars(library.nn))).state_dict() for library in (lg, torch))
    for name in (name for name in ours if ours[name].numel() > 1000):
        assert ours[name].std().item() == pytest.approx(theirs[name].std().item(), rel=0.06), name


@pytest.mark.parametrize("momentum", [0.1, None])
def test_batch_norm_keeps_its_statistics_under_jit(device, momentum):
    plain, jitted = (nn.BatchNorm1d(2, momentum=momentum) for _ in range(2))
    call = lg.jit(jitted)
    for step, training in enumerate([True, True, True, False, True]):
        batch = lg.tensor([[1.0, step], [3.0, -2.0 * step], [step, 1.0]])
        jitted.train(training)
        np.testing.assert_allclose(call(batch).numpy(), plain.train(training)(batch).detach().numpy(), atol=1e-5)
    assert jitted.num_batches_tracked.item() == 4
    np.testing.assert_allclose(jitted.running_var.numpy(), plain.running_var.numpy(), rtol=1e-6)


def test_batch_norm_does_not_hoard_batches_when_nothing_reads_its_statistics(device):
    layer = nn.BatchNorm1d(4)
    live = []
    for step in range(12):
        with lg.no_grad():
            layer(lg.tensor(np.full((4096, 4), step, np.float32))).sum().item()
        live.append(lg.stats().bytes_live)
    assert live[-1] < live[3] + 4096 * 4 * 4


def test_a_query_that_sees_no_key_gets_only_the_output_bias():
    layer, x = nn.MultiheadAttention(4, 2), lg.ones(3, 4)
    result, weights = layer(x, x, x, lg.ones(3, dtype=lg.bool))
    assert not result.any() and weights.isnan().all()


def test_dicts_and_lists_of_members():
    model = nn.ModuleDict({"b": nn.Linear(1, 1), "a": nn.ParameterList([lg.ones(1)]).append(lg.ones(2))})
    model.update([("c", nn.ParameterDict({"y": lg.ones(1), "x": lg.ones(1)}))])
    assert [name for name, _ in model.named_parameters()] == ["b.weight", "b.bias", "a.0", "a.1", "c.x", "c.y"]
    assert model.a is model["a"] and model.a[-1].shape == (2,) and model.c["x"].requires_grad
    assert model.get_parameter("c.x") is model.c.x
    with pytest.raises(AttributeError, match="buffers"):
        model.get_buffer("c.x")
    del model["b"]
    assert list(model) == ["a", "c"] and "b" not in model and len(list(model.parameters())) == 4


def test_forward_hooks():
    layer = nn.ReLU()
    call = lg.jit(layer)
    assert call(lg.tensor(-2.0)).item() == 0
    layer.register_forward_pre_hook(lambda module, args: -args[0])
    with layer.register_forward_hook(lambda module, args, result: result + 10 * args[0]):
        assert call(lg.tensor(-2.0)).item() == copy.deepcopy(layer)(lg.tensor(-2.0)).item() == 22
    assert call(lg.tensor(-2.0)).item() == 2


def test_truncated_and_orthogonal_fills():
    lg.manual_seed(0)
    cut = nn.init.trunc_normal_(nn.Parameter(lg.empty(50_000)), 1, 2, -1, 3).detach().numpy()
    assert -1 <= cut.min() < -0.99 and 2.99 < cut.max() <= 3 and cut.std() == pytest.approx(1.079, abs=0.01)
    wide = nn.init.trunc_normal_(lg.empty(200_000), std=0.02).numpy()
    assert wide.std() == pytest.approx(0.02, rel=0.01) and np.abs(wide).max() < 0.12
    rows = nn.init.orthogonal_(lg.empty(3, 2, 4), gain=2).flatten(1)
    np.testing.assert_allclose((rows @ rows.T).numpy(), 4 * np.eye(3), atol=1e-5)
