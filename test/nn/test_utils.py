"""`nn.utils` against PyTorch."""

import copy
import pickle

import numpy as np
import pytest
from support.against_torch import check, table

import lazygrad as lg

SEQUENCES = table("""
R.pad_sequence([a, w, a[:0]]), R.pad_sequence([v, v[:2]], True, -1, "left"), R.pad_sequence([rows, labels], True, 9.0)
p = R.pack_sequence([a, w, b[:1]], False); *p, *R.pad_packed_sequence(p, True, 2.0, 9)
p = R.pack_padded_sequence(d, T.tensor([4, 2]), True); p[:2], R.pad_packed_sequence(p.to(T.float64))
""")
WRONG = table("""
R.pad_sequence([])    R.pad_sequence([a, col.T])    R.pad_sequence([a], padding_side="both")    R.pack_sequence([a, w])
R.pack_padded_sequence(c, [2, 1])    R.pack_padded_sequence(c, [2, 1, 0])
R.pad_packed_sequence(R.pack_sequence([a]), total_length=2)
""")


@pytest.mark.parametrize("snippet", SEQUENCES)
def test_sequences(torch, snippet):
    assert check(torch, f"R = T.nn.utils.rnn; {snippet}")


@pytest.mark.parametrize("snippet", WRONG)
def test_wrong_sequences(torch, snippet):
    assert not check(torch, f"R = T.nn.utils.rnn; {snippet}")


NORMS = table("""
U.weight_norm(layer)    U.weight_norm(layer, dim=1)    U.weight_norm(layer, dim=None)
U.weight_norm(layer, "bias", -1)
U.parametrizations.weight_norm(layer, dim=-2)    U.remove_weight_norm(U.weight_norm(layer))
U.parametrize.remove_parametrizations(U.parametrizations.weight_norm(layer), "weight")
U.parametrize.register_parametrization(layer, "weight", T.nn.Tanh())
U.parametrize.register_parametrization(U.parametrizations.weight_norm(layer), "weight", T.nn.Tanh())
U.parametrize.remove_parametrizations(U.parametrize.register_parametrization(layer, "bias", T.nn.Tanh()), "bias")
""")


@pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")
@pytest.mark.parametrize("change", NORMS)
def test_computed_weights_train_as_in_pytorch(torch, change):
    def trained(T, wrap):
        rng, layer = np.random.default_rng(0), T.nn.Conv1d(2, 3, 2)
        layer.load_state_dict({name: T.tensor(rng.normal(size=t.shape)) for name, t in layer.state_dict().items()})
        eval(change, {"T": T, "U": T.nn.utils, "layer": layer})
        optimizer = T.optim.SGD(layer.parameters(), lr=0.1)

        @wrap
        def step(x):
            optimizer.zero_grad()
            (layer(x) - 1).square().mean().backward()
            optimizer.step()

        for _ in range(4):
            step(T.tensor(rng.standard_normal((2, 2, 4), np.float32)))
        return layer.state_dict()

    theirs = trained(torch, lambda f: f)
    for ours in (trained(lg, lambda f: f), trained(lg, lg.jit)):
        assert list(ours) == list(theirs)
        for name in theirs:
            np.testing.assert_allclose(ours[name].numpy(), theirs[name].numpy(), atol=1e-5, strict=True)


@pytest.mark.parametrize("norm", [lg.nn.utils.weight_norm, lg.nn.utils.parametrizations.weight_norm])
def test_a_normed_weight_follows_copies_and_jit(norm):
    layer, x = lg.nn.Linear(2, 2, bias=False), lg.ones(2)
    call = lg.jit(layer)
    before = [call(x) for _ in range(2)][1]
    norm(layer)
    copies = [copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))]
    for factor in (2, 4, 8):
        next(layer.parameters()).data.mul_(2)
        assert lg.allclose(call(x), before * factor)
    assert all(lg.allclose(each(x), before) for each in copies)
    with pytest.raises(AttributeError, match="since it is computed"):
        layer.weight = lg.nn.Parameter(lg.ones(2, 2))
    with pytest.raises((RuntimeError, ValueError), match="weight"):
        lg.nn.utils.weight_norm(layer)


def test_a_packed_batch_goes_through_a_recurrent_layer_under_jit():
    rnn, layer = lg.nn.utils.rnn, lg.nn.GRU(2, 3, bidirectional=True)

    def encode(x, lengths):
        packed, state = layer(rnn.pack_padded_sequence(x, lengths, enforce_sorted=False))
        return *rnn.pad_packed_sequence(packed), state

    jitted = lg.jit(encode)
    for lengths in ([1, 3], [1, 3], [1, 3], [3, 2]):
        x = lg.randn(3, 2, 2)
        assert all(map(lg.allclose, jitted(x, lengths), encode(x, lengths)))


@pytest.mark.parametrize("change", [lambda model: lg.nn.quantize(model, "q8_0"), lg.nn.lora.add])
def test_a_model_with_a_normed_weight_is_refused_whole(change):
    model = lg.nn.Sequential(lg.nn.Linear(32, 32), lg.nn.utils.weight_norm(lg.nn.Linear(32, 32)))
    with pytest.raises(ValueError, match="of layer '1' first"):
        change(model)
    assert isinstance(model[0].weight, lg.nn.Parameter) and model[0].weight.requires_grad
