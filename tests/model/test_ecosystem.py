"""Trainer, PEFT, tensor parallelism and export, where possible beside a stock model."""

import peft
import pytest
import torch
from helpers import SHAPE, TORCHRUN, assert_close, enlarge, llama_twin, llama_weights, python, random_ids, tiny_model
from transformers import (
    AutoModelForCausalLM,
    BitsAndBytesConfig,
    LlamaConfig,
    LlamaForCausalLM,
    Qwen3Config,
    Qwen3ForCausalLM,
    Trainer,
    TrainingArguments,
)

needs_torch_2_13 = pytest.mark.skipif(torch.__version__ < "2.13", reason="it cannot prove a stride for every length")


def rope_model(**fields):
    """On up to 16 tokens, it computes what Llama does."""
    return tiny_model(position_embedding_type="rope", training_length=16, **fields)


@pytest.mark.parametrize("lora", [False, True])
def test_label_smoothing_gives_llamas_loss(tmp_path, lora):
    def loss(model):
        if lora:
            model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
        args = TrainingArguments(tmp_path, max_steps=1, label_smoothing_factor=0.1, save_strategy="no", use_cpu=True)
        rows = [{"input_ids": ids, "labels": ids} for ids in random_ids(8, 13)]
        return Trainer(model, args, train_dataset=rows).train().training_loss

    assert loss(rope_model()) == pytest.approx(loss(llama_twin(rope_model())), rel=1e-5)


@pytest.mark.parametrize("method", [peft.LoraConfig, peft.IA3Config, peft.LoHaConfig, peft.LNTuningConfig])
def test_peft_adapts_the_modules_that_it_adapts_in_llama(method):
    def trainable(model):
        adapted = peft.get_peft_model(model, method(task_type="CAUSAL_LM"))
        return {name for name, weight in adapted.named_parameters() if weight.requires_grad}

    assert trainable(rope_model()) == trainable(llama_twin(rope_model())) != set()


def test_prompt_tuning_generates_what_llama_does():
    def generated(model):
        torch.manual_seed(0)
        adapted = peft.get_peft_model(model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
        ids = random_ids(2, 5)
        return adapted.generate(input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=6).tolist()

    assert generated(rope_model()) == generated(llama_twin(rope_model()))


def test_qk_norm_is_qwen3s():
    qwen, ids = enlarge(Qwen3ForCausalLM(Qwen3Config(**SHAPE, head_dim=8))), random_ids(2, 16)
    model = rope_model(qk_norm=True)
    model.load_state_dict(qwen.state_dict())
    assert_close(model(ids).logits, qwen(ids).logits)


def test_attention_weights_have_llamas_gradients():
    def gradients(model):
        output = model(random_ids(2, 13), output_attentions=True)
        return torch.stack(torch.autograd.grad(output.logits.square().sum(), output.attentions))

    llama = llama_twin(rope_model())
    llama.set_attn_implementation("eager")
    assert_close(gradients(rope_model()), gradients(llama))


@pytest.mark.parametrize("asked", [True, 0, -1, [1, -3, 9]])
def test_hidden_states_are_selected_by_index(asked):
    model, ids = rope_model(), random_ids(2, 13)
    every = llama_twin(model)(ids, output_hidden_states=True).hidden_states
    indices = {"True": {0, 1, 2}, "0": {0}, "-1": {2}, "[1, -3, 9]": {0, 1}}[str(asked)]
    states = model(ids, output_hidden_states=asked).hidden_states
    assert [state is not None for state in states] == [index in indices for index in range(3)]
    for index in indices:
        assert_close(states[index], every[index])


@pytest.mark.parametrize("kept", [torch.tensor([[1, 4], [0, 2]]), random_ids(2, 13) > 25])
def test_logits_to_keep_for_each_row(kept):
    model, ids = rope_model(), random_ids(2, 13)
    assert_close(model(ids, logits_to_keep=kept).logits, llama_twin(model)(ids, logits_to_keep=kept).logits)


@pytest.mark.parametrize(
    ("fields", "inputs"),
    [
        ({}, []),
        pytest.param({"position_embedding_type": "alibi"}, ["attention_mask", "position_ids"], marks=pytest.mark.slow),
        pytest.param({"num_sink_tokens": 2, "qk_norm": True}, ["attention_mask"], marks=pytest.mark.slow),
        pytest.param({"blockwise": False}, [], marks=pytest.mark.slow),
        pytest.param({"retention_layers": [0]}, [], marks=[pytest.mark.slow, needs_torch_2_13]),
    ],
)
@pytest.mark.parametrize("example", [6, 19])
@torch.no_grad()
def test_one_exported_graph_serves_every_length(fields, inputs, example):
    def arguments(length):
        ids = random_ids(2, length)
        extras = {"attention_mask": (ids > 9).long(), "position_ids": torch.arange(length).repeat(2, 1) % 11}
        return {"input_ids": ids} | {name: extras[name] for name in inputs}

    model, length = tiny_model(**fields), torch.export.Dim("length", min=2, max=10**6)
    shapes = {name: {1: length} for name in arguments(example)}
    exported = torch.export.export(model, (), arguments(example), dynamic_shapes=shapes).module()
    for width in (2, 4, 8, 9, 16, 70, 133):
        given = arguments(width)
        real = given.get("attention_mask", given["input_ids"]) > 0
        assert_close(exported(**given).logits[real], model(**given).logits[real])


TENSOR_PARALLEL = """
import sys, torch, xpos_hf
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig
from xpos_hf.support.processes import pause_at_exit

for folder in sys.argv[1:]:
    model = AutoModelForCausalLM.from_pretrained(folder, distributed_config=DistributedConfig(tp_size=2))
    attention = model.model.layers[0].self_attn
    assert 2 * attention.q_proj.weight.to_local().numel() == attention.q_proj.weight.numel()
    ids = torch.load("ids.pt")
    output = model(ids, labels=ids)
    output.loss.backward()
    whole = [getattr(weight.grad, "full_tensor", weight.grad.clone)().flatten() for weight in model.parameters()]
    results = output.logits, torch.cat(whole), model.generate(ids, max_new_tokens=9)
    model.save_pretrained(f"{folder}-saved")
    if torch.distributed.get_rank() == 1:
        torch.save(results, f"{folder}.pt")
pause_at_exit()
torch.distributed.barrier()
torch.distributed.destroy_process_group()
"""


@pytest.mark.slow
def test_two_tensor_parallel_processes_equal_one(tmp_path):
    ids = random_ids(2, 21)
    models = {
        "xpos": tiny_model(
            num_sink_tokens=2, qk_norm=True, tie_word_embeddings=True, global_layers=[0], global_head_dim=8
        ),
        "mixed": tiny_model(
            position_embedding_type="alibi", retention_layers=[1], attention_bias=True, lookback_keys=2
        ),
    }
    for name, model in models.items():
        model.save_pretrained(tmp_path / name)
    torch.save(ids, tmp_path / "ids.pt")
    (tmp_path / "run.py").write_text(TENSOR_PARALLEL)
    python(*TORCHRUN, "run.py", *models, cwd=tmp_path)
    for name, model in models.items():
        logits, gradients, generated = torch.load(tmp_path / f"{name}.pt")
        output = model(ids, labels=ids)
        output.loss.backward()
        assert_close(logits, output.logits)
        assert_close(gradients, torch.cat([weight.grad.flatten() for weight in model.parameters()]))
        assert torch.equal(generated, model.generate(ids, max_new_tokens=9))
        assert_close(type(model).from_pretrained(tmp_path / f"{name}-saved")(ids).logits, output.logits)


def test_bitsandbytes_quantizes_it_as_it_does_llama(tmp_path):
    shape, ids = (
        SHAPE | {"hidden_size": 64, "intermediate_size": 64},
        random_ids(1, 8),
    )  # It packs 64 weights at a time.
    model, llama = tiny_model(**shape, position_embedding_type="rope"), LlamaForCausalLM(LlamaConfig(**shape))
    llama.load_state_dict(llama_weights(model))
    model.save_pretrained(tmp_path / "ours"), llama.save_pretrained(tmp_path / "llama")
    options = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True), "device_map": "cpu"}
    ours, llama = (AutoModelForCausalLM.from_pretrained(tmp_path / name, **options) for name in ("ours", "llama"))
    ours.save_pretrained(tmp_path / "saved")
    with torch.no_grad():
        assert_close(ours(ids).logits, llama(ids).logits)
        assert not ours(ids).logits.allclose(model(ids).logits, atol=1e-2)
    reloaded, prompt = AutoModelForCausalLM.from_pretrained(tmp_path / "saved", device_map="cpu"), random_ids(1, 30)
    assert reloaded.generate(prompt, max_new_tokens=9).equal(ours.generate(prompt, max_new_tokens=9, use_cache=False))
