"""A stack in a namespace with no route out, since made-up requests name made-up hosts."""

from types import SimpleNamespace

import pytest

from tests.api_fixtures import WAIT, Api, succeeded
from tests.egress.internet import no_route_out
from tests.stack_fixtures import running_stack

NAME = "owners-own"


@pytest.fixture(scope="package")
def stack():
    with no_route_out(), running_stack() as started:
        yield started


@pytest.fixture(scope="module")
def owner(stack, request):
    """A tenant with one of each thing, and their ids by the names that routes have for them."""
    tenant = request.module.__name__
    with Api(stack, stack.new_tenant(tenant)) as api:
        created = succeeded(api.begin_create(params=WAIT, name=NAME))
        box = created["sandbox_id"]
        build = {"sandbox_id": box}
        succeeded(api.post(f"/v1/templates/{NAME}/builds", json=build, params=WAIT))
        api.put(f"/v1/secrets/{NAME}", json={"value": "x"}).raise_for_status()
        api.put(f"/v1/webhooks/{NAME}", json={"url": "http://hooks.test"}).raise_for_status()
        succeeded(api.post("/v1/volumes", json={"name": NAME, "size_mib": 16}, params=WAIT))
        for kind in ("sessions", "contexts"):
            api.post(f"/v1/sandboxes/{box}/{kind}", json={"name": NAME}).raise_for_status()
        ids = {
            **dict.fromkeys(("sandbox", "sandbox_id"), box),
            **dict.fromkeys(("name", "reference", "secret", "template", "alias", "volume"), NAME),
            "operation_id": created["id"],
            "command_id": api.run(box, "true")["id"],
            "snapshot": api.do("snapshots", box, name=NAME)["result"]["snapshot_id"],
            **dict.fromkeys(("session", "context", "context_id"), NAME),
            "cell_id": api.run(box, "true")["id"],
            "port": 8000,
            "key_id": api.post("/v1/keys").json()["id"],
            "link_id": api.post(f"/v1/sandboxes/{box}/ports/8000/links").json()["id"],
        }
        yield SimpleNamespace(tenant=tenant, api=api, ids=ids)
