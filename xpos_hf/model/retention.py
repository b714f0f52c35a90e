"""Retention (Sun et al., 2023, arXiv 2307.08621): xPos without the softmax.

    o_m = Σ_{n ≤ m} g_h^(m-n) · score(m, n) · v_n        g_h = 1 - 2^(-5-h)

The sum over earlier tokens folds into one d × d state per head. The state is never rotated, since queries and keys
are rotated by exact angles, and it is decayed only at every 512th position, since g_h itself rounds to 1 in the slow
heads. Both keep rounding errors from piling up over millions of tokens.
"""

import torch
from torch import Tensor, nn

from .attention_kernels import repeat_kv, without_autocast
from .compat import is_exporting
from .positions import ALL_TOKENS, Positions
from .storage import Storage
from .xpos import XPosEmbedding, apply_factors, as_factors

CHUNK_SIZE = 64

# The state stands at a multiple of this. Keys after it grow by up to g_0^-512 = 1e7, which fp32 holds with ease.
_STATE_INTERVAL = 512


class RetentionLayout:
    """The decay factors of one forward pass, which all retention layers share.

    Each is `[batch, heads, chunks, queries, keys]`, with 1 where it does not vary; for one token, without `chunks`.

    Attributes:
        within: From key to query inside a chunk.
        read: From the state before the chunk to each query; for one token, from the state after it.
        write: From each key to the state after the chunk.
        carry: From the state before the chunk to the state after it.
    """

    used = ALL_TOKENS
    weights = None

    def __init__(self, tokens: Positions, last: Positions, xpos: XPosEmbedding, heads: range) -> None:
        self.rotation = as_factors(xpos.compute(tokens.position, sign=0))
        self.scaling = xpos.scaling
        head = torch.arange(heads.start, heads.stop, dtype=xpos.log_decay.dtype, device=xpos.log_decay.device)
        self._log_decay = torch.log1p(-torch.exp2(-5 - head))  # log(g_h)
        if tokens.seq_len == 1:
            self._plan_step(tokens, last)
        else:
            self._plan_chunks(tokens, last)

    def _plan_step(self, token: Positions, last: Positions) -> None:
        ahead = token.position % _STATE_INTERVAL
        moved = token.position - ahead - _state_of(last).position
        linked = torch.stack([token.document_start == last.document_start, token.is_real, token.is_real], dim=1)
        factors = self._factor(torch.stack([moved, -ahead, ahead], dim=1), linked)
        self.carry, self.write, self.read = factors.chunk(3, dim=2)

    def _plan_chunks(self, tokens: Positions, last: Positions) -> None:
        # An exported graph cannot loop over a number of chunks that depends on the length.
        self.chunk_size = size = tokens.seq_len if is_exporting() else min(CHUNK_SIZE, tokens.seq_len)
        if missing := -tokens.seq_len % size:
            padding = tokens.slice(-1, None).map(lambda field: field.expand(-1, missing))
            tokens = tokens.concat(padding.masked(torch.zeros_like(padding.is_real)))
        rows = tokens.map(lambda field: field.unflatten(1, (-1, size, 1)))
        columns = rows.map(lambda field: field.mT)
        ends = last.concat(rows.map(lambda field: field[:, :, -1, 0]))
        states = _state_of(ends).map(lambda field: field[:, :, None, None])
        before = states.slice(0, -1)
        after = states.slice(1, None)

        def between(later: Positions, earlier: Positions, kept: Tensor | bool = True) -> Tensor:
            same_document = later.document_start == earlier.document_start
            return self._factor(later.position - earlier.position, same_document & kept)

        self.carry = between(after, before)
        self.write = between(after, rows, rows.is_real)
        self.read = between(rows, before)
        self.within = between(rows, columns, columns.is_real & (columns.position <= rows.position))

    def _factor(self, distance: Tensor, linked: Tensor) -> Tensor:
        """g_h^distance where linked, and 0 elsewhere, with the heads after the batch."""
        log_decay = self._log_decay.view(-1, *[1] * (distance.ndim - 1))
        return (log_decay * (distance * linked)[:, None]).exp() * linked[:, None]


def _state_of(tokens: Positions) -> Positions:
    """The position from which the state's decay is measured after each of these tokens."""
    return tokens.shifted(-(tokens.position % _STATE_INTERVAL))


def retain(
    query: Tensor, key: Tensor, value: Tensor, state: Tensor | None, decay: RetentionLayout, eps: float
) -> tuple[Tensor, Tensor]:
    """Compute retention on unrotated `[batch, heads, seq, head_dim]`. Returns the normalized output and new state."""
    # No softmax bounds these sums, so they would overflow fp16.
    query, key, value = (part.to(decay.carry.dtype) for part in (query, key, value))
    query = apply_factors(query, decay.rotation)
    key = apply_factors(key, decay.rotation)
    # Each head has its own decay.
    key = repeat_kv(key, query)
    value = repeat_kv(value, query)
    batch, heads, length, head_dim = query.shape
    state = query.new_zeros(batch, heads, head_dim, head_dim) if state is None else state.to(query.device)
    with without_autocast(query):
        output, state = (retain_recurrent if length == 1 else retain_chunkwise)(query, key, value, state, decay)
        # Scaling the scores and then normalising is the same as scaling epsilon.
        return nn.functional.rms_norm(output, (head_dim,), eps=eps / decay.scaling**2), state


def retain_recurrent(
    query: Tensor, key: Tensor, value: Tensor, state: Tensor, decay: RetentionLayout
) -> tuple[Tensor, Tensor]:
    device = query.device
    state = torch.addcmul(state * decay.carry.to(device), (key * decay.write.to(device)).mT, value)
    return (query * decay.read.to(device)) @ state, state


def retain_chunkwise(
    query: Tensor, key: Tensor, value: Tensor, state: Tensor, decay: RetentionLayout
) -> tuple[Tensor, Tensor]:
    length = query.shape[2]
    size = decay.chunk_size
    device = query.device

    def in_chunks(states: Tensor) -> Tensor:
        """`[batch, heads, chunks, chunk_size, head_dim]`"""
        if length % size:
            states = nn.functional.pad(states, (0, 0, 0, -length % size))
        return states.contiguous().unflatten(2, (-1, size))

    query = in_chunks(query)
    key = in_chunks(key)
    value = in_chunks(value)
    additions = (key * decay.write.to(device)).mT @ value
    before = []
    for addition, carry in zip(additions.unbind(2), decay.carry.to(device).unbind(2), strict=True):
        before.append(state)
        state = torch.addcmul(addition, state, carry)

    from_chunk = (query @ key.mT * decay.within.to(device)) @ value
    output = torch.addcmul(from_chunk, query @ torch.stack(before, dim=2), decay.read.to(device))
    return output.flatten(2, 3)[:, :, :length], state


class RetentionState(Storage):
    def update(self, state: Tensor) -> None:
        self.tensors = [state]
