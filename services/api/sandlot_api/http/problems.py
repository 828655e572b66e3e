"""Turns every error into an RFC 9457 problem."""

import nats.errors
import structlog
from litestar import Response
from litestar.exceptions import HTTPException, ValidationException

from sandlot_api.http.caller import HttpRequest
from sandlot_api.http.open_requests import ClientGone
from sandlot_shared.domain.errors import STATUS, Code, RequestError
from sandlot_shared.protocol import wire
from sandlot_shared.store import OUTAGES
from sandlot_shared.store.log.append import VersionConflict

log = structlog.get_logger()

MEDIA_TYPE = "application/problem+json"
RETRYABLE = (Code.UNAVAILABLE, Code.RATE_LIMITED)
_CODE_OF_STATUS = {404: Code.NOT_FOUND, 405: Code.METHOD_NOT_ALLOWED}


def problem_of(error: Exception) -> wire.Problem:
    request_error = _as_request_error(error)
    status = STATUS[request_error.code]
    return wire.Problem(
        type=f"urn:sandlot:problem:{request_error.code}",
        title=status.phrase,
        status=status.value,
        detail=request_error.message,
        code=request_error.code,
    )


def answer(_: HttpRequest, error: Exception) -> Response[wire.Problem]:
    problem = problem_of(error)
    headers = dict(error.headers or {}) if isinstance(error, HTTPException) else {}
    if problem.code == Code.UNAUTHORIZED:
        headers["WWW-Authenticate"] = "Bearer"
    elif problem.code == Code.REQUEST_TIMEOUT:
        headers["Connection"] = "close"
    elif problem.code in RETRYABLE:
        headers["Retry-After"] = "1"
    return Response(problem, status_code=problem.status, media_type=MEDIA_TYPE, headers=headers)


def _as_request_error(error: Exception) -> RequestError:
    if isinstance(error, RequestError):
        return error
    if isinstance(error, ValidationException) and isinstance(error.extra, list):
        faults = (f"{fault.get('key')}: {fault.get('message')}" for fault in error.extra)
        return RequestError(Code.INVALID_REQUEST, "; ".join(faults))
    if isinstance(error, HTTPException) and error.status_code < 500:
        return RequestError(
            _CODE_OF_STATUS.get(error.status_code, Code.INVALID_REQUEST), error.detail
        )
    # Litestar has no exception type for a hangup in the middle of a body.
    if isinstance(error, HTTPException) and "disconnected" in error.detail:
        return ClientGone()
    if isinstance(error, (*OUTAGES, nats.errors.Error, VersionConflict)):
        log.warning("a request met an outage", error=repr(error))
        return RequestError(Code.UNAVAILABLE, "the database or the bus is not answering; try again")
    log.error("a request failed", exc_info=error)
    return RequestError(Code.INTERNAL, "the server failed; its log has the cause")
