"""The search indexes of the latest conversations, so that a turn does not index its history again."""

import hashlib
import json
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from ..chat.embeddings import Embedder
from ..chat.index import Index
from ..chat.memory import Memory
from ..chat.prompts import Message, count_system_messages, reread_budget
from ..chat.reranking import Reranker
from .limits import MAX_INDEXED_CHARACTERS


class Memories:
    """Recent search indexes. Conversations of one scope may share one, as a search sees only its request's texts."""

    def __init__(self, count: int, embedder: Embedder | None, reranker: Reranker | None) -> None:
        self._count = count
        self._embedder = embedder
        self._reranker = reranker
        self._kept: dict[Hashable, Memory] = {}  # The one that was used last comes last.
        self._lock = threading.Lock()

    @contextmanager
    def of(
        self, messages: list[Message], scope: Hashable, config: Any, tokenizer: Any, checkpoint: Callable[[], None]
    ) -> Iterator[Memory]:
        """Lend out the index of a conversation, which is identified by its system prompt and first message.

        While one request is using an index, another request gets a new one.
        """
        texts = [message["content"] for message in messages]
        key = scope, hashlib.sha256(json.dumps(texts[: count_system_messages(messages) + 1]).encode()).digest()
        with self._lock:
            memory = self._kept.pop(key, None)
        if memory is None:
            budget = reread_budget(config)
            embedder = self._embedder and self._embedder.afresh()
            index = Index(tokenizer, budget, embedder, self._reranker and self._reranker.afresh())
            memory = Memory(config, tokenizer, budget, index, is_plain=False)
        memory.index.checkpoint = checkpoint
        yield memory
        with self._lock:
            self._kept[key] = memory
            sizes = {name: kept.index.characters for name, kept in self._kept.items()}
            while len(sizes) > self._count or sum(sizes.values()) > MAX_INDEXED_CHARACTERS:
                oldest = next(iter(sizes))
                del sizes[oldest], self._kept[oldest]
