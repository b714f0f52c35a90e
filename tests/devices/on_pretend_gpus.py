"""Where tensors lie, what would make the host wait for a GPU, and what its attention kernels would be given."""

from contextlib import nullcontext

import pytest
import torch
from helpers import SHAPE, KernelLog, as_if_wide, assert_close, left_padded, random_ids, tiny_model, varlen_stand_in
from pretend import traffic_of
from pretend_models import GPU, KINDS, SECOND, moved, pair

from xpos_hf import XPosCache, XPosConfig, XPosForCausalLM
from xpos_hf.check.preflight import compare_with_cpu
from xpos_hf.errors import InputError
from xpos_hf.model import attention_kernels, planning, tiles
from xpos_hf.serve.cache_rows import CacheRows

pytest_plugins = ["pretend_models"]


def test_the_devices_refuse_each_others_tensors_and_note_every_kind_of_traffic():
    x = torch.ones(3, device=GPU)
    for other in (torch.ones(3), x.to(SECOND)):
        with pytest.raises(RuntimeError, match="same device"):
            x + other
    reads = lambda: (bool(x[0]), x.tolist(), x.nonzero(), x[x > 0], x.unique(), x.equal(x), x + 1)  # noqa: E731
    assert traffic_of(reads) == ["read"] * 6
    assert traffic_of(lambda: (x.new_tensor([1]), torch.ones(1).to(GPU), x[torch.tensor([0])])) == ["upload"] * 3


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize(
    ("fields", "options"),
    [
        *((fields, {}) for fields in KINDS),
        ({}, {"num_beams": 2}),
        ({}, {"cache_implementation": "static"}),
        ({"reread_tokens": 3, "num_sink_tokens": 1}, {}),
    ],
)
def test_generation_gives_the_cpus_tokens(count, fields, options):
    (on_cpu, model), (ids, mask) = pair(count, **fields), left_padded([random_ids(9).repeat(5), random_ids(6)])
    inputs = {"input_ids": ids, "attention_mask": mask, "max_new_tokens": 7, "pad_token_id": 0} | options
    assert torch.equal(model.generate(**moved(inputs)).cpu(), on_cpu.generate(**inputs))


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("fields", KINDS)
def test_training_gives_the_cpus_gradients(count, fields):
    (on_cpu, model), ids = pair(count, **fields), random_ids(2, 21)
    inputs = {"input_ids": ids, "labels": ids, "position_ids": torch.arange(21)[None] % 13, "chunked_loss": True}
    on_cpu.train()(**inputs).loss.backward()
    model.train()(**moved(inputs)).loss.backward()
    for ours, theirs in zip(model.parameters(), on_cpu.parameters(), strict=True):
        assert_close(ours.grad, theirs.grad)


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("length", [3, 21])
@pytest.mark.parametrize("fields", KINDS)
@torch.no_grad()
def test_a_saved_cache_goes_on(count, length, fields, tmp_path):
    (on_cpu, model), ids = pair(count, **fields), random_ids(1, length + 4)
    model(ids[:, :length].to(GPU), logits_to_keep=1).cache.save(tmp_path / "cache")
    cache, expected = (
        XPosCache.load(tmp_path / "cache", model.config, GPU),
        on_cpu(ids[:, :length], logits_to_keep=1).cache,
    )
    for new in ids[:, length:].split([1, 1, 2], dim=1):
        assert_close(model(new.to(GPU), cache=cache).logits, on_cpu(new, cache=expected).logits)


@torch.no_grad()
def test_the_servers_rows_take_a_step_without_traffic():
    on_cpu, model = pair(1, num_sink_tokens=1)
    rows = [random_ids(1, length) for length in (4, 22)]
    caches, last = [model(row[:, :-1].to(GPU)).cache for row in rows], torch.cat([row[:, -1:] for row in rows]).to(GPU)
    logits, batch = [], CacheRows()
    batch.hold(caches)
    assert traffic_of(lambda: batch.hold(caches) and logits.append(model(last, cache=batch).logits)) == []
    assert_close(logits[0], torch.cat([on_cpu(row).logits[:, -1:] for row in rows]))


@pytest.mark.parametrize(
    "fields", [{"num_sink_tokens": 2}, {"lookback_keys": 2}, {"retention_layers": [0]}, {"global_layers": [0]}]
)
@pytest.mark.parametrize("prompt", [3, 21])
@pytest.mark.parametrize("given", ["nothing", "a mask", "positions", "a static cache"])
@torch.no_grad()
def test_a_step_has_no_traffic(fields, prompt, given):
    model = tiny_model(**fields).to(GPU)
    ids, mask = (x.to(GPU) for x in left_padded([random_ids(prompt + 1), random_ids(2)]))
    cache = XPosCache(model.config, static=given == "a static cache" and not model.config.keeps_every_key)
    model(ids[:, :-1], attention_mask=mask[:, :-1], cache=cache)
    inputs = {
        "a mask": {"attention_mask": mask},
        "positions": {"position_ids": mask[:, 1:].sum(1, keepdim=True)},
        "a static cache": {"attention_mask": mask[:, -1:]},
    }
    assert traffic_of(lambda: model(ids[:, -1:], cache=cache, logits_to_keep=1, **inputs.get(given, {}))) == []


@pytest.mark.parametrize(
    "fields", [{}, {"attn_implementation": "xpos_varlen"}, {"retention_layers": [0]}, {"lookback_keys": 2}]
)
@pytest.mark.parametrize("width", [8, 21])
@pytest.mark.parametrize("kind", ["plain", "padded", "packed", "padded, packed and far"])
def test_a_training_pass_has_at_most_one_read(fields, width, kind):
    model, ids = tiny_model(num_hidden_layers=4, num_sink_tokens=1, **fields).train().to(GPU), random_ids(2, width)
    inputs = {"attention_mask": ids > 9} if "padded" in kind else {}
    inputs |= {"position_ids": torch.arange(width)[None] % 7 + 99 * ("far" in kind)} if "packed" in kind else {}
    inputs = moved(inputs | {"input_ids": ids, "labels": ids, "chunked_loss": True, "use_cache": False})
    with varlen_stand_in(), torch.autocast("gpu", torch.bfloat16):
        model(**inputs)  # The constants go to the device once.
        assert traffic_of(lambda: model(**inputs).loss.backward()) in ([], ["read"])


def test_once_the_trained_length_is_that_of_the_rows_it_is_not_read_again():
    model, ids = XPosForCausalLM(XPosConfig(**SHAPE, training_length=16)).train().to(GPU), random_ids(2, 16).to(GPU)
    steps = [traffic_of(lambda: model(ids, labels=ids, chunked_loss=True).loss.backward()) for _ in range(4)]
    assert (model.config.trained_length, steps[2:]) == (16, [[], []])


@pytest.mark.parametrize(("width", "most"), [(3, 2), (8, 2), (999, 30 + 3 * 4)])
@torch.no_grad()
def test_a_prompt_has_two_reads_or_about_one_for_each_layer(width, most, monkeypatch):
    monkeypatch.setitem(planning.CHUNK_TOKENS, "accelerator", 32)  # The 31 blocks that are read make 4 chunks.
    model, (ids, mask) = tiny_model(num_hidden_layers=30).to(GPU), left_padded([random_ids(width), random_ids(2)])
    model.eval()  # The trained length is read once after the model has moved.
    assert traffic_of(lambda: model(ids.to(GPU), mask.to(GPU), logits_to_keep=1)).count("read") <= most


@pytest.mark.parametrize("fields", [{}, {"retention_layers": [0, 1]}])
@pytest.mark.parametrize("width", [4, 21])
def test_wrong_input_is_still_refused(fields, width):
    model, ids = tiny_model(**fields).to(GPU), random_ids(1, width).to(GPU)
    cache = XPosCache(model.config)
    with pytest.raises(ValueError, match="only 0 and 1"):
        model(ids, attention_mask=ids, cache=cache)
    with pytest.raises(ValueError, match="negative"):
        model(ids, position_ids=torch.arange(width, device=GPU) - 1, cache=cache, logits_to_keep=1)
    assert cache.get_seq_length() == 0


def fused_kernels(generation, query, key, value, mask, is_causal, enable_gqa, **_):
    """Those that torch would allow, by the conditions in its `sdp_utils.cpp`."""
    tensors, head_dim = [query, key, value], query.shape[3]
    if len({x.dtype for x in tensors}) > 1 or any(x.ndim != 4 or x.stride(3) != 1 for x in tensors):
        return set()
    is_16_bits, has_dtype = query.dtype != torch.float32, query.dtype != torch.bfloat16 or generation >= 8
    is_square = not is_causal or query.shape[2] == key.shape[2]
    fits_mask = mask is None or (mask.dtype == query.dtype and mask.stride(-1) == 1 and not mask.requires_grad)
    allowed = {
        "flash": generation >= 8 and is_16_bits and mask is None and head_dim <= 256 and is_square,
        "efficient": has_dtype and not enable_gqa and fits_mask and head_dim % (8 if is_16_bits else 4) == 0,
    }
    return {name for name, is_allowed in allowed.items() if is_allowed}


@pytest.mark.parametrize("generation", [7, 9])
@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_every_call_suits_a_fused_kernel_and_none_has_the_mask_that_cudnn_gets_wrong(
    card, calls, generation, mixed, dtype
):
    """Blocks of 32, whose masks would be 64 wide."""
    card(generation)
    on_cpu, model = pair(1, training_length=64, attn_implementation="sdpa")
    model, mixed = model if mixed else model.to(dtype), mixed and dtype != torch.float32
    for width, kind in [(64, "plain"), (64, "padded"), (64, "packed"), (100, "plain"), (100, "packed")]:
        inputs = {"input_ids": (ids := random_ids(2, width))}
        inputs |= {
            "padded": {"attention_mask": ids > 9},
            "packed": {"position_ids": torch.arange(width)[None] % 45},
        }.get(kind, {})
        with torch.autocast("gpu", dtype) if mixed else nullcontext():
            logits = model(**moved(inputs)).logits.cpu()
        expected = on_cpu(**inputs).logits
        assert (logits - expected)[ids > 9].norm() < 16 * torch.finfo(dtype).eps * expected.norm()
    assert all(fused_kernels(generation, **call) for call in calls)
    assert ("flash" in fused_kernels(generation, **calls[0])) == (generation == 9 and dtype != torch.float32)
    assert {call["mask"].shape[-1] for call in calls if call["mask"] is not None} == {128}


@torch.no_grad()
def test_on_mps_an_older_torch_is_given_a_mask_in_16_bits(calls, monkeypatch):
    monkeypatch.setattr(attention_kernels, "_CAUSAL_MAY_LEAK", True)
    (on_cpu, model), ids = pair(1), random_ids(2, 8)
    model(ids.to(GPU))
    assert_close(model.half()(ids.to(GPU)).logits, on_cpu(ids).logits, 0.01)
    assert [call["is_causal"] for call in calls] == [True, True, False, False]


def test_the_kernels_shapes_in_a_long_prompt_do_not_grow_with_the_layers(calls, monkeypatch):
    monkeypatch.setitem(planning.CHUNK_TOKENS, "accelerator", 32)  # Eight blocks, as with blocks of 1,024.
    shapes = []
    for layers in (24, 48):
        calls.clear()
        tiny_model(num_hidden_layers=layers, num_sink_tokens=1).to(GPU).generate(
            random_ids(1, 999).to(GPU), max_new_tokens=1
        )
        shapes.append({(call["query"].shape, call["key"].shape) for call in calls})
        assert all(call["mask"].shape[-1] % 8 == 0 for call in calls)
    assert shapes[0] == shapes[1]
    assert len(shapes[1]) <= 12


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@torch.no_grad()
def test_a_step_in_16_bits_has_fp32_scores_and_copies_no_keys(card, dtype):
    model, ids = tiny_model(training_length=256, head_dim=128).to(GPU, dtype), random_ids(1, 300).to(GPU)
    results = []
    for generation in (0, 9):
        card(generation)
        cache = model(ids[:, :-1]).cache
        with KernelLog() as log:
            logits = model(ids[:, -1:], cache=cache).logits
        results.append((logits, log.largest_new / cache.layers[0].keys.numel()))
    (copying, whole), (direct, part) = results
    assert (whole, part < 0.1) == (1, True)
    assert_close(direct, copying, 2 * torch.finfo(dtype).eps)


@pytest.mark.parametrize(("generation", "has_flash", "head_dim"), [(7, True, 8), (9, False, 8), (9, True, 12)])
def test_where_varlen_cannot_run_it_is_refused_if_asked_for_and_else_left_alone(
    card, varlen, monkeypatch, generation, has_flash, head_dim
):
    card(generation)
    monkeypatch.setattr(attention_kernels, "has_flash_attention", lambda: has_flash)
    model, ids = tiny_model(head_dim=head_dim).to(GPU, torch.bfloat16), random_ids(1, 21).to(GPU)
    model(ids)
    model.set_attn_implementation("xpos_varlen")
    with pytest.raises(ValueError, match="needs CUDA cards of compute capability 8"):
        model(ids)
    assert not varlen.called


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("fault", ["none", "leak", "gradient"])
def test_a_wrong_kernel_stops_a_run_before_it_starts(monkeypatch, dtype, fault):
    """With fresh weights, whose loss barely depends on attention."""
    torch.manual_seed(0)
    model, stock = type(model := tiny_model(training_length=64, retention_layers=[0]))(model.config), tiles.sdpa

    def sdpa(query, key, value, bias, *options):
        if fault == "leak" and not query.is_cpu and bias is None:
            bias = query.new_full((query.shape[2], key.shape[2]), -torch.inf).triu(2)
        if fault == "gradient" and not query.is_cpu and bias is not None:
            query.register_hook(lambda gradient: gradient * torch.nan)
        return stock(query, key, value, bias, *options)

    monkeypatch.setattr(tiles, "sdpa", sdpa)
    before, row = torch.get_rng_state(), random_ids(64).tolist()
    with nullcontext() if fault == "none" else pytest.raises(InputError, match="a kernel is at fault"):
        compare_with_cpu(model, row, GPU, dtype)
    assert torch.equal(torch.get_rng_state(), before)
    monkeypatch.setenv("XPOS_SKIP_DEVICE_CHECK", "1")
    compare_with_cpu(model, row, GPU, dtype)


def test_check_passes_on_a_device(command, card, monkeypatch):
    card(9)
    monkeypatch.setattr("xpos_hf.check.checking.parse_device", torch.device)
    monkeypatch.setattr("xpos_hf.check.checking.timed_config", lambda *_: tiny_model().config)
    code, report, _ = command("check", "--device", "gpu:1")
    assert code == 0, report
    assert "Decoding " in report.partition("Tokens a second in")[2]


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("fields", [{"num_sink_tokens": 2}, {"blockwise": False}], ids=str)
def test_wide_blocks_give_the_cpus_results_and_no_mask_with_overlapping_rows(fields, count, monkeypatch):
    (here, there), ids, masks = pair(count, **fields), random_ids(2, 21), []
    stock = torch.nn.functional.scaled_dot_product_attention
    expected = here(ids, labels=ids, use_cache=False), here.generate(ids, max_new_tokens=3)
    monkeypatch.setattr(
        torch.nn.functional, "scaled_dot_product_attention", lambda *x, **y: masks.append(x[3]) or stock(*x, **y)
    )
    with as_if_wide():
        assert_close(there(ids.to(GPU), labels=ids.to(GPU), use_cache=False).logits, expected[0].logits)
        assert masks == [None] * len(masks) != []
        assert there.generate(ids.to(GPU), max_new_tokens=3).cpu().equal(expected[1])
    assert all(mask.is_contiguous() for mask in masks if mask is not None)
