"""Measures of how well a causal language model handles long texts. See docs/evaluation.md.

`evaluate` runs several measures on saved models and writes a report. To run one measure on a model in memory, take a
sample of documents with `leading_tokens`, and pass it to that measure's function.
"""

from .perplexity import document_perplexity, leading_tokens, perplexity_by_length
from .recall import recall_by_distance
from .resolution import attention_resolution, design_curve, resolution_by_length
from .retrieval import retrieval_by_length
from .suite import evaluate

__all__ = [
    "attention_resolution",
    "design_curve",
    "document_perplexity",
    "evaluate",
    "leading_tokens",
    "perplexity_by_length",
    "recall_by_distance",
    "resolution_by_length",
    "retrieval_by_length",
]
