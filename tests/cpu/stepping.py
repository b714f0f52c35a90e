"""What the tests of the compiled step share."""

from unittest import mock

import torch

from xpos_hf import XPosCache
from xpos_hf.cpu.step.compiled_forward import CompiledForward


def spied_steps():
    """A mock that is called for each pass through the graphs."""
    return mock.patch.object(CompiledForward, "_compute", autospec=True, side_effect=CompiledForward._compute)


@torch.no_grad()
def in_parts(model, ids, lengths, cache=None, **per_token):
    """The logits of `[batch, seq]`, fed in parts of these lengths. `per_token` are more inputs of that shape."""
    cache = XPosCache(model.config) if cache is None else cache
    parts = zip(*(x.split(lengths, dim=1) for x in (ids, *per_token.values())), strict=True)
    return torch.cat([model(x, cache=cache, **dict(zip(per_token, rest, strict=True))).logits for x, *rest in parts], 1)
