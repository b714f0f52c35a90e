"""Deciding which parts of a long prompt rereading keeps, and which lines it uses as search queries.

docs/rereading.md has the measurements behind the constants.
"""

from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor

from .rereading_layout import last_tokens
from .rereading_questions import Line, PromptFormat, Span, likely_questions

# A text that is to be continued is searched for by this many of its last tokens.
QUERY_TOKENS = 32

# A text ends in a quotation if its last `QUOTED_TOKENS` occur just once before, and not among its last tokens. Then at
# least `AFTER_A_QUOTATION` tokens follow the passages, since a model copies best from nearby.
QUOTED_TOKENS = 6
AFTER_A_QUOTATION = 32

# Of a system prompt that is longer than a block, this many tokens are kept, and at most half a block.
_SYSTEM_TOKENS = 512

# The number of tokens kept from each end of a long message, and at most a quarter of a block.
END_TOKENS = 128

# The question is looked for within this multiple of `END_TOKENS` from each end, since answer options may follow it.
_SEARCHED_ENDS = 3

# A range of token indices in the prompt, or ids that are added.
Part = Span | Tensor


class Outline(NamedTuple):
    """What is kept of a long prompt beside its last block, and what is searched for. The numbers are token indices."""

    opening: list[Span]
    far_end: int  # The search ends here.
    asked: int  # No passage goes after this.
    questions: list[Span]
    other_lines: list[Span]
    ending: Tensor | None = None  # The last tokens of a plain text that is to be continued; `None` for a chat.
    is_quoting: bool = False
    last_turn: int = 0  # Passages that break up a chat's recent text go no earlier, so that they stay in a user's turn.
    repeated: Span | None = None  # A chat's question that stands before its text. It is read again at `asked`.

    @property
    def is_chat(self) -> bool:
        return self.ending is None


def outline_of(ids: Tensor, known: PromptFormat | None, size: int, sinks: int) -> Outline:
    """Decide what to keep of one prompt. `size` is the block size."""
    chat = _chat_outline(ids, known, size, sinks) if known else None
    return chat or _text_outline(ids, known, size, sinks)


def end_tokens(block_size: int) -> int:
    return min(END_TOKENS, max(block_size // 4, 1))


def system_tokens(block_size: int) -> int:
    return min(_SYSTEM_TOKENS, block_size // 2)


def _text_outline(ids: Tensor, known: PromptFormat | None, size: int, sinks: int) -> Outline:
    """Outline a plain text that is to be continued. Without a `PromptFormat`, the opening is only the sinks."""
    is_quoting = _ends_in_a_quotation(ids, max(last_tokens(size), 1))
    asked = len(ids) - min(AFTER_A_QUOTATION, size)
    # What is quoted from within the last block is read again too, since there it may be too far back to be copied.
    far_end = min(asked, len(ids) - last_tokens(size)) if is_quoting else len(ids) - size
    outline = Outline([(0, sinks)], far_end, asked, [], [], ids[-min(QUERY_TOKENS, size) :], is_quoting)
    if known is None:
        return outline
    head, lines = _ends_of(ids, known, (0, len(ids)), end_tokens(size))
    questions, others = ([], []) if is_quoting else likely_questions(lines)
    asked = min([asked, *(start for start, _ in questions[:1] if start > len(ids) - size)])
    return outline._replace(
        opening=[(0, max(head[1], sinks))],
        asked=known.border_before(ids, asked, len(ids) - size),
        questions=questions,
        # Beside a question, the other lines are the text's own. They would fetch look-alikes, which mislead.
        other_lines=[] if questions else others,
    )


def _chat_outline(ids: Tensor, known: PromptFormat, size: int, sinks: int) -> Outline | None:
    """Outline a chat, or return `None` if the prompt is not one.

    The opening ends within the user's first turn, and the question is in the user's last turn.
    """
    if (turns := known.turns(ids)) is None:
        return None
    count = end_tokens(size)
    first = turns.starts[0]
    last = turns.starts[-1]
    far_end = len(ids) - size
    if first <= size:
        first_head, _ = _ends_of(ids, known, (first, turns.first_closing), count)
        opening = [(0, max(min(first_head[1], size), sinks))]
    else:  # The rest of so long a system prompt is searched.
        opening = [(0, max(system_tokens(size), sinks))]
        opening += [(turns.header, first)] * (first <= far_end and length_of(opening) + first - turns.header <= size)

    if len(ids) - turns.closing > system_tokens(size):  # A long reply is under way.
        return _text_outline(ids, known, size, sinks)._replace(opening=opening)
    head, lines = _ends_of(ids, known, (last, turns.closing), count)
    questions, others = likely_questions(lines)
    if last >= far_end:
        start = lines[0].text[0] if lines else last
        late = [
            at for at, _ in questions or others[:1] if turns.closing - last > 2 * count and at > len(ids) - 2 * count
        ]
        return Outline(opening, far_end, min(late, default=start), questions, others, last_turn=start)

    # A small model goes on with whatever it read last. So only the question, and what follows it, follow the passages.
    late = [start for start, _ in questions or others[:1] if start > (last + turns.closing) // 2]
    repeated = questions[0] if questions and questions[0][0] not in late else None
    asked = turns.closing if repeated else max(min(late, default=turns.closing - count), far_end)
    heads = [(head[0], min(head[1], far_end))] * (head[0] >= opening[-1][1])
    if length_of([*opening, *heads, repeated or (0, 0)]) > size:
        return Outline(opening, far_end, asked, questions, others)
    return Outline(opening + heads, far_end, asked, questions, others, repeated=repeated)


def _ends_of(ids: Tensor, known: PromptFormat, message: Span, count: int) -> tuple[Span, list[Line[Span]]]:
    """A message's first `count` tokens, cut back to whole lines if possible, and the lines near both its ends."""
    start, stop = message
    reach = _SEARCHED_ENDS * count
    if stop - start <= 2 * reach:
        lines = known.lines(ids, start, stop)
    else:
        first = known.lines(ids, start, start + reach)
        last = known.lines(ids, stop - reach, stop)
        lines = (first[:-1] or first) + (last[1:] or last)
    head = max((line.text[1] + 1 for line in lines if line.text[1] < start + count), default=start + count)
    return (start, min(head, stop)), lines


def length_of(parts: Iterable[Part]) -> int:
    return sum(len(part) if isinstance(part, Tensor) else part[1] - part[0] for part in parts)


def _ends_in_a_quotation(ids: Tensor, nearby: int) -> bool:
    """Whether the text's last tokens occur exactly once before, further back than the last `nearby` tokens."""
    count = min(QUOTED_TOKENS, len(ids) - 1)
    starts = (ids[:-1].unfold(0, count, 1) == ids[-count:]).all(dim=1).nonzero()
    return len(starts) == 1 and int(starts) < len(ids) - nearby
