"""The number of sinks is a choice of each cache and each call."""

import pytest
import torch
from helpers import assert_close, left_padded, random_ids, tiny_model
from transformers import GenerationConfig

from xpos_hf import XPosCache

GREEDY = {"max_new_tokens": 9, "pad_token_id": 0}


@pytest.mark.parametrize("fields", [{}, {"lookback_keys": 2}, {"position_embedding_type": "alibi"}])
@pytest.mark.parametrize(
    "options", [{}, {"use_cache": False}, {"num_beams": 2}, {"prompt_lookup_num_tokens": 2}, {"prefill_chunk_size": 4}]
)
def test_a_call_generates_as_a_model_with_that_many_sinks(fields, options):
    model, twin = (tiny_model(num_sink_tokens=count, **fields) for count in (1, 3))
    ids, options = random_ids(1, 30), options | GREEDY | {"output_logits": True, "return_dict_in_generate": True}
    expected = torch.cat(twin.generate(ids, **options).logits)
    assert_close(torch.cat(model.generate(ids, num_sink_tokens=3, **options).logits), expected)
    assert not torch.allclose(model.generate(ids, **options).logits[0], expected[:1], atol=1e-3)
    assert model.config.num_sink_tokens == 1


def test_a_cache_a_forward_pass_and_a_generation_config_take_it_too():
    model, twin = tiny_model(), tiny_model(num_sink_tokens=4)
    ids, mask = left_padded([random_ids(1, length)[0] for length in (30, 17)])
    expected = twin.generate(ids, attention_mask=mask, **GREEDY)
    for static in (False, True):
        cache = XPosCache(model.config, static, num_sink_tokens=4)
        assert model.generate(ids, attention_mask=mask, cache=cache, **GREEDY).equal(expected)
    settings = GenerationConfig(num_sink_tokens=4, **GREEDY)
    assert model.generate(ids, settings, attention_mask=mask).equal(expected)
    assert_close(model(ids[:1], num_sink_tokens=4, use_cache=False).logits, twin(ids[:1]).logits)
    assert model(ids, num_sink_tokens=4).cache.num_sink_tokens == 4


def test_an_assistant_keeps_its_own():
    model, ids = tiny_model(training_length=16), random_ids(1, 40)
    drafted = model.generate(ids, num_sink_tokens=7, assistant_model=tiny_model(seed=1), **GREEDY)
    assert drafted.equal(model.generate(ids, num_sink_tokens=7, **GREEDY))


@pytest.mark.parametrize("count", [-1, 5, 2.0, True])
def test_a_number_that_cannot_work_is_refused(count):
    with pytest.raises(ValueError, match=r"from 0 to attention_block_size \(4\)"):
        tiny_model().generate(random_ids(1, 3), num_sink_tokens=count, **GREEDY)


def test_a_cache_with_other_sinks_is_refused():
    model, ids = tiny_model(), random_ids(1, 3)
    for call in (model, model.generate):
        with pytest.raises(ValueError, match="keeps 2 sinks"):
            call(ids, cache=XPosCache(model.config, num_sink_tokens=2), num_sink_tokens=3)
