"""Turns every error into an RFC 9457 problem."""

import nats.errors
import structlog
from litestar import Response
from litestar.exceptions import HTTPException, ValidationException

from sandlot_api.caller import HttpRequest
from sandlot_shared import wire
from sandlot_shared.errors import STATUS, Code, Refusal
from sandlot_shared.store import OUTAGES
from sandlot_shared.store.streams import VersionConflict

log = structlog.get_logger()

MEDIA_TYPE = "application/problem+json"
PASSING = (Code.UNAVAILABLE, Code.RATE_LIMITED)
_CODE_OF_STATUS = {404: Code.NOT_FOUND, 405: Code.METHOD_NOT_ALLOWED}


def problem_of(error: Exception) -> wire.Problem:
    refusal = _refusal(error)
    status = STATUS[refusal.code]
    return wire.Problem(
        type=f"urn:sandlot:problem:{refusal.code}",
        title=status.phrase,
        status=status.value,
        detail=refusal.message,
        code=refusal.code,
    )


def answer(_: HttpRequest, error: Exception) -> Response[wire.Problem]:
    problem = problem_of(error)
    headers = dict(error.headers or {}) if isinstance(error, HTTPException) else {}
    if problem.code == Code.UNAUTHORIZED:
        headers["WWW-Authenticate"] = "Bearer"
    elif problem.code in PASSING:
        headers["Retry-After"] = "1"
    return Response(problem, status_code=problem.status, media_type=MEDIA_TYPE, headers=headers)


def _refusal(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, ValidationException) and isinstance(error.extra, list):
        faults = (f"{fault.get('key')}: {fault.get('message')}" for fault in error.extra)
        return Refusal(Code.INVALID_REQUEST, "; ".join(faults))
    if isinstance(error, HTTPException) and error.status_code < 500:
        return Refusal(_CODE_OF_STATUS.get(error.status_code, Code.INVALID_REQUEST), error.detail)
    if isinstance(error, (*OUTAGES, nats.errors.Error, VersionConflict)):
        log.warning("a request met an outage", error=repr(error))
        return Refusal(Code.UNAVAILABLE, "the database or the bus is not answering; try again")
    log.error("a request failed", exc_info=error)
    return Refusal(Code.INTERNAL, "the server failed; its log has the cause")
