"""What every command says, and how it fails."""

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
    """One line for what the user can mend. Anything else is our fault, and keeps its traceback."""
    if not isinstance(error, InputError | OSError):
        raise error
    file = getattr(error, "filename", None)
    reason = f"{file}: {error.strerror}." if isinstance(error, OSError) and file is not None else first_line(error)
    if os.environ.get("LOCAL_RANK", "0") == "0":
        console.print(printable(f"Error: {reason}"), style="red")
    sys.exit(1)
