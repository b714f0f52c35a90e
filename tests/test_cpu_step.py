"""A CPU's short cut for one row's step equals the reference, and gives way to whatever could notice it."""

import copy
from unittest import mock

import pytest
import reference
import torch
from helpers import KernelLog, assert_close, random_ids, tiny_model
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import AttentionInterface

from xpos_hf import XPosAttention, XPosCache, linear
from xpos_hf.attention_functions import blockwise_attention_forward

SHORT_CUT = "aten.baddbmm_.default"


@pytest.fixture(autouse=True)
def even_for_small_layers(monkeypatch):
    monkeypatch.setattr(linear, "SMALLEST_SHARED", 0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)


@torch.no_grad()
def stepped(model, ids, static=False, **options):
    """The logits token by token, and whether the steps took the short cut."""
    cache = XPosCache(model.config, static)
    with KernelLog() as log:
        logits = [model(column, cache=cache, **options).logits for column in ids.split(1, dim=1)]
    return torch.cat(logits, dim=1), SHORT_CUT in log.names


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"position_embedding_type": "rope", "num_sink_tokens": 2, "num_key_value_heads": 4},
        {"position_embedding_type": "alibi", "num_sink_tokens": 1, "num_key_value_heads": 1},
        {"qk_norm": True, "head_dim": 6, "intermediate_size": 47, "rms_norm_eps": 0.1},
        {"attention_bias": True, "mlp_bias": True},
    ],
)
def test_steps_equal_the_reference(fields, static):
    model, ids = tiny_model(**fields), random_ids(1, 22)
    logits, is_short = stepped(model, ids, static)
    assert is_short
    assert_close(logits[0], reference.logits(model, ids[0]))


@pytest.mark.parametrize("change", ["activation", "pruning", "epsilon"])
def test_it_follows_the_layers_as_they_are(change):
    model, ids = tiny_model(hidden_act="gelu" if change == "activation" else "silu"), random_ids(1, 12)
    layer = model.model.layers[1]
    if change == "pruning":
        layer.mlp.gate_proj, layer.mlp.up_proj = nn.Linear(32, 20), nn.Linear(32, 20)
        layer.mlp.down_proj = nn.Linear(20, 32)
    elif change == "epsilon":
        layer.input_layernorm.eps = 3.0
    logits, is_short = stepped(model, ids)
    assert is_short
    assert_close(logits, model(ids).logits)


def doubled(output):
    return (2 * output[0], output[1]) if isinstance(output, tuple) else 2 * output


@pytest.mark.parametrize("name", [name for name, _ in tiny_model(qk_norm=True).model.layers[0].named_modules()])
def test_a_hook_on_any_part_of_a_layer_is_called(name):
    model, ids = tiny_model(qk_norm=True), random_ids(1, 12)
    model.model.layers[1].get_submodule(name).register_forward_hook(lambda _, inputs, output: doubled(output))
    logits, is_short = stepped(model, ids)
    assert not is_short
    assert_close(logits, model(ids).logits)


@pytest.mark.parametrize("change", ["class", "registered", "adapter", "transposed", "training", "hidden states"])
def test_it_gives_way_to_other_changes(change, monkeypatch):
    model, ids = tiny_model(), random_ids(1, 12)
    if change == "class":
        stock = XPosAttention.forward
        monkeypatch.setattr(XPosAttention, "forward", lambda *args, **kwargs: doubled(stock(*args, **kwargs)))
    elif change == "registered":
        other = {"xpos_blockwise": lambda *args, **kwargs: doubled(blockwise_attention_forward(*args, **kwargs))}
        monkeypatch.setattr(AttentionInterface, "_global_mapping", AttentionInterface._global_mapping | other)
    elif change == "adapter":
        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)).eval()
    elif change == "transposed":
        layer = model.model.layers[0].mlp.up_proj
        layer.weight = nn.Parameter(layer.weight.T.contiguous().T)
    logits, is_short = stepped(model.train(change == "training"), ids, output_hidden_states=change == "hidden states")
    assert not is_short
    assert_close(logits, model(ids).logits)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bits_are_left_to_the_modules(dtype):
    model, ids = tiny_model(), random_ids(1, 12)
    with torch.autocast("cpu", dtype):
        assert not stepped(model, ids)[1]
    assert not stepped(model.to(dtype), ids)[1]


@pytest.mark.parametrize("cached", [3, 24])
@torch.no_grad()
def test_a_step_changes_neither_its_input_nor_after_a_failure_the_cache(cached):
    model, ids = tiny_model(), random_ids(1, cached + 1)
    cache, embeds = model(ids[:, :-1]).cache, torch.randn(1, 1, 32)
    given, before = embeds.clone(), copy.deepcopy(cache)
    failing = mock.patch.object(torch, "sum", side_effect=[torch.zeros(()), KeyboardInterrupt])
    with failing, pytest.raises(KeyboardInterrupt):
        model(inputs_embeds=embeds, cache=cache)
    assert torch.equal(embeds, given)
    assert all(torch.equal(now.keys, then.keys) for now, then in zip(cache.layers, before.layers, strict=True))
    assert_close(model(ids[:, -1:], cache=cache).logits, model(ids).logits[:, -1:])
