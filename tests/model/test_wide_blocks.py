"""Under wide blocks, results are the reference's, and memory follows the input and not the block."""

import copy

import pytest
import reference
import torch
from helpers import (
    SHAPE,
    KernelLog,
    as_if_wide,
    assert_close,
    error,
    left_padded,
    llama_weights,
    random_ids,
    tiny_model,
)
from transformers import LlamaConfig, LlamaForCausalLM

from xpos_hf import XPosCache
from xpos_hf.evaluation.resolution import score_sums
from xpos_hf.model import syncing


def peak_bytes(work):
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    changes = sorted((x.start_ns(), x.nbytes()) for x in profile.kineto_results.events() if x.name() == "[memory]")
    return int(torch.tensor([size for _, size in changes]).cumsum(0).max())


@pytest.mark.parametrize("fields", [{}, {"num_sink_tokens": 2}, {"blockwise": False}], ids=str)
@pytest.mark.parametrize("free", [("cpu",), ()], ids=["cpu", "as on a GPU"])
def test_logits_and_gradients_match_the_reference(fields, free, monkeypatch):
    monkeypatch.setattr(syncing, "SYNC_FREE_DEVICES", free)
    with as_if_wide():
        reference.assert_matches(tiny_model(**fields), random_ids(21))
        reference.assert_matches(tiny_model(**fields), random_ids(30), torch.arange(30) % 13)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("mixed", [True, False])
@torch.no_grad()
def test_in_16_bits_it_is_as_precise_as_with_masks(dtype, mixed):
    model, ids = tiny_model(num_sink_tokens=1), random_ids(4, 24)
    expected = torch.stack([reference.logits(model, row) for row in ids])
    model = model if mixed else model.to(dtype)
    with torch.autocast("cpu", dtype, enabled=mixed):
        masked = model(ids).logits
        with as_if_wide():
            wide = model(ids).logits
    assert error(wide, expected) < 1.5 * error(masked, expected)


@pytest.mark.parametrize(
    "options", [{}, {"cache_implementation": "static"}, {"num_beams": 2}, {"prompt_lookup_num_tokens": 2}], ids=str
)
@pytest.mark.parametrize("lengths", [[5], [30], [70], [3, 45]], ids=str)
@pytest.mark.parametrize("budget", [0, 8])
def test_generate_gives_the_tokens_of_masked_blocks(options, lengths, budget):
    model = tiny_model(training_length=32, num_sink_tokens=2, reread_tokens=budget)
    ids, mask = left_padded(
        [random_ids(length) for length in lengths[-1 if "prompt_lookup_num_tokens" in options else 0 :]]
    )
    options = {"attention_mask": mask, "max_new_tokens": 12, "pad_token_id": 0} | options
    expected = model.generate(ids, **options)
    with as_if_wide():
        assert model.generate(ids, **options).equal(expected)


def test_resolution_is_measured_alike():
    model, rows = tiny_model(num_sink_tokens=1), random_ids(2, 21)
    expected = score_sums(model, rows)
    with as_if_wide():
        for layer, sums in score_sums(model, rows).items():
            assert_close(sums, expected[layer])


@pytest.mark.parametrize("length", [1500, 4000, 5000])
def test_memory_is_within_a_tenth_of_llamas_with_small_chunks(length):
    """Across a block's border, and across the point where the cache is full."""
    shape = SHAPE | {"num_hidden_layers": 8, "num_key_value_heads": 4}
    model, ids = tiny_model(**shape, training_length=4004, position_embedding_type="rope"), random_ids(1, length)
    llama = LlamaForCausalLM(LlamaConfig(**shape, max_position_embeddings=8192)).eval()
    llama.load_state_dict(llama_weights(model))
    ours, theirs = model.generate(ids, max_new_tokens=8), llama.generate(ids, max_new_tokens=8)
    assert length > 4004 or ours[:, :4005].equal(theirs[:, :4005])
    limit = peak_bytes(lambda: llama.generate(ids, max_new_tokens=8, prefill_chunk_size=256))
    assert peak_bytes(lambda: model.generate(ids, max_new_tokens=8)) < 1.1 * limit


@pytest.mark.parametrize("fields", [{}, {"blockwise": False}], ids=str)
@pytest.mark.parametrize("use", ["generate", "padded", "packed", "training"])
def test_no_tensor_is_a_block_by_a_block(fields, use):
    model, ids = tiny_model(training_length=4096, num_sink_tokens=4, **fields), random_ids(1, 5000)
    uses = {
        "generate": lambda: model.generate(ids, max_new_tokens=2),
        "padded": lambda: model(ids[:, :4000], attention_mask=torch.arange(4000)[None] > 7),
        "packed": lambda: model(ids[:, :4000], position_ids=torch.arange(4000) % 3000),
        "training": lambda: model(ids, labels=ids, use_cache=False).loss.backward(),
    }
    with KernelLog() as log:
        uses[use]()
    assert log.largest <= 5000 * 64


@pytest.mark.parametrize("fields", [{}, {"reread_tokens": 512}, {"lookback_keys": 2}], ids=str)
def test_a_short_prompt_costs_nothing_for_blocks_of_65536(fields):
    model = tiny_model(training_length=131_072, num_sink_tokens=4, **fields)
    options = {} if "lookback_keys" in fields else {"cache_implementation": "static"}
    with KernelLog() as log:
        model.generate(random_ids(1, 100), max_new_tokens=3, **options)
    assert log.largest < 65_536


@torch.no_grad()
def test_a_static_cache_that_was_sized_to_one_call_serves_longer_ones():
    model, ids = tiny_model(training_length=32), random_ids(1, 50)
    with as_if_wide():
        first = model.generate(
            ids[:, :5], max_new_tokens=2, cache_implementation="static", return_dict_in_generate=True
        )
        assert first.cache.layers[0].keys.shape[2] == 6
        text = torch.cat([first.sequences, ids], dim=1)
        second = model.generate(text[:, :12], max_new_tokens=9, cache=copy.deepcopy(first.cache))
        steps = [model(token, cache=first.cache).logits for token in text[:, 6:].split(1, dim=1)]
    assert second.equal(model.generate(text[:, :12], max_new_tokens=9))
    assert_close(torch.cat(steps, dim=1), model(text).logits[:, 6:])


@pytest.mark.parametrize("length", [3, 8])
@torch.no_grad()
def test_a_failed_step_after_the_keys_have_moved_leaves_the_cache_right(length):
    """To larger buffers, or into a ring."""
    model, ids = tiny_model(), random_ids(1, 12)
    model(ids[:, :length], cache=(cache := XPosCache(model.config)))
    with model.lm_head.register_forward_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        model(ids[:, -1:], cache=cache)
    cache.crop(-1)
    assert_close(model(ids[:, length - 1 :], cache=cache).logits, model(ids).logits[:, length - 1 :])


@pytest.mark.slow
@pytest.mark.parametrize("size", [4, 65_536])
def test_an_exported_graph_follows_its_input_too(size):
    model, length = tiny_model(training_length=2 * size, num_sink_tokens=1), torch.export.Dim("n", min=2, max=10**6)
    with as_if_wide():
        exported = torch.export.export(model, (random_ids(1, 6),), dynamic_shapes=({1: length},)).module()
    for width in (2, 4, 9, 70):
        with KernelLog() as log:
            logits = exported(random_ids(1, width)).logits
        assert_close(logits, model(random_ids(1, width)).logits)
        assert log.largest < 65_536
