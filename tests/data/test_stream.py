"""A stream saves its state, and shares out its tokenizing."""

import json
from collections import Counter
from itertools import islice

import pytest
import torch
from helpers import QUICK, TORCHRUN, as_options, python, quick, sentences, stop_at, weights_in, write, write_documents

from xpos_hf.data import Corpus
from xpos_hf.data.mixture import stream, windows
from xpos_hf.data.mixture.order import Mixture, SourceRows, StreamedText
from xpos_hf.data.packing.text_packer import TextRows
from xpos_hf.training import load_recipe, train

SMALL = {"_CHUNKS_PER_WINDOW": 3, "_CHUNK_CHARACTERS": 1000, "_FILES_AT_ONCE": 2}


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    for name, value in SMALL.items():
        monkeypatch.setattr(windows, name, value)


@pytest.fixture
def files(tmp_path):
    """One of them is a single document, which chunks cut."""
    folder = write(tmp_path / "texts", {"long.txt": " ".join(sentences(250, seed=9))})
    for seed in range(4):
        write_documents(folder / f"{seed}.jsonl", sentences(10 + 9 * seed, seed=seed))
    return folder


def test_an_epoch_has_all_the_text_once_and_any_window_can_come_first(files):
    corpus, epochs, seen = Corpus.open(files), Counter(), []
    for window in windows.windows(corpus, seed=0):
        if window.state["epoch"] == 2:
            break
        seen.append(window)
        epochs.update((window.state["epoch"], part["text"]) for chunk in window.chunks for part in chunk.parts)
    assert epochs == Counter((epoch, part["text"]) for epoch in (0, 1) for part in corpus)
    assert any(chunk.starts_inside for window in seen for chunk in window.chunks)
    assert seen[0].chunks != next(window.chunks for window in seen if window.state["epoch"])
    for index, window in enumerate(seen[:-1]):
        resumed = windows.windows(corpus, 0, json.loads(json.dumps(window.state)))
        assert [next(resumed).chunks, next(resumed).chunks] == [window.chunks, seen[index + 1].chunks]


def stream_of(sources, tokenizer, weights=None, size=2, micro_batches=2, padding_rows=1):
    texts = [StreamedText(Corpus.open(source), TextRows(tokenizer, 32)) for source in sources]
    rows = stream.Stream(Mixture([SourceRows("", text, None, 1) for text in texts], weights, 32), seed=0)
    rows.set_batch(size, micro_batches, padding_rows)
    return rows


def test_resuming_late_tokenizes_no_more_than_resuming_early(files, tokenizer, monkeypatch):
    packed, pack = [], stream.pack_chunk
    monkeypatch.setattr(stream, "pack_chunk", lambda *args: packed.append(1) or pack(*args))
    for steps in (3, 700):
        unbroken, resumed = (stream_of([files], tokenizer) for _ in range(2))
        unbroken.seek(steps)
        state, expected = unbroken.state_dict(), next(iter(unbroken))
        unbroken.close()
        packed.clear()
        resumed.seek(steps, state)
        torch.testing.assert_close(next(iter(resumed)), expected)
        resumed.close()
        assert 0 < len(packed) <= 9


def test_streams_are_interleaved_by_weight(files, tokenizer, tmp_path):
    shouts = write_documents(tmp_path / "shouts.jsonl", [text.upper() for text in sentences(40)])
    rows = stream_of([shouts, files], tokenizer, [3, 1], size=5, micro_batches=1, padding_rows=1)
    rows.seek(0)
    batches = [batch["input_ids"] for batch in islice(rows, 200)]
    rows.close()
    assert not any(batch[-1].any() for batch in batches)
    texts = [tokenizer.decode(row, skip_special_tokens=True) for batch in batches for row in batch[:-1]]
    assert sum(text.isupper() for text in texts) == pytest.approx(600, abs=40)


def test_a_run_on_text_and_chats_resumes_in_any_window(files, tmp_path):
    pairs = ({"prompt": text[:9], "completion": text[9:]} for text in sentences(60, words=3))
    sources = [files, f"{write(tmp_path, {'chats.jsonl': chr(10).join(map(json.dumps, pairs))})}/chats.jsonl,weight=1"]
    recipe = quick(data__streaming=True, training__tokens_per_step=32 * 30, training__max_steps=8)
    train(recipe, sources, tmp_path / "unbroken")
    for step in (1, 4, 7):
        stop_at(step, recipe, sources, tmp_path / "broken")
    train(recipe, sources, tmp_path / "broken")
    assert torch.equal(weights_in(tmp_path / "broken"), weights_in(tmp_path / "unbroken"))
    state = json.loads((tmp_path / "broken/checkpoint-8/run_state.json").read_text())["stream"]
    assert all(source["window"]["window"] > 0 for source in state["sources"])


NOTING_CHUNKS = f"""
import os, zlib
from xpos_hf import cli
from xpos_hf.data.mixture import stream, windows

def pack_chunk(chunk, packer, stock=stream.pack_chunk):
    with open("chunks-" + os.environ["RANK"], "a") as file:
        print(zlib.crc32(repr(chunk).encode()), file=file)
    return stock(chunk, packer)

vars(windows).update({SMALL})
stream.pack_chunk = pack_chunk
cli.main()
"""


@pytest.mark.slow
def test_each_process_tokenizes_its_own_share(tmp_path):
    source = write_documents(tmp_path / "a.jsonl", sentences(400))
    settings = QUICK | {"data.streaming": True, "training.tokens_per_step": 32 * 7, "training.learning_rate": 1e-3}
    train(load_recipe("tiny", settings), source, tmp_path / "one")
    arguments = ["train", "tiny", "--data", source, "-o", "two", *as_options(settings)]
    python(*TORCHRUN, write(tmp_path, {"note.py": NOTING_CHUNKS}) / "note.py", *arguments, cwd=tmp_path)
    first, second = (set((tmp_path / f"chunks-{rank}").read_text().split()) for rank in (0, 1))
    assert min(len(first), len(second)) > 3
    assert not first & second
    assert (weights_in(tmp_path / "two") - weights_in(tmp_path / "one")).abs().max() < 1e-5
