"""The numbers of xPos, RoPE and ALiBi.

With pair i = dimensions (i, i + d/2) read as a complex number, a query at m is multiplied by exp(j·m·θ_i)·ζ_i^(m/s)
and a key at n by exp(j·n·θ_i)·ζ_i^(-n/s), so that their dot product depends on m - n alone (Sun et al., 2022,
arXiv 2212.10554). Here m and n are offsets from the start of a nearby block, so no factor grows with length.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .attention_kernels import cast
from .compat import ROPE_INIT_FUNCTIONS
from .configuration_xpos import XPosConfig

# Cosines and signed sines, each `[batch, 1, seq, head_dim]`, with any decay folded in. ALiBi has none.
CosSin = tuple[Tensor, ...] | None

# The sign of each one's decay exponent.
QUERY = 1
KEY = -1

# Above this block size × head size, rotations are computed for each input instead of looked up in a table,
# which would take more memory than a short prompt.
MAX_TABLE_SIZE = 2**17


def rotate(states: Tensor, cos_sin: CosSin) -> Tensor:
    """Rotate `[batch, heads, seq, head_dim]`, rounding only at the end."""
    if cos_sin is None:
        return states
    cos, sin = cos_sin if cos_sin[0].device == states.device else (part.to(states.device) for part in cos_sin)
    return cast(torch.addcmul(states * cos, states.roll(states.shape[-1] // 2, dims=-1), sin), states.dtype)


def split_cos_sin(rows: Tensor) -> CosSin:
    return rows.unsqueeze(1).unbind(-2)


def frequencies(config: XPosConfig) -> tuple[Tensor, float]:
    """θ_i in float64, and the factor by which a RoPE scaling multiplies scores."""
    rope = config.rope_parameters
    if rope["rope_type"] == "default":
        return rope["rope_theta"] ** -_pair_fractions(config), 1.0
    with torch.device("cpu"):
        scaled, attention_factor = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    return scaled.double(), attention_factor**2


def log_decay_per_token(config: XPosConfig) -> Tensor:
    """log(ζ_i) / s in float64; zero for the other schemes."""
    zeta = (_pair_fractions(config) + config.xpos_gamma) / (1 + config.xpos_gamma)
    return zeta.log() / config.xpos_scale_base * (config.position_embedding_type == "xpos")


def _pair_fractions(config: XPosConfig) -> Tensor:
    return torch.arange(0, config.head_dim, 2, dtype=torch.float64, device="cpu") / config.head_dim


class PositionEncoding(NamedTuple):
    """A config's constants. They are not buffers, which `.to(dtype)` would round and `from_pretrained` leave unset."""

    block_size: int
    head_dim: int
    rotates: bool
    rope_scaling: float  # What multiplies a rotated query's dot product with a key.
    dtype: torch.dtype  # That of the queries and keys. The constants are in at least fp32.
    phase_step: Tensor  # θ_i in units of 2^-64 of a circle.
    log_decay: Tensor
    alibi_slope: Tensor
    retention_log_decay: Tensor
    tables: dict[int, Tensor]  # For QUERY and KEY, the rotations at the offsets 0 .. 2B-1, and then -B .. -1.

    @classmethod
    def from_config(cls, config: XPosConfig) -> "PositionEncoding":
        theta, factor = frequencies(config)
        size = config.attention_block_size
        head_dim = config.head_dim
        circles = theta / math.tau
        heads = torch.arange(config.num_attention_heads, dtype=torch.float64, device="cpu")
        scheme = size, head_dim, config.position_embedding_type != "alibi", factor * head_dim**-0.5, torch.float64
        per_pair = ((circles - circles.round()) * 2.0**64).long(), log_decay_per_token(config)
        per_head = 2 ** (-8 * (heads + 1) / len(heads)), torch.log1p(-(2 ** (-5 - heads)))
        encoding = cls(*scheme, *per_pair, *per_head, tables={})
        for role in (QUERY, KEY) if size * head_dim <= MAX_TABLE_SIZE else ():
            encoding.tables[role] = encoding.compute(torch.arange(-size, 2 * size, device="cpu").roll(-size), role)
        return encoding

    def to(self, device: torch.device, dtype: torch.dtype, heads: slice) -> "PositionEncoding":
        """For queries and keys of `dtype`, and for those heads that this process computes."""

        def moved(constant: Tensor) -> Tensor:
            return constant.to(torch.promote_types(dtype, torch.float32)).to(device)

        per_pair = self.phase_step.to(device), moved(self.log_decay)
        per_head = moved(self.alibi_slope[heads]), moved(self.retention_log_decay[heads])
        tables = {role: moved(table) for role, table in self.tables.items()}
        return PositionEncoding(*self[:4], dtype, *per_pair, *per_head, tables)

    @property
    def scaling(self) -> float:
        return self.rope_scaling if self.rotates else self.head_dim**-0.5

    @property
    def num_heads(self) -> int:
        return self.alibi_slope.shape[0]

    def alibi_bias(self, offset: Tensor, heads: tuple[int, ...] = (-1,)) -> Tensor:
        """`[..., *heads, queries, keys]`, from how far each key stands before each query."""
        return -self.alibi_slope.to(offset.device).view(*heads, 1, 1) * offset

    def cos_sin(self, block_offset: Tensor, role: int) -> CosSin:
        """For a QUERY or a KEY at -B .. 2B-1 from the start of a block."""
        if not self.rotates:
            return None
        return split_cos_sin(self.tables[role][block_offset] if self.tables else self.compute(block_offset, role))

    def compute(self, offset: Tensor, decay_sign: int) -> Tensor:
        """`[..., 2, head_dim]`. The integer phase wraps around with the circle, so it is exact at any offset."""
        angle = (offset[..., None] * self.phase_step).to(self.log_decay.dtype) * (math.tau / 2.0**64)
        scale = ((decay_sign * offset)[..., None] * self.log_decay).exp() if decay_sign else 1.0
        cos = angle.cos() * scale
        sin = angle.sin() * scale
        return torch.cat([cos, cos, -sin, sin], dim=-1).unflatten(-1, (2, -1))
