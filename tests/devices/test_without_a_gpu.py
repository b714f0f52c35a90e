"""What matters on a GPU, and shows on a CPU or on `meta` too."""

from unittest import mock

import pytest
import torch
from helpers import KernelLog, assert_close, quick, random_ids, tiny_model, varlen_stand_in
from torch.utils.flop_counter import FlopCounterMode
from transformers.generation import utils as generation

from xpos_hf import XPosCache
from xpos_hf.data import collate_rows
from xpos_hf.errors import InputError
from xpos_hf.training import setting_up, train

KINDS = [{"num_sink_tokens": 1}, {"position_embedding_type": "alibi"}, {"lookback_keys": 2}]
KINDS += [{"retention_layers": [0]}, {"blockwise": False}]


@pytest.mark.parametrize("fields", KINDS)
@pytest.mark.parametrize("width", [6, 30])
def test_a_pass_on_meta_gives_shapes_and_flops(fields, width):
    model, ids = tiny_model(**fields).to("meta"), random_ids(2, width).to("meta")
    with FlopCounterMode(display=False) as counter:
        model(ids, torch.ones_like(ids), labels=ids, chunked_loss=True).loss.backward()
    assert counter.get_total_flops() > 6 * ids.numel() * model.num_parameters(exclude_embeddings=True)
    assert all(weight.grad.is_meta for weight in model.parameters())
    with torch.no_grad():
        output = model(inputs_embeds=model.model.embed_tokens(ids), logits_to_keep=1)
        step = model(ids[:, :1], cache=output.cache).logits
    assert output.logits.shape == step.shape == (2, 1, 50)
    assert step.is_meta


@pytest.mark.parametrize("mixed", [False, True])
def test_a_compiled_training_step_takes_no_constants_that_it_must_convert(mixed):
    torch.compiler.reset()
    model, ids, inputs = tiny_model().train(), random_ids(2, 8), []
    compiled = torch.compile(model, fullgraph=True, backend=lambda graph, given: inputs.append(given) or graph)
    with torch.autocast("cpu", torch.bfloat16, enabled=mixed):
        losses = [each(ids, labels=ids, use_cache=False).loss for each in (compiled, compiled, model)]
    assert len(inputs) == 1
    assert torch.float64 not in {tensor.dtype for tensor in inputs[0] if isinstance(tensor, torch.Tensor)}
    assert_close(losses[0], losses[2])


@pytest.mark.skipif(not hasattr(generation, "DeferredStopCheck"), reason="It came with a later Transformers.")
@pytest.mark.parametrize("fields", KINDS[:3])
@pytest.mark.parametrize("stop", range(9, 14))
def test_the_loop_that_crops_at_every_step_writes_in_place_and_takes_its_last_token_back(monkeypatch, fields, stop):
    """It is Transformers' loop on MPS, which learns of a stop one step late."""
    model, ids, results = tiny_model(**fields), random_ids(1, 30), []
    for is_deferred in (False, True):
        monkeypatch.setattr(generation.DeferredStopCheck, "is_supported", lambda *_, x=is_deferred, **__: x)
        monkeypatch.setattr(torch, "Event", mock.Mock())
        stopping = [lambda tokens, _: torch.tensor([tokens.shape[1] >= 30 + stop])]
        with KernelLog() as log:
            tokens = model.generate(
                ids, cache=(cache := XPosCache(model.config)), stopping_criteria=stopping, max_new_tokens=99
            )
        with torch.no_grad():
            results.append((log.total, tokens, model(tokens[:, -1:], cache=cache).logits))
    (usual, *expected), (deferred, *actual) = results
    torch.testing.assert_close(actual, expected)
    assert deferred < 1.12 * usual


def test_a_rows_filler_is_one_sequence_and_changes_no_loss():
    real = {"input_ids": random_ids(20).tolist(), "position_ids": [*range(12), *range(8)]}
    rows = [real, {name: x[:12] + [0] * 8 for name, x in real.items()}, dict.fromkeys(real, [0] * 20)]
    with varlen_stand_in() as kernel:
        model = tiny_model(attn_implementation="xpos_varlen", training_length=32)
        loss = model(**collate_rows(rows)).loss
    assert kernel.call_args.args[3].diff().tolist() == [12, 8, 12, 8, 20]
    alone = [
        tiny_model(training_length=32)(ids, labels=ids).loss for ids in torch.tensor([real["input_ids"]]).split(12, 1)
    ]
    assert_close(loss, (2 * 11 * alone[0] + 7 * alone[1]) / 29)


def test_a_run_asks_for_the_comparison_with_the_cpu_before_it_takes_its_folder(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(
        setting_up, "compare_with_cpu", compare := mock.Mock(side_effect=InputError("A kernel is at fault."))
    )
    with pytest.raises(InputError, match="at fault"):
        train(quick(training__bf16=True), corpus, tmp_path / "run")
    _, row, _, dtype = compare.call_args.args
    assert (len(row), dtype) == (32, torch.bfloat16)
    assert not (tmp_path / "run").exists()
