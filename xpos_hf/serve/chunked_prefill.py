"""Prefilling a prompt in chunks, between which the server's model can work on other requests."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..model.cache import XPosCache
from ..model.planning import plan_passes


@torch.no_grad()
def prefill_in_chunks(model: Any, input_ids: Tensor, cache: XPosCache, chunk_size: int) -> Iterator[Tensor | None]:
    """As the model's `forward` with `logits_to_keep=1`.

    It yields `None` between chunks, and at last the logits, `[batch, vocab]`. Until then the cache is as it was.
    """
    decoder = model.get_decoder()
    decoder.follow_config()
    with cache.transaction():
        history = cache.history_for(decoder, input_ids)
        for index, plan in enumerate(plan_passes(model.config, input_ids, history, outputs=1, chunk_size=chunk_size)):
            if index:
                yield None
            states, _ = decoder.run_layers(decoder.embed_tokens(plan.chunk.inputs), plan, cache)
    yield model.lm_head(decoder.norm(states[model.config.num_hidden_layers][:, -1]))
