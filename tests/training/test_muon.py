import copy

import pytest
import torch
from helpers import TORCHRUN, assert_close, error, python, quick, random_ids, tiny_model, weights_in
from transformers import AutoModelForCausalLM, TrainingArguments

from xpos_hf.errors import InputError
from xpos_hf.training import load_recipe, muon, train

SETTINGS = {"learning_rate": 0.02, "weight_decay": 0.3, "adam_beta2": 0.9, "optim_args": "momentum=0.8"}


def optimizer_for(model, optim="adamw_torch_fused"):
    return muon.MuonFactory()(model, TrainingArguments("unused", use_cpu=True, optim=optim, **SETTINGS))


@pytest.mark.parametrize("optim", ["adamw_torch", "adamw_torch_fused"])
@pytest.mark.parametrize("most_stacked", [1, 2**24])
def test_steps_are_those_of_torchs_muon_and_adamw(monkeypatch, optim, most_stacked):
    monkeypatch.setattr(muon, "_MOST_STACKED", most_stacked)
    start = tiny_model(attention_bias=True, qk_norm=True, retention_layers=[1])
    ours, theirs = copy.deepcopy(start), dict(copy.deepcopy(start).named_parameters())
    matrices = [weight for name, weight in theirs.items() if name.endswith("proj.weight")]
    tables = {"params": [theirs["model.embed_tokens.weight"], theirs["lm_head.weight"]], "weight_decay": 0.3}
    vectors = {"params": [weight for weight in theirs.values() if weight.ndim == 1], "weight_decay": 0}
    optimizers = [
        optimizer_for(ours, optim),
        torch.optim.Muon(matrices, 0.02, weight_decay=0.3, momentum=0.8, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([tables, vectors], 0.02, betas=(0.9, 0.9)),
    ]
    generator = torch.Generator().manual_seed(0)
    for _ in range(3):
        for name, weight in ours.named_parameters():
            weight.grad = torch.randn(weight.shape, generator=generator)
            theirs[name].grad = weight.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    for name, before in start.named_parameters():  # torch multiplies in bf16.
        tolerance = 0.05 if name.endswith("proj.weight") else 1e-5
        assert error(ours.get_parameter(name) - before, theirs[name] - before) < tolerance, name


@pytest.mark.parametrize("shape", [(3, 16, 48), (3, 48, 16)])
def test_an_update_keeps_the_directions_and_evens_out_their_sizes(shape):
    matrices = (
        torch.randn(shape, generator=torch.Generator().manual_seed(0)) * torch.tensor([1e-4, 1, 1e4])[:, None, None]
    )
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    inner = left.mT @ muon.orthogonalize(matrices) @ right.mT
    sizes = inner.diagonal(dim1=1, dim2=2)
    assert 0.65 < sizes.min() < sizes.max() < 1.2
    assert_close(inner, sizes.diag_embed(), 1e-3)
    assert not muon.orthogonalize(torch.zeros(shape)).any()


def test_a_step_that_overflows_in_fp16_is_skipped():
    model, scaler, ids = tiny_model(), torch.amp.GradScaler("cpu"), random_ids(2, 9)
    before, optimizer = copy.deepcopy(model.state_dict()), optimizer_for(model)
    scaler.scale(model(ids, labels=ids).loss * torch.inf).backward()
    scaler.step(optimizer)
    assert all(torch.equal(weight, before[name]) for name, weight in model.state_dict().items())


def test_a_run_uses_it_on_the_layers_matrices(trained):
    groups = torch.load(trained / "checkpoint-20/optimizer.pt")["param_groups"]
    assert [(len(group["params"]), group.get("momentum")) for group in groups] == [(14, 0.8), (1, None), (9, None)]


def test_it_tunes_an_adapter_and_a_checkpoint_without_the_recipes_norms(corpus, tmp_path):
    train(quick(model__qk_norm=False, training__max_steps=1), corpus, tmp_path / "base")
    train(quick(start_from=tmp_path / "base", lora__rank=2, training__max_steps=3), corpus, tmp_path / "tuned")
    assert 0 < (weights_in(tmp_path / "tuned") - weights_in(tmp_path / "base")).abs().max() < 0.1


@pytest.mark.parametrize("given", ["momentum=1", "nesterov=0", "0.9"])
def test_wrong_arguments_are_named(corpus, tmp_path, given):
    with pytest.raises(InputError, match=r"such as momentum=0\.9"):
        train(quick(training__optim_args=given), corpus, tmp_path)


@pytest.mark.parametrize(
    "overrides",
    [{"optim": "adamw_torch"}, {"deepspeed": "zero.json"}, {"fsdp": True, "fsdp_config": {"version": 1}}],
)
def test_where_muon_cannot_run_a_shipped_recipe_has_adamws_settings(overrides):
    overrides = {f"training.{name}": value for name, value in overrides.items()}
    recipe = load_recipe("medium", overrides)
    assert (recipe.training["learning_rate"], recipe.training["lr_scheduler_type"]) == (3e-4, "cosine")
    assert recipe.training.get("optim") != "muon"
    assert load_recipe("medium", overrides | {"training.learning_rate": 1}).training["learning_rate"] == 1


SHARDED_STEPS = """
from unittest import mock
import torch, xpos_hf
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from transformers import TrainingArguments
from xpos_hf.training import muon
from xpos_hf.support.processes import pause_at_exit

done, stock = [], muon._orthogonalize_sharded
def counted(stack, whole=muon.orthogonalize):
    with mock.patch.object(muon, "orthogonalize", side_effect=whole) as calls:
        result = stock(stack)
    done.append(len(calls.call_args_list[0].args[0]))
    return result
muon._orthogonalize_sharded = counted

args = TrainingArguments("unused", use_cpu=True, optim="adamw_torch_fused", **SETTINGS)
rank, mesh = torch.distributed.get_rank(), torch.distributed.init_device_mesh("cpu", (2,))
state, whole = None, StateDictOptions(full_state_dict=True)
for ids in torch.load("ids.pt"):  # Each step resumes from the one before.
    model = xpos_hf.XPosForCausalLM.from_pretrained("before").train()
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    optimizer = muon.MuonFactory()(model, args)
    if state:
        set_state_dict(model, optimizer, model_state_dict=state[0], optim_state_dict=state[1], options=whole)
    model(ids[rank, None], labels=ids[rank, None], chunked_loss=True).loss.backward()
    done.clear()
    optimizer.step()
    print(f"{sum(done)} matrices", flush=True)
    state = get_state_dict(model, optimizer, options=whole)
model.save_pretrained("after", state_dict=state[0], is_main_process=rank == 0)
pause_at_exit()
torch.distributed.barrier()
torch.distributed.destroy_process_group()
"""


@pytest.mark.slow
def test_a_sharded_model_takes_the_same_steps_and_resumes(tmp_path):
    model, batches = tiny_model(intermediate_size=47, tie_word_embeddings=True).train(), random_ids(2, 2, 41)
    model.save_pretrained(tmp_path / "before")
    torch.save(batches, tmp_path / "ids.pt")
    (tmp_path / "steps.py").write_text(f"SETTINGS = {SETTINGS}" + SHARDED_STEPS)
    assert python(*TORCHRUN, "steps.py", cwd=tmp_path).stdout.count("7 matrices") == 4  # Of 14, on each in each step.
    optimizer = optimizer_for(model)
    for ids in batches:
        optimizer.zero_grad()
        model(ids, labels=ids).loss.backward()
        optimizer.step()
    for name, weight in AutoModelForCausalLM.from_pretrained(tmp_path / "after").named_parameters():
        assert_close(weight, model.get_parameter(name))
