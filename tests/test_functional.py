"""xPos on plain tensors is the formula's."""

from types import SimpleNamespace

import pytest
import reference
import torch
from helpers import KernelLog, as_if_wide, error, tiny_model

from xpos_hf import apply_xpos, blockwise_attention, xpos_scale

SETTINGS = {"scale_base": 9, "gamma": 0.3, "theta": 50.0}
CONFIG = SimpleNamespace(head_dim=8, xpos_scale_base=9, xpos_gamma=0.3, rope_parameters={"rope_theta": 50.0})
vars(CONFIG).update({"attention_block_size": 4, "blockwise": True, "num_sink_tokens": 0})

# A few roundings of each dtype. Angles and decay are in fp32, unless the input is in float64.
TOLERANCES = {torch.float64: 1e-12, torch.float32: 2e-6, torch.float16: 3e-3, torch.bfloat16: 2e-2}


def states(length, dtype=torch.float64, heads=(4, 2, 2)):
    generator = torch.Generator().manual_seed(length)
    return [torch.randn(2, count, length, 8, generator=generator).to(dtype).requires_grad_() for count in heads]


def expected_scores(query, key, offsets, interleaved):
    """`[batch, heads, queries, keys]`, with 1/√d."""
    order = [0, 2, 4, 6, 1, 3, 5, 7] if interleaved else list(range(8))
    query, key = (x.double()[..., order].transpose(1, 2) for x in (query, key.repeat_interleave(2, dim=1)))
    return torch.stack([reference.scores(CONFIG, "xpos", q, k, offsets) for q, k in zip(query, key, strict=True)])


def test_the_scale():
    assert xpos_scale(8, gamma=0.5).tolist() == pytest.approx([1 / 3, 1 / 2, 2 / 3, 5 / 6])


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("start", "queries"), [(None, 13), (10**9, 13), (7, 1)])
def test_scores_depend_on_offsets_alone(dtype, interleaved, start, queries):
    query, key, _ = states(13, dtype)
    query, steps = query[:, :, -queries:], torch.arange(13) * (1 if start is None else 2)
    positions = None if start is None else torch.stack([start + steps, steps])
    q, k = apply_xpos(query, key, positions, interleaved=interleaved, **SETTINGS)
    offsets = steps[-queries:, None] - steps
    expected = expected_scores(query, key, offsets.clamp(min=0).tolist(), interleaved) * (offsets >= 0)
    actual = q.double() @ k.double().repeat_interleave(2, dim=1).mT / 8**0.5 * (offsets >= 0)
    assert (q.dtype, k.dtype) == (dtype, dtype)
    assert error(actual, expected) < TOLERANCES[dtype]


def test_interleaved_pairs_stay_where_they_are():
    query = torch.eye(8)[None, None]
    rotated, _ = apply_xpos(query, query, interleaved=True)
    assert (rotated[0, 0] * (1 - torch.block_diag(*[torch.ones(2, 2)] * 4))).count_nonzero() == 0


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("length", [1, 7, 22])
def test_attention_and_its_gradients(dtype, interleaved, length):
    query, key, value = inputs = states(length, dtype)
    offsets = [[reference.attention_offset(CONFIG, m, n) for n in range(length)] for m in range(length)]
    is_hidden = torch.tensor([[offset is None for offset in row] for row in offsets])
    weights = expected_scores(query, key, offsets, interleaved).masked_fill(is_hidden, -torch.inf).softmax(-1)
    expected = weights @ value.double().repeat_interleave(2, dim=1)
    actual = blockwise_attention(*inputs, 4, interleaved=interleaved, **SETTINGS)
    assert error(actual.double(), expected) < TOLERANCES[dtype]
    ours, theirs = (
        torch.cat([x.flatten() for x in torch.autograd.grad(y.sin().sum(), inputs)]) for y in (actual, expected)
    )
    assert error(ours.double(), theirs.double()) < 2 * TOLERANCES[dtype]
    with as_if_wide(), torch.no_grad():
        wide = blockwise_attention(*inputs, 4, interleaved=interleaved, **SETTINGS)
    assert error(wide.double(), expected) < TOLERANCES[dtype]


@torch.no_grad()
def test_a_long_row_takes_linear_memory_and_is_as_exact_as_its_end_alone():
    inputs = states(20_000, torch.float16, heads=(1, 1, 1))
    with KernelLog() as log:
        output = blockwise_attention(*inputs, 4)
    assert log.largest < 100 * 20_000
    end = blockwise_attention(*(x[:, :, -8:].double() for x in inputs), 4, scale_base=4)
    assert error(output[:, :, -4:].double(), end[:, :, -4:]) < TOLERANCES[torch.float16]


QUERY, KEY, VALUE = states(5, torch.float16)


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda: apply_xpos(QUERY, KEY, torch.arange(5) * 2000), "span of 4,532"),
        (lambda: apply_xpos(QUERY, KEY, torch.arange(4)), "positions must be"),
        (lambda: apply_xpos(QUERY, KEY, torch.arange(5.0)), "positions must be"),
        (lambda: apply_xpos(QUERY[0], KEY[0]), "batch, heads"),
        (lambda: apply_xpos(QUERY[..., :7], KEY[..., :7]), "even"),
        (lambda: apply_xpos(QUERY, KEY, gamma=0), "gamma"),
        (lambda: blockwise_attention(QUERY, KEY, VALUE, 0), "block_size"),
        (lambda: blockwise_attention(QUERY, KEY, VALUE, 64, scale_base=1), "scale_base"),
        (lambda: blockwise_attention(QUERY[:, :, :2], KEY, VALUE, 4), "Each query needs"),
        (lambda: tiny_model().model.layers[0].self_attn(torch.ones(1, 3, 32)), "xpos_hf.blockwise_attention"),
    ],
)
def test_refusals(act, message):
    with pytest.raises(ValueError, match=message):
        act()
