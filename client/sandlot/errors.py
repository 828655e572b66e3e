"""What the SDK raises. Every class descends from `SandlotError`."""

from collections.abc import Sequence
from typing import Any

from sandlot.results import ChildFailure, CodeResult, CommandResult
from sandlot_shared.protocol.wire import Operation

_STDERR_TAIL_CHARS = 2000


class SandlotError(Exception):
    """`code` is stable and meant for programs. `status` is the HTTP status, if there was one."""

    code = "error"
    status: int | None = None

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.message = message

    def __reduce__(self) -> tuple[Any, ...]:
        # By default, unpickling calls the constructor with the message alone. That fails for
        # subclasses, and would hang a process pool.
        return _unpickle, (type(self), self.message), self.__dict__


class ConfigurationError(SandlotError):
    """No usable address or key was found."""

    code = "not_configured"


class ConnectionFailedError(SandlotError):
    """The API could not be reached, or the connection broke, and retries did not help."""

    code = "connection_failed"


class ProtocolError(SandlotError):
    """The answer was not one that this version of the SDK can read."""

    code = "unreadable_answer"


class ApiError(SandlotError):
    """The API refused the call."""

    def __init__(self, message: str, code: str, status: int) -> None:
        super().__init__(message)
        self.code = code
        self.status = status


class InvalidRequestError(ApiError):
    """400, 413 or 422: the message names the field or the limit."""


class AuthenticationError(ApiError):
    """401: the key is unknown, revoked or expired."""


class PermissionDeniedError(ApiError):
    """403, such as a scope that the key lacks, or a file that the sandbox's user may not touch."""


class NotFoundError(ApiError):
    """404: `not_found`, or `file_not_found` for a file in a sandbox."""


class ConflictError(ApiError):
    """409, such as `wrong_state`, `name_taken` or `session_ended`."""


class CursorExpiredError(ApiError):
    """410: `cursor_expired`, or `cursor_lost` after a restore.

    The message ends in a cursor to go on with.
    """


class UnavailableError(ApiError):
    """503, and retries did not help."""


class OperationFailedError(SandlotError):
    """An operation failed or was canceled. `fault` says who is responsible."""

    def __init__(self, operation: Operation) -> None:
        error = operation.error
        summary = f"{operation.kind} of {operation.target_id} {operation.state}"
        super().__init__(f"{summary}: {error.message} ({error.code})" if error else summary)
        self.operation = operation
        self.code = error.code if error else operation.state
        self.fault = error.fault if error else "unknown"


class _PartialFailure(SandlotError):
    """`sandboxes` are those that run: use them or delete them.

    They have the class of the one that was called. A pickled error keeps only their `sandbox_ids`.
    """

    _called = "children"

    def __init__(self, sandboxes: Sequence[Any], errors: Sequence[ChildFailure]) -> None:
        first, count = errors[0], len(sandboxes) + len(errors)
        super().__init__(
            f"{len(errors)} of {count} {self._called} failed; "
            f"{first.sandbox_id}: {first.message} ({first.code})"
        )
        self.sandboxes = list(sandboxes)
        self.sandbox_ids: list[str] = [each.id for each in sandboxes]
        self.errors = list(errors)

    def __reduce__(self) -> tuple[Any, ...]:
        # A sandbox holds connections, which cannot go to another process.
        return _unpickle, (type(self), self.message), {**self.__dict__, "sandboxes": []}


class ForkFailedError(_PartialFailure):
    """Some children of a fork failed. `sandboxes` are those that run, and `errors` the rest."""

    code = "fork_failed"


class BatchFailedError(_PartialFailure):
    """Some sandboxes of a batch failed. `sandboxes` are those that run, and `errors` the rest."""

    code = "batch_failed"
    _called = "sandboxes"


class CommandFailedError(SandlotError):
    """A command run with `check=True` did not exit with 0. `code` is its outcome."""

    def __init__(self, result: CommandResult) -> None:
        summary = f"the command ended as {result.outcome} with exit code {result.exit_code}"
        stderr = result.stderr[-_STDERR_TAIL_CHARS:].strip()
        if isinstance(result, CodeResult) and result.error:
            summary, stderr = f"the cell failed with {result.error.name}", result.error.message
        if result.outcome == "out_of_memory":
            summary += "; `resize(memory_mib=..., restart=True)` gives the sandbox more"
        super().__init__(f"{summary}: {stderr}" if stderr else summary)
        self.result = result
        self.code = result.outcome


_BY_STATUS: dict[int, type[ApiError]] = {
    400: InvalidRequestError,
    401: AuthenticationError,
    403: PermissionDeniedError,
    404: NotFoundError,
    409: ConflictError,
    410: CursorExpiredError,
    413: InvalidRequestError,
    422: InvalidRequestError,
    503: UnavailableError,
}


def api_error(message: str, code: str, status: int) -> ApiError:
    return _BY_STATUS.get(status, ApiError)(message, code, status)


def invalid_request(message: str) -> ApiError:
    """For input that cannot even be sent: the same error that the API would give."""
    return api_error(message, "invalid_request", 400)


def _unpickle(kind: type[SandlotError], message: str) -> SandlotError:
    return kind.__new__(kind, message)


class CommandsDroppedWarning(UserWarning):
    """A sandbox's record lacks its oldest commands."""

    def __init__(self, count: int) -> None:
        why = "they have expired, or made room for newer ones"
        super().__init__(f"the record lacks {count} of its oldest commands: {why}")
        self.count = count


class RegionUnreachableWarning(UserWarning):
    """A list or a subscription over several regions lacks this one's part, for now."""

    def __init__(self, region: str) -> None:
        super().__init__(f"the region {region} is not answering, so its part is missing")
        self.region = region
