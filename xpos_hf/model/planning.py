"""Planning a forward call: which tokens each layer computes, in which chunks, and where the cache puts their keys.

Each layer looks one block back. So with L layers, an output depends only on its own block, the L blocks before it and
the attention sinks, and each layer needs one block fewer than the layer below. A plan skips all other tokens, which
changes no result. Planning has no side effects: it only reads the input and the cache's `History`.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from .attention_kernels import is_nvidia
from .compat import slice_logits_to_keep
from .configuration_xpos import XPosConfig
from .history import History, Write
from .positions import ALL_TOKENS, BlockRule, Positions, Selection, locate
from .syncing import Sync, true_without_sync

# A long prompt goes through the layers in chunks of about this many tokens, which bounds its memory.
CHUNK_TOKENS = {"retention": 1024, "look-back": 2048, "cpu": 2048, "accelerator": 8192}

# Larger blocks are "wide": a mask over two of them would take too much memory, and a chunk is only a part of one.
WIDEST_MASKED_BLOCK = 1024
# From 768 queries on, a CPU's attention kernel works in larger, faster tiles.
WIDE_CHUNK_TOKENS = {"look-back": 256, "cpu": 768, "accelerator": 4096}

# A layer with fewer tokens than the one below needs a layout of its own, which takes about 150 small operations. An
# NVIDIA card spends longer on those than on a whole layer, up to this number of tokens × hidden_size².
_WORK_OF_A_LAYOUT = 2**32


class Chunk(NamedTuple):
    """Tokens that go through the layers together."""

    inputs: Tensor  # Ids, [batch, seq], or embeddings, [batch, seq, hidden].
    tokens: Positions
    padded: bool  # Whether `tokens` may hold padding.
    starts_at_0: bool  # Whether each row is known to be one document, counted from position 0.
    needed: list[Selection] | None = None  # The tokens that enter each layer, and then the outputs; None if all.
    looks_far: Tensor | None = None  # Which tokens look back, or attend in the last global layer; [batch, seq].

    def entering(self, layer: int) -> Selection:
        return ALL_TOKENS if self.needed is None else self.needed[layer]


class Plan(NamedTuple):
    """One pass through the layers, with the cache's history `before` and `after` it."""

    chunk: Chunk
    before: History
    after: History
    write: Write
    sync: Sync

    @property
    def is_decoding_step(self) -> bool:
        return self.chunk.tokens.seq_len == 1 and self.before.slots.seq_len > 0

    @property
    def keys(self) -> Positions | None:
        """The cached and new keys, in the order that a layer's cache returns them; `None` without a cache."""
        if not self.after.slots.seq_len:
            return None
        return self.before.slots.concat(self.chunk.tokens) if self.write.slot is None else self.after.slots


def plan_passes(
    config: XPosConfig,
    inputs: Tensor,
    past: History | BlockRule,
    attention_mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    outputs: int | Tensor = 0,
    may_skip: bool = True,
    chunk_size: int | None = None,
) -> Iterator[Plan]:
    """Yield a plan for each pass through the layers. A call has one pass, unless a long prompt is cut into chunks.

    Args:
        past: The cache's history; or, without a cache, only the block rule.
        outputs: The tokens whose outputs the caller will use, as in `logits_to_keep`.
        may_skip: Whether to skip the tokens that those outputs do not depend on. It applies if `outputs` is a number.
        chunk_size: The tokens before those outputs go through the layers in chunks of this size.
    """
    sync = Sync()
    kinds = config.layer_kinds
    history = History.empty(past, inputs.shape[0], inputs.device) if isinstance(past, BlockRule) else past
    stores_keys = not isinstance(past, BlockRule) and set(kinds) != {"retention"}
    # Writing in place would spoil tensors that autograd has saved.
    in_place = inputs.shape[1] == 1 and (history.static_slots > 0 or not torch.is_grad_enabled())
    wanted = outputs if may_skip and isinstance(outputs, int) else 0

    whole, history = _locate(inputs, attention_mask, position_ids, history, sync)
    archive = None
    if config.lookback_keys and "attention" in kinds:
        archive = _archive(history, whole.tokens, history.rule.sinks)
        whole = _with_lookback(whole, outputs, history.rule.size)
    elif "global" in kinds:
        archive = _archive(history, whole.tokens, 0)
    if wanted and inputs.shape[1] > 1:
        whole, history = _skip(whole, history, wanted, config, sync)

    to_come = whole.tokens.seq_len
    for chunk in _split(whole, wanted, chunk_size, history, config):
        to_come -= chunk.tokens.seq_len
        last = history.last.concat(chunk.tokens).last_real() if chunk.padded else chunk.tokens
        if not chunk.padded and (inputs.shape[1] > 1 or position_ids is not None):
            last = last.slice(-1, None).map(torch.clone)  # A view would keep a long prompt's positions alive.
        after = history.replace(
            last=last, archive=archive[:, :-to_come] if archive is not None and to_come else archive
        )
        write = Write()
        if stores_keys:  # Later calls can need only the tokens that enter the last layer.
            is_whole = chunk.tokens.seq_len == whole.tokens.seq_len
            after, write = after.store(chunk.tokens, chunk.entering(-2) if is_whole else ALL_TOKENS, in_place)
        yield Plan(chunk, history, after, write, sync)
        history = after
    if inputs.shape[1] > 1:  # A decoding step does not wait for the checks of its input.
        sync.to_host()


def _locate(
    inputs: Tensor, attention_mask: Tensor | None, position_ids: Tensor | None, history: History, sync: Sync
) -> tuple[Chunk, History]:
    """The whole input as one chunk, and the history with its tokens counted."""
    seq_len = inputs.shape[1]
    is_real = None if attention_mask is None else _real_tokens(attention_mask, inputs, history, sync)
    tokens = locate(history.last, history.length, seq_len, is_real, position_ids, history.rule.size)
    if position_ids is not None:
        is_negative = ((tokens.position < 0) & tokens.is_real).any()
        sync.refuse(is_negative, "position_ids must not be negative, except on padding.")
    starts_at_0 = position_ids is None and isinstance(history.length, int) and history.length == 0
    padding = history.padding if is_real is None else history.padding + (~tokens.is_real).count_nonzero(dim=1)[:, None]
    history = history.replace(length=history.length + seq_len, padding=padding)
    return Chunk(inputs, tokens, is_real is not None, starts_at_0), history


def _real_tokens(mask: Tensor, inputs: Tensor, history: History, sync: Sync) -> Tensor | None:
    """Check a mask, and return its part for the new tokens as booleans, or `None` if they hold no padding."""
    if not isinstance(mask, Tensor) or mask.ndim != 2:
        raise ValueError(
            "attention_mask must be a 2D tensor, [batch, seq], with 0 on padding. The model builds its own causal "
            "mask; to keep packed documents apart, restart position_ids at each."
        )
    batch_size, length = inputs.shape[:2]
    rows, seq_len = mask.shape
    seen = history.length
    eager = not torch.compiler.is_compiling()
    if rows != batch_size or (eager and seq_len != length and seq_len != seen + length):
        shapes = f"{(batch_size, int(seen) + length)}, for {int(seen)} cached and {length} new tokens"
        raise ValueError(f"attention_mask must have the shape {shapes}; got {(rows, seq_len)}.")
    if eager and seq_len > length > 1 and not history.agrees_with(mask):  # A step would have to scan the whole mask.
        raise ValueError(
            "attention_mask marks other cached tokens as padding than the mask that the cache was filled with. Pass "
            "the whole text, and no cache."
        )
    mask = mask[:, -length:]
    if true_without_sync((mask == 1).all()):
        return None
    complaint = "attention_mask must hold only 0 and 1. To keep packed documents apart, restart position_ids."
    sync.refuse(((mask != 0) & (mask != 1)).any(), complaint)
    return mask != 0


def _archive(history: History, tokens: Positions, sinks: int) -> Tensor:
    """Extend `History.archive` by the new tokens. Padding is never fetched, nor are sinks, which stay visible."""
    position = tokens.row_position.masked_fill(~tokens.is_real | (tokens.position < sinks), -1)
    return position if history.archive is None else torch.cat([history.archive, position], dim=1)


def _with_lookback(whole: Chunk, outputs: int | Tensor, block_size: int) -> Chunk:
    """Mark the tokens that use look-back: the outputs and one block of real tokens before them, from block 2 on."""
    tokens = whole.tokens
    if whole.starts_at_0 and tokens.seq_len <= 2 * block_size:
        return whole
    is_output = torch.zeros(tokens.column.shape, dtype=torch.bool, device=tokens.column.device)
    index = torch.arange(is_output.numel(), device=is_output.device).view(*is_output.shape, 1)
    is_output.view(-1)[slice_logits_to_keep(index, outputs).flatten()] = True
    is_earlier = tokens.is_real & (is_output.cumsum(1) == 0)
    is_recent = is_earlier & (is_earlier.sum(1, keepdim=True) - is_earlier.cumsum(1) < block_size)
    looks_far = tokens.is_real & (is_output | is_recent) & (tokens.position >= 2 * block_size)
    return Chunk(*whole[:5], looks_far)


def _may_leave_out(config: XPosConfig, history: History) -> bool:
    uses_every_token = config.lookback_keys or "retention" in config.layer_kinds or not history.rule.blockwise
    return not uses_every_token and history.recording != "all"


def _skip(whole: Chunk, history: History, wanted: int, config: XPosConfig, sync: Sync) -> tuple[Chunk, History]:
    """Leave out what the last `wanted` outputs do not depend on."""
    at = whole.tokens.seq_len - wanted
    has_global = "global" in config.layer_kinds
    is_far = _may_leave_out(config, history) and at >= history.rule.max_keys
    if not is_far or (has_global and torch.compiler.is_compiling()):
        return whole, history
    history = history.dropping_keys_before(whole.tokens.slice(at, at + 1))
    if has_global:
        return _skip_above_global(whole, wanted, history.rule, config, sync), history
    return _skip_far_blocks(whole, wanted, history.rule, config), history


def _layer_lengths(config: XPosConfig, block_size: int, own_block: int) -> list[int]:
    """How many tokens each layer needs up to the first output, which is token `own_block` of its block."""
    depths = [min(layers, config.prefill_blocks - 1) for layers in range(config.num_hidden_layers, 0, -1)]
    return [own_block + depth * block_size for depth in depths]


def _skip_far_blocks(whole: Chunk, wanted: int, rule: BlockRule, config: XPosConfig) -> Chunk:
    """Keep the sinks, the recent real tokens and the wanted ones. A row with too few is filled up with padding."""
    inputs, tokens = whole.inputs, whole.tokens
    early = tokens.slice(0, tokens.seq_len - wanted + 1)  # It ends with the first wanted token.
    anchor = early.slice(-1, None)
    device = inputs.device
    own_block = rule.size if torch.compiler.is_compiling() else int((anchor.position % rule.size).max()) + 1
    lengths = [min(early.seq_len, seq_len) for seq_len in _layer_lengths(config, rule.size, own_block)]

    # Number each row's real tokens from 1, and choose by number, so that padding takes no room.
    numbers = early.is_real.cumsum(1) if whole.padded else None
    total = torch.full_like(anchor.position, early.seq_len) if numbers is None else numbers[:, -1:]
    chosen = total + torch.arange(1 - lengths[0], 1, device=device)
    if rule.sinks:
        in_earlier_documents = (early.is_real & (early.document_start < anchor.document_start)).count_nonzero(dim=1)
        chosen = torch.cat([in_earlier_documents[:, None] + torch.arange(1, rule.sinks + 1, device=device), chosen], 1)
    index = (chosen - 1 if numbers is None else torch.searchsorted(numbers, chosen)).clamp(0, early.seq_len - 1)

    # Sinks stand only at the front, where every layer keeps them.
    picked = early.gather(index)
    is_sink = (picked.position < rule.sinks) & (chosen < total)
    leading = torch.arange(chosen.shape[1], device=device) < rule.sinks
    picked = picked.masked((chosen > 0) & (picked.document_start == anchor.document_start) & (is_sink == leading))

    inputs = torch.cat([inputs[torch.arange(len(index), device=device)[:, None], index], inputs[:, early.seq_len :]], 1)
    needed = [Selection(rule.sinks, seq_len + wanted - 1) for seq_len in lengths] + [Selection(0, wanted)]
    tokens = picked.concat(tokens.slice(early.seq_len, None))
    return Chunk(inputs, tokens, True, False, needed if _repays_layouts(tokens, config) else None)


def _repays_layouts(tokens: Positions, config: XPosConfig) -> bool:
    """Whether it is faster to give each layer only the tokens that it needs than to give all layers the same."""
    return not is_nvidia(tokens.column) or tokens.column.numel() * config.hidden_size**2 > _WORK_OF_A_LAYOUT


def _skip_above_global(whole: Chunk, wanted: int, rule: BlockRule, config: XPosConfig, sync: Sync) -> Chunk:
    """A global layer needs every key. So only the last one's queries, and the layers above it, can be left out."""
    tokens = whole.tokens
    seq_len = tokens.seq_len
    at = seq_len - wanted
    anchor = tokens.slice(at, at + 1)
    is_sink = tokens.is_real & (tokens.position < rule.sinks) & (tokens.document_start == anchor.document_start)
    after_sinks = (torch.arange(1, seq_len + 1, device=is_sink.device) * is_sink).max()
    own_block, first = sync.to_host((anchor.position % rule.size).max() + 1, after_sinks)
    above = last_global_layer(config.layer_kinds) + 1

    # Real tokens are numbered from 1. `oldest` has the first that each layer above needs, and then the first output.
    numbers = tokens.is_real.cumsum(1)
    lengths = [*_layer_lengths(config, rule.size, own_block), 1][above:]
    oldest = torch.cat([numbers[:, at : at + 1] + 1 - length for length in lengths], dim=1).clamp(min=1)
    starts = sync.to_host(*torch.searchsorted(numbers, oldest).amin(dim=0).clamp(max=at))
    needed = [Selection(0, seq_len)] * above + [Selection(first, seq_len - start) for start in starts[:-1]]
    # A layer takes the tokens that any row needs. A global query costs more, so those are chosen row by row.
    looks_far = is_sink | (numbers >= oldest[:, :1])
    return Chunk(whole.inputs, tokens, whole.padded, False, [*needed, Selection(0, wanted)], looks_far)


def last_global_layer(kinds: list[str]) -> int:
    return max(index for index, kind in enumerate(kinds) if kind == "global")


def _split(whole: Chunk, wanted: int, chunk_size: int | None, history: History, config: XPosConfig) -> Iterator[Chunk]:
    seq_len = whole.tokens.seq_len
    size = history.rule.size
    is_cut = bool(wanted and chunk_size and seq_len - wanted >= chunk_size)
    borders = _borders(whole, wanted, chunk_size or 0, history.rule) if is_cut else [0, seq_len]
    # The last layer can skip the unwanted outputs. That needs a separate layout, which pays only for many tokens.
    pays = wanted and seq_len - wanted >= max(min(size, WIDEST_MASKED_BLOCK) // 4, 2) and (is_wide(size) or not is_cut)
    is_inference = not torch.is_grad_enabled() and not torch.compiler.is_compiling()
    needed = whole.needed
    pays = pays and _repays_layouts(whole.tokens, config)
    if is_inference and pays and needed is None and _may_leave_out(config, history):
        needed = [Selection(0, seq_len)] * config.num_hidden_layers + [Selection(0, wanted)]
    if not is_cut:
        yield Chunk(*whole[:4], needed, whole.looks_far)
    for start, stop in pairwise(borders) if is_cut else ():
        own = needed and [_within(selection, start, stop, seq_len) for selection in needed]
        looks_far = None if whole.looks_far is None else whole.looks_far[:, start:stop]
        yield Chunk(whole.inputs[:, start:stop], whole.tokens.slice(start, stop), whole.padded, False, own, looks_far)


def _borders(whole: Chunk, wanted: int, chunk_size: int, rule: BlockRule) -> list[int]:
    seq_len = whole.tokens.seq_len
    at = seq_len - wanted
    if whole.needed and whole.looks_far is None:  # Counted from the first output's block, chunks are whole blocks.
        own_block = seq_len - (whole.needed[-2].last or 0) + rule.size
        return sorted({0, *range(own_block, rule.sinks, -chunk_size), *range(own_block, at + 1, chunk_size), seq_len})
    # Look-back cannot use the fused kernel, so the tokens that look back get a chunk of their own.
    looks_back = whole.looks_far is not None and not whole.needed
    return sorted({*range(0, at + 1, chunk_size), looks_back * max(at // rule.size - 1, 0) * rule.size, seq_len})


def _within(selection: Selection, start: int, stop: int, seq_len: int) -> Selection:
    """Restrict a selection to the chunk from `start` to `stop`.

    A layer that needs no token of the chunk takes the last one, so that every layer runs for every chunk.
    """
    first = min(max(selection.first - start, 0), stop - start)
    return Selection(first, min(max((selection.last or 0) - (seq_len - stop), 1), stop - start - first))


def is_wide(block_size: int) -> bool:
    return block_size > WIDEST_MASKED_BLOCK


def default_chunk_size(config: XPosConfig, inputs: Tensor, is_recording: bool) -> int | None:
    size = config.attention_block_size
    device = "cpu" if inputs.is_cpu else "accelerator"
    if config.lookback_keys:  # Whole blocks fill tiles.
        return WIDE_CHUNK_TOKENS["look-back"] if is_wide(size) else max(CHUNK_TOKENS["look-back"] // size, 1) * size
    if config.retention_layers:
        return CHUNK_TOKENS["retention"]
    # Autograd would keep every chunk, and a compiled graph would repeat the model for each.
    if torch.is_grad_enabled() or torch.compiler.is_compiling():
        return None
    if not is_wide(size) and (is_recording or not config.blockwise):  # The cache would keep every chunk.
        return None
    tokens = WIDE_CHUNK_TOKENS[device] if is_wide(size) else max(CHUNK_TOKENS[device] // size, 2) * size
    return tokens if inputs.shape[1] > tokens else None
