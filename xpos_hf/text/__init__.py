"""Text handling that training, chats and the server share: tokenizing, chat templates and reading files.

Nothing here imports `datasets`.
"""
