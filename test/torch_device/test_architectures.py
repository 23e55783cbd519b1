"""transformers' models give the CPU's outputs, gradients and tokens, with no op on the CPU."""

import pytest
import torch
from torch_device.architectures import ARCHITECTURES, make, prediction
from torch_device.comparing import assert_close, gradients, to, twins

import lazygrad as lg


def compare(name, wgpu):
    model, inputs = make(name)
    model, moved = twins(model)
    expected, actual = prediction(model(**inputs)), prediction(moved(**to(wgpu, inputs)))
    assert_close(actual, expected, 1e-4)
    weights = torch.randn_like(expected)
    expected.backward(weights)
    actual.backward(weights.to(wgpu))
    assert any(gradient is not None and gradient.any() for gradient in gradients(model).values())
    for key, gradient in gradients(model).items():
        # Some of VITS's reach 400, and there the CPU's own smaller ones are 3e-4 from what float64 gives.
        scale = 1 if gradient is None else max(gradient.abs().max().item() / 10, 1)
        torch.testing.assert_close(to("cpu", moved.get_parameter(key).grad), gradient, rtol=1e-4, atol=1e-4 * scale)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_outputs_and_gradients(name, wgpu):
    compare(name, wgpu)


@pytest.mark.parametrize(
    "name", [n if n == "llama" else pytest.param(n, marks=pytest.mark.slow) for n in ARCHITECTURES]
)
def test_outputs_and_gradients_in_kernels(name, wgpu, device):
    compare(name, wgpu)


@pytest.mark.parametrize("name", ["gpt2", "llama", "t5", "whisper"])
@pytest.mark.parametrize("options", [{}, {"num_beams": 2, "repetition_penalty": 1.3}], ids=["greedy", "beams"])
def test_generate(name, options, wgpu):
    model, inputs = make(
        name, **({} if name == "t5" else {"init_std" if name == "whisper" else "initializer_range": 0.3})
    )
    model, moved = twins(model)
    inputs.pop("decoder_input_ids", None)
    options = options | {"max_new_tokens": 6, "do_sample": False}
    assert moved.generate(**to(wgpu, inputs), **options).tolist() == model.generate(**inputs, **options).tolist()


def test_sampling_follows_the_seed(wgpu):
    model, inputs = make("llama")
    model, inputs = model.to(wgpu), to(wgpu, inputs)

    def sample(seed):
        torch.manual_seed(seed)
        return model.generate(**inputs, max_new_tokens=6, do_sample=True, top_k=20, top_p=0.9).tolist()

    assert sample(1) == sample(1) != sample(2)


def test_one_recording_decodes_for_every_static_cache(wgpu, recordings):
    model, moved = twins(make("llama", initializer_range=0.3)[0])
    moved.forward = lg.jit(moved.forward)
    counts = []
    for _ in range(3):
        prompt = torch.randint(3, 96, (1, 5))
        options = {"min_new_tokens": 8, "max_new_tokens": 8, "do_sample": False}
        tokens = moved.generate(prompt.to(wgpu), cache_implementation="static", **options)
        assert tokens.tolist() == model.generate(prompt, **options).tolist()
        counts.append(len(recordings))
    assert 0 < counts[0] == counts[2] <= 2


def test_experts_are_replayed_in_the_form_that_reads_nothing(wgpu, recordings):
    model, inputs = make("mixtral")
    model, moved = twins(model)
    moved.set_experts_implementation("batched_mm")
    run = lg.jit(moved)
    with torch.no_grad():
        for tokens in [inputs["input_ids"].roll(shift) for shift in range(5)]:
            assert_close(run(tokens.to(wgpu), use_cache=False).logits, model(tokens).logits, 1e-4)
    assert len(recordings) <= 2


def test_a_cache_that_grows_is_right_under_jit_and_warns(wgpu, recordings):
    model, moved = twins(make("llama", initializer_range=0.3)[0])
    moved.forward = lg.jit(moved.forward)
    prompt, options = torch.randint(3, 96, (1, 5)), {"min_new_tokens": 14, "max_new_tokens": 14, "do_sample": False}
    with pytest.warns(UserWarning, match="Use a static one"):
        assert moved.generate(prompt.to(wgpu), **options).tolist() == model.generate(prompt, **options).tolist()
    assert len(recordings) <= 2


@pytest.mark.parametrize("name", ["gpt2", "vit"])
def test_attention_is_fused_with_and_without_gradients(name, wgpu, adapter):
    lg.set_default_device("wgpu")
    model, inputs = make(name)
    output = prediction(model.to(wgpu)(**to(wgpu, inputs)))
    forward = [kernel.name for kernel in lg.explain(output).kernels]
    output.sum().backward()
    both = [kernel.name for kernel in lg.explain(*gradients(model).values()).kernels]
    assert 2 <= sum("attention" in name for name in forward) < sum("attention" in name for name in both)
