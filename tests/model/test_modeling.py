import copy

import pytest
import reference
import torch
from helpers import SHAPE, KernelLog, assert_close, error, left_padded, llama_twin, random_ids, tiny_model
from torch._dynamo.testing import CompileCounterWithBackend
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

from xpos_hf import XPosCache, XPosConfig, XPosForCausalLM
from xpos_hf.model import xpos
from xpos_hf.serve.chunked_prefill import prefill_in_chunks

SCHEMES = ["xpos", "rope", "alibi"]
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.mark.parametrize("implementation", ["xpos_blockwise", "eager"])
@pytest.mark.parametrize(("blockwise", "sinks"), [(True, 0), (True, 2), (False, 0)])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_logits_and_gradients_match_the_reference(scheme, blockwise, sinks, implementation):
    model = tiny_model(
        position_embedding_type=scheme, blockwise=blockwise, num_sink_tokens=sinks, attn_implementation=implementation
    )
    for length in (2, 3, 4, 5, 7, 8, 9, 12, 13, 21):
        reference.assert_matches(model, random_ids(length, seed=length))


@pytest.mark.parametrize(
    "shape",
    [
        {"num_key_value_heads": 4, "tie_word_embeddings": True},
        {"num_key_value_heads": 1, "attention_bias": True, "mlp_bias": True},
        {"num_attention_heads": 3, "num_key_value_heads": 3, "head_dim": 6, "position_embedding_type": "alibi"},
        {"qk_norm": True, "retention_layers": [1]},
        {"xpos_gamma": 0.1, "xpos_scale_base": 2.5, "rope_parameters": {"rope_theta": 50.0}},
    ],
)
def test_other_shapes_match_the_reference(shape):
    reference.assert_matches(tiny_model(**shape), random_ids(14))


@pytest.mark.parametrize(
    "wrong", [{"attention_block_size": 5}, {"xpos_gamma": 0.45}, {"xpos_scale_base": 5}, {"num_sink_tokens": 1}]
)
def test_the_reference_notices_a_wrong_setting(wrong):
    ids = random_ids(21)
    assert error(tiny_model(**wrong)(ids[None]).logits[0], reference.logits(tiny_model(), ids)) > 1e-2


def test_rope_with_full_attention_is_llama():
    model, ids = tiny_model(position_embedding_type="rope", blockwise=False), random_ids(2, 37)
    ours, theirs = (m(ids, labels=ids, output_hidden_states=True) for m in (model, llama_twin(model)))
    assert_close(ours.logits, theirs.logits)
    assert_close(ours.loss, theirs.loss)
    assert_close(torch.stack(ours.hidden_states), torch.stack(theirs.hidden_states))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("blockwise", [True, False])
@torch.no_grad()
def test_the_error_at_position_one_billion_is_within_twice_llamas_at_zero(blockwise, dtype):
    def rms_error(model, expected, **inputs):
        return (copy.deepcopy(model).to(dtype)(ids, **inputs).logits - expected).square().mean().sqrt()

    ids, model = random_ids(4, 24), tiny_model(blockwise=blockwise)
    rope = tiny_model(position_embedding_type="rope", blockwise=False)
    llamas = rms_error(llama_twin(rope), torch.stack([reference.logits(rope, row) for row in ids]))
    expected = torch.stack([reference.logits(model, row) for row in ids])
    assert rms_error(model, expected, position_ids=torch.arange(24)[None] + 10**9) < 2 * llamas


@torch.no_grad()
def test_ten_thousand_tokens_in_fp16_are_finite_and_do_not_depend_on_where_they_stand():
    model, ids = tiny_model().half(), random_ids(1, 10_000)
    logits = model(ids).logits
    assert logits.isfinite().all()
    assert torch.equal(model(ids, position_ids=torch.arange(10_000) + 4 * 10**12).logits, logits)


def test_rounding_the_weights_leaves_the_rotations_alone():
    model, ids = tiny_model(), random_ids(21)
    model.to(torch.bfloat16)(ids[None])
    reference.assert_matches(model.float(), ids)


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize(("query", "first"), [(7, 0), (8, 4), (11, 4)])
def test_a_query_depends_on_exactly_its_two_blocks(query, first, implementation):
    model = tiny_model(num_hidden_layers=1, attn_implementation=implementation)
    embeds = model.get_input_embeddings()(random_ids(1, 14)).detach().requires_grad_()
    model(inputs_embeds=embeds).logits[0, query].sum().backward()
    assert embeds.grad[0].any(dim=1).nonzero().flatten().tolist() == list(range(first, query + 1))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("width", [6, 13])
def test_padding_gives_finite_logits_and_gradients(width, scheme, dtype):
    model = tiny_model(position_embedding_type=scheme).to(dtype)
    ids, mask = left_padded([random_ids(2), random_ids(width), random_ids(0)])
    logits = model(ids, attention_mask=mask).logits
    logits.float().mean().backward()
    assert logits.isfinite().all()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())


@pytest.mark.parametrize("kind", ["plain", "padded", "packed", "tiny documents"])
def test_training_runs_on_fused_kernels_in_linear_memory(kind):
    def largest_tensor(length):
        ids, columns = random_ids(1, length), torch.arange(length)[None]
        inputs = {
            "plain": {},
            "padded": {"attention_mask": columns % 7 > 0},
            "packed": {"position_ids": columns % 75},
            "tiny documents": {"position_ids": columns % 2},
        }[kind]
        with KernelLog() as log:
            model(ids, labels=ids, **inputs).loss.backward()
        assert len([name for name in log.names if "flash_attention" in name]) == 2  # Forward and backward.
        return log.largest

    model = tiny_model(training_length=64, num_sink_tokens=2).train()
    assert largest_tensor(4096) <= 4.2 * largest_tensor(1024) <= 4.2 * 1024 * 100


def test_masks_reach_the_kernel_additive_in_the_querys_dtype_with_a_key_for_every_query(monkeypatch):
    kernel, calls = torch.nn.functional.scaled_dot_product_attention, []

    def checked(query, key, value, attn_mask, **kwargs):
        calls.append(attn_mask)
        assert attn_mask.dtype == query.dtype == torch.bfloat16
        assert set(attn_mask.unique().tolist()) == {0, -torch.inf}
        assert (attn_mask == 0).any(-1).all()
        return kernel(query, key, value, attn_mask, **kwargs)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", checked)
    with torch.autocast("cpu", torch.bfloat16):
        for width in (6, 13):
            tiny_model()(*left_padded([random_ids(2), random_ids(width), random_ids(0)]))
    assert len(calls) == 4


@pytest.mark.parametrize("sinks", [0, 2])
def test_attention_weights_have_a_column_for_every_token(sinks):
    model, ids, scores = tiny_model(num_sink_tokens=sinks), random_ids(18), []
    reference.logits(model, ids, record=scores)
    expected = torch.stack(scores).softmax(-1)
    first = model(ids[None, :17], output_attentions=True)
    last = model(ids[None, 17:], cache=first.cache, output_attentions=True)
    assert_close(torch.cat(first.attentions), expected[..., :17, :17])
    assert_close(torch.cat(last.attentions), expected[..., 17:, :])


def test_attention_weights_keep_their_layers_index_beside_retention():
    model, ids, scores = tiny_model(retention_layers=[0]), random_ids(18), []
    reference.logits(model, ids, record=scores)
    retention, attention = model(ids[None], output_attentions=True).attentions
    assert retention is None
    assert_close(attention[0], scores[0].softmax(-1))


def test_rotations_without_a_table_match_the_reference(monkeypatch):
    monkeypatch.setattr(xpos, "MAX_TABLE_SIZE", 0)
    for length in (7, 21):
        reference.assert_matches(tiny_model(num_sink_tokens=1), random_ids(length))


@pytest.mark.parametrize("name", ["sdpa", "eager", "xpos_blockwise"])
def test_the_attention_implementation_reads_back(name):
    assert tiny_model(attn_implementation=name).config._attn_implementation == name
    model = tiny_model()
    model.set_attn_implementation(name)
    assert model.config._attn_implementation == name


def test_logits_to_keep_by_count_and_by_index():
    model, ids = tiny_model(), random_ids(2, 30)
    logits = model(ids).logits
    assert_close(model(ids, logits_to_keep=3).logits, logits[:, -3:])
    assert_close(model(ids, logits_to_keep=99).logits, logits)
    assert_close(model(ids, logits_to_keep=torch.tensor([0, 7])).logits, logits[:, [0, 7]])
    assert_close(model(ids, return_dict=False)[0], logits)


@pytest.mark.parametrize("tied", [False, True])
def test_resizing_the_vocabulary_keeps_the_old_logits(tied):
    model, ids = tiny_model(tie_word_embeddings=tied), random_ids(1, 11)
    before = model(ids).logits
    model.resize_token_embeddings(60, mean_resizing=False)
    output = model(ids, labels=ids)
    assert output.logits.shape[-1] == 60
    assert_close(output.logits[..., :50], before)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied


def gradients(model, run=None, **inputs):
    model.zero_grad()
    (model if run is None else run)(**inputs).loss.backward()
    return torch.cat([weight.grad.flatten() for weight in model.parameters()])


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_leaves_gradients_alone(reentrant):
    model, ids = tiny_model(retention_layers=[1]).train(), random_ids(2, 19)
    inputs = {"input_ids": ids, "labels": ids, "position_ids": torch.arange(19)[None] % 11}
    expected, runs = gradients(model, **inputs), []
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: runs.append(1))
    assert_close(gradients(model, **inputs), expected)
    assert len(runs) == 2


@pytest.mark.parametrize("kind", ["short", "short and packed", "long", "padded and packed"])
def test_compiles_as_one_graph_unasked(kind):
    torch.compiler.reset()
    model, ids = tiny_model(num_sink_tokens=1).train(), random_ids(2, 8 if "short" in kind else 19)
    inputs, graphs = {"input_ids": ids, "labels": ids}, CompileCounterWithBackend("aot_eager")
    if kind == "short and packed":
        inputs |= {"position_ids": torch.arange(8)[None] % 5, "use_cache": False}
    if kind == "padded and packed":
        inputs |= {"attention_mask": ids > 9, "position_ids": torch.arange(19)[None] % 11}
    expected, compiled = gradients(model, **inputs), torch.compile(model, backend=graphs)
    assert_close(gradients(model, compiled, **inputs), expected)
    if "position_ids" in inputs:  # Other documents, and so another number of tiles.
        inputs["position_ids"] = inputs["position_ids"] % 2
        assert_close(gradients(model, compiled, **inputs), gradients(model, **inputs))
    assert graphs.frame_count == 1


@pytest.mark.parametrize("setup", ["checkpointed", "layer by layer"])
def test_compiles_once_for_all_layers(setup):
    torch.compiler.reset()
    model, graphs = tiny_model(num_hidden_layers=3).train(), []
    if setup == "checkpointed":
        model.activation_checkpointing_enable({"use_reentrant": False})

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    for module in [model] if setup == "checkpointed" else model.model.layers:
        module.compile(fullgraph=True, backend=backend)
    model(random_ids(2, 8), use_cache=False)
    assert len(graphs) == 1


def test_layers_and_projections_may_be_wrapped():
    class Wrapper(torch.nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, *args, **kwargs):
            return self.inner(*args, **kwargs)

    model, ids = tiny_model(retention_layers=[1]), random_ids(1, 13)
    expected, layers = model(ids).logits, model.model.layers
    layers[0].self_attn.q_proj = Wrapper(layers[0].self_attn.q_proj)
    layers[0], layers[1] = Wrapper(layers[0]), Wrapper(layers[1])
    assert torch.equal(model(ids).logits, expected)


def test_device_map_with_a_layer_on_disk(tmp_path):
    model, ids = tiny_model(), random_ids(1, 21)
    model.save_pretrained(tmp_path)
    places = dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.norm", "lm_head"], "cpu")
    for device_map in ("auto", places | {"model.layers.1": "disk"}):
        loaded = AutoModelForCausalLM.from_pretrained(tmp_path, device_map=device_map, offload_folder=tmp_path / "off")
        assert loaded.generate(ids, max_new_tokens=6).tolist() == model.generate(ids, max_new_tokens=6).tolist()


def test_other_architectures_cannot_use_our_attention():
    with pytest.raises(ValueError, match=r"xpos_blockwise.* is not supported"):
        LlamaForCausalLM(LlamaConfig(**SHAPE, attn_implementation="xpos_blockwise"))


@pytest.mark.parametrize("name", ["flash_attention_2", "flex_attention", "paged|eager", "someone/kernel"])
def test_other_attention_is_refused(name):
    with pytest.raises(ValueError, match="attn_implementation must be"):
        XPosForCausalLM(XPosConfig(**SHAPE, attn_implementation=name))
    with pytest.raises(ValueError, match="attn_implementation must be"):
        tiny_model().set_attn_implementation(name)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"attention_mask": torch.ones(1, 1, 4, 4)}, "2D tensor"),
        ({"attention_mask": torch.ones(1, 5)}, r"shape \(1, 4\)"),
        ({"attention_mask": torch.tensor([[1, 1, 2, 2]])}, "only 0 and 1"),
        ({"position_ids": torch.arange(3)[None]}, "position_ids must be integers"),
        ({"position_ids": torch.arange(4)[None] - 1}, "negative"),
        ({"is_causal": False}, "is_causal"),
        ({"cu_seq_lens_q": torch.tensor([0, 2, 4])}, "position_ids that restart"),
        ({"inputs_embeds": torch.zeros(1, 4, 32)}, "exactly one"),
    ],
)
def test_input_that_cannot_be_honoured_is_refused(inputs, message):
    with pytest.raises(ValueError, match=message):
        tiny_model()(random_ids(1, 4), **inputs)


@pytest.mark.parametrize("fields", [{"num_sink_tokens": 2}, {"retention_layers": [0]}, {"lookback_keys": 2}], ids=str)
@torch.no_grad()
def test_a_prefill_in_chunks_skips_as_forward_does_and_can_be_left(fields):
    model, ids, lengths = tiny_model(**fields), random_ids(1, 99), []
    expected = model(ids, logits_to_keep=1, prefill_chunk_size=4, on_chunk=lengths.append).logits[:, 0]
    cache = XPosCache(model.config)
    abandoned = prefill_in_chunks(model, ids, cache, 4)
    assert next(abandoned) is None
    abandoned.close()
    assert cache.get_seq_length() == 0
    *pauses, logits = prefill_in_chunks(model, ids, cache, 4)
    assert (pauses, cache.get_seq_length()) == ([None] * (len(lengths) - 1), 99)
    assert torch.equal(logits, expected)
    assert sum(lengths) == (13 if "num_sink_tokens" in fields else 99)
