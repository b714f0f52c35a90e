"""Callbacks that measure a run's speed and print its progress."""

import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from transformers import TrainerCallback

from ...support.terminal import console, printable, progress_bar
from .validation import with_errors


class Speedometer(TrainerCallback):
    """Measures throughput between logging steps, excluding the time spent on validating and saving."""

    def __init__(self, flops_per_token: float) -> None:
        self._flops_per_token = flops_per_token

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # Trainer's own figure counts only the time since the last start.
        earlier = [entry.get("train_seconds", entry.get("train_runtime")) for entry in state.log_history]
        self._started = time.monotonic() - next(filter(None, reversed(earlier)), 0)
        self._tokens = state.num_input_tokens_seen
        self._busy = 0.0
        self.resume()

    def resume(self) -> None:
        self._since = time.monotonic()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._busy += time.monotonic() - self._since

    @property
    def seconds(self) -> float:
        """The run's total time in seconds. Earlier attempts count up to the checkpoint that was resumed from."""
        return time.monotonic() - self._started

    def read(self, tokens_seen: int) -> dict[str, float]:
        speed = (tokens_seen - self._tokens) / max(self._busy, 1e-9)
        self._tokens = tokens_seen
        self._busy = 0.0
        flops = speed * self._flops_per_token
        return {"train_tokens_per_second": speed, "train_flops_per_second": flops, "train_seconds": self.seconds}


class Report(TrainerCallback):
    def __init__(self, sources: list[str], sample: Callable[[], str | None], work: Callable[[int], float]) -> None:
        """`work(n)` returns the cost of the first `n` steps, in any unit. It is used to estimate the time left."""
        self.bar = progress_bar(enabled=False)
        self._sources = sources
        self._sample = sample
        self._work = work

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.bar = progress_bar(state.is_world_process_zero and not args.disable_tqdm)
        self._task = self.bar.add_task("Training", total=state.max_steps, completed=state.global_step)
        self.bar.start()
        self._first_step = state.global_step
        self._started = time.monotonic()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.bar.update(self._task, completed=state.global_step)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **kwargs: Any) -> None:
        if not state.is_world_process_zero:
            return
        step = f"step {state.global_step}/{state.max_steps}"
        if "loss" in logs:
            first, now, last = map(self._work, (self._first_step, state.global_step, state.max_steps))
            left = duration((time.monotonic() - self._started) * (last - now) / max(now - first, 1))
            flops = logs["train_flops_per_second"]
            rate = f"{flops / 1e12:,.1f} TFLOP/s" if flops >= 1e12 else f"{flops / 1e9:,.1f} GFLOP/s"
            speed = f"{logs['train_tokens_per_second']:,.0f} tokens/s  {rate}"
            console.print(f"{step}  loss {logs['loss']:.3f}  lr {logs['learning_rate']:.2e}  {speed}  {left} left")
        if "eval_loss" in logs:
            for source in self._sources:
                loss, perplexity = with_errors(logs, source)
                console.print(printable(f"{step}  {source}: validation loss {loss}, perplexity {perplexity}"))
            console.print(f"{step}  validation perplexity {with_errors(logs)[1]}")
            if (sample := self._sample()) is not None:
                console.print(f"{step}  sample: {' '.join(printable(sample).split())}")


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
