"""Releasing a thread's OpenMP workers."""

import sys

import pytest
from helpers import python

SCRIPT = """
import os, time, torch
from xpos_hf.cpu.threads import release_cpu_threads
torch.set_num_threads(3)
x = torch.ones(10**6)
before, count = (x + x).sum(), len(os.listdir("/proc/self/task"))
release_cpu_threads()
while len(os.listdir("/proc/self/task")) > count - 2:
    time.sleep(0.01)
assert (x + x).sum() == before and torch.get_num_threads() == 3
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only GNU's runtime needs it")
def test_the_workers_end_and_start_again():
    assert python("-c", SCRIPT).returncode == 0
