"""A cache or a conversation, saved or live, serves only the weights and adapters that made it."""

import copy
from unittest import mock

import pytest
import torch
from helpers import chat_pair, random_ids, sentences, tiny_model
from peft import LoraConfig, get_peft_model
from transformers import BitsAndBytesConfig

import xpos_hf
from xpos_hf import XPosCache, XPosForCausalLM
from xpos_hf.chat import Conversation
from xpos_hf.model import fingerprint

IDS = random_ids(1, 21)


def lora(**options):
    return LoraConfig(task_type="CAUSAL_LM", **{"init_lora_weights": False, "target_modules": ["v_proj"]} | options)


def adapted(model):
    model = get_peft_model(model, lora(layers_to_transform=[0]))
    model.add_adapter("other", lora(layers_to_transform=[0]))
    return model.eval()


def layer(model):
    return model.get_decoder().layers[0]


CHANGES = {
    "another adapter": lambda model: model.set_adapter("other"),
    "two adapters": lambda model: model.base_model.set_adapter(["default", "other"]),
    "no adapter": lambda model: model.disable_adapter_layers(),
    "its scale": lambda model: layer(model).self_attn.v_proj.set_scale("default", 3),
    "its weights": lambda model: layer(model).self_attn.v_proj.lora_B["default"].weight.mul_(3),
    "a tiny step": lambda model: layer(model).mlp.up_proj.weight[7, 9].add_(1e-6),
    "through data": lambda model: layer(model).mlp.down_proj.weight.data.neg_(),
    "doubled": lambda model: layer(model).mlp.down_proj.weight[3].mul_(2),
    "columns negated": lambda model: layer(model).mlp.up_proj.weight[:, 2:4].neg_(),
    "columns swapped": lambda model: (weight := layer(model).mlp.up_proj.weight)[:, 2:4].copy_(weight[:, 2:4].flip(1)),
    "rows swapped": lambda model: (weight := layer(model).mlp.up_proj.weight)[2:4].copy_(weight[2:4].flip(0)),
    "new weights": lambda model: model.get_decoder().norm.load_state_dict(
        {"weight": model.get_decoder().norm.weight + 1}, assign=True
    ),
    "one number through data": lambda model: model.get_input_embeddings().weight.data[30, 5].add_(1),
}


@pytest.mark.parametrize("use", ["forward", "generate", "file"])
@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_a_cache_is_refused_after_any_change(tmp_path, change, use):
    model = adapted(tiny_model())
    cache = model(IDS[:, :-1]).cache
    cache.save(tmp_path / "cache")
    CHANGES[change](model)
    if use == "file":
        cache = XPosCache.load(tmp_path / "cache", model.config)
    elif use == "forward" and change == "one number through data":  # This leaves no sign, so generate() has to see it.
        model.generate(IDS, max_new_tokens=1, return_dict_in_generate=True)
    with pytest.raises(ValueError, match="other weights or adapters"):
        model.generate(IDS, cache=cache, max_new_tokens=1) if use == "generate" else model(IDS[:, -1:], cache=cache)
    assert cache.get_seq_length() == 20
    cache.reset()
    model(IDS[:, :-1], cache=cache)
    assert model.generate(IDS, cache=cache, max_new_tokens=1).equal(model.generate(IDS, max_new_tokens=1))


@pytest.mark.parametrize("fields", [{"rms_norm_eps": 0.1}, {"hidden_act": "gelu"}])
def test_settings_that_have_no_weights_count(fields):
    with pytest.raises(ValueError, match="other weights"):
        tiny_model(**fields)(IDS, cache=tiny_model()(IDS).cache)


@pytest.mark.parametrize("bits", [4, 8])
@torch.no_grad()
def test_quantized_weights_count(tmp_path, bits):
    def quantized(is_tuned):
        model = tiny_model(hidden_size=64, intermediate_size=64)
        (adapted(model).merge_and_unload() if is_tuned else model).save_pretrained(tmp_path / str(is_tuned))
        settings = BitsAndBytesConfig(**{f"load_in_{bits}bit": True})
        return XPosForCausalLM.from_pretrained(tmp_path / str(is_tuned), quantization_config=settings, device_map="cpu")

    model = quantized(False)
    cache = model(IDS).cache
    for same in (model, quantized(False)):
        same(IDS, cache=cache)
    with pytest.raises(ValueError, match="other weights"):
        quantized(True)(IDS, cache=cache)


@torch.no_grad()
def test_a_model_that_computes_the_same_is_served():
    model, disabled = tiny_model(), adapted(tiny_model())
    disabled.disable_adapter_layers()
    with torch.inference_mode():
        frozen = tiny_model()
    cache = model(IDS).cache
    for twin in (copy.deepcopy(model), xpos_hf.cpu.optimize(tiny_model()), disabled, frozen, tiny_model().double()):
        assert twin(IDS, cache=copy.deepcopy(cache)).cache.get_seq_length() == 42


@torch.no_grad()
def test_the_weights_are_not_read_at_each_step():
    model = tiny_model()
    cache = model(IDS[:, :-1]).cache
    with mock.patch.object(fingerprint, "_checksum", wraps=fingerprint._checksum) as checksum:
        model.generate(IDS, max_new_tokens=5)
        model(IDS[:, -1:], cache=copy.deepcopy(cache))
        assert checksum.call_count == 0
        model.generate(IDS, cache=cache, max_new_tokens=5)
        assert checksum.call_count == len(list(model.model.parameters()))


def test_a_turn_of_a_conversation_reads_them_once(tokenizer):
    model, tokenizer = chat_pair(tokenizer)
    chat = Conversation(model, tokenizer)
    chat.send("the cat")
    with mock.patch.object(fingerprint, "_checksum", wraps=fingerprint._checksum) as checksum:
        chat.send("the dog")
    assert checksum.call_count == len(list(model.model.parameters()))


@pytest.mark.parametrize("is_saved", [False, True])
@pytest.mark.parametrize("change", ["another adapter", "no adapter", "through data", "one number through data"])
def test_a_conversation_reads_its_text_afresh(tokenizer, tmp_path, caplog, change, is_saved):
    model, tokenizer = chat_pair(tokenizer)
    model, (first, second) = adapted(model), sentences(2, words=9)
    chat = Conversation(model, tokenizer)
    chat.send(first)
    chat.save(tmp_path / "chat")
    with torch.no_grad():
        CHANGES[change](model)
    if is_saved:
        chat = Conversation.load(tmp_path / "chat", model, tokenizer)
        assert "prefilled afresh" in caplog.text
    read = []
    model.get_input_embeddings().register_forward_hook(lambda _, ids, out: read.extend(ids[0][0].tolist()))
    reply = chat.send(second)
    prompt = tokenizer.apply_chat_template(chat.messages[:-1], add_generation_prompt=True).input_ids
    assert read[: len(prompt)] == prompt
    options = {"num_sink_tokens": chat.num_sink_tokens, "attention_mask": torch.ones(1, len(prompt))}
    assert reply == tokenizer.decode(model.generate(torch.tensor([prompt]), **options)[0, len(prompt) :])
