"""Giving a pretrained RoPE model blockwise attention."""

from .conversion import convert

__all__ = ["convert"]
