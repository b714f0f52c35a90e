"""Turning a run's opened sources into its tokenizer and its packed sequences."""

import logging
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

from torch.utils.data import Subset
from transformers import PreTrainedTokenizerBase

from ...errors import InputError
from ...support.loading import UNLIMITED_LENGTH, StrPath, load_tokenizer
from ...text.templates import ensure_template
from ..holdout import hold_out
from ..packing.chat_packer import ChatRows
from ..packing.new_tokenizer import train_tokenizer
from ..packing.packed_dataset import pack, packer_for
from ..packing.sizes import estimated_characters, leading, tokens_per_character
from ..packing.survey import check_sample, longest_chat
from ..packing.text_packer import TextRows
from ..parts import holds_chats, parts_of
from ..prepared.record import PreparedSplit, finished_record
from ..prepared.token_files import TokenFiles
from ..readers.corpus import Corpus
from .opening import OpenSource
from .order import Mixture, SourceRows, StreamedText

logger = logging.getLogger(__name__)

# As with text, the validation fraction applies only to the start of a source: this many tokens.
_TOKENS_TO_HOLD_OUT_OF = 50_000_000

# If `data.row_length` is not set, sequences grow to hold the longest chat, in multiples of `_ROW_STEP` tokens and up to
# `_LONGEST_CHAT_ROW`.
_ROW_STEP = 64
_LONGEST_CHAT_ROW = 4096


@dataclass(frozen=True)
class Text:
    """One source's documents or token ids, split for training and validation.

    `characters` is an estimate of its size, which is made only where it is needed.
    """

    source: OpenSource
    training: Any
    validation: Any
    characters: float
    are_chats: bool

    @classmethod
    def of(cls, source: OpenSource, needs_size: bool) -> "Text":
        data = source.data
        validation = source.validation
        if not isinstance(source.training, Corpus):
            return cls(source, source.training, validation, 1, source.prepared_chats)
        sides: tuple[Any, Any] = source.training, validation
        if validation is None:
            sides = hold_out(source.training, data.validation_fraction)
        else:
            splits = data.split or "train", data.validation_split or "validation"
            logger.info("Training on the split %r, and validating on %r.", *splits)
        if next(parts_of(sides[1]), None) is None:
            raise InputError(f"{source.name} has too few chats to hold one out for validation. Add some.")
        size = estimated_characters(source.training) if needs_size else 1
        return cls(source, *sides, size, holds_chats(sides[0]))

    @property
    def is_tokenized(self) -> bool:
        return not isinstance(self.source.training, Corpus)

    def packer(self, tokenizer: Any, length: int, training_length: int | None) -> TextRows | ChatRows:
        data = self.source.data
        shared = data.keep_special_tokens, data.max_left_out
        of_text: dict[str, Any] = {"separate_documents": data.separate_documents, "training_length": training_length}
        return packer_for(self.are_chats, tokenizer, length, *shared, **of_text)

    def longest_chat(self, tokenizer: Any) -> int:
        packer = self.packer(tokenizer, _LONGEST_CHAT_ROW, None)
        if not isinstance(packer, ChatRows):
            return 0
        splits: Any = filter(None, (self.source.training, self.source.validation))
        return max(longest_chat(packer, split) for split in splits)

    def rows(self, packer: TextRows | ChatRows) -> SourceRows:
        name = self.source.name
        if self.is_tokenized:
            rows, held_out = self.stored_rows(packer.tokenizer, packer.row_length)
            return SourceRows(name, rows, held_out, len(rows))
        logger.info("Tokenizing.")
        if self.source.data.streaming:
            check_sample(packer, self.training)
            rows = StreamedText(self.training, packer)
            size = max(1, round(self.characters * tokens_per_character(self.training, packer) / packer.row_length))
        else:
            rows = pack(packer, self.training)
            size = len(rows)
        # A single chat can be a large share of the validation text.
        lenient: dict[str, Any] = {"max_left_out": 1} if self.are_chats else {"training_length": None}
        return SourceRows(name, rows, pack(replace(packer, **lenient), self.validation, keep_remainder=True), size)

    def stored_rows(self, tokenizer: Any, length: int) -> tuple[Any, Any]:
        """Return a tokenized source's training and validation sequences.

        If it has no validation split, its last sequences are held out.
        """
        data = self.source.data
        rows, held_out = (
            x and x.rows(tokenizer, length, data.separate_documents) for x in (self.training, self.validation)
        )
        if held_out is None:
            if not 0 < data.validation_fraction < 1:
                raise InputError(f"The validation fraction must lie between 0 and 1; got {data.validation_fraction}.")
            last = max(2, int(min(len(rows), _TOKENS_TO_HOLD_OUT_OF // length) * data.validation_fraction))
            border = max(0, len(rows) - last)
            held_out = Subset(rows, range(border, len(rows)))
            rows = Subset(rows, range(border))
        if not len(rows) or not len(held_out):
            raise InputError(
                f"{self.source.name} has too few tokens to fill training and validation sequences of "
                f"{length:,} tokens. Add text, or lower data.row_length."
            )
        return rows, held_out


@dataclass(frozen=True)
class Texts:
    texts: list[Text]
    tokenizer: PreTrainedTokenizerBase

    @classmethod
    def prepare(cls, sources: list[OpenSource], base: str | None, vocab_size: int, saved: Path | None) -> "Texts":
        """Split the sources, and load or train the tokenizer.

        `base` is the model to start from, and `saved` is a checkpoint that holds the tokenizer of a run that is being
        resumed.
        """
        data = sources[0].data
        texts = [Text.of(source, needs_size=data.streaming or len(sources) > 1) for source in sources]
        is_saved = saved is not None and (saved / "tokenizer_config.json").exists()
        tokenizer = _tokenizer(texts, saved if is_saved else data.tokenizer or base, vocab_size)
        if base is not None and len(tokenizer) > vocab_size:
            raise InputError(
                f"The tokenizer has a larger vocabulary than the model in {base}. Use that model's own tokenizer."
            )
        if any(text.are_chats for text in texts):
            ensure_template(tokenizer)
        for text in texts:
            if isinstance(text.training, PreparedSplit):
                _require_its_tokenizer(text, tokenizer)
                text.training.check()
                text.validation.check()
            if isinstance(text.training, TokenFiles) and saved is None:
                text.training.check(tokenizer, data.separate_documents)
                if text.validation is not None:  # It may be the middle of one document.
                    text.validation.check(tokenizer, separate_documents=False)
        tokenizer.model_max_length = UNLIMITED_LENGTH
        return cls(texts, tokenizer)

    @property
    def teach_chats(self) -> bool:
        """Whether the run trains on chats, either as messages or as text rendered with the chat template."""
        has_chats = any(text.are_chats or text.source.data.keep_special_tokens for text in self.texts)
        return has_chats and bool(self.tokenizer.chat_template)

    def row_length(self, usual: int) -> int:
        """Choose the sequence length when the recipe does not set one.

        Prepared sequences have a fixed length, which for chats may be above `usual`.
        """
        for text in self.texts:
            if isinstance(text.training, PreparedSplit):
                has_chats = any(x.are_chats and x.is_tokenized for x in self.texts)
                return max(usual, finished_record(text.training.folder)["row_length"] * has_chats)
        longest = max(text.longest_chat(self.tokenizer) for text in self.texts)
        return usual if longest <= usual else max(usual, min(longest + -longest % _ROW_STEP, _LONGEST_CHAT_ROW))

    def pack(self, length: int, training_length: int) -> Mixture:
        data = self.texts[0].source.data  # These settings are the same for all sources.
        sources = []
        for text in self.texts:
            rows = text.rows(text.packer(self.tokenizer, length, min(training_length, length)))
            available = len(rows.validation)
            count = min(available, max(1, data.validation_tokens // length // len(self.texts)))
            chosen = Subset(rows.validation, [row * available // count for row in range(count)])
            sources.append(rows._replace(validation=chosen))
        return Mixture(sources, _weights(self.texts), length)


def _tokenizer(texts: list[Text], named: StrPath | None, vocab_size: int) -> PreTrainedTokenizerBase:
    prepared = next((text.training.folder for text in texts if isinstance(text.training, PreparedSplit)), None)
    if not (given := named or prepared):
        for text in texts:
            if text.is_tokenized:
                raise InputError(f"{text.source.name} holds token ids. Give the --tokenizer that made them.")
        return _new_tokenizer(texts, vocab_size, texts[0].source.data.tokenizer_characters)
    if (tokenizer := load_tokenizer(given)).eos_token_id is None:
        raise InputError("The tokenizer has no eos_token to end documents with. Choose one that has.")
    return tokenizer


def _require_its_tokenizer(text: Text, tokenizer: Any) -> None:
    def rules(tokenizer: Any) -> Any:
        return tokenizer.get_vocab(), tokenizer.eos_token_id, text.are_chats and tokenizer.chat_template

    if rules(load_tokenizer(text.training.folder)) != rules(tokenizer):
        remedy = "Prepare it with the --tokenizer or --from of this run, or of the run's other prepared data."
        raise InputError(f"{text.training.folder} was prepared with another tokenizer. {remedy}")


def _weights(texts: list[Text]) -> list[float] | None:
    options = [text.source.options for text in texts]
    return [own.get("weight", 1) for own in options] if any("weight" in own for own in options) else None


def _new_tokenizer(texts: list[Text], vocab_size: int, characters: int) -> PreTrainedTokenizerBase:
    """Train a tokenizer on about `characters` characters, taken from each source in proportion to its share."""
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
