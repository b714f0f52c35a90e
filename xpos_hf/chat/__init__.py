"""Multi-turn chats of any length with an xPos model, optionally about documents."""

from .conversation import Conversation
from .passages import Passage

__all__ = ["Conversation", "Passage"]
