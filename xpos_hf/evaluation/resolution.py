"""Attention resolution: how steadily a layer's mean score falls with distance (Sun et al., 2022)."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError
from ..model.attention_functions import tile_scores
from ..model.cache import XPosCache
from ..model.configuration_xpos import XPosConfig
from ..model.rotation import frequencies, log_decay_per_token, rotate
from .perplexity import Sample, cut_pieces
from .scoring import batches, in_pieces, inference, tracked


def attention_resolution(scores: Tensor | Sequence[float]) -> float:
    """R = Σ e^s[t] · (e^s[t] - e^s[t+1]) / (Σ e^s[t])², for mean scores s at the offsets t = 0, 1, ...

    An offset at which no pair is visible has the score -inf.
    """
    curve = torch.as_tensor(scores, dtype=torch.float64, device="cpu").detach()
    if curve.ndim != 1 or not len(curve) or not curve.max().isfinite():
        raise InputError("Scores must be a one-dimensional curve with a finite maximum and no NaN.")
    weights = curve.softmax(0)
    return float((weights[:-1] * (weights[:-1] - weights[1:])).sum())


def design_curve(
    length: int, *, head_dim: int = 64, gamma: float = 0.4, scale_base: float | None = 512, theta: float = 10000.0
) -> Tensor:
    """The paper's model-free score, Σ_i cos(t·θ_i)·ζ_i^(t/s), for t below `length`. No scale base gives RoPE's."""
    config = XPosConfig(
        head_dim=head_dim,
        attention_block_size=1,
        position_embedding_type="rope" if scale_base is None else "xpos",
        xpos_gamma=gamma,
        xpos_scale_base=scale_base,
        rope_parameters={"rope_theta": theta},
    )
    offsets = torch.arange(length, dtype=torch.float64)[:, None]
    return ((offsets * frequencies(config)[0]).cos() * (offsets * log_decay_per_token(config)).exp()).sum(1)


def resolution_by_length(
    model: Any, sample: Sample, lengths: Sequence[int], *, progress: bool = False
) -> dict[int, dict[int, float]]:
    """For each length, the R of each attention layer by its index. Retention layers have no softmax, and so no R."""
    return {length: measure_resolution(model, sample, length, progress)[0] for length in lengths}


def measure_resolution(
    model: Any, sample: Sample, length: int, progress: bool
) -> tuple[dict[int, float], float | None]:
    """Each layer's R, and the standard error of their mean, from leaving out one document at a time."""
    documents = cut_pieces(sample, length)[:, :-1].chunk(len(sample.tokens))
    sums = [score_sums(model, rows) for rows in tracked(documents, f"Resolution at {length}", progress)]
    stacked = {layer: torch.stack([own[layer] for own in sums]) for layer in sums[0]}
    by_layer = {layer: attention_resolution(mean_scores(each.sum(0))) for layer, each in stacked.items()}
    if len(sums) < 2 or not stacked:
        return by_layer, None
    without = [[attention_resolution(mean_scores(rest)) for rest in each.sum(0) - each] for each in stacked.values()]
    means = torch.tensor(without, dtype=torch.float64).mean(0)
    return by_layer, float(means.std(correction=0) * (len(sums) - 1) ** 0.5)


def mean_scores(sums: Tensor) -> Tensor:
    total, count = sums
    return (total / count).masked_fill(count == 0, -torch.inf)


def score_sums(model: Any, rows: Tensor) -> dict[int, Tensor]:
    """For each attention layer, `[2, offsets]`: the sum of the visible pairs' scores, and their number."""
    if model.config.model_type != "xpos":
        raise InputError("Attention resolution needs an xPos model. `xpos-hf convert` makes one from a Llama.")
    layers = [module for module in model.modules() if hasattr(module, "queries_keys_values")]
    length = rows.shape[1]
    sums = {layer.layer_idx: torch.zeros(2, length, dtype=torch.float64) for layer in layers}

    def collect(layer: Any, args: tuple[Tensor], kwargs: dict[str, Any]) -> None:
        layout = kwargs["layout"]
        query, key, value = layer.queries_keys_values(args[0], layout)
        query = rotate(query, layout.query_cos_sin).transpose(1, 2)
        key, value = copy.copy(kwargs["cache"]).update(key, value, layout.write)
        for tiles in layout.tiles():
            tile_query, tile_key, _ = tiles.gather(query, key, value)
            scores = tile_scores(tile_query, tile_key, tiles, layout.scaling).mean(1)
            # Displaced sinks are not counted, nor the copies of its first query that fill up a tile.
            counted = layout.rule._replace(sinks=0).visible(tiles.queries, tiles.keys)
            counted[:, 1:] &= (tiles.queries.column[:, 1:] != tiles.queries.column[:, :1])[..., None]
            offsets = (tiles.queries.position[..., None] - tiles.keys.position[:, None, :])[counted].cpu()
            sums[layer.layer_idx][0] += offsets.bincount(scores[counted].cpu().double(), minlength=length)
            sums[layer.layer_idx][1] += offsets.bincount(minlength=length)

    hooks = [layer.register_forward_pre_hook(collect, with_kwargs=True) for layer in layers]
    try:
        with inference(model):
            for batch in batches(rows, "", False) if layers else ():
                cache = XPosCache(model.config)
                for piece in in_pieces(batch.to(model.device)):
                    model.get_decoder()(piece, cache=cache)
    finally:
        for hook in hooks:
            hook.remove()
    return sums
