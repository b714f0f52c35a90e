"""Reranking retrieved passages with a cross-encoder, which reads the question together with each passage."""

import threading
from functools import lru_cache
from typing import Any

from ..errors import InputError
from .embeddings import load_search_model, require_rereading

RECOMMENDED = "cross-encoder/ms-marco-MiniLM-L6-v2"

_MOST_SCORES = 4096


class Reranker:
    """A cross-encoder, with a cache of one conversation's scores, since a follow-up repeats the last question."""

    def __init__(self, name: str, model: Any, lock: Any) -> None:
        self.name = name
        self._model = model
        self._lock = lock  # That of the model, which a server's requests share.
        self._scores: dict[tuple[str, str], float] = {}

    def __deepcopy__(self, _: Any) -> "Reranker":
        """Return `self`, so that copies of a conversation share one reranker."""
        return self

    def afresh(self) -> "Reranker":
        return Reranker(self.name, self._model, self._lock)

    def scores(self, query: str, passages: list[str]) -> list[float]:
        pairs = [(query, passage) for passage in passages]
        with self._lock:
            if len(self._scores) > _MOST_SCORES:
                self._scores.clear()
            if missing := [pair for pair in dict.fromkeys(pairs) if pair not in self._scores]:
                # Small batches of like length waste little on padding.
                scores = self._model.predict(missing, batch_size=8, show_progress_bar=False)
                self._scores.update(zip(missing, map(float, scores), strict=True))
            return [self._scores[pair] for pair in pairs]


def reranker_for(name: Any, reread_tokens: int, device: Any) -> Reranker | None:
    """Load a reranker from a folder or Hub name. Conversations that name the same model share its weights."""
    if name is None:
        return None
    require_rereading("A reranker orders", reread_tokens)
    return _load(str(name), str(device)).afresh()


@lru_cache(maxsize=2)
def _load(name: str, device: str) -> Reranker:
    encoder = load_search_model("CrossEncoder", "reranker", name, device)
    model = encoder.transformers_model
    # Any other model would be given a head with random weights.
    if type(model).__name__ not in (model.config.architectures or ()) or encoder.num_labels != 1:
        raise InputError(f"{name} is no reranker. Choose a cross-encoder with one score, such as {RECOMMENDED}.")
    return Reranker(name, encoder, threading.Lock())
