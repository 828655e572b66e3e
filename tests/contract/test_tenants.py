"""Every route, called by one tenant with another's ids. A new one is tested unasked."""

import json
import re

import httpx
import pytest
from websockets.sync.client import connect

from sandlot_api.e2b import app as e2b_app
from sandlot_api.e2b import names
from sandlot_api.http import app
from tests.api_fixtures import refused
from tests.contract.conftest import NAME
from tests.support import DIRECT

_backend = type("Unused", (), {"store": None, "event_waiters": None})
ROUTES = sorted(
    (method, route.path_format)
    for made in (app.create_app(_backend), e2b_app.create_app(_backend))
    for route in made.routes
    for method in getattr(route, "methods", None) or ["WEBSOCKET"]
    if method != "OPTIONS" and route.path.split("/")[1] not in ("", "console", "openapi.json")
    # No tenant's key opens these, which tests/bus/test_admin.py checks.
    if not route.path.startswith("/v1/admin/")
)
# These act on a name, and so on a thing of the caller's own. Each is given something harmless.
OWN_NAMESPACE = {
    ("PUT", "/v1/secrets/{name}"),
    ("PUT", "/v1/webhooks/{name}"),
    ("GET", "/templates/{template}/files/{files_hash}"),
    ("GET", "/templates/{template}/builds"),
}


def request_for(method, path, ids):
    """One that the owner could make, so that only the tenant can be the reason for a refusal."""
    box, snapshot = ids["sandbox"], ids["snapshot"]
    bodies = {
        r"POST /v1/sandboxes": {"snapshot_id": snapshot},
        r"POST /v1/volumes": {"name": "taken", "from": ids["volume"]},
        r"POST /v1/sandboxes/batch": {"snapshot_id": snapshot, "count": 1},
        r"POST /v1/.*/commands": {"shell": "true"},
        r"POST /v1/.*/cells": {"code": "1"},
        r"POST /v1/.*/rollback": {"snapshot_id": snapshot},
        r"POST /v1/[^/]*/[^/]*/resize": {"disk_mib": 8192},
        r"POST /v1/.*/copy|POST /v1/sandboxes/[^/]*/move": {"region": "elsewhere"},
        r"POST /v1/templates/.*/builds": {"sandbox_id": box},
        r"PATCH /v1/templates/.*": {"pool_size": 1},
        r"PUT /v1/secrets/.*|POST /secrets/.*": {"value": "the stranger's"},
        r"PUT /v1/webhooks/.*": {"url": "http://stranger.test"},
        r"POST (/v2)?/sandboxes": {"templateID": NAME},
        r"POST .*/(timeout|connect)": {"timeout": 1},
        r"POST /volumes": {"name": "own"},
        r"POST /templates/tags": {"target": NAME, "tags": ["taken"]},
        r"DELETE /templates/tags": {"name": NAME, "tags": ["latest"]},
    }
    queries = {
        r".* /v1/.*/(files|archive|files/(stat|list|mkdir|events))": {"path": "/etc"},
        r".* /volumecontent/.*": {"path": "/etc"},
        r".*/files/move": {"path": "/tmp/a", "to": "/tmp/b"},
        r".*/files/chmod": {"path": "/tmp", "mode": "700"},
        r"DELETE /v1/sandboxes": {"metadata": f"test={ids['mark']}"},
    }

    def first(table):
        return next((v for k, v in table.items() if re.fullmatch(k, f"{method} {path}")), None)

    return {"json": first(bodies) or ({} if method != "GET" else None), "params": first(queries)}


def things_of(owner):
    paths = (
        "sandboxes",
        "snapshots",
        "templates",
        "volumes",
        "secrets",
        "operations",
        "events?type=sandbox.*",
    )
    (webhook,) = owner.api.get("/v1/webhooks").json()["items"]
    keys = [each["id"] for each in owner.api.get("/v1/keys").json()["items"]]
    links = owner.api.get(f"/v1/sandboxes/{owner.ids['sandbox']}/links").json()
    return [webhook["url"], keys, links, *(owner.api.get(f"/v1/{each}").json() for each in paths)]


@pytest.fixture(scope="module")
def ids(owner):
    build_id = names.build_id(owner.ids["operation_id"])
    more = {
        "build_id": build_id,
        "files_hash": "abc",
        "token": "a.b.9999999999.c",
        "method": "List",
    }
    return owner.ids | more | {"mark": owner.api.mark}


@pytest.fixture
def stranger(stack, request):
    key = stack.new_tenant(request.node.name)
    headers = {"Authorization": f"Bearer {key}", "X-API-Key": key}
    with httpx.Client(base_url=stack.url, headers=headers, timeout=60, **DIRECT) as client:
        yield client


@pytest.mark.parametrize(("method", "path"), ROUTES)
def test_a_stranger_learns_and_changes_nothing(stack, owner, ids, stranger, method, path):
    before, target = things_of(owner), path.format(**ids)
    if method == "WEBSOCKET":
        url, key = stack.url.replace("http", "ws") + target, stranger.headers["Authorization"]
        with connect(url, additional_headers={"Authorization": key}, proxy=None) as socket:
            assert json.loads(socket.recv())["status"] == 404
        return
    routed = {"E2b-Sandbox-Id": ids["sandbox"], "X-Access-Token": stranger.headers["X-API-Key"]}
    answer = stranger.request(method, target, headers=routed, **request_for(method, path, ids))
    if "{" in path and (method, path) not in OWN_NAMESPACE:
        assert answer.status_code in (401, 404), answer.text
    elif "{" not in path and answer.is_success:
        assert not any(
            str(ids[e]) in answer.text for e in ("sandbox", "snapshot", "name", "operation_id")
        )
    assert things_of(owner) == before


def test_nor_by_naming_anothers_thing_in_a_query_or_a_body(stack, owner, ids, stranger):
    box, operation = ids["sandbox"], ids["operation_id"]
    for query in (
        f"events?sandbox_id={box}",
        f"events?operation_id={operation}",
        f"sandboxes/{box[:6]}",
    ):
        refused(stranger.get(f"/v1/{query}"), 404, "not_found")
    assert box not in stranger.get(f"/v1/events?metadata=test={ids['mark']}").text
    assert ids["snapshot"] not in stranger.get(f"/v1/snapshots?sandbox_id={box}").text
    assert stranger.get("/v1/usage").json()["vcpu_seconds"] == 0
    hook = {"url": "http://stranger.test", "sandbox_id": box}
    refused(stranger.put("/v1/webhooks/spy", json=hook), 404, "not_found")
    injecting = {"allow": ["a.test"], "inject": [{"host": "a.test", "secret": NAME}]}
    for body in ({"snapshot_id": ids["snapshot"]}, {"template": NAME}, {"network": injecting}):
        assert stranger.post("/v1/sandboxes", json=body).is_client_error
    port = {"Host": f"8000-{box}.localhost", "X-Sandlot-Key": stranger.headers["X-API-Key"]}
    refused(stranger.get("/", headers=port), 403, "permission_denied")
