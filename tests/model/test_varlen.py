"""The mask-free back end, on a stand-in for its kernel. tests/test_gpu.py runs the real one."""

import pytest
import reference
import torch
from flash_on_cpu import flash_on_cpu
from helpers import KernelLog, error, left_padded, quick, random_ids, tiny_model, varlen_stand_in

from xpos_hf.errors import InputError
from xpos_hf.model import layout_choice
from xpos_hf.training import train


def varlen_model(**fields):
    return tiny_model(attn_implementation="xpos_varlen", **fields)


@pytest.fixture
def kernel():
    with varlen_stand_in() as stand_in:
        yield stand_in


@pytest.mark.parametrize(
    "fields", [{}, {"num_sink_tokens": 2, "position_embedding_type": "rope"}, {"retention_layers": [0]}]
)
def test_logits_and_gradients_match_the_reference(kernel, fields):
    for length in (2, 8, 9, 21):
        reference.assert_matches(varlen_model(**fields), random_ids(length))
    reference.assert_matches(varlen_model(**fields), random_ids(30), torch.arange(30) % 13)
    assert kernel.called


def test_the_sequences_of_a_padded_row_and_a_packed_one(kernel):
    ids, mask = left_padded([random_ids(5), random_ids(14)])
    positions = torch.tensor([[0] * 9 + [0, 1, 0, 1, 2], list(range(14))])
    varlen_model(num_sink_tokens=1)(ids, attention_mask=mask, position_ids=positions)
    query, key, _, query_bounds, key_bounds, *_ = kernel.call_args.args
    assert query_bounds.diff().tolist() == [2, 3, 8, 4, 2]
    assert key_bounds.diff().tolist() == [2, 3, 8, 1 + 4 + 4, 1 + 4 + 2]
    assert (query.shape[1], key.shape[1]) == (4, 2)


def test_packed_rows_of_training_need_no_mask_and_no_gather(kernel):
    model, ids = varlen_model(training_length=512), random_ids(2, 512)
    kernel.side_effect = lambda query, *_, **options: query
    with KernelLog() as log:
        model(ids, position_ids=torch.arange(512) % 300, use_cache=False)
    assert log.largest < 512 * 512
    assert not {"aten.index_select.default", "aten.index_copy.default"} & log.names


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("mixed", [True, False])
@torch.no_grad()
def test_in_16_bits_it_is_as_precise_as_the_default(kernel, dtype, mixed):
    ids, errors = random_ids(4, 24), []
    expected = torch.stack([reference.logits(tiny_model(), row) for row in ids])
    for model in (varlen_model(), tiny_model()):
        with torch.autocast("cpu", dtype, enabled=mixed):
            errors.append(((model if mixed else model.to(dtype))(ids).logits - expected).square().mean().sqrt())
    assert errors[0] < 1.3 * errors[1]
    assert kernel.call_args.args[0].dtype == dtype


@pytest.mark.parametrize("fields", [{}, {"lookback_keys": 2}])
def test_generating_gives_the_defaults_tokens(kernel, fields):
    ids, mask = left_padded([random_ids(70), random_ids(11)])
    options = {"attention_mask": mask, "max_new_tokens": 9, "pad_token_id": 0, "prefill_chunk_size": 8}
    assert torch.equal(varlen_model(**fields).generate(ids, **options), tiny_model(**fields).generate(ids, **options))
    assert kernel.called


@pytest.mark.slow
def test_packed_training_compiles_as_one_graph(monkeypatch):
    """Its gradients too. Inductor itself runs, since it fails on some operations with sizes that depend on data."""
    monkeypatch.setattr(layout_choice, "require_varlen", lambda *_: None)
    model, ids, graphs = varlen_model(num_sink_tokens=1), random_ids(2, 19), []
    torch.compiler.reset()
    compiled = torch.compile(model, backend=lambda *x: graphs.append(x) or torch._dynamo.lookup_backend("inductor")(*x))
    for length in (5, 11):
        inputs = {"position_ids": torch.arange(19)[None] % length, "attention_mask": ids > 4, "use_cache": False}
        with flash_on_cpu():
            logits = [each(ids, **inputs).logits for each in (compiled, model)]
            gradients = [torch.autograd.grad(x.square().sum(), model.model.embed_tokens.weight)[0] for x in logits]
        assert error(*logits) < 1e-6
        assert error(*gradients) < 1e-5
    assert len(graphs) == 1


@pytest.mark.parametrize(
    "fields", [{"position_embedding_type": "alibi"}, {"blockwise": False}, {"attention_dropout": 0.1}]
)
def test_what_needs_a_mask_is_refused(fields):
    with pytest.raises(ValueError, match="has no ALiBi"):
        varlen_model(**fields)


def test_a_cpu_is_refused(corpus, tmp_path):
    with pytest.raises(InputError, match="needs CUDA"):
        train(quick(model__attn_implementation="xpos_varlen", training__use_cpu=True), corpus, tmp_path)
    with pytest.raises(ValueError, match="needs CUDA"):
        varlen_model()(random_ids(1, 5))


@pytest.mark.parametrize("tunes", [False, True])
def test_a_recipe_opts_in_and_its_model_does_not(kernel, trained, corpus, tmp_path, tunes):
    settings = {"model__attn_implementation": "xpos_varlen", "training__max_steps": 1}
    train(quick(**settings, start_from=trained if tunes else None), corpus, tmp_path)
    assert kernel.called
    assert "varlen" not in (tmp_path / "config.json").read_text()
