from datetime import datetime

from sandlot_shared.store import history, projections, sandboxes, workers
from tests.stored.reading import (
    configured_facts,
    losses,
    plain,
    projection_facts,
    recorded,
    rows_of,
    sealed_facts,
)


async def test_every_event_reads_back_whole(store, stored):
    rows = rows_of(stored, "events") + rows_of(stored, "activity")
    rows.sort(key=lambda row: row["position"])
    expected = [
        [
            *(row["position"], row["stream_id"], row.get("version", 0)),
            *(datetime.fromisoformat(row["at"]), row.get("traceparent"), row["data"]),
        ]
        for row in rows
    ]
    scan = await history.scan(store, rows[0]["tenant_id"], limit=len(rows) + 1)
    found = [
        [e.position, e.stream_id, e.version, e.at, e.traceparent, plain(e.event)]
        for e in scan.events
    ]
    assert losses(expected, found) == []


async def test_stored_projections_load_whole(store, stored):
    assert await _projection_losses(store, stored) == []


async def test_projections_rebuild_from_the_events_alone(store, stored):
    await store.pool.execute(f"TRUNCATE {', '.join(projections.TABLES)}")
    assert await projections.rebuild(store) == len(rows_of(stored, "sandboxes"))
    assert await _projection_losses(store, stored) == []


async def test_keys_variables_and_secrets_open(store, stored):
    assert await sealed_facts(store) == recorded(stored, "sealed")


async def test_quotas_host_lists_and_webhooks_load_whole(store, stored):
    assert losses(recorded(stored, "configured"), await configured_facts(store)) == []


async def test_workers_load_whole(store, stored):
    expected = {row["id"]: row["status"] for row in rows_of(stored, "workers")}
    found = {each.id: each.status for each in await workers.list_workers(store)}
    assert losses(expected, plain(found)) == []


async def _projection_losses(store, stored):
    readers = {
        "sandboxes": lambda row: sandboxes.load(store, row["id"]),
        "operations": lambda row: sandboxes.operation(store, row["tenant_id"], row["id"]),
    }
    found = losses(recorded(stored, "projections"), await projection_facts(store))
    for table, read in readers.items():
        for row in rows_of(stored, table):
            found += losses(row["document"], plain(await read(row)), row["id"])
    return found
