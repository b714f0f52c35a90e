"""Layouts, which take the place of Llama's attention mask and position embeddings.

A layout arranges one layer's queries and keys for an attention kernel, and holds their xPos factors and mask.
`layout_choice.py` picks one for each pass through the layers, and layers with the same tokens share it. This file has
the base class and the layout of a decoding step. `tiles.py` has the layouts for training and prefill, and for any pass
with eager attention or a custom attention function.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .alibi import alibi_bias
from .attention_kernels import Attended, AttentionFunction, beside, cast, precise_scores, without_autocast
from .planning import Plan
from .positions import BlockRule, Positions, Selection
from .syncing import true_without_sync
from .xpos import KEY, QUERY, Factors, XPosEmbedding

# A function that takes the scores, `[tiles, heads, queries, keys]`, the values and the keys' positions, and returns
# `[tiles, heads, queries, n]`. `tiles.py` explains tiles.
ScoreFunction = Callable[[Tensor, Tensor, Positions], Tensor]


class LayerTokens(NamedTuple):
    """The tokens of one attention layer. Each of the `queries` sees those `keys` that the `rule` allows."""

    rule: BlockRule
    inputs: Positions
    used: Selection  # The inputs whose outputs a later layer, or the caller, needs. Only these are `queries`.
    queries: Positions
    keys: Positions  # The cached ones and the inputs', in the order that the layer's cache returns them.

    @classmethod
    def of(cls, plan: Plan, layer: int) -> "LayerTokens":
        inputs = plan.chunk.tokens.map(plan.chunk.entering(layer).select)
        used = plan.chunk.entering(layer + 1)
        return cls(plan.before.rule, inputs, used, inputs.map(used.select), plan.keys or inputs)


class Scoring(NamedTuple):
    """How a layer scores a query against a key."""

    xpos: XPosEmbedding | None  # None for ALiBi and in a global layer.
    alibi_slopes: Tensor | None
    scaling: float
    dtype: torch.dtype  # The dtype of the queries and keys.
    num_heads: int
    function: AttentionFunction | None = None  # Eager attention or the user's function; None for the fused kernels.
    output_attentions: bool = False


class Layout:
    """The base class of layouts. `XPosAttention` applies a layout's factors, and then calls its `attend`.

    This is a plain class, since FSDP would round the tensors in a dataclass or a tuple to the weights' dtype.

    Attributes:
        query_factors, key_factors: The xPos factors of the layer's input tokens, for `apply_factors`. A key's are
            for its position in its own block, so that it can be cached as it is.
        used: The input tokens whose outputs matter. `attend` returns zeros for the others.
    """

    query_factors: Factors = None
    key_factors: Factors = None
    weights: Tensor | None = None  # With `output_attentions`, the attention weights of the last `attend` call.

    def __init__(self, tokens: LayerTokens, scoring: Scoring) -> None:
        self.tokens = tokens
        self.scoring = scoring
        self.used = tokens.used

    def attend(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, dropout: float = 0.0, **kwargs: object
    ) -> Attended:
        """Attention of `[batch, heads, seq, head_dim]`, after xPos. `kwargs` go to the user's attention function."""
        output, weights = self.compute(module, self.used.select(query, dim=2), key, value, dropout, **kwargs)
        if weights is not None:
            self.weights = weights
        return self.used.spread(output, query.shape[2]), weights

    def compute(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, dropout: float, **kwargs: object
    ) -> Attended:
        """Compute attention for only the queries that are used. Subclasses implement this, and `attend` calls it."""
        raise NotImplementedError

    def map_scores(self, function: ScoreFunction, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Apply `function` to the scores instead of the softmax and weighted sum. Returns `[batch, seq, heads, n]`."""
        raise NotImplementedError

    def factors(self, position: Tensor, sign: int) -> Factors:
        return None if self.scoring.xpos is None else self.scoring.xpos.factors(position, sign)

    def visible(self, queries: Positions, keys: Positions, padded: bool = True) -> Tensor:
        visible = self.tokens.rule.visible(queries, keys)
        if padded:  # A query that sees no key would give NaN.
            visible[..., 0] |= ~queries.is_real
        return visible

    def mask(self, queries: Positions, keys: Positions, blocks_back: Tensor | None, dtype: torch.dtype) -> Tensor:
        """The additive mask, which includes ALiBi's bias: `[tiles, 1 or heads, queries, keys]`."""
        visible = self.visible(queries, keys)
        bias = torch.zeros((), dtype=dtype, device=visible.device)
        if self.scoring.alibi_slopes is not None:
            query_position = queries.position
            key_position = keys.position
            if blocks_back is not None:
                size = self.tokens.rule.size
                query_position = query_position % size
                key_position = key_position % size - blocks_back * size
            distance = query_position[:, None, :, None] - key_position[:, None, None, :]
            bias = alibi_bias(self.scoring.alibi_slopes, distance).to(dtype)
        return torch.where(visible[:, None], bias, -torch.inf)


class SingleQuery(Layout):
    """A decoding step: one new token in each row, which attends to the cache.

    Each cached key has the xPos factor of its position in its own block, n mod B, and is never touched again. Instead,
    the query gets two factors: that of m mod B for the keys of its own block, and that of B + m mod B for the previous
    block and the sinks. Every key is scored against both versions, and the mask hides the wrong score.
    """

    def __init__(self, tokens: LayerTokens, scoring: Scoring, padded: bool) -> None:
        super().__init__(tokens, scoring)
        rule, _, _, query, keys = tokens
        precise = torch.promote_types(scoring.dtype, torch.float32)
        position = query.position % rule.size
        is_earlier = keys.position < query.position - position  # Other documents' keys are hidden anyway.
        self.key_factors = self.factors(position, KEY)
        if scoring.xpos is None:  # ALiBi is all in the mask, and a global layer has no positions.
            self._mask = self.mask(query, keys, is_earlier, precise).expand(-1, scoring.num_heads, -1, -1).contiguous()
            return
        shown = self.visible(query, keys, padded)
        is_short = not torch.compiler.is_compiling() and keys.seq_len <= rule.size
        if not (is_short and true_without_sync(~is_earlier.any())):  # The first block needs only one version.
            position = torch.cat([position, position + rule.size], dim=1)
            shown = shown & torch.stack([~is_earlier, is_earlier], dim=1)
        self.query_factors = self.factors(position, QUERY)
        shape = shown.shape[0], scoring.num_heads, *shown.shape[1:]  # [batch, heads, versions, keys]
        self._mask = shown.new_full(shape, -torch.inf, dtype=precise).masked_fill_(shown.unsqueeze(1), 0)

    def scores(self, query: Tensor, key: Tensor) -> Tensor:
        """The masked scores, `[batch * kv_heads, heads per kv_head, keys]`.

        Query heads that share keys become the rows of one matrix.
        """
        batch, _, versions, slots = self._mask.shape
        groups = batch * key.shape[1]
        scores = self.add_scores(beside(query, self._mask).view(groups, -1, slots), query, key)
        # The mask leaves at most one of a key's two scores above -inf, and the maximum picks that one.
        return scores if versions == 1 else scores.view(groups, -1, versions, slots).amax(dim=2)

    def add_scores(self, mask: Tensor, query: Tensor, key: Tensor) -> Tensor:
        key = key.flatten(0, 1)
        with without_autocast(query):
            return precise_scores(query.reshape(key.shape[0], -1, key.shape[2]), key, mask, self.scoring.scaling)

    def compute(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, dropout: float, **kwargs: object
    ) -> Attended:
        weights = self.scores(query, key).softmax(dim=-1)
        weights = cast(nn.functional.dropout(weights, dropout) if dropout else weights, value.dtype)
        return torch.bmm(weights, value.flatten(0, 1)).view(query.shape[0], 1, query.shape[1], -1), None

    def map_scores(self, function: ScoreFunction, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return function(self.scores(query, key).view(*query.shape[:2], 1, -1), value, self.tokens.keys).transpose(1, 2)
