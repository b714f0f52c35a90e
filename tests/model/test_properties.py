"""Random models against random padding, packing, gaps in positions and ways of feeding the cache."""

from contextlib import nullcontext
from unittest import mock

import pytest
import reference
import torch
from helpers import as_if_wide, error, random_ids, tiny_model, varlen_stand_in
from hypothesis import given
from hypothesis import strategies as st

from xpos_hf import XPosCache
from xpos_hf.model import syncing


def assert_close(actual, expected):
    """In float64, so that no fault can hide in rounding."""
    assert error(actual, expected) < 1e-9


@st.composite
def models(draw, lookback=False):
    block = draw(st.integers(1, 5))
    return tiny_model(
        attention_block_size=block,
        num_sink_tokens=draw(st.integers(0, block)),
        blockwise=lookback or draw(st.sampled_from([True, True, True, False])),
        lookback_keys=draw(st.sampled_from([1, 2, 50])) if lookback else 0,
        position_embedding_type=draw(st.sampled_from(["xpos", "xpos", "rope", "alibi"])),
        retention_layers=draw(st.sampled_from([None, None, None, [0], [0, 1]])),
        qk_norm=draw(st.booleans()),
        attn_implementation=draw(st.sampled_from([None, None, "eager"])),
    ).double()


@st.composite
def models_with_global_layers(draw):
    block = draw(st.integers(1, 4))
    layers = draw(st.sampled_from([[0], [1], [1], [2], [3], [0, 2], [1, 2], [0, 1, 2, 3]]))
    others = [index for index in range(4) if index not in layers]
    return tiny_model(
        num_hidden_layers=4,
        global_layers=layers,
        attention_block_size=block,
        num_sink_tokens=draw(st.integers(0, block)),
        blockwise=draw(st.sampled_from([True] * 7 + [False])),
        position_embedding_type=draw(st.sampled_from(["xpos", "xpos", "rope", "alibi"])),
        retention_layers=draw(st.sampled_from([None] * 6 + [others[:1], others[-1:]])),
        qk_norm=draw(st.booleans()),
        attn_implementation=draw(st.sampled_from([None, None, None, "eager"])),
    ).double()


@st.composite
def batches(draw):
    """Ids, a mask, positions or None, and the real tokens' positions for each row."""
    rows, width = draw(st.integers(1, 3)), draw(st.integers(1, 40))
    rng = draw(st.randoms(use_true_random=True))
    holes, restarts, gaps = (draw(st.sampled_from([0, 0, 0.1, 0.5])) for _ in range(3))
    mask = torch.tensor([[rng.random() >= holes for _ in range(width)] for _ in range(rows)])
    for row in mask if draw(st.booleans()) else ():
        row[: rng.randint(0, width)] = False
    if not (restarts or gaps):
        return random_ids(rows, width), mask, None, mask.cumsum(1) - 1
    positions = torch.zeros(rows, width, dtype=torch.long)
    for row in range(rows):
        position = rng.choice([-1, -1, 2, 10**9])
        for column in mask[row].nonzero():
            position += rng.randint(2, 9) if rng.random() < gaps else 1
            position = positions[row, column] = rng.choice([0, 0, 1, 3]) if rng.random() < restarts else position
    return random_ids(rows, width), mask, positions, positions


def expected_logits(model, ids, mask, positions, looks_back=None):
    expected = torch.zeros(*ids.shape, model.config.vocab_size, dtype=torch.float64)
    for row, real in enumerate(mask):
        if real.any():
            looking = None if looks_back is None else looks_back[row, real].nonzero().flatten().tolist()
            expected[row, real] = reference.logits(model, ids[row, real], positions[row, real], looks_back=looking)
    return expected


@given(models(), batches(), st.data())
def test_any_way_of_feeding_a_batch_matches_the_reference(model, batch, data):
    with mock.patch.object(syncing, "SYNC_FREE_DEVICES", data.draw(st.sampled_from([("cpu",), ()]))):  # Or a GPU.
        feed_and_compare(model, batch, data)


@given(models(), batches(), st.data())
def test_the_same_on_the_paths_of_wide_blocks(model, batch, data):
    ids, mask, given_positions, positions = batch
    with (
        as_if_wide(),
        mock.patch.object(syncing, "SYNC_FREE_DEVICES", data.draw(st.sampled_from([("cpu",), ()]))),
    ):
        feed_and_compare(model, batch, data)
        logits = model(ids, attention_mask=mask, position_ids=given_positions, use_cache=False).logits
    assert logits.isfinite().all()
    if mask.any():
        assert_close(logits[mask], expected_logits(model, ids, mask, positions)[mask])


@given(models_with_global_layers(), batches(), st.data())
def test_the_same_with_global_layers(model, batch, data):
    ids, mask, given_positions, positions = batch
    with (
        as_if_wide() if data.draw(st.booleans()) else nullcontext(),
        mock.patch.object(syncing, "SYNC_FREE_DEVICES", data.draw(st.sampled_from([("cpu",), ()]))),
    ):
        feed_and_compare(model, batch, data)
        wanted = data.draw(st.sampled_from([0, 2]))
        logits = model(ids, mask, given_positions, use_cache=False, logits_to_keep=wanted).logits
    logits.square().mean().backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())
    if (kept := mask[:, -wanted:]).any():
        assert_close(logits[kept], expected_logits(model, ids, mask, positions)[:, -wanted:][kept])


@torch.no_grad()
def feed_and_compare(model, batch, data):
    ids, mask, given_positions, positions = batch
    expected, width = expected_logits(model, ids, mask, positions), ids.shape[1]
    may_be_static = model.config.blockwise and not model.config.global_layers
    cache = XPosCache(model.config, static=may_be_static and data.draw(st.booleans()))
    start = 0
    while start < width:
        stop = min(width, start + data.draw(st.sampled_from([1, 1, 1, 3, 7, 25, 40])))
        logits = model(
            ids[:, start:stop],
            attention_mask=mask[:, :stop],
            position_ids=None if given_positions is None else given_positions[:, start:stop],
            cache=cache,
            logits_to_keep=data.draw(st.sampled_from([0, 1, 1, 3])),
            prefill_chunk_size=data.draw(st.sampled_from([None, None, None, 1, 5])),
        ).logits
        kept = slice(stop - logits.shape[1], stop)
        assert logits.isfinite().all()
        if mask[:, kept].any():
            assert_close(logits[mask[:, kept]], expected[:, kept][mask[:, kept]])
        start = stop
    assert cache.get_seq_length() == width


@given(models(lookback=True), batches(), st.data())
@torch.no_grad()
def test_any_way_of_feeding_a_batch_with_lookback_matches_the_reference(model, batch, data):
    ids, mask, given_positions, positions = batch
    cache, looks_back, calls, start = XPosCache(model.config), torch.zeros_like(mask), [], 0
    while start < ids.shape[1]:
        stop = min(ids.shape[1], start + data.draw(st.sampled_from([1, 1, 3, 7, 25, 40])))
        logits = model(
            ids[:, start:stop],
            attention_mask=mask[:, :stop],
            position_ids=None if given_positions is None else given_positions[:, start:stop],
            cache=cache,
            logits_to_keep=data.draw(st.sampled_from([0, 1, 1, 3])),
            prefill_chunk_size=data.draw(st.sampled_from([None, None, 1, 5])),
        ).logits
        kept = slice(stop - logits.shape[1], stop)
        looks_back[:, kept] = True
        for row, real in enumerate(mask):
            looks_back[row, start + real[start : kept.start].nonzero()[-model.config.attention_block_size :]] = True
        calls.append((kept, logits))
        start = stop
    expected = expected_logits(model, ids, mask, positions, looks_back)
    for kept, logits in calls:
        assert logits.isfinite().all()
        if mask[:, kept].any():
            assert_close(logits[mask[:, kept]], expected[:, kept][mask[:, kept]])


@pytest.mark.slow
@given(batches(), st.data())
def test_varlens_sequences_match_the_reference(batch, data):
    block = data.draw(st.integers(1, 5))
    fields = {"attention_block_size": block, "num_sink_tokens": data.draw(st.integers(0, block))}
    fields["global_layers"] = data.draw(st.sampled_from([None, None, [1], [0, 2]]))
    model = tiny_model(**fields, num_hidden_layers=3, attn_implementation="xpos_varlen").double()
    with varlen_stand_in():
        feed_and_compare(model, batch, data)
        ids, mask, given_positions, positions = batch
        logits = model(ids, attention_mask=mask, position_ids=given_positions, use_cache=False).logits
    assert logits.isfinite().all()
    if mask.any():
        assert_close(logits[mask], expected_logits(model, ids, mask, positions)[mask])


@given(models() | models(lookback=True), batches())
def test_each_document_equals_its_solo_run(model, batch):
    ids, mask, given_positions, positions = batch
    logits = model(ids, attention_mask=mask, position_ids=given_positions, use_cache=False).logits
    for row, real in enumerate(mask):
        if not real.any():
            continue
        documents = torch.tensor(reference.documents_of(positions[row, real].tolist()))
        for document in documents.unique()[:3]:
            columns = real.nonzero()[:, 0][documents == document]
            solo = model(ids[row, columns][None], position_ids=positions[row, columns][None]).logits[0]
            assert_close(logits[row, columns], solo)
    logits.square().mean().backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())
