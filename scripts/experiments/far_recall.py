"""Two measures of recall from far back that `eval` lacks. `books` are the tokens of whole books."""

import random
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from xpos_hf.evaluation.recall import PASSAGE_TOKENS
from xpos_hf.evaluation.scoring import token_losses

_PASSAGES = 4

# A word is rare if it has at least so many tokens, which the tokenizer would have merged had it been common.
_RARE_WORD_TOKENS = 3


@torch.inference_mode()
def foreign_recall(model: Any, books: Sequence[Tensor], length: int, texts: int) -> list[float]:
    """For each text: the fall in the loss of passages from another book, for having stood in its first quarter.

    A book that is too short follows other books.
    """
    gains = []
    for index in range(texts):
        source, *others = (books[(index + 1 + step) % len(books)] for step in range(len(books)))
        starts = random.Random(index).sample(range(len(source) - PASSAGE_TOKENS), 2 * _PASSAGES)
        asked, decoys = torch.stack([source[at : at + PASSAGE_TOKENS] for at in starts]).chunk(2)
        middle = len(others[-1]) * 3 // 4
        text = torch.cat([*others[:-1], others[-1][:middle]])[-(length - asked.numel()) :]
        losses = []
        for planted in (decoys, asked):
            row = torch.cat([text, asked.flatten()])
            for place, passage in enumerate(planted.flip(0)):
                at = place * length // (4 * _PASSAGES)
                row[at : at + PASSAGE_TOKENS] = passage
            losses.append(float(token_losses(model, row[None], last=asked.numel()).mean()))
        gains.append(losses[0] - losses[1])
    return gains


def rare_words(tokenizer: Any, ids: Tensor, far: int) -> dict[str, list[range]]:
    """Where rare words stand in a text: those that are `new`, and those whose last use lies more than `far` back."""
    pieces = [tokenizer.decode([token]) for token in range(len(tokenizer))]
    tokens = ids.tolist()
    starts = [at for at, token in enumerate(tokens) if not pieces[token].isalpha()]
    found: dict[str, list[range]] = {"new": [], "far": []}
    last_use: dict[tuple[int, ...], int] = {}
    for start, stop in pairwise(starts):
        word = tuple(tokens[start:stop])
        if start and len(word) >= _RARE_WORD_TOKENS and pieces[word[0]].removeprefix(" ").isalpha():
            if word not in last_use:
                found["new"].append(range(start, stop))
            elif start - last_use[word] > far:
                found["far"].append(range(start, stop))
            last_use[word] = stop
    return found
