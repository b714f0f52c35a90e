"""The experiment's copying task: tiny models learn to repeat random spans, and are then asked to from much further.

Random tokens can be predicted only by copying, so a model's knowledge of a language plays no part.
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import get_cosine_schedule_with_warmup

from xpos_hf import XPosConfig, XPosForCausalLM
from xpos_hf.evaluation import recall_by_distance
from xpos_hf.evaluation.perplexity import Sample

KINDS: dict[str, dict[str, Any]] = {
    "xpos": {},
    "rope": {"position_embedding_type": "rope"},
    "alibi": {"position_embedding_type": "alibi"},
    "retention": {"retention_layers": [0, 1]},
}
LENGTH = 32
LOOKBACK = 8
SPAN = 10
DISTANCES = (4, 16, 32, 64, 128, 512, 2048)
TRIALS = 128
_VOCABULARY = 256
_ROWS = 32


def rows_with_a_repeat(generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Random tokens, in which a span of 6 to 14 comes twice. The labels are the repeat, but for its first token."""
    ids = torch.randint(_VOCABULARY, (_ROWS, LENGTH), generator=generator)
    span = torch.randint(6, 15, (_ROWS, 1), generator=generator)
    starts = (torch.rand(_ROWS, 2, generator=generator) * (LENGTH - 2 * span + 1)).long().sort().values
    first = starts[:, :1]
    second = starts[:, 1:] + span
    column = torch.arange(LENGTH)
    repeated = (column >= second) & (column < second + span)
    ids = ids.gather(1, torch.where(repeated, column - second + first, column))
    return ids, ids.masked_fill(~repeated | (column == second), -100)


def learn_and_recall(kind: str, seed: int, steps: int, folder: Path) -> dict[str, Any]:
    """The last training loss, and recall by distance for each number of look-back keys."""
    torch.manual_seed(seed)
    shape = {"vocab_size": _VOCABULARY, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    shape |= {"num_attention_heads": 4, "training_length": LENGTH}
    model = XPosForCausalLM(XPosConfig(**shape, **KINDS[kind], initializer_range=0.1)).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    schedule = get_cosine_schedule_with_warmup(optimizer, steps // 50, steps)
    generator = torch.Generator().manual_seed(seed)
    losses = []
    for _ in range(steps):
        ids, labels = rows_with_a_repeat(generator)
        loss = model(ids, labels=labels, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    model.save_pretrained(folder)

    sample = Sample(torch.randint(_VOCABULARY, (TRIALS, DISTANCES[-1] + 64), generator=generator), 0, TRIALS)
    recall = {}
    for count in (0,) if kind == "retention" else (0, LOOKBACK):
        model.config.lookback_keys = count
        results = recall_by_distance(model, sample, DISTANCES, passage_tokens=SPAN, trials=min(TRIALS, steps))
        recall[count] = {distance: vars(result) for distance, result in results.items()}
    return {"loss": sum(losses[-100:]) / len(losses[-100:]), "recall": recall}
