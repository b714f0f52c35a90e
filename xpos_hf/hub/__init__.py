"""Model cards, and publishing on the Hugging Face Hub."""

from .pushing import push

__all__ = ["push"]
