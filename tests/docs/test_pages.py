"""The documented examples run, and give the right results."""

import json
import math
import re
import shutil
import sys
from pathlib import Path

import pytest
import reference
import torch
from helpers import CHAT_TEMPLATE, SHAPE, assert_close, enlarge, error, random_ids, sentences, tiny_model
from transformers import AttentionInterface, AutoTokenizer, LlamaConfig, LlamaForCausalLM

from xpos_hf import XPosConfig, XPosForCausalLM
from xpos_hf.convert import convert
from xpos_hf.data import collate_rows

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
SMOL = "HuggingFaceTB/SmolLM2-135M"

# What makes an example take seconds. All else runs as it is printed.
SMALLER = dict.fromkeys(["max_steps=1000", "max_steps=1500"], "max_steps=3, use_cpu=True")
SMALLER |= {"4096": "1100", "1024": "200", "compile=True": "compile=False"}  # tests/cpu compiles.


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.fixture
def run_examples(trained, tmp_path, monkeypatch):
    """Runs a page's examples in order, where the folders that the pages speak of exist. Returns their variables."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(AttentionInterface, "_global_mapping", dict(AttentionInterface._global_mapping))
    for name in ("my-model", "my-chat-model", "smol-xpos", SMOL):
        shutil.copytree(trained, name)
    Path("my-chat-model/chat_template.jinja").write_text(CHAT_TEMPLATE)
    Path("book.txt").write_text(sentences(1, words=4200)[0], encoding="utf-8")
    Path("my-texts").mkdir()
    for index, text in enumerate(sentences(3, words=4200)):
        Path(f"my-texts/{index}.txt").write_text(text, encoding="utf-8")

    def run(page):
        if "load_in_4bit" in page.read_text(encoding="utf-8"):  # On some CPUs, widths must be multiples of 64.
            config = XPosConfig.from_pretrained(trained, hidden_size=64, intermediate_size=64, head_dim=16)
            torch.manual_seed(0)
            XPosForCausalLM(config).save_pretrained("my-model")
        if page.name == "conversion.md":
            for name in ("HuggingFaceTB", "smol-xpos"):
                shutil.rmtree(name)
            enlarge(LlamaForCausalLM(LlamaConfig(**SHAPE | {"vocab_size": 300}))).save_pretrained(SMOL)
            AutoTokenizer.from_pretrained(trained, model_max_length=2048).save_pretrained(SMOL)
            convert(SMOL, "smol-xpos")
        scope = {}
        for code in examples(page):
            if module := re.match(r"# (\w+)\.py\n", code):
                Path(f"{module[1]}.py").write_text(code, encoding="utf-8")
                monkeypatch.delitem(sys.modules, module[1], raising=False)
                continue
            exec(re.sub("|".join(SMALLER), lambda match: SMALLER[match[0]], code), scope)
        return scope

    return run


def saved(name="my-model"):
    return XPosForCausalLM.from_pretrained(name)


def assert_greedy(model, sequence, count):
    """By one plain pass over the last blocks, at their own positions."""
    ids, positions = sequence[:, -300:], torch.arange(sequence.shape[1])[None, -300:]
    assert torch.equal(model(ids, position_ids=positions).logits[:, -count - 1 : -1].argmax(-1), ids[:, -count:])


def continues_a_long_prompt(inputs, output, **_):
    assert torch.equal(output[:, : inputs.input_ids.shape[1]], inputs.input_ids)
    assert_greedy(saved("smol-xpos"), output, output.shape[1] - inputs.input_ids.shape[1])


def keeps_the_first_turn(chat, model, tokenizer, **_):
    *asked, reply = chat.messages
    assert [message["content"] for message in asked] == ["You are Ada.", "What is a prime number?"]
    ids = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_tensors="pt").input_ids
    expected = model.generate(ids, max_new_tokens=40, num_sink_tokens=chat.num_sink_tokens)[0, ids.shape[1] :]
    assert reply["content"] == tokenizer.decode(expected, skip_special_tokens=True)


def changes_only_the_mask(full, model, **_):
    ids = random_ids(70)
    for changed in (full, model):
        assert changed.config.xpos_scale_base == saved().config.xpos_scale_base
        assert_close(changed(ids[None]).logits[0], reference.logits(changed, ids))
        assert error(changed(ids[None]).logits, saved()(ids[None]).logits) > 1e-4


def quantizes_and_exports(logits, **_):
    ids = torch.ones(1, 300, dtype=torch.long)
    assert_close(logits, saved()(ids).logits)
    assert 1e-4 < error(saved("my-model-4bit")(ids).logits, logits) < 0.2


def learns_and_saves(trainer, recall_trainer, held_out, **_):
    rows, collator = list(recall_trainer.train_dataset), recall_trainer.data_collator
    assert recall_trainer.state.global_step == 3
    assert not torch.equal(collator(rows)["input_ids"], collate_rows(rows)["input_ids"])
    assert torch.equal(collator([held_out[0]])["input_ids"], collate_rows([held_out[0]])["input_ids"])
    assert saved("my-first-model").config.attention_block_size == 64
    assert trainer.evaluate()["eval_loss"] < 5.6
    assert torch.equal(saved().lm_head.weight, trainer.model.lm_head.weight)


def measures(model, tokenizer, sample, bits, resolution, recall, **_):
    nats = float(model(sample.tokens, labels=sample.tokens).loss) * sample.tokens[:, 1:].numel()
    size = sum(len(tokenizer.decode(row[1:]).encode()) for row in sample.tokens)
    assert bits == pytest.approx(nats / math.log(2) / size, rel=1e-2)
    assert [0 < value < 1 for value in resolution.values()] == [True, True]
    assert recall == pytest.approx(0, abs=1e-5)  # Out of reach.


def continues_from_the_cache(model, ids, second, cache, **_):
    assert_greedy(model, second, second.shape[1] - ids.shape[1])
    assert_close(model(second[:, -1:], cache=cache).logits[:, 0], model(second).logits[:, -1])


def adapts_and_learns_a_preference(model, dpo, question, good, bad, **_):
    assert {name.split(".")[-4] for name, x in model.named_parameters() if x.requires_grad} == {"q_proj", "v_proj"}

    def margin(name):
        chats = (dpo.processing_class.apply_chat_template(question + x, return_tensors="pt") for x in (good, bad))
        losses = [saved(name)(x.input_ids, labels=x.input_ids, num_items_in_batch=1).loss for x in chats]
        return losses[1] - losses[0]

    assert margin("my-dpo-model") > margin("my-chat-model")
    assert saved("my-dpo-model").config.use_cache


def attends_alike_within_two_blocks(model, ids, logits, **_):
    model[1].block_size = model[2].block_size = None
    full = model(ids[:, :100])
    assert_close(full[:, :64], logits[:, :64])
    assert error(full[:, 64:], logits[:, 64:100]) > 1e-3


def makes_three_changes(capped, gated, edited, **_):
    ids = random_ids(70)
    capped.config.score_cap = 0.1  # The scores of so briefly trained a model are far below 30.
    changes = reference.Change(score_cap=0.1), reference.UNCHANGED, reference.Change(zeta=0.5)
    for model, change in zip((capped, gated, edited), changes, strict=True):
        assert_close(model(ids[None]).logits[0], reference.logits(model, ids, change=change), 1e-5)
        assert error(model(ids[None]).logits, saved()(ids[None]).logits) > 1e-4


def gives_the_original_back(**_):
    assert {file.suffix for file in Path("smol-llama").iterdir()} == {".json", ".safetensors"}
    assert json.loads(Path("smol-llama/config.json").read_text()) == json.loads(Path(SMOL, "config.json").read_text())
    assert Path("smol-llama/model.safetensors").read_bytes() == Path(SMOL, "model.safetensors").read_bytes()
    assert AutoTokenizer.from_pretrained("smol-llama").model_max_length == 2048


CHECKS = {
    "docs/conversion.md": gives_the_original_back,
    "docs/guides/changing-the-model.md": makes_three_changes,
    "docs/functional.md": attends_alike_within_two_blocks,
    "docs/guides/long-text.md": continues_a_long_prompt,
    "docs/guides/chat.md": keeps_the_first_turn,
    "docs/reference.md": changes_only_the_mask,
    "docs/hardware.md": quantizes_and_exports,
    "docs/data.md": learns_and_saves,
    "docs/evaluation.md": measures,
    "docs/generation.md": continues_from_the_cache,
    "docs/training.md": adapts_and_learns_a_preference,
}


@pytest.mark.parametrize("page", [page.relative_to(ROOT).as_posix() for page in PAGES[1:] if examples(page)])
def test_every_example_gives_the_right_result(page, run_examples):
    variables = run_examples(ROOT / page)
    with torch.no_grad():
        CHECKS[page](**variables)


@pytest.mark.parametrize("page", [*PAGES, ROOT / "model_cards/demo.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        assert (page.parent / target).exists()
        if anchor:
            headings = re.findall(r"^#+ (.+)", (page.parent / target).read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-").replace(".", "") for heading in headings]


def test_the_diagram_of_who_sees_whom_is_the_models():
    page = (ROOT / "docs/method.md").read_text(encoding="utf-8")
    drawn = [
        [mark != "." for mark in re.findall(r"[xS.]", line)[:16]] for line in re.findall(r"(?m)^query +\d+(.*)", page)
    ]
    weights = tiny_model(num_sink_tokens=1)(random_ids(1, 16), output_attentions=True).attentions[0][0, 0]
    assert drawn == (weights > 0).tolist()


@pytest.mark.parametrize(
    "card", sorted(ROOT.glob("model_cards/**/*.md")), ids=lambda card: card.parent.name + card.name
)
def test_no_card_loads_a_model_that_is_not_published(card):
    names = re.findall(r"from_pretrained\(([^,)]+)", card.read_text(encoding="utf-8"))
    assert set(names) <= {"xpos_hf.DEMO_MODEL"}
