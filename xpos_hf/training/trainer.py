"""The `Trainer` subclass that runs recipes. It adds checks on checkpoints, and saves one when a signal stops the run.

Trainer has no public hook around a save or before an epoch, so some of its private methods are extended here.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from accelerate.data_loader import SeedableRandomSampler
from accelerate.utils import wait_for_everyone
from torch.utils.data import RandomSampler
from transformers import PrinterCallback, ProgressCallback, Trainer

from ..data import collate_rows
from ..data.mixture.long_rows import LongRows
from ..data.mixture.order import Shifted
from ..data.mixture.stream import Stream
from ..errors import InputError
from ..support.folders import writing_to
from ..support.signals import stop
from .callbacks.guard import Guard
from .callbacks.progress import Report, Speedometer
from .callbacks.samples import sample_text
from .callbacks.spikes import Spikes
from .callbacks.validation import validation_metrics
from .checkpoints import keeping
from .checkpoints.changes import Change, Rescheduling
from .checkpoints.contents import RunState, add_to_checkpoint
from .checkpoints.uploads import Uploads
from .distributed.nodes import Nodes
from .dry_run.plan import RunPlan
from .recipe.arguments import data_seed

logger = logging.getLogger(__name__)

_ONLY_THE_LOSS = {"use_cache": False, "chunked_loss": True}


class RecipeTrainer(Trainer):
    def __init__(
        self,
        plan: RunPlan,
        dataset: Any,
        prompt: list[int],
        guard: Guard,
        nodes: Nodes,
        changes: Sequence[Change],
        limit: int | None,
        uploads: Uploads | None,
        **kwargs: Any,
    ) -> None:
        """`prompt` holds the token ids that samples start from, and `limit` is the number of checkpoints to keep."""
        self._plan = plan
        self._prompt = prompt
        mixture = plan.mixture
        self.speedometer = Speedometer(plan.flops_per_token)
        self._guard = guard
        self._report = Report(mixture.names, self.sample, plan.work)
        self._nodes = nodes
        self._limit = limit
        self._uploads = uploads
        self._saved_step = 0
        self._changes = changes
        self._skipped = sum(change.skipped_batches for change in changes)
        self._stream = dataset if isinstance(dataset, Stream) else None
        if self._stream is not None:
            plan.args.ignore_data_skip = True
        super().__init__(
            args=plan.args,
            train_dataset=dataset,
            eval_dataset=mixture.validation_rows,
            data_collator=collate_rows,
            compute_metrics=lambda rows: validation_metrics(mixture, rows.predictions),
            callbacks=[Rescheduling(changes), self.speedometer, self._guard, self._report],
            **kwargs,
        )
        self.model.config.use_cache = True  # Trainer turns it off, and would save it so.
        self.model.saves_code_beside_checkpoints = False  # Our uploads take it from the checkpoint.
        self.remove_callback(ProgressCallback)
        self.remove_callback(PrinterCallback)
        is_flat = self.is_fsdp_enabled and self.accelerator.state.fsdp_plugin.fsdp_version == 1
        if self.optimizer_cls_and_kwargs and (is_flat or self.is_deepspeed_enabled):
            raise InputError("Muon cannot run under DeepSpeed or FSDP 1. Use FSDP 2, or training.optim=adamw_torch.")

    def get_train_dataloader(self) -> Any:
        if self._stream is None:
            return super().get_train_dataloader()
        self._stream.set_batch(
            self._train_batch_size, self.args.gradient_accumulation_steps, self._plan.batch.padding_rows
        )
        self._stream.seek(self._noted_step + self._skipped, self._stream_state)
        return self._stream

    def _get_train_sampler(self, *args: Any, **kwargs: Any) -> Any:
        batch = self._plan.batch
        seed = data_seed(self.args)
        order: Any = self._plan.mixture.order(batch, seed, lambda: self.state.global_step)
        if order is not None and self.args.train_sampling_strategy != "random":
            logger.warning(
                "Left out training.train_sampling_strategy: with source weights or training.tokens_per_step, "
                "the run sets the order of the data itself."
            )
        order = order or super()._get_train_sampler(*args, **kwargs)
        if not self._skipped:
            return order
        if isinstance(order, RandomSampler):  # As Accelerate would replace it, if it saw it.
            order = SeedableRandomSampler(order.data_source, data_seed=seed)
        shift = self._skipped * (batch.rows + batch.padding_rows)
        return Shifted(order, shift, lambda: self._epoch)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, *args: Any, **kwargs: Any) -> Any:
        plan = self._plan
        step = self.state.global_step
        padding_rows = plan.batch.padding_rows
        if (long := plan.long_rows) and step >= long.first_step:
            epoch_iterator = self._long_batches(long, epoch_iterator, num_batches)
            padding_rows = long.padding_rows(num_batches * self.args.world_size)
            if step == long.first_step:  # The loss has a different level on long sequences.
                self._guard.spikes = Spikes()
        if exercises := plan.exercises:
            epoch_iterator = (exercises.put_into(batch, step) for batch in epoch_iterator)
            if step <= exercises.drill_steps:  # The loss jumps when the drills end, which is not a spike.
                self._guard.spikes = Spikes()
        if self.args.include_num_input_tokens_seen == "all":  # Padding rows are no tokens seen.
            self.state.num_input_tokens_seen -= padding_rows * plan.mixture.row_length
        return super().get_batch_samples(epoch_iterator, num_batches, *args, **kwargs)

    def _long_batches(self, long: LongRows, usual: Iterator[Any], count: int) -> Iterator[Any]:
        """Yield micro-batches of long sequences.

        The `usual` ones are still drawn, since Trainer counts epochs by them.
        """
        step = self.state.global_step + self._skipped
        for index, batch in zip(range(count), usual, strict=False):
            own = long.micro_batch(step, self.args.process_index * count + index, self.args.world_size * count)
            yield {name: column.to(batch[name].device) for name, column in own.items()}

    def compute_loss(self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        exercises = self._plan.exercises
        with _configured(self.model.config, exercises.model_settings(self.state.global_step) if exercises else {}):
            return super().compute_loss(model, {**inputs, **_ONLY_THE_LOSS}, *args, **kwargs)

    def prediction_step(self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        """Return each sequence's summed loss and number of labels.

        Trainer's own step would weight all batches equally, and apply label smoothing.
        """
        inputs = self._prepare_inputs(inputs)
        # Validation is too short to be worth compiling separately.
        eager = torch.compiler.set_stance("force_eager") if self.args.torch_compile else nullcontext()
        with eager, torch.no_grad(), self.compute_loss_context_manager():
            losses = model(**inputs, **_ONLY_THE_LOSS, reduction="none").loss
        rows = torch.stack([losses.sum(1), (inputs["labels"][:, 1:] >= 0).sum(1).to(losses)], dim=1)
        return None, rows, rows

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        with _set(self.args, "dataloader_drop_last", False):
            return super().evaluate(*args, **kwargs)

    def sample(self) -> str | None:
        """Return a sample of text, or `None` if the model is sharded, since one process cannot then run it."""
        is_sharded = self.is_fsdp_enabled or self.is_deepspeed_enabled
        return None if is_sharded else sample_text(self.model, self.processing_class, self._prompt)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Log with our own throughput. `start_time` is dropped, or Trainer would add its mean speed since then."""
        super().log(logs | (self.speedometer.read(self.state.num_input_tokens_seen) if "loss" in logs else {}))

    def train(self, checkpoint: Path | None = None, keeps_stream_state: bool = True) -> Any:
        """Train, or resume from `checkpoint`. Without its saved state, a stream is reread up to the right place."""
        stream_state, self._guard.spikes = RunState.read(checkpoint)
        self._stream_state = stream_state if keeps_stream_state else None
        self._noted_step = keeping.step_of(checkpoint) if checkpoint else 0
        self._noted_loss = 0.0
        # Trainer warns that new logging and saving intervals differ from the checkpoint's. We apply them.
        stock = logging.getLogger("transformers.trainer_utils")

        def is_true(entry: logging.LogRecord) -> bool:
            return "do not match" not in entry.msg

        stock.addFilter(is_true)
        try:
            return super().train(checkpoint and str(checkpoint))
        finally:
            stock.removeFilter(is_true)
            self._report.bar.stop()
            if self._stream is not None:
                self._stream.close()

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        """Skip the epoch if all steps are done. Trainer would take one more after resuming from the last step."""
        self._epoch = kwargs["epoch"]
        if self.state.global_step >= self.state.max_steps:
            self.control.should_training_stop = True
        else:
            super()._run_epoch(*args, **kwargs)

    def _maybe_log_save_evaluate(self, loss: Any, norm: Any, model: Any, trial: Any, *args: Any, **kwargs: Any) -> None:
        if self._noted_step < self.state.global_step:  # It is called again at an epoch's end.
            own = float(
                self.accelerator.reduce(loss - self._noted_loss, "mean")
            )  # `loss` is the sum since the last log.
            self._guard.note(self.args, self.state.global_step, own, None if norm is None else float(norm))
        super()._maybe_log_save_evaluate(loss, norm, model, trial, *args, **kwargs)
        self._noted_step = self.state.global_step
        self._noted_loss = float(loss)
        if self._guard.stop_signal:
            if self._saved_step != self.state.global_step:
                self._save_checkpoint(model, trial)
            stop(self._guard.stop_signal)
        self.speedometer.resume()

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        folder = Path(self.args.output_dir)
        checkpoint = folder / f"checkpoint-{self.state.global_step}"
        try:
            with writing_to(folder, "Free disk space, then rerun the command to resume."):
                if self.args.should_save:
                    keeping.begin(checkpoint)
                wait_for_everyone()
                super()._save_checkpoint(model, trial)
                wait_for_everyone()
                self._nodes.collect(checkpoint)
                if self.args.should_save:
                    stream = None if self._stream is None else self._stream.state_dict()
                    add_to_checkpoint(checkpoint, self.processing_class, RunState(stream, self._guard.spikes))
                    keeping.seal(checkpoint)
        except OSError:
            if self.args.should_save:
                keeping.remove(checkpoint)
            raise
        self._saved_step = self.state.global_step
        if self._uploads and not self._guard.stop_signal:
            self._uploads.push_checkpoint(checkpoint)
        if self.args.should_save:
            best = [Path(path) for path in [self.state.best_model_checkpoint] if path]
            keeping.rotate(folder, self._limit, best + (self._uploads.waiting if self._uploads else []), self._is_kept)

    def _is_kept(self, step: int) -> bool:
        before_a_change = any(step <= change.step for change in self._changes if change.keeps_checkpoints)
        return before_a_change or step == self._guard.spikes.checkpoint_before

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Any] | None = None) -> None:
        """Save without a tied head, which FSDP and ZeRO supply as a copy of the embedding."""
        if state_dict and self.model.config.tie_word_embeddings:
            state_dict.pop("lm_head.weight", None)
        super()._save(output_dir, state_dict)

    def _issue_warnings_after_load(self, load_result: Any) -> None:
        """Do not report a tied head as missing, since it is saved as the embedding."""
        tied = ["lm_head.weight"] * self.model.config.tie_word_embeddings
        missing = [key for key in load_result.missing_keys if key not in tied]
        super()._issue_warnings_after_load(type(load_result)(missing, load_result.unexpected_keys))


@contextmanager
def _set(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextmanager
def _configured(config: Any, settings: dict[str, Any]) -> Iterator[None]:
    """Override config fields temporarily, and then restore the config exactly, including which fields were set."""
    before = dict(vars(config))
    config.update(settings)
    try:
        yield
    finally:
        if settings:
            vars(config).clear()
            vars(config).update(before)
