"""One sandbox under seeded random callers, a worker, a snapshotter and an unreliable bus.

The bus drops, repeats and reorders. A VM's content is the set of writes that it has acknowledged,
and no history may lose one.
"""

import random
from collections import Counter
from contextlib import suppress

import pytest

from sandlot_shared.domain import events
from sandlot_shared.domain.commands import Tick
from sandlot_shared.domain.errors import Cause, RequestError
from sandlot_shared.domain.sandbox import commands
from sandlot_shared.domain.sandbox.evolution import PHASE_OF_STATE
from sandlot_shared.domain.sandbox.timers import due_at
from sandlot_shared.protocol import wire
from sandlot_shared.protocol.messages import Phase
from sandlot_shared.protocol.wire import NetworkPolicy
from tests.support import count
from tests.unit.domain.invariants import assert_replays
from tests.unit.domain.model import NO_ROOM, TIMEOUT_S, WORKER, Model

MOVES = {
    "creating": {"running", "failed", "deleted"},
    "running": {"paused", "suspended", "failed", "deleted"},
    "paused": {"running", "suspended", "failed", "deleted"},
    "suspended": {"running", "deleted"},
    "failed": {"running", "deleted"},
    "deleted": set(),
}
KINDS = {
    "pause": 6,
    "wake": 14,
    "suspend": 8,
    "snapshot": 4,
    "fork": 2,
    "rollback": 3,
    "resize": 5,
    "network": 2,
    "delete": 0.5,
}
BROKEN = events.Failure(Cause.WORKER_ERROR, "")
SHORTAGES = [events.Failure(each, "") for each in (Cause.HOST_DISK_FULL, Cause.HOST_OUT_OF_MEMORY)]


class Worker:
    def __init__(self):
        self.order = self.report = None
        self.sizes = {}
        """That of each VM and each layer."""
        self.vms, self.ended, self.started, self.layers = {}, set(), set(), {}

    @property
    def open_vm(self):
        """The content of the VM that takes calls, if any does."""
        order = self.order
        if not order or order.goal != Phase.RUNNING or order.instance in self.ended:
            return None
        is_unconfirmed = order.start and order.start.is_replacement
        return None if is_unconfirmed else self.vms.get(order.instance)

    def hold(self, why):
        if self.open_vm is not None:
            self.report = self.report | {"phase": Phase.PAUSED, "held": why}

    def obey(self, order, mishap=None):
        if not self.order or order.rank > self.order.rank:
            self.order, self.report = order, self._carry_out(order, mishap)
        if self.order.instance in self.ended and self.order.goal != Phase.GONE:
            return {"phase": Phase.STOPPED}
        return self.report

    def _carry_out(self, order, mishap):
        if order.goal == Phase.GONE:
            self.vms = {}
            return {}
        if not order.start:
            self.vms = {key: vm for key, vm in self.vms.items() if key == order.instance}
        elif mishap:
            lacks_layer = mishap == "lacks" and bool(order.start.layer_id)
            return {"phase": Phase.STOPPED, "failure": BROKEN, "lacks_layer": lacks_layer}
        else:
            # A restore that is placed again has a new epoch, and no call has entered its first VM.
            assert (order.instance, order.epoch) not in self.started
            self.started.add((order.instance, order.epoch))
            self.ended.discard(order.instance)
            start = order.start
            origin = self.layers[start.layer_id] if start.layer_id else self.vms.get(start.disk_of)
            self.vms[order.instance] = set(origin or ())
            if start.layer_id and start.memory:
                assert self.sizes[start.layer_id].cpus == order.size.cpus
                assert self.sizes[start.layer_id].disk_mib <= order.size.disk_mib
        if order.instance not in self.vms:
            return {"phase": Phase.STOPPED}
        if mishap and order.operation_id:
            return {"failure": BROKEN}
        self.sizes[order.instance] = order.size
        if order.capture:
            self.sizes[order.capture] = order.size
            assert order.capture not in self.layers
            self.layers[order.capture] = set(self.vms[order.instance])
        return {}


class World:
    def __init__(self, seed):
        self.random = random.Random(seed)
        timers = events.Timers(
            timeout_s=self.random.choice([None, 200]),
            on_timeout="suspend",
            checkpoint_every_s=self.random.choice([None, 50]),
            checkpoint_is_default=self.random.random() < 0.5,
        )
        on_worker_lost = self.random.choice(["fail", "restore"])
        self.model, self.worker = Model(timers=timers, on_worker_lost=on_worker_lost), Worker()
        self.orders, self.reports, self.transfers = [], [], []
        self.acknowledged, self.released = set(), set()

    def request(self):
        (kind,) = self.random.choices(list(KINDS), list(KINDS.values()))
        options = {"memory": self.random.random() < 0.7} if kind == "wake" else {}
        if kind == "network":
            options["network"] = NetworkPolicy(self.random.choice(["none", "public"]))
        if kind == "snapshot":
            options["ttl_s"] = self.random.choice([None, 30])
        if kind == "rollback":
            if not self.model.snapshots:
                return
            snapshot = self.random.choice(self.model.snapshots)
            options |= {"origin": snapshot.layer, "size": snapshot.size}
        if kind == "resize":
            disk_mib = self.model.sandbox.spec.size.disk_mib + self.random.choice([0, 1])
            options = {"cpus": self.random.choice([None, 1, 2]), "disk_mib": disk_mib}
            options["restart"] = self.random.random() < 0.8
        with suppress(RequestError):
            self.model.request(kind, **options)

    def place_elsewhere(self):
        sandbox = self.model.sandbox
        if sandbox.instance and sandbox.waiting and sandbox.waiting.kind == "resize":
            self.model.place("another")

    def write(self):
        vm, sandbox = self.worker.open_vm, self.model.sandbox
        if vm is not None and sandbox.state == "running":
            vm.add(write := self.random.random())
            # One that reaches a replaced VM was sent before the rollback's answer.
            if self.worker.order.instance == sandbox.instance:
                self.acknowledged.add(write)

    def pass_time(self):
        self.model.after(self.random.choice([1, 1, 5, 20, TIMEOUT_S])).expire()
        self.model.apply(NO_ROOM)

    def tick(self):
        for snapshot in self.model.snapshots:
            self.model.streams.apply(snapshot.id, Tick("opunused"))
        self.model.tick()
        due = due_at(self.model.sandbox)
        assert due is None or due > self.model.now or self.model.tick()

    def checkpoint(self):
        self.model.apply(commands.Checkpoint(f"opcheckpoint{self.model.sandbox.version}"))

    def drain(self):
        self.model.apply(commands.Move(WORKER, self.random.choice([WORKER, WORKER, None])))

    def send(self):
        self.orders += filter(None, [self.model.order])
        self.transfers += filter(None, [self.model.transfer])

    def deliver_order(self):
        if self.orders:
            (mishap,) = self.random.choices([None, "fails", "lacks"], [8, 1, 1])
            outcome = self.worker.obey(self.random.choice(self.orders[-3:]), mishap)
            self.reports.append((self.worker.order, outcome))

    def deliver_report(self):
        if self.reports:
            order, outcome = self.random.choice(self.reports[-3:])
            is_alive = self.model.sandbox.instance in self.worker.vms.keys() - self.worker.ended
            recorded = self.model.report(order, **outcome)
            assert not (is_alive and "sandbox.failed" in recorded)

    def deliver_transfer(self):
        if self.transfers:
            cause = Cause.STORE_FULL if self.random.random() < 0.15 else None
            self.model.transferred(self.random.choice(self.transfers[-3:]), cause)

    def finish_fork(self):
        if (active := self.model.sandbox.active) and active.stage == "children":
            self.model.apply(
                commands.FinishFork(active.id, wire.ForkResult(sandbox_ids=[], errors=[]))
            )

    def crash_vm(self):
        self.worker.ended |= self.worker.vms.keys()

    def run_short(self):
        self.worker.hold(self.random.choice(SHORTAGES))

    def step(self):
        weights = {
            self.request: 6,
            self.write: 15,
            self.model.place: 10,
            self.place_elsewhere: 6,
            self.send: 30,
            self.deliver_order: 30,
            self.deliver_report: 30,
            self.deliver_transfer: 15,
            self.finish_fork: 10,
            self.pass_time: 1.5,
            self.tick: 2,
            self.checkpoint: 2,
            self.drain: 2,
            self.crash_vm: 0.3,
            self.run_short: 1,
        }
        self.checked(self.random.choices(list(weights), list(weights.values()))[0])

    def checked(self, action):
        model = self.model
        before, order, seen = model.sandbox, model.order, len(model.streams.log)
        used = model.streams.layers_in_use
        action()
        after = model.sandbox
        recorded = {event.type for _, event, _ in model.streams.log[seen:]}
        if recorded & {"sandbox.rolled_back", "sandbox.restored"}:
            self.acknowledged = set(self.worker.layers[after.layer.id])
        assert after.state == before.state or after.state in MOVES[before.state]
        assert not any(pending.started_at for pending in after.operations[1:])
        assert not after.waiting or after.needs_room(after.waiting)
        if order and model.order.goal != order.goal:
            assert model.order.rank > order.rank
        if model.order and not after.active:
            assert after.goal == PHASE_OF_STATE[after.state]
        if after.has_vm:
            assert (
                self.worker.sizes.get(after.instance, after.spec.size).cpus == after.spec.size.cpus
            )
        assert all(self.worker.sizes[each.layer.id] == each.size for each in model.snapshots)
        still_used = model.streams.layers_in_use
        self.released |= used - still_used
        assert not self.released & still_used
        if after.state == "suspended":
            assert self.acknowledged <= self.worker.layers[after.layer.id]
        elif after.instance and not after.ending:
            assert self.acknowledged <= self.worker.vms[after.instance]

    def settle(self):
        """With a bus that works, every operation ends."""

        def answer():
            if self.model.transfer:
                self.model.transferred()
            elif order := self.model.order:
                self.model.report(order, **self.worker.obey(order))

        for _ in range(300):
            for action in (self.model.place, answer, self.finish_fork):
                self.checked(action)
            if not self.model.sandbox.operations:
                self.checked(answer)
                return


def _is_step_of_resize(event):
    return event.type == "operation.requested" and event.options.reason.startswith("resize")


def check_end(world):
    model = world.model
    assert not model.sandbox.operations
    assert set(world.worker.vms) <= {model.sandbox.instance}
    requested = [e.operation_id for e, _ in model.history if e.type == "operation.requested"]
    ended = [e.operation_id for e, _ in model.history if isinstance(e, events.OperationEnded)]
    # A resize puts its own steps ahead of what is queued.
    steps = {e.operation_id for e, _ in model.history if _is_step_of_resize(e)}
    assert sorted(ended) == sorted(requested)
    assert [e for e in ended if e not in steps] == [e for e in requested if e not in steps]
    assert all(op.state == "succeeded" for op in model.operations.values() if op.kind == "delete")
    assert_replays(model.streams)


@pytest.mark.soak
def test_random_histories_keep_the_rules():
    seen = Counter()
    for seed in range(count(300, 600)):
        world = World(seed)
        try:
            for _ in range(500):
                world.step()
            world.settle()
            check_end(world)
        except AssertionError as error:
            error.add_note(f"seed {seed}: {[event.type for event, _ in world.model.history]}")
            raise
        seen.update(world.model.outcome(each) for each in world.model.operations)
        seen.update(event.type for _, event, _ in world.model.streams.log)
        seen[world.model.sandbox.state] += 1
    # The walk reaches every ending, so that the checks above had something to check.
    assert seen.keys() >= MOVES.keys() - {"creating"}
    assert seen.keys() >= {"canceled", "timed_out", "no_capacity", "wrong_state", "store_full"}
    assert seen.keys() >= {"sandbox.rolled_back", "sandbox.fetched", "snapshot.deleted"}
    assert seen.keys() >= {"sandbox.network_changed", "sandbox.held", "sandbox.restored"}
    assert "sandbox.resized" in seen
