"""The record's entries, whatever order the reports come in, and its limits."""

import itertools
import os

import pytest
from msgspec.structs import replace

from sandlot_scheduler.controllers.record import RecordKeeper
from sandlot_shared.protocol import calls, command_reports
from sandlot_shared.protocol.command_reports import CommandReport, Tail
from sandlot_shared.runtime import keys
from sandlot_shared.runtime.ids import Kind, new_id
from sandlot_shared.runtime.settings import SchedulerSettings
from sandlot_shared.store.config import rekeying
from sandlot_shared.store.projections import sandboxes
from sandlot_shared.store.state import commands
from sandlot_shared.store.state.record import reading, trimming, writing
from tests.store.steps import start
from tests.store.test_commands import lose_vm

KEY = keys.new_key()
EXIT = calls.Exit("exited", 0)


@pytest.fixture
async def sandbox(store):
    await store.pool.execute("INSERT INTO tenants (id, name) VALUES ('tn', 'tn')")
    return await sandboxes.load(store, await start(store))


async def claim(store, sandbox):
    call = calls.StartCommand(new_id(Kind.COMMAND, "local"), "", shell="make")
    await commands.claim(
        store, sandbox, call, None, [await writing.opening(store, KEY, sandbox, call)]
    )
    return call.id


def sealed(sandbox, command_id, data, watch=1, found_bytes=0, worker_id="w1", **more):
    report = CommandReport(
        sandbox_id=sandbox.id,
        command_id=command_id,
        watch=(1, watch),
        status=calls.CommandStatus(command_id, 7, "user", [], False, 0, None, "", found_bytes),
        tails={"stdout": Tail(data, len(data))},
        **more,
    )
    return command_reports.seal(keys.worker_key(KEY, worker_id), report)


async def read(store, sandbox, key=KEY, **query):
    return await reading.search(store, key, sandbox, reading.Query(**query))


async def test_reports_may_come_in_any_order_and_twice(store, sandbox):
    for order in itertools.permutations(range(3)):
        each = await claim(store, sandbox)
        reports = [sealed(sandbox, each, b"a"), sealed(sandbox, each, b"ab")]
        reports.append(sealed(sandbox, each, b"abc", watch=2, found_bytes=2, end=EXIT))
        for number in order * 2:
            await writing.store_reports(store, KEY, "w1", [reports[number]])
    assert [(e.stdout, e.outcome) for e in await read(store, sandbox)] == [("abc", "exited")] * 6


async def test_a_worker_adds_only_to_entries_of_its_own_sandboxes(store, sandbox):
    own, invented = await claim(store, sandbox), new_id(Kind.COMMAND, "local")
    await writing.store_reports(store, KEY, "w2", [sealed(sandbox, own, b"x", worker_id="w2")])
    await writing.store_reports(store, KEY, "w1", [sealed(sandbox, invented, b"x")])
    assert [(e.id, e.stdout) for e in await read(store, sandbox)] == [(own, "")]
    # Its start may still be on the way, so the worker must not conclude that it is forgotten.
    assert await writing.open_on_worker(store, "w1") == {}


async def test_the_oldest_entries_give_way_and_are_counted(store, sandbox):
    settings = SchedulerSettings(database_url="", nats_url="", encryption_key_file="")
    keeper = RecordKeeper(replace(settings, record_limit_mib=2), store, KEY)

    async def fill(sandbox, count):
        ids = [await claim(store, sandbox) for _ in range(count)]
        for each in ids:
            await keeper.receive("w1", [sealed(sandbox, each, os.urandom(2**16), end=EXIT)])
        return ids

    running = await claim(store, sandbox)
    ids = await fill(sandbox, 10)
    assert [each.id for each in await read(store, sandbox)] == [running, *ids[-3:]]
    assert await reading.dropped(store, sandbox.id) == 7
    for _ in range(11):
        other = await sandboxes.load(store, await start(store))
        await fill(other, 3)
        await lose_vm(store, other)
    total = "SELECT sum(size_bytes) FROM command_records"
    assert 0.9 * 2**21 < await store.pool.fetchval(total) <= 2**21
    assert await reading.dropped(store, sandbox.id) == 10

    await trimming.drop_expired(store, 3600)
    assert len(await read(store, other)) == 3
    await trimming.drop_expired(store, 0)
    assert (len(await read(store, other)), await reading.dropped(store, other.id)) == (0, 3)
    assert [each.id for each in await read(store, sandbox)] == [running]


async def test_a_page_ends_at_its_size_in_bytes(store, sandbox):
    ids = [await claim(store, sandbox) for _ in range(70)]
    await writing.store_reports(store, KEY, "w1", [sealed(sandbox, e, b"x" * 2**16) for e in ids])
    page = await read(store, sandbox)
    rest = await read(store, sandbox, after=(page[-1].started_at, page[-1].id))
    assert (page.has_more, rest.has_more, [e.id for e in page + rest]) == (True, False, ids)
    assert len(await read(store, sandbox, output="none")) == 70


async def test_it_outlasts_a_rotation_of_the_key_but_not_its_loss(store, sandbox):
    await claim(store, sandbox)
    await lose_vm(store, sandbox)
    await rekeying.reseal(store, KEY, new := keys.new_key())
    assert [each.line for each in await read(store, sandbox, new)] == ["make"]
    await rekeying.discard_secrets(store, other := keys.new_key())
    assert (await read(store, sandbox, other), await reading.dropped(store, sandbox.id)) == ([], 1)
