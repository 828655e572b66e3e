"""What readers find in the history, with no relay at work."""

import pytest

from sandlot_shared.domain.events import OpaqueEvent
from sandlot_shared.protocol.subscriptions import Filter, cloud_event
from sandlot_shared.store.log import history, outbox
from sandlot_shared.store.projections import operations
from tests.store.steps import create, request, start


async def insert(store, stream_id, version, data, **columns):
    row = {"stream_id": stream_id, "version": version, "type": data["type"], "data": data}
    row |= {"tenant_id": "tn", "schema_version": 1, "at": "2030-01-01T00:00:00Z"} | columns
    names = ", ".join(row)
    await store.pool.execute(
        f"INSERT INTO events ({names}) SELECT {names} FROM jsonb_populate_record(NULL::events, $1)",
        row,
    )


async def test_the_query_and_the_live_filter_take_the_same_events(store):
    box = await create(store, metadata={"team": "red"})
    other = await create(store)
    await insert(store, "sn1", 1, {"type": "snapshot.created"}, subject=box)
    await insert(store, "tp1", 1, {"type": "operation.started"}, operation_id="op1")
    await store.pool.execute(
        """
        INSERT INTO activity
            (id, stream_id, tenant_id, type, schema_version, at, data, operation_id)
        VALUES ('a', 'tp1', 'tn', 'build.output', 1, now(), '{}', 'op1')
        """
    )
    everything = (await history.scan(store, "tn", limit=100)).events
    labels = {box: {"team": "red"}}
    for wanted, expected in (
        (Filter(sandbox_id=box), [f"{box}-1", f"{box}-2", "sn1-1"]),
        (Filter(metadata={"team": "red"}), [f"{box}-1", f"{box}-2", "sn1-1"]),
        (Filter(target_id=box), [f"{box}-1", f"{box}-2"]),
        (Filter(target_id="sn1"), ["sn1-1"]),
        (Filter(target_id="sn1", sandbox_id=other), []),
        (Filter(operation_id="op1"), ["tp1-1", "tp1-a7"]),
    ):
        found = (await history.scan(store, "tn", wanted, limit=100)).events
        assert [each.id for each in found] == expected, wanted
        assert [e for e in everything if wanted.takes(e, labels.get(e.subject, {}))] == found
    assert [history.decoded(each).id for each in everything] == [each.id for each in everything]
    of_snapshot = cloud_event(everything[4], "local")
    assert (of_snapshot.id, of_snapshot.subject, of_snapshot.targetid) == ("sn1-1", box, "sn1")


async def test_a_retired_event_is_served_as_stored_and_never_decoded(store):
    await insert(store, "sb1", 1, {"type": "sandbox.paused", "gone": 1.5}, is_retired=True)
    (stored,) = (await history.scan(store, "tn", limit=100)).events
    assert cloud_event(stored, "local").data == {"gone": 1.5}
    assert [e.event for e in await outbox.pending(store, 100)] == [OpaqueEvent("sandbox.paused")]


async def test_no_reader_sees_a_negative_position(store):
    await insert(store, "sn1", 1, {"type": "snapshot.created"}, position=-1)
    (moment,) = await store.pool.fetchrow("SELECT at FROM events")
    assert (await history.scan(store, "tn", limit=100)).events == []
    assert await history.last_before(store, "tn", moment) == 0
    assert await history.position_of(store, "tn", "sn1-1") is None
    assert await outbox.pending(store, 100) == []


async def test_a_reader_numbers_a_backlog_of_any_length(store, monkeypatch):
    monkeypatch.setattr(history, "_NUMBERED_AT_ONCE", 3)
    for _ in range(5):
        await create(store)
    assert (await history.newest(store)).position == 10


async def test_a_reader_with_nothing_to_number_does_not_wait_for_the_lock(store):
    await create(store)
    async with store.pool.acquire() as relay, relay.transaction():
        await relay.execute("SELECT number_events(100, NULL)")
        assert (await history.scan(store, "another tenant", limit=100)).events == []


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        ({}, ["create succeeded", "wake queued", "pause running", "create succeeded"]),
        ({"kinds": ["wake", "pause"]}, ["wake queued", "pause running"]),
        ({"states": ["running"], "kinds": ["pause"]}, ["pause running"]),
        ({"states": ["queued", "succeeded"], "kinds": ["wake"]}, ["wake queued"]),
        ({"states": ["succeeded"]}, ["create succeeded"] * 2),
        ({"target_id": "first"}, ["wake queued", "pause running", "create succeeded"]),
    ],
)
async def test_operations_are_filtered_and_paged_newest_first(store, filters, expected):
    first = await start(store)
    for kind in "pause", "wake":
        await request(store, first, kind)
    await start(store)
    if "target_id" in filters:
        filters = {"target_id": first}
        as_target = "jsonb_build_object('target_id', document->'sandbox_id')"
        await store.pool.execute(f"UPDATE operations SET document = {as_target} || document")
    found, before = [], None
    while page := await operations.search(store, "tn", limit=1, before=before, **filters):
        ((before, operation),) = page
        found.append(f"{operation.kind} {operation.state}")
    assert found == expected
    assert await operations.search(store, "another tenant", limit=1, **filters) == []
