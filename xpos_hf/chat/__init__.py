"""Conversations that hold their own cache."""

from .conversation import Conversation

__all__ = ["Conversation"]
