"""With rereading, a conversation finds far turns and documents, shows them, and indexes each text once."""

import copy
import logging
import re
from itertools import pairwise

import pytest
import torch
from helpers import CHAT_TEMPLATE, assert_close, chat_pair, embedding_model, sentences, spaced_tokenizer
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from xpos_hf.chat import Conversation, Passage, embeddings, index
from xpos_hf.chat.documents import Document
from xpos_hf.chat.passages import quote
from xpos_hf.chat.sentences import chunks_of
from xpos_hf.errors import InputError

FACT, QUESTION = "Zebedee hid the quince jelly.", "Who hid my QUINCE?"
FILLER = [text.partition(" ")[2].capitalize() for text in sentences(400, words=9)]
BOOK = " ".join([*FILLER[:200], FACT, *FILLER[200:]])


@pytest.fixture
def pair(tokenizer):
    """Blocks of 256."""
    return chat_pair(tokenizer, training_length=512, reread_tokens=128)


@pytest.fixture
def indexed(monkeypatch):
    """Fills with the texts that are indexed."""
    texts = []
    monkeypatch.setattr(index, "chunks_of", lambda text, *more: texts.append(text) or chunks_of(text, *more))
    return texts


def plain_reply(model, tokenizer, pinned, rest):
    ids = tokenizer(pinned + rest, return_tensors="pt").input_ids
    options = {"attention_mask": torch.ones_like(ids), "num_sink_tokens": len(tokenizer(pinned).input_ids)}
    return tokenizer.decode(model.generate(ids, reread_tokens=0, max_new_tokens=400, **options)[0, ids.shape[1] :])


@pytest.mark.parametrize("template", [CHAT_TEMPLATE, None], ids=["chat", "plain"])
def test_the_reply_is_that_to_the_pinned_quotations_and_the_question(tokenizer, template):
    model, tokenizer = chat_pair(tokenizer, template, training_length=512, reread_tokens=128)
    chat = Conversation(model, tokenizer, "a cat.", max_new_tokens=400)
    chat.read(BOOK, "book")
    assert (chat.messages[1:], chat.documents) == ([], ["book"])
    reply, best = chat.send(QUESTION), chat.passages[0]
    assert (FACT in best.text, best.source) == (True, "book")
    assert all(BOOK[passage.start :].startswith(passage.text) for passage in chat.passages)
    assert best.text[0].isupper()
    assert best.text.endswith(".")
    quoted = quote([("From book: ", passage.text) for passage in reversed(chat.passages)], not template)
    parts = (f"<s>a cat.<|endoftext|>\n<u>{quoted}", f"{QUESTION}<|endoftext|>\n<a>")
    assert reply == plain_reply(model, tokenizer, *parts if template else (f"a cat.{quoted}", QUESTION))
    assert chat.messages[1]["content"] == QUESTION


@pytest.mark.parametrize("spaced", [False, True])
def test_a_far_turn_is_remembered_and_each_text_is_indexed_once(tokenizer, spaced, indexed):
    pair = chat_pair(spaced_tokenizer() if spaced else tokenizer, training_length=512, reread_tokens=128)
    chat, widths = Conversation(*pair, "a cat", max_new_tokens=3), []
    pair[0].model.layers[0].register_forward_pre_hook(lambda _, args: widths.append(args[0].shape[1]))
    for message in (FILLER[0], FACT, *FILLER[1:50]):
        chat.send(message)
    widths.clear()
    chat.send(QUESTION)
    assert chat.passages[0] == Passage(FACT, "message 4 (user)", 0)
    assert sum(widths) <= 512
    assert len(indexed) == len(set(indexed)) > 30


def test_a_chat_within_two_blocks_is_left_as_it_is(pair):
    chats = Conversation(*pair, "a cat"), Conversation(*pair, "a cat", reread_tokens=0)
    for chat in chats:
        chat.read(FACT)
    for message in FILLER[:3]:
        assert chats[0].send(message) == chats[1].send(message)
    assert chats[0].passages == [Passage(FACT, "document 1", 0)]


def test_questions_can_be_independent_and_read_nothing_again(pair, indexed):
    chat = Conversation(*pair)
    chat.read(BOOK)
    first, passages = chat.send(QUESTION), chat.passages
    assert chat.send("the mat", replace=True) != first
    assert (chat.undo(), chat.passages, chat.messages) == ("the mat", [], [])
    assert (chat.send(QUESTION), chat.regenerate(), chat.passages) == (first, first, passages)
    assert indexed == [BOOK]


@pytest.mark.parametrize("fields", [{}, {"lookback_keys": 2}, {"retention_layers": [0]}])
def test_without_rereading_a_document_is_prefilled_once(tokenizer, fields, caplog):
    model, tokenizer = chat_pair(tokenizer, **fields)
    chat, counts = Conversation(model, tokenizer, reread_tokens=0), []
    with caplog.at_level(logging.WARNING):
        chat.read(BOOK[:2000])
    assert ("recall little" in caplog.text) == ("lookback_keys" not in fields)
    first = chat.send(QUESTION)
    assert chat.messages[0]["content"] == f"{BOOK[:2000]}\n\n{QUESTION}"
    model.model.register_forward_pre_hook(lambda *x: counts.append(x[2]["input_ids"].shape[1]), with_kwargs=True)
    for question in FILLER[:4]:
        chat.send(question * 4, replace=True)
    chat.undo()
    again = chat.send(QUESTION)
    assert max(counts) < 100
    if "lookback_keys" in fields:  # The reply depends on the calls' borders, but the first layer's keys do not.
        prompt = tokenizer.apply_chat_template(chat.messages[:1], add_generation_prompt=True, return_tensors="pt")
        expected = model(prompt.input_ids, logits_to_keep=1).cache.layers[0].archive.keys
        assert_close(chat._prefix.cache.layers[0].archive.keys[:, :, : expected.shape[2]], expected)
    else:
        assert again == first


def test_a_turn_that_was_taken_back_is_not_found(pair):
    chat = Conversation(*pair, max_new_tokens=1)
    for message in (*FILLER[:30], FACT, *FILLER[30:50], QUESTION):
        chat.send(message)
    assert chat.passages[0].text == FACT
    while chat.undo() != FACT:
        pass
    for message in (*FILLER[30:50], QUESTION):
        chat.send(message)
    assert FACT not in [passage.text for passage in chat.passages]


@pytest.mark.parametrize("role", ["user", "system"])
def test_a_book_may_be_pasted_into_a_message(pair, role):
    chat = Conversation(*pair, BOOK if role == "system" else None)
    chat.send(QUESTION if role == "system" else f"{BOOK}\n\nTell me now: {QUESTION}")
    assert (FACT in chat.passages[0].text, chat.passages[0].source) == (True, f"message 1 ({role})")
    chat.send("And the jelly?")
    assert FACT in chat.passages[0].text


@pytest.mark.parametrize(
    ("text", "question", "answer"),
    [
        ("门在那里。" * 900 + "红色的钥匙藏在井里。" + "天气很好。" * 900, "钥匙", "钥匙藏在井"),
        ("cat " * 3000 + "quince 7 " + "cat " * 3000, "quince", "quince 7"),
        ("a" * 20_000, "a" * 9, "aaaa"),
        ("?! " * 9000, "?!", "?!"),
        (BOOK, "", FILLER[0]),
        (BOOK, "999", FILLER[0]),
    ],
    ids=["no spaces", "no sentences", "one letter", "no words", "no question", "no match"],
)
def test_odd_texts_are_ordinary_input(pair, text, question, answer):
    chat = Conversation(*pair)
    chat.read(text)
    assert chat.send(question)
    assert answer in chat.passages[0].text
    assert sum(len(pair[1](passage.text).input_ids) for passage in chat.passages) <= 128


PIECES = ["the cat", " ", ". ", "Mr. X", "\n\n", "猫。", "a" * 3000, "!", '" ', "\r\n"]


@settings(max_examples=40)
@given(st.lists(st.sampled_from(PIECES), max_size=30).map("".join), st.integers(0, 20), st.integers(0, 60))
def test_chunks_cover_a_text(tokenizer, text, shortest, longest):
    chunks = list(chunks_of(text[:4000], tokenizer, shortest, longest))
    assert "".join(text[chunk.start : chunk.stop] for chunk in chunks) == text[:4000]
    assert all(chunk.size <= shortest + max(longest, 4) for chunk in chunks)


def test_sentences_do_not_end_at_titles_or_initials(tokenizer):
    parts = ["Mr. J. Smith paid 3.50 for it. ", '"Why?" she asked. ', '"Go!" ', "A title\n\n", "猫。", "End"]
    text = "".join(parts)
    assert [text[start:stop] for start, stop, _ in chunks_of(text, tokenizer, 0, 99)] == parts


def found_in(finder, texts, query):
    finder.hold([Document(text, "", 0) for text in texts], {})
    return finder.ranking(query, {})


def test_texts_that_it_held_before_move_no_score(tokenizer):
    grown, texts = index.Index(tokenizer, 128), [" ".join(FILLER[a:b]) for a, b in pairwise(range(0, 400, 13))]
    found_in(grown, [BOOK, *texts], "cat")
    for query in FILLER[::40]:
        assert found_in(grown, texts[::2], query) == found_in(index.Index(tokenizer, 128), texts[::2], query)
    assert found_in(grown, texts[::2], FILLER[0]).found


def test_an_interrupt_leaves_the_index_whole(tokenizer):
    finder, calls = index.Index(tokenizer, 128), []
    expected = found_in(index.Index(tokenizer, 128), [BOOK], QUESTION)
    finder.chunks(Document(BOOK, "", 0))
    finder.checkpoint = lambda: calls.append(1) or 1 / (len(calls) - 2)
    with pytest.raises(ZeroDivisionError):
        found_in(finder, [FACT, BOOK], QUESTION)
    assert found_in(finder, [BOOK], QUESTION) == found_in(copy.deepcopy(finder), [BOOK], QUESTION) == expected


@pytest.mark.parametrize("budget", [128, 0])
def test_a_saved_conversation_keeps_its_documents(pair, tmp_path, budget):
    chat = Conversation(*pair, "a cat", reread_tokens=budget)
    chat.read(BOOK, "book")
    chat.send(QUESTION)
    chat.read("The medlar is mine.", "note")
    chat.save(tmp_path / "chat")
    loaded = Conversation.load(tmp_path / "chat", *pair, reread_tokens=budget)
    assert (loaded.documents, loaded.passages, loaded.messages) == (["book", "note"], chat.passages, chat.messages)
    assert loaded.send("Whose medlar?") == chat.send("Whose medlar?")
    assert loaded.passages == chat.passages
    other = Conversation.load(tmp_path / "chat", *pair, reread_tokens=128 - budget)
    other.send("And the jelly?")
    assert FACT in (other.messages[1]["content"] if budget else other.passages[0].text)


def test_embeddings_find_other_words_and_a_text_is_embedded_once(pair, tmp_path, monkeypatch):
    embedding_model(tmp_path / "meaning", [["quince", "999"]])
    chat = Conversation(*pair, embeddings=tmp_path / "meaning")
    chat.read(BOOK)
    chat.send("999")
    assert FACT in chat.passages[0].text
    chat.send("Zebedee", replace=True)
    assert FACT in chat.passages[0].text
    chat.save(tmp_path / "chat")

    embeddings._load.cache_clear()  # As in a new process.
    monkeypatch.setattr("sentence_transformers.SentenceTransformer.encode_document", None)
    loaded = Conversation.load(tmp_path / "chat", *pair, embeddings=tmp_path / "meaning")
    loaded.send("999", replace=True)
    assert FACT in loaded.passages[0].text


def test_by_meaning_a_sentence_is_helped_by_its_neighbours_in_the_same_text(tokenizer, tmp_path):
    embedding_model(tmp_path / "meaning", [["quince"], ["pear"]])
    finder = index.Index(tokenizer, 96, embeddings.embedder_for(tmp_path / "meaning", 96, "cpu"))
    quince, pear = "quince quince quince\n\n", "pear pear pear pear\n\n"
    found_in(finder, [pear + quince + pear + pear + quince, pear + pear + quince], "")
    scores = [score for score, *_ in sorted(finder._by_meaning("quince", {}), key=lambda item: item[1:3])]
    assert scores == pytest.approx([0.5, 1, 0.5, 0.5, 1, 0, 0.5, 1])


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda pair: Conversation(*pair).read(" \n", "blank.txt"), "no text in blank.txt"),
        (lambda pair: Conversation(*pair).read(b"bytes"), "must be a string"),
        (lambda pair: Conversation(*pair).read("\udce9"), "UTF-8"),
        (lambda pair: Conversation(*pair).read("a" * 10_000_001), "10,000,000"),
        (lambda pair: Conversation(*pair).send("a", reread_tokens=4), "One reply cannot change it"),
        (lambda pair: Conversation(*pair, embeddings="any", reread_tokens=0), "--reread"),
        (lambda pair: Conversation(*pair, reranker="any", reread_tokens=0), "--reread"),
        (lambda pair: Conversation(*pair, reranker="./nowhere/at/all"), "Cannot load the reranker"),
        (lambda pair: Conversation(*pair, embeddings="./nowhere/at/all"), "Cannot load the embedding model"),
    ],
)
def test_refusals(pair, act, message):
    with pytest.raises(InputError, match=re.escape(message)):
        act(pair)


@pytest.mark.parametrize("way", ["undo", "replace", "a long message", "a long chat"])
def test_nothing_that_was_taken_back_is_saved(pair, tmp_path, way):
    embedding_model(tmp_path / "meaning", [["quince"], ["pear"]])
    files = []
    for secret in ("my password is quince", "my password is pear 1"):
        chat = Conversation(*pair, embeddings=tmp_path / "meaning", min_new_tokens=12)
        if way == "a long chat":
            chat.read(BOOK)
        chat.send("the cat")
        chat.send(f"{BOOK} {secret}" if way == "a long message" else secret * 3)
        chat.send("a", replace=True) if way == "replace" else chat.undo()
        chat.save(tmp_path / "chat")
        files.append(load_file(tmp_path / "chat"))
        assert Conversation.load(tmp_path / "chat", *pair).send("a mat") == chat.send("a mat")
    assert "password" not in pair[1].decode(files[0]["tokens"])
    for name in files[0].keys() - {"slots"}:
        first, second = (file[name][file[name] != 0] for file in files)
        torch.testing.assert_close(first, second, msg=name)


def test_a_tie_does_not_depend_on_the_order_of_indexing(tokenizer):
    texts, found = [f"{FACT} {filler}" for filler in FILLER[:12]], []
    for earlier in (texts, texts[::-1]):
        finder = index.Index(tokenizer, 64)
        found_in(finder, earlier, "")
        found.append(found_in(finder, texts, QUESTION).found)
    assert found[0] == found[1] != []


def test_no_vectors_are_shared_between_conversations(pair, tmp_path, monkeypatch):
    embedding_model(tmp_path / "meaning", [["quince"]])
    embedded, run = [], embeddings.Embedder._run
    monkeypatch.setattr(embeddings.Embedder, "_run", staticmethod(lambda how, x: embedded.extend(x) or run(how, x)))
    for _ in range(2):
        Conversation(*pair, embeddings=tmp_path / "meaning").read(FACT)
    assert embedded == [FACT] * 2
