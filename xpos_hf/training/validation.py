"""A validation's figures, from each row's summed loss and its number of targets."""

import math
from collections.abc import Mapping
from typing import Any

from ..support.statistics import mean_loss
from .mixing import Mixture


def validation_metrics(mixture: Mixture, rows: Any) -> dict[str, float]:
    """The loss is each source's mean over its tokens, weighted by its share of training."""
    metrics: dict[str, Any] = {"rows": len(rows)}
    loss, variance = 0.0, 0.0
    for source, share in zip(mixture.sources, mixture.shares, strict=True):
        own, rows = rows[: len(source.validation)], rows[len(source.validation) :]
        mean, error = mean_loss(*own.T.tolist()) if own[:, 1].any() else (math.nan, None)
        loss, variance = loss + share * mean, variance + (share * (math.nan if error is None else error)) ** 2
        if mixture.names:
            metrics |= _figures(f"{source.name}_", mean, error)
    return metrics | _figures("", loss, None if math.isnan(variance) else variance**0.5)


def _figures(prefix: str, loss: float, error: float | None) -> dict[str, float]:
    figures = {"loss": loss, "perplexity": math.exp(min(loss, 700))} | ({} if error is None else {"loss_error": error})
    return {f"eval_{prefix}{name}": value for name, value in figures.items()}


def with_errors(logs: Mapping[str, float], source: str | None = None) -> tuple[str, str]:
    """The loss and the perplexity as text."""
    prefix = "eval_" if source is None else f"eval_{source}_"
    loss, perplexity, error = logs[f"{prefix}loss"], logs[f"{prefix}perplexity"], logs.get(f"{prefix}loss_error")
    if error is None:
        return f"{loss:.4f}", f"{perplexity:.2f}"
    return f"{loss:.4f} ± {error:.4f}", f"{perplexity:.2f} ± {perplexity * error:.2f}"
