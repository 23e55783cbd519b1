"""The Llama family against transformers, and its kernels."""

import numpy as np
import pytest
from support.dry_run import dry_device
from support.language_models import LLAMA_SIZES, from_hub, small_llama, transformers_module, uncached_greedy

import lazygrad as lg
from lazygrad.nn import functional as F
from lazygrad.nn.models import Llama, LlamaConfig

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
IDS = np.random.default_rng(1).integers(50, size=(2, 13))
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 32, "rope_theta": 100.0}
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}
VARIANTS = {
    "llama": ("llama", {"num_key_value_heads": 4, "pad_token_id": int(IDS[0, 2])}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 12, "rms_norm_eps": 0.1}),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 500.0}}),
    "llama3": ("llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": True, "num_key_value_heads": 1}),
    "mistral": ("mistral", {"sliding_window": 5}),
    "qwen2": ("qwen2", {"sliding_window": 4, "max_window_layers": 0, "tie_word_embeddings": True}),
    "qwen2 window": ("qwen2", QWEN_WINDOW),
    "qwen3": ("qwen3", QWEN_WINDOW | {"head_dim": 16, "attention_bias": True}),
}


def saved_by_transformers(torch, variant, folder):
    kind, settings = VARIANTS[variant]
    transformers = transformers_module()
    config = transformers.AutoConfig.for_model(kind, **LLAMA_SIZES | {"eos_token_id": None} | settings)
    model, random = transformers.AutoModelForCausalLM.from_config(config).eval(), np.random.default_rng(0)
    for name, parameter in model.named_parameters():
        parameter.data = torch.tensor(random.normal("norm" in name, 0.3, parameter.shape), dtype=torch.float32)
    model.save_pretrained(folder, max_shard_size="40KB")
    return model


def check_logits_and_gradients(torch, ours, theirs):
    expected = theirs(torch.tensor(IDS), labels=torch.tensor(IDS))
    expected.loss.backward()
    logits = ours(lg.tensor(IDS))
    F.cross_entropy(logits[:, :-1].flatten(0, 1), lg.tensor(IDS[:, 1:]).flatten()).backward()
    lg.realize(logits, *(parameter.grad for parameter in ours.parameters()))
    np.testing.assert_allclose(logits.numpy(), expected.logits.detach().numpy(), atol=1e-4)
    gradients = {name: parameter.grad for name, parameter in theirs.named_parameters()}
    assert [name for name, _ in ours.named_parameters()] == list(gradients)
    for name, parameter in ours.named_parameters():
        np.testing.assert_allclose(parameter.grad.numpy(), gradients[name].numpy(), atol=2e-5, err_msg=name)


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_type_and_option_matches_transformers_both_ways(torch, tmp_path, variant):
    theirs = saved_by_transformers(torch, variant, tmp_path / "theirs")
    ours = Llama.from_pretrained(tmp_path / "theirs")
    check_logits_and_gradients(torch, ours, theirs)
    prompt = torch.tensor(IDS[:1, 3:10])
    assert ours.generate(prompt.tolist(), 10, 0) == theirs.generate(prompt, max_new_tokens=10).tolist()

    ours.save_pretrained(tmp_path / "ours")
    load = transformers_module().AutoModelForCausalLM.from_pretrained
    again, report = load(tmp_path / "ours", output_loading_info=True)
    assert not any(report.values()) and type(again) is type(theirs)
    assert again(torch.tensor(IDS)).logits.equal(theirs(torch.tensor(IDS)).logits)
    assert Llama.from_pretrained(tmp_path / "ours")(lg.tensor(IDS)).equal(ours(lg.tensor(IDS)))


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_wgpu_matches_transformers(adapter, torch, tmp_path, variant):
    theirs = saved_by_transformers(torch, variant, tmp_path)
    lg.set_default_device("wgpu")
    ours = Llama.from_pretrained(tmp_path)
    check_logits_and_gradients(torch, ours, theirs)
    prompt = torch.tensor(IDS[:1, 3:10])
    assert ours.generate(prompt.tolist(), 10, 0) == theirs.generate(prompt, max_new_tokens=10).tolist()


@pytest.mark.slow
def test_real_smollm2(device, torch):
    ours = from_hub(lambda name: Llama.from_pretrained(name, dtype=lg.float32), SMOL)
    transformers = transformers_module()
    theirs = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    with torch.no_grad(), lg.no_grad():
        np.testing.assert_allclose(ours(lg.tensor(ids.numpy())).numpy(), theirs(ids).logits.numpy(), atol=2e-3, rtol=0)
    expected = theirs.generate(ids, max_new_tokens=60, do_sample=False).tolist()
    assert expected[0][-1] == tokenizer.eos_token_id
    assert ours.generate(ids.tolist(), 60, 0) == expected


def test_a_sliding_window_holds_in_a_ragged_batch():
    model, prompts = small_llama(model_type="mistral", sliding_window=3), [[3, 1, 4, 1, 5, 9, 2], [6], [5, 3]]
    texts = model.generate(prompts, 8, 0)
    assert texts == [uncached_greedy(model, prompt, 8) for prompt in prompts] != small_llama().generate(prompts, 8, 0)


def test_generation_stops_at_each_end_token():
    free = small_llama().generate([[3], [7]], 12, 0)
    ends = (free[0][3], free[1][6])
    expected = [row[: 1 + min(row.index(end, 1) for end in ends if end in row[1:])] for row in free]
    assert small_llama(eos_token_id=list(ends)).generate([[3], [7]], 12, 0) == expected
    assert {row[-1] for row in expected} == set(ends)


def test_every_linear_and_embedding_is_called():
    model, called = small_llama(tie_word_embeddings=True), set()
    layers = {module for module in model.modules() if isinstance(module, lg.nn.Linear | lg.nn.Embedding)}
    for layer in layers:
        layer.register_forward_hook(lambda module, *_: called.add(module))
    for run in (lambda: model(lg.tensor(IDS)), lambda: model.half().generate([1], 1)):
        called.clear()
        run()
        assert called == layers


def test_far_positions_keep_their_angles_in_16_bits():
    def last_query(model):
        queries = []
        model._hidden_states(lg.tensor([[3]]), lg.tensor([50_001]), [lambda q, k, v: queries.append(q) or q] * 2)
        return queries[0].float().numpy()

    np.testing.assert_allclose(last_query(small_llama().half()), last_query(small_llama()), atol=0.02)


def test_dropout_acts_only_in_training():
    model, ids = small_llama(attention_dropout=0.3), lg.tensor(IDS)
    assert model(ids).tolist() != model(ids).tolist()
    assert model.generate(ids, 4, 0).tolist() == small_llama().generate(ids, 4, 0).tolist()
    assert model.eval()(ids).tolist() == small_llama()(ids).tolist()


def test_a_new_model_starts_near_the_uniform_loss():
    lg.manual_seed(0)
    logits = Llama(LlamaConfig(**LLAMA_SIZES))(lg.tensor(IDS[:, :-1]))
    loss = F.cross_entropy(logits.flatten(0, 1), lg.tensor(IDS[:, 1:]).flatten())
    assert loss.item() == pytest.approx(np.log(50), abs=0.1)


def decoding_kernels(batch, dtype, **settings):
    """The kinds of kernel in one step of a model as wide as TinyLlama, on a large GPU."""
    device = dry_device()
    lg.set_default_device(device)
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 32, "num_key_value_heads": 4}
    model = Llama(LlamaConfig(vocab_size=1000, num_hidden_layers=2, **sizes | settings))
    for parameter in model.parameters():
        parameter.data = lg.ones(parameter.shape, dtype=dtype)
    lg.realize(*model.parameters())
    steps = model.stream([[1] * (4 if batch > 4 and row else 2) for row in range(batch)], 3, temperature=0)
    next(steps)
    device._backend.launched.clear()
    next(steps)
    return [name.split("_")[0] for name in device._backend.launched]


LAYER = ["matvec", "attention", "matvec", "matvec", "matvec"]


@pytest.mark.parametrize("batch", [1, 4, 8, *(pytest.param(n, marks=pytest.mark.slow) for n in (2, 3, 5, 6, 7))])
def test_a_layer_is_five_kernels(batch):
    settings = [{}, {"model_type": "qwen2"}, {"model_type": "mistral", "sliding_window": 64}][batch // 3]
    kernels = decoding_kernels(batch, (lg.float16, lg.float32, lg.bfloat16)[batch % 3], **settings)
    choice = len(kernels) - 1 - kernels[::-1].index("argmax")
    assert kernels[choice - 11 : choice] == [*LAYER, *LAYER, "matvec"]
    assert len(kernels) <= 18  # the rest is the position, the angles, the choice and its record
