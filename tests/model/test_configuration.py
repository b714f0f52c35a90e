import json

import pytest
import reference
import torch
from helpers import assert_close, chat_pair, random_ids, tiny_model
from transformers import AutoConfig, AutoModelForCausalLM

from xpos_hf import XPosConfig
from xpos_hf.chat import Conversation
from xpos_hf.training import load_recipe
from xpos_hf.training.models import model_config


def test_a_field_left_at_none_is_saved_so_and_reads_as_a_number(tmp_path):
    XPosConfig(training_length=64).save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "config.json").read_text())
    config = AutoConfig.from_pretrained(tmp_path)
    names = "attention_block_size", "xpos_scale_base", "head_dim"
    assert [(saved[name], getattr(config, name)) for name in names] == [(None, 32), (None, 32), (None, 64)]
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
        ({"layer_types": ["full_attention"] * 12}, "global_layers or retention_layers"),
        ({"n_ctx": 128}, "training_length"),
        ({"block_size": 128}, "training_length, or attention_block_size"),
        ({"depth": 2}, "num_hidden_layers"),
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


@pytest.mark.parametrize("route", ["string", "attribute", "override", "edited file"])
@pytest.mark.parametrize("chosen", [{}, {"attention_block_size": 512}, {"xpos_scale_base": 512}], ids=str)
def test_what_is_not_stated_follows_the_training_length(tmp_path, route, chosen):
    XPosConfig(**chosen).save_pretrained(tmp_path)
    file = tmp_path / "config.json"
    if route == "edited file":
        file.write_text(json.dumps(json.loads(file.read_text()) | {"training_length": 128}))
    config = AutoConfig.from_pretrained(tmp_path, **{"training_length": 128} if route == "override" else {})
    if route == "string":
        config.update_from_string("training_length=128")
    elif route == "attribute":
        config.training_length = 128
    expected = {"attention_block_size": 64, "xpos_scale_base": 64} | chosen
    assert {name: getattr(config, name) for name in expected} == expected


def test_a_block_size_that_is_set_or_edited_counts_as_chosen(tmp_path):
    config = XPosConfig()
    config.update_from_string("attention_block_size=512,training_length=128")
    assert config.attention_block_size == 512
    assert XPosConfig.from_dict(XPosConfig().to_dict() | {"attention_block_size": 100}).attention_block_size == 100


@pytest.mark.parametrize(("stored", "expected"), [(4, 32), (3, 3)])
def test_a_checkpoints_blocks_follow_and_its_decay_stays(tmp_path, stored, expected):
    tiny_model(attention_block_size=None if stored == 4 else stored).save_pretrained(tmp_path)
    config = XPosConfig.from_pretrained(tmp_path, training_length=64)
    assert (config.attention_block_size, config.xpos_scale_base) == (expected, 4)


def test_the_heads_follow_the_width_until_there_are_weights():
    config = XPosConfig(num_hidden_layers=1, vocab_size=8)
    config.update_from_string("hidden_size=64,num_attention_heads=4")
    assert (config.head_dim, config.num_key_value_heads) == (16, 4)
    built = AutoModelForCausalLM.from_config(config).config
    built.hidden_size = 32
    assert built.head_dim == 16


@pytest.mark.parametrize(
    ("override", "expected"),
    [({}, 512), ({"attention_block_size": 64}, 32), ({"lookback_keys": 4}, 0), ({"blockwise": False}, 0)],
)
def test_the_usual_rereading_gives_way_to_other_settings(override, expected):
    config = XPosConfig.from_dict(XPosConfig(training_length=8192, reread_tokens=None).to_dict(), **override)
    config.check_values()
    assert config.reread_tokens == expected


def test_no_field_is_suggested_for_a_name_that_is_like_none():
    with pytest.warns(UserWarning, match=r"keeps the setting zzz, but the built-in model does not use it\.$"):
        XPosConfig(zzz=1)
    with pytest.raises(ValueError, match=r"no setting n_embd\. The nearest known one is hidden_size"):
        XPosConfig().update_from_string("n_embd=64")


def test_a_setting_that_is_switched_off_and_on_is_as_before():
    config = XPosConfig(reread_tokens=None)
    before = config.to_dict()
    config.blockwise = False
    assert config.reread_tokens == 0
    config.blockwise = True
    assert (config.reread_tokens, config.to_dict()) == (256, before)


@pytest.mark.parametrize(("fields", "expected"), [({"reread_tokens": 0}, 0), ({}, 16)])
def test_a_conversation_rereads_unless_the_config_states_0(tokenizer, tmp_path, fields, expected):
    model, tokenizer = chat_pair(tokenizer, **fields)
    model.save_pretrained(tmp_path)
    for each in (model, AutoModelForCausalLM.from_pretrained(tmp_path)):
        assert Conversation(each, tokenizer).reread_tokens == expected


@pytest.mark.parametrize("route", ["rope_parameters", "rope_scaling", "edited file", "recipe"])
def test_adding_yarn_keeps_theta(tmp_path, route):
    yarn = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 8}
    tiny_model(rope_theta=1e6).save_pretrained(tmp_path)
    file = tmp_path / "config.json"
    if route == "edited file":
        file.write_text(json.dumps(json.loads(file.read_text()) | {"rope_scaling": yarn}))
    overrides = {route: yarn} if route.startswith("rope") else {}
    config = AutoModelForCausalLM.from_pretrained(tmp_path, **overrides).config
    if route == "recipe":
        recipe = load_recipe("tune", {"start_from": str(tmp_path), "model.rope_parameters": yarn})
        config = model_config(recipe, tmp_path / "run")
    config.save_pretrained(tmp_path / "again")
    assert json.loads((tmp_path / "again/config.json").read_text())["rope_parameters"] == yarn | {"rope_theta": 1e6}


def test_no_token_ids_are_assumed():
    settings = AutoModelForCausalLM.from_config(XPosConfig(vocab_size=8, num_hidden_layers=1)).generation_config
    assert (settings.bos_token_id, settings.eos_token_id, settings.pad_token_id) == (None, None, None)
