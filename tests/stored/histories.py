"""Fills a database with histories that have every type of event, through the real `decide`."""

from datetime import UTC, datetime
from unittest import mock

from msgspec.structs import replace

from sandlot_shared import events
from sandlot_shared.errors import Cause
from sandlot_shared.events import Failure, ForeignLayer, Options, Spec, Timers
from sandlot_shared.ids import Kind, derived_id
from sandlot_shared.lifecycle import commands
from sandlot_shared.lifecycle.orders import order_for, transfer_for
from sandlot_shared.messages import Noted, Phase, Report
from sandlot_shared.recipes import Recipe, Step
from sandlot_shared.sizes import Size
from sandlot_shared.store import activity, history, secrets, streams, tenants, variables, workers
from sandlot_shared.transfers import Transferred
from sandlot_shared.wire.network import Injection, NetworkPolicy
from tests.lifecycle.model import CAPTURE
from tests.store.samples import STATUS
from tests.stored.reading import API_KEY, KEY, REGION, TENANT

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
    """One sandbox, with this class in the place of its worker and snapshotter."""

    def __init__(self, store, tenant_id, label):
        self.store = store
        self.tenant_id = tenant_id
        self.id = derived_id(Kind.SANDBOX, REGION, label)
        self.sandbox = None

    def next_id(self, *parts):
        version = self.sandbox.version if self.sandbox else 0
        return derived_id(Kind.OPERATION, REGION, self.id, str(version), *parts)

    async def apply(self, command):
        change = await streams.execute(self.store, self.id, command)
        assert change.events, f"nothing follows from {command}"
        self.sandbox = change.sandbox

    async def create(self, spec, then=None, **options):
        ids = self.id, self.tenant_id, spec, self.next_id()
        await self.apply(commands.Create(*ids, TRACEPARENT, Options(**options), then))
        await self.place()

    async def request(self, kind, **options):
        await self.apply(commands.Request(kind, self.next_id(), None, Options(**options)))

    async def place(self, worker_id="w1"):
        await self.apply(commands.Place(self.sandbox.waiting.id, worker_id))

    async def lose(self):
        await self.apply(commands.Lose(self.sandbox.worker_id, self.next_id()))

    def answer(self, **changes):
        order = order_for(self.sandbox)
        fields = {"phase": order.goal, "capture": CAPTURE if order.capture else None} | changes
        rank = {"epoch": order.epoch, "version": order.version}
        return Report(sandbox_id=self.id, instance=order.instance, **rank, **fields)

    async def report(self, **changes):
        await self.apply(commands.Observe(self.sandbox.worker_id, self.answer(**changes)))

    async def transferred(self):
        asked = transfer_for(self.sandbox)
        report = Transferred(
            direction=asked.direction,
            sandbox_id=self.id,
            operation_id=asked.operation_id,
            layer_id=asked.layer_id,
            stored_bytes=1000,
            whole_bytes=3000,
            public_layers=("base",),
        )
        await self.apply(commands.ObserveTransfer(self.sandbox.worker_id, report))

    async def capture(self, kind, **options):
        await self.request(kind, **options)
        await self.report()
        await self.transferred()


async def fill(store):
    """Returns an order and its report, for the worker's records."""
    tenant_id = await tenants.ensure_tenant(store, TENANT)
    with mock.patch("secrets.token_hex", return_value=API_KEY.removeprefix("e2b_")):
        await tenants.issue_key(store, tenant_id)
    await secrets.put(store, KEY, tenant_id, "token", "not a secret", {"team": "a"})
    for worker_id in ("w1", "w2"):
        await workers.note_heartbeat(store, worker_id, STATUS, live=True)
    web, child, builder, copy = (
        Stream(store, tenant_id, label) for label in ("web", "child", "builder", "copy")
    )
    await _live(web)
    await _fork_in_vain(web, child)
    held = await _lose_twice(web)
    await _build(builder)
    await _copy(copy, web.sandbox.layer)
    await _act(web)
    await history.next_to_publish(store, 0, 1000)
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
    await web.create(spec)
    async with web.store.pool.acquire() as connection:
        await variables.save_env(connection, KEY, web.id, {"GREETING": "grüß dich"})
    await web.report(source="warm_pool")
    timers = Timers(
        idle_timeout_s=None,
        on_idle="delete",
        timeout_s=7200.5,
        on_timeout="suspend",
        auto_wake=False,
        checkpoint_every_s=900.5,
        checkpoints_kept=2,
    )
    await web.apply(commands.Update({"team": "bär"}, timers, timers.__struct_fields__, (80, 443)))
    await web.request("network", network=NETWORK)
    await web.report()
    await web.capture("snapshot", name="first", ttl_s=86400)
    await web.request("pause")
    await web.report()
    await web.capture("suspend")
    await web.request("wake")
    await web.place()
    await web.report(phase=Phase.STOPPED, lacks_layer=True)
    await web.transferred()
    await web.report(source="snapshot")
    (first,) = web.sandbox.snapshots
    await web.request("rollback", origin=first.layer, snapshot_id=first.id, memory=False)
    await web.report(source="boot")


async def _fork_in_vain(web, child):
    spec = replace(PLAIN, parent_id=web.id)
    await web.capture("fork", children=(child.id,), child_spec=spec)
    await child.create(spec, origin=web.sandbox.layer)
    await child.lose()
    await child.apply(commands.GiveUpWaiting(Failure(Cause.NO_CAPACITY, "full"), at_once=True))
    await web.apply(commands.FinishFork(web.sandbox.active.id, {"children": [child.id]}))


async def _lose_twice(web):
    still_running = web.answer()
    await web.lose()
    await web.apply(commands.Recover("w1", still_running))
    await web.lose()
    await web.place("w2")
    held = order_for(web.sandbox), web.answer(source="snapshot")
    await web.report(source="snapshot")
    return held


async def _build(builder):
    options = Options(reason="build", template="app", tags=("latest", "old"), pool_size=1)
    then = commands.Request("snapshot", builder.next_id("build"), None, options)
    await builder.create(replace(PLAIN, template="app", recipe=RECIPE, is_builder=True), then)
    await builder.report(source="boot")
    await builder.report()
    await builder.transferred()
    await builder.report()
    (version,) = builder.sandbox.snapshots
    await builder.apply(commands.ChangeTemplate(version.id, "stable", 2))
    await builder.apply(commands.ChangeTemplate(version.id, "old", 2, untags=True))


async def _copy(copy, layer):
    """It is left with an unfinished operation, as an upgrade may find one."""
    await copy.create(replace(PLAIN, name="copy"), foreign=ForeignLayer("far", layer))
    await copy.transferred()
    await copy.request("snapshot", name="gone")
    await copy.request("delete_snapshot", snapshot_id=copy.sandbox.snapshots[0].id)
    await copy.request("wake")


async def _act(web):
    command_id = derived_id(Kind.COMMAND, REGION, "command")
    happened = [
        events.CommandStarted(command_id, "python"),
        events.CommandExited(command_id, "exited", 3),
        events.BuildOutput("Step 1\n"),
        events.EgressAllowed("api.example.com", 443),
        events.EgressDenied("example.org", 443, "not allowed", "example.org"),
        events.UsageSampled(1.25),
        events.ActivityDropped(7),
    ]
    batch = [Noted(str(n), web.id, datetime.now(UTC), each) for n, each in enumerate(happened)]
    await activity.append(web.store, web.sandbox.worker_id, batch)
