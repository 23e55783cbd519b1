"""Real weights from the hub give the CPU's labels and greedy tokens, through `pipeline` and `generate`."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageDraw

import lazygrad as lg
from lazygrad.examples import pytorch

pytestmark = pytest.mark.slow


def through_pipeline(task, name, wgpu, *inputs, **options):
    """What the CPU gives, and what the device does."""
    results = []
    for device in ("cpu", wgpu):
        run = transformers.pipeline(task, name, device=device, dtype=torch.float32)
        assert run.model.device == torch.device(device)
        results.append(run(*inputs, **options))
    return results


def assert_same_labels(expected, actual):
    scores = [[entry.pop("score") for entry in each] for each in (expected, actual)]
    assert actual == expected and expected
    np.testing.assert_allclose(*scores, atol=1e-4)


def test_bert(wgpu):
    text = "Ada Lovelace wrote to Charles Babbage from London."
    assert_same_labels(*through_pipeline("token-classification", "dslim/bert-base-NER", wgpu, text))


def test_vit(wgpu):
    picture = Image.new("RGB", (256, 256), "skyblue")
    ImageDraw.Draw(picture).ellipse((60, 60, 200, 200), "orange")
    assert_same_labels(*through_pipeline("image-classification", "google/vit-base-patch16-224", wgpu, picture))


def test_whisper(wgpu):
    time = np.arange(32000, dtype=np.float32) / 16000
    sound = np.sin(1400 * time + 60 * np.sin(9 * time)) * np.sin(7 * time) ** 2
    options = {"generate_kwargs": {"max_new_tokens": 8, "num_beams": 1}}
    expected, actual = through_pipeline("automatic-speech-recognition", "openai/whisper-tiny", wgpu, sound, **options)
    assert actual == expected and expected["text"]


def test_t5(wgpu):
    name = "google-t5/t5-small"
    tokenizer, model = (
        transformers.AutoTokenizer.from_pretrained(name),
        transformers.AutoModelForSeq2SeqLM.from_pretrained(name),
    )
    batch = tokenizer(["translate English to German: The house is small."], return_tensors="pt")
    expected = model.generate(**batch, max_new_tokens=12).tolist()
    assert model.to(wgpu).generate(**batch.to(wgpu), max_new_tokens=12).tolist() == expected
    assert "Das Haus" in tokenizer.decode(expected[0])


def test_smollm2(wgpu):
    name, chat = "HuggingFaceTB/SmolLM2-135M-Instruct", [{"role": "user", "content": "What is the capital of France?"}]
    options = {"max_new_tokens": 12, "do_sample": False}
    expected, actual = through_pipeline("text-generation", name, wgpu, chat, **options)
    assert actual == expected and "Paris" in expected[0]["generated_text"][-1]["content"]

    run = transformers.pipeline("text-generation", name, device=wgpu, dtype=torch.float32)
    run.model.forward = lg.jit(run.model.forward)
    assert run(chat, cache_implementation="static", **options) == expected


def test_the_example(capsys):
    assert pytorch.main([]) == 0
    assert "oven" in "".join(capsys.readouterr().out.splitlines()[1:3])
