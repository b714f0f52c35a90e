"""Running one function in several processes, whose log messages and errors are passed back to this one."""

import logging
import multiprocessing
import os
import signal
from collections.abc import Callable
from logging.handlers import QueueHandler
from multiprocessing.connection import wait
from types import SimpleNamespace
from typing import Any

from ..errors import InputError


def usable_cores() -> int:
    """Return the number of cores that this process may use. On a cluster, a job gets only some of its node's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def run_workers(
    work: Callable[[], None], count: int, on_warning: Callable[[logging.LogRecord], None], on_tick: Callable[[], None]
) -> None:
    """Each worker has one core. `on_tick` is called about every second. If anything is raised, all are ended."""
    workers = {}
    try:
        for _ in range(count):
            receiver, sender = multiprocessing.Pipe(duplex=False)
            workers[receiver] = multiprocessing.Process(target=_serve, args=(work, sender), daemon=True)
            workers[receiver].start()
            sender.close()
        while workers:
            for ready in wait(list(workers), timeout=1):
                _receive(ready, workers, on_warning)
            on_tick()
    finally:
        for worker in workers.values():
            if worker.pid is not None:
                worker.kill()
                worker.join()


def is_orphan() -> bool:
    """Whether this is a worker whose parent was killed."""
    parent = multiprocessing.parent_process()
    return parent is not None and not parent.is_alive()


def _receive(pipe: Any, workers: dict[Any, Any], on_warning: Callable[[logging.LogRecord], None]) -> None:
    try:
        message = pipe.recv()
    except EOFError:
        (worker := workers.pop(pipe)).join()
        if worker.exitcode:
            raise OSError(f"A worker ended with the code {worker.exitcode}. If memory ran out, lower --jobs.") from None
        return
    if isinstance(message, Exception):
        raise message
    on_warning(message)


def _serve(work: Callable[[], None], pipe: Any) -> None:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and the parent acts on it.
    logger = logging.getLogger("xpos_hf")
    logger.handlers = [QueueHandler(SimpleNamespace(put_nowait=pipe.send))]
    logger.propagate = False
    logger.setLevel(logging.WARNING)
    try:
        work()
    except (InputError, OSError) as error:
        pipe.send(error)
