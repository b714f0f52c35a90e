"""Exceptions for problems that the user can fix. The command line prints each as one line, without a traceback."""


class InputError(ValueError):
    """A file, a folder or an option that the user gave cannot be used. The message says what to do."""


class NothingToLearn(InputError):
    """The data gives no training sequence: the text is too short to fill one, or the chats have no reply to learn."""


class WriteError(InputError, OSError):
    """Output could not be written, because the disk is full or accepts no more data."""


def first_line(error: BaseException) -> str:
    """Return the first non-empty line of an exception's message, or its class name if it has no message."""
    return next((line.strip() for line in str(error).splitlines() if line.strip()), type(error).__name__)


def one_line(error: BaseException) -> str:
    """Return an exception's whole message as one line. Use this where the reason comes after the first line."""
    return " ".join(str(error).split()) or type(error).__name__
