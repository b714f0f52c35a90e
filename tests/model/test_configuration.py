import json

import pytest
import reference
import torch
from helpers import assert_close, random_ids, tiny_model
from transformers import AutoConfig, AutoModelForCausalLM

from xpos_hf import XPosConfig


def test_derived_defaults_are_saved(tmp_path):
    XPosConfig(training_length=64).save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "config.json").read_text())
    assert (saved["attention_block_size"], saved["xpos_scale_base"], saved["head_dim"]) == (32, 32, 64)
    assert saved["rope_parameters"] == {"rope_type": "default", "rope_theta": 10000.0}
    assert isinstance(AutoConfig.from_pretrained(tmp_path), XPosConfig)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"head_dim": 7}, "head_dim must be even"),
        ({"hidden_size": 36}, "head_dim must be even"),
        ({"hidden_size": 50}, "hidden_size must be a multiple"),
        ({"xpos_gamma": 0}, "xpos_gamma must be a number above 0"),
        ({"xpos_gamma": float("nan")}, "xpos_gamma"),
        ({"xpos_scale_base": -1}, "xpos_scale_base"),
        ({"xpos_scale_base": 1}, "xpos_scale_base must be at least 14"),
        ({"position_embedding_type": "learned"}, "position_embedding_type must be one of 'xpos', 'rope', 'alibi'"),
        ({"attention_block_size": 0}, "attention_block_size must be an integer of at least 1"),
        ({"attention_block_size": 2.5}, "attention_block_size"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"num_key_value_heads": 5}, "num_key_value_heads must be a divisor"),
        ({"num_sink_tokens": 513}, "num_sink_tokens must be from 0 to"),
        ({"blockwise": "false"}, "blockwise must be True or False"),
        ({"retention_layers": [12]}, "retention_layers must be a list of layer indices from 0 to 11"),
        ({"retention_layers": [-1]}, "retention_layers"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type.*'linear', 'llama3', 'yarn'"),
        ({"rope_scaling": {"type": "longrope"}}, "rope_type"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 2.0}}, "original_max_position_embeddings"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
    ],
)
def test_a_config_that_cannot_work_is_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        XPosConfig(**fields)


def test_overrides_change_the_mask_but_not_the_decay_and_are_checked(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    ids = random_ids(21)
    for override in ({"blockwise": False}, {"attention_block_size": 6}):
        loaded = AutoModelForCausalLM.from_pretrained(tmp_path, **override)
        assert_close(loaded(ids[None]).logits[0], reference.logits(tiny_model(**override, xpos_scale_base=4), ids))
    with pytest.raises(ValueError, match="attention_block_size"):
        AutoModelForCausalLM.from_pretrained(tmp_path, attention_block_size=0)


def test_a_change_to_a_built_models_config_takes_effect():
    model, ids = tiny_model(), random_ids(21)
    model(ids[None])
    model.config.attention_block_size, model.config.xpos_gamma = 7, 0.2
    assert_close(model(ids[None]).logits[0], reference.logits(model, ids))


def test_a_decay_too_steep_for_fp16_is_refused_there_only():
    model, ids = tiny_model(xpos_scale_base=0.5), random_ids(1, 9)
    assert model(ids).logits.isfinite().all()
    with pytest.raises(ValueError, match="xpos_scale_base"), torch.autocast("cpu", torch.float16):
        model(ids)
    with pytest.raises(ValueError, match="xpos_scale_base"):
        model.half()(ids)


@pytest.mark.parametrize(
    ("fields", "nearest"),
    [
        ({"attention_blocksize": 2}, "attention_block_size"),
        ({"sliding_window": 8}, "attention_block_size"),
        ({"layer_types": ["full_attention"] * 12}, "retention_layers"),
        ({"num_sinks": 2}, "num_sink_tokens"),
        ({"rope_parameters": {"theta": 5.0}}, "rope_theta"),
    ],
)
def test_a_setting_that_would_vanish_names_the_nearest_field(fields, nearest):
    with pytest.warns(UserWarning, match=f"nearest known one is {nearest}"):
        XPosConfig(**fields)


@pytest.mark.filterwarnings("error")
def test_settings_that_any_model_takes_get_no_warning(tmp_path):
    general = {"num_labels": 3, "problem_type": "regression", "output_hidden_states": True, "classifier_dropout": 0.2}
    tiny_model(**general, sep_token_id=3, loss_type="ForCausalLM", rope_theta=50.0, dtype="float32").save_pretrained(
        tmp_path
    )
    assert AutoModelForCausalLM.from_pretrained(tmp_path).config.num_labels == 3
