"""What rereading keeps of a long prompt, and what it searches for. docs/rereading.md has the measurements."""

from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor

from .rereading_questions import Line, PromptFormat, Span, likely_questions

# A text that is to be continued is searched for by this many of its last tokens.
QUERY_TOKENS = 32

# This many tokens of recent text, and at most a block, follow the passages. A model copies better from nearby, so only
# a share is kept if the prompt ends in a quotation: its last `QUOTED_TOKENS` occur just once before, and far back.
RECENT_TOKENS = 1024
SHARE_IF_QUOTING = 0.25
QUOTED_TOKENS = 6

# The number of tokens kept from each end of a long message, and at most a quarter of a block.
END_TOKENS = 128

# The question is looked for within this multiple of that number, since answer options may follow it.
_SEARCHED_ENDS = 3

# A range of token indices in the prompt, or ids that are added.
Part = Span | Tensor


class Outline(NamedTuple):
    """What is kept of a long prompt before its passages and after them, and what is searched for."""

    opening: list[Span]
    recent: list[Span]
    far_end: int
    ending: Tensor | None  # Of a text that is to be continued.
    questions: list[Span]
    other_lines: list[Span]

    @property
    def is_chat(self) -> bool:
        return self.ending is None


def outline_of(ids: Tensor, known: PromptFormat | None, size: int, sinks: int) -> Outline:
    """Decide what to keep of one prompt. `size` is the block size."""
    chat = _chat_outline(ids, known, size, sinks) if known else None
    return chat or _text_outline(ids, known, size, sinks)


def recent_tokens(block_size: int) -> int:
    return min(RECENT_TOKENS, block_size)


def end_tokens(block_size: int) -> int:
    return min(END_TOKENS, max(block_size // 4, 1))


def _text_outline(ids: Tensor, known: PromptFormat | None, size: int, sinks: int) -> Outline:
    """For a text that is to be continued. Without a format, the sinks open it and a whole block ends it."""
    recent = recent_tokens(size) if known else size
    is_quoting = _ends_in_a_quotation(ids, recent)
    start = len(ids) - min(max(int(recent * (SHARE_IF_QUOTING if is_quoting else 1)), QUERY_TOKENS), size)
    ending = ids[start:][-QUERY_TOKENS:]
    if known is None:
        return Outline([(0, sinks)], [(start, len(ids))], start, ending, [], [])
    head, _, lines = _ends_of(ids, known, (0, len(ids)), end_tokens(size))
    questions, others = ([], []) if is_quoting else likely_questions(lines)
    # Beside a question, the other lines are the text's own. They would fetch look-alikes, which mislead a small model.
    return Outline(
        [(0, max(head[1], sinks))], [(start, len(ids))], start, ending, questions, [] if questions else others
    )


def _chat_outline(ids: Tensor, known: PromptFormat, size: int, sinks: int) -> Outline | None:
    """The passages go into the user's first turn, and the recent text goes on from within a later one."""
    if (turns := known.turns(ids)) is None:
        return None
    recent = recent_tokens(size)
    count = end_tokens(size)
    first = turns.starts[0]
    last = turns.starts[-1]
    if first <= size:
        first_head, _, _ = _ends_of(ids, known, (first, turns.first_closing), count)
        opening = [(0, max(min(first_head[1], size), sinks))]
    else:  # The rest of so long a system prompt is searched.
        opening = [(0, max(recent // 2, sinks))]
        opening += [(turns.header, first)] * (length_of(opening) + first - turns.header <= size)

    if len(ids) - turns.closing > recent // 2:  # A long reply is under way.
        return _text_outline(ids, known, size, sinks)._replace(opening=opening)
    head, tail, lines = _ends_of(ids, known, (last, turns.closing), count)
    questions, others = likely_questions(lines)
    if len(ids) - last <= size:
        start = next((start for start in turns.starts if len(ids) - start <= recent), last)
        return Outline(opening, [(start, len(ids))], start, None, questions, others)

    # A small model goes on with whatever it read last. So only the question, and what follows it, follow the passages.
    late = [start for start, _ in questions or others[:1] if start > (last + turns.closing) // 2]
    stands_first = bool(questions) and questions[0][0] not in late
    asked = turns.closing if stands_first else max(min(late, default=tail[0]), len(ids) - size)
    before = [head] * (last != first or first > size) + [(tail[0], asked)] * (asked > tail[0])
    after = [*questions[:stands_first], (asked, len(ids))]
    if length_of(opening + before + after) > 2 * size:
        before = []
        after = after[-1:]
    return Outline(opening + before, after, min(tail[0], asked), None, questions, others)


def _ends_of(ids: Tensor, known: PromptFormat, message: Span, count: int) -> tuple[Span, Span, list[Line[Span]]]:
    """A message's first and last `count` tokens, cut back to whole lines if possible, and the lines near its ends."""
    start, stop = message
    reach = _SEARCHED_ENDS * count
    if stop - start <= 2 * reach:
        lines = known.lines(ids, start, stop)
    else:
        first = known.lines(ids, start, start + reach)
        last = known.lines(ids, stop - reach, stop)
        lines = (first[:-1] or first) + (last[1:] or last)
    head = max((line.text[1] + 1 for line in lines if line.text[1] < start + count), default=start + count)
    tail = min((line.text[0] for line in lines if line.text[0] >= stop - count), default=max(stop - count, start))
    return (start, min(head, stop)), (tail, stop), lines


def length_of(parts: Iterable[Part]) -> int:
    return sum(len(part) if isinstance(part, Tensor) else part[1] - part[0] for part in parts)


def _ends_in_a_quotation(ids: Tensor, recent: int) -> bool:
    count = min(QUOTED_TOKENS, recent)
    starts = (ids[:-1].unfold(0, count, 1) == ids[-count:]).all(dim=1).nonzero()
    return len(starts) == 1 and int(starts) < len(ids) - recent
