import copy
import gc
import math
import weakref

import numpy as np
import pytest
from support.language_models import small_gpt2, transformers_module, write_small_bpe

import lazygrad as lg
from lazygrad.nn.models import GPT2
from lazygrad.nn.models.generation import decoder

PROMPTS = [[3, 1, 4, 1, 5], [9], [2, 6, 5, 3, 5, 8, 9, 7, 9, 3, 2, 3, 8, 4, 6, 2, 6]]
SAMPLED = {"temperature": 1.5, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.3}


def last_logits(model, text):
    with lg.no_grad():
        return model(lg.tensor([text])).numpy()[0, -1]


def plain_greedy(model, text, count):
    for _ in range(count):
        text = [*text, int(last_logits(model, text[-model.config.n_positions :]).argmax())]
    return text


def test_cached_equals_uncached(device):
    model = small_gpt2()
    cached = model.generate(PROMPTS[0], 11, temperature=0)
    assert cached == model.generate(PROMPTS[0], 11, temperature=0, use_cache=False)
    lg.set_default_device("numpy")
    assert cached == plain_greedy(small_gpt2(), PROMPTS[0], 11)
    assert len(set(cached[5:])) > 2


def test_decoding_compiles_nothing_after_the_first_tokens(device):
    model = small_gpt2(n_positions=128)
    tokens = model.stream(PROMPTS[0], 104, temperature=0)
    for _ in range(4):
        next(tokens)
    before = lg.stats()
    assert len(list(tokens)) == 100
    assert lg.stats().compiles == before.compiles
    assert lg.stats().submits - before.submits <= 100
    model.generate([7, 8], 90, temperature=0)
    assert lg.stats().compiles == before.compiles


def test_a_sampled_batch_equals_one_at_a_time_on_numpy(device):
    batch = small_gpt2().generate(PROMPTS, 10, seed=5, **SAMPLED)
    lg.set_default_device("numpy")
    assert batch == [small_gpt2().generate(p, 10, seed=5 + row, **SAMPLED) for row, p in enumerate(PROMPTS)]


@pytest.mark.filterwarnings("ignore:the text is longer")
@pytest.mark.parametrize("options", [{"temperature": 0}, SAMPLED], ids=["greedy", "sampled"])
def test_a_batch_equals_one_at_a_time_past_the_context(options):
    model = small_gpt2()
    alone = [model.generate(prompt, 50, seed=row, **options) for row, prompt in enumerate(PROMPTS)]
    assert model.generate(PROMPTS, 50, seed=0, **options) == alone
    assert model.generate(PROMPTS, 50, seed=0, use_cache=False, **options) == alone


def test_a_text_outgrows_the_context_with_a_notice():
    model, prompt = small_gpt2(), list(range(30))
    model.generate(prompt, 3, temperature=0)  # the last token is made from a full context, with nothing dropped
    with pytest.warns(UserWarning, match="window slides") as notices:
        assert model.generate(prompt, 9, temperature=0, window_stride=1) == plain_greedy(model, prompt, 9)
    assert [notice.filename for notice in notices] == [__file__]
    with pytest.warns(UserWarning, match="oldest 8"):
        assert model.generate(list(range(35)), 4, temperature=0)[8:] == plain_greedy(model, list(range(8, 35)), 4)


@pytest.mark.parametrize(("top_k", "top_p"), [(None, 1.0), (4, 1.0), (None, 0.6), (6, 0.7)])
def test_draws_follow_the_filtered_distribution(top_k, top_p):
    model, rows = small_gpt2(n_positions=2), 4000
    weights = np.exp(last_logits(model, [3]).astype(np.float64) / 0.8)
    order = np.argsort(-weights)[:top_k]
    kept = order[: np.searchsorted(np.cumsum(weights[order]), top_p * weights[order].sum()) + 1]
    expected = np.bincount(kept, weights[kept], 50) / weights[kept].sum()
    drawn = model.generate(lg.full((rows, 1), 3), 1, 0.8, top_k, top_p=top_p, seed=0).numpy()[:, 1]
    assert set(drawn) <= set(kept)
    np.testing.assert_allclose(np.bincount(drawn, minlength=50) / rows, expected, atol=0.025)


def test_extreme_settings_are_greedy():
    model = small_gpt2()
    for options in ({"top_k": 1}, {"top_p": 1e-60}, {"temperature": 1e-60}, {"temperature": 1e-6, "top_k": 999}):
        assert model.generate(PROMPTS[0], 8, **options) == plain_greedy(model, PROMPTS[0], 8)


def test_repetition_penalty_matches_transformers(torch, tmp_path):
    model = small_gpt2()
    model.save_pretrained(tmp_path)
    theirs = transformers_module().GPT2LMHeadModel.from_pretrained(tmp_path)
    expected = theirs.generate(torch.tensor(PROMPTS[:1]), max_new_tokens=20, repetition_penalty=1.7).tolist()
    assert model.generate(PROMPTS[:1], 20, 0, repetition_penalty=1.7) == expected != model.generate(PROMPTS[:1], 20, 0)


def test_seeds():
    model = small_gpt2()
    assert model.generate([1], 20, seed=1) == model.generate([1], 20, seed=1) != model.generate([1], 20, seed=2)
    lg.manual_seed(0)
    first, second = model.generate([1], 20), model.generate([1], 20)
    lg.manual_seed(0)
    assert model.generate([1], 20) == first != second


def test_padded_ids_are_never_drawn(tmp_path):
    size = len(write_small_bpe(tmp_path))
    small_gpt2(vocab_size=1000).save_pretrained(tmp_path)
    model = GPT2.from_pretrained(tmp_path)
    for options in ({"temperature": 0}, {"temperature": 50}, {"top_k": 900}):
        assert max(model.generate([1], 25, seed=0, **options)) < size
    assert max(small_gpt2(vocab_size=1000).generate([1], 25, 0)) >= size


def test_rows_end_at_end_of_text():
    model, prompts = small_gpt2(), [[3, 1], [9, 2]]
    free = model.generate(prompts, 12, seed=0)
    end = next(token for token in free[0][3:] if token not in free[1])
    cut = free[0].index(end, 2) + 1
    assert model.generate(prompts, 12, seed=0, eos_token_id=end) == [free[0][:cut], free[1]]
    padded = model.generate(lg.tensor(prompts), 12, seed=0, eos_token_id=end)
    assert padded.tolist() == [free[0][:cut] + [end] * (14 - cut), free[1]] and padded.dtype is lg.int64
    assert list(model.stream(prompts, 12, seed=0, eos_token_id=end))[-1] == [None, free[1][-1]]
    assert list(model.stream(prompts[0], 10**12, seed=0, eos_token_id=end)) == free[0][2:cut]


def test_an_empty_prompt_starts_from_end_of_text():
    model = small_gpt2(eos_token_id=7)
    assert model.generate([], 5, 0) == model.generate([7], 5, 0)[1:]
    assert model.generate([1, 2], 0) == [1, 2]
    with pytest.raises(ValueError, match="empty"):
        small_gpt2().generate([])


def test_live_iterators_do_not_disturb_each_other():
    model = small_gpt2()
    expected = [model.generate([first], 12, seed=first)[1:] for first in (1, 2)]
    pairs = list(zip(model.stream([1], 12, seed=1), model.stream([2], 12, seed=2), strict=True))
    assert [list(row) for row in zip(*pairs, strict=True)] == expected


def test_later_calls_see_new_weights_and_copies_see_no_cache():
    model, other = small_gpt2(), small_gpt2()
    other.wpe.weight.data.mul_(-3)
    before = model.generate(PROMPTS[0], 8, 0)
    twin = copy.deepcopy(model)
    model.load_state_dict(other.state_dict())
    assert model.generate(PROMPTS[0], 8, 0) == plain_greedy(other, PROMPTS[0], 8) != before
    assert twin.generate(PROMPTS[0], 8, 0) == before


@pytest.mark.parametrize("dtype", [lg.float16, lg.bfloat16])
def test_half_precision_picks_tokens_that_float32_rates_near_the_best(dtype):
    model = small_gpt2()
    model.generate([1], 2, 0)
    for prompt, text in zip(PROMPTS, model.to(dtype).generate(PROMPTS, 6, 0), strict=True):
        for place in range(len(prompt), len(text)):
            logits = last_logits(small_gpt2(), text[:place])
            assert logits[text[place]] > logits.max() - 0.1


def test_memory_is_flat_at_new_lengths_and_freed_with_the_model():
    gc.collect()
    start = lg.stats().bytes_live
    model, live = small_gpt2(), []
    for length in (1, 17, 2, 18, *range(3, 28)):
        model.generate([1] * length, 4, temperature=length, seed=0)
        live.append(lg.stats().bytes_live)
    assert max(live[4:]) <= max(live[:4])
    alive = weakref.ref(model)
    del model
    assert alive() is None
    gc.collect()
    assert lg.stats().bytes_live == start


@pytest.mark.parametrize(
    ("error", "ids", "options", "message"),
    [
        (IndexError, [50], {}, "outside the vocabulary"),
        (IndexError, [[1], [-1]], {}, "outside the vocabulary"),
        (TypeError, [1.5], {}, "integers"),
        (TypeError, "hello", {}, "not text"),
        (TypeError, [1], {"num_beams": 2}, "num_beams"),
        (ValueError, [1], {"temperature": -1}, "temperature"),
        (ValueError, [1], {"top_k": -1}, "top_k"),
        (ValueError, [1], {"top_p": 0}, "top_p"),
        (ValueError, [1], {"max_new_tokens": -1}, "max_new_tokens"),
        (ValueError, [1], {"window_stride": 33}, "window_stride"),
    ],
)
def test_bad_input_raises_at_the_call(error, ids, options, message):
    with pytest.raises(error, match=message):
        small_gpt2().stream(ids, **options)


@pytest.mark.parametrize("options", [{"temperature": 0}, {}, SAMPLED], ids=["greedy", "plain", "filtered"])
def test_logits_that_are_not_finite_raise_and_leave_no_trace(device, options):
    model, prompt = small_gpt2(tie_word_embeddings=False), PROMPTS[0]
    expected = model.generate(prompt, 20, seed=0, **options)
    for weight, row, length in [(model.wpe.weight, 19, 20), (model.lm_head.weight, 31, 5)]:  # every logit, then one
        good = weight.data[row].clone()
        weight.data[row] = math.nan
        with pytest.raises(RuntimeError, match=f"logits after {length} tokens are not finite"):
            model.generate(prompt, 20, seed=0, **options)
        weight.data[row] = good
        assert model.generate(prompt, 20, seed=0, **options) == expected


def test_an_overflow_in_float16_says_what_to_try():
    model = small_gpt2().half()
    model.ln_f.weight.data.fill_(65000)
    with pytest.raises(RuntimeError, match="overflow in float16"):
        model.generate([1], 3, 0)


@pytest.mark.filterwarnings("ignore:the text is longer")
@pytest.mark.parametrize("options", [{"temperature": 0}, SAMPLED | {"seed": 3}], ids=["greedy", "sampled"])
def test_steps_that_go_in_runs_give_the_same_text(device, monkeypatch, options):
    """Past the end of the context, and with an end of text in the middle of a run."""
    model, texts = small_gpt2(n_layer=1), []
    for limit in (0, math.inf):
        monkeypatch.setattr(decoder, "QUICK_SECONDS", limit)
        whole = model.generate(PROMPTS[:2], 30, **options)
        texts.append((whole, model.generate(PROMPTS[:2], 30, eos_token_id=whole[0][14], **options)))
    assert texts[0] == texts[1]
