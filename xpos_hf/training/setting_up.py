"""Setting up a run before its first step: reading and packing its data, and building its model and plan."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from transformers import TrainingArguments, set_seed

from ..check.preflight import compare_with_cpu
from ..data.mixture.exercises import exercises_for
from ..data.mixture.long_rows import LongRows
from ..data.mixture.opening import OpenSource, checksum_of_sources, open_sources
from ..data.mixture.order import Batch, Mixture
from ..data.mixture.recalling import RecallExercises
from ..data.mixture.source_rows import Texts
from ..data.provenance import trained_on
from ..data.settings import DataSettings
from ..errors import InputError, first_line
from ..support.loading import parse_dtype
from ..support.processes import on_each, on_main, rank
from ..text.prompt_format import prompt_format_of
from . import legacy
from .callbacks.samples import sample_prompt
from .checkpoints.keeping import step_of
from .checkpoints.run_folder import RunFolder
from .distributed.backends import fit_deepspeed, whole_weights
from .dry_run import costs
from .dry_run.plan import RunPlan
from .models import build_model, row_length_of, stop_at_end_of_turn, with_lora
from .recipe.arguments import SETUP_ERRORS, data_seed, fit_batch, use_one_device
from .recipe.schema import Recipe

logger = logging.getLogger(__name__)


class RunSources:
    """A run's sources, opened on first use by the rules of the run's format version."""

    def __init__(self, sources: list[dict[str, Any]], data: DataSettings) -> None:
        self._arguments = sources, data
        self._opened: dict[Callable[..., list[OpenSource]], list[OpenSource]] = {}

    def opened(self, run_format: int) -> list[OpenSource]:
        return self._open(open_sources if run_format > 3 else legacy.todays_sources)

    def checksum(self, run_format: int) -> str:
        return checksum_of_sources(self._open(open_sources if run_format > 3 else legacy.recorded_sources))

    def has_other_files(self, run_format: int) -> bool:
        """Whether the current rules select different files than a run of that format began with."""
        return run_format <= 3 and checksum_of_sources(self.opened(run_format)) != self.checksum(run_format)

    def _open(self, how: Callable[..., list[OpenSource]]) -> list[OpenSource]:
        if how not in self._opened:
            self._opened[how] = how(*self._arguments)
        return self._opened[how]


class Data(NamedTuple):
    texts: Texts
    mixture: Mixture
    batch: Batch
    keeps_stream_state: bool  # Whether a checkpoint's saved position in a stream is valid for these files.


@dataclass(frozen=True)
class Run:
    """A run that is ready for its first step. `config` and `parameters` are the model's without any adapter."""

    folder: RunFolder
    data: Data
    plan: RunPlan
    model: Any
    config: Any
    parameters: int
    prompt: list[int]


def read_texts(folder: RunFolder, sources: RunSources, vocab_size: int) -> Texts:
    """Check the data, and load or train the tokenizer."""
    base = folder.recipe.start_from
    opened = sources.opened(folder.format)
    inherited = trained_on(base) if base else None
    folder.trained_on = [*filter(None, (source.trained_on for source in opened)), *(inherited or ())]
    texts = Texts.prepare(opened, base, vocab_size, folder.checkpoint)
    if folder.checkpoint is not None:
        logger.info("Resuming from %s.", folder.checkpoint)
    if folder.format <= 3:
        logger.warning(
            "An earlier release began this run. It keeps its weights, optimizer state and step, but now reads its "
            "data by today's rules, which %s. CHANGELOG.md lists the differences.",
            "train on other files of it" if sources.has_other_files(folder.format) else "may cut or order it otherwise",
        )
    return texts


def config_and_row_length(folder: RunFolder, config: Any) -> tuple[Any, int]:
    """Return the config and the sequence length, adapted for an older run. `config` is what a new run would use."""
    row_length = row_length_of(folder.recipe, config)
    if folder.format <= 4:
        config, row_length = legacy.config_as_begun(folder.recipe, folder.path, folder.format, folder.checkpoint)
    if folder.format <= 5 and config.global_layers:
        config = legacy.with_unshifted_keys(config)
        if folder.recipe.data.copying:
            logger.warning("An earlier release began this run. It keeps its model, but gets today's recall exercises.")
    return config, row_length


def pack_rows(folder: RunFolder, texts: Texts, args: TrainingArguments, row_length: int, span: int) -> Mixture:
    """Pack all sources. `row_length` may grow to fit chats, and `span` is the model's training length."""
    recipe = folder.recipe
    length = row_length if recipe.data.row_length else on_main(lambda: texts.row_length(row_length))
    if length > row_length:
        logger.info(
            "Using sequences of %s tokens to fit the chats. To choose the length, set data.row_length.", f"{length:,}"
        )
    if recipe.training.get("tokens_per_step"):  # So that a micro-batch of longer rows takes no more memory.
        args.per_device_train_batch_size = max(args.per_device_train_batch_size * row_length // length, 1)
    # The first process goes ahead, since nodes may share a cache whose locks do not reach them all.
    pack = partial(texts.pack, length, span)
    first = on_each(lambda: pack() if rank() == 0 else None)
    return on_each(lambda: first or pack())


def share_out_batch(folder: RunFolder, args: TrainingArguments, row_length: int) -> Batch:
    if not legacy.began_on_all_gpus(args, folder.format, folder.checkpoint):
        use_one_device(args)
    batch = fit_batch(args, folder.recipe.training.get("tokens_per_step"), row_length)
    fit_deepspeed(args, batch.is_global)
    return batch


def build_run(folder: RunFolder, data: Data, args: TrainingArguments, config: Any) -> Run:
    """Build the model, check it on its device, and plan the steps."""
    recipe = folder.recipe
    tokenizer = data.texts.tokenizer
    first_row = data.mixture.validation_rows[0]["input_ids"]
    with blaming_the_recipe(), whole_weights(args):
        set_seed(args.seed)
        plain = build_model(recipe, config, tokenizer)
        if data.texts.teach_chats:
            stop_at_end_of_turn(plain, tokenizer)
            plain.config.prompt_format = prompt_format_of(tokenizer)
        dtype = parse_dtype(costs.precision(args)) or torch.float32
        on_each(lambda: compare_with_cpu(plain, first_row, args.device, dtype))
        parameters = plain.num_parameters()
        model = with_lora(plain, recipe) if recipe.lora.rank else plain
        plan = _plan(recipe, model, data, args)
        is_chat = any(text.are_chats for text in data.texts.texts)
        prompt = sample_prompt(tokenizer, recipe.card.prompt, is_chat, first_row)
    if folder.checkpoint is not None and step_of(folder.checkpoint) > plan.steps:
        raise InputError(f"{folder.checkpoint} is past the run's {plan.steps:,} steps. Raise training.max_steps.")
    return Run(folder, data, plan, model, plain.config, parameters, prompt)


def _plan(recipe: Recipe, model: Any, data: Data, args: TrainingArguments) -> RunPlan:
    tokenizer = data.texts.tokenizer
    seed = data_seed(args)
    exercises = exercises_for(recipe.data, recipe.start_from is not None, model.config, tokenizer, seed)
    plan = RunPlan.of(model, args, data.mixture, data.batch, recipe.uses_muon, exercises)
    has_medleys = isinstance(exercises, RecallExercises)
    long_rows = LongRows.of(recipe.data, data.mixture, data.batch, plan.steps, tokenizer, seed, has_medleys)
    return plan.ending_with(long_rows, model, recipe.uses_muon) if long_rows else plan


@contextmanager
def blaming_the_recipe(has_started: Callable[[], bool] = bool) -> Iterator[None]:
    """Report an error before the first step without a traceback, since its cause is most likely a setting."""
    try:
        yield
    except SETUP_ERRORS as error:
        if has_started() or isinstance(error, InputError):
            raise
        raise InputError(f"The recipe cannot work: {first_line(error)}") from error
