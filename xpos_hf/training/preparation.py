"""From a source of text to a run's tokenizer and rows."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from ..data import Corpus, hold_out, pack_documents, train_tokenizer
from ..data.corpus import Splits
from ..data.parts import Documents
from ..errors import InputError
from ..support.loading import UNLIMITED_LENGTH, StrPath, load_tokenizer
from .recipe import DataSettings, Recipe

logger = logging.getLogger(__name__)


def open_source(source: StrPath, data: DataSettings) -> tuple[Corpus, Corpus | None]:
    """The training split, and the validation split if there is one."""
    reading = {name: getattr(data, name) for name in ("text_column", "config", "separator", "encoding", "streaming")}
    splits = Splits(source, **reading)
    training = splits.open(data.split or ("train" if "train" in splits.names else None))
    if data.validation_split is not None:
        return training, splits.open(data.validation_split, option="data.validation_split")
    validation = splits.open("validation") if "validation" in splits.names else None
    return training, None if validation == training else validation


@dataclass(frozen=True)
class Texts:
    training: Documents
    validation: Documents
    tokenizer: PreTrainedTokenizerBase

    @classmethod
    def prepare(
        cls, recipe: Recipe, config: Any, training: Documents, validation: Documents | None, checkpoint: Path | None
    ) -> "Texts":
        data = recipe.data
        if validation is None:
            training, validation = hold_out(training, data.validation_fraction)
        else:
            splits = data.split or "train", data.validation_split or "validation"
            logger.info("Training on the split %r, and validating on %r.", *splits)
        if given := checkpoint or data.tokenizer or recipe.start_from:
            tokenizer = load_tokenizer(given)
        else:
            logger.info("Training a tokenizer.")
            tokenizer = train_tokenizer(training, config.vocab_size, max_characters=data.tokenizer_characters)
        if recipe.start_from is not None and len(tokenizer) > config.vocab_size:
            raise InputError(f"The tokenizer has a larger vocabulary than the model in {recipe.start_from}.")
        tokenizer.model_max_length = UNLIMITED_LENGTH
        return cls(training, validation, tokenizer)

    def pack(self, data: DataSettings, training_length: int, seed: int) -> tuple[Any, Any]:
        """The training rows, and evenly spaced validation rows."""
        row_length = data.row_length or training_length
        shared: dict[str, Any] = {"row_length": row_length, "separate_documents": data.separate_documents}
        training = pack_documents(
            self.training,
            self.tokenizer,
            training_length=training_length,
            streaming=data.streaming,
            seed=seed,
            **shared,
        )
        validation = pack_documents(self.validation, self.tokenizer, keep_remainder=True, **shared)
        count = min(len(validation), max(1, data.validation_tokens // row_length))
        return training, validation.select([row * len(validation) // count for row in range(count)])
