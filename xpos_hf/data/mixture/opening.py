"""Opening a run's sources, each of which holds text, prepared sequences, or token ids from another tool."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...errors import InputError
from ..caching import digest
from ..prepared import record
from ..prepared.record import PreparedSplit
from ..prepared.token_files import TokenFiles
from ..provenance import Trained, describe_training
from ..readers.corpus import Corpus, Splits
from ..readers.splits import ALL, names_held_out_text
from ..settings import DataSettings, name_of

logger = logging.getLogger(__name__)

Split = Corpus | PreparedSplit | TokenFiles


@dataclass(frozen=True)
class OpenSource:
    """An opened source. `options` are the source's own, and `data` is the recipe's settings with them applied."""

    name: str
    options: dict[str, Any]
    data: DataSettings
    training: Split
    validation: Split | None
    prepared_chats: bool = False

    @property
    def trained_on(self) -> Trained | None:
        """A record of the files that are trained on, or `None` for token ids from another tool."""
        if isinstance(self.training, PreparedSplit):
            return record.finished_record(self.training.folder)["sources"][self.training.source].get("trained_on")
        if isinstance(self.training, Corpus):
            return describe_training(self.training, None if self.validation else self.data.validation_fraction)
        return None


def open_sources(
    sources: list[dict[str, Any]], shared: DataSettings, splits: type[Splits] = Splits, refuses_held_out: bool = True
) -> list[OpenSource]:
    opened: list[OpenSource] = []
    for source in sources:
        options = {key: value for key, value in source.items() if key != "path"}
        data = replace(shared, **{key: value for key, value in options.items() if key != "weight"})
        if ((folder := Path(source["path"]).expanduser()) / record.RECORD).is_file():
            new = list(_prepared(folder, options, data))
        else:
            if refuses_held_out and len(sources) > 1 and not data.split:
                _refuse_held_out(source["path"])
            new = [OpenSource(name_of(source), options, data, *_open_splits(splits, source["path"], data))]
        if new[0].training in [earlier.training for earlier in opened]:
            raise InputError(
                f"{source['path']} is given twice. "
                "To train on it more often, give it once with a weight: PATH,weight=2."
            )
        opened += new
    names = [source.name for source in opened]
    opened = [x if names.count(x.name) == 1 else replace(x, name=f"{x.name} ({at})") for at, x in enumerate(opened, 1)]
    is_text = [isinstance(source.training, Corpus) for source in opened]
    if shared.streaming and any(is_text) and not all(is_text):
        raise InputError(
            f"{names[is_text.index(False)]} is already tokenized, and cannot be mixed with a stream. "
            "Leave out --streaming, or run `xpos-hf prepare` on the other sources first."
        )
    return opened


def checksum_of_sources(sources: list[OpenSource]) -> str:
    if len(sources) == 1 and not sources[0].options:
        return sources[0].training.identity
    return digest([(source.training.identity, sorted(source.options.items())) for source in sources])


def _open_splits(kind: type[Splits], path: str, data: DataSettings) -> tuple[Split, Split | None]:
    """Return the training split and the validation split, if there is one, as text or as token ids."""
    reading = ("text_column", "config", "separator", "encoding", "streaming", "max_left_out")
    splits = kind(path, **{name: getattr(data, name) for name in reading})
    training = splits.open(data.split or ("train" if "train" in splits.names else None))
    validation = None
    if data.validation_split is not None:
        validation = splits.open(data.validation_split, option="data.validation_split")
    elif (data.split or "").lower() != ALL:
        if "validation" in splits.names and splits.open("validation") != training:
            validation = splits.open("validation")
        if unused := [name for name in splits.names if splits.open(name) not in (training, validation)]:
            logger.info("%s also has the split(s) %s, which the run does not read.", path, ", ".join(unused))
    if (ids := TokenFiles.of(training, data.text_column)) is None:
        return training, validation
    return ids, validation and TokenFiles(validation)


def _refuse_held_out(path: str) -> None:
    if names_held_out_text(Path(path)):
        raise InputError(
            f"{path} is named like a validation or test file, but every --data source is used for training. "
            "To validate on it, give the folder that holds both it and the training files. "
            f"To train on it, give '{path},split=all'."
        )


def _prepared(folder: Path, options: dict[str, Any], data: DataSettings) -> Iterator[OpenSource]:
    """Yield each source in a prepared folder. A weight that is given for the folder is divided among them."""
    if others := sorted(options.keys() - {"weight"}):
        raise InputError(
            f"{folder} holds prepared data, so the option {others[0]} can no longer act on it. "
            "Remove the option, or apply it when you prepare the data."
        )
    listed = record.finished_record(folder)["sources"]
    is_weighted = any(entry["weight"] for entry in listed)
    weights = [entry["weight"] or 1 if is_weighted else sum(x["rows"] for x in entry["train"]) for entry in listed]
    if options:
        weights = [weight / sum(weights) * options["weight"] for weight in weights]
    for index, (entry, weight) in enumerate(zip(listed, weights, strict=True)):
        own = replace(data, keep_special_tokens=entry["keep_special_tokens"])
        training, validation = (PreparedSplit(folder, index, split) for split in record.SPLITS)
        weighting = {"weight": weight} if options or is_weighted else {}
        yield OpenSource(entry["name"], weighting, own, training, validation, entry["chats"])
