from pathlib import Path

import pytest
from helpers import python


@pytest.mark.slow
def test_on_pretend_gpus():
    """In a process of their own, where they cannot pass for the other tests' accelerator."""
    file = Path(__file__).with_name("on_pretend_gpus.py")
    result = python("-m", "pytest", "--numprocesses=0", "-p", "no:cacheprovider", "--tb=short", file, check=False)
    assert result.returncode == 0, result.stdout[-8000:]
