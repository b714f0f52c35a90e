"""Text that was tokenized elsewhere."""

import io
import json
import struct

import datasets
import numpy as np
import pytest
import torch
from helpers import quick, sentences, spaced_tokenizer, stop_at, weights_in, write

from xpos_hf.data import Corpus, collate_rows, pack_documents
from xpos_hf.data.prepared.token_files import TokenFiles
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


def of_llm_c(ids, count=None, magic=20240520):
    return np.int32([magic, 1, count or len(ids)] + [0] * 253).tobytes() + np.uint16(ids).tobytes()


def of_numpy(ids):
    np.save(stream := io.BytesIO(), ids)
    return stream.getvalue()


def write_megatron(path, documents):
    """Each document in two sequences, as with --split-sentences."""
    lengths = np.int32([size for ids in documents for size in (3, len(ids) - 3)])
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 4, len(lengths), len(documents) + 1)
    tables = lengths, np.int64(4 * (lengths.cumsum() - lengths)), np.arange(0, len(lengths) + 1, 2, dtype=np.int64)
    path.with_suffix(".idx").write_bytes(header + b"".join(table.tobytes() for table in tables))
    np.concatenate(documents).astype(np.int32).tofile(path)


def documents_in(path, tokenizer, **options):
    row = TokenFiles.of(Corpus.open(path, **options), None).rows(tokenizer, 4096, True)[0]
    parts = np.split(row["input_ids"], np.flatnonzero(np.array(row["position_ids"]) == 0))
    return [part.tolist() for part in parts if len(part) > 1]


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
        "64.bin": lambda: flat.astype(np.int64).tofile(path),
        "llm.c.bin": lambda: path.write_bytes(of_llm_c(flat)),
        "numpy.bin": lambda: path.write_bytes(of_numpy(flat)),
        "megatron.bin": lambda: write_megatron(path, [[*ids, flat[-1]] for ids in documents]),
        "unmasked.jsonl": lambda: path.write_text(lines({"input_ids": x + [0] * (200 - len(x))} for x in documents)),
        "collated.jsonl": lambda: path.write_text(
            lines({"input_ids": [0] * 9 + x + [0] * 9, "labels": [-100] * 9 + x + [-100] * 9} for x in documents)
        ),
        "a.parquet": lambda: table.to_parquet(path),
        "saved": lambda: table.save_to_disk(path),
        "ended.jsonl": lambda: path.write_text(lines({"Input_IDs": [*ids, int(flat[-1])]} for ids in documents)),
        "list.json": lambda: path.write_text(json.dumps([{"input_ids": x, "labels": x} for x in documents], indent=1)),
        "points.jsonl": lambda: path.write_text(lines({"input_ids": list(map(float, ids))} for ids in documents)),
        "padded.jsonl": lambda: path.write_text(lines(padded)),
        "packed.jsonl": lambda: path.write_text(
            lines({"input_ids": flat[at : at + 64].tolist()} for at in range(0, len(flat), 64))
        ),
    }[path.name]()


@pytest.mark.parametrize("separate", [True, False])
@pytest.mark.parametrize(
    "name",
    [
        *("16.bin", "32.BIN", "64.bin", "llm.c.bin", "numpy.bin", "megatron.bin", "a.parquet", "saved", "list.json"),
        *("ended.jsonl", "points.jsonl", "padded.jsonl", "unmasked.jsonl", "collated.jsonl", "packed.jsonl"),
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
        ("a.bin", np.uint32([5, 6, 0] * 333).tobytes()[:-2], r"a\.bin does not end with a whole id of the type uint32"),
        ("a.bin", of_llm_c([5, 0] * 500, count=2000), r"a\.bin should hold 2,000 ids, but has 1,000"),
        ("a.bin", of_llm_c([5, 0] * 500, magic=20240522), "holds no training text"),
        ("a.bin", of_llm_c([5, 6] * 500), "never has the tokenizer's EOS"),
        ("a.bin", np.uint16([5, 6, 0] * 300 + [0] * 900).tobytes(), r"of .*a\.bin is padding"),
        ("a.bin", b"PK\3\4" + bytes(96), "written by torch.save"),
        ("a.bin", of_numpy(np.ones(99)), "holds float64"),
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
    ids=range(19),
)
def test_what_is_wrong_is_refused_before_the_first_step(recipe, tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        train(recipe, write(tmp_path, {name: content}) / name, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_ids_need_their_tokenizer(flat, tmp_path):
    flat.astype(np.uint16).tofile(tmp_path / "a.bin")
    with pytest.raises(InputError, match="Give the --tokenizer that made them"):
        train(quick(), tmp_path / "a.bin", tmp_path / "run")


def test_documents_are_told_apart_as_their_writer_did(documents, tmp_path):
    tokenizer, ids = spaced_tokenizer(), [[5 + token % 200 for token in document] for document in documents[:9]]
    write_megatron(tmp_path / "no-eos.bin", ids)
    assert documents_in(tmp_path / "no-eos.bin", tokenizer) == ids
    with (tmp_path / "no-eos.bin").open("ab") as file:
        file.write(bytes(4))
    with pytest.raises(InputError, match="should hold"):
        documents_in(tmp_path / "no-eos.bin", tokenizer)

    np.concatenate(with_bos := [[1, *x] for x in ids]).astype(np.uint16).tofile(tmp_path / "bos.bin")
    assert documents_in(tmp_path / "bos.bin", tokenizer) == with_bos

    np.concatenate(ended := [[*x, 0] for x in ids]).astype(np.uint8).tofile(tmp_path / "own.bin")
    assert documents_in(tmp_path / "own.bin", tokenizer, separator="<unk>", encoding="uint8") == ended
    with pytest.raises(InputError, match="If <unk> ends its documents"):
        TokenFiles(Corpus.open(tmp_path / "own.bin", encoding="uint8")).check(tokenizer, True)

    truncated = [x[:20] for x in ids] + [ids[0][:7], ids[1][:9]]
    datasets.Dataset.from_dict({"input_ids": truncated}).to_parquet(tmp_path / "truncated.parquet")
    assert documents_in(tmp_path / "truncated.parquet", tokenizer) == truncated[:9] + [[*x, 2] for x in truncated[9:]]

    packed = {"input_ids": [x[:20] for x in ids], "seq_lengths": [[8, 12]] * 9}
    datasets.Dataset.from_dict(packed).to_parquet(tmp_path / "packed.parquet")
    assert documents_in(tmp_path / "packed.parquet", tokenizer) == [part for x in ids for part in (x[:8], x[8:20])]
