"""Paired differences between each model's loss and the first model's.

Pairing by document gives a far smaller standard error than either model's own loss has.
"""

from typing import Any

from ..support.statistics import mean_loss


def add_differences(entry: dict[str, Any], first: dict[str, Any]) -> None:
    """Add to `entry` its difference in loss from `first`. Both models must have scored the same tokens."""
    for measure in ("perplexity", "documents", "replies"):
        for key, ours in entry.get(measure, {}).items():
            if (theirs := first.get(measure, {}).get(key)) is not None:
                counts = ours["targets_by_document"]
                pairs = zip(ours["loss_by_document"], theirs["loss_by_document"], counts, strict=True)
                totals = [(own - other) * count for own, other, count in pairs]
                ours["difference"], ours["difference_error"] = mean_loss(totals, counts)
