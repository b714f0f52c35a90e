"""Scoring chats: each reply and its end, after the prompt that `generate()` would be given for it."""

from itertools import compress, islice
from typing import Any

import torch

from ..data.left_out import LeftOut
from ..data.packing.chat_packer import chat_in
from ..data.packing.chat_targets import Example, tokenize_chats
from ..data.parts import Documents, parts_of
from ..errors import InputError
from ..support.loading import inference, longest_input
from ..support.terminal import progress_bar
from ..text.templates import ensure_template
from .perplexity import Perplexity, summarize
from .scoring import token_losses


def leading_chats(documents: Documents, tokenizer: Any, count: int | None) -> tuple[list[Example], int]:
    """Return the training examples that `train` would make of the first `count` chats, and the number of chats."""
    ensure_template(tokenizer)
    chats = list(map(chat_in, islice(parts_of(documents), count)))
    left_out = LeftOut()
    examples = list(tokenize_chats(chats, tokenizer, left_out))
    left_out.warn()
    return examples, len(chats)


def reply_perplexity(model: Any, tokenizer: Any, examples: list[Example], progress: bool) -> Perplexity:
    if (longest := max(len(tokens) for tokens, _ in examples) - 1) > longest_input(model):
        raise InputError(f"{model.name_or_path} reads {longest_input(model):,} tokens, but a chat has {longest:,}.")
    totals = []
    counts = []
    size = 0
    with inference(model), progress_bar(progress, transient=True) as bar:
        for tokens, is_target in bar.track(examples, description="Replies"):
            losses = token_losses(model, torch.tensor([tokens]))[0, torch.tensor(is_target[1:])]
            totals.append(float(losses.sum()))
            counts.append(len(losses))
            size += len(tokenizer.decode(list(compress(tokens, is_target)), skip_special_tokens=True).encode())
    return summarize(totals, counts, size, [])
