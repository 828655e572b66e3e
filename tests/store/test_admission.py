"""The sandbox that is read together with a key."""

import pytest

from sandlot_api.caller import Caller
from sandlot_shared.store import sandboxes, streams, tenants
from tests.store.samples import STATUS
from tests.store.steps import create, place_command, request


class Backend:
    def __init__(self, store):
        self.store = store


async def key_of_new_tenant(store, tenant_id):
    await store.pool.execute("INSERT INTO tenants (id, name) VALUES ($1, $1)", tenant_id)
    query = "INSERT INTO api_keys (id, tenant_id, hash) VALUES ($1, $1, sha256($2))"
    await store.pool.execute(query, tenant_id, f"key-{tenant_id}".encode())
    return f"key-{tenant_id}"


async def test_only_its_own_tenant_gets_it(store):
    own, other = [await key_of_new_tenant(store, each) for each in ("tn", "other")]
    sandbox_id = await create(store)
    await streams.execute(store, sandbox_id, place_command(sandbox_id))
    expected = tenants.Admission(
        "tn", None, await sandboxes.load(store, sandbox_id), STATUS.address
    )
    assert await tenants.identify(store, own, sandbox_id) == expected
    assert await tenants.identify(store, other, sandbox_id) == tenants.Admission("other", None)
    await store.pool.execute("UPDATE api_keys SET revoked_at = now()")
    assert await tenants.identify(store, own, sandbox_id) is None


@pytest.mark.parametrize(("lasts_s", "first"), [(3600, "creating"), (0, "deleted")])
async def test_it_serves_once_and_briefly(store, monkeypatch, lasts_s, first):
    monkeypatch.setattr("sandlot_api.caller._FIRST_LOOK_LASTS_S", lasts_s)
    key, sandbox_id = await key_of_new_tenant(store, "tn"), await create(store)
    caller = Caller(Backend(store), "tn", await tenants.identify(store, key, sandbox_id))
    await request(store, sandbox_id, "delete")
    states = [(await caller.first_look(sandbox_id))[0].state for _ in range(2)]
    assert states == [first, "deleted"]
