"""The sync log between databases, with no api or bus between them."""

import random
from contextlib import AsyncExitStack
from types import SimpleNamespace

import msgspec
import pytest

from sandlot_shared.domain.errors import RequestError
from sandlot_shared.protocol.subscriptions import Filter
from sandlot_shared.protocol.wire import Ceiling, Defaults
from sandlot_shared.runtime import keys
from sandlot_shared.runtime.ids import Kind, new_id
from sandlot_shared.store import open_store
from sandlot_shared.store.config import (
    ceilings,
    confinement,
    defaults,
    host_lists,
    rekeying,
    secrets,
    sync,
    tenants,
    webhooks,
)
from sandlot_shared.store.state import erasures

KEYS = {region: keys.new_key() for region in ("eu", "us", "ap")}
YEAR_US = 365 * 24 * 3600 * 10**6


@pytest.fixture(scope="module")
async def regions(servers):
    async with AsyncExitStack() as cleanup:
        stores = [await open_store(servers.new_database(), name) for name in KEYS]
        for store in stores:
            cleanup.push_async_callback(store.close)
        yield stores


@pytest.fixture
async def acme(regions):
    """A tenant of eu, with a key that all regions have."""
    eu, name = regions[0], new_id(Kind.TENANT, "x")
    tenant_id = await tenants.ensure_tenant(eu, name)
    key = await tenants.issue_key(eu, tenant_id)
    await meet(*regions)
    return SimpleNamespace(id=tenant_id, name=name, key=key)


async def pull(reader, source):
    """Returns all that has crossed."""
    crossed, has_more = b"", True
    while has_more:
        cursor = await sync.load_cursor(reader, source.region)
        page = await sync.read(source, KEYS[source.region], reader.region, cursor)
        crossed += (encoded := msgspec.msgpack.encode(page))
        page = msgspec.msgpack.decode(encoded, type=sync.Page)
        await sync.merge(reader, KEYS[reader.region], page)
        await sync.save_cursor(reader, source.region, page.next)
        has_more = page.has_more
    return crossed


async def meet(*stores):
    pairs = [(reader, source) for reader in stores for source in stores if reader is not source]
    for reader, source in pairs * 2:
        await pull(reader, source)


async def put(store, tenant, name, value):
    await secrets.put(store, KEYS[store.region], tenant.id, name, value)


async def held(store, tenant):
    names = [each.name for each in await secrets.describe(store, tenant.id)]
    return await secrets.values(store, KEYS[store.region], tenant.id, names)


async def set_clock_ahead(store, tenant, name):
    """As if the last change was made while the region's clock was a year ahead."""
    query = "UPDATE sync_log SET clock = clock + $3 WHERE tenant_id = $1 AND name = $2"
    await store.pool.execute(query, tenant.id, name, YEAR_US)


async def works(store, key):
    return await tenants.authenticate(store, key.key) is not None


async def test_every_kind_crosses_and_is_an_event_only_where_it_was_made(regions, acme):
    eu, us, ap = regions
    await put(us, acme, "token", "välue")
    hook = await webhooks.put(us, KEYS["us"], acme.id, "hook", "https://a.test/", Filter(), None)
    await host_lists.put(us, "mirrors", ["a.test"])
    await ceilings.put(us, acme.id, Ceiling(mode="none"), None)
    await defaults.put(us, acme.id, Defaults(record=True), None)
    key = await tenants.issue_key(us, acme.id, scopes=["read"], expires_in_s=3600)
    await pull(eu, us)
    await pull(ap, eu)
    assert await held(ap, acme) == {"token": "välue"}
    assert (await host_lists.load(ap))["mirrors"] == ["a.test"]
    assert await ceilings.load(ap, acme.id) == Ceiling(mode="none")
    assert (await defaults.load(ap, acme.id)).record
    assert (await tenants.identify(ap, key.key)).scopes == ["read"]
    assert await tenants.keys_of(ap, acme.id, limit=9) == await tenants.keys_of(
        eu, acme.id, limit=9
    )
    assert await tenants.find_tenant(ap, f"{acme.name}@eu") == acme.id
    assert not await ap.pool.fetchval("SELECT count(*) FROM events WHERE tenant_id = $1", acme.id)
    again = await webhooks.put(ap, KEYS["ap"], acme.id, "hook", "https://b.test/", Filter(), None)
    assert again.secret == hook.secret
    await host_lists.remove(ap, "mirrors")
    await meet(*regions)
    assert (await webhooks.describe(us, acme.id, "hook")).url == "https://b.test/"
    assert "mirrors" not in await host_lists.load(us)
    assert acme.id.encode() not in await pull(eu, us)


async def test_a_later_change_and_a_deletion_win_over_a_clock_that_was_ahead(regions, acme):
    eu, us, _ = regions
    for name in "changed", "deleted", "made-again":
        await put(eu, acme, name, "first")
        await set_clock_ahead(eu, acme, name)
    await meet(eu, us)
    await put(us, acme, "changed", "second")
    for name in "deleted", "made-again":
        await secrets.erase(us, acme.id, name)
        await put(eu, acme, name, "unaware")
        await set_clock_ahead(eu, acme, name)
    await put(us, acme, "made-again", "anew")
    await meet(eu, us)
    assert (
        await held(eu, acme) == await held(us, acme) == {"changed": "second", "made-again": "anew"}
    )


async def test_random_changes_and_meetings_converge(regions, acme, monkeypatch):
    monkeypatch.setattr(sync, "PAGE_SIZE", 2)
    chance = random.Random(1)
    for step in range(150):
        (store, other), name = chance.sample(regions, 2), chance.choice("abcd")
        match chance.choice(["put", "put", "put while ahead", "erase", "pull", "pull"]):
            case "pull":
                await pull(store, other)
            case "erase" if name in await held(store, acme):
                await secrets.erase(store, acme.id, name)
            case action:
                await put(store, acme, name, str(step))
                if action == "put while ahead":
                    await set_clock_ahead(store, acme, name)
        if step % 30 == 29:
            await meet(*regions)
            first, *others = [await held(each, acme) for each in regions]
            assert others == [first, first]


async def test_what_was_never_shared_stays_until_it_is_set_again(regions, acme):
    eu, us, _ = regions
    for store in eu, us:
        for name in "kept", "deleted", "set-again":
            await put(store, acme, name, store.region)
        query = "DELETE FROM sync_log WHERE tenant_id = $1 AND kind = 'secret'"
        await store.pool.execute(query, acme.id)
    await secrets.erase(eu, acme.id, "deleted")
    await put(eu, acme, "set-again", "both")
    await meet(eu, us)
    assert await held(eu, acme) == {"kept": "eu", "set-again": "both"}
    assert await held(us, acme) == {"kept": "us", "deleted": "us", "set-again": "both"}


async def test_a_restored_region_undoes_nothing_and_gets_its_lost_changes_back(regions, acme):
    eu, us, _ = regions
    await put(eu, acme, "deleted", "old")
    await meet(eu, us)
    tables = ("sync_log", "sync_cursors", "secrets", "key_revocations")
    for table in tables:
        await eu.pool.execute(f"CREATE TABLE saved_{table} AS TABLE {table}")
    position = await eu.pool.fetchval("SELECT last_value FROM sync_positions")
    await secrets.erase(eu, acme.id, "deleted")
    await put(eu, acme, "lost", "since")
    await tenants.revoke_key(eu, acme.key.id)
    await meet(eu, us)
    for table in tables:
        await eu.pool.execute(f"DELETE FROM {table}; INSERT INTO {table} TABLE saved_{table}")
    await eu.pool.execute("SELECT setval('sync_positions', $1)", position)
    await eu.pool.execute("UPDATE api_keys SET revoked_at = NULL WHERE id = $1", acme.key.id)
    await eu.pool.execute("UPDATE cell SET database_id = database_id || '.restored'")
    await put(eu, acme, "new", "after")
    await pull(us, eu)
    assert await held(us, acme) == {"lost": "since", "new": "after"}
    await pull(eu, us)
    assert await held(eu, acme) == await held(us, acme)
    assert not await works(eu, acme.key)


async def test_secrets_that_a_lost_key_took_come_back(regions, acme):
    eu, _, ap = regions
    await put(ap, acme, "token", "value")
    await meet(*regions)
    await rekeying.discard_secrets(ap, keys.new_key())
    assert await held(ap, acme) == {}
    await pull(ap, eu)
    assert await held(ap, acme) == {"token": "value"}


async def test_both_sides_may_fill_a_limit_and_then_only_rotate(regions, acme, monkeypatch):
    monkeypatch.setattr(secrets, "MAX_SECRETS", 1)
    eu, us, _ = regions
    for store in eu, us:
        await put(store, acme, store.region, "first")
    await meet(eu, us)
    await put(eu, acme, "us", "second")
    assert await held(eu, acme) == {"eu": "first", "us": "second"}
    with pytest.raises(RequestError, match="at most"):
        await put(eu, acme, "third", "first")


async def test_a_revocation_also_ends_what_the_key_made_unknown_to_it(regions, acme):
    eu, us, ap = regions
    known = await tenants.issue_key(eu, acme.id, created_by=acme.key.id)
    await meet(*regions)
    await tenants.revoke_key(us, acme.key.id)
    child = await tenants.issue_key(eu, acme.id, created_by=acme.key.id)
    grandchild = await tenants.issue_key(eu, acme.id, created_by=child.id)
    await webhooks.put(eu, KEYS["eu"], acme.id, "hook", "https://a.test/", Filter(), None, child.id)
    unheard_of, of_another = [await tenants.issue_key(eu, acme.id) for _ in range(2)]
    await tenants.revoke_key(us, unheard_of.id, may_be_unknown=True)
    stranger = await tenants.ensure_tenant(us, "stranger")
    await tenants.revoke_key(us, of_another.id, tenant_id=stranger, may_be_unknown=True)
    await meet(*regions)
    for store in regions:
        ended = acme.key, child, grandchild, unheard_of
        assert [await works(store, each) for each in (*ended, known, of_another)] == [
            *[False] * 4,
            *[True] * 2,
        ]
        await webhooks.disable_orphans(store)
        assert (await webhooks.describe(store, acme.id, "hook")).state == "disabled"
    query = "SELECT count(*) FROM events WHERE tenant_id = $1 AND type = $2"
    for kind, counts in ("key.revoked", [2, 1, 0]), ("webhook.disabled", [1, 0, 0]):
        assert [await each.pool.fetchval(query, acme.id, kind) for each in regions] == counts
    await tenants.revoke_key(ap, acme.key.id, cascade=True)
    await pull(eu, ap)
    assert not await works(eu, known)


async def test_no_page_brings_a_key_without_its_revocation_and_ceiling(regions, acme, monkeypatch):
    eu, us, _ = regions
    keys_made = [await tenants.issue_key(eu, acme.id) for _ in range(2)]
    cursor = await sync.load_cursor(us, "eu")
    await sync.read(eu, KEYS["eu"], "us", cursor)
    await ceilings.put(eu, acme.id, Ceiling(mode="none"), None)
    await tenants.revoke_key(eu, keys_made[0].id)
    monkeypatch.setattr(sync, "PAGE_SIZE", 2)
    await sync.merge(us, KEYS["us"], await sync.read(eu, KEYS["eu"], "us", cursor))
    assert [await works(us, each) for each in keys_made] == [False, True]
    assert await ceilings.load(us, acme.id) == Ceiling(mode="none")


async def test_a_confined_tenants_configuration_stays_in_its_regions(regions, acme):
    eu, us, ap = regions
    for store in eu, ap:
        await put(store, acme, f"of-{store.region}", "before")
    await meet(*regions)
    await confinement.put(eu, acme.id, ["eu", "us"], None)
    await put(eu, acme, "private-name", "private-value")
    key = await tenants.issue_key(eu, acme.id, label="private-label")
    await tenants.revoke_key(eu, acme.key.id)
    await pull(us, eu)
    assert b"private" not in await pull(ap, us) + await pull(ap, eu)
    assert await held(ap, acme) == {"of-ap": "before"}
    assert not (await works(ap, key) or await works(ap, acme.key))
    with pytest.raises(RequestError, match="confined to eu, us"):
        await tenants.issue_key(ap, acme.id)
    await secrets.erase(ap, acme.id, "of-ap")
    await meet(*regions)
    everything = {"of-eu": "before", "of-ap": "before", "private-name": "private-value"}
    assert await held(us, acme) == everything
    await confinement.put(us, acme.id, None, None)
    await meet(*regions)
    assert await held(ap, acme) == everything
    assert await works(ap, key)


async def test_an_erasure_at_home_reaches_other_regions_and_no_sync_undoes_it(regions):
    eu, us, ap = regions
    ids = [await tenants.ensure_tenant(eu, name) for name in ("everywhere", "there", "stays")]
    issued = [await tenants.issue_key(eu, each) for each in ids]
    await secrets.put(eu, KEYS["eu"], ids[0], "token", "value")
    old = await sync.read(eu, KEYS["eu"], "us", await sync.load_cursor(us, "eu"))
    await pull(us, eu)
    await erasures.begin(eu, ids[0])
    await erasures.begin(us, ids[1])
    assert await erasures.purge(eu, ids[0])
    await meet(*regions)
    assert [await erasures.purge(us, each) for each in ids] == [True, True, False]
    for store in us, ap:
        await sync.merge(store, KEYS[store.region], old)
    assert [await works(us, key) for key in issued] == [False, False, True]
    for store in eu, ap:
        assert [await works(store, key) for key in issued] == [False, True, True]
    for store in regions:
        assert not await store.pool.fetch("SELECT FROM sync_log WHERE tenant_id = $1", ids[0])
