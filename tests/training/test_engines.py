"""FSDP 2, DeepSpeed and several nodes, each with the real engine on CPU processes."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import (
    QUICK,
    TORCHRUN,
    WITHOUT_PACKAGE,
    as_options,
    python,
    quick,
    stop_at,
    tiny_model,
    weights_in,
    write,
)

from xpos_hf.errors import InputError
from xpos_hf.training import load_recipe, train
from xpos_hf.training.distributed.backends import require_same_engine
from xpos_hf.training.dry_run.costs import expected_bytes
from xpos_hf.training.recipe.arguments import training_arguments

RANK = Path(__file__).with_name("rank.py")

# Five rows to a step, so that each device takes two passes and one has a filler.
SETTINGS = QUICK | {"training.max_steps": 8, "training.save_steps": 3, "training.tokens_per_step": 160}
SETTINGS |= {"training.per_device_train_batch_size": 2, "training.learning_rate": 1e-3}
ADAMW = {"training.optim": "adamw_torch"}
GLOBAL = {"model.global_layers": "1", "model.attention_block_size": 4, "data.copying": 0.5}
GLOBAL |= {"data.copying_drill_steps": 2, "data.long_rows": 0.25, "data.long_row_length": 64}


def fsdp(kind):
    return {"training.fsdp": True, "training.fsdp_config": {"state_dict_type": f"{kind}_STATE_DICT"}}


def zero(stage):
    """By default, ZeRO-3 would shard no weight that is as small as these."""
    sizes = dict.fromkeys(("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto")
    return ADAMW | {
        "training.deepspeed": {
            "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 0},
            "gradient_clipping": "auto",
            **sizes,
        }
    }


def arguments(settings, data="corpus.jsonl"):
    settings = {key: json.dumps(x) if isinstance(x, dict) else x for key, x in (SETTINGS | settings).items()}
    return [RANK, "train", "tiny", "--data", data, "-o", "run", *as_options(settings)]


def on_one_node(folder, settings, launcher=TORCHRUN, **env):
    return [python(*launcher, *arguments(settings), cwd=folder, env={"REAL_FSDP": "1"} | env, check=False)]


def on_nodes(folders, settings, **env):
    """A launcher for each folder, with a cache of its own. `settings` may be a list, of each node's."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        launcher = ["-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"]
        launcher.append(f"--master-port={free.getsockname()[1]}")
    nodes = []
    for index, folder in enumerate(folders):
        own = {"HF_HUB_OFFLINE": "1", "REAL_FSDP": "1", "HF_DATASETS_CACHE": str(folder / f"cache-{index}")}
        words = [*launcher, f"--node-rank={index}", *arguments(settings[index] if type(settings) is list else settings)]
        log = folder / f"log-{index}"
        with log.open("w") as file:
            command = [sys.executable, *map(str, words)]
            nodes.append((subprocess.Popen(command, cwd=folder, env=os.environ | own | env, stderr=file), log))
    try:
        return [SimpleNamespace(returncode=node.wait(300), stderr=log.read_text()) for node, log in nodes]
    finally:
        for node, _ in nodes:
            node.terminate()


def nodes_with(corpus, tmp_path):
    return [write(tmp_path / name, {"corpus.jsonl": corpus.read_bytes()}) for name in ("first", "second")]


LOADS = """
from transformers import AutoModelForCausalLM, AutoTokenizer
model, report = AutoModelForCausalLM.from_pretrained("run", trust_remote_code=True, output_loading_info=True)
assert not any(report.values())
tokenizer = AutoTokenizer.from_pretrained("run", trust_remote_code=True)
model.generate(**tokenizer("the", return_tensors="pt"), max_new_tokens=2)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "disks", "wrapper"),
    [
        pytest.param(fsdp("FULL"), None, "FSDP", id="FSDP 2, full"),
        pytest.param(fsdp("SHARDED") | GLOBAL, None, "FSDP", id="FSDP 2, sharded, with a global layer"),
        pytest.param(zero(2), None, "DeepSpeed", id="ZeRO 2"),
        pytest.param(zero(3), None, "DeepSpeed", id="ZeRO 3"),
        pytest.param({"data.streaming": True}, 1, "Distributed", id="two nodes, one disk"),
        pytest.param({"training.save_on_each_node": True}, 2, "Distributed", id="two nodes, two disks"),
        pytest.param(fsdp("SHARDED"), 2, "FSDP", id="FSDP 2, sharded, two disks"),
        pytest.param(zero(3), 2, "DeepSpeed", id="ZeRO 3, two disks"),
    ],
)
def test_a_killed_run_resumes_and_delivers_one_processs_model(corpus, tmp_path, settings, disks, wrapper):
    first, second = nodes_with(corpus, tmp_path)

    def launch(**env):
        if disks is None:
            return on_one_node(first, settings, **env)
        return on_nodes([first, first if disks == 1 else second], settings, **env)

    killed = launch(KILL_AT_STEP="5")
    assert f"step 5: {wrapper}" in killed[0].stderr, killed[0].stderr[-3000:]
    assert all(node.returncode for node in killed)
    shutil.rmtree(second / "run", ignore_errors=True)  # A job that is queued again gets other nodes.
    resumed = launch()
    assert not any(node.returncode for node in resumed), "".join(node.stderr[-3000:] for node in resumed)
    assert re.search(r"step (\d+): ", resumed[0].stderr)[1] == "4"
    assert not (second / "run").exists()
    assert not list((first / "run").glob(".*"))

    alone = {key: value for key, value in settings.items() if "fsdp" not in key and "deepspeed" not in key}
    train(load_recipe("tiny", SETTINGS | alone), corpus, tmp_path / "alone")
    difference = (weights_in(first / "run") - weights_in(tmp_path / "alone")).abs().max()
    print(f"Largest difference: {difference:.1e}")
    assert difference < 1e-5
    is_sharded = wrapper == "FSDP" or settings == zero(3)
    held = int(re.search(r"holds (\d+)", resumed[0].stderr)[1])
    assert (held < 0.6 * len(weights_in(first / "run"))) == is_sharded
    python("-c", WITHOUT_PACKAGE + LOADS, cwd=first, env={"HF_HOME": str(tmp_path / "home")})


@pytest.mark.slow
def test_an_adapter_is_tuned_and_merged_under_zero_3(trained, corpus, tmp_path):
    settings = zero(3) | {"start_from": trained, "lora.rank": 2, "training.max_steps": 3}
    [result] = on_one_node(write(tmp_path, {"corpus.jsonl": corpus.read_bytes()}), settings)
    assert result.returncode == 0, result.stderr[-3000:]
    del settings["training.deepspeed"]
    train(load_recipe("tiny", SETTINGS | settings), corpus, tmp_path / "alone")
    assert (weights_in(tmp_path / "run") - weights_in(tmp_path / "alone")).abs().max() < 1e-5
    assert not torch.equal(weights_in(tmp_path / "run"), weights_in(trained))


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["files", "recipe", "run elsewhere"])
def test_nodes_that_disagree_are_refused_at_the_start(trained, corpus, tmp_path, fault):
    first, second = nodes = nodes_with(corpus, tmp_path)
    for node in nodes:
        shutil.copytree(trained, node / "words", ignore=shutil.ignore_patterns("checkpoint-*"))
    settings = [{"data.tokenizer": "words"}, {"data.tokenizer": "words"}]
    if fault == "files":
        (second / "corpus.jsonl").write_text("".join(reversed(corpus.read_text().splitlines(keepends=True))))
        (second / "words/tokenizer.json").write_text((trained / "tokenizer.json").read_text().replace("cat", "cot"))
        message = "Rank 1 differs from rank 0 in the data, the tokenizer."
    elif fault == "recipe":
        settings[1]["training.seed"], message = 1, "Rank 1 differs from rank 0 in training.seed."
    else:
        shutil.copytree(trained, second / "run")
        message = "Rank 1: run holds a run on a disk that rank 0 does not share."
    for node in on_nodes(nodes, settings):
        assert node.returncode == 1
        assert message in node.stderr
        assert "step 1: " not in node.stderr
    assert not (first / "run").exists()
    assert (second / "run/model.safetensors").exists() == (fault == "run elsewhere")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["pytorch_model_fsdp_0/.metadata"], "by FSDP with SHARDED_STATE_DICT, .* on any number of GPUs"),
        (["pytorch_model_fsdp.bin"], r"by FSDP with FULL_STATE_DICT, .* --from \S+checkpoint-6"),
        ([f"global_step6/zero_pp_rank_{n}_mp_rank_00_optim_states.pt" for n in (0, 1)], "by DeepSpeed on 2 processes"),
    ],
)
def test_another_engines_checkpoint_is_refused_with_a_remedy(corpus, tmp_path, files, message):
    stop_at(6, quick(), corpus, tmp_path)
    write(tmp_path / "checkpoint-6", dict.fromkeys(files, ""))
    with pytest.raises(InputError, match=message):
        train(quick(), corpus, tmp_path)


def test_zero_resumes_only_on_as_many_processes(tmp_path):
    write(tmp_path, {f"global_step6/bf16_zero_pp_rank_{n}_mp_rank_00_optim_states.pt": "" for n in (0, 1)})
    state = SimpleNamespace(deepspeed_plugin=SimpleNamespace(deepspeed_config={}), num_processes=2)
    require_same_engine(tmp_path, state)
    state.num_processes = 3
    with pytest.raises(InputError, match=r"on 2 processes, and cannot be resumed by DeepSpeed on 3 .* Launch it as"):
        require_same_engine(tmp_path, state)


def test_a_launchers_fsdp_on_a_cpu_is_not_dropped_in_silence(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    training_arguments(quick(training__use_cpu=True), tmp_path)
    assert "FSDP runs as plain DDP" in caplog.text
    with pytest.raises(InputError, match=r"^training\.deepspeed needs a launcher"):
        training_arguments(quick(training__deepspeed="zero.json"), tmp_path)


WAITS = """
import time, torch.distributed as dist
from xpos_hf.training import load_recipe
from xpos_hf.training.recipe.arguments import training_arguments

args = training_arguments(load_recipe("tiny", {"training.ddp_timeout": 20, "training.use_cpu": True}), "unused")
time.sleep(120) if args.process_index else dist.barrier()
"""


@pytest.mark.slow
def test_the_timeout_holds_on_a_cpu(tmp_path):
    result = python(*TORCHRUN, write(tmp_path, {"waits.py": WAITS}) / "waits.py", check=False)
    assert "Timed out waiting 20000ms" in result.stderr


# After a run, one of Gloo's threads in rank 1 is still freeing a tensor when the program ends.
FREES_LATE = """
import threading, time, weakref, torch, torch.distributed as dist
from xpos_hf import cli

def free_slowly():
    print("Freed by the main thread:", threading.current_thread() is threading.main_thread(), flush=True)
    freeing.set()
    time.sleep(0.05)

try:
    cli.main()
finally:
    dist.barrier()
    tensor, freeing = torch.ones(1), threading.Event()
    if dist.get_rank() == 0:
        time.sleep(1)  # Until rank 1 has let go of its tensor.
        dist.all_reduce(tensor)
    else:
        weakref.finalize(tensor, free_slowly)
        dist.all_reduce(tensor, async_op=True)
        del tensor
        freeing.wait(60)
"""


@pytest.mark.slow
def test_a_process_does_not_abort_as_it_exits(corpus, tmp_path):
    write(tmp_path, {"late.py": FREES_LATE})
    result = python(*TORCHRUN, "late.py", *arguments({"training.max_steps": 1}, corpus)[1:], cwd=tmp_path)
    assert "Freed by the main thread: False" in result.stdout


def test_the_plan_counts_what_each_stage_of_zero_shards(tmp_path):
    model, sizes = tiny_model(), []
    fields = vars(training_arguments(quick(training__gradient_accumulation_steps=2), tmp_path))
    for stage in range(4):
        own = {"world_size": 4, "device": torch.device("cpu"), "deepspeed_plugin": SimpleNamespace(zero_stage=stage)}
        sizes.append(expected_bytes(model, SimpleNamespace(**fields | own), 32, uses_muon=False))
    saved = [(more - less) / model.num_parameters() for more, less in pairwise(sizes)]
    assert saved == pytest.approx([8 * 3 / 4, 4 * 3 / 4, 4 * 3 / 4])
