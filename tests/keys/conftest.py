"""The api alone, as in `tests.limits`. What needs a VM is in `tests.sandbox_io.test_revocation`."""

import asyncio

from tests.limits.conftest import api as api
from tests.limits.conftest import regions as regions


def headers_of(key):
    return {"Authorization": f"Bearer {key['key']}", "X-API-Key": key["key"]}


async def new_key(api, *scopes, by=None, **body):
    body = {"scopes": scopes or ["manage"], **body}
    answer = await api.http.post("/v1/keys", json=body, headers=by and headers_of(by))
    assert answer.status_code == 201, answer.text
    return answer.json()


async def revoke(api, key, **query):
    (await api.http.delete(f"/v1/keys/{key['id']}", params=query)).raise_for_status()


async def expire(api, key):
    query = "UPDATE api_keys SET expires_at = now() WHERE id = $1"
    await api.backend.store.pool.execute(query, key["id"])


async def status_with(api, key):
    return (await api.http.get("/v1/sandboxes", headers=headers_of(key))).status_code


async def until(is_so):
    async with asyncio.timeout(60):
        while not await is_so():
            await asyncio.sleep(0.05)
