"""The fused back ends on a real GPU, in 16 bits, against the reference.

With XPOS_TEST_DEVICE=cpu they run on the CPU and the stand-in for varlen, which checks the tests themselves.
"""

import os
from contextlib import nullcontext

import pytest
import reference
import torch
from helpers import as_if_wide, left_padded, random_ids, tiny_model, varlen_stand_in

from xpos_hf.model.attention_kernels import sdpa

DEVICE = os.environ.get("XPOS_TEST_DEVICE", "cuda")
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(DEVICE == "cuda" and not torch.cuda.is_available(), reason="needs CUDA"),
]


@pytest.fixture(params=[torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
def dtype(request):
    return request.param


@pytest.fixture(params=["xpos_blockwise", "xpos_varlen", "sdpa"])
def build(request, dtype):
    """A model on the device, and its twin in fp32 with the same rounded weights."""

    def make(**fields):
        fields = {"head_dim": 64, "num_sink_tokens": 2} | fields
        model = tiny_model(attn_implementation=request.param, **fields).to(DEVICE, dtype)
        return model, tiny_model(**fields).to(dtype).float()

    with varlen_stand_in() if DEVICE == "cpu" else nullcontext():
        yield make


def assert_near(actual, expected, dtype):
    """Within 8 roundings, as a root mean square. A mask or an offset that is wrong by one is far outside."""
    difference = (actual.detach().cpu().double() - expected).norm() / expected.norm()
    assert difference < 8 * torch.finfo(dtype).eps


def test_the_bound_notices_a_wrong_block(build, dtype):
    (model, _), (_, other), ids = build(), build(attention_block_size=5), random_ids(30)
    with pytest.raises(AssertionError):
        assert_near(model(ids[None].to(DEVICE)).logits[0], reference.logits(other, ids), dtype)


def test_a_hidden_token_changes_nothing(build):
    model, ids = build(num_hidden_layers=1, num_sink_tokens=0)[0], random_ids(1, 14).to(DEVICE)
    changed = torch.cat([50 - ids[:, :4], ids[:, 4:]], dim=1)
    assert torch.equal(model(ids).logits[:, 8:], model(changed).logits[:, 8:])


@pytest.mark.parametrize("width", [8, 45])
@pytest.mark.parametrize("period", [5, 19, 99])
@pytest.mark.parametrize("fields", [{}, {"global_layers": [1]}], ids=str)
def test_packed_and_padded_rows_and_their_gradients(build, dtype, width, period, fields):
    (model, twin), (ids, mask) = build(**fields), left_padded([random_ids(width), random_ids(width - 3, seed=1)])
    positions, real = (mask.cumsum(1) - 1) % period, mask.bool()
    weights = reference.weights_of(twin)
    rows = zip(ids, positions, real, strict=True)
    expected = torch.cat([reference.forward(twin.config, weights, row[kept], at[kept]) for row, at, kept in rows])
    logits = model(ids.to(DEVICE), mask.to(DEVICE), positions.to(DEVICE), use_cache=False).logits.cpu()[real]
    direction = torch.randn(expected.shape, generator=torch.Generator().manual_seed(0))
    for each in (logits, expected):
        (each * direction).sum().backward()
    assert_near(logits, expected, dtype)
    gradients = [(weight.grad.flatten(), weights[name].grad.flatten()) for name, weight in model.named_parameters()]
    assert_near(*map(torch.cat, zip(*gradients, strict=True)), dtype)


@pytest.mark.parametrize(
    "options", [{}, {"prefill_chunk_size": 4}, {"cache_implementation": "static"}, {"lookback": 99}]
)
def test_decoding(build, dtype, options):
    """Look-back fetches all keys here, since rounding could change which few are the best."""
    options = dict(options)
    (model, twin), (ids, mask) = (
        build(lookback_keys=options.pop("lookback", 0)),
        left_padded([random_ids(41), random_ids(6)]),
    )
    options |= {"max_new_tokens": 11, "pad_token_id": 0, "return_dict_in_generate": True, "output_logits": True}
    output = model.generate(ids.to(DEVICE), attention_mask=mask.to(DEVICE), **options)
    for row, logits, length in zip(output.sequences.cpu(), torch.stack(output.logits, dim=1), (41, 6), strict=True):
        text = row[41 - length : -1]
        expected = reference.logits(twin, text, looks_back=list(range(length - 5, len(text))))
        assert_near(logits, expected[-11:], dtype)


@pytest.mark.parametrize("fields", [{}, {"global_layers": [0]}], ids=str)
def test_wide_blocks(build, dtype, fields):
    (model, twin), ids = build(**fields), random_ids(45)
    with as_if_wide():
        output = model.generate(
            ids[None].to(DEVICE), max_new_tokens=3, return_dict_in_generate=True, output_logits=True
        )
    assert_near(torch.cat(output.logits), reference.logits(twin, output.sequences[0, :-1].cpu())[-3:], dtype)


@pytest.mark.skipif(DEVICE == "cpu", reason="test_varlen.py compiles on a CPU")
@pytest.mark.parametrize(
    "fields",
    [{}, {"global_layers": [1]}, {"retention_layers": [1]}, {"position_embedding_type": "alibi"}, {"blockwise": False}],
    ids=str,
)
def test_compiled_training_has_the_gradients_of_eager_training(fields):
    """A second length makes the compiler treat lengths as variables, as the last phase of a run on long rows does."""
    model = tiny_model(head_dim=64, **fields).to(DEVICE).train()
    torch.compiler.reset()
    compiled = torch.compile(model)
    for length, period in ((24, 24), (24, 7), (40, 29)):
        ids, positions = random_ids(2, length).to(DEVICE), torch.arange(length, device=DEVICE).repeat(2, 1) % period
        gradients = []
        for each in (compiled, model):
            with torch.autocast(DEVICE, torch.bfloat16):
                loss = each(ids, position_ids=positions, labels=ids, use_cache=False, chunked_loss=True).loss
            gradients.append(torch.cat([x.flatten() for x in torch.autograd.grad(loss, list(model.parameters()))]))
        assert_near(gradients[0], gradients[1].cpu().double(), torch.bfloat16)


def test_the_layout_of_an_earlier_gradient_does_not_matter():
    """Without our workaround, cuDNN reads the second gradient as if it were laid out as the first."""
    *states, direction = torch.randn(4, 2, 4, 72, 64, generator=torch.Generator().manual_seed(0)).bfloat16()
    states, direction = [x.to(DEVICE).requires_grad_() for x in states], direction.to(DEVICE)
    first, second = (
        torch.cat(torch.autograd.grad(sdpa(*states, None, 0.125, 0.0), states, gradient))
        for gradient in (direction, direction.transpose(1, 2).contiguous().transpose(1, 2))
    )
    assert_near(second, first.cpu().double(), torch.bfloat16)


def test_the_chunked_loss_under_autocast(build, dtype):
    (model, twin), ids = build(), random_ids(2, 30)
    with torch.autocast(DEVICE, dtype):
        loss = model.float()(ids.to(DEVICE), labels=ids.to(DEVICE), chunked_loss=True).loss
    expected = twin(ids, labels=ids).loss
    for each in (loss, expected):
        each.backward()
    assert_near(loss, expected, dtype)
    assert_near(model.lm_head.weight.grad, twin.lm_head.weight.grad, dtype)
