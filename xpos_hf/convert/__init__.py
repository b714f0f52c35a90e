"""Converting a pretrained Llama-style model to blockwise attention."""

from .conversion import convert

__all__ = ["convert"]
