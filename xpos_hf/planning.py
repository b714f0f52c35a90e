"""Choosing each layer's layout for one pass, and telling the cache what that pass will store."""

from collections.abc import Iterable
from itertools import pairwise

from .cache import XPosCache
from .configuration_xpos import XPosConfig
from .feed import Feed
from .layout import Frame, Layout, Step, Tiling, WholeRows
from .positions import Span, Tokens, known
from .retention import Decay


def plan(feed: Feed, cache: XPosCache | None, frame: Frame, config: XPosConfig) -> Iterable[Layout | Decay]:
    """One layout for each layer."""
    tokens, layers = feed.tokens, range(config.num_hidden_layers)
    layouts: dict[int, Layout | Decay] = {}
    if config.retention_layers:
        last = None if cache is None else cache._last
        last = Tokens.before_start(len(feed.inputs), tokens.position.device) if last is None else last
        layouts = dict.fromkeys(config.retention_layers, Decay(frame, tokens, last))

    # Every layer stores what the last one reads, which is all that later calls can need.
    stored = feed.spans[-2] if feed.spans else None
    write, past = (None, None) if cache is None else cache._admit(tokens, feed.padded, stored)

    def keys_with(new: Tokens) -> Tokens:
        """The keys that a layer gets from the cache. One that is written in place is among the past ones."""
        if past is None or write is None:
            return new
        return past.then(new) if write.slot is None else past

    def narrowing(reads: Span, writes: Span) -> Layout:
        new_keys = tokens.map(reads.of)
        layout = Tiling(frame, tokens.map(writes.of), new_keys, keys_with(new_keys))
        layout.outputs, layout.write = writes, write
        return layout

    if feed.spans:  # Each has its own mask, and in a deep model they would together outweigh the activations.
        return (narrowing(reads, writes) for reads, writes in pairwise(feed.spans))
    if len(layouts) == len(layers):
        return list(layouts.values())

    if cache is not None and past is not None and feed.width == 1 and frame.blocks.bounded and not frame.eager:
        shared: Layout = Step(frame, tokens, cache._in_use(keys_with(tokens)), config.num_attention_heads)
    elif past is None and _within_two_blocks(feed, frame):
        causal = not feed.padded and (feed.from_zero or known((tokens.document == 0).all()))
        shared = WholeRows(frame, tokens, causal, cached=cache is not None)
    else:
        shared = Tiling(frame, tokens, tokens, keys_with(tokens))
    shared.write = write
    return [layouts.get(layer, shared) for layer in layers]


def _within_two_blocks(feed: Feed, frame: Frame) -> bool:
    limit = 2 * frame.blocks.size
    return feed.width <= limit and (feed.from_zero or known(feed.tokens.position.max() < limit))
