"""The error of a mean loss."""

from collections.abc import Sequence


def mean_loss(totals: Sequence[float], counts: Sequence[float]) -> tuple[float, float | None]:
    """The loss per token of some texts, and its standard error over those texts, which one text does not have."""
    mean = sum(totals) / sum(counts)
    texts = len(totals)
    squares = sum((total - mean * count) ** 2 for total, count in zip(totals, counts, strict=True))
    return mean, (squares * texts / (texts - 1)) ** 0.5 / sum(counts) if texts > 1 else None
