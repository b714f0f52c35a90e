"""Choosing the column that holds the text, from a file's first rows and by the same rule for every format."""

import logging
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

from ...errors import InputError
from ...text.messages import Chat, Number
from ..cells import same_name
from ..chat_cells import chat_column, chat_of
from ..left_out import LeftOut

logger = logging.getLogger(__name__)

SAMPLE_ROWS = 1000
SAMPLE_CHARACTERS = 1 << 20

_NAME_OF_AN_ID = re.compile(
    r"(?i)(.*[ _.-])?(id|uid|uuid|guid|url|uri|link|hash|path|file|filename|key)|.*(?-i:[a-z]Id)"
)
_ADDRESS_HASH_OR_DATE = re.compile(r"\w+://\S+|(?=.*\d)[\da-fA-F-]{16,}|\d+[-./]\d+[-./]\d+[T\d :.+Z-]*")

# Two words, or a script that may have no spaces.
_PROSE = re.compile(r"[^\W\d]\W{0,9}\s[^\W\d]|[^\0-\u07ff]{3}")


class ChatColumn(str):
    """The name of a column that holds chats."""


class TextColumn:
    """Chooses the text column of each file in one pass over a corpus.

    A guess may ignore text in nested columns only if `may_lose_text` is set.
    """

    def __init__(self, wanted: str | None, left_out: LeftOut, may_lose_text: bool = False) -> None:
        self.wanted = wanted
        self.name = wanted or "text"
        self._left_out = left_out
        self._may_lose_text = may_lose_text
        self._guesses: set[str] = set()

    def choose(self, sample: Sequence[Mapping[str, Any]], names: Iterable[str] = ()) -> str:
        """Return the requested column, in any letter case, or else "text", a chat, or the only plausible column.

        A nested column has a dotted name. `names` may add columns that the sample leaves out.
        """
        cells: dict[str, list[Any]] = {}
        for name, cell in chain.from_iterable(map(_flattened, sample)):
            cells.setdefault(name, []).append(cell)
        known = list(dict.fromkeys([*names, *cells]))
        matches = [name for name in known if name == self.name] or [n for n in known if same_name(n, self.name)]
        if any(sum(name in row for name in matches) > 1 for row in sample):
            raise unclear(known, self.wanted)
        has_text = any(cell for name in matches for cell in cells.get(name, ()))
        if chats := chat_column(sample, matches[0] if has_text else self.wanted):
            return ChatColumn(chats)
        if matches:
            return matches[0]
        if self.wanted is not None or (guess := _guess(cells, {name for row in sample for name in row})) is None:
            raise unclear(known, self.wanted)
        if not self._may_lose_text and _has_words([column for name, column in cells.items() if name != guess]):
            raise unclear(known, None)
        if guess not in self._guesses:
            self._guesses.add(guess)
            logger.warning("Reading the text from the column %r. To choose another, use --text-column.", guess)
        return guess

    def text_of(self, row: Mapping[str, Any], column: str) -> str | Chat | None:
        """Return a row's text or chat, or `None` if the row lacks the column or has its text in another one."""
        if isinstance(column, ChatColumn):
            return chat_of(row, column) or self.empty(row)
        cells = row if column in row else dict(_flattened(row))
        name = column if column in cells else next((name for name in cells if same_name(name, column)), None)
        if not same_name(column, self.name):  # It is a guess, and the first rows may not have shown all columns.
            others = [cell for other, cell in row.items() if other != name]
            if _has_words(list(filter(_is_words, others)) if self._may_lose_text else others):
                raise unclear(list(cells), None)
        if name is None:
            self._skip(_characters(_without_ids(row)))
            return None
        if not isinstance(cell := cells[name], str | None):
            raise InputError(f"the column {name!r} is a {type(cell).__name__}, not text. See --text-column.")
        return str(cell) if cell and not cell.isspace() else self.empty(row)

    def empty(self, row: Any) -> str | None:
        """Handle a row whose text cell is empty: return "", or `None` if prose in other cells is being skipped.

        Ids, dates and addresses do not count as lost text.
        """
        if prose := sum(len(text) for text in _strings(_without_ids(row)) if _PROSE.search(text)):
            self._skip(prose)
            return None
        return ""

    def _skip(self, size: int) -> None:
        self._left_out.total += size
        self._left_out.add("row(s) that lack the text column (see --text-column)", size)


def unclear(names: Sequence[str], wanted: str | None) -> InputError:
    problem = "it is not clear which column holds the text" if wanted is None else f"no one column is {wanted!r}"
    listed = ", ".join(repr(column[:40]) for column in names[:30])
    return InputError(f"{problem}. Name it with --text-column; the columns are {listed}.")


def _guess(cells: dict[str, list[Any]], outermost: set[str]) -> str | None:
    """Return the only column of strings, unless it looks like ids, or lists and nested columns hold as much text."""
    filled = {name: [cell for cell in column if cell is not None] for name, column in cells.items()}
    strings = [name for name in cells if name in outermost and (not filled[name] or any(map(_is_words, filled[name])))]
    if len(strings) > 1:  # An all-null column is a candidate only if no other column has strings.
        strings = [name for name in strings if filled[name]]
    if len(strings) != 1:
        return None
    [name] = strings
    others = [column for other, column in filled.items() if other not in strings]
    texts = [cell for cell in filled[name] if _is_words(cell)]
    if _NAME_OF_AN_ID.fullmatch(name.strip()) or all(map(_ADDRESS_HASH_OR_DATE.fullmatch, texts)):
        return None
    # Single words beside token ids or embeddings are their labels.
    beside_lists = any(isinstance(cell, list | bytes) for column in others for cell in column)
    if beside_lists and all(text.isascii() and not re.search(r"\s", text) for text in texts):
        return None
    return name if _characters(texts) > _characters(others) else None


def _flattened(row: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, cell in row.items():
        yield from _flattened(cell, f"{prefix}{name}.") if isinstance(cell, dict) and cell else [(prefix + name, cell)]


def _is_words(cell: Any) -> bool:
    return isinstance(cell, str) and not isinstance(cell, Number)


def _without_ids(row: Any) -> Any:
    if not isinstance(row, Mapping):
        return row
    return {name: cell for name, cell in row.items() if not _NAME_OF_AN_ID.fullmatch(name.strip())}


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)
    elif _is_words(value):
        yield value


def _has_words(value: Any) -> bool:
    return any(text.strip() for text in _strings(value))


def _characters(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_characters, value.values() if isinstance(value, dict) else value))
    return len(value) if _is_words(value) or isinstance(value, bytes) else 0


def take_sample(rows: Iterator[Any]) -> list[Any]:
    sample = []
    size = 0
    for row in rows:
        sample.append(row)
        if len(sample) >= SAMPLE_ROWS or (size := size + len(repr(row))) > SAMPLE_CHARACTERS:
            break
    return sample
