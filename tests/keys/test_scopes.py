"""Every route, called with a key of each scope. A new route is tested unasked."""

import asyncio
import json
import re

import pytest
from websockets.asyncio.client import connect

from sandlot_api.e2b import app as e2b_app
from sandlot_api.e2b import tokens
from sandlot_api.http import app, scopes
from sandlot_api.usecases.withholding import WITHHELD
from sandlot_shared.domain import events
from sandlot_shared.domain.errors import Cause
from sandlot_shared.store.config.tenants import SCOPES
from sandlot_shared.store.log import audit
from tests.api_fixtures import refused
from tests.keys.conftest import headers_of, new_key

_backend = type("Unused", (), {"store": None, "event_waiters": None})
# These take no key, or an operator's.
_NOT_A_TENANTS = re.compile(r"/|/console/.*|/openapi.json|/healthz|/readyz|/v1/admin/.*")
ROUTES = {
    (method, route.path_format): handler.opt.get(scopes.OPTION)
    for made in (app.create_app(_backend), e2b_app.create_app(_backend))
    for route in made.routes
    for handler in getattr(route, "route_handlers", None) or [route.route_handler]
    for method in getattr(handler, "http_methods", ["WEBSOCKET"])
    if method != "OPTIONS" and not _NOT_A_TENANTS.fullmatch(route.path_format)
}
MARK = "only-for-use-keys"


@pytest.fixture(scope="module")
async def keys(api):
    return {scope: await new_key(api, scope) for scope in SCOPES}


def test_every_route_declares_the_scope_of_its_kind():
    for (method, path), scope in ROUTES.items():
        assert scope in SCOPES, f"{method} {path} declares no scope"
        assert (scope == "manage") == bool(re.match(r"(/v1)?/(keys|secrets|webhooks)", path)), path
        is_inside = re.search(
            r"/(commands|sessions|cells|contexts|files|archive|status|health)\b", path
        )
        assert scope != "read" or (method == "GET" and not is_inside), path
    assert scopes.needed_by({}) == "manage"


@pytest.mark.parametrize("scope", SCOPES)
async def test_each_route_refuses_exactly_the_keys_that_lack_its_scope(api, keys, scope):
    key, box = keys[scope], (await api.create())["sandbox_id"]
    # The api gives a `read` key no token, but would refuse one all the same.
    access = tokens.issue(api.backend, "access", tokens.Grant(box, key["id"]))
    upload = tokens.issue(api.backend, "upload", tokens.Grant("abc.9999999999", key["id"]))
    volume = tokens.issue(api.backend, "volume", tokens.Grant("1", key["id"]))
    for (method, path), needed in ROUTES.items():
        headers = headers_of(key) | {"X-Access-Token": access}
        if path.startswith("/volumecontent/"):
            headers = {"Authorization": f"Bearer {volume}"}
        target = re.sub(r"{\w+}", "1", path.replace("{token}", upload))
        if method == "WEBSOCKET":
            url = api.url.replace("http", "ws") + target
            async with connect(url, additional_headers=headers, proxy=None) as socket:
                status = json.loads(await socket.recv())["status"]
        else:
            body = None if method == "GET" else b"not JSON"
            status = (
                await api.http.request(method, target, headers=headers, content=body)
            ).status_code
        assert (status == 403) == (SCOPES.index(scope) < SCOPES.index(needed)), (
            method,
            path,
            status,
        )
        assert status not in (401, 500), (method, path)


async def test_a_private_port_needs_use(api, keys):
    host = {"Host": f"8000-{(await api.create())['sandbox_id']}.localhost"}
    answer = await api.http.get("/", headers=host | {"X-Sandlot-Key": keys["read"]["key"]})
    refused(answer, 403, "permission_denied", "scope use")
    answer = await api.http.get("/", headers=host | {"X-Sandlot-Key": keys["use"]["key"]})
    refused(answer, 502, "port_unreachable")


async def test_read_is_shown_no_recipe_log_or_failure_text(api, keys):
    store, headers = api.backend.store, headers_of(keys["read"]) | {"Accept": "text/event-stream"}
    async with api.http.stream("GET", "/v1/events", headers=headers) as live:
        lines = live.aiter_lines()
        await anext(lines)
        body = {"dockerfile": f"FROM base\nRUN echo {MARK}", "start": MARK, "ready": MARK}
        (await api.http.post("/v1/templates/t/builds", json=body)).raise_for_status()
        failure = events.Failure(Cause.BUILD_FAILED, MARK)
        for event in events.BuildOutput(MARK), events.OperationFailed(failure, operation_id="op"):
            text, values = audit.record(api.tenant_id, event, None)
            await store.pool.execute(text, *values)
        await api.create(metadata={"recipe": "the last"})
        await api.number_events()
        # Without a scheduler, no event comes over the bus.
        api.backend.event_waiters._wake_all()
        seen = ""
        while "the last" not in seen:
            seen += await asyncio.wait_for(anext(lines), 10)
    assert MARK not in seen and seen.count(WITHHELD) == 2
    for query in ({}, {"regions": "all"}):
        read, use = [
            (await api.http.get("/v1/events", params=query, headers=headers_of(keys[each]))).text
            for each in ("read", "use")
        ]
        assert (read.count(MARK), use.count(MARK)) == (0, 5)
        assert read.count('"specversion"') == use.count('"specversion"')
