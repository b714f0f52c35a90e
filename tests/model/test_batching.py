"""`generate_batch` gives each prompt the tokens of `generate()`."""

import pytest
import torch
from helpers import llama_twin, random_ids, tiny_model
from transformers import ContinuousBatchingConfig, GenerationConfig

PROMPTS = [random_ids(length, seed=length).tolist() for length in (9, 1, 2, 4, 61, 8, 13, 200, 30)]


def alone(model, **options):
    rows = [torch.tensor([ids]) for ids in PROMPTS]
    return [model.generate(x, attention_mask=x >= 0, **options)[0, x.shape[1] :].tolist() for x in rows]


def batched(model, *arguments, **options):
    results = model.generate_batch(PROMPTS, *arguments, **options)
    assert [result.prompt_ids for result in results.values()] == PROMPTS
    return [result.generated_tokens for result in results.values()]


@pytest.mark.parametrize(
    "fields",
    [
        {"num_sink_tokens": 3, "qk_norm": True},
        {"position_embedding_type": "alibi"},
        {"retention_layers": [0]},
        {"global_layers": [0]},
        {"lookback_keys": 2},
        {"blockwise": False},
        {"prompt_blocks": 2},
    ],
    ids=str,
)
def test_every_kind_of_model(fields):
    model = tiny_model(**fields)
    assert batched(model, max_new_tokens=10) == alone(model, max_new_tokens=10)


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 5.0, "pad_token_id": 7},
        {"no_repeat_ngram_size": 2},
        {"eos_token_id": [3, 11, 20, 33], "min_new_tokens": 2},
        {"eos_token_id": list(range(1, 40)), "min_length": 12},
        {"num_beams": 2},
        {"prompt_lookup_num_tokens": 2},
    ],
    ids=str,
)
def test_a_checkpoints_own_settings_hold(settings):
    model = tiny_model()
    model.generation_config.update(max_new_tokens=10, **settings)
    assert batched(model) == alone(model)


def test_beside_a_stock_llama():
    model = tiny_model(position_embedding_type="rope", training_length=512)
    settings = GenerationConfig(eos_token_id=alone(model, max_new_tokens=5)[3][-1], do_sample=False, max_new_tokens=14)
    pages = ContinuousBatchingConfig(page_size=4, num_blocks=200, max_batch_tokens=64)
    ours, theirs = (batched(x, settings, pages) for x in (model, llama_twin(model)))
    assert ours == theirs
    assert len(set(map(len, ours))) > 1


def test_in_16_bits_the_tokens_are_as_likely_as_the_reference_says():
    model, exact = tiny_model(num_sink_tokens=2).bfloat16(), tiny_model(num_sink_tokens=2).bfloat16().double()
    for prompt, tokens in zip(PROMPTS, batched(model, max_new_tokens=14), strict=True):
        logits = exact(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
        assert (logits.amax(dim=1) - logits[range(14), tokens]).max() < 0.05 * logits.abs().max()


def test_batches_keep_to_their_size_and_take_the_calls_sinks_and_samples():
    model, sizes = tiny_model(), []
    expected = alone(model, max_new_tokens=3, num_sink_tokens=3)
    model.register_forward_pre_hook(lambda *x: sizes.append(len(x[2]["input_ids"])), with_kwargs=True)
    options = {"max_new_tokens": 3, "num_sink_tokens": 3, "do_sample": True, "top_k": 1, "num_return_sequences": 2}
    results = model.generate_batch(PROMPTS, None, ContinuousBatchingConfig(max_requests_per_batch=4), **options)
    assert [result.generated_tokens for result in results.values()] == [x for x in expected for _ in range(2)]
    assert sizes == [8] * 6 + [2] * 3


def test_refusals():
    with pytest.raises(ValueError, match="empty"):
        tiny_model().generate_batch([[1], []])
    with pytest.raises(ValueError, match="xpos-hf serve"), tiny_model().continuous_batching_context_manager():
        pass
