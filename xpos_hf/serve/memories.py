"""The search indexes of the latest conversations, so that a turn does not index its history again."""

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from ..chat.embeddings import Embedder
from ..chat.memory import Memory
from ..chat.prompts import Message, count_system_messages, reread_budget


class Memories:
    """Two conversations of one scope may share one: a search sees only the texts of its own request."""

    def __init__(self, count: int, embedder: Embedder | None) -> None:
        self._embedder = embedder
        self._slot: Callable[[int], tuple[list[Memory], threading.Lock]]
        self._slot = lru_cache(count)(lambda _: ([], threading.Lock()))

    @contextmanager
    def of(self, messages: list[Message], scope: Hashable, config: Any, tokenizer: Any) -> Iterator[Memory]:
        """For one request at a time. A conversation is known by its first message."""
        texts = [message["content"] for message in messages]
        slot, lock = self._slot(hash((scope, *texts[: count_system_messages(messages) + 1])))
        with lock:
            # An index keeps the turns that a client has replaced, too.
            if not slot or slot[0].index.characters > 2 * sum(map(len, texts)):
                slot[:] = [Memory(config, tokenizer, reread_budget(config), self._embedder, is_plain=False)]
            yield slot[0]
