from datetime import timedelta

import pytest

from sandlot_shared.domain.commands import Lose, ObserveTransfer
from sandlot_shared.domain.sizes import Size
from sandlot_shared.domain.snapshot.state import SnapshotState
from sandlot_shared.domain.usage import Meter
from sandlot_shared.protocol import wire
from sandlot_shared.protocol.transfers import Transferred
from tests.unit.domain.model import WORKER, CopyModel, Model, Streams, TemplateModel

GIB = 2**30
START = Streams().now
SIZE = Size(cpus=2, memory_mib=1024)


def used(streams, since_s, until_s):
    since, until = (START + timedelta(seconds=each) for each in (since_s, until_s))
    total, subjects = wire.Usage(since=since, until=until), {}
    for stream_id, state in streams.states.items():
        own, snapshots = subjects.setdefault(state.subject, ([], []))
        is_snapshot = isinstance(state, SnapshotState)
        (snapshots.append if is_snapshot else own.extend)(streams.history_of(stream_id))
    for histories in subjects.values():
        meter, counts = Meter(), False
        for span in meter.advance(*histories):
            span_s = (min(span.until or until, until) - max(span.since, since)).total_seconds()
            if span_s > 0:
                total.vcpu_seconds += span_s * span.held.cpus
                total.memory_gib_seconds += span_s * span.held.memory_mib / 1024
                total.storage_gib_seconds += span_s * span.held.stored_bytes / GIB
                counts = meter.sandbox is not None
        total.sandboxes += counts
    return total


def figures(total):
    return total.sandboxes, total.vcpu_seconds, total.memory_gib_seconds, total.storage_gib_seconds


def finish_transfer(model, added_gib, whole_gib):
    asked = model.transfer
    report = Transferred(
        direction=asked.direction,
        sandbox_id=asked.sandbox_id,
        operation_id=asked.operation_id,
        layer_id=asked.layer_id,
        stored_bytes=added_gib * GIB,
        whole_bytes=whole_gib * GIB,
    )
    model.apply(ObserveTransfer(WORKER, report))


def finish_capture(model, added_gib, whole_gib):
    model.report()
    finish_transfer(model, added_gib, whole_gib)


@pytest.mark.parametrize(
    ("since_s", "until_s", "expected"),
    [(0, 999, (1, 200, 150, 0)), (90, 110, (1, 20, 20, 0)), (150, 999, (0, 0, 0, 0))],
)
def test_time_counts_by_the_state_that_it_was_spent_in(since_s, until_s, expected):
    model = Model(size=SIZE)
    model.running().after(100).request("pause")
    model.report()
    model.after(50).suspended()
    assert figures(used(model.streams, since_s, until_s)) == expected


def test_a_sandbox_and_its_snapshots_count_shared_chunks_once():
    model = Model().running()
    streams, template = model.streams, TemplateModel(model.streams)
    model.after(10).request("snapshot")
    finish_capture(model, 4, 4)
    template.after(10).build(sandbox_id=model.id)
    finish_capture(model, 2, 5)
    model.after(10).request("suspend")
    finish_capture(model, 1, 5)
    model.after(10).request("snapshot")  # It names the suspend's layer, and stores nothing.
    first, version, last = streams.snapshots
    model.after(10).request("delete")
    model.report()
    for snapshot in first, last, version:
        model.after(10)
        streams.delete_snapshot(snapshot.id)
    stored_gib = [used(streams, s, s + 10).storage_gib_seconds / 10 for s in range(0, 90, 10)]
    assert stored_gib == [0, 4, 6, 7, 7, 7, 6, 5, 0]
    assert [used(streams, s, s + 10).sandboxes for s in (70, 80)] == [1, 0]
    assert used(streams, 0, 999).vcpu_seconds == 30 * Size().cpus, "the build had no VM"


def test_a_build_counts_while_its_vm_holds_a_worker_and_is_no_sandbox():
    template = TemplateModel()
    template.build(size=SIZE)
    template.after(5).place().after(10).apply(Lose(WORKER, "oplost"))
    template.after(100).place("w2").after(20).cancel(template.template.active.id)
    assert figures(used(template.streams, 0, 999)) == (0, 60, 30, 0)


def test_each_version_from_a_recipe_counts_whole_until_it_is_deleted():
    template = TemplateModel()
    for _ in range(2):
        template.build()
        template.place().report()
        finish_capture(template, 1, 3)
    template.after(10).streams.delete_snapshot(template.streams.snapshots[0].id)
    assert figures(used(template.streams, 0, 20)) == (0, 0, 0, 6 * 10 + 3 * 10)


def test_a_sandbox_does_not_pay_for_the_version_that_it_started_from():
    template = TemplateModel()
    template.build()
    template.place().report()
    finish_capture(template, 3, 3)
    Model(template.streams, origin=template.streams.snapshots[0].layer, size=SIZE).running()
    assert figures(used(template.streams, 0, 10)) == (1, 20, 10, 30)


def test_a_copy_counts_only_as_storage():
    copy = CopyModel().place().after(10)
    finish_transfer(copy, 2, 2)
    assert figures(used(copy.streams, 0, 30)) == (0, 0, 0, 40)


def test_a_snapshot_whose_delete_is_dated_before_its_creation_costs_nothing():
    model = Model().running()
    model.after(10).request("snapshot")
    finish_capture(model, 1, 1)
    model.after(-1).streams.delete_snapshot(model.snapshots[0].id)
    model.after(1).request("delete")
    model.report()
    assert used(model.streams, 0, 99).storage_gib_seconds == 0
