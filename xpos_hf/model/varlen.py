"""The layout for recent NVIDIA GPUs in 16-bit dtypes, which uses PyTorch's variable-length FlashAttention.

It needs no mask, since the `Sequences` of all rows of the batch are laid end to end.

The causal rule of `torch.nn.attention.varlen` is aligned to a sequence's end, so it hides exactly the later keys.
"""

import torch
from torch import Tensor, nn

from .attention_kernels import Attended, cast, pick, sdpa
from .layouts import LayerTokens, Layout, Scoring
from .planning import Plan
from .sequences import Sequences
from .tiles import true_indices
from .varlen_kernel import varlen_attention
from .xpos import KEY, QUERY, apply_factors


class Varlen(Layout):
    def __init__(self, tokens: LayerTokens, scoring: Scoring, plan: Plan) -> None:
        super().__init__(tokens, scoring)
        size = tokens.rule.size
        is_cached = plan.after.slots.seq_len > 0
        sequences = Sequences.of(tokens, joins_first_blocks=True)
        queries, query_order, keys, key_order, block, first_sink, first_key, own_key, sinks, is_last = sequences
        origin = block * size
        is_real = queries.is_real
        key_counts = (sinks + own_key + 1 - first_key) * is_last
        count, query_count, key_count = plan.sync.to_host(is_last.sum(), is_real.sum(), key_counts.sum())

        last = true_indices(is_last, count)
        query_ends, key_ends = (each.flatten().cumsum(0)[last] for each in (is_real, key_counts))
        self._query_bounds, self._key_bounds = (nn.functional.pad(x, (1, 0)).int() for x in (query_ends, key_ends))
        index = torch.arange(len(is_real), device=last.device)[:, None] * queries.seq_len + query_order
        self._query_index: Tensor | None = index.flatten()[true_indices(is_real, query_count)]

        # For each key of each sequence: its sequence's last query, and its own place among the sorted keys.
        numbers = torch.arange(key_count, device=last.device)
        sequence = torch.searchsorted(key_ends, numbers, right=True)
        last = last[sequence]
        rank = numbers - self._key_bounds[sequence]
        sinks, first_sink, first_key, origin = (each.flatten()[last] for each in (sinks, first_sink, first_key, origin))
        row = last // queries.seq_len
        column = torch.where(rank < sinks, first_sink + rank, first_key + rank - sinks)
        self._key_index: Tensor | None = row * keys.seq_len + key_order[row, column]

        position = tokens.inputs.position.clamp(min=0)
        self.query_factors = self.factors(position - (position // size).clamp(min=1) * size, QUERY)
        position = keys.position[row, column]
        offset = torch.where(position < origin, -size, 0)
        self.key_factors = self.factors(tokens.inputs.position % size, KEY) if is_cached else None
        self._back = self.factors(offset if is_cached else offset + position % size, KEY)

        # In training, the sequences mostly are whole documents, and then nothing is copied.
        self._is_empty = not torch.compiler.is_compiling() and count == 0
        if not torch.compiler.is_compiling() and query_count == is_real.numel():
            self._query_index = None
            self._key_index = None if key_count == query_count == keys.column.numel() else self._key_index
        # With one sequence in each row, SDPA needs no mask either, and may have a faster kernel.
        self._is_causal = self._key_index is None and count == len(is_real)

    def compute(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, dropout: float, **kwargs: object
    ) -> Attended:
        rule, _, _, all_queries, all_keys = self.tokens
        scaling = self.scoring.scaling
        if self._is_causal:
            key = apply_factors(key, self._back and tuple(x.view(len(key), 1, -1, key.shape[3]) for x in self._back))
            return sdpa(query, key, value, None, scaling, dropout).transpose(1, 2), None
        dtype = query.dtype  # Upcast norms can leave it in fp32, which the kernel does not take.
        query, key, value = (cast(states, self.scoring.dtype).transpose(1, 2) for states in (query, key, value))
        if self._is_empty:
            return cast(query * 0, dtype), None
        queries = pick(query, self._query_index).flatten(0, -3)
        key, value = (pick(states, self._key_index).flatten(0, -3) for states in (key, value))
        bounds = self._query_bounds, self._key_bounds
        longest = min(2 * rule.size, all_queries.seq_len), min(rule.max_keys, all_keys.seq_len)
        output = varlen_attention(queries, apply_factors(key, self._back), value, bounds, longest, scaling)
        if self._query_index is not None:
            blank = output.new_zeros(query.shape[0] * query.shape[1], *query.shape[2:])
            output = blank.index_copy(0, self._query_index.to(query.device), output)
        return cast(output.view(query.shape), dtype), None
