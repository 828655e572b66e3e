"""Puts the routes together."""

from functools import cache
from typing import Any

from litestar import Litestar, Router, get
from litestar.datastructures import State
from litestar.types import ASGIApp, Receive, Scope, Send

from sandlot_api import console, inputs, openapi, problems
from sandlot_api.caller import Backend, HttpRequest, authenticate
from sandlot_api.feeds import Feeds
from sandlot_api.routes import (
    commands,
    events,
    files,
    health,
    network,
    operations,
    ports,
    sandboxes,
    snapshots,
    sockets,
    templates,
    webhooks,
)
from sandlot_shared import telemetry

_ROUTES = [
    *sandboxes.ROUTES,
    *operations.ROUTES,
    *snapshots.ROUTES,
    *templates.ROUTES,
    *network.ROUTES,
    *commands.ROUTES,
    *files.ROUTES,
    *ports.ROUTES,
    *sockets.ROUTES,
    *events.ROUTES,
    *webhooks.ROUTES,
    *health.ROUTES,
]


def create_app(backend: Backend) -> Litestar:
    v1 = Router("/v1", route_handlers=_ROUTES, before_request=_admit, middleware=[traced])
    return Litestar(
        [v1, *health.OPEN_ROUTES, *console.ROUTES, _openapi_json],
        state=State({"backend": backend, "feeds": Feeds(backend.store, backend.notices)}),
        exception_handlers={Exception: problems.answer},
        # A JSON body has its limit where it is read, and a file has none.
        request_max_body_size=2**63,
        openapi_config=None,
        logging_config=None,
    )


@get("/openapi.json")
async def _openapi_json() -> dict[str, Any]:
    return openapi_document()


@cache
def openapi_document() -> dict[str, Any]:
    """From an app of its own, which keeps Litestar's documentation pages off the real one."""
    v1 = Router("/v1", route_handlers=_ROUTES)
    app = Litestar([v1, *health.OPEN_ROUTES], openapi_config=openapi.CONFIG, logging_config=None)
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
