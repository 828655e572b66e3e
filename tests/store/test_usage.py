"""Metering, reports and the retention of history. The spans are tested with the domain."""

from datetime import UTC, datetime, timedelta

import pytest

from sandlot_shared.store.log import activity, outbox, usage
from sandlot_shared.store.log.history import decode_event, number_committed
from sandlot_shared.store.log.usage import usage_of
from sandlot_shared.store.projections import metering
from tests.unit.domain.model import TENANT, CopyModel, Model, TemplateModel
from tests.unit.domain.test_usage import SIZE, START, figures, finish_capture, finish_transfer, used

INSERT = """
    INSERT INTO events (stream_id, version, subject, tenant_id, type, schema_version, at, data)
    VALUES ($1, $2, nullif($3, $1), $4, $5, $6, $7, $8)
"""


@pytest.fixture
async def streams(store):
    """After 50 s nothing happens any more, but a build runs and two snapshots are kept."""
    model = Model(size=SIZE).running()
    streams = model.streams
    model.after(10).request("snapshot")
    finish_capture(model, 4, 4)
    model.after(10).request("delete")
    model.report()
    finish_transfer(CopyModel(streams).place().after(10), 1, 1)
    template = TemplateModel(streams)
    template.build(size=SIZE)
    template.after(20).place()
    for stream_id, state in streams.states.items():
        for version, (event, at) in enumerate(streams.history_of(stream_id), 1):
            row = stream_id, version, state.subject, TENANT, event.type, event.schema_version
            await store.pool.execute(INSERT, *row, at, event)
    return streams


async def test_a_report_finds_all_that_counts_in_its_period(store, streams):
    async def report(since_s, until_s, tenant_id=TENANT):
        period = (START + timedelta(seconds=each) for each in (since_s, until_s))
        return figures(await usage_of(store, tenant_id, *period))

    assert await report(100, 110) == (1, 20, 10, 50)
    for period in (0, 5), (15, 35), (0, 999):
        assert await report(*period) == figures(used(streams, *period))
    assert await report(0, 999, "another") == (0, 0, 0, 0)


async def test_metering_event_by_event_gives_the_same_figures(store, streams):
    rows = await store.pool.fetch("SELECT * FROM events ORDER BY at, insertion")
    await store.pool.execute("ALTER TABLE events DISABLE TRIGGER USER; DELETE FROM events")
    for row in rows:
        names = "stream_id", "version", "subject", "tenant_id", "type", "schema_version", "at"
        await store.pool.execute(INSERT, *(row[each] for each in names), decode_event(row))
        await metering.catch_up(store, TENANT)
    for period in (0, 5), (15, 35), (0, 999):
        report = await usage_of(store, TENANT, *(START + timedelta(seconds=e) for e in period))
        assert figures(report) == figures(used(streams, *period))


async def add_samples(store, sandbox_id, moments):
    await store.pool.execute(
        """
        INSERT INTO activity (id, stream_id, tenant_id, type, schema_version, at, data)
        SELECT gen_random_uuid(), $1, 'tn', 'usage.sampled', 1, at,
            '{"type": "usage.sampled", "cpu_seconds": 0.1}'
        FROM unnest($2::timestamptz[]) AS at
        """,
        *(sandbox_id, moments),
    )


async def test_cpu_samples_count_to_the_second_also_after_they_have_expired(store):
    moments = [datetime(2020, 1, 1, tzinfo=UTC) + timedelta(hours=7 * n) for n in range(20)]
    await add_samples(store, "sb1", moments[::2])
    await metering.catch_up(store, "tn")
    await add_samples(store, "sb1", moments[1::2])
    for _ in range(2):
        await outbox.pending(store, 100)
        await outbox.mark_published(store, 100)
        await activity.forget_old(store, 1)
        for first, last in (0, 19), (1, 2), (3, 17), (5, 5):
            report = await usage_of(store, "tn", moments[first], moments[last])
            assert (report.cpu_seconds, report.cpu_seconds_are_whole) == ((last - first) / 10, True)
    assert await store.pool.fetchval("SELECT count(*) FROM activity") == 0


async def rows_read(store, since, until):
    """By one report, from any table. The counters of a transaction are exact."""
    count = "SELECT sum(seq_tup_read + idx_tup_fetch) FROM pg_stat_xact_user_tables"
    await store.pool.execute("ANALYZE")
    async with store.pool.acquire() as connection, connection.transaction():
        before = await connection.fetchval(count)
        await metering._add_batch(connection, "tn")
        await connection.fetch(usage.TOTAL, "tn", since, until)
        return await connection.fetchval(count) - before


async def test_a_report_reads_no_rows_of_earlier_months(store):
    model = Model(size=SIZE).running()
    model.after(10).request("delete")
    model.report()
    (original,) = model.streams.states

    async def add_past(numbers):
        ids = [f"sb{number}" for number in numbers]
        rows = [
            (each, version, each, "tn", event.type, event.schema_version, at, event)
            for each in ids
            for version, (event, at) in enumerate(model.streams.history_of(original), 1)
        ]
        await store.pool.executemany(INSERT, rows)
        await add_samples(store, ids[0], [START] * len(ids))
        await number_committed(store)
        await store.pool.execute("ANALYZE")
        await metering.catch_up(store, "tn")

    month = START + timedelta(days=60), START + timedelta(days=90)
    await add_past(range(600))
    # The planner would scan a table that is much smaller than this.
    assert await rows_read(store, *month) < 20
    assert await rows_read(store, START, month[0]) > 600
