"""Log output and error reporting that all commands share."""

import os
import sys
from typing import NoReturn

from transformers.utils import logging as transformers_logging

from ..errors import InputError, first_line
from ..support.terminal import console, printable, show_messages


def start_messages() -> None:
    show_messages()
    transformers_logging.disable_progress_bar()


def exit_with(error: Exception) -> NoReturn:
    """Print an error that the user can fix as one line, and exit. Any other error is a bug, and is raised again."""
    if not isinstance(error, InputError | OSError):
        raise error
    file = getattr(error, "filename", None)
    reason = f"{file}: {error.strerror}." if isinstance(error, OSError) and file is not None else first_line(error)
    if os.environ.get("LOCAL_RANK", "0") == "0":
        console.print(printable(f"Error: {reason}"), style="red")
    sys.exit(1)
