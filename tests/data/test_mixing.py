"""Several sources, chats, and a batch that does not depend on the devices."""

import json
import re
from types import SimpleNamespace

import pytest
import torch
import yaml
from helpers import QUICK, TORCHRUN, as_options, assert_close, python, quick, sentences, stop_at, weights_in, write
from huggingface_hub import ModelCard
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer

from xpos_hf.chat import Conversation
from xpos_hf.data import Corpus, collate_rows, hold_out, pack_documents
from xpos_hf.data.mixture.order import Batch, Mixture, SourceRows
from xpos_hf.errors import InputError
from xpos_hf.hub.pushing import files_to_publish
from xpos_hf.training import load_recipe, train
from xpos_hf.training.recipe.arguments import fit_batch
from xpos_hf.training.recipe.sources import parse_sources


@pytest.fixture
def shouts(tmp_path):
    """In capitals, under another column, and a quarter of the tokens of `corpus`."""
    rows = ({"title": "A title", "body": text.upper()} for text in sentences(20, words=45))
    return write(tmp_path, {"shouts.jsonl": "\n".join(map(json.dumps, rows))}) / "shouts.jsonl"


@pytest.fixture
def chats(tmp_path):
    rows = ({"prompt": text[:9], "completion": "the cat ran"} for text in sentences(200))
    return write(tmp_path, {"chats.jsonl": "\n".join(map(json.dumps, rows))}) / "chats.jsonl"


def order_of(sizes, weights, batch, epochs):
    mixture, rows = Mixture([SourceRows("", None, None, size) for size in sizes], weights, 8), []
    order = mixture.order(batch, 0, lambda: len(rows) // (batch.rows + batch.padding_rows))
    for _ in range(epochs):
        rows += order
    assert len(rows) == epochs * len(order)
    return rows


@pytest.mark.parametrize(("weights", "share"), [(None, 0.1), ([3, 1], 0.75), ([1e-9, 1], 0.01)])
def test_each_source_gets_its_share_and_shows_all_its_rows_before_any_again(weights, share):
    rows = order_of([10, 90], weights, Batch(5, 0, True), epochs=10)
    first, second = [row for row in rows if row < 10], [row for row in rows if row >= 10]
    assert len(first) == 1000 * share
    assert all(len(set(first[at : at + 10])) == 10 for at in range(0, len(first), 10))
    assert len(set(second[:90])) == 90
    assert second[:90] != second[90:180]


def test_any_number_of_devices_takes_the_same_rows_in_each_step():
    expected = order_of([23], None, Batch(10, 0, True), epochs=2)
    for devices in range(1, 13):
        args = SimpleNamespace(world_size=devices, per_device_train_batch_size=4)
        batch = fit_batch(args, 80, row_length=8)
        width = devices * args.per_device_train_batch_size * args.gradient_accumulation_steps
        assert args.per_device_train_batch_size <= 4
        steps = torch.tensor(order_of([23], None, batch, epochs=2)).view(-1, width)
        assert steps[:, :10].flatten().tolist() == expected
        assert (steps[:, 10:] == 23).all()


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(("option", "share"), [(",weight=3", 0.75), ("", 0.19)])
def test_two_sources_are_mixed_and_validated_apart(
    command, corpus, shouts, tmp_path, monkeypatch, streaming, option, share
):
    seen, step = [], Trainer.training_step
    monkeypatch.setattr(Trainer, "training_step", lambda *args: seen.extend(args[2]["input_ids"]) or step(*args))
    settings = as_options(QUICK | {"data.streaming": streaming, "training.per_device_train_batch_size": 10})
    sources = ["--data", f"{shouts}, Text-Column=body{option}", "--data", corpus]
    code, _, log = command("train", "tiny", *sources, "-o", tmp_path / "run", *settings)
    assert code == 0, log
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(tmp_path / "run"),
        AutoTokenizer.from_pretrained(tmp_path / "run"),
    )
    planned = float(re.search(r"shouts.jsonl, .* is (\S+)% of the mix", log)[1]) / 100
    assert planned == pytest.approx(share, abs=0 if option else 0.01)
    assert sum(tokenizer.decode(row, skip_special_tokens=True).isupper() for row in seen) / len(seen) == pytest.approx(
        planned, abs=0.07
    )

    results = ModelCard.load(tmp_path / "run/README.md").data.eval_results
    losses = {result.dataset_name: result.metric_value for result in results if result.metric_type == "loss"}
    for file, column, name in ((shouts, "body", "local text 1"), (corpus, None, "local text 2")):
        rows = pack_documents(hold_out(Corpus.open(file, text_column=column))[1], tokenizer, 32, keep_remainder=True)
        assert losses[name] == pytest.approx(model(**collate_rows(list(rows))).loss.item(), abs=1e-4)
        assert f"{file.name}: validation loss {losses[name]:.4f} ±" in log


@pytest.mark.parametrize("streaming", [False, True])
def test_a_recipes_mixture_resumes_with_another_batch_size(corpus, shouts, chats, tmp_path, streaming):
    """In steps of five rows, so that passes of four or of two need a filler."""
    sources = [{"path": shouts, "text_column": "body", "weight": 2}, f"{chats},weight=0.5", corpus]
    settings = {"data__sources": sources, "data__streaming": streaming, "training__tokens_per_step": 160}
    unbroken = train(quick(**settings, training__max_steps=8), None, tmp_path / "unbroken")
    weighted = sum(
        w * unbroken[f"eval_{name}.jsonl_loss"] for name, w in {"shouts": 2, "chats": 0.5, "corpus": 1}.items()
    )
    assert unbroken["eval_loss"] == pytest.approx(weighted / 3.5)
    stop_at(3, load_recipe(tmp_path / "unbroken/recipe.yaml"), None, tmp_path / "broken")
    settings |= {"training__max_steps": 8, "training__per_device_train_batch_size": 5}
    with pytest.raises(InputError, match="differs in the data"):
        train(quick(**settings), [sources[0], chats, corpus], tmp_path / "broken")
    train(quick(**settings), None, tmp_path / "broken")
    assert_close(weights_in(tmp_path / "broken"), weights_in(tmp_path / "unbroken"))

    published = files_to_publish(tmp_path / "broken", "a/b")
    assert "| 8 | 1,280 |" in published["README.md"].decode()
    assert str(tmp_path) not in (published["README.md"] + published["recipe.yaml"]).decode()
    assert yaml.safe_load(published["recipe.yaml"])["data"]["sources"][1] == {"path": "local", "weight": 0.5}


@pytest.mark.slow
@pytest.mark.parametrize("streaming", [False, True])
def test_a_run_resumes_on_another_number_of_devices(corpus, shouts, tmp_path, streaming):
    """Over several epochs, with five rows to a step."""
    settings = QUICK | {"data.streaming": streaming, "training.tokens_per_step": 160, "training.max_steps": 24}
    recipe, source = load_recipe("tiny", settings), f"{shouts},text_column=body"
    train(recipe, source, tmp_path / "one")
    stop_at(5, recipe, source, tmp_path / "two")
    python(*TORCHRUN, "-m", "xpos_hf", "train", "tiny", "--data", source, "-o", tmp_path / "two", *as_options(settings))
    assert_close(weights_in(tmp_path / "two"), weights_in(tmp_path / "one"), 1e-3)

    (tmp_path / "two/checkpoint-24/optimizer.pt").write_text("Cut short, so that one process goes on from step 20")
    record = tmp_path / "two/_run.json"
    record.write_text(record.read_text().replace('"finished": true', '"finished": false'))
    train(recipe, source, tmp_path / "two")
    assert_close(weights_in(tmp_path / "two"), weights_in(tmp_path / "one"), 1e-3)
    assert "| 24 | 3,840 |" in (tmp_path / "two/README.md").read_text()


def test_a_model_trained_on_chats_answers_and_stops(chats, tmp_path):
    metrics = train(quick(data__row_length=64, training__max_steps=40, card__prompt="Hello!"), chats, tmp_path / "run")
    assert metrics["eval_loss"] < 0.5  # The prompts are random, and would cost far more.
    model, tokenizer = (auto.from_pretrained(tmp_path / "run") for auto in (AutoModelForCausalLM, AutoTokenizer))
    assert Conversation(model, tokenizer).send("7: the do") == "the cat ran"
    assert tokenizer.decode(list(map(int, model.config.prompt_format["after_user"].split()))).endswith("Assistant:")
    assert "User:\nHello!\n\nAssistant:\n" in (tmp_path / "run/README.md").read_text()


def test_sources_as_people_write_them(tmp_path):
    text = "data:\n  sources:\n  - 007\n  - Path: a b\n    Weight: 5e-1\n    split: no\n  - b,separator=\\n\\n,config=1"
    sources = load_recipe(write(tmp_path, {"r.yaml": text, "a,weight=2": ""}) / "r.yaml").data.sources
    assert sources[:2] == [{"path": "007"}, {"path": "a b", "weight": 0.5, "split": "no"}]
    assert sources[2] == {"path": "b", "separator": "\n\n", "config": "1"}
    for path in (f"{tmp_path}/a,weight=2", "d/year=1,lang=en/*", "a, b.txt"):
        assert parse_sources(path) == [{"path": path}]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Give --data"),
        (["--data", "A,wieght=2"], "no option 'wieght'"),
        (["--data", "A,weight=0"], "must be above 0"),
        (["--data", "A,weight=much"], "weight must be a number"),
        (["--data", "A", "--data", "A"], "given twice"),
        (["--data", "A", "--text-column", "a", "--data", "B", "--text-column", "b"], "'PATH,text_column=VALUE'"),
        (["--data", "A", "--set", "training.tokens_per_step=0"], "at least 1"),
    ],
)
def test_mistakes_are_named(command, corpus, tmp_path, arguments, message):
    arguments = [re.sub("^A", str(corpus), word) for word in arguments]
    code, _, errors = command("train", "tiny", *arguments, "-o", tmp_path / "run")
    assert code == 1
    assert message in errors
    assert not (tmp_path / "run").exists()


def test_eval_does_not_drop_a_source(command, trained, tmp_path):
    assert "takes one --data" in command("eval", trained, "--data", "a", "--data", "b", "-o", tmp_path)[2]


def test_either_way_to_set_the_batch_overrides_the_other(tmp_path):
    assert "tokens_per_step" not in load_recipe("small", {"training.gradient_accumulation_steps": 4}).training
    assert "gradient_accumulation_steps" not in load_recipe("tune", {"training.tokens_per_step": 4}).training
    with pytest.raises(InputError, match="only one"):
        train(quick(training__tokens_per_step=64, training__gradient_accumulation_steps=2), "a", tmp_path)


def test_a_runs_recipe_keeps_its_mixture_and_publishes_no_folder(corpus, chats, tmp_path, monkeypatch):
    write(tmp_path, {"client/a.jsonl": corpus.read_bytes(), "talk/a.jsonl": chats.read_bytes()})
    with monkeypatch.context() as patch:
        patch.chdir(tmp_path)
        metrics = train(quick(training__max_steps=1), ["client/a.jsonl,weight=5", "talk/*.jsonl"], "run")
    assert "eval_talk_loss" in metrics
    assert load_recipe(tmp_path / "run/recipe.yaml").data.sources[0] == {"path": "./client/a.jsonl", "weight": 5}
    assert b"client" not in files_to_publish(tmp_path / "run", "a/b")["recipe.yaml"]
