"""A saved cache goes on as the unsaved one does, and only with its own model."""

import re

import pytest
import torch
from helpers import left_padded, python, random_ids, tiny_model
from peft import LoraConfig, get_peft_model
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from xpos_hf import XPosCache


@pytest.fixture
def saved(tmp_path):
    tiny_model()(random_ids(1, 20)).cache.save(tmp_path / "cache")
    return tmp_path / "cache"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("length", [0, 5, 30])
@pytest.mark.parametrize(
    ("fields", "static"),
    [
        ({}, False),
        ({"retention_layers": [0]}, True),
        ({"retention_layers": [0, 1]}, False),
        ({"lookback_keys": 2}, False),
        ({"blockwise": False}, False),
    ],
)
@torch.no_grad()
def test_a_loaded_cache_gives_the_same_logits(tmp_path, fields, static, length, dtype):
    model = tiny_model(**fields).to(dtype)
    cache = XPosCache(model.config, static, num_sink_tokens=3)
    if length:
        model(*left_padded([random_ids(1, length)[0], random_ids(1, length - 3)[0]]), cache=cache, logits_to_keep=1)
    cache.save(tmp_path / "cache")
    loaded = XPosCache.load(tmp_path / "cache", model.config)
    assert (loaded.get_seq_length(), loaded.is_compileable) == (length, static)
    for seed, width in enumerate([1, 1, 6, 1, 11, 1]):
        ids = random_ids(2, width, seed=seed)
        assert model(ids, cache=loaded).logits.equal(model(ids, cache=cache).logits)


@pytest.mark.parametrize(
    "fields", [{"position_embedding_type": "rope"}, {"num_hidden_layers": 3}, {"lookback_keys": 1}, {"xpos_gamma": 0.5}]
)
def test_another_config_is_refused(saved, fields):
    with pytest.raises(ValueError, match=rf"\AThis cache was made for a model with other {next(iter(fields))}\..*\Z"):
        XPosCache.load(saved, tiny_model(**fields).config)


def test_other_weights_are_refused_and_rounded_ones_are_not(saved):
    cache, ids = XPosCache.load(saved, tiny_model().config), random_ids(1, 1)
    adapted = [get_peft_model(tiny_model(), LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)) for _ in "ab"]
    for other in (tiny_model(seed=1), adapted[0], adapted[1].merge_and_unload()):
        with pytest.raises(ValueError, match="other weights"):
            other(ids, cache=cache)
    assert tiny_model().bfloat16()(ids, cache=cache).cache.get_seq_length() == 21


def test_every_kind_of_damage_is_refused_in_one_line(saved):
    whole, config = saved.read_bytes(), tiny_model().config
    flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(0, len(whole), 37)]
    for content in (b"", b"text", whole[:-1], whole[: len(whole) // 2], whole + b"\0", *flipped):
        saved.write_bytes(content)
        with pytest.raises(ValueError, match=r"\A.*(damaged|no saved cache|format).*\Z"):
            XPosCache.load(saved, config)


def test_a_later_format_and_a_models_weights_are_named(saved, tmp_path):
    with safe_open(saved, "pt") as file:
        metadata = file.metadata()
    assert metadata["xpos_format"] == "1"
    save_file(load_file(saved), tmp_path / "later", metadata | {"xpos_format": "2"})
    tiny_model().save_pretrained(tmp_path)
    for name, message in {"later": "Upgrade", "model.safetensors": "no saved cache", "none": "no file"}.items():
        with pytest.raises(ValueError, match=message):
            XPosCache.load(tmp_path / name, tiny_model().config)


def test_only_a_saved_cache_is_replaced(saved, tmp_path):
    model = tiny_model()
    model.save_pretrained(tmp_path)
    before = {file: file.read_bytes() for file in tmp_path.iterdir() if file != saved}
    for name in ("model.safetensors", "config.json", "."):
        with pytest.raises(ValueError, match="Choose another name"):
            XPosCache(model.config).save(tmp_path / name)
    XPosCache(model.config).save(saved)
    assert XPosCache.load(saved, model.config).get_seq_length() == 0
    assert {file: file.read_bytes() for file in tmp_path.iterdir() if file != saved} == before


def test_saving_to_a_link_writes_its_target(saved, tmp_path):
    (tmp_path / "link").symlink_to(saved)
    XPosCache(tiny_model().config).save(tmp_path / "link")
    assert (tmp_path / "link").is_symlink()
    assert XPosCache.load(saved, tiny_model().config).get_seq_length() == 0


NO_ROOM = """
import resource, signal, sys
from xpos_hf import XPosCache, XPosConfig
signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[2]))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (64, 64))
XPosCache(XPosConfig()).save(sys.argv[1])
"""


@pytest.mark.slow
def test_a_save_that_is_killed_or_finds_no_room_loses_and_leaves_nothing(saved, tmp_path):
    before = saved.read_bytes()
    assert python("-B", "-c", NO_ROOM, saved, "SIG_DFL", check=False).returncode < 0
    assert len(list(tmp_path.iterdir())) == 2
    errors = python("-B", "-c", NO_ROOM, saved, "SIG_IGN", check=False).stderr
    assert re.search(rf"\nOSError: Cannot write {re.escape(str(saved))}: .*File too large", errors)
    assert (list(tmp_path.iterdir()), saved.read_bytes()) == ([saved], before)
