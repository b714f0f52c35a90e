"""TRL's trainers take the steps that they take on Llama."""

import copy

import datasets
import pytest
import torch
import trl
from helpers import CHAT_TEMPLATE, SHAPE, assert_close, llama_weights, sentences, tiny_model
from transformers import LlamaConfig, LlamaForCausalLM

SETTINGS = {"max_steps": 2, "optim": "sgd", "learning_rate": 0.1, "use_cpu": True, "bf16": False, "save_strategy": "no"}


def said(role, text):
    return [{"role": role, "content": text}]


ROWS = [
    {"prompt": said("user", text), "chosen": said("assistant", text[: 9 + n]), "rejected": said("assistant", "a dog")}
    for n, text in enumerate(sentences(4, words=6))
]
PAIRS = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in ROWS]


@pytest.fixture
def update(tmp_path, tokenizer):
    """What two steps change in a model with RoPE, whose two blocks hold every example."""
    tokenizer, ours = (
        copy.deepcopy(tokenizer),
        tiny_model(vocab_size=300, training_length=128, position_embedding_type="rope"),
    )
    tokenizer.chat_template = CHAT_TEMPLATE
    llama = LlamaForCausalLM(LlamaConfig(**SHAPE | {"vocab_size": 300}))
    llama.load_state_dict(llama_weights(ours))
    for name, model in (("xpos", ours), ("llama", llama)):
        model.save_pretrained(tmp_path / name)
        tokenizer.save_pretrained(tmp_path / name)

    def run(name, kind, rows, **more):
        args = getattr(trl, f"{kind}Config")(str(tmp_path / "out"), **SETTINGS, **more)
        trainer = getattr(trl, f"{kind}Trainer")(
            str(tmp_path / name), args=args, train_dataset=datasets.Dataset.from_list(rows)
        )
        trainer.train()
        return torch.cat([(trainer.model.get_parameter(key) - x).flatten() for key, x in ours.named_parameters()])

    return run


@pytest.mark.parametrize(("kind", "rows"), [("SFT", PAIRS), ("DPO", ROWS)])
def test_steps_are_llamas(update, kind, rows):
    assert_close(update("xpos", kind, rows), update("llama", kind, rows), 1e-3)


def test_packed_examples_stay_apart(update):
    assert_close(update("xpos", "SFT", PAIRS, packing=True, max_length=400), update("llama", "SFT", PAIRS), 1e-3)
