"""Exceptions for problems that the user can fix. The command line prints each as one line, without a traceback."""


class InputError(ValueError):
    """A file, a folder or an option that the user gave cannot be used. The message says what to do.

    It is a subclass of `ValueError`. The commands print its message without a traceback.

    Example:
        >>> from xpos_hf.errors import InputError
        >>> from xpos_hf.training import load_recipe
        >>> try:
        ...     load_recipe("no-such-recipe")
        ... except InputError as error:
        ...     print("no-such-recipe" in str(error))
        True
    """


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
