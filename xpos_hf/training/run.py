"""The `train` function: a whole training run, from a recipe and text to a saved model."""

import dataclasses
import logging
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from transformers import TrainingArguments

from ..data.mixture.stream import Stream
from ..errors import InputError
from ..support.folders import locked
from ..support.loading import StrPath
from ..support.processes import on_each, on_main, pause_at_exit, rank
from ..support.signals import StopRequest, stop
from ..support.terminal import console, printable
from . import legacy
from .callbacks.guard import Guard
from .callbacks.progress import Report, duration
from .checkpoints.changes import Continuation
from .checkpoints.keeping import last_whole_checkpoint, step_of
from .checkpoints.run_folder import RUN_FORMAT, RunFolder
from .checkpoints.uploads import Uploads
from .distributed.agreement import require_same_files, require_same_recipe
from .distributed.backends import require_same_engine
from .distributed.nodes import Nodes
from .dry_run.preview import first_rows, print_rows
from .dry_run.stopwatch import Stopwatch
from .finishing import save_result, take_folder
from .models import base_checksum, model_config
from .muon import MuonFactory
from .recipe.arguments import data_seed, training_arguments
from .recipe.schema import Recipe
from .recipe.sources import Source, as_recorded, chosen_sources, parse_sources
from .setting_up import (
    Data,
    Run,
    RunSources,
    blaming_the_recipe,
    build_run,
    config_and_row_length,
    pack_rows,
    read_texts,
    share_out_batch,
)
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
    """Train a model from a recipe, or resume an interrupted run, and save the result in `output`.

    The function loads or trains the tokenizer, packs the text, prints the plan of the run, and trains with `Trainer`.
    At the end, `output` holds the model, the tokenizer, a model card, the recipe and a plot of the loss, and can be
    loaded with `from_pretrained`.

    If `output` holds an unfinished run with the same settings and data, training resumes from its last complete
    checkpoint. Ctrl-C and SIGTERM save a checkpoint at the end of the current step, and then raise `KeyboardInterrupt`
    or `SystemExit`.

    Args:
        recipe: The run's settings, usually from `load_recipe`.
        source: The text to train on: a file, a folder, a glob, the name of a Hub dataset, a folder written by
            `prepare`, or a list of these. A source with options of its own is a mapping, such as
            `{"path": "chats.jsonl", "weight": 3}`. With `None`, the recipe's `data.sources` are used.
        output: The folder for the checkpoints and the final model.
        overwrite: Whether to replace a finished run in `output`, or a run with other settings. A folder that holds
            anything other than a run is never replaced.
        dry_run: Whether only to print the plan and one training sequence of each source, and to time a few steps.
            Nothing is written to `output`.
        continue_run: Whether to continue the run in `output`, finished or not, even though the recipe's schedule has
            changed, such as its `training.max_steps` or `training.learning_rate`. Whatever was saved after the chosen
            checkpoint is moved into a subfolder, or deleted if `overwrite` is set.
        checkpoint: With `continue_run`, the checkpoint to continue from: a step number, or the path of a checkpoint of
            any run. The default is the last one.
        skip_batches: With `continue_run`, the number of steps whose data is skipped, for example to get past the
            batches that caused a loss spike.

    Returns:
        A dictionary with the saved model's `eval_loss`, in nats per token, and `eval_perplexity`. With several sources,
        it also has `eval_NAME_loss` and `eval_NAME_perplexity` for each. A dry run instead returns the number of
        `parameters`, the number of training `tokens`, the estimated peak memory of one device's tensors in `bytes`, and
        the estimated training time in `seconds`.

    Example:
        >>> from xpos_hf.training import load_recipe, train
        >>> overrides = {"model.vocab_size": 270, "model.training_length": 32, "training.max_steps": 2}
        >>> metrics = train(load_recipe("tiny", overrides), "book.txt", "my-model")
        >>> sorted(metrics)
        ['eval_loss', 'eval_perplexity']
    """
    if skip_batches < 0 or (not continue_run and (skip_batches or checkpoint is not None)):
        raise InputError("--checkpoint and --skip-batches need --continue, and --skip-batches must be 0 or more.")
    asked = Continuation(None if checkpoint is None else str(checkpoint), skip_batches) if continue_run else None
    sources = chosen_sources(source, recipe.data.sources)
    is_only_a_path = bool(parse_sources(source)) and len(sources) == len(sources[0]) == 1
    recorded = [] if is_only_a_path else [as_recorded(source) for source in sources]
    recipe = dataclasses.replace(recipe, data=dataclasses.replace(recipe.data, sources=recorded))
    output = Path(output)
    config = model_config(recipe, output)
    args = training_arguments(recipe, output)
    pause_at_exit()
    require_same_recipe(recipe, sources)
    opened = RunSources(sources, recipe.data)

    with ExitStack() as exits:
        writing = None if dry_run else exits
        folder = on_main(lambda: _open_folder(output, recipe, opened, args, asked, overwrite, writing))
        if folder.recipe != recipe or folder.format <= legacy.LAST_FORMAT_IN_FP32_ON_A_CPU:
            args = training_arguments(folder.recipe, output, folder.format > legacy.LAST_FORMAT_IN_FP32_ON_A_CPU)
        uploads = None if dry_run else on_each(lambda: _start_uploads(folder.recipe, args, exits))
        run, nodes = _set_up(folder, opened, config, args, writing)
        if args.process_index == 0:
            console.print(printable(run.plan.describe()))
            run.plan.warn()
        return _rehearse(run, nodes) if dry_run else _train(run, nodes, uploads)


def _open_folder(
    output: Path,
    recipe: Recipe,
    sources: RunSources,
    args: TrainingArguments,
    asked: Continuation | None,
    overwrite: bool,
    exits: ExitStack | None,
) -> RunFolder:
    """Find out which run the output folder holds, without changing it.

    If `exits` is given, the folder stays locked until that stack closes.
    """
    # Open the sources before locking creates the folder, or a source with the same path would look like an empty
    # folder.
    if asked is None and not output.exists():
        sources.opened(RUN_FORMAT)
    if exits is not None:
        exits.enter_context(locked(output))
    return RunFolder(output, recipe, sources.checksum, base_checksum(recipe), args.world_size, overwrite, asked)


def _start_uploads(recipe: Recipe, args: TrainingArguments, exits: ExitStack) -> Uploads | None:
    if rank() != 0 or not recipe.training.get("push_to_hub"):
        return None
    uploads = Uploads(args, is_adapter=bool(recipe.lora.rank))
    exits.callback(uploads.wait, cancel=True)
    return uploads


def _set_up(
    folder: RunFolder, sources: RunSources, config: Any, args: TrainingArguments, exits: ExitStack | None
) -> tuple[Run, Nodes]:
    """Pack the data, build the model and plan the run. If `exits` is `None`, the output folder is not written to."""
    config, row_length = config_and_row_length(folder, config)
    texts = on_main(lambda: read_texts(folder, sources, config.vocab_size))
    keeps_stream_state = on_main(lambda: not sources.has_other_files(folder.format))
    require_same_files(folder.recipe, [text.source for text in texts.texts], args.local_process_index == 0)
    nodes = Nodes(folder.path) if exits is None else Nodes.find(folder.path, args, exits)
    args.output_dir = str(nodes.folder)
    mixture = pack_rows(folder, texts, args, row_length, config.training_length)
    batch = share_out_batch(folder, args, mixture.row_length)
    return build_run(folder, Data(texts, mixture, batch, keeps_stream_state), args, config), nodes


def _train(run: Run, nodes: Nodes, uploads: Uploads | None) -> dict[str, float]:
    checkpoint = run.folder.checkpoint
    request = StopRequest()
    has_started = False

    def start() -> None:
        """Claim the output folder just before the first step, so that a bad setting leaves an earlier run intact."""
        nonlocal has_started
        if run.plan.args.should_save:
            take_folder(run, uploads)
        has_started = True
        listening.enter_context(request.listening())

    with ExitStack() as listening:
        try:
            with blaming_the_recipe(lambda: has_started):
                trainer = _trainer(run, _dataset(run), Guard(start, request), nodes, uploads)
                if checkpoint is not None:
                    on_main(lambda: require_same_engine(checkpoint, trainer.accelerator.state))
                trainer.train(checkpoint and nodes.hand_out(checkpoint), run.data.keeps_stream_state)
            metrics = save_result(run, trainer)
        except (KeyboardInterrupt, SystemExit):
            if run.plan.args.process_index == 0 and (has_started or run.folder.resumes):
                _report_stop(run.folder.path)
            raise
    if uploads:
        if request.signal:
            logger.warning("Stopped before the last push. Send the model with `xpos-hf push`.")
            stop(request.signal)
        uploads.wait()
        uploads.push_model()
    return metrics


def _rehearse(run: Run, nodes: Nodes) -> dict[str, float]:
    """A dry run: show a row of each source, and time a few steps."""
    plan = run.plan
    checkpoint = run.folder.checkpoint
    dataset = _dataset(run)
    rows = first_rows(plan, dataset)
    if plan.args.process_index == 0:
        print_rows(rows, plan, run.data.texts.tokenizer)
    figures = {"parameters": plan.parameters, "tokens": plan.tokens, "bytes": plan.memory}
    stopwatch = Stopwatch(plan, step_of(checkpoint) if checkpoint else 0)
    with tempfile.TemporaryDirectory() as scratch, blaming_the_recipe():
        stopwatch.silence(plan.args, scratch)
        trainer = _trainer(run, dataset, Guard(lambda: None, StopRequest()), nodes, None)
        trainer.remove_callback(Report)
        trainer.add_callback(stopwatch)
        trainer.train()
    if plan.args.process_index == 0:
        left = " for the rest" * bool(checkpoint)
        console.print(f"{'Time':<12}about {duration(stopwatch.seconds)}{left}, by a few real steps")
    return figures | {"seconds": stopwatch.seconds}


def _dataset(run: Run) -> Any:
    mixture = run.data.mixture
    return Stream(mixture, data_seed(run.plan.args)) if mixture.streaming else mixture.stored_rows(run.data.batch)


def _trainer(run: Run, dataset: Any, guard: Guard, nodes: Nodes, uploads: Uploads | None) -> RecipeTrainer:
    recipe = run.folder.recipe
    return RecipeTrainer(
        run.plan,
        dataset,
        run.prompt,
        guard,
        nodes,
        run.folder.changes,
        recipe.training.get("save_total_limit", 2),
        uploads,
        model=run.model,
        processing_class=run.data.texts.tokenizer,
        optimizer_cls_and_kwargs=(MuonFactory, {"args": run.plan.args}) if recipe.uses_muon else None,
    )


def _report_stop(output: Path) -> None:
    if checkpoint := last_whole_checkpoint(output):
        logger.warning("Stopped. The same command resumes from %s.", checkpoint)
    else:
        logger.warning("Stopped before the first checkpoint. The same command starts again.")
