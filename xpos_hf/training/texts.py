"""From a run's sources to its tokenizer and rows."""

import logging
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from ..data import Corpus, hold_out, pack_documents, train_tokenizer
from ..data.caching import digest
from ..data.corpus import Splits
from ..data.parts import Documents, holds_chats, parts_of
from ..data.sizes import estimated_characters, leading, tokens_per_character
from ..data.templates import ensure_template
from ..errors import InputError
from ..support.loading import UNLIMITED_LENGTH, load_tokenizer
from .mixing import Mixture, SourceRows
from .recipe import DataSettings, Recipe
from .sources import name_of

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class OpenSource:
    """`options` are its own, and `data` the recipe's settings with those on top."""

    name: str
    options: dict[str, Any]
    data: DataSettings
    training: Corpus
    validation: Corpus | None


def open_sources(sources: list[dict[str, Any]], shared: DataSettings) -> list[OpenSource]:
    opened, names = [], list(map(name_of, sources))
    for index, (source, name) in enumerate(zip(sources, names, strict=True)):
        options = {key: value for key, value in source.items() if key != "path"}
        data = replace(shared, **{key: value for key, value in options.items() if key != "weight"})
        name = name if names.count(name) == 1 else f"{name} ({index + 1})"
        opened.append(OpenSource(name, options, data, *_splits(source["path"], data)))
        if opened[-1].training in [earlier.training for earlier in opened[:-1]]:
            raise InputError(f"{source['path']} is given twice. To see more of it, add a weight: PATH,weight=2.")
    return opened


def _splits(path: str, data: DataSettings) -> tuple[Corpus, Corpus | None]:
    """The training split, and the validation split if there is one."""
    reading = {name: getattr(data, name) for name in ("text_column", "config", "separator", "encoding", "streaming")}
    splits = Splits(path, **reading)
    training = splits.open(data.split or ("train" if "train" in splits.names else None))
    if data.validation_split is not None:
        return training, splits.open(data.validation_split, option="data.validation_split")
    validation = splits.open("validation") if "validation" in splits.names else None
    return training, None if validation == training else validation


def checksum_of_sources(sources: list[OpenSource]) -> str:
    if len(sources) == 1 and not sources[0].options:
        return sources[0].training.identity
    return digest([(source.training.identity, sorted(source.options.items())) for source in sources])


@dataclass(frozen=True)
class Text:
    """One source's text. Its size in `characters` is an estimate, made only where it is needed."""

    source: OpenSource
    training: Documents
    validation: Documents
    characters: float
    are_chats: bool

    @classmethod
    def of(cls, source: OpenSource, needs_size: bool) -> "Text":
        data = source.data
        if source.validation is None:
            training, validation = hold_out(source.training, data.validation_fraction)
        else:
            training, validation = source.training, source.validation
            splits = data.split or "train", data.validation_split or "validation"
            logger.info("Training on the split %r, and validating on %r.", *splits)
        if next(parts_of(validation), None) is None:
            raise InputError(f"{source.name} has too few chats to hold one out for validation. Add some.")
        size = estimated_characters(source.training) if needs_size else 1
        return cls(source, training, validation, size, holds_chats(training))


@dataclass(frozen=True)
class Texts:
    texts: list[Text]
    tokenizer: PreTrainedTokenizerBase

    @classmethod
    def prepare(cls, recipe: Recipe, config: Any, sources: list[OpenSource], checkpoint: Path | None) -> "Texts":
        data = recipe.data
        texts = [Text.of(source, needs_size=data.streaming or len(sources) > 1) for source in sources]
        # Earlier releases saved none in FSDP's sharded checkpoints.
        saved = checkpoint if checkpoint and (checkpoint / "tokenizer_config.json").exists() else None
        if given := saved or data.tokenizer or recipe.start_from:
            tokenizer = load_tokenizer(given)
        else:
            tokenizer = _new_tokenizer(texts, config.vocab_size, data.tokenizer_characters)
        if recipe.start_from is not None and len(tokenizer) > config.vocab_size:
            raise InputError(f"The tokenizer has a larger vocabulary than the model in {recipe.start_from}.")
        if any(text.are_chats for text in texts):
            ensure_template(tokenizer)
        tokenizer.model_max_length = UNLIMITED_LENGTH
        return cls(texts, tokenizer)

    @property
    def teach_chats(self) -> bool:
        """As messages, or as text that was rendered with the template."""
        has_chats = any(text.are_chats or text.source.data.keep_special_tokens for text in self.texts)
        return has_chats and bool(self.tokenizer.chat_template)

    def pack(self, training_length: int, seed: int, shuffle_files: bool) -> Mixture:
        sources = []
        for index, text in enumerate(self.texts):
            data, length = text.source.data, text.source.data.row_length or training_length
            shared = {name: getattr(data, name) for name in ("separate_documents", "keep_special_tokens")}
            order: dict[str, Any] = {"streaming": data.streaming, "seed": seed + index, "shuffle_files": shuffle_files}
            rows = pack_documents(
                text.training, self.tokenizer, length, training_length=training_length, **shared, **order
            )
            held_out = pack_documents(text.validation, self.tokenizer, length, keep_remainder=True, **shared)
            count = min(len(held_out), max(1, data.validation_tokens // length // len(self.texts)))
            held_out = held_out.select([row * len(held_out) // count for row in range(count)])
            if data.streaming:
                size = max(1, round(text.characters * tokens_per_character(text.training, self.tokenizer) / length))
            else:
                size = len(rows)
            sources.append(SourceRows(text.source.name, rows, held_out, size))
        return Mixture(sources, _weights(self.texts), length, data.streaming)


def _weights(texts: list[Text]) -> list[float] | None:
    options = [text.source.options for text in texts]
    return [own.get("weight", 1) for own in options] if any("weight" in own for own in options) else None


def _new_tokenizer(texts: list[Text], vocab_size: int, characters: int) -> PreTrainedTokenizerBase:
    """Each source has its share of the characters to learn from."""
    logger.info("Training a tokenizer.")
    weights = _weights(texts) or [text.characters for text in texts]
    samples = (leading(text.training, characters * w / sum(weights)) for text, w in zip(texts, weights, strict=True))
    tokenizer = train_tokenizer(chain.from_iterable(samples), vocab_size, max_characters=len(texts) * characters)
    if len(tokenizer) < vocab_size:
        logger.warning(
            "The text gives a vocabulary of only %s tokens, not the %s of model.vocab_size. Add text, or give a "
            "--tokenizer.",
            f"{len(tokenizer):,}",
            f"{vocab_size:,}",
        )
    return tokenizer
