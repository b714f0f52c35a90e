"""`xpos-hf check` passes on right kernels, and fails on ones that were broken on purpose."""

import re

import pytest
import torch
from helpers import tiny_model, varlen_stand_in

from xpos_hf.check import accuracy, checking
from xpos_hf.check.probe import probe_config
from xpos_hf.model import tiles

STOCK = torch.nn.functional.scaled_dot_product_attention


@pytest.fixture
def small(tmp_path):
    tiny_model(training_length=32).save_pretrained(tmp_path / "small")
    return tmp_path / "small"


def wrong_in(text):
    """For each back end and dtype that has any, the cases that are marked."""
    header, _, *rows = ([cell.strip() for cell in line.split("|")] for line in text.splitlines() if line.count("|") > 7)
    marked = {(row[1], row[2]): [x for x, cell in zip(header, row, strict=True) if "WRONG" in cell] for row in rows}
    return {key: cases for key, cases in marked.items() if cases}


@pytest.mark.parametrize(
    "fields",
    [
        {"num_sink_tokens": 3, "num_key_value_heads": 1, "reread_tokens": 4},
        {"position_embedding_type": "alibi", "blockwise": False},
        {"lookback_keys": 2},
        {"retention_layers": [1]},
        {"global_layers": [1], "num_key_value_heads": 4},
        {"retention_layers": [0, 1], "attention_bias": True},
        {"retention_layers": [0, 1], "head_dim": 64, "training_length": 320},
        {"hidden_size": 896, "num_attention_heads": 14},
    ],
)
def test_every_kind_of_model_passes_with_a_report(command, tmp_path, fields):
    tiny_model(**{"training_length": 32} | fields).save_pretrained(tmp_path / "mine")
    code, text, _ = command("check", tmp_path / "mine", "--device", "cpu")
    assert (code, text.splitlines()[-1]) == (0, "All results are right."), text
    assert len(re.findall(r"\d\.\d\d×", text)) == 3
    assert ("flash_attention_for_cpu" in text) == (len(fields.get("retention_layers", ())) < 2)
    assert f"torch {torch.__version__}" in text
    assert str(tmp_path) not in text


def sees_the_future(query, key, value, mask, is_causal, **options):
    """As on MPS: the mask moves only at every fourth query."""
    if is_causal and query.dtype == torch.float16:
        mask, is_causal = torch.arange(key.shape[2]) // 4 <= torch.arange(query.shape[2])[:, None] // 4, False
    return STOCK(query, key, value, mask, is_causal=is_causal, **options)


def spoils_gradients(query, key, value, mask, **options):
    """As cuDNN."""
    if mask is not None and query.requires_grad and query.dtype == torch.bfloat16:
        query.register_hook(lambda gradient: gradient * torch.nan)
    return STOCK(query, key, value, mask, **options)


def crashes(query, *args, **options):
    if query.dtype == torch.bfloat16:
        raise RuntimeError("No kernel image is available.")
    return STOCK(query, *args, **options)


@pytest.mark.parametrize(
    ("kernel", "expected"),
    [
        (sees_the_future, {("xpos_blockwise", "float16"): ["Prefill", "Gradients"]}),
        (spoils_gradients, {("xpos_blockwise", "bfloat16"): ["Gradients", "Wide"]}),
        (crashes, {("xpos_blockwise", "bfloat16"): ["Prefill", "Decoding", "Padded", "Packed", "Gradients", "Wide"]}),
    ],
)
def test_a_broken_kernel_fails_it_in_the_right_place(command, small, monkeypatch, kernel, expected):
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", kernel)
    monkeypatch.setattr(checking, "race", lambda *_: ())
    code, text, _ = command("check", small)
    assert (code, wrong_in(text)) == (1, expected)
    assert ("No kernel image" in text) == (kernel is crashes)


def test_a_device_that_runs_nothing_fails_it(command, small, monkeypatch):
    monkeypatch.setattr(checking, "parse_device", lambda _: torch.device("vulkan"))
    monkeypatch.setattr(checking, "device_name", str)
    code, text, _ = command("check", small)
    assert (code, list(wrong_in(text))) == (1, [("xpos_blockwise", "float32")])


@pytest.mark.slow
def test_at_its_own_size_one_key_too_few_shows_in_every_dtype(monkeypatch):
    def without_the_oldest_key(query, key, value, bias, *options, stock=tiles.sdpa):
        if bias is not None:
            is_seen = bias > -torch.inf
            bias = bias.masked_fill((is_seen.cumsum(-1) == 1) & (is_seen.sum(-1, keepdim=True) > 64), -torch.inf)
        return stock(query, key, value, bias, *options)

    monkeypatch.setattr(tiles, "sdpa", without_the_oldest_key)
    results = list(accuracy.compare(probe_config(), torch.device("cpu"), []))
    assert [bool(result.failed) for result in results] == [True] * 3 + [False] * 3


def test_varlen_is_checked_where_it_runs(command, small, monkeypatch):
    assert "Left out: attn_implementation='xpos_varlen' needs CUDA" in command("check", small)[1]
    monkeypatch.setattr(accuracy, "require_varlen", lambda *_: None)
    with varlen_stand_in():
        code, text, _ = command("check", small)
    assert (code, text.count("| xpos_varlen"), text.count("| sdpa")) == (0, 3, 3)
