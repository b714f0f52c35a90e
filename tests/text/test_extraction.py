"""PDF, Word, EPUB and HTML files are their text, in a chat and in training."""

import re

import pytest
from fpdf import FPDF
from helpers import book_formats, chat_pair, quick, sentences, write
from PIL import Image

from xpos_hf.chat import Conversation, files
from xpos_hf.data import load_documents
from xpos_hf.errors import InputError
from xpos_hf.text import extraction
from xpos_hf.training import train

BOOK = book_formats()
LINES = sentences(150, words=9)
FACT = "Zoë hid the “quince” & the <jelly>."
TEXT = "\n".join([*LINES[:100], FACT, *LINES[100:]])
PAGE = "<html><head><style>p {color: red}</style><script>var cat</script></head><body>%s</body></html>"
WRITERS = {"a.pdf": BOOK.as_pdf, "a.DOCX": BOOK.as_word, "a.epub": BOOK.as_epub}
WRITERS["a.html"] = lambda text: PAGE % "".join(f"<p>{BOOK.escape(line)}" for line in text.splitlines())


@pytest.fixture
def chat(tokenizer):
    return Conversation(*chat_pair(tokenizer, training_length=512, reread_tokens=192), max_new_tokens=1)


def words(text):
    return [word for word in text.split() if not word.isdigit()]  # A page has its number.


def scan(scanned, written):
    pdf = FPDF()
    pdf.set_font("helvetica")
    for page in range(scanned + written):
        pdf.add_page()
        pdf.image(Image.new("L", (9, 9))) if page < scanned else pdf.text(9, 9, f"Text of page {page}.")
    return bytes(pdf.output())


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_is_its_text(chat, tmp_path, name):
    path = write(tmp_path, {name: WRITERS[name](TEXT)}) / name
    [row] = load_documents(tmp_path)
    assert words(row["text"]) == words(TEXT)
    chat.read_file(path)
    chat.send("Who hid the quince?")
    best = chat.passages[0]
    assert (FACT in best.text, best.source, "\n" in best.text) == (True, str(path), True)
    assert row["text"][best.start :].startswith(best.text)
    assert best.location == ("page 3" if name == "a.pdf" else f"line {row['text'][: best.start].count(chr(10)) + 1}")


def test_a_saved_conversation_keeps_pages_and_headings(chat, tmp_path):
    page = f"<h1>Boats</h1><p>{'<p>'.join(LINES)}<p>The ferry is green."
    chat.read_file(write(tmp_path / "d", {"a.pdf": BOOK.as_pdf(TEXT), "b.html": page}))
    chat.save(tmp_path / "chat")
    loaded = Conversation.load(tmp_path / "chat", chat._prefix.model, chat._tokenizer, max_new_tokens=1)
    loaded.send("quince")
    assert loaded.passages[0].page == 3
    loaded.send("What colour is the Ferry?")
    assert "From b.html, Boats: " in chat._tokenizer.decode(loaded._prefix.tokens)


def test_a_word_that_a_pdf_breaks_is_found(chat, tmp_path):
    chat.read_file(write(tmp_path, {"a.pdf": BOOK.as_pdf(f"{TEXT}\nThe old car-\npenter left.\n{TEXT}")}))
    chat.send("carpenter")
    assert re.search(r"car-\s+penter", chat.passages[0].text)


LOCK = '<encryption><CipherReference URI="b/c%209999.xhtml"/></encryption>'
REFUSED = {
    "scan.pdf": (scan(3, 1), "scan.*OCR"),
    "locked.pdf": (BOOK.as_pdf("a", password="b"), "encrypted"),
    "locked.docx": (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", "encrypted"),
    "locked.epub": (BOOK.as_epub("a", {"META-INF/encryption.xml": LOCK}), "encrypted"),
    "large.docx": (BOOK.as_word("a" * 200_000), "larger than the limit"),
    "large.epub": (BOOK.as_epub("a" * 200_000), "larger than the limit"),
    "cut.pdf": (BOOK.as_pdf("a")[:300], "damaged"),
    "cut.docx": (BOOK.as_word("a")[:100], "damaged"),
    "other.epub": (BOOK.as_word("a"), "damaged"),
    "old.doc": (b"a", "save it as"),
    "rich.rtf": (rb"{\rtf1 a}", "save it as"),
    "wide.txt": ("The cat".encode("utf-16-le"), "NUL"),
    "wide.html": ("<p>The cat".encode("utf-16-le"), "NUL"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refusals_name_the_file_and_the_reason(chat, tmp_path, monkeypatch, name):
    monkeypatch.setattr(extraction, "MAX_MARKUP_BYTES", 100_000)
    data, reason = REFUSED[name]
    write(tmp_path, {name: data, "good.txt": "A cat."})
    with pytest.raises(InputError, match=f"{name}.*{reason}"):
        chat.read_file(tmp_path / "good.txt", tmp_path / name, encoding="latin-1")
    assert chat.documents == []
    with pytest.raises(InputError, match=f"{name}.*{reason}"):
        load_documents(tmp_path / name)


@pytest.mark.parametrize("data", [BOOK.as_pdf("a"), rb"{\rtf1 a}"], ids=["pdf", "rtf"])
def test_a_document_under_another_name_is_not_taken_for_text(chat, tmp_path, data):
    with pytest.raises(InputError, match="is a PDF, rich text or an archive"):
        chat.read_file(write(tmp_path, {"a.txt": data}) / "a.txt", encoding="latin-1")


def test_one_long_file_does_not_stop_its_folder(chat, tmp_path, caplog):
    chat.read_file(write(tmp_path, {"long.txt": "a cat sat. " * 1_000_000, "short.txt": "A dog."}))
    assert chat.documents == [str(tmp_path / "short.txt")]
    assert "long.txt: it is longer than the limit of 10,000,000 characters" in caplog.text


def test_a_few_scanned_pages_count_as_left_out(chat, tmp_path, caplog):
    chat.read_file(write(tmp_path, {"a.pdf": scan(1, 9)}))
    assert "1 page(s)" in caplog.text
    with pytest.raises(InputError, match=r"1 page\(s\) of a PDF"):
        load_documents(tmp_path)
    assert len(load_documents(tmp_path, max_left_out=0.2)) == 1


def test_a_folder_gives_each_file_that_can_be_read(chat, tmp_path, caplog, monkeypatch):
    others = {
        ".hidden": "a",
        ".git/b": "a",
        "~$b.docx": "a",
        "c.png": b"\x89PNG",
        "empty.txt": "",
        "scan.pdf": scan(1, 0),
    }
    write(tmp_path, {"b.docx": BOOK.as_word("b"), "a.ts": "a", "src/c.py": "c"} | others)
    (tmp_path / "src/up").symlink_to(tmp_path)
    chat.read_file(tmp_path)
    assert chat.documents == [str(tmp_path / name) for name in ("a.ts", "b.docx", "src/c.py")]
    assert [("scan.pdf" in record.message) for record in caplog.records] == [True]
    with pytest.raises(InputError, match="no text in"):
        chat.read_file(write(tmp_path / "none", {"a.png": "a"}))
    monkeypatch.setattr(files, "MAX_FOLDER_FILES", 2)
    with pytest.raises(InputError, match="more than 2 files"):
        chat.read_file(tmp_path)


def test_a_folder_of_such_files_trains_as_its_text_does(tmp_path):
    texts = ["\n".join(sentences(40, seed=seed)) for seed in range(4)]
    write(tmp_path / "d", {name: WRITERS[name](text) for name, text in zip(WRITERS, texts, strict=True)})
    assert len(load_documents(tmp_path / "d")) == 4
    assert train(quick(training__max_steps=2), tmp_path / "d", tmp_path / "run")["eval_loss"] < 6
