"""What a region takes for its own: after a restore from a backup, and in a sandbox's history."""

from datetime import UTC, datetime

from sandlot_shared.domain.ownership import Claim
from sandlot_shared.domain.sandbox.commands import Create
from sandlot_shared.protocol.subscriptions import Filter, StoredEvent, cloud_event
from sandlot_shared.runtime.ids import Kind, new_id
from sandlot_shared.store.config import tenants
from sandlot_shared.store.log import epochs, history, imported
from sandlot_shared.store.log.append import append
from sandlot_shared.store.projections.sandboxes import SANDBOXES
from sandlot_shared.store.state import ownership
from tests.stored.histories import PLAIN


async def test_any_region_may_own_what_the_backup_held_until_it_is_heard(store):
    tenant_id = await tenants.ensure_tenant(store, "acme")

    async def create():
        box, operation_id = (new_id(each, "local") for each in (Kind.SANDBOX, Kind.OPERATION))
        await append(store, SANDBOXES, box, Create(box, tenant_id, PLAIN, operation_id))
        await history.number_committed(store)
        return box

    async def doubts(box):
        return sorted(await ownership.possible_owners(store, box, ["ap", "us"]))

    old = await create()
    await ownership.save_claims(store, "us", [], ownership.Cursor("theirs", 7))
    assert await doubts(old) == []
    store.database_id = epochs.new_database_id(store.database_id)
    await epochs.begin(store, None)
    assert (await doubts(old), await doubts(await create())) == (["ap", "us"], [])

    for region, epoch in ("us", 2), ("ap", 1):
        claim = Claim(old, tenant_id, epoch, region)
        await append(store, SANDBOXES, old, claim)
        await ownership.save_claims(store, region, [claim], ownership.Cursor("theirs", 9))
    assert await doubts(old) == []
    assert await ownership.whereabouts(store, old) == (False, "us", None)


async def test_activity_at_one_position_in_three_regions_has_three_ids(store):
    tenant_id, box = await tenants.ensure_tenant(store, "acme"), new_id(Kind.SANDBOX, "eu")
    own = StoredEvent(
        648,
        box,
        box,
        0,
        tenant_id,
        "command.started",
        1,
        None,
        datetime.now(UTC),
        None,
        False,
        b"{}",
    )
    for region in "eu", "us":
        await imported.add(store, box, region, [own])
    scan = await history.scan(store, tenant_id, Filter(sandbox_id=box), limit=9, with_imported=True)
    ids = [cloud_event(each, store.region).id for each in [*scan.events, own]]
    assert ids == [f"{box}-a648", f"{box}-a648-us", f"{box}-a648-{store.region}"]
    assert cloud_event(own, "us").id == ids[1]
    positions = [await history.position_of(store, tenant_id, e) for e in [*ids, f"{box}-a648-ap"]]
    assert positions == [*(each.position for each in scan.events), 648, None]
