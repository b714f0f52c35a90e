"""A whole run: from a recipe and a source of text to a folder that loads."""

import dataclasses
import logging
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any, TypeVar

from accelerate.utils import broadcast_object_list
from transformers import set_seed

from ..data import collate_rows
from ..errors import InputError, first_line
from ..hub import cards
from ..support.folders import locked
from ..support.loading import StrPath
from ..support.manifest import scratch_of, staged
from ..support.model_files import copy_legal_files
from ..support.plots import plot_training
from ..support.signals import StopRequest, stop
from .arguments import SETUP_ERRORS, training_arguments, use_one_device
from .checkpoints import last_whole_checkpoint, step_of
from .folder import RunFolder
from .models import base_checksum, build_model, merge_adapter, model_config, with_lora
from .preparation import Texts, open_source
from .recipe import Recipe
from .trainer import RecipeTrainer
from .uploads import Uploads

logger = logging.getLogger(__name__)
Result = TypeVar("Result")


def train(recipe: Recipe, source: StrPath, output: StrPath, *, overwrite: bool = False) -> dict[str, float]:
    """Train, or resume, and leave the model, tokenizer, card, recipe and loss plot in `output`.

    Ctrl-C and SIGTERM save a checkpoint at the next step, and then raise `KeyboardInterrupt` or `SystemExit`.

    Args:
        source: As for `load_documents`.
        overwrite: Replace a finished run, or another recipe's. A folder that holds no run is never replaced.

    Returns:
        The `eval_loss` and `eval_perplexity` of the saved model.
    """
    with ExitStack() as exits:
        return _Run(recipe, source, Path(output), exits).run(overwrite)


class _Run:
    def __init__(self, recipe: Recipe, source: StrPath, output: Path, exits: ExitStack) -> None:
        self.recipe, self.source, self.output, self.exits = recipe, source, output, exits
        self.config, self.args = model_config(recipe, output), training_arguments(recipe, output)
        self.request, self.started = StopRequest(), False
        self.uploads: Uploads | None = None
        self.rows: tuple[Any, Any] | None = None

    def run(self, overwrite: bool) -> dict[str, float]:
        self.folder, self.texts, self.base, checkpoint = self._on_main_process(lambda: self._prepare(overwrite))
        with ExitStack() as self.listening:
            try:
                trainer = self._train(checkpoint)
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

    def _on_main_process(self, work: Callable[[], Result]) -> Result:
        """Every process gets the main one's result, or its refusal."""
        outcome: Any = None
        if self.args.process_index == 0:
            try:
                outcome = work()
            except (InputError, OSError) as error:
                outcome = error
        if self.args.world_size > 1:
            [shared] = broadcast_object_list([outcome])
            outcome = outcome if self.args.process_index == 0 else shared
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def _prepare(self, overwrite: bool) -> tuple[RunFolder, Texts, str | None, Path | None]:
        """Lock the folder, and then read, check and tokenize without changing what it holds."""
        training, validation = open_source(self.source, self.recipe.data)
        self.exits.enter_context(locked(self.output))
        base = base_checksum(self.recipe)
        folder = RunFolder(self.output, self.recipe, training.identity, base, self.args.world_size, overwrite)
        if self.recipe.training.get("push_to_hub"):
            self.uploads = Uploads(self.args, is_adapter=bool(self.recipe.lora.rank))
            self.exits.callback(self.uploads.wait, cancel=True)
        checkpoint = last_whole_checkpoint(self.output) if folder.resumes else None
        texts = Texts.prepare(self.recipe, self.config, training, validation, checkpoint)
        logger.info("Tokenizing.")
        self.rows = self._pack(texts)
        if checkpoint is not None:
            logger.info("Resuming from %s.", checkpoint)
        return folder, texts, base, checkpoint

    def _pack(self, texts: Texts) -> tuple[Any, Any]:
        seed = self.args.seed if self.args.data_seed is None else self.args.data_seed
        return texts.pack(self.recipe.data, self.config.training_length, seed)

    def _train(self, checkpoint: Path | None) -> RecipeTrainer:
        training_rows, validation_rows = self.rows or self._pack(self.texts)  # The other processes find them cached.
        use_one_device(self.args, checkpoint)
        try:
            set_seed(self.args.seed)
            model = build_model(self.recipe, self.config, self.texts.tokenizer)
            self.config, self.parameters = model.config, model.num_parameters()
            trainer = RecipeTrainer(
                self._take_folder,
                self.request,
                self.recipe.training.get("save_total_limit", 2),
                self.uploads,
                model=with_lora(model, self.recipe) if self.recipe.lora.rank else model,
                args=self.args,
                train_dataset=training_rows,
                eval_dataset=validation_rows,
                data_collator=collate_rows,
                processing_class=self.texts.tokenizer,
            )
            trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
        except SETUP_ERRORS as error:
            if self.started or isinstance(error, InputError):
                raise
            raise InputError(f"The recipe cannot work: {first_line(error)}") from error
        return trainer

    def _take_folder(self) -> None:
        """Only before the first step, so that a setting which fails leaves an earlier run as it was."""
        if self.args.should_save:
            with staged(self.output) as scratch:
                (scratch / "recipe.yaml").write_text(self.recipe.to_yaml(), encoding="utf-8")
                self._write_card(scratch, {})  # For pushes in the middle of training.
                if self.recipe.start_from is not None:
                    copy_legal_files(Path(self.recipe.start_from), scratch)
                if self.uploads:
                    self.uploads.repository.check_card((scratch / "README.md").read_text(encoding="utf-8"))
                self.folder.claim()
        self.started = True
        self.listening.enter_context(self.request.listening())

    def _save(self, trainer: RecipeTrainer) -> dict[str, float]:
        """The weights as they are now, which may be those of an earlier and better step, and their own figures."""
        state, history = trainer.state, list(trainer.state.log_history)
        best = self.args.load_best_model_at_end and state.best_model_checkpoint
        step = step_of(Path(best)) if best else state.global_step
        if step != state.global_step and self.args.should_save:
            logger.info("Going back to the weights of step %d, which validated best.", step)
        logged = {name: value for entry in history if entry["step"] == step for name, value in entry.items()}
        if "eval_loss" not in logged or best or "schedule_free" in self.args.optim:  # Which validates other weights.
            trainer.evaluate()
            logged = state.log_history[-1] | {"num_input_tokens_seen": logged["num_input_tokens_seen"]}
        metrics = {name: logged[name] for name in ("eval_loss", "eval_perplexity")}

        with staged(self.output) if self.args.should_save else nullcontext(scratch_of(self.output)) as scratch:
            self._save_weights(trainer, scratch)
            if not self.args.should_save:
                return metrics
            plot_training(history if best else state.log_history, scratch / "loss.png")
            results = {"Steps": f"{step:,}", "Tokens seen": f"{logged['num_input_tokens_seen']:,}"}
            results["Validation loss"] = f"{metrics['eval_loss']:.4f}"
            results["Validation perplexity"] = f"{metrics['eval_perplexity']:.2f}"
            self._write_card(scratch, results)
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
            base = build_model(self.recipe, self.config, self.texts.tokenizer)  # The trained one may be sharded.
            merge_adapter(base, folder / "adapter", trainer.model.generation_config).save_pretrained(folder)
            self.texts.tokenizer.save_pretrained(folder)

    def _write_card(self, folder: Path, results: dict[str, str]) -> None:
        name, recipe = self.args.hub_model_id or self.output.resolve().name, dataclasses.asdict(self.recipe)
        cards.write_training_card(folder, name, self.config, self.parameters, recipe, str(self.source), results)

    def _report_stop(self) -> None:
        if self.args.process_index == 0 and (self.started or self.folder.resumes):
            if checkpoint := last_whole_checkpoint(self.output):
                logger.warning("Stopped. The same command resumes from %s.", checkpoint)
            else:
                logger.warning("Stopped before the first checkpoint. The same command starts again.")
