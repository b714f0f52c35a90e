"""From a user's text to rows of tokens. Each step can be used alone, with any `Trainer`."""

from .corpus import Corpus, load_documents
from .holdout import hold_out
from .packing import collate_rows, pack_documents
from .tokenizing import train_tokenizer

__all__ = ["Corpus", "collate_rows", "hold_out", "load_documents", "pack_documents", "train_tokenizer"]
