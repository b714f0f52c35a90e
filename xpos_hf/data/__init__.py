"""From a user's text to rows of tokens. Each step can be used alone, with any `Trainer`."""

from .holdout import hold_out
from .packing.new_tokenizer import train_tokenizer
from .packing.packed_dataset import pack_documents
from .packing.rows import collate_rows
from .readers.corpus import Corpus, load_documents
from .recall_collator import RecallCollator

__all__ = [
    "Corpus",
    "RecallCollator",
    "collate_rows",
    "hold_out",
    "load_documents",
    "pack_documents",
    "train_tokenizer",
]
