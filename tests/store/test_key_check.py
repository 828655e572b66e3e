"""A database takes only its own encryption key."""

import asyncio

import pytest

from sandlot_shared.domain.errors import RequestError
from sandlot_shared.runtime import keys
from sandlot_shared.runtime.settings import SettingsError
from sandlot_shared.store.config import data_keys, rekeying, secrets, tenants

FIRST, SECOND, THIRD = (keys.new_key() for _ in range(3))


async def takes(store, key):
    try:
        await rekeying.require_key(store, key, "/some/file")
    except SettingsError as error:
        assert str(error).startswith("/some/file is not the encryption key")
        return False
    return True


@pytest.fixture
async def tenant(store):
    return await tenants.ensure_tenant(store, "acme")


async def test_of_services_that_start_together_with_different_keys_one_runs(store):
    await rekeying.check_key(store, keys.new_key(), "only looked at")
    outcomes = await asyncio.gather(*(takes(store, key) for key in (FIRST, SECOND, THIRD)))
    assert sorted(outcomes) == [False, False, True]
    assert [await takes(store, key) for key in (FIRST, SECOND, THIRD)] == outcomes


async def test_a_database_that_recorded_no_key_is_known_by_its_sealed_values(store, tenant):
    await secrets.put(store, FIRST, tenant, "token", "value")
    assert not await takes(store, SECOND)
    assert await takes(store, FIRST)
    await secrets.erase(store, tenant, "token")
    assert not await takes(store, SECOND)


async def test_after_a_rotation_only_the_new_key_is_taken(store):
    assert await takes(store, FIRST)
    with pytest.raises(RequestError, match="neither key"):
        await rekeying.reseal(store, THIRD, SECOND)
    for _ in range(2):
        await rekeying.reseal(store, FIRST, SECOND)
    assert [await takes(store, key) for key in (FIRST, SECOND)] == [False, True]


async def test_giving_a_key_up_erases_only_what_the_next_cannot_open(store, tenant):
    await secrets.put(store, FIRST, tenant, "lost", "one")
    await secrets.put(store, SECOND, tenant, "kept", "two")
    assert await takes(store, FIRST)
    assert await rekeying.discard_secrets(store, SECOND) == [
        secrets.sealing_context(tenant, "lost")
    ]
    assert await takes(store, SECOND)
    assert await secrets.values(store, SECOND, tenant, ["lost", "kept"]) == {"kept": "two"}


async def test_a_data_key_is_made_once_outlives_a_rotation_and_can_be_erased(store, tenant):
    (key,) = set(await asyncio.gather(*(data_keys.ensure(store, FIRST, tenant) for _ in range(5))))
    other = await tenants.ensure_tenant(store, "rival")
    assert await data_keys.ensure(store, FIRST, other) != key
    assert await rekeying.reseal(store, FIRST, SECOND) == 2
    assert await data_keys.ensure(store, SECOND, tenant) == key
    text, values = data_keys.erase(tenant)
    await store.pool.execute(text, *values)
    assert await data_keys.ensure(store, SECOND, tenant) != key
    with pytest.raises(RequestError, match="no tenant"):
        await data_keys.ensure(store, SECOND, "unknown")
