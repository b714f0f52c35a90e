"""Attention resolution: how steadily a layer's mean score falls with distance (Sun et al., 2022)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError
from ..model.attention_kernels import attention_scores
from ..model.cache import XPosCache
from ..model.configuration_xpos import XPosConfig
from ..model.layouts import Layout
from ..model.planning import is_wide
from ..model.xpos import frequencies, log_decay_per_token
from ..support.loading import inference
from .perplexity import Sample, cut_pieces
from .scoring import batches, in_pieces, tracked

# All scores of a piece are held at once, and under wide blocks each of its tokens has many.
_WIDE_PIECE = 256


def attention_resolution(scores: Tensor | Sequence[float]) -> float:
    """Compute the attention resolution of a curve of attention scores, as defined in the xPos paper (Sun et al., 2022).

    Attention resolution is high when the scores fall steadily with distance, so that attention can tell positions
    apart. With s[t] the mean score before the softmax for a key that is t tokens before its query, it is

        R = Σ e^s[t] · (e^s[t] - e^s[t+1]) / (Σ e^s[t])²

    Args:
        scores: The mean scores at the distances 0, 1, 2 and so on, `[distances]`. Use -inf for a distance at which the
            mask hides every key.

    Returns:
        The resolution R, which is at most 1.

    Example:
        >>> from xpos_hf.evaluation import attention_resolution
        >>> attention_resolution([0.0, 0.0, 0.0])  # Equal scores say nothing about distance.
        0.0
        >>> round(attention_resolution([0.0, -1.0, -2.0]), 2)
        0.32
    """
    curve = torch.as_tensor(scores, dtype=torch.float64, device="cpu").detach()
    if curve.ndim != 1 or not len(curve) or not curve.max().isfinite():
        raise InputError("Scores must be a one-dimensional curve with a finite maximum and no NaN.")
    weights = curve.softmax(0)
    return float((weights[:-1] * (weights[:-1] - weights[1:])).sum())


def design_curve(
    length: int, *, head_dim: int = 64, gamma: float = 0.4, scale_base: float | None = 512, theta: float = 10000.0
) -> Tensor:
    """Compute the attention score by distance that the position embedding alone gives, without any model.

    The xPos paper uses this curve to compare position embeddings. At a distance of t tokens it is
    Σ_i cos(t·θ_i) · ζ_i^(t/s), where i runs over a head's pairs of dimensions, θ_i is a pair's rotation frequency, ζ_i
    its decay, and s the scale base.

    Args:
        length: The number of distances. The curve covers 0 to `length - 1` tokens.
        head_dim: The size of an attention head.
        gamma: xPos's γ, which sets the decay of the fastest-rotating pair, as `XPosConfig.xpos_gamma` does.
        scale_base: The scale of the decay, in tokens. `None` turns the decay off, which gives RoPE's curve.
        theta: The base of the rotation frequencies, as RoPE's `rope_theta`.

    Returns:
        The scores, `[length]`, in float64. `attention_resolution` takes them.

    Example:
        >>> from xpos_hf.evaluation import attention_resolution, design_curve
        >>> xpos, rope = design_curve(8193), design_curve(8193, scale_base=None)
        >>> round(attention_resolution(xpos), 3), round(attention_resolution(rope), 3)
        (0.421, 0.412)
    """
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
    """Measure the attention resolution of each layer of an xPos model, at several sequence lengths.

    A layer's scores before the softmax are averaged at each distance, over its heads and over the sample, and that
    curve is given to `attention_resolution`. Retention layers (which have no softmax) and global layers (which have no
    position embedding) are left out.

    Args:
        model: An xPos model.
        sample: The result of `leading_tokens`.
        lengths: The sequence lengths, in tokens. None may exceed the sample's number of targets.
        progress: Whether to show progress bars.

    Returns:
        A dictionary from each length to a dictionary from each layer's index to its resolution.

    Example:
        >>> from transformers import AutoModelForCausalLM, AutoTokenizer
        >>> import xpos_hf
        >>> from xpos_hf.data import load_documents
        >>> from xpos_hf.evaluation import leading_tokens, resolution_by_length
        >>> model = AutoModelForCausalLM.from_pretrained(xpos_hf.DEMO_MODEL)
        >>> tokenizer = AutoTokenizer.from_pretrained(xpos_hf.DEMO_MODEL)
        >>> sample = leading_tokens(load_documents("my-texts"), tokenizer, 128)
        >>> list(resolution_by_length(model, sample, [128])[128])  # Layer 2 of this model is global.
        [0, 1, 3, 4]
    """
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
    """For each layer with positions, return the sum and the number of visible scores by distance, `[2, distances]`."""
    if model.config.model_type != "xpos":
        raise InputError("Attention resolution needs an xPos model. `xpos-hf convert` makes one from a Llama.")
    kinds = model.config.layer_kinds
    layers = [x.self_attn for index, x in enumerate(model.get_decoder().layers) if kinds[index] == "attention"]
    sums = {layer.layer_idx: torch.zeros(2, rows.shape[1], dtype=torch.float64) for layer in layers}

    def record(layer: Any, args: tuple[Tensor], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return args, kwargs | {"layout": _ScoreRecorder(kwargs["layout"], sums[layer.layer_idx])}

    hooks = [layer.register_forward_pre_hook(record, with_kwargs=True) for layer in layers]
    try:
        with inference(model):
            for batch in batches(rows, "", False) if layers else ():
                cache = XPosCache(model.config)
                for piece in in_pieces(
                    batch.to(model.device), _WIDE_PIECE if is_wide(model.config.attention_block_size) else None
                ):
                    model.get_decoder()(piece, cache=cache)
    finally:
        for hook in hooks:
            hook.remove()
    return sums


class _ScoreRecorder(Layout):
    """Wraps a layer's attention layout, to record the scores of the very queries and keys that the layer uses."""

    def __init__(self, layout: Any, sums: Tensor) -> None:
        super().__init__(layout.tokens, layout.scoring)
        self._layout = layout
        self._sums = sums
        self.query_factors = layout.query_factors
        self.key_factors = layout.key_factors

    def compute(self, module: Any, query: Tensor, key: Tensor, value: Tensor, *rest: Any, **kwargs: Any) -> Any:
        layout = self._layout
        length = self._sums.shape[1]
        for tiles in layout.tiles():
            tile_query, tile_key, _ = tiles.gather(query, key, value)
            scores = attention_scores(tile_query, tile_key, layout.scoring.scaling)
            scores = (scores + tiles.explicit_mask(tile_query)).mean(1)
            # Displaced sinks are not counted, nor the copies of its first query that fill up a tile.
            counted = layout.tokens.rule._replace(sinks=0).visible(tiles.queries, tiles.keys)
            counted[:, 1:] &= (tiles.queries.column[:, 1:] != tiles.queries.column[:, :1])[..., None]
            offsets = (tiles.queries.position[..., None] - tiles.keys.position[:, None, :])[counted].cpu()
            self._sums[0] += offsets.bincount(scores[counted].cpu().double(), minlength=length)
            self._sums[1] += offsets.bincount(minlength=length)
        return layout.compute(module, query, key, value, *rest, **kwargs)
