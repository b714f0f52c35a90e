"""xPos for other people's models: the model's own rotation and rule, on plain tensors."""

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

_NO_MODULE = nn.Identity()  # Only a user's attention function looks at the layer.


def xpos_scale(dim: int, gamma: float = 0.4) -> Tensor:
    """ζ of each pair of a head's `dim` dimensions, `[dim / 2]`: its decay over one scale base."""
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
    """The rotated and scaled pair, each `[batch, heads, seq, head_dim]`, for any causal attention kernel.

    Both are measured from the middle of a row's positions, so only their span matters. For the same reason, cache keys
    as they were before this call.

    Args:
        positions: The keys', `[seq]` or `[batch, seq]`; by default 0, 1, 2 and so on. Fewer queries are the last ones.
        interleaved: Pair neighbouring dimensions, as torchscale does. Otherwise i goes with i + d/2, as in Llama.
    """
    _check_shapes(query, key)
    batch_size, _, seq_len, head_dim = key.shape
    positions = torch.arange(seq_len) if positions is None else positions
    if positions.is_floating_point() or positions.shape not in ((seq_len,), (1, seq_len), (batch_size, seq_len)):
        raise ValueError(f"positions must be integers of the shape {(batch_size, seq_len)} or {(seq_len,)}.")
    xpos = _embedding(head_dim, 1, scale_base, gamma, theta, key.device, key.dtype)
    first, last = torch.atleast_2d(positions).long().aminmax(dim=1, keepdim=True)
    span = int((last - first).max())
    # As in the model, half of the exponent's range is left to the data.
    if span > (longest := int(scale_base * math.log(torch.finfo(key.dtype).max) / math.log1p(1 / gamma))):
        raise ValueError(
            f"Positions {span:,} apart would overflow {key.dtype}, which holds a span of {longest:,} at this "
            "scale_base. Raise that, or use blockwise_attention."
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
    """Causal attention with xPos over a query's own block and the one before, in linear time and at any length.

    The inputs are not yet rotated. They and the result are `[batch, heads, seq, head_dim]`, and the keys and values may
    have fewer heads. `scale_base` is the block size by default.
    """
    _check_shapes(query, key)
    batch_size, heads, seq_len, head_dim = query.shape
    if key.shape[2] != seq_len or value.shape[:3] != key.shape[:3] or heads % key.shape[1]:
        raise ValueError("Each query needs one key and one value, whose heads are a divisor of its own.")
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
        raise ValueError(f"query and key must be [batch, heads, seq, head_dim], with no more queries; got {shapes}.")


def _in_halves(states: Tensor, interleaved: bool) -> Tensor:
    return states.unflatten(-1, (-1, 2)).mT.flatten(-2) if interleaved else states


@lru_cache(maxsize=32)
def _config(head_dim: int, block_size: int, scale_base: float, gamma: float, theta: float) -> XPosConfig:
    """It checks the values."""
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
