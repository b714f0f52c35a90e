"""Exercises in copying."""

import json
import re
import sysconfig
from pathlib import Path

import pytest
import torch
from helpers import QUICK, as_options, assert_close, quick, stop_at, weights_in
from transformers import AutoModelForCausalLM, AutoTokenizer

from xpos_hf.data import collate_rows
from xpos_hf.data.mixture.copying import Exercises
from xpos_hf.errors import InputError
from xpos_hf.training import load_recipe, prepare, train


def rows_of(count, length):
    """No token comes twice."""
    tokens = torch.arange(10, 10 + count * length).view(count, length)
    return collate_rows([{"input_ids": row, "position_ids": range(length)} for row in tokens])


@pytest.mark.parametrize(("step", "share"), [(2, 1), (3, 0.25)])
def test_all_rows_are_drills_at_first_and_then_a_share_repeat_their_own_passages(step, share):
    batch = rows_of(400, 128)
    result = Exercises(0.25, 3, 64, [], 0).put_into(batch, step)
    is_changed = (result["input_ids"] != batch["input_ids"]).any(1)
    assert is_changed.float().mean() == pytest.approx(share, abs=0.05)
    assert torch.equal(batch["input_ids"], rows_of(400, 128)["input_ids"])
    assert torch.equal(result["labels"][:, 1:], result["input_ids"][:, 1:])
    for row, text in zip(result["input_ids"][is_changed], batch["input_ids"][is_changed], strict=True):
        pairs = set(zip(row.tolist(), row[1:].tolist(), strict=False))
        assert row[0] == text[0]
        assert torch.isin(row, text).all()
        assert len(pairs) < 0.85 * len(row)


@pytest.mark.parametrize(("length", "block"), [(2, 1), (9, 1), (64, 32), (300, 32), (64, 512)])
def test_a_passage_comes_from_where_attention_sees_it(length, block):
    rows, farthest = Exercises(1, 0, block, [], 0).put_into(rows_of(50, length), 0)["input_ids"].tolist(), 0
    for row in rows:
        last = {}
        for at, token in enumerate(row):
            assert at // block - last.get(token, at) // block <= 1
            farthest, last[token] = max(farthest, at - last.get(token, at)), at
    assert farthest >= min(block, length // 2 - 1)


@pytest.mark.parametrize("step", [0, 1])
def test_only_what_is_learnt_goes_into_an_exercise_and_filler_stays(step):
    chat = {"input_ids": [1, 5, 5, 7, 8, 2, 1, 5, 9, 2] * 4, "position_ids": [*range(6), *range(4)] * 4}
    chat["labels"] = [-100 if token in (1, 5) else token for token in chat["input_ids"]]
    batch = collate_rows([chat, dict.fromkeys(("input_ids", "position_ids"), [0] * 40)])
    result = Exercises(1, 1, 20, [1, 2], 0).put_into(batch, step)
    assert set(result["input_ids"][0, 1:].tolist()) == {7, 8, 9}
    assert result["position_ids"][0].tolist() == list(range(40))
    assert all(torch.equal(result[name][1], batch[name][1]) for name in batch)


@pytest.mark.parametrize("kind", ["text", "stream", "prepared"])
def test_a_run_resumes_with_another_batch_size_and_its_card_names_them(corpus, tmp_path, kind):
    settings = {"data__copying": 0.5, "data__streaming": kind == "stream", "training__tokens_per_step": 160}
    settings |= {"training__max_steps": 8, "data__copying_drill_steps": 2}
    if kind == "prepared":
        prepare(quick(), corpus, tmp_path / "prepared")
        corpus = tmp_path / "prepared"
    train(quick(**settings), corpus, tmp_path / "unbroken")
    for step in (1, 4):
        stop_at(step, quick(**settings), corpus, tmp_path / "broken")
    with pytest.raises(InputError, match=r"data\.copying"):
        train(quick(**settings | {"data__copying": 0}), corpus, tmp_path / "broken")
    train(quick(**settings, training__per_device_train_batch_size=5), corpus, tmp_path / "broken")
    assert_close(weights_in(tmp_path / "broken"), weights_in(tmp_path / "unbroken"))
    assert "all rows of the first 2 steps, and then 50% of the rows" in (tmp_path / "broken/README.md").read_text()


def test_they_change_training_and_not_validation(corpus, tmp_path):
    figures, losses = [], []
    for share in (0, 1):
        recipe, folder = quick(data__copying=share, training__learning_rate=0), tmp_path / str(share)
        figures.append(train(recipe, corpus, folder))
        losses.append(json.loads((folder / "checkpoint-20/trainer_state.json").read_text())["log_history"][0]["loss"])
        assert ("Copying exercises" in (folder / "README.md").read_text()) == bool(share)
    assert figures[0] == figures[1]
    assert losses[0] != losses[1]


def test_a_dry_run_shows_them_and_a_pretrained_model_needs_no_drills(command, corpus, trained, tmp_path):
    arguments = "--data", corpus, "-o", tmp_path, "--dry-run", *as_options(QUICK | {"data.copying": 0.1})
    shown = "".join(command("train", "tiny", *arguments)[1:])
    assert "Most steps are copying drills" in shown
    assert re.search("first 200 steps, and then 10%.*A copying drill.*A copying exercise", shown, re.DOTALL)
    shown = "".join(command("train", "tiny", "--from", trained, *arguments)[1:])
    assert "in copying: 10% of the rows" in shown
    assert "drill" not in shown


def test_spikes_are_judged_by_the_steps_after_the_drills(corpus, tmp_path):
    train(quick(data__copying=0.1, data__copying_drill_steps=8), corpus, tmp_path)
    assert len(json.loads((tmp_path / "checkpoint-20/run_state.json").read_text())["spikes"]["calm"]["loss"]) == 12


@pytest.mark.parametrize(("key", "value"), [("copying", 25), ("copying", -0.1), ("copying_drill_steps", -1)])
def test_a_wrong_number_is_named(key, value):
    with pytest.raises(InputError, match=f"data.{key} .*got {value}"):
        load_recipe("mini", {f"data.{key}": value})


@pytest.mark.slow
def test_drills_teach_to_copy(tmp_path):
    """On Python's own source. A text of random letters, whose tokens are all rare, takes far longer."""
    files, folder = Path(sysconfig.get_path("stdlib"), "[a-p]*.py"), tmp_path / "model"
    settings = {"model.vocab_size": 1024, "model.training_length": 128, "training.per_device_train_batch_size": 16}
    settings |= {"training.max_steps": 220, "data.copying_drill_steps": 200, "data.copying": 0.5}
    train(load_recipe("mini", settings | {"training.lr_scheduler_type": "constant_with_warmup"}), files, folder)

    ids = torch.tensor(AutoTokenizer.from_pretrained(folder)(files.with_name("typing.py").read_text()).input_ids)
    rows = ids[torch.randperm(len(ids), generator=torch.Generator().manual_seed(0))[:640]].view(64, 10).repeat(1, 2)
    guesses = AutoModelForCausalLM.from_pretrained(folder)(rows).logits.argmax(-1)
    assert (guesses[:, 11:-1] == rows[:, 12:]).float().mean() > 0.6  # Any token of the first copy would give 0.1.
