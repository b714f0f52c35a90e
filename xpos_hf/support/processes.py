"""Collective operations for distributed training. With one process, each is a plain call."""

import atexit
import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from ..errors import InputError

Result = TypeVar("Result")


def rank() -> int:
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def broadcast(value: Result, source: int = 0) -> Result:
    """Return the `value` of the process with the rank `source`, on every process."""
    values = [value]
    if world_size() > 1:
        dist.broadcast_object_list(values, source)
    return value if rank() == source else values[0]


def gather(value: Result) -> list[Result]:
    """Return every process's `value`, in the order of their ranks."""
    values = [value] * world_size()
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def on_main(work: Callable[[], Result]) -> Result:
    """Run `work` on rank 0 only. Every process gets its result, or raises its `InputError` or `OSError`."""
    outcome: Any = broadcast(_outcome_of(work) if rank() == 0 else None)
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def on_each(work: Callable[[], Result]) -> Result:
    """Run `work` on every process. An `InputError` or `OSError` on one is raised on all, so that none waits for it."""
    outcome = _outcome_of(work)
    for index, error in enumerate(gather(outcome if isinstance(outcome, Exception) else None)):
        if error is not None:
            raise InputError(f"Rank {index}: {error}") if index else error
    return outcome


def pause_at_exit() -> None:
    """Leave Gloo's threads time to free the tensors of the last collective.

    One that does so while Python shuts down aborts its process, and the launcher then ends the first process, which
    may still be saving. Nothing waits for those threads: they outlive even `destroy_process_group`.
    """
    if world_size() > 1:
        atexit.register(time.sleep, 1)


def _outcome_of(work: Callable[[], Any]) -> Any:
    try:
        return work()
    except (InputError, OSError) as error:
        return error
