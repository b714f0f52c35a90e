"""The order of the parts in rereading's short prompt. `generate()`, chats and the server all use this file.

The model always reads the *recent text*, which is at least the prompt's last block, just as if the prompt had been
truncated. The *opening* (the start of the prompt, such as a system prompt) and the retrieved passages go into the other
block, in one of two orders:

    opening | passages | recent text                                      if nothing far back matches well
    opening | recent text, but for its end | passages | that end          if something does

A small model uses a passage only if it stands near the question, but there a wrong passage misleads it.
docs/rereading.md has the measurements behind the constants.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Generic, NamedTuple, TypeVar

Passages = TypeVar("Passages")
Terms = Sequence[Hashable]

# If a passage holds at least this share of the question's terms, only the question follows the passages.
STRONG_MATCH = 0.5

# After a weaker match, this many tokens follow, since the question may well be about the last paragraph.
LAST_TOKENS = 256

# The recent text is compared with a passage in windows of twice this many terms.
_WINDOW_STRIDE = 48


class Search(NamedTuple, Generic[Passages]):
    """The result of a search: the passages, the number of tokens that they add, and their `match_of` score."""

    passages: Passages
    length: int
    match: float


class Arrangement(NamedTuple, Generic[Passages]):
    """Where the passages go: the last `end` tokens of the recent text follow them.

    To pin text is to make its tokens attention sinks, so that the whole reply sees them. The opening is always pinned.
    """

    passages: Passages
    end: int
    pins_passages: bool  # Whether the passages and all that precedes them are pinned too, up to one block.


def lay_out(
    size: int, opening: int, recent: int, question: int, search: Callable[[int], Search[Passages]]
) -> Arrangement[Passages]:
    """Search for passages, and decide where they go in the short prompt.

    Args:
        size: The block size.
        opening: The number of tokens in the opening.
        recent: The number of tokens in the recent text.
        question: The number of tokens from the start of the question to the end of the recent text.
        search: A function that finds the passages, given the number of tokens that are still free in two blocks.
    """
    room = max(2 * size - opening - recent, 0)
    passages, length, match = search(room)
    end = recent
    if match and length:
        end = min(question if match >= STRONG_MATCH else max(question, last_tokens(size)), recent)
    # Unpinned passages last until the reply has filled the second block, and pinned recent text would crowd the sinks.
    return Arrangement(passages, end, pins_passages=bool(length) and (end == recent or room - length < size // 2))


def last_tokens(block_size: int) -> int:
    return min(LAST_TOKENS, block_size // 4)


def match_of(question: Terms, passages: Sequence[Terms], recent: Terms) -> float:
    """The share of the question that the best passage holds, or 0 if a part of the recent text holds as much.

    The terms are tokens or words, and `recent` is given without the question.
    """
    windows = [recent[at : at + 2 * _WINDOW_STRIDE] for at in range(0, len(recent) + 1, _WINDOW_STRIDE)]
    # Runs of terms tell numbers apart, whose digits are tokens of their own.
    shares = [_shares(question, passages, windows, run) for run in (1, 3)]
    totals = [sum(each) for each in zip(*shares, strict=True)]
    is_better = max(totals[: len(passages)], default=0) > max(totals[len(passages) :])
    return max(shares[0][: len(passages)]) if is_better else 0.0


def _shares(question: Terms, passages: Sequence[Terms], windows: list[Terms], run: int) -> list[float]:
    """The weighted share of the question's n-grams (n = `run`) that each passage, and then each window, contains.

    An n-gram weighs more if few windows contain it. A short question can match by chance, so every question counts as
    if it had one more n-gram, which nothing contains.
    """

    def runs(terms: Terms) -> set[tuple[Hashable, ...]]:
        return set(zip(*(terms[at:] for at in range(run)), strict=False))

    def rarity(holders: int) -> float:
        return math.log((len(windows) + 1) / (holders + 0.5))

    held = [runs(terms) for terms in (*passages, *windows)]
    weights = {each: rarity(sum(each in window for window in held[len(passages) :])) for each in runs(question)}
    whole = math.fsum(weights.values()) + rarity(0)
    return [math.fsum(weight for each, weight in weights.items() if each in own) / whole for own in held]
