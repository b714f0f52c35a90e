"""The part of a long input that its last outputs depend on.

Each layer reaches one block back. So with L layers, an output depends on its own block, the L blocks before it and
the sinks; and layer l needs only L - l of those blocks. Leaving the rest out changes no result.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .positions import Blocks, Span, Tokens


class Window(NamedTuple):
    """What is left of an input.

    Attributes:
        index: The columns to read, `[batch, width]`: the sinks, recent real tokens, and the wanted columns.
        tokens: Their bookkeeping. Rows with too few tokens are filled with padding.
        spans: The part of the window that each layer reads, and at the end the part that the last one writes.
    """

    index: Tensor
    tokens: Tokens
    spans: list[Span]


def find_window(tokens: Tokens, padded: bool, wanted: int, blocks: Blocks, num_layers: int) -> Window | None:
    """The window for the last `wanted` columns, or `None` if there is too little to leave out."""
    early = tokens.cut(0, tokens.width - wanted + 1)  # Ends with the first wanted column.
    if early.width <= blocks.slots:
        return None
    anchor, device = early.cut(-1, None), tokens.position.device
    own_block = blocks.size if torch.compiler.is_compiling() else int((anchor.position % blocks.size).max()) + 1
    reads = [min(early.width, own_block + depth * blocks.size) for depth in range(num_layers, 0, -1)]

    # Number each row's real tokens from 1, and choose by number, so that padding takes no room.
    numbers = early.real.cumsum(1) if padded else None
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

    later = torch.arange(early.width, tokens.width, device=device).expand(len(index), -1)
    spans = [Span(blocks.sinks, read + wanted - 1) for read in reads] + [Span(0, wanted)]
    return Window(torch.cat([index, later], dim=1), picked.then(tokens.cut(early.width, None)), spans)
