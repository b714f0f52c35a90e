"""The search indexes of the latest conversations, so that a turn does not index its history again."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from ..chat.embeddings import Embedder
from ..chat.memory import Memory
from ..chat.prompts import Message, count_system_messages


class Memories:
    """Two conversations may share one: a search sees only the texts of its own request."""

    def __init__(self, count: int, embedder: Embedder | None) -> None:
        self._embedder = embedder
        self._slot: Callable[[int], list[Memory]] = lru_cache(count)(lambda _: [])

    def of(self, messages: list[Message], config: Any, tokenizer: Any) -> Memory:
        """A conversation is known by its first message."""
        texts = [message["content"] for message in messages]
        slot = self._slot(hash(tuple(texts[: count_system_messages(messages) + 1])))
        # An index keeps the turns that a client has replaced, too.
        if not slot or slot[0].index.characters > 2 * sum(map(len, texts)):
            slot[:] = [Memory(config, tokenizer, config.reread_tokens, self._embedder, is_plain=False)]
        return slot[0]
