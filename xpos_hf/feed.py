"""A call's input on its way to the layers: located, cut down to what matters, and split into pieces.

Each layer reaches one block back. So with L layers, an output depends on its own block, the L blocks before it and
the sinks; and layer l needs only L - l of those blocks. Leaving the rest out changes no result.
"""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from .cache import XPosCache
from .configuration_xpos import XPosConfig
from .positions import Blocks, Span, Tokens, locate, real_tokens

# Retention depends on the whole prompt, which therefore goes through the layers in pieces of this many tokens.
_RETENTION_PIECE = 1024


class Feed(NamedTuple):
    """What goes through the layers in one pass.

    Attributes:
        inputs: Ids, `[batch, seq]`, or embeddings, `[batch, seq, hidden]`.
        padded: Whether `tokens` may hold padding.
        from_zero: Whether each row is known to be one document, counted from position 0.
        spans: The columns that each layer reads, and at the end those that the last one writes; `None` for all.
    """

    inputs: Tensor
    tokens: Tokens
    padded: bool
    from_zero: bool = False
    spans: list[Span] | None = None

    @classmethod
    def of(
        cls,
        inputs: Tensor,
        attention_mask: Tensor | None,
        position_ids: Tensor | None,
        cache: XPosCache | None,
        config: XPosConfig,
    ) -> "Feed":
        """Place the input after what the cache has seen, and count it as seen."""
        batch_size, length = inputs.shape[:2]
        seen, last = (0, None) if cache is None else (cache._seen, cache._last)
        from_zero = last is None and position_ids is None
        real = real_tokens(attention_mask, batch_size, length, seen)
        last = Tokens.before_start(batch_size, inputs.device) if last is None else last
        tokens = locate(last, seen, length, real, position_ids, config.attention_block_size)
        if cache is not None:
            # Steps are spared a look at the whole mask.
            checked = length > 1 and not torch.compiler.is_compiling()
            if (
                checked
                and attention_mask is not None
                and attention_mask.shape[1] > length
                and not cache._agrees_with(attention_mask)
            ):
                raise ValueError(
                    "attention_mask marks other cached tokens as padding than it did when they were cached. Pass "
                    "the whole text, and no cache."
                )
            cache._advance(tokens, real is not None)
        return cls(inputs, tokens, real is not None, from_zero)

    @property
    def width(self) -> int:
        return self.tokens.width

    def for_last(self, wanted: int, piece: int | None, cache: XPosCache | None, config: XPosConfig) -> list["Feed"]:
        """The passes, of at most `piece` columns before the wanted ones, that give the last `wanted` outputs."""
        if wanted == self.width:
            return [self]
        feed, blocks = self, Blocks.of(config)
        if config.retention_layers:
            piece = piece or _RETENTION_PIECE
        elif blocks.bounded and self.width - wanted >= blocks.slots:
            feed = self._within_reach(wanted, blocks, config.num_hidden_layers)
            if cache is not None:
                cache._raise_floor(feed.tokens.cut(feed.width - wanted, feed.width - wanted + 1))

        borders = [*range(0, feed.width - wanted + 1, piece or feed.width), feed.width]
        if len(borders) == 2:
            return [feed]
        return [Feed(feed.inputs[:, a:b], feed.tokens.cut(a, b), feed.padded) for a, b in pairwise(borders)]

    def _within_reach(self, wanted: int, blocks: Blocks, num_layers: int) -> "Feed":
        """The sinks, the recent real tokens and the wanted columns. Rows with too few are filled with padding."""
        early = self.tokens.cut(0, self.width - wanted + 1)  # Ends with the first wanted column.
        anchor, device = early.cut(-1, None), self.inputs.device
        own_block = blocks.size if torch.compiler.is_compiling() else int((anchor.position % blocks.size).max()) + 1
        reads = [min(early.width, own_block + depth * blocks.size) for depth in range(num_layers, 0, -1)]

        # Number each row's real tokens from 1, and choose by number, so that padding takes no room.
        numbers = early.real.cumsum(1) if self.padded else None
        total = torch.full_like(anchor.position, early.width) if numbers is None else numbers[:, -1:]
        chosen = total + torch.arange(1 - reads[0], 1, device=device)
        if blocks.sinks:
            in_earlier_documents = (early.real & (early.document < anchor.document)).count_nonzero(dim=1)[:, None]
            chosen = torch.cat([in_earlier_documents + torch.arange(1, blocks.sinks + 1, device=device), chosen], dim=1)
        index = (chosen - 1 if numbers is None else torch.searchsorted(numbers, chosen)).clamp(0, early.width - 1)

        # Sinks are read in the leading columns only, where every layer keeps them.
        picked = early.take(index)
        is_sink = (picked.position < blocks.sinks) & (chosen < total)
        leading = torch.arange(chosen.shape[1], device=device) < blocks.sinks
        picked = picked.only((chosen > 0) & (picked.document == anchor.document) & (is_sink == leading))

        rows = torch.arange(len(index), device=device)[:, None]
        inputs = torch.cat([self.inputs[rows, index], self.inputs[:, early.width :]], dim=1)
        spans = [Span(blocks.sinks, read + wanted - 1) for read in reads] + [Span(0, wanted)]
        return Feed(inputs, picked.then(self.tokens.cut(early.width, None)), padded=True, spans=spans)
