"""The exercises of a model with global layers, and the last phase on long rows."""

import json
import re

import numpy as np
import pytest
import torch
from helpers import QUICK, as_options, quick, stop_at, weights_in

from xpos_hf import XPosConfig, XPosForCausalLM
from xpos_hf.data import collate_rows, pack_documents
from xpos_hf.data.mixture import recalling
from xpos_hf.data.mixture.exercises import exercises_for
from xpos_hf.data.mixture.facts import invent_facts
from xpos_hf.data.mixture.long_rows import LongRows
from xpos_hf.data.mixture.order import Mixture, SourceRows
from xpos_hf.data.mixture.recalling import RecallExercises
from xpos_hf.errors import InputError
from xpos_hf.training import load_recipe, train

LONG = {"model__global_layers": [1], "model__training_length": 16, "data__row_length": 32, "training__max_steps": 8}
LONG |= {"data__copying": 0.5, "data__copying_drill_steps": 2, "data__long_rows": 0.375, "data__long_row_length": 80}


def rows_of(count, length):
    """No token comes twice, and none is the tokenizer's."""
    tokens = torch.arange(1000, 1000 + count * length).view(count, length)
    return collate_rows([{"input_ids": row, "position_ids": range(length)} for row in tokens])


def test_a_share_of_a_long_row_repeats_passages_and_facts_from_anywhere(tokenizer):
    batch = rows_of(20, 8192)
    rows = RecallExercises(0.25, 0, 64, [], 0, tokenizer).put_into(batch, 0)["input_ids"]
    is_changed = (rows != batch["input_ids"]).view(20, -1, 512).any(-1)
    assert is_changed.float().mean() == pytest.approx(0.25, abs=0.07)
    assert ((batch["input_ids"] - rows)[rows >= 1000] > 7000).any()
    assert not torch.isin(rows, torch.tensor(tokenizer.all_special_ids)).any()
    texts = [tokenizer.decode(row[row < 1000]) for row in rows]
    numbers = [re.findall(r"\d{5,}", text) for text in texts]
    assert sum(len(own) - len(set(own)) for own in numbers) > sum(map(len, numbers)) / 3


@pytest.mark.parametrize("length", [2, 3, 129, 300])
@pytest.mark.parametrize("step", [0, 1])
def test_rows_of_any_length_keep_their_first_token_and_drills_are_short(tokenizer, length, step):
    batch = rows_of(9, length)
    result = RecallExercises(1, 1, 64, [], 0, tokenizer).put_into(batch, step)
    assert torch.equal(result["input_ids"][:, 0], batch["input_ids"][:, 0])
    assert result["position_ids"][0].tolist() == [at if step else at % 128 for at in range(length)]
    is_target = result["labels"] != -100
    assert torch.equal(result["labels"][is_target], result["input_ids"][is_target])
    assert not is_target[result["position_ids"] == 0].any()
    assert step or is_target[result["position_ids"] > 0].all()


def test_no_target_begins_a_copy_or_is_a_facts_first_value(tokenizer):
    """Here a token is in its own place, or is pasted. Each pasted target has come before, after the same tokens."""
    batch = rows_of(10, 1024)
    result = RecallExercises(1, 0, 64, [], 0, tokenizer).put_into(batch, 0)
    columns = batch["input_ids"], result["input_ids"], result["labels"]
    counts = {"passage": 0, "fact": 0}
    for before, row, labels in zip(*map(torch.Tensor.tolist, columns), strict=True):
        seen = set()
        for at in range(4, len(row)):
            gram = tuple(row[at - 4 : at + 1])
            if labels[at] != -100 and row[at] != before[at]:
                assert gram in seen
                counts["fact" if row[at] < 1000 else "passage"] += 1
            seen.add(gram)
    assert counts["passage"] > 1000
    assert counts["fact"] > 100


@pytest.mark.parametrize("seed", range(5))
def test_of_a_loop_only_the_way_out_is_learnt(seed):
    text = np.array([1, 2, 3, 4, 2, 5, 6, 7, 8])
    given, targets = recalling._loop(text, np.random.default_rng(seed))
    assert given in [[2] + [3, 4, 2] * times for times in range(2, 7)]
    assert targets == [5, 6, 7]


def test_facts_vary_in_their_wording_and_in_the_form_of_their_numbers(tokenizer):
    facts = invent_facts(np.arange(1000, 9000), 400, tokenizer, np.random.default_rng(0))
    assert len({tuple(fact.wording) for fact in facts}) > 390
    values = [tokenizer.decode(fact.value) for fact in facts]
    forms = {re.sub(r"\d", "0", value) for value in values if re.fullmatch(r" \S?\d[\d,.\-/: ]+;?", value)}
    assert len(forms) > 60


@pytest.mark.parametrize("separate", [True, False])
def test_a_long_row_is_the_one_that_packing_would_give(tokenizer, separate):
    texts = ["the cat " * count for count in (3, 40, 7, 1, 90, 15, 16, 17)]
    whole = pack_documents(texts, tokenizer, 10_000, keep_remainder=True, separate_documents=separate)[0]
    rows = pack_documents(texts, tokenizer, 2, separate_documents=separate)
    mixture = Mixture([SourceRows("text", rows, None, len(rows))], None, 2)
    length = 2 * len(rows) - 1
    long = LongRows(mixture, length, 1, 0, tokenizer.eos_token_id if separate else None, 0).micro_batch(0, 0, 1)
    assert all(long[name][0].tolist() == whole[name][:length] for name in whole)


@pytest.mark.parametrize("has_medleys", [False, True])
def test_with_recall_exercises_half_of_the_long_rows_are_joined_from_anywhere(has_medleys):
    rows = [{"input_ids": [2 * at, 2 * at + 1], "position_ids": [0, 1]} for at in range(500)]
    mixture = Mixture([SourceRows("text", rows, None, len(rows))], None, 2)
    batch = LongRows(mixture, 16, 200, 0, None, 0, has_medleys).micro_batch(0, 0, 1)
    is_medley = (batch["input_ids"].diff() != 1).any(1)
    assert is_medley.float().mean() == pytest.approx(0.5 * has_medleys, abs=0.1 * has_medleys)
    assert (batch["position_ids"] == torch.arange(16)).all()


@pytest.mark.parametrize(("settings", "drills"), [({}, 0), ({"model.global_key_shift": False}, 200)])
def test_only_unshifted_keys_get_drills_by_default(tokenizer, settings, drills):
    recipe = load_recipe("mini-long", settings)
    assert exercises_for(recipe.data, False, XPosConfig(**recipe.model), tokenizer, 0).drill_steps == drills


def test_a_trained_model_without_global_layers_gets_one_that_its_weights_fit(trained, corpus, tmp_path):
    train(quick(start_from=trained, model__global_layers=[1], training__max_steps=1), corpus, tmp_path)
    config = XPosConfig.from_pretrained(tmp_path)
    assert (config.global_layers, config.global_key_shift, config.global_head_dim) == ([1], False, config.head_dim)


def test_drills_have_blocks_of_two_and_the_last_steps_long_rows(corpus, tmp_path):
    seen = []

    def note(module, args, kwargs):
        if isinstance(module, XPosForCausalLM) and module.training:
            seen.append((module.config.attention_block_size, *kwargs["input_ids"].shape))

    with torch.nn.modules.module.register_module_forward_hook(lambda *call: note(*call[:3]), with_kwargs=True):
        train(quick(**LONG, training__save_steps=1, training__save_total_limit=8), corpus, tmp_path)
    assert seen == [(2, 4, 32)] * 2 + [(8, 4, 32)] * 3 + [(8, 2, 80)] * 3
    for folder in (tmp_path, tmp_path / "checkpoint-1"):
        config = XPosConfig.from_pretrained(folder)
        assert (config.attention_block_size, config.stated("attention_block_size")) == (8, None)
    assert "1 of its layers sees the whole text" in (tmp_path / "README.md").read_text()


def test_a_run_resumes_exactly_in_each_phase_and_on_any_batch_size(corpus, tmp_path):
    settings = LONG | {"training__tokens_per_step": 160}
    train(quick(**settings), corpus, tmp_path / "unbroken")
    for step in (1, 4, 7):
        stop_at(step, quick(**settings), corpus, tmp_path / "broken")
    train(quick(**settings), corpus, tmp_path / "broken")
    assert torch.equal(weights_in(tmp_path / "broken"), weights_in(tmp_path / "unbroken"))
    train(quick(**settings, training__per_device_train_batch_size=1), corpus, tmp_path / "small")
    torch.testing.assert_close(weights_in(tmp_path / "small"), weights_in(tmp_path / "unbroken"), atol=1e-3, rtol=0)
    for name in ("unbroken", "small"):
        state = json.loads((tmp_path / name / "checkpoint-8/trainer_state.json").read_text())
        assert state["num_input_tokens_seen"] == 8 * 160


def test_a_dry_run_shows_the_phases(command, corpus, tmp_path):
    settings = QUICK | {key.replace("__", "."): value for key, value in LONG.items()}
    shown = "".join(
        command("train", "mini-long", "--data", corpus, "-o", tmp_path, "--dry-run", *as_options(settings))[1:]
    )
    assert re.search(r"Tokens +1,120, .*Long rows +2 × 80 in the last 3 steps.*A copying drill", shown, re.DOTALL)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data__streaming": True}, "is a stream or holds chats"),
        ({"data__long_row_length": 32}, "long_row_length must exceed the usual sequence length of 32"),
        ({"data__long_row_length": 10**7}, "too few tokens for one sequence"),
        ({"data__long_rows": 100}, "a share of the steps"),
    ],
)
def test_long_rows_that_cannot_be_had_are_refused(corpus, tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        train(quick(**LONG | settings), corpus, tmp_path)


def test_small_long_is_small_with_one_global_layer_in_four():
    small, long = load_recipe("small"), load_recipe("small-long")
    assert long.model == small.model | {"global_layers": [2, 6, 10]}
    assert long.data.row_length == 4 * long.model["training_length"]
