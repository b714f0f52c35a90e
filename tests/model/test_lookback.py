import copy

import pytest
import reference
import torch
from helpers import SHAPE, KernelLog, assert_close, enlarge, error, left_padded, random_ids, tiny_model
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

from xpos_hf import XPosCache
from xpos_hf.model import lookback, tiles

VARIANTS = {
    "xpos": {},
    "rope with sinks": {"position_embedding_type": "rope", "num_sink_tokens": 2, "qk_norm": True},
    "alibi": {"position_embedding_type": "alibi", "num_sink_tokens": 1},
    "mixed": {"retention_layers": [0], "num_hidden_layers": 3},
    "eager": {"attn_implementation": "eager"},
}


@pytest.fixture(params=VARIANTS)
def model(request):
    return tiny_model(lookback_keys=3, **VARIANTS[request.param])


def generate(model, ids, count=10, **options):
    options |= {"pad_token_id": 0, "suppress_tokens": [0], "return_dict_in_generate": True, "output_logits": True}
    return model.generate(ids, attention_mask=(ids != 0).long(), max_new_tokens=count, **options)


def assert_matches_the_reference(model, output, cached=0, earlier=()):
    count = len(output.logits)
    for row, logits in zip(output.sequences, torch.stack(output.logits, dim=1), strict=True):
        text = row[row != 0][:-1]
        looking = [*earlier, *reference.looking_back(model.config, len(text), len(text) - count, cached)]
        assert_close(logits, reference.logits(model, text, looks_back=looking)[-count:])


@pytest.mark.parametrize("length", [8, 9, 13, 30])
def test_logits_and_gradients_of_one_pass(model, length):
    reference.assert_matches(model, random_ids(length))


def test_packed_documents_fetch_only_their_own_keys(model):
    reference.assert_matches(model, random_ids(40), torch.cat([torch.arange(17), torch.arange(3), torch.arange(20)]))


def test_the_reference_notices_k_and_who_looks_back():
    model, ids = tiny_model(lookback_keys=3), random_ids(30)
    expected = reference.logits(model, ids)
    assert error(tiny_model(lookback_keys=4)(ids[None]).logits[0], expected) > 1e-3
    assert error(reference.logits(model, ids, looks_back=range(25, 30))[-1], expected[-1]) > 1e-3


def test_a_search_in_many_small_pieces_finds_the_same_keys(model, monkeypatch):
    monkeypatch.setattr(lookback, "QUERIES_AT_ONCE", 5)
    monkeypatch.setattr(lookback, "KEYS_AT_ONCE", 2)
    monkeypatch.setattr(tiles, "_SCORES_AT_ONCE", 1)
    reference.assert_matches(model, random_ids(30))


def test_queries_in_strips_change_nothing(model, monkeypatch):
    monkeypatch.setattr(tiles, "QUERIES_IN_A_STRIP", 1)
    ids, _ = left_padded([random_ids(length, seed=length) for length in (2, 11, 40)])
    ids[2, [1, 20, 36, 37]] = 0
    assert_matches_the_reference(model, generate(model, ids))


@pytest.mark.parametrize("count", [0, 3])
@pytest.mark.parametrize("variant", VARIANTS)
def test_strips_of_packed_documents(variant, count, monkeypatch):
    monkeypatch.setattr(tiles, "QUERIES_IN_A_STRIP", 2)
    model, ids = tiny_model(lookback_keys=count, **VARIANTS[variant]), random_ids(40)
    positions = torch.cat([torch.arange(17), torch.arange(1), torch.arange(2), torch.arange(20)])
    with torch.no_grad():
        assert_close(model(ids[None], position_ids=positions[None]).logits[0], reference.logits(model, ids, positions))


@pytest.mark.parametrize("width", [1024, 1055])
def test_the_quick_top_k_is_exact(width):
    scores = torch.randn(3, 50, width, generator=torch.Generator().manual_seed(0))
    scores[0, :, -3:] += 9
    scores[1, :, 5 :: width // 32] += 9  # All in one group.
    top, index = lookback._top(scores, 8)
    assert torch.equal(top.sort(descending=True).values, scores.topk(8).values)
    assert torch.equal(scores.gather(-1, index), top)


@pytest.mark.parametrize(
    "options", [{}, {"do_sample": True, "num_return_sequences": 2}, {"prefill_chunk_size": 5}, {"use_cache": False}]
)
def test_generating_from_uneven_rows_with_holes(model, options):
    ids, _ = left_padded([random_ids(length, seed=length) for length in (2, 11, 40)])
    ids[2, [1, 20, 36, 37]] = 0
    assert_matches_the_reference(model, generate(model, ids, **options))


def test_asking_for_hidden_states_and_weights_changes_no_logit(model):
    output = generate(model, random_ids(1, 30), output_hidden_states=True, output_attentions=True)
    assert_matches_the_reference(model, output)


def test_attention_weights_show_the_fetched_keys():
    model, ids, scores = tiny_model(lookback_keys=2, num_sink_tokens=1), random_ids(22), []
    reference.logits(model, ids, record=scores)
    assert_close(torch.cat(model(ids[None], output_attentions=True).attentions), torch.stack(scores).softmax(-1))


def test_logits_chosen_by_index(model):
    ids = random_ids(30)
    expected = reference.logits(model, ids, looks_back=[16, 17, 18, 19, 20, 27])
    assert_close(model(ids[None], logits_to_keep=torch.tensor([20, 27])).logits[0], expected[[20, 27]])


def test_each_beams_score_is_the_references(model):
    ids, _ = left_padded([random_ids(13), random_ids(30)])
    output = generate(model, ids, num_beams=3, num_return_sequences=2, output_scores=True, length_penalty=0.0)
    for row, score in zip(output.sequences, output.sequences_scores, strict=True):
        text = row[row != 0]
        looking = reference.looking_back(model.config, len(text) - 1, len(text) - 11)
        log_probabilities = reference.logits(model, text[:-1], looks_back=looking)[-10:].log_softmax(-1)
        assert_close(score, log_probabilities.gather(1, text[-10:, None]).sum())


@pytest.mark.parametrize("drafter", ["lookup", "itself", "blocks alone", "llama"])
def test_drafts(drafter):
    model, ids = tiny_model(lookback_keys=3, num_sink_tokens=1), random_ids(1, 9).repeat(1, 4)
    llama = enlarge(LlamaForCausalLM(LlamaConfig(**SHAPE)))
    assistant = {"itself": model, "blocks alone": tiny_model(), "llama": llama}.get(drafter)
    if assistant is not None:
        assistant.generation_config.update(num_assistant_tokens=5, assistant_confidence_threshold=0.0)
    output = generate(
        model, ids, 20, **{"assistant_model": assistant} if assistant else {"prompt_lookup_num_tokens": 5}
    )
    assert torch.equal(output.sequences, generate(model, ids, 20).sequences)
    assert_matches_the_reference(model, output)


@pytest.mark.parametrize("added", [0, 2, 20])
def test_continuing_from_a_cache_that_survived_an_interrupt(model, added):
    with torch.inference_mode():
        first = generate(model, random_ids(1, 20), 3)
    ids = torch.cat([first.sequences, random_ids(1, added, seed=1)], dim=1)

    def interrupt(text, scores):
        if text.shape[1] > ids.shape[1] + 5:
            raise KeyboardInterrupt
        return -scores

    for cache in (copy.deepcopy(first.cache), first.cache):
        with pytest.raises(KeyboardInterrupt):
            generate(model, ids, cache=cache, logits_processor=[interrupt])
        assert_matches_the_reference(model, generate(model, ids, cache=cache), cached=22, earlier=range(15, 22))


@torch.no_grad()
def test_cropping_takes_archived_keys_back_too():
    model, ids = tiny_model(lookback_keys=3), random_ids(1, 50)
    cache = model(torch.cat([ids[:, :21], random_ids(1, 2, seed=1)], dim=1)).cache
    cache.crop(-2)
    assert_close(model(ids[:, 21:], cache=cache).logits, model(ids).logits[:, 21:])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocast", [False, True])
@torch.no_grad()
def test_16_bits_cost_no_more_precision_than_without_lookback(dtype, autocast, monkeypatch):
    """With k so large that rounding cannot change which keys are fetched."""
    monkeypatch.setattr(tiles, "QUERIES_IN_A_STRIP", 2)

    def errors(model):
        expected = torch.stack([reference.logits(model.to(dtype), row) for row in ids])
        with torch.autocast("cpu", dtype, enabled=autocast):
            cache = XPosCache(model.to(torch.float32 if autocast else dtype).config)
            steps = torch.cat([model(column, cache=cache).logits for column in ids.split(1, dim=1)], dim=1)
            return torch.stack([(logits - expected).norm() for logits in (steps, model(ids).logits)])

    ids = random_ids(4, 30)
    assert (errors(tiny_model(lookback_keys=30)) < 1.5 * errors(tiny_model())).all()


def test_training_with_activation_checkpointing():
    model = tiny_model(lookback_keys=3).train()
    model.activation_checkpointing_enable()
    reference.assert_matches(model, random_ids(21))


def test_it_is_switched_on_when_loading(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    reference.assert_matches(AutoModelForCausalLM.from_pretrained(tmp_path, lookback_keys=8), random_ids(30))
    assert AutoModelForCausalLM.from_pretrained(tmp_path, lookback_keys=8).config.lookback_keys == 8


def test_what_cannot_work_is_refused():
    with pytest.raises(ValueError, match="lookback_keys must be 0 with blockwise=False"):
        tiny_model(lookback_keys=1, blockwise=False)
    with pytest.raises(ValueError, match="lookback_keys must be an integer of at least 0"):
        tiny_model(lookback_keys=-1)
    with pytest.raises(ValueError, match=r"look-back.* keep every key"):
        generate(tiny_model(lookback_keys=1), random_ids(1, 5), cache_implementation="static")


@torch.no_grad()
def test_reading_a_prompt_takes_linear_work_and_the_stored_keys_plus_a_bounded_piece():
    def read(length):
        with KernelLog() as log:
            cache = model(random_ids(1, length), logits_to_keep=1).cache
        return log, cache.layers[0].archive.buffers[0].numel()

    model = tiny_model(lookback_keys=3)
    (short, _), (long, stored) = read(16_384), read(65_536)
    assert long.total < 4.1 * short.total
    assert stored < 1.1 * 65_536 * 16
    assert long.largest <= max(stored, lookback.SCORES_AT_ONCE)


@torch.no_grad()
def test_a_pass_that_wants_all_logits_takes_linear_memory():
    with KernelLog() as log:
        tiny_model(lookback_keys=3)(random_ids(1, 6000))
    assert log.largest <= lookback.SCORES_AT_ONCE < 6000**2 / 10


@torch.no_grad()
def test_a_step_copies_no_stored_keys_and_reads_only_the_values_that_it_chose():
    model, token = tiny_model(lookback_keys=3, num_hidden_layers=1), random_ids(1, 1)
    cache = model(random_ids(1, 5000), logits_to_keep=1).cache
    output = model(token, cache=copy.deepcopy(cache), output_attentions=True)
    unused = output.attentions[0][0, :, 0, :-1].view(2, 2, -1).sum(dim=1) == 0
    archive = cache.layers[0].archive
    archive.values[0, unused] = torch.nan
    with KernelLog() as log:
        assert_close(model(token, cache=cache).logits, output.logits)
    assert cache.layers[0].archive.keys.data_ptr() == archive.keys.data_ptr()
    assert log.largest == 4 * 5001  # One score for each head and key.


def test_without_lookback_nothing_is_archived():
    cache = tiny_model()(random_ids(1, 30)).cache
    assert cache.history.archive is cache.layers[0].archive is None
