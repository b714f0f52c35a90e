"""Nothing of the user's text or file names is pushed unasked, and a new repository is private."""

import json
import re
import shutil
from pathlib import Path

import pytest
import yaml
from helpers import QUICK, as_options, python, sentences
from huggingface_hub import ModelCard

from xpos_hf.evaluation import evaluate
from xpos_hf.hub.pushing import files_to_publish
from xpos_hf.training import finishing, load_recipe, train

STORED = Path(__file__).parents[1] / "released/cards-e244f7f.tar.xz"


def published(folder):
    files = files_to_publish(Path(folder), "user/model")
    return {name: x if isinstance(x, bytes) else x.read_bytes() for name, x in files.items()}


def naming(files, word=b"acme"):
    return [name for name, data in files.items() if word in data.lower()]


@pytest.fixture
def texts(tmp_path, monkeypatch):
    """Two sources, in a folder whose relative path looks like a name on the Hub."""
    monkeypatch.chdir(tmp_path)
    Path("acme").mkdir()
    for seed, name in enumerate(("acme-layoffs", "acme-mergers")):
        rows = (json.dumps({"acme_body": text}) for text in sentences(30, words=100, seed=seed))
        Path(f"acme/{name}.jsonl").write_text("\n".join(rows))
    return ["acme/acme-layoffs.jsonl", "acme/acme-mergers.jsonl"]


@pytest.mark.parametrize("count", [1, 2])
def test_no_name_and_no_sample_is_published(texts, trained, count, monkeypatch):
    shutil.copytree(trained, "acme/base")
    settings = {"start_from": "acme/base", "data.text_column": "acme_body", "training.run_name": "acme"}
    legends, plot = [], finishing.plot_training
    monkeypatch.setattr(finishing, "plot_training", lambda *args: legends.extend(args[2]) or plot(*args))
    train(load_recipe("tiny", QUICK | settings | {"training.max_steps": 2}), texts[:count], "acme-model")
    evaluate("acme-model", texts[0], "report", lengths=[32], measures=["perplexity"], update_card=True)
    monkeypatch.chdir("report")
    files = published("../acme-model")
    assert (naming(files), naming(files, b"a sample from")) == ([], [])
    assert legends == ["local text 1", "local text 2"][: count * (count > 1)]
    assert {"loss.png", "evaluation-perplexity.png"} <= files.keys()
    assert yaml.safe_load(files["recipe.yaml"])["training"]["max_steps"] == 2
    assert "Tuned from a local model on: local text" in files["README.md"].decode()


def test_what_the_card_section_gives_is_published(texts):
    asked = {"card.data_name": "Our letters", "card.prompt": "the cat sat", "training.max_steps": 2}
    train(load_recipe("tiny", QUICK | asked), texts, "model")
    files = published("model")
    assert naming(files) == []
    assert "on: Our letters" in (card := files["README.md"].decode())
    assert "with its prompt:\n\n```text\nthe cat sat" in card


@pytest.mark.parametrize("name", ["one", "two", "asked"])
def test_a_stored_card_is_published_without_them_and_stays_as_it_is(tmp_path, name):
    shutil.unpack_archive(STORED, tmp_path, filter="data")
    folder = tmp_path / f"acme-{name}"
    stored, files = (folder / "README.md").read_bytes(), published(folder)
    assert (b"acme-layoffs" in stored, (folder / "README.md").read_bytes()) == (True, stored)
    assert naming(files) == []
    assert (bool(naming(files, b"a sample from")), "loss.png" in files) == (name == "asked", name == "one")
    assert b"evaluation-perplexity.png" not in files["README.md"]  # Its legend has the folder's name.
    card = ModelCard(files["README.md"].decode())
    assert "max_steps: 2" in card.text
    assert card.data.eval_results[0].metric_value > 0


VISIBILITY = """
import sys
from xpos_hf import cli

folder, *training = sys.argv[1:]
for options in (["user/new"], ["user/open", "--public"], ["user/old"], ["user/new", "--public"]):
    cli.app(["push", folder, *options], standalone_mode=False)
cli.app([*training, "-o", "run"], standalone_mode=False)
cli.app([*training, "-o", "open-run", "--set", "training.hub_private_repo=false"], standalone_mode=False)
"""


@pytest.mark.slow
def test_a_new_repository_is_private_unless_it_is_asked_to_be_public(hub, trained, texts):
    hub.repos["user/old"] = [{}]
    settings = QUICK | {"training.push_to_hub": True, "training.hub_strategy": "checkpoint", "training.max_steps": 11}
    training = ["train", "tiny", "--data", texts[0], "--data", texts[1], *as_options(settings)]
    errors = python("-c", VISIBILITY, trained, *training, env=hub.env).stderr
    assert hub.private == {"user/new", "user/run"}
    assert all(len(commits) > 1 for commits in hub.repos.values())
    advice = dict.fromkeys(re.findall(r"To open it to all: hf (.*)", errors))
    assert [command.split()[2] for command in advice] == ["user/new", "user/run"]
    for command in advice:
        python("-m", "huggingface_hub.cli.hf", *command.split(), env=hub.env | {"HF_HUB_DISABLE_UPDATE_CHECK": "1"})
    assert not hub.private
    assert "last-checkpoint/trainer_state.json" in hub.repos["user/run"][-1]
    assert not any(naming(files) for files in hub.repos["user/run"])
