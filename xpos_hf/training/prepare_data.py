"""The `prepare` function, which tokenizes and packs a corpus ahead of a training run."""

import dataclasses
import json
import logging
import re
import shutil
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock

from ..data import Corpus
from ..data.caching import digest
from ..data.left_out import LeftOut
from ..data.mixture.opening import OpenSource, open_sources
from ..data.mixture.source_rows import Text, Texts
from ..data.packing.chat_packer import ChatRows
from ..data.packing.sizes import estimated_characters
from ..data.packing.survey import check_sample
from ..data.prepared import writer
from ..data.prepared.record import FORMAT, RECORD, SPLITS, read_record, require_identity
from ..data.prepared.writer import PROGRESS, FileBatch, batches_of, description_of, tidy_up, write_shards
from ..errors import InputError
from ..support.folders import remove_if_empty, require_unused, write_atomically
from ..support.loading import StrPath, load_tokenizer
from ..support.manifest import own_files, remove_files, scratch_of, staged, write_manifest
from ..support.terminal import console, progress_bar
from ..support.workers import run_workers, usable_cores
from .models import model_config, row_length_of
from .recipe.schema import Recipe
from .recipe.sources import Source, chosen_sources

logger = logging.getLogger(__name__)

# These settings do not change what the shards hold, so they are not part of the prepared data's identity.
_NOT_OF_THE_ROWS = (
    "sources",
    "streaming",
    "validation_tokens",
    "separate_documents",
    "copying",
    "copying_drill_steps",
    "max_left_out",
)
_SECONDS_BETWEEN_LINES = 30


def prepare(
    recipe: Recipe,
    source: Source | Sequence[Source] | None,
    output: StrPath,
    *,
    jobs: int | None = None,
    overwrite: bool = False,
) -> dict[str, int]:
    """Tokenize and pack text ahead of training, and write the tokenizer and the packed sequences to `output`.

    Use this for a large corpus, then pass `output` to `train` as its source. The sequences are stored in Arrow files,
    called shards. If the call is interrupted, the same call resumes the work. Calls that run at the same time, on
    machines that share `output`, divide the work between them.

    Args:
        recipe: The recipe that you will train with. It determines the tokenizer, the sequence length and how the text
            is read.
        source: The text: a file, a folder, a glob, the name of a Hub dataset, or a list of these. A source with options
            of its own is a mapping, as for `train`. With `None`, the recipe's `data.sources` are used.
        output: The folder to write to.
        jobs: The number of worker processes, by default one per CPU core. The result does not depend on it.
        overwrite: Whether to replace data in `output` that was prepared from other text or with other settings.

    Returns:
        A dictionary with the training split's numbers of `rows` (sequences), `tokens`, `shards` and `bytes`.

    Example:
        >>> from xpos_hf.training import load_recipe, prepare
        >>> recipe = load_recipe("tiny", {"model.vocab_size": 270})
        >>> totals = prepare(recipe, "book.txt", "my-prepared-data", jobs=1)
        >>> totals["shards"]
        1
    """
    output = Path(output)
    jobs = usable_cores() if jobs is None else jobs
    if jobs < 1:
        raise InputError(f"--jobs must be at least 1; got {jobs}.")
    config = model_config(recipe, output)
    sources = open_sources(chosen_sources(source, recipe.data.sources), recipe.data)
    length = row_length_of(recipe, config)
    identity = _identity(recipe, config, length, sources)
    texts: list[Text] = []
    with _setting_up(output):
        if not _is_begun(output, identity, overwrite):
            first = Texts.prepare(sources, recipe.start_from, config.vocab_size, None)
            length = recipe.data.row_length or first.row_length(length)
            for text in first.texts:
                check_sample(_packer(text, first.tokenizer, length, config), text.training)
            _begin(output, first.tokenizer, {"identity": identity, "row_length": length, "sources": []})
            texts = first.texts

    texts = texts or [Text.of(source, needs_size=False) for source in sources]
    record = read_record(output)
    length = record["row_length"]
    tokenizer = load_tokenizer(output)  # Reload the tokenizer, as resumed calls and the run will.
    plan = [
        _batches(
            output, f"source-{index}/" * (len(sources) > 1), text, _packer(text, tokenizer, length, config), identity
        )
        for index, text in enumerate(texts, 1)
    ]
    batches = [batch for splits in plan for split in splits.values() for batch in split]
    listed = [shard for entry in record["sources"] for split in SPLITS for shard in entry[split]]
    with _setting_up(output):
        for batch in batches:
            batch.remove_damaged({output / shard["file"]: shard["checksum"] for shard in listed})
    if not all(batch.is_done for batch in batches):
        corpora: list[Any] = [source.training for source in sources]
        _write(output, batches, jobs, sum(map(estimated_characters, corpora)))
    with _setting_up(output):
        require_identity(output, identity)
        if not all(batch.is_done for batch in batches):
            raise InputError(f"Some shards disappeared from {output} during preparation. Run the same command again.")
        for text, splits in zip(texts, plan, strict=True):
            _report_left_out(text, splits)
        listed = [_listing(text, splits, output) for text, splits in zip(texts, plan, strict=True)]
        _record(output, {"identity": identity, "row_length": length, "sources": listed}, finished=True)
        tidy_up(output)

    shards = [shard for entry in listed for shard in entry["train"]]
    totals = {name: sum(shard[name] for shard in shards) for name in ("rows", "tokens", "bytes")}
    summary = f"{totals['tokens']:,} tokens in {totals['rows']:,} rows and {len(shards):,} shard(s)"
    logger.info("Prepared %s. Train on them with --data %s.", summary, output)
    return totals | {"shards": len(shards)}


def _identity(recipe: Recipe, config: Any, length: int, sources: list[OpenSource]) -> dict[str, Any]:
    """Return what identifies a preparation: its settings and its files.

    Files are identified by their sizes and times, since each task of a job array would otherwise have to read them all.
    """
    files = []
    for source in sources:
        if not isinstance(source.training, Corpus):
            raise InputError(f"{source.name} is tokenized already. Give it to `xpos-hf train` as it is.")
        splits: Any = filter(None, (source.training, source.validation))
        files.append([source.options, *(corpus.stamp for corpus in splits)])
    settings = dataclasses.asdict(recipe.data) | {"row_length": length}
    identity = {f"data.{name}": value for name, value in settings.items() if name not in _NOT_OF_THE_ROWS}
    identity |= (
        {} if recipe.data.tokenizer else {"start_from": recipe.start_from, "model.vocab_size": config.vocab_size}
    )
    return identity | {"the data": digest(files, writer.SHARD_CHARACTERS)}


@contextmanager
def _setting_up(folder: Path) -> Iterator[None]:
    """Lock the folder, so that the other tasks of a job array wait. If nothing was prepared in it, it is removed."""
    names = {entry.name for entry in folder.iterdir()} if folder.is_dir() else set()
    if folder.is_file() or (names and not names & {PROGRESS, RECORD}):
        require_unused(folder, "Choose a new or empty folder: --overwrite replaces only prepared data.")
    (folder / PROGRESS).mkdir(parents=True, exist_ok=True)
    with FileLock(folder / PROGRESS / "lock"):
        try:
            yield
        finally:
            if not (folder / RECORD).exists():
                shutil.rmtree(folder / PROGRESS, ignore_errors=True)
                remove_if_empty(folder)


def _is_begun(folder: Path, identity: dict[str, Any], overwrite: bool) -> bool:
    try:
        theirs = read_record(folder)["identity"] if (folder / RECORD).exists() else None
        if theirs and (changed := [key for key in theirs | identity if theirs.get(key) != identity.get(key)]):
            remedy = "Choose another --output, or pass --overwrite to replace it."
            raise InputError(f"{folder} holds prepared data that differs in {', '.join(changed)}. {remedy}")
    except InputError:
        if not overwrite:
            raise
        return False
    return bool(theirs)


def _begin(folder: Path, tokenizer: Any, record: dict[str, Any]) -> None:
    (folder / PROGRESS).mkdir(parents=True, exist_ok=True)  # A task that gave up may have taken it away.
    # Clear the identity first, so that an interruption cannot leave a mix of two preparations.
    _record(folder, record | {"identity": {}}, finished=False)
    shards = [file for file in _shards_in(folder) if description_of(file)]
    remove_files(folder, [*own_files(folder), *(file.relative_to(folder).as_posix() for file in shards)])
    for note in (folder / PROGRESS).glob("*.*"):
        note.unlink()
    write_manifest(folder, {})
    shutil.rmtree(scratch_of(folder), ignore_errors=True)
    with staged(folder) as scratch:
        tokenizer.save_pretrained(scratch)
    _record(folder, record, finished=False)


def _record(folder: Path, record: dict[str, Any], finished: bool) -> None:
    text = json.dumps({"format": FORMAT, "finished": finished} | record, indent=1)
    write_atomically(folder / RECORD, text)


def _shards_in(folder: Path) -> list[Path]:
    return [*folder.glob("*-*-*.arrow"), *folder.glob("source-*/*-*-*.arrow")]


def _packer(text: Text, tokenizer: Any, length: int, config: Any) -> Any:
    """Return a packer that always records document lengths, so that a run can choose whether to separate them."""
    warns_below = min(config.training_length, length) if text.source.data.separate_documents else None
    packer = text.packer(tokenizer, length, warns_below)
    return packer if isinstance(packer, ChatRows) else dataclasses.replace(packer, separate_documents=True)


def _batches(folder: Path, prefix: str, text: Text, packer: Any, identity: Any) -> dict[str, list[FileBatch]]:
    """Group each split's files into batches of work. Held-out text lies near the start, and is one batch."""
    training = text.source.training
    validation = text.source.validation
    files: list[Any] = [batches_of(x.files) if isinstance(x, Corpus) else [None] for x in (training, validation)]
    return {
        split: [
            FileBatch(folder, f"{prefix}{split}-{at:05}", side, x, packer, identity) for at, x in enumerate(batches)
        ]
        for split, side, batches in zip(SPLITS, (text.training, text.validation), files, strict=True)
    }


def _write(folder: Path, batches: list[FileBatch], jobs: int, characters: float) -> None:
    kinds = Counter[str]()
    lines = [time.monotonic()]
    expected = len(batches) / 2 + characters / writer.SHARD_CHARACTERS

    def warn(record: logging.LogRecord) -> None:
        kinds[kind := re.sub(r"\d[\d,]*", "N", record.getMessage())] += 1
        if kinds[kind] == 1:
            logger.warning("In part of the text: %s", record.getMessage())

    def tick() -> None:
        if not console.is_terminal and time.monotonic() - lines[-1] < _SECONDS_BETWEEN_LINES:
            return
        done = len(_shards_in(folder))
        lines[0] = time.monotonic()
        total = max(round(expected), done + 1)
        bar.update(task, completed=done, total=total)
        if console.is_terminal:
            bar.start()  # Only now, since its thread must not be running when the workers fork.
        else:
            logger.info("%s of about %s shards are written.", f"{done:,}", f"{total:,}")

    logger.info("Tokenizing with %d process(es).", jobs)
    bar = progress_bar(console.is_terminal, transient=True)
    task = bar.add_task("Writing shards")
    try:
        run_workers(partial(write_shards, batches), jobs, warn, tick)
    finally:
        bar.stop()
    for kind, count in kinds.items():
        if count > 1:
            logger.warning(
                "%d more part(s) of the text gave a similar warning (N stands for a number): %s", count - 1, kind
            )


def _report_left_out(text: Text, splits: dict[str, list[FileBatch]]) -> None:
    for split, batches in splits.items():
        for kind in ("unread", "unpacked"):
            total = LeftOut()
            for batch in batches:
                total.merge(batch.left_out(kind))
            is_lenient = (split, kind) == ("validation", "unpacked")  # A single chat can be a large share of it.
            total.report(1 if is_lenient else text.source.data.max_left_out, text.source.name)


def _listing(text: Text, splits: dict[str, list[FileBatch]], folder: Path) -> dict[str, Any]:
    source = text.source
    data = text.source.data
    entry: dict[str, Any] = {"name": source.name, "weight": source.options.get("weight"), "chats": text.are_chats}
    entry["keep_special_tokens"] = data.keep_special_tokens
    entry["trained_on"] = source.trained_on
    for split, batches in splits.items():
        shards: list[dict[str, Any]] = entry.setdefault(split, [])
        for file in (file for batch in batches for file in batch.shards or ()):
            if (description := description_of(file)) is None:
                raise InputError(f"{file} is not a complete shard. Move it away, and run the same command again.")
            shards.append({"file": file.relative_to(folder).as_posix(), "bytes": file.stat().st_size} | description)
        if not sum(shard["rows"] for shard in shards):
            raise InputError(f"{source.name} has too little text to fill the split {split!r}.")
    return entry
