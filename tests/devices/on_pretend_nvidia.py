"""What an NVIDIA card is given by default: no masks, no copies of keys, and no work for each user of the server."""

import warnings
from contextlib import nullcontext

import pytest
import reference
import torch
from helpers import KernelLog, as_if_wide, left_padded, random_ids, tiny_model
from pretend import launches_of
from pretend_models import GPU, moved, pair
from torch.nn.attention.bias import CausalBias

from xpos_hf import blockwise_attention
from xpos_hf.check import accuracy
from xpos_hf.check.probe import probe_config
from xpos_hf.model import layouts, planning, varlen_kernel
from xpos_hf.serve.cache_rows import CacheRows

pytest_plugins = ["pretend_models"]

VARLEN = varlen_kernel._kernel()
PACKED = {"input_ids": random_ids(2, 21), "position_ids": torch.arange(21)[None] % 13}


def masks_in(calls):
    """Apart from the self-check's, which are in fp32."""
    masks = [call["mask"] for call in calls if call["query"].dtype != torch.float32]
    return [mask for mask in masks if mask is not None and not isinstance(mask, CausalBias)]


def assert_near(actual, expected, dtype):
    assert (actual.cpu() - expected).norm() < 16 * torch.finfo(dtype).eps * expected.norm()


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("fields", [{"num_sink_tokens": 2}, {"global_layers": [0]}, {"retention_layers": [0]}], ids=str)
def test_in_16_bits_no_mask_is_needed_and_no_option(card, calls, varlen, count, dtype, fields):
    card(8)
    (on_cpu, model), (ids, mask) = pair(count, **fields), left_padded([random_ids(33), random_ids(6)])
    for inputs in (PACKED, {"input_ids": ids, "attention_mask": mask}, {"input_ids": ids[:1], "logits_to_keep": 2}):
        varlen.reset_mock()
        with torch.autocast("gpu", dtype):
            actual = model(**moved(inputs)).logits.cpu()
        is_real = inputs.get("attention_mask", actual[..., 0] * 0 + 1).bool()
        assert_near(actual[is_real], on_cpu(**inputs).logits[is_real], dtype)
        assert varlen.called
    assert not masks_in(calls)


@pytest.mark.parametrize(
    ("generation", "dtype", "fields"),
    [
        (9, torch.float32, {}),
        (0, torch.float16, {}),
        (9, torch.float16, {"attn_implementation": "sdpa"}),
        (9, torch.float16, {"attention_dropout": 0.1}),
        (9, torch.float16, {"position_embedding_type": "alibi"}),
        (9, torch.float16, {"blockwise": False}),
    ],
)
def test_elsewhere_the_model_does_without_varlen(card, varlen, generation, dtype, fields):
    card(generation)
    on_cpu, model = pair(1, **fields)
    model.to(dtype)(**moved(PACKED))  # This makes any self-check.
    varlen.reset_mock()
    assert_near(model(**moved(PACKED)).logits, on_cpu(**PACKED).logits, torch.float16)
    assert not varlen.called


def aligned_to_the_start(query, key, value, query_bounds, key_bounds, *longest, **options):
    """As SDPA's `is_causal`, under which a sequence's first query sees only its first key."""
    starts, counts = key_bounds[:-1].tolist(), query_bounds.diff().tolist()
    kept = torch.cat([torch.arange(start, start + count) for start, count in zip(starts, counts, strict=True)])
    return VARLEN(query, key[kept], value[kept], query_bounds, query_bounds, *longest, **options)


def with_its_own_scale(query, *others, scale, **options):
    return VARLEN(query, *others, scale=query.shape[2] ** -0.5, **options)


def with_nan_gradients(query, key, *others, **options):
    key = key.clone()
    key.register_hook(lambda gradient: gradient * torch.nan)
    return VARLEN(query, key, *others, **options)


@pytest.mark.parametrize(
    "fault", [aligned_to_the_start, with_its_own_scale, with_nan_gradients, RuntimeError("No kernel image.")]
)
@pytest.mark.parametrize("mode", [nullcontext, torch.no_grad])
def test_a_faulty_varlen_is_tried_once_and_said_once_and_the_results_are_right(card, varlen, fault, mode):
    card(9)
    varlen.side_effect = fault
    on_cpu, model = pair(1)
    model, state = model.bfloat16(), torch.get_rng_state()
    with warnings.catch_warnings(record=True) as said, mode():
        warnings.simplefilter("always")
        for _ in range(2):
            assert_near(model(**moved(PACKED)).logits, on_cpu(**PACKED).logits, torch.bfloat16)
    assert ["varlen attention kernel is not used" in str(each.message) for each in said] == [True]
    assert varlen.call_count == 1
    assert torch.equal(torch.get_rng_state(), state)


def test_blockwise_attention_takes_varlen_too(card, calls):
    card(9)
    states = torch.randn(3, 2, 4, 21, 8, generator=torch.Generator().manual_seed(0))
    actual = blockwise_attention(*states.to(GPU, torch.float16), block_size=4)
    assert_near(actual, blockwise_attention(*states, block_size=4), torch.float16)
    assert not masks_in(calls)


@pytest.mark.parametrize("fields", [{"num_sink_tokens": 2}, {"blockwise": False}, {"global_layers": [0]}], ids=str)
@pytest.mark.parametrize("precision", ["float32", "float16", "mixed"])
def test_without_varlen_the_chunks_of_a_long_prompt_are_lower_right_causal(card, calls, fields, precision):
    """Autocast does not reach that kernel, so the states must have one dtype already."""
    card(9)
    (on_cpu, model), ids = pair(1, attn_implementation="sdpa", qk_norm=True, **fields), random_ids(1, 29)
    model = model.half() if precision == "float16" else model
    with as_if_wide(), torch.no_grad(), torch.autocast("gpu", torch.float16, enabled=precision == "mixed"):
        logits = model(ids.to(GPU), logits_to_keep=2).logits
    assert_near(logits[0], reference.logits(on_cpu, ids[0])[-2:], torch.float16)
    assert {type(call["mask"]).__name__ for call in calls} - {"NoneType"} == {"LowerRightBias"}
    assert all(
        len({call[name].dtype for name in ("query", "key", "value")}) == 1 for call in calls if call["mask"] is not None
    )


@pytest.mark.parametrize("generation", [0, 9])
@pytest.mark.parametrize("shifts", [False, True])
@torch.no_grad()
def test_a_global_layers_step_copies_no_keys(card, calls, generation, shifts):
    card(generation)
    (on_cpu, model), ids = pair(1, global_layers=[0, 1], head_dim=128, global_key_shift=shifts), random_ids(1, 300)
    cache = model.half()(ids[:, :-2].to(GPU)).cache
    model(ids[:, -2:-1].to(GPU), cache=cache)  # The cache makes room.
    calls.clear()
    with KernelLog() as log:
        logits = model(ids[:, -1:].to(GPU), cache=cache).logits
    assert_near(logits, on_cpu(ids).logits[:, -1:], torch.float16)
    assert [call["key"].shape[1] for call in calls] == ([] if generation or shifts else [2, 2])
    assert not generation or log.largest_new < 0.1 * (2 * 300 * 128)


@torch.no_grad()
def test_the_servers_step_has_as_many_launches_for_16_users_as_for_2(card):
    card(9)
    model, counts = tiny_model(num_hidden_layers=8).to(GPU, torch.bfloat16), {}
    for users in (1, 2, 16):
        caches = [model(random_ids(1, 20 + user).to(GPU)).cache for user in range(users)]
        batch, ids = CacheRows() if users > 1 else caches[0], random_ids(users, 1).to(GPU)

        def step(users=users, batch=batch, caches=caches, ids=ids):
            if users > 1:
                batch.hold(caches)
            model(ids, cache=batch)

        step()
        counts[users] = launches_of(step)
    assert counts[2] == counts[16] < 1.1 * counts[1]


@torch.no_grad()
def test_a_small_models_layers_share_one_layout_for_a_long_prompt_and_a_large_ones_do_not(card, monkeypatch):
    card(9)
    (on_cpu, model), ids, widths = pair(1, num_hidden_layers=3, num_sink_tokens=1), random_ids(1, 60), []
    for layer in model.model.layers:
        layer.mlp.register_forward_pre_hook(lambda _, args: widths.append(args[0].shape[1]))
    for limit in (planning._WORK_OF_A_LAYOUT, 0):
        monkeypatch.setattr(planning, "_WORK_OF_A_LAYOUT", limit)
        cache = model(ids[:, :-1].to(GPU), logits_to_keep=1).cache
        assert_near(model(ids[:, -1:].to(GPU), cache=cache).logits, on_cpu(ids).logits[:, -1:], torch.float16)
    assert widths == [16, 16, 16, 1, 1, 1, 12, 8, 1, 1, 1, 1]


def subclasses(cls):
    return {each for direct in cls.__subclasses__() for each in (direct, *subclasses(direct))}


@pytest.mark.parametrize("generation", [0, 9])
def test_check_reaches_every_layout_that_a_default_can_choose(card, monkeypatch, generation):
    """Look-back is an option, so it is checked when a model that has it is named."""
    card(generation)
    reached, stock = set(), layouts.Layout.__init__

    def note(self, tokens, scoring):
        if not tokens.queries.position.is_cpu and scoring.function is None:
            reached.add(type(self).__name__)
        stock(self, tokens, scoring)

    monkeypatch.setattr(layouts.Layout, "__init__", note)
    results = list(accuracy.compare(probe_config(), GPU, []))
    assert not any(result.failed for result in results)
    every = {cls.__name__ for cls in subclasses(layouts.Layout) if cls.__module__.startswith("xpos_hf.model")}
    assert every - reached == {"TileLayout", "LookBackLayout", *["Varlen"] * (not generation)}
