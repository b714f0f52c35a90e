"""The position of each token (`Positions`), and the rule for which keys each query may see (`BlockRule`).

All later steps work from `Positions`, so they treat padding, packed documents, a cache and a partly skipped prompt in
the same way. A row is one row of the batch, which may hold several packed documents. A real token is one that is not
padding.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .configuration_xpos import XPosConfig


class Positions(NamedTuple):
    """The positions of some tokens, as three integer tensors of one shape, usually `[batch, seq]`.

    Attributes:
        position: The token's position in its document. Padding repeats the position of the last real token, or has -1
            before the first.
        document_start: The position at which the token's document would start if the row's documents were laid end to
            end, each starting on a block boundary.
        column: The token's index in its row of the batch, counting earlier calls; -1 for padding and empty slots.
    """

    position: Tensor
    document_start: Tensor
    column: Tensor

    @classmethod
    def before_start(cls, batch_size: int, device: torch.device) -> "Positions":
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
    def seq_len(self) -> int:
        return self.position.shape[-1]

    def map(self, function: Callable[[Tensor], Tensor]) -> "Positions":
        return Positions(function(self.position), function(self.document_start), function(self.column))

    def gather(self, index: Tensor) -> "Positions":
        return self.map(lambda field: field.gather(1, index))

    def slice(self, start: int | None, stop: int | None) -> "Positions":
        return self.map(lambda field: field[:, start:stop])

    def concat(self, later: "Positions") -> "Positions":
        return Positions(*[torch.cat(pair, dim=1) for pair in zip(self, later, strict=True)])

    def masked(self, kept: Tensor) -> "Positions":
        """Make all tokens padding, except where `kept`."""
        return Positions(self.position, self.document_start, self.column.masked_fill(~kept, -1))

    def shifted(self, distance: Tensor | int) -> "Positions":
        return Positions(self.position + distance, self.document_start, self.column)

    def last_real(self) -> "Positions":
        """Each row's last token that is not padding; or its first token, if all are."""
        return self.gather(self.column.argmax(dim=1, keepdim=True))

    def by_column(self, states: Tensor, length: int) -> Tensor:
        """Move these tokens' entries in the last dimension to their columns, of `length`. Padding is left out."""
        index = (self.column + 1).to(states.device)[:, None, None, :].expand_as(states)
        return states.new_zeros(*states.shape[:-1], length + 1).scatter_add(-1, index, states)[..., 1:]


class BlockRule(NamedTuple):
    """A query sees its own block, the block before and the sinks; or its whole document, if not `blockwise`."""

    size: int
    sinks: int
    blockwise: bool

    @classmethod
    def from_config(cls, config: XPosConfig, sinks: int | None = None, size: int | None = None) -> "BlockRule":
        """Build the config's rule. `sinks` and `size`, if given, override its number of sinks and its block size."""
        size = size or config.attention_block_size
        sinks = config.num_sink_tokens if sinks is None else sinks
        if type(sinks) is not int or not 0 <= sinks <= size:
            raise ValueError(f"num_sink_tokens must be from 0 to attention_block_size ({size}); got {sinks!r}.")
        # Full attention sees the first tokens anyway, where they really stand.
        return cls(size, sinks if config.blockwise else 0, config.blockwise)

    @property
    def max_keys(self) -> int:
        return self.sinks + 2 * self.size

    def window_start(self, queries: Positions) -> Tensor:
        """The first row position that each query sees, sinks aside."""
        if not self.blockwise:
            return queries.document_start
        return torch.add(queries.document_start, (queries.position // self.size - 1).clamp(min=0), alpha=self.size)

    def visible(self, queries: Positions, keys: Positions) -> Tensor:
        """Whether each query sees each key, `[..., queries, keys]`."""
        key_position = keys.row_position.masked_fill_(keys.column < 0, -1).unsqueeze(-2)
        seen = key_position >= self.window_start(queries).unsqueeze(-1)
        if self.sinks:
            seen |= (key_position >= queries.document_start[..., None]) & (keys.position < self.sinks)[..., None, :]
        return seen & (key_position <= queries.row_position.unsqueeze(-1))

    def blocks_back(self, query: Positions, keys: Positions) -> Tensor:
        """How many blocks each key stands before one query per row. A sink counts as part of the previous block."""
        distance = query.position // self.size - keys.position // self.size
        return (distance * (query.document_start == keys.document_start)).clamp(0, 1 if self.blockwise else None)


class Selection(NamedTuple):
    """A subset of a sequence's tokens: its first `first` and its last `last` tokens. The default selects all."""

    first: int = 0
    last: int | None = None

    def select(self, states: Tensor, dim: int = 1) -> Tensor:
        if self.last is None or self.first + self.last >= (seq_len := states.shape[dim]):
            return states
        last = states.narrow(dim, seq_len - self.last, self.last)
        return torch.cat([states.narrow(dim, 0, self.first), last], dim) if self.first else last

    def spread(self, states: Tensor, seq_len: int, dim: int = 1) -> Tensor:
        """The reverse of `select`, with zeros for the other tokens."""
        if self.last is None or (missing := seq_len - states.shape[dim]) == 0:
            return states
        if not self.first:
            return torch.nn.functional.pad(states, (0, 0) * (states.ndim - dim - 1) + (missing, 0))
        first, last = states.tensor_split([self.first], dim)
        return torch.cat([first, states.new_zeros(*states.shape[:dim], missing, *states.shape[dim + 1 :]), last], dim)

    def apply(self, function: Callable[[Tensor], Tensor], states: Tensor) -> Tensor:
        """`function(states)`, of `[batch, seq, ...]`, but computed only for these tokens, with zeros for the others."""
        return function(states) if self.last is None else self.spread(function(self.select(states)), states.shape[1])


ALL_TOKENS = Selection()


def locate(
    last: Positions,
    seen: int | Tensor,
    length: int,
    is_real: Tensor | None,
    position_ids: Tensor | None,
    block_size: int,
) -> Positions:
    """The positions of `length` new tokens after `seen` earlier ones, whose last real one in each row was `last`."""
    batch_size = last.position.shape[0]
    device = last.position.device
    counts = torch.arange(1, length + 1, device=device)
    column = (counts + (seen - 1)).expand(batch_size, -1)
    if is_real is not None:
        is_real = is_real.to(device)
        column = column.masked_fill(~is_real, -1)
    if position_ids is None:
        position = last.position + (counts if is_real is None else is_real.cumsum(1))
        return Positions(position, last.document_start.expand(-1, length), column)

    fits = position_ids.shape[-1:] == (length,) and position_ids.shape[:-1] in ((), (1,), (batch_size,))
    if position_ids.is_floating_point() or not fits:
        found = f"{position_ids.dtype} of the shape {tuple(position_ids.shape)}"
        raise ValueError(f"position_ids must be integers of the shape {(batch_size, length)}; got {found}.")
    position = position_ids.to(device, torch.long).expand(batch_size, -1)
    if is_real is not None:
        latest_real = (counts * is_real).cummax(1).values
        position = torch.cat([last.position, position], dim=1).gather(1, latest_real)
    previous = torch.cat([last.position, position], dim=1)[:, :-1]
    restarts = (position <= previous) & (column >= 0)  # A position that does not increase starts a new document.
    document_start = last.document_start + (restarts * (previous // block_size + 1) * block_size).cumsum(1)
    return Positions(position, document_start, column)
