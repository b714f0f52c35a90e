"""Turn text files and datasets into packed token sequences for training.

The steps are, in order: `load_documents` or `Corpus.open` reads the documents, `hold_out` sets validation text aside,
`train_tokenizer` trains a tokenizer, `pack_documents` tokenizes the documents and packs them into sequences of one
length, and `collate_rows` batches those. Each step can be used on its own, with any `Trainer`.

In this package, a *source* is one file, folder, glob or Hub dataset, and a *row* of packed data is one training
sequence, which may hold several documents.
"""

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
