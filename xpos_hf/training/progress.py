"""What a run prints as it goes."""

import math
import time
from datetime import timedelta
from typing import Any

from transformers import TrainerCallback

from ..support.terminal import console, progress_bar


class Report(TrainerCallback):
    def __init__(self) -> None:
        self.bar = progress_bar(enabled=False)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.bar = progress_bar(state.is_world_process_zero and not args.disable_tqdm)
        self.task = self.bar.add_task("Training", total=state.max_steps, completed=state.global_step)
        self.bar.start()
        self.first_step, self.started = state.global_step, time.monotonic()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.bar.update(self.task, completed=state.global_step)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **kwargs: Any) -> None:
        if not state.is_world_process_zero:
            return
        step = f"step {state.global_step}/{state.max_steps}"
        if "loss" in logs:
            pace = (time.monotonic() - self.started) / max(state.global_step - self.first_step, 1)
            left = timedelta(seconds=round(pace * (state.max_steps - state.global_step)))
            speed = logs.get("train_tokens_per_second", math.nan)
            console.print(f"{step}  loss {logs['loss']:.3f}  {speed:,.0f} tokens/s  {left} left")
        if "eval_perplexity" in logs:
            console.print(f"{step}  validation perplexity {logs['eval_perplexity']:.2f}")
