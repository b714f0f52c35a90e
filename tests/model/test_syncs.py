"""What would make the host wait for a GPU, and how many shapes its kernels would have to plan for."""

from contextlib import nullcontext

import pytest
import torch
from helpers import left_padded, random_ids, tiny_model, varlen_stand_in
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from xpos_hf import XPosCache
from xpos_hf.model import planning


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(planning, "SYNC_FREE_DEVICES", ())


def syncs_of(work):
    """Operations whose result, or its shape, depends on data."""
    found = []

    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(function.tags)
            if function is torch.ops.aten.index.Tensor:  # Only masks give it a shape that depends on data.
                tags = [index for index in args[1] if index is not None and index.dtype == torch.bool]
            found.extend([str(function)] * bool(tags))
            return function(*args, **(kwargs or {}))

    class Methods(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            found.extend([function.__name__] * (function.__name__ in ("tolist", "cpu", "numpy")))
            return function(*args, **(kwargs or {}))

    with Operators(), Methods():
        work()
    return found


def test_the_count_sees_every_kind():
    x = torch.ones(3)
    assert len(syncs_of(lambda: (bool(x[0]), x.tolist(), x.nonzero(), x[x > 0], x.unique(), x.equal(x), x + 1))) == 6


@pytest.mark.parametrize("fields", [{"num_sink_tokens": 2}, {"lookback_keys": 2}, {"retention_layers": [0]}])
@pytest.mark.parametrize("prompt", [3, 21])
@pytest.mark.parametrize("given", ["nothing", "a mask", "positions", "a static cache"])
@torch.no_grad()
def test_a_step_has_none(fields, prompt, given):
    model, (ids, mask) = tiny_model(**fields), left_padded([random_ids(prompt + 1), random_ids(2)])
    cache = XPosCache(model.config, static=given == "a static cache" and "lookback_keys" not in fields)
    model(ids[:, :-1], attention_mask=mask[:, :-1], cache=cache)
    inputs = {
        "a mask": {"attention_mask": mask},
        "positions": {"position_ids": mask[:, 1:].sum(1, keepdim=True)},
        "a static cache": {"attention_mask": mask[:, -1:]},
    }
    assert syncs_of(lambda: model(ids[:, -1:], cache=cache, logits_to_keep=1, **inputs.get(given, {}))) == []


@pytest.mark.parametrize("fields", [{}, {"attn_implementation": "xpos_varlen"}, {"retention_layers": [0]}])
@pytest.mark.parametrize("width", [8, 21])
@pytest.mark.parametrize("kind", ["plain", "padded", "packed", "padded, packed and far"])
def test_a_training_pass_has_at_most_one(fields, width, kind):
    model, ids = tiny_model(num_hidden_layers=4, num_sink_tokens=1, **fields).train(), random_ids(2, width)
    inputs = {"attention_mask": ids > 9} if "padded" in kind else {}
    inputs |= {"position_ids": torch.arange(width)[None] % 7 + 99 * ("far" in kind)} if "packed" in kind else {}
    with varlen_stand_in() if "attn_implementation" in fields else nullcontext(), torch.autocast("cpu", torch.bfloat16):
        assert len(syncs_of(lambda: model(ids, labels=ids, chunked_loss=True, **inputs).loss.backward())) <= 1


@pytest.mark.parametrize(("width", "most"), [(3, 2), (8, 2), (999, 30 + 3 * 4)])
@torch.no_grad()
def test_a_prompt_has_two_or_about_one_for_each_layer(width, most, monkeypatch):
    monkeypatch.setitem(planning.CHUNK_TOKENS, "cpu", 32)  # The 31 blocks that are read make 4 chunks.
    model, (ids, mask) = tiny_model(num_hidden_layers=30), left_padded([random_ids(width), random_ids(2)])
    assert len(syncs_of(lambda: model(ids, attention_mask=mask, logits_to_keep=1))) <= most


@pytest.mark.parametrize("fields", [{}, {"retention_layers": [0, 1]}])
@pytest.mark.parametrize("width", [4, 21])
def test_wrong_input_is_still_refused(fields, width):
    model, ids = tiny_model(**fields), random_ids(1, width)
    cache = XPosCache(model.config)
    with pytest.raises(ValueError, match="only 0 and 1"):
        model(ids, attention_mask=ids, cache=cache)
    with pytest.raises(ValueError, match="negative"):
        model(ids, position_ids=torch.arange(width) - 1, cache=cache, logits_to_keep=1)
    assert cache.get_seq_length() == 0


def test_the_kernels_shapes_in_a_long_prompt_do_not_grow_with_the_layers(monkeypatch):
    monkeypatch.setitem(planning.CHUNK_TOKENS, "cpu", 32)  # Eight blocks, as on a GPU with blocks of 1,024.
    kernel, shapes = torch.nn.functional.scaled_dot_product_attention, {}

    def noted(query, key, value, attn_mask, **options):
        assert attn_mask.shape[-1] % 8 == 0
        shapes[layers].add((query.shape, key.shape))
        return kernel(query, key, value, attn_mask, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", noted)
    for layers in (24, 48):
        shapes[layers] = set()
        tiny_model(num_hidden_layers=layers, num_sink_tokens=1).generate(random_ids(1, 999), max_new_tokens=1)
    assert shapes[24] == shapes[48]
    assert len(shapes[48]) <= 12
