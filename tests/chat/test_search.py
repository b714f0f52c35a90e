"""A chat finds what was asked for, however the text spells it, and keeps it for a follow-up."""

import sqlite3
import unicodedata
from functools import partial

import pytest
import torch
from helpers import chat_pair, embedding_model, reranking_model, sentences
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from sentence_transformers import CrossEncoder
from transformers import BertModel

from xpos_hf.chat import Conversation, embeddings, index, word_search
from xpos_hf.chat.documents import Document
from xpos_hf.errors import InputError

FILLER = [text.partition(" ")[2].capitalize() for text in sentences(400, words=9)]
JELLY, BOAT = "Zebedee hid the quince jelly.", "Ottilie painted the ferry green."


def among_filler(*facts):
    step = len(FILLER) // (len(facts) + 1)
    parts = [" ".join(FILLER[at * step :][:step]) for at in range(len(facts) + 1)]
    return parts[0] + "".join(f"\n\n{fact}\n\n{part}" for fact, part in zip(facts, parts[1:], strict=True))


@pytest.fixture
def pair(tokenizer):
    return chat_pair(tokenizer, training_length=1024, reread_tokens=384)


@pytest.fixture
def chat(pair):
    return Conversation(*pair, max_new_tokens=1)


def read_by(chat):
    return "\n".join(passage.text for passage in chat.passages)


def prompt_of(chat, tokenizer):
    return tokenizer.decode(chat._prefix.tokens)


def decomposed(text):
    return unicodedata.normalize("NFD", text)


@pytest.mark.parametrize(
    ("fact", "other", "question"),
    [
        ("She was punished twice.", "She sang.", "Any punishments?"),
        (decomposed("Le résumé est prêt."), "Le reste est là.", "Où est le résumé ?"),
        ("Le théâtre est fermé.", "Le reste est là.", "theatre"),
        (decomposed("열쇠는 우물에 있다."), "날씨가 좋다.", "열쇠가 어디에?"),
        ("The car\u00adpen\u00adter left.", "The car left.", "carpenter"),
        ("The car-\npenter left.", "The car left.", "carpenter"),
        ("A well-\nknown inn.", "A well.", "known"),
        ("The ﬁnal oﬃce.", "A hut.", "office"),
        ("Die Straße ist leer.", "Der Hof.", "STRASSE"),
        ("红色的钥匙藏在井里。", "汤匙和钥在这里。", "钥匙在哪里"),
        ("鍵は井戸の中にあります。", "天気がいいです。", "鍵はどこ"),
        ("กุญแจอยู่ในบ่อน้ำ", "วันนี้อากาศดี", "กุญแจอยู่ที่ไหน"),
        ("कमल यहाँ है।", "कमाल यहाँ है।", "कमल"),
        ("कुल यहाँ है।", "कल यहाँ है।", "कुल"),
        ("ذَهَبَ الوَلَدُ", "جلس الرجل", "الولد"),
        ("Ο Οδυσσέας έφυγε.", "Ο άλλος.", "οδυσσεας"),
        ("Müller came.", "Muller came.", "Müller"),
        ("Muller came.", "Müller came.", "Muller"),
        ("Use C# here.", "Use C++ here.", "C#"),
        ("Release 3.11 is out.", "Release 11.3 is out.", "release 3.11"),
        ("Part AB12 broke.", "Part AB21 broke.", "ab12"),
        ("Call get_user now.", "Get a user now.", "get_user"),
        ("Call parseHeader now.", "Call another now.", "header"),
    ],
)
def test_words_that_read_alike_match_and_others_do_not(chat, fact, other, question):
    chat.read(among_filler(other, fact, other + " "))
    chat.send(question)
    assert fact in chat.passages[0].text


@given(st.lists(st.sampled_from([*"\"'*^:(){}-+,.\0\\ ", "NEAR", "AND", "NOT", "titles", "cat", "猫"])).map("".join))
def test_a_message_is_never_query_syntax(query):
    search = word_search.WordSearch()
    search.write(enumerate([(word, "", "", "") for word in ("pear", "quince", "plum")]))
    assert list(search.scores(f"{query} quince {query}", frozenset())) == [1]


def test_copies_do_not_use_up_the_budget(chat):
    pages = [f"{FILLER[page]} {FILLER[page + 99]}\nAcme warranty period terms, page {page}\n" for page in range(90)]
    pages[40] += "Our warranty lasts nine years.\n"
    chat.read("\n".join(pages))
    chat.send("What is the Acme warranty period?")
    assert "nine years" in read_by(chat)


def test_a_passage_that_is_too_large_is_cut_to_fit(pair):
    chat = Conversation(*pair, reread_tokens=96, max_new_tokens=1)
    chat.read(among_filler("§§§§ " * 30 + "quince 7 " + "§§§§ " * 30))
    chat.send("quince")
    assert "quince 7" in chat.passages[0].text
    assert len(pair[1](read_by(chat)).input_ids) <= 96


@pytest.mark.parametrize(
    "follow_ups",
    [
        ["Why?"],
        ["Are you sure?", "Really?", "Go on", "ok"],
        ["Did he regret it?"],
        ["Pourquoi ?"],
        ["为什么？", "Why?"],
    ],
)
def test_a_follow_up_keeps_the_passages_and_a_new_subject_displaces_them(chat, follow_ups):
    chat.read(among_filler(JELLY, "Why? Are you sure? Really. Pourquoi. Regret.", BOAT))
    chat.send("Who hid the quince jelly?")
    for message in follow_ups:
        chat.send(message)
        assert JELLY in read_by(chat)
    chat.send("Who is Ottilie?")
    assert (BOAT in chat.passages[0].text, JELLY in read_by(chat)) == (True, False)
    chat.send("Why?")
    assert (BOAT in chat.passages[0].text, JELLY in read_by(chat)) == (True, False)


def test_the_search_knows_the_turn_before(chat):
    births = [
        f"{name} was born in {name[::-1]}." for name in ("Abel", "Bea", "Cyd", "Zebedee", "Dov", "Eli", "Fay", "Gus")
    ]
    chat.read(
        among_filler(JELLY, *births, *[f"A calf was born at {hour}." for hour in ["one", "two", "six", "ten", "noon"]])
    )
    chat.send("What did Zebedee hide?")
    chat.send("Where was he born?")
    assert "Zebedee was born" in read_by(chat)
    assert JELLY in read_by(chat)


@pytest.mark.parametrize("before", [[], ["Who hid the quince jelly?"]])
@pytest.mark.parametrize("message", ["Summarise this", "What is this book about?", "tl;dr", "Summarise book.txt"])
def test_with_nothing_to_search_for_the_model_gets_an_overview(chat, pair, before, message):
    book = f"First words. {among_filler(JELLY)} Last words."
    chat.read(book, "book.txt")
    for each in (*before, message):
        chat.send(each)
    first, middle, last = chat.passages
    assert first.text.startswith("First words.")
    assert last.text.endswith("Last words.")
    assert middle.start / len(book) == pytest.approx(0.5, abs=0.05)
    assert prompt_of(chat, pair[1]).index("First words") < prompt_of(chat, pair[1]).index("Last words")
    assert chat.source_note.startswith("Nothing to search for")


@pytest.mark.parametrize("form", ["{}\nSummarise this.", "What is this text about?\n{}"])
def test_so_it_does_of_a_pasted_text(chat, form):
    chat.send(form.format(among_filler(JELLY)))
    assert (len(chat.passages), chat.source_note[:21]) == (3, "Nothing to search for")


@pytest.mark.parametrize("word", ["key", "book", "answer", "sum", "Dr"])
def test_a_word_that_could_ask_for_a_summary_is_still_searched_for(chat, word):
    chat.read(among_filler(f"The {word} lies in a well.", JELLY))
    chat.send(f"Where is the {word}?")
    assert "in a well" in chat.passages[0].text


def test_the_note_says_how_much_was_read(chat):
    chat.read(book := among_filler(JELLY), "book.txt")
    chat.send("quince")
    [passage] = chat.passages
    assert chat.source_note == f"From 1 passage, {100 * len(passage.text) / len(book):.1g}% of book.txt"
    assert (book.splitlines()[passage.line - 1] + "\n").endswith(passage.text.splitlines()[0] + "\n")
    chat.undo()
    assert chat.source_note == ""
    for at in range(3):
        chat.read(f"{book} {at}".replace("quince", "pear"))
    chat.send("quince")
    assert chat.source_note == f"From 1 passage, {25 * len(passage.text) / len(book):.1g}% of 4 texts"


def test_the_model_is_told_the_file_and_naming_one_narrows_the_search(chat, pair):
    chat.read(among_filler("The quince costs one."), "prices/north.txt")
    chat.read(among_filler("The quince costs two."), "prices/south.txt")
    chat.send("What does the quince cost?")
    assert {passage.source for passage in chat.passages} == {"prices/north.txt", "prices/south.txt"}
    assert all(f'From {name}.txt: "' in prompt_of(chat, pair[1]) for name in ("north", "south"))
    chat.send("What does the quince cost in North.txt?", replace=True)
    assert {passage.source for passage in chat.passages} == {"prices/north.txt"}


def test_short_files_are_read_whole_under_their_names(chat, pair):
    chat.read(JELLY, "a.txt")
    chat.read(BOAT, "b.txt")
    chat.send("Who?")
    assert f"a.txt:\n{JELLY}\n\nb.txt:\n{BOAT}\n\nWho?" in prompt_of(chat, pair[1])
    assert chat.source_note == "From all of a.txt, b.txt"


ROWS = "".join(f"item{at},{at},red\n" for at in range(900))
CALLS = "".join(f"def other{at}(x):\n    return quince(quince(x)) + {at}\n\n\n" for at in range(60))


@pytest.mark.parametrize(
    ("name", "text", "told"),
    [
        ("a.csv", f"Stock,,\nname,price,colour\n{ROWS}quince,7,gold\n{ROWS}", "From a.csv, name,price,colour: "),
        ("a.md", f"# Fruit\n\n```\n# no\n```\n{among_filler(JELLY)}\n# Boats", "From a.md, Fruit: "),
        ("a.py", f"{CALLS}def quince(x):\n    return x\n\n\n{CALLS}", "def quince(x):\n    return x"),
    ],
    ids=["header", "heading", "definition"],
)
def test_a_passage_comes_with_its_context(chat, pair, name, text, told):
    chat.read(text, name)
    chat.send("What does the function quince do?")
    assert told in prompt_of(chat, pair[1])


def test_a_reranker_orders_the_candidates_of_words_and_meaning_and_is_saved(pair, tmp_path):
    embedding_model(tmp_path / "meaning", [["quince", "marmelo"]])
    options = {"embeddings": tmp_path / "meaning", "max_new_tokens": 1}
    text = among_filler("quince quince quince", "marmelo gold gold gold", "quince gold")
    best = []
    for reranker in (None, reranking_model(tmp_path / "reranker", "gold")):
        chat = Conversation(*pair, reranker=reranker, **options)
        chat.read(text)
        chat.send("quince")
        best.append(chat.passages[0].text)
    assert ["gold gold gold" in passage for passage in best] == [False, True]
    chat.save(tmp_path / "chat")
    loaded = Conversation.load(tmp_path / "chat", *pair, max_new_tokens=1)
    assert loaded.source_note == chat.source_note
    loaded.regenerate()
    assert loaded.passages == chat.passages


def test_a_model_that_was_not_trained_to_rerank_is_refused(pair, tmp_path):
    BertModel.from_pretrained(reranking_model(tmp_path, "gold")).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="is no reranker"):
        Conversation(*pair, reranker=tmp_path)


def test_the_searchs_models_are_on_the_models_device(pair, tmp_path, monkeypatch):
    devices, loaded = [], CrossEncoder(str(reranking_model(tmp_path, "gold")))
    for name in ("SentenceTransformer", "CrossEncoder"):
        monkeypatch.setattr(f"sentence_transformers.{name}", lambda *_, device, **__: devices.append(device) or loaded)
    monkeypatch.setattr(type(pair[0]), "device", torch.device("meta"))
    Conversation(*pair, embeddings=tmp_path, reranker=tmp_path)
    assert devices == ["meta", "meta"]


def test_adding_a_text_writes_only_its_own_rows(tokenizer, monkeypatch):
    finder, written = index.Index(tokenizer, 128), []
    documents = [Document(text, "", 0) for text in FILLER]
    finder.hold(documents, {})
    monkeypatch.setattr(word_search.WordSearch, "write", lambda _, rows, delete: written.extend(rows))
    finder.hold([*documents, Document(JELLY, "", 0)], {})
    assert [row[0] for _, row in written] == [JELLY]


def test_e5_gets_its_prefixes_and_no_vector_that_was_saved_without_them(pair, tmp_path, monkeypatch):
    name = tmp_path / "e5-small-v2"
    embedding_model(name, [["quince"], ["query"], ["passage"]])
    with monkeypatch.context() as earlier:
        earlier.setattr(embeddings, "_PREFIXES", {})
        chat = Conversation(*pair, embeddings=name, max_new_tokens=1)
        chat.read(among_filler(JELLY))
        chat.save(tmp_path / "chat")
    embeddings._load.cache_clear()
    chat = Conversation.load(tmp_path / "chat", *pair, max_new_tokens=1)
    chat.send("Who hid the quince?")
    chat.save(tmp_path / "chat")
    assert (load_file(tmp_path / "chat")["embeddings"][:, 3] > 0).all()
    assert (chat._embedder.embed_query("quince") > 0).tolist() == [True, True, True, False]


def test_an_sqlite_without_fts5_gets_a_clear_message(pair, monkeypatch):
    class Older(sqlite3.Connection):
        def execute(self, statement):
            return super().execute(statement.replace("fts5", "missing"))

    monkeypatch.setattr(sqlite3, "connect", partial(sqlite3.connect, factory=Older))
    chat = Conversation(*pair, max_new_tokens=1)
    with pytest.raises(InputError, match=r"FTS5.*--reread 0"):
        chat.read(among_filler(JELLY))
        chat.send("Who hid the quince?")
