"""The model against transformers, and its Hugging Face folders."""

import json

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from support.language_models import from_hub, small_gpt2, transformers_module

import lazygrad as lg
from lazygrad.nn import functional as F
from lazygrad.nn.models import GPT2, GPT2Config

IDS = np.random.default_rng(1).integers(50, size=(2, 9))

# "The capital of France is", as transformers continues it: the five largest logits, and the greedy tokens.
PROMPT = [464, 3139, 286, 4881, 318]
TOP_LOGITS = {262: -100.25, 783: -100.8177, 257: -100.8557, 4881: -101.2103, 6342: -101.2145}
GREEDY = [262, 3139, 286, 262, 4141, 2066, 11, 290, 262, 3139, 286, 262, 4141, 2066, 318, 262]


def test_real_gpt2(device):
    model = from_hub(GPT2.from_pretrained)
    with lg.no_grad():
        logits = model(lg.tensor([PROMPT])).numpy()[0, -1]
    assert np.argsort(-logits)[:5].tolist() == list(TOP_LOGITS)
    np.testing.assert_allclose(logits[list(TOP_LOGITS)], list(TOP_LOGITS.values()), atol=2e-3, rtol=0)
    assert model.generate(lg.tensor([PROMPT]), max_new_tokens=16, temperature=0).tolist() == [PROMPT + GREEDY]


def five_losses(lib, parameters, logits_of):
    optimizer, losses = lib.optim.AdamW(parameters, lr=1e-2, weight_decay=0.1), []
    for _ in range(5):
        logits = logits_of(lib.tensor(IDS[:, :-1]))
        loss = lib.nn.functional.cross_entropy(logits.flatten(0, 1), lib.tensor(IDS[:, 1:]).flatten())
        optimizer.zero_grad()
        loss.backward()
        lib.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] - 0.5
    return losses


def our_five_losses():
    model = small_gpt2()
    return five_losses(lg, list(model.parameters()), model)


def test_five_adamw_steps_match_pytorch(device, torch, tmp_path):
    small_gpt2().save_pretrained(tmp_path)
    theirs = transformers_module().GPT2LMHeadModel.from_pretrained(tmp_path).train()
    expected = five_losses(torch, list(theirs.parameters()), lambda ids: theirs(ids).logits)
    assert our_five_losses() == pytest.approx(expected, abs=1e-4)


def test_five_adamw_steps_match_across_backends(adapter):
    expected = our_five_losses()
    lg.set_default_device("wgpu")
    assert our_five_losses() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("settings", [{}, {"tie_word_embeddings": False, "n_inner": 24, "activation_function": "gelu"}])
def test_transformers_sees_what_we_see(torch, tmp_path, settings):
    ours = small_gpt2(**settings)
    ours.save_pretrained(tmp_path)
    load = transformers_module().AutoModelForCausalLM.from_pretrained
    theirs, report = load(tmp_path, attn_implementation="eager", output_loading_info=True)
    assert not any(report.values())
    with torch.no_grad():
        expected = theirs(torch.tensor(IDS), output_hidden_states=True, output_attentions=True)
    seen = ours.inspect(lg.tensor(IDS))
    mine = [ours(lg.tensor(IDS)), seen.logits, *seen.hidden_states, *seen.attentions]
    other = [expected.logits, expected.logits, *expected.hidden_states, *expected.attentions]
    for a, b in zip(mine, other, strict=True):
        np.testing.assert_allclose(a.numpy(), b.numpy(), atol=1e-4)


def test_we_load_what_transformers_shards(torch, tmp_path):
    transformers = transformers_module()
    config = transformers.GPT2Config(vocab_size=50, n_positions=32, n_embd=16, n_layer=2, n_head=2)
    theirs = transformers.GPT2LMHeadModel(config).eval()
    theirs.save_pretrained(tmp_path, max_shard_size="10KB")
    shards = sorted(tmp_path.glob("*.safetensors"))
    assert len(shards) > 1
    logits = GPT2.from_pretrained(tmp_path)(lg.tensor(IDS))
    np.testing.assert_allclose(logits.numpy(), theirs(torch.tensor(IDS)).logits.detach().numpy(), atol=1e-5)
    shards[0].unlink()
    with pytest.raises(FileNotFoundError, match=shards[0].name):
        GPT2.from_pretrained(tmp_path)


@pytest.fixture
def folder(tmp_path):
    small_gpt2().save_pretrained(tmp_path)
    return tmp_path


def edit_weights(folder, change):
    path = folder / "model.safetensors"
    safetensors.numpy.save_file(change(safetensors.numpy.load(path.read_bytes())), path)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("storage", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_bare_names_masks_n_ctx_and_narrow_storage(folder, storage):
    mask = {"h.0.attn.bias": np.ones((1, 1, 32, 32), np.bool_)}
    edit_weights(folder, lambda old: mask | {k.removeprefix("transformer."): v.astype(storage) for k, v in old.items()})
    (folder / "config.json").write_text('{"n_layer": 2, "n_head": 2, "n_embd": 16, "n_ctx": 32, "vocab_size": 50}')
    loaded = GPT2.from_pretrained(folder)
    assert loaded.lm_head.weight is loaded.wte.weight and not loaded.training
    for got, wanted in zip(loaded.parameters(), small_gpt2().parameters(), strict=True):
        assert got.dtype is lg.float32 and got.requires_grad
        np.testing.assert_array_equal(got.numpy(), wanted.numpy().astype(storage).astype(np.float32))


@pytest.mark.parametrize("factor", [1, 2])
def test_a_stored_head_is_tied_only_if_it_equals_the_table(folder, factor):
    edit_weights(folder, lambda old: old | {"lm_head.weight": old["transformer.wte.weight"] * factor})
    loaded = GPT2.from_pretrained(folder)
    assert (loaded.lm_head.weight is loaded.wte.weight) == (factor == 1)
    np.testing.assert_array_equal(loaded.lm_head.weight.numpy(), loaded.wte.weight.numpy() * factor)


def test_loading_computes_nothing(device, folder):
    before = lg.stats().launches
    lg.realize(*GPT2.from_pretrained(folder, dtype=lg.float16).parameters())
    assert lg.stats().launches == before


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"n_layer": 3}, "lack h.2"),
        ({"n_layer": 1}, "no place for.*h.1"),
        ({"n_embd": 32}, r"wte.weight has shape \(50, 16\)"),
        ({"n_head": 3}, "not a multiple"),
        ({"n_head": "two"}, "config.json: n_head"),
        ({"n_layer": 10**15}, "lack h.2"),
        ({"vocab_size": 10**18}, "wte.weight has shape"),
        ({"n_positions": 10**12}, "wpe.weight has shape"),
        ({"n_inner": 10**12}, "c_fc.weight has shape"),
        ({"is_causal": False}, "is_causal"),
        ({"tie_word_embeddings": "false"}, "true or false"),
        ({"model_type": "llama"}, "llama"),
        ({"activation_function": "relu"}, "relu"),
        ({"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(folder, changes, message):
    edit_config(folder, **changes)
    with pytest.raises(ValueError, match=message):
        GPT2.from_pretrained(folder)


def test_transformers_other_names_for_the_sizes(torch, folder):
    edit_config(folder, num_attention_heads=4, eos_token_id=[7, 8])
    theirs = transformers_module().GPT2LMHeadModel.from_pretrained(folder)(torch.tensor(IDS)).logits
    ours = GPT2.from_pretrained(folder)
    assert (ours.config.n_head, ours.config.eos_token_id) == (4, 7)
    np.testing.assert_allclose(ours(lg.tensor(IDS)).numpy(), theirs.detach().numpy(), atol=1e-4)


def test_a_weight_under_two_names_must_be_the_same(folder):
    expected = GPT2.from_pretrained(folder)(lg.tensor(IDS))
    edit_config(folder, tie_word_embeddings=1)
    edit_weights(folder, lambda old: old | {"ln_f.bias": old["transformer.ln_f.bias"]})
    assert GPT2.from_pretrained(folder)(lg.tensor(IDS)).equal(expected)
    edit_weights(folder, lambda old: old | {"ln_f.bias": old["transformer.ln_f.weight"]})
    with pytest.raises(ValueError, match=r"ln_f\.bias twice"):
        GPT2.from_pretrained(folder)


def test_damaged_folders_say_what_is_wrong(folder):
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"model.safetensors is damaged"):
        GPT2.from_pretrained(folder)
    weights.rename(folder / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match=r"pickle.*save_pretrained"):
        GPT2.from_pretrained(folder)
    (folder / "config.json").write_text("{")
    with pytest.raises(ValueError, match=r"config.json is damaged"):
        GPT2.from_pretrained(folder)
    with pytest.raises(FileNotFoundError, match="no folder"):
        GPT2.from_pretrained(folder / "nowhere")


def test_dropout_acts_only_in_training():
    model, ids = small_gpt2(embd_pdrop=0.2, attn_pdrop=0.2, resid_pdrop=0.2), lg.tensor(IDS)
    assert model(ids).tolist() != model(ids).tolist()
    assert model.generate(ids, 8, 0).tolist() == small_gpt2().generate(ids, 8, 0).tolist()
    assert model.eval()(ids).tolist() == small_gpt2()(ids).tolist()


def test_a_new_model_starts_near_the_uniform_loss():
    lg.manual_seed(0)
    model = GPT2(GPT2Config(vocab_size=50, n_positions=8, n_embd=16, n_layer=1, n_head=2))
    loss = F.cross_entropy(model(lg.tensor(IDS[:, :-1])).flatten(0, 1), lg.tensor(IDS[:, 1:]).flatten())
    assert loss.item() == pytest.approx(np.log(50), abs=0.1)
    with pytest.raises(IndexError, match="context of 8"):
        model(lg.tensor(IDS))
