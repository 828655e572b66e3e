"""Errors in the form that E2B's clients expect."""

from typing import Any

from litestar import Response

from sandlot_api.http.caller import HttpRequest
from sandlot_api.http.problems import RETRYABLE, problem_of
from sandlot_shared.domain.errors import Code, NoRoomYet, RequestError

_STATUSES = {Code.UNSATISFIABLE: 400, Code.IDEMPOTENCY_MISMATCH: 409}


class E2bError(Exception):
    def __init__(self, status: int, message: str, *, retry_after_s: int | None = None) -> None:
        super().__init__(message)
        self.status, self.message, self.retry_after_s = status, message, retry_after_s

    @property
    def body(self) -> dict[str, Any]:
        return {"code": self.status, "message": self.message}


class NotRunning(E2bError):
    """E2B's clients match on this exact status and message."""

    def __init__(self) -> None:
        super().__init__(502, "The sandbox was not found")


def unsupported(what: str) -> E2bError:
    return E2bError(501, f"Sandlot does not support {what}")


def no_room(why: str) -> E2bError:
    """Clients such as Harbor wait for a slot only if a 429 has E2B's first words."""
    return E2bError(429, f"you have reached the maximum number of concurrent sandboxes: {why}")


def translated(error: Exception) -> E2bError:
    if isinstance(error, E2bError):
        return error
    if isinstance(error, NoRoomYet):
        return no_room(error.message)
    problem = problem_of(error)
    status = _STATUSES.get(Code(problem.code), problem.status)
    return E2bError(status, problem.detail, retry_after_s=1 if problem.code in RETRYABLE else None)


def translated_inside(error: Exception) -> E2bError:
    """Translates the error of a call into a sandbox.

    There, clients take 502 to mean that the sandbox is gone.
    """
    if isinstance(error, RequestError):
        if error.code == Code.WRONG_STATE:
            return NotRunning()
        if error.code == Code.PORT_UNREACHABLE:
            return E2bError(502, f"The sandbox is running but port is not open: {error.message}")
        if error.code == Code.GUEST_ERROR:
            return E2bError(500, error.message)
        if error.code == Code.INVALID_REQUEST and error.message.startswith("user: "):
            return E2bError(401, error.message)
        if error.code == Code.INPUT_CLOSED:
            return E2bError(400, error.message)
    return translated(error)


def respond(error: E2bError) -> Response[Any]:
    # Without this header, a client would repeat a create on 429 and on most 5xx statuses.
    headers = {"Should-Retry": "false"}
    if error.retry_after_s:
        headers = {"Retry-After": str(error.retry_after_s)}
    return Response(error.body, status_code=error.status, headers=headers)


def answer(_: HttpRequest, error: Exception) -> Response[Any]:
    return respond(translated(error))


def answer_inside(_: HttpRequest, error: Exception) -> Response[Any]:
    return respond(translated_inside(error))
