"""A whole run: from a recipe and a source of text to a folder that loads."""

import dataclasses
import logging
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import set_seed

from ..data.mixture.exercises import exercises_for
from ..data.mixture.long_rows import LongRows
from ..data.mixture.opening import OpenSource, checksum_of_sources, open_sources
from ..data.mixture.order import Mixture
from ..data.mixture.source_rows import Texts
from ..data.provenance import trained_on
from ..data.settings import DataSettings
from ..errors import InputError, first_line
from ..hub import cards
from ..hub.privacy import public_sources
from ..support.folders import locked
from ..support.loading import StrPath, load_model, parse_dtype
from ..support.manifest import scratch_of, staged
from ..support.model_files import copy_legal_files
from ..support.plots import plot_training
from ..support.processes import on_each, on_main, pause_at_exit, rank
from ..support.signals import StopRequest, stop
from ..support.terminal import console, printable
from ..text.prompt_format import prompt_format_of
from .callbacks.guard import Guard
from .callbacks.progress import Report, duration
from .callbacks.samples import sample_prompt, sample_text
from .callbacks.validation import metric_name
from .checkpoints.changes import Continuation
from .checkpoints.keeping import last_whole_checkpoint, step_of
from .checkpoints.outcome import describe_outcome
from .checkpoints.run_folder import RunFolder
from .checkpoints.uploads import Uploads
from .distributed.agreement import require_same_files, require_same_recipe
from .distributed.backends import fit_deepspeed, require_same_engine, whole_weights
from .distributed.nodes import Nodes
from .dry_run import costs
from .dry_run.plan import RunPlan
from .dry_run.preflight import compare_with_cpu
from .dry_run.preview import first_rows, print_rows
from .dry_run.stopwatch import Stopwatch
from .legacy import rules_of
from .models import (
    base_checksum,
    build_model,
    merge_adapter,
    stop_at_end_of_turn,
    with_lora,
)
from .muon import MuonFactory
from .recipe.arguments import SETUP_ERRORS, data_seed, fit_batch, training_arguments
from .recipe.schema import Recipe
from .recipe.sources import Source, as_recorded, chosen_sources, parse_sources
from .rules import RUN_FORMAT, Rules
from .trainer import RecipeTrainer

logger = logging.getLogger(__name__)


def train(
    recipe: Recipe,
    source: Source | Sequence[Source] | None,
    output: StrPath,
    *,
    overwrite: bool = False,
    dry_run: bool = False,
    continue_run: bool = False,
    checkpoint: StrPath | int | None = None,
    skip_batches: int = 0,
) -> dict[str, float]:
    """Train, or resume, and leave the model, tokenizer, card, recipe and loss plot in `output`.

    Ctrl-C and SIGTERM save a checkpoint at the next step, and then raise `KeyboardInterrupt` or `SystemExit`.

    Args:
        source: As for `load_documents`, or a list of such. One with options of its own is a mapping, such as
            `{"path": "chats.jsonl", "weight": 3}`. `None` takes the recipe's `data.sources`.
        overwrite: Replace a finished run, or another recipe's. A folder that holds no run is never replaced.
        dry_run: Only print the plan and a row of each source, and time a few steps. Nothing is written to `output`.
        continue_run: Go on with the run in `output`, finished or not, although the recipe has another schedule. What
            came after the checkpoint moves into a subfolder, or is deleted with `overwrite`.
        checkpoint: With `continue_run`: a step, or the path of any run's checkpoint. By default the last.
        skip_batches: With `continue_run`: leave out the data of so many steps.

    Returns:
        The `eval_loss` and `eval_perplexity` of the saved model and, with several sources, each one's
        `eval_NAME_loss` and `eval_NAME_perplexity`. From a dry run: `parameters`, `tokens`, `bytes` and `seconds`.
    """
    if skip_batches < 0 or (not continue_run and (skip_batches or checkpoint is not None)):
        raise InputError("--checkpoint and --skip-batches need --continue, and the batches must be 0 or more.")
    asked = Continuation(None if checkpoint is None else str(checkpoint), skip_batches) if continue_run else None
    sources = chosen_sources(source, recipe.data.sources)
    is_only_a_path = bool(parse_sources(source)) and len(sources) == len(sources[0]) == 1
    recorded = [] if is_only_a_path else [as_recorded(source) for source in sources]
    recipe = dataclasses.replace(recipe, data=dataclasses.replace(recipe.data, sources=recorded))
    with ExitStack() as exits:
        run = _Run(recipe, sources, Path(output), asked, exits)
        pause_at_exit()
        return run.dry_run(overwrite) if dry_run else run.run(overwrite)


class _OpenedSources:
    """Which files a run reads depends on its format. This goes to the other processes, so it is no closure."""

    def __init__(self, sources: list[dict[str, Any]], data: DataSettings) -> None:
        self._sources = sources
        self._data = data
        self._opened: dict[int, list[OpenSource]] = {}

    def by_rules_of(self, run_format: int) -> list[OpenSource]:
        if run_format not in self._opened:
            self._opened[run_format] = open_sources(self._sources, self._data, rules_of(run_format).opening)
        return self._opened[run_format]

    def checksum(self, run_format: int) -> str:
        return checksum_of_sources(self.by_rules_of(run_format))


class _Run:
    def __init__(
        self, recipe: Recipe, sources: list[dict[str, Any]], output: Path, asked: Continuation | None, exits: ExitStack
    ) -> None:
        self.sources = sources
        self.output = output
        self.asked = asked
        self.exits = exits
        self.request = StopRequest()
        self.started = False
        self.uploads: Uploads | None = None
        self._follow(recipe, Rules())

    def _follow(self, recipe: Recipe, rules: Rules) -> None:
        self.recipe = recipe
        self.rules = rules
        self.config, self.row_length = rules.config_and_row_length(recipe, self.output)
        self.args = training_arguments(recipe, self.output)

    def run(self, overwrite: bool) -> dict[str, float]:
        checkpoint = self._set_up(overwrite, writes=True)
        with ExitStack() as self.listening:
            try:
                with self._blaming_the_recipe():
                    trainer = self._trainer(self._take_folder)
                    if checkpoint is not None:
                        on_main(lambda: require_same_engine(checkpoint, trainer.accelerator.state))
                    trainer.train(checkpoint and self.nodes.hand_out(checkpoint))
                metrics = self._save(trainer)
            except (KeyboardInterrupt, SystemExit):
                self._report_stop()
                raise
        if self.uploads:
            if self.request.signal:
                logger.warning("Stopped before the last push. Send the model with `xpos-hf push`.")
                stop(self.request.signal)
            self.uploads.wait()
            self.uploads.push_model()
        return metrics

    def dry_run(self, overwrite: bool) -> dict[str, float]:
        checkpoint = self._set_up(overwrite, writes=False)
        figures = {"parameters": self.plan.parameters, "tokens": self.plan.tokens, "bytes": self.plan.memory}
        rows = first_rows(self.plan, self.dataset)
        if self.args.process_index == 0:
            print_rows(rows, self.plan, self.texts.tokenizer)
        stopwatch = Stopwatch(self.plan, step_of(checkpoint) if checkpoint else 0)
        with tempfile.TemporaryDirectory() as scratch, self._blaming_the_recipe():
            stopwatch.silence(self.args, scratch)
            trainer = self._trainer(lambda: None)
            trainer.remove_callback(Report)
            trainer.add_callback(stopwatch)
            trainer.train()
        if self.args.process_index == 0:
            left = " for the rest" * bool(checkpoint)
            console.print(f"{'Time':<12}about {duration(stopwatch.seconds)}{left}, by a few real steps")
        return figures | {"seconds": stopwatch.seconds}

    def _set_up(self, overwrite: bool, writes: bool) -> Path | None:
        """All up to the model and the plan. Returns the checkpoint to resume from."""
        require_same_recipe(self.recipe, self.sources)
        self.folder, self.texts, self.base, checkpoint = on_main(lambda: self._prepare(overwrite, writes))
        if self.folder.recipe != self.recipe or self.folder.format != RUN_FORMAT:
            self._follow(self.folder.recipe, rules_of(self.folder.format))
        require_same_files(self.recipe, [text.source for text in self.texts.texts], self.args.local_process_index == 0)
        self.nodes = Nodes.find(self.output, self.args, self.exits) if writes else Nodes(self.output)
        self.args.output_dir = str(self.nodes.folder)
        if self.rules.fits_rows_to_chats and not self.recipe.data.row_length:
            self._fit_rows_to_chats()
        mixture = self._pack()
        self.rules.choose_devices(self.args, checkpoint)
        batch = fit_batch(self.args, self.recipe.training.get("tokens_per_step"), mixture.row_length)
        fit_deepspeed(self.args, batch.is_global, self.rules.clips_in_deepspeed)
        skipped = sum(change.skipped_batches for change in self.folder.changes)
        self.dataset = self.rules.dataset(mixture, batch, data_seed(self.args), skipped)
        with self._blaming_the_recipe(), whole_weights(self.args):
            set_seed(self.args.seed)
            model = build_model(self.recipe, self.config, self.texts.tokenizer)
            if self.texts.teach_chats:
                stop_at_end_of_turn(model, self.texts.tokenizer)
                model.config.prompt_format = prompt_format_of(self.texts.tokenizer)
            dtype = parse_dtype(costs.precision(self.args)) or torch.float32
            row = mixture.validation_rows[0]["input_ids"]
            on_each(lambda: compare_with_cpu(model, row, self.args.device, dtype))
            self.config = model.config
            self.parameters = model.num_parameters()
            self.model = with_lora(model, self.recipe) if self.recipe.lora.rank else model
            is_pretrained = self.recipe.start_from is not None
            exercises = exercises_for(
                self.recipe.data, is_pretrained, self.config, self.texts.tokenizer, data_seed(self.args)
            )
            self.plan = RunPlan.of(self.model, self.args, mixture, batch, self._uses_muon, exercises)
            steps = self.plan.steps
            if long := LongRows.of(self.recipe.data, mixture, batch, steps, self.texts.tokenizer, data_seed(self.args)):
                self.plan = self.plan.ending_with(long, self.model, self._uses_muon)
        if checkpoint is not None and step_of(checkpoint) > self.plan.steps:
            raise InputError(f"{checkpoint} is past the run's {self.plan.steps:,} steps. Raise training.max_steps.")
        if self.args.process_index == 0:
            console.print(printable(self.plan.describe()))
            self.plan.warn()
        return checkpoint

    @property
    def _uses_muon(self) -> bool:
        return self.recipe.training.get("optim") == "muon"

    @contextmanager
    def _blaming_the_recipe(self) -> Iterator[None]:
        """For what fails before the first step."""
        try:
            yield
        except SETUP_ERRORS as error:
            if self.started or isinstance(error, InputError):
                raise
            raise InputError(f"The recipe cannot work: {first_line(error)}") from error

    def _prepare(self, overwrite: bool, writes: bool) -> tuple[RunFolder, Texts, str | None, Path | None]:
        """Lock the folder, and then read, check and tokenize without changing what it holds."""
        opened = _OpenedSources(self.sources, self.recipe.data)
        if self.asked is None and not self.output.exists():  # Or a source of that name would be found empty.
            opened.by_rules_of(RUN_FORMAT)
        if writes:
            self.exits.enter_context(locked(self.output))
        base = base_checksum(self.recipe)
        devices = self.args.world_size
        folder = RunFolder(self.output, self.recipe, opened.checksum, base, devices, overwrite, self.asked)
        sources = opened.by_rules_of(folder.format)
        inherited = trained_on(self.recipe.start_from) if self.recipe.start_from else None
        folder.trained_on = [*filter(None, (source.trained_on for source in sources)), *(inherited or ())]
        if writes and self.recipe.training.get("push_to_hub"):
            self.uploads = Uploads(self.args, is_adapter=bool(self.recipe.lora.rank))
            self.exits.callback(self.uploads.wait, cancel=True)
        checkpoint = folder.checkpoint
        texts = Texts.prepare(sources, self.recipe.start_from, self.config.vocab_size, checkpoint)
        if checkpoint is not None:
            logger.info("Resuming from %s.", checkpoint)
        return folder, texts, base, checkpoint

    def _fit_rows_to_chats(self) -> None:
        usual = self.row_length
        self.row_length = on_main(lambda: self.texts.row_length(usual))
        if self.row_length > usual:
            logger.info("Rows have %s tokens, to hold the chats. See data.row_length.", f"{self.row_length:,}")
        if self.recipe.training.get("tokens_per_step"):  # So that a micro-batch takes no more memory.
            self.args.per_device_train_batch_size = max(
                self.args.per_device_train_batch_size * usual // self.row_length, 1
            )

    def _pack(self) -> Mixture:
        """The first process goes ahead, since nodes may share a cache whose locks do not reach them all."""
        pack = partial(self.texts.pack, self.row_length, self.config.training_length)
        first = on_each(lambda: pack() if rank() == 0 else None)
        return on_each(lambda: first or pack())

    def _trainer(self, on_ready: Callable[[], None]) -> RecipeTrainer:
        tokenizer = self.texts.tokenizer
        first_row = self.plan.mixture.validation_rows[0]["input_ids"]
        is_chat = any(text.are_chats for text in self.texts.texts)
        self.prompt = sample_prompt(tokenizer, self.recipe.card.prompt, is_chat, first_row)
        return RecipeTrainer(
            self.plan,
            self.dataset,
            self.prompt,
            Guard(on_ready, self.request),
            self.nodes,
            self.folder.changes,
            self.recipe.training.get("save_total_limit", 2),
            self.uploads,
            model=self.model,
            processing_class=tokenizer,
            optimizer_cls_and_kwargs=(MuonFactory, {"args": self.args}) if self._uses_muon else None,
        )

    def _take_folder(self) -> None:
        """Only before the first step, so that a setting which fails leaves an earlier run as it was."""
        if self.args.should_save:
            with staged(self.output) as scratch:
                (scratch / "recipe.yaml").write_text(self.recipe.to_yaml(), encoding="utf-8")
                self._write_card(scratch, None)  # For pushes in the middle of training.
                if self.recipe.start_from is not None:
                    copy_legal_files(Path(self.recipe.start_from), scratch)
                if self.uploads:
                    self.uploads.repository.check_card((scratch / "README.md").read_text(encoding="utf-8"))
                self.folder.claim()
        self.started = True
        self.listening.enter_context(self.request.listening())

    def _save(self, trainer: RecipeTrainer) -> dict[str, float]:
        """The weights as they are now, which may be those of an earlier and better step, and their own figures."""
        state = trainer.state
        history = list(trainer.state.log_history)
        best = self.args.load_best_model_at_end and state.best_model_checkpoint
        step = step_of(Path(best)) if best else state.global_step
        if step != state.global_step and self.args.should_save:
            logger.info("Going back to the weights of step %d, which validated best.", step)
        logged = {name: value for entry in history if entry["step"] == step for name, value in entry.items()}
        if "eval_loss" not in logged or best or "schedule_free" in self.args.optim:  # Which validates other weights.
            trainer.evaluate()
            logged = state.log_history[-1] | {"num_input_tokens_seen": logged["num_input_tokens_seen"]}
        names = self.plan.mixture.names
        keys = [metric_name(figure, name) for name in (None, *names) for figure in ("loss", "perplexity")]
        metrics = {key: logged[key] for key in keys}

        with staged(self.output) if self.args.should_save else nullcontext(scratch_of(self.nodes.folder)) as scratch:
            self._save_weights(trainer, scratch)
            if not self.args.should_save:
                return metrics
            by_source = {x: metric_name("loss", name) for x, name in zip(public_sources(names), names, strict=True)}
            plot_training(history if best else state.log_history, scratch / "loss.png", by_source)
            # Left to itself, a model may quote its training text.
            if (sample := trainer.sample() if self.recipe.card.prompt else "") is None:
                with whole_weights(self.args):
                    sample = sample_text(load_model(scratch), self.texts.tokenizer, self.prompt)
            self._write_card(scratch, describe_outcome(self.plan, step, logged, trainer.speedometer.seconds, sample))
        self.folder.finish()
        logger.info("Saved the model in %s.", self.output)
        return metrics

    def _save_weights(self, trainer: RecipeTrainer, folder: Path) -> None:
        if trainer.is_fsdp_enabled:  # With sharded checkpoints, Trainer would save no model at all.
            trainer.accelerator.state.fsdp_plugin.set_state_dict_type("FULL_STATE_DICT")
        trainer.save_model(str(folder / "adapter" if self.recipe.lora.rank else folder))
        if self.recipe.lora.rank and self.args.should_save:
            if base_checksum(self.recipe) != self.base:
                raise InputError(f"{self.recipe.start_from} has changed under the adapter. Restore it, and run again.")
            with whole_weights(self.args):
                base = build_model(self.recipe, self.config, self.texts.tokenizer)  # The trained one may be sharded.
                merged = merge_adapter(base, folder / "adapter", trainer.model.generation_config)
            self.config = merged.config
            self.parameters = merged.num_parameters()
            merged.save_pretrained(folder)
            self.texts.tokenizer.save_pretrained(folder)

    def _write_card(self, folder: Path, outcome: cards.Outcome | None) -> None:
        name = self.args.hub_model_id or self.output.resolve().name
        recipe = dataclasses.asdict(self.recipe)
        sources = [source.name for source in self.plan.mixture.sources]
        changes = [(f"{change.step:,}", change.date, change.describe()) for change in self.folder.changes]
        facts = outcome, changes, self.plan.exercises.describe() if self.plan.exercises else None
        cards.write_training_card(folder, name, self.config, self.parameters, recipe, sources, *facts)

    def _report_stop(self) -> None:
        if self.args.process_index == 0 and (self.started or self.folder.resumes):
            if checkpoint := last_whole_checkpoint(self.output):
                logger.warning("Stopped. The same command resumes from %s.", checkpoint)
            else:
                logger.warning("Stopped before the first checkpoint. The same command starts again.")
