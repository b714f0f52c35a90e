"""Computing validation metrics from each sequence's summed loss and its number of labelled tokens."""

import math
import re
from collections.abc import Mapping
from typing import Any

from ...data.mixture.order import Mixture
from ...support.statistics import mean_loss


def validation_metrics(mixture: Mixture, rows: Any) -> dict[str, float]:
    """Return the metrics. The overall loss weights each source's mean loss per token by its share of training."""
    metrics: dict[str, Any] = {"rows": len(rows)}
    loss = 0.0
    variance = 0.0
    for source, share in zip(mixture.sources, mixture.shares, strict=True):
        own = rows[: len(source.validation)]
        rows = rows[len(source.validation) :]
        mean, error = mean_loss(*own.T.tolist()) if own[:, 1].any() else (math.nan, None)
        loss = loss + share * mean
        variance = variance + (share * (math.nan if error is None else error)) ** 2
        if mixture.names:
            metrics |= _figures(source.name, mean, error)
    return metrics | _figures(None, loss, None if math.isnan(variance) else variance**0.5)


def metric_name(figure: str, source: str | None = None) -> str:
    """Return a metric's key in Trainer's log. Without a source, the key is that of the whole mixture."""
    return f"eval_{figure}" if source is None else f"eval_{source}_{figure}"


def is_of_one_source(metric: str) -> bool:
    return bool(re.fullmatch(r"eval_.+_(loss|perplexity|loss_error)", metric, re.DOTALL))


def _figures(source: str | None, loss: float, error: float | None) -> dict[str, float]:
    figures = {"loss": loss, "perplexity": math.exp(min(loss, 700))} | ({} if error is None else {"loss_error": error})
    return {metric_name(name, source): value for name, value in figures.items()}


def with_errors(logs: Mapping[str, float], source: str | None = None) -> tuple[str, str]:
    """Format the loss and the perplexity, with their standard errors if those are known."""
    loss = logs[metric_name("loss", source)]
    perplexity = logs[metric_name("perplexity", source)]
    error = logs.get(metric_name("loss_error", source))
    if error is None:
        return f"{loss:.4f}", f"{perplexity:.2f}"
    return f"{loss:.4f} ± {error:.4f}", f"{perplexity:.2f} ± {perplexity * error:.2f}"
