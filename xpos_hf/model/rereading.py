"""Rereading: the far passages that match a long prompt's end are read again beside it, as a short prompt.

This is In-Context RALM (Ram et al., 2023, arXiv 2302.00083), with the prompt as the corpus and BM25 over token ids as
the retriever. docs/rereading.md has the measurements behind the constants.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .cache import Contents, XPosCache
from .configuration_xpos import XPosConfig
from .positions import BlockRule, History
from .saving import FileContents

Span = tuple[int, int]

# The query is the prompt's last tokens, and their weight halves with each so many that follow.
QUERY_TOKENS, HALF_LIFE = 32, 10

# A window of two strides is scored. Its passage has these many more strides before it and after it.
STRIDE, BEFORE, AFTER = 16, 1, 4

# A window counts if it has this share of the best score. A small model confuses passages that are much alike.
THRESHOLD = 0.8

# So much of a block of recent text follows the passages. A model copies better from nearby, so less is kept if the
# prompt ends in a quotation: so many tokens that stand just once before, and far back.
RECENT, RECENT_IF_QUOTING, QUOTED_TOKENS = 1.0, 0.25, 6

_BM25_K1 = 1.2


class ShortPrompt(NamedTuple):
    """What the model reads in place of a prompt."""

    columns: Tensor  # Those of the sinks, the passages with the best last, and the recent text.
    pinned: int  # How many of them are sinks.
    passages: list[Span]  # Best first.


def shorten(ids: Tensor, config: XPosConfig, budget: int, sinks: int | None = None) -> ShortPrompt:
    """Of one row without padding, on the CPU. A prompt within two blocks is left as it is."""
    size, sinks = config.attention_block_size, config.num_sink_tokens if sinks is None else sinks
    BlockRule.from_config(config, sinks)
    if not budget or len(ids) <= 2 * size:
        return ShortPrompt(torch.arange(len(ids)), sinks, [])
    if sinks == size:
        raise ValueError(f"Rereading pins its passages beside the sinks, but the {sinks} sinks fill a whole block.")
    share = RECENT_IF_QUOTING if _ends_in_a_quotation(ids, size) else RECENT
    far = sinks, len(ids) - min(max(int(share * size), QUERY_TOKENS), size)
    passages = find_passages(ids, far, min(budget, size - sinks))
    parts = [torch.arange(*span) for span in ((0, sinks), *reversed(passages), (far[1], len(ids)))]
    return ShortPrompt(torch.cat(parts), sum(map(len, parts[:-1])), passages)


def _ends_in_a_quotation(ids: Tensor, size: int) -> bool:
    count = min(QUOTED_TOKENS, size)
    starts = (ids[:-1].unfold(0, count, 1) == ids[-count:]).all(dim=1).nonzero()
    return len(starts) == 1 and int(starts) < len(ids) - size


def find_passages(ids: Tensor, far: Span, budget: int) -> list[Span]:
    """Those within `far` that best match the end of `ids`, best first, with at most `budget` tokens in all."""
    stride, (start, stop) = min(max(budget // (BEFORE + 2 + AFTER), 1), STRIDE), far
    count = -(-(stop - start) // stride)
    scores = torch.zeros(count, dtype=torch.float64)
    for text, query in zip(terms_of(ids[start:stop]), terms_of(ids[stop:][-QUERY_TOKENS:]), strict=True):
        terms, inverse = query.unique(return_inverse=True)
        recency = 0.5 ** (torch.arange(len(query), dtype=torch.float64).flip(0) / HALF_LIFE)
        weights = scores.new_zeros(len(terms)).scatter_reduce(0, inverse, recency, "amax")
        hits = torch.isin(text, terms).nonzero()[:, 0]
        term, window = torch.searchsorted(terms, text[hits]), hits // stride
        is_later = window > 0  # Such a stride is also the second half of the window before.
        scores += bm25(torch.cat([term, term[is_later]]), torch.cat([window, window[is_later] - 1]), weights, count)

    def passage(window: int) -> Span:
        first = start + max(window - BEFORE, 0) * stride
        return first, min(start + (window + 2 + AFTER) * stride, first + budget, stop)

    return merged(map(passage, best_windows(scores, THRESHOLD)), lambda span: span[1] - span[0], budget)


def terms_of(ids: Tensor) -> tuple[Tensor, Tensor]:
    """A number for each token, and one for each pair of neighbours."""
    return ids, (ids[:-1] + 1) * 2**31 + ids[1:]


def bm25(term: Tensor, window: Tensor, weights: Tensor, count: int) -> Tensor:
    """The scores of `count` windows of about equal length, from each hit's `window` and its index in `weights`."""
    pairs, frequency = (term * count + window).unique(return_counts=True)
    term, window = pairs // count, pairs % count
    rarity = ((count + 1) / (term.bincount(minlength=len(weights)).double() + 0.5)).log()
    return weights.new_zeros(count).index_add(0, window, (weights * rarity)[term] * frequency / (frequency + _BM25_K1))


def best_windows(scores: Tensor, threshold: float, limit: int = 64) -> list[int]:
    """Best first. Of equals the later comes first, since it may correct the earlier."""
    good = ((scores > 0) & (scores >= threshold * scores.max())).nonzero()[:, 0].flip(0)
    return good[scores[good].argsort(descending=True, stable=True)[:limit]].tolist()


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


class RereadCache(XPosCache):
    """That of one `generate()` call that rereads. It holds each row's short prompt, and so serves no later call."""

    def __init__(
        self,
        config: XPosConfig,
        ids: Tensor,
        is_real: Tensor,
        budget: int,
        sinks: int | None,
        copies: int,
        static: bool,
    ) -> None:
        """The loop makes `copies` of each row of `ids`, for beams or samples."""
        rows, pinned, self.passages = [], [], []
        for row, real in zip(ids.cpu().long(), (mask.nonzero()[:, 0] for mask in is_real.cpu()), strict=True):
            short = shorten(row[real], config, budget, sinks)
            rows += [real[short.columns]] * copies
            pinned += [[short.pinned]] * copies
            self.passages.append([(int(real[start]), int(real[stop - 1]) + 1) for start, stop in short.passages])
        # A static cache has one shape, whatever was found.
        super().__init__(config, static, config.attention_block_size if static else max(pinned)[0])
        self._columns = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1, padding_side="left")
        self._width, self._pinned = ids.shape[1], torch.tensor(pinned, device=ids.device)
        self._pins_fewer, self._has_ended = min(pinned)[0] < self.num_sink_tokens, False

    def first_inputs(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """The short prompts and their mask, followed by any drafts that `ids` has after the prompts."""
        columns, drafts = self._columns.to(ids.device), ids[:, self._width :]
        mask = torch.cat([columns >= 0, torch.ones_like(drafts, dtype=torch.bool)], dim=1)
        return torch.cat([ids.gather(1, columns.clamp(min=0)), drafts], dim=1), mask

    def history_for(self, decoder: Any, inputs: Tensor) -> History:
        """The rule has one number of sinks. A row that pins fewer loses the others as they leave its two blocks."""
        self._refuse_reuse()
        history = super().history_for(decoder, inputs)
        if not self._pins_fewer:
            return history
        first_seen, position = history.rule.window_start(history.last.shifted(1)), history.slots.position
        is_kept = (position < self._pinned.to(position.device)) | (position >= first_seen)
        return history.replace(slots=history.slots.masked(is_kept))

    def file_contents(self) -> FileContents:
        self._refuse_reuse()
        return super().file_contents()

    def begin_generation(self, is_assistant: bool, most_columns: int | None = None) -> None:
        self._refuse_reuse()
        super().begin_generation(is_assistant, most_columns and most_columns - self._width + self._columns.shape[1])

    def end_generation(self, backup: Contents | None = None) -> None:
        super().end_generation(backup)
        self._has_ended = True

    def _refuse_reuse(self) -> None:
        if self._has_ended:
            raise ValueError(
                "This cache holds the passages that were reread for one prompt, and not the whole text. To go on, pass "
                "generate() the whole text and no cache: it finds the passages anew."
            )
