"""`--reread` in the commands: the same replies as in Python, with their sources, and progress on a long read."""

import io
import json
from pathlib import Path

import pytest
from helpers import chat_pair, embedding_model, sentences, tiny_model, write_documents
from rich.progress import Progress

from xpos_hf.chat import Conversation
from xpos_hf.cli import completion
from xpos_hf.support import terminal

FACT = "Zebedee hid the [red] quince jelly."
FILLER = " ".join(text.partition(" ")[2].capitalize() for text in sentences(100, words=9))
BOOK = f"{FILLER}\n\n{FACT}\n\n{FILLER}"


@pytest.fixture
def pair(tokenizer, tmp_path, monkeypatch):
    """The saved model has look-back, which `--reread` must turn off. The one returned rereads."""
    monkeypatch.chdir(tmp_path)
    model, tokenizer = chat_pair(tokenizer, training_length=512, lookback_keys=2)
    model.save_pretrained("model"), tokenizer.save_pretrained("model")
    model.config.update({"lookback_keys": 0, "reread_tokens": 128})
    Path("book.txt").write_text(BOOK, encoding="utf-16", newline="\r\n")
    return model, tokenizer


@pytest.fixture
def chat(pair, command, monkeypatch):
    def run(text, *options):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
        return command("chat", "model", "--max-new-tokens", 12, "--encoding", "utf-16", *options)

    return run


def test_generate_shows_the_passages_and_where_they_begin(pair, command):
    (model, tokenizer), prompt = pair, f"{BOOK} Zebedee hid the"
    code, output, errors = command("generate", "model", "--prompt", prompt, "--max-new-tokens", 12, "--reread", 128)
    ids = tokenizer(prompt, return_tensors="pt").input_ids
    expected = model.generate(ids, return_dict_in_generate=True)
    assert (code, output) == (0, tokenizer.decode(expected.sequences[0, -12:]) + "\n")
    start = prompt.index(tokenizer.decode(ids[0, slice(*expected.passages[0][0])]))
    assert f"[1] the prompt, from character {start:,}:" in errors
    assert FACT in " ".join(errors.split())
    assert "out of reach" not in errors


def test_generate_says_when_nothing_matched(pair, command):
    options = ["--max-new-tokens", 1, "--reread", 128]
    assert "nothing far back matches" in command("generate", "model", "--prompt", FILLER + "7" * 256, *options)[2]
    assert "passage" not in command("generate", "model", "--prompt", FACT, *options)[2]


@pytest.mark.parametrize(("script", "options"), [("/reset\n", ["--file", "book.txt"]), ("/read book.txt\n", [])])
def test_a_chat_about_a_file(pair, chat, script, options):
    code, output, errors = chat(f"{script}Who hid my quince?\n/sources", "--reread", 128, *options)
    expected = Conversation(*pair)
    expected.read(BOOK, "book.txt")
    assert (code, output) == (0, expected.send("Who hid my quince?") + "\n")
    assert "[1] book.txt, line 1:" in errors
    assert expected.source_note in errors
    assert FACT in " ".join(errors.split())


def test_a_chat_says_when_nothing_matched_and_embeddings_find_more(chat, tmp_path):
    embedding_model(tmp_path / "embedder", [["jelly", "999"]])
    options = ["--reread", 128, "--file", "book.txt"]
    assert "Nothing to search for" in chat("999", *options)[2]
    assert FACT in " ".join(chat("999\n/sources", *options, "--embeddings", "embedder")[2].split())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--reread", 999], "attention_block_size (256)"),
        (["--reread", 8, "--lookback", 2], "0 with look-back"),
        (["--embeddings", "embedder"], "Turn that on with --reread"),
        (["--reread", 8, "--embeddings", "./nowhere"], "Cannot load the embedding model ./nowhere"),
        (["--file", "missing.txt"], "no file or folder"),
        (["--file", "empty.txt"], "no text in empty.txt"),
    ],
)
def test_what_cannot_work_is_one_line(chat, options, message):
    Path("empty.txt").touch()
    code, _, errors = chat("", *options)
    assert (code, errors.count("\n")) == (1, 1)
    assert message in errors


def test_eval_asks_every_model_each_question_on_its_own(command, trained, tmp_path):
    options = ["--data", write_documents(tmp_path / "test.jsonl", sentences(2, words=1700)), "-o", tmp_path / "out"]
    code, output, _ = command(
        "eval", trained, *options, "--lengths", 1600, "--measures", "retrieval", "--reread", "0,8"
    )
    results = json.loads((tmp_path / "out/results.json").read_text())
    alone, rereading = results["models"]
    assert (code, alone["label"], rereading["label"]) == (0, "quick, rereading 0", "quick, rereading 8")
    assert "each asked on its own" in " ".join(output.split())
    assert alone["retrieval"]["1600"]["passage_loss"] != rereading["retrieval"]["1600"]["passage_loss"]


@pytest.mark.parametrize(("fields", "is_long"), [({"lookback_keys": 2}, True), ({}, False)])
def test_a_bar_follows_a_long_prefill_and_ends_before_the_reply(tokenizer, fields, is_long, monkeypatch):
    model, steps = tiny_model(vocab_size=len(tokenizer), training_length=128, **fields), []
    monkeypatch.setattr(type(terminal.console), "is_terminal", True)
    monkeypatch.setattr(Progress, "advance", lambda _, task, count: steps.append(count))
    shown = []
    monkeypatch.setattr(Progress, "stop", lambda bar, stop=Progress.stop: shown.append("end of the bar") or stop(bar))
    monkeypatch.setattr(completion, "print_text", shown.append)
    completion.stream_completion(model, tokenizer, "7" * 9000, max_new_tokens=3)
    assert (sum(steps), len(steps) > 3, shown[0]) == (9000, True, "end of the bar") if is_long else not steps


def test_a_bar_follows_the_short_prompt_of_a_model_that_rereads(tokenizer, monkeypatch):
    model, steps = tiny_model(vocab_size=len(tokenizer), training_length=8192, reread_tokens=512), []
    monkeypatch.setattr(type(terminal.console), "is_terminal", True)
    monkeypatch.setattr(Progress, "advance", lambda _, task, count: steps.append(count))
    completion.stream_completion(model, tokenizer, "7" * 9000, max_new_tokens=1)
    assert 4096 <= sum(steps) <= 4096 + 512


def test_chat_rereads_with_no_option_and_smaller_blocks_can_be_asked_for(tokenizer, chat, command):
    model, tokenizer = chat_pair(tokenizer, training_length=512, reread_tokens=200)
    model.save_pretrained("model")
    assert FACT in " ".join(chat("Who hid my quince?\n/sources", "--file", "book.txt", "--block-size", 128)[2].split())
    model.config.update({"attention_block_size": 8, "reread_tokens": 4})
    ids = tokenizer(FACT * 3, return_tensors="pt").input_ids
    output = command("generate", "model", "--prompt", FACT * 3, "--max-new-tokens", 12, "--block-size", 8)[1]
    assert output == tokenizer.decode(model.generate(ids)[0, -12:]) + "\n"

    chat_pair(tokenizer, training_length=512)[0].save_pretrained("model")
    assert FACT in " ".join(chat("Who hid my quince?\n/sources", "--file", "book.txt")[2].split())
    assert "Only rereading has sources" in chat("/sources", "--reread", 0)[2]
