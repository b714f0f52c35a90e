import pytest
import torch
from helpers import KernelLog, assert_close, random_ids, tiny_model
from peft import LoraConfig, get_peft_model
from torch import nn

from xpos_hf import XPosCache
from xpos_hf.model import linear


@pytest.fixture(autouse=True)
def even_for_small_layers(monkeypatch):
    monkeypatch.setattr(linear, "SMALLEST_SHARED", 0)
    monkeypatch.setattr(linear, "prefers_onednn", torch.backends.mkldnn.is_available)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)


@pytest.mark.parametrize(("rows", "shared"), [(24, True), (50, True), (7, False)])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("tokens", [(1, 1), (8, 1), (3, 5), (17, 1)])
@torch.no_grad()
def test_few_tokens_get_the_layers_own_result(rows, shared, bias, tokens):
    layer, states = nn.Linear(10, rows, bias), torch.randn(tokens[0], 6, 20)[:, -tokens[1] :, ::2]
    with KernelLog() as log:
        output = linear.linear(layer, states)
    assert_close(output, layer(states), 1e-6)
    assert ("aten.bmm.default" in log.names) == (shared and tokens != (17, 1))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@torch.no_grad()
def test_16_bits_are_left_to_the_layer(dtype):
    layer, states = nn.Linear(10, 8), torch.randn(1, 1, 10)
    with torch.autocast("cpu", dtype):
        assert torch.equal(linear.linear(layer, states), layer(states))
    assert torch.equal(linear.linear(layer.to(dtype), states.to(dtype)), layer(states.to(dtype)))


@pytest.mark.parametrize("change", ["none", "hook", "pre-hook", "forward", "adapter"])
@torch.no_grad()
def test_steps_equal_one_pass_whatever_wraps_a_layer(change):
    model, ids = tiny_model(), random_ids(2, 12)
    layer = model.model.layers[0].mlp.up_proj
    if change == "hook":
        layer.register_forward_hook(lambda _, inputs, output: 2 * output)
    elif change == "pre-hook":
        layer.register_forward_pre_hook(lambda _, inputs: 2 * inputs[0])
    elif change == "forward":
        layer.forward = lambda states: 2 * nn.Linear.forward(layer, states)
    elif change == "adapter":
        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
    cache = XPosCache(model.config)
    steps = [model(column, cache=cache).logits for column in ids.split(1, dim=1)]
    assert_close(torch.cat(steps, dim=1), model(ids).logits)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("on_amd", [True, False])
@torch.no_grad()
def test_many_tokens_get_the_layers_own_result(monkeypatch, bias, on_amd):
    monkeypatch.setattr(linear, "prefers_onednn", lambda: on_amd)
    layer, states = nn.Linear(10, 24, bias), torch.randn(3, 20, 20)[:, -9:, ::2]
    with KernelLog() as log:
        output = linear.linear(layer, states)
    assert_close(output, layer(states), 1e-6)
    assert any("mkldnn" in name for name in log.names) == on_amd


@pytest.mark.parametrize("watched", [None, "gate_proj", "act_fn"])
@pytest.mark.parametrize("activation", ["silu", "gelu"])
def test_the_gate_in_place_changes_neither_the_result_nor_what_a_hook_keeps(watched, activation):
    mlp, states, kept = tiny_model(hidden_act=activation).model.layers[0].mlp, torch.randn(2, 19, 32), []
    if watched:
        getattr(mlp, watched).register_forward_hook(lambda _, inputs, output: kept.append(output))
    expected = mlp(states)
    with torch.no_grad():
        assert_close(mlp(states), expected, 1e-6)
    if watched:
        assert_close(*kept, 1e-6)
