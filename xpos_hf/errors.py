"""Errors that the user can mend. The command line prints them as one line."""


class InputError(ValueError):
    """A file, an option or a folder is not what it should be. The message says what to do."""


def first_line(error: BaseException) -> str:
    """The gist of another library's error."""
    return next((line.strip() for line in str(error).splitlines() if line.strip()), type(error).__name__)
