"""xPos and blockwise causal attention as functions on plain tensors, for use in any PyTorch model.

These functions run the same code as the attention layers of `XPosModel`. docs/functional.md has a complete example.
"""

import math
from functools import lru_cache

import torch
from torch import Tensor, nn

from .model.compat import is_exporting
from .model.configuration_xpos import XPosConfig
from .model.layout_choice import choose_layout
from .model.layouts import LayerTokens, Scoring
from .model.planning import plan_passes
from .model.positions import BlockRule
from .model.varlen_kernel import can_trust_varlen
from .model.xpos import KEY, QUERY, XPosEmbedding, apply_factors, as_factors, log_decay_per_token

_NO_MODULE = nn.Identity()  # Stands in for the attention layer, which only a custom attention function would read.


def xpos_scale(dim: int, gamma: float = 0.4) -> Tensor:
    """Return the xPos decay factor ζ of each pair of dimensions in an attention head.

    xPos rotates each pair of dimensions, as rotary position embeddings (RoPE) do. It also multiplies the contribution
    of pair i to an attention score by ζ_i for every `scale_base` tokens between the query and the key, where ζ_i =
    (2i/dim + gamma) / (1 + gamma).

    Args:
        dim: The size of an attention head. It must be even.
        gamma: The γ of the formula, above 0. A smaller value gives a stronger decay.

    Returns:
        A tensor of shape `[dim / 2]` in the default dtype, with values between 0 and 1. The first pair rotates fastest
        and decays most.

    Example:
        >>> from xpos_hf import xpos_scale
        >>> [round(zeta, 3) for zeta in xpos_scale(8).tolist()]
        [0.286, 0.464, 0.643, 0.821]
    """
    return log_decay_per_token(_config(dim, 1, 1, gamma, 10000.0)).exp().to(torch.get_default_dtype())


def apply_xpos(
    query: Tensor,
    key: Tensor,
    positions: Tensor | None = None,
    *,
    scale_base: float = 512,
    gamma: float = 0.4,
    theta: float = 10000.0,
    interleaved: bool = False,
) -> tuple[Tensor, Tensor]:
    """Apply xPos position embeddings to queries and keys, for use with any causal attention kernel.

    Call this where you would apply rotary position embeddings (RoPE). It rotates the queries and keys as RoPE does, and
    scales them so that their dot products decay with distance.

    Positions are measured from the middle of each sequence's range of positions. The span from the first position to
    the last therefore matters, but their absolute size does not. It also means that keys from different calls cannot be
    mixed: cache the keys as they were before this call, and pass all of them each time.

    Args:
        query: The queries, `[batch, heads, queries, head_dim]`. If there are fewer queries than keys, as in a decoding
            step, the queries take the last positions.
        key: The keys, `[batch, kv_heads, seq, head_dim]`. `head_dim` must be even.
        positions: The integer positions of the keys, `[seq]` or `[batch, seq]`. The default is 0, 1, 2 and so on.
        scale_base: The distance, in tokens, over which each pair of dimensions decays by its factor (see `xpos_scale`).
        gamma: The γ of the decay factors, above 0. A smaller value gives a stronger decay.
        theta: The base of the rotation frequencies, which Llama calls `rope_theta`.
        interleaved: Whether neighbouring dimensions form a pair, as in torchscale. By default, dimension i is paired
            with dimension i + head_dim/2, as in Llama.

    Returns:
        A tuple of the transformed queries and keys, with the shapes and dtypes of the inputs.

    Raises:
        ValueError: If the span of the positions could overflow the dtype. With the default settings, the limit is 4,532
            tokens in fp16, and about 36,000 in bf16 and fp32. `blockwise_attention` has no such limit.

    Example:
        >>> import torch
        >>> from xpos_hf import apply_xpos
        >>> query, key, value = torch.randn(3, 1, 4, 100, 16)
        >>> query, key = apply_xpos(query, key)
        >>> torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True).shape
        torch.Size([1, 4, 100, 16])
    """
    _check_shapes(query, key)
    batch_size, _, seq_len, head_dim = key.shape
    positions = torch.arange(seq_len) if positions is None else positions
    if positions.is_floating_point() or positions.shape not in ((seq_len,), (1, seq_len), (batch_size, seq_len)):
        raise ValueError(
            f"positions must be integers of the shape {(batch_size, seq_len)} or {(seq_len,)}; got {positions.dtype} "
            f"of the shape {tuple(positions.shape)}."
        )
    xpos = _embedding(head_dim, 1, scale_base, gamma, theta, key.device, key.dtype)
    first, last = torch.atleast_2d(positions).long().aminmax(dim=1, keepdim=True)
    span = int((last - first).max())
    # As in the model, the xPos factors may use half of the dtype's exponent range. The rest is left for the data.
    if span > (longest := int(scale_base * math.log(torch.finfo(key.dtype).max) / math.log1p(1 / gamma))):
        raise ValueError(
            f"Positions that are {span:,} tokens apart would overflow {key.dtype}, which allows a span of {longest:,} "
            f"tokens at scale_base={scale_base}. Increase scale_base, or use blockwise_attention."
        )
    offset = (positions - (first + last) // 2).to(key.device)

    def rotated(states: Tensor, role: int) -> Tensor:
        factors = as_factors(xpos.compute(offset[:, seq_len - states.shape[2] :], role))
        states = apply_factors(_in_halves(states, interleaved), factors)
        return states.unflatten(-1, (2, -1)).mT.flatten(-2) if interleaved else states

    return rotated(query, QUERY), rotated(key, KEY)


def blockwise_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    block_size: int,
    *,
    scale_base: float | None = None,
    gamma: float = 0.4,
    theta: float = 10000.0,
    interleaved: bool = False,
) -> Tensor:
    """Compute blockwise causal attention with xPos position embeddings.

    The sequence is divided into blocks of `block_size` tokens. Each query attends to its own block, up to and including
    its own position, and to the whole block before. Time and memory are linear in the sequence length, nothing
    overflows at any length, and gradients flow to all three inputs.

    This function applies xPos itself, so pass queries and keys that have no position embeddings yet.

    Args:
        query: The queries, `[batch, heads, seq, head_dim]`. `head_dim` must be even.
        key: The keys, `[batch, kv_heads, seq, head_dim]`. For grouped-query attention, `kv_heads` may be any divisor of
            `heads`.
        value: The values, `[batch, kv_heads, seq, head_dim]`.
        block_size: The number of tokens in a block. Use half the length of your training sequences, so that longer
            inputs bring no distance that training has not seen.
        scale_base: The distance, in tokens, over which each pair of dimensions decays by its factor (see `xpos_scale`).
            The default is `block_size`.
        gamma: The γ of the decay factors, above 0. A smaller value gives a stronger decay.
        theta: The base of the rotation frequencies, which Llama calls `rope_theta`.
        interleaved: Whether neighbouring dimensions form a pair, as in torchscale. By default, dimension i is paired
            with dimension i + head_dim/2, as in Llama.

    Returns:
        The attention output, `[batch, heads, seq, head_dim]`.

    Example:
        >>> import torch
        >>> from xpos_hf import blockwise_attention
        >>> query, key, value = torch.randn(3, 1, 4, 1000, 16)
        >>> blockwise_attention(query, key, value, block_size=64).shape
        torch.Size([1, 4, 1000, 16])
    """
    _check_shapes(query, key)
    batch_size, heads, seq_len, head_dim = query.shape
    if key.shape[2] != seq_len or value.shape[:3] != key.shape[:3] or heads % key.shape[1]:
        raise ValueError(
            "Each query needs one key and one value: all three tensors must have the same batch size and sequence "
            "length, and key and value the same number of heads, which must divide the number of query heads; got "
            f"the shapes {tuple(query.shape)}, {tuple(key.shape)} and {tuple(value.shape)}."
        )
    settings = head_dim, block_size, block_size if scale_base is None else scale_base, gamma, theta
    config = _config(*settings)
    rows = torch.empty(batch_size, seq_len, 0, device=query.device)
    [plan] = plan_passes(config, rows, BlockRule.from_config(config))
    xpos = _embedding(*settings, query.device, query.dtype)
    varlen = value.shape == key.shape and can_trust_varlen(query.device, query.dtype, head_dim, heads != key.shape[1])
    scoring = Scoring(xpos, None, xpos.scaling, query.dtype, heads)
    layout = choose_layout(LayerTokens.of(plan, 0), scoring, plan, varlen and not is_exporting())
    query = apply_factors(_in_halves(query, interleaved), layout.query_factors)
    key = apply_factors(_in_halves(key, interleaved), layout.key_factors)
    return layout.attend(_NO_MODULE, query, key, value)[0].transpose(1, 2)


def _check_shapes(query: Tensor, key: Tensor) -> None:
    is_alike = query.ndim == key.ndim == 4 and query.shape[::3] == key.shape[::3]
    if not is_alike or not 0 < query.shape[2] <= key.shape[2]:
        shapes = f"{tuple(query.shape)} and {tuple(key.shape)}"
        raise ValueError(
            "query and key must be [batch, heads, seq, head_dim], with the same batch size and head_dim, at least one "
            f"query, and no more queries than keys; got the shapes {shapes}."
        )


def _in_halves(states: Tensor, interleaved: bool) -> Tensor:
    return states.unflatten(-1, (-1, 2)).mT.flatten(-2) if interleaved else states


@lru_cache(maxsize=32)
def _config(head_dim: int, block_size: int, scale_base: float, gamma: float, theta: float) -> XPosConfig:
    """Build a config that holds these settings. Its constructor validates them."""
    return XPosConfig(
        head_dim=head_dim,
        attention_block_size=block_size,
        xpos_scale_base=scale_base,
        xpos_gamma=gamma,
        rope_parameters={"rope_theta": theta},
    )


@lru_cache(maxsize=32)
def _embedding(
    head_dim: int,
    block_size: int,
    scale_base: float,
    gamma: float,
    theta: float,
    device: torch.device,
    dtype: torch.dtype,
) -> XPosEmbedding:
    return XPosEmbedding(_config(head_dim, block_size, scale_base, gamma, theta), block_size, device, dtype)
