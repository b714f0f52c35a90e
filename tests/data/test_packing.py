import pickle
import random
import sys
from collections import Counter
from itertools import islice

import pytest
import torch
from helpers import PEAK_MIB, python, sentences, spaced_tokenizer, write_documents

from xpos_hf.data import Corpus, collate_rows, hold_out, load_documents, pack_documents, train_tokenizer
from xpos_hf.data.packing import new_tokenizer, packed_dataset, tokenized_parts
from xpos_hf.errors import InputError


def joined(parts):
    return "".join(part["text"] + "|" * (not part["continues"]) for part in parts).split("|")[:-1]


@pytest.mark.parametrize("separate", [True, False])
def test_rows_hold_every_token_and_no_document_predicts_the_next(tokenizer, separate):
    documents = [*sentences(5, words=9), "It spells <|endoftext|> out.", *sentences(1, words=20_000)]
    eos = tokenizer.eos_token_id
    tokens = [token for text in documents for token in [*tokenizer(text, split_special_tokens=True).input_ids, eos]]
    batch = collate_rows(
        list(pack_documents(documents, tokenizer, 16, separate_documents=separate, keep_remainder=True))
    )
    ids, positions, labels = (batch[name].flatten().tolist() for name in ("input_ids", "position_ids", "labels"))
    assert tokens.count(eos) == len(documents)
    tokens = tokens[:-1] if len(tokens) % 16 == 1 else tokens  # One token alone in a row has nothing to predict.
    assert ids[: len(tokens)] == tokens
    for index, token in enumerate(tokens):
        restarts = index % 16 == 0 or (separate and tokens[index - 1] == eos)
        assert (positions[index], labels[index]) == ((0, -100) if restarts else (positions[index - 1] + 1, token))
    assert set(labels[len(tokens) :]) <= {-100}


def test_a_stream_shuffles_and_repeats_the_same_rows(tokenizer):
    rows = list(pack_documents(sentences(9), tokenizer, 16)["input_ids"])
    stream = pack_documents(sentences(9), tokenizer, 16, streaming=True)
    streamed = [list(row["input_ids"]) for row in islice(stream, 2 * len(rows))]
    assert sorted(streamed[: len(rows)]) == sorted(streamed[len(rows) :]) == sorted(rows)
    assert streamed[: len(rows)] != rows


@pytest.mark.parametrize("streaming", [False, True])
def test_too_little_text_is_refused_with_its_token_count(tokenizer, streaming):
    with pytest.raises(InputError, match=f"only {len(tokenizer('the cat').input_ids) + 1} tokens"):
        pack_documents(["the cat"], tokenizer, 16, streaming=streaming)


@pytest.mark.parametrize(("words", "separate", "warns"), [(3, True, True), (3, False, False), (40, True, False)])
def test_short_documents_get_a_warning(tokenizer, caplog, words, separate, warns):
    pack_documents(sentences(20, words), tokenizer, 16, training_length=16, separate_documents=separate)
    assert ("shorter than training_length" in caplog.text) == warns


def test_whole_documents_are_held_out():
    documents = [*sentences(50), *sentences(1, words=20_000)]
    training, validation = map(joined, hold_out(documents, fraction=0.01))
    assert sorted(training + validation) == sorted(documents)
    assert 0.008 < len("".join(validation)) / len("".join(documents)) <= 0.01
    assert list(map(joined, hold_out(["a long one", "short"], 0.1))) == [["a long one"], ["short"]]


def test_a_scrap_is_not_all_that_is_held_out():
    assert joined(hold_out(["note", "a" * 999, "b" * 1000])[1]) == ["note", "a" * 999]
    assert joined(hold_out(["note", "a" * 996])[1]) == ["note", "a" * 16]


def test_the_end_of_an_only_document_is_held_out():
    [document] = sentences(1, words=20_000)
    [training], [validation] = map(joined, hold_out([document], fraction=0.1))
    assert training + validation == document
    assert len(validation) == len(document) // 10


PREPARE = """
from xpos_hf.data import Corpus, hold_out, pack_documents, train_tokenizer

for name in ("small.txt", "large.txt"):
    training, _ = hold_out(Corpus.open(name))
    pack_documents(training, train_tokenizer(training, 300, max_characters=10**5), 256)
    print(peak_mib())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_memory_does_not_follow_the_size_of_one_text_file(tmp_path):
    """Tokenized whole, the larger file would take more than a gigabyte."""
    [text] = sentences(1, words=250_000)
    (tmp_path / "small.txt").write_text(text)
    (tmp_path / "large.txt").write_text(text * 10)
    small, large = map(float, python("-c", PEAK_MIB + PREPARE, cwd=tmp_path).stdout.split())
    assert large < 1.5 * small


def chinese(lines):
    rng = random.Random(0)
    return "".join("".join(chr(0x4E00 + rng.randrange(3000)) for _ in range(30)) + "。\n" for _ in range(lines))


@pytest.mark.parametrize("text", [chinese(4200), sentences(1, words=30_000)[0], "a" * 70_000], ids=["zh", "en", "a"])
def test_cutting_a_text_does_not_change_it(tokenizer, text):
    for each in (spaced_tokenizer(), tokenizer):
        parts = [tokens for tokens, _ in tokenized_parts.tokenize([text], each)]
        assert len(parts) > 2
        assert each.decode(sum(parts, []), skip_special_tokens=True) == text  # noqa: RUF017


TRAIN_TOKENIZER = """
from xpos_hf.data import Corpus, train_tokenizer

for name in ("small.txt", "large.txt"):
    train_tokenizer(Corpus.open(name), 300)
    print(peak_mib())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_a_tokenizer_learns_text_without_spaces_in_bounded_memory(tmp_path):
    (tmp_path / "small.txt").write_text(chinese(21_000))
    (tmp_path / "large.txt").write_text(chinese(210_000))
    small, large = map(float, python("-c", PEAK_MIB + TRAIN_TOKENIZER, cwd=tmp_path).stdout.split())
    assert large < 1.2 * small


def test_spaced_text_is_still_learnt_once_that_budget_is_spent(monkeypatch):
    monkeypatch.setattr(new_tokenizer, "_UNSPACED_BYTES", 0)
    vocabulary = train_tokenizer([chinese(5000), *["under " * 999] * 99], 270).get_vocab()
    assert "Ġunder" in vocabulary


def data_objects(corpus, tokenizer):
    training, validation = hold_out(load_documents(corpus, streaming=True))
    rows = [pack_documents(training, tokenizer, 16, streaming=streaming) for streaming in (False, True)]
    return [Corpus.open(corpus), load_documents(corpus), load_documents(corpus, streaming=True), validation, *rows]


def test_all_data_objects_survive_pickling(corpus, tokenizer):
    for data in data_objects(corpus, pickle.loads(pickle.dumps(tokenizer))):
        assert str(next(iter(pickle.loads(pickle.dumps(data))))) == str(next(iter(data)))


@pytest.mark.slow
def test_a_spawned_worker_reads_a_stream(corpus, tokenizer):
    rows = data_objects(corpus, tokenizer)[-1]
    loader = torch.utils.data.DataLoader(rows, collate_fn=collate_rows, num_workers=1, multiprocessing_context="spawn")
    assert next(iter(loader))["input_ids"][0].tolist() == list(next(iter(rows))["input_ids"])


def streamed_files(tmp_path, count, documents):
    for index in range(count):
        write_documents(tmp_path / f"{index:02}.jsonl", [f"{'#' * index}! {text}" for text in sentences(documents)])
    return Corpus.open(tmp_path)


@pytest.mark.parametrize("held_out", [False, True])
def test_a_stream_draws_on_both_of_two_files_from_its_start(tmp_path, tokenizer, monkeypatch, held_out):
    monkeypatch.setattr(packed_dataset, "_SHUFFLED_TOKENS", 64)
    corpus = streamed_files(tmp_path, 2, 150)
    for shuffle_files, expected in ((True, {"!", "#"}), (False, {"!"})):
        documents = hold_out(corpus)[0] if held_out else corpus
        stream = pack_documents(documents, tokenizer, 16, streaming=True, shuffle_files=shuffle_files)
        text = "".join(tokenizer.decode(row["input_ids"]) for row in islice(stream, 60))
        assert set(text) & {"!", "#"} == expected


def test_shuffled_files_give_each_training_token_once_and_no_validation_text(tmp_path, tokenizer):
    corpus = streamed_files(tmp_path, 12, 5)
    (tmp_path / "03.jsonl").write_text("")
    training, _ = hold_out(corpus, 0.3)
    tokens = Counter(sum(pack_documents(training, tokenizer, 16, keep_remainder=True)["input_ids"], []))  # noqa: RUF017
    count = tokens.total() // 16
    stream = [
        list(row["input_ids"]) for row in islice(pack_documents(training, tokenizer, 16, streaming=True), 2 * count)
    ]
    for rows in (stream[:count], stream[count:]):
        assert (Counter(token for row in rows for token in row) - tokens).total() == 0
    shuffled = [part for _, part in training.parts_in(reversed(range(12)))]
    assert sorted(joined(shuffled)) == sorted(joined(training))


def test_documents_may_come_from_a_generator(tokenizer):
    assert pack_documents(iter(sentences(5)), tokenizer, 16)[:] == pack_documents(sentences(5), tokenizer, 16)[:]


@pytest.mark.parametrize("keep", [True, False])
def test_rendered_text_keeps_its_special_tokens_or_gets_a_warning(caplog, keep):
    tokenizer = spaced_tokenizer()
    [row] = pack_documents(["<s>a cat</s>ran</s>\n"], tokenizer, 99, keep_remainder=True, keep_special_tokens=keep)
    assert (row["input_ids"].count(tokenizer.bos_token_id), row["input_ids"].count(tokenizer.eos_token_id)) == (
        1,
        1 + keep,
    )
    assert ("--keep-special-tokens" in caplog.text) != keep
