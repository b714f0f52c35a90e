"""Continuous batching gives each request the tokens of `generate()`, from a bounded number of pages."""

import pytest
import torch
from helpers import llama_twin, random_ids, tiny_model
from transformers import ContinuousBatchingConfig, GenerationConfig

LENGTHS = [1, 2, 3, 4, 5, 8, 9, 12, 13, 30, 61, 200]
PROMPTS = [random_ids(length, seed=length).tolist() for length in LENGTHS]


def generated(model, prompt, count, **options):
    ids = torch.tensor([prompt])
    return model.generate(ids, max_new_tokens=count, pad_token_id=0, **options)[0, len(prompt) :].tolist()


def batched(model, prompts, count, settings=None, **options):
    config = ContinuousBatchingConfig(**{"page_size": 4} | options)
    results = model.generate_batch(prompts, settings, config, max_new_tokens=count)
    return [result.generated_tokens for result in results.values()]


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({}, {}),
        ({"num_sink_tokens": 3}, {"max_batch_tokens": 7}),
        ({"num_sink_tokens": 4, "qk_norm": True}, {"max_batch_tokens": 32, "max_requests_per_batch": 3}),
        ({"num_sink_tokens": 1, "position_embedding_type": "alibi"}, {"max_batch_tokens": 2, "page_size": 5}),
        ({"num_sink_tokens": 2, "position_embedding_type": "rope"}, {"max_batch_tokens": 16, "num_blocks": 7}),
        ({"num_sink_tokens": 2, "attn_implementation": "eager"}, {"max_batch_tokens": 13}),
    ],
)
def test_requests_of_mixed_lengths(fields, options):
    model = tiny_model(**fields)
    assert batched(model, PROMPTS, 14, **options) == [generated(model, prompt, 14) for prompt in PROMPTS]


def test_beside_a_stock_llama():
    model = tiny_model(position_embedding_type="rope", training_length=64)
    settings = GenerationConfig(eos_token_id=generated(model, PROMPTS[3], 5)[-1], do_sample=False)
    ours, theirs = (batched(x, PROMPTS[:10], 14, settings, num_blocks=200) for x in (model, llama_twin(model)))
    assert ours == theirs
    assert len(set(map(len, ours))) > 1


def test_in_16_bits_the_tokens_are_as_likely_as_the_reference_says():
    model, exact = tiny_model(num_sink_tokens=2).bfloat16(), tiny_model(num_sink_tokens=2).bfloat16().double()
    for prompt, tokens in zip(PROMPTS, batched(model, PROMPTS, 14, max_batch_tokens=16), strict=True):
        logits = exact(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
        assert (logits.amax(dim=1) - logits[range(14), tokens]).max() < 0.05 * logits.abs().max()


def test_requests_join_and_leave_with_their_own_sinks_and_few_pages():
    model, pages, results = tiny_model(), [], {}
    config = ContinuousBatchingConfig(page_size=4, max_batch_tokens=16, max_requests_per_batch=4)
    waiting = {str(index): (prompt, 5 + 7 * index, index % 5) for index, prompt in enumerate(PROMPTS)}
    expected = {name: generated(model, ids, count, num_sink_tokens=n) for name, (ids, count, n) in waiting.items()}
    with model.continuous_batching_context_manager(continuous_batching_config=config) as manager:
        table = manager.batch_processor.cache.layer_to_allocator[0].block_table
        model.register_forward_pre_hook(lambda *_: pages.append((len(table), max(map(len, table.values())))))
        manager.add_request([1, 2], "hangs up", max_new_tokens=10**6, streaming=True)
        manager.add_request([1, 2], "too many sinks", num_sink_tokens=5)
        while len(results) <= len(PROMPTS):
            if (result := manager.get_result(timeout=30)).is_finished():
                results[result.request_id] = result.error or result.generated_tokens
            elif waiting:  # One joins with each token of the first request.
                name, (prompt, count, sinks) = waiting.popitem()
                manager.add_request(prompt, name, max_new_tokens=count, num_sink_tokens=sinks)
            else:
                manager.cancel_request("hangs up")
    assert "num_sink_tokens must be" in results.pop("too many sinks")
    assert results == expected
    assert max(requests for requests, _ in pages) >= 4
    assert max(most for _, most in pages) == 3


def test_a_long_prompt_is_skipped_and_takes_the_calls_sinks():
    model, prompt, read = tiny_model(), random_ids(5001).tolist(), []
    expected = generated(model, prompt, 5, num_sink_tokens=3)
    model.model.embed_tokens.register_forward_hook(lambda _, inputs, __: read.append(inputs[0].numel()))
    config = ContinuousBatchingConfig(page_size=4, max_batch_tokens=8)
    [result] = model.generate_batch([prompt], None, config, max_new_tokens=5, num_sink_tokens=3).values()
    assert (result.prompt_ids, result.generated_tokens) == (prompt, expected)
    assert sum(read) < 30


def test_a_bad_prompt_fails_alone():
    model = tiny_model()
    good, *bad = model.generate_batch([PROMPTS[5], [], [1, 50], [-1]], max_new_tokens=3).values()
    assert good.generated_tokens == generated(model, PROMPTS[5], 3)
    assert all("The prompt" in result.error for result in bad)


def test_forks_and_a_kept_manager():
    model = tiny_model(num_sink_tokens=2)
    settings = GenerationConfig(do_sample=True, top_k=1, num_return_sequences=2)
    assert batched(model, PROMPTS[9:11], 6, settings) == [generated(model, x, 6) for x in PROMPTS[9:11] for _ in "ab"]
    first = model.generate_batch(PROMPTS[9:10], max_new_tokens=3, persistent_manager=True)
    assert model.init_continuous_batching() is model.init_continuous_batching()
    second = model.generate_batch(PROMPTS[9:10], max_new_tokens=3, persistent_manager=True)
    assert [x.generated_tokens for x in first.values()] == [x.generated_tokens for x in second.values()]
    [third] = model.generate_batch(PROMPTS[9:10], max_new_tokens=3, persistent_manager=True, num_sink_tokens=4).values()
    assert (
        third.generated_tokens == generated(model, PROMPTS[9], 3, num_sink_tokens=4) != generated(model, PROMPTS[9], 3)
    )
    model.destroy_cached_continuous_batching_manager()
    assert model.generation_config.eos_token_id is None


@pytest.mark.parametrize(
    ("fields", "options", "message"),
    [
        ({"retention_layers": [0]}, {}, "Retention does not"),
        ({"lookback_keys": 2}, {}, "Look-back does not"),
        ({"blockwise": False}, {}, "Full attention does not"),
        ({}, {"use_async_batching": True}, "without CUDA graphs"),
    ],
)
def test_refusals(fields, options, message):
    with pytest.raises(ValueError, match=message):
        batched(tiny_model(**fields), PROMPTS, 3, **options)
