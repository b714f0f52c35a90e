"""All that unfinished runs of earlier formats need. A run keeps the format that it began in, and so its results.

| Up to format | |
|---|---|
| 1 | The shipped recipes used AdamW, a stream read its files in order, and one process used all GPUs |
| 2 | A stream saved no state, and DeepSpeed did not clip |
| 3 | The shipped recipes had the paper's scale base, blocks did not follow rows, and data was read less strictly |
"""

import copy
import json
import random
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import datasets
import numpy as np
from transformers import TrainingArguments

from ..data.left_out import LeftOut
from ..data.mixture.opening import Opening, OpenSource
from ..data.mixture.order import Batch, Mixture
from ..data.packing.chat_packer import ChatRows
from ..data.packing.chat_targets import Example
from ..data.packing.packed_dataset import endless_rows, packer_for
from ..data.packing.text_packer import TextRows
from ..data.prepared.bin_files import FlatFile
from ..data.prepared.id_tables import IDS, IdRow, Marks, table_rows
from ..data.prepared.token_files import TokenFiles
from ..data.readers.corpus import Corpus, Splits
from ..data.readers.finding_files import Files, find_files
from ..data.readers.formats import FORMATS
from ..data.readers.splits import USUAL_NAME, split_of, without_repeats
from ..data.settings import DataSettings
from ..support.loading import load_config
from ..text.control_tokens import ControlTokens
from ..text.extraction import EXTRACTORS
from ..text.messages import Chat
from ..text.templates import ChatTemplate
from .models import model_config
from .recipe.adamw import ADAMW_SETTINGS
from .recipe.identity import identity_of
from .recipe.schema import Recipe, load_recipe, set_or_remove, shipped_recipes
from .rules import Rules

# In format 1, the batch also grew with the number of devices.
FORMAT_1_SETTINGS = ADAMW_SETTINGS | {
    name: ADAMW_SETTINGS[name]
    | {"training.tokens_per_step": None, "training.gradient_accumulation_steps": micro_batches}
    for name, micro_batches in {"small": 32, "medium": 64}.items()
}


class _LegacySplits(Splits):
    """Fewer names tell a split, and they count only if every file has one. No text is extracted from markup."""

    def find_files(self, config: str | None) -> Files:
        name_of = partial(split_of, patterns=[USUAL_NAME])
        found = find_files(self._source, config, name_of, FORMATS.keys() - EXTRACTORS.keys())
        if found.declared is None and None in (name_of(file, found.root) for file in found.paths):
            return found._replace(declared={"train": without_repeats(found.paths)})
        return found

    def open(self, split: str | None, option: str = "--split") -> Corpus:
        return replace(super().open(split, option), read_as_plain_text=tuple(EXTRACTORS))


class _LegacyTokenFiles(TokenFiles):
    """Only EOS ends a document, and only an attention mask tells padding. The run has checked them already."""

    def check(self, tokenizer: Any, separate_documents: bool) -> None:
        pass

    def _marks(self, tokenizer: Any) -> Marks:
        return Marks(tokenizer.eos_token_id, None, None)

    def _open_bin(self, file: str, vocab_size: int, stated_type: str | None) -> FlatFile:
        return super()._open_bin(file, vocab_size, stated_type)._replace(starts=None)

    def _documents(self, file: str, vocab_size: int, marks: Marks) -> Iterator[IdRow]:
        def unmasked() -> Iterator[np.ndarray]:
            for row in table_rows(self.corpus, file):
                ids = np.asarray([] if row.get(IDS) is None else row[IDS], np.float64).astype(np.int64)
                mask = row.get("attention_mask")
                yield ids if mask is None or not len(mask) else ids[np.asarray(mask, np.float64) != 0]

        first = [len(ids) for ids in islice(unmasked(), 100)]
        is_packed = len(set(first[:-1])) == 1 and len(first) > 2
        for ids in filter(len, unmasked()):
            yield IdRow(ids if is_packed or ids[-1] == marks.end else np.append(ids, marks.end), ids[:0])


class _LegacyTextRows(TextRows):
    def cut_tags(self, control: ControlTokens, text: str) -> list[str]:
        return [text]


class _LegacyChatRows(ChatRows):
    """The template gets a chat as it is, and a long one goes on in other rows."""

    def adapted(self, template: ChatTemplate, chat: Chat) -> Chat:
        return chat

    def fitted(self, example: Example, left_out: LeftOut) -> list[Example]:
        tokens, is_target = example
        parts = (slice(start, start + self.row_length) for start in range(0, len(tokens), self.row_length))
        return [(tokens[part], is_target[part]) for part in parts]


class _LegacyOpening(Opening):
    splits = _LegacySplits
    token_files = _LegacyTokenFiles

    def open(
        self, path: str, name: str, options: dict[str, Any], data: DataSettings, is_one_of_several: bool
    ) -> OpenSource:
        source = super().open(path, name, options, replace(data, max_left_out=1), is_one_of_several=False)
        return replace(source, packer_for=_packer_for)


class _Format3(Rules):
    opening = _LegacyOpening()
    fits_rows_to_chats = False

    def recipe_as_begun(self, recipe: Recipe, identity: dict[str, Any]) -> Recipe:
        return _with_its_decay(recipe, identity)

    def config_and_row_length(self, recipe: Recipe, output: Path) -> tuple[Any, int]:
        model = recipe.model
        if recipe.start_from is not None:
            model = {"attention_block_size": load_config(recipe.start_from).attention_block_size} | model
        config = model_config(replace(recipe, model=model, data=replace(recipe.data, row_length=None)), output)
        return config, recipe.data.row_length or config.training_length


class _Format2(_Format3):
    clips_in_deepspeed = False
    shuffles_files = True

    def dataset(self, mixture: Mixture, batch: Batch, seed: int, skipped_batches: int) -> Any:
        if not mixture.streaming:
            return mixture.stored_rows(batch)
        streams = [
            partial(endless_rows, source.training.packer, source.training.documents, seed + index, self.shuffles_files)
            for index, source in enumerate(mixture.sources)
        ]
        rows = partial(_interleaved, streams, mixture.shares, batch, mixture.padding_row, seed)
        dataset = datasets.IterableDataset.from_generator(rows)
        return dataset.skip(skipped_batches * (batch.rows + batch.padding_rows)) if skipped_batches else dataset


class _Format1(_Format2):
    shuffles_files = False

    def recipe_as_begun(self, recipe: Recipe, identity: dict[str, Any]) -> Recipe:
        return _with_adamw(super().recipe_as_begun(recipe, identity), identity)

    def choose_devices(self, args: TrainingArguments, checkpoint: Path | None) -> None:
        """One that began on all GPUs goes on so."""
        state = json.loads((checkpoint / "trainer_state.json").read_bytes()) if checkpoint else {}
        if state.get("train_batch_size") != args.train_batch_size:
            super().choose_devices(args, checkpoint)


def rules_of(run_format: int) -> Rules:
    return {1: _Format1, 2: _Format2, 3: _Format3}.get(run_format, Rules)()


def _packer_for(*args: Any, **kwargs: Any) -> TextRows | ChatRows:
    packer = packer_for(*args, **kwargs)
    return (_LegacyChatRows if isinstance(packer, ChatRows) else _LegacyTextRows)(**vars(packer))


def _interleaved(streams: list[Any], shares: list[float], batch: Batch, padding: Any, seed: int) -> Iterator[Any]:
    generator = random.Random(seed)
    readers = [stream() for stream in streams]
    while True:
        yield from map(next, generator.choices(readers, shares, k=batch.rows))
        yield from [padding] * batch.padding_rows


def _with_adamw(recipe: Recipe, identity: dict[str, Any]) -> Recipe:
    """Put a shipped recipe's earlier settings back, where `recipe` has today's and the run had those."""
    ours = identity_of(recipe)
    changed = set().union(*FORMAT_1_SETTINGS.values())
    for name, earlier in FORMAT_1_SETTINGS.items():
        begun = copy.deepcopy(recipe)
        today = identity_of(load_recipe(name))
        for key, value in earlier.items():
            if ours.get(key) == today.get(key) and identity.get(key) == value:
                set_or_remove(begun, key, value)
        if all(identity_of(begun).get(key) == identity.get(key) for key in changed):
            return begun
    return recipe


def _with_its_decay(recipe: Recipe, identity: dict[str, Any]) -> Recipe:
    """Take back the scale base that a shipped recipe now has, and give back the length that it had under --from."""
    begun = copy.deepcopy(recipe)
    model = recipe.model
    if "model.xpos_scale_base" not in identity and model.get("xpos_scale_base") == 2 * model.get("training_length", 0):
        del begun.model["xpos_scale_base"]
    shipped = {load_recipe(name).model.get("training_length") for name in shipped_recipes()}
    if recipe.start_from and "training_length" not in model and identity.get("model.training_length", 0) in shipped:
        begun.model["training_length"] = identity["model.training_length"]
    return begun
