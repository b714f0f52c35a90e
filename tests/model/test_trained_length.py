"""The longest sequence that a model was trained on sets its default block size, and travels with its weights."""

import copy
import json
import shutil

import datasets
import pytest
import reference
import torch
import torch.distributed.checkpoint as dcp
from accelerate import Accelerator, init_empty_weights, load_checkpoint_and_dispatch
from helpers import (
    SHAPE,
    TORCHRUN,
    WITHOUT_PACKAGE,
    assert_close,
    enlarge,
    llama_twin,
    llama_weights,
    python,
    random_ids,
    sentences,
    weights_in,
)
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, load_model, save_model
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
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


def train_on(length, model):
    ids = random_ids(1, length)
    model.train()(input_ids=ids, labels=ids).loss.backward()
    return model.eval()


def trainer_for(model, folder, lengths, collator=None, **settings):
    """One row a step, in the order given."""
    rows = [dict.fromkeys(("input_ids", "labels"), random_ids(n, seed=at).tolist()) for at, n in enumerate(lengths)]
    settings = {"per_device_train_batch_size": 1, "num_train_epochs": 1, "learning_rate": 1e-2} | settings
    args = TrainingArguments(folder, use_cpu=True, train_sampling_strategy="sequential", disable_tqdm=True, **settings)
    return Trainer(model, args, collator, rows)


def sizes(config):
    return config.attention_span, config.attention_block_size, config.xpos_scale_base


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
    assert (loaded.config.bos_token_id, loaded.config.eos_token_id) == (tokenizer.bos_token_id, tokenizer.eos_token_id)
    llama = LlamaForCausalLM(LlamaConfig(**SHAPE | {"vocab_size": 300, "num_key_value_heads": 4}))
    report = llama.load_state_dict(load_file(tmp_path / "out/model.safetensors"), strict=False)
    assert (report.missing_keys, report.unexpected_keys) == ([], ["model.trained_length.tokens"])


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


def test_the_scale_base_is_fixed_when_the_model_is_built():
    model = new_model(training_length=16)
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
        assert (saved["training_length"], saved["trained_length"], saved["xpos_scale_base"]) == (128, 12, 64)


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


def loaded_with(state_dict, **options):
    model = new_model()
    model.load_state_dict(state_dict, **options)
    return model


def by_torch_save(model, folder):
    torch.save(model.state_dict(), folder / "weights.pt")
    return loaded_with(torch.load(folder / "weights.pt"))


def by_pickle(model, folder):
    torch.save(model, folder / "model.pt")
    return torch.load(folder / "model.pt", weights_only=False)


def by_safetensors(model, folder):
    save_model(model, folder / "weights.safetensors")
    load_model(other := new_model(), folder / "weights.safetensors")
    return other


def by_assigning_to_an_empty_model(model, folder):
    with torch.device("meta"):
        other = new_model()
    other.load_state_dict(model.state_dict(), assign=True)
    return other


def by_accelerates_state(model, folder):
    saving = Accelerator(cpu=True)
    saving.prepare(model)
    saving.save_state(folder)
    loading = Accelerator(cpu=True)
    other = loading.prepare(new_model())
    loading.load_state(folder)
    return other


def by_accelerates_dispatch(model, folder):
    model.save_pretrained(folder, max_shard_size="10KB")
    with init_empty_weights():
        other = new_model()
    return load_checkpoint_and_dispatch(other, str(folder), {"": "cpu"})


def by_shards(model, folder):
    model.save_pretrained(folder, max_shard_size="10KB")
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64).float()


def by_offloading(model, folder):
    model.save_pretrained(folder)
    places = {"model.embed_tokens": "cpu", "model.layers": "disk", "model.norm": "cpu", "lm_head": "cpu"}
    return AutoModelForCausalLM.from_pretrained(folder, device_map=places, offload_folder=folder / "offloaded")


def by_from_pretrained_with_a_new_config(model, folder):
    return XPosForCausalLM.from_pretrained(None, config=XPosConfig(**SHAPE), state_dict=model.state_dict())


def by_a_distributed_checkpoint(model, folder):
    dcp.save(model.state_dict(), checkpoint_id=folder)
    other = new_model()
    dcp.load(other.state_dict(), checkpoint_id=folder)
    return other


def by_another_heads_decoder(model, folder):
    model.save_pretrained(folder)
    other = new_model()
    other.lm_head = model.lm_head
    other.model.load_state_dict(AutoModelForSequenceClassification.from_pretrained(folder).model.state_dict())
    return other


def by_averaging_state_dicts(model, folder):
    return loaded_with({name: sum([weight / 7] * 7) for name, weight in model.state_dict().items()})


def by_a_moving_average(model, folder):
    averaged = AveragedModel(new_model(), multi_avg_fn=get_ema_multi_avg_fn(0.999))
    for _ in range(3):
        averaged.update_parameters(model)
    return averaged.module


def by_compiled_models(model, folder):
    other = new_model()
    torch.compile(other).load_state_dict(torch.compile(model).state_dict())
    return other


def by_deepcopy(model, folder):
    return copy.deepcopy(model)


ROUTES = [route for name, route in globals().items() if name.startswith("by_")]


@pytest.mark.parametrize("route", ROUTES)
def test_every_way_of_copying_weights_gives_the_same_model(tmp_path, route):
    model = train_on(30, enlarge(new_model()))
    other = route(model, tmp_path)
    ids = random_ids(70)
    with torch.no_grad():
        assert_close(other(ids[None]).logits[0], reference.logits(model, ids))
    assert sizes(other.config) == sizes(model.config) == (30, 15, 512)


def test_16_bits_do_not_round_it():
    assert sizes(train_on(515, new_model()).bfloat16().eval().config) == (515, 257, 512)


def test_a_compiled_model_follows_weights_that_are_loaded_later():
    trained, model = train_on(10, enlarge(new_model())), new_model().eval()
    ids = random_ids(1, 30)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        compiled(ids, use_cache=False)
        model.load_state_dict(trained.state_dict())
        assert_close(compiled(ids, use_cache=False).logits, trained(ids).logits)


@pytest.mark.parametrize("source", ["trained", "llama"])
def test_weights_that_arrive_in_a_state_dict_are_not_taken_for_new_ones(source):
    trained = train_on(200, new_model(training_length=200))
    model = new_model(training_length=200)
    model.load_state_dict((trained if source == "trained" else llama_twin(trained)).state_dict())
    assert sizes(train_on(10, model).config) == (200, 100, 100)


def test_a_stated_block_size_has_no_buffer_and_takes_weights_with_one():
    model = new_model(attention_block_size=100)
    assert model.state_dict().keys() == llama_weights(model).keys()
    model.load_state_dict(train_on(30, new_model()).state_dict())
    assert train_on(10, model).config.attention_block_size == 100


@pytest.mark.parametrize("smoke_step", [False, True])
def test_a_saved_model_goes_on_to_longer_sequences(tmp_path, smoke_step):
    model = new_model(training_length=256)
    (train_on(8, model) if smoke_step else model).save_pretrained(tmp_path)
    assert sizes(train_on(200, AutoModelForCausalLM.from_pretrained(tmp_path)).config) == (200, 100, 128)


def test_a_student_leaves_its_teacher_alone(tmp_path):
    teacher = new_model(training_length=256)
    student = train_on(16, AutoModelForCausalLM.from_config(teacher.config))
    teacher.save_pretrained(tmp_path)
    assert (sizes(student.config), saved_sizes(tmp_path)) == ((16, 8, 128), (256, 128, 128))
    train_on(200, teacher)
    assert sizes(train_on(16, XPosForCausalLM(teacher.config)).config) == (16, 8, 128)
    assert sizes(teacher.config) == (200, 100, 128)


def test_an_adapter_trained_on_longer_sequences_reloads_as_it_was(tmp_path):
    base = train_on(10, enlarge(new_model()))
    tuned = train_on(40, get_peft_model(copy.deepcopy(base), LoraConfig(init_lora_weights=False)))
    tuned.save_pretrained(tmp_path)
    ids = random_ids(1, 50)
    assert torch.equal(PeftModel.from_pretrained(base, tmp_path)(ids).logits, tuned(ids).logits)


SHARDED = """
import json, sys, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from xpos_hf import XPosConfig, XPosForCausalLM
from xpos_hf.support.processes import pause_at_exit

def new_model(sharded=True):
    model = XPosForCausalLM(XPosConfig(**json.loads(sys.argv[1])))
    for module in (*model.model.layers, model) if sharded else ():
        fully_shard(module, mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16))
    return model

dist.init_process_group("gloo")
model, ids = new_model(), torch.arange(30)[None]
model(ids, labels=ids).loss.backward()
dcp.save(get_model_state_dict(model), checkpoint_id="shards")
whole = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))

resumed, gathered, broadcast = new_model(), new_model(sharded=False), new_model()
dcp.load(weights := get_model_state_dict(resumed), checkpoint_id="shards")
set_model_state_dict(resumed, weights)
gathered.load_state_dict(whole)
options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
set_model_state_dict(broadcast, {} if dist.get_rank() else dict(whole), options=options)
for other in (model, resumed, gathered, broadcast):
    other(ids[:, :6], labels=ids[:, :6]).loss.backward()
    assert other.eval().config.attention_block_size == 15
pause_at_exit()
"""


@pytest.mark.slow
def test_fsdp_2_carries_it_in_sharded_and_whole_checkpoints(tmp_path):
    (tmp_path / "script.py").write_text(SHARDED)
    python(*TORCHRUN, "script.py", json.dumps(SHAPE), cwd=tmp_path)
    assert len(list((tmp_path / "shards").glob("*.distcp"))) == 2
