"""Choosing the layout and the attention kernel of each layer. All built-in choices give the same result."""

import re
from collections.abc import Iterator, Sequence

import torch

from .alibi import alibi_slopes
from .attention_kernels import eager_attention_forward
from .compat import AttentionInterface, is_exporting
from .configuration_xpos import XPosConfig
from .global_attention import GlobalLayout
from .layouts import LayerTokens, Layout, Scoring, SingleQuery
from .lookback import KeySearch, LookBackLayout
from .planning import Plan, is_wide, last_global_layer
from .retention import RetentionLayout
from .sequences import BlockByBlock, Sequences, prefers_no_mask
from .storage import Storage
from .syncing import true_without_sync
from .tiles import Tiled, Tiling, WholeRows
from .varlen import Varlen
from .varlen_kernel import can_trust_varlen, require_varlen
from .xpos import XPosEmbedding

BUILT_IN = ("xpos_blockwise", "sdpa", "eager", "xpos_varlen")
_TAKES_NO_4D_MASK = re.compile(r"flash_attention_\d|flex_attention|paged\|.*|.*/.*")


def attention_implementation(config: XPosConfig, asked: str | None) -> str:
    """Validate the `attn_implementation` that was `asked` for, and return its name, or that of the default."""
    name = asked or config.attention_function or ("eager" if config.output_attentions else "xpos_blockwise")
    if name not in BUILT_IN and (name not in AttentionInterface() or _TAKES_NO_4D_MASK.fullmatch(name)):
        raise ValueError(
            f"attn_implementation must be one of {', '.join(BUILT_IN)}, or a function of your own that is registered "
            f"with AttentionInterface; got {name!r}. A checkpoint that was saved with such a function needs it "
            "registered before loading. If the function's file was saved in the checkpoint, trust_remote_code=True "
            "registers it."
        )
    if name in BUILT_IN and config.attention_function not in (None, name):
        raise ValueError(
            f"This model was saved with the attention function {config.attention_function!r}, which {name!r} would "
            "replace. Leave attn_implementation out; or, to drop that function, pass attention_function=None."
        )
    if name not in BUILT_IN and config.lookback_keys:
        raise ValueError(
            f"Look-back computes its own attention scores, so it cannot use the attention function {name!r}. Pass "
            "lookback_keys=0."
        )
    if name == "xpos_varlen" and (
        config.position_embedding_type == "alibi" or not config.blockwise or config.attention_dropout
    ):
        raise ValueError(
            "attn_implementation='xpos_varlen' has no ALiBi, full attention (blockwise=False) or attention dropout, "
            "and this model uses one of them. Leave attn_implementation out."
        )
    return name


def layouts_for(
    plan: Plan,
    config: XPosConfig,
    xpos: XPosEmbedding,
    heads: range,
    caches: Sequence[Storage | None],
    output_attentions: bool,
) -> Iterator[Layout | RetentionLayout]:
    """Yield the layout of each layer in turn. `heads` are the attention heads that this process computes."""
    chunk = plan.chunk
    kinds = config.layer_kinds
    name = attention_implementation(config, config._attn_implementation)
    looks_back = bool(config.lookback_keys) and chunk.looks_far is not None
    looks_back = looks_back and not true_without_sync(~chunk.looks_far.any())  # type: ignore[union-attr]
    function = None if name in BUILT_IN else AttentionInterface()[name]
    # Fused kernels hide the weights, and also the softmax's denominator, which look-back needs.
    if function is None and (name == "eager" or output_attentions or (looks_back and not plan.is_decoding_step)):
        function = eager_attention_forward
    may_use_varlen = function is None and not plan.is_decoding_step
    kernel = xpos.states_dtype, len(heads), function, output_attentions
    scoring = Scoring(xpos, None, xpos.scaling, *kernel)
    if config.position_embedding_type == "alibi":
        slopes = alibi_slopes(heads, config.num_attention_heads, xpos.log_decay)
        scoring = Scoring(None, slopes, config.head_dim**-0.5, *kernel)
    search = KeySearch(plan, scoring, config.lookback_keys) if looks_back else None

    shared: dict[str, Layout | RetentionLayout] = {}
    for index, kind in enumerate(kinds):
        if chunk.needed and chunk.needed[index - 1 : index + 1] != chunk.needed[index : index + 2]:
            shared = {}  # This layer has fewer tokens than the one below.
        if kind == "retention" and kind not in shared:
            shared[kind] = RetentionLayout(chunk.tokens, plan.before.last, xpos, heads)
        elif kind == "global" and kind not in shared:
            size = config.global_head_dim
            head_count = len(heads) * config.head_dim // size
            plain = Scoring(None, None, size**-0.5, xpos.states_dtype, head_count, function, output_attentions)
            varlen = may_use_varlen and _uses_varlen(name, config, xpos, size)
            is_last = index == last_global_layer(kinds)
            shared[kind] = GlobalLayout(plan, index, is_last, plain, varlen, config.global_key_shift)
        elif kind not in shared:
            varlen = may_use_varlen and _uses_varlen(name, config, xpos, config.head_dim)
            shared[kind] = choose_layout(LayerTokens.of(plan, index), scoring, plan, varlen)
        layout = shared[kind]
        yield LookBackLayout(layout, search, caches[index]) if search and isinstance(layout, Layout) else layout


def _uses_varlen(name: str, config: XPosConfig, xpos: XPosEmbedding, head_dim: int) -> bool:
    """Whether to use PyTorch's variable-length FlashAttention kernel.

    The default implementation uses it where it passes a self-check, `xpos_varlen` requires it, and `sdpa` avoids it.
    """
    states = xpos.log_decay.device, xpos.states_dtype, head_dim
    if name == "xpos_varlen":
        require_varlen(*states)
        return True
    if name == "sdpa" or config.attention_dropout or is_exporting():
        return False
    return can_trust_varlen(*states, config.num_key_value_heads != config.num_attention_heads)


def choose_layout(tokens: LayerTokens, scoring: Scoring, plan: Plan, varlen: bool = False) -> Layout:
    """The fastest layout that fits a blockwise layer's tokens. It waits for the device at most once."""
    chunk = plan.chunk
    size = tokens.rule.size
    compiling = torch.compiler.is_compiling()
    is_fused = scoring.function is None
    if plan.is_decoding_step and chunk.needed is None and tokens.rule.blockwise and is_fused and not is_exporting():
        return SingleQuery(tokens, scoring, chunk.padded)

    # An exported graph has to serve every length.
    is_short = not is_exporting() and not plan.before.slots.seq_len
    is_short = is_short and tokens.queries.seq_len == chunk.tokens.seq_len <= 2 * size
    varlen = varlen and scoring.xpos is not None and tokens.rule.blockwise
    if is_short and chunk.starts_at_0 and (not chunk.padded or (compiling and not varlen)):
        return WholeRows(tokens, scoring, plan, causal=not chunk.padded, alike=not chunk.padded)
    if varlen:
        return Varlen(tokens, scoring, plan)
    if is_fused and scoring.xpos and not compiling and is_wide(size) and prefers_no_mask(tokens):
        found = Sequences.of(tokens, joins_first_blocks=False)
        if count := plan.sync.to_host(found.is_last.sum())[0]:
            return BlockByBlock(tokens, scoring, plan, found, count)
    tiling = Tiling.of(tokens)
    if not is_short or compiling:
        return Tiled(tokens, scoring, plan, tiling, *plan.sync.to_host(tiling.is_first.sum()))
    position = chunk.tokens.position
    facts = position < 2 * size, chunk.tokens.is_real & (chunk.tokens.document_start == 0), position == position[0]
    count, fits, causal, alike = plan.sync.to_host(tiling.is_first.sum(), *(fact.all() for fact in facts))
    if fits:
        return WholeRows(tokens, scoring, plan, bool(causal), bool(alike))
    return Tiled(tokens, scoring, plan, tiling, count)
