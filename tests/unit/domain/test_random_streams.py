"""Sandboxes, snapshots and templates together, in seeded random histories.

Callers cancel and delete at any moment, workers are lost, the clock can go backwards, and answers
are dropped, repeated and late. test_random_sandbox.py follows what is inside one sandbox's VM.
"""

import random
from collections import Counter, defaultdict
from contextlib import suppress
from datetime import timedelta
from functools import partial

import pytest

from sandlot_shared.domain import events
from sandlot_shared.domain.commands import Cancel, Lose, Tick
from sandlot_shared.domain.errors import Cause, RequestError
from sandlot_shared.domain.id_kinds import Kind, kind_of
from sandlot_shared.domain.recipes import Recipe
from sandlot_shared.domain.sandbox import capacity, commands
from sandlot_shared.domain.snapshot.commands import StartCopy
from sandlot_shared.domain.template import orders
from sandlot_shared.domain.template.commands import Change, Untag
from sandlot_shared.protocol import wire
from sandlot_shared.protocol.messages import Phase, Report
from tests.support import count
from tests.unit.domain.invariants import assert_replays
from tests.unit.domain.model import NO_ROOM, TIMEOUT_S, CopyModel, Model, Streams, TemplateModel

WORKERS = ("w1", "w2")
TAGS = ("latest", "stable", "next")
KINDS = {"pause": 2, "wake": 5, "suspend": 3, "snapshot": 4, "fork": 1, "rollback": 2, "delete": 1}
REPORTS = [
    ({}, 20),
    ({"failure": events.Failure(Cause.WORKER_ERROR, ""), "capture": None}, 1),
    ({"phase": Phase.STOPPED, "capture": None}, 1),
]
LACKS_LAYER = {"phase": Phase.STOPPED, "lacks_layer": True}


def worker_of(model):
    if isinstance(model, TemplateModel):
        return model.template.vm and model.template.vm.worker_id
    return model.state.worker_id


class World:
    def __init__(self, seed):
        self.random, self.streams = random.Random(seed), Streams()
        self.sandboxes, self.copies = [], []
        self.templates = [TemplateModel(self.streams, name) for name in ("a", "b")]
        self.answers = []
        """What workers and snapshotters have sent. Each may be delivered never, or many times."""
        self.returns = []
        """The heartbeats with which lost workers may come back."""
        self.used_layers, self.released_layers, self.orders = set(), set(), {}
        self.tagged = defaultdict(list)
        """For each template and tag, the versions that got it, in the order of the log."""
        self.checked_events = 0
        self.reached = Counter()

    @property
    def busy(self):
        models = (*self.sandboxes, *self.templates, *self.copies)
        return [each for each in models if each.state and each.state.operations]

    @property
    def live_sandboxes(self):
        return [each for each in self.sandboxes if each.sandbox.state != "deleted"]

    def some(self, choices):
        """One of them as a list, or none if there are none."""
        return self.random.sample(choices, min(len(choices), 1))

    def any_layer(self):
        return self.random.choice([None, *(each.layer for each in self.streams.snapshots)])

    def create(self):
        if len(self.live_sandboxes) < 2:
            timers = events.Timers(checkpoint_every_s=50, checkpoints_kept=2)
            self.sandboxes.append(
                Model(
                    self.streams,
                    f"sb{len(self.sandboxes)}",
                    origin=self.any_layer(),
                    timers=timers,
                    on_worker_lost=self.random.choice(["fail", "restore"]),
                )
            )

    def request(self):
        (kind,) = self.random.choices(list(KINDS), list(KINDS.values()))
        options = {
            "wake": {"memory": self.random.random() < 0.7},
            "snapshot": {"ttl_s": self.random.choice([None, 30])},
            "rollback": {"origin": self.any_layer()},
        }.get(kind, {})
        if kind != "rollback" or options["origin"]:
            for model in self.some(self.live_sandboxes):
                model.request(kind, **options)

    def build(self):
        options = {"tags": tuple(self.random.sample(TAGS, self.random.randint(0, 2)))}
        if self.sandboxes and self.random.random() < 0.5:
            options["sandbox_id"] = self.random.choice(self.sandboxes[-3:]).id
        else:
            upload = self.random.choice([None, None, "context"])
            options |= {"origin": self.any_layer(), "recipe": Recipe(upload=upload, timeout_s=50)}
        self.random.choice(self.templates).build(**options)

    def copy(self):
        self.copies.append(CopyModel(self.streams))

    def change_tags(self):
        for version in self.some([each for each in self.streams.snapshots if each.template_id]):
            tag = self.random.choice(TAGS)
            command = Untag(tag) if self.random.random() < 0.2 else Change(version.id, tag, None)
            self.streams.apply(version.template_id, command)

    def delete_snapshot(self):
        for each in self.some([e for e in self.streams.states if kind_of(e) == Kind.SNAPSHOT]):
            self.streams.delete_snapshot(each)

    def cancel(self):
        for model in self.some(self.busy):
            pending = self.random.choice(model.state.operations)
            model.apply(Cancel(pending.id))
            stage = pending.stage if pending.started_at else "queued"
            self.reached[f"cancel {pending.kind} {stage}"] += 1

    def place(self):
        for model in self.some([each for each in self.busy if each.state.waiting]):
            model.place(self.random.choice(WORKERS))

    def answer(self):
        for model in self.some([each for each in self.busy if each.state.active]):
            self.answers += self.answers_of(model, is_reliable=False)

    def answers_of(self, model, is_reliable):
        active, worker = model.state.active, worker_of(model)
        if transfer := model.transfer:
            cause = None if is_reliable or self.random.random() < 0.9 else Cause.STORE_FULL
            return [partial(model.transferred, transfer, cause, worker)]
        if active.stage == "children":
            result = wire.ForkResult(sandbox_ids=[], errors=[])
            return [partial(model.apply, commands.FinishFork(active.id, result))]
        if active.stage == "sandbox":
            return []
        order, changes = model.order, {}
        if not is_reliable:
            (changes,) = self.random.choices(*zip(*REPORTS, strict=True))
            if order.start and order.start.layer_id and self.random.random() < 0.3:
                changes = LACKS_LAYER
        return [partial(model.report, order, worker, **changes)]

    def deliver(self):
        is_late = self.random.random() < 0.15
        for each in self.some(self.answers if is_late else self.answers[-2:]):
            each()

    def lose_worker(self):
        worker = self.random.choice(WORKERS)
        for model in self.live_sandboxes:
            if (sandbox := model.sandbox).has_vm and sandbox.worker_id == worker:
                vm = {"epoch": sandbox.epoch, "version": 0, "instance": sandbox.instance}
                report = Report(sandbox_id=sandbox.id, phase=Phase.RUNNING, **vm)
                self.returns.append(partial(model.apply, commands.Recover(worker, report)))
        for model in (*self.live_sandboxes, *self.templates):
            model.apply(Lose(worker, self.streams.new_id()))

    def recover_worker(self):
        for each in self.some(self.returns[-2:]):
            each()

    def pass_time(self):
        self.streams.now += timedelta(seconds=self.random.choice([1, 5, 20, -60, TIMEOUT_S]))
        self.meet_deadlines()
        for each in (*self.live_sandboxes, *self.streams.snapshots):
            self.streams.apply(each.id, Tick(self.streams.new_id()))

    def meet_deadlines(self):
        for model in self.busy:
            model.expire()
            model.apply(StartCopy(None) if isinstance(model, CopyModel) else NO_ROOM)

    def step(self):
        weights = {
            self.create: 4,
            self.request: 6,
            self.build: 4,
            self.copy: 0.7,
            self.change_tags: 2,
            self.delete_snapshot: 1.5,
            self.cancel: 3,
            self.place: 12,
            self.answer: 35,
            self.deliver: 40,
            self.lose_worker: 0.7,
            self.recover_worker: 1,
            self.pass_time: 1.5,
        }
        with suppress(RequestError):
            self.random.choices(list(weights), list(weights.values()))[0]()
        self.check()

    def settle(self, is_answered):
        """Every operation ends: by its answers, or by its deadlines if nothing answers any more."""
        for _ in range(300):
            if not self.busy:
                return
            if not is_answered:
                self.streams.now += timedelta(hours=2)
                self.meet_deadlines()
            for model in self.busy:
                active = model.state.active
                if active and (is_answered or active.stage == "children"):
                    for each in self.answers_of(model, is_reliable=True):
                        each()
                elif is_answered:
                    model.place()
                self.check()
        raise AssertionError(f"these never end: {[each.state for each in self.busy]}")

    def check(self):
        new_events = self.streams.log[self.checked_events :]
        self.checked_events += len(new_events)
        if new_events:
            self.check_layers()
            self.check_orders({stream_id for stream_id, _, _ in new_events})
            self.check_versions(new_events)
            self.check_captures()

    def check_layers(self):
        """The collector may delete a layer that nothing uses, so nothing may use it again."""
        used = self.streams.layers_in_use
        self.released_layers |= self.used_layers - used
        self.used_layers = used
        assert not used & self.released_layers

    def check_orders(self, changed):
        """A worker ignores an order that does not outrank the last one for its VM."""
        for model in (each for each in (*self.sandboxes, *self.templates) if each.id in changed):
            assert not any(pending.started_at for pending in model.state.operations[1:])
            if order := model.order:
                last = self.orders.get(order.sandbox_id, order)
                self.orders[order.sandbox_id] = order
                is_new = order.goal != last.goal or order.capture not in (None, last.capture)
                assert order.rank > last.rank if is_new else order.rank >= last.rank

    def check_versions(self, new_events):
        for stream_id, event, _ in new_events:
            if isinstance(event, events.TemplateVersionAdded):
                for tag in event.tags:
                    self.tagged[stream_id, tag].append(event.snapshot_id)
            elif isinstance(event, events.TemplateChanged) and event.untags:
                self.tagged[stream_id, event.tag].clear()
            elif isinstance(event, events.TemplateChanged):
                self.tagged[stream_id, event.tag].append(event.snapshot_id)
        snapshots = self.streams.snapshots
        for model in (each for each in self.templates if each.template):
            existing = [each.id for each in snapshots if each.template_id == model.id]
            assert [each.id for each in model.template.versions] == existing
            given = [(tag, each) for tag in TAGS for each in self.tagged[model.id, tag]]
            assert model.template.tags == {tag: each for tag, each in given if each in existing}

    def check_captures(self):
        """A build that waits for a sandbox has no deadline, so the sandbox must owe an answer."""
        for model in self.templates:
            if model.template and (build := model.template.active) and build.stage == "sandbox":
                queue = self.streams.states[build.options.sandbox_id].operations
                assert any(getattr(e.options, "template_id", None) == model.id for e in queue)

    def clean_up(self):
        for model in self.live_sandboxes:
            model.request("delete")
        self.settle(is_answered=True)
        assert not [each for each in self.streams.snapshots if each.kind == "checkpoint"]
        for snapshot in self.streams.snapshots:
            self.streams.delete_snapshot(snapshot.id)
        self.check()

    def check_end(self):
        log = [event for _, event, _ in self.streams.log]
        requested = [e.operation_id for e in log if isinstance(e, events.OperationRequested)]
        ended = [e.operation_id for e in log if isinstance(e, events.OperationEnded)]
        assert Counter(ended) == Counter(requested) == Counter(set(requested))
        assert not self.streams.layers_in_use
        assert not any(capacity.reservation_of(each.sandbox) for each in self.sandboxes)
        for template in filter(None, (each.template for each in self.templates)):
            assert (template.versions, orders.reservation_of(template)) == ((), None)
            assert not template.vm or orders.order_for(template).goal == Phase.GONE
        for each in self.answers:
            assert each() == [], "an answer that comes after the end changes nothing"
        assert_replays(self.streams)


@pytest.mark.soak
def test_random_histories_of_all_resources_keep_the_rules():
    reached = Counter()
    for seed in range(count(100, 1000)):
        world = World(seed)
        try:
            for _ in range(500):
                world.step()
            world.settle(is_answered=seed % 2)
            world.clean_up()
            world.check_end()
        except Exception as error:
            last = [(stream_id, event.type) for stream_id, event, _ in world.streams.log[-40:]]
            error.add_note(f"seed {seed}, whose log ends: {last}")
            raise
        reached += world.reached
        reached.update(event.type for _, event, _ in world.streams.log)
        reached.update(f"{e.kind} {e.state}" for e in world.streams.operations.values())
    # The histories reach every case, so the checks above had something to check.
    stages = "queued", "worker", "fetch", "capture", "store", "sandbox"
    expected = {
        *(f"cancel build {stage}" for stage in stages),
        *(f"cancel {kind} queued" for kind in ("create", "wake", "rollback", "snapshot", "copy")),
        *(f"{kind} {end}" for kind in ("build", "copy") for end in ("succeeded", "failed")),
        *("build.unplaced", "build.fetched", "template.changed", "template.version_removed"),
        *("sandbox.restored", "sandbox.recovered", "sandbox.unplaced", "sandbox.rolled_back"),
    }
    assert not expected - reached.keys()
