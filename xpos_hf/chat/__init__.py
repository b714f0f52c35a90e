"""Conversations that hold their own cache, and the OpenAI-compatible server."""

from .conversation import Conversation

__all__ = ["Conversation"]
