"""Matrices in 16 bits, with all else in fp32."""

import copy
import json

import pytest
import reference
import torch
from helpers import assert_close, error, llama_twin, random_ids, sentences, tiny_model
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from xpos_hf import XPosCache
from xpos_hf.convert import convert
from xpos_hf.cpu import linear, mixed, optimize
from xpos_hf.support import loading
from xpos_hf.support.loading import load_for_inference

both_dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


@pytest.fixture(autouse=True)
def even_for_small_layers(monkeypatch):
    monkeypatch.setattr(linear, "MIN_WEIGHTS", 0)
    monkeypatch.setattr(mixed, "WIDENED_AT_ONCE", 1000)
    for module in (mixed, loading):
        monkeypatch.setattr(module, "has_fp16_kernel", lambda: True)


def mixed_twin(model):
    return optimize(copy.deepcopy(model), mixed_precision=True)


@torch.inference_mode()
def stepwise(model, ids, prompt=20):
    cache = XPosCache(model.config)
    parts = ids[None, :prompt], *ids[None, prompt:].split(1, dim=1)
    return torch.cat([model(part, cache=cache).logits[0] for part in parts])


@both_dtypes
@pytest.mark.parametrize(
    "fields",
    [
        {"num_sink_tokens": 2, "tie_word_embeddings": True},
        {"attention_bias": True, "mlp_bias": True, "qk_norm": True, "global_layers": [1]},
        {"retention_layers": [0], "position_embedding_type": "alibi"},
    ],
)
def test_a_prompt_is_exact_and_a_step_is_closer_than_in_bf16(dtype, fields):
    model, ids = tiny_model(**fields).bfloat16().to(dtype), random_ids(40)
    logits, expected = stepwise(mixed_twin(model), ids), reference.logits(model, ids)
    assert logits.dtype == torch.float32
    assert_close(logits[:20], expected[:20])
    assert 1e-5 < error(logits, expected) < error(stepwise(model.bfloat16(), ids), expected) / 4


@pytest.mark.parametrize("tokens", [1, 3, 4, 20])
@pytest.mark.parametrize(("inputs", "weights"), [(1, 1), (1e6, 1e-3), (3e3, 1e2), (1e-7, 1), (0, 1), (1, 1e6)])
@torch.no_grad()
def test_numbers_outside_the_range_of_fp16_lose_nothing(tokens, inputs, weights):
    model = tiny_model().bfloat16()
    weight = model.lm_head.weight.mul_(weights).float()
    states = inputs * torch.randn(1, tokens, 32, generator=torch.Generator().manual_seed(0))
    expected = nn.functional.linear(states, weight)
    assert (mixed_twin(model).lm_head(states) - expected).abs().max() <= 1e-3 * expected.abs().max()


@torch.no_grad()
def test_activations_past_65504_leave_the_logits_closer_than_in_bf16():
    model, ids, largest = tiny_model().bfloat16(), random_ids(40), []
    mlp = model.model.layers[0].mlp
    mlp.up_proj.weight *= 2**15
    mlp.down_proj.register_forward_pre_hook(lambda _, inputs: largest.append(inputs[0].abs().max()))
    expected = reference.logits(model, ids)
    ours = error(stepwise(mixed_twin(model), ids), expected)
    assert max(largest[1:]) > 65_504
    assert ours < error(stepwise(model, ids), expected) / 4


@both_dtypes
@pytest.mark.parametrize("is_tied", [False, True])
@torch.no_grad()
def test_what_is_saved_is_the_checkpoints_own_bits(tmp_path, dtype, is_tied):
    model = tiny_model(tie_word_embeddings=is_tied, mlp_bias=True).to(dtype)
    model.lm_head.weight[40, :4] = torch.tensor([1.2345e-6, -7e-12, 1e-40, -0.0])
    model.model.layers[0].mlp.up_proj.weight[0, 0] = torch.finfo(dtype).max
    model.save_pretrained(tmp_path / "plain")
    fast = copy.deepcopy(optimize(load_for_inference(tmp_path / "plain"), mixed_precision=True))
    assert fast.lm_head.weight.dtype == torch.float16
    assert (fast.lm_head.weight is fast.model.embed_tokens.weight) == is_tied
    fast.save_pretrained(tmp_path / "fast")
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("plain", "fast")}) == 1
    assert f"torch.{json.loads((tmp_path / 'fast/config.json').read_text())['dtype']}" == str(dtype)

    other = tiny_model(seed=1, tie_word_embeddings=is_tied, mlp_bias=True).to(dtype).state_dict()
    fast.load_state_dict(other)
    assert fast.state_dict().keys() == other.keys()
    assert all(torch.equal(weight, other[name]) for name, weight in fast.state_dict().items())


def test_the_commands_keep_16_bits_unless_fp32_is_asked_for_or_faster(tmp_path, monkeypatch):
    (model := tiny_model(vocab_size=2000).bfloat16()).save_pretrained(tmp_path)
    fast = load_for_inference(tmp_path)
    assert {x.dtype for x in fast.parameters() if x.ndim == 2} == {torch.float16}
    expected = stepwise(optimize(model.float()), random_ids(24))
    assert torch.equal(stepwise(load_for_inference(tmp_path, dtype="float32"), random_ids(24)), expected)
    monkeypatch.setattr(loading, "has_fp16_kernel", lambda: False)
    assert torch.equal(stepwise(load_for_inference(tmp_path), random_ids(24)), expected)


def test_it_can_be_widened_again_and_shares_its_caches_with_fp32():
    model, ids = tiny_model().bfloat16(), random_ids(1, 24)
    fast = mixed_twin(model)
    cache = model.float()(ids[:, :15]).cache
    assert_close(fast(ids[:, 15:], cache=cache).logits, model(ids).logits[:, 15:])
    assert_close(stepwise(fast.double(), ids[0]), reference.logits(model, ids[0]), 1e-6)


def test_other_models_are_refused_or_left_as_they_are(tmp_path):
    assert optimize(tiny_model(), mixed_precision=True).lm_head.weight.dtype == torch.float32
    with pytest.raises(ValueError, match="any adapter merged"):
        optimize(get_peft_model(tiny_model().bfloat16(), LoraConfig()), mixed_precision=True)
    with pytest.raises(ValueError, match="needs an xPos model"):
        optimize(llama := llama_twin(tiny_model()).bfloat16(), mixed_precision=True)
    llama.save_pretrained(tmp_path)
    assert load_for_inference(tmp_path).dtype == torch.float32


@pytest.mark.download
def test_a_real_model_is_closer_to_fp32_than_in_bf16(tmp_path, monkeypatch):
    monkeypatch.undo()
    convert("HuggingFaceTB/SmolLM2-135M", tmp_path)
    ids = AutoTokenizer.from_pretrained(tmp_path)(mixed.__doc__ + sentences(1)[0], return_tensors="pt").input_ids[
        0, :32
    ]
    expected = stepwise(load_for_inference(tmp_path, device="cpu", dtype="float32"), ids, prompt=31)
    ours = error(stepwise(load_for_inference(tmp_path, device="cpu"), ids, prompt=1), expected)
    assert ours < error(stepwise(AutoModelForCausalLM.from_pretrained(tmp_path), ids, prompt=31), expected) / 4
