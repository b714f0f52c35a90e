"""Conversations that hold their own cache."""

from .conversation import Conversation
from .passages import Passage

__all__ = ["Conversation", "Passage"]
