"""Puts the operators' routes together: for the api, and for use without one."""

from collections.abc import Sequence

from litestar import Litestar, Router
from litestar.types import Middleware

from sandlot_api.admin import erasures, events, host_lists, keys, regions, tenants, workers
from sandlot_api.admin.operator import Operator, authenticate
from sandlot_api.http import inputs, problems
from sandlot_api.http.caller import HttpRequest
from sandlot_api.usecases.event_waiters import EventWaiters
from sandlot_shared.store import Store

PREFIX = "/v1/admin"
_ROUTES = [
    *tenants.ROUTES,
    *erasures.ROUTES,
    *keys.ROUTES,
    *workers.ROUTES,
    *regions.ROUTES,
    *host_lists.ROUTES,
    *events.ROUTES,
]


def router(middleware: Sequence[Middleware] = ()) -> Router:
    async def admit(request: HttpRequest) -> None:
        await authenticate(request)
        inputs.check_target(request)

    return Router(
        PREFIX,
        route_handlers=_ROUTES,
        before_request=admit,
        middleware=middleware,
        tags=["admin"],
    )


def in_process_app(store: Store, encryption_key: bytes) -> Litestar:
    """For a caller that has the database's credentials. It asks for no key, so never serve it."""
    owner = Operator(store, encryption_key, EventWaiters(), key_id=None)

    async def admit(request: HttpRequest) -> None:
        request.state.operator = owner
        inputs.check_target(request)

    return Litestar(
        [Router(PREFIX, route_handlers=_ROUTES, before_request=admit)],
        exception_handlers={Exception: problems.answer},
        openapi_config=None,
        logging_config=None,
    )
