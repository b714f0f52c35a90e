"""The mean loss over several texts, and its standard error."""

from collections.abc import Sequence


def mean_loss(totals: Sequence[float], counts: Sequence[float]) -> tuple[float, float | None]:
    """Return the loss per token of some texts, and its standard error over the texts (`None` for one text)."""
    mean = sum(totals) / sum(counts)
    texts = len(totals)
    squares = sum((total - mean * count) ** 2 for total, count in zip(totals, counts, strict=True))
    return mean, (squares * texts / (texts - 1)) ** 0.5 / sum(counts) if texts > 1 else None
