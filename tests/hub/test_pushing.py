"""The real client, against a loopback server."""

import json
import re
import shutil

import pytest
from helpers import QUICK, WITHOUT_PACKAGE, as_options, python

pytestmark = pytest.mark.slow

PUSH_THREE_WAYS = """
import pathlib, sys
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments
from xpos_hf import cli

folder, corpus, *options = sys.argv[1:]
cli.app(["push", folder, "user/command", "--private"], standalone_mode=False)
cli.app(["train", "tiny", "--data", corpus, "--output", "recipe", *options], standalone_mode=False)

model = AutoModelForCausalLM.from_pretrained(folder)
model.push_to_hub("user/method")
model.save_pretrained("saved")
model.save_pretrained("saved", push_to_hub=True, repo_id="user/saved")
pathlib.Path("stock").mkdir()
pathlib.Path("stock/attention.py").write_text("mine = True")
rows = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 8
args = TrainingArguments("stock", max_steps=1, save_steps=1, learning_rate=0, push_to_hub=True, use_cpu=True)
Trainer(model, args, train_dataset=rows).train()
"""

LOAD_ALL = """
import torch
ids = torch.arange(50)[None]
for name in ("method", "saved", "stock", "halfway", "recipe"):
    other = AutoModelForCausalLM.from_pretrained(f"user/{name}", trust_remote_code=True)
    assert torch.equal(other(ids).logits, model(ids).logits) == (name != "halfway"), name
"""


def test_every_way_of_pushing_gives_a_repository_that_loads_without_the_package(hub, trained, corpus, tmp_path):
    options = as_options(QUICK | {"training.push_to_hub": True})
    python("-c", PUSH_THREE_WAYS, trained, corpus, *options, env=hub.env, cwd=tmp_path)
    pushed = hub.repos["user/command"][-1]
    assert (tmp_path / "stock/attention.py").read_text() == "mine = True"
    assert hub.private == {"user/command"}
    assert not [name for name in pushed if re.search(r"checkpoint|optimizer|\.bin$|\.pt$|^_", name)]
    assert b"Validation perplexity" in hub.repos["user/recipe"][-1]["README.md"]

    hub.repos["user/halfway"] = hub.repos["user/recipe"][:2]
    example = re.search(r"```python\n(.*?)```", pushed["README.md"].decode(), re.DOTALL)[1]
    assert "user/command" in example
    result = python("-c", WITHOUT_PACKAGE + example + LOAD_ALL, env=hub.env, cwd=tmp_path)
    assert result.stdout.startswith("It was late in the evening when")


@pytest.mark.parametrize("command", ["push", "train"])
def test_a_missing_token_gets_one_line_before_any_work(hub, trained, corpus, tmp_path, command):
    training = ["tiny", "--data", corpus, "--output", tmp_path / "run", "--set", "training.push_to_hub=true"]
    arguments = [trained, "user/model"] if command == "push" else training
    result = python("-m", "xpos_hf", command, *arguments, env=hub.env | {"HF_TOKEN": ""}, check=False)
    assert result.returncode == 1
    assert result.stderr == "Error: There is no Hugging Face token. Run `hf auth login`, or set HF_TOKEN.\n"
    assert not hub.repos
    assert not (tmp_path / "run").exists()


def test_a_refused_upload_loses_no_training(hub, trained, corpus, tmp_path):
    hub.refuses_commits = True
    arguments = ["tiny", "--data", corpus, "--output", tmp_path / "run"]
    arguments += as_options(QUICK | {"training.push_to_hub": True})
    result = python("-m", "xpos_hf", "train", *arguments, env=hub.env, check=False)
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    assert re.match("Error: Cannot push to user/run: No write access.*xpos-hf push", result.stderr.splitlines()[-1])
    assert (tmp_path / "run/model.safetensors").read_bytes() == (trained / "model.safetensors").read_bytes()


REFUSALS = """
import sys, pytest
from xpos_hf.convert import convert
from xpos_hf.data import load_documents
from xpos_hf.hub import push

with pytest.raises(ValueError, match="is public"):
    push(sys.argv[1], "user/gpt", private=True)
with pytest.raises(ValueError, match="gpt2 model"):
    convert("user/gpt", "converted")
with pytest.raises(ValueError, match="no file, folder or reachable Hub dataset user/absent"):
    load_documents("user/absent")
"""


def test_refusals_come_before_any_weights_travel(hub, trained, tmp_path):
    hub.repos["user/gpt"] = [{"config.json": json.dumps({"model_type": "gpt2"}).encode(), "model.safetensors": b"0"}]
    python("-c", REFUSALS, shutil.copytree(trained, tmp_path / "model"), env=hub.env, cwd=tmp_path)
    assert len(hub.repos["user/gpt"]) == 1
    assert not [path for path in hub.requests if path.endswith(".safetensors")]
