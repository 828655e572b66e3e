"""How a command fails: its error, its message and its exit code."""

FAILURE = 1
USAGE_ERROR = 2
# `run` and `exec` exit with the command's code, so their own failures need a rarely used one.
OWN_FAILURE = 125

SECRET_USAGE = "write `sandlot secret set NAME [--json]`, with the value on standard input"


class CliError(Exception):
    """Printed as one line on standard error, with a non-zero exit and no traceback."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.message = message


def explain(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error)
