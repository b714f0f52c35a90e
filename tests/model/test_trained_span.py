"""A model from a plain Trainer script gets blocks that suit its rows, with no option."""

import json
import shutil

import datasets
import pytest
import reference
import torch
from helpers import SHAPE, TORCHRUN, WITHOUT_PACKAGE, assert_close, python, random_ids, sentences, weights_in
from safetensors.torch import load_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    DataCollatorForLanguageModeling,
    DataCollatorWithFlattening,
    LlamaConfig,
    LlamaForCausalLM,
    Trainer,
    TrainingArguments,
    set_seed,
)

from xpos_hf import XPosConfig, XPosForCausalLM


def new_model(**fields):
    set_seed(0)
    return XPosForCausalLM(XPosConfig(**SHAPE | fields))


def trainer_for(model, folder, lengths, collator=None, **settings):
    """One row a step, in the order given."""
    rows = [dict.fromkeys(("input_ids", "labels"), random_ids(n, seed=at).tolist()) for at, n in enumerate(lengths)]
    settings = {"per_device_train_batch_size": 1, "num_train_epochs": 1, "learning_rate": 1e-2} | settings
    args = TrainingArguments(folder, use_cpu=True, train_sampling_strategy="sequential", disable_tqdm=True, **settings)
    return Trainer(model, args, collator, rows)


def sizes(config):
    return config.training_length, config.attention_block_size, config.xpos_scale_base


def saved_sizes(folder):
    return sizes(AutoConfig.from_pretrained(folder))


def test_the_way_of_run_clm(tokenizer, tmp_path):
    AutoConfig.for_model("xpos").save_pretrained(tmp_path / "config")
    config = AutoConfig.from_pretrained(tmp_path / "config")
    config.update_from_string("hidden_size=32,intermediate_size=48,num_hidden_layers=2,num_attention_heads=4")
    config.update_from_string("vocab_size=16")
    model = AutoModelForCausalLM.from_config(config)
    model.resize_token_embeddings(len(tokenizer))

    def group_texts(batch):
        ids = [token for row in batch["input_ids"] for token in row]
        return {"input_ids": [ids[at : at + 32] for at in range(0, len(ids) - 31, 32)]}

    rows = datasets.Dataset.from_dict({"text": sentences(40)}).map(lambda batch: tokenizer(batch["text"]), batched=True)
    rows = rows.map(group_texts, batched=True, remove_columns=rows.column_names)
    args = TrainingArguments(tmp_path / "out", max_steps=30, learning_rate=1e-2, use_cpu=True, disable_tqdm=True)
    collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)
    trainer = Trainer(model, args, collator, rows, rows, processing_class=tokenizer)
    trainer.train()
    trainer.save_model()
    assert trainer.evaluate()["eval_loss"] < 4

    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert (*sizes(loaded.config), loaded.config.head_dim) == (32, 16, 512, 8)
    ids = tokenizer(sentences(1, words=100)[0], return_tensors="pt").input_ids
    assert_close(model(ids).logits[0], reference.logits(loaded, ids[0]))
    LlamaForCausalLM(LlamaConfig(**SHAPE | {"vocab_size": 300, "num_key_value_heads": 4})).load_state_dict(
        load_file(tmp_path / "out/model.safetensors")
    )


@pytest.mark.parametrize("use", ["generate", "score", "eval", "save"])
def test_every_use_of_the_trained_model_has_the_fitted_blocks(tmp_path, use):
    model, ids = new_model(), random_ids(1, 50)
    trainer_for(model, tmp_path, [9, 13, 6], save_strategy="no").train()
    uses = {
        "generate": lambda: model.generate(ids, max_new_tokens=2),
        "score": torch.no_grad()(lambda: model(ids)),
        "eval": model.eval,
        "save": lambda: model.save_pretrained(tmp_path),
    }
    uses[use]()
    assert sizes(model.config) == (13, 6, 512)


def test_fitting_on_the_way_does_not_change_the_training(tmp_path):
    for name, fields in {"fitted": {}, "chosen": {"attention_block_size": 512}}.items():
        trainer = trainer_for(new_model(**fields), tmp_path / name, [6, 21, 21, 8], save_steps=1)
        trainer.train()
        trainer.save_model()
    assert weights_in(tmp_path / "fitted").equal(weights_in(tmp_path / "chosen"))
    assert saved_sizes(tmp_path / "fitted/checkpoint-1") == (6, 3, 512)
    assert (saved_sizes(tmp_path / "fitted"), saved_sizes(tmp_path / "chosen")) == ((21, 10, 512), (1024, 512, 512))


@pytest.mark.parametrize("step", [1, 2, 4])
@pytest.mark.parametrize("start", ["afresh", "from the checkpoint"])
def test_a_resumed_run_ends_as_an_unbroken_one(tmp_path, step, start):
    lengths, checkpoint = [6, 20, 8, 8], tmp_path / f"unbroken/checkpoint-{step}"
    unbroken = trainer_for(new_model(), tmp_path / "unbroken", lengths, save_steps=1)
    unbroken.train()
    unbroken.save_model()
    model, report = XPosForCausalLM.from_pretrained(checkpoint, output_loading_info=True)
    assert not any(report.values())
    resumed = trainer_for(new_model() if start == "afresh" else model, tmp_path / "resumed", lengths)
    resumed.train(str(checkpoint))
    resumed.save_model()
    assert saved_sizes(tmp_path / "resumed") == (20, 10, 512)
    assert_close(weights_in(tmp_path / "resumed"), weights_in(tmp_path / "unbroken"))


@pytest.mark.parametrize(
    ("fields", "expected"),
    [({"training_length": 8}, (8, 4, 4)), ({"num_sink_tokens": 7}, (14, 7, 512)), ({"reread_tokens": 6}, (12, 6, 512))],
)
def test_blocks_never_grow_and_keep_room_for_what_is_pinned(tmp_path, fields, expected):
    trainer_for(new_model(**fields), tmp_path, [10]).train()
    assert saved_sizes(tmp_path / "checkpoint-1") == expected


def test_only_the_longest_document_of_a_flattened_batch_counts(tmp_path):
    trainer_for(new_model(), tmp_path, [8, 12, 6], DataCollatorWithFlattening(), per_device_train_batch_size=3).train()
    assert saved_sizes(tmp_path / "checkpoint-1") == (12, 6, 512)


def test_padding_and_a_pass_without_a_gradient_do_not_count():
    model, ids = new_model(), random_ids(1, 40)
    model(ids)
    assert sizes(model.eval().config) == (1024, 512, 512)
    model.train()(ids, attention_mask=torch.arange(40)[None] < 10, labels=ids).loss.backward()
    assert sizes(model.eval().config) == (10, 5, 512)


def test_a_compiled_model_notes_its_rows_in_one_graph():
    model, ids = new_model(), random_ids(2, 10)
    torch.compiler.reset()
    torch.compile(model, fullgraph=True, backend="aot_eager")(ids, labels=ids, use_cache=False).loss.backward()
    assert sizes(model.eval().config) == (10, 5, 512)


def test_tuning_a_loaded_model_on_short_rows_keeps_its_blocks(tmp_path):
    trainer_for(new_model(), tmp_path, [40]).train()
    trainer_for(XPosForCausalLM.from_pretrained(tmp_path / "checkpoint-1"), tmp_path / "tuned", [6]).train()
    assert saved_sizes(tmp_path / "tuned/checkpoint-1") == (40, 20, 512)


def test_the_scale_base_follows_the_length_only_until_it_is_trained():
    model, ids = new_model(), random_ids(1, 16)
    model.config.training_length = 16
    assert sizes(model.config) == (16, 8, 8)
    model(ids, labels=ids).loss.backward()
    model.config.training_length = 12
    assert sizes(model.config) == (12, 6, 8)


SCRIPT = """
import torch
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainingArguments

config = AutoConfig.from_pretrained("config", trust_remote_code=True)
config.update_from_string("training_length=128")
model = AutoModelForCausalLM.from_config(config, trust_remote_code=True)
rows = [dict.fromkeys(("input_ids", "labels"), [1 + at] * 12) for at in range(8)]
args = TrainingArguments("out", use_cpu=True, per_device_train_batch_size=1, max_steps=4, save_steps=2)
trainer = Trainer(model, args, train_dataset=rows)
trainer.train(sys.argv[1] if sys.argv[1:] else None)
trainer.save_model()
assert model.eval().config.attention_block_size == 6
"""


@pytest.mark.slow
def test_from_a_config_folder_on_two_processes_without_the_package(tmp_path):
    XPosConfig(**SHAPE).save_pretrained(tmp_path / "config")
    (tmp_path / "script.py").write_text(WITHOUT_PACKAGE + SCRIPT)
    options = {"cwd": tmp_path, "env": {"HF_HOME": str(tmp_path / "home")}}
    python("script.py", **options)
    shutil.rmtree(tmp_path / "out")
    for resume in ([], ["out/checkpoint-2"]):
        python(*TORCHRUN, "script.py", *resume, **options)
        saved = json.loads((tmp_path / "out/config.json").read_text())
        assert (saved["training_length"], saved["attention_block_size"], saved["xpos_scale_base"]) == (12, 6, 64)


def test_models_that_share_a_config_each_fit_their_own_rows():
    config, models = XPosConfig(**SHAPE), []
    for length in (10, 40):
        models.append(model := AutoModelForCausalLM.from_config(config))
        model(ids := random_ids(1, length), labels=ids).loss.backward()
        assert sizes(model.eval().config) == (length, length // 2, 512)
    assert sizes(models[0].eval().config) == (10, 5, 512)


def test_a_checkpoints_config_and_weights_make_a_loaded_model(tmp_path):
    trainer = trainer_for(new_model(), tmp_path, [40])
    trainer.train()
    trainer.save_model()
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path))
    model.load_state_dict(load_file(tmp_path / "model.safetensors"))
    trainer_for(model, tmp_path / "tuned", [6]).train()
    assert saved_sizes(tmp_path / "tuned/checkpoint-1") == (40, 20, 512)
