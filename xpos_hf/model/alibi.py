"""ALiBi (Press et al., 2021, arXiv 2108.12409), a baseline position scheme that lowers scores linearly with distance.

Queries and keys are not rotated.
"""

import torch
from torch import Tensor


def alibi_slopes(heads: range, num_heads: int, like: Tensor) -> Tensor:
    """How much each of these heads lowers a score per token of distance: 2^(-8(h+1)/H)."""
    return torch.exp2(
        torch.arange(heads.start + 1, heads.stop + 1, dtype=like.dtype, device=like.device) * -8 / num_heads
    )


def alibi_bias(slopes: Tensor, distance: Tensor) -> Tensor:
    """What is added to the scores, `[..., heads, queries, keys]`, given how far each key stands before each query."""
    return -slopes.to(distance.device)[..., None, None] * distance
