import copy
import warnings
import weakref

import pytest
import reference
import torch
from helpers import SHAPE, assert_close, enlarge, error, left_padded, random_ids, stored_bytes, tiny_model
from peft import LoraConfig, get_peft_model
from transformers import CompileConfig, DynamicCache, LlamaConfig, LlamaForCausalLM, TextIteratorStreamer, pipeline

from xpos_hf import XPosCache
from xpos_hf.model import planning

VARIANTS = {
    "no sinks": {},
    "sinks": {"num_sink_tokens": 4},
    "alibi": {"position_embedding_type": "alibi", "num_sink_tokens": 1},
    "full": {"blockwise": False},
    "mixed": {"retention_layers": [0], "num_sink_tokens": 4},
    "retention": {"retention_layers": [0, 1]},
    "global": {"global_layers": [0], "num_sink_tokens": 1},
}
every_model = pytest.mark.parametrize("model", VARIANTS, indirect=True)
attention_only = pytest.mark.parametrize("model", ["no sinks", "sinks", "full", "global"], indirect=True)
bounded = pytest.mark.parametrize("model", ["no sinks", "sinks"], indirect=True)


@pytest.fixture
def model(request):
    return tiny_model(**VARIANTS[request.param])


def generate(model, ids=None, count=12, **options):
    return model.generate(
        ids, max_new_tokens=count, pad_token_id=0, return_dict_in_generate=True, output_logits=True, **options
    )


@torch.no_grad()
def assert_equals_one_pass(model, output):
    """Each row's logits, against an uncached pass over its real tokens. Only padding has the id 0."""
    count = len(output.logits)
    for row, logits in zip(output.sequences, torch.stack(output.logits, dim=1), strict=True):
        text = torch.cat([row[:-count][row[:-count] != 0], row[-count:-1]])
        assert_close(logits, model(text[None], use_cache=False).logits[0, -count:])


def ring_bytes(model, rows=1):
    config = model.config
    return rows * config.num_hidden_layers * (8 + config.num_sink_tokens) * 2 * config.num_key_value_heads * 8 * 4


def columns_read(model):
    """Fills with the width of each layer's input."""
    widths = []
    for layer in model.model.layers:
        layer.register_forward_pre_hook(lambda _, args: widths.append(args[0].shape[1]))
    return widths


@every_model
@pytest.mark.parametrize("length", [1, 3, 7, 8, 9, 21])
def test_greedy_decoding_matches_the_reference(model, length):
    output = generate(model, random_ids(1, length), 20)
    assert_close(torch.cat(output.logits), reference.logits(model, output.sequences[0, :-1])[-20:])


@every_model
@pytest.mark.parametrize(
    "options", [{}, {"do_sample": True, "num_return_sequences": 2}, {"prefill_chunk_size": 5}, {"use_cache": False}]
)
def test_uneven_batches_with_holes(model, options):
    ids, _ = left_padded([random_ids(length, seed=length) for length in (2, 6, 15, 70)])
    ids[3, [1, 30, 61, 62, 66]] = ids[2, -3] = 0
    assert_equals_one_pass(model, generate(model, ids, attention_mask=(ids != 0).long(), **options))


@every_model
def test_beams_equal_those_without_a_cache(model):
    ids, mask = left_padded([random_ids(5), random_ids(30)])
    options = {"attention_mask": mask, "num_beams": 3, "num_return_sequences": 2, "output_scores": True}
    cached, plain = generate(model, ids, **options), generate(model, ids, use_cache=False, **options)
    assert torch.equal(cached.sequences, plain.sequences)
    assert_close(cached.sequences_scores, plain.sequences_scores)


@every_model
@pytest.mark.parametrize("chunk", [None, 3])
def test_inputs_embeds(model, chunk):
    ids, mask = left_padded([random_ids(5), random_ids(30)])
    embeds = model.get_input_embeddings()(ids)
    output = generate(model, inputs_embeds=embeds, attention_mask=mask, prefill_chunk_size=chunk)
    assert_close(torch.stack(output.logits), torch.stack(generate(model, ids, attention_mask=mask).logits))


@every_model
@pytest.mark.parametrize("keyword", ["cache", "past_key_values"])
@pytest.mark.parametrize("added", [0, 5, 40])
@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
def test_continuing_from_a_copied_cache(model, added, keyword):
    ids, mask = left_padded([random_ids(3), random_ids(23)])
    with torch.inference_mode():
        first = generate(model, ids, 3, attention_mask=mask, suppress_tokens=[0])
    ids = torch.cat([first.sequences, random_ids(2, added)], dim=1)
    for cache in (copy.deepcopy(first.cache), first.cache):
        output = generate(model, ids, attention_mask=(ids != 0).long(), **{keyword: cache})
        assert_equals_one_pass(model, output)
        assert cache.get_seq_length() == output.sequences.shape[1] - 1


@every_model
@torch.no_grad()
def test_beams_from_a_callers_cache(model):
    ids = random_ids(1, 23)
    output = generate(model, ids, cache=model(ids[:, :14]).cache, num_beams=3)
    assert torch.equal(output.sequences, generate(model, ids, num_beams=3).sequences)


@attention_only
@pytest.mark.parametrize("drafter", ["lookup", "xpos", "itself", "llama"])
@pytest.mark.parametrize("start", ["fresh", "padded", "cached"])
@torch.no_grad()
def test_drafted_decoding(model, drafter, start):
    ids = torch.cat([random_ids(1, 9)] * 4 + [random_ids(1, 3)], dim=1)
    ids[0, :5] *= start != "padded"
    options = {"attention_mask": (ids != 0).long(), "suppress_tokens": [0]}
    expected = generate(model, ids, 24, **options)
    if start == "cached":
        options["cache"] = model(ids[:, :18]).cache
    if drafter == "lookup":
        options["prompt_lookup_num_tokens"] = 5
    else:
        drafters = {
            "xpos": tiny_model(seed=1),
            "itself": model,
            "llama": enlarge(LlamaForCausalLM(LlamaConfig(**SHAPE))),
        }
        options["assistant_model"] = drafters[drafter]
        drafters[drafter].generation_config.update(num_assistant_tokens=5, assistant_confidence_threshold=0.0)
    output = generate(model, ids, 24, **options)
    assert torch.equal(output.sequences, expected.sequences)
    assert_equals_one_pass(model, output)

    model(random_ids(1, 30), cache=output.cache)
    assert stored_bytes(output.cache) == ring_bytes(model) or model.config.keeps_every_key


@bounded
def test_only_the_blocks_that_matter_are_read(model):
    ids, widths, sinks = random_ids(1, 100_000), columns_read(model), model.config.num_sink_tokens
    seen = []
    with warnings.catch_warnings(action="error"):
        output = generate(model, ids, 1, logits_processor=[lambda ids, scores: (seen.append(ids.shape[1]), scores)[1]])
    assert widths == [12 + sinks, 8 + sinks]
    assert seen == [100_000]
    assert torch.equal(output.sequences[:, :-1], ids)
    assert output.cache.get_seq_length() == 100_000
    assert stored_bytes(output.cache) == ring_bytes(model)
    history = output.cache.history
    assert all(field.untyped_storage().nbytes() < 200 for field in (*history.slots, *history.last))

    widths.clear()
    with pytest.warns(UserWarning, match="default `max_length`"):  # As for any model, when no length is given.
        assert model.generate(ids, prefill_chunk_size=6).shape == (1, 100_020)
    assert max(widths) <= 6 + sinks
    assert sum(widths[::2]) == 12 + sinks + 19


@pytest.mark.parametrize("length", [5, 8])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_the_last_layer_of_a_short_prompt_computes_only_what_is_wanted(length, dtype):
    model, widths = tiny_model().to(dtype), []
    for layer in model.model.layers:
        layer.mlp.register_forward_pre_hook(lambda _, inputs: widths.append(inputs[0].shape[1]))
    ids, mask = left_padded([random_ids(length), random_ids(3)])
    logits = model(ids, mask, logits_to_keep=2).logits
    assert widths == [length, 2]
    for row, real, actual in zip(ids, mask.bool(), logits, strict=True):
        assert_close(actual, reference.logits(model, row[real])[-2:], 1e-4 if dtype == torch.float32 else 0.05)


@pytest.mark.parametrize("sinks", [0, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_long_prompt_goes_in_chunks_that_still_skip(monkeypatch, sinks, dtype):
    model = tiny_model(num_hidden_layers=12, num_sink_tokens=sinks).to(dtype)
    ids, mask = left_padded([random_ids(203), random_ids(77), random_ids(9)])
    widths = columns_read(model)
    whole, read_whole = generate(model, ids, 6, attention_mask=mask), sum(widths)
    widths.clear()
    monkeypatch.setitem(planning.CHUNK_TOKENS, "cpu", 8)
    chunked = generate(model, ids, 6, attention_mask=mask)
    assert max(widths) == 8 + sinks
    assert sum(widths) <= read_whole + 3 * 12  # A layer with nothing to read in a chunk takes one column.
    assert_close(chunked.logits[0], whole.logits[0], 1e-4 if dtype == torch.float32 else 0.05)
    assert stored_bytes(chunked.cache) == stored_bytes(whole.cache)
    if dtype == torch.float32:
        assert_equals_one_pass(model, chunked)


@pytest.mark.parametrize("blocks", [2, 3, 9])
@pytest.mark.parametrize("chunk", [None, 4])
@torch.no_grad()
def test_prompt_prefill_blockss_the_sinks_and_that_many_blocks(blocks, chunk):
    model, ids = tiny_model(num_hidden_layers=4, num_sink_tokens=2, prompt_blocks=blocks), random_ids(1, 63)
    kept = torch.cat([torch.arange(2), torch.arange(64 - 4 * blocks, 63)])
    logits = generate(model, ids, 1, prefill_chunk_size=chunk).logits[0][0]
    assert_close(logits, reference.logits(model, ids[0, kept], kept)[-1])
    assert (error(logits, reference.logits(model, ids[0])[-1]) < 1e-4) == (blocks > 4)


@pytest.mark.parametrize("asked", ["output_hidden_states", "output_attentions"])
def test_nothing_is_skipped_when_every_column_is_asked_for(asked):
    model = tiny_model()
    widths = columns_read(model)
    output = generate(model, random_ids(1, 40), 2, **{asked: True})
    assert widths == [40, 40, 1, 1]
    assert_equals_one_pass(model, output)


@bounded
@torch.no_grad()
def test_a_step_writes_in_place(model):
    cache = model(random_ids(2, 21)).cache
    addresses = [layer.keys.data_ptr() for layer in cache.layers]
    for _ in range(10):
        before = cache.layers[0].keys.clone()
        model(random_ids(2, 1), cache=cache)
        assert (cache.layers[0].keys != before).any(dim=(0, 1, 3)).sum() <= 1
    assert [layer.keys.data_ptr() for layer in cache.layers] == addresses
    assert stored_bytes(cache) == ring_bytes(model, rows=2)


@bounded
@torch.no_grad()
def test_cropping_is_exact_or_refused(model):
    ids = random_ids(1, 23)
    expected, cache = model(ids).logits, model(ids).cache
    cache.crop(-3)
    with pytest.raises(ValueError, match="cannot go back to 19"):
        cache.crop(-1)
    assert_close(model(ids[:, 20:], cache=cache).logits, expected[:, 20:])
    with pytest.raises(ValueError, match="cannot go back to 19"):
        cache.crop(-4)
    cache.reset()
    assert_close(model(ids, cache=cache).logits, expected)


@pytest.mark.parametrize("model", ["no sinks", "sinks", "mixed"], indirect=True)
@pytest.mark.parametrize("padded", [False, True])
def test_a_static_cache_decodes_in_one_graph(model, padded):
    torch.compiler.reset()
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    config = CompileConfig(fullgraph=True, backend=backend, mode=None)
    config._compile_all_devices = True
    for length in (3, 30):
        ids, mask = left_padded([random_ids(2 if padded else length, seed=1), random_ids(length)])
        output = generate(model, ids, attention_mask=mask, cache_implementation="static", compile_config=config)
        assert_equals_one_pass(model, output)
    assert len(graphs) == 1
    assert output.cache.is_compileable
    assert not XPosCache(model.config).is_compileable


@bounded
def test_a_compiled_forward_also_reads_the_prompt(model):
    torch.compiler.reset()
    ids, mask = left_padded([random_ids(2), random_ids(30)])
    plain = copy.deepcopy(model)
    model.forward = torch.compile(model.forward, fullgraph=True, backend="eager")
    assert_equals_one_pass(plain, generate(model, ids, attention_mask=mask, cache_implementation="static"))


@bounded
def test_lora_on_top(model):
    config = LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "k_proj"], init_lora_weights=False)
    adapted = get_peft_model(model, config).eval()
    assert_equals_one_pass(adapted, generate(adapted, random_ids(1, 40)))


@pytest.mark.parametrize("sinks", [0, 4])
def test_pipeline_and_streamer(tokenizer, sinks):
    model = tiny_model(vocab_size=len(tokenizer), num_sink_tokens=sinks)
    prompt = "the cat sat on the mat " * 20
    ids = tokenizer(prompt, return_tensors="pt").input_ids
    streamer = TextIteratorStreamer(tokenizer, skip_prompt=True)
    new = model.generate(ids, max_new_tokens=9, use_cache=False)[0, ids.shape[1] :]
    generator = pipeline("text-generation", model=model, tokenizer=tokenizer)
    [result] = generator(prompt, max_new_tokens=9, do_sample=False, streamer=streamer, return_tensors=True)
    assert result["generated_token_ids"] == ids[0].tolist() + new.tolist()
    assert "".join(streamer) == tokenizer.decode(new)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@every_model
def test_sampling_from_padded_rows_in_16_bits(model, dtype):
    ids, mask = left_padded([random_ids(2), random_ids(13)])
    output = generate(model.to(dtype), ids, attention_mask=mask, do_sample=True)
    assert torch.stack(output.logits).isfinite().all()


@pytest.mark.parametrize("mode", ["weights", "autocast", "static", "eager"])
@pytest.mark.parametrize("scheme", ["rope", "alibi"])
@torch.no_grad()
def test_decoding_in_bf16_is_as_precise_as_one_pass_when_scores_are_large(scheme, mode):
    """Qwen2's biases add hundreds to every score, in the pairs that hardly rotate."""
    fields = {"attention_bias": True, "rope_parameters": {"rope_theta": 1e12}, "position_embedding_type": scheme}
    model, ids = tiny_model(**fields, attn_implementation="eager" if mode == "eager" else None), random_ids(4, 30)
    for layer in model.model.layers:
        for projection in (layer.self_attn.q_proj, layer.self_attn.k_proj):
            projection.weight[3::8], projection.bias[3::8] = 0, 24
    expected = torch.stack([reference.logits(model.bfloat16(), row) for row in ids])
    with torch.autocast("cpu", torch.bfloat16, enabled=mode == "autocast"):
        model.to(torch.float32 if mode == "autocast" else torch.bfloat16)
        cache = XPosCache(model.config, static=mode == "static")
        steps = torch.cat([model(column, cache=cache).logits for column in ids.split(1, dim=1)], dim=1)
        whole = model(ids).logits
    assert (steps - expected).norm() < 1.3 * (whole - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize(
    ("fields", "options", "message"),
    [
        ({}, {"attention_mask": torch.tensor([[1, 1, 1, 0]])}, "padding_side='left'"),
        ({}, {"cache": DynamicCache()}, "pass an XPosCache"),
        ({}, {"cache": XPosCache(tiny_model(training_length=16).config)}, "other .*attention_block_size"),
        ({}, {"cache_implementation": "offloaded"}, "Leave it out"),
        ({}, {"cache_implementation": "quantized"}, "Leave it out"),
        ({}, {"cache_implementation": "paged"}, "Leave it out"),
        ({}, {"cache_implementation": "static", "prompt_lookup_num_tokens": 2}, "default cache"),
        ({}, {"inputs_embeds": torch.zeros(1, 4, 32), "prompt_lookup_num_tokens": 2}, "no inputs_embeds"),
        ({"blockwise": False}, {"cache_implementation": "static"}, "default cache"),
        ({"retention_layers": [1]}, {"prompt_lookup_num_tokens": 2}, "retention layer"),
    ],
)
def test_what_cannot_work_is_refused_with_a_remedy(fields, options, message):
    with pytest.raises(ValueError, match=message):
        generate(tiny_model(**fields), random_ids(1, 4), **options)


def test_a_prompt_that_adds_nothing_to_its_cache_is_refused():
    model, ids = tiny_model(), random_ids(1, 9)
    with pytest.raises(ValueError, match="at least one more"):
        generate(model, ids, cache=model(ids).cache)


@pytest.mark.parametrize("cached", [5, 18])
def test_continuing_with_only_the_new_tokens_and_the_whole_mask(cached):
    model, ids = tiny_model(), random_ids(1, 23)
    output = generate(model, ids[:, cached:], attention_mask=torch.ones_like(ids), cache=model(ids[:, :cached]).cache)
    assert_close(torch.cat(output.logits), torch.cat(generate(model, ids).logits))


@every_model
def test_a_second_turn_after_one_row_ended_early(model):
    ids = random_ids(2, 9)
    early_token = int(generate(model, ids, 1, suppress_tokens=[0]).sequences[0, -1])
    first = generate(model, ids, 6, eos_token_id=early_token, suppress_tokens=[0])
    ids = torch.cat([first.sequences, random_ids(2, 2)], dim=1)
    with pytest.raises(ValueError, match="other cached tokens as padding"):
        model(ids[:, -3:], attention_mask=ids != 0, cache=first.cache)
    assert_equals_one_pass(model, generate(model, ids, attention_mask=(ids != 0).long(), cache=first.cache))


@pytest.mark.parametrize(
    "fields", [{"global_layers": [2]}, {"global_layers": [0, 3]}, {"lookback_keys": 2}, {}], ids=str
)
def test_early_exit_on_a_long_prompt_gives_the_greedy_tokens(fields):
    model, ids = tiny_model(num_hidden_layers=4, **fields), random_ids(1, 45)
    assert torch.equal(generate(model, ids, assistant_early_exit=2).sequences, generate(model, ids).sequences)


def test_a_failed_early_exit_leaves_the_model_whole():
    model, ids = tiny_model(num_hidden_layers=4), random_ids(1, 23)
    expected = model(ids).logits
    with model.lm_head.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        generate(model, ids, assistant_early_exit=2)
    assert torch.equal(model(ids).logits, expected)


@pytest.mark.parametrize("drafter", [{"assistant_model": tiny_model(1)}, {"assistant_early_exit": 1}])
def test_drafting_after_a_pad_token_that_is_text(drafter):
    model, ids = tiny_model(), random_ids(1, 23)
    ids[0, -1] = 0
    drafted, plain = (generate(model, ids, attention_mask=torch.ones_like(ids), **more) for more in (drafter, {}))
    assert torch.equal(drafted.sequences, plain.sequences)


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu", torch.float16)])
@torch.no_grad()
def test_a_cache_outlives_the_mode_that_it_was_made_in(mode, static):
    model, ids = tiny_model(), random_ids(1, 23)
    with mode():
        cache = model(ids[:, :-1], cache=XPosCache(model.config, static=static)).cache
    assert_close(model(ids[:, -1:], cache=cache).logits, model(ids).logits[:, -1:], tolerance=1e-2)  # Keys in fp16.


def test_a_layers_mask_is_freed_before_the_layer_after_next():
    model, layouts, alive = tiny_model(num_hidden_layers=5), [], []

    def watch(_, args, kwargs):
        layouts.append(weakref.ref(kwargs["layout"]))
        alive.append(sum(layout() is not None for layout in layouts))

    for layer in model.model.layers:
        layer.register_forward_pre_hook(watch, with_kwargs=True)
    generate(model, random_ids(1, 100), 1)
    assert len(alive) == 5
    assert max(alive) <= 2
