"""Volumes: leases, commits, copies and rollbacks, with the sandboxes that mount them."""

import random
from contextlib import suppress
from itertools import pairwise

import pytest
from msgspec.structs import replace

from sandlot_shared.domain import events
from sandlot_shared.domain.commands import Lose
from sandlot_shared.domain.errors import Cause, RequestError
from sandlot_shared.domain.events import Failure
from sandlot_shared.domain.sandbox import commands, volumes
from sandlot_shared.domain.sandbox.capacity import demand_of, reservation_of
from sandlot_shared.domain.sandbox.timers import due_at
from sandlot_shared.domain.usage import Meter
from sandlot_shared.domain.volume.commands import AddVersion, Commit, Create, Delete
from sandlot_shared.domain.volume.state import mount_of
from sandlot_shared.protocol.messages import Phase, Report
from tests.unit.domain.model import TENANT, WORKER, Model, ResourceModel, TemplateModel

CRASH = Failure(Cause.GUEST_PANIC, "")


class VolumeModel(ResourceModel):
    def __init__(self, streams=None, name="data"):
        super().__init__(streams, f"vl{name}")
        volume = events.Volume(id=self.id, tenant_id=TENANT, name=name, size_mib=64)
        self.apply(Create(volume, self.streams.new_id()))

    @property
    def volume(self):
        return self.state.volume

    def mount(self, read_only=False):
        return mount_of(self.volume, f"/{self.volume.name}", read_only)

    def sandbox(self, sandbox_id="sb1", read_only=False, **spec):
        return Model(self.streams, sandbox_id, volumes=(self.mount(read_only),), **spec).running()

    def commit(self, writer=None):
        """Returns the operation's id. With its writer, the commit is carried through."""
        self.apply(Commit(operation_id := self.streams.new_id()))
        if writer:
            finish(writer)
        return operation_id


def finish(box):
    """Plays a worker and a snapshotter that do all that they are asked."""
    while box.place().sandbox.active and box.sandbox.active.stage != "children":
        assert box.transferred() if box.transfer else box.report(source="snapshot")


def do(box, kind, **options):
    operation_id = box.request(kind, **options)
    finish(box)
    return box.operations[operation_id]


def lose(box):
    return box.apply(Lose(box.sandbox.worker_id, box.streams.new_id()))


def come_back(box, order):
    fields = {"sandbox_id": box.id, "epoch": order.epoch, "version": order.version}
    report = Report(**fields, phase=Phase.RUNNING, instance=order.instance)
    return box.apply(commands.Recover(WORKER, report))


@pytest.fixture
def data():
    return VolumeModel()


def test_a_second_writer_is_refused_with_the_holders_name_but_readers_are_not(data):
    writer = data.sandbox(name="agent")
    for state in ("running", "suspended"):
        assert writer.sandbox.state == state
        with pytest.raises(RequestError, match=r"data has a writer, agent \(sb1\)"):
            data.sandbox("sb2")
        do(writer, "suspend")
    assert "sb2" not in data.streams.states
    before = data.state
    data.sandbox("sb3", read_only=True)
    assert data.state == before
    with pytest.raises(RequestError, match="agent"):
        data.apply(Delete("opx"))
    do(writer, "delete")
    assert data.sandbox("sb2").order.needs_lease


def test_a_commit_captures_only_its_volume_and_a_reader_keeps_its_version(data):
    other = VolumeModel(data.streams, "other")
    writer = Model(data.streams, volumes=(other.mount(), data.mount())).running()
    commit = data.commit()
    assert writer.order.capture is None and writer.order.goal == Phase.RUNNING
    assert [bool(each.capture) for each in writer.order.volumes] == [False, True]
    finish(writer)
    assert data.operations[commit].result == {"version": 1, "stored_bytes": 0}
    first, reader = data.volume.layer, data.sandbox("sb2", read_only=True)

    data.commit()
    writer.report()
    assert (writer.transfer.parent_id, writer.transfer.family) == (first.id, data.id)
    finish(writer)
    assert (data.volume.version, other.volume.version) == (2, 0)
    assert writer.order.volumes[1].layer_id == data.volume.layer.id
    assert reader.order.volumes[0].layer_id == first.id
    assert first.id in data.streams.layers_in_use
    do(reader, "delete")
    assert first.id not in data.streams.layers_in_use


def test_a_commit_with_nothing_to_store_keeps_the_version(data):
    assert data.operations[data.commit()].result["version"] == 0
    writer = data.sandbox()
    data.commit(writer)
    unchanged = data.commit()
    writer.report(volume_layers=())
    assert data.operations[unchanged].result["version"] == 1
    do(writer, "suspend")
    assert data.operations[data.commit()].result["version"] == 2


def test_a_capture_commits_all_volumes_together_or_none(data):
    other = VolumeModel(data.streams, "other")
    writer = Model(data.streams, volumes=(data.mount(), other.mount())).running()
    suspend = writer.request("suspend")
    writer.report()
    writer.transferred()
    writer.transferred()
    writer.transferred(cause=Cause.STORE_FULL)
    assert writer.outcome(suspend) == "store_full"
    assert not data.streams.layers_in_use and data.volume.version == 0
    do(writer, "suspend")
    assert [each.layer for each in writer.sandbox.layer.volumes] == [
        data.volume.layer,
        other.volume.layer,
    ]


def test_a_wake_fetches_each_layer_that_its_worker_lacks(data):
    writer = data.sandbox()
    do(writer, "suspend")
    writer.request("wake")
    writer.place("w2")
    assert writer.order.start.mounted_volumes == 1
    for missing in (None, data.volume.layer.id):
        lack = {"lacks_layer": True, "lacks_volume_layer": missing, "phase": Phase.STOPPED}
        writer.report(worker="w2", **lack)
        assert writer.transfer.layer_id == (missing or writer.sandbox.layer.id)
        writer.transferred(worker="w2")
    assert "sandbox.woken" in writer.report(worker="w2")


def test_a_delete_stores_the_volume_before_it_destroys_the_vm(data):
    writer = data.sandbox()
    delete = writer.request("delete")
    assert writer.order.goal == Phase.FROZEN
    assert writer.after(20).expire() == []
    writer.report()
    writer.transferred()
    assert (writer.order.goal, data.volume.version) == (Phase.GONE, 1)
    lose(writer)
    assert writer.outcome(delete) == "succeeded"
    assert data.history[-1][0] == events.VolumeReleased("sb1", is_lost=False)


def test_a_delete_that_cannot_store_fails_unless_told_to_drop_the_changes(data):
    writer = data.sandbox()
    delete = writer.request("delete")
    writer.report()
    writer.transferred(cause=Cause.STORE_UNREACHABLE)
    assert "commit=false" in writer.operations[delete].error.message
    assert writer.order.goal == Phase.RUNNING and data.state.writer
    assert do(writer, "delete", commit=False).state == "succeeded"
    assert data.history[-1][0] == events.VolumeReleased("sb1", is_lost=True)


@pytest.mark.parametrize("is_woken", [False, True])
def test_writes_that_only_a_suspended_memory_has_are_not_dropped_unasked(data, is_woken):
    writer = data.sandbox()
    writer.request("suspend")
    writer.report(is_synced=False)
    finish(writer)
    assert "wake it first" in data.operations[data.commit()].error.message
    assert "commit=false" in do(writer, "delete").error.message
    assert writer.sandbox.state == "suspended" and data.state.writer
    if is_woken:
        do(writer, "wake")
    assert do(writer, "delete", commit=is_woken).state == "succeeded"
    assert data.history[-1][0] == events.VolumeReleased("sb1", is_lost=not is_woken)


def test_a_deadline_deletes_a_writer_that_cannot_sync_and_says_so(data):
    writer = data.sandbox(timers=events.Timers(timeout_s=5))
    writer.after(5).tick()
    assert writer.order.is_forced
    writer.report(is_synced=False)
    finish(writer)
    assert (writer.sandbox.state, data.volume.version) == ("deleted", 1)
    assert data.history[-1][0] == events.VolumeReleased("sb1", is_lost=True)


def test_a_deadline_waits_before_it_tries_a_failed_delete_again(data):
    writer = data.sandbox(timers=events.Timers(timeout_s=5))
    writer.after(5).tick()
    writer.report(volume_layers=None, failure=Failure(Cause.HOST_DISK_FULL, ""))
    assert (due_at(writer.sandbox) - writer.now).total_seconds() == 30


def test_a_delete_whose_worker_is_lost_fails_and_the_next_succeeds(data):
    writer = data.sandbox(on_worker_lost="restore")
    do(writer, "snapshot")
    delete = writer.request("delete")
    lose(writer)
    assert writer.outcome(delete) == "worker_lost" and not writer.sandbox.operations
    assert data.history[-1][0] == events.VolumeReleased("sb1", is_lost=True)
    assert do(writer, "delete").state == "succeeded"


def test_a_crashed_writer_keeps_the_lease_until_its_files_are_stored_or_lost(data):
    other = VolumeModel(data.streams, "other")
    saved, lost = data.sandbox(), other.sandbox("sb2")
    for box in (saved, lost):
        box.report(phase=Phase.STOPPED, failure=CRASH)
    assert data.state.writer and other.state.writer
    do(saved, "delete")
    lose(lost)
    assert (data.volume.version, data.state.writer, other.state.writer) == (1, None, None)


def test_a_lost_writer_comes_back_only_to_a_volume_that_no_other_has_changed(data):
    old = data.sandbox()
    order = old.order
    lose(old)
    assert come_back(old, order) == ["sandbox.recovered", "volume.leased"]

    commit = data.commit()
    old.report()
    late, order = old.transfer, old.order
    lose(old)
    assert data.outcome(commit) == "worker_lost"
    new = data.sandbox("sb2")
    with pytest.raises(RequestError, match="has a writer, sb2"):
        come_back(old, order)
    do(new, "delete")
    with pytest.raises(RequestError, match="from version 0 to 1"):
        come_back(old, order)
    assert old.transferred(late) == []
    with pytest.raises(RequestError, match="no longer has the lease"):
        data.apply(AddVersion(old.id, 2, data.volume.layer))


@pytest.mark.parametrize("commits_since", [False, True])
def test_a_restore_gives_up_its_memory_rather_than_a_commit(data, commits_since):
    writer = data.sandbox(on_worker_lost="restore")
    do(writer, "snapshot", reason="checkpoint")
    if commits_since:
        data.commit(writer)
    newest = data.volume
    assert "volume.released" not in lose(writer)
    order = writer.place().order
    assert order.volumes[0].layer_id == newest.layer.id
    assert (order.start.memory, order.start.mounted_volumes) == (not commits_since,) * 2
    finish(writer)
    assert (writer.sandbox.state, data.volume) == ("running", newest)


def test_a_rollback_adds_a_version_and_keeps_the_one_that_it_replaces(data):
    writer = data.sandbox()
    do(writer, "snapshot")
    origin, then = writer.sandbox.layer, data.volume.layer
    assert "kept_volumes" not in do(writer, "rollback", origin=origin).result
    data.commit(writer)
    replaced = data.volume.layer

    rollback = do(writer, "rollback", origin=origin)
    assert (data.volume.version, data.volume.layer) == (3, then)
    assert rollback.result["kept_volumes"] == [f"data@{rollback.id}"]
    _, kept = (each.volume for key, each in data.streams.states.items() if key[:2] == "vl")
    assert (kept.layer, kept.deleted_with) == (replaced, None)


@pytest.mark.parametrize("keep_volumes", [False, True])
def test_a_rollback_first_commits_the_volumes_that_it_does_not_take_back(data, keep_volumes):
    other = VolumeModel(data.streams, "other")
    writer = Model(data.streams, volumes=(data.mount(), other.mount())).running()
    do(writer, "snapshot")
    origin = writer.sandbox.layer
    options = {"origin": replace(origin, volumes=origin.volumes[:1]), "keep_volumes": keep_volumes}

    refused = writer.request("rollback", **options)
    writer.report()
    writer.transferred(cause=Cause.STORE_FULL)
    assert writer.outcome(refused) == "store_full" and not writer.sandbox.operations

    rollback = writer.request("rollback", **options)
    while not writer.order.start:
        assert writer.order.is_forced
        writer.report()
        writer.transferred()
    assert (data.volume.version, other.volume.version) == (1 + keep_volumes, 2)
    assert [e.layer_id for e in writer.order.volumes] == [e.volume.layer.id for e in (data, other)]
    assert writer.order.start.memory != keep_volumes
    finish(writer)
    assert writer.outcome(rollback) == "succeeded"


def test_a_rollback_rescues_a_sandbox_whose_worker_has_lost_its_drives(data):
    writer = data.sandbox()
    do(writer, "snapshot")
    writer.report(phase=Phase.STOPPED, failure=CRASH)
    rollback = writer.request("rollback", origin=writer.sandbox.layer, keep_volumes=True)
    writer.report(volume_layers=None)
    finish(writer)
    assert writer.outcome(rollback) == "succeeded" and writer.sandbox.state == "running"


def test_a_sandbox_from_a_capture_gets_copies_that_go_with_it(data):
    shared = VolumeModel(data.streams, "shared")
    parent = Model(data.streams, volumes=(data.mount(), shared.mount(read_only=True))).running()
    do(parent, "snapshot")
    origin = parent.sandbox.layer
    child = Model(data.streams, "sb2", origin, volumes=volumes.inherited(origin))
    assert child.place().order.start.mounted_volumes == 2
    finish(child)
    own, read = child.sandbox.spec.volumes
    assert (own.name, own.layer, read.volume_id) == ("data@sb2", data.volume.layer, shared.id)
    do(child, "snapshot")
    copy = data.streams.states[own.volume_id]
    assert (copy.volume.version, copy.volume.layer.family) == (1, data.id)
    assert data.volume.layer == own.layer
    child.request("delete")
    assert "volume.deleted" in child.report()


def test_a_template_from_such_a_sandbox_has_its_disk_alone(data):
    writer, template = data.sandbox(), TemplateModel(data.streams)
    build = template.build(sandbox_id=writer.id)
    assert not writer.order.captures_memory
    finish(writer)
    version = data.streams.states[data.operations[build].result["version"]]
    assert version.snapshot.layer.volumes == ()


def test_a_worker_reserves_disk_for_writable_volumes_alone(data):
    shared = VolumeModel(data.streams, "shared")
    box = Model(data.streams, volumes=(data.mount(), shared.mount(read_only=True)))
    assert demand_of(box.sandbox).size.disk_mib == 4096 + 64
    assert reservation_of(box.running().sandbox).size.disk_mib == 4096 + 64
    assert box.order.size.disk_mib == 4096


def test_a_volume_is_metered_by_its_newest_version_until_its_delete(data):
    writer = data.sandbox()
    layer = events.VolumeLayer(id="ly1", family=data.id, stored_bytes=1, whole_bytes=700)
    data.after(5).apply(AddVersion(writer.id, 1, layer))
    do(writer, "delete", commit=False)
    data.after(10).apply(Delete("opx"))
    meter = Meter()
    (span,) = meter.advance(data.history, [])
    assert (span.held.stored_bytes, (span.until - span.since).seconds) == (700, 10)
    assert meter.has_ended


@pytest.mark.parametrize("is_copy", [False, True])
def test_a_snapshot_is_metered_with_the_version_that_only_it_keeps(data, is_copy):
    writer = Model(data.streams, volumes=(replace(data.mount(), is_copy=is_copy),)).running()
    for kind, stored_bytes in (("snapshot", 700), ("suspend", 500)):
        writer.after(1).request(kind)
        writer.report()
        writer.transferred(stored_bytes=stored_bytes, whole_bytes=700)
        finish(writer)
    do(writer.after(1), "delete")
    (snapshot,) = writer.snapshots
    spans = Meter().advance(writer.history, [data.streams.history_of(snapshot.id)])
    # A copy is deleted with its sandbox, and then shares nothing with the snapshot's version.
    after_delete = [700] if is_copy else []
    assert [each.held.stored_bytes for each in spans] == [0, 500, *after_delete]


def random_step(rng, data, boxes):
    box = rng.choice(boxes)
    sandbox, snapshots = box.sandbox, data.streams.snapshots
    match rng.choice(["create", "commit", "request", "request", "fault", *["work"] * 6]):
        case "create":
            mounts = (data.mount(read_only=rng.random() < 0.2),)
            on_loss = rng.choice(["fail", "restore"])
            sandbox_id = f"sb{data.streams.new_id()}"
            boxes.append(Model(data.streams, sandbox_id, volumes=mounts, on_worker_lost=on_loss))
        case "commit":
            data.commit()
        case "request":
            kind = rng.choice(["pause", "suspend", "wake", "snapshot", "rollback", "delete"])
            options = {"memory": rng.random() < 0.7} if kind == "wake" else {}
            if kind != "rollback":
                box.request(kind, **options)
            elif own := [each for each in snapshots if each.sandbox_id == box.id]:
                box.request(kind, origin=rng.choice(own).layer, keep_volumes=rng.random() < 0.3)
        case "fault" if order := box.order:
            rng.choice(
                [
                    lambda: lose(box),
                    lambda: come_back(box, order),
                    lambda: box.report(phase=Phase.STOPPED, failure=CRASH, volume_layers=None),
                    lambda: box.after(200).expire(),
                    lambda: box.transfer and box.transferred(cause=Cause.STORE_FULL),
                ]
            )()
        case "work" if sandbox.operations:
            box.transferred() if box.place().transfer else box.report(source="snapshot")
    boxes[:] = [each for each in boxes if each.sandbox.state != "deleted"][-4:] or [box]


@pytest.mark.parametrize("seed", range(10))
def test_random_histories_have_one_writer_and_keep_every_layer_that_they_need(data, seed):
    rng, boxes = random.Random(seed), [data.sandbox()]
    for _ in range(600):
        with suppress(RequestError):
            random_step(rng, data, boxes)
        sandboxes = [state for key, state in data.streams.states.items() if key[:2] == "sb"]
        holders = [e for e in sandboxes if e.writes_volumes and volumes.holds_leases(e)]
        assert [e.id for e in holders] == ([data.state.writer.id] if data.state.writer else [])
        for holder in holders:
            assert holder.spec.volumes == (data.mount(),)
            assert not data.state.active or any(e.kind == "commit" for e in holder.operations)
        for box in boxes:
            if box.order and box.order.goal != Phase.GONE:
                needed = {e.capture or e.layer_id for e in box.order.volumes} - {None}
                assert needed <= box.sandbox.layer_uses.keys()
    history = [event for event, _ in data.history]
    numbers = [0, *(each.number for each in history if isinstance(each, events.VolumeCommitted))]
    assert all(later == earlier + 1 for earlier, later in pairwise(numbers))
