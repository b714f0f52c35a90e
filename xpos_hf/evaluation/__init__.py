"""Perplexity by length, attention resolution, recall by distance and retrieval. See docs/evaluation.md."""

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
