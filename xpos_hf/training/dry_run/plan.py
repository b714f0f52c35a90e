"""The plan of a run: its size, duration in steps and memory, printed before training starts."""

import logging
import math
from dataclasses import dataclass, replace
from typing import Any

from transformers import TrainingArguments

from ...data.mixture.copying import Exercises
from ...data.mixture.long_rows import LongRows
from ...data.mixture.order import Batch, Mixture
from . import costs

logger = logging.getLogger(__name__)

# Up to this many epochs, repeated text is nearly as good as new text (Muennighoff et al., arXiv 2305.16264).
_MANY_EPOCHS = 4


@dataclass(frozen=True)
class RunPlan:
    args: TrainingArguments
    mixture: Mixture
    batch: Batch
    parameters: int
    trained_parameters: int
    flops_per_token: float
    memory: float
    exercises: Exercises | None
    block_size: int | None  # `None` under full attention.
    long_rows: LongRows | None = None
    long_step_cost: float = 1  # The cost of a step on long sequences, relative to an ordinary step.

    @classmethod
    def of(
        cls,
        model: Any,
        args: TrainingArguments,
        mixture: Mixture,
        batch: Batch,
        uses_muon: bool,
        exercises: Exercises | None,
    ) -> "RunPlan":
        counts = model.num_parameters(), model.num_parameters(only_trainable=True)
        memory = costs.expected_bytes(model, args, mixture.row_length, uses_muon)
        flops = costs.flops_per_token(model, mixture.row_length)
        block_size = model.config.attention_block_size if model.config.blockwise else None
        return cls(args, mixture, batch, *counts, flops, memory, exercises, block_size)

    def ending_with(self, long_rows: LongRows, model: Any, uses_muon: bool) -> "RunPlan":
        length = long_rows.length
        rows = long_rows.batch_size(self.args.world_size * self.args.gradient_accumulation_steps)
        memory = max(self.memory, costs.expected_bytes(model, self.args, length, uses_muon, rows))
        usual = self.args.per_device_train_batch_size * self.mixture.row_length * self.flops_per_token
        cost = rows * length * costs.flops_per_token(model, length) / usual
        return replace(self, long_rows=long_rows, long_step_cost=cost, memory=memory)

    def work(self, steps: int) -> float:
        """Return the cost of the run's first `steps` steps, in units of one ordinary step."""
        long = max(steps - self.long_rows.first_step, 0) if self.long_rows else 0
        return steps + long * (self.long_step_cost - 1)

    @property
    def long_steps(self) -> int:
        return self.steps - self.long_rows.first_step if self.long_rows else 0

    @property
    def steps_per_epoch(self) -> int:
        return self.mixture.steps_per_epoch(self.batch)

    @property
    def steps(self) -> int:
        args = self.args
        return args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * self.steps_per_epoch)

    @property
    def tokens(self) -> int:
        steps = self.steps - self.long_steps
        rows = steps * self.batch.rows
        if not self.mixture.streaming and self.mixture.is_plain(self.batch):  # Each epoch's last step is then smaller.
            epochs, steps = divmod(steps, self.steps_per_epoch)
            rows = epochs * self.mixture.size + steps * self.batch.rows
        long = self.long_rows.count * self.long_rows.length if self.long_rows else 0
        return rows * self.mixture.row_length + self.long_steps * long

    @property
    def epochs(self) -> list[float]:
        """The number of epochs over each source."""
        rows = self.tokens / self.mixture.row_length
        sources = self.mixture.sources
        return [rows * share / source.size for source, share in zip(sources, self.mixture.shares, strict=True)]

    def describe(self) -> str:
        args = self.args
        mixture = self.mixture
        length = self.mixture.row_length
        trained = f", of which {self.trained_parameters:,} are trained" * (self.trained_parameters < self.parameters)
        micro_batches = f"{args.gradient_accumulation_steps} × {args.per_device_train_batch_size} rows of {length:,}"
        lines = [
            ("Parameters", f"{self.parameters:,}{trained}"),
            ("Blocks", f"{self.block_size:,} tokens wide" if self.block_size else "none, under full attention"),
            ("Tokens", f"{self.tokens:,}, in {self.steps:,} steps of {self.batch.rows * length:,}"),
        ]
        about = "about " * mixture.streaming
        for source, share, epochs in zip(mixture.sources, mixture.shares, self.epochs, strict=True):
            size = f"{about}{_rounded(epochs)} of {source.name}, which has {about}{source.size * length:,} tokens"
            lines.append(("Epochs", size + f" and is {_rounded(100 * share)}% of the mix" * (share < 1)))
        lines += [("Exercises", f"in copying: {self.exercises.describe()}")] if self.exercises else []
        if long := self.long_rows:
            lines.append(("Long rows", f"{long.count:,} × {long.length:,} in the last {self.long_steps:,} steps"))
        lines += [
            ("Device", f"{costs.hardware(args)}, taking {micro_batches} a step"),
            ("Precision", costs.precision(args) + ", with weights in fp32" * (args.bf16 or args.fp16)),
            ("Memory", f"about {_size(self.memory)} of tensors{' each' * (args.world_size > 1)}"),
        ]
        return "\n".join(f"{name:<12}{text}" for name, text in lines)

    def warn(self) -> None:
        if self.exercises and self.exercises.drill_steps > self.steps / 2:
            logger.warning(
                "Most steps are copying drills, which train on random tokens instead of text. "
                "Lower data.copying_drill_steps, or train for more steps."
            )
        for source, epochs in zip(self.mixture.sources, self.epochs, strict=True):
            if epochs > _MANY_EPOCHS:
                remedy = "Add text, or train for fewer steps" + ", or lower its weight" * bool(self.mixture.weights)
                seen = f"This run goes through {source.name} {_rounded(epochs)} times"
                logger.warning("%s. Past about %d epochs, repeats teach less and less. %s.", seen, _MANY_EPOCHS, remedy)
        if self.memory > (available := costs.device_bytes(self.args.device) or math.inf):
            remedy = "Lower training.per_device_train_batch_size, or set training.activation_checkpointing=true"
            logger.warning("The run may run out of memory: the device has only %s. %s.", _size(available), remedy)


def _size(count: float) -> str:
    return f"{_rounded(count / 2**30)} GiB" if count >= 2**30 else f"{_rounded(count / 2**20)} MiB"


def _rounded(number: float) -> str:
    return (
        f"{number:,.0f}" if number >= 10 else f"{number:.{1 - math.floor(math.log10(number))}f}".rstrip("0").rstrip(".")
    )
