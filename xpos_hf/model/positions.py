"""Where each token stands, and who sees whom.

All later stages work from `Tokens`, so padding, packed documents, a cache and a skipped prompt are one case.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .configuration_xpos import XPosConfig


class Tokens(NamedTuple):
    """The whereabouts of some tokens, as integer tensors of one shape, usually `[batch, seq]`.

    Attributes:
        position: The position in its document. Padding repeats that of the last real token, or -1 before the first.
        document_start: Where its document starts, if a row's documents are laid end to end on block borders.
        column: The column in the row, counting all earlier calls; -1 for padding and for empty cache slots.
    """

    position: Tensor
    document_start: Tensor
    column: Tensor

    @classmethod
    def before_start(cls, batch_size: int, device: torch.device) -> "Tokens":
        position = torch.full((batch_size, 1), -1, device=device)
        return cls(position, torch.zeros_like(position), position)

    @property
    def is_real(self) -> Tensor:
        return self.column >= 0

    @property
    def row_position(self) -> Tensor:
        """The position across all of a row's documents."""
        return self.document_start + self.position

    @property
    def width(self) -> int:
        return self.position.shape[-1]

    def map(self, function: Callable[[Tensor], Tensor]) -> "Tokens":
        return Tokens(function(self.position), function(self.document_start), function(self.column))

    def gather(self, index: Tensor) -> "Tokens":
        return self.map(lambda field: field.gather(1, index))

    def slice(self, start: int | None, stop: int | None) -> "Tokens":
        return self.map(lambda field: field[:, start:stop])

    def concat(self, later: "Tokens") -> "Tokens":
        return Tokens(*[torch.cat(pair, dim=1) for pair in zip(self, later, strict=True)])

    def masked(self, kept: Tensor) -> "Tokens":
        """Make all tokens padding, except where `kept`."""
        return Tokens(self.position, self.document_start, self.column.masked_fill(~kept, -1))

    def shifted(self, distance: Tensor | int) -> "Tokens":
        return Tokens(self.position + distance, self.document_start, self.column)

    def last_real(self) -> "Tokens":
        """Of each row; its first token if it has no real one."""
        return self.gather(self.column.argmax(dim=1, keepdim=True))


class BlockRule(NamedTuple):
    """A query sees its own block, the block before and the sinks; or its whole document, if not `blockwise`."""

    size: int
    sinks: int
    blockwise: bool

    @classmethod
    def from_config(cls, config: XPosConfig, sinks: int | None = None) -> "BlockRule":
        """`sinks` takes the place of the config's number."""
        size, sinks = config.attention_block_size, config.num_sink_tokens if sinks is None else sinks
        if type(sinks) is not int or not 0 <= sinks <= size:
            raise ValueError(f"num_sink_tokens must be from 0 to attention_block_size ({size}); got {sinks!r}.")
        # Full attention sees the first tokens anyway, where they really stand.
        return cls(size, sinks if config.blockwise else 0, config.blockwise)

    @property
    def max_keys(self) -> int:
        return self.sinks + 2 * self.size

    def window_start(self, queries: Tokens) -> Tensor:
        """The first row position that each query sees, sinks aside."""
        if not self.blockwise:
            return queries.document_start
        return queries.document_start + (queries.position // self.size - 1).clamp(min=0) * self.size

    def visible(self, queries: Tokens, keys: Tokens) -> Tensor:
        """`[..., queries, keys]`"""
        key_position = keys.row_position.masked_fill(~keys.is_real, -1)[..., None, :]
        seen = key_position >= self.window_start(queries)[..., None]
        if self.sinks:
            seen |= (key_position >= queries.document_start[..., None]) & (keys.position < self.sinks)[..., None, :]
        return seen & (key_position <= queries.row_position[..., None])

    def blocks_back(self, query: Tokens, keys: Tokens) -> Tensor:
        """How many blocks each key stands before one query per row. A sink stands in the previous block."""
        distance = query.position // self.size - keys.position // self.size
        return (distance * (query.document_start == keys.document_start)).clamp(0, 1 if self.blockwise else None)


class KeptColumns(NamedTuple):
    """The `first` so many and the `last` so many columns of a row."""

    first: int
    last: int

    def select(self, states: Tensor, dim: int = 1) -> Tensor:
        width = states.shape[dim]
        if self.first + self.last >= width:
            return states
        return torch.cat([states.narrow(dim, 0, self.first), states.narrow(dim, width - self.last, self.last)], dim)

    def spread(self, states: Tensor, width: int, dim: int) -> Tensor:
        """The reverse of `select`, with zeros in the other columns."""
        if (missing := width - states.shape[dim]) == 0:
            return states
        first, last = states.tensor_split([self.first], dim)
        return torch.cat([first, states.new_zeros(*states.shape[:dim], missing, *states.shape[dim + 1 :]), last], dim)


def locate(
    last: Tokens, seen: int | Tensor, length: int, is_real: Tensor | None, position_ids: Tensor | None, block_size: int
) -> Tokens:
    """Locate `length` new columns after `seen` earlier ones, whose last real token in each row was `last`."""
    batch_size, device = last.position.shape[0], last.position.device
    column = torch.arange(length, device=device).add_(seen).expand(batch_size, -1)
    if is_real is not None:
        is_real = is_real.to(device)
        column = column.masked_fill(~is_real, -1)
    if position_ids is None:
        position = column + (last.position + 1 - seen) if is_real is None else last.position + is_real.cumsum(1)
        return Tokens(position, last.document_start.expand(-1, length), column)

    fits = position_ids.shape[-1:] == (length,) and position_ids.shape[:-1] in ((), (1,), (batch_size,))
    if position_ids.is_floating_point() or not fits:
        found = f"{position_ids.dtype} of the shape {tuple(position_ids.shape)}"
        raise ValueError(f"position_ids must be integers of the shape {(batch_size, length)}; got {found}.")
    position = position_ids.to(device, torch.long).expand(batch_size, -1)
    if is_real is not None:
        latest_real = (torch.arange(1, length + 1, device=device) * is_real).cummax(1).values
        position = torch.cat([last.position, position], dim=1).gather(1, latest_real)
    previous = torch.cat([last.position, position], dim=1)[:, :-1]
    restarts = (position <= previous) & (column >= 0)
    document_start = last.document_start + (restarts * (previous // block_size + 1) * block_size).cumsum(1)
    return Tokens(position, document_start, column)
