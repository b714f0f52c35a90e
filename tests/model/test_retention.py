from itertools import pairwise

import pytest
import reference
import torch
from helpers import assert_close, error, random_ids, stored_bytes, tiny_model

from xpos_hf.model import retention
from xpos_hf.model.positions import Positions, locate
from xpos_hf.model.xpos import XPosEmbedding, apply_factors

EIGHT_HEADS = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 8, "retention_layers": [0, 1]}


@pytest.mark.parametrize("chunk", [1, 3, 5, 12])
@pytest.mark.parametrize("length", [12, 13])
def test_chunks_match_the_parallel_formula(monkeypatch, length, chunk):
    monkeypatch.setattr(retention, "CHUNK_SIZE", chunk)
    reference.assert_matches(tiny_model(**EIGHT_HEADS), random_ids(length))


@pytest.mark.parametrize("layers", [[0], [1], [0, 1]])
def test_packed_documents_across_chunks_and_state_intervals(layers):
    positions = torch.cat([torch.arange(470, 540), torch.arange(5), torch.arange(60)])
    reference.assert_matches(tiny_model(**EIGHT_HEADS | {"retention_layers": layers}), random_ids(135), positions)


def test_the_recurrent_form_matches_in_outputs_and_gradients():
    model, ids, positions = tiny_model(**EIGHT_HEADS), random_ids(13), torch.arange(505, 518)
    cache, steps = None, []
    for token, position in zip(ids, positions, strict=True):
        output = model(token.view(1, 1), position_ids=position.view(1, 1), cache=cache)
        cache = output.cache
        steps.append(output.logits[0])
    weights = reference.weights_of(model)
    expected = reference.forward(model.config, weights, ids, positions)
    assert_close(torch.cat(steps), expected)
    torch.cat(steps).square().sum().backward()
    expected.square().sum().backward()
    for name, weight in model.named_parameters():
        assert_close(weight.grad, weights[name].grad)


def test_the_future_is_hidden_where_a_decay_rounds_to_one():
    model, ids = tiny_model(**EIGHT_HEADS).bfloat16(), random_ids(1, 16)
    changed = torch.cat([ids[:, :15], 50 - ids[:, 15:]], dim=1)
    assert torch.equal(model(ids).logits[:, :15], model(changed).logits[:, :15])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_large_activations_stay_finite_in_16_bits(dtype):
    model, ids = tiny_model(**EIGHT_HEADS).train(), random_ids(1, 2048)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight *= 30 if name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight")) else 1
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(5):
        with torch.autocast("cpu", dtype):
            loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert loss.isfinite()
    assert all(weight.isfinite().all() for weight in model.parameters())
    assert model.to(dtype)(ids).logits.isfinite().all()


@torch.no_grad()
def test_the_state_is_as_accurate_after_a_million_tokens_as_after_a_thousand(monkeypatch):
    """Against the sum itself, in float64, with heads so slow that they still hold the first token."""
    monkeypatch.setattr(retention, "CHUNK_SIZE", 16)  # Quicker with so small a head, and no more accurate.
    config = tiny_model(num_attention_heads=24, num_key_value_heads=24, head_dim=2, retention_layers=[0]).config
    xpos = XPosEmbedding(config, 4, torch.device("cpu"), torch.float32)
    generator = torch.Generator().manual_seed(0)
    key, value = torch.randn(2, 1, 1, 2**20, 2, generator=generator)
    query = torch.tensor([0.6, 0.8]).view(1, 1, 1, 2)

    def error_after(length):
        last, state = Positions.before_start(1, key.device), torch.zeros(1, 24, 2, 2)
        borders = [*range(0, length - 600, 8192), *range(length - 600, length + 1)]
        for start, stop in pairwise(borders):
            tokens = locate(last, start, stop - start, None, None, 4)
            decay, last = retention.RetentionLayout(tokens, last, xpos, range(24)), tokens.slice(-1, None)
            inputs = (
                *(apply_factors(x, decay.rotation) for x in (query, key[:, :, start:stop])),
                value[:, :, start:stop],
            )
            retain = retention.retain_recurrent if stop - start == 1 else retention.retain_chunkwise
            output, state = retain(*(x.expand(-1, 24, -1, -1) for x in inputs), state, decay)
        offset = torch.arange(length - 1, -1, -1, dtype=torch.float64)
        rotated = complex(*query.flatten().tolist()) * torch.exp(1j * offset)
        score = (rotated * torch.view_as_complex(key[0, 0, :length].double()).conj()).real
        expected = [(score * (1 - 2 ** (-5 - h)) ** offset) @ value[0, 0, :length].double() for h in range(24)]
        return max(error(output[0, head, 0], expected[head]) for head in range(24))

    assert error_after(2**10) < 1e-4
    assert error_after(2**20) < 1e-4


@torch.no_grad()
def test_a_long_prompt_goes_through_whole_in_pieces_with_a_state_of_fixed_size():
    model, ids, widths = tiny_model(**EIGHT_HEADS), random_ids(1, 3000), []
    expected = model(ids).logits[:, -1:]
    model.model.layers[0].register_forward_pre_hook(lambda _, args: widths.append(args[0].shape[1]))
    output = model(ids, logits_to_keep=1)
    assert_close(output.logits, expected)
    assert widths == [1024, 1024, 952]
    assert stored_bytes(output.cache) == stored_bytes(model(ids[:, :5]).cache) == 2 * 8 * 8 * 8 * 4


def test_a_long_row_under_activation_checkpointing_keeps_its_state():
    model, ids = tiny_model(retention_layers=[0]).train(), random_ids(1, 1040)
    expected = model(ids).logits[:, -8:]
    model.activation_checkpointing_enable()
    assert_close(model(ids, use_cache=False, logits_to_keep=8).logits, expected)
