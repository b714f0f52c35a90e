"""The three ways of docs/guides/changing-the-model.md, run from its code, against a reference with the same change."""

import importlib
import re
import shutil
import sys
from pathlib import Path

import pytest
import reference
import torch
from helpers import (
    WITHOUT_PACKAGE,
    as_if_wide,
    assert_close,
    enlarge,
    error,
    left_padded,
    python,
    random_ids,
    tiny_model,
)
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM, Trainer, TrainingArguments, pipeline

from xpos_hf import XPosAttention, XPosDecoderLayer, XPosForCausalLM

GUIDE = (Path(__file__).parents[2] / "docs/guides/changing-the-model.md").read_text(encoding="utf-8")
WAYS = ("function", "subclass", "edit")


@pytest.fixture(autouse=True)
def users_folder(tmp_path, monkeypatch):
    """It holds the guide's files, and a test's modules and functions end with it."""
    files = dict(re.findall(r"```python\n# (\w+)\.py\n(.*?)```", GUIDE, re.DOTALL))
    for module, code in files.items():
        (tmp_path / f"{module}.py").write_text(code, encoding="utf-8")
        monkeypatch.delitem(sys.modules, module, raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(AttentionInterface, "_global_mapping", dict(AttentionInterface._global_mapping))


def edit_decay(folder):
    file = Path(folder, "xpos.py")
    formula = re.search(r'formula = "(.*)"', GUIDE)[1]
    code = file.read_text(encoding="utf-8")
    assert formula in code
    file.write_text(code.replace(formula, "torch.full_like(_pair_fractions(config), 0.5)"), encoding="utf-8")


def changed_model(way, **fields):
    """Also returns the same change for the reference."""
    tiny_model(**fields).save_pretrained("plain")
    if way == "function":
        AttentionInterface.register("capped", importlib.import_module("soft_cap").capped_attention)
        model = AutoModelForCausalLM.from_pretrained("plain", attn_implementation="capped")
        model.config.score_cap = 1.5
        return model, reference.Change(score_cap=1.5)
    if way == "subclass":
        return enlarge(importlib.import_module("gated").GatedForCausalLM.from_pretrained("plain")), reference.Change()
    shutil.copytree("plain", "edited")
    edit_decay("edited")
    return AutoModelForCausalLM.from_pretrained("edited", trust_remote_code=True), reference.Change(zeta=0.5)


def assert_generates_as_the_reference(model, change, **options):
    rows = [random_ids(45), random_ids(6)]
    ids, mask = left_padded(rows)
    options |= {"max_new_tokens": 7, "pad_token_id": 0, "return_dict_in_generate": True, "output_logits": True}
    output = model.generate(ids, attention_mask=mask, **options)
    for row, sequence, logits in zip(rows, output.sequences, torch.stack(output.logits, dim=1), strict=True):
        assert_close(logits, reference.logits(model, sequence[-len(row) - 7 : -1], change=change)[-7:])


@pytest.mark.parametrize("fields", [{}, {"num_sink_tokens": 2}, {"global_layers": [0]}, {"blockwise": False}], ids=str)
@pytest.mark.parametrize("way", WAYS)
def test_a_change_holds_in_training_prefill_and_decoding(way, fields):
    model, change = changed_model(way, **fields)
    ids = random_ids(21)
    assert error(model(ids[None]).logits, tiny_model(**fields)(ids[None]).logits) > 1e-2
    for length in (21, 7):
        reference.assert_matches(model.train(), ids[:length], change=change)
    assert_generates_as_the_reference(model.eval(), change)
    assert_generates_as_the_reference(model, change, prefill_chunk_size=4)
    if not model.config.keeps_every_key:
        assert_generates_as_the_reference(model, change, cache_implementation="static")
    with as_if_wide():
        assert_generates_as_the_reference(model, change)


@pytest.mark.parametrize("way", WAYS)
def test_a_change_holds_in_16_bits(way):
    model, change = changed_model(way)
    ids = random_ids(1, 30)
    output = model.half().generate(ids, max_new_tokens=6, return_dict_in_generate=True, output_logits=True)
    assert_close(torch.cat(output.logits), reference.logits(model, output.sequences[0, :-1], change=change)[-6:], 1e-2)


class Gated(XPosAttention):
    def forward(self, hidden_states, **kwargs):
        output, weights = super().forward(hidden_states, **kwargs)
        return output * torch.sigmoid(hidden_states), weights


class Mixed(XPosDecoderLayer):
    def forward(self, hidden_states, **kwargs):
        return torch.lerp(hidden_states, super().forward(hidden_states, **kwargs), 0.7)


@pytest.mark.parametrize("fields", [{}, {"num_sink_tokens": 2}, {"global_layers": [0]}], ids=str)
def test_layers_that_know_nothing_of_skipped_tokens_generate_what_one_pass_gives(fields):
    model = tiny_model(**fields)
    for layer in model.model.layers:
        layer.__class__ = Mixed
        layer.self_attn.__class__ = Gated
    output = model.generate(random_ids(1, 45), max_new_tokens=7, return_dict_in_generate=True, output_logits=True)
    assert_close(torch.cat(output.logits), model(output.sequences[:, :-1]).logits[0, -7:])


@pytest.mark.parametrize("way", WAYS)
def test_a_change_survives_saving_twice_and_trainer(way):
    model, _ = changed_model(way)
    ids = random_ids(1, 21)
    model.save_pretrained("first")
    loaded = AutoModelForCausalLM.from_pretrained("first", trust_remote_code=True)
    args = TrainingArguments("second", max_steps=1, learning_rate=0, use_cpu=True)
    trainer = Trainer(loaded, args, train_dataset=[{"input_ids": [*range(8)], "labels": [*range(8)]}] * 8)
    trainer.train()
    trainer.save_model()
    for folder in ("second", "second/checkpoint-1"):
        again = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
        assert torch.equal(again(ids).logits, model(ids).logits)


@pytest.mark.parametrize(
    ("way", "named"), [("function", "capped"), ("subclass", "GatedAttention"), ("edit", "xpos.py")]
)
def test_a_changed_model_is_never_loaded_as_an_unchanged_one(way, named, command, tokenizer, corpus):
    changed_model(way, vocab_size=len(tokenizer))[0].save_pretrained("changed")
    tokenizer.save_pretrained("changed")
    assert pipeline("text-generation", "changed", trust_remote_code=True)("the cat", max_new_tokens=2)
    AttentionInterface._global_mapping.pop("capped", None)
    for load in (
        lambda: AutoModelForCausalLM.from_pretrained("changed"),
        lambda: XPosForCausalLM.from_pretrained("changed"),
        lambda: AutoModelForCausalLM.from_config(AutoConfig.from_pretrained("changed")),
        lambda: pipeline("text-generation", "changed"),
    ):
        with pytest.raises(ValueError, match=named):
            load()
    for arguments in (["generate", "changed", "--prompt", "a"], ["eval", "changed", "--data", corpus, "--output", "x"]):
        code, _, errors = command(*arguments)
        assert code == 1
        assert named in errors


def test_a_subclass_without_a_file_loads_only_as_itself():
    class Doubled(XPosForCausalLM):
        def forward(self, *args, **kwargs):
            return super().forward(*args, **kwargs).logits * 2

    model = enlarge(Doubled(tiny_model().config))
    model.save_pretrained("saved")
    assert torch.equal(Doubled.from_pretrained("saved")(random_ids(1, 9)), model(random_ids(1, 9)))
    with pytest.raises(ValueError, match="saved with Doubled"):
        AutoModelForCausalLM.from_pretrained("saved", trust_remote_code=True)
    assert type(AutoModelForCausalLM.from_pretrained("saved", custom_classes=None)) is XPosForCausalLM


def test_an_edit_is_never_erased():
    model, _ = changed_model("edit")
    edited = Path("edited/xpos.py").read_bytes()
    model.save_pretrained("edited")
    for other in (tiny_model(), tiny_model().config):
        with pytest.raises(ValueError, match=r"would replace .*xpos\.py"):
            other.save_pretrained("edited")
    assert Path("edited/xpos.py").read_bytes() == edited


def test_an_edit_to_eager_attention_is_still_in_use_after_saving():
    tiny_model(attn_implementation="eager").save_pretrained("edited")
    assert AutoModelForCausalLM.from_pretrained("edited").attention_implementation() == "xpos_blockwise"
    file = Path("edited/attention_kernels.py")
    code = file.read_text(encoding="utf-8").replace("scores + attention_mask", "scores.tanh() + attention_mask")
    file.write_text(code, encoding="utf-8")
    options = {"trust_remote_code": True}
    AutoModelForCausalLM.from_pretrained("edited", attn_implementation="eager", **options).save_pretrained("again")
    model = AutoModelForCausalLM.from_pretrained("again", **options)
    assert_generates_as_the_reference(model, reference.Change(score_cap=1.0))


@pytest.mark.parametrize("built_in", ["sdpa", "eager"])
def test_a_saved_function_is_dropped_only_on_request(built_in):
    changed_model("function")[0].save_pretrained("capped")
    with pytest.raises(ValueError, match="attention_function=None"):
        AutoModelForCausalLM.from_pretrained("capped", attn_implementation=built_in)
    with pytest.warns(UserWarning, match="score_cap"):
        model = AutoModelForCausalLM.from_pretrained("capped", attn_implementation=built_in, attention_function=None)
    assert_close(model(random_ids(1, 21)).logits, tiny_model()(random_ids(1, 21)).logits)


def test_overrides_reach_edited_code():
    changed_model("edit")
    model = AutoModelForCausalLM.from_pretrained("edited", trust_remote_code=True, attention_block_size=3)
    ids = random_ids(21)
    assert model.config.attention_block_size == 3
    assert_close(model(ids[None]).logits[0], reference.logits(model, ids, change=reference.Change(zeta=0.5)))


def test_other_line_endings_are_no_edit():
    tiny_model().save_pretrained("plain")
    for file in Path("plain").glob("*.py"):
        file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))
    assert type(AutoModelForCausalLM.from_pretrained("plain")) is XPosForCausalLM


def test_look_back_refuses_an_attention_function():
    with pytest.raises(ValueError, match="lookback_keys=0"):
        changed_model("function", lookback_keys=2)


TOKENIZER = """
from transformers import PreTrainedTokenizerFast

class MyTokenizer(PreTrainedTokenizerFast):
    is_mine = True
"""

PUSH = """
from transformers import AutoModelForCausalLM
from xpos_hf import cli

for way in ("function", "subclass", "edit"):
    cli.app(["push", way, f"user/{way}-command"], standalone_mode=False)
    AutoModelForCausalLM.from_pretrained(way, trust_remote_code=True).push_to_hub(f"user/{way}-method")
"""

LOAD = """
import sys, torch
from transformers import AutoModelForCausalLM, AutoTokenizer

ids, expected = torch.load("../expected.pt")
for way in sys.argv[1:]:
    for route in ("command", "method"):
        model = AutoModelForCausalLM.from_pretrained(f"user/{way}-{route}", trust_remote_code=True)
        torch.testing.assert_close(model(ids).logits, expected[way])
    assert AutoTokenizer.from_pretrained(f"user/{way}-command", trust_remote_code=True).is_mine
"""

REFUSE = """
import pytest
with pytest.raises(ValueError, match="xpos.py in user/edit-command was edited"):
    AutoModelForCausalLM.from_pretrained("user/edit-command")
"""


@pytest.mark.slow
def test_a_change_and_a_custom_tokenizer_survive_pushing(hub, tokenizer, tmp_path):
    Path("my_tokenizer.py").write_text(TOKENIZER)
    tokenizer_class = importlib.import_module("my_tokenizer").MyTokenizer
    tokenizer_class.register_for_auto_class()
    ids = random_ids(1, 21)
    expected = {}
    for way in WAYS:
        model, _ = changed_model(way)
        model.save_pretrained(way)
        tokenizer_class(tokenizer_object=tokenizer.backend_tokenizer).save_pretrained(way)
        expected[way] = model(ids).logits
    torch.save((ids, expected), "expected.pt")
    python("-c", PUSH, env=hub.env, cwd=tmp_path)
    Path("elsewhere").mkdir()
    python("-c", "import xpos_hf\n" + LOAD + REFUSE, *WAYS, env=hub.env, cwd="elsewhere")
    python("-c", WITHOUT_PACKAGE + LOAD, "function", "edit", env=hub.env, cwd="elsewhere")
