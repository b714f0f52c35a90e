"""One rule finds the text in every format."""

import datasets
import pytest
from helpers import write

from xpos_hf.data import Corpus
from xpos_hf.errors import InputError

TEXTS = ["It was late.", "We left, at last."]
CHATS = [[{"role": "user", "content": text}] for text in TEXTS]
FLAT = {"a.jsonl": "to_json", "a.parquet": "to_parquet", "a.csv": "to_csv"}
NESTED = ["a.jsonl", "a.parquet"]


def read(folder, name, columns, **options):
    getattr(datasets.Dataset.from_dict(columns), FLAT[name])(folder / name)
    return [part["text"] for part in Corpus.open(folder / name, **options)]


@pytest.mark.parametrize("name", FLAT)
@pytest.mark.parametrize(
    "others", [{}, {"id": [1, 2]}, {"score": [0.5, None], "kept": [True, False], "none": [None] * 2}]
)
def test_a_guess_is_named(tmp_path, caplog, name, others):
    assert read(tmp_path, name, others | {"body": TEXTS}) == TEXTS
    assert "column 'body'" in caplog.text


@pytest.mark.parametrize("name", FLAT)
def test_the_column_named_text_needs_no_remark(tmp_path, caplog, name):
    assert read(tmp_path, name, {"title": TEXTS[::-1], "Text": TEXTS}) == TEXTS
    assert not caplog.text


@pytest.mark.parametrize("name", FLAT)
@pytest.mark.parametrize(
    "columns",
    [
        {"title": TEXTS, "body": TEXTS},
        {"doc_id": ["a", "b"], "score": [1, 2]},
        {"source": ["https://example.com/a", "https://example.com/b"]},
        {"when": ["2024-01-02T10:00:00Z", "3/4/2024"]},
        {"score": [1, 2]},
    ],
)
def test_an_unclear_column_is_refused(tmp_path, name, columns):
    with pytest.raises(InputError, match=f"--text-column; the columns are '{next(iter(columns))}'"):
        read(tmp_path, name, columns)


@pytest.mark.parametrize("name", NESTED)
@pytest.mark.parametrize(
    "columns",
    [
        {"id": ["a", "b"], "chosen": CHATS},
        {"title": ["A b", "C d"], "chosen": CHATS},
        {"set": ["a", "b"], "input_ids": [[1], [2]]},
    ],
)
def test_a_label_beside_the_real_content_is_not_taken(tmp_path, name, columns):
    with pytest.raises(InputError, match="--text-column"):
        read(tmp_path, name, columns)


@pytest.mark.parametrize("name", NESTED)
def test_there_is_no_guess_where_another_column_holds_text(tmp_path, name):
    assert read(tmp_path, name, {"content": TEXTS, "vector": [[0.5], [1.5]]}) == TEXTS
    replies = [[{"role": "assistant", "content": "a"}]] * 2
    with pytest.raises(InputError, match="not clear which column"):
        read(tmp_path, name, {"prompt": [text * 50 for text in TEXTS], "chosen": replies, "rejected": replies})


@pytest.mark.parametrize("name", NESTED)
def test_a_nested_column_is_offered_by_a_name_that_works(tmp_path, name):
    columns = {"url": ["x", "y", "z"], "doc": [*({"body": text, "year": 1} for text in TEXTS), None]}
    with pytest.raises(InputError, match=r"'url', 'doc\.body'"):
        read(tmp_path, name, columns)
    assert read(tmp_path, name, columns, text_column="doc.body") == TEXTS
    with pytest.raises(InputError, match="--text-column"):
        read(tmp_path, name, columns, text_column="url.body")


@pytest.mark.parametrize("text_column", [None, "text"])
def test_rows_without_the_column_are_skipped_and_counted(tmp_path, caplog, text_column):
    (tmp_path / "a.jsonl").write_text('{"id": "z"}\n{"id": "a", "text": "one"}\n{"id": "b"}\n')
    assert [part["text"] for part in Corpus.open(tmp_path, text_column=text_column)] == ["one"]
    assert "Skipped 2 row(s) that lack" in caplog.text


@pytest.mark.parametrize("kind", ["text", "Messages"])
@pytest.mark.parametrize("title", ["", "My posts\n", "My posts,,\n"])
@pytest.mark.parametrize("header", [",type,body", "id,type,body", "type,body", "type,body,", ",,body"])
def test_a_row_that_holds_the_word_text_is_no_header(tmp_path, header, title, kind):
    file = write(tmp_path, {"a.csv": f"{title}{header}\n0,{kind},hello there\n1,photo,a cat\n"}) / "a.csv"
    with pytest.raises(InputError, match=r"--text-column|3 cells and the header 2"):
        list(Corpus.open(file))
    if header.endswith(",type,body"):
        assert [part["text"] for part in Corpus.open(file, text_column="body")] == ["hello there", "a cat"]


def test_nor_is_the_first_row_of_a_file_without_a_header(tmp_path):
    with pytest.raises(InputError, match="--text-column"):
        list(Corpus.open(write(tmp_path, {"a.csv": '1,text,"Hello, world."\n2,photo,A dog.\n'})))
