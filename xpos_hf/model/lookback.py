"""Look-back: each query also attends to its k best-scoring keys from before its two blocks.

Those keys are called dropped, since blockwise attention alone would discard them. Below, B is the block size, and n is
a key's position.

A dropped key stays as it was cached, at position n mod B, and the query is placed at 2B - 1. So the distance is at
least B, which heads that want neighbours ignore, and below 2B, which training has seen. The idea is close to
LM-Infinite (arXiv 2308.16137), InfLLM (arXiv 2402.04617) and Dual Chunk Attention (arXiv 2402.17463).
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from .alibi import alibi_bias
from .attention_kernels import Attended, cast, weighted_sum, without_autocast
from .layouts import Layout, Scoring
from .planning import Plan
from .positions import Positions
from .storage import Storage
from .syncing import is_free_to_read, true_without_sync
from .xpos import QUERY, apply_factors

# Limits on the number of scores, queries and keys that the search handles at a time, which bound its memory.
SCORES_AT_ONCE = 2**21
QUERIES_AT_ONCE = 128
KEYS_AT_ONCE = 2**16

# The score of a key that may not be fetched. It is finite, so that a query with no dropped key gets no NaN.
_HIDDEN = -1e30


class Fetched(NamedTuple):
    """The result of attention over the fetched keys alone. Each field is `[batch, seq, heads, ...]`."""

    log_sum: Tensor  # The log of the softmax's denominator.
    output: Tensor
    weights: Tensor
    columns: Tensor  # The token indices of the fetched keys.


class LookBackLayout(Layout):
    """Wraps a layer's layout, and joins its keys and the fetched ones in one softmax. Queries arrive without xPos."""

    def __init__(self, inner: Layout, search: "KeySearch", cache: Storage | None) -> None:
        super().__init__(inner.tokens, inner.scoring)
        self.key_factors = inner.key_factors
        self._inner = inner
        self._search = search
        self._archive = cache and cache.archive

    def compute(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, dropout: float, **kwargs: object
    ) -> Attended:
        all_keys, all_values = self._archive.tensors if self._archive else (key, value)
        with without_autocast(query):
            fetched = self._search.fetch(query, all_keys, all_values, dropout)

        def attend(scores: Tensor, value: Tensor, keys: Positions) -> Tensor:
            """The output, or the weights if they are wanted, with the log of the denominator as one more feature."""
            weights = scores.softmax(dim=-1)
            if scores.requires_grad:
                log_sum = scores.logsumexp(dim=-1, keepdim=True)
            else:  # The same, without a second round of exponentials.
                log_sum = scores.amax(dim=-1, keepdim=True) - weights.amax(dim=-1, keepdim=True).log()
            weights = cast(nn.functional.dropout(weights, dropout) if dropout else weights, value.dtype)
            if self.scoring.output_attentions:
                return torch.cat([keys.by_column(weights, all_keys.shape[2]), log_sum], dim=-1)
            return torch.cat([weighted_sum(weights, value), log_sum], dim=-1)

        near = self._inner.map_scores(attend, apply_factors(query, self._inner.query_factors), key, value)
        share = torch.sigmoid(fetched.log_sum - near[..., -1:])
        if not self.scoring.output_attentions:
            return cast(torch.lerp(near[..., :-1], fetched.output, share), value.dtype), None
        weights = (near[..., :-1] * (1 - share)).scatter_add(-1, fetched.columns, fetched.weights * share)
        weights = weights.to(value.dtype).transpose(1, 2)
        return weighted_sum(weights, all_values).transpose(1, 2), weights


class KeySearch:
    """One pass's search for each query's `count` best dropped keys, which all attention layers share."""

    def __init__(self, plan: Plan, scoring: Scoring, count: int) -> None:
        tokens, looks_back, history = plan.chunk.tokens, plan.chunk.looks_far, plan.after
        assert looks_back is not None and history.archive is not None
        rule = history.rule
        self._scoring = scoring
        self._dtype = torch.promote_types(scoring.dtype, torch.float32)
        self._block_size = rule.size
        self._count = count
        # The first queries have nothing to fetch. In training, leaving them out is not worth waiting for the device.
        may_ask = tokens.seq_len > 1 and (is_free_to_read(looks_back) or not torch.is_grad_enabled())
        self._skipped = int(looks_back.any(dim=0).int().argmax()) if may_ask else 0
        position = tokens.position.new_full((1, 1), 2 * rule.size - 1)
        self._factors = scoring.xpos.factors(position, QUERY) if scoring.xpos else None
        self._key_position = history.archive[:, None, None, None, :]
        # Each query's dropped keys are those from the start of its document to the start of its window.
        bounds = tokens.document_start, rule.window_start(tokens) * looks_back
        self._start, self._stop = (bound[:, None, None, self._skipped :, None] for bound in bounds)
        self._search_biases: dict[tuple[int, int], Tensor | None] = {}

    def fetch(self, query: Tensor, keys: Tensor, values: Tensor, dropout: float) -> Fetched:
        """`query` is `[batch, heads, seq, head_dim]`, before xPos. The keys and values are those of all tokens."""
        query = apply_factors(query[:, :, self._skipped :], self._factors).to(self._dtype)
        query = (query * self._scoring.scaling).unflatten(1, (keys.shape[1], -1))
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
            weights = scores.softmax(dim=-1)
            weights = nn.functional.dropout(weights, dropout) if dropout else weights
            output = (weights[..., None, :] @ value).squeeze(-2)
            results.append((scores.logsumexp(dim=-1, keepdim=True), output, weights, columns))

        def whole(parts: tuple[Tensor, ...], padding: float = 0) -> Tensor:
            joined = (parts[0] if len(parts) == 1 else torch.cat(parts, dim=3)).flatten(1, 2).transpose(1, 2)
            return nn.functional.pad(joined, (0, 0, 0, 0, self._skipped, 0), value=padding) if self._skipped else joined

        log_sums, outputs, all_weights, all_columns = zip(*results, strict=True)
        return Fetched(whole(log_sums, _HIDDEN), whole(outputs), whole(all_weights), whole(all_columns))

    @torch.no_grad()
    def _search(self, query: Tensor, keys: Tensor, rows: slice, count: int) -> Tensor:
        """The token indices of each query's `count` best dropped keys. If it has fewer, hidden keys fill the rest."""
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
        """The bias for one piece of the search, or `None` if it is known to be all zero.

        That finding, and the small bias of a decoding step, are kept for the other layers.
        """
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
        bias = position.new_zeros((), dtype=self._dtype)
        if (slopes := self._scoring.alibi_slopes) is not None:
            bias = alibi_bias(slopes.view(kv_heads, -1), 2 * self._block_size - 1 - position % self._block_size)
        return torch.where((position >= start) & (position < stop), bias, _HIDDEN)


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
