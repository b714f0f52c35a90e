"""A saved folder holds the model's code, and no file of the user's is replaced by it."""

import ast
import shutil
import sys
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
import torch
from helpers import WITHOUT_PACKAGE, python, random_ids, tiny_model
from transformers import Trainer, TrainingArguments

import xpos_hf
from xpos_hf.model.saving import read_code

LOAD_SAVE_LOAD = """
import shutil, torch, transformers
from transformers import AutoModel, AutoModelForCausalLM, Trainer, TrainingArguments

ids, logits, states, generated, smoothed = torch.load("expected.pt")
torch.testing.assert_close(AutoModel.from_pretrained("a", trust_remote_code=True)(ids).last_hidden_state, states)
for task in ("SequenceClassification", "TokenClassification", "QuestionAnswering"):
    auto = getattr(transformers, f"AutoModelFor{task}")
    head = auto.from_pretrained("a", trust_remote_code=True)
    torch.testing.assert_close(head.model(ids).last_hidden_state, states)
    head.save_pretrained(task)
    torch.testing.assert_close(auto.from_pretrained(task, trust_remote_code=True)(ids)[0], head(ids)[0])

AutoModelForCausalLM.from_pretrained("a", trust_remote_code=True).save_pretrained("c")
shutil.rmtree("a")
model = AutoModelForCausalLM.from_pretrained("c", trust_remote_code=True)
torch.testing.assert_close(model(ids).logits, logits)
assert torch.equal(model.generate(ids, max_new_tokens=9), generated)
trainer = Trainer(model, TrainingArguments("out", label_smoothing_factor=0.1, use_cpu=True))
torch.testing.assert_close(trainer.compute_loss(model, {"input_ids": ids, "labels": ids}), smoothed)

del sys.modules["xpos_hf"]
import xpos_hf

assert not {"matplotlib", "xpos_hf.data", "xpos_hf.cli"} & sys.modules.keys()
assert torch.equal(model.generate(ids, max_new_tokens=9, cache=xpos_hf.XPosCache(model.config)), generated)
"""


@pytest.mark.slow
def test_a_saved_folder_works_and_saves_again_without_the_package(tmp_path):
    model, ids = tiny_model(retention_layers=[0], num_sink_tokens=2, tie_word_embeddings=True), random_ids(1, 21)
    (tmp_path / "a").mkdir()
    (tmp_path / "a/cache.py").write_text("raise SystemExit('This is not the model.')")
    model.save_pretrained(tmp_path / "a")
    logits = model(ids).logits
    smoothed = torch.nn.functional.cross_entropy(logits[0, :-1], ids[0, 1:], label_smoothing=0.1)
    expected = ids, logits, model.model(ids).last_hidden_state, model.generate(ids, max_new_tokens=9), smoothed
    torch.save(expected, tmp_path / "expected.pt")
    python("-c", WITHOUT_PACKAGE + LOAD_SAVE_LOAD, cwd=tmp_path, env={"HF_HOME": str(tmp_path / "home")})
    assert (tmp_path / "c" / "model.safetensors").is_file()


def imports_of(source):
    nodes = list(ast.walk(ast.parse(source)))
    imported = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    imported |= {node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.level == 0}
    return {name.split(".")[0] for name in imported} - sys.stdlib_module_names


def test_saved_code_is_the_models_folder_and_meets_transformers_in_few_files(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    imports = {file.stem: imports_of(file.read_text(encoding="utf-8")) for file in tmp_path.glob("*.py")}
    top = {file.stem for file in Path(xpos_hf.model.__file__).parent.glob("*.py")}
    assert not top & packages_distributions().keys()  # Python may be started in a model's folder.
    assert top - imports.keys() == {"__init__"}
    assert set().union(*imports.values()) == {"torch", "transformers", "safetensors"}
    assert {name for name in imports if "transformers" in imports[name]} == {"compat"}


@pytest.mark.parametrize("target", [".", "checkpoint-1"])
def test_a_users_files_stay(tmp_path, target):
    for name in ("layouts.py", "layouts_xpos.py", "cache.py"):
        (tmp_path / name).write_text("mine = True\n")
    tiny_model().save_pretrained(tmp_path / target)
    after_one_save = set(tmp_path.iterdir())
    tiny_model().save_pretrained(tmp_path / target)
    assert set(tmp_path.iterdir()) == after_one_save
    assert {(tmp_path / name).read_text() for name in ("layouts.py", "layouts_xpos.py", "cache.py")} == {
        "mine = True\n"
    }
    assert "mine = True\n" not in read_code(tmp_path / target).values()
    assert target == "." or len(after_one_save) == 4


def test_a_users_file_with_the_models_own_name_stops_the_save(tmp_path):
    (tmp_path / "modeling_xpos.py").write_text("mine = True\n")
    with pytest.raises(ValueError, match=r"would replace .*modeling_xpos\.py"):
        tiny_model().save_pretrained(tmp_path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine = True\n"]


def test_saving_over_a_released_checkpoint_replaces_its_code(tmp_path):
    shutil.unpack_archive(Path(__file__).parent / "../released/format-1.tar.xz", tmp_path, filter="data")
    for name in ("sinks", "fresh"):
        tiny_model().save_pretrained(tmp_path / name)
    assert read_code(tmp_path / "sinks") == read_code(tmp_path / "fresh")


def test_saving_over_the_last_release_leaves_none_of_its_modules(tmp_path):
    shutil.unpack_archive(Path(__file__).parent / "../released/model-722e8d4.tar.xz", tmp_path, filter="data")
    [old] = [file.parent for file in tmp_path.rglob("cpu_step.py")]
    (old / "notes.py").write_text("mine = True\n")
    for folder in (old, tmp_path / "fresh"):
        tiny_model().save_pretrained(folder)
    assert {file.stem for file in old.glob("*.py")} == {"notes", *read_code(tmp_path / "fresh")}


@pytest.mark.parametrize("mine", ["cache.py", "modeling_xpos.py", "configuration_xpos.py"])
def test_trainer_gets_the_code_where_it_pushes_from_but_never_over_a_users_file(tmp_path, mine):
    (tmp_path / mine).write_text(text := "class XPosModel(Mine): ...\nclass XPosConfig(Mine): ...\n")
    args = TrainingArguments(tmp_path, max_steps=2, save_steps=1, use_cpu=True)
    Trainer(tiny_model(), args, train_dataset=[{"input_ids": [1, 2], "labels": [1, 2]}] * 8).train()
    assert (tmp_path / mine).read_text() == text
    modules = len(read_code(tmp_path / "checkpoint-2"))
    assert len(list(tmp_path.glob("*.py"))) == (1 + modules if mine != "modeling_xpos.py" else 1)


def test_a_users_own_training_loop_gets_no_code_beside_its_checkpoints(tmp_path):
    tiny_model().save_pretrained(tmp_path / "checkpoint-1")
    tiny_model().save_pretrained(tmp_path / "best", state_dict=None)
    assert {entry.name for entry in tmp_path.iterdir()} == {"checkpoint-1", "best"}


FROM_A_CONFIG_SAVED_ALONE = """
from transformers import AutoConfig, AutoModelForCausalLM

AutoConfig.from_pretrained("model", trust_remote_code=True).save_pretrained("config")
config = AutoConfig.from_pretrained("config", trust_remote_code=True)
assert AutoModelForCausalLM.from_config(config, trust_remote_code=True).config.attention_block_size == 4
model = AutoModelForCausalLM.from_pretrained("model", subfolder="checkpoint", trust_remote_code=True)
assert model.config.attention_block_size == 3
"""


@pytest.mark.slow
def test_a_config_saved_alone_and_a_subfolder_load_without_the_package(tmp_path):
    tiny_model().save_pretrained(tmp_path / "model")
    tiny_model(attention_block_size=3).save_pretrained(tmp_path / "model/checkpoint")
    python("-c", WITHOUT_PACKAGE + FROM_A_CONFIG_SAVED_ALONE, cwd=tmp_path, env={"HF_HOME": str(tmp_path / "home")})
