"""Keyword search (BM25) with SQLite's FTS5, over one table of normalized spellings and one of exact spellings.

So "cafes" finds "Café", and yet "C#" prefers "C#" to "C++". In scripts without spaces, single characters and pairs of
characters serve as words.
"""

import sqlite3
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise

import regex

from ..errors import InputError

UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}ー\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"

_LETTERS = "categories 'L* N* Co M*' remove_diacritics 0"
_TOKENIZERS = {"loose": f"porter unicode61 {_LETTERS}", "exact": f"unicode61 {_LETTERS} tokenchars '_+#'"}

# A row is a passage: the chunk at its `centre`, what is `around` that, the heading `above`, and its own `titles`.
_COLUMNS = "centre, around, above, titles"
_WEIGHTS = "1.3, 1, 1, 0.5"

# Beside a loose word: what its exact spelling adds, and a pair of words that stand side by side.
EXACT_WEIGHT = 0.25
PAIR_WEIGHT = 0.5

_MOST_WORDS = 128

Row = tuple[str, str, str, str]


def spellings(text: str) -> dict[str, str]:
    """Return the text as each table indexes it. A word broken across lines counts both whole and in parts."""
    text = unicodedata.normalize("NFKC", text)
    text = regex.sub(r"\b(\w+)[-‐\u00ad] ?\n\s*(\w+)", r"\1\2 \1 \2", text)
    exact = regex.sub(r"\p{Cf}", "", text)
    loose = regex.sub(r"(?<=\p{Ll})(?=\p{Lu})", " ", exact).casefold()
    if not text.isascii():
        loose = unicodedata.normalize("NFC", regex.sub(r"\p{Mn}", "", unicodedata.normalize("NFD", loose)))
        loose = regex.sub(UNSPACED, r" \g<0> ", loose)
        exact = regex.sub(f"{UNSPACED}+", lambda run: f" {' '.join(map(''.join, pairwise(run[0])))} ", exact)
    return {"loose": loose, "exact": exact.lower()}


def terms_in(text: str, table: str = "loose") -> list[str]:
    """Return a text's search terms. None contains a quotation mark, so a quoted term is never query syntax."""
    pattern = r"[^\W_]+" if table == "loose" else r"\w[\w+#]*(?:[-./:]\w[\w+#]*)*"
    return regex.findall(pattern, spellings(text)[table])


class WordSearch:
    def __init__(self) -> None:
        self._database = sqlite3.connect(":memory:", check_same_thread=False)
        try:
            for table, tokenizer in _TOKENIZERS.items():
                self._database.execute(
                    f"CREATE VIRTUAL TABLE {table} USING fts5({_COLUMNS}, content='', tokenize=\"{tokenizer}\")"
                )
        except sqlite3.OperationalError as error:  # It is missing, or too old to know these options.
            raise InputError(
                f"Rereading searches with SQLite's FTS5, which this Python's SQLite {sqlite3.sqlite_version} lacks "
                f"({error}). Use a Python from python.org, uv or conda; or pass --reread 0, or reread_tokens=0."
            ) from None

    def __del__(self) -> None:
        self._database.close()

    def write(self, rows: Iterable[tuple[int, Row]], delete: bool = False) -> None:
        """Insert or delete rows. The tables store no text, so a row is deleted by giving its contents again."""
        command = "delete" if delete else None
        spelled = [(number, [spellings(column) for column in row]) for number, row in rows]
        with self._database:
            for table in _TOKENIZERS:
                values = ((command, number, *(column[table] for column in row)) for number, row in spelled)
                self._database.executemany(
                    f"INSERT INTO {table}({table}, rowid, {_COLUMNS}) VALUES (?, ?, ?, ?, ?, ?)", values
                )

    def scores(self, query: str, left_out: frozenset[str]) -> Counter[int]:
        """BM25 of each row that has any of the query's words, apart from those `left_out`."""
        scores = Counter[int]()
        for table, weight in (("loose", 1), ("exact", EXACT_WEIGHT)):
            words = [word for word in terms_in(query, table) if word not in left_out]
            self._add(scores, table, [f'{column}"{word}"' for word in words for column in ("", "titles:")], weight)
        pairs = [pair for pair in pairwise(terms_in(query)) if not left_out.issuperset(pair)]
        self._add(scores, "loose", [f'"{" ".join(pair)}"' for pair in pairs], PAIR_WEIGHT)
        return scores

    def _add(self, scores: Counter[int], table: str, phrases: Sequence[str], weight: float) -> None:
        if expression := " OR ".join(list(dict.fromkeys(phrases))[: 2 * _MOST_WORDS]):
            statement = f"SELECT rowid, bm25({table}, {_WEIGHTS}) FROM {table} WHERE {table} MATCH ?"
            for number, score in self._database.execute(statement, [expression]):
                scores[number] -= weight * score
