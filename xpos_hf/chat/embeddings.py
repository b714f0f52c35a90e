"""Sentence embeddings, with which retrieval finds passages by meaning as well as by their words."""

import hashlib
import re
import threading
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError, first_line
from ..support.loading import StrPath
from ..support.terminal import long_task

_TEXTS_AT_ONCE = 64
_MANY_TEXTS = 256

# The cache holds the vectors of about ten million tokens of text. The oldest are evicted first.
_MOST_VECTORS = 400_000

# What these families were trained to see before a query and before a passage. Only their model cards say so.
_PREFIXES = {
    r"\be5-.*instruct": ("Instruct: Given a question, retrieve passages that answer it\nQuery: ", ""),
    r"\be5-(small|base|large)": ("query: ", "passage: "),
    r"\bbge-(small|base|large)-en": ("Represent this sentence for searching relevant passages: ", ""),
    r"\bnomic-embed-text": ("search_query: ", "search_document: "),
}


class Embedder:
    """A sentence-transformers model, with a cache of one conversation's embeddings, keyed by a hash of their text."""

    def __init__(self, name: str, model: Any, lock: Any) -> None:
        self.name = name
        self._model = model
        self._lock = lock  # That of the model, which a server's requests share.
        self._vectors: dict[int, Tensor] = {}

    def __deepcopy__(self, _: Any) -> "Embedder":
        """Return `self`, so that copies of a conversation share one embedder."""
        return self

    def afresh(self) -> "Embedder":
        """Return an embedder with the same model and an empty cache.

        With a shared cache, the response time would reveal to one user that another had sent the same text.
        """
        return Embedder(self.name, self._model, self._lock)

    def embed_query(self, text: str) -> Tensor:
        with self._lock:
            return self._run(self._model.encode_query, [text])[0]

    def embed(self, texts: list[str], checkpoint: Callable[[], None]) -> Tensor:
        vectors = {text: self._vectors.get(self.key_of(text)) for text in texts}
        missing = sorted((text for text, vector in vectors.items() if vector is None), key=len)
        with long_task("Embedding the text", len(missing), len(missing) > _MANY_TEXTS) as advance:
            for start in range(0, len(missing), _TEXTS_AT_ONCE):
                checkpoint()
                with self._lock:
                    made = self._run(self._model.encode_document, batch := missing[start : start + _TEXTS_AT_ONCE])
                vectors.update(zip(batch, made, strict=True))
                self.remember([self.key_of(text) for text in batch], made)
                advance(len(batch))
        return torch.stack([vectors[text] for text in texts])  # type: ignore[misc]

    def key_of(self, text: str) -> int:
        """Hash a text with the model's document prefix, so that a vector saved without that prefix is not reused."""
        text = self._model.prompts.get("document", "") + text
        return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), signed=True)

    def remember(self, keys: list[int], vectors: Tensor) -> None:
        with self._lock:
            self._vectors.update(zip(keys, vectors, strict=True))
            if len(self._vectors) > _MOST_VECTORS:
                self._vectors = dict(list(self._vectors.items())[-_MOST_VECTORS * 3 // 4 :])

    @staticmethod
    def _run(encode: Any, texts: list[str]) -> Tensor:
        return encode(texts, convert_to_tensor=True, normalize_embeddings=True, show_progress_bar=False).float().cpu()


def embedder_for(name: StrPath | None, reread_tokens: int, device: Any) -> Embedder | None:
    """Load an embedder from a folder or Hub name. Conversations that name the same model share its weights."""
    if name is None:
        return None
    require_rereading("Embeddings find", reread_tokens)
    return _load(str(name), str(device)).afresh()


def require_rereading(subject: str, reread_tokens: int) -> None:
    if not reread_tokens:
        raise InputError(
            f"{subject} passages to reread, but rereading is off. Turn that on with --reread, or reread_tokens in "
            "Python."
        )


@lru_cache(maxsize=2)
def _load(name: str, device: str) -> Embedder:
    model = load_search_model("SentenceTransformer", "embedding model", name, device)
    family = next((pattern for pattern in _PREFIXES if re.search(pattern, name, re.IGNORECASE)), None)
    if family and not any(model.prompts.values()):
        model.prompts |= dict(zip(("query", "document"), _PREFIXES[family], strict=True))
    return Embedder(name, model, threading.Lock())


def load_search_model(class_name: str, kind: str, name: str, device: str) -> Any:
    try:
        import sentence_transformers
    except ImportError as error:
        raise InputError(f'The {kind} needs an extra: pip install ".[embeddings]" ({first_line(error)}).') from None
    try:
        return getattr(sentence_transformers, class_name)(name, device=device, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot load the {kind} {name}: {first_line(error)}") from error
