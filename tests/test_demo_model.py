"""The trained checkpoint inside the package. Its attention is sharp, and so shows faults that random weights hide."""

import copy
import json
import re
from pathlib import Path

import pytest
import reference
import torch
from helpers import assert_close, left_padded, sentences
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

from xpos_hf import DEMO_MODEL, XPosCache, XPosConfig
from xpos_hf.cpu import optimize
from xpos_hf.training import load_recipe

QUESTION, NUMBER = "The code of the garden gate is", " 70413"


@pytest.fixture(scope="module")
def model():
    return AutoModelForCausalLM.from_pretrained(DEMO_MODEL)


@pytest.fixture(scope="module")
def words():
    return AutoTokenizer.from_pretrained(DEMO_MODEL)


def prompt(length, number=NUMBER):
    """A fact, about `length` words, and the question."""
    return f"{QUESTION}{number}.\n\n{' '.join(sentences(length // 50, words=50))}\n\n{QUESTION}"


def test_it_is_small_has_no_code_and_loads_in_fp32(model):
    files = list(Path(DEMO_MODEL).iterdir())
    assert isinstance(DEMO_MODEL, str)
    assert sum(file.stat().st_size for file in files) <= 8_000_000
    assert {file.suffix for file in files} == {".json", ".safetensors"}
    assert "auto_map" not in json.loads(Path(DEMO_MODEL, "config.json").read_text())
    assert {x.dtype for x in load_file(Path(DEMO_MODEL, "model.safetensors")).values()} == {torch.float16, torch.int64}
    assert model.dtype == torch.float32


def test_it_is_the_model_of_the_demo_recipe_with_xpos_blocks_and_a_global_layer(model):
    config, planned = model.config, XPosConfig(**load_recipe("demo-model").model)
    assert config.attention_settings(config.attention_block_size) == planned.attention_settings(16)
    assert (config.num_hidden_layers, config.intermediate_size) == (
        planned.num_hidden_layers,
        planned.intermediate_size,
    )
    assert (config.position_embedding_type, config.blockwise, config.shifted_layers) == ("xpos", True, [2])
    assert not config.reread_tokens


def test_its_logits_and_gradients_are_the_references(model, words):
    reference.assert_matches(copy.deepcopy(model), torch.tensor(words(prompt(50)).input_ids[-70:]))


@pytest.mark.parametrize(
    "options",
    [{}, {"prefill_chunk_size": 333}, {"num_beams": 2}, {"prompt_lookup_num_tokens": 3}, {"use_cache": False}],
    ids=str,
)
def test_each_way_of_generating_recalls_a_number_from_beyond_the_blocks(model, words, options):
    inputs = words(prompt(1500), return_tensors="pt")
    output = model.generate(**inputs, max_new_tokens=6, **options)
    assert words.decode(output[0, inputs.input_ids.shape[1] :]).startswith(NUMBER)


@pytest.mark.parametrize("kind", ["float32", "bfloat16", "float16", "optimized"])
def test_each_row_of_a_padded_batch_recalls_its_own_number(model, words, kind):
    model = optimize(copy.deepcopy(model)) if kind == "optimized" else copy.deepcopy(model).to(getattr(torch, kind))
    numbers = {900: NUMBER, 300: " 58262"}
    ids, mask = left_padded([torch.tensor(words(prompt(*case)).input_ids) for case in numbers.items()])
    replies = words.batch_decode(model.generate(ids, attention_mask=mask, max_new_tokens=6)[:, ids.shape[1] :])
    assert [reply[:6] for reply in replies] == list(numbers.values())


@torch.no_grad()
def test_it_does_not_recall_from_another_packed_document(model, words):
    first, second = words([prompt(300) + NUMBER, QUESTION + NUMBER]).input_ids
    ids, positions = torch.tensor([first + second]), torch.tensor([[*range(len(first)), *range(len(second))]])
    packed = model(ids, position_ids=positions).logits[:, len(first) :]
    assert_close(packed, model(ids[:, len(first) :]).logits)
    assert (
        words.decode(model(ids).logits[0, -5:-1].argmax(-1)) == NUMBER[-4:] != words.decode(packed[0, -5:-1].argmax(-1))
    )


def test_a_saved_cache_keeps_the_fact(model, words, tmp_path):
    ids = words(prompt(600), return_tensors="pt").input_ids
    with torch.no_grad():
        model(ids[:, :-4], logits_to_keep=1).cache.save(tmp_path / "cache")
    output = model.generate(ids, cache=XPosCache.load(tmp_path / "cache", model.config), max_new_tokens=6)
    assert words.decode(output[0, ids.shape[1] :]).startswith(NUMBER)


def test_a_pipeline_and_the_command_recall_from_past_its_longest_training_sequence(words, command, tmp_path):
    text = prompt(36_000)
    assert len(words(text).input_ids) > load_recipe("demo-model").data.long_row_length
    [result] = pipeline("text-generation", DEMO_MODEL)(text, max_new_tokens=6, do_sample=False, return_full_text=False)
    assert result["generated_text"].startswith(NUMBER)
    (tmp_path / "prompt.txt").write_text(text)
    code, output, _ = command(
        "generate", DEMO_MODEL, "--prompt-file", tmp_path / "prompt.txt", "--temperature", 0, "--max-new-tokens", 6
    )
    assert (code, NUMBER in output[-20:]) == (0, True)


def test_saving_it_gives_a_checkpoint_with_its_code(model, tmp_path):
    copy.deepcopy(model).save_pretrained(tmp_path)
    assert (tmp_path / "modeling_xpos.py").is_file()
    assert "auto_map" in json.loads((tmp_path / "config.json").read_text())


def test_the_cards_example_prints_what_the_card_says(capsys):
    card = (Path(__file__).parents[1] / "model_cards/demo.md").read_text(encoding="utf-8")
    code, printed = re.search(r"```python\n(.*?)```\s*```text\n(.*?)```", card, re.DOTALL).groups()
    exec(code, {})
    assert capsys.readouterr().out == printed
