import dataclasses
from pathlib import Path

import pytest
import torch
from transformers import SchedulerType, TrainingArguments

from xpos_hf import XPosConfig, XPosForCausalLM
from xpos_hf.errors import InputError
from xpos_hf.training import load_recipe
from xpos_hf.training.recipe.arguments import training_arguments
from xpos_hf.training.recipe.schema import parse_settings, shipped_recipes


@pytest.mark.parametrize("name", shipped_recipes())
def test_shipped_recipes_work_and_survive_saving(name, tmp_path):
    recipe = load_recipe(name)
    assert training_arguments(recipe, tmp_path).max_steps == recipe.training["max_steps"]
    (tmp_path / "saved.yaml").write_text(recipe.to_yaml())
    assert load_recipe(tmp_path / "saved.yaml") == recipe
    with torch.device("meta"):
        millions = XPosForCausalLM(XPosConfig(**recipe.model)).num_parameters() / 1e6
    assert name != "small" or round(millions) == 124


def test_values_are_read_by_their_fields_type(tmp_path):
    text = "\ufeffTraining:\r\n  Learning_Rate: 3e-4\r\n  max_steps: 1e3\r\n  save_strategy:\u00a0No\r\n"
    text += "  run_name: 007\r\nmodel.blockwise: No\r\nlora:\r\ncard:\r\n  language: no\r\n"
    (tmp_path / "recipe.yaml").write_bytes(text.encode())
    settings = ["model.retention_layers=0,2", "model.rope_parameters={rope_theta: 5e5}", "card.notes=[a]: b # c"]
    recipe = load_recipe(tmp_path / "recipe.yaml", parse_settings([*settings, "training.report_to=none"]))
    expected = {"learning_rate": 3e-4, "max_steps": 1000, "save_strategy": "no", "run_name": "007", "report_to": "none"}
    assert recipe.training == expected
    assert recipe.model == {"blockwise": False, "retention_layers": [0, 2], "rope_parameters": {"rope_theta": 5e5}}
    assert (recipe.card.language, recipe.card.notes) == ("no", "[a]: b # c")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model:\n  hiden_size: 8", r"Did you mean model.hidden_size\?"),
        ("max_steps: 8", r"Did you mean training.max_steps\?"),
        ("training:\n  max_steps: 2.5", "must be a whole number"),
        ("training:\n  learning_rate: 0,001", "must be a number"),
        ("training:\n  seed: 1\n  seed: 2", "line 3 gives seed a second time"),
        ("training:\n\tseed: 1", "line 2.*spaces"),
        ("training:\n  hub_token: secret", "HF_TOKEN"),
        ("model:\n  retention_layers: [a]", "must be a list of whole numbers"),
        ("training:\n  bf16: 2", "must be true or false"),
        ("- a", "must be a mapping"),
        ("a: &a [*a]", "not valid YAML"),
    ],
)
def test_mistakes_are_named(tmp_path, text, message):
    (tmp_path / "recipe.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_recipe(tmp_path / "recipe.yaml")


def test_epochs_replace_a_recipes_steps():
    assert "max_steps" not in load_recipe("tiny", {"training.num_train_epochs": 2}).training


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("fsdp=true", True),
        ("fsdp=false", False),
        ("fsdp=full_shard auto_wrap", "full_shard auto_wrap"),
        ("fsdp=[full_shard]", ["full_shard"]),
        ("fsdp_config={version: 2, cpu_offload: no}", {"version": 2, "cpu_offload": False}),
        ("trackio_static_space_id=false", False),
        ("report_to=tensorboard, wandb", ["tensorboard", "wandb"]),
        ("label_names=[1, no]", ["1", "no"]),
        ("debug=[underflow_overflow]", ["underflow_overflow"]),
        ("data_seed=None", None),
        ("include_num_input_tokens_seen=non_padding", "non_padding"),
    ],
)
def test_settings_of_several_types(setting, expected):
    value = load_recipe("tiny", parse_settings([f"training.{setting}"])).training[setting.split("=")[0]]
    assert (value, type(value)) == (expected, type(expected))


def test_overrides_may_be_python_objects():
    given = {"data.tokenizer": None, "start_from": Path("a"), "training.lr_scheduler_type": SchedulerType.LINEAR}
    recipe = load_recipe("tiny", given | {"model.retention_layers": (0,)})
    assert (recipe.data.tokenizer, recipe.start_from, recipe.model["retention_layers"]) == (None, "a", [0])
    assert "lr_scheduler_type: linear" in recipe.to_yaml()


@pytest.mark.parametrize(("section", "owner"), [("training", TrainingArguments), ("model", XPosConfig)])
def test_every_field_takes_its_own_default_as_typed(section, owner):
    refused = {"output_dir", "resume_from_checkpoint", "hub_token", "save_only_model", "dtype"}
    refused |= {"trained_length", "attention_function", "custom_classes", "xpos_format"}  # The model writes these.
    for field in dataclasses.fields(owner):
        if field.init and field.name not in refused and field.default is not dataclasses.MISSING:
            default = getattr(field.default, "value", field.default)
            default = False if field.name == "include_num_input_tokens_seen" else default  # Trainer's "no".
            settings = parse_settings([f"{section}.{field.name}={'null' if default is None else default}"])
            assert getattr(load_recipe("tiny", settings), section)[field.name] == default
