"""Choosing the parts of a long chat that stay in the prompt.

These are the system prompt, the last attention block's worth of tokens, and the ends of a message that is cut.
"""

from bisect import bisect_left
from collections.abc import Callable
from typing import Any, NamedTuple

from ..model.rereading_outline import end_tokens, system_tokens
from ..model.rereading_questions import Span
from ..text.tokenizing import encode
from .borders import border_before
from .prompts import Message, count_system_messages

# No text is tokenized to learn that it is too long: hardly any has more characters than this for each token.
CHARACTERS_IN_A_TOKEN = 12

# The start of the recent text moves in steps only if blocks are at least this wide. Smaller ones prefill quickly.
_STEPPED_BLOCK = 512


class Place(NamedTuple):
    message: int
    character: int


class Kept(NamedTuple):
    """`indices` are those of the kept messages. Some have a `gap`, the range of their characters that is left out."""

    indices: list[int]
    gaps: dict[int, Span]


class Keeper:
    """Decides what stays in the prompt for one reply.

    `size` is the block size, and `overhead` is the number of tokens that the chat template adds to each message.
    """

    def __init__(self, messages: list[Message], tokenizer: Any, size: int, overhead: int) -> None:
        self._messages = messages
        self._texts = [message["content"] for message in messages]
        self._tokenizer = tokenizer
        self._size = size
        self._overhead = overhead
        self._system = count_system_messages(messages)

    def kept(self) -> Kept:
        """Return the messages that stay in the prompt, and the gaps in them.

        Templates need a user's message first, and a tool's result after its call. Such messages stay, even if cut
        short.
        """
        texts = self._texts
        gaps = {
            at: (self._head(texts[at], system_tokens(self._size)), len(texts[at]))
            for at in range(self._system)
            if self._length(texts[at]) + self._overhead > self._size
        }
        start = self._in_steps(self.before_the_last(self._size))
        first = self._last_up_to(start.message, lambda role: role == "user")
        call = self._last_up_to(start.message, lambda role: role != "tool")
        indices = sorted({*range(self._system), first, *range(call, len(texts))} - {len(texts)})
        asked = self._last_up_to(len(texts), lambda role: role == "user")
        count = end_tokens(self._size)
        for at in (at for at in indices if self._system <= at <= start.message):
            is_users = self._messages[at]["role"] == "user"
            head = self._head(texts[at], count) if is_users or at < start.message else 0
            tail = start.character
            if at < start.message:  # If no later message is the user's, this one's end may hold the question.
                tail = self._tail(texts[at], count) if at == asked else len(texts[at])
            if head < tail:
                gaps[at] = head, tail
        return Kept(indices, gaps)

    def before_the_last(self, count: int) -> Place:
        """Return the latest cut point that at least `count` tokens follow, or else the start of the first turn."""
        for at in reversed(range(self._system, len(self._texts))):
            length = self._length(self._texts[at])
            if count <= length + self._overhead:
                return Place(at, self._tail(self._texts[at], count))
            count -= length + self._overhead
        return Place(self._system, 0)

    def _in_steps(self, start: Place) -> Place:
        """Move a chat's start back to a multiple of half a block of bytes, which are never fewer than its tokens.

        It then stays the same for several turns, and each of those prefills only what is new.
        """
        has_reply = any(message["role"] == "assistant" for message in self._messages)
        if self._size < _STEPPED_BLOCK or not has_reply or start == (self._system, 0):
            return start
        before = [*self._texts[self._system : start.message], self._texts[start.message][: start.character]]
        encoded = [text.encode(errors="replace") for text in before]
        surplus = sum(map(len, encoded)) % (self._size // 2)
        while surplus > len(encoded[-1]):
            surplus -= len(encoded.pop())
        at = self._system + len(encoded) - 1
        character = len(encoded[-1][: len(encoded[-1]) - surplus].decode(errors="ignore"))
        return Place(at, border_before(self._texts[at], character, self._size // 4))

    def _last_up_to(self, last: int, has_role: Callable[[str], bool]) -> int:
        indices = range(self._system, min(last + 1, len(self._messages)))
        return max((at for at in indices if has_role(self._messages[at]["role"])), default=self._system)

    def _head(self, text: str, count: int) -> int:
        """Where the whole lines or sentences within a text's first `count` tokens end."""
        stop = self._characters(text, count, lambda length: text[:length])
        return border_before(text, stop, stop - 1) if stop < len(text) else stop

    def _tail(self, text: str, count: int) -> int:
        start = len(text) - self._characters(text, count, lambda length: text[len(text) - length :])
        return border_before(text, start, self._size // 2)

    def _characters(self, text: str, count: int, part: Callable[[int], str]) -> int:
        """The length of the shortest `part` of the text that has `count` tokens."""
        longest = min(len(text), count * CHARACTERS_IN_A_TOKEN)
        return bisect_left(range(longest), True, key=lambda length: self._length(part(length)) >= count)

    def _length(self, text: str) -> int:
        """Return a text's length in tokens. It is exact up to one block, and may be overestimated beyond that."""
        if len(text) > self._size * CHARACTERS_IN_A_TOKEN:
            return len(text)
        return len(encode(self._tokenizer, [text])[0])
