"""Text that was tokenized elsewhere."""

import json

import datasets
import numpy as np
import pytest
import torch
from helpers import quick, sentences, stop_at, weights_in, write

from xpos_hf.data import Corpus, collate_rows, pack_documents
from xpos_hf.data.token_files import TokenFiles
from xpos_hf.errors import InputError
from xpos_hf.training import train

TEXTS = sentences(40)


@pytest.fixture
def documents(tokenizer):
    return tokenizer(TEXTS).input_ids


@pytest.fixture
def flat(documents, tokenizer):
    return np.array([token for ids in documents for token in (*ids, tokenizer.eos_token_id)])


@pytest.fixture
def recipe(tokenizer, tmp_path):
    tokenizer.save_pretrained(tmp_path / "words")
    return quick(data__tokenizer=tmp_path / "words")


def save(path, documents, flat):
    lines = lambda rows: "\n".join(map(json.dumps, rows))  # noqa: E731
    table = datasets.Dataset.from_dict({"id": [f"d{n}" for n in range(40)], "input_ids": documents})
    padded = (
        {"input_ids": [7] * (200 - len(x)) + x, "attention_mask": [0] * (200 - len(x)) + [1] * len(x)}
        for x in documents
    )
    {
        "16.bin": lambda: flat.astype(np.uint16).tofile(path),
        "32.BIN": lambda: flat.astype(np.int32).tofile(path),
        "llm.c.bin": lambda: path.write_bytes(np.int32([20240520] * 256).tobytes() + flat.astype(np.uint16).tobytes()),
        "a.parquet": lambda: table.to_parquet(path),
        "saved": lambda: table.save_to_disk(path),
        "ended.jsonl": lambda: path.write_text(lines({"Input_IDs": [*ids, int(flat[-1])]} for ids in documents)),
        "list.json": lambda: path.write_text(json.dumps([{"input_ids": x, "labels": x} for x in documents], indent=1)),
        "points.jsonl": lambda: path.write_text(lines({"input_ids": list(map(float, ids))} for ids in documents)),
        "padded.jsonl": lambda: path.write_text(lines(padded)),
        "packed.jsonl": lambda: path.write_text(
            lines({"input_ids": flat[at : at + 50].tolist()} for at in range(0, len(flat), 50))
        ),
    }[path.name]()


@pytest.mark.parametrize("separate", [True, False])
@pytest.mark.parametrize(
    "name",
    [
        *("16.bin", "32.BIN", "llm.c.bin", "a.parquet", "saved", "list.json"),
        *("ended.jsonl", "points.jsonl", "padded.jsonl", "packed.jsonl"),
    ],
)
def test_every_form_gives_the_rows_of_its_text(tokenizer, documents, flat, tmp_path, name, separate):
    save(tmp_path / name, documents, flat)
    rows = TokenFiles.of(Corpus.open(tmp_path / name), None).rows(tokenizer, 32, separate)
    expected = pack_documents(TEXTS, tokenizer, 32, keep_remainder=True, separate_documents=separate)
    torch.testing.assert_close(collate_rows([rows[at] for at in range(len(rows))]), collate_rows(list(expected)))


@pytest.mark.parametrize("column", ["text", "content"])
def test_text_beside_its_ids_counts_unless_they_are_asked_for(documents, tmp_path, column):
    datasets.Dataset.from_dict({column: TEXTS, "input_ids": [ids + [0] * 900 for ids in documents]}).to_parquet(
        tmp_path / "a.parquet"
    )
    assert TokenFiles.of(Corpus.open(tmp_path / "a.parquet"), None) is None
    assert TokenFiles.of(Corpus.open(tmp_path / "a.parquet"), "input_ids") is not None


@pytest.mark.parametrize("names", [["train.bin", "val.bin", "README.md"], ["all.bin"]])
def test_a_run_learns_from_a_folder_of_them_and_resumes(recipe, tokenizer, flat, tmp_path, names):
    folder = write(tmp_path / "ids", dict.fromkeys(names, flat.astype(np.uint16).tobytes()))
    assert train(recipe, folder, tmp_path / "a")["eval_perplexity"] < len(tokenizer) / 5
    stop_at(7, recipe, folder, tmp_path / "b")
    train(recipe, folder, tmp_path / "b")
    assert torch.equal(weights_in(tmp_path / "a"), weights_in(tmp_path / "b"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.bin", np.uint16([5] * 999 + [300]).tobytes(), "read as uint16: there is the id 300, but .* end at 299"),
        ("a.bin", np.uint32([5] * 999 + [70_000]).tobytes(), "read as uint32: there is the id 70,000"),
        ("a.bin", b"abc", "cut short"),
        ("a.bin", np.uint16([5] * 40).tobytes(), "too few tokens"),
        ("a.jsonl", '{"input_ids": [1, 2]}\n{"input_ids": [65541]}', "row 2: there is the id 65,541"),
        ("a.jsonl", '{"input_ids": [1, -100]}', "the id -100"),
        ("a.jsonl", '{"input_ids": [1, 2.5]}', "whole numbers"),
        ("a.jsonl", '{"input_ids": [[1, 2]]}', "whole numbers"),
        ("a.jsonl", '{"input_ids": [1, 2, 3], "labels": [-100, -100, 3]}', "labels leave tokens out"),
        ("a.jsonl", '{"input_ids": [1, 2]}\n{"text": "a"}', "row 2: input_ids must be"),
        ("a.jsonl", '{"input_ids": [1, 2, 3], "assistant_masks": [0, 0, 1]}', "assistant_masks leave tokens out"),
        ("a.csv", 'input_ids\n"[1, 2, 3]"\n"[4, 5]"', "holds token ids"),
    ],
    ids=range(12),
)
def test_what_is_wrong_is_refused_before_the_first_step(recipe, tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        train(recipe, write(tmp_path, {name: content}) / name, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_ids_need_their_tokenizer(flat, tmp_path):
    flat.astype(np.uint16).tofile(tmp_path / "a.bin")
    with pytest.raises(InputError, match="Give the --tokenizer that made them"):
        train(quick(), tmp_path / "a.bin", tmp_path / "run")
