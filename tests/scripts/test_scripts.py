"""Each script runs from end to end, at a size at which its figures mean nothing."""

import copy
import json
from pathlib import Path

import pytest
from helpers import QUICK, SHAPE, as_options, enlarge, python, sentences, write_documents
from transformers import LlamaConfig, LlamaForCausalLM

SCRIPTS = Path(__file__).parents[2] / "scripts"
pytestmark = pytest.mark.slow


@pytest.fixture
def books(tmp_path):
    (tmp_path / "books").mkdir()
    write_documents(tmp_path / "books/train.jsonl", sentences(30, words=150))
    write_documents(tmp_path / "books/validation.jsonl", sentences(3, words=2500, seed=1))
    return tmp_path / "books"


@pytest.fixture
def llama(tmp_path, tokenizer):
    config = LlamaConfig(**SHAPE | {"vocab_size": 300}, max_position_embeddings=128)
    enlarge(LlamaForCausalLM(config)).save_pretrained(tmp_path / "llama")
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}\n{% endfor %}"
    tokenizer.save_pretrained(tmp_path / "llama")
    return tmp_path / "llama"


def test_every_script_has_a_test():
    assert {f"test_{file.stem}" for file in SCRIPTS.glob("*.py") if "__main__" in file.read_text()} <= globals().keys()


def test_benchmark(tmp_path):
    output = python(SCRIPTS / "benchmark.py", "--tiny", "--plot", tmp_path / "plot.png").stdout
    assert output.count("× speed") == 40
    assert "× time" in output
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_measure_conversion(books, llama, tmp_path):
    models = ["--model", llama]
    python(SCRIPTS / "measure_conversion.py", "--data", books, "--output", tmp_path / "out", "--unit", 16, *models)
    results = {file.stem: json.loads(file.read_text()) for file in (tmp_path / "out").glob("*.json")}
    assert len(results) == 10
    assert len(results["far-xpos"]["loss"]) == 8


def test_measure_lookback(llama, tmp_path):
    config = LlamaConfig.from_pretrained(llama, max_position_embeddings=768)
    config.save_pretrained(llama)
    (tmp_path / "long").mkdir()
    for seed, split in enumerate(["train", "validation"]):
        write_documents(tmp_path / f"long/{split}.jsonl", sentences(3, words=12_500, seed=seed))
    options = ["--data", tmp_path / "long", "--model", llama, "--chat-model", llama, "--block-size", 48]
    output = python(SCRIPTS / "measure_lookback.py", *options, "--output", tmp_path / "out").stdout
    assert all(row in output for row in ("B = 96, k = 8", "3,072: Look-back", "12,288: Look-back", "k = 0", "Decoding"))
    assert (tmp_path / "out/retrieval.png").is_file()


def test_reproduce_paper(books, tmp_path):
    options = [*as_options(QUICK | {"training.max_steps": 2}), "--copying-steps", 2]
    python(SCRIPTS / "reproduce_paper.py", "--data", books, "--output", tmp_path / "out", "--seeds", 2, *options)
    summary = (tmp_path / "out/summary.md").read_text()
    assert all(name in summary for name in ("xPos, blockwise", "RoPE, full", "ALiBi, full", "Mixed", "RoPE, look-back"))
    assert {file.stem for file in (tmp_path / "out").glob("*.png")} == {"perplexity", "recall", "retention", "copying"}


def test_measure_recipe(books, tmp_path):
    options = ["--steps", 4, "--seeds", 2, *as_options(QUICK)]
    output = python(SCRIPTS / "measure_recipe.py", "--data", books, "--output", tmp_path / "out", *options).stdout
    assert all(row in output for row in ("AdamW, 4 steps", "Muon, 4 steps", "Muon, 2 steps"))
