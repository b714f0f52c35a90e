import bz2
import csv
import gzip
import io
import json
import lzma
import random

import datasets
import pyarrow as pa
import pytest
from helpers import write

from xpos_hf.data import Corpus, load_documents, parts
from xpos_hf.errors import InputError

TEXTS = [
    "007",
    "1.50",
    "NA",
    "null",
    "true",
    "2024-01-02",
    'She said "hi"; twice,\tloudly.\n\nCafé \u2028 ✓',
    " padded ",
]


def table(delimiter=",", header=("id", "text")):
    buffer = io.StringIO()
    cells = [header, *([index, text][-len(header) :] for index, text in enumerate(TEXTS))]
    csv.writer(buffer, delimiter=delimiter, lineterminator="\n").writerows(cells)
    return buffer.getvalue()


JSON_LINES = "".join(json.dumps({"id": i, "text": text}, ensure_ascii=False) + "\n" for i, text in enumerate(TEXTS))
FILES = {
    "commas.csv": table(),
    "semicolons.csv": table(";"),
    "tabs.csv": table("\t"),
    "tabs.tsv": table("\t"),
    "UPPER.CSV": table(header=("ID", "TEXT ")),
    "single.csv": table(header=("text",)),
    "titled.csv": "My corpus\nExported today;\n\n" + table(";"),
    "excel.csv": "sep=;\n" + table(";"),
    "gaps.csv": "\n" + table().replace("\n2,", "\n\n,\n2,") + "\n\n",
    "lines.jsonl": JSON_LINES,
    "gaps.JSONL": "\n" + JSON_LINES.replace("}\n", "}\n \n").replace('"text"', '"Text"'),
    "lines.json": JSON_LINES,
    "list.json": json.dumps([{"text": text} for text in TEXTS], indent=2),
    "strings.json": json.dumps(TEXTS),
    "wrapped.json": json.dumps({"version": "1", "data": [{"text": text} for text in TEXTS]}),
    "columns.json": json.dumps({"text": dict(enumerate(TEXTS))}),
    "only.jsonl": JSON_LINES.replace('"text"', '"body"'),
}


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


def texts(source, **options):
    return list(load_documents(source, **options)["text"])


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("name", FILES)
def test_files_as_people_save_them(tmp_path, name, newline, mark):
    assert texts(write(tmp_path, {name: mark + FILES[name].replace("\n", newline)}) / name) == TEXTS


@pytest.mark.parametrize(
    ("suffix", "compress"),
    [(".gz", gzip.compress), (".BZ2", bz2.compress), (".xz", lzma.compress), (".zst", zstd)],
)
def test_compressed_files(tmp_path, suffix, compress):
    datasets.Dataset.from_dict({"text": TEXTS}).to_parquet(tmp_path / "plain.parquet")
    files = {"a.csv": table().encode(), "b.txt": b"Text.", "c.jsonl": JSON_LINES.encode()}
    write(tmp_path, {name + suffix: compress(content) for name, content in files.items()})
    assert texts(tmp_path) == [*TEXTS, "Text.", *TEXTS, *TEXTS]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.txt", "\ufeffOne\r\n\r\nTwo\r\n", ["One\n\nTwo\n"]),
        ("a.jsonl", '{"text": 1.50}\n{"text": 10}', ["1.50", "10"]),
        ("a.tsv", 'id\ttext\n1\t"Well," he said\n2\t"Go"\n', ['"Well," he said', '"Go"']),
        ("a.tsv", 'id\ttext\n1\t"It was late\n2\tso we left."\n', ['"It was late', 'so we left."']),
        ("a.csv", "text\nOne, two; three\n", ["One, two; three"]),
        ("a.csv", 'id, text\n1, "One, two"\n', ["One, two"]),
    ],
)
def test_text_is_kept_as_written(tmp_path, name, content, expected):
    assert texts(write(tmp_path, {name: content}) / name) == expected


def test_long_documents_and_separators_across_blocks(tmp_path):
    documents = ["word " * 20_000 + "end", "x" * (parts.PART_CHARACTERS * 3 - 3), "short"]
    write(tmp_path, {"a.txt": "\n<sep>\n".join(documents) + "\n<sep>\n", "b.json": json.dumps(documents)})
    assert texts(tmp_path, separator="<sep>") == documents * 2
    assert max(len(part["text"]) for part in Corpus.open(tmp_path)) <= 2 * parts.PART_CHARACTERS


def test_empty_rows_are_counted_aloud_every_time(tmp_path, caplog):
    write(tmp_path, {"a.jsonl": '{"text": "a"}\n{"text": " "}\n{"text": null}\n{"id": 4}\n'})
    for _ in range(2):
        caplog.clear()
        assert texts(tmp_path) == ["a"]
        assert "Skipped 2 empty" in caplog.text
        assert "Skipped 1 row(s) that lack" in caplog.text


def test_a_changed_file_is_read_again(tmp_path):
    assert texts(write(tmp_path, {"a.txt": "old"})) == ["old"]
    assert texts(write(tmp_path, {"a.txt": "newer"})) == ["newer"]


def test_folders_and_globs(tmp_path, caplog):
    write(
        tmp_path,
        {"README.md": "a", "sub/b.TXT": "b", "test.md": "c", ".hidden.txt": "d", "e.png": b"\xff", "f[1].txt": "f"},
    )
    assert texts(tmp_path) == ["a", "f", "b", "c"]
    assert "e.png" in caplog.text
    assert texts(tmp_path / "*.md") == ["a", "c"]
    assert texts(tmp_path / "f[1].txt") == ["f"]
    assert [row["text"] for row in load_documents(tmp_path / "sub", streaming=True)] == ["b"]


@pytest.mark.parametrize(
    "files",
    [
        {"train-00-of-01.jsonl": '"a"', "valid.jsonl": '"b"'},
        {"train/x.txt": "a", "validation/x.txt": "b"},
        {"wiki.train.txt": "a", "dev_data.txt": "b"},
    ],
)
def test_splits_by_name(tmp_path, files):
    write(tmp_path, {"README.md": "About", "LICENSE.txt": "Terms", "run/_run.json": "{}"} | files)
    assert (texts(tmp_path), texts(tmp_path, split="validation")) == (["a"], ["b"])
    with pytest.raises(InputError, match=r"from: (train, validation|validation, train)"):
        texts(tmp_path, split="test")


def test_a_dataset_with_configs_keeps_its_text(tmp_path):
    configs = [{"config_name": name, "data_files": [{"split": "late", "path": f"{name}.csv"}]} for name in "ab"]
    write(
        tmp_path, {"README.md": f"---\nconfigs: {json.dumps(configs)}\n---\n", "a.csv": "text\n1", "b.csv": "text\n007"}
    )
    assert texts(tmp_path, config="b", split="late") == ["007"]
    with pytest.raises(InputError, match="Config name is missing"):
        texts(tmp_path)


@pytest.mark.parametrize(("name", "method"), [("a.arrow", "to_feather"), ("a.parquet.gzip", "to_parquet")])
def test_tables_from_pandas(tmp_path, name, method):
    getattr(datasets.Dataset.from_dict({"id": range(8), "Text": TEXTS}).to_pandas(), method)(tmp_path / name)
    assert texts(tmp_path) == TEXTS


def test_a_dataset_saved_to_disk(tmp_path):
    datasets.DatasetDict(train=datasets.Dataset.from_dict({"text": TEXTS})).save_to_disk(tmp_path)
    assert texts(tmp_path) == TEXTS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "title;body\nx;y\n", "--text-column; the columns are 'title', 'body'"),
        ("a.csv", "1,hello\n2,there\n", "--text-column"),
        ("a.csv", "It was late.\nWe left.\n", "--text-column"),
        ("a.csv", "text,text\na,b\n", "--text-column"),
        ("a.jsonl", '["id1", "hello"]\n["id2", "there"]\n', "line 1: the row is a list"),
        ("a.jsonl", '["id1", "hello"]', "line 1: the row is a list"),
        ("a.json", '["id1", "hello"]\n["id2", "there"]\n', "line 1: the row is a list"),
        ("a.jsonl", '{"text": "a"}\n[1, 2, 3]\n', "line 2: the row is a list"),
        ("a.json", "[1, 2, 3]", "line 1: the row is a number"),
        ("a.jsonl", '{"content": "x", "authors": [{"name": "y"}]}', "--text-column"),
        ("a.jsonl", '{"id": "a", "body": null}\n{"id": "b", "body": "x"}', "--text-column"),
        ("a.jsonl", '{"title": "a"}\n' * 1001 + '{"title": "b", "body": "x"}', "line 1002.*--text-column"),
        ("a.json", '{"version": "1", "train": ["x"], "test": ["y"]}', "--text-column"),
        ("a.csv", "kind,body\ntext,y\n", "--text-column"),
        ("a.jsonl", '{"title": "x", "body": "y"}', "--text-column; the columns are 'title', 'body'"),
        ("a.csv", "id,text\n1,x\n2,y, z\n", "line 3: it has 3 cells"),
        ("a.csv", 'id,text\n1,"x\n2,y\n', "line 3"),
        ("a.jsonl", '{"text": "x"}\n\n{"text": y}\n', "line 3 is not valid JSON"),
        ("a.jsonl", '{"text": ["x"]}\n{"text": ["y"]}', "is a list"),
        ("a.jsonl", '{"text": "\\ud800"}', "surrogate"),
        ("a.json", '["x", "y"', "cut short"),
        ("a.txt", "café".encode("cp1252"), "a.txt is not UTF-8.*--encoding"),
        ("a.txt", "cafe".encode("utf-16-le"), "--encoding"),
        ("a.txt", " \n", "no text"),
        ("a.txt.gz", gzip.compress(b"text" * 99, mtime=0)[:-9], "a.txt.gz"),
        ("a.parquet", "text", "a.parquet"),
        ("a.zip", "PK", "Unpack"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_is_unclear_is_refused_with_its_cause(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        texts(write(tmp_path, {name: content}) / name)


def test_the_remedies_work(tmp_path):
    write(tmp_path, {"a.csv": "title;Body\nx;café\n".encode("cp1252")})
    assert texts(tmp_path, text_column="body", encoding="cp1252") == ["café"]


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.txt"])
def test_a_row_past_the_limit_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.setattr(parts, "MAX_ROW_CHARACTERS", 100_000)
    write(tmp_path, {name: "text\n" * (name == "a.csv") + '"' + "x" * 10**6})
    with pytest.raises(InputError, match="more than 100,000 characters"):
        texts(tmp_path)


@pytest.mark.parametrize(
    ("suffix", "compress"), [(".gz", gzip.compress), (".bz2", bz2.compress), (".xz", lzma.compress), (".zst", zstd)]
)
def test_half_of_a_compressed_file_is_refused_and_two_joined_are_read(tmp_path, suffix, compress):
    text = random.Random(0).randbytes(200_000).hex()
    whole = compress(text.encode())
    write(tmp_path, {f"half.txt{suffix}": whole[: len(whole) // 2], f"two.txt{suffix}": whole * 2})
    assert texts(tmp_path / f"two.txt{suffix}") == [text * 2]
    with pytest.raises(InputError, match=f"half.txt{suffix}: "):
        texts(tmp_path / f"half.txt{suffix}")


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-8-sig"])
@pytest.mark.parametrize(("name", "content"), [("a.txt", "cafe"), ("a.csv", "text\ncafe"), ("a.jsonl", '"cafe"')])
def test_an_encoding_that_a_message_names_works(tmp_path, name, content, encoding, mark):
    write(tmp_path, {name: (mark + content).encode(encoding)})
    assert texts(tmp_path, encoding=encoding) == ["cafe"]
    if "16" in encoding:
        with pytest.raises(InputError, match="utf-16-le"):
            texts(tmp_path)


@pytest.mark.parametrize("pattern", ["", "**", "**/*.txt", "*/*.txt", "**/**/a.*"])
def test_linked_text_is_read_once(tmp_path, pattern):
    write(tmp_path, {"d/v1/a.txt": "a", "outside.txt": "b"})
    for link, target in {
        "latest": "v1",
        "v1/up": "..",
        "v1/top": "../..",
        "v1/again": "../latest",
        "a.txt": "v1/a.txt",
    }.items():
        (tmp_path / "d" / link).symlink_to(target)
    assert texts(tmp_path / "d" / pattern) == ["a"]


def test_a_split_may_be_a_link_to_another(tmp_path):
    write(tmp_path, {"train/x.txt": "a", "test/x.txt": "b"})
    (tmp_path / "validation").symlink_to("test")
    assert texts(tmp_path, split="validation") == texts(tmp_path, split="test") == ["b"]
