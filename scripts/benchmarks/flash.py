"""FlashAttention for the stock Llama, without the flash-attn package.

With `sdpa`, Transformers builds a mask for packed rows and in every compiled graph, and the mask doubles attention's
time. An attention function under a name of its own gets none.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from xpos_hf.model.varlen_kernel import varlen_attention


def flash_attention_for(position_ids: Tensor | None) -> str:
    """An `attn_implementation` for plain rows, or for rows that are packed with exactly these positions."""
    function = sdpa_attention_forward
    if position_ids is not None:
        opens = torch.nn.functional.pad(position_ids.flatten() == 0, (0, 1), value=True)
        function = partial(_packed, opens.nonzero().flatten().int(), int(position_ids.max()) + 1)
    AttentionInterface.register("without_a_mask", function)
    return "without_a_mask"


def _packed(bounds: Tensor, longest: int, module: Any, *states: Any, scaling: float, **_: Any) -> tuple[Tensor, None]:
    query, key, value = (x.transpose(1, 2).flatten(0, 1).bfloat16() for x in states[:3])
    output = varlen_attention(query, key, value, (bounds, bounds), (longest, longest), scaling)
    return output.unflatten(0, (len(states[0]), -1)), None
