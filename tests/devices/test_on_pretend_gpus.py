from pathlib import Path

import pytest
from helpers import python


@pytest.mark.slow
@pytest.mark.parametrize("name", ["on_pretend_gpus.py", "on_pretend_nvidia.py", "on_pretend_macs.py"])
def test_on_pretend_devices(name):
    """In a process of their own, where they cannot pass for the other tests' accelerator."""
    file = Path(__file__).with_name(name)
    result = python("-m", "pytest", "--numprocesses=0", "-p", "no:cacheprovider", "--tb=short", file, check=False)
    assert result.returncode == 0, result.stdout[-8000:]
