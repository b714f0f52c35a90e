"""Sampling a corpus before it is packed, to find how long its chats are and how much of it would be skipped."""

import heapq
import os
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ...errors import NothingToLearn
from ..chat_cells import size_of
from ..left_out import LeftOut
from ..parts import Documents, Part, files_of
from .chat_packer import ChatRows, chat_in
from .sizes import leading
from .text_packer import TextRows

# The size of a sample, divided among the files. It is smaller for chats, which take far longer to render than to read.
_TEXT_CHARACTERS = 20_000_000
_CHAT_CHARACTERS = 4_000_000
_LOCAL_FILES = 1024
_REMOTE_FILES = 16

# A run's sequence length depends on these constants, so changing them would alter unfinished runs.
_SEARCHED_CHARACTERS = 200_000_000
_LONGEST_CHATS = 200


def check_sample(packer: TextRows | ChatRows, documents: Documents) -> None:
    """Raise if a corpus is too small, or if too much of a sample would be skipped.

    This is for a corpus that is not read whole before it is used.
    """
    next(packer.rows([documents]))
    unread = LeftOut()
    if isinstance(packer, ChatRows):
        deque(packer.rows([_sample(documents, _CHAT_CHARACTERS, unread)]), maxlen=0)
    elif files_of(documents):
        deque(_sample(documents, _TEXT_CHARACTERS, unread), maxlen=0)
    corpus = getattr(documents, "documents", documents)
    if files_of(corpus):
        unread.report(corpus.max_left_out, corpus.name)  # type: ignore[union-attr]


def longest_chat(packer: ChatRows, documents: Documents) -> int:
    """Return the longest chat's length in tokens. Only the chats with the most characters are rendered."""
    parts = _sample(documents, _SEARCHED_CHARACTERS, LeftOut())
    longest = heapq.nlargest(_LONGEST_CHATS, parts, key=lambda part: size_of(chat_in(part)))
    with suppress(NothingToLearn):
        return max(len(tokens) for tokens, _ in packer.examples(longest, LeftOut()))
    return 0


def _sample(documents: Any, characters: int, left_out: LeftOut) -> Iterator[Part]:
    """Yield the start of each file, or of evenly spaced files if there are many. A small corpus is read whole."""
    if not (files := files_of(documents)):
        yield from leading(documents, characters)
        return
    is_remote = "://" in files[0]
    indices = range(0, len(files), -(-len(files) // (_REMOTE_FILES if is_remote else _LOCAL_FILES)))
    sizes = {index: 1 if is_remote else os.path.getsize(files[index]) + 1 for index in indices}
    per_byte = characters / sum(sizes.values())
    for index, size in sizes.items():
        stop = left_out.total + size * per_byte
        for _, part in documents.parts_in([index], left_out):
            yield part
            if left_out.total >= stop:
                break
