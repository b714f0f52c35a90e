"""xPos: rotary position embeddings (RoPE) with a decay. Sun et al., 2022, arXiv 2212.10554.

Read dimensions i and i + d/2 of a head of size d as one complex number. xPos multiplies that pair

    in a query at position m by   exp(j·m·θ_i) · ζ_i^(+m/s)          θ_i = θ^(-2i/d)
    in a key at position n by     exp(j·n·θ_i) · ζ_i^(-n/s)          ζ_i = (2i/d + γ) / (1 + γ)

so their dot product depends only on the distance t = m - n: the pair is rotated by t·θ_i, and shrinks by ζ_i^(t/s).
Pairs that rotate fast add noise at long distances, and they shrink the most. With ζ = 1 this is RoPE.

Why positions are measured from the start of a block: the key's factor ζ^(-n/s) grows without bound, and overflows
fp16 after a few thousand tokens. But as only m - n matters, both may be measured from any point, and we take the start
of the query's block. With blocks of B tokens, the query then stands at m mod B, a key in its block at n mod B, and a
key in the previous block at (n mod B) - B. So a token at position 10^9 is as accurate as one at position 10.
"""

import math

import torch
from torch import Tensor

from .attention_kernels import cast
from .compat import ROPE_INIT_FUNCTIONS
from .config_checks import check_decay_fits
from .configuration_xpos import XPosConfig

# The real and imaginary parts of each token's factors, both `[batch, 1, seq, head_dim]`. `None` changes nothing.
Factors = tuple[Tensor, ...] | None

# The sign of the decay's exponent.
QUERY = 1
KEY = -1

# Above this block size × head size, a table of factors would take more memory than a short prompt, so there is none.
MAX_TABLE_SIZE = 2**17


def frequencies(config: XPosConfig) -> tuple[Tensor, float]:
    """θ_i of each pair, and the factor by which a RoPE scaling such as YaRN multiplies the scores."""
    rope = config.rope_parameters
    if rope["rope_type"] == "default":
        return rope["rope_theta"] ** -_pair_fractions(config), 1.0
    with torch.device("cpu"):
        scaled, attention_factor = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    return scaled.double(), attention_factor**2


def log_decay_per_token(config: XPosConfig) -> Tensor:
    """log(ζ_i) / s of each pair. It is 0 unless the model uses xPos."""
    zeta = (_pair_fractions(config) + config.xpos_gamma) / (1 + config.xpos_gamma)
    return zeta.log() / config.xpos_scale_base * (config.position_embedding_type == "xpos")


def _pair_fractions(config: XPosConfig) -> Tensor:
    """2i/d of each pair."""
    return torch.arange(0, config.head_dim, 2, dtype=torch.float64, device="cpu") / config.head_dim


def apply_factors(states: Tensor, factors: Factors) -> Tensor:
    """Apply xPos to queries or keys, `[batch, heads, seq, head_dim]`: a complex multiplication of each pair."""
    if factors is None:
        return states
    real, imaginary = factors if factors[0].device == states.device else (part.to(states.device) for part in factors)
    halves_swapped = states.roll(states.shape[-1] // 2, dims=-1)
    return cast(torch.addcmul(states * real, halves_swapped, imaginary), states.dtype)


class XPosEmbedding:
    """Gives the factors for positions that are measured from the start of a block. They are in at least fp32.

    This is not a module with buffers, since `model.to(torch.bfloat16)` would round those.
    """

    def __init__(self, config: XPosConfig, block_size: int, device: torch.device, dtype: torch.dtype) -> None:
        check_decay_fits(config, dtype, block_size)
        theta, score_factor = frequencies(config)
        self.scaling = score_factor * config.head_dim**-0.5  # What the dot product is multiplied by.
        self.states_dtype = dtype
        self.log_decay = log_decay_per_token(config)
        # θ_i as a 64-bit integer, in which a full circle is 2^64. Its products overflow just where the angle wraps
        # around, so the angle is exact at any position.
        circles = theta / math.tau
        self.phase_step = ((circles - circles.round()) * 2.0**64).long()
        precise = torch.promote_types(dtype, torch.float32)
        self.tables = {}
        if block_size * config.head_dim <= MAX_TABLE_SIZE:
            # The rows are the positions 0 .. 2B-1 and then -B .. -1, so that a negative position is a valid index.
            positions = torch.arange(-block_size, 2 * block_size, device="cpu").roll(-block_size)
            self.tables = {sign: self.compute(positions, sign).to(precise).to(device) for sign in (QUERY, KEY)}
        self.log_decay = self.log_decay.to(precise).to(device)
        self.phase_step = self.phase_step.to(device)

    def compute(self, position: Tensor, sign: int) -> Tensor:
        """The formula, `[..., 2, head_dim]`. `sign` is `QUERY`, `KEY`, or 0 for the rotation without the decay."""
        angle = (position[..., None] * self.phase_step).to(self.log_decay.dtype) * (math.tau / 2.0**64)
        decay = ((sign * position)[..., None] * self.log_decay).exp() if sign else 1.0
        cos = angle.cos() * decay
        sin = angle.sin() * decay
        return torch.cat([cos, cos, -sin, sin], dim=-1).unflatten(-1, (2, -1))

    def factors(self, position: Tensor, sign: int) -> Factors:
        """For `[batch, seq]` positions from -B to 2B-1."""
        return as_factors(self.tables[sign][position] if self.tables else self.compute(position, sign))


def as_factors(computed: Tensor) -> Factors:
    return computed.unsqueeze(1).unbind(-2)
