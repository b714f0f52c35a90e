"""Prefix caching: the key-value caches of earlier requests are kept for later requests that extend them.

A cache is reused only if all of its tokens match. If a partial match were enough, `cached_tokens` and the time to the
first token would let a client guess another client's text token by token.
"""

import copy
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from ..model.cache import XPosCache

_MOST_KEPT = 256


class Prefix(NamedTuple):
    scope: Hashable  # Requests must agree in this too.
    tokens: Tensor
    cache: XPosCache
    size: int


class Prefixes:
    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._kept: list[Prefix] = []  # The one that was used last comes last.

    def longest(self, scope: Hashable, prompt: Tensor) -> Prefix | None:
        """Return the longest cached prefix of `prompt` that leaves at least one token to be prefilled."""
        shorter = (kept for kept in self._kept if kept.scope == scope and len(kept.tokens) < len(prompt))
        found = (kept for kept in shorter if torch.equal(kept.tokens, prompt[: len(kept.tokens)]))
        return max(found, key=lambda kept: len(kept.tokens), default=None)

    def take(self, scope: Hashable, prompt: Tensor) -> XPosCache | None:
        """Return a copy of the longest matching cache, for the caller to extend, or `None`."""
        if (found := self.longest(scope, prompt)) is None:
            return None
        self._kept.sort(key=lambda kept: kept is found)
        return copy.deepcopy(found.cache)

    def keep(self, scope: Hashable, tokens: Tensor, cache: XPosCache) -> None:
        """Store a copy of a cache that holds `tokens`, evicting the least recently used ones to make room."""
        tensors = [tokens, *(tensor for layer in cache.layers for tensor in layer.tensors)]
        if (size := sum(tensor.untyped_storage().nbytes() for tensor in tensors)) > self._max_bytes:
            return
        self._kept = [kept for kept in self._kept if kept.scope != scope or not torch.equal(kept.tokens, tokens)]
        while len(self._kept) >= _MOST_KEPT or sum(kept.size for kept in self._kept) + size > self._max_bytes:
            del self._kept[0]
        self._kept.append(Prefix(scope, tokens, copy.deepcopy(cache), size))
