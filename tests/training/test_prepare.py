"""Rows that are prepared ahead of a run."""

import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import time

import datasets
import pytest
import torch
from helpers import (
    QUICK,
    USERS_FILES,
    as_options,
    quick,
    sentences,
    spaced_tokenizer,
    stop_at,
    weights_in,
    write,
    write_documents,
)
from transformers import AutoTokenizer

from xpos_hf.data import Corpus, collate_rows, hold_out, pack_documents
from xpos_hf.data.packing import text_packer
from xpos_hf.data.prepared import record, writer
from xpos_hf.data.prepared.record import PreparedSplit
from xpos_hf.errors import InputError
from xpos_hf.training import prepare, prepare_data, train

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only forked workers see the tests' small shards.")


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr(writer, "SHARD_CHARACTERS", 5000)
    monkeypatch.setattr(writer, "_BATCH_BYTES", 20_000)


@pytest.fixture
def files(tmp_path):
    for seed in range(5):
        write_documents(write(tmp_path / "texts", {f"{seed}.jsonl": ""}) / f"{seed}.jsonl", sentences(70, seed=seed))
    return tmp_path / "texts"


@pytest.fixture
def chats(tmp_path):
    pairs = ({"prompt": text[:9], "completion": text[9:]} for text in sentences(200, words=4))
    return write(tmp_path, {"chats.jsonl": "\n".join(map(json.dumps, pairs))}) / "chats.jsonl"


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.glob("[!.]*") if file.is_file()}


@pytest.mark.parametrize(("kind", "separate"), [("corpus", True), ("corpus", False), ("chats", False)])
def test_one_shard_has_the_rows_that_a_run_would_pack(request, tmp_path, kind, separate):
    source = request.getfixturevalue(kind)
    prepare(quick(), source, tmp_path / "out")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    for split, side in zip(("train", "validation"), hold_out(Corpus.open(source)), strict=True):
        expected = pack_documents(side, tokenizer, 32, keep_remainder=True, separate_documents=separate)
        stored = PreparedSplit(tmp_path / "out", 0, split).rows(tokenizer, 32, separate)
        assert stored[0] and len(pickle.dumps(stored)) < 1000  # A spawned worker is not sent the rows.
        actual = collate_rows([pickle.loads(pickle.dumps(stored))[index] for index in range(len(stored))])
        torch.testing.assert_close(actual, collate_rows(list(expected)))


def test_shards_that_cut_a_document_lose_and_add_no_token(tmp_path, small_shards):
    """With a tokenizer that puts BOS and a space before each text."""
    text = " ".join(sentences(600))
    (tokenizer := spaced_tokenizer([text])).save_pretrained(tmp_path / "words")
    write(tmp_path, {"d/train.txt": text, "d/validation.txt": text[:500]})
    totals = prepare(
        quick(data__tokenizer=tmp_path / "words", model__training_length=1024), tmp_path / "d", tmp_path / "o"
    )
    loaded = datasets.load_dataset(str(tmp_path / "o"))
    assert [token for row in loaded["train"]["input_ids"] for token in row] == [*tokenizer(text).input_ids, 2]
    assert set(loaded) == {"train", "validation"}
    assert totals["shards"] > 3
    assert totals["bytes"] < 2.5 * totals["tokens"]


def test_the_rows_do_not_depend_on_the_workers(files, tmp_path, small_shards):
    totals = [prepare(quick(), files, tmp_path / str(jobs), jobs=jobs) for jobs in (1, 3)]
    assert contents(tmp_path / "1") == contents(tmp_path / "3")
    assert totals[0] == totals[1]
    assert len({name.split("-")[1] for name in contents(tmp_path / "1") if name.startswith("train")}) == 3


def test_after_a_worker_dies_only_the_missing_shards_are_written(files, tmp_path, small_shards, monkeypatch):
    prepare(quick(), files, tmp_path / "unbroken")
    pack, done = writer.pack_chunk, []
    with monkeypatch.context() as patch, pytest.raises(OSError, match="lower --jobs"):
        die = lambda: os.kill(os.getpid(), signal.SIGKILL)  # noqa: E731
        patch.setattr(writer, "pack_chunk", lambda *args: die() if len(done) == 8 else done.append(1) or pack(*args))
        prepare(quick(), files, tmp_path / "broken", jobs=1)
    whole = {file: file.stat().st_mtime_ns for file in (tmp_path / "broken").glob("*.arrow")}
    assert len(whole) == 8
    with pytest.raises(InputError, match="not fully prepared"):
        train(quick(), tmp_path / "broken", tmp_path / "run")
    prepare(quick(data__streaming=True), files, tmp_path / "broken", jobs=2)
    assert contents(tmp_path / "broken") == contents(tmp_path / "unbroken")
    assert whole == {file: file.stat().st_mtime_ns for file in whole}


TASK = """
import os, sys, time
from xpos_hf import cli
from xpos_hf.data.prepared import writer

def slowly(*args, pack=writer.pack_chunk):
    with open("packed", "a") as file:
        print(os.getppid(), file=file)
    while len(set(open("packed").read().split())) < 3 or not os.path.exists("killed"):
        time.sleep(0.01)
    time.sleep(0.1)
    return pack(*args)

writer.SHARD_CHARACTERS, writer._BATCH_BYTES, writer.pack_chunk = 5000, 20_000, slowly
cli.main()
"""


@pytest.mark.slow
def test_the_tasks_of_an_array_share_the_work_and_take_over_from_one_that_is_killed(files, tmp_path, small_shards):
    (tmp_path / "packed").touch()
    command = [sys.executable, "-c", TASK, "prepare", "tiny", "--data", files, "-o", "array", "--jobs", "1"]
    tasks = [subprocess.Popen([*command, *as_options(QUICK)], cwd=tmp_path, start_new_session=True) for _ in range(3)]
    try:
        while len(set((tmp_path / "packed").read_text().split())) < 3:
            assert all(task.poll() is None for task in tasks)
            time.sleep(0.1)
        os.killpg(tasks[0].pid, signal.SIGKILL)
    finally:
        (tmp_path / "killed").touch()
    assert [task.wait(120) for task in tasks] == [-signal.SIGKILL, 0, 0]
    prepare(quick(), files, tmp_path / "alone")
    assert contents(tmp_path / "array") == contents(tmp_path / "alone")
    assert len((tmp_path / "packed").read_text().split()) == len(list((tmp_path / "alone").glob("*.arrow"))) + 1


def test_a_run_tokenizes_nothing_and_resumes_from_a_moved_folder(command, files, chats, tmp_path, monkeypatch):
    sources = ["--data", f"{files},weight=3", "--data", chats]
    code, _, log = command("prepare", "tiny", *sources, "-o", tmp_path / "out", *as_options(QUICK))
    assert code == 0, log
    monkeypatch.setattr(text_packer, "tokenize", None)
    recipe = quick(data__streaming=True)  # As it may have been for `prepare`.
    code, _, log = command("train", "tiny", "--data", tmp_path / "out", "-o", tmp_path / "a", *as_options(QUICK))
    assert "is 75% of the mix" in log
    assert "chats.jsonl: validation loss" in log
    assert AutoTokenizer.from_pretrained(tmp_path / "a").chat_template
    stop_at(7, recipe, tmp_path / "out", tmp_path / "b")
    train(recipe, shutil.move(tmp_path / "out", tmp_path / "moved"), tmp_path / "b")
    assert torch.equal(weights_in(tmp_path / "a"), weights_in(tmp_path / "b"))


def test_what_does_not_fit_the_run_is_refused(trained, corpus, files, tmp_path):
    out, run = tmp_path / "out", tmp_path / "run"
    prepare(quick(), files, out)
    for recipe, source, message in [
        (quick(model__training_length=64), out, r"rows of 32 tokens.* data\.row_length=32"),
        (quick(start_from=trained), out, "prepared with another tokenizer"),
        (quick(data__streaming=True), [out, corpus], "cannot be mixed with a stream"),
        (quick(), f"{out},split=test", "split can no longer act"),
    ]:
        with pytest.raises(InputError, match=message):
            train(recipe, source, run)
    with pytest.raises(InputError, match="tokenized already"):
        prepare(quick(), out, run)
    before, shard = contents(out), out / "train-00000-00000.arrow"
    shard.write_bytes(shard.read_bytes()[:-500])
    with pytest.raises(InputError, match=r"00000\.arrow is missing or damaged"):
        train(quick(), out, run)
    prepare(quick(), files, out)
    assert contents(out) == before
    (out / "_prepared.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(InputError, match="newer xpos-hf"):
        train(quick(), out, run)
    assert not run.exists()


def test_only_our_own_files_are_replaced_and_only_when_asked(trained, corpus, files, tmp_path, small_shards):
    with pytest.raises(InputError, match="not empty"):
        prepare(quick(), corpus, trained, overwrite=True)
    with pytest.raises(InputError, match="too few"):
        prepare(quick(model__training_length=10**5), corpus, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    prepare(quick(), files, tmp_path / "out")
    theirs = USERS_FILES | {"train-my-own.arrow": "private"}
    write(tmp_path / "out", theirs)
    with pytest.raises(InputError, match=r"differs in model\.vocab_size, the data"):
        prepare(quick(model__vocab_size=280), corpus, tmp_path / "out")
    prepare(quick(), corpus, tmp_path / "out", overwrite=True)
    assert all((tmp_path / "out" / name).read_text() == "private" for name in theirs)
    prepare(quick(), corpus, tmp_path / "fresh")
    assert {x: y for x, y in contents(tmp_path / "out").items() if x not in theirs} == contents(tmp_path / "fresh")


def test_a_task_stops_when_its_folder_is_taken_over(corpus, files, tmp_path, monkeypatch):
    stock = prepare_data.run_workers

    def taken_over(*arguments):
        monkeypatch.setattr(prepare_data, "run_workers", stock)
        prepare(quick(), corpus, tmp_path / "out", overwrite=True)
        (tmp_path / "out/train-00000-00000.arrow").unlink()
        stock(*arguments)

    monkeypatch.setattr(prepare_data, "run_workers", taken_over)
    with pytest.raises(InputError, match="another command has begun"):
        prepare(quick(), files, tmp_path / "out")
    assert not (tmp_path / "out/train-00000-00000.arrow").exists()


def test_the_workers_warnings_and_refusals_are_told_once(command, tmp_path, small_shards):
    good = write_documents(
        tmp_path / "good", [text + "<|endoftext|>" * (n > 150) for n, text in enumerate(sentences(1500))]
    )
    write(tmp_path, {"d/train-0.jsonl": good.read_bytes(), "d/validation.jsonl": '{"text": "the cat sat"}'})
    options = [*as_options(QUICK), "--set", "data.tokenizer_characters=5000"]
    code, _, log = command("prepare", "tiny", "--data", tmp_path / "d", "-o", tmp_path / "a", *options)
    assert code == 0
    assert 1 <= log.count("spells the special token") <= 3
    write(tmp_path, {"d/validation.jsonl": good.read_bytes() + b"{oops}\n"})
    code, _, log = command("prepare", "tiny", "--data", tmp_path / "d", "-o", tmp_path / "b", *options)
    assert code == 1
    assert "line 1501 is not valid JSON" in log


@pytest.mark.parametrize("finished", [True, False])
@pytest.mark.parametrize("damage", ["zeroed", "another shard"])
def test_a_damaged_shard_is_refused_and_written_again(small_shards, files, tmp_path, monkeypatch, damage, finished):
    prepare(quick(), files, out := tmp_path / "out", jobs=1)
    before, shard = contents(out), out / "train-00000-00001.arrow"
    data = shard.read_bytes()
    half = len(data) // 2
    other = (out / "validation-00000-00000.arrow").read_bytes()
    shard.write_bytes(data[:half] + bytes(len(data) - half) if damage == "zeroed" else other)
    for checked_ahead in (1 << 30, 1) if finished else ():
        monkeypatch.setattr(record, "_BYTES_CHECKED_AHEAD", checked_ahead)
        with pytest.raises(InputError, match=r"00001\.arrow is missing or damaged"):
            train(quick(training__max_steps=99), out, tmp_path / f"run{checked_ahead}")
    if not finished:
        stored = json.loads((out / "_prepared.json").read_text())
        (out / "_prepared.json").write_text(json.dumps(stored | {"finished": False, "sources": []}))
    prepare(quick(), files, out, jobs=1)
    assert contents(out) == before
