"""The callback that stops a run on a signal or on non-finite numbers, and warns of spikes in the loss."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback

from ...errors import InputError
from ...support.processes import gather, on_main
from ...support.signals import StopRequest
from ..checkpoints import keeping
from ..distributed.backends import own_part
from .spikes import Spikes


class Guard(TrainerCallback):
    """Stops the run before non-finite weights are saved, and decides at which step a signal stops it."""

    def __init__(self, on_ready: Callable[[], None], request: StopRequest) -> None:
        self.on_ready = on_ready
        self.request = request
        self.stop_signal = 0
        self.spikes = Spikes()

    def note(self, args: Any, step: int, loss: float, norm: float | None) -> None:
        if args.process_index == 0:
            self.spikes.note(step, loss, norm, Path(args.output_dir))

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        state.compute_steps(args, state.max_steps)  # A resumed state holds the earlier intervals.
        self.on_ready()

    def on_step_end(self, args: Any, state: Any, control: Any, model: Any, **kwargs: Any) -> None:
        if state.epoch % 1:  # At an epoch's end, its validation must come first, since a resumed run would skip it.
            self._agree_on_signal(args)
        self._check_weights(args, state, control, model, control.should_training_stop)

    def on_epoch_end(self, args: Any, state: Any, control: Any, model: Any, **kwargs: Any) -> None:
        self._agree_on_signal(args)
        self._check_weights(args, state, control, model, False)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **kwargs: Any) -> None:
        self.spikes.tell(Path(args.output_dir))
        if not all(math.isfinite(logs.get(name, 0)) for name in ("loss", "eval_loss")):
            raise self._diverged(args, state)

    def _agree_on_signal(self, args: Any) -> None:
        """Share a stop signal among the processes, since it may reach them at different steps, or reach only one."""
        self.stop_signal = self.request.signal
        if args.world_size > 1:
            number = torch.tensor(self.stop_signal, device=args.device)
            torch.distributed.all_reduce(number, torch.distributed.ReduceOp.MAX)
            self.stop_signal = int(number)

    def _check_weights(self, args: Any, state: Any, control: Any, model: Any, is_last: bool) -> None:
        if control.should_save or is_last or self.stop_signal:
            control.should_log = True
            if not all(gather(all(bool(own_part(weight).isfinite().all()) for weight in model.parameters()))):
                raise self._diverged(args, state)

    def _diverged(self, args: Any, state: Any) -> InputError:
        self.spikes.tell(folder := Path(args.output_dir))

        def last_good() -> Path | None:
            if self.spikes.steps and self.spikes.checkpoint_before is not None:
                return folder / f"checkpoint-{self.spikes.checkpoint_before}"
            return keeping.last_whole_checkpoint(folder)

        remedy = "No checkpoint had been saved yet. Try a lower training.learning_rate, with --overwrite."
        if checkpoint := on_main(last_good):
            way = f"--continue --checkpoint {keeping.step_of(checkpoint)}"
            remedy = f"The last good checkpoint is {checkpoint}. Add {way}, and a lower training.learning_rate or "
            remedy += "--skip-batches."
        return InputError(f"Stopped at step {state.global_step}: the loss is non-finite. {remedy}")
