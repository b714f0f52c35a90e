"""Locked, running, stopped or finished: only the last step finishes a run."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch
from helpers import (
    QUICK,
    TORCHRUN,
    as_options,
    during_step,
    quick,
    sentences,
    spaced_tokenizer,
    stop_at,
    weights_in,
    write,
    write_documents,
)
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from xpos_hf.data import Corpus, collate_rows, hold_out, pack_documents
from xpos_hf.data.packing import packed_dataset
from xpos_hf.data.readers import finding_files
from xpos_hf.errors import InputError
from xpos_hf.support.folders import locked
from xpos_hf.training import finishing, load_recipe, train
from xpos_hf.training.checkpoints.keeping import checkpoints_in, last_whole_checkpoint, step_of
from xpos_hf.training.legacy import began_on_all_gpus
from xpos_hf.training.recipe.arguments import training_arguments, use_one_device


def is_finished(folder):
    return json.loads((folder / "_run.json").read_text())["finished"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("number", "launcher", "more"),
    [
        (signal.SIGTERM, [], {"training.enable_jit_checkpoint": True}),
        (signal.SIGINT, [], {}),
        (signal.SIGTERM, TORCHRUN, {}),
    ],
)
def test_a_signal_to_a_real_process_saves_and_the_same_command_finishes(corpus, tmp_path, number, launcher, more):
    settings = QUICK | more | {"training.max_steps": 200, "training.save_steps": 999, "training.eval_steps": 999}

    def start(name):
        arguments = [*launcher, "-m", "xpos_hf", "train", "tiny", "--data", corpus, "-o", name, *as_options(settings)]
        with (tmp_path / "log").open("w") as log:
            restore = lambda: signal.signal(signal.SIGINT, signal.default_int_handler)  # noqa: E731
            return subprocess.Popen(
                [sys.executable, *map(str, arguments)], cwd=tmp_path, stderr=log, preexec_fn=restore
            )

    process = start("broken")
    while process.poll() is None and "step 10/" not in (tmp_path / "log").read_text():
        time.sleep(0.01)
    with pytest.raises(InputError, match="Another process is writing"):
        train(quick(), corpus, tmp_path / "broken", overwrite=True)
    process.send_signal(number)
    assert process.wait(120) == (1 if launcher else 128 + number)
    checkpoint = last_whole_checkpoint(tmp_path / "broken")
    assert 10 <= step_of(checkpoint) < 200
    assert f"resumes from broken/{checkpoint.name}" in (tmp_path / "log").read_text()
    assert not is_finished(tmp_path / "broken")
    assert not list((tmp_path / "broken").glob(".*"))

    assert start("broken").wait(300) == 0
    assert "missing keys" not in (tmp_path / "log").read_text()
    if launcher:
        assert start("unbroken").wait(300) == 0
    else:
        train(load_recipe("tiny", settings), corpus, tmp_path / "unbroken")
    assert torch.equal(weights_in(tmp_path / "broken"), weights_in(tmp_path / "unbroken"))


PLATEAU = {"lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": {"patience": 0, "threshold": 0.5}}


@pytest.mark.parametrize(
    "more",
    [
        {"save_strategy": "no", "enable_jit_checkpoint": True},
        {"save_strategy": "best", "metric_for_best_model": "loss", "eval_steps": 1},
        {"eval_strategy": "epoch", "save_strategy": "epoch", "metric_for_best_model": "loss", **PLATEAU},
    ],
)
def test_a_run_stopped_at_any_step_reaches_the_unbroken_weights(tmp_path, more):
    """With three steps to an epoch."""
    corpus, handler = write_documents(tmp_path / "few.jsonl", sentences(9)), signal.getsignal(signal.SIGTERM)
    settings = {f"training__{name}": value for name, value in more.items()}
    recipe = quick(training__max_steps=8, model__attention_dropout=0.1, **settings)
    train(recipe, corpus, tmp_path / "unbroken")
    for step in (2, 3, 4, 6, 8):
        stop_at(step, recipe, corpus, tmp_path / "broken")
        assert step_of(last_whole_checkpoint(tmp_path / "broken")) == step
        assert not is_finished(tmp_path / "broken")
    train(recipe, corpus, tmp_path / "broken")
    assert torch.equal(weights_in(tmp_path / "broken"), weights_in(tmp_path / "unbroken"))
    assert signal.getsignal(signal.SIGTERM) == handler


def test_a_second_ctrl_c_stops_at_once_and_says_what_is_left(corpus, tmp_path, monkeypatch, caplog):
    during_step(monkeypatch, 2, lambda: [os.kill(os.getpid(), signal.SIGINT) for _ in range(2)])
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    with pytest.raises(KeyboardInterrupt):
        train(quick(), corpus, tmp_path)
    signal.signal(signal.SIGINT, before)
    assert "Stopped before the first checkpoint" in caplog.text


def test_a_run_killed_in_its_final_save_takes_no_further_step(corpus, tmp_path, monkeypatch):
    recipe = quick(training__max_steps=12, training__lr_scheduler_type="constant")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(finishing, "plot_training", lambda *_: 1 / 0)
        train(recipe, corpus, tmp_path)
    assert not (tmp_path / "model.safetensors").exists()
    taken = during_step(monkeypatch, None, None)
    train(recipe, corpus, tmp_path)
    assert not taken
    assert torch.equal(weights_in(tmp_path), weights_in(tmp_path / "checkpoint-12"))


@pytest.mark.parametrize(
    "left", ["__run.json.draft", ".xpos-unfinished-_run.json", ".xpos-unfinished-files/a", ".xpos-lock"]
)
def test_a_run_killed_at_its_very_start_starts_again(corpus, tmp_path, left):
    train(quick(training__max_steps=1), corpus, write(tmp_path, {left: "{"}))
    assert is_finished(tmp_path)
    assert not (tmp_path / left).exists()


def test_new_intervals_apply_to_a_resumed_run_without_warnings(corpus, tmp_path, caplog, monkeypatch):
    stop_at(6, quick(), corpus, tmp_path)
    monkeypatch.setattr(
        "logging.Logger.handle", lambda self, record: self.filter(record) and caplog.handler.handle(record)
    )
    train(quick(training__save_steps=4, training__eval_steps=0.35, training__save_total_limit=4), corpus, tmp_path)
    assert list(map(step_of, checkpoints_in(tmp_path))) == [8, 12, 16, 20]
    history = json.loads((tmp_path / "checkpoint-20/trainer_state.json").read_text())["log_history"]
    assert [entry["step"] for entry in history if "eval_loss" in entry] == [7, 14, 20]
    assert "do not match" not in caplog.text
    assert "missing keys" not in caplog.text


def test_settings_that_leave_the_result_alone_may_change_between_tries(trained, corpus, tmp_path):
    stop_at(6, quick(training__dataloader_pin_memory=False), corpus, tmp_path)
    record = json.loads((tmp_path / "_run.json").read_text())
    record["identity"]["training.dataloader_pin_memory"] = False  # As earlier releases recorded it.
    (tmp_path / "_run.json").write_text(json.dumps(record))
    with pytest.raises(InputError, match=r"differs in training\.dataloader_drop_last"):
        train(quick(training__dataloader_drop_last=True), corpus, tmp_path)
    train(quick(training__dataloader_num_workers=1, training__activation_checkpointing=True), corpus, tmp_path)
    assert torch.equal(weights_in(tmp_path), weights_in(trained))


@pytest.mark.parametrize("pattern", ["d", "d/**/*", "d/*/*"])
def test_a_run_inside_its_data_resumes(trained, corpus, tmp_path, pattern):
    write(tmp_path, {"d/texts/corpus.jsonl": corpus.read_bytes()})
    stop_at(7, quick(), tmp_path / pattern, tmp_path / "d/out")
    train(quick(), tmp_path / pattern, tmp_path / "d/out")
    assert torch.equal(weights_in(tmp_path / "d/out"), weights_in(trained))


def test_an_adapter_is_never_merged_into_other_weights(trained, corpus, tmp_path, monkeypatch):
    base = shutil.copytree(trained, tmp_path / "base")
    recipe = load_recipe("tune-lora", {"start_from": base, "data.row_length": 32, "training.max_steps": 2})

    def retrain():
        weights = {name: 2 * weight for name, weight in load_file(trained / "model.safetensors").items()}
        (base / "model.safetensors").unlink()
        save_file(weights, base / "model.safetensors")

    with monkeypatch.context() as patch, pytest.raises(InputError, match="has changed under the adapter"):
        during_step(patch, 2, retrain)
        train(recipe, corpus, tmp_path / "run")
    with pytest.raises(InputError, match="differs in the weights to start from"):
        train(recipe, corpus, tmp_path / "run")
    shutil.copy(trained / "model.safetensors", base)
    train(recipe, corpus, tmp_path / "run")
    assert (weights_in(tmp_path / "run") - weights_in(trained)).abs().max() < 0.01


def test_a_run_and_its_folder_lock_each_other_out(corpus, tmp_path, monkeypatch):
    with locked(tmp_path), pytest.raises(InputError, match="Another process is writing"):
        train(quick(), corpus, tmp_path, overwrite=True)
    during_step(monkeypatch, 6, locked(tmp_path).__enter__)
    with pytest.raises(InputError, match="Another process is writing"):
        train(quick(), corpus, tmp_path)


def test_the_remedy_for_a_finished_run_works(corpus, tmp_path):
    """Its tokenizer has fewer tokens than the recipe asks for."""
    recipe = quick(model__vocab_size=2048, training__max_steps=5)
    first = train(recipe, corpus, tmp_path / "a")
    with pytest.raises(InputError, match=f"--from {tmp_path / 'a'}"):
        train(quick(model__vocab_size=2048), corpus, tmp_path / "a")
    recipe.start_from = str(tmp_path / "a")
    assert train(recipe, corpus, tmp_path / "b")["eval_loss"] < first["eval_loss"]


def test_several_gpus_without_a_launcher_do_not_multiply_the_batch(tmp_path, caplog):
    for checkpoint, batch in ((None, 4), (write(tmp_path, {"trainer_state.json": '{"train_batch_size": 32}'}), 32)):
        args = training_arguments(quick(), tmp_path)
        args._n_gpu = 8
        if not began_on_all_gpus(args, 1, checkpoint):
            use_one_device(args)
        assert args.train_batch_size == batch
    assert caplog.text.count("torchrun --nproc-per-node 8") == 1


@pytest.mark.parametrize(
    "more",
    [
        {"load_best_model_at_end": True, "eval_steps": 5, "metric_for_best_model": "loss", "greater_is_better": True},
        {"eval_strategy": "no"},
        {"eval_strategy": "epoch", "eval_delay": 99},
        {"bf16_full_eval": True},
        {"dataloader_drop_last": True, "per_device_eval_batch_size": 64},
        {"neftune_noise_alpha": 500, "label_smoothing_factor": 0.3},
    ],
)
def test_every_reported_figure_is_that_of_the_saved_weights(corpus, tmp_path, capsys, more):
    settings = {f"training__{name}": value for name, value in ({"per_device_eval_batch_size": 64} | more).items()}
    metrics = train(quick(**settings), corpus, tmp_path)
    logged = [line for line in capsys.readouterr().err.splitlines() if "validation perplexity" in line][-1]
    model, tokenizer = AutoModelForCausalLM.from_pretrained(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    rows = pack_documents(hold_out(Corpus.open(corpus))[1], tokenizer, 32, keep_remainder=True)
    assert model.dtype == torch.float32
    assert metrics["eval_loss"] == pytest.approx(model(**collate_rows(list(rows))).loss.item(), rel=1e-5)
    steps, perplexity = 5 if "greater_is_better" in more else 20, f"{metrics['eval_perplexity']:.2f}"
    assert f"perplexity {perplexity} ±" in logged
    card = (tmp_path / "README.md").read_text()
    assert f"| {steps} | {steps * 128:,} |" in card
    assert re.search(rf"\| {metrics['eval_loss']:.4f} ± \S+ \| {perplexity} ±", card)


def test_a_given_tokenizer_loses_its_limit(corpus, tmp_path):
    spaced_tokenizer().save_pretrained(tmp_path / "given")
    train(quick(data__tokenizer=tmp_path / "given", training__max_steps=1), corpus, tmp_path / "run")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "run")
    assert 64 < len(tokenizer("a cat " * 99, truncation=True, padding="max_length").input_ids) < 999


def test_the_source_is_looked_up_and_packed_once(corpus, tmp_path, monkeypatch):
    write(tmp_path, {f"d/{split}.jsonl": corpus.read_bytes() for split in ("train", "validation")})
    calls = []
    for owner, name in ((finding_files, "files_in"), (packed_dataset, "cached_dataset")):
        stock = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, stock=stock: calls.append(stock.__name__) or stock(*args))
    train(quick(training__max_steps=1), tmp_path / "d", tmp_path / "run")
    assert calls == ["files_in", "cached_dataset", "cached_dataset"]
