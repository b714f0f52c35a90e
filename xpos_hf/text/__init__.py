"""Tokens, chat messages and templates: what data, chats and the server share. Nothing here imports `datasets`."""
