"""Measures for a model with global layers that `eval` lacks. `books` are the tokens of whole books."""

import random
from collections.abc import Sequence
from itertools import cycle, islice, pairwise
from typing import Any

import torch
from torch import Tensor

from xpos_hf.evaluation.recall import PASSAGE_TOKENS
from xpos_hf.evaluation.scoring import answer_logits, token_losses
from xpos_hf.text.tokenizing import encode

_PASSAGES = 4

# A number of five digits follows each. The first four differ in one word only. The exercises take their wordings from
# the training text, so none has used these.
WORDINGS = (
    *(f"The pass key to the {colour} door is" for colour in ("red", "green", "blue", "yellow")),
    "The doctor's telephone number is",
    "Sir Edmund wrote on the envelope the figure",
    "To open the iron gate, one must give the number",
    "That winter the debts of the estate amounted to",
    "Note the winning lottery ticket:",
    "The prisoner in the north tower was known as",
    "By the surveyor's count, the trees in the forest were",
    "The magic number of the lighthouse is",
)

# The lengths of the pieces whose loss is compared after other books and after none, and their unscored start.
_ORDINARY_TOKENS = (256, 1024)
_UNSCORED_TOKENS = 64

# A word is rare if it has at least so many tokens, which the tokenizer would have merged had it been common.
_RARE_WORD_TOKENS = 3


def text_of(books: Sequence[Tensor], index: int, length: int, filler: Tensor) -> Tensor:
    """It ends three quarters through a book. Before that stand the others, but for the next, and then `filler`."""
    _, *others = (books[(index + 1 + step) % len(books)] for step in range(len(books)))
    return torch.cat([filler, *others[:-1], others[-1][: len(others[-1]) * 3 // 4]])[-length:]


@torch.inference_mode()
def foreign_recall(model: Any, books: Sequence[Tensor], length: int, texts: int, filler: Tensor) -> list[float]:
    """For each text: the fall in the loss of passages from another book, for having stood in its first quarter."""
    gains = []
    for index in range(texts):
        source = books[(index + 1) % len(books)]
        starts = random.Random(index).sample(range(len(source) - PASSAGE_TOKENS), 2 * _PASSAGES)
        asked, decoys = torch.stack([source[at : at + PASSAGE_TOKENS] for at in starts]).chunk(2)
        text = text_of(books, index, length - asked.numel(), filler)
        losses = []
        for planted in (decoys, asked):
            row = torch.cat([text, asked.flatten()])
            for place, passage in enumerate(planted.flip(0)):
                at = place * length // (4 * _PASSAGES)
                row[at : at + PASSAGE_TOKENS] = passage
            losses.append(float(token_losses(model, row[None], last=asked.numel()).mean()))
        gains.append(losses[0] - losses[1])
    return gains


@torch.inference_mode()
def numbers_recalled(model: Any, tokenizer: Any, text: Tensor, seed: int) -> list[tuple[bool, bool]]:
    """Plant each of `WORDINGS` with a number in the text's first half, and then ask for each after the text.

    For each, returns whether greedy decoding gives the whole number, and whether it does if given its first token.
    """
    chance = random.Random(seed)
    questions = encode(tokenizer, [f"\n\n{wording}" for wording in WORDINGS])
    numbers = encode(tokenizer, [f" {chance.randrange(10_000, 100_000)}" for _ in WORDINGS])
    [ending] = encode(tokenizer, [".\n\n"])
    text = text.clone()
    places = chance.sample(range(len(WORDINGS)), len(WORDINGS))
    for place, question, number in zip(places, questions, numbers, strict=True):
        fact = question + number + ending
        text[place * len(text) // (2 * len(WORDINGS)) :][: len(fact)] = torch.tensor(fact)
    pairs = [(torch.tensor(x), torch.tensor(number)) for x, number in zip(questions, numbers, strict=True)]
    _, *answers = answer_logits(model, text, 1, pairs)
    right = [logits[0].argmax(-1).cpu() == number for logits, (_, number) in zip(answers, pairs, strict=True)]
    return [(bool(tokens.all()), bool(tokens[1:].all())) for tokens in right]


@torch.inference_mode()
def cost_of_other_books(
    model: Any, books: Sequence[Tensor], length: int, texts: int, filler: Tensor
) -> dict[int, list[float]]:
    """How much higher the loss on a piece of a book is after `length` tokens of other books than after none.

    For each of `_ORDINARY_TOKENS`, the piece's length, there is a value for each text.
    """
    rises = []
    for index in range(texts):
        book = books[(index + 1) % len(books)]
        own = book[len(book) // 2 :][: max(_ORDINARY_TOKENS)]
        rows = torch.cat([text_of(books, index, length, filler), own]), own
        after, alone = (token_losses(model, row[None], last=len(own) - _UNSCORED_TOKENS)[0] for row in rows)
        rises.append(after - alone)
    return {count: [float(x[: count - _UNSCORED_TOKENS].mean()) for x in rises] for count in _ORDINARY_TOKENS}


def repeated_shares(rows: Tensor) -> list[float]:
    """For each row: the share of its 4-grams of tokens that have come before in it."""
    return [1 - len(grams.unique(dim=0)) / len(grams) for grams in rows.unfold(1, 4, 1)]


@torch.inference_mode()
def repetition(model: Any, books: Sequence[Tensor], samples: int, tokens: int = 256) -> list[list[float]]:
    """`repeated_shares` of what the model samples at temperature 0.8 after 64 tokens of a book, and of the book."""
    chance = random.Random(0)
    starts = [(book, chance.randrange(len(book) - 64 - tokens)) for book in islice(cycle(books), samples)]
    rows = torch.stack([book[start:][: 64 + tokens] for book, start in starts])
    prompts = rows[:, :64].to(model.device)
    torch.manual_seed(0)
    options = {"do_sample": True, "temperature": 0.8, "top_k": 0, "min_new_tokens": tokens, "max_new_tokens": tokens}
    sampled = model.generate(prompts, attention_mask=torch.ones_like(prompts), **options)
    return [repeated_shares(each[:, 64:].cpu()) for each in (sampled, rows)]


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
