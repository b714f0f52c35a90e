"""Writing a run's files other than checkpoints: the recipe and model card at the start, and the model at the end."""

import dataclasses
import logging
from contextlib import nullcontext
from pathlib import Path

from ..errors import InputError
from ..hub import cards
from ..hub.privacy import public_sources
from ..support.loading import load_model
from ..support.manifest import scratch_of, staged
from ..support.model_files import copy_legal_files
from ..support.plots import plot_training
from .callbacks.samples import sample_text
from .callbacks.validation import metric_name
from .checkpoints.keeping import step_of
from .checkpoints.outcome import describe_outcome
from .checkpoints.uploads import Uploads
from .distributed.backends import whole_weights
from .models import base_checksum, build_model, merge_adapter
from .setting_up import Run
from .trainer import RecipeTrainer

logger = logging.getLogger(__name__)


def take_folder(run: Run, uploads: Uploads | None) -> None:
    recipe = run.folder.recipe
    with staged(run.folder.path) as scratch:
        (scratch / "recipe.yaml").write_text(recipe.to_yaml(), encoding="utf-8")
        _write_card(run, scratch, None)  # For pushes in the middle of training.
        if recipe.start_from is not None:
            copy_legal_files(Path(recipe.start_from), scratch)
        if uploads:
            uploads.repository.check_card((scratch / "README.md").read_text(encoding="utf-8"))
        run.folder.claim()


def save_result(run: Run, trainer: RecipeTrainer) -> dict[str, float]:
    """Save the final model, which may have the weights of an earlier and better step, and return its metrics."""
    args = run.plan.args
    state = trainer.state
    history = list(state.log_history)
    best = args.load_best_model_at_end and state.best_model_checkpoint
    step = step_of(Path(best)) if best else state.global_step
    if step != state.global_step and args.should_save:
        logger.info("Going back to the weights of step %d, which had the best validation score.", step)
    logged = {name: value for entry in history if entry["step"] == step for name, value in entry.items()}
    # Schedule-free optimizers validate other weights.
    if "eval_loss" not in logged or best or "schedule_free" in args.optim:
        trainer.evaluate()
        logged = state.log_history[-1] | {"num_input_tokens_seen": logged["num_input_tokens_seen"]}
    names = run.plan.mixture.names
    keys = [metric_name(figure, name) for name in (None, *names) for figure in ("loss", "perplexity")]
    metrics = {key: logged[key] for key in keys}

    with staged(run.folder.path) if args.should_save else nullcontext(scratch_of(Path(args.output_dir))) as scratch:
        run = _save_weights(run, trainer, scratch)
        if not args.should_save:
            return metrics
        by_source = {x: metric_name("loss", name) for x, name in zip(public_sources(names), names, strict=True)}
        plot_training(history if best else state.log_history, scratch / "loss.png", by_source)
        # Without a prompt from the user, the card gets no sample, since the model might quote its training text.
        if (sample := trainer.sample() if run.folder.recipe.card.prompt else "") is None:
            with whole_weights(args):
                sample = sample_text(load_model(scratch), run.data.texts.tokenizer, run.prompt)
        _write_card(run, scratch, describe_outcome(run.plan, step, logged, trainer.speedometer.seconds, sample))
    run.folder.finish()
    logger.info("Saved the model in %s.", run.folder.path)
    return metrics


def _save_weights(run: Run, trainer: RecipeTrainer, folder: Path) -> Run:
    """Returns the run with the config and size of the saved model, which merging an adapter can change."""
    recipe = run.folder.recipe
    tokenizer = run.data.texts.tokenizer
    if trainer.is_fsdp_enabled:  # With sharded checkpoints, Trainer would save no model at all.
        trainer.accelerator.state.fsdp_plugin.set_state_dict_type("FULL_STATE_DICT")
    trainer.save_model(str(folder / "adapter" if recipe.lora.rank else folder))
    if not recipe.lora.rank or not run.plan.args.should_save:
        return run
    if base_checksum(recipe) != run.folder.base:
        raise InputError(
            f"{recipe.start_from} has changed under the adapter: its weights are not those that the "
            "adapter was trained on, so the two cannot be merged. Restore them, and run the same command again."
        )
    with whole_weights(run.plan.args):
        base = build_model(recipe, run.config, tokenizer)  # The trained one may be sharded.
        merged = merge_adapter(base, folder / "adapter", trainer.model.generation_config)
    merged.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return dataclasses.replace(run, config=merged.config, parameters=merged.num_parameters())


def _write_card(run: Run, folder: Path, outcome: cards.Outcome | None) -> None:
    plan = run.plan
    name = plan.args.hub_model_id or run.folder.path.resolve().name
    recipe = dataclasses.asdict(run.folder.recipe)
    sources = [source.name for source in plan.mixture.sources]
    changes = [(f"{change.step:,}", change.date, change.describe()) for change in run.folder.changes]
    facts = outcome, changes, plan.exercises.describe() if plan.exercises else None
    cards.write_training_card(folder, name, run.config, run.parameters, recipe, sources, *facts)
