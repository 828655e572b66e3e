"""Runs the pure deciders as the store would, in memory, with a clock that the test moves.

`Streams` stands in for the store. `Model`, `TemplateModel` and `CopyModel` each drive one resource
in it, and play its worker and snapshotter.
"""

from datetime import UTC, datetime, timedelta
from itertools import count

from sandlot_shared.domain import copies, events
from sandlot_shared.domain.commands import Cancel, Expire, Observe, ObserveTransfer, Tick
from sandlot_shared.domain.decider import FollowUp, fold
from sandlot_shared.domain.errors import Cause, RequestError
from sandlot_shared.domain.events import Capture, Failure, Spec
from sandlot_shared.domain.events.operations import OPTIONS_OF_KIND
from sandlot_shared.domain.id_kinds import Kind, kind_of, sibling_id
from sandlot_shared.domain.placement import GiveUpWaiting, Place
from sandlot_shared.domain.recipes import Recipe
from sandlot_shared.domain.sandbox import commands
from sandlot_shared.domain.sandbox import decisions as sandbox_decisions
from sandlot_shared.domain.sandbox import evolution as sandbox_evolution
from sandlot_shared.domain.sandbox import orders as sandbox_orders
from sandlot_shared.domain.sandbox.draft import SnapshotRef
from sandlot_shared.domain.sizes import Size
from sandlot_shared.domain.snapshot import decisions as snapshot_decisions
from sandlot_shared.domain.snapshot import state as snapshot_state
from sandlot_shared.domain.snapshot.commands import Copy, Delete, StartCopy
from sandlot_shared.domain.template import decisions as template_decisions
from sandlot_shared.domain.template import orders as template_orders
from sandlot_shared.domain.template import state as template_state
from sandlot_shared.domain.template.commands import Build
from sandlot_shared.domain.volume import decisions as volume_decisions
from sandlot_shared.domain.volume import state as volume_state
from sandlot_shared.domain.volume.commands import Lease
from sandlot_shared.protocol.messages import Report
from sandlot_shared.protocol.transfers import Transferred

TENANT = "tn1"
WORKER = "w1"
TIMEOUT_S = 100
NO_ROOM = GiveUpWaiting(Failure(Cause.NO_CAPACITY, "full"))
CAPTURE = Capture(frozen_ms=1, architecture="x86_64", compatibility="here", platform="qemu 7.2")
RECIPE = Recipe(timeout_s=500)
FOREIGN_LAYER = events.Layer(
    id="lyfar",
    family="sbfar",
    instance="opfar",
    worker_id="wfar",
    capture=CAPTURE,
    stored_bytes=7,
    public_layers=("lypublic",),
)

EVOLVE = {
    Kind.SANDBOX: sandbox_evolution.evolve,
    Kind.SNAPSHOT: snapshot_state.evolve,
    Kind.TEMPLATE: template_state.evolve,
    Kind.VOLUME: volume_state.evolve,
}
DECIDE = {
    Kind.SNAPSHOT: snapshot_decisions.decide,
    Kind.TEMPLATE: template_decisions.decide,
    Kind.VOLUME: volume_decisions.decide,
}


class Streams:
    def __init__(self):
        self.now = datetime(2030, 1, 1, tzinfo=UTC)
        self.states = {}
        self.operations = {}
        self.log = []
        """The stream, the event and the time of everything that was recorded."""
        self._numbers = count()

    @property
    def snapshots(self):
        """Those that exist, in the order of their streams' first events."""
        states = (state for key, state in self.states.items() if kind_of(key) == Kind.SNAPSHOT)
        return [state.usable for state in states if state.usable]

    @property
    def layers_in_use(self):
        return {layer_id for state in self.states.values() for layer_id in state.layer_uses}

    def snapshots_of(self, sandbox_id):
        return [e for e in self.snapshots if e.sandbox_id == sandbox_id and e.kind != "template"]

    def history_of(self, stream_id):
        return [(event, at) for each, event, at in self.log if each == stream_id]

    def new_id(self):
        return f"op{next(self._numbers)}"

    def apply(self, target_id, command):
        """Commits a command with its follow-ups. Returns the types of the events, in log order."""
        states, operations, new_events = {}, {}, {}
        turns = list(self._decide(target_id, command, states, operations, new_events))
        recorded = [(each, new_events[each].pop(0), self.now) for each in turns]
        self.states |= states
        self.operations |= operations
        self.log += recorded
        return [event.type for _, event, _ in recorded]

    def delete_snapshot(self, snapshot_id):
        return self.apply(snapshot_id, Delete(self.new_id()))

    def _decide(self, target_id, command, states, operations, new_events):
        """Yields the stream of each new event. As in the store, follow-ups come after the fold."""
        kind, before = kind_of(target_id), states.get(target_id) or self.states.get(target_id)
        kind = Kind.SANDBOX if kind == Kind.FILE_SERVER else kind
        if kind == Kind.SANDBOX:
            refs = [SnapshotRef(e.id, e.kind, e.layer.id) for e in self.snapshots_of(target_id)]
            decision = sandbox_decisions.decide(before, command, self.now, refs)
        else:
            decision = DECIDE[kind](before, command, self.now)
        if own := [each for each in decision if not isinstance(each, FollowUp)]:
            states[target_id], touched = fold(EVOLVE[kind], before, [(e, self.now) for e in own])
            operations |= touched
            new_events.setdefault(target_id, []).extend(own)
        for each in decision:
            if not isinstance(each, FollowUp):
                yield target_id
                continue
            try:
                yield from self._decide(
                    each.target_id, each.command, states, operations, new_events
                )
            except RequestError as error:
                if isinstance(each.command, Lease):
                    raise
                raise AssertionError(f"{each} was refused") from error


class ResourceModel:
    """Unless they say otherwise, its methods return the types of the events that follow."""

    def __init__(self, streams, resource_id):
        self.streams, self.id = streams or Streams(), resource_id

    @property
    def state(self):
        return self.streams.states.get(self.id)

    @property
    def history(self):
        return self.streams.history_of(self.id)

    @property
    def now(self):
        return self.streams.now

    @property
    def operations(self):
        return self.streams.operations

    def apply(self, command):
        return self.streams.apply(self.id, command)

    def report(self, order=None, worker=WORKER, **changes):
        """By default, that the present order has been carried out."""
        order = order or self.order
        fields = {
            "sandbox_id": order.sandbox_id,
            "epoch": order.epoch,
            "version": order.version,
            "phase": order.goal,
            "instance": order.instance,
            "capture": CAPTURE if order.capture else None,
            "volume_layers": tuple(e.capture for e in order.volumes if e.capture) or None,
        } | changes
        return self.apply(Observe(worker, Report(**fields)))

    def transferred(self, transfer=None, cause=None, worker=WORKER, **sizes):
        transfer = transfer or self.transfer
        report = Transferred(
            direction=transfer.direction,
            sandbox_id=transfer.sandbox_id,
            operation_id=transfer.operation_id,
            layer_id=transfer.layer_id,
            failure=Failure(cause, "") if cause else None,
            **sizes,
        )
        return self.apply(ObserveTransfer(worker, report))

    def cancel(self, operation_id):
        return self.apply(Cancel(operation_id))

    def expire(self):
        return self.apply(Expire(TIMEOUT_S, TIMEOUT_S))

    def place(self, worker=WORKER):
        """Returns the model."""
        if self.state and (waiting := self.state.waiting):
            self.apply(Place(waiting.id, worker))
        return self

    def after(self, seconds):
        """Returns the model."""
        self.streams.now += timedelta(seconds=seconds)
        return self

    def outcome(self, operation_id):
        """The operation's error code, or else its state."""
        operation = self.operations[operation_id]
        return operation.error.code if operation.error else operation.state


class Model(ResourceModel):
    """A sandbox whose create has just been accepted."""

    def __init__(self, streams=None, sandbox_id="sb1", origin=None, **spec):
        super().__init__(streams, sandbox_id)
        self.creation = self.streams.new_id()
        spec = Spec(**{"template": "base", "queue_timeout_s": 60} | spec)
        options = events.CreateOptions(origin=origin)
        self.apply(commands.Create(self.id, TENANT, spec, self.creation, None, options))

    sandbox = ResourceModel.state

    @property
    def order(self):
        return sandbox_orders.order_for(self.sandbox)

    @property
    def transfer(self):
        return sandbox_orders.transfer_for(self.sandbox)

    @property
    def snapshots(self):
        return self.streams.snapshots_of(self.id)

    def request(self, kind, **options):
        """Returns the operation's id."""
        if kind == "fork":
            options = {"children": (), "child_spec": self.sandbox.spec} | options
        if kind == "rollback":
            options = {"snapshot_id": sibling_id(Kind.SNAPSHOT, options["origin"].id)} | options
        operation_id = self.streams.new_id()
        self.apply(commands.Request(kind, operation_id, None, OPTIONS_OF_KIND[kind](**options)))
        return operation_id

    def stored(self, kind, **options):
        """Carries an operation that captures through to its end, and returns its id."""
        operation_id = self.request(kind, **options)
        self.report()
        self.transferred()
        return operation_id

    def tick(self, idle_s=0):
        return self.apply(Tick(self.streams.new_id(), idle_s))

    def running(self):
        """Returns the model."""
        self.place().report(source="boot")
        return self

    def suspended(self):
        """Returns the model."""
        self.stored("suspend")
        return self


class TemplateModel(ResourceModel):
    """A template, whose stream opens with its first build."""

    def __init__(self, streams=None, name="app"):
        super().__init__(streams, f"tp{name}")
        self.name = name

    template = ResourceModel.state

    @property
    def order(self):
        return template_orders.order_for(self.template)

    @property
    def transfer(self):
        return template_orders.transfer_for(self.template)

    @property
    def reservation(self):
        return template_orders.reservation_of(self.template)

    def build(self, **options):
        """Returns the operation's id. Without a `sandbox_id`, the build has a recipe."""
        defaults = {"tags": ("latest",), "recipe": None if "sandbox_id" in options else RECIPE}
        operation_id, options = self.streams.new_id(), events.BuildOptions(**defaults | options)
        self.apply(Build(self.id, TENANT, self.name, operation_id, None, options))
        return operation_id

    def finish_build(self):
        """Carries the first build, which has a recipe, through to its end."""
        self.place().report()
        self.report()
        return self.transferred()

    def built(self, **options):
        """Returns the snapshot of a new version."""
        build = self.build(**options)
        self.finish_build()
        return self.streams.states[self.operations[build].result["version"]].snapshot


class CopyModel(ResourceModel):
    """A snapshot whose copy from another region has just been accepted."""

    def __init__(self, streams=None, name=None):
        streams = streams or Streams()
        self.copy = streams.new_id()
        super().__init__(streams, sibling_id(Kind.SNAPSHOT, self.copy))
        foreign = events.ForeignLayer("far", FOREIGN_LAYER)
        options = events.CopyOptions(foreign=foreign, size=Size(cpus=2), made_from="app", name=name)
        self.request = Copy(self.id, TENANT, self.copy, None, options)
        self.apply(self.request)

    @property
    def transfer(self):
        return copies.transfer_for(self.state)

    def place(self, worker=WORKER):
        self.apply(StartCopy(worker))
        return self
