"""Models that score the same tokens are compared document by document."""

import json
from statistics import fmean, stdev

import pytest
from helpers import spaced_tokenizer, tiny_model

from xpos_hf import XPosForCausalLM
from xpos_hf.data import load_documents
from xpos_hf.evaluation import evaluate, leading_tokens, report

OPTIONS = {"lengths": [64], "max_documents": 6, "progress": False, "split": "train"}


def test_the_difference_is_the_mean_over_documents_with_its_own_error(corpus, tokenizer, tmp_path):
    for seed in (0, 1):
        tiny_model(seed, vocab_size=300).save_pretrained(tmp_path / str(seed))
        tokenizer.save_pretrained(tmp_path / str(seed))
    folders = [tmp_path / "0", tmp_path / "1"]
    results = evaluate(folders, corpus, tmp_path / "out", measures=["perplexity", "documents"], **OPTIONS)
    rows = leading_tokens(load_documents(corpus), tokenizer, 64, max_documents=6).tokens[:, None]
    first, second = ([XPosForCausalLM.from_pretrained(x)(row, labels=row).loss.item() for row in rows] for x in folders)
    differences = [ours - theirs for ours, theirs in zip(second, first, strict=True)]
    expected = fmean(differences), stdev(differences) / 6**0.5

    saved = json.loads((tmp_path / "out/results.json").read_text())["models"]
    point = saved[1]["perplexity"]["64"]
    assert point["loss_by_document"] == pytest.approx(second, abs=1e-5)
    assert (point["difference"], point["difference_error"]) == pytest.approx(expected, abs=1e-5)
    wholes = [entry["documents"]["whole"] for entry in saved]
    assert wholes[1]["difference"] == pytest.approx(wholes[1]["loss"] - wholes[0]["loss"])
    assert abs(wholes[1]["difference"]) > 1e-3
    table = next(table for table in report.tables(results) if "paired" in table.title)
    assert table.rows == [["1", "{:+.4f} ± {:.4f}".format(*expected)]]


def test_masks_are_compared_and_other_tokens_are_not(trained, corpus, tmp_path):
    tokenizer = spaced_tokenizer()
    tiny_model(vocab_size=len(tokenizer)).save_pretrained(tmp_path / "other")
    tokenizer.save_pretrained(tmp_path / "other")
    options = OPTIONS | {"measures": ["perplexity"], "masks": ["blockwise", "full"]}
    results = evaluate([trained, tmp_path / "other"], corpus, tmp_path / "out", **options)
    assert ["difference" in entry["perplexity"]["64"] for entry in results["models"]] == [False, True, False, False]
    blockwise, full = (entry["perplexity"]["64"] for entry in results["models"][:2])
    assert full["difference"] == pytest.approx(full["loss"] - blockwise["loss"])
    assert abs(full["difference"]) > 1e-6
