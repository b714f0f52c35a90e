"""Handing a CPU's cores from one Python thread to another."""

import ctypes
import sys

_SOFT_PAUSE = 1


def release_cpu_threads() -> None:
    """End this thread's OpenMP workers, before another thread computes. They start again when they are needed.

    Each thread that computes has its own workers. With more of them than cores, GNU's runtime puts them to sleep after
    every operation, which can double the time of a decoding step.
    """
    if sys.platform == "linux" and (pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)):
        pause(_SOFT_PAUSE)
