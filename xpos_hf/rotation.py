"""The numbers of xPos, RoPE and ALiBi.

With pair i = dimensions (i, i + d/2) read as a complex number, a query at m is multiplied by exp(j·m·θ_i)·ζ_i^(m/s)
and a key at n by exp(j·n·θ_i)·ζ_i^(-n/s), so that their product depends on m - n alone (Sun et al., 2022,
arXiv 2212.10554). Here m and n are always measured from the start of a nearby block, so no factor grows with length.
"""

import math
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from .configuration_xpos import XPosConfig

# Cosines and signed sines, each `[batch, seq, 1, head_dim]`, with any decay folded in. ALiBi turns nothing.
Turn = tuple[Tensor, ...] | None


def rotate(states: Tensor, turn: Turn) -> Tensor:
    """Turn `[batch, seq, heads, head_dim]`, rounding only at the end."""
    if turn is None:
        return states
    cos, sin = turn if turn[0].device == states.device else (part.to(states.device) for part in turn)
    turned = torch.addcmul(states * cos, states.roll(states.shape[-1] // 2, dims=-1), sin)
    return turned if turned.dtype == states.dtype else turned.to(states.dtype)


def _cos_and_sin(angle: Tensor, scale: Tensor | float = 1.0) -> Tensor:
    """`[..., 2, head_dim]`, from one angle and one length per pair."""
    cos, sin = angle.cos() * scale, angle.sin() * scale
    return torch.cat([cos, cos, -sin, sin], dim=-1).unflatten(-1, (2, -1))


def frequencies(config: XPosConfig) -> tuple[Tensor, float]:
    """θ_i in float64, and the factor by which a RoPE scaling multiplies scores."""
    rope = config.rope_parameters
    with torch.device("cpu"):
        if rope["rope_type"] == "default":
            return rope["rope_theta"] ** -_pair_fractions(config), 1.0
        scaled, attention_factor = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    return scaled.double(), attention_factor**2


def log_decay_per_token(config: XPosConfig) -> Tensor:
    """log(ζ_i) / s in float64; zero for the other schemes."""
    zeta = (_pair_fractions(config) + config.xpos_gamma) / (1 + config.xpos_gamma)
    return zeta.log() / config.xpos_scale_base * (config.position_embedding_type == "xpos")


def _pair_fractions(config: XPosConfig) -> Tensor:
    return torch.arange(0, config.head_dim, 2, dtype=torch.float64, device="cpu") / config.head_dim


class PositionEncoding:
    """A config's tables. They are no buffers, which `.to(dtype)` would round and `from_pretrained` leave unset."""

    def __init__(self, config: XPosConfig) -> None:
        self.settings = self.settings_of(config)
        self.block_size = block = config.attention_block_size
        self.rotates = config.position_embedding_type != "alibi"
        self.frequencies, score_factor = frequencies(config)
        self.head_dim, self.scaling = config.head_dim, score_factor * config.head_dim**-0.5
        self.log_decay = log_decay_per_token(config)

        places = torch.arange(-block, 2 * block, device="cpu")
        heads = torch.arange(config.num_attention_heads, dtype=torch.float64, device="cpu")
        self._tables = {
            "query": self._turn(places, sign=1),
            "key": self._turn(places[: 2 * block], sign=-1),
            "alibi_slope": 2 ** (-8 * (heads + 1) / len(heads)),
            "retention_log_decay": torch.log1p(-(2 ** (-5 - heads))),
            # θ_i in units of 2^-64 of a circle.
            "phase_step": (((self.frequencies / math.tau + 0.5) % 1 - 0.5) * 2.0**64).long(),
        }
        self._copies: dict[tuple[str, torch.device, torch.dtype], Tensor] = {}

    @staticmethod
    def settings_of(config: XPosConfig) -> tuple[Any, ...]:
        """What users may change on a built model, to tell when the tables are stale."""
        decay = config.position_embedding_type, config.xpos_gamma, config.xpos_scale_base
        return config.attention_block_size, config.num_sink_tokens, *decay, *config.rope_parameters.values()

    def table(self, name: str, device: torch.device, dtype: torch.dtype) -> Tensor:
        """A table for states of `dtype`, itself in at least fp32."""
        table = self._copies.get((name, device, dtype))
        if table is None:
            table = self._tables[name]
            precision = torch.promote_types(dtype, torch.float32) if table.is_floating_point() else table.dtype
            table = table.to(precision).to(device)
            if not torch.compiler.is_compiling():
                self._copies[name, device, dtype] = table
        return table

    def turn(self, role: str, place: Tensor, dtype: torch.dtype) -> Turn:
        """For a "query" at -B .. 2B-1, or a "key" at -B .. B-1."""
        return self.table(role, place.device, dtype)[place + self.block_size].chunk(2, dim=-2) if self.rotates else None

    def move_keys_back(self, blocks: Tensor, dtype: torch.dtype) -> Turn:
        """Move keys that are already turned back by any number of blocks. Far ones underflow harmlessly."""
        if not self.rotates:
            return None
        distinct, index = blocks.unique(return_inverse=True)
        turns = self._turn(-self.block_size * distinct.cpu(), sign=-1)
        return turns.to(torch.promote_types(dtype, torch.float32)).to(blocks.device)[index].chunk(2, dim=-2)

    def turn_without_decay(self, position: Tensor, dtype: torch.dtype) -> Turn:
        """RoPE at any position. The integer product wraps around with the circle, so no precision is lost."""
        phase = position[..., None] * self.table("phase_step", position.device, dtype)
        return _cos_and_sin(phase.to(torch.promote_types(dtype, torch.float32)) * (math.tau / 2.0**64)).chunk(2, dim=-2)

    def _turn(self, places: Tensor, sign: int) -> Tensor:
        places = places.double()[:, None]
        return _cos_and_sin(places * self.frequencies, (sign * places * self.log_decay).exp())
