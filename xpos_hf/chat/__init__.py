"""Conversations that hold their own cache."""

from .conversation import Conversation
from .memory import Passage

__all__ = ["Conversation", "Passage"]
