"""Only what we wrote is ever replaced or deleted, and a failed write leaves nothing behind."""

import json
import os
import resource
import shutil
import signal
from contextlib import contextmanager

import pytest
import torch
from helpers import QUICK, SHAPE, USERS_FILES, as_options, quick, sentences, weights_in, write, write_documents
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

from xpos_hf.convert import conversion, convert
from xpos_hf.errors import InputError
from xpos_hf.training import load_recipe, train


def contents(folder):
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def assert_kept(folder, files):
    assert {name: (folder / name).read_text() for name in files} == files


@pytest.fixture
def llama(tmp_path, tokenizer):
    LlamaForCausalLM(LlamaConfig(**SHAPE | {"vocab_size": 300})).save_pretrained(tmp_path / "llama")
    tokenizer.save_pretrained(tmp_path / "llama")
    return write(tmp_path / "llama", {"LICENSE": "theirs", "NOTICE-to-staff.docx": "private"})


@pytest.mark.parametrize("has_manifest", [True, False])
def test_overwriting_a_run_keeps_the_users_files(trained, corpus, tmp_path, has_manifest):
    train(
        load_recipe("tune-lora", {"start_from": trained, "data.row_length": 32, "training.max_steps": 1}),
        corpus,
        tmp_path,
    )
    mine = USERS_FILES | {"LICENSE": "mine", "checkpoint-1/notes.txt": "mine", "vocab.jsonl": corpus.read_text()}
    write(tmp_path, mine)
    if not has_manifest:
        (tmp_path / "_manifest.json").unlink()
    train(quick(), tmp_path / "vocab.jsonl", tmp_path, overwrite=True)
    assert_kept(tmp_path, mine)
    assert torch.equal(weights_in(tmp_path), weights_in(trained))
    assert contents(tmp_path).keys() == contents(trained).keys() | mine.keys()


def test_the_record_lists_exactly_what_a_run_wrote(trained):
    files = {
        name: len(content) for name, content in contents(trained).items() if not name.startswith(("_", "checkpoint-"))
    }
    assert json.loads((trained / "_manifest.json").read_text()) == files


def test_a_file_in_our_way_is_set_aside_and_a_module_stays(trained, corpus, tmp_path, caplog):
    run = shutil.copytree(trained, tmp_path / "run")
    write(run, {"README.md": "My words", "attention.py": "mine = 1", "checkpoint-10/a.txt": "mine"})
    train(quick(), corpus, run, overwrite=True)
    assert_kept(run, {"README.kept.md": "My words", "attention.py": "mine = 1", "checkpoint-10.kept/a.txt": "mine"})
    assert "kept as README.kept.md" in caplog.text


def test_a_record_cannot_point_outside_its_folder(trained, corpus, tmp_path):
    run, mine = shutil.copytree(trained, tmp_path / "run"), {"a.txt": "mine"}
    write(write(tmp_path, mine) / "run", {"_manifest.json": json.dumps({"../a.txt": 4, str(tmp_path / "a.txt"): 4})})
    train(quick(training__max_steps=1), corpus, run, overwrite=True)
    assert_kept(tmp_path, mine)


@pytest.mark.parametrize("has_manifest", [True, False])
def test_convert_overwrites_only_an_earlier_conversion(llama, trained, tmp_path, has_manifest):
    output = tmp_path / "out"
    convert(llama, output, block_size=4)
    assert not (output / "NOTICE-to-staff.docx").exists()
    write(output, USERS_FILES)
    if not has_manifest:
        (output / "_manifest.json").unlink()
    with pytest.raises(InputError, match="pass --overwrite"):
        convert(llama, output)
    LlamaForCausalLM.from_pretrained(llama).save_pretrained(tmp_path / "sharded", max_shard_size="40KB")
    convert(tmp_path / "sharded", output, block_size=8, dtype="bf16", overwrite=True)
    model = AutoModelForCausalLM.from_pretrained(output)
    assert (model.config.attention_block_size, model.dtype) == (8, torch.bfloat16)
    assert not {"model.safetensors", "tokenizer.json"} & contents(output).keys()
    assert_kept(output, USERS_FILES)
    for other in (llama, shutil.copytree(trained, tmp_path / "run"), tmp_path / "run/checkpoint-20"):
        before = contents(other)
        with pytest.raises(InputError, match="only an earlier conversion"):
            convert(llama, other, overwrite=True)
        assert contents(other) == before


@contextmanager
def files_of_at_most(size):
    """Writes then fail inside each library, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(("size", "strategy"), [(50_000, "steps"), (150_000, "steps"), (50_000, "no")])
def test_a_full_disk_stops_a_run_with_one_line(command, trained, corpus, tmp_path, size, strategy):
    """At the weights, at the optimizer, and in the final save. `trained` has filled the cache of rows."""
    arguments = [
        "train",
        "tiny",
        "--data",
        corpus,
        "-o",
        tmp_path,
        *as_options(QUICK | {"training.save_strategy": strategy}),
    ]
    with files_of_at_most(size):
        code, _, errors = command(*arguments)
    assert code == 1
    assert errors.splitlines()[-1].startswith(f"Error: Cannot write to {tmp_path}: the disk at /")
    assert sorted(os.listdir(tmp_path)) == ["README.md", "_manifest.json", "_run.json", "recipe.yaml"]
    assert command(*arguments)[0] == 0
    assert torch.equal(weights_in(tmp_path), weights_in(trained))


def test_a_full_disk_is_not_blamed_on_the_source(llama, tmp_path):
    with files_of_at_most(20_000), pytest.raises(OSError, match="the disk at"):
        convert(llama, tmp_path / "new/out")
    corpus = write_documents(tmp_path / "a.jsonl", sentences(300))
    with files_of_at_most(20_000), pytest.raises(InputError, match=r"the disk at.*HF_DATASETS_CACHE"):
        train(quick(), corpus, tmp_path / "new/out")
    assert not (tmp_path / "new").exists()


def test_sigterm_leaves_no_scratch_folder(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(conversion.cards, "write_conversion_card", lambda *_: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        convert(llama, tmp_path / "out")
    assert os.listdir(tmp_path) == ["llama"]
