"""Planning a forward call: a pure function of its input and of what the cache has seen.

Each layer reaches one block back. So with L layers, an output depends on its own block, the L blocks before it and
the sinks; and layer l needs only L - l of those blocks. The plan leaves the rest out, which changes no result.
A global layer needs every key, so only the last one's queries and the layers above it can be left out.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from .configuration_xpos import XPosConfig
from .lookback import looking_back
from .positions import BlockRule, History, KeptColumns, Positions, Write, locate
from .syncing import Sync, true_without_sync

# A long prompt goes through the layers in chunks of about so many tokens, which bounds its memory.
CHUNK_TOKENS = {"retention": 1024, "look-back": 2048, "cpu": 2048, "accelerator": 8192}

# Wider blocks take no whole mask, and a chunk is only a part of one.
WIDEST_MASKED_BLOCK = 1024
# From 768 queries on, a CPU's attention kernel works in larger, faster tiles.
WIDE_CHUNK_TOKENS = {"look-back": 256, "cpu": 768, "accelerator": 4096}


class Visibility(NamedTuple):
    """Who sees whom in one attention layer: each of the `queries` sees those `keys` that the `rule` allows."""

    rule: BlockRule
    queries: Positions
    new_keys: Positions  # The layer's input, which includes the queries.
    keys: Positions  # The cached ones and the new ones, in the order that the storage returns them.


class LastGlobal(NamedTuple):
    """The last global layer, and the tokens whose outputs from it are used, `[batch, seq]`."""

    layer: int
    is_used: Tensor


class Plan(NamedTuple):
    """One pass through the layers."""

    inputs: Tensor  # Ids, [batch, seq], or embeddings, [batch, seq, hidden].
    tokens: Positions
    padded: bool  # Whether `tokens` may hold padding.
    starts_at_0: bool  # Whether each row is known to be one document, counted from position 0.
    columns: list[KeptColumns] | None  # Those that enter each layer, and then those wanted; None if all.
    before: History
    after: History
    write: Write
    looks_back: Tensor | None  # Which tokens do, [batch, seq]; None if none has a dropped key to fetch.
    last_global: LastGlobal | None  # None if nothing above it is left out.
    columns_to_come: int  # In the call's later passes.
    sync: Sync

    @property
    def is_cached(self) -> bool:
        return self.after.slots.seq_len > 0

    def queries(self, layer: int) -> Positions:
        queries = self.tokens
        if self.last_global is not None and layer == self.last_global.layer:
            queries = queries.masked(self.last_global.is_used)
        return queries if self.columns is None else queries.map(self.columns[layer + 1].select)

    def visibility(self, layer: int) -> Visibility:
        queries = self.queries(layer)
        new_keys = self.tokens if self.columns is None else self.tokens.map(self.columns[layer].select)
        past = self.before.slots
        if not self.is_cached:
            return Visibility(self.before.rule, queries, new_keys, new_keys)
        keys = past.concat(self.tokens) if self.write.slot is None else self.after.slots
        return Visibility(self.before.rule, queries, new_keys, keys)

    def is_new_at(self, layer: int) -> bool:
        """Whether this layer has other queries or keys than the one before."""
        if self.last_global is not None and layer == self.last_global.layer:
            return True
        return self.columns is not None and self.columns[layer - 1 : layer + 1] != self.columns[layer : layer + 2]


def plan_passes(
    config: XPosConfig,
    inputs: Tensor,
    attention_mask: Tensor | None,
    position_ids: Tensor | None,
    past: History | BlockRule,
    outputs: int | Tensor,
    wanted: int | None,
    chunk_size: int | None,
) -> Iterator[Plan]:
    """The passes of one call.

    Args:
        past: What the cache has seen; or, without a cache, only the rule.
        outputs: The columns whose outputs the caller will use, as in `logits_to_keep`.
        wanted: How many of the last columns must be computed; None for all.
        chunk_size: The columns before those go through the layers in chunks of this size.
    """
    batch_size, seq_len = inputs.shape[:2]
    retention_layers = set(config.retention_layers or ())
    has_attention = len(retention_layers) < config.num_hidden_layers
    # The rule is this module's own, while a history may be of another checkpoint's copy of the class.
    history = History.empty(past, batch_size, inputs.device) if isinstance(past, BlockRule) else past
    stores_keys = history is past and has_attention
    starts_at_0 = isinstance(history.length, int) and history.length == 0
    rule = history.rule
    sync = Sync()
    is_real = _real_tokens(attention_mask, batch_size, seq_len, history, sync)
    tokens = locate(history.last, history.length, seq_len, is_real, position_ids, rule.size)
    if position_ids is not None:
        sync.refuse(
            ((tokens.position < 0) & tokens.is_real).any(), "position_ids must not be negative, except on padding."
        )
    padded = is_real is not None
    starts_at_0 = starts_at_0 and position_ids is None
    padding = history.padding + (~tokens.is_real).count_nonzero(dim=1)[:, None] if padded else history.padding
    history = history.replace(length=history.length + seq_len, padding=padding)
    # Writing in place would spoil tensors that autograd has saved.
    in_place = stores_keys and seq_len == 1 and (history.static_slots > 0 or not torch.is_grad_enabled())

    may_skip = rule.blockwise and not retention_layers and history.recording != "all"
    will_skip = may_skip and wanted is not None and seq_len - wanted >= rule.max_keys
    looks_back = last_global = columns = None
    if config.lookback_keys and has_attention:
        history = history.archiving(tokens, is_left_out=~tokens.is_real | (tokens.position < rule.sinks))
        looks_back = looking_back(tokens, outputs, rule.size)
        looks_back = None if starts_at_0 and seq_len <= 2 * rule.size else looks_back
    elif config.global_layers:
        history = history.archiving(tokens, is_left_out=~tokens.is_real)
        if wanted and will_skip and not torch.compiler.is_compiling():
            history = history.dropping_keys_before(tokens.slice(seq_len - wanted, seq_len - wanted + 1))
            columns, last_global = _skip_above_global(tokens, wanted, rule, config, sync)
            starts_at_0 = False
    elif wanted and will_skip:
        history = history.dropping_keys_before(tokens.slice(seq_len - wanted, seq_len - wanted + 1))
        inputs, tokens, columns = _skip(inputs, tokens, padded, wanted, rule, config)
        padded = True
        starts_at_0 = False

    borders = [0, tokens.seq_len]
    if wanted and chunk_size and tokens.seq_len - wanted >= chunk_size:
        starts_at_0 = False
        if columns and not config.global_layers:  # Counted back from the first output, chunks are whole blocks.
            own_block = tokens.seq_len - columns[-2].last + rule.size
            later = range(own_block, tokens.seq_len - wanted + 1, chunk_size)
            borders = sorted({0, *range(own_block, rule.sinks, -chunk_size), *later, tokens.seq_len})
        else:  # Look-back cannot use the fused kernel, so a new chunk starts where it does.
            extra = 0 if looks_back is None else max((tokens.seq_len - wanted) // rule.size - 1, 0) * rule.size
            borders = sorted({*range(0, tokens.seq_len - wanted + 1, chunk_size), extra, tokens.seq_len})

    is_whole = len(borders) == 2
    may_narrow = may_skip and columns is None and (is_whole or is_wide(rule.size))
    if may_narrow and wanted and _last_layer_may_skip(config, seq_len - wanted):
        columns = [KeptColumns(0, seq_len)] * config.num_hidden_layers + [KeptColumns(0, wanted)]
    for start, stop in pairwise(borders):
        chunk = (inputs, tokens) if is_whole else (inputs[:, start:stop], tokens.slice(start, stop))
        own_columns = columns if is_whole or columns is None else _within(columns, start, stop, tokens.seq_len)
        last = chunk[1]
        if padded:
            last = history.last.concat(last).last_real()
        elif seq_len > 1 or position_ids is not None:  # A view would hold on to a long prompt, or the caller's tensor.
            last = last.slice(-1, None).map(torch.clone)
        before = history
        history = history.replace(last=last)
        write = Write()
        if stores_keys:  # Every layer stores what enters the last one, which is all that later calls can need.
            history, write = history.store(chunk[1], columns[-2] if columns and is_whole else None, in_place)
        looking = None if looks_back is None else looks_back[:, start:stop]
        looking = None if looking is None or true_without_sync(~looking.any()) else looking
        used = last_global and LastGlobal(last_global.layer, last_global.is_used[:, start:stop])
        to_come = tokens.seq_len - stop
        yield Plan(*chunk, padded, starts_at_0, own_columns, before, history, write, looking, used, to_come, sync)
    if seq_len > 1:  # A step does not wait for its checks.
        sync.to_host()


def prefill_lengths(config: XPosConfig, own_block: int) -> list[int]:
    """How many tokens each layer needs, up to the first output, which has `own_block` tokens of its block so far."""
    depths = [min(layers, config.prefill_blocks - 1) for layers in range(config.num_hidden_layers, 0, -1)]
    return [own_block + depth * config.attention_block_size for depth in depths]


def is_wide(block_size: int) -> bool:
    return block_size > WIDEST_MASKED_BLOCK


def default_chunk_size(config: XPosConfig, inputs: Tensor, is_recording: bool) -> int | None:
    size = config.attention_block_size
    device = "cpu" if inputs.is_cpu else "accelerator"
    if config.lookback_keys:  # Whole blocks fill tiles.
        return WIDE_CHUNK_TOKENS["look-back"] if is_wide(size) else max(CHUNK_TOKENS["look-back"] // size, 1) * size
    if config.retention_layers:
        return CHUNK_TOKENS["retention"]
    # Autograd would keep every chunk, and a graph would repeat the model for each.
    if torch.is_grad_enabled() or torch.compiler.is_compiling():
        return None
    if is_wide(size):
        tokens = WIDE_CHUNK_TOKENS[device]
    elif config.blockwise and not is_recording:  # Otherwise the cache keeps every chunk.
        tokens = max(CHUNK_TOKENS[device] // size, 2) * size
    else:
        return None
    return tokens if inputs.shape[1] > tokens else None


def _last_layer_may_skip(config: XPosConfig, unwanted: int) -> bool:
    """It then needs a layout of its own, which costs a sync and does not pay for a few tokens."""
    size = min(config.attention_block_size, WIDEST_MASKED_BLOCK)
    is_inference = not torch.is_grad_enabled() and not torch.compiler.is_compiling()
    return is_inference and not config.lookback_keys and unwanted >= max(size // 4, 2)


def _within(columns: list[KeptColumns], start: int, stop: int, seq_len: int) -> list[KeptColumns]:
    """Each layer's columns in one chunk. A layer that needs none takes the last, so that all layers run alike."""
    firsts = [min(max(kept.first - start, 0), stop - start) for kept in columns]
    lasts = [
        min(max(kept.last - (seq_len - stop), 1), stop - start - first)
        for kept, first in zip(columns, firsts, strict=True)
    ]
    return [KeptColumns(first, last) for first, last in zip(firsts, lasts, strict=True)]


def _real_tokens(mask: Tensor | None, batch_size: int, length: int, history: History, sync: Sync) -> Tensor | None:
    """Check a mask, and return its last `length` columns as booleans, or `None` if they hold no padding."""
    if mask is None:
        return None
    if not isinstance(mask, Tensor) or mask.ndim != 2:
        raise ValueError(
            "attention_mask must be a 2D tensor, [batch, seq], with 0 on padding. The model builds its own causal "
            "mask; to keep packed documents apart, restart position_ids at each."
        )
    rows, seq_len = mask.shape
    seen = history.length
    eager = not torch.compiler.is_compiling()
    if rows != batch_size or (eager and seq_len != length and seq_len != seen + length):
        shapes = f"{(batch_size, int(seen) + length)}, for {int(seen)} cached and {length} new tokens"
        raise ValueError(f"attention_mask must have the shape {shapes}; got {(rows, seq_len)}.")
    if eager and seq_len > length > 1 and not history.agrees_with(mask):  # A step would have to scan the whole mask.
        raise ValueError("attention_mask marks other cached tokens as padding. Pass the whole text, and no cache.")
    mask = mask[:, -length:]
    if true_without_sync((mask == 1).all()):
        return None
    complaint = "attention_mask must hold only 0 and 1. To keep packed documents apart, restart position_ids."
    sync.refuse(((mask != 0) & (mask != 1)).any(), complaint)
    return mask != 0


def _skip(
    inputs: Tensor, tokens: Positions, padded: bool, wanted: int, rule: BlockRule, config: XPosConfig
) -> tuple[Tensor, Positions, list[KeptColumns]]:
    """Keep the sinks, the recent real tokens and the wanted columns. Rows with too few are filled with padding."""
    early = tokens.slice(0, tokens.seq_len - wanted + 1)  # Ends with the first wanted column.
    anchor = early.slice(-1, None)
    device = inputs.device
    own_block = rule.size if torch.compiler.is_compiling() else int((anchor.position % rule.size).max()) + 1
    lengths = [min(early.seq_len, seq_len) for seq_len in prefill_lengths(config, own_block)]

    # Number each row's real tokens from 1, and choose by number, so that padding takes no room.
    numbers = early.is_real.cumsum(1) if padded else None
    total = torch.full_like(anchor.position, early.seq_len) if numbers is None else numbers[:, -1:]
    chosen = total + torch.arange(1 - lengths[0], 1, device=device)
    if rule.sinks:
        in_earlier_documents = (early.is_real & (early.document_start < anchor.document_start)).count_nonzero(dim=1)
        chosen = torch.cat([in_earlier_documents[:, None] + torch.arange(1, rule.sinks + 1, device=device), chosen], 1)
    index = (chosen - 1 if numbers is None else torch.searchsorted(numbers, chosen)).clamp(0, early.seq_len - 1)

    # Sinks stand in the leading columns only, where every layer keeps them.
    picked = early.gather(index)
    is_sink = (picked.position < rule.sinks) & (chosen < total)
    leading = torch.arange(chosen.shape[1], device=device) < rule.sinks
    picked = picked.masked((chosen > 0) & (picked.document_start == anchor.document_start) & (is_sink == leading))

    inputs = torch.cat([inputs[torch.arange(len(index), device=device)[:, None], index], inputs[:, early.seq_len :]], 1)
    columns = [KeptColumns(rule.sinks, seq_len + wanted - 1) for seq_len in lengths] + [KeptColumns(0, wanted)]
    return inputs, picked.concat(tokens.slice(early.seq_len, None)), columns


def _skip_above_global(
    tokens: Positions, wanted: int, rule: BlockRule, config: XPosConfig, sync: Sync
) -> tuple[list[KeptColumns], LastGlobal]:
    """A layer's columns hold what any row needs. A global query costs more, so those are chosen row by row."""
    seq_len = tokens.seq_len
    at = seq_len - wanted
    anchor = tokens.slice(at, at + 1)
    is_sink = tokens.is_real & (tokens.position < rule.sinks) & (tokens.document_start == anchor.document_start)
    after_sinks = (torch.arange(1, seq_len + 1, device=is_sink.device) * is_sink).max()
    own_block, first = sync.to_host((anchor.position % rule.size).max() + 1, after_sinks)
    above = max(config.global_layers or ()) + 1

    # As in `_skip`, real tokens are numbered from 1. These are the first that the layers above need, and the output's.
    numbers = tokens.is_real.cumsum(1)
    lengths = [*prefill_lengths(config, own_block), 1][above:]
    oldest = torch.cat([numbers[:, at : at + 1] + 1 - length for length in lengths], dim=1).clamp(min=1)
    starts = sync.to_host(*torch.searchsorted(numbers, oldest).amin(dim=0).clamp(max=at))
    columns = [KeptColumns(0, seq_len)] * above + [KeptColumns(first, seq_len - start) for start in starts[:-1]]
    return [*columns, KeptColumns(0, wanted)], LastGlobal(above - 1, is_sink | (numbers >= oldest[:, :1]))
