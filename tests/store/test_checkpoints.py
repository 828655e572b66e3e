"""Which sandboxes are due a default checkpoint, by what heartbeats have said."""

from datetime import timedelta

from msgspec.structs import replace

from sandlot_shared.domain.commands import Expire
from sandlot_shared.domain.events import Timers
from sandlot_shared.domain.sandbox import commands
from sandlot_shared.runtime.ids import Kind, new_id
from sandlot_shared.store.projections import snapshots
from sandlot_shared.store.state import checkpoints
from tests.stored.histories import PLAIN, SandboxStream

EVERY_S = 900
DEFAULT = Timers(checkpoint_every_s=EVERY_S, checkpoint_is_default=True)


async def running(store, timers=DEFAULT):
    box = SandboxStream(store, "tn", new_id(Kind.SANDBOX, "local"))
    await box.create(replace(PLAIN, timers=timers))
    await box.report()
    return box


async def note_changed(store, *boxes):
    await checkpoints.record_changes(store, "w1", [each.answer(is_changed=True) for each in boxes])


async def due_after(store, seconds):
    query = "UPDATE unsaved_changes SET since = since - $1::interval, due_at = due_at - $1"
    await store.pool.execute(query, timedelta(seconds=seconds))
    return await checkpoints.claim_due(store, "w1")


async def begin(box):
    await box.apply(commands.Checkpoint(box.next_id()))
    await box.report()


async def test_a_change_is_stored_within_the_interval_and_only_once(store):
    changed, unchanged = await running(store), await running(store)
    turned_off = await running(store, Timers())
    before = changed.answer(is_changed=True)
    holdings = [before, unchanged.answer(), turned_off.answer(is_changed=True)]
    await checkpoints.record_changes(store, "w1", holdings)
    assert await due_after(store, EVERY_S / 2) == []
    await note_changed(store, changed)
    assert await due_after(store, EVERY_S / 2) == [changed.id]
    assert await checkpoints.oldest_unsaved_s(store) >= EVERY_S

    await begin(changed)
    await changed.transferred()
    assert await checkpoints.oldest_unsaved_s(store) == 0
    for _ in range(2):
        await checkpoints.record_changes(store, "w1", [before])
    assert await due_after(store, EVERY_S) == [], "that report was from before the checkpoint"
    await note_changed(store, changed)
    assert await due_after(store, EVERY_S) == [changed.id]

    page = {"limit": 9, "before": None, "sandbox_id": None, "name": None}
    assert [each.kind for each in await snapshots.search(store, "tn", **page)] == ["checkpoint"]
    assert await snapshots.search(store, "tn", **page, with_versions=True) == [], "E2B's list"


async def test_one_that_fails_is_tried_again_but_not_at_once(store):
    box = await running(store)
    await note_changed(store, box)
    assert await due_after(store, EVERY_S) == [box.id]
    await begin(box)
    await box.apply(Expire(0, 0))
    assert not box.state.operations and not await snapshots.taken_of(store, box.id)
    assert await due_after(store, EVERY_S / 6) == []
    assert await due_after(store, EVERY_S / 6) == [box.id]


async def test_those_of_a_bulk_create_are_spread_and_take_turns(store):
    boxes = {box.id: box for box in [await running(store) for _ in range(10)]}
    await note_changed(store, *boxes.values())
    spread = await store.pool.fetchval("SELECT max(due_at) - min(due_at) FROM unsaved_changes")
    assert timedelta(seconds=10) < spread <= timedelta(seconds=EVERY_S / 5)
    first = await due_after(store, EVERY_S)
    assert len(first) == checkpoints.MAX_PER_WORKER
    for each in first:
        await begin(boxes[each])
    assert await due_after(store, 0) == []
    await boxes[first[0]].transferred()
    (following,) = await due_after(store, 0)
    assert following not in first
