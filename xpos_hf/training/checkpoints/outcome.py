"""Formatting a finished run's results for its model card."""

from collections.abc import Mapping
from typing import Any

from ...hub.cards import Outcome, markdown_table
from ...hub.model_index import Metric, Scores
from ...hub.privacy import public_sources
from ..callbacks.progress import duration
from ..callbacks.validation import metric_name, with_errors
from ..dry_run import costs
from ..dry_run.plan import RunPlan


def describe_outcome(plan: RunPlan, step: int, logged: Mapping[str, Any], seconds: float, sample: str) -> Outcome:
    """Return the tables and scores for the card. `logged` holds the metrics of `step`, whose weights were saved."""
    mixture = plan.mixture
    tokens = logged["num_input_tokens_seen"]
    run = {"Steps": f"{step:,}", "Tokens seen": f"{tokens:,}", "Hardware": costs.hardware(plan.args)}
    run |= {"Precision": costs.precision(plan.args), "Time": duration(seconds)}
    rows = []
    scores = []
    names = public_sources([source.name for source in mixture.sources])
    for source, name, share in zip(mixture.sources, names, mixture.shares, strict=True):
        own = source.name if mixture.names else None
        rows.append([name, f"{100 * share:.3g}%", len(source.validation), *with_errors(logged, own)])
        metrics = [Metric(kind, kind.capitalize(), logged[metric_name(kind, own)]) for kind in ("loss", "perplexity")]
        scores.append(Scores(name, "validation", metrics))
    if mixture.names:
        rows.append(["All, by share", "100%", len(mixture.validation_rows), *with_errors(logged)])
    header = ["Text", "Share", "Validation rows", "Validation loss", "Validation perplexity"]
    if not mixture.names:
        header = header[2:]
        rows = [rows[0][2:]]
    note = f"A row has {mixture.row_length:,} tokens, and errors are standard errors over the rows."
    tables = markdown_table(list(run), [list(run.values())]), markdown_table(header, rows), note
    return Outcome("\n\n".join(tables), scores, sample)
