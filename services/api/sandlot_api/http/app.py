"""Builds the Litestar app from the routes."""

from functools import cache
from typing import Any

from litestar import Litestar, Router, get
from litestar.datastructures import State
from litestar.types import ASGIApp, Receive, Scope, Send

from sandlot_api import console
from sandlot_api.admin import app as admin
from sandlot_api.http import inputs, openapi, problems
from sandlot_api.http.caller import Backend, HttpRequest, authenticate
from sandlot_api.routes import (
    batches,
    cells,
    commands,
    events,
    files,
    health,
    keys,
    network,
    operations,
    ports,
    sandboxes,
    sessions,
    snapshots,
    sockets,
    templates,
    usage,
    volumes,
    webhooks,
)
from sandlot_api.usecases.feeds import Feeds
from sandlot_shared.runtime import telemetry

_ROUTES = [
    *sandboxes.ROUTES,
    *batches.ROUTES,
    *operations.ROUTES,
    *snapshots.ROUTES,
    *templates.ROUTES,
    *volumes.ROUTES,
    *network.ROUTES,
    *commands.ROUTES,
    *sessions.ROUTES,
    *cells.ROUTES,
    *files.ROUTES,
    *ports.ROUTES,
    *sockets.ROUTES,
    *events.ROUTES,
    *usage.ROUTES,
    *webhooks.ROUTES,
    *keys.ROUTES,
    *health.ROUTES,
]


def create_app(backend: Backend) -> Litestar:
    v1 = Router("/v1", route_handlers=_ROUTES, before_request=_admit, middleware=[traced])
    return Litestar(
        [v1, admin.router([traced]), *health.OPEN_ROUTES, *console.ROUTES, _openapi_json],
        state=State({"backend": backend, "feeds": Feeds(backend.store, backend.event_waiters)}),
        exception_handlers={Exception: problems.answer},
        # JSON bodies are limited where they are read, and file uploads have no limit.
        request_max_body_size=2**63,
        openapi_config=None,
        logging_config=None,
    )


@get("/openapi.json")
async def _openapi_json() -> dict[str, Any]:
    return openapi_document()


@cache
def openapi_document() -> dict[str, Any]:
    """Uses a separate app, so that the real one does not serve Litestar's documentation pages."""
    v1 = Router("/v1", route_handlers=_ROUTES)
    app = Litestar(
        [v1, admin.router(), *health.OPEN_ROUTES],
        openapi_config=openapi.CONFIG,
        logging_config=None,
    )
    return openapi.document(app)


async def _admit(request: HttpRequest) -> None:
    await authenticate(request)
    inputs.check_target(request)


def traced(app: ASGIApp) -> ASGIApp:
    async def within_span(scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        parent = headers.get(b"traceparent", b"").decode("latin-1")
        with telemetry.span(f"api.{scope['route_handler'].handler_name}", parent):
            await app(scope, receive, send)

    return within_span
