"""lm-eval gets the same scores through the server as from the model itself, and both are the known ones."""

import json

import pytest
import torch
from helpers import chat_pair, sentences
from serving import serving

pytestmark = pytest.mark.slow

CHOICES = ["the cat", "a dog", "on"]


@torch.no_grad()
def log_likelihood(model, tokenizer, text, choice):
    start, ids = len(tokenizer(text).input_ids), tokenizer(f"{text} {choice}", return_tensors="pt").input_ids
    return -float(
        torch.nn.functional.cross_entropy(model(ids).logits[0, start - 1 : -1], ids[0, start:], reduction="sum")
    )


def test_local_completions_agrees_with_the_hf_backend(tokenizer, tmp_path, monkeypatch):
    from lm_eval import simple_evaluate

    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    model, tokenizer = chat_pair(tokenizer, eos_token_id=0)
    model.config.reread_tokens = 0  # The server would reread, and this model's own `generate()` would not.
    model.save_pretrained(tmp_path), tokenizer.save_pretrained(tmp_path)
    rows, likelihoods = [], []
    for index, text in enumerate(sentences(12, words=90)):
        ids = tokenizer(text, return_tensors="pt").input_ids
        own = tokenizer.decode(model.generate(ids, max_new_tokens=20)[0, ids.shape[1] :]).split("a")[0]
        likelihoods += [log_likelihood(model, tokenizer, text, choice) for choice in CHOICES]
        worst, _, best = torch.tensor(likelihoods[-3:]).argsort().tolist()
        # The model's own text is the target in two rows of three, and its own choice in three rows of four.
        targets = {"own": own if index % 3 else "?", "gold": best if index % 4 else worst}
        rows.append({"text": text, "choices": CHOICES} | targets)
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    shared = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(tmp_path / "rows.jsonl")}}}
    shared |= {"test_split": "test", "doc_to_text": "text"}
    choosing = {
        "task": "choosing",
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "gold",
    }
    writing = {"task": "writing", "output_type": "generate_until", "doc_to_target": "own"}
    writing["generation_kwargs"] = {"until": ["a"], "max_gen_toks": 20, "do_sample": False}

    def evaluate(backend, **arguments):
        tasks = [shared | choosing | {"metric_list": [{"metric": "acc"}]}]
        tasks.append(shared | writing | {"metric_list": [{"metric": "exact_match"}]})
        results = simple_evaluate(
            backend, arguments | {"max_length": 4096}, tasks=tasks, batch_size=4, device="cpu", bootstrap_iters=0
        )
        scores = results["results"]["choosing"]["acc,none"], results["results"]["writing"]["exact_match,none"]
        choices, texts = ([x["filtered_resps"] for x in results["samples"][task]] for task in ("choosing", "writing"))
        return scores, texts, [value for row in choices for value, _ in row]

    direct = evaluate("hf", pretrained=str(tmp_path))
    with serving(model, tokenizer) as client:
        address = {"base_url": f"{client.base_url}completions", "model": "a/model", "tokenizer": str(tmp_path)}
        served = evaluate("local-completions", **address, tokenizer_backend="huggingface")
    assert served[:2] == direct[:2]
    assert served[2] == pytest.approx(direct[2], abs=1e-3)
    assert served[2] == pytest.approx(likelihoods, abs=1e-3)
    assert len(set(served[2])) == len(likelihoods)
    assert served[0] == pytest.approx((3 / 4, 2 / 3))
