import math
from statistics import fmean, stdev

import pytest
import reference
import torch
from helpers import SHAPE, assert_close, random_ids, sentences, tiny_model
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.modeling_outputs import CausalLMOutput

from xpos_hf.errors import InputError
from xpos_hf.evaluation import (
    attention_resolution,
    design_curve,
    document_perplexity,
    leading_tokens,
    perplexity_by_length,
    recall_by_distance,
    retrieval_by_length,
    scoring,
)
from xpos_hf.evaluation.perplexity import Sample
from xpos_hf.evaluation.resolution import mean_scores, measure_resolution, score_sums
from xpos_hf.evaluation.variants import variants_of


def own_loss(model, ids):
    return model(ids[None], labels=ids[None]).loss.item()


@pytest.mark.parametrize("length", [6, 10, 24])
def test_perplexity_is_the_models_own_loss_on_the_same_targets(length):
    model, tokens = tiny_model(), random_ids(3, 25)
    pieces = [row[start : start + length + 1] for row in tokens for start in range(0, 24, length)]
    nats = sum(own_loss(model, piece) * (len(piece) - 1) for piece in pieces)
    result = perplexity_by_length(model, Sample(tokens, 100, 3), [length])[length]
    assert result.perplexity == pytest.approx(math.exp(nats / 72), rel=1e-5)
    assert result.bits_per_byte == pytest.approx(nats / math.log(2) / 100, rel=1e-5)
    first = [own_loss(model, piece[:2]) for piece in pieces if len(piece) > length]
    assert result.loss_by_position[0] == pytest.approx(sum(first) / len(first), rel=1e-5)


def test_documents_that_are_too_short_are_counted_or_explained(tokenizer):
    text = "the café and the cat"
    tokens = tokenizer(text).input_ids
    sample = leading_tokens(["the", text, text + " sat"], tokenizer, len(tokens) - 1)
    assert (sample.tokens.tolist(), sample.documents_read) == ([tokens, tokens], 3)
    assert sample.target_bytes == 2 * len(text.removeprefix(tokenizer.decode(tokens[:1])).encode())
    with pytest.raises(InputError, match=f"Lengths up to {len(tokens) - 1} would work"):
        leading_tokens(["the", text], tokenizer, 99)


@pytest.mark.parametrize("fields", [{}, {"num_sink_tokens": 2}, {"retention_layers": [0]}, {"global_layers": [0]}])
def test_a_whole_document_goes_through_the_cache_with_the_result_of_one_pass(tokenizer, monkeypatch, fields):
    monkeypatch.setattr(scoring, "TOKENS_AT_ONCE", 30)
    model, [text], widths = tiny_model(vocab_size=300, **fields), sentences(1, words=200), []
    expected = own_loss(model, torch.tensor(tokenizer(text).input_ids))
    model.register_forward_pre_hook(lambda _, args: widths.append(args[0].shape[1]))
    assert document_perplexity(model, tokenizer, [text]).loss == pytest.approx(expected, rel=1e-5)
    assert max(widths) <= 30


def test_resolution_of_known_curves():
    assert attention_resolution(torch.tensor([math.log(3), 0, -math.inf]) + 1000) == pytest.approx(7 / 16, rel=1e-4)
    assert attention_resolution(torch.zeros(5)) == 0
    assert attention_resolution(design_curve(8193)) == pytest.approx(0.42069, abs=1e-5)
    assert attention_resolution(design_curve(8193, scale_base=None)) == pytest.approx(0.41164, abs=1e-5)
    for curve in (torch.zeros(2, 2), torch.tensor([0, math.nan]), torch.tensor([])):
        with pytest.raises(InputError):
            attention_resolution(curve)


@pytest.mark.parametrize("length", [7, 22])
@pytest.mark.parametrize("at_once", [9, 4096])
@pytest.mark.parametrize(
    "fields",
    [{}, {"num_sink_tokens": 2}, {"blockwise": False}, {"position_embedding_type": "alibi"}, {"retention_layers": [0]}],
)
def test_mean_scores_match_the_references_dense_ones(monkeypatch, fields, at_once, length):
    monkeypatch.setattr(scoring, "TOKENS_AT_ONCE", at_once)
    model, rows, records = tiny_model(**fields), random_ids(2, length), [[], []]
    for row, record in zip(rows, records, strict=True):
        reference.logits(model, row, record=record)
    block = torch.arange(length) // 4
    displaced = (block[:, None] - block > 1) & model.config.blockwise
    for curve, *dense in zip(map(mean_scores, score_sums(model, rows).values()), *records, strict=True):
        scores = torch.stack(dense).masked_fill(displaced, -math.inf)
        diagonals = [scores.diagonal(-t, -2, -1) for t in range(length)]
        expected = torch.stack([diagonal[diagonal.isfinite()].mean() for diagonal in diagonals])
        assert torch.equal(curve == -math.inf, expected.isnan())
        assert_close(curve[curve.isfinite()], expected[curve.isfinite()])


@pytest.mark.parametrize("blockwise", [True, False])
def test_recall_is_zero_exactly_beyond_the_reach(blockwise):
    model = tiny_model(blockwise=blockwise, num_sink_tokens=2)
    recall = recall_by_distance(model, Sample(random_ids(2, 90), 1, 2), [2, 12], passage_tokens=4)
    assert recall[2].standard_error > 1e-3
    assert (abs(recall[12].gain) + recall[12].standard_error < 1e-6) == blockwise


def test_a_model_that_copies_has_a_large_recall():
    class Copier(torch.nn.Module):
        """Bets on the token that stood 10 places before the next one."""

        config, device = tiny_model().config, "cpu"

        def forward(self, ids, use_cache):
            return type("Output", (), {"logits": 5.0 * torch.nn.functional.one_hot(ids.roll(9, 1), 50)})

    recall = recall_by_distance(Copier(), Sample(random_ids(2, 90), 1, 2), [6, 7], passage_tokens=4)
    assert recall[6].gain > 4.5
    assert abs(recall[7].gain) < 0.5


class Reader(torch.nn.Module):
    """Bets on what followed the longest earlier match of the last tokens, if that lies within `reach`."""

    device = "cpu"

    def __init__(self, reach):
        super().__init__()
        self.reach = reach

    def forward(self, ids, use_cache, logits_to_keep):
        self.length, text, logits = (
            ids.shape[1],
            "".join(map(chr, ids[0].tolist())),
            torch.zeros(1, logits_to_keep, 300),
        )
        for row, end in enumerate(range(len(text) - logits_to_keep + 1, len(text) + 1)):
            for size in range(24, 2, -1):
                if (found := text.rfind(text[end - size : end], max(end - self.reach, 0), end - 1)) >= 0:
                    logits[0, row, ord(text[found + size])] = 20
                    break
        return CausalLMOutput(logits=logits)


@pytest.mark.parametrize(("reach", "found"), [(9999, [1, 1, 1, 1]), (2300, [0, 0, 1, 1]), (300, [0, 0, 0, 0])])
@pytest.mark.parametrize("separately", [False, True])
def test_retrieval_finds_what_was_planted_within_a_models_reach(tokenizer, reach, found, separately):
    model, tokens = Reader(reach), torch.randint(1, 300, (2, 4001), generator=torch.Generator().manual_seed(0))
    result = retrieval_by_length(model, tokenizer, Sample(tokens, 1, 2), [4000], separately=separately)[4000]
    assert model.length == 4000
    assert result.pass_key_right == [found, found]
    assert [[loss < 1 for loss in text] for text in result.passage_loss] == [found, found]
    assert result.text_loss == pytest.approx([math.log(300)] * 2, rel=0.01)
    assert result.summary()["pass_keys"] == sum(found) / 4
    with pytest.raises(InputError, match="two documents"):
        retrieval_by_length(model, tokenizer, Sample(tokens[:1], 1, 1), [4000])


@pytest.mark.parametrize("kind", ["blocks", "rereading", "llama"])
@torch.no_grad()
def test_a_question_on_its_own_gets_the_logits_of_generate(kind):
    model = tiny_model(training_length=32, reread_tokens=8 * (kind == "rereading"))
    model = LlamaForCausalLM(LlamaConfig(**SHAPE)) if kind == "llama" else model
    text, questions = random_ids(200), [random_ids(length, seed=length) for length in (3, 7)]
    options = {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
    outputs = [model.generate(torch.cat([text, question])[None], **options) for question in questions]
    asked = [(question, output.sequences[0, -5:]) for question, output in zip(questions, outputs, strict=True)]
    _, *answers = scoring.answer_logits(model, text, 4, asked)
    assert_close(torch.cat(answers), torch.cat([torch.stack(output.logits, dim=1) for output in outputs]))


def test_errors_are_those_over_the_documents():
    model, ids = tiny_model(), random_ids(5, 21)
    alone = [perplexity_by_length(model, Sample(row[None], 20, 1), [8])[8] for row in ids]
    result = perplexity_by_length(model, Sample(ids, 100, 5), [8])[8]
    assert alone[0].loss_error is None
    assert min(result.loss_error, result.bits_per_byte_error) > 1e-3
    assert result.loss_error == pytest.approx(stdev(each.loss for each in alone) / 5**0.5, rel=1e-4)
    assert result.bits_per_byte_error == pytest.approx(stdev(each.bits_per_byte for each in alone) / 5**0.5, rel=1e-4)
    assert result.perplexity_error == pytest.approx(
        math.exp(result.loss + result.loss_error) - result.perplexity, rel=0.1
    )

    others = [Sample(ids[torch.arange(5) != index], 80, 4) for index in range(5)]
    means = [fmean(measure_resolution(model, sample, 8, False)[0].values()) for sample in others]
    assert stdev(means) > 1e-6
    assert measure_resolution(model, Sample(ids, 100, 5), 8, False)[1] == pytest.approx(stdev(means) * 4 / 5**0.5)


def test_a_conversions_rereading_follows_the_mask():
    config = tiny_model(training_length=64, reread_tokens=None).config
    variants = variants_of("model", config, ["blockwise", "full", 8], None, None)
    assert [overrides["reread_tokens"] for _, overrides in variants] == [16, 0, 4]
