"""Packing plain text into sequences of one length."""

import logging
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...errors import InputError, NothingToLearn
from ...text.control_tokens import ControlTokens
from ..parts import Documents, Part, parts_of
from .chat_targets import warn_of_spelling
from .rows import BOTH_KINDS, Row, at_random_from
from .tokenized_parts import tokenize

logger = logging.getLogger(__name__)

_DOCUMENTS_TO_JUDGE_BY = 1000


@dataclass
class _Tally:
    tokens: int = 0
    documents: int = 0
    short: int = 0
    spells_special: bool = False


@dataclass(frozen=True)
class TextRows:
    """Concatenates documents, and cuts them wherever a sequence is full."""

    tokenizer: Any
    row_length: int
    separate_documents: bool = True
    training_length: int | None = None
    keep_remainder: bool = False
    keep_special_tokens: bool = False
    starts_inside: bool = False  # Whether the first document began in an earlier chunk.
    columns = ("input_ids", "position_ids")

    def rows(self, lanes: Sequence[Documents], generator: random.Random | None = None) -> Iterator[Row]:
        tally = _Tally()
        length = self.row_length
        left: list[int] = []
        left_opens: list[bool] = []
        for tokens, opens in at_random_from([self._pieces(lane, tally) for lane in lanes], generator):
            if len(tokens) == length:
                yield _row(tokens, opens)
                continue
            left = left + tokens
            left_opens = left_opens + [True][: len(tokens)] + opens[1:]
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
        """Yield the tokens of each full sequence and then the remainder, with flags for those that start a document."""
        tokens: list[int] = []
        opens: list[bool] = []
        length = 0
        eos = self.tokenizer.eos_token_id
        parts = self._checked(documents, tally)
        for part, continues in tokenize(parts, self.tokenizer, self.keep_special_tokens, not self.starts_inside):
            if not continues and not (self.keep_special_tokens and self._ends_itself(part)):
                part = [*part, eos]
            tokens += part
            opens += [length == 0 and self.separate_documents][: len(part)] + [False] * (len(part) - 1)
            tally.tokens += len(part)
            length += len(part)
            if not continues:
                tally.documents += 1
                tally.short += length < (self.training_length or 0)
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
                raise InputError(BOTH_KINDS)
            if self.keep_special_tokens or not (token := control.first_in(part["text"])):
                yield part
                continue
            if not tally.spells_special:
                tally.spells_special = True
                warn_of_spelling(token)
            *pieces, last = control.cut_tags(part["text"])
            yield from (Part(text=piece, continues=True) for piece in pieces)
            yield Part(text=last, continues=part["continues"])

    def _warn_if_short(self, tally: _Tally) -> None:
        if self.separate_documents and 2 * tally.short > tally.documents:
            logger.warning(
                "%d of %d documents are shorter than training_length (%d tokens), so attention over long distances "
                "will get little training. Lower model.training_length, or set data.separate_documents=false.",
                tally.short,
                tally.documents,
                self.training_length,
            )


def _row(tokens: list[int], opens: list[bool]) -> Row:
    column = np.arange(len(tokens), dtype=np.int32)
    positions = column - np.maximum.accumulate(column * np.array(opens))
    return {"input_ids": np.array(tokens, dtype=np.int32), "position_ids": positions}
