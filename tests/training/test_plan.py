"""What a run says before its first step, and as it goes."""

import gc
import json
import re
from types import SimpleNamespace

import pytest
import torch
from helpers import QUICK, as_options, during_step, quick, random_ids, stop_at, tiny_model, weights_in
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM, Trainer

from xpos_hf.training import train
from xpos_hf.training.callbacks import progress
from xpos_hf.training.checkpoints.keeping import last_whole_checkpoint
from xpos_hf.training.dry_run import costs, stopwatch


def history(folder):
    return json.loads((last_whole_checkpoint(folder) / "trainer_state.json").read_text())["log_history"]


@pytest.mark.parametrize(
    "more",
    [
        {},
        {"training.per_device_train_batch_size": 300, "training.max_steps": 3},
        {"training.tokens_per_step": 9000, "training.per_device_train_batch_size": 100, "training.max_steps": 3},
    ],
)
def test_the_plan_comes_first_and_comes_true(command, corpus, tmp_path, more):
    log = command("train", "tiny", "--data", corpus, "-o", tmp_path, *as_options(QUICK | more))[2]
    plan = dict(re.findall(r"(?m)^([A-Z]\w+)  +(.+)", log[: log.index("\nstep ")]))
    assert list(plan) == ["Parameters", "Blocks", "Tokens", "Epochs", "Device", "Precision", "Memory"]
    assert plan["Parameters"] == f"{AutoModelForCausalLM.from_pretrained(tmp_path).num_parameters():,}"
    assert plan["Tokens"].startswith(f"{history(tmp_path)[-1]['num_input_tokens_seen']:,}, in")
    assert "repeats teach less" not in log


@pytest.mark.parametrize("streaming", [False, True])
def test_many_epochs_a_small_vocabulary_and_little_memory_get_warnings(
    corpus, tmp_path, caplog, monkeypatch, streaming
):
    monkeypatch.setattr(costs, "device_bytes", lambda device: 2**18)
    recipe = quick(training__max_steps=80_000, model__vocab_size=5000, data__streaming=streaming)
    train(recipe, corpus, tmp_path, dry_run=True)
    epochs = int(re.search(r"through corpus.jsonl ([\d,]+) times", caplog.text)[1].replace(",", ""))
    assert epochs == pytest.approx(80_000 * 128 / (60 * 153), rel=0.1)  # A token for each word.
    assert re.search(r"vocabulary of only 3\d\d tokens, not the 5,000", caplog.text)
    assert "Lower training.per_device_train_batch_size" in caplog.text


def snapshot(folder):
    return {file: file.stat().st_mtime_ns for file in [folder, *folder.rglob("*")]}


def test_a_dry_run_writes_nothing_and_pushes_nothing(command, corpus, tmp_path, monkeypatch):
    monkeypatch.setattr("xpos_hf.training.run.Uploads", None)
    options = as_options(QUICK | {"training.push_to_hub": True, "training.save_steps": 1})
    code, _, log = command("train", "tiny", "--data", corpus, "-o", tmp_path / "new/run", "--dry-run", *options)
    assert code == 0
    assert re.search(r"(?m)^Time +about \d:\d\d:\d\d", log)
    assert "loss" not in log
    assert not list(tmp_path.iterdir())


def test_a_dry_run_times_real_steps_and_counts_what_is_left(corpus, tmp_path, monkeypatch):
    """On a clock by which a pass takes two seconds."""
    recipe = quick(
        training__gradient_accumulation_steps=3,
        training__eval_strategy="no",
        training__eval_steps=None,
        data__validation_tokens=128,
    )
    stop_at(5, recipe, corpus, tmp_path)
    before, passes = snapshot(tmp_path), during_step(monkeypatch, None, None)
    monkeypatch.setattr(stopwatch, "time", SimpleNamespace(perf_counter=lambda: 2 * len(passes)))
    assert train(recipe, corpus, tmp_path, dry_run=True)["seconds"] == pytest.approx(15 * 3 * 2 + 2 / 3)
    assert len(passes) == 12
    assert snapshot(tmp_path) == before


def test_the_log_has_the_recent_speed_and_the_card_the_time_of_all_tries(corpus, tmp_path, monkeypatch, capsys):
    """On a clock by which the first five steps take four seconds each, later ones one, and a validation a minute."""
    clock, step, evaluate = [0], Trainer.training_step, Trainer.evaluate
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: sum(clock)))
    monkeypatch.setattr(Trainer, "training_step", lambda *x: clock.append(4 if len(clock) < 6 else 1) or step(*x))
    monkeypatch.setattr(Trainer, "evaluate", lambda *x, **options: clock.append(60) or evaluate(*x, **options))
    stop_at(15, quick(), corpus, tmp_path)
    clock.append(9999)
    train(quick(card__prompt="the"), corpus, tmp_path)
    log = capsys.readouterr().err
    assert re.findall(r"lr \d\.\d\de-\d\d  (\d+) tokens/s  \S+ GFLOP/s", log) == ["32", "128", "128", "128"]
    card = (tmp_path / "README.md").read_text()
    assert re.search(r"CPU \(\d+ threads?\) \| fp32 \| 0:02:35 \|", card)
    samples = re.findall(r"step (\d+)/20  sample: (.+)", log)
    assert [step for step, _ in samples] == ["10", "20"]
    assert samples[1][1] == " ".join(re.search(r"```text\n(.*?)```", card, re.DOTALL)[1].split())


def test_samples_leave_the_run_as_it_was(corpus, tmp_path, monkeypatch):
    recipe = quick(model__attention_dropout=0.1, card__prompt="``` the cat")
    train(recipe, corpus, tmp_path / "with")
    assert "````text\n``` the cat" in (tmp_path / "with/README.md").read_text()
    monkeypatch.setattr("xpos_hf.training.trainer.RecipeTrainer.sample", lambda self: None)  # As under FSDP.
    train(recipe, corpus, tmp_path / "without")
    assert torch.equal(weights_in(tmp_path / "with"), weights_in(tmp_path / "without"))
    assert (
        len({re.search("````text[^|]*````", (tmp_path / x / "README.md").read_text())[0] for x in ("with", "without")})
        == 1
    )


@pytest.mark.parametrize("tied", [True, False])
def test_flops_are_those_that_torch_counts(tied):
    """It counts no fused attention on a CPU, so that part is by hand: rows of 12 see 1 to 8 keys, then 5 to 8."""
    model, ids = tiny_model(tie_word_embeddings=tied), random_ids(2, 12)
    with FlopCounterMode(display=False) as counter:
        model(ids, labels=ids).loss.backward()
    products = counter.get_flop_counts()["Global"][torch.ops.aten.mm] / ids.numel()
    assert costs.flops_per_token(model, 12) == pytest.approx(products + 12 * 2 * 32 * (36 + 26) / 12)


@pytest.mark.parametrize(
    "more",
    [
        {},
        {"training__bf16": True},
        {"training__optim": "adamw_torch", "model__vocab_size": 8000},
        {"training__activation_checkpointing": True},
        {"data__row_length": 512, "training__per_device_train_batch_size": 2, "model__num_key_value_heads": 1},
    ],
)
@pytest.mark.slow
def test_the_expected_memory_is_near_the_peak(corpus, tmp_path, monkeypatch, more):
    shape = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 4, "training_length": 128}
    settings = {f"model__{name}": value for name, value in shape.items()} | {"training__per_device_train_batch_size": 8}
    monkeypatch.setattr(stopwatch, "_MOST_STEPS", 2)
    gc.collect()  # An earlier case's tensors would count against this one when they are freed.
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        expected = train(quick(**settings | more), corpus, tmp_path, dry_run=True)["bytes"]
    changes = sorted((x.start_ns(), x.nbytes()) for x in profile.kineto_results.events() if x.name() == "[memory]")
    assert expected == pytest.approx(int(torch.tensor(changes)[:, 1].cumsum(0).max()), rel=0.2)
