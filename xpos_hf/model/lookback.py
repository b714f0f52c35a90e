"""Look-back: a query fetches its k best keys from among those that the blocks have dropped.

A dropped key stays as it was cached, rotated to n mod B, and the query is rotated to 2B - 1. So the key stands at an
offset of at least B, which heads that want neighbours ignore, and below 2B, which training has seen. The idea is close
to LM-Infinite (arXiv 2308.16137) and InfLLM (arXiv 2402.04617), with the query placed as in Dual Chunk Attention
(arXiv 2402.17463).
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .attention_kernels import without_autocast
from .compat import slice_logits_to_keep
from .positions import History, Positions
from .rotation import QUERY, PositionEncoding, rotate
from .syncing import is_free_to_read, true_without_sync

# The search holds at most this many scores, of this many queries and keys, so that its memory is bounded.
SCORES_AT_ONCE = 2**21
QUERIES_AT_ONCE = 128
KEYS_AT_ONCE = 2**16

# The score of a key that may not be fetched. It is finite, so that a query with no dropped key gets no NaN.
_HIDDEN = -1e30


class Fetched(NamedTuple):
    """Attention over the fetched keys alone. All but `values` are `[batch, seq, heads, ...]`."""

    log_sum: Tensor  # The log of the softmax's denominator.
    output: Tensor
    weights: Tensor
    columns: Tensor  # Those of the fetched keys.
    values: Tensor  # Of all columns, [batch, kv_heads, columns, head_dim].

    def joined(self, output: Tensor, log_sum: Tensor) -> Tensor:
        """One softmax over these keys and the visible ones, whose own `output` and `log_sum` are given."""
        share = torch.sigmoid(self.log_sum - log_sum)
        return torch.lerp(output.to(share.dtype), self.output, share).to(output.dtype)

    def joined_weights(self, weights: Tensor, log_sum: Tensor) -> Tensor:
        share = torch.sigmoid(self.log_sum - log_sum)
        return (weights * (1 - share)).scatter_add(-1, self.columns, self.weights * share).to(weights.dtype)


class LookBack:
    """One pass's search, which all attention layers share."""

    def __init__(
        self, tokens: Positions, looks_back: Tensor, history: History, encoding: PositionEncoding, count: int
    ) -> None:
        """`history` already has the `tokens`. `looks_back` tells which of them search."""
        assert history.archive is not None
        rule = history.rule
        self._encoding = encoding
        self._count = count
        # The first queries have nothing to fetch. In training, leaving them out is not worth a sync.
        may_ask = tokens.seq_len > 1 and (is_free_to_read(looks_back) or not torch.is_grad_enabled())
        self._skipped = int(looks_back.any(dim=0).int().argmax()) if may_ask else 0
        self._cos_sin = encoding.cos_sin(tokens.position.new_full((1, 1), 2 * rule.size - 1), QUERY)
        self._key_position = history.archive[:, None, None, None, :]
        # Each query's dropped keys are those from the start of its document to the start of its window.
        bounds = tokens.document_start, rule.window_start(tokens) * looks_back
        self._start, self._stop = (bound[:, None, None, self._skipped :, None] for bound in bounds)
        self._search_biases: dict[tuple[int, int], Tensor | None] = {}

    def fetch(self, query: Tensor, keys: Tensor, values: Tensor, dropout: float) -> Fetched:
        """`query` is `[batch, heads, seq, head_dim]`, not yet rotated. The keys and values are those of all columns."""
        query = rotate(query[:, :, self._skipped :], self._cos_sin).to(self._encoding.log_decay.dtype)
        query = (query * self._encoding.scaling).unflatten(1, (keys.shape[1], -1))
        count = min(self._count, keys.shape[2])
        seq_len = query.shape[3]
        results = []
        # Picking the best has a fixed cost for each piece of keys, so many keys are searched by fewer queries at once.
        at_once = min(QUERIES_AT_ONCE, max(32, SCORES_AT_ONCE // (query.shape[:3].numel() * keys.shape[2])))
        for start in range(0, seq_len, at_once):
            rows = slice(start, start + at_once)
            part = query[:, :, :, rows]  # [batch, kv_heads, groups, queries, head_dim]
            earlier = max(keys.shape[2] - max(seq_len - rows.stop, 0), count)
            columns = self._search(part, keys[:, :, :earlier], rows, count)

            # Only these few are scored with gradients, and only their values are gathered.
            index = columns.flatten(2)[..., None].expand(-1, -1, -1, keys.shape[3])
            key, value = (x.gather(2, index).view(*columns.shape, -1).to(part.dtype) for x in (keys, values))
            position = self._key_position.to(keys.device).expand(*columns.shape[:-1], -1).gather(-1, columns)
            scores = (key @ part[..., None]).squeeze(-1) + self._bias(position, rows, keys.shape[1])
            weights = nn.functional.dropout(scores.softmax(dim=-1), dropout)
            output = (weights[..., None, :] @ value).squeeze(-2)
            results.append((scores.logsumexp(dim=-1, keepdim=True), output, weights, columns))

        def whole(parts: tuple[Tensor, ...], padding: float = 0) -> Tensor:
            joined = torch.cat(parts, dim=3).flatten(1, 2).transpose(1, 2)
            return nn.functional.pad(joined, (0, 0, 0, 0, self._skipped, 0), value=padding) if self._skipped else joined

        log_sums, outputs, all_weights, all_columns = zip(*results, strict=True)
        return Fetched(whole(log_sums, _HIDDEN), whole(outputs), whole(all_weights), whole(all_columns), values)

    @torch.no_grad()
    def _search(self, query: Tensor, keys: Tensor, rows: slice, count: int) -> Tensor:
        """The columns of each query's `count` best dropped keys. Any that it lacks are hidden ones."""
        step = min(max(SCORES_AT_ONCE // query.shape[:-1].numel(), 64), KEYS_AT_ONCE)
        flat = query.flatten(2, 3)
        best = None
        columns = None
        for start in range(0, keys.shape[2], step):
            part = keys[:, :, start : start + step].to(query.dtype)
            scores = (flat @ part.mT).view(*query.shape[:-1], -1)
            if (bias := self._search_bias(rows, slice(start, start + part.shape[2]), keys.shape[1])) is not None:
                scores += bias.to(keys.device)
            top, index = _top(scores, min(count, part.shape[2]))
            if best is None or columns is None:
                best = top
                columns = index
            else:
                best, kept = _top(torch.cat([best, top], dim=-1), min(count, start + part.shape[2]))
                columns = torch.cat([columns, index + start], dim=-1).gather(-1, kept)
        assert columns is not None
        return columns

    def _search_bias(self, rows: slice, columns: slice, kv_heads: int) -> Tensor | None:
        """`None` where it is all zero. That finding, and a decoding step's small bias, serve all layers."""
        if (key := (rows.start, columns.start)) in self._search_biases:
            return self._search_biases[key]
        bias = self._bias(self._key_position[..., columns], rows, kv_heads)
        if self._start.shape[3] == 1:
            self._search_biases[key] = bias
        elif true_without_sync(~bias.any()):
            self._search_biases[key] = None
        return bias

    def _bias(self, position: Tensor, rows: slice, kv_heads: int) -> Tensor:
        """What is added to the scores of keys at these row positions."""
        start, stop = (bound[:, :, :, rows].to(position.device) for bound in (self._start, self._stop))
        bias = self._encoding.log_decay.new_zeros((), device=position.device)
        size = self._encoding.block_size
        if not self._encoding.rotates:
            bias = self._encoding.alibi_bias(2 * size - 1 - position % size, heads=(kv_heads, -1))
        return torch.where((position >= start) & (position < stop), bias, _HIDDEN)


def look_back(
    search: LookBack | None, cache: Any, query: Tensor, key: Tensor, value: Tensor, dropout: float
) -> Fetched | None:
    """Archive a layer's new keys, and fetch the dropped ones if this pass has a search. `key` is rotated."""
    if cache and cache.archive:
        key, value = cache.archive.update(key, value)
    if search is None:
        return None
    with without_autocast(query):
        return search.fetch(query, key, value, dropout)


def _top(scores: Tensor, count: int, group: int = 32) -> tuple[Tensor, Tensor]:
    """`topk`, but faster: the best scores lie in the groups with the best maxima, and maxima are cheap."""
    seq_len = scores.shape[-1]
    if seq_len < 4 * count * group:
        return scores.topk(count, sorted=False)
    stride = seq_len // group
    # A group is every `stride`-th score, which makes the maxima a few vectorised passes.
    groups = scores[..., : stride * group].unflatten(-1, (group, stride)).amax(dim=-2).topk(count, sorted=False).indices
    members = (groups[..., None] + stride * torch.arange(group, device=scores.device)).flatten(-2)
    rest = torch.arange(stride * group, seq_len, device=scores.device).expand(*scores.shape[:-1], -1)
    candidates = torch.cat([members, rest], dim=-1)
    top, index = scores.gather(-1, candidates).topk(count, sorted=False)
    return top, candidates.gather(-1, index)


def looking_back(tokens: Positions, outputs: int | Tensor, block_size: int) -> Tensor:
    """The tokens whose outputs are used, and the block of real tokens before the first of them; if keys are dropped."""
    is_output = torch.zeros(tokens.column.shape, dtype=torch.bool, device=tokens.column.device)
    index = torch.arange(is_output.numel(), device=is_output.device).view(*is_output.shape, 1)
    is_output.view(-1)[slice_logits_to_keep(index, outputs).flatten()] = True
    is_earlier = tokens.is_real & (is_output.cumsum(1) == 0)
    is_recent = is_earlier & (is_earlier.sum(1, keepdim=True) - is_earlier.cumsum(1) < block_size)
    return tokens.is_real & (is_output | is_recent) & (tokens.position >= 2 * block_size)
