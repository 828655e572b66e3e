"""Fills a database with histories that have every type of event, through the real `decide`."""

from datetime import UTC, datetime
from unittest import mock

from msgspec.structs import replace

from sandlot_shared.domain import batch, copies, events
from sandlot_shared.domain.commands import Lose, Observe, ObserveTransfer
from sandlot_shared.domain.errors import Cause
from sandlot_shared.domain.events import Failure, ForeignLayer, Spec, Timers
from sandlot_shared.domain.id_kinds import Kind, derived_id, kind_of, template_id_of
from sandlot_shared.domain.ownership import Claim, Holding, Offer
from sandlot_shared.domain.placement import GiveUpWaiting, Place
from sandlot_shared.domain.recipes import Recipe, Step
from sandlot_shared.domain.replica.decisions import Receive, TakeOver
from sandlot_shared.domain.replica.state import replica_id_of
from sandlot_shared.domain.sandbox import commands, moves
from sandlot_shared.domain.sandbox import orders as sandbox_orders
from sandlot_shared.domain.sizes import Size
from sandlot_shared.domain.snapshot.commands import Copy, Delete, StartCopy
from sandlot_shared.domain.template import orders as template_orders
from sandlot_shared.domain.template.commands import Build, Change, Untag
from sandlot_shared.domain.volume import commands as volume_commands
from sandlot_shared.domain.volume.state import mount_of
from sandlot_shared.protocol import wire
from sandlot_shared.protocol.messages import ActivityEvent, Phase, Report
from sandlot_shared.protocol.transfers import Transferred
from sandlot_shared.protocol.wire.network import Injection, NetworkPolicy
from sandlot_shared.store.config import secrets, shared_templates, tenants
from sandlot_shared.store.log import activity, audit, history
from sandlot_shared.store.log.append import append
from sandlot_shared.store.projections import sandboxes, snapshots, templates
from sandlot_shared.store.state import variables, workers
from tests.store.samples import STATUS
from tests.stored.reading import API_KEY, KEY, REGION, TENANT
from tests.unit.domain.model import CAPTURE

TRACEPARENT = f"00-{'1' * 32}-{'2' * 16}-01"
PLAIN = Spec(template="base", queue_timeout_s=60)
NETWORK = NetworkPolicy(
    mode="allowlist",
    allow=("*.example.com",),
    deny=("ads.example.com",),
    passthrough=("pinned.example.com",),
    inject=(Injection("api.example.com", "token", "X-Key", "user", "Key "),),
    allow_wins=True,
)
RECIPE = Recipe(
    image="registry.example.com/app:1",
    built_in="base-science",
    upload="context",
    steps=(Step(2, "RUN", "make", "app", "/app"),),
    steps_user="app",
    steps_folder="/app",
    start="serve",
    ready="true",
    ready_timeout_s=30,
    registry_user="user",
    registry_secret="token",
    use_cache=False,
    timeout_s=600,
)


class Stream:
    """One resource, with this class in the place of its worker and snapshotter."""

    def __init__(self, store, tenant_id, resource_id):
        self.store = store
        self.tenant_id = tenant_id
        self.id = resource_id
        self.state = None

    def next_id(self):
        version = self.state.version if self.state else 0
        return derived_id(Kind.OPERATION, REGION, self.id, str(version))

    async def apply(self, command, **more):
        aggregate = self.store.aggregates[kind_of(self.id)]
        change = await append(self.store, aggregate, self.id, command, **more)
        assert change.events, f"nothing follows from {command}"
        self.state = change.state

    async def place(self, worker_id="w1"):
        await self.apply(Place(self.state.waiting.id, worker_id))

    async def lose(self):
        await self.apply(Lose(self.worker_id, self.next_id()))

    def answer(self, **changes):
        order = self.orders.order_for(self.state)
        capture = replace(CAPTURE, memory=order.captures_memory) if order.capture else None
        layer_ids = tuple(each.capture for each in order.volumes if each.capture) or None
        fields = {"phase": order.goal, "capture": capture, "volume_layers": layer_ids} | changes
        rank = {"epoch": order.epoch, "version": order.version}
        return Report(sandbox_id=order.sandbox_id, instance=order.instance, **rank, **fields)

    async def report(self, **changes):
        await self.apply(Observe(self.worker_id, self.answer(**changes)))

    async def transferred(self, worker_id=None):
        asked = self.orders.transfer_for(self.state)
        report = Transferred(
            direction=asked.direction,
            sandbox_id=asked.sandbox_id,
            operation_id=asked.operation_id,
            layer_id=asked.layer_id,
            stored_bytes=1000,
            whole_bytes=3000,
            public_layers=("base",),
        )
        await self.apply(ObserveTransfer(worker_id or self.worker_id, report))

    @property
    def worker_id(self):
        return self.state.worker_id


class SandboxStream(Stream):
    orders = sandbox_orders

    async def create(self, spec, env=None, **options):
        ids = self.id, self.tenant_id, spec, self.next_id()
        command = commands.Create(*ids, TRACEPARENT, events.CreateOptions(**options))
        await self.apply(command, alongside=variables.save(KEY, self.id, env))
        await self.place()

    async def request(self, kind, **options):
        typed = events.OPTIONS_OF_KIND[kind](**options)
        await self.apply(commands.Request(kind, self.next_id(), None, typed))

    async def capture(self, kind, **options):
        await self.request(kind, **options)
        await self.report()
        await self.transferred()


class SnapshotStream(Stream):
    orders = copies


class TemplateStream(Stream):
    orders = template_orders

    @property
    def worker_id(self):
        return self.state.vm.worker_id

    async def build(self, **options):
        ids = self.id, self.tenant_id, "app", self.next_id()
        await self.apply(Build(*ids, TRACEPARENT, events.BuildOptions(**options)))


async def fill(store):
    """Returns an order and its report, for the worker's records."""
    tenant_id = await tenants.ensure_tenant(store, TENANT)
    with mock.patch("secrets.token_hex", return_value=API_KEY.removeprefix("e2b_")):
        await tenants.issue_key(store, tenant_id)
    await secrets.put(store, KEY, tenant_id, "token", "not a secret", {"team": "a"})
    for worker_id in ("w1", "w2"):
        await workers.record_heartbeat(store, worker_id, STATUS, live=True)
    web, child = (
        SandboxStream(store, tenant_id, derived_id(Kind.SANDBOX, REGION, label))
        for label in ("web", "child")
    )
    app = TemplateStream(store, tenant_id, template_id_of(REGION, tenant_id, "app"))
    copy = SnapshotStream(store, tenant_id, derived_id(Kind.SNAPSHOT, REGION, "copy"))
    await _live(web)
    await _fork_in_vain(web, child)
    held = await _lose_twice(web)
    await _build(app, web)
    await _copy(copy, web.state.layer)
    await _write_volume(store, tenant_id)
    await _batch(store, tenant_id)
    await _change_regions(store, tenant_id)
    await _act(web)
    await _configure(store, tenant_id, web.id)
    await history.number_committed(store)
    return held


async def _live(web):
    spec = Spec(
        template="base",
        name="web",
        size=Size(2, 256, 2048),
        env_names=("GREETING",),
        metadata={"team": "a"},
        public_ports=(80,),
        port_host="app:{port}",
        on_worker_lost="restore",
        queue_timeout_s=30,
    )
    await web.create(spec, {"GREETING": "grüß dich"})
    await web.report(source="warm_pool")
    timers = Timers(
        idle_timeout_s=None,
        on_idle="delete",
        timeout_s=7200.5,
        on_timeout="suspend",
        timeout_keeps_memory=False,
        auto_wake=False,
        checkpoint_every_s=900.5,
        checkpoints_kept=2,
        checkpoint_is_default=True,
    )
    await web.apply(commands.Update({"team": "bär"}, timers, timers.__struct_fields__, (80, 443)))
    await web.request("network", network=NETWORK)
    await web.report()
    await web.capture("snapshot", name="first", ttl_s=86400)
    await web.report(phase=Phase.PAUSED, held=Failure(Cause.HOST_DISK_FULL, "nearly full"))
    await web.request("wake")
    await web.report()
    await web.request("pause")
    await web.report()
    await web.capture("suspend")
    await web.request("wake")
    await web.place()
    await web.report(phase=Phase.STOPPED, lacks_layer=True)
    await web.transferred()
    await web.report(source="snapshot")
    await web.capture("suspend", memory=False)
    await web.request("wake")
    await web.place()
    await web.report(source="boot")
    first = await snapshots.resolve(web.store, web.tenant_id, "first")
    await web.request(
        "rollback",
        origin=first.layer,
        snapshot_id=first.id,
        size=first.size,
        memory=False,
        is_own=True,
    )
    await web.report(source="boot")
    await web.request("resize", cpus=1, memory_mib=768, disk_mib=20_000, restart=True)
    await web.place()
    await web.report(source="boot")


async def _fork_in_vain(web, child):
    spec = replace(PLAIN, parent_id=web.id)
    await web.capture("fork", children=(child.id,), child_spec=spec)
    await child.create(spec, origin=web.state.layer)
    await child.lose()
    full = Failure(Cause.NO_CAPACITY, "full")
    await child.apply(GiveUpWaiting(full, at_once=True))
    error = wire.ChildError(child.id, "no_capacity", "full", "platform")
    result = wire.ForkResult(sandbox_ids=[], errors=[error])
    await web.apply(commands.FinishFork(web.state.active.id, result))
    await child.request("delete")


async def _lose_twice(web):
    still_running = web.answer()
    await web.lose()
    await web.apply(commands.Recover("w1", still_running))
    await web.lose()
    await web.place("w2")
    held = sandbox_orders.order_for(web.state), web.answer(source="snapshot")
    await web.report(source="snapshot")
    return held


async def _build(app, web):
    """It is left with an unfinished build, as an upgrade may find one."""
    await app.build(sandbox_id=web.id, tags=("latest",))
    web.state = await sandboxes.load(web.store, web.id)
    await web.report()
    await web.transferred()
    captured = await templates.resolve(app.store, app.tenant_id, "app")
    await app.build(
        tags=("latest", "old"),
        pool_size=1,
        recipe=replace(RECIPE, upload=None),
        origin=captured.snapshot.layer,
        size=Size(2, 256, 2048),
        env_names=("MODE",),
        network=NETWORK,
    )
    await app.place()
    await app.lose()
    await app.place("w2")
    await app.report(phase=Phase.STOPPED, lacks_layer=True)
    await app.transferred()
    await app.report(source="boot")
    await app.report()
    await app.transferred()
    latest = app.state.tags["latest"]
    tagging = shared_templates.share(app.tenant_id, "app", latest, ["stable"])
    await app.apply(Change(latest, "stable", 2), alongside=tagging)
    await app.apply(Untag("old"), alongside=shared_templates.untag(app.tenant_id, "app", "old"))
    version = SnapshotStream(app.store, app.tenant_id, captured.id)
    await version.apply(Delete(version.next_id()))
    await app.build(recipe=RECIPE)


async def _copy(copy, layer):
    options = events.CopyOptions(
        foreign=ForeignLayer("far", layer), size=Size(2, 256, 2048), made_from="base", name="copy"
    )
    await copy.apply(Copy(copy.id, copy.tenant_id, copy.next_id(), TRACEPARENT, options))
    await copy.apply(StartCopy("w1"))
    await copy.transferred()


async def mounted_volume(store, tenant_id, name="data", writer_name="writer"):
    """Makes a volume, and returns its running writer."""
    data = Stream(store, tenant_id, derived_id(Kind.VOLUME, REGION, name))
    volume = events.Volume(id=data.id, tenant_id=tenant_id, name=name, size_mib=64)
    await data.apply(volume_commands.Create(volume, data.next_id()))
    writer = SandboxStream(store, tenant_id, derived_id(Kind.SANDBOX, REGION, writer_name))
    await writer.create(replace(PLAIN, name=writer_name, volumes=(mount_of(volume, "/data"),)))
    await writer.report(source="warm_pool")
    return writer


async def _write_volume(store, tenant_id):
    """It leaves a snapshot with a volume, and the volume that a rollback has kept."""
    writer = await mounted_volume(store, tenant_id)
    data = Stream(store, tenant_id, writer.state.spec.volumes[0].volume_id)
    await writer.capture("snapshot", name="with-volume")
    await writer.transferred()
    await data.apply(volume_commands.Commit(derived_id(Kind.OPERATION, REGION, "commit")))
    writer.state = await sandboxes.load(store, writer.id)
    await writer.report()
    await writer.transferred()
    earlier = await snapshots.resolve(store, tenant_id, "with-volume")
    await writer.request("rollback", origin=earlier.layer, snapshot_id=earlier.id, is_own=True)
    await writer.report(source="snapshot")
    await writer.request("delete", commit=False)
    await writer.report()
    await data.apply(volume_commands.Delete(data.next_id()))


async def _batch(store, tenant_id):
    stream = Stream(store, tenant_id, derived_id(Kind.BATCH, REGION, "batch"))
    child = SandboxStream(store, tenant_id, derived_id(Kind.SANDBOX, REGION, "of a batch"))
    create, operation_id = events.CreateOptions(reason="batch"), stream.next_id()
    options = events.BatchOptions(children=(child.id,), child_spec=PLAIN, create=create)
    await stream.apply(batch.Start(stream.id, tenant_id, operation_id, TRACEPARENT, options))
    await child.create(PLAIN, reason="batch")
    await child.report(source="warm_pool")
    result = wire.ForkResult(sandbox_ids=[child.id], errors=[])
    await stream.apply(commands.FinishFork(operation_id, result))


async def _change_regions(store, tenant_id):
    """One sandbox moves away. Another, with a volume, is taken over and then given up."""
    leaver = SandboxStream(store, tenant_id, derived_id(Kind.SANDBOX, REGION, "leaver"))
    await leaver.create(replace(PLAIN, replica_region="far"))
    await leaver.report(source="warm_pool")
    await leaver.report()
    await leaver.transferred()
    layer, stamp = leaver.state.layer, events.Stamp(0, 0, leaver.state.version)
    await leaver.apply(commands.MissReplica("far", Failure(Cause.REGION_UNREACHABLE, "silent")))
    holding = Holding(stamp=stamp, layer_id=layer.id, saved_at=layer.stored_at, is_current=True)
    await leaver.apply(commands.ObserveReplica("far", holding))
    await leaver.capture("move", region="far")
    original = moves.original_of(leaver.state)
    holding = replace(holding, stamp=replace(stamp, version=leaver.state.version))
    await leaver.apply(commands.ObserveReplica("far", holding))

    stored = events.VolumeLayer(id="lyfar", family="vlfar", stored_bytes=1, whole_bytes=2)
    mount = events.Mount(volume_id="vlfar", name="brought", path="/d", size_mib=64, layer=stored)
    original = replace(original, region="far", layer=replace(layer, volumes=(mount,)))
    comer = SandboxStream(store, tenant_id, derived_id(Kind.SANDBOX, "far", "comer"))
    replica = SnapshotStream(store, tenant_id, replica_id_of(comer.id))
    offer = Offer(comer.id, tenant_id, stamp, original)
    await replica.apply(Receive(offer, REGION, replica.next_id()))
    await replica.apply(StartCopy("w1"))
    await replica.transferred()
    await replica.transferred()
    await replica.apply(TakeOver("far", REGION))
    await comer.apply(Claim(comer.id, tenant_id, 2, "far"))


async def _configure(store, tenant_id, sandbox_id):
    """The changes of configuration whose events filling the fixture does not bring about."""
    key_id, expiry = derived_id(Kind.KEY, REGION, "key"), datetime(2030, 1, 1, tzinfo=UTC)
    of_tenant = [
        events.KeyCreated(key_id, "ci", ("use",), expiry),
        events.LinkCreated("link", sandbox_id, 80, expiry),
        events.LinkRevoked("link", sandbox_id),
        events.CreateDuplicated((sandbox_id,), "us", (derived_id(Kind.SANDBOX, "us", "twin"),)),
        events.KeyRevoked(key_id),
        events.SecretDeleted("old"),
        events.QuotaChanged({"sandboxes": 5}),
        events.CeilingChanged("tn", wire.Ceiling(public_ports=[8000])),
        events.ConfinementChanged("tn", ("eu",)),
        events.DefaultsChanged("tn", wire.Defaults(record=True)),
        events.WebhookDisabled("old", "deliveries_failed"),
        events.WebhookDeleted("old"),
    ]
    of_operator = [
        events.HostListSet("old", ("example.com",)),
        events.HostListDeleted("old"),
        events.WorkerLost("w3"),
        events.WorkerReturned("w3"),
        events.WorkerDrainStarted("w3"),
        events.WorkerDrainEnded("w3"),
        events.WorkerRemoved("w3"),
        events.WorkerRevoked("w3"),
        events.TenantStreamRevoked("gone"),
        events.TenantCreated("gone", "old"),
        events.TenantRemovalStarted("gone", "old"),
        events.TenantRemoved("gone", "old"),
        events.RegionLost("far"),
        events.RegionReturned("far"),
        events.RegionRestored(datetime(2026, 1, 1, tzinfo=UTC)),
    ]
    for owner, changes in ((tenant_id, of_tenant), (audit.OPERATOR, of_operator)):
        for event in changes:
            text, values = audit.record(owner, event, key_id)
            await store.pool.execute(text, *values)


async def _act(web):
    command_id = derived_id(Kind.COMMAND, REGION, "command")
    happened = [
        events.CommandStarted(command_id, "python"),
        events.CommandExited(command_id, "exited", 3),
        events.FileTransferred("upload", "archive", 2048, "failed", "disk_full"),
        events.BuildOutput("Step 1\n"),
        events.EgressAllowed("api.example.com", 443),
        events.EgressDenied("example.org", 443, "not allowed", "example.org"),
        events.UsageSampled(1.25),
        events.ActivityDropped(7),
    ]
    batch = [
        ActivityEvent(str(n), web.id, datetime.now(UTC), each) for n, each in enumerate(happened)
    ]
    await activity.append(web.store, web.state.worker_id, batch)
