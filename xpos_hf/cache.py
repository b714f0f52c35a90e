"""The cache: two blocks and the sinks for each attention layer, one state for each retention layer.

Keys are kept turned to their place in their own block, in a ring where position n has the slot n mod 2B, so that a
decoding step writes one slot and touches no other. Which token is in which slot is recorded once, for all layers.
While drafts may still be taken back, and under full attention, new keys are appended instead.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin

from .configuration_xpos import XPosConfig
from .positions import Blocks, Span, Tokens


class Write(NamedTuple):
    """How new keys enter each layer: one into `slot`, or else `stored` appended and then `ring` picked from all."""

    slot: Tensor | None = None
    real: Tensor | None = None
    stored: Span | None = None
    ring: Tensor | None = None


class XPosCacheLayer(CacheLayerMixin):
    """`keys` and `values`, `[batch, kv_heads, slots, head_dim]`, or a retention `state`, `[batch, heads, d, d]`."""

    supports_early_init = False
    keys: Any
    values: Any

    def __init__(self, static: bool) -> None:
        super().__init__()
        self.is_compileable = static
        self.record_past = False
        self.state: Tensor | None = None

    def store(self, name: str, new: Tensor) -> None:
        setattr(self, name, _replace(getattr(self, name), new, self.is_compileable))
        self.is_initialized = True

    def update(self, key_states: Tensor, value_states: Tensor, write: Any = None, **kwargs: Any) -> tuple[Tensor, ...]:
        """Store new keys and values, and return all those that the new queries may see."""
        if not hasattr(write, "ring"):
            raise ValueError("XPosCache serves only xPos models. Leave the cache out, and the model will make its own.")
        return self._write("keys", key_states, write), self._write("values", value_states, write)

    def _write(self, name: str, new: Tensor, write: Write) -> Tensor:
        held = getattr(self, name)
        if held is not None and held.dtype != new.dtype:  # Autocast was switched on or off.
            held = held.to(new.dtype)
            setattr(self, name, held)
        if write.slot is not None:
            index = write.slot.to(new.device).expand_as(new)
            if write.real is not None:
                new = torch.where(write.real.to(new.device), new, held.gather(2, index))
            return held.scatter_(2, index, new)

        def after_held(states: Tensor) -> Tensor:
            return states if held is None else torch.cat([held, states], dim=2)

        everything = after_held(new)
        kept = everything if write.stored is None else after_held(write.stored.of(new, dim=2))
        self.store(name, kept if write.ring is None else kept.gather(2, _spread(write.ring, kept)))
        return everything

    def _answered_by_the_cache(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("Lengths are shared by all layers of an XPosCache: ask the cache itself.")

    lazy_initialization = get_mask_sizes = get_seq_length = get_max_length = _answered_by_the_cache


class XPosCache(Cache):
    """What an xPos model remembers between calls. The model makes one when it needs one.

    Args:
        config: The model's config.
        static: Keep every tensor's shape and address after the first call, for `torch.compile`.
    """

    def __init__(self, config: XPosConfig, static: bool = False) -> None:
        super().__init__(layers=[XPosCacheLayer(static) for _ in range(config.num_hidden_layers)])
        self._blocks, self._static = Blocks.of(config), static
        self._retention_layers = sorted(set(config.retention_layers or ()))
        self._has_attention = len(self._retention_layers) < config.num_hidden_layers
        if static and self._has_attention and not config.blockwise:
            raise ValueError("Full attention has no cache of fixed size. Use the default cache, or blockwise=True.")
        self._drafts_only = False
        self.reset()

    def reset(self) -> None:
        for layer in self.layers:
            layer.keys = layer.values = layer.state = None
            layer.is_initialized = False
        self._seen: int | Tensor = 0
        self._held: Tokens | None = None
        self._last: Tokens | None = None
        self._floor: Tensor | None = None  # The time before which keys may have been dropped, as last noted.
        self._padding: Tensor | None = None  # How many of each row's columns were padding.
        self._is_ring = False

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """All columns that the model has been given, including padding and those no longer held."""
        return int(self._seen)

    def get_max_length(self, layer_idx: int | None = None) -> int:
        return -1

    @property
    def batch_size(self) -> int:
        return -1 if self._last is None else self._last.position.shape[0]

    @property
    def is_initialized(self) -> bool:
        return self._last is not None

    @property
    def is_croppable(self) -> bool:
        return not self._retention_layers and not self._static

    def activate_past_recording(self, **kwargs: Any) -> None:
        """Keep all new keys until the next `crop`, so that any of them can be taken back."""
        if self._retention_layers:
            raise ValueError(
                "Assisted and prompt-lookup decoding take tokens back, which the state of a retention layer cannot "
                "do. Use greedy decoding, sampling or beam search."
            )
        if self._static:
            raise ValueError("A static cache cannot take draft tokens back. Use the default cache for this decoding.")
        if not self._recording:
            self._raise_floor(self._last)
        self._recording = True

    def crop(self, tokens_to_remove: int) -> None:
        """Take back the last `-tokens_to_remove` columns, and shrink to two blocks. A positive number is a length."""
        count = int(tokens_to_remove)
        length = min(count, self.get_seq_length()) if count > 0 else max(self.get_seq_length() + count, 0)
        if length < self.get_seq_length():
            self._take_back(length)
        if self._held is not None and self._last is not None and self._blocks.bounded:
            self._settle()
            self._raise_floor(self._last)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._map(lambda tensor: tensor.index_select(0, beam_idx.to(tensor.device)))

    def batch_select_indices(self, indices: Tensor) -> None:
        self._map(lambda tensor: tensor[indices])

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._map(lambda tensor: tensor.repeat_interleave(repeats, dim=0))

    @property
    def _recording(self) -> bool:
        # Transformers switches recording off through this attribute of the layers.
        return self.layers[0].record_past

    @_recording.setter
    def _recording(self, on: bool) -> None:
        for layer in self.layers:
            layer.record_past = on

    def _check_fits(self, config: XPosConfig, batch_size: int) -> None:
        ours = self._blocks, len(self.layers), self._retention_layers
        if ours != (Blocks.of(config), config.num_hidden_layers, sorted(set(config.retention_layers or ()))):
            raise ValueError("This cache was made for other blocks, sinks or layers. Use XPosCache(model.config).")
        if self.batch_size not in (-1, batch_size):
            raise ValueError(f"The cache holds {self.batch_size} rows, but the input has {batch_size}.")

    def _last_or_start(self, rows: Tensor) -> Tokens:
        return Tokens.before_start(len(rows), rows.device) if self._last is None else self._last

    def _leave_inference_mode(self) -> None:
        """Steps write in place, which tensors made in inference mode allow only there."""
        if self._last is not None and _is_frozen(self._last.position):
            self._map(torch.clone)
            if isinstance(self._seen, Tensor):
                self._seen = _replace(None, self._seen, static=True)

    def _agrees_with(self, attention_mask: Tensor) -> bool:
        """Whether a mask of the whole text has as much padding in the cached columns as the cache was told of."""
        padding = (attention_mask[:, : self.get_seq_length()] == 0).count_nonzero(dim=1)
        return self._padding is None or torch.equal(padding.to(self._padding.device), self._padding)

    def _advance(self, tokens: Tokens, padded: bool) -> None:
        if self._padding is None:
            self._padding = _replace(None, tokens.column.new_zeros(len(tokens.column)), self._static)
            if self._static:  # A Python integer would recompile the graph at every step.
                self._seen = _replace(None, tokens.column.new_zeros(()), static=True)
        self._seen += tokens.width
        if padded:
            self._padding = _replace(self._padding, self._padding + (~tokens.real).count_nonzero(dim=1), self._static)

    def _admit(self, tokens: Tokens, padded: bool, stored: Span | None) -> tuple[Write, Tokens | None]:
        """Record new tokens. Returns how layers store their keys, and the tokens of the keys that they hold."""
        if padded:
            last = self._last_or_start(tokens.position).then(tokens).last_real()
        else:
            last = tokens.cut(-1, None).map(torch.clone)
        self._last = self._replace_tokens(self._last, last)
        if not self._has_attention:
            return Write(), None
        evicts = self._blocks.bounded and not self._recording
        # Writing in place would spoil tensors that autograd has saved.
        if evicts and tokens.width == 1 and self._held is not None and (self._static or not torch.is_grad_enabled()):
            return self._admit_one(tokens, padded), self._held

        kept = tokens if stored is None else tokens.map(stored.of)
        kept = kept.map(torch.clone) if self._held is None else self._held.then(kept)
        past = None if self._held is None else kept.cut(0, self._held.width)  # A static `_held` is overwritten below.
        ring = None
        if evicts and (self._static or kept.width > self._blocks.slots):
            ring, kept = self._fill_ring(kept)
        self._held, self._is_ring = self._replace_tokens(self._held, kept), ring is not None
        return Write(stored=stored, ring=ring), past

    def _admit_one(self, token: Tokens, padded: bool) -> Write:
        self._settle()
        assert self._held is not None
        slot, real = self._slot_of(token), token.real if padded else None
        for held, new in zip(self._held, token, strict=True):
            held.scatter_(1, slot, new if real is None else torch.where(real, new, held.gather(1, slot)))
        return Write(slot=slot.view(-1, 1, 1, 1), real=None if real is None else real.view(-1, 1, 1, 1))

    def _in_use(self, held: Tokens) -> Tokens:
        """Short texts leave the end of the ring empty, and a step need not read it."""
        if self._last is None or self._static or not self._is_ring or torch.compiler.is_compiling():
            return held
        used = self._blocks.sinks + max(int(self._last.position.max()), 0) + 1
        return held.cut(0, used) if used < held.width else held

    def _slot_of(self, tokens: Tokens) -> Tensor:
        size, sinks, position = self._blocks.size, self._blocks.sinks, tokens.position.clamp(min=0)
        slot = position % (2 * size)
        return torch.where(position < sinks, position, sinks + slot) if sinks else slot

    def _fill_ring(self, tokens: Tokens) -> tuple[Tensor, Tokens]:
        """For each slot, the index in `tokens` of what the last token sees there; and those tokens."""
        assert self._last is not None
        needed = self._blocks.visible(self._last, tokens)[:, 0]
        index = torch.arange(tokens.width, device=needed.device).expand_as(needed).masked_fill(~needed, -1)
        ring = index.new_full((len(index), self._blocks.slots), -1)
        ring = ring.scatter_reduce(1, self._slot_of(tokens), index, "amax")
        return ring.clamp(min=0), tokens.take(ring.clamp(min=0)).only(ring >= 0)

    def _settle(self) -> None:
        if self._is_ring or self._held is None:
            return
        ring, self._held = self._fill_ring(self._held)
        self._is_ring = True
        for layer in self.layers:
            if layer.keys is not None:
                index = _spread(ring, layer.keys)
                layer.keys, layer.values = layer.keys.gather(2, index), layer.values.gather(2, index)

    def _take_back(self, length: int) -> None:
        if length == 0:
            self.reset()
            return
        if not self.is_croppable or self._held is None or self._last is None:
            raise ValueError("A static cache, or one with retention layers, cannot be cropped. Keep a copy.deepcopy.")
        held = self._held.only(self._held.column < length)
        last = Tokens.before_start(self.batch_size, held.column.device).then(held).last_real()
        if not self._recording:
            self._raise_floor(self._last)
        floor = self._floor
        needed_from = self._blocks.horizon(last._replace(position=last.position + 1))
        # A draft model's tokens are verified, so it may forget.
        if floor is not None and self._blocks.bounded and not self._drafts_only and (needed_from < floor).any():
            raise ValueError(
                f"The cache cannot go back to {length} tokens, since the block before them has been dropped. Call "
                "activate_past_recording() first, or keep a copy.deepcopy of the cache."
            )
        if self._padding is not None:
            real = (self._held.column >= length).sum(dim=1)
            self._padding = self._padding - (self.get_seq_length() - length - real)
        self._held, self._last, self._seen = held, last, length

    def _raise_floor(self, query: Tokens | None) -> None:
        """Note that what lies beyond this query's horizon may be gone."""
        if query is not None:
            horizon = self._blocks.horizon(query)
            self._floor = horizon if self._floor is None else torch.maximum(self._floor, horizon)

    def _map(self, function: Callable[[Tensor], Tensor]) -> None:
        """Apply a function to everything that has one entry per row."""
        for layer in self.layers:
            for name in ("keys", "values", "state"):
                if getattr(layer, name) is not None:
                    layer.store(name, function(getattr(layer, name)))
        if self._held is not None:
            self._held = self._replace_tokens(self._held, self._held.map(function))
        if self._last is not None:
            self._last = self._replace_tokens(self._last, self._last.map(function))
        if self._floor is not None:
            self._floor = function(self._floor)
        if self._padding is not None:
            self._padding = _replace(self._padding, function(self._padding), self._static)

    def _replace_tokens(self, old: Tokens | None, new: Tokens) -> Tokens:
        olds = (None, None, None) if old is None else old
        return Tokens(*[_replace(*pair, self._static) for pair in zip(olds, new, strict=True)])


def _replace(old: Tensor | None, new: Tensor, static: bool) -> Tensor:
    """CUDA graphs replay on fixed addresses, so a static cache overwrites its tensors."""
    if not static:
        return new
    if old is not None and old.shape == new.shape and not _is_frozen(old):
        return old.copy_(new.detach())
    new = new.detach().clone(memory_format=torch.contiguous_format)
    if not torch.compiler.is_compiling():
        torch._dynamo.mark_static_address(new)
    return new


def _is_frozen(tensor: Tensor) -> bool:
    return not torch.compiler.is_compiling() and tensor.is_inference() and not torch.is_inference_mode_enabled()


def _spread(index: Tensor, states: Tensor) -> Tensor:
    """From `[batch, n]` to `[batch, heads, n, head_dim]`."""
    return index.to(states.device)[:, None, :, None].expand(-1, states.shape[1], -1, states.shape[3])
