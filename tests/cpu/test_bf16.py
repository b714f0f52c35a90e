"""Products in bf16, on a processor that has instructions for them."""

import pytest
import reference
import torch
from helpers import QUICK, KernelLog, assert_close, error, llama_twin, random_ids, tiny_model
from safetensors.torch import load_file

from xpos_hf.cpu import linear, mixed
from xpos_hf.support import loading
from xpos_hf.support.loading import load_for_generation, load_for_inference
from xpos_hf.training import load_recipe, train
from xpos_hf.training.recipe.arguments import training_arguments


@pytest.fixture
def processor(monkeypatch):
    def pretend(*features):
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(features, True))

    monkeypatch.delenv("XPOS_CPU_BF16")
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    monkeypatch.setattr(linear, "MIN_WEIGHTS", 0)
    for module in (mixed, loading):
        monkeypatch.setattr(module, "has_fp16_kernel", lambda: True)
    return pretend


@torch.no_grad()
def computes_in_bf16(model, tokens=100):
    with KernelLog() as log:
        model(random_ids(1, tokens))
    return torch.bfloat16 in log.dtypes


@pytest.mark.parametrize(("feature", "is_chosen"), [("amx_bf16", True), ("avx512_bf16", True), ("avx512_f", False)])
def test_prompts_and_training_follow_the_processor(processor, feature, is_chosen, tmp_path, monkeypatch):
    processor(feature)
    tiny_model().bfloat16().save_pretrained(tmp_path)
    recipe = load_recipe("tiny", {"training.use_cpu": True})
    assert computes_in_bf16(load_for_generation(tmp_path, device="cpu")) == is_chosen
    assert training_arguments(recipe, tmp_path).bf16 == is_chosen
    monkeypatch.setenv("XPOS_CPU_BF16", "0")
    assert not computes_in_bf16(load_for_generation(tmp_path, device="cpu"))
    assert not training_arguments(recipe, tmp_path).bf16


def test_fp32_stays_where_it_is_asked_for_or_no_slower(processor, tmp_path):
    processor("amx_bf16")
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        tiny_model().to(dtype).save_pretrained(tmp_path)
        assert computes_in_bf16(load_for_generation(tmp_path, device="cpu")) == (dtype is torch.bfloat16)
    assert not computes_in_bf16(load_for_generation(tmp_path, device="cpu"), tokens=20)
    assert not computes_in_bf16(load_for_generation(tmp_path, device="cpu", dtype="float32"))
    assert not computes_in_bf16(load_for_inference(tmp_path, device="cpu"))  # As `eval` loads it.
    assert not training_arguments(
        load_recipe("tiny", {"training.use_cpu": True, "training.bf16": False}), tmp_path
    ).bf16


@torch.no_grad()
def test_a_prompt_is_no_further_from_the_reference_than_a_stock_llamas_in_bf16(processor, tmp_path):
    processor("avx512_bf16")
    model, ids = tiny_model(position_embedding_type="rope", training_length=200).bfloat16(), random_ids(1, 100)
    model.save_pretrained(tmp_path)
    expected = reference.logits(model, ids[0])
    output = load_for_generation(tmp_path, device="cpu")(ids)
    assert 1e-4 < error(output.logits[0], expected) < error(llama_twin(model).bfloat16()(ids).logits[0], expected)
    assert output.cache.layers[0].keys.dtype == torch.float32


def test_a_run_in_bf16_keeps_its_weights_in_fp32(processor, corpus, trained, tmp_path):
    processor("avx512_bf16")
    train(load_recipe("tiny", QUICK | {"training.use_cpu": True}), corpus, tmp_path)
    ours, in_fp32 = (load_file(x / "model.safetensors")["model.norm.weight"] for x in (tmp_path, trained))
    assert ours.dtype == torch.float32
    assert not torch.equal(ours, in_fp32)
    assert_close(ours, in_fp32, 0.01)
