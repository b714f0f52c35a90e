"""Faster inference on a CPU, for those who ask for it. None of this is saved with a checkpoint."""

from .optimizing import optimize

__all__ = ["optimize"]
