"""Retention (Sun et al., 2023, arXiv 2307.08621): xPos without the softmax.

    o_m = Σ_{n ≤ m} g_h^(m-n) · score(m, n) · v_n        g_h = 1 - 2^(-5-h)

The sum over earlier tokens folds into one d × d state per head. The state is never rotated, since queries and keys
are turned by exact angles, and it is decayed only at every 512th position, since g_h itself rounds to 1 in the slow
heads. Both keep rounding errors from piling up over millions of tokens.
"""

import torch
from torch import Tensor, nn

from .attention import Projections
from .cache import XPosCache
from .configuration_xpos import XPosConfig
from .layout import Frame
from .positions import Tokens
from .rotation import rotate

CHUNK_SIZE = 64

# The state stands at a multiple of this. Keys after it grow by up to g_0^-512 = 1e7, which fp32 holds with ease.
_STATE_INTERVAL = 512


class Decay:
    """The factors of one forward pass, shared by all retention layers.

    Each is `[batch, heads, chunks, queries, keys]`, with 1 where it does not vary; for one token, without `chunks`.

    Attributes:
        within: From key to query inside a chunk.
        read: From the state before the chunk to each query; for one token, from the state after it.
        write: From each key to the state after the chunk.
        carry: From the state before the chunk to the state after it.
    """

    outputs = None

    def __init__(self, frame: Frame, tokens: Tokens, last: Tokens) -> None:
        self.turn = frame.encoding.turn_without_decay(tokens.position, frame.dtype)
        self.scaling = frame.encoding.scaling
        self._log_decay = frame.encoding.table("retention_log_decay", tokens.position.device, frame.dtype)
        if tokens.width == 1:
            self._plan_step(tokens, last)
        else:
            self._plan_chunks(tokens, last)

    def _plan_step(self, token: Tokens, last: Tokens) -> None:
        ahead = token.position % _STATE_INTERVAL
        moved = token.position - ahead - _state_of(last).position
        linked = torch.stack([token.document == last.document, token.real, token.real], dim=1)
        factors = self._factor(torch.stack([moved, -ahead, ahead], dim=1), linked)
        self.carry, self.write, self.read = factors.chunk(3, dim=2)

    def _plan_chunks(self, tokens: Tokens, last: Tokens) -> None:
        self.chunk_size = size = min(CHUNK_SIZE, tokens.width)
        if missing := -tokens.width % size:
            filler = tokens.cut(-1, None).map(lambda field: field.expand(-1, missing))
            tokens = tokens.then(filler.only(torch.zeros_like(filler.real)))
        rows = tokens.map(lambda field: field.unflatten(1, (-1, size, 1)))
        columns = rows.map(lambda field: field.mT)
        ends = last.then(tokens.map(lambda field: field[:, size - 1 :: size]))
        states = _state_of(ends).map(lambda field: field[:, :, None, None])
        before, after = states.cut(0, -1), states.cut(1, None)

        def between(later: Tokens, earlier: Tokens, kept: Tensor | bool = True) -> Tensor:
            return self._factor(later.position - earlier.position, (later.document == earlier.document) & kept)

        self.carry, self.write, self.read = (
            between(after, before),
            between(after, rows, rows.real),
            between(rows, before),
        )
        self.within = between(rows, columns, columns.real & (columns.position <= rows.position))

    def _factor(self, distance: Tensor, linked: Tensor) -> Tensor:
        """g_h^distance where linked, and 0 elsewhere, with the heads after the batch."""
        log_decay = self._log_decay.view(-1, *[1] * (distance.ndim - 1))
        return (log_decay * (distance * linked)[:, None]).exp() * linked[:, None]


def _state_of(tokens: Tokens) -> Tokens:
    """Where the state stands after each of these tokens."""
    return Tokens(tokens.position - tokens.position % _STATE_INTERVAL, tokens.document, tokens.column)


class XPosRetention(Projections):
    """Gated multi-scale retention, in the place of a layer's attention."""

    def __init__(self, config: XPosConfig, layer_idx: int) -> None:
        super().__init__(config, layer_idx)
        self.g_proj = nn.Linear(config.hidden_size, self.q_proj.out_features, bias=config.attention_bias)
        self.groups, self.eps = config.num_attention_heads // config.num_key_value_heads, config.rms_norm_eps

    def forward(self, hidden_states: Tensor, layout: Decay, cache: XPosCache | None = None) -> tuple[Tensor, None]:
        gate = nn.functional.silu(self.g_proj(hidden_states))
        # No softmax bounds these sums, so they would overflow fp16.
        precise = layout.carry.dtype
        query = rotate(self._heads(self.q_proj(hidden_states)).to(precise), layout.turn).transpose(1, 2)
        key = rotate(self._heads(self.k_proj(hidden_states)).to(precise), layout.turn).transpose(1, 2)
        value = self._heads(self.v_proj(hidden_states)).to(precise).transpose(1, 2)
        if self.groups > 1:  # Heads that share keys still decay differently.
            key, value = key.repeat_interleave(self.groups, dim=1), value.repeat_interleave(self.groups, dim=1)

        state = None if cache is None else cache.layers[self.layer_idx].state
        if state is None:
            state = query.new_zeros(*query.shape[:2], self.head_dim, self.head_dim)
        retain = _retain_recurrent if query.shape[2] == 1 else _retain_chunkwise
        with torch.autocast(query.device.type, enabled=False):
            output, state = retain(query, key, value, state, layout)
            # Scaling the scores and then normalising is the same as scaling epsilon.
            output = nn.functional.rms_norm(output, (self.head_dim,), eps=self.eps / layout.scaling**2)
        if cache is not None:
            cache.layers[self.layer_idx].store("state", state)
        return self.o_proj(gate * output.transpose(1, 2).flatten(2).to(gate.dtype)), None


def _retain_recurrent(query: Tensor, key: Tensor, value: Tensor, state: Tensor, decay: Decay) -> tuple[Tensor, Tensor]:
    device = query.device
    state = torch.addcmul(state * decay.carry.to(device), (key * decay.write.to(device)).mT, value)
    return (query * decay.read.to(device)) @ state, state


def _retain_chunkwise(query: Tensor, key: Tensor, value: Tensor, state: Tensor, decay: Decay) -> tuple[Tensor, Tensor]:
    length, size, device = query.shape[2], decay.chunk_size, query.device

    def in_chunks(states: Tensor) -> Tensor:
        """`[batch, heads, chunks, chunk_size, head_dim]`"""
        if length % size:
            states = nn.functional.pad(states, (0, 0, 0, -length % size))
        return states.contiguous().unflatten(2, (-1, size))

    query, key, value = in_chunks(query), in_chunks(key), in_chunks(value)
    additions = (key * decay.write.to(device)).mT @ value
    before = []
    for addition, carry in zip(additions.unbind(2), decay.carry.to(device).unbind(2), strict=True):
        before.append(state)
        state = torch.addcmul(addition, state, carry)

    from_chunk = (query @ key.mT * decay.within.to(device)) @ value
    output = torch.addcmul(from_chunk, query @ torch.stack(before, dim=2), decay.read.to(device))
    return output.flatten(2, 3)[:, :, :length], state
