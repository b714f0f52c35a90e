"""The real client, against a loopback server."""

import json
import re
import shutil

import pytest
from helpers import QUICK, USERS_FILES, WITHOUT_PACKAGE, as_options, python, write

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
model.config.save_pretrained("config", push_to_hub=True, repo_id="user/config")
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
from transformers import AutoConfig
config = AutoConfig.from_pretrained("user/config", trust_remote_code=True)
assert AutoModelForCausalLM.from_config(config, trust_remote_code=True).num_parameters() == model.num_parameters()
ids = torch.arange(50)[None]
for name in ("method", "saved", "stock", "halfway", "recipe"):
    other = AutoModelForCausalLM.from_pretrained(f"user/{name}", trust_remote_code=True)
    assert torch.equal(other(ids).logits, model(ids).logits) == (name != "halfway"), name
"""


def test_every_way_of_pushing_gives_a_repository_that_loads_without_the_package(hub, trained, corpus, tmp_path):
    options = as_options(QUICK | {"training.push_to_hub": True, "training.hub_revision": "dev"})
    python("-c", PUSH_THREE_WAYS, trained, corpus, *options, env=hub.env, cwd=tmp_path)
    pushed, hub.repos["user/recipe"] = hub.repos["user/command"][-1], hub.branches["user/recipe", "dev"]
    assert (tmp_path / "stock/attention.py").read_text() == "mine = True"
    assert hub.private == {"user/command", "user/recipe"}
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


PUSH_BESIDE_USERS_FILES = """
import json, os, sys, pytest
from transformers import AutoModelForCausalLM
from xpos_hf import cli
from xpos_hf.hub import push
from xpos_hf.training import load_recipe, train

corpus, settings = sys.argv[1], json.loads(sys.argv[2])
for strategy in ("every_save", "checkpoint", "all_checkpoints"):
    more = {"training.hub_strategy": strategy, "training.hub_model_id": f"user/{strategy}"}
    train(load_recipe("tiny", settings | more), corpus, os.path.abspath("a/m"), overwrite=True)
options = ["--data", corpus, "--lengths", "32", "--measures", "perplexity", "--update-card", "-o", "report"]
cli.app(["eval", os.path.abspath("a/m"), os.path.abspath("b/m"), *options], standalone_mode=False)
cli.app(["push", "a/m", "user/command", "--revision", "dev"], standalone_mode=False)
os.remove("a/m/_manifest.json")
push("a/m", "user/unrecorded")

model = AutoModelForCausalLM.from_pretrained("b/m")
for name, size in (("sharded", "20KB"), ("fewer", "60KB")):
    model.save_pretrained(name, max_shard_size=size)
for name in ("a/m", "sharded", "fewer"):
    push(name, "user/replaced")
assert AutoModelForCausalLM.from_pretrained("user/replaced").lm_head.weight.equal(model.lm_head.weight)
"""


def test_only_the_model_is_published_without_paths_and_in_place_of_the_old_one(hub, trained, corpus, tmp_path):
    write(shutil.copytree(trained, tmp_path / "a/m"), USERS_FILES)
    base = write(shutil.copytree(trained, tmp_path / "b/m"), {"LICENSE": "theirs", "fsdp.json": "{}"})
    settings = QUICK | {"start_from": str(base), "data.tokenizer": str(base), "training.run_name": str(tmp_path / "x")}
    settings |= {"training.fsdp_config": str(base / "fsdp.json"), "training.metric_for_best_model": "loss"}
    settings |= {"training.push_to_hub": True, "training.hub_always_push": True, "training.save_total_limit": 1}
    result = python("-c", PUSH_BESIDE_USERS_FILES, corpus, json.dumps(settings), env=hub.env, cwd=tmp_path)
    assert "These files are not part of the model, and were not uploaded: NOTICE-to-staff.docx" in result.stderr

    assert hub.repos["user/command"] == [{}]
    expected = {file.name for file in trained.glob("[!_]*.*")} - {"training_args.bin"} | {"LICENSE"}
    for commits in (hub.repos["user/every_save"], hub.repos["user/unrecorded"], hub.branches["user/command", "dev"]):
        is_evaluated = b"## Evaluation" in commits[-1]["README.md"]
        assert commits[-1].keys() == expected | ({"evaluation-perplexity.png"} if is_evaluated else set())
    assert b"## Evaluation" in hub.repos["user/unrecorded"][-1]["README.md"]
    assert len(hub.repos["user/every_save"]) == 6
    assert "last-checkpoint/optimizer.pt" in hub.repos["user/checkpoint"][-1]
    assert {f"checkpoint-{step}/optimizer.pt" for step in (5, 20)} <= hub.repos["user/all_checkpoints"][-1].keys()
    for files in (files for commits in (*hub.repos.values(), *hub.branches.values()) for files in commits):
        assert not [name for name, data in files.items() if data == b"private" or bytes(tmp_path.parent) in data]
    weights = {name for name in hub.repos["user/replaced"][-1] if "safetensors" in name}
    assert weights == {file.name for file in tmp_path.glob("fewer/*safetensors*")}


@pytest.mark.parametrize(
    ("setting", "message"),
    [("training.seed=1", "read-only. Check that your token"), ("card.license=nonsense", '"license" must be one of')],
)
def test_what_the_hub_would_refuse_is_found_before_training(hub, trained, corpus, tmp_path, setting, message):
    hub.read_only, run = "seed" in setting, shutil.copytree(trained, tmp_path / "run")
    arguments = ["tiny", "--data", corpus, "-o", run, "--overwrite", "--set", setting]
    result = python(
        "-m",
        "xpos_hf",
        "train",
        *arguments,
        *as_options(QUICK | {"training.push_to_hub": True}),
        env=hub.env,
        check=False,
    )
    assert (result.returncode, "step 5" in result.stderr) == (1, False)
    assert message in result.stderr.splitlines()[-1]
    assert (run / "model.safetensors").exists()


PATIENT = """
import sys, time
from xpos_hf.hub import push, retrying
retrying.time = type("Clock", (), {"sleep": print})
push(sys.argv[1], "user/model")
"""


@pytest.mark.parametrize(
    ("busy", "waits", "commits"),
    [
        ([(429, {"Retry_After": 7}), (503, {}), (429, {"RateLimit": '"api";r=0;t=55'})], [7, 2, 55], 1),
        ([(503, {})] * 6, [1, 2, 4, 8, 16], 0),
        ([(429, {"Retry_After": 3600})], [], 0),
    ],
)
def test_a_passing_failure_is_tried_again_after_the_wait_that_the_hub_asks_for(hub, trained, busy, waits, commits):
    hub.busy = list(busy)
    result = python("-c", PATIENT, trained, env=hub.env, check=False)
    assert (list(map(int, result.stdout.split())), len(hub.repos["user/model"]) - 1) == (waits, commits)
    assert ("Cannot push to user/model: Busy" in result.stderr) == (not commits)


OVER_AN_ADAPTER = """
import sys, pathlib, pytest, peft, torch
from transformers import AutoModelForCausalLM
from xpos_hf.convert import convert
from xpos_hf.hub import push
from xpos_hf.training import load_recipe, train

push("model", "user/tuned")
ids, load = torch.arange(9)[None], AutoModelForCausalLM.from_pretrained
assert torch.equal(load("user/tuned")(ids).logits, load("model")(ids).logits)

peft.get_peft_model(load("model"), peft.LoraConfig()).save_pretrained("model")
with pytest.raises(ValueError, match="holds an adapter"):
    push("model", "user/tuned")
with pytest.raises(ValueError, match="holds an adapter"):
    train(load_recipe("tune", {"start_from": "model"}), "model/README.md", "run")
with pytest.raises(ValueError, match=r"Ask for access at http://127.0.0.1:\\d+/user/gated, .*hf auth login"):
    convert("user/gated", "converted")
"""


def test_what_loads_after_a_push_is_what_was_pushed_though_the_line_drops(hub, trained, tmp_path):
    earlier = ("adapter_config.json", "adapter_model.safetensors", "additional_chat_templates/tool_use.jinja")
    hub.repos["user/tuned"] = [dict.fromkeys([*earlier, "notes.txt"], b"{}")]
    hub.repos["user/gated"], hub.gated = [{"config.json": b"{}"}], {"user/gated"}
    hub.busy = [(None, {})]
    shutil.copytree(trained, tmp_path / "model")
    python("-c", OVER_AN_ADAPTER, env=hub.env, cwd=tmp_path)
    assert hub.repos["user/tuned"][-1].keys() & {*earlier, "notes.txt"} == {"notes.txt"}
    assert not hub.busy
