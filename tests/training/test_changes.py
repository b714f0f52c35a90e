"""A way back from divergence, and a run that grows: `--continue`, and the warning of a spike."""

import json
import math
import os
import random
import shutil
from datetime import date
from functools import partial

import pytest
import torch
from helpers import QUICK, as_options, during_step, quick, sentences, stop_at, weights_in, write_documents
from transformers import AutoModelForCausalLM, Trainer

from xpos_hf.errors import InputError
from xpos_hf.training import train
from xpos_hf.training.callbacks.spikes import Spikes
from xpos_hf.training.checkpoints import run_folder
from xpos_hf.training.checkpoints.keeping import checkpoints_in, last_whole_checkpoint, step_of

KEEP_ALL = {"training__save_total_limit": 0}


def steps_in(run):
    return list(map(step_of, checkpoints_in(run)))


def files_in(run):
    return {file.read_bytes() for file in run.rglob("*") if file.is_file()}


def rates_in(run):
    history = json.loads((last_whole_checkpoint(run) / "trainer_state.json").read_text())["log_history"]
    return {entry["step"]: entry["learning_rate"] for entry in history if "learning_rate" in entry}


@pytest.fixture
def run(trained, tmp_path):
    """Finished, with the checkpoints of steps 15 and 20."""
    return shutil.copytree(trained, tmp_path / "run")


@pytest.mark.parametrize("elsewhere", [False, True])
def test_a_schedule_that_is_extended_before_its_decay_equals_a_longer_one(corpus, tmp_path, elsewhere):
    def recipe(steps):
        schedule = {"lr_scheduler_type": "warmup_stable_decay", "lr_scheduler_kwargs": {"num_decay_steps": 4}}
        schedule |= {"warmup_steps": 2, "max_steps": steps}
        return quick(model__attention_dropout=0.1, **{f"training__{name}": x for name, x in schedule.items()})

    train(recipe(18), corpus, tmp_path / "long")
    train(recipe(10), corpus, tmp_path / "short")
    before, output = files_in(tmp_path / "short"), tmp_path / ("branch" if elsewhere else "short")
    train(recipe(18), corpus, output, continue_run=True, checkpoint=tmp_path / "short/checkpoint-5")
    assert torch.equal(weights_in(output), weights_in(tmp_path / "long"))
    assert before <= files_in(tmp_path / "short")
    assert steps_in(output) == ([15, 18] if elsewhere else [5, 15, 18])
    assert f"| 5 | {date.today()} | max\\_steps from 10 to 18 |" in (output / "README.md").read_text().replace(
        "\\-", "-"
    )
    if not elsewhere:
        assert AutoModelForCausalLM.from_pretrained(output / "before-change-1")
        assert steps_in(output / "before-change-1") == [10]


def test_a_new_rate_holds_from_the_next_step_and_the_same_command_resumes(command, corpus, run, monkeypatch):
    settings = QUICK | {"training.learning_rate": 1e-3, "training.max_steps": 30, "training.logging_steps": 1}
    arguments = ["train", "tiny", "--data", corpus, "-o", run, *as_options(settings)]
    assert "--continue" in command(*arguments)[2]
    arguments += ["--continue", "--checkpoint", "15", "--skip-batches", "3"]
    with monkeypatch.context() as patch:
        during_step(patch, 22, lambda: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            command(*arguments)
    taken = during_step(monkeypatch, None, None)
    assert command(*arguments)[0] == 0
    assert taken == list(range(21, 31))
    expected = {step: 1e-3 * (31 - step) / 28 for step in range(16, 31)}
    assert {step: rate for step, rate in rates_in(run).items() if step > 15} == pytest.approx(expected)
    card = (run / "README.md").read_text().replace("\\", "")
    assert "learning_rate from 0.01 to 0.001" in card
    assert card.count("skipped 3 batch(es)") == 1
    assert "holds a finished run" in command(*arguments, "--overwrite")[2]


@pytest.mark.parametrize(
    ("settings", "run_format"),
    [
        ({}, 3),
        ({"training__tokens_per_step": 160}, 3),
        ({"data__streaming": True}, 3),
        ({"data__streaming": True, "training__tokens_per_step": 160}, 2),
    ],
)
def test_skipping_leaves_out_exactly_those_batches(tmp_path, monkeypatch, settings, run_format):
    """With a few steps to an epoch, and a stop after the change."""
    corpus, rows, stock = write_documents(tmp_path / "few.jsonl", sentences(12)), [], Trainer.training_step
    monkeypatch.setattr(run_folder, "RUN_FORMAT", run_format)
    note = lambda batch: rows.extend(row for row in batch["input_ids"].tolist() if any(row))  # noqa: E731
    monkeypatch.setattr(Trainer, "training_step", lambda *args: note(args[2]) or stock(*args))
    recipe = quick(**settings, **KEEP_ALL, training__max_steps=16, training__save_steps=2)
    train(recipe, corpus, tmp_path / "run")
    unbroken, size = rows.copy(), 5 if "training__tokens_per_step" in settings else 4
    rows.clear()
    stop_at(7, recipe, corpus, tmp_path / "run", continue_run=True, checkpoint=2, skip_batches=3)
    train(recipe, corpus, tmp_path / "run")
    assert len(rows) == len(unbroken) - 2 * size
    assert rows[: -3 * size] == unbroken[5 * size :]


def test_a_checkpoint_that_was_stripped_of_its_optimizer_keeps_its_weights(corpus, run):
    (run / "checkpoint-15/optimizer.pt").unlink()
    before = files_in(run)
    train(quick(training__max_steps=21), corpus, run, continue_run=True)
    assert before <= files_in(run)


def test_going_further_back_takes_later_changes_back_and_only_overwrite_deletes(corpus, run):
    train(quick(training__max_steps=25), corpus, run, continue_run=True, skip_batches=1)
    train(quick(training__max_steps=35), corpus, run, continue_run=True)
    assert steps_in(run) == [15, 20, 25, 30, 35]
    assert (run / "README.md").read_text().count("max\\_steps from") == 2
    train(quick(training__max_steps=30), corpus, run, continue_run=True, checkpoint="checkpoint-15", overwrite=True)
    [change] = json.loads((run / "_run.json").read_text())["changes"]
    assert (change["step"], change["settings"], change["skipped_batches"]) == (15, {"training.max_steps": [20, 30]}, 0)
    assert steps_in(run) == [25, 30]
    assert sorted(path.name for path in run.glob("before-*")) == ["before-change-1", "before-change-2"]


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"training__seed": 1}, {}, r"cannot change training\.seed"),
        ({"training__max_steps": 30}, {"checkpoint": 10}, "complete checkpoint in .*: 15, 20"),
        ({"training__max_steps": 17}, {}, "past the run's 17 steps"),
        ({"training__lr_scheduler_type": "reduce_lr_on_plateau"}, {}, "a function of the step"),
        ({}, {"checkpoint": "nowhere/checkpoint-1"}, "holds no run"),
        ({}, {"checkpoint": 15, "continue_run": False}, "need --continue"),
        ({}, {}, "holds a finished run"),
    ],
)
def test_a_refused_change_leaves_the_run_as_it_was(corpus, run, settings, options, message):
    before = files_in(run)
    with pytest.raises(InputError, match=message):
        train(quick(**settings), corpus, run, **{"continue_run": True, "overwrite": True} | options)
    assert files_in(run) == before


@pytest.mark.parametrize("factor", [30, math.nan])
def test_a_spike_names_its_steps_and_the_checkpoint_before_it_which_stays(
    corpus, tmp_path, monkeypatch, caplog, factor
):
    recipe, stock = quick(training__max_steps=60, training__logging_steps=10), Trainer.compute_loss
    stop_at(25, recipe, corpus, tmp_path)  # What was calm is saved.

    def loss(self, *args, **kwargs):
        return stock(self, *args, **kwargs) * (factor if self.state.global_step + 1 in (32, 33) else 1)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "compute_loss", loss)
        if math.isnan(factor):
            with pytest.raises(InputError, match=r"non-finite.* --continue --checkpoint 30"):
                train(recipe, corpus, tmp_path)
        else:
            train(recipe, corpus, tmp_path)
            assert "steps 32 to 33: the loss rose from" in caplog.text
            assert "and the gradient norm rose" in caplog.text
    assert caplog.text.count("A spike in steps 32 to") == caplog.text.count("A spike") == 1
    assert f"The last checkpoint before it is {tmp_path / 'checkpoint-30'}" in caplog.text
    assert train(recipe, corpus, tmp_path, continue_run=True, checkpoint=30, skip_batches=5)["eval_loss"] < 3


def test_noise_and_a_slow_rise_are_no_spike_but_a_norm_alone_is(tmp_path, caplog):
    spikes, noise = Spikes(), random.Random(0)
    for step in range(20_000):
        norm = math.inf if step % 2000 == 1 else noise.lognormvariate(step / 10_000, 0.3)
        spikes.note(step, 3 + 5 / (1 + step / 50) + noise.gauss(0, 0.3), norm, tmp_path)
    assert not caplog.text
    for step, norm in enumerate((100, 7), 20_000):
        spikes.note(step, 3, norm, tmp_path)
    assert "A spike in step 20000: the gradient norm rose" in caplog.text
    for step in range(20_002, 20_202):
        spikes.note(step, 20 if step == 20_200 else 9, 7, tmp_path)
    assert caplog.text.count("A spike") == 3
    assert "A spike in step 20200: the loss rose from 9 to 20" in caplog.text


class Killed(BaseException):
    pass


@pytest.mark.parametrize("moves", [0, 3, 8, 15, 25, 40, 55])
def test_a_kill_while_a_model_moves_aside_leaves_one_whole_folder(corpus, run, monkeypatch, moves):
    names = {file.relative_to(run) for file in run.rglob("*") if "checkpoint-15" not in file.parts}
    options = {"continue_run": True, "checkpoint": 15}
    left = iter(range(moves))

    def counted(function, *args, **kwargs):
        if str(run) in str(args[0]) and next(left, None) is None:
            raise Killed
        return function(*args, **kwargs)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        for name in ("link", "rename", "unlink"):
            patch.setattr(os, name, partial(counted, getattr(os, name)))
        train(quick(training__max_steps=21), corpus, run, **options)
    assert any(AutoModelForCausalLM.from_pretrained(x) for x in [*run.glob("before-*"), run][:1])
    train(quick(training__max_steps=21), corpus, run, **options)
    [aside] = run.glob("before-*")
    assert {file.relative_to(aside) for file in aside.rglob("*")} == names
