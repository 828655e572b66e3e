"""The record of commands, whatever order the reports come in."""

import asyncio
from datetime import UTC, datetime
from pathlib import Path

import pytest

from sandlot_shared.domain.commands import Lose, Observe
from sandlot_shared.domain.errors import Cause
from sandlot_shared.domain.events import CommandExited, CommandStarted, Failure
from sandlot_shared.domain.sandbox.commands import Recover
from sandlot_shared.domain.sandbox.orders import order_for
from sandlot_shared.protocol import calls
from sandlot_shared.protocol.messages import ActivityEvent, Phase, Report
from sandlot_shared.runtime.ids import Kind, new_id
from sandlot_shared.store.log import activity
from sandlot_shared.store.log.append import append
from sandlot_shared.store.projections import sandboxes
from sandlot_shared.store.projections.sandboxes import SANDBOXES
from sandlot_shared.store.state import commands
from tests.store.steps import start

START = calls.StartCommand(new_id(Kind.COMMAND, "local"), "same", argv=["/bin/make"])
STARTED, EXITED = CommandStarted(START.id, "make"), CommandExited(START.id, "exited", 2)


@pytest.fixture
async def sandbox(store):
    return await sandboxes.load(store, await start(store))


async def tell(store, sandbox, *events):
    now = datetime.now(UTC)
    await activity.append(
        store, "w1", [ActivityEvent("any", sandbox.id, now, each) for each in events]
    )


async def history(store):
    query = "SELECT coalesce(data->>'program', data->>'outcome') FROM activity ORDER BY insertion"
    return [row[0] for row in await store.pool.fetch(query)]


def report_on(sandbox, phase, failure=None):
    order = order_for(sandbox)
    return Report(
        sandbox_id=sandbox.id,
        epoch=order.epoch,
        version=order.version,
        phase=phase,
        instance=order.instance,
        failure=failure,
    )


async def lose_vm(store, sandbox):
    report = report_on(sandbox, Phase.STOPPED, Failure(Cause.VMM_EXITED, "killed"))
    await append(store, SANDBOXES, sandbox.id, Observe("w1", report))


@pytest.mark.parametrize(
    "batches",
    [
        [[STARTED, EXITED]],
        [[EXITED, STARTED, EXITED]],
        [[EXITED], [STARTED]],
        [[STARTED], [STARTED], [EXITED], [CommandExited(START.id, "signaled", 137)]],
    ],
)
async def test_one_start_comes_before_one_exit(store, sandbox, batches):
    await commands.claim(store, sandbox, START)
    for batch in batches:
        await tell(store, sandbox, *batch)
    await lose_vm(store, sandbox)
    await commands.end_lost(store, grace_s=0)
    assert await history(store) == ["make", "exited"]
    assert (await commands.find(store, sandbox.id, START.id)).end == calls.Exit("exited", 2)


async def test_a_guest_cannot_make_up_a_command(store, sandbox):
    await tell(store, sandbox, EXITED)
    assert await history(store) == []


async def test_a_command_of_which_no_worker_has_told_ends_with_its_vm(store, sandbox):
    await commands.claim(store, sandbox, START)
    await commands.end_lost(store, grace_s=0)
    await lose_vm(store, sandbox)
    await commands.end_lost(store, grace_s=3600)
    assert await history(store) == []
    await asyncio.gather(*(commands.end_lost(store, grace_s=0) for _ in range(3)))
    await tell(store, sandbox, STARTED, EXITED)
    assert await history(store) == ["make", "sandbox_lost"]


@pytest.mark.parametrize("returns", [True, False])
async def test_a_lost_workers_command_ends_only_if_that_stays_away(store, sandbox, returns):
    await commands.claim(store, sandbox, START)
    await tell(store, sandbox, STARTED)
    await append(store, SANDBOXES, sandbox.id, Lose("w1", new_id(Kind.OPERATION, "local")))
    await commands.end_lost(store, grace_s=0)
    if returns:
        await append(store, SANDBOXES, sandbox.id, Recover("w1", report_on(sandbox, Phase.RUNNING)))
    await commands.end_lost(store, grace_s=0, return_s=0)
    await tell(store, sandbox, EXITED)
    assert await history(store) == ["make", "exited" if returns else "sandbox_lost"]


async def test_a_command_is_sent_again_only_while_the_guest_would_know_it(store, sandbox):
    assert await commands.claim(store, sandbox, START)
    assert await commands.claim(store, sandbox, START)
    await commands.release(store, sandbox.id, START.id)
    await lose_vm(store, sandbox)
    assert not await commands.claim(store, sandbox, START)
    await commands.release(store, sandbox.id, START.id)
    assert await commands.find(store, sandbox.id, START.id) is None


async def test_a_command_that_has_started_is_not_sent_again_until_it_expires(store, sandbox):
    await commands.claim(store, sandbox, START)
    await tell(store, sandbox, STARTED)
    await commands.prune(store, age_s=0)
    assert not await commands.claim(store, sandbox, START)
    await tell(store, sandbox, EXITED)
    await commands.prune(store, age_s=0)
    assert await commands.find(store, sandbox.id, START.id) is None


async def test_the_upgrade_takes_the_commands_from_the_history(store, sandbox):
    await tell(store, sandbox, STARTED, EXITED)
    await store.pool.execute(
        "DROP TABLE commands; DROP VIEW memory_losses; DROP INDEX events_memory_losses"
    )
    script = Path(commands.__file__).parents[1] / "log/migrations" / "0011_commands.sql"
    await store.pool.execute(f"{script.read_text()}; ALTER TABLE commands ADD actor text")
    assert not await commands.claim(store, sandbox, START)
    recorded = await commands.find(store, sandbox.id, START.id, START.fingerprint)
    assert recorded.end == calls.Exit("exited", 2)
