"""Global layers, in which a query attends to its whole document so far, without any position embedding.

For a query at position m and a token at position n, with head size d:

    score(m, n) = q_m · k_(n-1) · 0.2 · ln(m + 2) / √d        is the score of the value v_n

The keys are shifted: each value is found by the key of the token before it, and a document's first by a key of zeros.
So one layer can look up "what followed this before", which otherwise takes two layers that are slow to learn it. These
are the smeared keys of Olsson et al. (2022), and the KV shifting of arXiv 2411.19574. The cache holds each token's own
key, as in any layer, and the shift happens here.

The logarithm keeps the softmax sharp as the keys grow in number (Nakanishi, 2025, arXiv 2501.19399). Layers without
positions among local ones are the design of RNoPE-SWA (arXiv 2501.18795) and SWAN-GPT (arXiv 2504.08719).
"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from .attention_kernels import Attended, beside, is_nvidia
from .layouts import LayerTokens, Layout, Scoring, SingleQuery
from .planning import Plan
from .positions import BlockRule, Positions
from .sequences import BlockByBlock, Sequences, prefers_no_mask
from .tiles import QUERIES_IN_A_STRIP, TileLayout, Tiles
from .varlen import Varlen

# The other layers' layouts serve here too, with each document as one block.
WHOLE_DOCUMENT = BlockRule(size=2**48, sinks=0, blockwise=False)


def sharpening(position: Tensor, dtype: torch.dtype) -> Tensor:
    """The factor 0.2 · ln(m + 2) by which the query at each position m is multiplied."""
    return 0.2 * (position + 2).to(dtype).log()


def archived_keys(plan: Plan) -> Positions:
    """The positions of the cached and new keys. Only their order matters, so they count as one document."""
    position = plan.after.archive
    assert position is not None
    column = torch.arange(position.shape[1], device=position.device).where(position >= 0, -1)
    return Positions(position, position.new_zeros(()).expand_as(position), column)


class GlobalLayout(Layout):
    """Scales the queries, shifts the keys, and hands both to another layout."""

    def __init__(self, plan: Plan, layer: int, is_last: bool, scoring: Scoring, varlen: bool, shifts: bool) -> None:
        chunk = plan.chunk
        queries = chunk.tokens.masked(chunk.looks_far) if is_last and chunk.looks_far is not None else chunk.tokens
        used = chunk.entering(layer + 1)
        keys = archived_keys(plan)
        super().__init__(LayerTokens(WHOLE_DOCUMENT, chunk.tokens, used, queries.map(used.select), keys), scoring)
        precise = torch.promote_types(scoring.dtype, torch.float32)
        self._factor = sharpening(self.tokens.queries.position, precise)[:, None, :, None]
        self._shift: Shift | None = None
        self._inner: Layout | None
        if shifts and plan.is_decoding_step and scoring.function is None:
            self._inner = _ShiftedSingleQuery(self.tokens, scoring, Shift(plan))
        else:
            self._inner = _choose(self.tokens, scoring, plan, varlen)
            self._shift = Shift(plan) if shifts and self._inner is not None else None

    def compute(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, dropout: float, **kwargs: object
    ) -> Attended:
        if self._inner is None:
            return torch.zeros_like(query).transpose(1, 2), None
        query = (query * self._factor.to(query.device)).to(query.dtype)
        key = key if self._shift is None else self._shift.keys(key)
        return self._inner.compute(module, query, key, value, dropout, **kwargs)


class Shift:
    """For each cached and new token, `[batch, keys]`: the real token before it, and whether that is of its document."""

    def __init__(self, plan: Plan) -> None:
        row_position = plan.after.archive
        assert row_position is not None
        # Real tokens' row positions increase, and padding has -1. So a running maximum finds the latest real token.
        latest, index = nn.functional.pad(row_position, (1, -1), value=-1).cummax(dim=1)
        self.previous = (index - 1).clamp(min=0)
        # Of the cached tokens, only those of the last document can still be seen.
        new = plan.chunk.tokens.document_start
        cached = plan.before.last.document_start.expand(-1, row_position.shape[1] - new.shape[1])
        self.is_first = latest < torch.cat([cached, new], dim=1)

    def keys(self, key: Tensor) -> Tensor:
        """Shift `[batch, heads, keys, head_dim]`."""
        rows = torch.arange(key.shape[0], device=key.device)[:, None]
        shifted = key.transpose(1, 2)[rows, beside(key, self.previous)]
        return shifted.masked_fill_(beside(key, self.is_first)[..., None, None], 0).transpose(1, 2)

    def scores(self, scores: Tensor) -> Tensor:
        """Shift `[batch, heads, keys]`, which is the same as scoring the shifted keys."""
        shifted = scores.gather(2, beside(scores, self.previous)[:, None].expand_as(scores))
        return shifted.masked_fill(beside(scores, self.is_first)[:, None], 0)


class _ShiftedSingleQuery(SingleQuery):
    """A decoding step shifts its scores, since shifting the keys would copy the whole cache."""

    def __init__(self, tokens: LayerTokens, scoring: Scoring, shift: Shift) -> None:
        super().__init__(tokens, scoring, padded=True)
        self._shift = shift

    def scores(self, query: Tensor, key: Tensor) -> Tensor:
        mask = beside(query, self._mask).squeeze(2)
        scores = self.add_scores(mask.new_zeros(()), query, key)
        return (self._shift.scores(scores.view(mask.shape)) + mask).view(scores.shape)


def _choose(tokens: LayerTokens, scoring: Scoring, plan: Plan, varlen: bool) -> Layout | None:
    """Choose the layout that computes a global layer's attention, or `None` if only the chunk's keys are needed."""
    queries = tokens.queries
    is_fused = scoring.function is None
    may_be_causal = is_fused and queries.seq_len == tokens.keys.seq_len
    if may_be_causal and plan.chunk.starts_at_0 and not plan.chunk.padded:
        return _Rows(tokens, scoring, plan, is_causal=True)
    if is_fused and plan.is_decoding_step and is_nvidia(queries.position):
        # Under a mask, SDPA would not share the keys out among a GPU's cores, and cuDNN would plan each length anew.
        return SingleQuery(tokens, scoring, padded=True)
    if varlen and tokens.inputs.seq_len > 1:
        return Varlen(tokens, scoring, plan)
    if tokens.inputs.seq_len == 1 or scoring.output_attentions or torch.compiler.is_compiling():
        return _Rows(tokens, scoring, plan)

    in_one_document = queries.is_real & (queries.document_start == 0)
    is_read, is_plain = plan.sync.to_host(queries.is_real.any(), in_one_document.all())
    if not is_read and not torch.is_grad_enabled():
        return None
    if is_fused and is_read and prefers_no_mask(tokens) and not (may_be_causal and is_plain):
        found = Sequences.of(tokens, joins_first_blocks=False)
        return BlockByBlock(tokens, scoring, plan, found, *plan.sync.to_host(found.is_last.sum()))
    return _Rows(tokens, scoring, plan, is_causal=bool(may_be_causal and is_plain))


class _Rows(TileLayout):
    """Each row of the batch is a tile. An attention function gets a strip of queries at a time, to bound its memory."""

    def __init__(self, tokens: LayerTokens, scoring: Scoring, plan: Plan, is_causal: bool = False) -> None:
        super().__init__(tokens, scoring, plan)
        if scoring.function is None or torch.compiler.is_compiling():
            mask = None if is_causal else self.mask(tokens.queries, tokens.keys, None, scoring.dtype)
            self._groups = [Tiles(tokens.queries, tokens.keys, mask, None)]

    def tiles(self) -> Iterator[Tiles]:
        if self._groups:
            yield from self._groups
            return
        _, _, _, queries, keys = self.tokens
        index = torch.arange(queries.column.numel(), device=queries.column.device).view(queries.column.shape)
        for start in range(0, queries.seq_len, QUERIES_IN_A_STRIP):
            stop = start + QUERIES_IN_A_STRIP
            strip = queries.slice(start, stop)
            yield Tiles(strip, keys, self.mask(strip, keys, None, self.scoring.dtype), None, index[:, start:stop])
