"""Layers that see their whole document. test_properties.py has them under random padding, packing and chunks."""

import copy
from unittest import mock

import pytest
import reference
import torch
from helpers import KernelLog, assert_close, enlarge, error, left_padded, random_ids, stored_bytes, tiny_model
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers.trainer_utils import load_sharded_checkpoint

from xpos_hf import XPosCache, XPosConfig, XPosForCausalLM


def global_model(layers=(1,), **fields):
    return tiny_model(**{"num_hidden_layers": 4, "global_layers": list(layers), "num_sink_tokens": 2} | fields)


def greedy(model, ids, count):
    for _ in range(count):
        ids = torch.cat([ids, reference.logits(model, ids)[-1].argmax()[None]])
    return ids


@pytest.fixture
def kernel_calls():
    """The queries, the keys and the mask of each call."""
    calls, stock = [], nn.functional.scaled_dot_product_attention

    def recorded(query, key, value, mask, **options):
        calls.append((query.shape[0] * query.shape[2], key.shape[2], mask))
        return stock(query, key, value, mask, **options)

    with mock.patch.object(nn.functional, "scaled_dot_product_attention", recorded):
        yield calls


@pytest.mark.parametrize(
    "positions", [None, [*range(14), *range(3), *range(10**9, 10**9 + 6)]], ids=["plain", "packed"]
)
@pytest.mark.parametrize(
    "fields",
    [
        {"layers": [0]},
        {"layers": [3], "qk_norm": True, "attention_bias": True},
        {"layers": [0, 2], "position_embedding_type": "alibi"},
        {"retention_layers": [2]},
        {"attn_implementation": "eager"},
        {"global_head_dim": 4},
        {"global_key_shift": False},
        {"global_key_shift": False, "global_head_dim": 8, "qk_norm": True},
    ],
    ids=str,
)
def test_logits_and_gradients_are_the_references(fields, positions):
    reference.assert_matches(global_model(**fields), random_ids(23), positions and torch.tensor(positions))


def test_it_has_llamas_projections_and_sees_what_blocks_cannot():
    model, blocks, ids = global_model(), global_model([]), random_ids(1, 60)
    changed = ids.index_fill(1, torch.tensor(9), 0)
    shapes, llamas = ({name: x.shape for name, x in each.state_dict().items()} for each in (model, blocks))
    added = {"q_norm.weight": (16,), "k_norm.weight": (16,), "key_shift": ()}
    assert shapes == llamas | {f"model.layers.1.self_attn.{name}": shape for name, shape in added.items()}
    assert torch.equal(blocks(ids).logits[:, -1], blocks(changed).logits[:, -1])
    assert error(model(ids).logits[:, -1], model(changed).logits[:, -1]) > 1e-3


@pytest.mark.parametrize(
    ("key_heads", "head_dim", "joined"),
    [(4, 32, 128), (12, 64, 128), (2, 8, 16), (1, 32, 32), (3, 64, 192), (7, 64, 64), (8, 128, 128), (2, 512, 512)],
)
def test_heads_are_joined_until_they_reach_128(key_heads, head_dim, joined):
    config = XPosConfig(num_attention_heads=2 * key_heads, num_key_value_heads=key_heads, head_dim=head_dim)
    assert (config.global_head_dim, config.global_key_shift) == (joined, True)


def test_each_query_head_starts_as_its_key_head_but_loaded_weights_stay(tmp_path):
    model = XPosForCausalLM(global_model(global_head_dim=8).config)
    first, shifted = (layer.self_attn for layer in model.model.layers[:2])
    assert torch.equal(shifted.q_proj.weight.view(4, 8, 32), shifted.k_proj.weight.view(2, 8, 32)[[0, 0, 1, 1]])
    assert not torch.equal(first.q_proj.weight[:8], first.k_proj.weight[:8])
    enlarge(model).save_pretrained(tmp_path)
    torch.testing.assert_close(XPosForCausalLM.from_pretrained(tmp_path).state_dict(), model.state_dict())


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize("step", [1, 3, 20])
@torch.no_grad()
def test_no_key_crosses_a_documents_start(implementation, step):
    model, ids = global_model([0, 2], attn_implementation=implementation), random_ids(1, 20)
    positions, mask = torch.tensor([[*range(9), 8, 8, *range(9)]]), torch.tensor([[1] * 9 + [0] * 2 + [1] * 9])
    cache, parts = XPosCache(model.config), [slice(at, at + step) for at in range(0, 20, step)]
    logits = torch.cat([model(ids[:, x], mask[:, x], positions[:, x], cache).logits for x in parts], dim=1)
    assert_close(logits[:, 11:], model(ids[:, 11:]).logits)


@torch.no_grad()
def test_a_cache_cropped_to_a_documents_end_goes_on_with_that_document():
    model, ids = global_model(), random_ids(1, 9)
    cache = model(ids[:, :7], position_ids=torch.tensor([[0, 1, 2, 3, 4, 0, 1]])).cache
    cache.crop(5)
    assert_close(model(ids[:, 5:], cache=cache).logits[0], reference.logits(model, ids[0])[5:])


def test_weights_with_shifted_keys_are_refused_by_a_layer_without_them(tmp_path):
    model = global_model(global_head_dim=8, qk_norm=True)
    model.save_pretrained(tmp_path, max_shard_size=5000)
    for fields in ({"global_key_shift": False}, {"global_layers": []}):
        with pytest.raises(ValueError, match="were trained with shifted keys"):
            XPosForCausalLM.from_pretrained(tmp_path, **fields)
        with pytest.raises(ValueError, match="were trained with shifted keys"):
            global_model(global_head_dim=8, qk_norm=True, **fields).load_state_dict(model.state_dict(), strict=False)
    other = global_model(seed=1, global_head_dim=8, qk_norm=True)
    load_sharded_checkpoint(other, tmp_path)
    torch.testing.assert_close(other.state_dict(), model.state_dict())


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.05), (torch.float16, 0.007)])
@pytest.mark.parametrize("start", [0, 10**9])
@torch.no_grad()
def test_16_bits_are_as_close_as_check_asks(dtype, tolerance, start):
    model = global_model(num_hidden_layers=2, qk_norm=True).to(dtype)
    ids, positions = random_ids(1, 30), start + torch.arange(30)[None]
    cache = XPosCache(model.config)
    parts = [slice(0, 20), slice(20, 27), *(slice(at, at + 1) for at in range(27, 30))]
    logits = torch.cat([model(ids[:, x], position_ids=positions[:, x], cache=cache).logits[0] for x in parts])
    expected = reference.logits(model, ids[0], positions[0])
    assert (logits - expected).norm() / expected.norm() < tolerance


def test_attention_weights_are_the_references():
    model, ids, scores = global_model(num_hidden_layers=2), random_ids(20), []
    reference.logits(model, ids, record=scores)
    cache = model(ids[None, :15]).cache
    weights = model(ids[None, 15:], cache=cache, output_attentions=True).attentions
    assert_close(weights[1][0], scores[1].softmax(-1)[:, 15:])


@pytest.mark.parametrize("positions", [None, [range(40)] * 2, [range(40), [*range(25), *range(15)]]], ids=str)
def test_training_needs_no_mask(kernel_calls, positions):
    model = global_model([0], num_hidden_layers=1).train()
    model(random_ids(2, 40), position_ids=positions and torch.tensor([*map(list, positions)]), use_cache=False)
    is_packed = positions and positions[0] != positions[1]
    assert kernel_calls == ([(40, 40, None), (25, 25, None), (15, 15, None)] if is_packed else [(80, 40, None)])


@pytest.mark.parametrize("layer", [0, 1, 3])
@pytest.mark.parametrize("padding", [0, 3000])
@torch.no_grad()
def test_prefill_is_linear_and_equals_one_whole_pass(kernel_calls, layer, padding):
    model, scores = global_model([layer], training_length=32), []
    for length in (5000, 10_000):
        ids, mask = left_padded([random_ids(length), random_ids(length - padding, seed=1)])
        kernel_calls.clear()
        logits = model(ids, mask, logits_to_keep=1, prefill_chunk_size=256).logits
        scores.append(sum(queries * keys for queries, keys, _ in kernel_calls))
    assert scores[1] < 2.6 * scores[0]  # The shorter row grows by more than twice.
    assert_close(logits, model(ids, mask).logits[:, -1:])


@torch.no_grad()
def test_the_layers_above_it_skip_as_they_would_without_it():
    model, widths = global_model(num_sink_tokens=0), []
    for layer in model.model.layers:
        layer.mlp.register_forward_pre_hook(lambda _, args: widths.append(args[0].shape[1]))
    model(random_ids(1, 102), logits_to_keep=1)
    assert widths == [102, 2 + 2 * 4, 2 + 4, 1]


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize("wanted", [0, 1])
@torch.no_grad()
def test_no_tensor_is_length_by_length(implementation, wanted):
    model = global_model([0, 1], num_hidden_layers=2, attn_implementation=implementation)
    ids, mask = left_padded([random_ids(4000), random_ids(3000)])
    cache = model(ids[:, :1500], mask[:, :1500]).cache
    with KernelLog() as log:
        model(ids[:, 1500:], mask, cache=cache, logits_to_keep=wanted)
    assert log.largest < 4000**2 * 0.6  # Eager holds a strip for each of 2 rows and 4 heads.


@torch.no_grad()
def test_the_cache_grows_by_one_layer_and_a_step_copies_none_of_it():
    model, ids = global_model(), random_ids(1, 8000)
    cache = model(ids, logits_to_keep=1).cache
    assert stored_bytes(cache) < 0.3 * stored_bytes(global_model([], blockwise=False)(ids).cache)
    address = cache.layers[1].keys.data_ptr()
    with KernelLog() as log:
        model(ids[:, :1], cache=cache)
    assert log.largest_new < 0.2 * cache.layers[1].keys.numel()
    assert (cache.layers[1].keys.shape[2], cache.layers[1].keys.data_ptr()) == (8001, address)


@pytest.mark.parametrize(
    "options",
    [{}, {"use_cache": False}, {"prefill_chunk_size": 5}, {"prompt_lookup_num_tokens": 3}, {"assistant_model": [2]}],
    ids=str,
)
def test_each_greedy_mode_gives_the_references_tokens(options):
    model, ids = global_model(), random_ids(9).repeat(3)
    if "assistant_model" in options:
        options = {"assistant_model": global_model(options["assistant_model"])}
    assert torch.equal(model.generate(ids[None], max_new_tokens=9, **options)[0], greedy(model, ids, 9))


@pytest.mark.parametrize("options", [{"num_beams": 3}, {"do_sample": True, "num_return_sequences": 2}], ids=str)
def test_beams_and_samples_of_a_padded_batch_are_those_without_a_cache(options):
    model, (ids, mask), outputs = global_model(), left_padded([random_ids(41), random_ids(22)]), []
    for use_cache in (True, False):
        torch.manual_seed(0)
        outputs.append(model.generate(ids, attention_mask=mask, max_new_tokens=10, use_cache=use_cache, **options))
    assert torch.equal(*outputs)


@torch.no_grad()
def test_a_cache_is_continued_cropped_copied_and_saved(tmp_path):
    model, ids, other = global_model(), random_ids(1, 50), random_ids(1, 9, seed=1)
    cache = model(ids[:, :39], logits_to_keep=1).cache
    twin = copy.deepcopy(cache)
    cache.crop(-2)
    cache.save(tmp_path / "cache")
    expected = reference.logits(model, torch.cat([ids[0, :37], other[0]]))[37:]
    for own in (cache, XPosCache.load(tmp_path / "cache", model.config)):
        assert_close(model(other, cache=own).logits[0], expected)
    assert_close(model(ids[:, 39:], cache=twin).logits[0], reference.logits(model, ids[0])[39:])
    with pytest.raises(ValueError, match="cannot go back"):
        twin.crop(-30)
    for layers in ([], [2]):
        with pytest.raises(ValueError, match="other global_layers"):
            XPosCache.load(tmp_path / "cache", global_model(layers).config)
    with pytest.raises(ValueError, match="other global_key_shift"):
        XPosCache.load(tmp_path / "cache", global_model(global_key_shift=False).config)


@torch.no_grad()
def test_a_call_that_fails_leaves_the_cache_as_it_was():
    model, ids = global_model(), random_ids(1, 40)
    cache = model(ids[:, :30]).cache
    with model.model.layers[3].register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        model(ids[:, :7], cache=cache)
    assert_close(model(ids[:, 30:], cache=cache).logits[0], reference.logits(model, ids[0])[30:])


def test_lora_and_activation_checkpointing_give_the_same_gradients():
    torch.manual_seed(0)
    model = get_peft_model(global_model(), LoraConfig(target_modules=["q_proj", "k_proj"], init_lora_weights=False))
    ids, gradients = random_ids(2, 30), []
    for _ in range(2):
        weights = [weight for weight in model.train().parameters() if weight.requires_grad]
        gradients.append(torch.cat([*map(torch.flatten, torch.autograd.grad(model(ids, labels=ids).loss, weights))]))
        model.activation_checkpointing_enable()
    assert_close(*gradients)
    assert_close(model(ids).logits[0], reference.logits(model.merge_and_unload(), ids[0]))


@pytest.mark.parametrize("is_padded", [False, True])
def test_it_compiles_as_one_graph_and_exports(is_padded):
    torch.compiler.reset()
    model, (ids, mask) = global_model(num_hidden_layers=2), left_padded([random_ids(21), random_ids(15)])
    inputs = (ids, mask) if is_padded else (ids,)
    expected = model(*inputs).logits[0]
    assert_close(torch.compile(model, backend="eager", fullgraph=True)(*inputs, use_cache=False).logits[0], expected)
    shapes = [{1: torch.export.Dim("length", min=2, max=10_000)}] * len(inputs)
    program = torch.export.export(model, tuple(x[:, :12].clone() for x in inputs), dynamic_shapes=shapes)
    assert_close(program.module()(*inputs).logits[0], expected)


def test_rereading_is_off_unless_it_is_asked_for(tmp_path):
    global_model(reread_tokens=None).save_pretrained(tmp_path)
    model = XPosForCausalLM.from_pretrained(tmp_path)
    assert (model.config.global_layers, model.config.reread_tokens) == ([1], 0)
    output = model.generate(random_ids(1, 60), max_new_tokens=2, reread_tokens=4, return_dict_in_generate=True)
    assert output.cache.get_seq_length() < 30


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"layers": [4]}, "global_layers must be a list of layer indices from 0 to 3"),
        ({"global_layers": 2}, "global_layers must be a list"),
        ({"retention_layers": [1]}, "global_layers must be none of retention_layers"),
        ({"global_head_dim": 32}, r"global_head_dim must be a divisor of num_key_value_heads × head_dim \(16\)"),
        ({"global_head_dim": 0}, "global_head_dim must be an integer of at least 1"),
        ({"global_key_shift": "no"}, "global_key_shift must be True or False"),
        ({"lookback_keys": 2}, "lookback_keys must be 0 with global_layers"),
        ({"prompt_blocks": 2}, "prompt_blocks must be None with look-back, global layers"),
    ],
)
def test_what_cannot_work_is_refused_by_name(fields, message):
    with pytest.raises(ValueError, match=message):
        global_model(**fields)


def test_a_static_cache_is_refused():
    with pytest.raises(ValueError, match=r"Global layers.* keep every key, so they have no static cache"):
        global_model().generate(random_ids(1, 9), max_new_tokens=2, cache_implementation="static")
