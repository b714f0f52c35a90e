"""The heads other than the language model's, beside Llama's."""

import datasets
import pytest
import torch
import transformers
import trl
from helpers import SHAPE, assert_close, enlarge, random_ids, sentences, tiny_model
from transformers import AutoModelForSequenceClassification, LlamaConfig, pipeline

from xpos_hf import XPosConfig

CASES = [
    ("SequenceClassification", 3, {"labels": torch.tensor([2, 0])}),
    ("SequenceClassification", 1, {"labels": torch.tensor([0.5, -1.0])}),
    ("SequenceClassification", 3, {"labels": torch.tensor([[1.0, 0, 1], [0, 0, 1]])}),
    ("TokenClassification", 3, {"labels": random_ids(2, 13) % 3}),
    ("QuestionAnswering", 2, {"start_positions": torch.tensor([4, 5]), "end_positions": torch.tensor([6, 99])}),
]


def twins(task, labels):
    auto, fields = getattr(transformers, f"AutoModelFor{task}"), SHAPE | {"pad_token_id": 0, "num_labels": labels}
    ours = auto.from_config(XPosConfig(**fields, position_embedding_type="rope", training_length=16))
    return enlarge(ours), enlarge(auto.from_config(LlamaConfig(**fields)))


@pytest.mark.parametrize(("task", "labels", "targets"), CASES)
def test_outputs_losses_and_gradients_are_llamas(task, labels, targets):
    models = twins(task, labels)
    ours, theirs = (model(random_ids(2, 13), **targets) for model in models)
    assert ours.keys() == theirs.keys()
    for name in ours.keys() - {"cache"}:
        assert_close(ours[name], theirs[name])
    (ours.loss + theirs.loss).backward()
    assert_close(*(torch.cat([weight.grad.flatten() for weight in model.parameters()]) for model in models))


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_padded_row_is_classified_by_its_last_token(side):
    (ours, llama), rows = twins("SequenceClassification", 3), [random_ids(5), random_ids(13)]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=side)
    expected = torch.cat([llama(row[None]).logits for row in rows])
    assert_close(ours(ids, attention_mask=ids != 0).logits, expected)
    assert_close(ours(inputs_embeds=ours.model.embed_tokens(ids), attention_mask=ids != 0).logits, expected)
    ours.config.pad_token_id = None
    with pytest.raises(ValueError, match="pad_token_id"):
        ours(ids)


@pytest.mark.parametrize("task", ["text-classification", "token-classification"])
def test_pipelines_take_a_language_models_checkpoint(tmp_path, tokenizer, task, monkeypatch):
    tiny_model(vocab_size=300).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    errors = []
    monkeypatch.setattr(transformers.pipelines.base.logger, "error", errors.append)
    assert 0 < pipeline(task, str(tmp_path))("the cat sat on the mat")[0]["score"] < 1
    assert errors == []


def test_trls_reward_trainer_learns_a_preference(tmp_path, tokenizer):
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(
        XPosConfig(**SHAPE | {"vocab_size": 300}, training_length=8)
    ).save_pretrained(tmp_path / "base")
    tokenizer.save_pretrained(tmp_path / "base")
    pairs = [{"chosen": f"{text} cat", "rejected": f"{text} dog"} for text in sentences(16, words=12)]
    settings = {"max_steps": 20, "learning_rate": 1e-2, "use_cpu": True, "bf16": False, "save_strategy": "no"}
    args = trl.RewardConfig(str(tmp_path / "reward"), **settings)
    trainer = trl.RewardTrainer(str(tmp_path / "base"), args, train_dataset=datasets.Dataset.from_list(pairs))
    trainer.train()
    trainer.save_model()
    model = AutoModelForSequenceClassification.from_pretrained(tmp_path / "reward")
    chosen, rejected = (tokenizer(text + tokenizer.eos_token, return_tensors="pt") for text in pairs[0].values())
    assert model(**chosen).logits > model(**rejected).logits
