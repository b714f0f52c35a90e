"""Where each token stands, and who sees whom.

Everything downstream works from `Tokens`, never from column numbers, so padding, packed documents, a cache and a
skipped prompt are all the same case.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .configuration_xpos import XPosConfig


class Tokens(NamedTuple):
    """Bookkeeping for some tokens, as integer tensors of one shape, usually `[batch, seq]`.

    Attributes:
        position: The position in its document. Padding repeats that of the last real token, or -1 before the first.
        document: Where the document starts on a timeline that lays a row's documents end to end, on block borders.
        column: The column in the row, counting all earlier calls; -1 for padding and for empty cache slots.
    """

    position: Tensor
    document: Tensor
    column: Tensor

    @classmethod
    def before_start(cls, batch_size: int, device: torch.device) -> "Tokens":
        position = torch.full((batch_size, 1), -1, device=device)
        return cls(position, torch.zeros_like(position), position.clone())

    @property
    def real(self) -> Tensor:
        return self.column >= 0

    @property
    def time(self) -> Tensor:
        return self.document + self.position

    @property
    def width(self) -> int:
        return self.position.shape[-1]

    def map(self, function: Callable[[Tensor], Tensor]) -> "Tokens":
        return Tokens(function(self.position), function(self.document), function(self.column))

    def take(self, index: Tensor) -> "Tokens":
        return self.map(lambda field: field.gather(1, index))

    def cut(self, start: int | None, stop: int | None) -> "Tokens":
        return self.map(lambda field: field[:, start:stop])

    def only(self, kept: Tensor) -> "Tokens":
        """Turn all other tokens into padding."""
        return Tokens(self.position, self.document, self.column.masked_fill(~kept, -1))

    def last_real(self) -> "Tokens":
        """Of each row; its first token if it has no real one."""
        return self.take(self.column.argmax(dim=1, keepdim=True))

    def then(self, later: "Tokens") -> "Tokens":
        return Tokens(*[torch.cat(pair, dim=1) for pair in zip(self, later, strict=True)])


class Blocks(NamedTuple):
    """The rule of who sees whom."""

    size: int
    sinks: int
    bounded: bool

    @classmethod
    def of(cls, config: XPosConfig) -> "Blocks":
        # Full attention sees the first tokens anyway, where they really stand.
        return cls(config.attention_block_size, config.num_sink_tokens if config.blockwise else 0, config.blockwise)

    @property
    def slots(self) -> int:
        """The most keys that one query sees."""
        return self.sinks + 2 * self.size

    def horizon(self, queries: Tokens) -> Tensor:
        """The earliest time that each query sees, sinks aside."""
        if not self.bounded:
            return queries.document
        return queries.document + (queries.position // self.size - 1).clamp(min=0) * self.size

    def visible(self, queries: Tokens, keys: Tokens) -> Tensor:
        """`[..., queries, keys]`"""
        key_time = keys.time.masked_fill(~keys.real, -1)[..., None, :]
        in_reach = key_time >= self.horizon(queries)[..., None]
        if self.sinks:
            in_reach |= (key_time >= queries.document[..., None]) & (keys.position < self.sinks)[..., None, :]
        return in_reach & (key_time <= queries.time[..., None])

    def behind(self, query: Tokens, keys: Tokens) -> Tensor:
        """How many blocks each key stands before one query per row. A sink stands in the previous block."""
        distance = query.position // self.size - keys.position // self.size
        return (distance * (query.document == keys.document)).clamp(0, 1 if self.bounded else None)


class Span(NamedTuple):
    """The first `head` and the last `tail` columns of a row."""

    head: int
    tail: int

    def of(self, states: Tensor, dim: int = 1) -> Tensor:
        width = states.shape[dim]
        if self.head + self.tail >= width:
            return states
        return torch.cat([states.narrow(dim, 0, self.head), states.narrow(dim, width - self.tail, self.tail)], dim)


def known(condition: Tensor) -> bool:
    """Whether a condition on the data holds. A compiled graph cannot look, and has to take the general path."""
    return not torch.compiler.is_compiling() and bool(condition)


def real_tokens(attention_mask: Tensor | None, batch_size: int, length: int, seen: int | Tensor) -> Tensor | None:
    """Check a mask, and return its last `length` columns as booleans, or `None` if they hold no padding."""
    if attention_mask is None:
        return None
    if not isinstance(attention_mask, Tensor) or attention_mask.ndim != 2:
        raise ValueError(
            "attention_mask must be a 2D tensor, [batch, seq], with 0 on padding. The model builds its own causal "
            "mask; to keep packed documents apart, restart position_ids at each."
        )
    rows, width = attention_mask.shape
    if rows != batch_size or not (width == length or torch.compiler.is_compiling() or width == seen + length):
        raise ValueError(
            f"attention_mask must have the shape {(batch_size, int(seen) + length)}, for {int(seen)} cached and "
            f"{length} new tokens; got {(rows, width)}."
        )
    mask = attention_mask[:, -length:]
    if known((mask == 1).all()):
        return None
    if known(((mask != 0) & (mask != 1)).any()):
        raise ValueError("attention_mask must hold only 0 and 1. To keep packed documents apart, restart position_ids.")
    return mask != 0


def locate(
    last: Tokens, seen: int | Tensor, length: int, real: Tensor | None, position_ids: Tensor | None, block_size: int
) -> Tokens:
    """Place `length` new columns after `seen` earlier ones, whose last token per row was `last`."""
    batch_size, device = last.position.shape[0], last.position.device
    column = torch.arange(length, device=device).add_(seen).expand(batch_size, -1)
    if real is not None:
        real = real.to(device)
        column = column.masked_fill(~real, -1)
    if position_ids is None:
        position = column + (last.position + 1 - seen) if real is None else last.position + real.cumsum(1)
        return Tokens(position, last.document.expand(-1, length), column)

    if position_ids.is_floating_point() or position_ids.shape not in ((length,), (1, length), (batch_size, length)):
        raise ValueError(
            f"position_ids must be integers of the shape {(batch_size, length)}; got {position_ids.dtype} of the "
            f"shape {tuple(position_ids.shape)}."
        )
    position = position_ids.to(device, torch.long).expand(batch_size, -1)
    if known(((position < 0) & (column >= 0)).any()):
        raise ValueError("position_ids must not be negative, except on padding.")
    if real is not None:
        latest_real = (torch.arange(1, length + 1, device=device) * real).cummax(1).values
        position = torch.cat([last.position, position], dim=1).gather(1, latest_real)
    previous = torch.cat([last.position, position[:, :-1]], dim=1)
    restarts = (position <= previous) & (column >= 0)
    document = last.document + (restarts * (previous // block_size + 1) * block_size).cumsum(1)
    return Tokens(position, document, column)
