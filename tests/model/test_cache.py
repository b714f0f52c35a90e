"""The cache takes a call's result whole or not at all, and is never used where it would be wrong."""

import copy

import pytest
import torch
from helpers import SHAPE, KernelLog, assert_close, enlarge, random_ids, tiny_model
from transformers import LlamaConfig, LlamaForCausalLM

from xpos_hf import XPosCache
from xpos_hf.model.planning import plan_passes

KINDS = {
    "ring": ({"num_sink_tokens": 2}, False),
    "static": ({"retention_layers": [0]}, True),
    "full": ({"blockwise": False}, False),
    "mixed": ({"retention_layers": [0]}, False),
    "global": ({"global_layers": [0]}, False),
}


def contents(cache):
    tensors = [*cache.history.tensors(), *(tensor for layer in cache.layers for tensor in layer.tensors)]
    tensors += [tensor for layer in cache.layers if layer.archive for tensor in layer.archive.tensors]
    return [torch.as_tensor(tensor).tolist() for tensor in tensors]


def interrupt_at(module, call=1):
    calls = []

    def hook(*_):
        calls.append(1)
        if len(calls) == call:
            raise KeyboardInterrupt

    return module.register_forward_hook(hook)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("cached", [3, 8, 24])
@pytest.mark.parametrize("width", [1, 6, 40])
@torch.no_grad()
def test_a_failed_call_leaves_the_cache_as_it_was(kind, cached, width):
    fields, static = KINDS[kind]
    model, ids = tiny_model(**fields), random_ids(2, cached + width)
    cache = model(ids[:, :cached], cache=XPosCache(model.config, static=static)).cache
    before, other = contents(cache), random_ids(2, width, seed=1)
    for module in (model.model.layers[0], model.model.layers[1].mlp, model.lm_head):
        with interrupt_at(module), pytest.raises(KeyboardInterrupt):
            model(other, None, None, cache, logits_to_keep=1, prefill_chunk_size=4)
        assert contents(cache) == before
    with pytest.raises(IndexError):  # The last chunk's id is out of range.
        model(other.index_fill(1, torch.tensor(width - 1), 999), cache=cache, logits_to_keep=1, prefill_chunk_size=2)
    assert contents(cache) == before
    assert_close(model(ids[:, cached:], cache=cache).logits, model(ids).logits[:, cached:])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("cached", [3, 8, 24])
@torch.no_grad()
def test_an_interrupted_generate_leaves_the_cache_as_it_was(kind, cached):
    fields, static = KINDS[kind]
    model, ids = tiny_model(**fields), random_ids(1, 50)
    cache = model(ids[:, :cached], cache=XPosCache(model.config, static=static)).cache
    before = contents(cache)
    with interrupt_at(model.model.layers[0], call=9), pytest.raises(KeyboardInterrupt):
        model.generate(ids[:, : cached + 1], cache=cache, max_new_tokens=20)
    assert contents(cache) == before
    assert torch.equal(model.generate(ids, cache=cache, max_new_tokens=5), model.generate(ids, max_new_tokens=5))


@pytest.mark.parametrize("start", range(5))
@torch.no_grad()
def test_steps_cross_a_border_with_few_keys_and_keep_no_tensor_of_the_callers(start):
    model, ids = tiny_model(), random_ids(2, 12)
    whole = model(ids, position_ids=torch.arange(12)[None] + start).logits
    cache, position = XPosCache(model.config), torch.tensor([[start]])
    for at in range(12):
        assert_close(model(ids[:, at, None], position_ids=position, cache=cache).logits, whole[:, at, None])
        position += 1


@torch.no_grad()
def test_a_cache_that_was_interrupted_while_committing_refuses(monkeypatch):
    model, ids = tiny_model(), random_ids(1, 9)
    cache = model(ids).cache
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(XPosCache, "_commit", lambda *_: 1 / 0)
        model(ids[:, :1], cache=cache)
    with pytest.raises(ValueError, match="interrupted"):
        model(ids[:, :1], cache=cache)
    cache.reset()
    assert_close(model(ids, cache=cache).logits, model(ids).logits)


@pytest.mark.parametrize("width", [1, 5, 40])
@torch.no_grad()
def test_planning_changes_nothing(width):
    model, ids = tiny_model(num_sink_tokens=1), random_ids(2, width)
    cache = model(random_ids(2, 21)).cache
    before = contents(cache)
    [plan] = plan_passes(model.config, ids, cache.history_for(model.model, ids), outputs=1)
    assert (plan.after.length, contents(cache)) == (21 + width, before)


@pytest.mark.parametrize(
    "other",
    [
        {"position_embedding_type": "rope"},
        {"xpos_gamma": 0.3},
        {"xpos_scale_base": 5},
        {"rope_parameters": {"rope_theta": 50.0}},
        {"qk_norm": True},
        {"lookback_keys": 2},
        {"num_key_value_heads": 4},
        {"num_hidden_layers": 3},
        {"retention_layers": [1]},
        {"num_sink_tokens": 1},
    ],
)
def test_the_cache_of_another_model_is_refused(other):
    cache = tiny_model()(random_ids(1, 9)).cache
    with pytest.raises(ValueError, match=f"other {next(iter(other))}"):
        tiny_model(**other)(random_ids(1, 1), cache=cache)


def test_llama_refuses_our_cache():
    with pytest.raises(ValueError, match="only with xPos models"):
        enlarge(LlamaForCausalLM(LlamaConfig(**SHAPE)))(random_ids(1, 3), cache=XPosCache(tiny_model().config))


@pytest.mark.parametrize("options", [{}, {"prompt_lookup_num_tokens": 3}])
@pytest.mark.parametrize("back", [20, 45])
@torch.no_grad()
def test_a_recording_cache_goes_back_after_generate(options, back):
    model = tiny_model(num_sink_tokens=1)
    cache = XPosCache(model.config)
    cache.activate_past_recording()
    text = model.generate(random_ids(1, 8).repeat(1, 5), cache=cache, max_new_tokens=22, **options)[:, :-1]
    cache.crop(-back)
    assert_close(model(text[:, -back:], cache=cache).logits, model(text).logits[:, -back:])


@pytest.mark.parametrize("stop", [XPosCache.deactivate_past_recording, XPosCache.reset])
@torch.no_grad()
def test_recording_can_be_ended(stop):
    model, cache = tiny_model(), XPosCache(tiny_model().config)
    cache.activate_past_recording()
    assert model(random_ids(1, 30), cache=cache).cache.layers[0].keys.shape[2] == 30
    stop(cache)
    assert model(random_ids(1, 30), cache=cache).cache.layers[0].keys.shape[2] == 8


@torch.no_grad()
def test_a_step_of_padding_never_makes_a_crop_wrong():
    model, ids = tiny_model(), random_ids(1, 25)
    cache = model(ids[:, :24]).cache
    model(ids[:, 24:], attention_mask=torch.zeros(1, 1), cache=cache)
    assert_close(model(ids[:, 24:], cache=copy.deepcopy(cache)).logits, model(ids).logits[:, 24:])
    with pytest.raises(ValueError, match="cannot go back"):
        cache.crop(-2)


@torch.no_grad()
def test_full_attention_appends_without_copying_at_each_step():
    model = tiny_model(blockwise=False)
    cache, addresses = model(random_ids(1, 200)).cache, set()
    for _ in range(40):
        addresses.add(model(random_ids(1, 1), cache=cache).cache.layers[0].keys.data_ptr())
    assert len(addresses) == 1


def test_memory_follows_the_input_and_not_the_block_size():
    with KernelLog() as log:
        model = tiny_model(training_length=2 * 10**6)
        output = model.generate(random_ids(1, 3), max_new_tokens=3)
    assert log.largest < 10_000
    assert torch.equal(output, model.generate(random_ids(1, 3), max_new_tokens=3, use_cache=False))


@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static"}, {"prompt_lookup_num_tokens": 2}])
def test_generating_uses_nothing_that_apple_gpus_lack(options):
    model = tiny_model(num_sink_tokens=1)
    model(random_ids(1, 2))  # Constants are computed in float64 on the CPU, once.
    with KernelLog() as log:
        model.generate(random_ids(1, 30), max_new_tokens=9, **options)
    assert not [name for name in log.names if "_reduce" in name]
    assert torch.float64 not in log.dtypes
