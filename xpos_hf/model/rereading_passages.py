"""Searching a long prompt for passages that match its question, and building the short prompt that holds them.

This is In-Context RALM (Ram et al., 2023, arXiv 2302.00083), with the prompt as the corpus and BM25 over token ids as
the retriever. docs/rereading.md has the measurements behind the constants.
"""

import math
from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from .configuration_xpos import XPosConfig
from .positions import BlockRule
from .rereading_layout import STRONG_MATCH, Search, lay_out, match_of
from .rereading_outline import QUERY_TOKENS, Outline, Part, length_of, outline_of
from .rereading_questions import PromptFormat, Ranking, Span, in_turns

# In the query made from a text's ending, a token's weight halves for every this many tokens that follow it.
HALF_LIFE = 10

# The far text is scored in windows of two strides. A window's passage has `BEFORE` more strides before it, and after
# it `AFTER` if the query is a text's ending, or `AFTER_AN_ANSWER` if it is a question.
STRIDE = 16
BEFORE = 1
AFTER = 4
AFTER_AN_ANSWER = 2

# A window counts if it has this share of the best score. A small model confuses passages that are much alike.
THRESHOLD = 0.8

# The same for a question, which matches more loosely than a text's end does.
QUESTION_THRESHOLD = 0.5

# The weight of a question's token pairs, relative to single tokens. Many pairs are rare only by chance.
PAIR_WEIGHT = 0.5

# The number of windows that become candidates. For a question, more are examined, since the best may all be duplicates.
_MOST_PASSAGES = 64
_MOST_COPIES = 1024

_BM25_K1 = 1.2


class ShortPrompt(NamedTuple):
    """What the model reads in place of a prompt."""

    ids: Tensor  # The opening, the recent text, and the passages with the best last.
    columns: Tensor  # Each token's index in the original prompt; -1 for a token that was added.
    pinned: int  # The number of leading tokens that are attention sinks.
    passages: list[Span]  # Best first.


def shorten(ids: Tensor, config: XPosConfig, budget: int, sinks: int | None = None) -> ShortPrompt:
    """Shorten one sequence, which has no padding and is on the CPU. One within two blocks is left as it is."""
    size = config.attention_block_size
    sinks = config.num_sink_tokens if sinks is None else sinks
    BlockRule.from_config(config, sinks)
    if not budget or len(ids) <= 2 * size:
        return ShortPrompt(ids, torch.arange(len(ids)), sinks, [])
    if sinks == size:
        raise ValueError(
            f"Rereading has no room for its passages, since the {sinks} sink tokens fill a whole block. Lower "
            "num_sink_tokens, or pass reread_tokens=0."
        )
    known = PromptFormat.parse(config.prompt_format) if config.prompt_format else None
    outline = outline_of(ids, known, size, sinks)
    opening = _apart(outline.opening, known)
    repeated = _apart([outline.repeated], known)[::-1] if outline.repeated else []
    if length_of(opening + repeated) > size:  # Small blocks have no room for added tokens.
        opening = [*outline.opening]
        repeated = repeated[-1:]
    start = len(ids) - size
    if known:  # The recent text begins with a whole line, if that leaves the passages their room.
        start = known.border_before(ids, start, start - max(size - length_of(opening + repeated) - budget, 0))
    start = max(start, outline.opening[-1][1])

    def search(room: int) -> Search[list[Span]]:
        passages = find_passages(ids, outline, min(budget, max(room - len(known.gap if known else ()), 0)), known)
        length = length_of(_worded(passages, outline, known, room))
        return Search(passages, length, _match(ids, outline, known, passages, start))

    kept = length_of(opening + repeated)
    passages, end, pins_passages = lay_out(size, kept, len(ids) - start, len(ids) - outline.asked, search)
    cut = len(ids) - end
    if known and start < cut < outline.asked:
        cut = max(known.border_before(ids, cut, start), outline.last_turn)
    quotations = _worded(passages, outline, known, 2 * size - kept - (len(ids) - start))
    asked = max(outline.asked, cut)
    through_passages = [*opening, (start, cut), *quotations]
    parts = [*through_passages, (cut, asked), *repeated, (asked, len(ids))]
    short = torch.cat([x if isinstance(x, Tensor) else ids[slice(*x)] for x in parts])
    columns = torch.cat([torch.full_like(x, -1) if isinstance(x, Tensor) else torch.arange(*x) for x in parts])
    return ShortPrompt(short, columns, min(length_of(through_passages if pins_passages else opening), size), passages)


def _match(ids: Tensor, outline: Outline, known: PromptFormat | None, passages: list[Span], start: int) -> float:
    """How well the passages match the question, beside the recent text from `start` on."""
    if outline.is_quoting:
        return 1.0
    found = [ids[slice(*span)].tolist() for span in passages]

    def match(line: Span) -> float:
        recent = torch.cat([ids[start : max(line[0], start)], ids[max(line[1], start) :]])
        return match_of(ids[slice(*line)].tolist(), found, recent.tolist())

    if outline.is_chat:
        return max(map(match, outline.questions or outline.other_lines), default=0.0)
    matches = list(map(match, outline.questions))
    is_users = False
    for first, last in outline.questions[:1]:
        if len(ids) - last <= QUERY_TOKENS:  # The answer to one at the very end may have been begun.
            matches += [match((first, len(ids))), match_of(ids[last:].tolist(), found, ids[start:first].tolist())]
            is_users = known is not None and ids[first - 1] in known.line_ends
    # In a text that is to be continued, most questions are a character's, and breaking the text up has a price. So a
    # weak match counts only for a question that is at the very end and begins its line.
    best = max(matches, default=0.0)
    return best if is_users or best >= STRONG_MATCH else 0.0


def _apart(spans: list[Span], known: PromptFormat | None) -> list[Part]:
    """Put an empty line after each span, unless another span continues from its end."""
    starts = {start for start, _ in spans}
    parts: list[Part] = []
    for span in spans:
        parts.append(span)
        if known and span[1] not in starts:
            parts.append(known.gap)
    return parts


def _worded(passages: list[Span], outline: Outline, known: PromptFormat | None, room: int) -> list[Part]:
    """Format the passages with the best last, and in a chat as quotations. Without `room` for that, they stay bare."""
    bare: list[Part] = [*reversed(passages)]
    if known is None or not passages:
        return bare
    parts: list[Part] = [known.introduction] * outline.is_chat
    for span in bare:
        parts += [known.quote, span, known.quote, known.gap] if outline.is_chat else [span, known.gap]
    return parts if length_of(parts) <= room else [*bare, known.gap]


def find_passages(ids: Tensor, outline: Outline, budget: int, known: PromptFormat | None = None) -> list[Span]:
    """The passages of the far text that match best, best first, with at most `budget` tokens in all."""
    start = outline.opening[0][1]
    stop = outline.far_end
    if not budget or stop <= start:
        return []
    stride = min(max(budget // (BEFORE + 2 + AFTER), 1), STRIDE)
    far = ids.clone()
    for span in (*outline.opening, *outline.questions, *outline.other_lines):  # A line would find itself.
        far[slice(*span)] = -1
    texts = terms_of(far[start:stop])

    def passage(window: int, after: int) -> Span:
        first = start + max(window - BEFORE, 0) * stride
        wanted = first, min(start + (window + 2 + after) * stride, first + budget, stop)
        core = start + window * stride, min(start + (window + 2) * stride, stop)
        return known.whole(ids, core, wanted, (start, stop), budget) if known else wanted

    def ranking(line: Span) -> Ranking:
        windows, strength = ranking_of(line_scores(texts, ids[slice(*line)], stride), line[1] - line[0])
        windows = copies_last(windows, far[start:stop], ids[slice(*line)], stride)[:_MOST_PASSAGES]
        return Ranking([passage(window, AFTER_AN_ANSWER) for window in windows], strength)

    rankings = list(map(ranking, outline.questions))
    if outline.ending is not None:
        windows = best_windows(ending_scores(texts, outline.ending, stride), THRESHOLD)
        rankings.append(Ranking([passage(window, AFTER) for window in windows]))
    candidates = in_turns(rankings, list(map(ranking, outline.other_lines)))
    return merged(candidates, lambda span: span[1] - span[0], budget)


def ending_scores(texts: tuple[Tensor, Tensor], ending: Tensor, stride: int) -> Tensor:
    """The score of the window that begins at each stride. `texts` are the terms of the far text."""
    scores = torch.zeros(-(-len(texts[0]) // stride), dtype=torch.float64)
    for text, query in zip(texts, terms_of(ending), strict=True):
        terms, inverse = query.unique(return_inverse=True)
        recency = 0.5 ** (torch.arange(len(query), dtype=torch.float64).flip(0) / HALF_LIFE)
        weights = scores.new_zeros(len(terms)).scatter_reduce(0, inverse, recency, "amax")
        scores += _window_scores(text, terms, weights, stride, len(scores))
    return scores


def line_scores(texts: tuple[Tensor, Tensor], line: Tensor, stride: int) -> Tensor:
    """Like `ending_scores`, but for a question, whose words may lie further apart in the text and in another order."""
    scores = torch.zeros(-(-len(texts[0]) // stride), dtype=torch.float64)
    for text, query, weight in zip(texts, terms_of(line), (1, PAIR_WEIGHT), strict=True):
        terms = query.unique()
        for margin in (0, 1):
            scores += _window_scores(text, terms, scores.new_full(terms.shape, weight), stride, len(scores), margin)
    return scores


def _window_scores(text: Tensor, terms: Tensor, weights: Tensor, stride: int, count: int, margin: int = 0) -> Tensor:
    """The BM25 score of each window. A window is two strides long, with `margin` more strides on each side."""
    hits = torch.isin(text, terms).nonzero()
    window = hits // stride + torch.arange(-1 - margin, 1 + margin)
    exists = (window >= 0) & (window < count)
    return bm25(torch.searchsorted(terms, text[hits]).expand_as(window)[exists], window[exists], weights, count)


def terms_of(ids: Tensor) -> tuple[Tensor, Tensor]:
    """A number for each token, and one for each pair of neighbours."""
    return ids, (ids[:-1] + 1) * 2**31 + ids[1:]


def bm25(term: Tensor, window: Tensor, weights: Tensor, count: int) -> Tensor:
    """The scores of `count` windows of about equal length, from each hit's `window` and its index in `weights`."""
    pairs, frequency = (term * count + window).unique(return_counts=True)
    term = pairs // count
    window = pairs % count
    rarity = ((count + 1) / (term.bincount(minlength=len(weights)).double() + 0.5)).log()
    return weights.new_zeros(count).index_add(0, window, (weights * rarity)[term] * frequency / (frequency + _BM25_K1))


def ranking_of(scores: Tensor, line_tokens: int) -> Ranking:
    """A line's best windows. Its strength is discounted by its length, since a longer line matches more by chance."""
    return Ranking(
        best_windows(scores, QUESTION_THRESHOLD, _MOST_COPIES), float(scores.max()) / math.sqrt(max(line_tokens, 1))
    )


def best_windows(scores: Tensor, threshold: float, limit: int = _MOST_PASSAGES) -> list[int]:
    """The good windows, best first. In a tie the later comes first, since it may correct the earlier."""
    good = ((scores > 0) & (scores >= threshold * scores.max())).nonzero()[:, 0].flip(0)
    return good[scores[good].argsort(descending=True, stable=True)[:limit]].tolist()


def copies_last(windows: list[int], text: Tensor, line: Tensor, stride: int) -> list[int]:
    """Move duplicate windows, such as those of a repeated page footer, to the end of a ranking.

    A window is a duplicate if better windows already have the line's tokens with the same neighbours.
    """
    asked = set(line.tolist())
    seen: set[tuple[int, int]] = set()
    is_copy = {}
    for window in windows:
        pairs = {pair for pair in pairwise(text[window * stride :][: 2 * stride].tolist()) if asked & set(pair)}
        is_copy[window] = pairs <= seen
        seen |= pairs
    return sorted(windows, key=is_copy.__getitem__)


def merged(candidates: Iterable[Span], size_of: Callable[[Span], int], budget: int) -> list[Span]:
    """Take each span that still fits. Those that touch become one, with the rank of the best."""
    spans: list[Span] = []
    for start, stop in candidates:
        touching = [span for span in spans if span[0] <= stop and start <= span[1]]
        joined = min([start, *(span[0] for span in touching)]), max([stop, *(span[1] for span in touching)])
        trial = [span for span in spans if span not in touching]
        trial.insert(spans.index(touching[0]) if touching else len(spans), joined)
        if sum(map(size_of, trial)) <= budget:
            spans = trial
    return spans
