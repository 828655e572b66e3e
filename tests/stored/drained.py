"""Adds the history of a sandbox with a volume that a drain moves, and of that volume's reader."""

from msgspec.structs import replace

from sandlot_shared.domain.id_kinds import Kind, derived_id
from sandlot_shared.domain.sandbox import commands
from sandlot_shared.domain.sandbox.orders import order_for
from sandlot_shared.domain.volume.state import mount_of
from sandlot_shared.protocol.messages import Phase
from sandlot_shared.store.config import tenants
from sandlot_shared.store.projections import snapshots, volumes
from tests.stored.histories import PLAIN, SandboxStream, mounted_volume
from tests.stored.reading import REGION, TENANT


async def fill(store):
    """Returns orders with volumes and their reports, for the worker's records."""
    tenant_id = await tenants.find_tenant(store, TENANT)
    writer = await mounted_volume(store, tenant_id, "cache", "drained")
    await _drain(writer)
    await writer.capture("snapshot", name="drained")
    await writer.transferred()
    earlier = await snapshots.resolve(store, tenant_id, "drained")
    await writer.request(
        "rollback", origin=earlier.layer, snapshot_id=earlier.id, memory=False, keep_volumes=True
    )
    await writer.report()  # The volumes that it keeps are committed first.
    await writer.transferred()
    await writer.report(source="boot")
    # It is left with its volume captured and not yet stored, as an upgrade may find it.
    await writer.request("snapshot")
    capturing = order_for(writer.state), writer.answer()
    await writer.report()

    cache = (await volumes.resolve(store, tenant_id, "cache")).volume
    reader = SandboxStream(store, tenant_id, derived_id(Kind.SANDBOX, REGION, "reader"))
    await reader.create(replace(PLAIN, volumes=(mount_of(cache, "/cache", read_only=True),)))
    lacking = {"phase": Phase.STOPPED, "lacks_layer": True, "lacks_volume_layer": cache.layer.id}
    starting = order_for(reader.state), reader.answer(**lacking)
    await reader.report(**lacking)
    await reader.transferred()
    await reader.report(source="warm_pool")
    return [capturing, starting]


async def _drain(writer):
    """Each capture has two layers, the volume's and the sandbox's own."""
    await writer.apply(commands.Move("w1", "w2"))
    await writer.report()
    for worker_id in ("w1", "w1", "w2", "w2"):
        await writer.transferred(worker_id)
    await writer.report()
    await writer.transferred()
    await writer.transferred()
    await writer.place("w2")
    await writer.report(source="snapshot")
