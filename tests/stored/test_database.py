import json
from datetime import datetime
from itertools import pairwise

import msgspec
import pytest

from sandlot_shared.domain.events import OpaqueEvent
from sandlot_shared.domain.id_kinds import kind_of
from sandlot_shared.domain.placement import Demand
from sandlot_shared.domain.snapshot.state import SnapshotState
from sandlot_shared.domain.template.state import Template
from sandlot_shared.protocol.subscriptions import Place
from sandlot_shared.store.log import history
from sandlot_shared.store.projections import operations, sandboxes, writes
from sandlot_shared.store.state import workers
from tests.store.samples import TABLES, source_of
from tests.stored.reading import (
    BUILDERS,
    FIXTURES,
    configured_facts,
    fixtures_with,
    losses,
    peer_facts,
    plain,
    projection_facts,
    recorded,
    rows_of,
    sealed_facts,
)

also_with_builders = pytest.mark.parametrize(
    "stored", [*FIXTURES, BUILDERS], indirect=True, ids=lambda path: path.name
)


def stored_history(stored):
    """That of the first tenant."""
    rows = rows_of(stored, "events") + rows_of(stored, "activity")
    rows.sort(key=lambda row: row["position"])
    return [row for row in rows if row["tenant_id"] == rows[0]["tenant_id"]]


@also_with_builders
async def test_the_history_reads_the_same(store, stored):
    rows = stored_history(stored)
    expected = [
        [
            *(row["position"], row["stream_id"], row.get("version", 0), row["type"]),
            *(row["schema_version"], datetime.fromisoformat(row["at"]), row.get("traceparent")),
            # PostgreSQL orders the keys, so equal text means equal bytes.
            json.dumps(row["data"]),
        ]
        for row in rows
    ]
    scan = await history.scan(store, rows[0]["tenant_id"], limit=1000)
    found = [
        [
            *(e.position, e.stream_id, e.version, e.type, e.schema_version, e.at, e.traceparent),
            json.dumps(json.loads(e.data)),
        ]
        for e in scan.events
    ]
    assert found[: len(rows)] == expected
    assert {each.type for each in scan.events[len(rows) :]} <= {"operation.failed"}


@also_with_builders
async def test_every_event_decodes_unless_it_is_retired(store, stored):
    scan = await history.scan(store, stored_history(stored)[0]["tenant_id"], limit=1000)
    opaque = [e.id for e in scan.events if isinstance(history.decoded(e).event, OpaqueEvent)]
    assert opaque == [each.id for each in scan.events if each.is_retired]


async def test_every_cursor_and_event_id_leads_on_to_the_next_event(store, stored):
    rows = stored_history(stored)
    for row, following in pairwise(rows):
        tenant_id, position = row["tenant_id"], row["position"]
        scan = await history.scan(store, tenant_id, after=Place(position), limit=1)
        assert [each.position for each in scan.events] == [following["position"]]
        event_id = f"{row['stream_id']}-{row.get('version') or f'a{position}'}"
        assert await history.position_of(store, tenant_id, event_id) == position


async def test_stored_projections_load_whole(store, stored):
    expected = recorded(stored, "projections")
    documents = {
        table: {row["id"]: row["document"] for row in rows_of(stored, table)}
        for table in ("sandboxes", "operations")
    }
    if "target_id" not in next(iter(documents["operations"].values())):
        _leave_out_builders(expected, documents)
    found = losses(expected, await projection_facts(store))
    for sandbox_id, document in documents["sandboxes"].items():
        found += losses(document, plain(await sandboxes.load(store, sandbox_id)), sandbox_id)
    for operation in await operations.load_many(store, list(documents["operations"])):
        found += losses(documents["operations"][operation.id], plain(operation), operation.id)
    assert found == []


@also_with_builders
async def test_the_projections_are_those_that_the_events_alone_give(store, stored):
    async def all_rows():
        query = "SELECT to_jsonb({0})::text FROM {1} ORDER BY 1"
        found = {
            table: [
                json.loads(row[0])
                for row in await store.pool.fetch(query.format(table, source_of(table)))
            ]
            for table in TABLES
        }
        # A stored document lacks the fields that were added since, and reads as their defaults.
        for row in found["sandboxes"]:
            row["document"] = plain(await sandboxes.load(store, row["id"]))
        for table, column, struct in (
            ("snapshots", "document", SnapshotState | None),
            ("templates", "document", Template),
            ("queue", "demand", Demand),
        ):
            for row in found[table]:
                row[column] = msgspec.convert(row[column], struct)
        return found

    opened = await all_rows()
    await store.pool.execute(f"TRUNCATE {', '.join(TABLES)}")
    await writes.rebuild(store)
    assert await all_rows() == opened
    assert opened["capacity"]


@pytest.mark.parametrize(
    "stored", fixtures_with("database/volumes.jsonl"), indirect=True, ids=lambda path: path.name
)
async def test_volumes_batches_and_replicas_load_whole(store, stored):
    for table in ("volumes", "batches", "replicas"):
        for row in rows_of(stored, table):
            loaded = await store.aggregates[kind_of(row["id"])].load(store, row["id"])
            assert losses(row["document"], plain(loaded), row["id"]) == []


@pytest.mark.parametrize(
    "stored", fixtures_with("facts/peers.json"), indirect=True, ids=lambda path: path.name
)
async def test_what_is_known_of_other_regions_loads_whole(store, stored):
    assert losses(recorded(stored, "peers"), await peer_facts(store)) == []


async def test_keys_variables_and_secrets_open(store, stored):
    assert await sealed_facts(store) == recorded(stored, "sealed")


async def test_quotas_host_lists_and_webhooks_load_whole(store, stored):
    assert losses(recorded(stored, "configured"), await configured_facts(store)) == []


async def test_workers_load_whole(store, stored):
    expected = {row["id"]: row["status"] for row in rows_of(stored, "workers")}
    found = {each.id: each.status for each in await workers.list_workers(store)}
    assert losses(expected, plain(found)) == []


def _leave_out_builders(facts, documents):
    """Takes from an older fixture what has moved to the streams of snapshots and templates."""
    boxes, calls = documents["sandboxes"], documents["operations"]
    builders = {key for key, box in boxes.items() if box["spec"].pop("is_builder")}
    for key in list(boxes):
        del boxes[key]["snapshots"]
        if key in builders:
            del boxes[key]
    for key, operation in list(calls.items()):
        if operation["kind"] in ("build", "delete_snapshot"):
            operation["sandbox_id"] = None
        elif operation["sandbox_id"] in builders:
            del calls[key]
    facts["sandboxes"] = [each for each in facts["sandboxes"] if each[0] in boxes]
    facts["operations"] = [each for each in facts["operations"] if each[0] in calls]
