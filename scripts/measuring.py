"""Clocks, memory gauges and saved results, for the benchmarks and experiments."""

import json
import os
import platform
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
import transformers
from torch import Tensor

from xpos_hf.cpu.processor import cpu_name
from xpos_hf.support.folders import write_atomically
from xpos_hf.support.terminal import show_messages

Name = TypeVar("Name")


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def seconds(work: Callable[[], Any]) -> float:
    start = now()
    work()
    return now() - start


def take_turns(contenders: Mapping[Name, Callable[[], float]], rounds: int, warm_up: bool = True) -> dict[Name, float]:
    """Each contender's median result."""
    return {name: median(results) for name, results in each_in_turn(contenders, rounds, warm_up).items()}


def each_in_turn(
    contenders: Mapping[Name, Callable[[], float]], rounds: int, warm_up: bool = True
) -> dict[Name, tuple[float, ...]]:
    """Each contender's results. They alternate, so that a slow spell of the machine hits all alike."""
    results = [[measure() for measure in contenders.values()] for _ in range(rounds + warm_up)][warm_up:]
    return dict(zip(contenders, zip(*results, strict=True), strict=True))


def first_token(model: Any, ids: Tensor, **options: Any) -> Callable[[], Any]:
    return partial(model.generate, ids, max_new_tokens=1, pad_token_id=0, **options)


def step_seconds(model: Any, ids: Tensor, steps: int = 48, **options: Any) -> float:
    """The mean time from one token to the next, in the stock loop. A logits processor would slow that down."""
    ticks: list[float] = []
    streamer = SimpleNamespace(put=lambda _: ticks.append(now()), end=lambda: None)
    model.generate(ids, max_new_tokens=steps + 2, pad_token_id=0, streamer=streamer, **options)
    timed = ticks[2:]  # After the prompt's tick, its token's, and a step to warm up. The text may end early.
    return (timed[-1] - timed[0]) / (len(timed) - 1)


def peak_mib(work: Callable[[], Any], device: torch.device) -> float:
    """The most tensor memory that `work` holds at once, beyond what was there before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return (torch.cuda.max_memory_allocated() - before) / 2**20
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    assert profile.kineto_results is not None
    changes = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes.sort(key=lambda event: event.start_ns())
    return float(torch.tensor([0, *(event.nbytes() for event in changes)]).cumsum(0).max()) / 2**20


def measured_once(file: Path, measure: Callable[[], Any]) -> Any:
    """A result is saved as soon as it is measured, so that a long script goes on where it was stopped."""
    start = now()
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(file, json.dumps(measure()))
    print(f"{file.stem} ({now() - start:.0f} s): {file.read_text(encoding='utf-8')}", flush=True)
    return json.loads(file.read_text(encoding="utf-8"))


def workers(jobs: int) -> ProcessPoolExecutor:
    """They share the cores out equally."""
    return ProcessPoolExecutor(jobs, get_context("spawn"), _start_worker, (jobs,))


def _start_worker(jobs: int) -> None:
    show_messages()
    torch.set_num_threads(max(1, (os.cpu_count() or 1) // jobs))


def describe_machine(device: torch.device) -> str:
    hardware = torch.cuda.get_device_name() if device.type == "cuda" else f"{cpu_name() or platform.machine()} CPU"
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    return f"{hardware}, {torch.get_num_threads()} threads, {versions}"
