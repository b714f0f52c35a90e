"""A run learns what the user gave, or stops. What it held out is what is scored."""

import json
import shutil

import datasets
import pytest
from helpers import quick, sentences, tiny_model, write, write_documents

from xpos_hf import XPosForCausalLM
from xpos_hf.data import Corpus, hold_out
from xpos_hf.data.readers.corpus import Splits
from xpos_hf.errors import InputError
from xpos_hf.evaluation import evaluate
from xpos_hf.training import load_recipe, prepare, train

TEXTS = sentences(100)


def lines(rows):
    return "\n".join(map(json.dumps, rows))


def splits_of(folder, names):
    splits = Splits(write(folder, dict.fromkeys(names.split(), "a")))
    files = {name: splits.open(name).files for name in splits.names}
    return {name: " ".join(file.removeprefix(f"{folder}/") for file in listed) for name, listed in files.items()}


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("train.jsonl eval.jsonl", {"train": "train.jsonl", "validation": "eval.jsonl"}),
        ("data.jsonl Validation.jsonl", {"train": "data.jsonl", "validation": "Validation.jsonl"}),
        ("a.txt held-out/b.txt", {"train": "a.txt", "validation": "held-out/b.txt"}),
        ("trainset.csv testset.csv", {"train": "trainset.csv", "test": "testset.csv"}),
        ("notes.md test.md", {"train": "notes.md test.md"}),
        ("a.txt the-train-robbery.txt", {"train": "a.txt the-train-robbery.txt"}),
    ],
)
def test_held_out_files_stay_apart(tmp_path, names, expected):
    assert splits_of(tmp_path, names) == expected


@pytest.mark.parametrize(
    "names", ["train.jsonl test.jsonl notes.txt", "train.jsonl unseen.jsonl", "wiki.txt wiki.valid.txt"]
)
def test_or_the_user_is_asked(tmp_path, names):
    with pytest.raises(InputError, match=r"not clear what is held out.*--split all"):
        splits_of(tmp_path, names)
    assert len(Corpus.open(tmp_path, split="all").files) == len(names.split())


def test_a_validation_file_is_not_mixed_in_unasked(tmp_path):
    sources = [write_documents(tmp_path / f"{name}.jsonl", TEXTS) for name in ("train", "validation")]
    with pytest.raises(InputError, match="split=all"):
        train(quick(), sources, tmp_path / "run", dry_run=True)


def write_mixed(path, count):
    """The last so many rows have their text in another column."""
    columns = {"text": TEXTS[:-count] + [None] * count, "body": [None] * (len(TEXTS) - count) + TEXTS[-count:]}
    table = datasets.Dataset.from_dict(columns)
    if path.suffix == ".jsonl":
        path.write_text(lines({name: cell for name, cell in row.items() if cell} for row in table))
    else:
        table.to_parquet(path) if path.suffix == ".parquet" else table.to_csv(path)
    return path


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
def test_rows_in_another_column_stop_the_reading_past_the_limit(tmp_path, caplog, name):
    with pytest.raises(InputError, match=r"of .*a\..* would be left out: 90 row\(s\).*--max-left-out 0\.9"):
        list(Corpus.open(write_mixed(tmp_path / name, 90)))
    assert len(list(Corpus.open(write_mixed(tmp_path / name, 2), max_left_out=0.03))) == 98
    assert "Skipped 2 row(s)" in caplog.text


@pytest.mark.parametrize("route", ["train", "stream", "prepare", "prepare past its sample"])
def test_every_route_stops_before_the_first_step(tmp_path, monkeypatch, route):
    write_documents(write(tmp_path / "data", {"validation.jsonl": ""}) / "validation.jsonl", TEXTS[:9])
    write_mixed(tmp_path / "data/train.jsonl", 5)
    if route == "prepare past its sample":
        monkeypatch.setattr("xpos_hf.data.packing.survey._TEXT_CHARACTERS", 100)
    start = prepare if route.startswith("prepare") else train
    settings = {"data__streaming": route == "stream", "data__tokenizer_characters": 2000, "training__max_steps": 1}
    with pytest.raises(InputError, match="would be left out: 5 row"):
        start(quick(**settings), tmp_path / "data", tmp_path / "out")
    start(quick(**settings, data__max_left_out=0.1), tmp_path / "data", tmp_path / "out")


def test_files_of_other_types_count_unless_they_are_media(tmp_path):
    write(tmp_path, {"a.txt": "a cat " * 100, "cover.jpg": "x" * 9999, "load.py": "pass"})
    assert len(Corpus.open(tmp_path).files) == 1
    with pytest.raises(InputError, match=r"other types, such as .*page\.xml"):
        Corpus.open(write(tmp_path, {"page.xml": "<p>a dog</p>" * 9}))


@pytest.mark.parametrize("is_prepared", [False, True])
def test_rows_grow_to_hold_the_chats(tmp_path, is_prepared):
    source = (
        write(tmp_path, {"chats.jsonl": lines({"prompt": x, "completion": "a cat"} for x in TEXTS)}) / "chats.jsonl"
    )
    with pytest.raises(InputError, match=r"data\.row_length"):
        train(quick(data__row_length=32), source, tmp_path / "run")
    if is_prepared:
        prepare(quick(), source, source := tmp_path / "prepared", jobs=1)
    assert train(quick(), source, tmp_path / "run", dry_run=True)["tokens"] == 20 * 4 * 64


def scored(model, source, folder, **options):
    results = evaluate(model, source, folder / "report", lengths=[16], measures=["perplexity"], **options)
    shutil.rmtree(folder / "report")
    return results["models"][0]["perplexity"]["16"]["loss"]


def test_of_its_own_data_a_model_is_scored_on_what_it_held_out(trained, corpus, tmp_path):
    held_out = write_documents(tmp_path / "held.jsonl", [x["text"] for x in hold_out(Corpus.open(corpus))[1]])
    expected = scored(trained, held_out, tmp_path)
    assert scored(trained, shutil.copy(corpus, tmp_path / "test.jsonl"), tmp_path) == expected
    assert scored(trained / "checkpoint-20", corpus, tmp_path) == expected
    assert scored(trained, corpus, tmp_path, split="train") != expected
    other = write_documents(tmp_path / "other.jsonl", TEXTS)
    train(quick(start_from=trained, training__max_steps=1), other, tmp_path / "tuned")
    with pytest.raises(InputError, match="was trained on"):
        scored(tmp_path / "tuned", f"{tmp_path}/[ho]*.jsonl", tmp_path)
    assert scored(tmp_path / "tuned", corpus, tmp_path) == scored(tmp_path / "tuned", held_out, tmp_path)


def test_prepared_data_remembers_its_text(corpus, tmp_path):
    prepare(quick(), corpus, tmp_path / "prepared", jobs=1)
    train(quick(training__max_steps=1), tmp_path / "prepared", tmp_path / "run")
    assert scored(tmp_path / "run", corpus, tmp_path) != scored(tmp_path / "run", corpus, tmp_path, split="train")


def test_tuning_moves_the_embedding_of_a_pad_token_that_is_also_eos(tokenizer, corpus, tmp_path):
    eos = tokenizer.eos_token_id
    base = tiny_model(vocab_size=len(tokenizer), pad_token_id=eos, eos_token_id=eos, training_length=32)
    base.save_pretrained(tmp_path / "base")
    tokenizer.save_pretrained(tmp_path / "base")
    settings = {"start_from": str(tmp_path / "base"), "data.row_length": 512, "training.max_steps": 2}
    train(load_recipe("tune", settings | {"data.separate_documents": False}), corpus, tmp_path / "tuned")
    tuned = XPosForCausalLM.from_pretrained(tmp_path / "tuned")
    assert (tuned.model.embed_tokens.weight[eos] - base.model.embed_tokens.weight[eos]).abs().max() > 1e-5


@pytest.mark.parametrize("recipe", ["tune", "tune-lora", "tune-decay"])
@pytest.mark.parametrize("setting", ["model.training_length=64", "model.hidden_size=24", "training.max_steps=1"])
def test_a_tuning_recipe_never_trains_a_new_model(command, corpus, tmp_path, recipe, setting):
    code, _, errors = command("train", recipe, "--data", corpus, "--output", tmp_path / "run", "--set", setting)
    assert (code, "Give its checkpoint with --from" in errors, (tmp_path / "run").exists()) == (1, True, False)
