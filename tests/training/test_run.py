import json
import math
import shutil

import pytest
import torch
from helpers import (
    QUICK,
    TORCHRUN,
    as_options,
    assert_close,
    python,
    quick,
    random_ids,
    sentences,
    tiny_model,
    weights_in,
    write_documents,
)
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from xpos_hf.errors import InputError
from xpos_hf.training import load_recipe, train
from xpos_hf.training.checkpoints.keeping import last_whole_checkpoint


def history(folder):
    return json.loads((last_whole_checkpoint(folder) / "trainer_state.json").read_text())["log_history"]


def interrupt(monkeypatch, step):
    """Ctrl-C in the middle of the save at `step`."""
    save = Trainer._save_rng_state

    def interrupted(self, folder):
        if self.state.global_step == step:
            raise KeyboardInterrupt
        save(self, folder)

    monkeypatch.setattr(Trainer, "_save_rng_state", interrupted)


def test_a_run_learns_and_leaves_a_model_that_loads(trained):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(trained), AutoTokenizer.from_pretrained(trained)
    assert model.config.use_cache
    assert model.config.eos_token_id == tokenizer.eos_token_id
    assert load_recipe(trained / "recipe.yaml") == quick()
    assert (trained / "loss.png").read_bytes().startswith(b"\x89PNG")
    last = history(trained)[-1]
    assert last["eval_perplexity"] == pytest.approx(math.exp(last["eval_loss"]))
    assert last["eval_perplexity"] < len(tokenizer) / 5


def test_accumulation_equals_one_batch(tmp_path):
    rows = [
        {"input_ids": ids, "labels": ids.where(torch.arange(13) > 3 * n, -100)}
        for n, ids in enumerate(random_ids(4, 13))
    ]
    updates = []
    for batch in (4, 1):
        model = tiny_model()
        before = model.lm_head.weight.detach().clone()
        sizes = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": 4 // batch}
        plain = {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, "save_strategy": "no", "use_cpu": True}
        Trainer(model, TrainingArguments(tmp_path, max_steps=1, **sizes, **plain), train_dataset=rows).train()
        updates.append(model.lm_head.weight - before)
    assert_close(*updates)


@pytest.mark.parametrize("streaming", [False, True])
def test_a_resumed_run_reaches_the_weights_of_an_unbroken_one(tmp_path, monkeypatch, streaming):
    """With about ten rows, so that it resumes in later epochs."""
    corpus = write_documents(tmp_path / "few.jsonl", sentences(9))
    recipe = quick(data__streaming=streaming, model__attention_dropout=0.1, training__gradient_accumulation_steps=2)
    train(recipe, corpus, tmp_path / "unbroken")
    for step, kept in ((5, None), (15, "checkpoint-10"), (20, "checkpoint-15")):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            interrupt(patch, step)
            train(recipe, corpus, tmp_path / "broken")
        assert getattr(last_whole_checkpoint(tmp_path / "broken"), "name", None) == kept

    (tmp_path / "broken/checkpoint-15/optimizer.pt").write_bytes(b"cut short")
    steps, step = [], Trainer.training_step
    monkeypatch.setattr(Trainer, "training_step", lambda *args: steps.append(1) or step(*args))
    train(recipe, corpus, tmp_path / "broken", overwrite=True)  # Which resumes too, as a requeued job must.
    assert len(steps) <= 20
    assert torch.equal(weights_in(tmp_path / "broken"), weights_in(tmp_path / "unbroken"))


def test_other_work_is_never_overwritten_unasked(trained, corpus, tmp_path, monkeypatch):
    run = shutil.copytree(trained, tmp_path / "run")
    with pytest.raises(InputError, match="finished run"):
        train(quick(), corpus, run)
    with pytest.raises(InputError, match="too few"):
        train(quick(model__training_length=10**5), corpus, run, overwrite=True)
    with pytest.raises(InputError, match="beta"):
        train(quick(training__adam_beta2=1.5), corpus, run, overwrite=True)
    with pytest.raises(InputError, match="not empty"):
        train(quick(), corpus, tmp_path, overwrite=True)
    assert torch.equal(weights_in(run), weights_in(trained))

    (run / "notes.md").write_text("Mine")
    interrupt(monkeypatch, 10)
    with pytest.raises(KeyboardInterrupt):
        train(quick(training__seed=1), corpus, run, overwrite=True)
    assert (run / "notes.md").exists()
    assert not (run / "model.safetensors").exists()
    assert json.loads((run / "checkpoint-5/config.json").read_text())["use_cache"]
    with pytest.raises(InputError, match=r"differs in training\.seed"):
        train(quick(), corpus, run)
    with pytest.raises(InputError, match="differs in the data"):
        train(quick(training__seed=1), write_documents(tmp_path / "other.jsonl", sentences(50)), run)


def test_a_non_finite_loss_stops_the_run_and_keeps_the_last_good_checkpoint(corpus, tmp_path, monkeypatch):
    loss = Trainer.compute_loss

    def poisoned(self, *args, **kwargs):
        return loss(self, *args, **kwargs) * math.nan if self.state.global_step == 12 else loss(self, *args, **kwargs)

    monkeypatch.setattr(Trainer, "compute_loss", poisoned)
    with pytest.raises(InputError, match=r"non-finite.*checkpoint-10"):
        train(quick(), corpus, tmp_path)
    assert weights_in(last_whole_checkpoint(tmp_path)).isfinite().all()


@pytest.mark.parametrize(("name", "count"), [("tune", 5), ("tune-lora", 4), ("tune-decay", 2)])
def test_tuning_from_a_checkpoint(trained, corpus, tmp_path, name, count):
    settings = {"start_from": str(trained), "data.row_length": 64, "training.max_steps": 3}
    train(load_recipe(name, settings), corpus, tmp_path)
    before, after = (AutoModelForCausalLM.from_pretrained(folder).state_dict() for folder in (trained, tmp_path))
    changed = {key.split(".")[-2] for key in before if not torch.equal(before[key], after[key])}
    projections = ["q_proj", "k_proj", "v_proj", "o_proj", "up_proj"]
    assert changed.intersection(projections) == set(projections[:count])
    assert 0 < (weights_in(tmp_path) - weights_in(trained)).abs().max() < 0.01


def test_a_mixed_model_trains_on_long_rows(corpus, tmp_path):
    recipe = load_recipe("tiny-mixed", QUICK | {"model.num_hidden_layers": 3, "data.row_length": 100})
    assert train(recipe, corpus, tmp_path)["eval_perplexity"] < 60


RECORD_ROWS = """
import os
from xpos_hf import cli, data
from xpos_hf.data.packing import text_packer
from xpos_hf.training import run

def note(kind, line):
    with open(f"{kind}-{os.environ['RANK']}.txt", "a") as file:
        print(line, file=file)

def training_step(self, model, inputs, *args, step=run.RecipeTrainer.training_step):
    for row in inputs["input_ids"].tolist():
        note("rows", row)
    return step(self, model, inputs, *args)

tokenize = text_packer.tokenize
text_packer.tokenize = lambda *args: note("tokenized", 1) or tokenize(*args)
run.RecipeTrainer.training_step = training_step
cli.main()
"""


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.slow
def test_two_processes_equal_one(corpus, tmp_path, streaming):
    settings = QUICK | {"data.streaming": streaming, "data.copying": 0.5, "data.copying_drill_steps": 5}
    train(load_recipe("tiny", settings), corpus, tmp_path / "one")
    (tmp_path / "record.py").write_text(RECORD_ROWS)
    options = as_options(settings | {"training.per_device_train_batch_size": 2})
    arguments = ["train", "tiny", "--data", corpus, "--output", "two", *options]
    python(*TORCHRUN, "record.py", *arguments, cwd=tmp_path, env={"HF_DATASETS_CACHE": str(tmp_path / "cache")})

    one, two = ([entry["loss"] for entry in history(tmp_path / run) if "loss" in entry] for run in ("one", "two"))
    assert two == pytest.approx(one, rel=1e-4)
    rows = [row for file in tmp_path.glob("rows-*.txt") for row in file.read_text().splitlines()]
    assert len(rows) == len(set(rows)) == 80
    if not streaming:  # Once for training and once for validation.
        assert [file.read_text() for file in tmp_path.glob("tokenized-*.txt")] == ["1\n1\n"]


SHARDED_STEP = """
import torch, xpos_hf
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import fully_shard
from xpos_hf.support.processes import pause_at_exit

torch.distributed.init_process_group("gloo")
rank, mesh = torch.distributed.get_rank(), torch.distributed.init_device_mesh("cpu", (2,))
model = xpos_hf.XPosForCausalLM.from_pretrained("before").train()
for module in (*model.model.layers, model):
    fully_shard(module, mesh=mesh)
assert all(2 * weight.to_local().numel() == weight.numel() for weight in model.parameters())

ids = torch.load("ids.pt")[rank, None]
model(ids, labels=ids).loss.backward()
torch.optim.SGD(model.parameters(), lr=0.1).step()
weights = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
model.save_pretrained("after", state_dict=weights, is_main_process=rank == 0)
pause_at_exit()
torch.distributed.barrier()
torch.distributed.destroy_process_group()
"""


@pytest.mark.slow
def test_a_sharded_model_trains_and_saves_a_checkpoint_that_loads(tmp_path):
    model, ids = tiny_model(retention_layers=[1]).train(), random_ids(2, 21)
    model.save_pretrained(tmp_path / "before")
    torch.save(ids, tmp_path / "ids.pt")
    (tmp_path / "step.py").write_text(SHARDED_STEP)
    python(*TORCHRUN, "step.py", cwd=tmp_path)
    model(ids, labels=ids).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    assert_close(AutoModelForCausalLM.from_pretrained(tmp_path / "after")(ids).logits, model(ids).logits)
    for file in (*tmp_path.glob("before/*.py"), *tmp_path.glob("before/*.json")):  # So it loads without the package.
        expected = file.read_text().replace('"trained_length": 0', '"trained_length": 21')
        assert (tmp_path / "after" / file.name).read_text() == expected
    assert len(list((tmp_path / "after").iterdir())) == len(list((tmp_path / "before").iterdir()))


def test_label_smoothing_reports_the_loss_of_the_next_token(corpus, tmp_path):
    reported = train(quick(training__label_smoothing_factor=0.1), corpus, tmp_path)["eval_loss"]
    model, tokenizer = AutoModelForCausalLM.from_pretrained(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    ids = tokenizer(sentences(1, words=400, seed=1), return_tensors="pt").input_ids
    assert reported == pytest.approx(model(ids, labels=ids).loss.item(), rel=0.05)
