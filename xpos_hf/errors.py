"""Errors that the user can mend. The command line prints them as one line."""


class InputError(ValueError):
    """A file, an option or a folder is not what it should be. The message says what to do."""


class NothingToLearn(InputError):
    """Some text is too short for a row, or some chats have no reply."""


class WriteError(InputError, OSError):
    """A disk is full, or refuses to take more."""


def first_line(error: BaseException) -> str:
    """The gist of another library's error."""
    return next((line.strip() for line in str(error).splitlines() if line.strip()), type(error).__name__)


def one_line(error: BaseException) -> str:
    """All of another library's error, where its later lines hold the reason."""
    return " ".join(str(error).split()) or type(error).__name__
