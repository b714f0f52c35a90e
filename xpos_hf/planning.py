"""Choosing each layer's layout for one pass, and telling the cache what that pass will store."""

from .cache import XPosCache
from .configuration_xpos import XPosConfig
from .layout import Frame, Layout, Step, Tiling, WholeRows
from .positions import Span, Tokens, known
from .retention import Decay


def plan(
    config: XPosConfig,
    frame: Frame,
    tokens: Tokens,
    cache: XPosCache | None,
    *,
    padded: bool,
    from_zero: bool,
    spans: list[Span] | None = None,
) -> list[Layout | Decay]:
    """One layout for each layer.

    Args:
        padded: Whether `tokens` may hold padding.
        from_zero: Whether each row is known to be one document, counted from position 0.
        spans: The columns that each layer reads, and that the last one writes, if not all.
    """
    retention_layers = config.retention_layers or ()
    layouts: dict[int, Layout | Decay] = {}
    if retention_layers:
        last = None if cache is None else cache._last
        last = Tokens.before_start(len(tokens.position), tokens.position.device) if last is None else last
        layouts = dict.fromkeys(retention_layers, Decay(frame, tokens, last))

    past = None if cache is None else cache._held
    if past is not None and cache is not None and cache._static and (tokens.width > 1 or frame.eager):
        past = past.map(lambda field: field.clone())  # A static cache is about to overwrite them.
    write, keys = (None, None) if cache is None else cache._admit(tokens, padded, spans[-2] if spans else None)

    def attention_layout(queries: Tokens, new_keys: Tokens) -> Layout:
        if cache is not None and keys is not None and past is not None and tokens.width == 1:
            if frame.blocks.bounded and not frame.eager:
                return Step(frame, tokens, keys.cut(0, cache._slots_in_use()))
            return Tiling(frame, tokens, tokens, keys)
        limit = 2 * frame.blocks.size
        whole = past is None and spans is None and tokens.width <= limit
        if whole and (from_zero or known(tokens.position.max() < limit)):
            causal = not padded and (from_zero or known((tokens.document == 0).all()))
            return WholeRows(frame, tokens, causal, cached=cache is not None)
        return Tiling(frame, queries, new_keys, new_keys if past is None else past.then(new_keys))

    shared = None
    for layer in range(config.num_hidden_layers):
        if layer in layouts:
            continue
        if spans:
            layout = attention_layout(tokens.map(spans[layer + 1]), tokens.map(spans[layer]))
            layout.outputs = spans[layer + 1]
        else:
            layout = shared = attention_layout(tokens, tokens) if shared is None else shared
        layout.write = write
        layouts[layer] = layout
    return [layouts[layer] for layer in range(config.num_hidden_layers)]
