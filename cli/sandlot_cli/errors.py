"""How a command fails: its error, its message and its exit code."""

FAILURE = 1
USAGE_ERROR = 2
# `run` and `exec` pass the command's code on, so theirs must be one that programs rarely use.
OWN_FAILURE = 125


class CliError(Exception):
    """Printed as one line on standard error, with a non-zero exit and no traceback."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.message = message


def explain(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error)
