"""What a run reports and shows is true of the model that it saves."""

import json
import math
import re

import pytest
import torch
from helpers import QUICK, SHAPE, as_options, quick, sentences, write, write_documents
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM

from xpos_hf.chat import Conversation
from xpos_hf.data import collate_rows, pack_documents
from xpos_hf.errors import InputError
from xpos_hf.evaluation import evaluate
from xpos_hf.training import train

TEMPLATE = (
    "{% for m in messages if m.role != 'system' %}{{ m.role[0] }}:{{ m.content }}<end>{% endfor %}"
    "{{ 'a:' if add_generation_prompt else '' }}"
)
CHATS = [
    [{"role": "user", "content": text}, {"role": "assistant", "content": "the cat"}] * (1 + index % 2)
    for index, text in enumerate(sentences(40, words=1))
]


def lora(*modules):
    return {"lora.rank": 4, "lora.target_modules": list(modules)}


@pytest.mark.parametrize(
    "settings",
    [
        lora("embed_tokens"),
        lora("lm_head"),
        lora("embed_tokens", "lm_head", "q_proj"),
        lora("all-linear") | {"lora.dropout": 0.5},
        lora("lm_head") | {"training.load_best_model_at_end": True, "training.learning_rate": 3},
        {"training.neftune_noise_alpha": 50, "model.attention_dropout": 0.5, "training.label_smoothing_factor": 0.3},
        {"training.eval_delay": 100},
        {"training.bf16": True},
        {"training.bf16_full_eval": True},
    ],
    ids=str,
)
def test_the_figures_are_those_of_the_saved_model(trained, tmp_path, settings):
    (tmp_path / "data").mkdir()
    held_out = [text.upper() for text in sentences(3, seed=1)]
    write_documents(tmp_path / "data/train.jsonl", [text.upper() for text in sentences(30)])
    write_documents(tmp_path / "data/validation.jsonl", held_out)
    steps = {
        "training.max_steps": 6,
        "training.eval_steps": 2,
        "training.save_steps": 2,
        "training.optim": "adamw_torch",
    }
    recipe = quick(**steps | {"start_from": str(trained), "data.validation_tokens": 10_000} | settings)
    reported = train(recipe, tmp_path / "data", tmp_path / "out")["eval_loss"]

    base, model = (AutoModelForCausalLM.from_pretrained(folder) for folder in (trained, tmp_path / "out"))
    rows = pack_documents(held_out, AutoTokenizer.from_pretrained(trained), 32, keep_remainder=True)
    batch = collate_rows(list(rows))
    assert reported == pytest.approx(model(**batch).loss.item(), rel=2e-3 if "bf16" in str(settings) else 1e-5)
    assert reported != pytest.approx(base(**batch).loss.item(), rel=1e-2)
    assert base.config.tie_word_embeddings
    assert model.config.tie_word_embeddings != bool(re.search("embed_tokens|lm_head", str(settings)))


@pytest.fixture
def base(trained, tmp_path):
    """Its chats' turns end with a token that is not EOS. Their file is beside it."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(trained), AutoTokenizer.from_pretrained(trained)
    tokenizer.add_tokens(["<end>"])
    tokenizer.chat_template = TEMPLATE
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.save_pretrained(tmp_path / "base"), tokenizer.save_pretrained(tmp_path / "base")
    write(tmp_path, {"chats.jsonl": "\n".join(json.dumps({"messages": chat}) for chat in CHATS)})
    return tmp_path / "base"


def test_a_tuned_model_stops_at_the_end_of_its_turn(base, tmp_path):
    train(quick(start_from=str(base), **{"training.max_steps": 40}), tmp_path / "chats.jsonl", tmp_path / "out")
    model, tokenizer = (kind.from_pretrained(tmp_path / "out") for kind in (AutoModelForCausalLM, AutoTokenizer))
    assert model.generation_config.eos_token_id == [tokenizer.eos_token_id, len(tokenizer) - 1]
    ids = tokenizer.apply_chat_template(CHATS[0][:1], add_generation_prompt=True, return_tensors="pt").input_ids
    assert tokenizer.decode(model.generate(ids, max_new_tokens=30)[0, ids.shape[1] :]) == "the cat<end>"
    chat = Conversation(model, tokenizer, max_new_tokens=30)
    assert [chat.send(CHATS[0][0]["content"]) for _ in range(2)] == ["the cat"] * 2


@pytest.mark.parametrize("options", [{}, lora("q_proj"), {"data.streaming": True}], ids=str)
def test_the_end_of_a_turn_is_saved_however_it_was_learnt(base, tmp_path, options):
    write_documents(tmp_path / "rendered.jsonl", [f"u:{text}<end>a:the cat<end>" for text in sentences(40)])
    source = tmp_path / "chats.jsonl" if options else f"{tmp_path}/rendered.jsonl,keep_special_tokens=true"
    train(quick(start_from=str(base), **{"training.max_steps": 1} | options), source, tmp_path / "out")
    saved = json.loads((tmp_path / "out/generation_config.json").read_text())["eos_token_id"]
    assert AutoTokenizer.from_pretrained(base).convert_ids_to_tokens(saved) == ["<|endoftext|>", "<end>"]


@pytest.mark.parametrize("streaming", [False, True])
def test_a_dry_run_marks_what_is_learnt_and_warns_of_what_is_not(base, command, tmp_path, streaming):
    options = as_options(QUICK | {"data.streaming": streaming, "data.row_length": 64})
    write(tmp_path, {"chats.jsonl": "\n".join(json.dumps({"system": "a mat", "messages": chat}) for chat in CHATS)})
    words = ["--from", base, "--data", tmp_path / "chats.jsonl", "--output", tmp_path / "out", "--dry-run"]
    code, _, errors = command("train", "tiny", *words, *options)
    assert (code, "system message(s)" in errors, "--max-left-out 1" in errors) == (1, True, True)
    code, _, errors = command("train", "tiny", *words, *options, "--max-left-out", 1)
    warnings, _, row = errors.partition("across a ┄┄┄.\n")
    examples = row.partition("\n\n")[0].split("\n┄┄┄\n")
    assert (code, len(examples) > 1) == (0, True)
    assert all(re.fullmatch(r"(u:\d+: \w+\.<end>a:⟦the cat<end>⟧)+", example) for example in examples)
    assert "system message(s)" in warnings


@torch.no_grad()
def test_eval_scores_the_replies_of_chats(base, tmp_path, command):
    tokenizer = AutoTokenizer.from_pretrained(base)
    LlamaForCausalLM(LlamaConfig(**SHAPE | {"vocab_size": len(tokenizer)})).save_pretrained(tmp_path / "llama")
    tokenizer.save_pretrained(tmp_path / "llama")
    results = evaluate([base, tmp_path / "llama"], tmp_path / "chats.jsonl", tmp_path / "out", max_documents=4)
    for entry in results["models"]:
        scored, total = AutoModelForCausalLM.from_pretrained(entry["model"]), 0
        reply = tokenizer("the cat<end>").input_ids
        for asked in (chat[:index] for chat in CHATS[:4] for index in range(1, len(chat), 2)):
            prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True).input_ids
            total += scored(torch.tensor([prompt + reply]), labels=torch.tensor([[-100] * len(prompt) + reply])).loss
        assert entry["replies"]["replies"]["perplexity"] == pytest.approx(math.exp(total / 6), rel=1e-4)

    options = [base, "--data", tmp_path / "chats.jsonl", "--output", tmp_path / "other", "--update-card"]
    code, output, _ = command("eval", *options)
    assert (code, "Perplexity of chats" in output) == (0, True)
    assert "the replies in 32 chat(s)" in (base / "README.md").read_text()
    with pytest.raises(InputError, match="Plain text is needed for recall"):
        evaluate(base, tmp_path / "chats.jsonl", tmp_path / "none", measures=["recall"])
