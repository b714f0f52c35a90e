"""Filling rows of one length with text, or with chats.

Both kinds read one or more *lanes* of documents. A stream has several, which take turns at random.
"""

import logging
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from ..errors import InputError, NothingToLearn
from .chats import Chat
from .control_tokens import ControlTokens
from .left_out import MAX_LEFT_OUT, LeftOut
from .parts import Documents, Part, parts_of
from .rendering import Example, tokenize_chats, warn_of_spelling
from .tokenizing import tokenize

logger = logging.getLogger(__name__)

Row = dict[str, np.ndarray]
Item = TypeVar("Item")

IGNORED = -100
_DOCUMENTS_TO_JUDGE_BY = 1000
_OPEN_ROWS = 32
_BOTH_KINDS = "This source holds both chats and plain text. Give each kind as a --data of its own."


@dataclass
class _Tally:
    tokens: int = 0
    documents: int = 0
    short: int = 0
    spells_special: bool = False


@dataclass(frozen=True)
class TextRows:
    """Documents end to end, cut wherever a row is full."""

    tokenizer: Any
    row_length: int
    separate_documents: bool = True
    training_length: int | None = None
    keep_remainder: bool = False
    keep_special_tokens: bool = False
    legacy: bool = False  # Then only special tokens are read as text, and not a template's other tags.
    starts_inside: bool = False  # Whether the first document has begun before.
    columns = ("input_ids", "position_ids")

    def rows(self, lanes: Sequence[Documents], generator: random.Random | None = None) -> Iterator[Row]:
        tally, length = _Tally(), self.row_length
        left: list[int] = []
        left_opens: list[bool] = []
        for tokens, opens in _in_turns([self._pieces(lane, tally) for lane in lanes], generator):
            if len(tokens) == length:
                yield _row(tokens, opens)
                continue
            left, left_opens = left + tokens, left_opens + [True][: len(tokens)] + opens[1:]
            if len(left) >= length:
                yield _row(left[:length], left_opens[:length])
                del left[:length], left_opens[:length]

        if tally.tokens < (2 if self.keep_remainder else length):
            raise NothingToLearn(
                f"The text has only {tally.tokens:,} tokens, too few to fill a row of {length:,}. Add text, or "
                "shorten the rows: data.row_length, which by default is model.training_length."
            )
        if tally.documents < _DOCUMENTS_TO_JUDGE_BY:
            self._warn_if_short(tally)
        if self.keep_remainder and len(left) > 1:
            yield _row(left, left_opens)
        elif not self.keep_remainder:
            summary = f"{tally.tokens:,} tokens of {tally.documents:,} document(s) fill {tally.tokens // length:,} rows"
            logger.info("%s; the last %d are left over.", summary, len(left))

    def _pieces(self, documents: Documents, tally: _Tally) -> Iterator[tuple[list[int], list[bool]]]:
        """The tokens of each full row and then of the rest, and which of them open a document."""
        tokens: list[int] = []
        opens: list[bool] = []
        length, eos = 0, self.tokenizer.eos_token_id
        parts = self._checked(documents, tally)
        for part, continues in tokenize(parts, self.tokenizer, self.keep_special_tokens, not self.starts_inside):
            if not continues and not (self.keep_special_tokens and self._ends_itself(part)):
                part = [*part, eos]
            tokens += part
            opens += [length == 0 and self.separate_documents][: len(part)] + [False] * (len(part) - 1)
            tally.tokens, length = tally.tokens + len(part), length + len(part)
            if not continues:
                tally.documents, tally.short = tally.documents + 1, tally.short + (length < (self.training_length or 0))
                length = 0
                if tally.documents == _DOCUMENTS_TO_JUDGE_BY:  # A stream may never end.
                    self._warn_if_short(tally)
            full = len(tokens) - len(tokens) % self.row_length
            for start in range(0, full, self.row_length):
                yield tokens[start : start + self.row_length], opens[start : start + self.row_length]
            del tokens[:full], opens[:full]
        yield tokens, opens

    def _ends_itself(self, tokens: list[int]) -> bool:
        return self.tokenizer.decode(tokens[-4:]).rstrip().endswith(self.tokenizer.eos_token)

    def _checked(self, documents: Documents, tally: _Tally) -> Iterator[Part]:
        control = ControlTokens(self.tokenizer)
        for part in parts_of(documents):
            if "chat" in part:
                raise InputError(_BOTH_KINDS)
            if self.keep_special_tokens or not (token := control.first_in(part["text"])):
                yield part
                continue
            if not tally.spells_special:
                tally.spells_special = True
                warn_of_spelling(token)
            *pieces, last = [part["text"]] if self.legacy else control.cut_tags(part["text"])
            yield from (Part(text=piece, continues=True) for piece in pieces)
            yield Part(text=last, continues=part["continues"])

    def _warn_if_short(self, tally: _Tally) -> None:
        if self.separate_documents and 2 * tally.short > tally.documents:
            logger.warning(
                "%d of %d documents are shorter than training_length (%d tokens), so long offsets will get little "
                "training. Lower model.training_length, or set data.separate_documents=false.",
                tally.short,
                tally.documents,
                self.training_length,
            )


@dataclass(frozen=True)
class ChatRows:
    """Each chat in the first open row that has room for it, since a cut would part a reply from its question.

    Of a chat that is longer than a row, only the start is learnt. With `legacy`, the rest is too, in other rows.
    """

    tokenizer: Any
    row_length: int
    keep_special_tokens: bool = False
    max_left_out: float = MAX_LEFT_OUT
    legacy: bool = False
    columns = ("input_ids", "position_ids", "labels")

    def rows(
        self, lanes: Sequence[Documents], generator: random.Random | None = None, left_out: LeftOut | None = None
    ) -> Iterator[Row]:
        """What is skipped goes into `left_out`. Without that, it is reported at the end."""
        tally = LeftOut() if left_out is None else left_out
        open_rows: list[list[tuple[int, int, int]]] = []
        for piece in self._pieces(_in_turns([parts_of(lane) for lane in lanes], generator), tally):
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
        return tokenize_chats(map(chat_in, parts), self.tokenizer, left_out, self.keep_special_tokens, self.legacy)

    def _pieces(self, parts: Iterator[Part], left_out: LeftOut) -> Iterator[list[tuple[int, int, int]]]:
        """Each token's id, position and label."""
        length = self.row_length
        too_long = f"chat(s), or their ends, that do not fit a row of {length:,} tokens (raise data.row_length)"
        count = targets = 0
        for tokens, is_target in self.examples(parts, left_out):
            count += 1
            if len(tokens) > length and not self.legacy:
                lost = tokens[length:] if any(is_target[1:length]) else tokens
                left_out.add(too_long, len(self.tokenizer.decode(lost)))
                tokens, is_target = tokens[:length], is_target[:length]
            labels = [token if wanted else IGNORED for token, wanted in zip(tokens, is_target, strict=True)]
            for start in range(0, len(tokens), length):
                if wanted := sum(is_target[start + 1 : start + length]):
                    targets += wanted
                    part = slice(start, start + length)
                    yield list(zip(tokens[part], range(length), labels[part], strict=False))
        if not targets:
            raise NothingToLearn(f"No chat has a reply within a row of {length:,} tokens. Raise data.row_length.")
        logger.info("%s chat(s) hold %s tokens of the assistant.", f"{count:,}", f"{targets:,}")

    def _filled(self, row: list[tuple[int, int, int]]) -> Row:
        table = np.array(row + [(0, 0, IGNORED)] * (self.row_length - len(row)), dtype=np.int32)
        return dict(zip(self.columns, table.T.copy(), strict=True))


def chat_in(part: Part) -> Chat:
    if "chat" not in part:
        raise InputError(_BOTH_KINDS)
    return part["chat"]


def _in_turns(lanes: list[Iterator[Item]], generator: random.Random | None) -> Iterator[Item]:
    while len(lanes) > 1 and generator is not None:
        lane = generator.choice(lanes)
        try:
            yield next(lane)
        except StopIteration:
            lanes.remove(lane)
    for lane in lanes:
        yield from lane


def _row(tokens: list[int], opens: list[bool]) -> Row:
    column = np.arange(len(tokens), dtype=np.int32)
    positions = column - np.maximum.accumulate(column * np.array(opens))
    return {"input_ids": np.array(tokens, dtype=np.int32), "position_ids": positions}
