"""Builds the Litestar app for E2B's routes."""

from typing import Any

from litestar import Litestar, Response, Router
from litestar.datastructures import State
from litestar.exceptions import MethodNotAllowedException, NotFoundException

from sandlot_api.e2b import (
    builds,
    create,
    errors,
    filesystem,
    logs,
    processes,
    sandboxes,
    secrets,
    snapshots,
    templates,
    tokens,
    transfers,
    volume_content,
    volumes,
)
from sandlot_api.e2b.interpreter import routes as interpreter
from sandlot_api.http import inputs
from sandlot_api.http.app import traced
from sandlot_api.http.caller import Backend, HttpRequest, admit_key

# The first segment of every E2B path.
ROOTS = frozenset(
    (
        *("sandboxes", "snapshots", "secrets", "templates", "v2", "v3", "volumes", "volumecontent"),
        *("health", "files", "process.Process", "filesystem.Filesystem", "interpreter"),
    )
)
_QUERY_NAMES = {
    *("limit", "nextToken", "metadata", "state", "order", "startedAfter", "template", "start"),
    *("end", "sandboxID", "name", "statuses", "tags", "logsOffset", "teamID"),
}


def create_app(backend: Backend) -> Litestar:
    control = Router(
        "/",
        route_handlers=[
            *create.ROUTES,
            *sandboxes.ROUTES,
            *logs.ROUTES,
            *snapshots.ROUTES,
            *secrets.ROUTES,
            *templates.ROUTES,
            *builds.ROUTES,
            *volumes.ROUTES,
        ],
        before_request=_admit_by_key,
    )
    inside = Router(
        "/",
        route_handlers=[
            *processes.ROUTES,
            *filesystem.ROUTES,
            *transfers.ROUTES,
            *interpreter.ROUTES,
        ],
        before_request=_admit_by_token,
        exception_handlers={Exception: errors.answer_inside},
    )
    content = Router(
        "/volumecontent/{volume:str}",
        route_handlers=volume_content.ROUTES,
        before_request=_admit_by_volume_token,
    )
    return Litestar(
        [control, inside, content, *builds.OPEN_ROUTES],
        state=State({"backend": backend}),
        middleware=[traced],
        exception_handlers={
            Exception: errors.answer,
            NotFoundException: _no_such_route,
            MethodNotAllowedException: _no_such_route,
        },
        request_max_body_size=2**63,
        openapi_config=None,
        logging_config=None,
    )


async def _admit_by_key(request: HttpRequest) -> None:
    if not (key := request.headers.get("x-api-key", "")):
        raise errors.E2bError(401, "send an API key as X-API-Key")
    await admit_key(request, key)
    _check_no_nul(request)
    # Refuse unknown parameters, because an ignored filter would match everything.
    if unknown := request.query_params.keys() - _QUERY_NAMES:
        raise errors.unsupported(f"the query parameter {min(unknown)}")


async def _admit_by_token(request: HttpRequest) -> None:
    _check_no_nul(request)
    await tokens.admit(request)


async def _admit_by_volume_token(request: HttpRequest) -> None:
    _check_no_nul(request)
    await volume_content.admit(request)


def _check_no_nul(request: HttpRequest) -> None:
    inputs.check_no_nul(request)
    if b"%00" in request.scope["query_string"]:
        raise inputs.invalid("the URL's query", "holds a NUL byte")


def _no_such_route(request: HttpRequest, _: Exception) -> Response[Any]:
    """Answers 501 and not 404, which a client would take to mean that a resource does not exist."""
    return errors.respond(errors.unsupported(f"{request.method} {request.scope['path']}"))
