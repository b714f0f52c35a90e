"""A run's blocks suit its rows, and its scale base follows our advice."""

import pytest
from helpers import QUICK, quick, tiny_model
from transformers import AutoConfig

from xpos_hf import XPosConfig
from xpos_hf.errors import InputError
from xpos_hf.training import load_recipe, train
from xpos_hf.training.legacy import config_as_begun
from xpos_hf.training.models import model_config, row_length_of


def sizes(config):
    return config.attention_span, config.attention_block_size, config.xpos_scale_base


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"data__row_length": 12}, (12, 6, 64)),
        ({"data__row_length": 48}, (32, 16, 64)),
        ({"data__row_length": 12, "model__attention_block_size": 16}, (32, 16, 64)),
    ],
)
def test_blocks_follow_short_rows_unless_they_were_chosen(corpus, tmp_path, capsys, settings, expected):
    train(quick(training__max_steps=1, **settings), corpus, tmp_path / "run")
    assert sizes(AutoConfig.from_pretrained(tmp_path / "run")) == expected
    assert f"Blocks      {expected[1]} tokens wide" in capsys.readouterr().err
    assert f"| {expected[0]} | {expected[1]} | 0 |" in (tmp_path / "run/README.md").read_text()


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("tune", {"data.row_length": 8}, (32, 16, 64)),
        ("tune", {"model.training_length": 128}, (128, 64, 64)),
        ("tiny", {key: x for key, x in QUICK.items() if key != "model.training_length"}, (32, 16, 64)),
    ],
)
def test_tuning_changes_the_blocks_only_when_asked_and_never_the_decay(trained, tmp_path, name, settings, expected):
    assert sizes(model_config(load_recipe(name, settings | {"start_from": str(trained)}), tmp_path)) == expected


@pytest.mark.parametrize(("name", "rows"), [("tune", 4096), ("tune-lora", 4096), ("tune-decay", 2048)])
def test_the_rows_of_a_tuning_do_not_grow_with_the_blocks(tmp_path, name, rows):
    tiny_model(training_length=131_072).save_pretrained(tmp_path / "wide")
    recipe = load_recipe(name, {"start_from": str(tmp_path / "wide")})
    assert row_length_of(recipe, model_config(recipe, tmp_path / "out")) == rows


@pytest.mark.parametrize("name", ["tiny", "tiny-mixed", "mini", "small", "medium"])
@pytest.mark.parametrize("settings", [{}, {"model.training_length": 4096}], ids=str)
def test_the_shipped_scale_base_is_twice_the_length_but_for_the_papers_shape(name, settings):
    config = XPosConfig(**load_recipe(name, settings).model)
    assert config.xpos_scale_base == config.training_length * (0.5 if name == "medium" else 2)
    assert load_recipe(name, settings | {"model.xpos_scale_base": 300}).model["xpos_scale_base"] == 300


@pytest.mark.parametrize(
    ("key", "hint"),
    [
        ("model.depth", "Did you mean model.num_hidden_layers"),
        ("model.n_ctx", "Did you mean model.training_length"),
        ("block_size", "Did you mean model.training_length, or attention_block_size"),
        ("training.lr", "Did you mean training.learning_rate"),
        ("model.zzz", "The keys are listed in"),
    ],
)
def test_a_hint_names_the_key_that_was_meant(key, hint):
    with pytest.raises(InputError, match=hint):
        load_recipe("tiny", {key: 1})


def test_a_checkpoints_rereading_gives_way_to_a_shorter_length(tmp_path):
    tiny_model(training_length=64, reread_tokens=32).save_pretrained(tmp_path / "base")
    recipe = load_recipe("tune", {"start_from": str(tmp_path / "base"), "model.training_length": 16})
    today = model_config(recipe, tmp_path / "out")
    assert (today.attention_block_size, today.reread_tokens) == (8, 4)
    for run_format, expected in ((4, (8, 4)), (3, (32, 32))):
        config, _ = config_as_begun(recipe, tmp_path / "out", run_format, None)
        assert (config.attention_block_size, config.reread_tokens) == expected
