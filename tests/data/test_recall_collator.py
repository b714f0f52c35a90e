"""The recall exercises under a stock Trainer."""

import pickle

import datasets
import pytest
import torch
from helpers import SHAPE, sentences, tiny_model
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

from xpos_hf.data import RecallCollator, collate_rows, pack_documents
from xpos_hf.errors import InputError


def examples(*lengths):
    """No token comes twice, and none is the tokenizer's."""
    return [{"input_ids": row.tolist()} for row in torch.arange(1000, 1000 + sum(lengths)).split(lengths)]


def assert_same(batch, other):
    torch.testing.assert_close(batch, other, atol=0, rtol=0)


@pytest.mark.parametrize("share", [0, 0.3, 1])
def test_a_share_of_the_sequences_repeat_their_own_tokens(tokenizer, share):
    given = examples(*[300] * 200)
    batch = RecallCollator(tokenizer, share=share)(given)
    before = torch.tensor([example["input_ids"] for example in given])
    ids, labels = batch["input_ids"], batch["labels"]
    assert batch.keys() == {"input_ids", "labels"}
    assert (ids != before).any(1).float().mean() == pytest.approx(share, abs=0.08 * (0 < share < 1))
    assert ((ids < 1000) | ((ids >= before[:, :1]) & (ids <= before[:, -1:]))).all()
    assert ((labels == ids) | (labels == -100)).all()
    assert given == examples(*[300] * 200)


def test_without_exercises_it_collates_packed_rows_as_collate_rows_does(tokenizer):
    rows = list(pack_documents(sentences(9, words=20), tokenizer, 64))
    assert_same(RecallCollator(tokenizer, share=0)(rows), collate_rows(rows))


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_gets_no_exercises_and_no_labels_but_an_end_of_text_does(tokenizer, side):
    texts = [text + tokenizer.eos_token for text in (*sentences(1, words=200), "the cat", "")]
    padded = tokenizer(texts, padding=True, padding_side=side, return_tensors="pt")
    given = [{name: column[row] for name, column in padded.items()} for row in range(3)]
    lengths = padded.attention_mask.sum(1)
    for share in (1, 0):
        batch = RecallCollator(tokenizer, share=share)(given)
        assert_same(batch, RecallCollator(tokenizer, share=share)([tokenizer(text) for text in texts]))
        assert torch.equal(batch["attention_mask"], (torch.arange(lengths[0]) < lengths[:, None]).long())
        assert (batch["labels"][batch["attention_mask"] == 0] == -100).all()
    assert batch["labels"][1, lengths[1] - 1] == tokenizer.eos_token_id == tokenizer.pad_token_id


def test_tokens_without_a_label_are_never_learnt(tokenizer):
    [example] = examples(600)
    example["labels"] = [-100] * 300 + example["input_ids"][300:]
    labels = RecallCollator(tokenizer, share=1)([example])["labels"]
    assert not ((labels >= 1000) & (labels < 1300)).any()
    assert (labels >= 1300).any()


def test_the_same_batch_gets_the_same_exercises_in_any_process_and_another_batch_others(tokenizer):
    first, second, third = examples(400, 400, 400)
    collator = RecallCollator(tokenizer, share=1)
    batch = collator([first, second])
    assert_same(pickle.loads(pickle.dumps(collator))([first, second]), batch)
    for other in (collator([first, third]), RecallCollator(tokenizer, share=1, seed=1)([first, second])):
        assert not torch.equal(other["input_ids"][0], batch["input_ids"][0])


@pytest.mark.parametrize("kind", ["xpos", "llama"])
def test_a_stock_trainer_trains_on_exercises_and_evaluates_on_plain_text(tokenizer, tmp_path, kind):
    rows = datasets.Dataset.from_dict(tokenizer(sentences(12, words=90)))
    training, validation = rows.select(range(8)), rows.select(range(8, 12))
    args = TrainingArguments(tmp_path, max_steps=2, per_device_train_batch_size=4, use_cpu=True, save_strategy="no")
    losses = []
    for share in (0, 1):
        torch.manual_seed(0)
        model = tiny_model(vocab_size=300, global_layers=[1])
        model = LlamaForCausalLM(LlamaConfig(**SHAPE | {"vocab_size": 300})) if kind == "llama" else model
        collator = RecallCollator(tokenizer, share=share, eval_dataset=validation)
        trainer = Trainer(model, args, collator, training, validation)
        losses.append((trainer.evaluate()["eval_loss"], trainer.train().training_loss))
    assert losses[0][0] == losses[1][0]
    assert losses[0][1] != losses[1][1]


def test_bad_input_is_refused_by_name(tokenizer):
    with pytest.raises(InputError, match="share must be from 0 to 1; got 30"):
        RecallCollator(tokenizer, share=30)
    with pytest.raises(InputError, match="seed must be"):
        RecallCollator(tokenizer, seed=-1)
    with pytest.raises(InputError, match="Tokenize the dataset first"):
        RecallCollator(tokenizer)([{"text": "the cat"}])
    with pytest.raises(InputError, match="is endless"):
        RecallCollator(tokenizer, eval_dataset=iter(examples(1) * 100_001))
