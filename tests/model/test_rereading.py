"""With rereading, `generate()` writes what it would after the short prompt, and shows the caller the whole one."""

import math
from collections import Counter
from itertools import pairwise
from unittest import mock

import peft
import pytest
import reference
import torch
from helpers import WITHOUT_PACKAGE, assert_close, left_padded, python, random_ids, sentences, tiny_model
from hypothesis import given
from hypothesis import strategies as st
from transformers import ContinuousBatchingConfig, GenerationConfig, pipeline

from xpos_hf import XPosCache, XPosForCausalLM
from xpos_hf.model import rereading_passages
from xpos_hf.model.rereading_outline import AFTER_A_QUOTATION, QUERY_TOKENS, Outline
from xpos_hf.model.rereading_passages import find_passages, shorten

VARIANTS = {
    "xpos": {},
    "sinks": {"num_sink_tokens": 3},
    "rope": {"position_embedding_type": "rope", "num_sink_tokens": 1},
    "alibi": {"position_embedding_type": "alibi", "num_sink_tokens": 1},
    "full": {"blockwise": False},
    "mixed": {"retention_layers": [0], "num_sink_tokens": 2},
    "retention": {"retention_layers": [0, 1]},
}
every_model = pytest.mark.parametrize("fields", VARIANTS.values(), ids=VARIANTS)

# Within two blocks, just past them, with much to find, and with nothing.
PROMPTS = [random_ids(length, seed=length) for length in (5, 32, 33, 400)]
PROMPTS.append(torch.cat([random_ids(150) % 20 + 1, random_ids(16) % 20 + 21]))
LONG = PROMPTS[3]


def rereader(**fields):
    """Blocks of 16 tokens."""
    return tiny_model(**{"training_length": 32, "reread_tokens": 8} | fields)


def generate(model, ids, count=40, **options):
    options = {"pad_token_id": 0, "return_dict_in_generate": True, "output_logits": True} | options
    return model.generate(ids, max_new_tokens=count, **options)


def on_the_short_prompt(model, prompt, count=40, sinks=None, **options):
    short = shorten(prompt, model.config, 8, sinks)
    return generate(model, prompt[None, short.columns], count, reread_tokens=0, num_sink_tokens=short.pinned, **options)


def slow_scores(ids, start, stop, stride):
    """BM25 of each window, one term at a time."""
    scores, query, firsts = Counter(), ids[stop:][-QUERY_TOKENS:], range(start, stop, stride)
    for size in (1, 2):
        terms = [tuple(query[at : at + size]) for at in range(len(query) - size + 1)]
        weights = {term: 0.5 ** ((len(terms) - 1 - at) / rereading_passages.HALF_LIFE) for at, term in enumerate(terms)}
        windows = [
            Counter(tuple(ids[at : at + size]) for at in range(first, min(first + 2 * stride, stop - size + 1)))
            for first in firsts
        ]
        for term, weight in weights.items():
            holders = sum(term in window for window in windows)
            rarity = math.log(1 + (len(windows) - holders + 0.5) / (holders + 0.5))
            for index, window in enumerate(windows):
                scores[index] += weight * rarity * window[term] / (window[term] + 1.2)
    return [scores[index] for index in range(len(firsts))]


def slow_passages(scores, start, stop, stride, budget):
    ranks = {}
    for rank, window in enumerate(sorted(range(len(scores)), key=lambda at: (-scores[at], -at))[:64]):
        first = start + max(window - rereading_passages.BEFORE, 0) * stride
        columns = range(first, min(start + (window + 2 + rereading_passages.AFTER) * stride, stop))[:budget]
        if 0 < scores[window] >= rereading_passages.THRESHOLD * max(scores) and len({*ranks, *columns}) <= budget:
            ranks = dict.fromkeys(columns, rank) | ranks
    starts, stops = (
        sorted(at for at in ranks if at - 1 not in ranks),
        sorted(at + 1 for at in ranks if at + 1 not in ranks),
    )
    return sorted(zip(starts, stops, strict=True), key=lambda span: min(ranks[at] for at in range(*span)))


@given(st.integers(0, 10**6), st.sampled_from([1, 3, 30, 3000]), st.integers(1, 900), st.integers(1, 300))
def test_the_finder_against_a_slow_twin(seed, vocabulary, length, budget):
    start, recent = seed % 5, 1 + seed % 47
    ids = torch.randint(vocabulary, (start + length + recent,), generator=torch.Generator().manual_seed(seed))
    with mock.patch.object(rereading_passages, "best_windows", wraps=rereading_passages.best_windows) as ranking:
        stop = start + length
        ending = ids[stop:][-QUERY_TOKENS:]
        passages = find_passages(ids, Outline([(0, start)], stop, stop, [], [], ending), budget)
    stride = min(
        max(budget // (rereading_passages.BEFORE + 2 + rereading_passages.AFTER), 1), rereading_passages.STRIDE
    )
    scores = ranking.call_args.args[0].tolist()  # Rounding may order equal scores either way, so the twin ranks these.
    assert scores == pytest.approx(slow_scores(ids.tolist(), start, start + length, stride))
    assert passages == slow_passages(scores, start, start + length, stride, budget)


@pytest.mark.parametrize("text", ["The key to the red door is 48213.", "红门的钥匙是四八二一三。"])
def test_a_planted_sentence_is_found_in_any_script(text):
    filler = ("The key is under the mat by the door. " if text.isascii() else "门在那里，钥匙不在。") * 3000
    ids = torch.tensor([ord(letter) for letter in filler + text + filler + text[:-6]])
    short = shorten(ids, rereader(training_length=512).config, 128)
    assert text in "".join(map(chr, ids[slice(*short.passages[0])].tolist()))


def test_the_short_prompt_is_the_sinks_the_passages_with_the_best_last_and_the_last_block():
    ids = torch.arange(1000, 3000)
    ids[500:508], ids[1500:1507], ids[-8:] = torch.arange(8), torch.arange(1, 8), torch.arange(8)
    short = shorten(ids, rereader(training_length=512, num_sink_tokens=2).config, 250)
    best, second = (range(*span) for span in short.passages)
    assert (500 in best, 1500 in second) == (True, True)
    assert short.columns.tolist() == [0, 1, *second, *best, *range(2000 - 256, 2000)]
    assert short.pinned == 2 + len(best) + len(second)


@pytest.mark.parametrize(
    ("starts", "count", "is_quoted"),
    [([500], 6, True), ([1800], 6, True), ([500], 5, False), ([500, 900], 6, False), ([1950], 6, False)],
)
def test_a_passage_that_the_prompt_quotes_stands_near_its_end(starts, count, is_quoted):
    ids = torch.arange(1000, 3000)
    for start in starts:
        ids[start : start + count] = ids[-count:]
    short = shorten(ids, rereader(training_length=512).config, 120)
    passages = [at for span in reversed(short.passages) for at in range(*span)]
    cut = 2000 - (min(AFTER_A_QUOTATION, 256) if is_quoted else 256)
    assert short.columns.tolist() == [*range(2000 - 256, cut), *passages, *range(cut, 2000)]
    assert short.pinned == (0 if is_quoted else len(passages))
    assert (starts[-1] in passages) == (starts != [1950])  # Only one fits, and in a tie that is the later.


def test_rows_that_pin_more_and_less_are_each_as_alone():
    model, text = rereader(training_length=256, num_sink_tokens=1), random_ids(600)
    prompts = [text, torch.cat([text, text[100:106]])]
    assert [shorten(prompt, model.config, 8).pinned for prompt in prompts] == [1 + 8, 1]
    ids, mask = left_padded(prompts)
    logits = torch.stack(generate(model, ids, 300, attention_mask=mask).logits, dim=1)
    for row, prompt in zip(logits, prompts, strict=True):
        assert_close(row, torch.cat(on_the_short_prompt(model, prompt, 300).logits))


@every_model
@pytest.mark.parametrize("prompt", [*PROMPTS, torch.full([300], 7)], ids=len)
def test_the_tokens_are_those_of_the_short_prompt_with_its_pins(fields, prompt):
    model = rereader(**fields)
    output, expected = generate(model, prompt[None]), on_the_short_prompt(model, prompt)
    assert output.sequences[0].tolist() == prompt.tolist() + expected.sequences[0, -40:].tolist()
    assert_close(torch.cat(output.logits), torch.cat(expected.logits))
    assert output.passages == [shorten(prompt, model.config, 8).passages]
    assert bool(output.passages[0]) == (len(prompt) in (33, 400, 300))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 5e-2), (torch.float16, 1e-2)])
def test_against_the_reference(dtype, tolerance):
    output, short = generate(rereader().to(dtype), LONG[None]), shorten(LONG, rereader().config, 8)
    exact, ids = rereader(num_sink_tokens=short.pinned).to(dtype).double(), output.sequences[0]
    expected = reference.logits(exact, torch.cat([ids[short.columns], ids[400:-1]]))
    assert_close(torch.cat(output.logits), expected[-40:], tolerance)


def test_it_is_off_by_default_and_each_call_may_choose():
    on, off = rereader(), rereader(reread_tokens=0)
    assert tiny_model().config.reread_tokens == 0
    assert "passages" not in generate(off, LONG[None])
    with_it, without = (model.generate(LONG[None], max_new_tokens=20) for model in (on, off))
    assert not with_it.equal(without)
    assert on.generate(LONG[None], max_new_tokens=20, reread_tokens=0).equal(without)
    assert off.generate(input_ids=LONG[None], max_new_tokens=20, reread_tokens=8).equal(with_it)
    assert off.generate(LONG[None], GenerationConfig(max_new_tokens=20, reread_tokens=8)).equal(with_it)


@every_model
@pytest.mark.parametrize(
    "options",
    [{}, {"cache_implementation": "static"}, {"prefill_chunk_size": 5}, {"use_cache": False}, {"num_sink_tokens": 12}],
    ids=str,
)
def test_each_row_of_a_padded_batch_is_as_it_would_be_alone(fields, options):
    model, (ids, mask) = rereader(**fields), left_padded(PROMPTS)
    if "cache_implementation" in options and not model.config.blockwise:
        with pytest.raises(ValueError, match="no static cache of fixed size"):
            generate(model, ids, attention_mask=mask, **options)
        return
    output = generate(model, ids, attention_mask=mask, **options)
    assert output.sequences[:, :400].equal(ids)
    for row, prompt in enumerate(PROMPTS):
        alone = on_the_short_prompt(model, prompt, sinks=options.get("num_sink_tokens"))
        assert_close(torch.stack(output.logits)[:, row], torch.cat(alone.logits))
        passages = shorten(prompt, model.config, 8, options.get("num_sink_tokens")).passages
        assert [ids[row, slice(*x)].tolist() for x in output.passages[row]] == [
            prompt[slice(*x)].tolist() for x in passages
        ]


@every_model
def test_beams(fields):
    model, (ids, mask) = rereader(**fields), left_padded(PROMPTS)
    options = {"num_beams": 3, "num_return_sequences": 2, "output_scores": True}
    output = generate(model, ids, 30, attention_mask=mask, **options)
    alone = [on_the_short_prompt(model, prompt, 30, **options) for prompt in PROMPTS]
    assert output.sequences[:, 400:].equal(torch.cat([each.sequences[:, -30:] for each in alone]))
    assert_close(output.sequences_scores, torch.cat([each.sequences_scores for each in alone]))
    assert [bool(passages) for passages in output.passages] == [False] * 4 + [True] * 4 + [False] * 2


def test_sampling():
    model, outputs = rereader(), []
    for run, ids in ((generate, LONG[None]), (on_the_short_prompt, LONG)):
        torch.manual_seed(0)
        outputs.append(run(model, ids, do_sample=True, num_return_sequences=3).sequences[:, -40:])
    assert outputs[0].equal(outputs[1])
    assert len(outputs[0].unique(dim=0)) == 3


@pytest.mark.parametrize("drafts", [{"prompt_lookup_num_tokens": 3}, {"assistant_model": rereader(seed=1)}], ids=list)
def test_drafts_change_nothing(drafts):
    assert generate(rereader(), LONG[None], **drafts).sequences.equal(generate(rereader(), LONG[None]).sequences)


def test_lengths_penalties_and_streamers_see_the_whole_prompt():
    model, streamer = rereader(), mock.Mock()
    output = generate(model, LONG[None], None, max_length=410, no_repeat_ngram_size=2, streamer=streamer)
    [ids] = output.sequences.tolist()
    assert len(ids) == 410
    assert not set(pairwise(ids[:400])) & set(pairwise(ids[399:]))
    assert [token for call in streamer.put.call_args_list for token in call.args[0].flatten().tolist()] == ids
    first = int(generate(model, LONG[None]).sequences[0, 400])
    assert generate(model, LONG[None], eos_token_id=first).sequences.shape[1] == 401
    assert (
        generate(model, LONG[None], None, eos_token_id=first, min_length=405, max_length=420).sequences.shape[1] > 404
    )


def test_the_work_does_not_grow_with_the_prompt():
    model, widths = rereader(retention_layers=[0]), []
    model.model.layers[0].register_forward_pre_hook(lambda _, args: widths.append(args[0].shape[1]))
    generate(model, random_ids(1, 100_000), 1)
    assert 16 < sum(widths) <= 24


@pytest.mark.parametrize("fields", [VARIANTS[name] for name in ("xpos", "sinks", "rope", "alibi")])
def test_generate_batch(fields):
    model, prompts = rereader(**fields), [prompt.tolist() for prompt in PROMPTS]
    for asked in ({}, {"reread_tokens": 0}, {"reread_tokens": 3, "num_sink_tokens": 5}):
        results = model.generate_batch(prompts, None, ContinuousBatchingConfig(page_size=4), max_new_tokens=30, **asked)
        expected = [generate(model, prompt[None], 30, **asked).sequences[0].tolist() for prompt in PROMPTS]
        assert [result.prompt_ids + result.generated_tokens for result in results.values()] == expected


def test_a_pipeline_with_stop_strings(tokenizer):
    model, text = rereader(vocab_size=len(tokenizer)), sentences(1, words=200)[0]
    model.generation_config.suppress_tokens = [at for at in range(300) if not tokenizer.decode([at]).isascii()]
    ids = tokenizer(text, return_tensors="pt").input_ids[0]
    expected = tokenizer.decode(on_the_short_prompt(model, ids, 20).sequences[0, -20:], skip_special_tokens=True)
    write, options = pipeline("text-generation", model, tokenizer=tokenizer), {"max_new_tokens": 20, "do_sample": False}
    assert write(text, **options)[0]["generated_text"] == text + expected
    stopped = write(text, stop_strings=[expected[4:8]], tokenizer=tokenizer, **options)[0]["generated_text"]
    assert (text + expected).startswith(stopped)
    assert len(text) + 4 < len(stopped) < len(text + expected)


def test_lora_rereads_as_the_merged_model_does():
    adapted = peft.get_peft_model(rereader(), peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
    output = adapted.generate(input_ids=LONG[None], max_new_tokens=40)
    assert output[:, 400:].equal(on_the_short_prompt(adapted.merge_and_unload(), LONG).sequences[:, -40:])


def test_virtual_tokens_are_refused():
    adapted = peft.get_peft_model(rereader(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
    with pytest.raises(ValueError, match="virtual tokens"):
        adapted.generate(input_ids=LONG[None], attention_mask=torch.ones(1, 400), max_new_tokens=2)
    short = {"input_ids": LONG[None, :5], "attention_mask": torch.ones(1, 5), "max_new_tokens": 9}
    assert adapted.generate(**short).equal(adapted.generate(**short, reread_tokens=0))


@pytest.mark.slow
def test_it_travels_with_the_checkpoint(tmp_path):
    rereader(reread_tokens=0).save_pretrained(tmp_path / "model")
    code = f"""{WITHOUT_PACKAGE}import torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained("model", trust_remote_code=True, reread_tokens=8)
print(model.generate(torch.tensor([{LONG.tolist()}]), max_new_tokens=40)[0, 400:].tolist())"""
    output = python("-c", code, cwd=tmp_path, env={"HF_HOME": str(tmp_path / "home")}).stdout
    assert output.strip() == str(on_the_short_prompt(rereader(), LONG).sequences[0, -40:].tolist())


def test_a_returned_cache_is_right_or_refuses(tmp_path):
    model = rereader()
    output = generate(model, LONG[None], 3)
    for use in (
        lambda: generate(model, output.sequences, cache=output.cache),
        lambda: generate(model, output.sequences, cache=output.cache, reread_tokens=0),
        lambda: model(output.sequences[:, -1:], cache=output.cache),
        lambda: output.cache.save(tmp_path / "cache"),
    ):
        with pytest.raises(ValueError, match=r"whole text|takes no cache"):
            use()
    short = generate(model, PROMPTS[0][None], 3)
    assert generate(model, short.sequences, 7, cache=short.cache).sequences.equal(
        generate(model, PROMPTS[0][None], 10)[0]
    )


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"inputs_embeds": torch.zeros(1, 400, 32)}, "matches token ids"),
        ({"position_ids": torch.arange(400)[None]}, "new positions"),
        ({"cache": XPosCache(rereader().config)}, "afresh"),
        ({"output_hidden_states": True}, "never computed"),
        ({"output_attentions": True}, "never computed"),
        ({"num_sink_tokens": 16}, "fill a whole block"),
        *(({"reread_tokens": count}, "from 0 to attention_block_size") for count in (-1, 17, 2.0, True, "8")),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(options, reason):
    with pytest.raises(ValueError, match=reason):
        generate(rereader(), None if "inputs_embeds" in options else LONG[None], **options)


def test_lookback_at_the_same_time_is_refused(tmp_path):
    rereader(reread_tokens=0, lookback_keys=2).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="0 with look-back"):
        XPosForCausalLM.from_pretrained(tmp_path, reread_tokens=8)
    with pytest.raises(ValueError, match="0 with look-back"):
        generate(XPosForCausalLM.from_pretrained(tmp_path), LONG[None], reread_tokens=8)
