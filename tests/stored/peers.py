"""Fills a database with what it keeps of another region, `far`, and what it offers to it."""

from datetime import timedelta

from msgspec.structs import replace

from sandlot_shared.domain import events
from sandlot_shared.domain.id_kinds import Kind, derived_id
from sandlot_shared.domain.ownership import Claim, Offer
from sandlot_shared.domain.replica.decisions import Receive
from sandlot_shared.domain.replica.state import replica_id_of
from sandlot_shared.domain.sandbox import commands, moves
from sandlot_shared.domain.snapshot.commands import Copy, StartCopy
from sandlot_shared.protocol.subscriptions import Filter
from sandlot_shared.store.config import confinement, shared_templates, sync, tenants
from sandlot_shared.store.log import history, idempotency, imported
from sandlot_shared.store.projections import templates
from sandlot_shared.store.state import create_keys, ownership, replications
from tests.stored.histories import PLAIN, SandboxStream, SnapshotStream
from tests.stored.reading import KEY, PEER, REGION, TENANT


async def fill(store):
    tenant_id = await tenants.find_tenant(store, TENANT)
    await confinement.put(store, tenant_id, [PEER, REGION], None)
    await _revoke_keys(store, tenant_id)
    await _learn_of_version(store, tenant_id)
    await _keep_replica(store, tenant_id)
    await _give_way(store, tenant_id)
    claim = Claim(derived_id(Kind.SANDBOX, REGION, "leaver"), tenant_id, 1, PEER)
    await ownership.save_claims(store, PEER, [claim], ownership.Cursor("its database", 42))
    await ownership.suspect(store, "gone")
    await ownership.mark_lost(store, "gone", None)


async def _revoke_keys(store, tenant_id):
    """One revocation spares a key, and the other has come before its key."""
    maker = await tenants.issue_key(store, tenant_id, label="maker")
    await tenants.issue_key(store, tenant_id, label="spared", created_by=maker.id)
    await tenants.revoke_key(store, maker.id)
    unknown = derived_id(Kind.KEY, PEER, "key")
    await tenants.revoke_key(store, unknown, tenant_id=tenant_id, may_be_unknown=True)


async def _learn_of_version(store, tenant_id):
    """The peer's template `tools` is modeled on this region's `app`, and then copied here."""
    own = await templates.resolve(store, tenant_id, "app")
    version_id = derived_id(Kind.SNAPSHOT, PEER, "version")
    name = shared_templates.version_name("tools", version_id)
    offered = await sync.read(store, KEY, PEER, sync.Cursor())
    by_name = {each.entry.name: each for each in offered.changes}
    version, tag = by_name[f"app:{own.id}"], by_name[f"app:{own.id}:latest"]
    description = version.value["description"] | {"id": version_id}

    def of_peer(change, name, **fields):
        value = change.value | {"name": name, "template": "tools"} | fields
        return replace(change, entry=replace(change.entry, name=name, region=PEER), value=value)

    changes = [
        of_peer(version, name, id=version_id, description=description),
        of_peer(tag, f"{name}:latest", version_id=version_id),
    ]
    page = sync.Page(changes, sync.Cursor("its epoch", 7))
    await sync.merge(store, KEY, page)
    await sync.save_cursor(store, PEER, page.next)

    original = replace(own.snapshot, id=version_id, template="tools")
    options = events.CopyOptions(
        foreign=events.ForeignLayer(PEER, original.layer),
        size=original.size,
        made_from="tools",
        name=name,
        version=original,
    )
    copy = SnapshotStream(store, tenant_id, derived_id(Kind.SNAPSHOT, REGION, "of a version"))
    await copy.apply(Copy(copy.id, tenant_id, copy.next_id(), None, options))
    await copy.apply(StartCopy("w1"))
    await copy.transferred()


async def _keep_replica(store, tenant_id):
    """Each region has a sandbox with a replica in the other. The peer's is modeled on ours."""
    own = SandboxStream(store, tenant_id, derived_id(Kind.SANDBOX, REGION, "replicated"))
    await own.create(PLAIN)
    await own.report(source="warm_pool")
    await own.capture("suspend")
    await own.apply(commands.Update(None, replica_region=PEER))
    await replications.postpone(store, await replications.load(store, own.id), timedelta(0), 2)

    theirs = derived_id(Kind.SANDBOX, PEER, "replicated")
    original = replace(moves.original_of(own.state), region=PEER)
    offer = Offer(theirs, tenant_id, events.Stamp(0, 0, own.state.version), original)
    replica = SnapshotStream(store, tenant_id, replica_id_of(theirs))
    await replica.apply(Receive(offer, REGION, replica.next_id()))
    await replica.apply(StartCopy("w1"))
    await replica.transferred()
    scan = await history.scan(store, tenant_id, Filter(sandbox_id=own.id), limit=100)
    page = [each._replace(stream_id=theirs, subject=theirs) for each in scan.events]
    await imported.add(store, theirs, PEER, page)


async def _give_way(store, tenant_id):
    """Both regions have served one Idempotency-Key, and the peer's sandbox stays."""
    twin = SandboxStream(store, tenant_id, derived_id(Kind.SANDBOX, REGION, "twin"))
    claim, operation_id = idempotency.Claim(tenant_id, "once", "of this region"), twin.next_id()
    create = commands.Create(twin.id, tenant_id, PLAIN, operation_id, None, events.CreateOptions())
    noting = create_keys.noting(claim, "of every region", [twin.id], 2, 1)
    await twin.apply(create, alongside=[idempotency.taking(claim, operation_id), noting])
    digest = create_keys.digest(tenant_id, claim.key)
    await create_keys.begin_routing(store, digest)
    await create_keys.keep(store, digest, "gone")
    await create_keys.give_way(store, digest, PEER)
    await create_keys.note_compared(store, PEER, [digest], [PEER, "gone"])
    await twin.request("delete", reason="duplicate")
