"""Packing chats into sequences of one length."""

import logging
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...errors import InputError, NothingToLearn
from ...text.messages import Chat
from ..left_out import MAX_LEFT_OUT, LeftOut
from ..parts import Documents, Part, parts_of
from .chat_targets import Example, tokenize_chats
from .rows import BOTH_KINDS, IGNORED, Row, at_random_from

logger = logging.getLogger(__name__)

_OPEN_ROWS = 32


@dataclass(frozen=True)
class ChatRows:
    """Packs each chat whole into the first open sequence that has room for it.

    Cutting a chat would separate a reply from its question. A chat that is longer than a sequence is truncated to its
    start.
    """

    tokenizer: Any
    row_length: int
    keep_special_tokens: bool = False
    max_left_out: float = MAX_LEFT_OUT
    columns = ("input_ids", "position_ids", "labels")

    def rows(
        self, lanes: Sequence[Documents], generator: random.Random | None = None, left_out: LeftOut | None = None
    ) -> Iterator[Row]:
        """Yield packed sequences. Skipped text is counted in `left_out` if given, or else reported at the end."""
        tally = LeftOut() if left_out is None else left_out
        open_rows: list[list[tuple[int, int, int]]] = []
        for piece in self._pieces(at_random_from([parts_of(lane) for lane in lanes], generator), tally):
            row = next((row for row in open_rows if len(row) + len(piece) <= self.row_length), None)
            if row is None:
                open_rows.append(row := [])
            row += piece
            if len(open_rows) > _OPEN_ROWS:
                open_rows.sort(key=len, reverse=True)
                yield self._filled(open_rows.pop(0))
        if left_out is None:
            tally.report(self.max_left_out, "the chats")
        yield from map(self._filled, open_rows)

    def examples(self, parts: Iterable[Part], left_out: LeftOut) -> Iterator[Example]:
        return tokenize_chats(map(chat_in, parts), self.tokenizer, left_out, self.keep_special_tokens)

    def _fitted(self, example: Example, left_out: LeftOut) -> Example:
        """Truncate an example to the sequence length, and count what is lost."""
        tokens, is_target = example
        length = self.row_length
        if len(tokens) > length:
            lost = tokens[length:] if any(is_target[1:length]) else tokens
            kind = f"chat(s), or their ends, that do not fit a row of {length:,} tokens (raise data.row_length)"
            left_out.add(kind, len(self.tokenizer.decode(lost)))
        return tokens[:length], is_target[:length]

    def _pieces(self, parts: Iterator[Part], left_out: LeftOut) -> Iterator[list[tuple[int, int, int]]]:
        """Yield each example as a list of `(token id, position, label)`."""
        length = self.row_length
        count = targets = 0
        for example in self.examples(parts, left_out):
            count += 1
            tokens, is_target = self._fitted(example, left_out)
            if wanted := sum(is_target[1:]):
                targets += wanted
                labels = [token if is_learnt else IGNORED for token, is_learnt in zip(tokens, is_target, strict=True)]
                yield list(zip(tokens, range(length), labels, strict=False))
        if not targets:
            raise NothingToLearn(f"No chat has a reply within a row of {length:,} tokens. Raise data.row_length.")
        logger.info("%s chat(s) hold %s tokens of the assistant.", f"{count:,}", f"{targets:,}")

    def _filled(self, row: list[tuple[int, int, int]]) -> Row:
        table = np.array(row + [(0, 0, IGNORED)] * (self.row_length - len(row)), dtype=np.int32)
        return dict(zip(self.columns, table.T.copy(), strict=True))


def chat_in(part: Part) -> Chat:
    if "chat" not in part:
        raise InputError(BOTH_KINDS)
    return part["chat"]
