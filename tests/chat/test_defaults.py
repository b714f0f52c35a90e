"""With no options, a conversation rereads, finds its question anywhere, and is loaded as it was saved."""

import pytest
from helpers import chat_pair, embedding_model, sentences

from xpos_hf import XPosForCausalLM
from xpos_hf.chat import Conversation
from xpos_hf.errors import InputError

FACT, QUESTION, ORDER = "Zebedee hid the quince jelly.", "Who hid my quince?", "Sit on the mat and reply."
FILLER = [text.partition(" ")[2].capitalize() for text in sentences(400, words=9)]
BOOK = " ".join([*FILLER[:200], FACT, *FILLER[200:]])


@pytest.fixture
def pair(tokenizer):
    return chat_pair(tokenizer, training_length=512)


@pytest.mark.parametrize(
    ("fields", "budget"),
    [
        ({}, 128),
        ({"retention_layers": [0]}, 128),
        ({"retention_layers": [0, 1], "blockwise": False}, 128),
        ({"reread_tokens": 100}, 100),
        ({"lookback_keys": 2}, 0),
        ({"global_layers": [0]}, 0),
        ({"blockwise": False}, 0),
    ],
    ids=str,
)
def test_every_model_that_would_forget_rereads(tokenizer, fields, budget):
    model, tokenizer = chat_pair(tokenizer, training_length=512, **fields)
    chat = Conversation(model, tokenizer, max_new_tokens=1)
    chat.read(BOOK)
    chat.send(QUESTION)
    assert (chat.reread_tokens, any(FACT in passage.text for passage in chat.passages)) == (budget, bool(budget))
    assert model.config.reread_tokens == fields.get("reread_tokens", 0)


def test_it_can_be_turned_off_for_the_conversation_or_for_the_model(pair, tmp_path):
    pair[0].save_pretrained(tmp_path)
    assert Conversation(XPosForCausalLM.from_pretrained(tmp_path), pair[1]).reread_tokens == 128
    assert Conversation(XPosForCausalLM.from_pretrained(tmp_path, reread_tokens=0), pair[1]).reread_tokens == 0
    assert Conversation(*pair, reread_tokens=0).reread_tokens == 0


def test_without_it_a_system_prompt_that_cannot_be_pinned_is_refused(pair):
    with pytest.raises(InputError, match="only one block of 256"):
        Conversation(*pair, BOOK, reread_tokens=0)
    assert Conversation(*pair, BOOK, reread_tokens=0, num_sink_tokens=3).num_sink_tokens == 3


FORMS = ["{b}\n\n{q}", "{q}\n\n{b}", "{b}\n\n{q}\n{o}", "{b} {q} {o}", "Read this.\n{q}\n{b}\n{o}", "Quince\n{b}\n{o}"]
FORMS += ["{q} {o}\n{b}", "{q}\n{b}\nIs it a cat?\nNo.", "{b}\n{q}" + "\n{o}" * 5]


@pytest.mark.parametrize("form", FORMS)
def test_the_question_may_stand_anywhere_in_a_long_message(pair, form):
    chat, message = Conversation(*pair, max_new_tokens=1), form.format(b=BOOK, q=QUESTION, o=ORDER)
    chat.send(message)
    assert any(FACT in passage.text for passage in chat.passages)
    read = pair[1].decode(chat._prefix.tokens)
    assert (message[:20] in read, message[-20:] in read, len(chat._prefix.tokens) <= 512) == (True, True, True)
    assert "?" not in message or read.rindex(QUESTION) > read.index(FACT)


@pytest.mark.parametrize("options", [{}, {"reread_tokens": 0}, {"reread_tokens": 64, "num_sink_tokens": 5}], ids=str)
def test_a_loaded_conversation_rereads_as_the_saved_one_did(pair, tmp_path, options):
    chat = Conversation(*pair, **options)
    chat.read(BOOK)
    chat.save(tmp_path / "chat")
    loaded = Conversation.load(tmp_path / "chat", *pair)
    assert (loaded.reread_tokens, loaded.num_sink_tokens) == (chat.reread_tokens, chat.num_sink_tokens)
    assert (loaded.send(QUESTION), loaded.passages) == (chat.send(QUESTION), chat.passages)
    assert Conversation.load(tmp_path / "chat", *pair, reread_tokens=32).reread_tokens == 32
    for fields, most in (({"training_length": 32}, 8), ({"lookback_keys": 2}, 0)):
        other = Conversation.load(tmp_path / "chat", *chat_pair(pair[1], **fields))
        assert other.reread_tokens == min(chat.reread_tokens, most)


def test_and_finds_by_meaning_if_that_one_did(pair, tmp_path):
    embedding_model(tmp_path / "meaning", [["quince", "999"]])
    chat = Conversation(*pair, embeddings=tmp_path / "meaning")
    chat.read(BOOK)
    chat.save(tmp_path / "chat")
    for options, is_found in (({}, True), ({"embeddings": None}, False)):
        loaded = Conversation.load(tmp_path / "chat", *pair, **options)
        loaded.send("999")
        assert any(FACT in passage.text for passage in loaded.passages) == is_found
